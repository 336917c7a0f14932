"""The Bayes-optimal policy for small Bernoulli bandits.

A belief is the multiset of the arms' records, where a record is an arm's numbers of successes and failures. A belief's
key is the sum of a 64-bit hash of each record. The sum does not depend on the order of the arms, and a pull changes
only one of its terms.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tasksuite.agents.reference.index_policy import ArmPosteriors, IndexPolicy
from tasksuite.core.errors import UsageError
from tasksuite.core.rng import Stream
from tasksuite.protocol import Spec
from tasksuite.protocol.learner import Requirements
from tasksuite.protocol.priors import ArmPrior

MAX_BELIEF_COUNT = 500_000


def _has_uniform_bernoulli_arms(spec: Spec) -> bool:
    return isinstance(spec.prior, ArmPrior) and spec.prior.reward_distribution == "bernoulli" and spec.prior.exact


def _check_bandit_size(spec: Spec) -> str | None:
    """Return why the bandit of `spec` is too large to solve exactly, or None if it is not."""
    assert isinstance(spec.prior, ArmPrior)
    return _describe_excess_size(spec.prior.arms, spec.prior.pulls)


class Optimal(IndexPolicy):
    """The exact Bayes-optimal policy for a small Bernoulli bandit, by dynamic programming (Bellman 1956).

    It knows the prior and the horizon but not the task, so no learner has a higher expected return. An arm's index is
    its optimal action value, which also depends on the other arms.
    """

    requirements = Requirements(
        "independent arms that pay 0 or 1, with success probabilities uniform from 0 to 1",
        condition=_has_uniform_bernoulli_arms,
    ) & Requirements(checks=(_check_bandit_size,))

    def compute_indices(self, posteriors: ArmPosteriors, ways: Tensor) -> Tensor:
        value_table = solve_bandit(self.prior.arms, self.prior.pulls, ways.device)
        return _compute_action_values(value_table, *posteriors.count_outcomes())


def compute_optimal_return(arm_count: int, horizon: int) -> float:
    """Return the exact expected return of `Optimal` over `horizon` pulls, averaged over the prior.

    Raises:
        UsageError: If the bandit has more than `MAX_BELIEF_COUNT` beliefs.
    """
    reason = _describe_excess_size(arm_count, horizon)
    if reason is not None:
        raise UsageError(f"The optimal policy {reason}.")
    if horizon == 0:
        return 0.0
    zero_counts = torch.zeros(1, 1, dtype=torch.int64)
    value_table = solve_bandit(arm_count, horizon, zero_counts.device)
    return float(_compute_action_values(value_table, zero_counts, zero_counts))


def _describe_excess_size(arm_count: int, horizon: int) -> str | None:
    """Return why the bandit is too large to solve, or None if it is not."""
    max_horizon = compute_max_horizon(arm_count)
    if horizon <= max_horizon:
        return None
    return f"can be solved for at most {max_horizon} pulls of {arm_count} arms, not {horizon}; use gittins"


@cache
def compute_max_horizon(arm_count: int) -> int:
    """Return the largest number of pulls for which the bandit has at most `MAX_BELIEF_COUNT` belief states.

    The belief states are counted combinatorially, without enumerating them.
    """
    arm_count = min(arm_count, 32)  # The result is then below 32 pulls, so further arms cannot change it.
    pull_counts = np.arange(2048 // arm_count)
    # `belief_counts[k][n]` is the number of beliefs over `k` arms after `n` pulls.
    belief_counts = [(pull_counts == 0).astype(float)]
    for multiset_size in range(1, arm_count + 1):  # Pólya's recurrence for multisets.
        total = np.zeros(len(pull_counts))
        for repeat_count in range(1, multiset_size + 1):
            # The ways for `repeat_count` arms to have the same record. One arm has `n + 1` records of `n` pulls.
            record_counts = (pull_counts // repeat_count + 1) * (pull_counts % repeat_count == 0)
            total += np.convolve(record_counts, belief_counts[multiset_size - repeat_count])[: len(pull_counts)]
        belief_counts.append(total / multiset_size)
    return int((belief_counts[-1].cumsum() <= MAX_BELIEF_COUNT).sum())


class Beliefs(NamedTuple):
    """The distinct belief states (each arm's success and failure counts) of a bandit after a given number of pulls.

    The arm axis has room for one untried arm, if any exists.
    """

    keys: Tensor  # belief, sorted
    successes: Tensor  # belief arm
    failures: Tensor  # belief arm


class ValueTable(NamedTuple):
    keys: Tensor  # belief, sorted
    values: Tensor  # belief; the optimal expected return of the remaining pulls

    def get_values(self, keys: Tensor) -> Tensor:
        """Return the value of each key. A belief that is not in the table has no remaining pulls, and value 0."""
        indices = torch.searchsorted(self.keys, keys).clamp(max=len(self.keys) - 1)
        return torch.where(self.keys[indices] == keys, self.values[indices], 0)


def _hash_records(packed_records: Tensor) -> Tensor:
    """Hash each arm's outcome counts, which are packed as `successes << 32 | failures`."""
    return Stream.of("record", packed_records).keys


def _compute_next_keys(successes: Tensor, failures: Tensor) -> tuple[Tensor, Tensor]:
    """Return the hash key of the next belief state after a success of each arm, and after a failure.

    The arguments are each arm's outcome counts. All tensors have shape `belief arm`.
    """
    records = successes << 32 | failures
    # Untried arms contribute 0, so the key does not depend on their number.
    record_hashes = torch.where(records > 0, _hash_records(records), 0)
    other_hash_sums = record_hashes.sum(1, keepdim=True) - record_hashes
    return other_hash_sums + _hash_records(records + (1 << 32)), other_hash_sums + _hash_records(records + 1)


def _compute_action_values(next_values: ValueTable, successes: Tensor, failures: Tensor) -> Tensor:
    """Return the expected return of pulling each arm and then acting optimally, of shape `belief arm`."""
    success_keys, failure_keys = _compute_next_keys(successes, failures)
    success_probabilities = (successes + 1).double() / (successes + failures + 2)
    success_returns = 1 + next_values.get_values(success_keys)
    return torch.lerp(next_values.get_values(failure_keys), success_returns, success_probabilities)


def _expand_beliefs(beliefs: Beliefs, adds_arm: bool) -> Beliefs:
    """Return the distinct belief states after one more pull. `adds_arm` appends an untried arm to the arm axis."""
    next_keys = torch.stack(_compute_next_keys(beliefs.successes, beliefs.failures))  # outcome belief arm
    unique_keys, first_indices = np.unique(next_keys.numpy(), return_index=True)
    is_failure, parent_indices, pulled_arms = torch.unravel_index(torch.from_numpy(first_indices), next_keys.shape)

    def add_outcomes(counts: Tensor, increments: Tensor) -> Tensor:
        parent_counts = nn.functional.pad(counts[parent_indices], (0, int(adds_arm)))
        return parent_counts.scatter_add(1, pulled_arms[:, None], increments[:, None])

    return Beliefs(
        keys=torch.from_numpy(unique_keys),
        successes=add_outcomes(beliefs.successes, 1 - is_failure),
        failures=add_outcomes(beliefs.failures, is_failure),
    )


@lru_cache(maxsize=4)
def solve_bandit(arm_count: int, horizon: int, device: torch.device) -> ValueTable:
    """Return the optimal value of every belief that has a pull remaining, by backward induction."""
    zero_counts = torch.zeros(1, 1, dtype=torch.int64)
    beliefs_by_step = [Beliefs(zero_counts[0], zero_counts, zero_counts)]
    for pull_count in range(1, horizon):
        beliefs_by_step.append(_expand_beliefs(beliefs_by_step[-1], adds_arm=pull_count < arm_count))

    next_values = ValueTable(torch.tensor([-1]), torch.zeros(1, dtype=torch.float64))  # Every terminal value is 0.
    tables = []
    for beliefs in reversed(beliefs_by_step):
        action_values = _compute_action_values(next_values, beliefs.successes, beliefs.failures)
        next_values = ValueTable(beliefs.keys, action_values.amax(1))
        tables.append(next_values)
    keys, order = torch.cat([table.keys for table in tables]).sort()
    values = torch.cat([table.values for table in tables])[order]
    return ValueTable(keys.to(device), values.to(device))
