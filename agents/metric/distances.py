"""Distances between embeddings, and reductions from support items to ways, shared by the metric learners."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from tasksuite.agents.networks.encoders import EncoderOptions

Distance = Literal["euclidean", "cosine"]
COSINE_SCALE = 16.0  # An inverse temperature: a cosine's range of 2 is too narrow for softmax logits.
_MAX_CHUNK_VALUES = 2**22  # The number of elements of pairwise features that `map_pairs` holds at once.


@dataclass(frozen=True)
class DistanceOptions(EncoderOptions):
    """The options of a learner that compares embeddings by a fixed distance."""

    distance: Distance = "euclidean"
    """Distance between embeddings: squared Euclidean distance, or cosine distance scaled by 16."""


@dataclass(frozen=True)
class LearnedDistanceOptions(EncoderOptions):
    """The options of a learner whose network adds a learned correction to a fixed distance."""

    distance: Literal["manhattan", Distance] = "manhattan"
    """Fixed distance that the network corrects: L1, squared Euclidean, or cosine distance scaled by 16."""


def compute_similarities(queries: Tensor, references: Tensor, distance: Distance) -> Tensor:
    """Return the negative of `compute_distances`, up to a constant per query, which a softmax ignores.

    Args:
        queries: Shape `task query feature`.
        references: Shape `task reference feature`.
        distance: The kind of distance.

    Returns:
        Shape `task query reference`.
    """
    if distance == "cosine":
        return COSINE_SCALE * nn.functional.normalize(queries, dim=-1) @ nn.functional.normalize(references, dim=-1).mT
    return torch.baddbmm(-references.square().sum(-1)[:, None], queries, references.mT, alpha=2)


def compute_distances(queries: Tensor, references: Tensor, distance: Distance) -> Tensor:
    """Return squared Euclidean distances, or `COSINE_SCALE * (1 - cosine)`. Shapes are as in `compute_similarities`."""
    query_terms = COSINE_SCALE if distance == "cosine" else queries.square().sum(-1, keepdim=True)
    return (query_terms - compute_similarities(queries, references, distance)).clamp(min=0)


def compute_paired_distances(
    first: Tensor, second: Tensor, absolute_difference: Tensor, distance: Literal["manhattan", Distance]
) -> Tensor:
    """Return the distance along the last axis between two tensors that broadcast against each other.

    Args:
        first: Shape `... feature`.
        second: Shape `... feature`.
        absolute_difference: `(first - second).abs()`, which the callers have already computed.
        distance: The kind of distance. L1 and squared Euclidean distances are divided by `sqrt(feature_count)`.
    """
    if distance == "cosine":
        return COSINE_SCALE * (1 - nn.functional.cosine_similarity(first, second, -1))
    terms = absolute_difference if distance == "manhattan" else absolute_difference.square()
    return terms.sum(-1) / absolute_difference.shape[-1] ** 0.5


def map_pairs(function: Callable[[Tensor, Tensor], Tensor], queries: Tensor, references: Tensor) -> Tensor:
    """Apply `function` to every query-reference pair, in chunks of queries that bound the memory used.

    Args:
        function: Maps `task query 1 feature` and `task 1 reference feature` to `task query reference ...`.
        queries: Shape `task query feature`.
        references: Shape `task reference feature`.

    Returns:
        Shape `task query reference ...`.
    """
    chunk_size = max(1, _MAX_CHUNK_VALUES // max(1, references.numel()))
    return torch.cat([function(chunk[:, :, None], references[:, None]) for chunk in queries.split(chunk_size, 1)], 1)


def fill_empty_ways(logits: Tensor, has_examples: Tensor) -> Tensor:
    """Set the logit of each way (class) without support examples to the lowest other logit minus 1.

    Label noise can leave a way without examples. Such a way becomes the least likely, with a nonzero probability.

    Args:
        logits: Shape `task query way`.
        has_examples: Shape `task way`.
    """
    min_logits = torch.where(has_examples[:, None], logits, torch.inf).amin(-1, keepdim=True).nan_to_num(posinf=0.0)
    return torch.where(has_examples[:, None], logits, min_logits - 1)


def compute_max_per_way(scores: Tensor, labels: Tensor, mask: Tensor, way_count: int) -> Tensor:
    """Return the highest score among the items of each way. `fill_empty_ways` scores a way without items.

    Args:
        scores: Shape `task query item`.
        labels: Shape `task item`: the way of each item.
        mask: Shape `task item`: True where valid.
        way_count: The size of the last axis of the result.

    Returns:
        Shape `task query way`.
    """
    way_indices = torch.where(mask, labels, way_count)  # Padding goes to an extra way, which is dropped.
    max_scores = scores.new_full((*scores.shape[:2], way_count + 1), torch.finfo(scores.dtype).min)
    max_scores = max_scores.scatter_reduce(-1, way_indices[:, None].expand_as(scores), scores, "amax")
    has_examples = mask.new_zeros(len(mask), way_count + 1).scatter(1, way_indices, True)
    return fill_empty_ways(max_scores[..., :way_count], has_examples[:, :way_count])
