"""Refusal of episodes, evaluations and training steps that would exhaust memory, before any work starts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.core.memory import GIB, estimate_peak_bytes, get_memory_limit
from tasksuite.options import as_dict
from tasksuite.protocol import Episode, Family, Key, Learner, Round, get_base_family, is_wrapped, map_item_fields
from tasksuite.protocol.runner import play
from tasksuite.wrappers.chain import get_wrapper_options

MAX_EPISODE_ITEMS = 10_000_000
MAX_EPISODE_BYTES = 2 * GIB
# Work below both of these sizes fits on any machine, so its memory is not estimated.
_LARGE_ITEM_COUNT = 2048
_LARGE_VALUE_COUNT = 2**22

_PER_WAY_OPTIONS = ("shots", "queries", "unlabelled", "active", "online")
_REMEDY = "Lower the ways, the shots, family.queries or the size of the inputs (family.image_size)"


def _get_size_options(family: Family) -> dict[str, int]:
    """Return the nonzero integer options of `family` that determine the size of an episode, such as `ways`."""
    options = as_dict(get_wrapper_options(family)) if is_wrapped(family) else {}
    options |= as_dict(get_base_family(family))
    names = ("ways", "distractors", *_PER_WAY_OPTIONS, "horizon", "updates")
    return {name: options[name] for name in names if isinstance(options.get(name), int) and options[name]}


def count_episode_items(family: Family) -> int:
    """Return an upper estimate of the items or environment steps in an episode, without sampling one."""
    sizes = _get_size_options(family)
    items_per_way = sum(sizes.get(name, 0) for name in _PER_WAY_OPTIONS)
    way_count = (family.size[0] or 1) + sizes.get("distractors", 0)
    return way_count * items_per_way * sizes.get("horizon", 1) * max(1, sizes.get("updates", 1))


def count_item_values(family: Family) -> int:
    """Return the number of values in one input and its target."""
    spec = family.spec
    return math.prod(spec.inputs.shape or ()) + math.prod(spec.targets.shape or ())


def is_large(item_count: int, family: Family) -> bool:
    """Return whether `item_count` items of `family` are enough work to need a memory estimate."""
    return item_count > _LARGE_ITEM_COUNT or item_count * count_item_values(family) > _LARGE_VALUE_COUNT


def validate_episode_size(family: Family) -> None:
    """Check the size of an episode against the fixed limits, without sampling one.

    Raises:
        UsageError: If an episode has over `MAX_EPISODE_ITEMS` items, or takes over `MAX_EPISODE_BYTES` in float32.
    """
    item_count = count_episode_items(family)
    sizes = ", ".join(f"family.{name}={value}" for name, value in _get_size_options(family).items())
    if item_count > MAX_EPISODE_ITEMS:
        raise UsageError(
            f"An episode with {sizes} has {item_count:,} items, and the limit is {MAX_EPISODE_ITEMS:,}. "
            "Lower these options."
        )
    byte_count = item_count * count_item_values(family) * torch.float32.itemsize
    if byte_count > MAX_EPISODE_BYTES:
        raise UsageError(
            f"An episode with {sizes} and inputs of shape {family.spec.inputs.shape} takes {byte_count / GIB:.1f} GiB "
            f"of memory, and the limit is {MAX_EPISODE_BYTES / GIB:g} GiB. {_REMEDY}."
        )


def validate_memory(byte_count: float, subject: str, alternative: str = "") -> None:
    """Check an estimate against the memory limit.

    Args:
        byte_count: The estimated peak memory.
        subject: The computation, as the start of a sentence.
        alternative: A remedy to suggest after reducing the episode size.

    Raises:
        UsageError: If `byte_count` exceeds the limit.
    """
    max_bytes = get_memory_limit()
    if byte_count > max_bytes:
        raise UsageError(
            f"{subject} needs about {byte_count / GIB:,.1f} GiB of memory, and the limit is {max_bytes / GIB:,.1f} GiB "
            f"(80% of physical memory, or $TASKSUITE_MEMORY). {_REMEDY}{alternative}."
        )


def truncate_round(episode: Round, fraction: float) -> Round:
    """Return `episode` with the first `fraction` of its support and of its queries, rounded up."""

    def truncate_items(tensor: Tensor) -> Tensor:
        return tensor[:, : math.ceil(fraction * tensor.shape[1])]

    key = Key(*map(truncate_items, episode.key))
    return Round(map_item_fields(truncate_items, episode.support), map_item_fields(truncate_items, episode.query), key)


def estimate_from_fractions(computation: Callable[[float], object], item_count: int) -> float:
    """Estimate the peak memory in bytes of `computation` on all `item_count` items, by extrapolating small trials.

    `computation` takes the fraction of the items to use. The result is 0 if a trial raises a `RuntimeError`.
    """
    try:
        return estimate_peak_bytes(lambda size: computation(size / item_count), item_count, get_memory_limit())
    except RuntimeError:  # A user's learner may reshape by ways and shots, and then runs on full episodes only.
        return 0.0


def validate_evaluation_memory(
    learner: Learner[Any], family: Family, episode: Episode, embed: Callable[[Tensor], Tensor] | None
) -> None:
    """Check that `learner` can answer one episode in memory. Call it in evaluation mode.

    Args:
        learner: A learner on the CPU. A GPU reports exhausted memory by itself.
        family: The family of `episode`.
        episode: A single task.
        embed: As for `play`.

    Raises:
        UsageError: If the estimate exceeds the limit.
    """
    if not (isinstance(episode, Round) and is_large(count_episode_items(family), family)):
        return
    support_count = episode.support.mask.shape[1]
    query_count = episode.query.mask.shape[1]
    play_round = partial(play, learner, embed=embed)
    byte_count = estimate_from_fractions(
        lambda fraction: play_round(truncate_round(episode, fraction)), max(support_count, query_count)
    )
    validate_memory(byte_count, f"An episode of {support_count:,} support items and {query_count:,} queries")
