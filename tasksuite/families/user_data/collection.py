"""Splits, deduplicates and validates a user's examples, and builds the pool of each split."""

from collections import defaultdict
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.core.progress import open_progress_bar
from tasksuite.families.leak_reporting import collect_leak_warnings
from tasksuite.families.user_data import schemas
from tasksuite.families.user_data.contents import encode_values, is_too_large, read_matrix
from tasksuite.families.user_data.duplicates import find_first_indices, find_originals
from tasksuite.families.user_data.examples import Examples
from tasksuite.families.user_data.input_leaks import validate_inputs, validate_trusted_columns
from tasksuite.families.user_data.metadata import DatasetMetadata
from tasksuite.families.user_data.preprocessing_options import PreprocessingOptions
from tasksuite.families.user_data.split_assignment import assign_splits, find_enclosing_groups, get_unit_names
from tasksuite.readers.splitting import SPLITS, UNUSED
from tasksuite.sampling.pools import LazyItems, Pool, select_items

_MAX_LISTED_COPIES = 20
_DECODING_BATCH_SIZE = 256
_SPLIT_INDICES = {split: index for index, split in enumerate((*SPLITS, UNUSED))}


class ExampleCollection:
    """A user's examples, assigned to splits and without duplicates.

    Args:
        examples: The data set.
        options: The options that select the splits and the preprocessor.
        stored_metadata: A run's preprocessor, scaling and splits, which are reused however the data set has grown.

    Attributes:
        examples: The data set, parsed by the stored table schema if there is one.
        unit_names: For each example, the name of its task, or of its class if there are no tasks.
        splits: The splits that are not empty.
        metadata: The stored or fitted preprocessor and scaling, with the splits of this data set's names.

    Raises:
        UsageError: If the roles or splits are invalid, or an input column reveals the label or the target.
    """

    def __init__(
        self, examples: Examples, options: PreprocessingOptions, stored_metadata: DatasetMetadata | None
    ) -> None:
        if stored_metadata is not None:
            examples = schemas.apply_table_schema(examples, stored_metadata.table_schema, stored_metadata.inputs)
        validate_trusted_columns(examples)
        self.examples = examples
        self.unit_names = get_unit_names(examples)
        self._options = options
        self._pools: dict[str, Pool] = {}
        self._decoded_pools: set[Pool] = set()
        self._is_known_unique = False

        complete_rows, row_warnings = examples.find_complete_rows()
        self._warnings = examples.warnings + row_warnings
        _validate_times(examples, complete_rows)
        self._enclosing_groups = find_enclosing_groups(examples, complete_rows)
        stored_splits = stored_metadata.splits if stored_metadata else {}
        split_by_name = assign_splits(examples, complete_rows, options, self._enclosing_groups, stored_splits)
        index_by_name = {name: _SPLIT_INDICES[split] for name, split in split_by_name.items()}
        self._split_indices = np.array([index_by_name.get(name, _SPLIT_INDICES[UNUSED]) for name in self.unit_names])
        self._rows = complete_rows[self._split_indices[complete_rows] != _SPLIT_INDICES[UNUSED]]

        metadata = stored_metadata or self._fit_metadata(self._rows)
        self._preprocessor = metadata.inputs
        rows = self._rows
        # Images and other large inputs are not decoded or compared until a pool is needed.
        if examples.kind in ("columns", "texts") or read_matrix(examples) is not None:
            rows = self._unique_rows
            if stored_metadata is None and len(rows) < len(self._rows):
                metadata = self._fit_metadata(rows)
            self._validate_no_leak(rows, metadata, is_stored=stored_metadata is not None)
        self.splits = tuple(split for split in SPLITS if (self._split_indices[rows] == _SPLIT_INDICES[split]).any())
        names_by_split: dict[str, list[str]] = defaultdict(list)
        for name, split in sorted(split_by_name.items()):
            names_by_split[split].append(name)
        self.metadata = DatasetMetadata(
            inputs=metadata.inputs, scaling=metadata.scaling, splits=names_by_split, table_schema=metadata.table_schema
        )
        self._warnings += schemas.describe_input_columns(metadata.inputs)
        self._warnings += schemas.list_table_warnings(examples, metadata.inputs)

    def _fit_metadata(self, rows: np.ndarray) -> DatasetMetadata:
        """Fit on the training rows, or on all of `rows` if there are none."""
        training_rows = rows[self._split_indices[rows] == _SPLIT_INDICES["train"]]
        return DatasetMetadata.fit(self.examples, training_rows if len(training_rows) else rows, self._options)

    def _validate_no_leak(self, rows: np.ndarray, metadata: DatasetMetadata, is_stored: bool) -> None:
        """Test the input columns for target leakage. For a run in storage format 1, a leak is only a warning."""
        # A run of format 1 was trained without these tests, and its input columns cannot change.
        is_format_1 = is_stored and metadata.table_schema is None and self.examples.kind == "columns"
        with collect_leak_warnings(is_format_1) as leak_warnings:
            self._warnings += validate_inputs(self.examples, rows, metadata.inputs)
        self._warnings += leak_warnings

    @property
    def warnings(self) -> list[str]:
        """The warnings about the data set. The first access deduplicates it, to include those about duplicates."""
        self.get_rows("all")
        return self._warnings

    @property
    def has_inner_groups(self) -> bool:
        """Whether groups subdivide the classes or tasks, and so separate the support from the queries."""
        return self.examples.groups is not None and not self._enclosing_groups

    def _find_originals(self, rows: np.ndarray, decode: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return `rows` sorted by split (train, val, test), and for each the first row with the same content."""
        rows = rows[self._split_indices[rows].argsort(stable=True)]
        return rows, find_originals(self.examples, rows, self._preprocessor, decode)

    @cached_property
    def _unique_rows(self) -> np.ndarray:
        """The indices of the examples in use, without duplicates. Of equal examples, a training one is preferred."""
        examples = self.examples
        decode = not is_too_large(examples)
        if not decode and examples.kind == "arrays":
            self._warnings.append(
                f"The {len(examples):,} items are too many to load, so duplicates were not removed. "
                "ts.check_family compares them all."
            )
        rows, originals = self._find_originals(self._rows, decode)
        is_copy = originals != rows
        is_across_splits = self._split_indices[originals] != self._split_indices[rows]
        for is_reported, scope in (
            (is_across_splits, "in two splits"),
            (is_copy & ~is_across_splits, "within a split"),
        ):
            if is_reported.any():
                index = is_reported.argmax()
                copy_location = examples.describe_row(int(rows[index]))
                original_location = examples.describe_row(int(originals[index]))
                self._warnings.append(
                    f"Copies {scope} count once. Dropped {is_reported.sum():,}, such as {copy_location}, which is "
                    f"{original_location}."
                )
        return np.sort(rows[~is_copy])

    def validate_unique_items(self) -> None:
        """Decode and compare the inputs of a data set that was too large to deduplicate by content.

        Raises:
            UsageError: If two inputs are equal. Dropping one now would change episodes that were already drawn.
        """
        if not is_too_large(self.examples) or self._is_known_unique:
            return
        rows, originals = self._find_originals(self._unique_rows, decode=True)
        is_copy = rows != originals
        if is_copy.any():
            describe_row = self.examples.describe_row
            pairs = zip(rows[is_copy].tolist()[:_MAX_LISTED_COPIES], originals[is_copy].tolist(), strict=False)
            listing = "; ".join(f"{describe_row(row)} is {describe_row(original)}" for row, original in pairs)
            raise UsageError(
                f"{is_copy.sum():,} inputs of {self.examples.source} are copies of others, so a query could be in its "
                f"own support or in training. Remove them: {listing}."
            )
        self._is_known_unique = True

    def decode_pool(self, pool: Pool) -> None:
        """Decode the items of `pool`, once, into the image cache. Raise a UsageError for a corrupt file."""
        if pool in self._decoded_pools:
            return
        with open_progress_bar("Reading images", len(pool.items)) as progress:
            for item_indices in torch.arange(len(pool.items)).split(_DECODING_BATCH_SIZE):
                pool.items.index_select(0, item_indices)
                progress.advance(len(item_indices))
        self._decoded_pools.add(pool)

    def get_rows(self, split: str) -> np.ndarray:
        """Return the indices of the distinct examples in `split`, which can be `all`."""
        rows = self._unique_rows
        return rows if split == "all" else rows[self._split_indices[rows] == _SPLIT_INDICES[split]]

    @cached_property
    def _items(self) -> Tensor | LazyItems:
        return self.metadata.inputs.create_items(self.examples)

    @cached_property
    def _tags(self) -> dict[str, Tensor]:
        """The per-example tensors that samplers read: the standardized targets, the group, and its time span."""
        examples = self.examples
        tags: dict[str, np.ndarray] = {}
        if examples.values is not None and self.metadata.scaling:
            mean, scale = np.array(self.metadata.scaling).T
            tags["values"] = ((examples.values - mean) / scale).astype(np.float32)
        group_ids = np.arange(len(examples))  # A row with no group is a group by itself.
        if self.has_inner_groups and examples.groups is not None:
            # An episode has one task, so groups of the same name in two tasks are unrelated.
            keys = examples.groups if examples.tasks is None else zip(examples.tasks, examples.groups, strict=True)
            group_ids = np.where(examples.groups == "", group_ids, find_first_indices(encode_values(keys)))
            tags["group"] = group_ids
        if examples.times is not None:
            start_times = np.full(len(examples), np.inf)
            end_times = np.full(len(examples), -np.inf)
            np.fmin.at(start_times, group_ids, examples.times)
            np.fmax.at(end_times, group_ids, examples.times)
            tags["first"] = start_times[group_ids]
            tags["last"] = end_times[group_ids]
        return {name: torch.from_numpy(values) for name, values in tags.items()}

    def get_pool(self, split: str) -> Pool:
        """Return the cached pool of `split`. With tasks and labels, a class is named `TASK/LABEL`, grouped by task."""
        if split not in self._pools:
            self._pools[split] = self._build_pool(split)
        return self._pools[split]

    def _build_pool(self, split: str) -> Pool:
        """Build the pool of `split`, with one pool class per label, per regression task, or per (task, label) pair."""
        task_labels = None if self.examples.tasks is None else self.examples.labels
        rows_by_class: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for row in self.get_rows(split).tolist():
            key = (self.unit_names[row],) if task_labels is None else (self.unit_names[row], task_labels[row])
            rows_by_class[key].append(row)
        if not rows_by_class:
            raise UsageError(
                f"Every example in the {split} split of {self.examples.source} is a copy of one in another split."
            )
        keys = sorted(rows_by_class, key=lambda key: ([name.casefold() for name in key], key))
        rows = torch.tensor([row for key in keys for row in rows_by_class[key]])
        sizes = torch.tensor([len(rows_by_class[key]) for key in keys])
        class_names = ["/".join(key) for key in keys]
        task_codes = None if task_labels is None else torch.from_numpy(encode_values(key[0] for key in keys))
        tags = {name: values[rows] for name, values in self._tags.items()}
        unit_names = [self._enclosing_groups.get(key[0], key[0]) for key in keys]
        return Pool(select_items(self._items, rows), sizes, class_names, task_codes, tags=tags, unit_names=unit_names)


def _validate_times(examples: Examples, rows: np.ndarray) -> None:
    if examples.times is None:
        return
    undated_rows = rows[np.isnan(examples.times[rows])]
    if len(undated_rows):
        raise UsageError(f"{examples.describe_row(undated_rows[0])} has no time. Fill it in, or remove the row.")
