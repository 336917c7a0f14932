"""Class prototypes and the nearest-class-mean rule, in any feature space."""

from typing import NamedTuple

import torch
from torch import Tensor

from tasksuite.agents.metric.distances import Distance, compute_similarities, fill_empty_ways
from tasksuite.predictions import Categorical
from tasksuite.protocol import Evidence, Query


class Prototypes(NamedTuple):
    """The sufficient statistics of each class mean."""

    sums: Tensor  # task way feature
    counts: Tensor  # task way; fractional after a soft assignment

    def compute_means(self) -> Tensor:
        """Return the prototypes, of shape `task way feature`. A way without examples has a prototype of zero."""
        return self.sums / self.counts.clamp(min=1)[..., None]


class UnlabelledItems(NamedTuple):
    x: Tensor  # task item feature
    mask: Tensor  # task item; True where the item is unlabelled, and neither labelled nor padding


def compute_prototypes(evidence: Evidence, previous: Prototypes | None = None) -> Prototypes:
    """Return the prototypes of the labelled items of `evidence`, including the examples of `previous` if given."""
    memberships = evidence.one_hot().mT  # task way item
    sums = memberships @ evidence.x
    counts = memberships.sum(-1)
    if previous is None:
        return Prototypes(sums, counts)
    return Prototypes(previous.sums + sums, previous.counts + counts)


def classify_queries(prototypes: Prototypes, query: Query, distance: Distance) -> Categorical:
    """Return the softmax over the negative distances from each query to the prototypes."""
    logits = compute_similarities(query.x, prototypes.compute_means(), distance)
    has_examples = prototypes.counts > 0
    # Reading the mask would force a GPU to synchronise, and would break the tracing of a training step.
    can_read_mask = has_examples.is_cpu and not (torch.is_grad_enabled() or torch.compiler.is_exporting())
    if not (can_read_mask and has_examples.all()):
        logits = fill_empty_ways(logits, has_examples)
    return Categorical.among(logits, query.ways)


def compute_soft_assignments(distances: Tensor, has_examples: Tensor) -> Tensor:
    """Return the softmax of `-distances`, of shape `task item way`, over the ways where `has_examples` is True."""
    return Categorical.among(-distances, has_examples).logits.softmax(-1) * has_examples[:, None]
