"""Predictive distributions: what a learner returns for the targets of a query."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Protocol, dataclass_transform

import torch
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.core.rng import Stream
from tasksuite.core.torch_compat import register_pytree_node, tree_leaves, tree_map

_IMPOSSIBLE_LOGIT = -1e30  # It is finite, so that a zero weight on an impossible target gives 0 and not NaN.


class Prediction(Protocol):
    """A distribution over the target of each query.

    An implementation is a named tuple or a `prediction_dataclass` whose tensors have the leading axes `task item`.
    """

    def log_prob(self, y: Tensor) -> Tensor:
        """Return the log-probability or log-density of the targets `y`, of shape `task item`."""

    def point(self) -> Tensor:
        """Return the point estimate, of shape `task item ...`: the most likely class, or the mean value."""

    def sample(self, stream: Stream) -> Tensor:
        """Return one sample per query, of shape `task item ...`, with a stream of shape `task item`."""


@dataclass_transform(frozen_default=True)
def prediction_dataclass[Instance](cls: type[Instance]) -> type[Instance]:
    """Make `cls` a frozen dataclass and a pytree whose first field is static, such as a space, and not a tensor."""
    frozen_class: Any = dataclass(frozen=True)(cls)
    static_name, *tensor_names = (field.name for field in fields(frozen_class))
    register_pytree_node(
        frozen_class,
        lambda instance: ([getattr(instance, name) for name in tensor_names], getattr(instance, static_name)),
        lambda tensors, static_value: frozen_class(static_value, *tensors),
    )
    return frozen_class


def validate_prediction(prediction: Prediction) -> Prediction:
    """Return the result of a learner's `predict`, or raise a `UsageError` if it is a plain tensor."""
    if isinstance(prediction, Tensor):
        raise UsageError(
            "`predict` must return a distribution; got a tensor. "
            "Wrap it with Categorical.among(logits, query.ways) or Normal.around(mean)."
        )
    return prediction


