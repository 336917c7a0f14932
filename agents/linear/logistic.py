"""Adaptation by multinomial logistic regression on the support's features."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from tasksuite.agents.few_shot import FewShot
from tasksuite.agents.linear.solver import LinearModel, PositiveScalar, RidgeSolver
from tasksuite.agents.linear.sparse_solver import fit_sparse_logistic, is_large_and_sparse
from tasksuite.agents.networks.encoders import EncoderOptions
from tasksuite.core.option_usage import INITIAL_VALUE_ONLY, Unused, Usage
from tasksuite.nn.parameters import has_trainable_parameters
from tasksuite.options import Count, Positive
from tasksuite.predictions import Categorical, Prediction
from tasksuite.protocol import Evidence, Query, Spec

# With fewer iterations the fit is truncated, and a learned scale suits only the same truncation.
_CONVERGED_ITERATIONS = 200


class Logistic(FewShot):
    """Fits multinomial logistic regression to the support's features, and meta-learns through the fit.

    It minimises the summed cross-entropy plus `penalty / 2` times the squared weights, with unpenalised intercepts. The
    curvature of the softmax loss is at most 1/2 (Böhning 1992), so each iteration is a ridge regression with one shared
    matrix inverse, accelerated by Nesterov momentum. The penalty and the scale of the logits are learned. At
    evaluation, L-BFGS minimises the same objective if the support is large and its features are sparse.
    """

    @dataclass(frozen=True)
    class Options(EncoderOptions):
        penalty: Positive = 0.1
        """The L2 penalty on the weights: its initial value in training, and its value without training."""
        iterations: Count = 200
        """The number of solver iterations for each task. The training recipes lower it. From 200, evaluation uses
        L-BFGS on a large support with sparse features."""

    options: Options
    traits = replace(FewShot.traits, is_compilable=False)  # Its graph is a long chain of small matrix products.

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        self.penalty = PositiveScalar(options.penalty)
        self.scale = PositiveScalar(1.0)

    @property
    def ready(self) -> bool:
        """Whether it can be evaluated without training, which it can if its encoder has no trainable parameter."""
        return not has_trainable_parameters(self.encoder)

    def adapt(self, support: Evidence) -> LinearModel:
        if self.options.iterations >= _CONVERGED_ITERATIONS and is_large_and_sparse(support):
            return fit_sparse_logistic(support, float(self.penalty()), self.options.iterations)
        solver = RidgeSolver(support.x, support.mask, 2 * self.penalty())
        labels = support.one_hot()
        logits = lookahead_logits = working_response = torch.zeros_like(labels)
        for iteration in range(self.options.iterations):
            probabilities = Categorical.among(lookahead_logits, support.ways).logits.softmax(-1)
            working_response = lookahead_logits + 2 * (labels - probabilities)
            previous_logits = logits
            logits = solver.compute_fitted_values(working_response)
            momentum = iteration / (iteration + 3)
            lookahead_logits = logits + momentum * (logits - previous_logits)
        return solver.fit_targets(working_response)

    def answer(self, adapted: LinearModel, query: Query) -> Prediction:
        return Categorical.among(self.scale() * adapted(query.x), query.ways)

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        if usage.is_restored:
            yield Unused("penalty", reason=INITIAL_VALUE_ONLY)
