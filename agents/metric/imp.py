"""Infinite mixture prototypes (Allen et al. 2019)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tasksuite.agents.few_shot import FewShot
from tasksuite.agents.metric.distances import COSINE_SCALE, DistanceOptions, compute_distances, compute_max_per_way
from tasksuite.agents.metric.prototypes import compute_prototypes
from tasksuite.core.option_usage import INITIAL_VALUE_ONLY, Unused, Usage
from tasksuite.options import Count, Positive
from tasksuite.predictions import Categorical
from tasksuite.protocol import Evidence, Query, Spec


class Clusters(NamedTuple):
    """Candidate clusters: first one per way, initialised at its mean, and then one per support item."""

    means: Tensor  # task cluster feature
    labels: Tensor  # task cluster
    mask: Tensor  # task cluster; True where the cluster was created


class IMP(FewShot):
    """Infinite mixture prototypes: represents each class by an inferred number of clusters (Allen et al. 2019).

    Each class starts with one cluster at its mean. An example whose distance from every cluster of its class exceeds a
    threshold creates another. One soft assignment of the examples then updates the cluster means, and a query is scored
    by the nearest cluster of each class.

    Departure from the paper: unlabelled items are not used.
    """

    @dataclass(frozen=True)
    class Options(DistanceOptions):
        variance: Positive = 5.0
        """Initial value of the learned cluster variance."""
        concentration: Positive = 0.1
        """Concentration of the Chinese restaurant process, the paper's alpha. Larger values create more clusters."""
        clusters: Count | None = None
        """Maximum number of clusters per class, or none for no limit."""

    traits = replace(FewShot.traits, is_compilable=False)  # It loops over the support items.
    options: Options

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        self.log_variance = nn.Parameter(torch.tensor(math.log(options.variance)))

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        if usage.is_restored:
            yield Unused("variance", reason=INITIAL_VALUE_ONLY)
        if self.options.clusters == 1:
            yield Unused("concentration", reason="with learner.clusters=1, no further cluster is created")

    def compute_threshold(self, class_means: Tensor, has_examples: Tensor) -> Tensor:
        """Return the distance that creates a new cluster (the paper's lambda), from the variance between classes.

        Args:
            class_means: Shape `task way feature`.
            has_examples: Shape `task way`.

        Returns:
            Shape `task`.
        """
        if self.options.distance == "cosine":  # It equals the squared Euclidean distance on a sphere of this radius.
            class_means = nn.functional.normalize(class_means, dim=-1) * (COSINE_SCALE / 2) ** 0.5
        way_weights = (has_examples / has_examples.sum(1, keepdim=True).clamp(min=1))[..., None]
        deviations = class_means - (way_weights * class_means).sum(1, keepdim=True)
        between_class_variance = (way_weights * deviations.square()).sum(1).mean(-1)
        cluster_variance = self.log_variance.exp()
        log_variance_ratio = (between_class_variance / cluster_variance).log1p()
        return cluster_variance * (self.feature_count * log_variance_ratio - 2 * math.log(self.options.concentration))

    @torch.no_grad()
    def _create_clusters(
        self, distances: Tensor, is_same_class: Tensor, has_examples: Tensor, threshold: Tensor
    ) -> Tensor:
        """Return which candidate clusters are created, of shape `task cluster`.

        As in DP-means, the examples are visited in order. One that is further than `threshold` from every existing
        cluster of its class creates a cluster.

        `distances` and `is_same_class` have shape `task item cluster`.
        """
        way_count = has_examples.shape[1]
        item_count = distances.shape[1]
        max_cluster_count = self.options.clusters or torch.inf
        cluster_mask = nn.functional.pad(has_examples, (0, item_count), value=False)
        for item_index in range(item_count):
            class_clusters = is_same_class[:, item_index] & cluster_mask
            min_distance = torch.where(class_clusters, distances[:, item_index], torch.inf).amin(1)
            can_create = class_clusters.any(1) & (class_clusters.sum(1) < max_cluster_count)
            cluster_mask[:, way_count + item_index] = can_create & (min_distance > threshold)
        return cluster_mask

    def adapt(self, support: Evidence) -> Clusters:
        prototypes = compute_prototypes(support)
        class_means = prototypes.compute_means()
        has_examples = prototypes.counts > 0
        way_labels = torch.arange(class_means.shape[1], device=class_means.device).expand_as(has_examples)
        cluster_labels = torch.cat([way_labels, support.y], 1)
        is_same_class = (support.y[..., None] == cluster_labels[:, None]) & support.mask[..., None]
        distances = compute_distances(support.x, torch.cat([class_means, support.x], 1), self.options.distance)
        threshold = self.compute_threshold(class_means, has_examples)
        cluster_mask = self._create_clusters(distances, is_same_class, has_examples, threshold)

        is_assignable = is_same_class & cluster_mask[:, None]
        logits = torch.where(is_assignable, -distances / (2 * self.log_variance.exp()), -1e30)
        assignments = logits.softmax(-1) * is_assignable  # task item cluster
        cluster_means = assignments.mT @ support.x / assignments.sum(1)[..., None].clamp(min=1e-8)
        return Clusters(cluster_means, cluster_labels, cluster_mask)

    def answer(self, adapted: Clusters, query: Query) -> Categorical:
        scores = -compute_distances(query.x, adapted.means, self.options.distance) / (2 * self.log_variance.exp())
        logits = compute_max_per_way(scores, adapted.labels, adapted.mask, query.ways.shape[1])
        return Categorical.among(logits, query.ways)
