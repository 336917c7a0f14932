"""The base class of the bandit references, which score each arm from its posterior and pull the highest."""

from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from tasksuite.core.inheritance import find_built_in_base
from tasksuite.core.rng import Stream
from tasksuite.predictions import Categorical, Prediction
from tasksuite.protocol import Evidence, Learner, Query
from tasksuite.protocol.learner import Requirements
from tasksuite.protocol.priors import ArmPrior


class ArmPosteriors(NamedTuple):
    """Each arm's posterior: Beta(`reward_sums`, `counts - reward_sums`), or a normal of variance `1 / counts`.

    The prior is included as pseudo-observations: one success and one failure, or one Gaussian reward of 0.
    """

    reward_sums: Tensor  # task way
    counts: Tensor  # task way; the number of observations
    pull_count: Tensor  # task 1; the actual pulls of all arms, without pseudo-observations
    stream: Stream  # task

    @property
    def mean(self) -> Tensor:
        """The posterior mean reward, of shape `task way`."""
        return self.reward_sums / self.counts

    def count_outcomes(self) -> tuple[Tensor, Tensor]:
        """Return the success and failure counts of Bernoulli arms, without the prior's, both of shape `task way`."""
        return self.reward_sums.long() - 1, (self.counts - self.reward_sums).long() - 1


class IndexPolicy(Learner[ArmPosteriors]):
    """A bandit policy that pulls the arm with the highest index. Ties are broken at random, by the task's seed.

    It assumes that the arms are independent and drawn from the prior's full range, even if the prior is not `exact`.
    """

    requirements = Requirements("arms with a public prior", prior=ArmPrior)

    @property
    def prior(self) -> ArmPrior:
        """The family's prior over arms."""
        assert isinstance(self.spec.prior, ArmPrior)
        return self.spec.prior

    @abstractmethod
    def compute_indices(self, posteriors: ArmPosteriors, ways: Tensor) -> Tensor:
        """Return each arm's index (its score), of shape `task way`. Arms outside the mask `ways` are ignored."""

    def init(self, seeds: Tensor) -> ArmPosteriors:
        zeros = torch.zeros(len(seeds), 1, device=seeds.device)  # The number of arms is not known yet.
        prior_sum, prior_count = (1, 2) if self.prior.reward_distribution == "bernoulli" else (0, 1)
        # Renaming a built-in subclass would change its results, because its name seeds the stream.
        stream = Stream.of(find_built_in_base(type(self)).__name__.lower(), seeds).fork("next")
        return ArmPosteriors(zeros + prior_sum, zeros + prior_count, zeros.long(), stream)

    def observe(self, state: ArmPosteriors, evidence: Evidence) -> ArmPosteriors:
        mask = evidence.mask
        arms = torch.where(mask, evidence.y, 0)
        rewards = torch.where(mask, evidence.reward, 0)
        return ArmPosteriors(
            reward_sums=state.reward_sums.expand(evidence.ways.shape).scatter_add(1, arms, rewards.float()),
            counts=state.counts.expand(evidence.ways.shape).scatter_add(1, arms, mask.float()),
            pull_count=state.pull_count + mask.sum(1, keepdim=True),
            stream=Stream(torch.where(mask.any(1), state.stream.fork("next").keys, state.stream.keys)),
        )

    def predict(self, state: ArmPosteriors, query: Query) -> Prediction:
        """Pull the valid arm with the highest index (score), breaking ties uniformly at random."""
        ways = query.ways
        posteriors = state._replace(
            reward_sums=state.reward_sums.expand(ways.shape), counts=state.counts.expand(ways.shape)
        )
        indices = torch.where(ways, self.compute_indices(posteriors, ways), -torch.inf)
        cumulative_tie_counts = (indices == indices.amax(1, keepdim=True)).cumsum(1)
        tie_rank = state.stream.fork("tie").below(cumulative_tie_counts[:, -1])
        arm = (cumulative_tie_counts <= tie_rank[:, None]).sum(1, keepdim=True)
        return Categorical.from_labels(arm.expand(query.mask.shape), ways.shape[1])
