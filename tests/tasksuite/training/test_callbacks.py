"""The events of a run, requests to stop, and exceptions in callbacks."""

import re
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.training.callbacks import CallbackDispatcher

OPTIONS = {"train.validate_every": 2, "train.val_episodes": 4, "train.tasks": 4}


class EventRecorder(ts.Callback):
    def __init__(self, failing_event=None, stopping_event=None):
        self.events = []
        self.losses = []
        self.metrics = []
        self.failing_event = failing_event
        self.stopping_event = stopping_event

    def record_event(self, name, context):
        event = f"{name} {context.step}"
        self.events.append(event)
        if event == self.failing_event:
            raise ConnectionError
        if event == self.stopping_event:
            context.request_stop("test")

    def on_start(self, context):
        self.record_event("start", context)

    def on_step(self, context, loss):
        self.losses.append(loss)
        self.record_event("step", context)

    def on_validation(self, context, metrics):
        self.metrics.append({"step": context.step, **metrics})
        self.record_event("validation", context)

    def on_end(self, context, run):
        self.record_event("end", context)

    def close(self):
        self.events.append("close")


def train_run(directory=None, callbacks=(), steps=6):
    return ts.train("line", "cnp", directory, steps=steps, options=OPTIONS, callbacks=callbacks)


def test_events_arrive_in_order():
    recorder = EventRecorder()
    train_run(callbacks=[recorder], steps=3)
    expected = ["start 0", "step 1", "step 2", "validation 2", "step 3", "validation 3", "end 3", "close"]
    assert recorder.events == expected


def test_events_have_logged_values():
    recorder = EventRecorder()
    run = train_run(callbacks=[recorder])
    assert recorder.metrics == run.log
    assert sum(recorder.losses[:2]) / 2 == run.log[0]["loss"]


def test_training_mode_is_restored_after_callback():
    modes = []

    class EvalModeSetter(ts.Callback):
        def on_step(self, context, loss):
            modes.append(context.learner.training)
            context.learner.eval()

    train_run(callbacks=[EvalModeSetter()], steps=3)
    assert modes == [True] * 3


def test_steps_dispatch_nothing_without_step_handler(monkeypatch):
    monkeypatch.setattr(CallbackDispatcher, "dispatch_step", lambda *_: pytest.fail("A step was dispatched."))
    train_run(callbacks=[ts.Callback()])


@pytest.mark.parametrize(("event", "expected_step"), [("start 0", 1), ("step 3", 3), ("validation 4", 4)])
def test_stopped_run_is_validated_and_finished(event, expected_step, tmp_path):
    train_run(tmp_path, [EventRecorder(stopping_event=event)])
    run = ts.load(tmp_path)
    assert (run.record.finished, run.record.stop_reason) == (True, "test")
    assert run.record.step == run.log[-1]["step"] == expected_step


def test_stopped_run_has_best_weights():
    class WeightCorrupter(ts.Callback):
        def on_step(self, context, loss):
            if context.step == 3:
                for parameter in context.learner.parameters():
                    parameter.data.add_(0.3)
                context.request_stop()

    run = train_run(callbacks=[WeightCorrupter()])
    assert run.record.best_step == 2
    assert ts.evaluate(run, split="val", episodes=4)[0].mean == pytest.approx(run.log[0]["val_mse"])


def test_repeating_stopped_run_has_no_events_and_writes_nothing(tmp_path):
    train_run(tmp_path, [EventRecorder(stopping_event="step 3")])
    expected_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    recorder = EventRecorder()
    assert train_run(tmp_path, [recorder]).record.step == 3
    assert recorder.events == []
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected_files


@pytest.mark.parametrize(
    ("event", "checkpoint_step"), [("start 0", 0), ("step 3", 2), ("validation 4", 2), ("end 6", 6)]
)
def test_exception_keeps_checkpoint_and_run_resumes(event, checkpoint_step, tmp_path):
    recorder = EventRecorder(failing_event=event)
    with pytest.raises(ConnectionError):
        train_run(tmp_path, [recorder])
    assert recorder.events[-2:] == [event, "close"]
    assert ts.load(tmp_path).record.step == checkpoint_step
    resumed = train_run(tmp_path)
    expected = train_run()
    assert resumed.log == expected.log
    assert_close(resumed.learner.state_dict(), expected.learner.state_dict(), atol=0, rtol=0)


class MisnamedHandler(ts.Callback):
    def on_train_end(self, context):
        pass


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (ts.Callback(), "must be a list"),
        ([ts.Callback], "must hold instances"),
        ([print], "must hold instances"),
        ([MisnamedHandler()], "on_train_end would never be called"),
    ],
)
def test_invalid_callbacks_are_refused(callbacks, message):
    with pytest.raises(ts.UsageError, match=message):
        train_run(callbacks=callbacks)


def run_manual_example(keyword):
    page = (Path(__file__).parents[3] / "docs/how-to/control-training.md").read_text(encoding="utf-8")
    namespace = {"ts": ts}
    exec(next(code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if keyword in code), namespace)
    return namespace


def test_wandb_example_logs_each_validation():
    wandb_run = MagicMock(summary={})
    run = train_run(callbacks=[run_manual_example("WandbLogger")["WandbLogger"](wandb_run)])
    assert wandb_run.config.update.call_args.args[0]["train.steps"] == 6
    assert [call.kwargs | call.args[0] for call in wandb_run.log.call_args_list] == run.log
    assert wandb_run.summary == {"best_step": run.record.best_step}


@pytest.mark.slow
def test_optuna_example_prunes_trials():
    study = run_manual_example("OptunaPruning")["study"]
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
