"""Thompson sampling for bandits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tasksuite.agents.reference.gamma import sample_gamma
from tasksuite.agents.reference.index_policy import ArmPosteriors, IndexPolicy
from tasksuite.core.rng import Stream
from tasksuite.options import Count


class Thompson(IndexPolicy):
    """Thompson sampling: samples each arm's mean from its posterior, and pulls the highest (Thompson 1933).

    With several `samples`, it pulls the arm that is most often the highest. That is one reading of the optimistic
    variant of Duan et al. 2016, which "takes the one with the highest probability"; pulling the arm with the highest
    of all samples falls well short of their return for 10 pulls of 5 arms. Correlated arms are treated as independent.
    """

    @dataclass(frozen=True)
    class Options:
        samples: Count = 1
        """Number of posterior samples that vote on each pull. More samples explore less."""

    def compute_indices(self, posteriors: ArmPosteriors, ways: Tensor) -> Tensor:
        """Return, for each arm, the number of posterior samples in which it has the highest mean."""
        vote_counts = torch.zeros_like(posteriors.reward_sums)
        stream = posteriors.stream
        for _ in range(self.options.samples):
            means = torch.where(ways, self._sample_means(posteriors, stream.each(ways.shape[1])), -torch.inf)
            vote_counts = vote_counts + (means == means.amax(1, keepdim=True))
            stream = stream.fork("sample")
        return vote_counts

    def _sample_means(self, posteriors: ArmPosteriors, stream: Stream) -> Tensor:
        if self.prior.reward_distribution == "gaussian":
            return posteriors.mean + stream.normal() * posteriors.counts.rsqrt()
        # A Beta sample is the normalised first of two Gamma samples.
        concentrations = torch.stack([posteriors.reward_sums, posteriors.counts - posteriors.reward_sums], -1)
        success_samples, failure_samples = sample_gamma(concentrations, stream.each(2)).unbind(-1)
        return success_samples / (success_samples + failure_samples)
