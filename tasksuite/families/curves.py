"""Regression on sinusoids and lines, with the Bayesian posterior under each family's prior."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from tasksuite import spaces
from tasksuite.core.rng import Stream
from tasksuite.options import Count, Natural, NonNegative, Positive
from tasksuite.predictions import Mixture
from tasksuite.protocol import Family, Indices, Round, Spec
from tasksuite.protocol.priors import CurvePrior

AMPLITUDE_RANGE = (0.1, 5.0)
MAX_LINE_COEFFICIENT = 3.0  # The bound on the absolute slope and intercept.
_PROPOSAL_VARIANCE = 3.0**2  # of each weight, under the normal prior from which the quadrature nodes come
_NODE_COUNT = 512
_MIN_NOISE = 1e-3


@dataclass(frozen=True)
class CurveFamily(Family):
    """Base class for regression of a scalar on a scalar.

    A subclass implements `evaluate_curve`, and `prior` if learners may know how its tasks are drawn.
    """

    input_bound: ClassVar[float] = 5.0  # Inputs are uniform from -input_bound to input_bound.
    supports_device_sampling: ClassVar[bool] = True

    shots: Natural = 5
    queries: Count = 25
    """The number of query points in an episode."""
    noise: NonNegative = 0.0
    """The standard deviation of the Gaussian noise on every target."""
    input_range: Positive = 1.0
    """A factor on the width of the interval from which inputs are drawn."""
    shift: NonNegative = 0.0
    """Covariate shift: the offset of the queries' interval above the support's, in half-widths. At 2 they touch."""

    @abstractmethod
    def evaluate_curve(self, task: Stream, x: Tensor, point: Stream) -> Tensor:
        """Return each task's function at `x`, without observation noise.

        Args:
            task: The random stream of each task, of shape `task 1`, so that its draws broadcast over the items.
            x: The inputs, of shape `task item`.
            point: The random stream of each input, of shape `task item`.

        Returns:
            The function values, of shape `task item`.
        """

    def prior(self) -> CurvePrior | None:
        """Return the public prior over the curves, or None if there is none."""
        return None

    @property
    def spec(self) -> Spec:
        return Spec(spaces.values(), spaces.values(), prior=self.prior())

    def ceiling(self, split: str, indices: Indices) -> Tensor:
        """Return the mean squared error of an oracle that knows the function, which is the noise variance."""
        return torch.full((len(indices),), self.noise**2, dtype=torch.float64)

    def episodes(self, split: str, indices: Indices) -> Round:
        task, data = self.streams(split, indices)
        point = data.each(self.queries + self.shots)  # The queries come first, so that more shots do not change them.
        bound = self.input_bound * self.input_range
        x = point.uniform(-bound, bound)
        if self.shift:
            x[:, : self.queries] += self.shift * bound
        y = self.evaluate_curve(Stream(task.keys[:, None]), x, point.fork("curve"))
        if self.noise:
            y = y + self.noise * point.fork("noise").normal()
        sizes = [self.queries, self.shots]
        query_x, support_x = (part.float().unsqueeze(-1) for part in x.split(sizes, 1))
        query_y, support_y = (part.float().unsqueeze(-1) for part in y.split(sizes, 1))
        return Round.labelled(support_x, support_y, query_x, query_y)


def _evaluate_sinusoid(task: Stream, x: Tensor) -> Tensor:
    amplitude = task.fork("amplitude").uniform(*AMPLITUDE_RANGE)
    phase = task.fork("phase").uniform(0, math.pi)
    return amplitude * torch.sin(x - phase)


def _evaluate_line(task: Stream, x: Tensor) -> Tensor:
    slope = task.fork("slope").uniform(-MAX_LINE_COEFFICIENT, MAX_LINE_COEFFICIENT)
    intercept = task.fork("intercept").uniform(-MAX_LINE_COEFFICIENT, MAX_LINE_COEFFICIENT)
    return slope * x + intercept


@dataclass(frozen=True)
class Sinusoid(CurveFamily):
    """Sine waves with an amplitude from 0.1 to 5 and a phase from 0 to pi (Finn et al. 2017)."""

    def evaluate_curve(self, task: Stream, x: Tensor, point: Stream) -> Tensor:
        return _evaluate_sinusoid(task, x)

    def prior(self) -> CurvePrior:
        return BasisMixturePrior((_SINUSOID_MODEL,), self.noise)


@dataclass(frozen=True)
class Line(CurveFamily):
    """Straight lines with a slope and an intercept from -3 to 3."""

    def evaluate_curve(self, task: Stream, x: Tensor, point: Stream) -> Tensor:
        return _evaluate_line(task, x)

    def prior(self) -> CurvePrior:
        return BasisMixturePrior((_LINE_MODEL,), self.noise)


@dataclass(frozen=True)
class SineLine(CurveFamily):
    """An equal mixture of sine waves and lines, with noise of 0.3 (Finn et al. 2018)."""

    noise: NonNegative = 0.3

    def evaluate_curve(self, task: Stream, x: Tensor, point: Stream) -> Tensor:
        is_sinusoid = task.fork("shape").below(2).bool()
        return torch.where(is_sinusoid, _evaluate_sinusoid(task, x), _evaluate_line(task, x))

    def prior(self) -> CurvePrior:
        return BasisMixturePrior((_SINUSOID_MODEL, _LINE_MODEL), self.noise)


class BasisModel(NamedTuple):
    """Curves that are a weighted sum of two basis functions."""

    compute_basis: Callable[[Tensor], Tensor]  # inputs `...` -> `... 2`
    compute_density: Callable[[Tensor], Tensor]  # The prior density of the weights: `... 2` -> `...`


def _compute_sinusoid_basis(x: Tensor) -> Tensor:
    return torch.stack([x.sin(), -x.cos()], -1)  # The weights are amplitude * (cos(phase), sin(phase)).


def _compute_sinusoid_density(weights: Tensor) -> Tensor:
    """Return the prior density of the basis `weights`, for a uniform amplitude and phase (polar coordinates)."""
    low, high = AMPLITUDE_RANGE
    amplitude = weights.norm(dim=-1)
    is_in_support = (low <= amplitude) & (amplitude <= high) & (weights[..., 1] >= 0)
    return is_in_support / ((high - low) * math.pi * amplitude.clamp(min=low))


def _compute_line_basis(x: Tensor) -> Tensor:
    return torch.stack([x, torch.ones_like(x)], -1)


def _compute_line_density(weights: Tensor) -> Tensor:
    """Return the uniform prior density of a line's slope and intercept, the last axis of `weights`."""
    is_in_support = (weights.abs() <= MAX_LINE_COEFFICIENT).all(-1)
    return is_in_support.to(weights.dtype) / (2 * MAX_LINE_COEFFICIENT) ** 2


