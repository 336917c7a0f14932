"""Seeded losses stay the same, and a format-1 run of every learner and backbone gives its stored scores."""

import json
import runpy
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import tasksuite as ts

DIRECTORY = Path(__file__).parent
pins = SimpleNamespace(**runpy.run_path(DIRECTORY / "create_pins.py"))
CASES = pins.list_cases()
ADDED_CASES = pins.list_added_cases()
REFERENCE_POLICIES = (
    "karel-search scratch hausdorff random foreground mean nearest copy common-change posterior greedy ucb gittins "
    "thompson optimal psrl oracle kde"
)


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    with zipfile.ZipFile(DIRECTORY / "format_1_runs.zip") as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture(params=CASES)
def case_name(request):
    if CASES[request.param][0].startswith(("omniglot", "segmentation")):
        request.getfixturevalue("omniglot_directory")
    return request.param


def test_every_learner_but_the_references_has_a_case():
    pinned_learners = {learner for _, learner, _ in (CASES | ADDED_CASES).values()}
    assert {entry["name"] for entry in ts.catalogue().learners} - pinned_learners == set(REFERENCE_POLICIES.split())


@pytest.mark.slow
def test_seeded_losses_are_unchanged(case_name):
    expected = json.loads((DIRECTORY / "losses.json").read_text())[case_name]
    assert pins.compute_losses(*CASES[case_name]) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("name", ADDED_CASES)
def test_seeded_losses_and_score_of_added_learner_are_unchanged(name):
    expected = json.loads((DIRECTORY / "added_learners.json").read_text())[name]
    assert pins.compute_added_pins(*ADDED_CASES[name]) == pytest.approx(expected, rel=2e-3)


@pytest.mark.slow
def test_format_1_run_gives_its_stored_scores(case_name, runs_directory):
    expected = json.loads((runs_directory / "scores.json").read_text())[case_name]
    actual = pins.compute_scores(runs_directory / case_name, CASES[case_name][0])
    assert actual == pytest.approx(expected, rel=1e-3, abs=1e-6)
