"""The samples of every stored format still give their results. `format_samples.py` wrote each of them once."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tasksuite as ts
from tasksuite.inference import predictor
from tasksuite.runs import records
from tasksuite.studies import directory, report, schedule

FORMATS = Path(__file__).with_name("formats")
FORMAT_NAMES = sorted(path.name for path in FORMATS.iterdir())
format_samples = SimpleNamespace(**runpy.run_path(FORMATS.with_name("format_samples.py")))


@pytest.fixture
def data(tmp_path):
    format_samples.write_data(tmp_path / "data")
    return tmp_path / "data"


@pytest.fixture
def copy_sample(data, tmp_path, monkeypatch):
    """Return a function that copies a sample, points it to `data`, and returns it with its expected results."""
    monkeypatch.setattr(report, "render_files", lambda *_: {})

    def copy_named_sample(name):
        sample = shutil.copytree(FORMATS / name, tmp_path / "sample")
        format_samples.replace_paths(sample, format_samples.DATA_PLACEHOLDER, data)
        return sample, json.loads((sample / "expected.json").read_text())

    return copy_named_sample


def forbid_jobs(monkeypatch):
    monkeypatch.setattr(schedule, "execute_job", lambda job, store: pytest.fail(f"{job.title} was executed again."))


def read_files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_current_formats_have_samples():
    assert all(str(module.FORMAT) in FORMAT_NAMES for module in (records, directory, predictor))


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_run_predictor_and_study_give_their_stored_results(format_name, tmp_path, monkeypatch):
    sample = shutil.copytree(FORMATS / format_name, tmp_path / "sample")
    expected = json.loads((sample / "expected.json").read_text())
    assert ts.evaluate(sample / "run", episodes=10)[0].mean == pytest.approx(expected["run"], rel=1e-4)
    (answer,) = ts.load_predictor(sample / "predictor.safetensors").predict(np.ones((1, 1)))
    assert answer.prediction == pytest.approx(expected["predictor"], rel=1e-4)
    monkeypatch.setattr(report, "render_files", lambda *_: {})
    forbid_jobs(monkeypatch)
    assert [row.mean for row in ts.run(sample / "study/study.toml").results.only("mse")] == expected["study"]


@pytest.mark.slow
@pytest.mark.parametrize("format_name", FORMAT_NAMES)
@pytest.mark.parametrize("name", ["table", "images"])
def test_run_gives_its_stored_scores_and_is_not_rewritten(format_name, name, copy_sample):
    sample, expected = copy_sample(f"{format_name}/{name}")
    files = read_files(sample)
    results = ts.evaluate(sample / "run", episodes=10)
    assert [row.mean for row in results] == pytest.approx(expected["means"], rel=1e-4)
    assert read_files(sample) == files


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
@pytest.mark.parametrize(
    ("name", "query"), [("table", "query.csv"), ("images", "photos/class2"), ("hausdorff", "photos/class2")]
)
def test_predictor_gives_its_stored_predictions(format_name, name, query, copy_sample, data):
    sample, expected = copy_sample(f"{format_name}/{name}")
    predictions = format_samples.predict_values(ts.load_predictor(sample / "predictor.safetensors"), data / query)
    assert predictions == pytest.approx(expected["predictions"], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_reopened_study_gives_its_stored_scores(format_name, copy_sample, monkeypatch):
    sample, expected = copy_sample(f"{format_name}/sweep_study")
    forbid_jobs(monkeypatch)
    assert [row.mean for row in ts.run(sample / "study/study.toml").results] == expected["means"]


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_frozen_episodes_equal_current_ones(format_name, tmp_path):
    ts.freeze("line", tmp_path / "episodes.npz", episodes=2, options={"family.queries": 2})
    with (
        np.load(FORMATS / format_name / "frozen/episodes.npz") as expected,
        np.load(tmp_path / "episodes.npz") as actual,
    ):
        assert json.loads(str(expected["about"])).keys() <= json.loads(str(actual["about"])).keys()
        for name in set(expected) - {"about"}:
            np.testing.assert_allclose(actual[name], expected[name], rtol=1e-5)


def test_format_1_run_is_labelled_with_its_version(copy_sample, capsys):
    sample, _ = copy_sample("1/table")
    results = ts.evaluate(sample / "run", episodes=2)
    assert {row.stored_by for row in results} == {"0.1.0"}
    assert "stored by tasksuite 0.1.0," in capsys.readouterr().err


def test_format_1_predictor_is_labelled_with_its_version(copy_sample, capsys):
    sample, _ = copy_sample("1/hausdorff")
    ts.load_predictor(sample / "predictor.safetensors")
    assert "stored by tasksuite 0.1.0," in capsys.readouterr().err


def test_format_1_run_resumes_to_the_uninterrupted_result(copy_sample):
    sample, expected = copy_sample("1/unfinished")
    run = ts.train("line", "maml", sample / "run", steps=20, options=format_samples.UNFINISHED_OPTIONS)
    assert run.log == [pytest.approx(entry, rel=1e-4) for entry in expected["log"]]
    assert (ts.load(run.path).record.format, ts.load(run.path).record.version) == (2, "0.1.0")


def test_format_1_image_run_is_resumed_with_its_own_preprocessing(copy_sample, data):
    sample, _ = copy_sample("1/images")
    family = ts.Trainer(data / "photos", "ridge", format_samples.IMAGE_OPTIONS, out=sample / "run").family
    expected = ts.load(sample / "run").family.episodes("test", [0]).query.x
    assert (family.fit, family.metadata.inputs.format_1_decoding) == ("crop", True)
    np.testing.assert_array_equal(family.episodes("test", [0]).query.x, expected)


def test_format_1_image_run_names_an_option_that_differs(copy_sample, data):
    sample, _ = copy_sample("1/images")
    options = format_samples.IMAGE_OPTIONS | {"family.fit": "squeeze"}
    with pytest.raises(ts.UsageError, match=r"family\.fit is crop there.*stored by tasksuite 0\.1\.0"):
        ts.train(data / "photos", "ridge", sample / "run", steps=5, options=options)


def test_format_1_image_study_keeps_cropping(copy_sample, monkeypatch):
    sample, expected = copy_sample("1/image_study")
    forbid_jobs(monkeypatch)
    results = ts.run(sample / "study/study.toml").results
    assert [row.mean for row in results] == expected["means"]
    assert {(row.family_options["fit"], row.stored_by) for row in results} == {("crop", "0.1.0")}


def test_format_1_study_is_not_reused_after_its_data_change(copy_sample, data, capsys):
    sample, _ = copy_sample("1/image_study")
    stored_files = read_files(sample / "study/scores") | read_files(sample / "study/runs")
    shutil.copy(data / "photos/class0/0.bmp", data / "photos/class0/new.bmp")
    assert {row.stored_by for row in ts.run(sample / "study/study.toml", workers=1).results} == {""}
    assert "2 scores of another version" in capsys.readouterr().err
    assert stored_files.items() <= read_files(sample).items()


def test_format_1_runs_are_scored_on_new_cells_without_training(copy_sample):
    sample, _ = copy_sample("1/sweep_study")
    study_file = sample / "study/study.toml"
    study_file.write_text("shots = [5, 7]\n" + study_file.read_text())
    run_files = read_files(sample / "study/runs")
    results = ts.run(study_file, workers=1).results.only("mse")
    assert [(row.shots, row.stored_by) for row in results] == [(5, "0.1.0"), (7, "0.1.0")] * 2
    assert {path: content for path, content in read_files(sample / "study/runs").items() if content} == run_files


def test_format_1_scores_are_not_given_to_another_swept_value(copy_sample):
    sample, _ = copy_sample("1/sweep_study")
    study_file = sample / "study/study.toml"
    study_file.write_text(study_file.read_text().replace("0.1]", "0.5]"))
    assert [row.stored_by for row in ts.run(study_file, workers=1).results.only("mse")] == ["0.1.0", ""]


def test_format_1_study_accepts_an_option_that_has_no_effect(copy_sample, monkeypatch):
    sample, _ = copy_sample("1/sweep_study")
    study_file = sample / "study/study.toml"
    study_file.write_text("train.entropy = 0.5\n" + study_file.read_text())
    forbid_jobs(monkeypatch)
    assert any("train.entropy has no effect" in note for note in ts.run(study_file).notes)


def test_format_1_published_files_are_archived(copy_sample):
    sample, _ = copy_sample("1/sweep_study")
    (sample / "notes.txt").write_text("outside")
    (sample / "study/results.csv").write_text("edited")
    (sample / "study/study.json").write_text('{"format": 1, "published": ["results.csv", "../notes.txt"]}')
    ts.run(sample / "study/study.toml")
    assert (sample / "study/format-1/results.csv").read_text() == "edited"
    assert (sample / "notes.txt").exists()


def test_edited_log_of_an_unfinished_run_is_not_overwritten(copy_sample):
    sample, _ = copy_sample("1/unfinished")
    with (sample / "run/log.jsonl").open("a") as log:
        log.write("my notes\n")
    with pytest.raises(ts.UsageError, match=r"log\.jsonl was modified"):
        ts.train("line", "maml", sample / "run", steps=20, options=format_samples.UNFINISHED_OPTIONS)


@pytest.mark.slow
def test_format_1_environment_family_opens_with_the_first_adapter(tmp_path):
    code = tmp_path / "poles.py"
    code.write_text("import gymnasium\ndef create_pole(rng):\n    return gymnasium.make('CartPole-v1', 5)")
    options = {"train.val_episodes": 2, "train.tasks": 4}
    run = ts.train(f"{code}:create_pole", "rl2", tmp_path / "run", steps=1, options=options)
    assert run.record.family_options.pop("adapter_version") == 2
    run.record.model_copy(update={"format": 1}).save(run.path)
    assert ts.load(run.path, code).family.adapter_version == 1
