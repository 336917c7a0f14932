"""Continuing a finished run to more steps."""

import pytest
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.core import atomic_io

OPTIONS = {"train.validate_every": 2, "train.val_episodes": 4, "train.tasks": 4, "train.lr": 0.008}


class RateRecorder(ts.Callback):
    def __init__(self, interrupted_step=None):
        self.rates = []
        self.interrupted_step = interrupted_step

    def on_step(self, context, loss):
        self.rates.append(context.learning_rate)
        if context.step == self.interrupted_step:
            raise KeyboardInterrupt


def train_run(directory, steps, options=None, **arguments):
    return ts.train("line", "cnp", directory, steps=steps, options=OPTIONS | (options or {}), **arguments)


def read_checkpoint(run):
    return atomic_io.load_tensors(run.path / "checkpoint.safetensors")[0]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def source(tmp_path):
    return train_run(tmp_path / "short", 4).path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "schedule"),
    [
        ("muon", "constant"),
        ("Adam", "constant"),
        ("SGD(momentum=0.9)", "StepLR(step_size=3)"),
        ("adam", "ReduceLROnPlateau(patience=1, threshold=1000)"),
    ],
)
def test_extension_equals_long_run_if_schedule_ignores_length(optimizer, schedule, tmp_path):
    options = {"train.optimiser": optimizer, "train.schedule": schedule}
    train_run(tmp_path / "short", 4, options)
    extended = train_run(tmp_path / "extended", 8, options, extend=tmp_path / "short")
    expected = train_run(tmp_path / "long", 8, options)
    assert extended.log == expected.log
    assert_close(read_checkpoint(extended), read_checkpoint(expected), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["linear", "cosine", "CosineAnnealingLR", "OneCycleLR(max_lr=0.01)"])
def test_added_steps_follow_schedule_of_new_length(schedule, tmp_path):
    options = {"train.optimiser": "Adam", "train.schedule": schedule}
    train_run(tmp_path, 4, options)
    actual = RateRecorder()
    expected = RateRecorder()
    train_run(None, 8, options, extend=tmp_path, callbacks=[actual])
    train_run(None, 8, options, callbacks=[expected])
    assert actual.rates == expected.rates[4:]


def test_source_is_unchanged(source, tmp_path):
    expected_files = read_files(source)
    train_run(tmp_path / "long", 8, extend=source)
    assert read_files(source) == expected_files


def test_record_lists_each_extension(source, tmp_path):
    train_run(tmp_path / "long", 6, extend=source)
    train_run(tmp_path / "longer", 8, extend=tmp_path / "long")
    extensions = ts.load(tmp_path / "longer").record.extensions
    assert [(extension.step, extension.planned_steps) for extension in extensions] == [(4, 4), (6, 6)]


def test_interrupted_extension_resumes_exactly(source, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train_run(tmp_path / "resumed", 8, extend=source, callbacks=[RateRecorder(interrupted_step=7)])
    recorder = RateRecorder()
    resumed = train_run(tmp_path / "resumed", 8, extend=source, callbacks=[recorder])
    expected = train_run(tmp_path / "uninterrupted", 8, extend=source)
    assert len(recorder.rates) == 2
    assert_close(read_checkpoint(resumed), read_checkpoint(expected), atol=0, rtol=0)


def test_stopped_run_continues_without_early_stopping(tmp_path):
    assert train_run(tmp_path, 8, {"train.early_stopping": 1, "train.min_delta": 1000}).record.step == 4
    extended = train_run(None, 8, extend=tmp_path)
    assert extended.record.stop_reason is None
    assert extended.log == train_run(None, 8).log


def test_extended_run_is_not_reused_as_plain_run(source, tmp_path):
    train_run(tmp_path / "long", 8, extend=source)
    with pytest.raises(ts.UsageError, match=r"another run: extend is checkpoint \w+ of step 4 there"):
        train_run(tmp_path / "long", 8)


def test_more_steps_in_same_directory_suggest_extension(source):
    with pytest.raises(ts.UsageError, match="--extend"):
        train_run(source, 8)


@pytest.mark.parametrize(
    ("name", "steps", "options", "message"),
    [
        ("short", 8, {}, "never modified"),
        ("long", 4, {}, "already has 4 steps"),
        ("long", 8, {"train.seed": 1}, r"train\.seed is 0 there and 1 here"),
    ],
)
def test_invalid_extension_is_refused_before_writing(name, steps, options, message, source, tmp_path):
    with pytest.raises(ts.UsageError, match=message):
        train_run(tmp_path / name, steps, options, extend=source)
    assert list(tmp_path.iterdir()) == [source]


def test_unfinished_source_is_refused(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train_run(tmp_path, 4, callbacks=[RateRecorder(interrupted_step=3)])
    with pytest.raises(ts.UsageError, match="unfinished: 2 of 4"):
        train_run(None, 8, extend=tmp_path)


def test_command_extends_run(cli):
    cli("train line cnp --steps 2 --out short")
    assert cli("train line cnp --steps 3 --out long --extend short")[0] == 0
    assert ts.load("long").record.extensions[0].step == 2
