"""Siamese networks for one-shot recognition (Koch et al. 2015)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from tasksuite.agents.few_shot import FewShot
from tasksuite.agents.metric.distances import Distance, compute_distances, compute_max_per_way, map_pairs
from tasksuite.agents.networks.encoders import EncoderOptions
from tasksuite.predictions import Categorical, compute_masked_mean
from tasksuite.protocol import Evidence, Key, PackedRounds, Query, Spec


class SiameseNetwork(FewShot):
    """Siamese network: verifies pairs, and predicts the class of the best-matching example (Koch et al. 2015).

    As in the paper, the probability that two items have the same class is a sigmoid of their weighted L1 distance, and
    the loss is its binary cross-entropy.

    Departures from the paper:

    - The training pairs come from episodes: each query is paired with the nearest example of each class.
    - No sigmoid is applied to the features.
    """

    @dataclass(frozen=True)
    class Options(EncoderOptions):
        distance: Literal["weighted", Distance] = "weighted"
        """L1 distance with a learned weight per feature, or squared Euclidean or cosine distance with one weight."""

    pads = True
    options: Options

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        weight_count = self.feature_count if options.distance == "weighted" else 1
        self.log_weights = nn.Parameter(torch.zeros(weight_count))
        self.threshold = nn.Parameter(torch.tensor(1.0))

    def adapt(self, support: Evidence) -> Evidence:
        return support

    def answer(self, adapted: Evidence, query: Query) -> Categorical:
        """Return, as each way's logit, the highest same-class logit among its examples."""
        support = adapted
        weights = self.log_weights.exp()
        if self.options.distance == "weighted":
            l1_distances = map_pairs(lambda queries, items: (queries - items).abs() @ weights, query.x, support.x)
            distances = l1_distances / self.feature_count**0.5
        else:
            distances = weights * compute_distances(query.x, support.x, self.options.distance)
        pair_logits = 4 * self.threshold - distances  # task query item
        logits = compute_max_per_way(pair_logits, support.y, support.mask, query.ways.shape[1])
        return Categorical.among(logits, query.ways)

    def training_loss(self, seeds: Tensor, rounds: PackedRounds, key: Key) -> Tensor:
        prediction = self.unroll(seeds, rounds)
        assert isinstance(prediction, Categorical)
        ways = rounds.query.ways
        logits = prediction.logits.clamp(min=-50)
        is_positive = key.y[..., None] == torch.arange(ways.shape[1], device=ways.device)
        # A query's negative pairs together have the same weight as its one positive pair.
        negative_count = (ways.sum(1) - 1).clamp(min=1)[:, None, None]
        positive_losses = nn.functional.softplus(-logits)
        negative_losses = nn.functional.softplus(logits) / negative_count
        pair_losses = torch.where(is_positive, positive_losses, negative_losses)
        return compute_masked_mean(pair_losses.sum(-1), rounds.query.mask)
