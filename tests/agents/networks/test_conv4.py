"""The reordered Conv-4 and its norms equal the stock layers."""

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

from tasksuite.agents.networks.conv4 import create_conv4
from tasksuite.agents.networks.norms import ItemNorm, install_task_norms


@pytest.fixture(autouse=True)
def seed_torch():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def create_network_pair(channel_count):
    """Return Conv-4, and the stock layers with the same weights. Some scales of the norms are negative."""
    network = create_conv4(channel_count).double()
    stock_layers = []
    for block in network[:4]:
        nn.init.normal_(block.norm.weight)
        nn.init.normal_(block.norm.bias)
        convolution = nn.Conv2d(block.conv.in_channels, 64, 3, padding=1, bias=False).double()
        convolution.load_state_dict(block.conv.state_dict())
        norm = nn.BatchNorm2d(64).double()
        norm.load_state_dict(block.norm.state_dict())
        stock_layers += [convolution, norm, nn.ReLU(), nn.MaxPool2d(2)]
    return network, nn.Sequential(*stock_layers, nn.Flatten())


def append_gradients(output, network):
    return output, torch.autograd.grad(output.square().sum(), list(network.parameters()))


@pytest.mark.slow
@pytest.mark.parametrize(("channel_count", "item_count"), [(1, 50), (3, 4)])
def test_conv4_equals_stock_layers_in_training_and_evaluation(channel_count, item_count):
    network, reference = create_network_pair(channel_count)
    x = torch.rand(item_count, channel_count, 28, 28).double()
    assert_close(append_gradients(network(x), network), append_gradients(reference(x), reference))
    with torch.no_grad():
        assert_close(network.eval()(x), reference.eval()(x))


@pytest.mark.slow
def test_task_norm_equals_batch_norm_over_masked_items():
    network, reference = create_network_pair(1)
    x = torch.rand(7, 1, 28, 28).double()
    masks = dict.fromkeys(install_task_norms(network), torch.arange(7) < 4)
    output = functional_call(network, masks, (x,))[:4]
    assert_close(append_gradients(output, network), append_gradients(reference(x[:4]), reference))


def test_item_norm_equals_group_norm_with_one_group():
    x = torch.randn(3, 8, 5, 5)
    assert_close(ItemNorm(8)(x), nn.GroupNorm(1, 8)(x))
