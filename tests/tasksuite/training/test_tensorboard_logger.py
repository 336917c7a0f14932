"""Event files, as TensorBoard reads them."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tasksuite as ts
from tasksuite.core import errors

OPTIONS = {"train.validate_every": 2, "train.val_episodes": 4, "train.lr": 0.004}
LOGGING_OPTIONS = OPTIONS | {"train.tensorboard": True}


class Interrupter(ts.Callback):
    def on_step(self, context, loss):
        if context.step == 3:
            raise KeyboardInterrupt


def read_scalars(directory, tag):
    return [(event.step, event.value) for event in EventAccumulator(str(directory)).Reload().Scalars(tag)]


def test_scalars_match_log_and_schedule(tmp_path):
    run = ts.train("line", "cnp", steps=4, options=OPTIONS, callbacks=[ts.TensorBoardLogger(tmp_path)])
    assert dict(read_scalars(tmp_path, "val/mse")) == pytest.approx({row["step"]: row["val_mse"] for row in run.log})
    assert dict(read_scalars(tmp_path, "train/learning_rate")) == pytest.approx({1: 4e-3, 2: 3e-3, 3: 2e-3, 4: 1e-3})
    losses = dict(read_scalars(tmp_path, "train/loss"))
    assert (losses[1] + losses[2]) / 2 == pytest.approx(run.log[0]["loss"])


def test_resumed_run_has_each_step_once(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        ts.train("line", "cnp", tmp_path, steps=4, options=LOGGING_OPTIONS, callbacks=[Interrupter()])
    (first_file,) = tmp_path.glob("events.*")
    first_file.rename(tmp_path / "events.out.tfevents.0")  # Files of the same second may sort in either order.
    ts.train("line", "cnp", tmp_path, steps=4, options=LOGGING_OPTIONS)
    assert [step for step, _ in read_scalars(tmp_path, "train/loss")] == [1, 2, 3, 4]


def test_logging_can_start_on_resuming(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        ts.train("line", "cnp", tmp_path, steps=4, options=OPTIONS, callbacks=[Interrupter()])
    ts.train("line", "cnp", tmp_path, steps=4, options=LOGGING_OPTIONS)
    assert [step for step, _ in read_scalars(tmp_path, "train/loss")] == [3, 4]


@pytest.mark.parametrize("arguments", [{"options": LOGGING_OPTIONS}, {"callbacks": [ts.TensorBoardLogger()]}])
def test_logging_without_directory_is_refused(arguments):
    with pytest.raises(ts.UsageError, match="Pass out"):
        ts.train("line", "cnp", steps=2, **arguments)


def test_missing_extra_is_reported_before_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda module: None)
    with pytest.raises(ts.UsageError, match=r"\.\[tensorboard\]"):
        ts.train("line", "cnp", tmp_path / "run", steps=2, options=LOGGING_OPTIONS)
    assert not (tmp_path / "run").exists()
