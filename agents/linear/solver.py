"""Batched least squares with an L2 penalty on the weights and none on the intercept."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

_LOG_SCALE = 10


class PositiveScalar(nn.Module):
    """A learned positive number. Its logarithm is 10 times the parameter, so that training covers a wide range."""

    def __init__(self, initial_value: float) -> None:
        super().__init__()
        self.raw = nn.Parameter(torch.tensor(math.log(initial_value) / _LOG_SCALE))

    def forward(self) -> Tensor:
        return (_LOG_SCALE * self.raw).exp()


class LinearModel(NamedTuple):
    """One linear model for each task. Calling it maps the shape `task item feature` to the shape `task item output`."""

    feature_mean: Tensor  # task 1 feature
    weights: Tensor  # task feature output
    intercept: Tensor  # task 1 output

    def __call__(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.intercept, x - self.feature_mean, self.weights)


class RidgeSolver:
    """Inverts the regularised Gram matrix of each task once, and then fits any targets differentiably.

    It uses the dual form if there are no more items than features, and otherwise the primal form.

    Args:
        x: The support's features, of shape `task item feature`.
        mask: Shape `task item`, true for valid items.
        penalty: The L2 penalty, a scalar.

    Attributes:
        item_mask: Shape `task item 1`, 1 for valid items and 0 for padding.
        item_count: Shape `task 1 1`, the number of valid items.
    """

    def __init__(self, x: Tensor, mask: Tensor, penalty: Tensor) -> None:
        self.penalty = penalty
        self.item_mask = mask[..., None].to(x.dtype)
        self.item_count = self.item_mask.sum(1, keepdim=True)
        self._item_weights = self.item_mask.mT / self.item_count.clamp(min=1)  # task 1 item
        self._feature_mean = self._item_weights @ x
        self._centred_x = (x - self._feature_mean) * self.item_mask
        self._is_dual = x.shape[1] <= x.shape[2]
        gram = self._centred_x @ self._centred_x.mT if self._is_dual else self._centred_x.mT @ self._centred_x
        identity = torch.eye(gram.shape[-1], dtype=torch.float64, device=x.device)
        # Centring makes the Gram matrix singular, and in float32 the penalty can vanish next to large features.
        self._inverse = torch.linalg.inv_ex(gram.double() + penalty * identity)[0].to(x.dtype)

    def fit_targets(self, y: Tensor) -> LinearModel:
        """Return the model that fits the targets `y`, of shape `task item output`."""
        target_mean = self._item_weights @ y
        centred_y = (y - target_mean) * self.item_mask
        if self._is_dual:
            weights = self._centred_x.mT @ (self._inverse @ centred_y)
        else:
            weights = self._inverse @ (self._centred_x.mT @ centred_y)
        return LinearModel(self._feature_mean, weights, target_mean)

    def compute_fitted_values(self, y: Tensor) -> Tensor:
        """Return the outputs of `fit_targets(y)` on the support. The dual form does not read the features."""
        if not self._is_dual:
            return self.fit_targets(y)(self._centred_x + self._feature_mean)
        return y - self.penalty * (self._inverse @ ((y - self._item_weights @ y) * self.item_mask))

    def compute_leverage(self, x: Tensor) -> Tensor:
        """Return the output variance at `x` due to the weights, over the noise variance, of shape `task item 1`."""
        x = x - self._feature_mean
        if not self._is_dual:
            return (x @ self._inverse * x).sum(-1, keepdim=True)
        cross_gram = x @ self._centred_x.mT
        explained_variance = (cross_gram @ self._inverse * cross_gram).sum(-1, keepdim=True)
        return (x.square().sum(-1, keepdim=True) - explained_variance).clamp(min=0) / self.penalty
