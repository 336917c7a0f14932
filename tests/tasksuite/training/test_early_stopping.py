"""`train.early_stopping`: its rule, resuming, and the run's identity."""

import json

import pytest

import tasksuite as ts
from tasksuite.training.early_stopping import count_validations_since_improvement

# No validation improves by this margin, so the run stops at its third.
OPTIONS = {"train.validate_every": 2, "train.val_episodes": 4, "train.early_stopping": 2, "train.min_delta": 1000}


@pytest.mark.parametrize(
    ("scores", "min_delta", "expected_count"),
    [([1, 2, 3], 0, 0), ([1, 3, 2, 3], 0, 2), ([-3, -4, -2], 0, 0), ([1, 1.3], 0.5, 1), ([1, 1.3, 1.6], 0.5, 0)],
)
def test_count_of_validations_since_improvement(scores, min_delta, expected_count):
    assert count_validations_since_improvement(scores, min_delta) == expected_count


@pytest.mark.parametrize("family", ["line", "line+sinusoid"])
def test_resumed_run_stops_at_same_step(family, tmp_path):
    class Interrupter(ts.Callback):
        def on_step(self, context, loss):
            if context.step == 5:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ts.train(family, "cnp", tmp_path, steps=20, options=OPTIONS, callbacks=[Interrupter()])
    record = ts.train(family, "cnp", tmp_path, steps=20, options=OPTIONS).record
    assert (record.step, record.stop_reason) == (6, "train.early_stopping=2")


def test_decreasing_error_does_not_stop_run():
    options = OPTIONS | {"train.min_delta": 0, "train.early_stopping": 1, "train.validate_every": 10}
    assert ts.train("line", "cnp", steps=30, options=options).record.stop_reason is None


def test_early_stopping_is_part_of_identity(tmp_path):
    ts.train("line", "cnp", tmp_path, steps=1, options={"train.early_stopping": 2})
    with pytest.raises(ts.UsageError, match=r"train\.early_stopping is 2 there and None here"):
        ts.train("line", "cnp", tmp_path, steps=1)


def test_record_omits_unused_fields(tmp_path):
    ts.train("line", "cnp", tmp_path, steps=1)
    content = json.loads((tmp_path / "run.json").read_text())
    assert {"stop_reason", "extensions", "early_stopping", "min_delta"}.isdisjoint([*content, *content["train"]])


def test_min_delta_alone_is_refused():
    with pytest.raises(ts.UsageError, match=r"train\.min_delta has no effect"):
        ts.Trainer("line", "cnp", {"train.min_delta": 0.1})


@pytest.mark.slow
def test_study_stops_early_and_reuses_run_when_logging_changes(tmp_path):
    for is_logged in (True, False):
        options = OPTIONS | {"train.tensorboard": is_logged, "train.optimiser": "SGD(momentum=0.9)"}
        assert not ts.compare(["line"], "cnp", tmp_path, steps=20, episodes=3, options=options, workers=1).failures
    (directory,) = (tmp_path / "runs").iterdir()
    assert ts.load(directory).record.step == 6
    assert len(list(directory.glob("events.out.tfevents.*"))) == 1
