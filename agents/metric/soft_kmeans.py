"""Variants of soft k-means that keep distractors out of the prototypes (Ren et al. 2018).

Distractors are unlabelled items that belong to none of an episode's classes. Both variants differentiate through one
step of refinement, and follow the paper's equations where the authors' code differs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tasksuite.agents.metric.protonet import ProtoNet
from tasksuite.agents.metric.prototypes import UnlabelledItems, compute_soft_assignments
from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import INITIAL_VALUE_ONLY, Unused, Usage
from tasksuite.options import Natural, Positive
from tasksuite.protocol import Spec


class SoftKMeansWithCluster(ProtoNet):
    """Soft k-means with an extra cluster that absorbs distractors (Ren et al. 2018).

    The distractor cluster is fixed at the origin and has a learned radius. Queries are never assigned to it.

    Raises:
        UsageError: If `options.distance` is not Euclidean.
    """

    @dataclass(frozen=True)
    class Options(ProtoNet.Options):
        refine: Natural = 1
        radius: Positive = 100.0
        """Initial value of the distractor cluster's learned length scale."""

    pads = True

    def __init__(self, spec: Spec, options: Options) -> None:
        if options.distance != "euclidean":
            raise UsageError(
                "learner.distance must be euclidean, because the distractor cluster lies at the origin, where cosine "
                f"distance is undefined; got {options.distance}."
            )
        super().__init__(spec, options)
        self.log_radius = nn.Parameter(torch.tensor(math.log(options.radius)))

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        if usage.is_restored:
            yield Unused("radius", reason=INITIAL_VALUE_ONLY)
        if not self.options.refine:
            yield Unused("radius", reason="learner.refine is 0")

    def compute_assignments(self, distances: Tensor, unlabelled: UnlabelledItems, has_examples: Tensor) -> Tensor:
        """Return soft assignments to the ways, in a softmax that also includes the distractor cluster."""
        squared_norms = unlabelled.x.square().sum(-1, keepdim=True)
        distractor_distances = squared_norms * (-2 * self.log_radius).exp() + self.log_radius
        cluster_distances = torch.cat([distances, distractor_distances], -1)
        cluster_mask = nn.functional.pad(has_examples, (0, 1), value=True)
        return compute_soft_assignments(cluster_distances, cluster_mask)[..., :-1]


class MaskedSoftKMeans(ProtoNet):
    """Soft k-means with a learned soft threshold on the distance to each prototype (Ren et al. 2018).

    A small network predicts each prototype's threshold and slope from five statistics of its normalised distances:
    minimum, maximum, variance, skewness and kurtosis. No gradient flows through the statistics. The mask is applied
    once, and is larger for nearer items. The threshold starts at half the mean distance.
    """

    @dataclass(frozen=True)
    class Options(ProtoNet.Options):
        refine: Natural = 1

    pads = True

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        output_layer = nn.Linear(20, 2)
        output_layer.weight.data *= 0.1
        output_layer.bias.data = torch.tensor([0.5, 10.0]).log()  # The initial threshold and slope.
        self.mask_network = nn.Sequential(nn.Linear(5, 20), nn.Tanh(), output_layer)

    def compute_assignments(self, distances: Tensor, unlabelled: UnlabelledItems, has_examples: Tensor) -> Tensor:
        """Return soft assignments to the ways, scaled by a learned sigmoid mask that suppresses distant items."""
        item_mask = unlabelled.mask[..., None]

        def average_items(values: Tensor) -> Tensor:
            item_count = item_mask.sum(1, keepdim=True).clamp(min=1)
            return torch.where(item_mask, values, 0).sum(1, keepdim=True) / item_count

        normalized_distances = distances / (average_items(distances) + 1e-8)
        # The normalised distances have mean 1, so a deviation of 0 at masked items changes neither extreme.
        deviations = torch.where(item_mask, normalized_distances.detach() - 1, 0)
        minimum = 1 + deviations.amin(1, keepdim=True)
        maximum = 1 + deviations.amax(1, keepdim=True)
        variance = average_items(deviations.square()) + 1e-6
        skewness = average_items(deviations**3) / variance**1.5
        kurtosis = average_items(deviations**4) / variance**2 - 3
        statistics = torch.stack([minimum, maximum, variance, skewness, kurtosis], -1)  # task 1 way 5
        threshold, slope = self.mask_network(statistics).exp().unbind(-1)
        assignments = compute_soft_assignments(distances, has_examples)
        return assignments * (slope * (threshold - normalized_distances)).sigmoid()
