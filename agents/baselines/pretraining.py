"""Non-episodic training on all the training data, followed by a fixed adaptation procedure."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from tasksuite.agents.gradient.maml import MAML, MAMLState
from tasksuite.agents.gradient.maml_options import MAMLOptions
from tasksuite.agents.metric.distances import Distance, compute_similarities
from tasksuite.agents.metric.protonet import ProtoNet
from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.options import Count, Natural
from tasksuite.predictions import Categorical, compute_masked_mean
from tasksuite.protocol import Key, PackedRounds, Query, Spec
from tasksuite.protocol.learner import LearnerTraits, Requirements
from tasksuite.spaces import Choice


class CosineClassifierLoss(nn.Module):
    """The cross-entropy of a cosine classifier over all training classes, as in Baseline++ (Chen et al. 2019)."""

    def __init__(self, feature_count: int, max_classes: int) -> None:
        super().__init__()
        # The matrix is flattened, so that Muon leaves it to AdamW.
        self.vectors = nn.Parameter(0.1 * torch.randn(max_classes * feature_count))

    def forward(self, features: Tensor, query: Query, key: Key) -> Tensor:
        """Return each task's mean cross-entropy, of shape `task`, of classifying `features` as the classes `key.y`.

        `features` holds the embeddings of `query`, of shape `task item feature`.
        """
        class_vectors = self.vectors.view(-1, features.shape[-1])
        class_count = query.ways.shape[1]
        if class_count > len(class_vectors):
            raise UsageError(
                f"There are {class_count:,} training classes, but learner.max_classes={len(class_vectors)}. "
                f"Raise it to at least {class_count}."
            )
        logits = compute_similarities(features, class_vectors[None, :class_count], "cosine")
        return compute_masked_mean(-Categorical(logits).log_prob(key.y), query.mask)


class PretrainNearest(ProtoNet):
    """Pretrains a classifier of all the training classes, and then predicts the nearest class mean of its features."""

    @dataclass(frozen=True)
    class Options(ProtoNet.Options):
        distance: Distance = "cosine"
        max_classes: Count = 4608
        """The number of outputs of the pretraining classifier, which must cover the training classes."""

    traits = replace(ProtoNet.traits, is_episodic=False)
    pads = True

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        self.classes = CosineClassifierLoss(self.feature_count, options.max_classes)

    def training_loss(self, seeds: Tensor, rounds: PackedRounds, key: Key) -> Tensor:
        return self.classes(rounds.query.x, rounds.query, key)


class Finetune(MAML):
    """Pretrains one model on all the training tasks or classes, and then fine-tunes it on each task's support.

    It adapts as `maml` does, but training does not run the inner loop.
    """

    @dataclass(frozen=True)
    class Options(MAMLOptions):
        inner_steps: Natural = 10
        first_order: bool = True
        max_classes: Count = 4608
        """The number of outputs of the pretraining classifier, which must cover the training classes."""

    requirements = Requirements("labelled examples", feedback="labels") & MAML.requirements
    traits = LearnerTraits(is_episodic=False)

    def __init__(self, spec: Spec, options: Options) -> None:
        is_classifier = spec.targets == Choice()
        untrainable_head = "learned" if is_classifier else "zero"
        if options.inner_loss == "learned" or options.head == untrainable_head:
            raise UsageError(
                "The learner finetune never trains through its inner steps, so on this family it supports neither "
                f"learner.inner_loss=learned nor learner.head={untrainable_head}; got inner_loss={options.inner_loss} "
                f"and head={options.head}. Use their defaults."
            )
        super().__init__(spec, options)
        feature_count = self.network.head.out.in_features
        self.classes = CosineClassifierLoss(feature_count, options.max_classes) if is_classifier else None

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        if self.classes is None:
            yield Unused("max_classes", reason="this family has no training classes")

    def training_loss(self, seeds: Tensor, rounds: PackedRounds, key: Key) -> Tensor:
        query = rounds.query
        if self.classes is not None:
            features = self.network.compute_features(query.x.flatten(0, 1), allows_fused_kernels=True)
            return self.classes(features.unflatten(0, query.mask.shape), query, key)
        unadapted_state = MAMLState(weights={}, context=(rounds.evidence,))
        return compute_masked_mean(-self.predict(unadapted_state, query).log_prob(key.y), query.mask)
