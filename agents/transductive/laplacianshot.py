"""LaplacianShot (Ziko et al. 2020)."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tasksuite.agents.transductive.base import (
    TaskBatch,
    TransductiveClassifier,
    TransductiveOptions,
    compute_item_mean,
    compute_logits,
)
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.options import Count, NonNegative

_RECTIFICATION_SCALE = 10.0  # The inverse temperature of the cosine similarities, from the authors' code.
_MAX_CHUNK_VALUES = 2**22  # The number of pairwise similarities that are held at once.


def _shift_queries(tasks: TaskBatch) -> Tensor:
    """Return the queries, translated so that their mean is the support's. Padding stays zero."""
    support_mean = compute_item_mean(tasks.support, tasks.get_support_mask())
    shift = support_mean - compute_item_mean(tasks.queries, tasks.query_mask)
    return torch.addcmul(tasks.queries, tasks.query_mask[..., None].to(shift.dtype), shift)


def _rectify_prototypes(tasks: TaskBatch, shifted_queries: Tensor) -> Tensor:
    """Return the mean of the items nearest to each class mean, each scaled by its probability of that class."""
    class_means = tasks.compute_class_means()
    features = torch.cat([tasks.support, shifted_queries], 1)
    item_mask = torch.cat([tasks.get_support_mask(), tasks.query_mask], 1)
    norms = torch.linalg.vector_norm(features, dim=-1).clamp(min=1e-12)
    cosines = functional.normalize(class_means, dim=-1) @ features.mT / norms[:, None]  # task way item
    logits = torch.where(tasks.get_way_mask(), _RECTIFICATION_SCALE * cosines, -torch.inf)
    nearest_ways = logits.max(1, keepdim=True).indices
    memberships = torch.zeros_like(logits).scatter_(1, nearest_ways, 1.0) * item_mask[:, None]
    counts = memberships.sum(2, keepdim=True)
    prototypes = (memberships * logits.softmax(1) / counts.clamp(min=1)) @ features
    return torch.where(counts > 0, prototypes, class_means)


def _find_nearest_neighbours(queries: Tensor, query_mask: Tensor, neighbour_count: int) -> tuple[Tensor, Tensor]:
    """Return the indices of each query's nearest other queries, and their validity, both `task neighbour query`.

    `queries` must have unit norm, so that the largest inner product is the smallest distance.
    """
    task_count, query_count = query_mask.shape
    chunk_size = max(1, _MAX_CHUNK_VALUES // (task_count * query_count))
    biases = torch.zeros_like(query_mask, dtype=queries.dtype).masked_fill_(~query_mask, -torch.inf)[:, None]
    indices = []
    valid_masks = []
    for start in range(0, query_count, chunk_size):
        similarities = torch.baddbmm(biases, queries[:, start : start + chunk_size], queries.mT)
        similarities.diagonal(start, 1, 2).fill_(-torch.inf)
        nearest = similarities.topk(min(neighbour_count, query_count - 1))
        indices.append(nearest.indices.mT)
        valid_masks.append(nearest.values.mT > -torch.inf)
    return torch.cat(indices, 2), torch.cat(valid_masks, 2)


class LaplacianShot(TransductiveClassifier):
    """LaplacianShot: nearby queries get similar labels, by Laplacian regularization (Ziko et al. 2020).

    Each bound update sets a query's assignment to the softmax of its negative squared distances to the prototypes,
    plus `laplacian_weight` times the summed assignments of its nearest queries. As in the authors' code, the affinity
    is binary and is not symmetrized, and their `knn=3`, which counts the query itself, is `neighbours=2`.

    Departures from the paper:

    - Features are L2-normalized without subtracting the mean of the training classes.
    - It runs all `iterations`, where the authors stop once the objective converges.
    - Rectification keeps the class mean if no item is nearest to it.
    - A task with fewer queries than classes is classified by the nearest class mean.
    - A trainable backbone is pretrained with a cosine classifier, and without label smoothing.
    """

    @dataclass(frozen=True)
    class Options(TransductiveOptions):
        iterations: Count = 20
        """The number of bound updates of the queries' assignments."""
        laplacian_weight: NonNegative = 0.7
        """The weight (lambda) of the neighbours' assignments, relative to the squared distances to the prototypes."""
        neighbours: Count = 2
        """The number of nearest other queries whose assignments influence that of a query."""
        rectify: bool = True
        """Whether to shift the queries to the support's mean, and recompute the prototypes from both."""

    pads = True

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        if not self.options.laplacian_weight:
            yield Unused("iterations", "neighbours", reason="learner.laplacian_weight is 0")

    def infer_logits(self, tasks: TaskBatch) -> Tensor:
        options = self.options
        queries = _shift_queries(tasks) if options.rectify else tasks.queries
        prototypes = _rectify_prototypes(tasks, queries) if options.rectify else tasks.compute_class_means()
        unary_logits = compute_logits(prototypes, queries, tasks.get_way_mask(), scale=1.0)

        # The shift is a translation, so it changes no neighbour.
        indices, valid_mask = _find_nearest_neighbours(tasks.queries, tasks.query_mask, options.neighbours)
        gather_indices = indices.flatten(1)[:, None].expand(-1, prototypes.shape[1], -1)
        affinities = options.laplacian_weight * valid_mask[:, None].to(queries.dtype)  # task 1 neighbour query
        logits = unary_logits
        for _ in range(options.iterations):
            neighbour_assignments = logits.softmax(1).gather(2, gather_indices).unflatten(2, indices.shape[1:])
            logits = unary_logits + (affinities * neighbour_assignments).sum(2)
        return logits