def compute_weighted_nll(prediction: Prediction, y: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
    """Compute `-sum(weight * log_prob(y))`, which is the loss of both supervised learning and policy gradients.

    Args:
        prediction: The predicted distribution.
        y: Labels or actions, of shape `task item ...`.
        weight: Shape `task item`: 1 for a label, and the advantage for an action.
        mask: Shape `task item`, True for the items in the sum.

    Returns:
        The loss, of shape `task`.
    """
    return -torch.where(mask, weight * prediction.log_prob(y), 0).sum(-1)


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` over the last axis where `mask` is True, or 0 if it is all False."""
    return torch.where(mask, values, 0).sum(-1) / mask.sum(-1).clamp(min=1)


def concatenate_predictions(predictions: Sequence[Prediction]) -> Prediction:
    """Concatenate the predictions of several rounds along the item axis."""
    if len(predictions) == 1:
        return predictions[0]
    trailing_shapes = {tuple(leaf.shape[2:] for leaf in tree_leaves(prediction)) for prediction in predictions}
    if len(trailing_shapes) > 1:
        return RaggedPrediction(tuple(predictions))
    return tree_map(lambda *tensors: torch.cat(tensors, 1), *predictions)


class RaggedPrediction(NamedTuple):
    """Predictions concatenated along the item axis, whose tensors differ in shape, as when they grow with evidence."""

    segments: tuple[Prediction, ...]

    def _split_by_segment(self, tensor: Tensor) -> Iterator[tuple[Prediction, Tensor]]:
        """Pair each of the concatenated predictions with its slice of `tensor` along the item axis."""
        item_counts = [tree_leaves(segment)[0].shape[1] for segment in self.segments]
        return zip(self.segments, tensor.split(item_counts, 1), strict=True)

    def log_prob(self, y: Tensor) -> Tensor:
        return torch.cat([segment.log_prob(segment_y) for segment, segment_y in self._split_by_segment(y)], 1)

    def point(self) -> Tensor:
        return torch.cat([segment.point() for segment in self.segments], 1)

    def sample(self, stream: Stream) -> Tensor:
        return torch.cat([segment.sample(Stream(keys)) for segment, keys in self._split_by_segment(stream.keys)], 1)


class Deterministic(NamedTuple):
    """A point mass.

    Attributes:
        y: The predicted targets, of shape `task item ...`.
        program: The program that computed each, of shape `task item opcode`. It is `task item 0` if there is none.
    """

    y: Tensor
    program: Tensor

    @staticmethod
    def from_targets(y: Tensor) -> Deterministic:
        """Create a point mass at `y`, without a program."""
        return Deterministic(y, y.new_zeros(*y.shape[:2], 0, dtype=torch.uint8))

    def log_prob(self, y: Tensor) -> Tensor:
        return torch.where((y == self.y).flatten(2).all(-1), 0.0, _IMPOSSIBLE_LOGIT)

    def point(self) -> Tensor:
        return self.y

    def sample(self, stream: Stream) -> Tensor:
        return self.y


class Valued(NamedTuple):
    """The output of an actor-critic: a policy with a value estimate.

    Attributes:
        policy: The distribution over actions.
        value: The estimated return, of shape `task item`, standardized by the mean and standard deviation at its time
            step.
    """

    policy: Prediction
    value: Tensor

    def log_prob(self, y: Tensor) -> Tensor:
        return self.policy.log_prob(y)

    def point(self) -> Tensor:
        return self.policy.point()

    def sample(self, stream: Stream) -> Tensor:
        return self.policy.sample(stream)


class Categorical(NamedTuple):
    """A distribution over classes or discrete actions.

    Attributes:
        logits: Unnormalized log-probabilities, of shape `task item way`.
    """

    logits: Tensor

    @staticmethod
    def among(logits: Tensor, ways: Tensor) -> Categorical:
        """Create a masked categorical distribution.

        Args:
            logits: Shape `task item way`.
            ways: Shape `task way`, True for the ways in use, as in `Query.ways`.

        Returns:
            The distribution in which all other ways have probability 0.
        """
        return Categorical(torch.where(ways.unsqueeze(-2), logits, _IMPOSSIBLE_LOGIT))

    @staticmethod
    def from_labels(y: Tensor, way_count: int) -> Categorical:
        """Create a distribution over `way_count` ways with probability 1 at the labels `y`, of shape `task item`."""
        one_hot_mask = y[..., None] == torch.arange(way_count, device=y.device)
        return Categorical(torch.where(one_hot_mask, 0.0, _IMPOSSIBLE_LOGIT))

    def log_prob(self, y: Tensor) -> Tensor:
        return self.logits.log_softmax(-1).gather(-1, y.unsqueeze(-1)).squeeze(-1)

    def point(self) -> Tensor:
        return self.logits.argmax(-1)

    def sample(self, stream: Stream) -> Tensor:
        return (self.logits + stream.each(self.logits.shape[-1]).gumbel()).argmax(-1)


def apply_action_mask(prediction: Prediction, action_mask: Tensor | None) -> Prediction:
    """Condition a policy on the allowed actions. Sampling and policy-gradient replay both use this.

    Args:
        prediction: A distribution over discrete actions. Where it gives no probability to any allowed action, the
            result is uniform over them.
        action_mask: Shape `task item action`, True where an action is allowed. None allows every action.

    Returns:
        The renormalised policy, with the same value estimate if `prediction` has one.
    """
    if action_mask is None:
        return prediction
    if isinstance(prediction, Valued):
        return Valued(apply_action_mask(prediction.policy, action_mask), prediction.value)
    if isinstance(prediction, Categorical):
        logits = prediction.logits
    else:
        point = prediction.point()
        actions = range(action_mask.shape[-1])
        logits = torch.stack([prediction.log_prob(torch.full_like(point, action)) for action in actions], -1)
    action_mask = action_mask.to(logits.device)
    logits = torch.where(action_mask, logits.clamp(min=_IMPOSSIBLE_LOGIT), _IMPOSSIBLE_LOGIT)
    # The shift lifts the allowed actions above the masked ones, even where the policy gave them no probability.
    shifted_logits = logits - logits.detach().amax(-1, keepdim=True)
    return Categorical(torch.where(action_mask, shifted_logits, _IMPOSSIBLE_LOGIT))


def concatenate_action_masks(action_masks: Sequence[Tensor | None], query_masks: Sequence[Tensor]) -> Tensor | None:
    """Concatenate the action masks of several rounds along the item axis, or return None if all are None.

    Each has the shape `task item action`, and a round without one allows every action. `query_masks`, of shape
    `task item`, give each round's size and device.
    """
    action_count = next((mask.shape[-1] for mask in action_masks if mask is not None), None)
    if action_count is None:
        return None
    complete_masks = [
        query_mask.new_ones(*query_mask.shape, action_count) if mask is None else mask.to(query_mask.device)
        for mask, query_mask in zip(action_masks, query_masks, strict=True)
    ]
    return torch.cat(complete_masks, 1)


def sample_component(logits: Tensor, stream: Stream) -> Tensor:
    """Sample the index of a mixture component from `logits`, of shape `... component`, with a stream of shape `...`.

    It inverts the CDF at one uniform number, so components with probability 0, such as padding, change no sample.
    """
    cdf = logits.double().softmax(-1).cumsum(-1)
    return (cdf < cdf[..., -1:] * stream.fork("part").uniform()[..., None]).sum(-1)


class Normal(NamedTuple):
    """A Gaussian distribution with diagonal covariance.

    Attributes:
        mean: Shape `task item value`.
        scale: The standard deviation, of shape `task item value`.
    """

    mean: Tensor
    scale: Tensor

    @staticmethod
    def around(mean: Tensor) -> Normal:
        """Create a Gaussian with variance 1/2, for a learner that predicts no uncertainty.

        Its negative log-density is the squared error plus 0.57 per value.
        """
        return Normal(mean, torch.full_like(mean, math.sqrt(0.5)))

    def log_prob(self, y: Tensor) -> Tensor:
        z = (y - self.mean) / self.scale
        return -(0.5 * z * z + self.scale.log() + 0.5 * math.log(2 * math.pi)).sum(-1)

    def compute_kl_divergence(self, other: Normal) -> Tensor:
        """Return KL(self || other), of shape `task item`."""
        scale_ratio = self.scale / other.scale
        mean_difference = (self.mean - other.mean) / other.scale
        return (0.5 * (scale_ratio.square() + mean_difference.square() - 1) - scale_ratio.log()).sum(-1)

    def cdf(self, y: Tensor) -> Tensor:
        """Return the marginal CDF of each value at `y`, of shape `task item value`."""
        return torch.special.ndtr((y - self.mean) / self.scale)

    def point(self) -> Tensor:
        return self.mean

    def spread(self) -> Tensor:
        """Return the standard deviation, of shape `task item value`."""
        return self.scale

    def sample(self, stream: Stream) -> Tensor:
        return self.mean + self.scale * stream.each(self.mean.shape[-1]).normal().to(self.mean.dtype)


class Mixture(NamedTuple):
    """A mixture of Gaussians with diagonal covariance.

    Attributes:
        logits: The unnormalized log-weights, of shape `task item component`.
        mean: Shape `task item component value`.
        scale: The standard deviations, of shape `task item component value`.
    """

    logits: Tensor
    mean: Tensor
    scale: Tensor

    def _average_components(self, values: Tensor) -> Tensor:
        """Return the mean of `values`, of shape `task item component value`, weighted by the mixture's weights."""
        return (self.logits.softmax(-1).unsqueeze(-1) * values).sum(-2)

    def log_prob(self, y: Tensor) -> Tensor:
        component_log_probs = Normal(self.mean, self.scale).log_prob(y.unsqueeze(-2))
        return (self.logits.log_softmax(-1) + component_log_probs).logsumexp(-1)

    def cdf(self, y: Tensor) -> Tensor:
        """Return the marginal CDF of each value at `y`, of shape `task item value`."""
        return self._average_components(Normal(self.mean, self.scale).cdf(y.unsqueeze(-2)))

    def point(self) -> Tensor:
        return self._average_components(self.mean)

    def spread(self) -> Tensor:
        """Return the marginal standard deviation, of shape `task item value`."""
        second_moments = self.scale.square() + (self.mean - self.point().unsqueeze(-2)).square()
        return self._average_components(second_moments).sqrt()

    def sample(self, stream: Stream) -> Tensor:
        components = sample_component(self.logits, stream)
        indices = components[..., None, None].expand(*components.shape, 1, self.mean.shape[-1])
        mean = self.mean.expand(*components.shape, -1, -1).gather(-2, indices).squeeze(-2)
        scale = self.scale.expand(*components.shape, -1, -1).gather(-2, indices).squeeze(-2)
        return Normal(mean, scale).sample(stream)


def mix_predictions(predictions: Sequence[Prediction]) -> Prediction:
    """Return the uniform mixture of `Categorical`, `Normal` or `Mixture` predictions, or else the first one."""
    first_prediction = predictions[0]
    if isinstance(first_prediction, Categorical):
        log_probs = [tree_leaves(prediction)[0].log_softmax(-1) for prediction in predictions]
        return Categorical(torch.stack(log_probs).logsumexp(0))
    if isinstance(first_prediction, Normal):
        mean, scale = tree_map(lambda *tensors: torch.stack(tensors, -2), *predictions)
        return Mixture(torch.zeros_like(mean[..., 0]), mean, scale)
    if isinstance(first_prediction, Mixture):
        all_logits, means, scales = zip(*map(tree_leaves, predictions), strict=True)
        log_weights = torch.cat([logits.log_softmax(-1) for logits in all_logits], -1)
        return Mixture(log_weights, torch.cat(means, -2), torch.cat(scales, -2))
    return first_prediction
