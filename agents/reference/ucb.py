"""The upper confidence bound policy for bandits."""

import math
from dataclasses import dataclass

from torch import Tensor

from tasksuite.agents.reference.index_policy import ArmPosteriors, IndexPolicy
from tasksuite.options import NonNegative
from tasksuite.protocol.priors import ArmPrior


class UCB(IndexPolicy):
    """UCB1: pulls the arm with the highest mean plus a tuned exploration bonus (Auer et al. 2002).

    At pull `t`, the index of an arm with `n` observations is `mean + c * sqrt(2 ln t / n)`. As in Duan et al. 2016, the
    prior counts as observations, so no arm has to be tried. They tune `c` for each number of arms and pulls, whereas
    `compute_default_coefficient` is one rule for all. Correlated arms are treated as independent.
    """

    @dataclass(frozen=True)
    class Options:
        c: NonNegative | None = None
        """Exploration coefficient; textbook UCB1 has 1. The default is 0.2 for Bernoulli arms and 0.6 for Gaussian
        arms, times `log(pulls) / log(100)` below 100 pulls."""

    def compute_indices(self, posteriors: ArmPosteriors, ways: Tensor) -> Tensor:
        coefficient = compute_default_coefficient(self.prior) if self.options.c is None else self.options.c
        return posteriors.mean + coefficient * (2 * posteriors.pull_count.float().log1p() / posteriors.counts).sqrt()


def compute_default_coefficient(prior: ArmPrior) -> float:
    """Return the exploration coefficient `c`, by a rule fitted to a grid search on the validation split.

    The search covered 10 to 500 pulls, and its best values were similar for 5 arms and for 50.
    `experiments/references.py ucb` repeats it.
    """
    long_horizon_coefficient = 0.2 if prior.reward_distribution == "bernoulli" else 0.6
    return long_horizon_coefficient * min(1, math.log(max(prior.pulls, 1), 100))
