"""Validation of the values that a family's optional methods return, since a user may have written those methods."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tasksuite.core.errors import UsageError


def _convert_to_tensor(value: Any) -> Tensor | None:
    """Return `value` as a CPU tensor, or None unless it is a number or a rectangular array of numbers."""
    if isinstance(value, Tensor):
        return value.detach().cpu()
    try:
        return torch.from_numpy(np.array(value))
    except TypeError, ValueError:
        return None


def _describe_value(value: Any) -> str:
    tensor = _convert_to_tensor(value)
    if tensor is None:
        return f"a value of type {type(value).__name__}"
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {list(tensor.shape)}"


def parse_ceiling(value: Any, task_count: int) -> Tensor:
    """Convert the result of a family's `ceiling` to floats of shape `task`. A single number applies to every task.

    Raises:
        UsageError: If `value` is not one finite number per task.
    """
    scores = _convert_to_tensor(value)
    if scores is None or scores.dtype == torch.bool or scores.shape not in ((), (task_count,)):
        raise UsageError(
            f"ceiling must return one number per task, or None; for {task_count} tasks it returned "
            f"{_describe_value(value)}. Return a float tensor of shape [len(indices)]."
        )
    if not scores.isfinite().all():
        raise UsageError("ceiling returned a NaN or an infinity. Return a finite score for each task, or None.")
    if not scores.is_floating_point():
        scores = scores.double()
    return scores.expand(task_count).contiguous()


def parse_strata(value: Any, task_count: int) -> dict[str, Tensor]:
    """Convert the result of a family's `strata` to boolean masks of shape `task`. Integers 0 and 1 count as booleans.

    Raises:
        UsageError: If `value` does not map strings to such masks.
    """
    if not isinstance(value, Mapping):
        raise UsageError(
            f"strata must return a dict of boolean masks; it returned {_describe_value(value)}. "
            "Return {name: mask}, with one mask of shape [len(indices)] for each subset of tasks."
        )
    return {name: _parse_stratum_mask(name, mask, task_count) for name, mask in value.items()}


def _parse_stratum_mask(name: Any, value: Any, task_count: int) -> Tensor:
    if not isinstance(name, str):
        raise UsageError(f"strata must return a dict whose keys are strings; it has the key {name!r}. Use str(key).")
    mask = _convert_to_tensor(value)
    description = _describe_value(value)
    if mask is not None and mask.shape == (task_count,):
        if mask.dtype == torch.bool or not task_count:
            return mask.bool()
        if not mask.is_floating_point():
            if ((mask == 0) | (mask == 1)).all():
                return mask.bool()
            description += ", with values other than 0 and 1"
    raise UsageError(
        f"strata must return a boolean mask with one entry per task; for {task_count} tasks, {name!r} is "
        f"{description}. Return a comparison of shape [len(indices)], such as `rate < 1`."
    )


def parse_sampling_units(value: Any) -> Tensor:
    """Convert the result of a family's `get_sampling_units` to a tensor. Scoring validates its shape and its IDs.

    Raises:
        UsageError: If `value` is not a rectangular array of numbers.
    """
    ids = _convert_to_tensor(value)
    if ids is None:
        raise UsageError(
            f"get_sampling_units must return a rectangular array of integer IDs; it returned {_describe_value(value)}. "
            "Number the units from 0, and pad shorter rows with -1."
        )
    return ids


def parse_warnings(value: Any) -> tuple[str, ...]:
    """Convert the result of a family's `notes` to a tuple. A string is one warning, and None is no warning.

    Raises:
        UsageError: If `value` is not made of strings.
    """
    if value is None or isinstance(value, str):
        return (value,) if value else ()
    warnings = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(isinstance(warning, str) for warning in warnings):
        raise UsageError(f"notes must return a tuple of strings; it returned {value!r}. Format each as a sentence.")
    return warnings


def parse_max_episodes(value: Any) -> int:
    """Convert the result of a family's `most_episodes` to an `int`.

    Raises:
        UsageError: If `value` is not a positive integer.
    """
    if not isinstance(value, Integral) or int(value) < 1:
        raise UsageError(f"most_episodes must return a positive int, or None for no limit; it returned {value!r}.")
    return int(value)
