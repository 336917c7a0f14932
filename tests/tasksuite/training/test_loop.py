"""Complete runs: resuming, divergence, selection of the best weights, and protection of the output directory."""

import itertools
import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from torch import nn

import tasksuite as ts
from tasksuite.core import atomic_io

FAST_OPTIONS = {"train.validate_every": 5, "train.val_episodes": 4}
EXPERIMENTS = {
    "regression": ("sinusoid", "transformer", {"train.shots": "2,3,4", "train.tasks": 4}),
    "dropout": ("line", "maml", {"learner.backbone": nn.Sequential(nn.Linear(1, 8), nn.Dropout())}),
    "images": ("glyphs", "protonet", {"train.pool": 6, "train.tasks": 2}),
    "rewards": ("bandit", "rl2", {"train.tasks": 16}),
}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def assert_equal_checkpoints(directory, expected_directory):
    tensors, _ = atomic_io.load_tensors(directory / "checkpoint.safetensors")
    expected, _ = atomic_io.load_tensors(expected_directory / "checkpoint.safetensors")
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)


def call_before_step(monkeypatch, step, callback):
    take_step = ts.Trainer.step

    def take_patched_step(trainer):
        if trainer.steps == step:
            callback(trainer)
        return take_step(trainer)

    monkeypatch.setattr(ts.Trainer, "step", take_patched_step)


def raise_interrupt(*args):
    raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_interrupted_run_resumes_exactly(experiment, tmp_path, monkeypatch):
    family, learner, options = EXPERIMENTS[experiment]

    def train_run(name):
        return ts.train(family, learner, tmp_path / name, steps=20, options=FAST_OPTIONS | options)

    uninterrupted_run = train_run("uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call_before_step(patch, 12, raise_interrupt)
        train_run("resumed")
    call_before_step(monkeypatch, 9, lambda trainer: pytest.fail("The run did not resume from step 10."))
    assert train_run("resumed").log == uninterrupted_run.log
    assert_equal_checkpoints(tmp_path / "resumed", tmp_path / "uninterrupted")


@pytest.fixture(scope="module")
def uninterrupted_directory(tmp_path_factory):
    return ts.train("sinusoid", "maml", tmp_path_factory.mktemp("run"), steps=10, options=FAST_OPTIONS).path


@pytest.mark.slow
@pytest.mark.parametrize("failing_write", range(1, 10))
def test_run_resumes_after_kill_during_any_write(failing_write, uninterrupted_directory, tmp_path, monkeypatch):
    write_numbers = itertools.count(1)

    def synchronize_file(descriptor):
        if next(write_numbers) == failing_write:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", synchronize_file)
        patch.setattr(Path, "unlink", lambda *args, **kwargs: None)  # A killed process deletes no temporary file.
        ts.train("sinusoid", "maml", tmp_path, steps=10, options=FAST_OPTIONS)
    ts.train("sinusoid", "maml", tmp_path, steps=10, options=FAST_OPTIONS)
    assert_equal_checkpoints(tmp_path, uninterrupted_directory)
    assert read_files(tmp_path).keys() == read_files(uninterrupted_directory).keys()


def test_nan_stops_run_and_keeps_last_checkpoint(tmp_path, monkeypatch):
    call_before_step(monkeypatch, 7, lambda trainer: trainer.strategies[0].parameters[0].data.fill_(torch.nan))
    with pytest.raises(ts.DivergedError, match=r"at step 8\..*checkpoint of step 5"):
        ts.train("sinusoid", "maml", tmp_path, steps=20, options=FAST_OPTIONS)
    results = ts.evaluate(tmp_path, episodes=5)
    assert results[0].mean < 20
    assert "unfinished: 5 of 20" in str(results)


def test_run_has_weights_with_best_validation_score(monkeypatch):
    call_before_step(monkeypatch, 12, lambda trainer: trainer.learner.network.head.out.bias.data.add_(50))
    run = ts.train("sinusoid", "fomaml", steps=15, options=FAST_OPTIONS | {"learner.inner_steps": 0})
    assert run.record.best_step < 15
    best_mse = min(entry["val_mse"] for entry in run.log)
    assert ts.evaluate(run, split="val", episodes=4)[0].mean == pytest.approx(best_mse)


def test_different_options_do_not_overwrite_run(tmp_path):
    ts.train("sinusoid", "maml", tmp_path, steps=2)
    expected_files = read_files(tmp_path)
    with pytest.raises(ts.UsageError, match=r"another run: train\.seed is 0 there and 1 here"):
        ts.train("sinusoid", "maml", tmp_path, steps=2, seed=1)
    assert read_files(tmp_path) == expected_files


def test_directory_with_other_files_is_rejected(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ts.UsageError, match="other files"):
        ts.train("sinusoid", "maml", tmp_path, steps=2)
    assert read_files(tmp_path) == {"notes.txt": b"mine"}


@pytest.mark.slow
def test_locked_directory_is_rejected(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(ts.UsageError, match="Another process"):
        ts.train("sinusoid", "maml", tmp_path, steps=2)


def test_damaged_checkpoint_is_rejected_without_changing_files(tmp_path):
    ts.train("sinusoid", "maml", tmp_path, steps=2)
    (tmp_path / "checkpoint.safetensors").write_bytes(b"")
    expected_files = read_files(tmp_path)
    with pytest.raises(ts.UsageError, match="damaged: checkpoint"):
        ts.train("sinusoid", "maml", tmp_path, steps=2)
    assert read_files(tmp_path) == expected_files


@pytest.mark.slow
def test_seed_determines_run_without_changing_global_generator():
    rng_state = torch.get_rng_state()
    log, repeated_log, other_log = (ts.train("sinusoid", "maml", steps=3, seed=seed).log for seed in (0, 0, 1))
    assert log == repeated_log != other_log
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.slow
def test_training_never_samples_test_split(monkeypatch):
    create_streams = ts.Family.streams
    sampled_splits = set()

    def record_split(family, split, indices):
        sampled_splits.add(split)
        return create_streams(family, split, indices)

    monkeypatch.setattr(ts.Family, "streams", record_split)
    ts.train("gp", "recurrent", steps=2)
    assert sampled_splits == {"train", "val"}
