"""Heads: networks that map features to a prediction in a target space, and encode known targets as vectors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import singledispatch
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import torch
from gymnasium.spaces import Box, Discrete, Space
from torch import Tensor, nn
from torch.nn import functional

from tasksuite.agents.networks.encoders import ENCODER_REQUIREMENTS, EncoderOptions
from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import Unused
from tasksuite.core.rng import Stream
from tasksuite.options import Count, Natural
from tasksuite.predictions import Categorical, Mixture, Normal, Prediction
from tasksuite.protocol import Spec
from tasksuite.protocol.learner import Requirements
from tasksuite.protocol.targets import Target
from tasksuite.spaces import Choice, Controls, Verdict, create_dummy_batch


class HeadShape(NamedTuple):
    """The sizes of a head. Each head reads `features` and those that its `shape_options` names."""

    features: int  # the size of its input
    max_ways: int = 1
    mixture: int = 0  # the number of normal components; 0 is one with a fixed variance
    filters: int = 32  # the width of the image decoder
    depth: int = 6  # its number of residual blocks
    attends: bool = False  # whether it attends to patches of the support


@dataclass(frozen=True)
class HeadOptions(EncoderOptions):
    """The options of a learner with a backbone and a head for any target space."""

    mixture: Natural = 0
    """The number of components of a Gaussian mixture head for values or points. 0 is one Gaussian with a fixed
    variance, whose loss is the squared error."""
    filters: Count = 32
    """The number of channels of the PixelCNN decoder, for image generation."""
    depth: Count = 6
    """The number of residual blocks of the PixelCNN decoder, for image generation."""

    def get_head_shape(self, feature_count: int, max_ways: int) -> HeadShape:
        """Return the shape of a head with `feature_count` inputs, for up to `max_ways` classes."""
        return HeadShape(feature_count, max_ways, self.mixture, self.filters, self.depth)


class HeadContext(NamedTuple):
    """A head's inputs besides features or targets: the class mask, the output index of each class, and raw inputs."""

    ways: Tensor  # task way
    slots: Tensor | None = None  # task way, from `Head.sample_slots`; None maps way `i` to output `i`
    x: Tensor | None = None  # task item value, from `Head.extract_carried_inputs`


class Head(nn.Module, ABC):
    """Maps features to a prediction, and encodes a known target as a vector.

    Attributes:
        size: The length of an encoded target.
        out: The output layer.
        max_ways: The number of outputs of a classification head, and None for any other.
        shape_options: The fields of `HeadShape` that it reads.
        learning_rate_multipliers: Factors on MAML's inner learning rate, by parameter name.
    """

    size: int
    out: nn.Linear
    max_ways: int | None = None
    shape_options: ClassVar[tuple[str, ...]] = ("max_ways", "mixture", "filters", "depth")
    learning_rate_multipliers: Mapping[str, float] = MappingProxyType({})

    @abstractmethod
    def forward(self, features: Tensor, context: HeadContext) -> Prediction:
        """Return the prediction for `features`, of shape `task item feature`. Within `vmap`, there is no task axis."""

    @abstractmethod
    def encode(self, y: Tensor, context: HeadContext) -> Tensor:
        """Return the targets `y`, of shape `task item ...`, as vectors, of shape `task item size`."""

    def extract_carried_inputs(self, x: Tensor) -> Tensor:
        """Return the part of the raw inputs `x` that the head needs besides the features, of shape `item value`.

        The default is empty. A head that predicts a change to its input, such as a Karel grid, overrides it.
        """
        return x.new_zeros(x.shape[0], 0)

    def append_carried_inputs(self, features: Tensor, x: Tensor) -> Tensor:
        """Append to `features`, of shape `item feature`, the part of the raw inputs `x` that the head needs, if any."""
        carried_inputs = self.extract_carried_inputs(x)
        return torch.cat([features, carried_inputs.to(features.dtype)], 1) if carried_inputs.shape[1] else features

    def sample_slots(self, seeds: Tensor) -> Tensor:
        """Return a random assignment of each task's classes to the head's outputs, of shape `task way`."""
        return Stream.of("slots", seeds).each(self.max_ways or 0).order()

    def create_learned_loss(self) -> nn.Module:
        """Create the trainable inner loss of `learner.inner_loss=learned`. Only the head for images implements it.

        The module maps a prediction and its targets to a loss for each item.

        Raises:
            UsageError: If the head has none.
        """
        raise UsageError(
            "learner.inner_loss=learned needs images to generate, and this family has other targets. "
            "Use learner.inner_loss=likelihood."
        )

    def create_zero_parameters(self, way_count: int) -> dict[str, Tensor]:
        """Return zeros for the parameters of `out`. A classification head gives `way_count` outputs."""
        return {f"out.{name}": torch.zeros_like(value) for name, value in self.out.named_parameters()}

    def find_unused_shape_options(self, *names: str) -> Unused:
        """Return those of the learner's options `names` that do not affect this head."""
        unused_names = [name for name in names if name not in self.shape_options]
        return Unused(*unused_names, reason=f"the head for these targets, {type(self).__name__}, does not read it")


@singledispatch
def head_for(space: Space[Any], shape: HeadShape) -> Head:
    """Create the head for the target space `space`.

    A `Target` gets one linear layer. Add a head for a space that needs more with `@head_for.register`.

    Raises:
        UsageError: If no head is registered for the class of `space`.
    """
    raise UsageError(f"No head is registered for {space}. Register one with @head_for.register.")


def _find_missing_head(spec: Spec) -> str | None:
    has_head = head_for.dispatch(type(spec.targets)) is not head_for.dispatch(object)
    return None if has_head else f"has no head for {spec.targets}"


