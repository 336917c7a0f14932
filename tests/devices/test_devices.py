"""Training on an accelerator: always on a simulated device, and also on a GPU if there is one."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.protocol.runner import map_tensors
from tasksuite.runs import factory
from tasksuite.training import loop
from tasksuite.training.batch_source import BatchSource
from tasksuite.training.recipe import Recipe

from .simulated_device import CPU, DEVICE, simulate_device

REQUIRES_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")
SUBPOOL_OPTIONS = {"train.pool": 6, "train.tasks": 2}


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=REQUIRES_GPU)])
def use_accelerator(request, monkeypatch):
    """A context manager within which the device `cuda` works. It yields any synchronizations that are counted."""
    if request.param == "cuda":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        return lambda: nullcontext({})
    monkeypatch.setattr(factory, "resolve_device", lambda name: DEVICE if name == "cuda" else CPU)
    return simulate_device


def take_steps(trainer, step_count=2):
    return [float(trainer.step()) for _ in range(step_count)]


def test_simulated_device_rejects_mixed_devices():
    with simulate_device() as sync_counts:
        x = torch.arange(3.0, device=DEVICE) + 1
        with pytest.raises(RuntimeError, match="two devices"):
            x + torch.ones(3)
        assert not sync_counts


def test_simulated_device_counts_synchronizations():
    with simulate_device() as sync_counts:
        x = torch.arange(3.0, device=DEVICE) + 1
        assert float(x.sum()) == 6
        assert x[x > 1].tolist() == [2, 3]
        assert sync_counts.total() == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "learner", "options"),
    [
        ("sinusoid", "maml", {}),
        ("gp", "transformer", {"train.tasks": 2}),
        ("density-2d", "cnp", {}),
        ("glyphs", "protonet", SUBPOOL_OPTIONS),
        ("glyphs", "ridge", {"train.pool": 0, "train.tasks": 2}),
    ],
)
def test_supervised_step_samples_on_device_without_synchronizing(use_accelerator, family, learner, options):
    expected = take_steps(ts.Trainer(family, learner, options | {"train.device": "cpu"}))
    with use_accelerator() as sync_counts:
        trainer = ts.Trainer(family, learner, options | {"train.device": "cuda"})
        batch_source = trainer.strategies[0].batch_source
        first_loss = trainer.step()
        sync_counts.clear()
        second_loss = trainer.step()
        batch_source.get_batch(1000)  # This step is beyond the prefetched ones.
        assert not sync_counts
        assert [float(first_loss), float(second_loss)] == pytest.approx(expected, rel=5e-3)
        assert batch_source.sampling_device == trainer.device


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("line", {}), ("sine-line", {}), ("pose", {"objects": "glyphs"}), ("glyphs", {"labelled": 0.5})],
)
def test_family_that_declares_device_sampling_gives_same_batch_as_on_cpu(use_accelerator, name, options):
    family = ts.family(name, **options)
    learner = ts.learner("random", family)
    expected = BatchSource(family, learner, Recipe(tasks=2), CPU).get_batch(0)
    with use_accelerator():
        batch_source = BatchSource(family, learner, Recipe(tasks=2), factory.resolve_device("cuda"))
        assert batch_source.sampling_device != CPU
        assert_close(map_tensors(torch.Tensor.cpu, batch_source.get_batch(0)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family_options", [{"family.label_noise": 0.2}, {"family.shot_ratio": (1, 2)}], ids=str)
def test_family_without_device_sampling_is_sampled_on_cpu(use_accelerator, family_options):
    options = SUBPOOL_OPTIONS | family_options | {"learner.backbone": "mlp"}
    expected = take_steps(ts.Trainer("glyphs", "protonet", options | {"train.device": "cpu"}))
    with use_accelerator():
        trainer = ts.Trainer("glyphs", "protonet", options | {"train.device": "cuda"})
        assert take_steps(trainer) == pytest.approx(expected, rel=5e-3)
        assert trainer.strategies[0].batch_source.sampling_device == CPU


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bandit", {}),
        ("bandit", {"kind": "gaussian"}),
        ("tabular-mdp", {"horizon": 3}),
        ("navigation", {"horizon": 3}),
        ("dark-room", {"horizon": 3}),
        ("control", {"horizon": 3}),
        ("control", {"system": "cartpole", "horizon": 25}),  # Some rollouts terminate early.
    ],
)
def test_environment_plays_on_device_as_on_cpu(use_accelerator, name, options):
    family = ts.family(name, shots=2, **options)
    expected = ts.play(ts.learner("random", family), family.episodes("train", range(6))).rounds
    with use_accelerator():
        device = factory.resolve_device("cuda")
        trial = family.episodes("train", range(6))
        trial.device = device
        rounds = ts.play(ts.learner("random", family).to(device), trial, torch.arange(6, device=device)).rounds
        assert not isinstance(trial.envs.state, np.ndarray)
        assert not trial.envs.state.is_cpu
        assert_close(map_tensors(torch.Tensor.cpu, rounds), expected)


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["maml", "rl2"])
def test_reinforcement_learning_losses_match_cpu(use_accelerator, learner):
    options = {"family.shots": 2, "train.tasks": 8, "train.minibatches": 1, "train.epochs": 1}
    expected = take_steps(ts.Trainer("bandit", learner, options | {"train.device": "cpu"}))
    with use_accelerator():
        assert take_steps(ts.Trainer("bandit", learner, options | {"train.device": "cuda"})) == pytest.approx(expected)


class NanAtThirdStep(nn.Linear):
    training_call_count = 0

    def forward(self, x):
        self.training_call_count += self.training
        return super().forward(x) * (torch.nan if self.training_call_count == 3 else 1)


@pytest.mark.slow
def test_deferred_nan_is_reported_with_its_step_and_never_saved(use_accelerator, monkeypatch):
    saved_steps = set()

    def record_step(trainer):
        saved_steps.add(trainer.steps)
        return {}

    monkeypatch.setattr(loop, "_copy_weights", record_step)
    options = {"learner.backbone": NanAtThirdStep(1, 4), "train.device": "cuda"}
    with use_accelerator(), pytest.raises(ts.DivergedError, match="at step 3"):
        ts.train("sinusoid", "cnp", steps=6, options=options)
    assert saved_steps == {0}


@REQUIRES_GPU
@pytest.mark.parametrize("family", ["glyphs", "sinusoid", "bandit"])
@pytest.mark.parametrize("learner", ["maml", "recurrent", "transformer"])
def test_cuda_run_has_same_score_on_cpu(family, learner, tmp_path):
    ts.train(family, learner, tmp_path, steps=3, options={"train.val_episodes": 4, "train.device": "cuda"})
    cpu_row = ts.evaluate(tmp_path, episodes=20, options={"train.device": "cpu"})[-1]
    cuda_row = ts.evaluate(tmp_path, episodes=20, options={"train.device": "cuda"})[-1]
    assert cpu_row.mean == pytest.approx(cuda_row.mean, rel=0.02)


@REQUIRES_GPU
@pytest.mark.parametrize("learner", ["maml", "transformer"])
def test_cuda_graph_losses_match_eager_losses(learner):
    eager = ts.Trainer("sinusoid", learner, {"train.device": "cuda", "train.compile": False})
    compiled = ts.Trainer("sinusoid", learner, {"train.device": "cuda", "train.compile": True})
    assert take_steps(compiled, 8) == pytest.approx(take_steps(eager, 8), rel=1e-2)
    assert compiled.mode == "compiled"


class FlattenedLSTM(nn.Module):
    """Calls `flatten_parameters` in each pass, which on CUDA moves all its weights to a new storage."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 8, batch_first=True)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.lstm(x[:, None].expand(-1, 3, -1))[0][:, -1]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=REQUIRES_GPU)])
@pytest.mark.parametrize("learner", ["ridge", "cnp", "maml"])
def test_flattened_lstm_backbone_trains_as_on_the_cpu(learner, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        backbone = FlattenedLSTM()
    options = {"learner.backbone": backbone, "train.optimiser": "adam", "train.lr": 0.01, "train.schedule": "constant"}
    reference = ts.Trainer("sinusoid", learner, options | {"train.device": "cpu"})
    trainer = ts.Trainer("sinusoid", learner, options | {"train.device": device})
    assert take_steps(trainer, 5) == pytest.approx(take_steps(reference, 5), rel=5e-3)
    trained_lstm = next(layer for layer in trainer.learner.modules() if isinstance(layer, nn.LSTM))
    for name, initial in backbone.lstm.named_parameters():
        assert (trained_lstm.get_parameter(name).cpu() - initial).abs().max() > 0.005, name
