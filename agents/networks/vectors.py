"""Encoders of numeric vectors and of discrete inputs."""

import math
from typing import Any

import torch
from gymnasium.spaces import Box, Discrete, Space
from torch import Tensor, nn
from torch.nn import functional

from tasksuite.core.errors import UsageError
from tasksuite.spaces import describe_space, symlog

_MLP_WIDTH = 40
_POLICY_WIDTH = 64
_MAX_BOUNDED_RANGE = 1e4  # Environments often declare a huge bound where there is none.
_FREQUENCY_COUNT = 24
_EMBEDDING_SIZE = 16


def _require_box(space: Space[Any]) -> Box:
    if not isinstance(space, Box):
        raise UsageError(
            f"The selected backbone needs numeric inputs, not {describe_space(space)}. Use learner.backbone=auto."
        )
    return space


def _count_inputs(space: Space[Any]) -> int:
    return math.prod(_require_box(space).shape)


def create_mlp_encoder(space: Space[Any]) -> nn.Module:
    """Create two layers of 40 ReLU units, as in the regression experiments of MAML (Finn et al. 2017)."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(_count_inputs(space), _MLP_WIDTH),
        nn.ReLU(),
        nn.Linear(_MLP_WIDTH, _MLP_WIDTH),
        nn.ReLU(),
    )


class InputScaler(nn.Module):
    """Scales each bounded input to the range -1 to 1, and applies `symlog` to the others. It keeps no statistics."""

    has_safe_kernels = True
    centre: Tensor
    radius: Tensor  # 0 for an unbounded input

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        box = _require_box(space)
        low = torch.from_numpy(box.low).flatten().double()
        high = torch.from_numpy(box.high).flatten().double()
        is_bounded = (high > low) & (high - low < _MAX_BOUNDED_RANGE)
        self.register_buffer("centre", torch.where(is_bounded, (low + high) / 2, 0).float(), persistent=False)
        self.register_buffer("radius", torch.where(is_bounded, (high - low) / 2, 0).float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1) - self.centre
        return torch.where(self.radius > 0, x / self.radius.clamp(min=1e-12), symlog(x))


def create_policy_encoder(space: Space[Any]) -> nn.Module:
    """Create an `InputScaler` and two orthogonally initialised layers of 64 ReLU units."""
    first_layer = nn.Linear(_count_inputs(space), _POLICY_WIDTH)
    second_layer = nn.Linear(_POLICY_WIDTH, _POLICY_WIDTH)
    for layer in (first_layer, second_layer):
        nn.init.orthogonal_(layer.weight, 2**0.5 * max(1, _POLICY_WIDTH / layer.in_features) ** 0.5)
    return nn.Sequential(InputScaler(space), first_layer, nn.ReLU(), second_layer, nn.ReLU())


class FourierFeatures(nn.Module):
    """The input, with its sines and cosines at 24 learned frequencies whose initial norms range from 0.2 to 12."""

    has_safe_kernels = True

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        directions = functional.normalize(torch.randn(_count_inputs(space), _FREQUENCY_COUNT), dim=0)
        norms = torch.logspace(math.log10(0.2), math.log10(12), _FREQUENCY_COUNT)
        self.frequencies = nn.Parameter(directions * norms)

    def forward(self, x: Tensor) -> Tensor:
        angles = x.flatten(1) @ self.frequencies
        return torch.cat([x.flatten(1), angles.sin(), angles.cos()], 1)


class DiscreteEmbedding(nn.Module):
    """A learned vector for each value of a discrete input."""

    has_safe_kernels = True

    def __init__(self, space: Discrete) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(int(space.n), _EMBEDDING_SIZE))
        self.min_value = int(space.start)

    def forward(self, x: Tensor) -> Tensor:
        one_hot = x[:, None] - self.min_value == torch.arange(len(self.table), device=x.device)
        return one_hot.to(self.table.dtype) @ self.table
