"""The finite-horizon Gittins index policy for bandits."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from tasksuite.agents.reference.index_policy import ArmPosteriors, IndexPolicy

TABLE_SIZE = 128  # Every index is tabulated for up to this many successes, failures and remaining pulls.
_RETIREMENT_REWARD_COUNT = 128  # The size of the grid of retirement rewards.
_HORIZON_GROWTH = 1.02  # The ratio between consecutive tabulated horizons beyond `TABLE_SIZE`.


class Gittins(IndexPolicy):
    """Pulls the arm with the highest Gittins index for the remaining horizon (Gittins 1979).

    An arm's index is the fixed reward per pull at which retiring to that reward is worth as much as pulling the arm
    with the option to retire later. This finite-horizon form has no discount to tune; it is close to optimal, but not
    exactly so. `compute_index_table` gives it for Bernoulli arms, and `compute_optimistic_bonuses` approximates it for
    Gaussian arms. Correlated arms are treated as independent.
    """

    def compute_indices(self, posteriors: ArmPosteriors, ways: Tensor) -> Tensor:
        horizon = max(self.prior.pulls, 1)
        remaining_pulls = (horizon - posteriors.pull_count).clamp(min=1)
        if self.prior.reward_distribution == "gaussian":
            bonuses = compute_optimistic_bonuses(horizon, ways.device)[remaining_pulls - 1]
            return posteriors.mean + bonuses * posteriors.counts.rsqrt()
        table = compute_index_table(horizon, ways.device)
        successes, failures = posteriors.count_outcomes()
        size = table.indices.shape[1]
        rows = table.rows[remaining_pulls - 1]
        flat_offsets = (rows * size + successes.clamp(max=size - 1)) * size + failures.clamp(max=size - 1)
        is_tabulated = torch.maximum(successes, failures) < size
        return torch.where(is_tabulated, table.indices.take(flat_offsets), posteriors.mean)


class IndexTable(NamedTuple):
    indices: Tensor  # row success failure; the Gittins indices
    rows: Tensor  # horizon; the row for 1, 2, ... remaining pulls


@lru_cache(maxsize=4)
def compute_index_table(horizon: int, device: torch.device | str = "cpu", discount: float = 1.0) -> IndexTable:
    """Tabulate the Gittins indices of a Bernoulli arm with a uniform prior, by the calibration method.

    Dynamic programming computes the arm's advantage over each of a grid of retirement rewards, and the index is
    interpolated where that advantage is zero. Beyond `TABLE_SIZE` pulls there are two more approximations: the
    remaining horizon is rounded down by up to 2%, and an arm with `TABLE_SIZE` successes or failures is treated as
    known, so that its index is its mean.

    Args:
        horizon: The largest number of remaining pulls.
        device: The device of the result.
        discount: The discount factor per pull.
    """
    size = min(horizon, TABLE_SIZE)
    counts = torch.arange(1.0, size + 2)
    means = (counts[:, None] / (counts[:, None] + counts))[..., None]  # success failure 1
    # The grid is denser near 0 and 1, where posteriors are narrow.
    retirement_rewards = torch.linspace(0, math.pi / 2, _RETIREMENT_REWARD_COUNT).sin().square()
    one_step_advantages = means - retirement_rewards  # success failure retirement_reward
    values = torch.zeros_like(one_step_advantages)  # The optimal expected return, minus that of retiring now.
    boundary_states = ((-1, slice(None)), (slice(-1), -1))  # Those in which the arm is treated as known.
    index_rows: list[Tensor] = []
    row_by_horizon: list[int] = []
    last_tabulated_horizon = 0
    for remaining_pulls in range(1, horizon + 1):
        next_values = torch.lerp(values[:-1, 1:], values[1:, :-1], means[:-1, :-1])
        advantages = torch.add(one_step_advantages[:-1, :-1], next_values, alpha=discount, out=next_values)
        torch.clamp(advantages, min=0, out=values[:-1, :-1])
        for states in boundary_states:
            values[states] = one_step_advantages[states].clamp(min=0) + discount * values[states]
        if remaining_pulls <= TABLE_SIZE or remaining_pulls >= last_tabulated_horizon * _HORIZON_GROWTH:
            index_rows.append(_interpolate_roots(advantages, retirement_rewards))
            last_tabulated_horizon = remaining_pulls
        row_by_horizon.append(len(index_rows) - 1)
    return IndexTable(torch.stack(index_rows).to(device), torch.tensor(row_by_horizon, device=device))


def _interpolate_roots(values: Tensor, grid: Tensor) -> Tensor:
    """Find the root of each of a batch of decreasing functions by linear interpolation.

    The last axis of `values` holds a function's values at the points of `grid`, which go from positive to negative.
    """
    upper_indices = torch.searchsorted(-values, values.new_zeros(*values.shape[:-1], 1))
    lower_indices = upper_indices - 1
    positive_values = values.gather(-1, lower_indices)
    negative_values = values.gather(-1, upper_indices)
    fractions = positive_values / (positive_values - negative_values)
    return torch.lerp(grid[lower_indices], grid[upper_indices], fractions).squeeze(-1)


@lru_cache(maxsize=4)
def compute_optimistic_bonuses(horizon: int, device: torch.device | str = "cpu") -> Tensor:
    """Return how far a Gaussian arm's index exceeds its mean, in posterior standard deviations.

    This is the optimistic Gittins index of Gutin and Farias 2016, an upper bound which assumes that one pull reveals
    the arm's mean. With `n` remaining pulls their discount is `1 - 1 / n`, so the bonus `z` solves
    `z = (n - 1) E[max(Z - z, 0)]` for a standard normal `Z`.

    Returns:
        The bonuses for 1, 2, ... `horizon` remaining pulls.
    """
    future_pulls = torch.arange(horizon, dtype=torch.float64)
    z = torch.zeros_like(future_pulls)
    for _ in range(30):  # Newton's method, which cannot overshoot because the expectation is convex.
        tail_probability = torch.special.ndtr(-z)
        density = (-z * z / 2).exp() / math.sqrt(2 * math.pi)
        z = future_pulls * density / (1 + future_pulls * tail_probability)
    return z.float().to(device)
