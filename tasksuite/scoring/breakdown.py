"""Metrics that break a score down: the return and regret by rollout, and the strata of a family's tasks."""

import numpy as np
import torch
from torch import Tensor

from tasksuite.protocol import Family, get_ceiling, get_max_batch_size, get_strata
from tasksuite.protocol.runner import Transcript
from tasksuite.wrappers.chain import get_family_options

BATCH_RETURNS = "return by batch"  # The key under which `Scorer` returns the result of `compute_batch_returns`.
REGRET = "regret"
_CURVE_POINT_COUNT = 10  # A longer trial is reported at its first rollout, and at this many evenly spaced ones.


def compute_batch_returns(transcript: Transcript) -> Tensor:
    """Compute the mean return of the rollouts in each batch of a trial, of shape `task batch`."""
    rounds = transcript.rounds
    round_rewards = torch.stack([(round_.key.reward * round_.query.mask).sum(1) for round_ in rounds], 1).double()
    batch_returns = []
    for batch in transcript.get_batch_slices():
        rollout_counts = rounds[batch.start].query.mask.sum(1).clamp(min=1)
        batch_returns.append(round_rewards[:, batch].sum(1) / rollout_counts)
    return torch.stack(batch_returns, 1)


def compute_rollout_metrics(returns: Tensor, batch_returns: Tensor, family: Family, split: str) -> dict[str, Tensor]:
    """Compute the learning curve within a trial, and the regret if the family has a ceiling.

    Args:
        returns: The scored return of episodes 0, 1, ..., of shape `episode`.
        batch_returns: The mean return of each batch of rollouts, of shape `episode batch`.
        family: The family that was played.
        split: The split that was played.

    Returns:
        Scores of shape `episode`. `return@K` is the return of rollout K or, if the family has adaptation rollouts,
        the return after K updates. `regret` is the ceiling minus the return, and `regret@K` is its sum over the first
        K rollouts.
    """
    batch_count = batch_returns.shape[1]
    has_adaptation_rollouts = bool(get_family_options(family).get("updates"))
    grid = np.linspace(0, batch_count, _CURVE_POINT_COUNT + 1).round().clip(min=1)
    batch_numbers = np.unique(grid).astype(int).tolist()
    offset = 1 if has_adaptation_rollouts else 0
    curve = {f"return@{number - offset}": batch_returns[:, number - 1].contiguous() for number in batch_numbers}
    ceiling = get_ceiling(family, split, torch.arange(len(returns)))
    if ceiling is None:
        return curve
    metrics = {REGRET: ceiling - returns} | curve
    if not has_adaptation_rollouts:
        for number in batch_numbers:
            metrics[f"{REGRET}@{number}"] = ceiling * number / batch_count - batch_returns[:, :number].sum(1)
    return metrics


def collect_strata(family: Family, split: str, episode_count: int) -> dict[str, Tensor]:
    """Return a boolean mask over episodes 0 to `episode_count - 1` for each stratum that contains any of them."""
    index_batches = torch.arange(episode_count).split(get_max_batch_size(family))
    batches = [get_strata(family, split, indices) for indices in index_batches]
    masks = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    return {name: mask for name, mask in masks.items() if mask.any()}
