"""Fixtures for the tests of studies."""

import csv
import gzip

import pytest

import tasksuite as ts
from tasksuite.studies import report
from tasksuite.studies.definition import parse_study
from tasksuite.studies.planner import build_plan

UNTRAINED_LEARNERS = {"nearest", "random", "mean"}


@pytest.fixture
def skip_report(monkeypatch):
    """Skip rendering the report, which takes most of a small study's time."""
    monkeypatch.setattr(report, "render_files", lambda *arguments: {})


@pytest.fixture
def report_items(monkeypatch):
    """The tables and charts of the report by title, filled in when a study runs. They are not rendered."""
    items = {}

    def collect_items(report_data, *arguments):
        items.update({item.title: item for section in report.build_sections(report_data) for item in section.items})
        return {}

    monkeypatch.setattr(report, "render_files", collect_items)
    return items


@pytest.fixture
def run_small_study(tmp_path, skip_report):
    """A function that runs a study of few steps and episodes in `tmp_path`, with no report."""

    def run_study(families, learners, **keys):
        study = {"families": families, "learners": learners, "steps": 2, "episodes": 20, "adaptation": []}
        if not UNTRAINED_LEARNERS.issuperset(learners.split(",")):
            study["train.val_episodes"] = 2
        return ts.run(study | keys, tmp_path, workers=1)

    return run_study


@pytest.fixture
def plan_jobs():
    """A function that returns the jobs of a study without running them."""

    def list_jobs(families, learners, **keys):
        plan = build_plan(parse_study({"families": families, "learners": learners, "episodes": 2, **keys}))
        return [job for candidate in plan.candidates for job in candidate.jobs]

    return list_jobs


@pytest.fixture
def read_csv():
    """A function that returns the rows of a plain or gzipped CSV file as dictionaries."""

    def read_rows(path):
        open_file = gzip.open if path.suffix == ".gz" else open
        with open_file(path, "rt", encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    return read_rows
