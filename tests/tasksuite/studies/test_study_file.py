import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tasksuite as ts
from tasksuite.studies.definition import parse_study
from tasksuite.studies.entries import resolve_entries
from tasksuite.studies.planner import build_plan
from tasksuite.studies.study_file import read_study, to_toml

HEADER = 'families = ["sinusoid"]\nlearners = ["maml", "random"]\n'
VARIANT_NAMES = st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1, max_size=12).filter(
    lambda name: name != "line" and not Path(name).exists() and ".py:" not in name
)


def test_equivalent_toml_forms_give_equal_studies(tmp_path):
    texts = [
        HEADER + "shots = [1, 2, 3]\ntrain.lr = 0.1\n[sweep]\nlearner.inner_lr = [0.1, 1]",
        '\ufefffamilies = "sinusoid"\r\n\r\nlearners = "maml, random"\r\nshots = "1:3"\r\n"train.lr" = 0.1\r\n'
        'sweep = { "learner.inner_lr" = "0.1,1" }',
        HEADER + 'shots = "1,2,3"\n[train]\nlr = 0.1\n[sweep.learner]\ninner_lr = [0.1, 1]',
    ]
    studies = []
    for text in texts:
        (tmp_path / "study.toml").write_bytes(text.encode())
        studies.append(read_study(tmp_path / "study.toml"))
    assert studies[0] == studies[1] == studies[2]


@pytest.mark.slow
@given(
    name=VARIANT_NAMES,
    title=st.text(max_size=20),
    shots=st.lists(st.integers(1, 99), min_size=1, max_size=4, unique=True),
    test_steps=st.none() | st.integers(1, 9),
)
def test_toml_round_trip_preserves_study(name, title, shots, test_steps):
    variant = {"base": "maml", "learner.test_steps": test_steps, "sweep": {"train.shots": [shots, 1]}}
    study = parse_study(
        {"title": title, "families": ["line"], "learners": [name], "shots": shots, "variants": {name: variant}}
    )
    assert parse_study(tomllib.loads(to_toml(study))) == study


@pytest.mark.slow
def test_paths_are_relative_to_study_file(tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    (project / "custom.py").write_text("from tasksuite.families.curves import Line\nclass Custom(Line): ...")
    (project / "study.toml").write_text('families = ["custom.py:Custom"]\nlearners = ["nearest"]')
    monkeypatch.chdir(tmp_path)
    assert list(build_plan(read_study(project / "study.toml")).benchmarks) == ["custom.py:Custom"]


@pytest.fixture
def study_with_path_and_object(tmp_path, monkeypatch, write_classes):
    monkeypatch.chdir(tmp_path)
    write_classes("images", "a", 1)
    variants = {"noisy": {"base": ts.family("line", noise=0.5)}}
    table = {"families": ["images+line", "noisy"], "learners": "random", "family.noise": 2, "variants": variants}
    return parse_study(table)


def test_written_study_has_absolute_paths(study_with_path_and_object, tmp_path):
    table = tomllib.loads(to_toml(study_with_path_and_object))
    assert table["families"] == [f"{tmp_path}/images+line", "noisy"]


def test_family_object_keeps_its_options(study_with_path_and_object):
    table = tomllib.loads(to_toml(study_with_path_and_object))
    assert table["variants"] == {"noisy": {"base": "line", "family.noise": 0.5}}
    noisy_entry = resolve_entries(study_with_path_and_object).families[1]
    assert noisy_entry.mixture.members == (ts.family("line", noise=0.5),)
