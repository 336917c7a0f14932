"""The greedy policy for bandits, a baseline without exploration."""

import torch
from torch import Tensor

from tasksuite.agents.reference.index_policy import ArmPosteriors, IndexPolicy


class Greedy(IndexPolicy):
    """Pulls the arm with the highest posterior mean, and never explores.

    As in Duan et al. 2016, a Bernoulli arm starts with one success and one failure. Ties go to the most pulled arm,
    because switching to an untried arm would be exploration. Correlated arms are treated as independent.
    """

    def compute_indices(self, posteriors: ArmPosteriors, ways: Tensor) -> Tensor:
        """Return the observation count of each arm with the highest posterior mean, and 0 for every other arm."""
        means = torch.where(ways, posteriors.mean, -torch.inf)
        return torch.where(means == means.amax(1, keepdim=True), posteriors.counts, 0)
