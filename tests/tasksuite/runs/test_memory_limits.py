"""Refusal of work that would exhaust memory."""

import re

import pytest
from torch import nn

import tasksuite as ts
from tasksuite.core.memory import GIB, measure_peak_bytes

OVERSIZED = {"family.queries": 10**8}


@pytest.mark.parametrize(
    "run_command",
    [
        lambda: ts.evaluate("mean", "sinusoid", options=OVERSIZED),
        lambda: ts.train("sinusoid", "maml", options=OVERSIZED),
        lambda: ts.show("sinusoid", "episode.png", options=OVERSIZED),
        lambda: ts.freeze("sinusoid", "episodes.npz", options=OVERSIZED),
        lambda: ts.compare("sinusoid", "mean", "study", options=OVERSIZED),
        lambda: ts.check("sinusoid", OVERSIZED),
    ],
    ids=["evaluate", "train", "show", "freeze", "compare", "check"],
)
def test_episode_above_the_item_limit_is_refused(run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ts.UsageError, match=r"family\.queries=100000000 has 100,000,005 items"):
        run_command()


@pytest.mark.slow
def test_episode_above_the_byte_limit_is_refused(write_classes):
    with pytest.raises(ts.UsageError, match=r"takes 2\.1 GiB.*family\.image_size"):
        ts.evaluate("nearest", ts.family(write_classes(), image_size=2000, shots=3, queries=5, ways=6), split="all")


def test_oversized_meta_batch_is_refused():
    with pytest.raises(ts.UsageError, match=r"30,000,000,000 items.*train\.tasks"):
        ts.Trainer("sinusoid", "cnp", {"train.tasks": 10**9, "train.shots": 5})


@pytest.mark.slow
def test_evaluation_above_the_memory_limit_is_refused(monkeypatch):
    monkeypatch.setenv("TASKSUITE_MEMORY", "1")
    with pytest.raises(ts.UsageError, match=r"200,000 queries needs about 3\.\d GiB"):
        ts.evaluate("posterior", "sinusoid", options={"family.queries": 200_000})


@pytest.mark.slow
def test_training_estimate_is_close_to_the_measured_peak(monkeypatch):
    backbone = nn.Sequential(nn.Linear(1, 4096), nn.Tanh(), nn.Linear(4096, 8))
    options = {"learner.backbone": backbone, "family.queries": 10_000, "train.tasks": 1, "train.shots": 5}
    expected = measure_peak_bytes(ts.Trainer("sinusoid", "ridge", options).step) / GIB
    monkeypatch.setenv("TASKSUITE_MEMORY", str(0.7 * expected))
    with pytest.raises(ts.UsageError, match=r"train\.memory") as error:
        ts.Trainer("sinusoid", "ridge", options)
    assert float(re.search(r"about ([\d.]+) GiB", str(error.value))[1]) == pytest.approx(expected, abs=0.06)
