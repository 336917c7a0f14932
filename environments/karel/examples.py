"""Reads a user's support and query grids for `predict`."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tasksuite.core.errors import UsageError
from tasksuite.environments.karel.records import GRID_ROLES, parse_examples, read_records
from tasksuite.grids import MAX_SIDE, OUTSIDE, Grids
from tasksuite.protocol import Given
from tasksuite.readers.paths import validate_path_exists

_TASK_KEYS = ("task", "guid")


def read_grid_examples(source: Any, has_outputs: bool) -> Given:
    """Read grids from records or arrays.

    Args:
        source: The path of a file of records, a list of records, or grids of shape `item 2 side side`. With
            `has_outputs`, arrays are a tuple of inputs and outputs.
        has_outputs: Whether each example includes its output grid, as a support does.

    Returns:
        The examples, with grids of shape `item 2 16 16`.

    Raises:
        UsageError: If `source` is missing, empty or malformed.
    """
    roles = GRID_ROLES if has_outputs else GRID_ROLES[:1]
    if isinstance(source, str | PathLike):
        path = Path(source).expanduser()
        validate_path_exists(path)
        return _convert_records(read_records(path), roles, str(path))
    if isinstance(source, list) and all(isinstance(record, Mapping) for record in source):
        records = ((f"record {number}", record) for number, record in enumerate(source, 1))
        return _convert_records(records, roles, "the list of records")
    if has_outputs and not (isinstance(source, tuple) and len(source) == 2 and len(source[0]) == len(source[1])):
        raise UsageError(
            "support must be a file of records, a list of records, or a tuple (x, y) of grids with equal lengths."
        )
    arrays = source if has_outputs else [source]
    grids = np.stack([_pad_grids(array) for array in arrays], 1)
    return _create_examples(grids, [f"grid {index + 1}" for index in range(len(grids))], tasks=None)


def _pad_grids(array: Any) -> np.ndarray:
    """Validate grids of shape `item 2 side side`, and pad them to `MAX_SIDE`."""
    grids = np.asarray(array)
    side = grids.shape[-1] if grids.ndim == 4 and len(grids) else 0
    if not (0 < side <= MAX_SIDE and all(map(Grids(side).contains, grids))):
        raise UsageError(
            f"Grids must be int8 with shape [item, 2, side, side], a side of at most {MAX_SIDE} and one hero each; got "
            f"{grids.dtype} {list(grids.shape)}."
        )
    padded_grids = np.zeros((len(grids), 2, MAX_SIDE, MAX_SIDE), np.int8)
    padded_grids[:, 0] = OUTSIDE
    padded_grids[..., :side, :side] = grids
    return padded_grids


def _get_task_name(record: Mapping[str, Any], record_number: int) -> str:
    """Return the record's `task` or `guid`; else `record_number` if it has `examples`; else an empty string."""
    for key in _TASK_KEYS:
        if record.get(key) is not None:
            return str(record[key]).strip()
    return str(record_number) if "examples" in record else ""


def _convert_records(
    records: Iterable[tuple[str, Mapping[str, Any]]], roles: tuple[str, ...], source_name: str
) -> Given:
    """Parse (location, JSON record) pairs into examples. `roles` selects the input grids, or inputs and outputs."""
    grids_by_record = []
    names = list[str]()
    tasks = list[str]()
    has_task_key = False
    for record_number, (location, record) in enumerate(records, 1):
        try:
            grids = parse_examples(record, roles)
        except UsageError as error:
            raise UsageError(f"In {location} of {source_name}, {error}") from None
        grids_by_record.append(grids)
        if "examples" in record:
            names += [f"{location}, example {index + 1}" for index in range(len(grids))]
        else:
            names.append(location)
        tasks += [_get_task_name(record, record_number)] * len(grids)
        has_task_key |= any(key in record for key in _TASK_KEYS)
    if not names:
        raise UsageError(f"There are no grids in {source_name}.")
    if "" in tasks and any(tasks):
        raise UsageError(
            f"In {source_name}, {names[tasks.index('')]} has no `task`, but other records do. Set it in every record."
        )
    is_single_task = not any(tasks) or (len(grids_by_record) == 1 and not has_task_key)
    return _create_examples(np.concatenate(grids_by_record), names, None if is_single_task else tasks)


def _create_examples(grids: np.ndarray, names: list[str], tasks: list[str] | None) -> Given:
    """Split `grids`, of shape `item role 2 16 16`, into inputs and any outputs."""
    x, *outputs = torch.from_numpy(grids).unbind(1)
    return Given(x, outputs[0] if outputs else None, names, tasks)