_SINUSOID_MODEL = BasisModel(_compute_sinusoid_basis, _compute_sinusoid_density)
_LINE_MODEL = BasisModel(_compute_line_basis, _compute_line_density)


class BasisMixturePrior(NamedTuple):
    """An equal mixture of basis models, whose posterior is computed by importance quadrature.

    Under a broad normal prior the weights have a normal posterior. 512 Sobol points of it are reweighted by the true
    prior. The noise is taken as at least 0.001, so that a density exists. Each point is widened by a tenth of the
    posterior's standard deviation, so that the density is smooth.
    """

    models: tuple[BasisModel, ...]
    noise: float

    def compute_posterior(self, x: Tensor, y: Tensor, mask: Tensor, query: Tensor) -> Mixture:
        """Return the posterior predictive distribution at each query.

        Args:
            x: The support inputs, of shape `task item`.
            y: The support targets, of shape `task item`.
            mask: True for a valid support item, of shape `task item`.
            query: The query inputs, of shape `task query`.
        """
        posteriors = [self._compute_model_posterior(model, x, y * mask, mask, query) for model in self.models]
        return Mixture(*(torch.cat(tensors, 2) for tensors in zip(*posteriors, strict=True)))

    def _compute_model_posterior(self, model: BasisModel, x: Tensor, y: Tensor, mask: Tensor, query: Tensor) -> Mixture:
        """Return the posterior predictive mixture under one basis `model`.

        The logits include the model's log evidence, so that the mixtures of several models can be concatenated.
        """
        noise_variance = max(self.noise, _MIN_NOISE) ** 2
        basis = model.compute_basis(x) * mask[..., None]
        precision = basis.mT @ basis / noise_variance + torch.eye(2, device=x.device) / _PROPOSAL_VARIANCE
        cholesky_factor = torch.linalg.cholesky(torch.linalg.inv(precision))
        weight_mean = torch.linalg.solve(precision, basis.mT @ y[..., None] / noise_variance)
        residual_term = (y[..., None] - basis @ weight_mean).square().sum((1, 2)) / noise_variance
        prior_term = weight_mean.square().sum((1, 2)) / _PROPOSAL_VARIANCE
        log_evidence = -0.5 * (residual_term + prior_term + precision.logdet())

        uniform_nodes = SobolEngine(2).draw(_NODE_COUNT, dtype=x.dtype) + 0.5 / _NODE_COUNT
        normal_nodes = torch.special.ndtri(uniform_nodes).to(x.device)
        weights = weight_mean.mT + normal_nodes @ cholesky_factor.mT  # task node 2
        # The constant keeps the posterior defined for a support that no curve of the prior passes through.
        log_density = (model.compute_density(weights) + 1e-30).log()
        log_ratio = log_density + 0.5 * weights.square().sum(-1) / _PROPOSAL_VARIANCE
        query_basis = model.compute_basis(query)
        mean = query_basis @ weights.mT
        posterior_variance = (query_basis @ cholesky_factor).square().sum(-1, keepdim=True)
        scale = (noise_variance + 0.1**2 * posterior_variance).sqrt()
        logits = (log_evidence[:, None] + log_ratio)[:, None].expand_as(mean)
        return Mixture(logits, mean[..., None], scale.expand_as(mean)[..., None])
