"""The regression baseline that ignores the inputs."""

import torch
from gymnasium.spaces import Box
from torch import Tensor

from tasksuite.agents.reference.evidence_recorder import EvidenceRecorder
from tasksuite.predictions import Normal, Prediction
from tasksuite.protocol import Evidence, Query
from tasksuite.protocol.learner import Requirements


class Mean(EvidenceRecorder):
    """Predicts the mean of the support's targets for every input.

    The variance is the predictive variance of a new draw, estimated from the support's squared residuals plus one
    pseudo-residual of 1. With an empty support it predicts a standard normal, as `random` does.
    """

    requirements = Requirements("labelled values", feedback="labels", targets=Box)

    def embed(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), 1)

    def predict(self, state: tuple[Evidence, ...], query: Query) -> Prediction:
        (support,) = state
        mask = support.mask[..., None]
        example_count = mask.sum(1, keepdim=True)
        divisor = example_count.clamp(min=1)
        mean = torch.where(mask, support.y, 0).sum(1, keepdim=True) / divisor
        residual_sum_of_squares = torch.where(mask, support.y - mean, 0).square().sum(1, keepdim=True)
        variance = (residual_sum_of_squares + 1) / divisor * (1 + (example_count > 0) / divisor)
        query_count = query.mask.shape[1]
        return Normal(mean.expand(-1, query_count, -1), variance.sqrt().expand(-1, query_count, -1))
