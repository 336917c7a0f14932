"""Only layers that declare safe kernels run under `vmap` without replacements."""

import pytest
from torch import nn

from tasksuite import spaces
from tasksuite.agents.networks.conv4 import ConvBlock
from tasksuite.agents.networks.encoders import create_encoder
from tasksuite.nn.kernel_safety import uses_safe_kernels

SPACES_BY_BACKBONE = {
    **dict.fromkeys(["mlp", "policy", "scaled", "fourier", "identity"], spaces.values(2)),
    **dict.fromkeys(["conv4", "conv4-item", "conv4-wide", "resnet12", "strokes"], spaces.images(1, 16)),
    **dict.fromkeys(["auto", "ngrams", "counts"], spaces.Text()),
}


@pytest.mark.slow
@pytest.mark.parametrize("backbone", SPACES_BY_BACKBONE)
def test_built_in_backbone_is_safe(backbone):
    network, _ = create_encoder(SPACES_BY_BACKBONE[backbone], backbone)
    assert all(map(uses_safe_kernels, network.modules()))


@pytest.mark.parametrize("base", [nn.Linear, ConvBlock])
def test_subclass_with_its_own_forward_is_unsafe(base):
    class Subclass(base):
        def forward(self, x):
            return nn.functional.layer_norm(super().forward(x), [1])

    assert not uses_safe_kernels(Subclass(1, 1))
