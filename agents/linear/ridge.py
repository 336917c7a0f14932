"""Adaptation by ridge regression on the support's features."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gymnasium.spaces import Box
from torch import Tensor

from tasksuite.agents.few_shot import FewShot
from tasksuite.agents.linear.solver import LinearModel, PositiveScalar, RidgeSolver
from tasksuite.agents.linear.sparse_solver import fit_sparse_ridge, is_large_and_sparse
from tasksuite.agents.networks.encoders import EncoderOptions
from tasksuite.core.option_usage import INITIAL_VALUE_ONLY, Unused, Usage
from tasksuite.nn.parameters import has_trainable_parameters
from tasksuite.options import Positive
from tasksuite.predictions import Categorical, Normal, Prediction
from tasksuite.protocol import Evidence, Query, Spec
from tasksuite.spaces import Choice

_NOISE_PRIOR_COUNT = 2.0  # The learned prior on the noise counts as this many residuals.


class RidgeFit(NamedTuple):
    """The fitted model of each task. Only regression has the last two fields, for the predictive variance."""

    model: LinearModel
    solver: RidgeSolver | None = None
    noise_variance: Tensor | None = None  # task 1 value


class Ridge(FewShot):
    """Solves ridge regression on the support's features, and meta-learns through it (R2D2, Bertinetto et al. 2019).

    As in the paper, classes are one-hot targets, and the penalty and the scale of the logits are learned. Departures:
    each task has an unpenalised intercept, so a large penalty predicts the support's mean; the paper's scalar bias is
    omitted, since a softmax ignores it; and it supports regression, with the variance of Bayesian linear regression.
    """

    @dataclass(frozen=True)
    class Options(EncoderOptions):
        penalty: Positive = 10.0
        """The L2 penalty on the weights: its initial value in training, and its value without training."""

    targets = (Choice, Box)
    pads = True

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        self._is_classifier = isinstance(spec.targets, Choice)
        self.penalty = PositiveScalar(options.penalty)
        self.scale = PositiveScalar(15.0 if self._is_classifier else 0.5)  # of the logits, or the prior noise

    @property
    def ready(self) -> bool:
        """Whether it can be evaluated without training, which it can if its encoder has no trainable parameter."""
        return not has_trainable_parameters(self.encoder)

    def adapt(self, support: Evidence) -> RidgeFit:
        if self._is_classifier and is_large_and_sparse(support):
            return RidgeFit(fit_sparse_ridge(support, float(self.penalty())))
        solver = RidgeSolver(support.x, support.mask, self.penalty())
        if self._is_classifier:
            return RidgeFit(solver.fit_targets(support.one_hot()))
        model = solver.fit_targets(support.y)
        squared_error = ((support.y - model(support.x)).square() * solver.item_mask).sum(1, keepdim=True)
        penalised_error = squared_error + solver.penalty * model.weights.square().sum(1, keepdim=True)
        degrees_of_freedom = _NOISE_PRIOR_COUNT + (solver.item_count - 1).clamp(min=0)
        noise_variance = (penalised_error + _NOISE_PRIOR_COUNT * self.scale().square()) / degrees_of_freedom
        return RidgeFit(model, solver, noise_variance)

    def answer(self, adapted: RidgeFit, query: Query) -> Prediction:
        model, solver, noise_variance = adapted
        if solver is None or noise_variance is None:
            return Categorical.among(self.scale() * model(query.x), query.ways)
        variance_factor = 1 + 1 / solver.item_count.clamp(min=1) + solver.compute_leverage(query.x)
        return Normal(model(query.x), (noise_variance * variance_factor).sqrt())

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        if usage.is_restored:
            yield Unused("penalty", reason=INITIAL_VALUE_ONLY)
