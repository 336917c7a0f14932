"""Small building blocks that several networks share."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def create_mlp(input_size: int, hidden_size: int, output_size: int) -> nn.Sequential:
    """Create a network with two hidden layers of `hidden_size` SiLU units."""
    return nn.Sequential(
        nn.Linear(input_size, hidden_size),
        nn.SiLU(),
        nn.Linear(hidden_size, hidden_size),
        nn.SiLU(),
        nn.Linear(hidden_size, output_size),
    )


def concatenate_broadcast(*tensors: Tensor) -> Tensor:
    """Concatenate `tensors` along their last axis, after broadcasting their other axes."""
    shape = torch.broadcast_shapes(*(tensor.shape[:-1] for tensor in tensors))
    return torch.cat([tensor.expand(*shape, -1) for tensor in tensors], -1)


def concatenate_neighbours(x: Tensor) -> Tensor:
    """Concatenate each token of `x`, of shape `item token feature`, with its two neighbours (zeros past the ends)."""
    padded = functional.pad(x, (0, 0, 1, 1))
    return torch.cat([padded[:, :-2], x, padded[:, 2:]], -1)


def apply_to_concatenation(network: nn.Sequential, first: Tensor, second: Tensor) -> Tensor:
    """Return `network(concatenate_broadcast(first, second))`, without expanding the inputs.

    The first layer of `network` must be linear. It is applied to each input before broadcasting.
    """
    input_layer, *later_layers = network
    assert isinstance(input_layer, nn.Linear)
    first_weight, second_weight = input_layer.weight.tensor_split([first.shape[-1]], 1)
    x = functional.linear(first, first_weight, input_layer.bias) + functional.linear(second, second_weight)
    for layer in later_layers:
        x = layer(x)
    return x
