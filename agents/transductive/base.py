"""The base classes of the learners that apply an inference rule to fixed, L2-normalized features."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tasksuite.agents.baselines.pretraining import CosineClassifierLoss
from tasksuite.agents.few_shot import FewShot
from tasksuite.agents.metric.distances import COSINE_SCALE, compute_similarities, fill_empty_ways
from tasksuite.agents.metric.prototypes import Prototypes, compute_prototypes
from tasksuite.agents.networks.encoders import EncoderOptions
from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.nn.parameters import has_trainable_parameters
from tasksuite.options import Count
from tasksuite.predictions import Categorical
from tasksuite.protocol import Evidence, Key, PackedRounds, Query, Spec

_MASKED_LOGIT = -1e9  # It is finite, so that a probability of 0 times its logarithm is 0.


@dataclass(frozen=True)
class PretrainingOptions(EncoderOptions):
    """The options of a learner whose backbone is frozen, or is pretrained as a classifier."""

    max_classes: Count = 4608
    """The number of outputs of the pretraining classifier, which must cover the training classes."""


@dataclass(frozen=True)
class TransductiveOptions(PretrainingOptions):
    """The options that all transductive inference rules have."""

    transductive: bool = True
    """Always true: the prediction of a query depends on the task's other queries. Every result is marked."""


class NormalizedSupport(NamedTuple):
    evidence: Evidence  # `x` has unit norm, or is zero at padding
    prototypes: Prototypes  # of `evidence`


class TaskBatch(NamedTuple):
    """The input of a transductive rule. Each task has at least two classes, and at least as many queries.

    Features have unit norm. Features and labels are zero at padding.
    """

    support: Tensor  # task item feature
    labels: Tensor  # task way item; one-hot
    queries: Tensor  # task query feature
    query_mask: Tensor  # task query

    def get_support_mask(self) -> Tensor:
        """Return True at the valid support items, with shape `task item`."""
        return self.labels.any(1)

    def get_way_mask(self) -> Tensor:
        """Return True at the ways that have support items, with shape `task way 1`."""
        return self.labels.any(2, keepdim=True)

    def compute_class_means(self) -> Tensor:
        """Return the mean support feature of each way, of shape `task way feature`. It is zero without items."""
        return Prototypes(self.labels @ self.support, self.labels.sum(2)).compute_means()


def compute_item_mean(x: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of the valid items of `x`, `task item feature`, with shape `task 1 feature`.

    `x` must be zero outside `mask`. The mean of no items is zero.
    """
    return x.sum(1, keepdim=True) / mask.sum(1).clamp(min=1)[:, None, None]


def normalize_items(x: Tensor, mask: Tensor) -> Tensor:
    """Scale each item of `x`, `task item feature`, to unit norm, and set those outside `mask` to zero."""
    return torch.where(mask[..., None], functional.normalize(x, dim=-1), 0)


def compute_logits(centroids: Tensor, x: Tensor, way_mask: Tensor, scale: float) -> Tensor:
    """Return `-scale` times the squared distances from items to centroids, up to a constant per item.

    The way axis precedes the item axis, because a softmax over a short last axis is not vectorized.

    Args:
        centroids: Shape `task way feature`.
        x: Shape `task item feature`.
        way_mask: Shape `task way 1`. A way where it is False gets a probability of zero.
        scale: The inverse temperature.

    Returns:
        Shape `task way item`.
    """
    squared_norms = torch.linalg.vector_norm(centroids, dim=-1, keepdim=True).square()
    biases = torch.where(way_mask, -scale * squared_norms, _MASKED_LOGIT)
    return torch.baddbmm(biases, centroids, x.mT, alpha=2 * scale)


class NormalizedClassifier(FewShot):
    """The base class of classifiers on L2-normalized features. Its rule is the nearest class mean.

    With a frozen backbone it has no parameters. Any other backbone is trained as that of `pretrain-nearest` is: as a
    cosine classifier of all the training classes, without episodes, and without the inference rule.
    """

    Options = PretrainingOptions
    traits = replace(FewShot.traits, is_episodic=False)

    def __init__(self, spec: Spec, options: PretrainingOptions) -> None:
        super().__init__(spec, options)
        is_trainable = has_trainable_parameters(self.encoder)
        self.classes = CosineClassifierLoss(self.feature_count, options.max_classes) if is_trainable else None

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        if self.classes is None:
            yield Unused("max_classes", reason="the backbone has no weights to pretrain")

    def training_loss(self, seeds: Tensor, rounds: PackedRounds, key: Key) -> Tensor:
        if self.classes is None:
            raise UsageError(f"{type(self).__name__} has no weights to train with this backbone. Evaluate it directly.")
        return self.classes(rounds.query.x, rounds.query, key)

    def transform_features(self, x: Tensor) -> Tensor:
        """Transform each item of `x`, `task item feature`, before it is normalized. The default is the identity."""
        return x

    def normalize_support(self, support: Evidence) -> NormalizedSupport:
        """Return the transformed and normalized `support`, with its class means."""
        evidence = support._replace(x=normalize_items(self.transform_features(support.x), support.mask))
        return NormalizedSupport(evidence, compute_prototypes(evidence))

    def normalize_query(self, query: Query) -> Query:
        """Return `query` with transformed and normalized features."""
        return query._replace(x=normalize_items(self.transform_features(query.x), query.mask))


def compute_nearest_mean_logits(prototypes: Prototypes, queries: Tensor) -> Tensor:
    """Return logits of shape `task query way`. For prototypes of unit norm, they are those of the cosine distance."""
    return COSINE_SCALE / 2 * compute_similarities(queries, prototypes.compute_means(), "euclidean")


class TransductiveClassifier(NormalizedClassifier):
    """The base class of rules that label all the queries of a task jointly. A subclass implements `infer_logits`.

    The rules estimate statistics of the query set, and a single query would lose its class information to them. A task
    with fewer queries than classes is therefore classified by the nearest class mean.

    Raises:
        UsageError: If `options.transductive` is False.
    """

    Options = TransductiveOptions
    transductive = True

    def __init__(self, spec: Spec, options: TransductiveOptions) -> None:
        if not options.transductive:
            raise UsageError(
                f"learner.transductive must be true for {type(self).__name__}, which labels a task's queries jointly; "
                "got false. Use simpleshot for inductive inference."
            )
        super().__init__(spec, options)

    def _can_be_transductive(self) -> bool:
        return True

    @abstractmethod
    def infer_logits(self, tasks: TaskBatch) -> Tensor:
        """Return the logits of the queries, of shape `task way query`. It runs without gradients."""

    def adapt(self, support: Evidence) -> NormalizedSupport:
        return self.normalize_support(support)

    @torch.no_grad()
    def answer(self, adapted: NormalizedSupport, query: Query) -> Categorical:
        support, prototypes = adapted
        query = self.normalize_query(query)
        has_examples = prototypes.counts > 0
        class_counts = has_examples.sum(1)
        is_eligible = (class_counts > 1) & (query.mask.sum(1) >= class_counts)
        tasks = TaskBatch(support.x, support.one_hot().mT, query.x, query.mask)
        if is_eligible.all():
            logits = self.infer_logits(tasks).mT
        else:
            logits = compute_nearest_mean_logits(prototypes, query.x)
            if is_eligible.any():
                logits[is_eligible] = self.infer_logits(TaskBatch(*(field[is_eligible] for field in tasks))).mT
        return Categorical.among(fill_empty_ways(logits.contiguous(), has_examples), query.ways)
