"""The modes that replace torch's convolution and max pooling."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional
from torch.testing import assert_close

from tasksuite.nn.conv_ops import CompiledConvMode, EagerConvMode


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "stride", "channel_count"), [(1, 1, 128), (2, 1, 128), (3, 2, 128), (4, 2, 128), (9, 1, 32)]
)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_eager_mode_preserves_values_gradients_and_layout(size, stride, channel_count, memory_format, monkeypatch):
    monkeypatch.setattr("tasksuite.nn.conv_ops._IS_AVX2", True)
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True)
        for shape in ((12, channel_count, size, size), (4, channel_count, 3, 3), (4,))
    )

    def run_convolution():
        y = functional.conv2d(x.contiguous(memory_format=memory_format), weight, bias, stride, 1)
        gradients = torch.autograd.grad(y.sin().sum(), (x, weight, bias))
        return type(y.grad_fn), (y, y.is_contiguous(), gradients)

    default_backward, expected = run_convolution()
    with EagerConvMode():
        replaced_backward, actual = run_convolution()
    assert replaced_backward is not default_backward
    assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("allows_winograd", [False, True])
def test_compiled_mode_preserves_second_derivatives_under_vmap(allows_winograd, monkeypatch):
    monkeypatch.setattr("tasksuite.nn.conv_ops._IS_AVX2", allows_winograd)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = nn.Sequential(
            nn.Conv2d(1, 5, 3, padding=1),
            nn.Conv2d(5, 4, 3, padding=1),
            nn.MaxPool2d(2),
            nn.Tanh(),
            nn.Conv2d(4, 6, (3, 2), 2, groups=2),
            nn.Conv2d(6, 2, 3, padding=1),
        ).double()
        task_inputs = torch.randn(3, 2, 1, 13, 15).double()
    task_inputs[..., :6] = 0  # A uniform background creates ties in max pooling.
    initial_weights = dict(network.named_parameters())

    def compute_loss(weights, x):
        return functional_call(network, weights, (x,)).sin().mean()

    def compute_adapted_loss(x):
        gradients = grad(compute_loss)(initial_weights, x)
        adapted_weights = {name: weight - gradients[name] for name, weight in initial_weights.items()}
        return compute_loss(adapted_weights, x.flip(-1))

    expected = torch.autograd.grad(vmap(compute_adapted_loss)(task_inputs).sum(), list(initial_weights.values()))
    with CompiledConvMode():
        meta_loss = vmap(compute_adapted_loss)(task_inputs).sum()
    assert_close(torch.autograd.grad(meta_loss, list(initial_weights.values())), expected)
