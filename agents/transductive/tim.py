"""Transductive information maximization (Boudiaf et al. 2020), and alpha-TIM (Veilleux et al. 2021)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from tasksuite.agents.transductive.base import TaskBatch, TransductiveClassifier, TransductiveOptions, compute_logits
from tasksuite.options import Count, NonNegative, Positive

_ADAM_BETAS = (0.9, 0.999)
_ADAM_EPSILON = 1e-8
_MIN_MARGINAL = 1e-30
_MAX_CHUNK_VALUES = 2**21  # Each iteration reads all the features of a chunk of tasks, so they must fit the CPU cache.

type EntropyDerivative = Callable[[Tensor], Tensor]


def _minimize_with_adam(
    compute_gradient: Callable[[Tensor], Tensor], weights: Tensor, learning_rate: float, step_count: int
) -> None:
    """Update `weights` in place, as `torch.optim.Adam` does with its default betas and epsilon."""
    first_beta, second_beta = _ADAM_BETAS
    first_moment = torch.zeros_like(weights)
    second_moment = torch.zeros_like(weights)
    for step in range(1, step_count + 1):
        gradient = compute_gradient(weights)
        first_moment.lerp_(gradient, 1 - first_beta)
        second_moment.lerp_(gradient.square_(), 1 - second_beta)
        # Both bias corrections are folded into scalars.
        second_correction = (1 - second_beta**step) ** 0.5
        denominator = torch.sqrt(second_moment, out=gradient).add_(_ADAM_EPSILON * second_correction)
        weights.addcdiv_(first_moment, denominator, value=-learning_rate * second_correction / (1 - first_beta**step))


class TIM(TransductiveClassifier):
    """TIM: maximizes the mutual information between the queries and their predicted labels (Boudiaf et al. 2020).

    This is the paper's TIM-GD. The class weights start at the class means, and Adam minimizes
    `support_weight * cross_entropy - marginal_weight * H(Y) + conditional_weight * H(Y|X)`. The entropy `H(Y)` of the
    mean prediction favours balanced classes. The gradient is computed in closed form.

    Departures from the paper:

    - A task with fewer queries than classes is classified by the nearest class mean.
    - A trainable backbone is pretrained with a cosine classifier, and without label smoothing.
    """

    @dataclass(frozen=True)
    class Options(TransductiveOptions):
        iterations: Count = 1000
        """The number of Adam steps on each task's class weights."""
        inner_lr: Positive = 1e-4
        """The learning rate of those steps."""
        scale: Positive = 15.0
        """The inverse temperature (tau): a logit is `-scale / 2` times the squared distance to a class weight."""
        support_weight: NonNegative = 0.1
        """The weight of the support's cross-entropy."""
        marginal_weight: NonNegative = 1.0
        """The weight of the entropy of the mean prediction over the queries, which favours balanced classes."""
        conditional_weight: NonNegative = 0.1
        """The weight of the mean entropy of the queries' predictions, which favours confident predictions."""

    pads = True

    def create_entropy_derivative(self, tasks: TaskBatch) -> EntropyDerivative:
        """Return the map from log-probabilities, `task way item`, to the entropy's derivatives by the probabilities.

        The derivatives may omit a constant, because the softmax cancels it.
        """
        return torch.neg

    def infer_logits(self, tasks: TaskBatch) -> Tensor:
        chunk_size = len(tasks.queries)
        if tasks.queries.is_cpu:
            chunk_size = max(1, _MAX_CHUNK_VALUES // (tasks.support[0].numel() + tasks.queries[0].numel()))
        chunks = map(TaskBatch, *(field.split(chunk_size) for field in tasks), strict=True)
        return torch.cat([self._infer_chunk_logits(chunk) for chunk in chunks])

    def _infer_chunk_logits(self, tasks: TaskBatch) -> Tensor:
        options = self.options
        features = torch.cat([tasks.support, tasks.queries], 1)
        support_size = tasks.support.shape[1]
        way_mask = tasks.get_way_mask()
        compute_entropy_derivative = self.create_entropy_derivative(tasks)
        # The weight of each item in the mean over its set, `task 1 item`.
        support_fractions = tasks.labels.sum(1, keepdim=True) / tasks.labels.sum((1, 2), keepdim=True)
        query_fractions = tasks.query_mask[:, None].to(features.dtype)
        query_fractions /= query_fractions.sum(2, keepdim=True)
        support_coefficients = options.support_weight * support_fractions

        def compute_gradient(weights: Tensor) -> Tensor:
            log_probabilities = compute_logits(weights, features, way_mask, options.scale / 2).log_softmax(1)
            probabilities = log_probabilities.exp()
            support_gradient = (probabilities[..., :support_size] - tasks.labels) * support_coefficients

            weighted_probabilities = probabilities[..., support_size:] * query_fractions
            log_marginal = weighted_probabilities.sum(2, keepdim=True).clamp(min=_MIN_MARGINAL).log()
            derivatives = options.conditional_weight * compute_entropy_derivative(log_probabilities[..., support_size:])
            derivatives.sub_(compute_entropy_derivative(log_marginal), alpha=options.marginal_weight)
            derivatives -= (probabilities[..., support_size:] * derivatives).sum(1, keepdim=True)  # softmax Jacobian
            logit_gradient = torch.cat([support_gradient, weighted_probabilities * derivatives], 2) * options.scale

            # The derivative of a logit by its class weight is `scale * (feature - weight)`.
            return (logit_gradient @ features).addcmul_(logit_gradient.sum(2, keepdim=True), weights, value=-1)

        weights = tasks.compute_class_means()
        _minimize_with_adam(compute_gradient, weights, options.inner_lr, options.iterations)
        return compute_logits(weights, tasks.queries, way_mask, options.scale / 2)


class AlphaTIM(TIM):
    """Alpha-TIM: TIM with Tsallis alpha-entropies, which tolerate imbalanced queries (Veilleux et al. 2021).

    Both entropies of the queries are `(1 - sum(p ** alpha)) / (alpha - 1)`. The support keeps the Shannon
    cross-entropy. The defaults are those of the authors' code, and the departures are those of `TIM`.
    """

    @dataclass(frozen=True)
    class Options(TIM.Options):
        support_weight: NonNegative = 1.0
        conditional_weight: NonNegative = 1.0
        alpha: Annotated[float, Field(gt=1, allow_inf_nan=False)] | None = None
        """The order of the entropies. A higher one tolerates more imbalance. By default it follows a task's mean
        number of shots: 2 below 2 shots, 5 below 5 shots, and otherwise 7."""

    pads = True

    def create_entropy_derivative(self, tasks: TaskBatch) -> EntropyDerivative:
        """Return the Tsallis entropy's derivative. `alpha` defaults to 2 below 2 shots, 5 below 5 shots, and else 7."""
        alpha = self.options.alpha
        if alpha is None:
            mean_shots = tasks.labels.sum((1, 2), keepdim=True) / tasks.get_way_mask().sum(1, keepdim=True)
            alpha = torch.where(mean_shots < 2, 2.0, torch.where(mean_shots < 5, 5.0, 7.0)).to(mean_shots.dtype)
        exponent = alpha - 1
        coefficient = -alpha / exponent
        return lambda log_probabilities: (exponent * log_probabilities).exp_().mul_(coefficient)
