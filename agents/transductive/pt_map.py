"""PT-MAP: a power transform, and class centres estimated by optimal transport (Hu et al. 2021)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tasksuite.agents.transductive.base import (
    TaskBatch,
    TransductiveClassifier,
    TransductiveOptions,
    compute_item_mean,
    compute_logits,
    normalize_items,
)
from tasksuite.options import Count, Positive, PositiveFraction

_POWER_EPSILON = 1e-6
_TRANSPORT_TOLERANCE = 1e-6  # The relative error of a class's total assignment.
_MAX_NEWTON_STEPS = 1000
_HESSIAN_DAMPING = 1e-8  # The Hessian is singular, because adding a constant to all potentials changes nothing.


def solve_transport(logits: Tensor, query_mask: Tensor, way_mask: Tensor, initial_potentials: Tensor) -> Tensor:
    """Find the offsets of `logits` under which every class receives the same total probability.

    This solves entropic optimal transport by Newton's method on its convex dual, which has one variable per class.
    Sinkhorn-Knopp has the same solution, but needs hundreds of iterations if the classes are well separated. Each task
    stops at its own convergence, so its result does not depend on the other tasks.

    Args:
        logits: Shape `task way query`: the negative costs, divided by the entropic regularization.
        query_mask: Shape `task query`.
        way_mask: Shape `task way 1`. The other ways must have logits that give a probability of zero.
        initial_potentials: Shape `task way 1`: the offsets to start from.

    Returns:
        The dual potentials, of shape `task way 1`. The transport plan is `(logits + potentials).softmax(1)`.
    """
    logits = logits.double()
    query_masses = query_mask[:, None].double()
    class_masses = way_mask * query_masses.sum(2, keepdim=True) / way_mask.sum(1, keepdim=True)
    potentials = initial_potentials.to(torch.float64, copy=True)
    active_indices = torch.arange(len(logits), device=logits.device)
    for _ in range(_MAX_NEWTON_STEPS):
        plan = (logits + potentials[active_indices]).softmax(1) * query_masses
        class_totals = plan.sum(2, keepdim=True)
        residuals = class_masses - class_totals
        is_active = (residuals.abs() > _TRANSPORT_TOLERANCE * class_masses).any((1, 2))
        if not is_active.any():
            break
        hessians = torch.diag_embed(class_totals[..., 0] + _HESSIAN_DAMPING) - plan @ plan.mT
        steps = torch.linalg.solve_ex(hessians, residuals).result
        # Along a step of range r, the curvature of log-sum-exp grows by at most exp(r). A step size of log(1 + r) / r
        # therefore always decreases the dual, and tends to 1 near the solution.
        ranges = (steps.amax(1, keepdim=True) - steps.amin(1, keepdim=True)).clamp(min=1e-12)
        potentials[active_indices] += is_active[:, None, None] * steps * ranges.log1p() / ranges
        if not is_active.all():
            active_indices, logits, query_masses, class_masses = (
                tensor[is_active] for tensor in (active_indices, logits, query_masses, class_masses)
            )
    return potentials.to(initial_potentials.dtype)


def _center_items(x: Tensor, mask: Tensor) -> Tensor:
    return normalize_items(x - compute_item_mean(x, mask), mask)


class PTMAP(TransductiveClassifier):
    """PT-MAP: alternates optimal transport of the queries with updates of the class centres (Hu et al. 2021).

    Features are raised to `power` and L2-normalized. The support and the queries are then each centred on their own
    mean, and normalized again. The transport gives every class the same number of queries, so accuracy falls sharply
    if they are imbalanced. The defaults are those of the authors' code.

    Departures from the paper:

    - The paper's features are non-negative. The power transform here keeps the sign of a negative feature.
    - Newton's method solves each transport problem. The authors' code uses at most 1,000 Sinkhorn-Knopp iterations.
    - A task with fewer queries than classes is classified by the nearest class mean, after the power transform.
    - A trainable backbone is pretrained with a cosine classifier, and not with S2M2.
    """

    @dataclass(frozen=True)
    class Options(TransductiveOptions):
        iterations: Count = 20
        """The number of updates of the class centres."""
        inner_lr: PositiveFraction = 0.2
        """The fraction (alpha) of the distance to its new estimate that a class centre moves in each update."""
        scale: Positive = 10.0
        """The inverse (lambda) of the transport's entropic regularization. The cost is the squared distance."""
        power: PositiveFraction = 0.5
        """The exponent (beta) of the power transform, which reduces the skew of the features."""

    pads = True

    def transform_features(self, x: Tensor) -> Tensor:
        magnitudes = (x.abs() + _POWER_EPSILON).pow(self.options.power)
        return magnitudes.copysign(x + 0.0)  # The addition turns -0.0 into 0.0.

    def infer_logits(self, tasks: TaskBatch) -> Tensor:
        options = self.options
        tasks = tasks._replace(
            support=_center_items(tasks.support, tasks.get_support_mask()),
            queries=_center_items(tasks.queries, tasks.query_mask),
        )
        way_mask = tasks.get_way_mask()
        support_sums = tasks.labels @ tasks.support
        support_counts = tasks.labels.sum(2, keepdim=True)

        centers = tasks.compute_class_means()
        logits = compute_logits(centers, tasks.queries, way_mask, options.scale)
        potentials = solve_transport(logits, tasks.query_mask, way_mask, torch.zeros_like(support_counts))
        for _ in range(options.iterations):
            assignments = (logits + potentials).softmax(1) * tasks.query_mask[:, None]
            counts = support_counts + assignments.sum(2, keepdim=True)
            estimates = torch.baddbmm(support_sums, assignments, tasks.queries) / counts.clamp(min=1)
            centers = centers.lerp(estimates, options.inner_lr)
            logits = compute_logits(centers, tasks.queries, way_mask, options.scale)
            potentials = solve_transport(logits, tasks.query_mask, way_mask, potentials)
        return logits + potentials
