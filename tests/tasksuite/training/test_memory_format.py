"""Training gives a user's convolutional network channels-last inputs only if its output does not depend on that."""

import pytest
from torch import nn
from torch.testing import assert_close

import tasksuite as ts


class StridedOutputConv(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).as_strided((len(x), 50), (3 * 26 * 26, 7))


class TrainingViewConv(nn.Conv2d):
    """Calls `view`, which needs a contiguous output, in training mode only."""

    def forward(self, x):
        y = super().forward(x)
        return y.view(len(y), -1) if self.training else y.flatten(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network_class", "expects_channels_last"),
    [(nn.Conv2d, True), (StridedOutputConv, False), (TrainingViewConv, False)],
)
def test_channels_last_is_used_only_if_output_is_unchanged(network_class, expects_channels_last):
    family = ts.family("glyphs")
    network = network_class(1, 3, 3)
    is_channels_last = []
    network.register_forward_hook(lambda layer, inputs, output: is_channels_last.append(inputs[0].stride(1) == 1))
    x = family.episodes("train", [0]).query.x[0]
    embeddings = ts.learner("protonet", family, {"backbone": network}).train().embed(x)
    assert is_channels_last[-1] == expects_channels_last
    assert_close(embeddings, network(x).flatten(1))
