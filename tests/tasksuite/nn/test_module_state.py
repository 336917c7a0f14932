"""Perturbing constant parameters reveals every branch of a network, and keeps its activations in range."""

import pytest
from gymnasium.spaces import Box
from torch import nn

from tasksuite.nn.backbone_probe import probe_backbone
from tasksuite.nn.backbone_profile import get_profiles
from tasksuite.nn.module_state import perturb_constant_parameters


class GatedMixing(nn.Module):
    """Adds the batch mean through a gate that closes if its zero-initialized convolution gives large outputs."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Conv2d(32, 32, 3, padding=1)
        nn.init.zeros_(self.gate.weight)

    def forward(self, x):
        return x + (1 - self.gate(x).sigmoid()) * x.mean(0)


@pytest.mark.parametrize(
    ("layer", "fan_in"),
    [
        (nn.Linear(8, 2), 8),
        (nn.Conv1d(8, 2, 3), 24),
        (nn.Conv2d(8, 2, 3, groups=2), 36),
        (nn.ConvTranspose2d(8, 2, 3), 72),
        (nn.LayerNorm([8, 3, 3]), 1),
    ],
)
def test_perturbed_weight_is_divided_by_fan_in(layer, fan_in):
    nn.init.zeros_(layer.weight)
    perturb_constant_parameters(layer)
    assert 0.25 <= fan_in * layer.weight.min() < fan_in * layer.weight.max() <= 0.75


def test_probe_finds_mixing_behind_zero_initialized_convolution():
    network = GatedMixing()
    probe_backbone(network, Box(0.5, 1, (32, 4, 4)), lambda x: x)
    assert get_profiles(network)[network].mixing_layer
