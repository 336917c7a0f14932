"""Training steps under `train.memory`."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.core.memory import GIB, measure_peak_bytes


class BatchNormBlock(nn.Sequential):
    """As a subclass of `nn.Sequential`, it is checkpointed as one block."""

    def __init__(self, input_size):
        super().__init__(nn.Linear(input_size, 32), nn.BatchNorm1d(32), nn.Softplus(), nn.Linear(32, 32), nn.Tanh())


class StatefulBlock(nn.Linear):
    """Modifies its input in place, and reads a buffer that it updates."""

    def __init__(self):
        super().__init__(200, 200)
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        y = super().forward(x.relu_()) / self.scale.clone()
        self.scale.mul_(2)
        return y.sin().sin().sin()


BATCH_NORM_NETWORK = nn.Sequential(*map(BatchNormBlock, (1, 32, 32, 32)))
STATEFUL_NETWORK = nn.Sequential(nn.Linear(1, 200), StatefulBlock(), StatefulBlock(), StatefulBlock())
DROPOUT_NETWORK = nn.Sequential(*(nn.Sequential(nn.Linear(size, 200), nn.Dropout(), nn.Tanh()) for size in (1, 200)))


def measure_step(family, learner, options):
    """Return the gradient, buffers and next random number after a first step, and the peak bytes of a second."""
    trainer = ts.Trainer(family, learner, options | {"train.compile": False})
    compute_gradient = partial(trainer.strategies[0].compute_gradient, 0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        gradient = compute_gradient()
        buffers = [buffer.clone() for buffer in trainer.learner.buffers()]
        next_random_number = torch.rand(1)
        return (gradient, buffers, next_random_number), measure_peak_bytes(compute_gradient)


def replace_tensor_repeatedly():
    """Hold at most two tensors of 4,000 bytes at a time."""
    tensor = torch.zeros(1000)
    for _ in range(5):
        tensor = tensor.view(10, 100) + 1


def test_peak_counts_only_simultaneously_live_tensors():
    assert measure_peak_bytes(replace_tensor_repeatedly) == 8000


def test_measurement_stops_above_max_bytes():
    assert measure_peak_bytes(replace_tensor_repeatedly, max_bytes=10) == 4000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "learner", "options", "memory_fraction"),
    [
        ("sinusoid", "maml", {"train.tasks": 16}, 0.2),
        ("sinusoid", "maml", {"learner.inner_steps": 50, "family.shots": 50, "train.tasks": 1}, 0.25),
        ("sinusoid", "maml", {"learner.inner_steps": 10, "learner.backbone": DROPOUT_NETWORK, "train.tasks": 1}, 0.9),
        ("sinusoid", "meta-lstm", {"learner.inner_steps": 6, "train.tasks": 1}, 0.5),
        ("sinusoid", "maml", {"learner.inner_steps": 6, "learner.backbone": BATCH_NORM_NETWORK, "train.tasks": 1}, 0.7),
        ("sinusoid", "ridge", {"learner.backbone": STATEFUL_NETWORK, "train.tasks": 1, "family.queries": 2000}, 0.9),
        ("sinusoid", "ridge", {"learner.backbone": BATCH_NORM_NETWORK, "train.tasks": 64}, 0.7),
    ],
)
def test_limited_step_fits_and_has_same_effects(family, learner, options, memory_fraction):
    expected_effects, unlimited_bytes = measure_step(family, learner, options)
    limit_bytes = memory_fraction * unlimited_bytes
    effects, peak_bytes = measure_step(family, learner, options | {"train.memory": limit_bytes / GIB})
    assert peak_bytes <= 1.05 * limit_bytes
    assert_close(effects, expected_effects, atol=1e-5, rtol=1e-3)


def test_unattainable_limit_is_rejected():
    with pytest.raises(ts.UsageError, match=r"more than train\.memory"):
        measure_step("sinusoid", "maml", {"train.memory": 1e-6})
