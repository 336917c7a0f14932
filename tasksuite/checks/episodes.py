"""Sampling and comparison of episodes, shared by the checks of families."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tasksuite.checks.report import NotApplicable
from tasksuite.protocol import Family, Round, get_capability
from tasksuite.rl.family import HasSimulator
from tasksuite.sampling.pool_family import samples_pool_items
from tasksuite.wrappers.active import ActiveEpisode

STREAM_ADVICE = "Draw everything from the function's `rng`, or in a class from self.streams(split, indices)."
_MAX_FULL_STEP_COUNT = 100


class TaskItems(NamedTuple):
    """The valid items of one task over all its rounds. The first axis of each tensor is `item`."""

    support_x: Tensor
    support_y: Tensor
    support_reward: Tensor
    query_x: Tensor
    query_y: Tensor
    query_reward: Tensor


def extract_task(rounds: list[Round], task_index: int) -> TaskItems:
    """Return one task of a batch without its padding, which may depend on the other tasks."""

    def concatenate_rounds(tensors: Iterable[Tensor]) -> Tensor:
        return torch.cat([tensor[task_index] for tensor in tensors])

    supports, queries, keys = zip(*rounds, strict=True)
    support_mask = concatenate_rounds(support.mask for support in supports)
    query_mask = concatenate_rounds(query.mask for query in queries)
    # The evidence of a task's last step arrives only if another task of the batch continues. The key holds it anyway.
    query_counts = [int(query.mask[task_index].sum()) for query in queries]
    last_query_count = next(count for count in reversed(query_counts) if count)
    support_count = int(supports[0].mask[task_index].sum()) + sum(query_counts) - last_query_count
    return TaskItems(
        support_x=concatenate_rounds(support.x for support in supports)[support_mask][:support_count],
        support_y=concatenate_rounds(support.y for support in supports)[support_mask][:support_count],
        support_reward=concatenate_rounds(support.reward for support in supports)[support_mask][:support_count],
        query_x=concatenate_rounds(query.x for query in queries)[query_mask],
        query_y=concatenate_rounds(key.y for key in keys)[query_mask],
        query_reward=concatenate_rounds(key.reward for key in keys)[query_mask],
    )


def extract_unlabelled_inputs(rounds: list[Round], task_index: int) -> Tensor:
    """Return the unlabelled inputs of one task's first round, with the shape `item ...`."""
    support = rounds[0].support
    return support.x[task_index, support.unlabelled[task_index]]


def are_all_close(tensors: Sequence[Tensor], other_tensors: Sequence[Tensor]) -> bool:
    """Return whether two equally long sequences hold tensors of equal shapes and, up to rounding, equal values."""
    return all(
        tensor.shape == other.shape and torch.allclose(tensor.double(), other.double(), rtol=1e-4, atol=1e-4)
        for tensor, other in zip(tensors, other_tensors, strict=True)
    )


def limit_rollouts(family: Family) -> Family:
    """Return an environment family with at most 2 rollouts (shots) if its trials are long, to keep the checks fast.

    Two rollouts reveal every defect that more would. Any other family is returned unchanged.
    """
    interactive = get_capability(family, HasSimulator)
    if interactive is None or interactive.longest * interactive.shots <= _MAX_FULL_STEP_COUNT:
        return family
    return family.with_size(shots=min(interactive.shots, 2))


def sample_single_round(family: Family, episode_count: int, split: str = "test") -> Round:
    """Return the first `episode_count` episodes as one round. A pool's items are represented by their indices.

    Raises:
        NotApplicable: If the family's episodes have several rounds.
    """
    sample_episodes = family.sample_indexed_episodes if samples_pool_items(family) else family.episodes
    episode = sample_episodes(split, range(episode_count))
    if isinstance(episode, ActiveEpisode):
        return episode.full_round
    if not isinstance(episode, Round):
        raise NotApplicable(
            "The family's episodes have several rounds, so there is no fixed support and query set to check."
        )
    return episode
