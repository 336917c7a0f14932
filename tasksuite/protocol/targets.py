"""Custom target spaces. A subclass of `Target` defines a space, its output distribution and its metrics."""

from abc import ABC, abstractmethod
from functools import cache
from math import prod
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Space
from torch import Tensor
from torch.nn import functional

from tasksuite.core.rng import Stream
from tasksuite.predictions import Prediction
from tasksuite.protocol.messages import Key
from tasksuite.protocol.metrics import NLL, Metric, get_label_metrics


class Target(Space[np.ndarray], ABC):
    """A target space that defines how network outputs parameterize a distribution over it.

    In every method, `outputs` has the shape `task item outputs`, and `y` the shape `task item *shape`.

    Args:
        shape: The shape of one target.
        dtype: The NumPy dtype of a target.
        outputs: The number of network outputs per query. The default is the number of elements in a target.

    Attributes:
        recipe_section: The section of `training/recipes.toml` with the defaults for predicting this target, if any.
        generation_recipe_section: The same, for generating it without inputs.
    """

    recipe_section: ClassVar[str | None] = None
    generation_recipe_section: ClassVar[str | None] = None

    def __init__(self, shape: tuple[int, ...], dtype: Any = np.float32, outputs: int | None = None) -> None:
        super().__init__(shape, dtype)
        self.outputs = outputs or prod(shape)

    @abstractmethod
    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the log-probability of `y`, of shape `task item`. Training maximizes it."""

    @abstractmethod
    def point(self, outputs: Tensor) -> Tensor:
        """Return the point estimate, of shape `task item *shape`."""

    @abstractmethod
    def metrics(self) -> tuple[Metric, ...]:
        """Return the metrics, the main one first. `nll` is appended unless it is included."""

    def encode(self, y: Tensor) -> Tensor:
        """Return `y` as floats of shape `task item feature`, for learners that take support targets as input."""
        return y.reshape(*y.shape[:2], prod(y.shape[2:])).float()

    def draw(self, outputs: Tensor, stream: Stream) -> Tensor:
        """Sample a target with `stream`, of shape `task item`. The default returns the point estimate."""
        return self.point(outputs)

    def prediction(self, outputs: Tensor) -> Prediction:
        """Return the distribution that `outputs` parameterize."""
        return _create_prediction_class(self)(outputs)

    def contains(self, x: Any) -> bool:
        """Return whether `x` has the shape and dtype of one target."""
        return bool(np.shape(x) == self.shape and np.asarray(x).dtype == self.dtype)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(vars(other)) == repr(vars(self))

    def __hash__(self) -> int:
        return hash((type(self), self.shape))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self.shape or ()))})"


@cache
def _create_prediction_class(target: Target) -> Any:
    """Return a `Prediction` class that evaluates its `outputs` with the methods of `target`.

    The class captures `target` instead of storing it, because under `vmap` every field must be a tensor.
    """

    class TargetPrediction(NamedTuple):
        outputs: Tensor

        def log_prob(self, y: Tensor) -> Tensor:
            if self.outputs.ndim > 2:
                return target.log_prob(self.outputs, y)
            # `vmap` removes the task axis, which a subclass of `Target` may rely on.
            return target.log_prob(self.outputs[None], y[None])[0]

        def point(self) -> Tensor:
            return target.point(self.outputs)

        def sample(self, stream: Stream) -> Tensor:
            return target.draw(self.outputs, stream)

    return TargetPrediction


@get_label_metrics.register
def _get_target_metrics(space: Target) -> tuple[Metric, ...]:
    metrics = space.metrics()
    has_nll = any(metric.name == NLL.name for metric in metrics)
    return metrics if has_nll else (*metrics, NLL)


def _compute_iou(predicted_mask: Tensor, true_mask: Tensor) -> Tensor:
    """Return the intersection over union, of shape `task item`. It is 1 if both masks are empty."""
    intersection = (predicted_mask & true_mask).flatten(2).sum(-1)
    union = (predicted_mask | true_mask).flatten(2).sum(-1)
    return torch.where(union > 0, intersection / union, 1.0)


class Mask(Target):
    """Boolean arrays, such as a segmentation mask or a set of tags, with an independent Bernoulli for each element.

    Args:
        *shape: The shape of one target.
    """

    def __init__(self, *shape: int) -> None:
        super().__init__(shape, np.bool_)

    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        return -functional.softplus(torch.where(y.flatten(2), -outputs, outputs)).sum(-1)

    def point(self, outputs: Tensor) -> Tensor:
        return (outputs > 0).unflatten(-1, self.shape)

    def draw(self, outputs: Tensor, stream: Stream) -> Tensor:
        return self.point(outputs - stream.each(self.outputs).uniform().logit())

    def metrics(self) -> tuple[Metric, ...]:
        return (Metric("iou", lambda prediction, key: _compute_iou(prediction.point(), key.y), True, perfect=1.0),)


class Outline(Target):
    """A partially annotated segmentation mask, as booleans of shape `2 height width`.

    The first plane marks the known foreground pixels, and the second the known background pixels. A dense mask marks
    every pixel in one plane, and point annotations mark only a few.

    Args:
        height: The image height.
        width: The image width.
    """

    recipe_section = "outlines"

    def __init__(self, height: int, width: int) -> None:
        self.mask = Mask(height, width)
        super().__init__((2, height, width), np.bool_, height * width)

    @staticmethod
    def from_mask(mask: Tensor) -> Tensor:
        """Convert dense foreground masks, of shape `... height width`, to targets, of shape `... 2 height width`."""
        return torch.stack([mask, ~mask], -3)

    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        foreground, background = y.flatten(-2).unbind(-2)
        pixel_nll = functional.softplus(torch.where(foreground, -outputs, outputs))
        return -(pixel_nll * (foreground | background)).sum(-1)

    def point(self, outputs: Tensor) -> Tensor:
        return self.from_mask(self.mask.point(outputs))

    def draw(self, outputs: Tensor, stream: Stream) -> Tensor:
        return self.from_mask(self.mask.draw(outputs, stream))

    def metrics(self) -> tuple[Metric, ...]:
        def compute_foreground_iou(prediction: Prediction, key: Key) -> Tensor:
            return _compute_iou(prediction.point()[:, :, 0], key.y[:, :, 0])

        return (Metric("iou", compute_foreground_iou, True, perfect=1.0),)
