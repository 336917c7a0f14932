"""Separates the inputs in a Python object from any labels or targets that it holds."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from numbers import Number
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
    default_convert,
)

from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.datasets import DatasetInputs, has_indexing_of, to_numpy
from tasksuite.families.user_data.examples import ColumnRoles

KEY_ROLES = ("label", "target", "text", "ignore")  # These can name the keys of items that are dicts.


class Unpacked(NamedTuple):
    """The inputs of a Python container, and any labels or targets that came with them."""

    inputs: Any
    answers: Any = None  # The labels or targets.
    has_keys: bool = False  # Whether the items are dicts.
    has_two_inputs: bool = False  # Whether the items are tuples whose unused second field is like their first.
    warnings: tuple[str, ...] = ()


def unpack_container(data: Any, roles: ColumnRoles, has_answers: bool) -> Unpacked:
    """Return the inputs in `data`, with their labels or targets if it holds them.

    Args:
        data: A data frame, an array, a pair, a dict of classes, a data set, a data loader or any iterable.
        roles: The roles that name the keys of dict items.
        has_answers: False if the labels or targets are given separately, or are not needed.

    Raises:
        UsageError: The input of an item cannot be identified.
    """
    if isinstance(data, pd.DataFrame):
        return Unpacked(data)
    if isinstance(data, Mapping):
        return _unpack_classes(data)
    if isinstance(data, tuple) and len(data) == 2 and has_answers:
        return unpack_container(data[0], roles, False)._replace(answers=data[1])
    if has_indexing_of(data, TensorDataset):
        return Unpacked(to_numpy(data.tensors[0]), data.tensors[1] if has_answers and len(data.tensors) > 1 else None)
    if isinstance(data, Image.Image):
        return Unpacked([data])
    if isinstance(data, DataLoader):
        return _unpack_loader(data, roles, has_answers)
    is_stream = isinstance(data, IterableDataset) or (isinstance(data, Iterable) and not hasattr(data, "__getitem__"))
    items = list(data) if is_stream else to_numpy(data)
    if isinstance(items, np.ndarray) or not isinstance(items, Sized) or not len(items):
        return Unpacked(items)
    first_item = items[0]  # type: ignore[index]
    if not _is_record(first_item, isinstance(items, Dataset), has_answers):
        return Unpacked(DatasetInputs(items))
    input_key, answer_key = _find_keys(first_item, roles)
    inputs = DatasetInputs(items, input_key, answer_key)
    has_keys = isinstance(first_item, Mapping)
    if has_answers and answer_key is not None:
        return Unpacked(inputs, inputs.read_labels(), has_keys)
    has_two_inputs = not has_keys and not isinstance(items, Dataset) and _has_second_input(first_item)
    return Unpacked(inputs, None, has_keys, has_two_inputs)


def _has_second_input(item: tuple[Any, ...]) -> bool:
    """Return whether the second field of `item` looks like another input, and not like a label."""
    if len(item) < 2 or type(item[0]) is not type(item[1]):
        return False
    return isinstance(item[1], str | PathLike) or np.ndim(to_numpy(item[1])) > 0


def _unpack_loader(loader: DataLoader[Any], roles: ColumnRoles, has_answers: bool) -> Unpacked:
    """Return the inputs and labels of the data set behind `loader`, restricted to any subset that it samples."""
    indices = loader.sampler.indices if isinstance(loader.sampler, SubsetRandomSampler) else loader.sampler
    is_subset = isinstance(indices, Sequence | np.ndarray | Tensor)
    unpacked = unpack_container(Subset(loader.dataset, indices) if is_subset else loader.dataset, roles, has_answers)  # type: ignore[arg-type]
    if loader.collate_fn in (default_collate, default_convert):
        return unpacked
    return unpacked._replace(warnings=("Items are read from the loader's data set, so its collate_fn is not applied.",))


def _unpack_classes(classes: Mapping[Any, Any]) -> Unpacked:
    groups = [to_numpy(members) for members in classes.values()]
    if any(isinstance(members, str | PathLike | Image.Image) or not isinstance(members, Sized) for members in groups):
        raise UsageError("Give each class a list of examples, as in {'cat': ['a.png']}.")
    labels = [name for name, members in zip(classes, groups, strict=True) for _ in range(len(members))]
    frames = [members for members in groups if isinstance(members, pd.DataFrame)]
    if not frames:
        return Unpacked([item for members in groups for item in members], labels)
    if len(frames) < len(groups) or any(set(frame) != set(frames[0]) for frame in frames):
        raise UsageError("If one class is a data frame, every class must be a data frame with the same columns.")
    return Unpacked(pd.concat(frames), labels)


def _is_record(item: Any, is_dataset_item: bool, has_answers: bool) -> bool:
    """Return whether `item` is a record, such as `(x, y)` or a dict, and not itself an input.

    A tuple of numbers is one input vector, unless it has two entries and a label is expected.
    """
    if not isinstance(item, (tuple, list) if is_dataset_item else tuple):
        return isinstance(item, Mapping)
    is_numeric_row = all(isinstance(field, Number) for field in item)
    return not is_numeric_row or (len(item) == 2 and (has_answers or is_dataset_item))


def _find_keys(item: Any, roles: ColumnRoles) -> tuple[Any, Any]:
    """Return the keys of the input and of the label or target in an item of a data set."""
    if not isinstance(item, Mapping):
        return 0, 1 if len(item) > 1 else None
    listing = ", ".join(map(str, item))
    for role in filter(roles.is_explicit, KEY_ROLES):
        for key in np.atleast_1d(getattr(roles, role)).tolist():
            if key not in item:
                raise UsageError(f"family.{role} names {key!r}, but an item has the keys {listing}.")
    answer_key = next((key for key in (roles.label, *roles.target, "label") if key in item), None)
    input_keys = [key for key in item if key != answer_key and key not in roles.ignore and key in (roles.text or item)]
    if len(input_keys) != 1:
        raise UsageError(
            f"An item has {listing}. Name its label in `label`, and every other key but its input in `ignore`. "
            "For several input columns, pass a data frame."
        )
    return input_keys[0], answer_key
