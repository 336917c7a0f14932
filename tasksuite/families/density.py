"""Few-shot density estimation in the plane, where the true density is known."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from tasksuite.options import Count, Natural
from tasksuite.predictions import Mixture
from tasksuite.protocol import Family, Indices, Round, Spec, create_generation_round
from tasksuite.spaces import NO_INPUT, Points

MAX_MEAN = 2.0  # The bound on each absolute coordinate of a component's mean.
MIN_STD = 0.1
MAX_STD = 0.6


@dataclass(frozen=True)
class Density(Family):
    """Density estimation from a few points of a Gaussian mixture in the plane.

    A task has 1 to `blobs` components. Along each axis, a component has a mean from -2 to 2 and a log-uniform standard
    deviation from 0.1 to 0.6. Its weight is proportional to a uniform draw from 0.5 to 1.5.
    """

    supports_device_sampling: ClassVar[bool] = True

    shots: Natural = 5
    queries: Count = 20
    """The number of query points in an episode."""
    blobs: Count = 4
    """The maximum number of mixture components in a task."""

    @property
    def spec(self) -> Spec:
        return Spec(NO_INPUT, Points(2))

    def get_true_distribution(self, split: str, indices: Indices) -> Mixture:
        """Return each task's mixture, with a query axis of size 1."""
        task, _ = self.streams(split, indices)
        component = task.each(self.blobs)
        last_component = task.fork("count").below(self.blobs)
        is_used = torch.arange(self.blobs, device=last_component.device) <= last_component[:, None]
        logits = torch.where(is_used, component.fork("weight").uniform(0.5, 1.5).log(), -math.inf)
        mean = component.fork("centre").each(2).uniform(-MAX_MEAN, MAX_MEAN)
        scale = component.fork("spread").each(2).uniform(math.log(MIN_STD), math.log(MAX_STD)).exp()
        return Mixture(*(parameter.float()[:, None] for parameter in (logits, mean, scale)))

    def episodes(self, split: str, indices: Indices) -> Round:
        _, data = self.streams(split, indices)
        distribution = self.get_true_distribution(split, indices)
        support = distribution.sample(data.fork("support").each(self.shots))
        queries = distribution.sample(data.fork("queries").each(self.queries))
        return create_generation_round(support, queries)

    def ceiling(self, split: str, indices: Indices) -> Tensor:
        """Return the `nll` of each episode's queries under the true density."""
        queries = self.episodes(split, indices).key.y
        return -self.get_true_distribution(split, indices).log_prob(queries).double().mean(1)
