"""Prototypical networks (Snell et al. 2017), and their refinement by soft k-means (Ren et al. 2018)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tasksuite.agents.metric.distances import DistanceOptions, compute_distances
from tasksuite.agents.metric.prototypes import (
    Prototypes,
    UnlabelledItems,
    classify_queries,
    compute_prototypes,
    compute_soft_assignments,
)
from tasksuite.agents.networks.encoders import ENCODER_REQUIREMENTS, create_encoder
from tasksuite.core import registry
from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.options import Natural
from tasksuite.predictions import Prediction
from tasksuite.protocol import Evidence, Learner, Query, Spec
from tasksuite.protocol.learner import LearnerTraits, Requirements
from tasksuite.spaces import Choice, is_image, orient_images

_ORIENTATION_COUNT = 8  # Four rotations, with and without a reflection.


class ProtoNetState(NamedTuple):
    prototypes: Prototypes | None = None  # of the labelled items only
    unlabelled_rounds: tuple[UnlabelledItems, ...] = ()


class ProtoNet(Learner[ProtoNetState]):
    """Prototypical network: classifies by squared distance to each class's mean embedding (Snell et al. 2017).

    The algorithm is the paper's. Batch norm uses batch statistics in training, and running statistics in evaluation.

    With `refine`, it is soft k-means (Ren et al. 2018): each unlabelled item contributes to each prototype in
    proportion to its probability of belonging to that class. The gradient flows through those probabilities, whereas
    the authors' code stops it.

    Raises:
        UsageError: If `options.turns` is set, and the inputs are not square images or the backbone is pretrained.
    """

    @dataclass(frozen=True)
    class Options(DistanceOptions):
        refine: Natural = 0
        """Number of soft k-means steps that refine the prototypes with unlabelled items. It has no effect without
        such items, and may be set at evaluation alone."""
        turns: bool = False
        """Test-time augmentation: in evaluation, concatenate the embeddings of a square image's eight rotations and
        reflections. It needs a backbone that is not pretrained."""

    requirements = Requirements("class labels", feedback="labels", targets=Choice) & ENCODER_REQUIREMENTS
    traits = LearnerTraits(is_compilable=True)
    pads = True

    def __init__(self, spec: Spec, options: Options) -> None:
        has_square_images = is_image(spec.inputs) and spec.inputs.shape[1] == spec.inputs.shape[2]
        if options.turns and not has_square_images:
            raise UsageError(f"learner.turns needs square images, but the inputs are {spec.inputs}. Leave it out.")
        if options.turns and registry.is_pretrained_name(options.backbone):
            raise UsageError(
                f"learner.turns does not support the pretrained learner.backbone={options.backbone}. Leave it out."
            )
        super().__init__(spec, options)
        self.encoder, self.feature_count = create_encoder(spec.inputs, options.backbone, options.finetune)
        self.takes_unlabelled = options.refine > 0

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        if "refine" not in usage.option_names or usage.sample_episode is None:
            return
        episode = usage.sample_episode()
        if episode is None:
            return
        support, _ = episode.start()
        if not support.unlabelled.any():
            yield Unused("refine", reason="these episodes have no unlabelled items. Set family.unlabelled")

    def embed(self, x: Tensor) -> Tensor:
        if self.training or not self.options.turns:
            return self.encoder(x)
        embeddings = [self.encoder(orient_images(x, orientation)) for orientation in range(_ORIENTATION_COUNT)]
        return torch.cat(embeddings, 1) / _ORIENTATION_COUNT**0.5

    def init(self, seeds: Tensor) -> ProtoNetState:
        return ProtoNetState()

    def observe(self, state: ProtoNetState, evidence: Evidence) -> ProtoNetState:
        unlabelled_rounds = state.unlabelled_rounds
        if self.takes_unlabelled and evidence.x.shape[1] > 0:
            unlabelled_rounds += (UnlabelledItems(evidence.x, evidence.unlabelled),)
        return ProtoNetState(compute_prototypes(evidence, state.prototypes), unlabelled_rounds)

    def compute_assignments(self, distances: Tensor, unlabelled: UnlabelledItems, has_examples: Tensor) -> Tensor:
        """Return the weight of each item in each refined prototype. The variants of soft k-means override this.

        Args:
            distances: Shape `task item way`, from each item to each current prototype.
            unlabelled: The items.
            has_examples: Shape `task way`: True where a way has a labelled example.

        Returns:
            Shape `task item way`. The caller discards the weights of items outside `unlabelled.mask`.
        """
        return compute_soft_assignments(distances, has_examples)

    def _refine_prototypes(self, state: ProtoNetState) -> tuple[Prototypes, Tensor | None]:
        """Return the prototypes after soft k-means, and its last assignments, or None if it did not run."""
        assert state.prototypes is not None, "observe must be called first, even with empty evidence."
        labelled_prototypes = state.prototypes
        if not state.unlabelled_rounds:
            return labelled_prototypes, None
        unlabelled = UnlabelledItems(
            torch.cat([items.x for items in state.unlabelled_rounds], 1),
            torch.cat([items.mask for items in state.unlabelled_rounds], 1),
        )
        prototypes = labelled_prototypes
        for _ in range(self.options.refine):
            distances = compute_distances(unlabelled.x, prototypes.compute_means(), self.options.distance)
            assignments = self.compute_assignments(distances, unlabelled, labelled_prototypes.counts > 0)
            assignments = torch.where(unlabelled.mask[..., None], assignments, 0)
            prototypes = Prototypes(
                sums=labelled_prototypes.sums + assignments.mT @ unlabelled.x,
                counts=labelled_prototypes.counts + assignments.sum(1),
            )
        return prototypes, assignments

    def compute_unlabelled_weights(self, state: ProtoNetState) -> Tensor | None:
        """Return each support item's weight in each prototype, of shape `task item way`, or None without refinement."""
        _, assignments = self._refine_prototypes(state)
        return assignments

    def predict(self, state: ProtoNetState, query: Query) -> Prediction:
        prototypes, _ = self._refine_prototypes(state)
        return classify_queries(prototypes, query, self.options.distance)
