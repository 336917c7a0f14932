"""The inputs and labels of a torch `Dataset`, or of any sequence of items."""

import random
import sys
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import ConcatDataset, Subset

from tasksuite.core.errors import UsageError
from tasksuite.core.memory import get_memory_limit

# A data set within both limits is read once for its labels. A larger one's `targets` are sampled and then verified.
MAX_SCANNED_ITEMS = 20_000
MAX_SCANNED_VALUES = 2**28
_MAX_CACHED_BYTES = 2**28  # Of the inputs that were loaded for their labels, and need not be loaded again.
_PROBE_COUNT = 12


def to_numpy(values: Any) -> Any:
    """Return a tensor, matrix, series or index as a dense array, and anything else unchanged."""
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).detach().cpu().to_dense().numpy()
    if isinstance(values, np.matrix):
        return np.asarray(values)
    if hasattr(values, "toarray"):  # A SciPy sparse matrix.
        byte_count = prod(values.shape) * values.dtype.itemsize
        if byte_count > get_memory_limit():
            raise UsageError(
                f"A sparse matrix of shape {list(values.shape)} takes {byte_count / 2**30:,.1f} GiB as a dense array. "
                "Pass fewer columns, or a Dataset that returns dense rows."
            )
        return values.toarray()
    return values.to_numpy() if isinstance(values, pd.Series | pd.Index) else values


def has_indexing_of(dataset: Any, dataset_type: Any) -> bool:
    """Return whether `dataset` is a `dataset_type` whose `__getitem__` is not overridden."""
    return getattr(type(dataset), "__getitem__", None) is dataset_type.__getitem__


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        yield
    finally:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def _load_item(dataset: Any, index: int) -> Any:
    """Return `dataset[index]`. A random transform is seeded by `index`, so it repeats."""
    with nullcontext() if isinstance(dataset, list | tuple) else _seed_global_generators(index):
        return dataset[index]


class DatasetInputs:
    """A lazy sequence of a data set's inputs: `item[input_key]`, or each entire item if `input_key` is None."""

    def __init__(self, dataset: Any, input_key: Any = None, label_key: Any = None) -> None:
        self._dataset = dataset
        self._input_key = input_key
        self._label_key = label_key
        self._unverified_labels: dict[int, Any] = {}  # By index: those that were taken from `targets`.
        self._cached_inputs: dict[int, np.ndarray] = {}
        self._cached_bytes = 0

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        if index in self._cached_inputs:
            return self._cached_inputs[index]
        item = _load_item(self._dataset, index)
        if index in self._unverified_labels:
            returned_label = to_numpy(item[self._label_key])
            if not np.array_equal(returned_label, self._unverified_labels[index]):
                raise UsageError(
                    f"Item {index} of the data set returns the label {returned_label}, but its `targets` or `labels` "
                    f"has {self._unverified_labels[index]}. Correct or remove that attribute."
                )
        return to_numpy(item if self._input_key is None else item[self._input_key])

    def read_labels(self) -> list[Any]:
        """Return the label or target that the data set returns for each item. A class index becomes its name."""
        members: dict[int, tuple[Any, list[int], list[int]]] = {}
        for index in range(len(self)):
            source, source_index = _locate_item(self._dataset, index)
            _, indices, source_indices = members.setdefault(id(source), (source, [], []))
            indices.append(index)
            source_indices.append(source_index)
        labels: list[Any] = [None] * len(self)
        for source, indices, source_indices in members.values():
            for index, label in zip(indices, self._read_source_labels(source, indices, source_indices), strict=True):
                labels[index] = label
        return labels

    def _read_source_labels(self, source: Any, indices: list[int], source_indices: list[int]) -> list[Any]:
        """Return the labels of the items that come from the underlying data set `source`.

        `indices` are their indices in this data set, and `source_indices` those in `source`. Items are loaded only if
        the labels cannot be taken from an attribute of `source`.
        """
        exact_labels = _get_torchvision_labels(source)
        if exact_labels is not None:
            return _resolve_class_names(source, [exact_labels[index] for index in source_indices])
        stored_labels = _get_stored_labels(source, source_indices)
        if stored_labels is not None and self._is_large() and self._matches_sample(indices, stored_labels):
            self._unverified_labels.update(zip(indices, stored_labels, strict=True))
            return _resolve_class_names(source, stored_labels)
        labels = [self._load_label(index) for index in indices]
        is_remapped = stored_labels is not None and not all(map(np.array_equal, stored_labels, labels, strict=True))
        return labels if is_remapped else _resolve_class_names(source, labels)

    def _load_label(self, index: int) -> Any:
        """Load item `index` and return its label. Its input is cached, if there is room, to avoid loading it twice."""
        item = _load_item(self._dataset, index)
        if not isinstance(self._dataset, list | tuple):
            self._cache_input(index, to_numpy(item[self._input_key]))
        return to_numpy(item[self._label_key])

    def _cache_input(self, index: int, values: Any) -> None:
        if type(values) is np.ndarray and self._cached_bytes + values.nbytes <= _MAX_CACHED_BYTES:
            self._cached_inputs[index] = values.copy()  # The data set may reuse its buffer.
            self._cached_bytes += values.nbytes

    def _is_large(self) -> bool:
        """Return whether the data set has too many items or values to load them all just for their labels."""
        first_input = to_numpy(_load_item(self._dataset, 0)[self._input_key])
        return len(self) > MAX_SCANNED_ITEMS or len(self) * np.asarray(first_input).size > MAX_SCANNED_VALUES

    def _matches_sample(self, indices: list[int], stored_labels: list[Any]) -> bool:
        """Return whether `stored_labels` equal the labels that a sample of the items return when they are loaded.

        The sample has random items, and the first item of each of the first `_PROBE_COUNT` classes.
        """
        positions = set(np.random.default_rng(0).integers(len(indices), size=_PROBE_COUNT).tolist())
        if np.ndim(stored_labels[0]) == 0:
            positions.update(pd.Series(stored_labels).drop_duplicates().index[:_PROBE_COUNT])
        return all(np.array_equal(self._load_label(indices[index]), stored_labels[index]) for index in positions)