NETWORK_REQUIREMENTS = ENCODER_REQUIREMENTS & Requirements(checks=(_find_missing_head,))
"""The requirements of a learner that calls `create_encoder` and `head_for`."""


def _encode_one_hot(indices: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    return (indices[..., None] == torch.arange(size, device=indices.device)).to(dtype)


def _create_small_linear(input_size: int, output_size: int) -> nn.Linear:
    layer = nn.Linear(input_size, output_size)
    layer.weight.data *= 0.1
    nn.init.zeros_(layer.bias)
    return layer


class ChoiceHead(Head):
    """One logit for each class.

    A learner may assign each task's classes to random outputs (see `sample_slots`), so that all the outputs are trained
    however few classes an episode has.
    """

    shape_options = ("max_ways",)

    def __init__(self, space: Choice, shape: HeadShape) -> None:
        super().__init__()
        self.size = self.max_ways = shape.max_ways
        self.out = nn.Linear(shape.features, self.size)

    def forward(self, features: Tensor, context: HeadContext) -> Prediction:
        """Return a distribution over the valid ways. Way `i` reads output `context.slots[:, i]`, or else output `i`."""
        logits = self.out(features)
        way_count = context.ways.shape[-1]
        if context.slots is None:
            return Categorical.among(logits[..., :way_count], context.ways)
        output_indices = context.slots[:, None, :way_count].expand(-1, logits.shape[1], -1)
        return Categorical.among(logits.gather(-1, output_indices), context.ways)

    def encode(self, y: Tensor, context: HeadContext) -> Tensor:
        """One-hot encode the output index of each label: its entry of `context.slots`, or else the label itself."""
        output_indices = y if context.slots is None else context.slots.gather(1, y)
        return _encode_one_hot(output_indices, self.size, self.out.weight.dtype)

    def create_zero_parameters(self, way_count: int) -> dict[str, Tensor]:
        weight = self.out.weight
        return {"out.weight": weight.new_zeros(way_count, weight.shape[1]), "out.bias": weight.new_zeros(way_count)}


class ValueHead(Head):
    """A normal distribution with a fixed variance, or a mixture of `shape.mixture` with learned variances."""

    shape_options = ("mixture",)

    def __init__(self, space: Box, shape: HeadShape) -> None:
        if len(space.shape) != 1:
            raise UsageError(f"Numeric targets must be vectors, not of shape {space.shape}. Flatten them.")
        super().__init__()
        self.size = space.shape[0]
        self.component_count = shape.mixture
        output_size = self.component_count * (2 * self.size + 1) if self.component_count else self.size
        self.out = nn.Linear(shape.features, output_size)

    def forward(self, features: Tensor, context: HeadContext) -> Prediction:
        outputs = self.out(features)
        if not self.component_count:
            return Normal.around(outputs)
        mean, raw_std, logits = outputs.unflatten(-1, (self.component_count, -1)).split([self.size, self.size, 1], -1)
        return Mixture(logits.squeeze(-1), mean, functional.softplus(raw_std) + 1e-3)

    def encode(self, y: Tensor, context: HeadContext) -> Tensor:
        return y


class ActionHead(Head):
    """One logit for each discrete action, whose meaning is fixed. The initial policy is nearly uniform."""

    shape_options = ()

    def __init__(self, space: Discrete, shape: HeadShape) -> None:
        super().__init__()
        self.size = int(space.n)
        self.out = _create_small_linear(shape.features, self.size)

    def forward(self, features: Tensor, context: HeadContext) -> Prediction:
        return Categorical(self.out(features))

    def encode(self, y: Tensor, context: HeadContext) -> Tensor:
        return _encode_one_hot(y, self.size, self.out.weight.dtype)


class VerdictHead(ActionHead):
    """Two logits for a binary label whose meaning is fixed, padded to the episode's number of ways."""

    def __init__(self, space: Verdict, shape: HeadShape) -> None:
        super().__init__(Discrete(2), shape)

    def forward(self, features: Tensor, context: HeadContext) -> Prediction:
        """Return a distribution over a binary label, with its two logits padded to the episode's number of ways."""
        logits = functional.pad(self.out(features), (0, context.ways.shape[-1] - 2))
        return Categorical.among(logits, context.ways)


class ControlHead(Head):
    """A Gaussian policy with a learned standard deviation that is the same in every state. Its mean starts near 0."""

    shape_options = ()

    def __init__(self, space: Controls, shape: HeadShape) -> None:
        super().__init__()
        self.size = space.shape[0]
        self.out = _create_small_linear(shape.features, self.size)
        self.log_scale = nn.Parameter(torch.full((self.size,), -0.5))

    def forward(self, features: Tensor, context: HeadContext) -> Prediction:
        mean = self.out(features)
        return Normal(mean, self.log_scale.exp().expand_as(mean))

    def encode(self, y: Tensor, context: HeadContext) -> Tensor:
        return y.clamp(-1, 1)


class TargetHead(Head):
    """One linear layer that gives the `outputs` of a custom `Target` space."""

    shape_options = ()

    def __init__(self, space: Target, shape: HeadShape) -> None:
        super().__init__()
        self.target = space
        self.size = space.encode(create_dummy_batch(space, 1)[None]).shape[-1]
        self.out = nn.Linear(shape.features, space.outputs)

    def forward(self, features: Tensor, context: HeadContext) -> Prediction:
        return self.target.prediction(self.out(features))

    def encode(self, y: Tensor, context: HeadContext) -> Tensor:
        return self.target.encode(y).to(self.out.weight.dtype)


head_for.register(Choice, ChoiceHead)
head_for.register(Box, ValueHead)
head_for.register(Discrete, ActionHead)
head_for.register(Verdict, VerdictHead)
head_for.register(Controls, ControlHead)
head_for.register(Target, TargetHead)
