"""The manual's examples run, with shortened training and evaluation, and its generated pages are current."""

import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch import nn

import tasksuite as ts
from tasksuite.agents.networks import hubs, pretrained
from tasksuite.core.registry import TARGETS
from tasksuite.studies import report
from tasksuite.studies import run as study_runner
from tasksuite.training import validation

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"```(python|console|toml)\n(.*?)```", re.DOTALL)


def read_page(path):
    return path.read_text(encoding="utf-8")


@pytest.fixture
def short_experiments(monkeypatch):
    """Limits training to 2 steps, and validation and evaluation to a few episodes."""
    train = ts.train
    evaluate = ts.evaluate
    run_study = study_runner.run_study
    compute_baseline_scores = validation.compute_baseline_scores

    def run_short_study(study, output_directory, study_path, worker_count, progress, ray_address):
        short_study = replace(study, steps=2, episodes=3, seeds=1)
        return run_study(short_study, output_directory, study_path, 1, False, ray_address)

    class ShortScorer(validation.Scorer):
        def __call__(self, family, episode_count):
            return super().__call__(family, 2)

    def train_briefly(*args, **kwargs):
        return train(*args, **kwargs | {"steps": 4 if kwargs.get("extend") else 2})

    monkeypatch.setitem(vars(ts), "train", train_briefly)
    monkeypatch.setitem(vars(ts), "evaluate", lambda *args, **kwargs: evaluate(*args, **kwargs | {"episodes": 3}))
    monkeypatch.setattr(study_runner, "run_study", run_short_study)
    monkeypatch.setattr(report, "render_files", lambda *args: {})
    monkeypatch.setattr(validation, "Scorer", ShortScorer)
    monkeypatch.setattr(
        validation,
        "compute_baseline_scores",
        lambda family, split, episode_count, *args: compute_baseline_scores(family, split, 2, *args),
    )


@pytest.fixture
def stub_pretrained_models(monkeypatch):
    """Replaces every pretrained model with average pooling of its input and mask, so nothing is downloaded."""

    def preprocess(inputs):
        return torch.stack([inputs, inputs != 0], 1).flatten(2).float()

    network = nn.Sequential(nn.AdaptiveAvgPool1d(8), nn.Flatten())
    monkeypatch.setattr(hubs, "resolve_source", lambda name, is_text: hubs.ModelSource("hf", name, "stub", is_text))
    monkeypatch.setattr(pretrained, "_load_cached_model", lambda source: (preprocess, network))


@pytest.mark.slow
@pytest.mark.usefixtures("short_experiments", "stub_pretrained_models")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE_BLOCK.search(read_page(page))], ids=lambda page: page.name
)
def test_examples_run(page, cli, monkeypatch, request):
    page_module = ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", page_module)
    for language, code in CODE_BLOCK.findall(read_page(page)):
        if language == "console" and "omniglot" in code:
            request.getfixturevalue("omniglot_directory")
        if language == "python":
            exec(code, vars(page_module))
        file_name_comment = re.match(r"# (\w+\.py)\n", code)
        if file_name_comment:
            Path(file_name_comment[1]).write_text(code)
        if language == "toml":
            Path("example.toml").write_text(code)
            assert not ts.run("example.toml").failures
        if language == "console":
            for command in code.splitlines():
                status, _, errors = cli(command.removeprefix("tasksuite "))
                assert status == 0, errors


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\(([^)#]+)", read_page(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_generated_pages_are_current():
    for page, render_page in runpy.run_path(ROOT / "experiments/manual.py")["PAGE_RENDERERS"].items():
        assert read_page(ROOT / "docs" / page) == render_page(), "Run python experiments/manual.py."


def test_every_option_has_a_description():
    assert re.findall(r"^\| `(\w+)` \|[^|]*\|\s*\|$", read_page(ROOT / "docs/reference/options.md"), re.MULTILINE) == []


def test_api_page_lists_every_public_name():
    documented_names = set(
        re.findall(r"^::: tasksuite\.(\w+)", read_page(ROOT / "docs/reference/api.md"), re.MULTILINE)
    )
    assert documented_names == {*ts.__all__, "agents", "inference", "protocol"}


def test_every_family_and_learner_is_described_in_a_hand_written_page():
    manual = "".join(read_page(page) for page in PAGES if page.name not in ("pairs.md", "options.md"))
    assert [name for name in (*TARGETS["family"], *TARGETS["learner"]) if f"`{name}`" not in manual] == []
