"""Relation networks (Sung et al. 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tasksuite.agents.few_shot import FewShot
from tasksuite.agents.metric.distances import (
    LearnedDistanceOptions,
    compute_paired_distances,
    fill_empty_ways,
    map_pairs,
)
from tasksuite.agents.metric.prototypes import Prototypes, compute_prototypes
from tasksuite.options import Count
from tasksuite.predictions import Categorical, compute_masked_mean
from tasksuite.protocol import Evidence, Key, PackedRounds, Query, Spec


class RelationNetwork(FewShot):
    """Relation network: learns a relation score from 0 to 1 between a query and each class (Sung et al. 2018).

    The loss is the squared error between the scores and the one-hot label.

    Departures from the paper:

    - The relation module reads vectors instead of feature maps, so it works with any backbone. It also receives their
      absolute difference, and corrects a fixed `distance`.
    - A class is the mean of its examples instead of their sum, so one model supports any number of shots.
    - The relation module has no batch norm, which in the paper lets queries inform each other.
    """

    @dataclass(frozen=True)
    class Options(LearnedDistanceOptions):
        width: Count = 64
        """Number of units in each hidden layer of the relation module."""

    pads = True
    options: Options

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        width = options.width
        self.query_projection = nn.Linear(self.feature_count, width)
        self.prototype_projection = nn.Linear(self.feature_count, width)
        self.difference_projection = nn.Linear(self.feature_count, width)
        self.relation_module = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))
        self.distance_weight = nn.Parameter(torch.tensor(1.0))  # So the initial score decreases with distance.

    def adapt(self, support: Evidence) -> Prototypes:
        return compute_prototypes(support)

    def compute_relation_logits(self, queries: Tensor, prototypes: Tensor) -> Tensor:
        """Return the logit of each pair's relation score. The arguments have shape `... feature`, and broadcast."""
        difference = (queries - prototypes).abs()
        hidden = (
            self.query_projection(queries)
            + self.prototype_projection(prototypes)
            + self.difference_projection(difference)
        )
        learned_logits = self.relation_module(hidden)[..., 0]
        distances = compute_paired_distances(queries, prototypes, difference, self.options.distance)
        return learned_logits + self.distance_weight * (2 - distances)

    def answer(self, adapted: Prototypes, query: Query) -> Categorical:
        """Return the log relation scores as logits, so that the probabilities are the normalised scores."""
        log_scores = nn.functional.logsigmoid(map_pairs(self.compute_relation_logits, query.x, adapted.compute_means()))
        return Categorical.among(fill_empty_ways(log_scores, adapted.counts > 0), query.ways)

    def training_loss(self, seeds: Tensor, rounds: PackedRounds, key: Key) -> Tensor:
        prediction = self.unroll(seeds, rounds)
        assert isinstance(prediction, Categorical)
        scores = prediction.logits.exp()  # task query way
        is_target = key.y[..., None] == torch.arange(scores.shape[-1], device=key.y.device)
        squared_errors = (scores - is_target.to(scores.dtype)).square().sum(-1)
        return compute_masked_mean(squared_errors, rounds.query.mask)
