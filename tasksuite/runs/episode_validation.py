"""Validation of a family's first episodes before training or evaluation, so that a defect raises a clear error."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.families.time_order import validate_time_order
from tasksuite.families.user_data.capabilities import HasExamples, ValidatesItems
from tasksuite.protocol import Episode, Family, Round, Spec, get_base_family, get_capability, preload_split
from tasksuite.rl.family import HasSimulator
from tasksuite.rl.validation import validate_environments
from tasksuite.runs.judges import validate_judge
from tasksuite.sampling.pool_family import PoolFamily
from tasksuite.sampling.sampler_validation import validate_user_sampler
from tasksuite.spaces import Choice, Text, create_dummy_batch

_TASK_COUNT = 2
_SAMPLER_EPISODE_COUNT = 100  # Item indices are cheap to sample.


def validate_episodes(family: Family, split: str) -> None:
    """Load the data of `split`, and check its first two episodes against the family's spec.

    Args:
        family: The family, at the size at which it will be used.
        split: The split that will be used.

    Raises:
        UsageError: If a tensor has the wrong shape or dtype, or the family's files, environments, time order,
            sampler or judge are invalid.
    """
    preload_split(family, split)
    validate_judge(family)
    dataset = get_capability(family, HasExamples)
    item_validator = get_capability(family, ValidatesItems)
    if dataset is not None and item_validator is not None and dataset.examples.kind == "files":
        item_validator.validate_unique_items()
    interactive = get_capability(family, HasSimulator)
    if interactive is not None:
        validate_environments(interactive, split)
    base = get_base_family(family)
    if isinstance(base, PoolFamily):
        validate_user_sampler(base, split, _SAMPLER_EPISODE_COUNT)
    episode = family.episodes(split, list(range(_TASK_COUNT)))
    defect = _find_defect(episode, family.spec)
    if defect:
        raise UsageError(f"In the episodes of {type(base).__name__}, {defect}")
    validate_time_order(base, split, episode)


def _find_defect(episode: Episode, spec: Spec) -> str | None:
    """Describe the first way in which the first round of `episode` violates `spec`, or return `None`."""
    evidence, query = episode.start()
    if query.mask.shape[1] == 0:
        return "there are no queries. Raise family.queries."
    if isinstance(spec.targets, Choice) and query.ways.shape[1] == 0:
        return "the targets are classes, but there are no ways. Pass `ways` to Round.labelled."
    for name, mask in (("support's", evidence.mask), ("queries'", query.mask)):
        if mask.dtype != torch.bool:  # An integer mask would select items by index.
            return f"the {name} mask is {mask.dtype}, but it must be torch.bool. Convert it with mask.bool()."
    fields = [
        ("support's inputs", evidence.x, evidence.mask, spec.inputs),
        ("support's targets", evidence.y, evidence.mask, spec.targets),
        ("queries' inputs", query.x, query.mask, spec.inputs),
    ]
    if isinstance(episode, Round):
        fields.append(("queries' targets", episode.key.y, query.mask, spec.targets))
    for name, value, mask, space in fields:
        mismatch = _describe_mismatch(value, mask.shape[1], space)
        if mismatch:
            return f"the {name} are {mismatch}."
    return None


def _describe_mismatch(value: Any, item_count: int, space: Space[Any]) -> str | None:
    """Describe how `value` differs from a tensor of shape `task item ...` in `space`, or return `None`."""
    expected_shape = [_TASK_COUNT, item_count, *(space.shape or ())]
    expected_dtype = create_dummy_batch(space, 0).dtype
    if isinstance(value, Tensor):
        if isinstance(space, Text):  # Texts are padded to the longest of the batch.
            expected_shape[2:] = value.shape[-1:]
        if list(value.shape) == expected_shape and value.dtype == expected_dtype:
            return None
        actual = f"{value.dtype} {list(value.shape)}"
    else:
        actual = type(value).__name__
    return f"{actual}, but two tasks in {space} need {expected_dtype} {expected_shape}"