def _locate_item(dataset: Any, index: int) -> tuple[Any, int]:
    """Return the data set that produces item `index`, below any `Subset` and `ConcatDataset`, and its index there."""
    if has_indexing_of(dataset, Subset):
        return _locate_item(dataset.dataset, int(dataset.indices[index]))
    if has_indexing_of(dataset, ConcatDataset):
        index %= len(dataset)
        part = bisect_right(dataset.cumulative_sizes, index)
        return _locate_item(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
    return dataset, index


def _get_torchvision_labels(dataset: Any) -> Sequence[Any] | None:
    """Return the labels without decoding any image, if torchvision's own `__getitem__` is known to return them."""
    datasets = sys.modules.get("torchvision.datasets")  # If it is not imported, `dataset` is not one of its classes.
    if datasets is None or getattr(dataset, "target_transform", None) is not None:
        return None
    if has_indexing_of(dataset, datasets.DatasetFolder):
        return [label for _, label in dataset.samples]
    if has_indexing_of(dataset, datasets.CIFAR10) or has_indexing_of(dataset, datasets.MNIST):
        return to_numpy(dataset.targets)
    return None


def _get_stored_labels(dataset: Any, indices: list[int]) -> list[Any] | None:
    """Return the entries at `indices` of the data set's `targets` or `labels` attribute, or None if it has none."""
    for name in ("targets", "labels"):
        attribute = to_numpy(getattr(dataset, name, None))
        if isinstance(attribute, Sequence | np.ndarray) and len(attribute) == len(dataset):
            return [to_numpy(attribute[index]) for index in indices]
    return None


def _resolve_class_names(dataset: Any, labels: list[Any]) -> list[Any]:
    """Replace `labels` with the data set's class names, if they are all indices of those."""
    class_indices = getattr(dataset, "class_to_idx", None)
    if not isinstance(class_indices, Mapping):
        class_indices = {name: index for index, name in enumerate(to_numpy(getattr(dataset, "classes", ())))}
    names = {index: name for name, index in class_indices.items()}
    if not names or len(names) != len(class_indices):
        return labels
    arrays = map(np.asarray, labels)
    if all(array.ndim == 0 and array.dtype.kind in "iu" and int(array) in names for array in arrays):
        return [names[int(label)] for label in labels]
    return labels
