"""The preprocessor of numeric arrays and tokens, which keeps their axes and values."""

from collections.abc import Sequence
from math import prod
from typing import Any, Literal

import numpy as np
import torch
from gymnasium.spaces import Box, MultiDiscrete, Space
from pydantic import BaseModel
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.array_items import convert_item, create_kind_error, hash_items, is_channels_last
from tasksuite.families.user_data.examples import Examples
from tasksuite.families.user_data.input_scale import InputScale
from tasksuite.readers.image_decoding import ImageSource
from tasksuite.sampling.pools import LazyItems

_MAX_BYTE_EXCESS = 8  # The factor by which uint8 values may exceed the fitted floats.
_MIN_HARMFUL_ROUNDING_ERROR = 1e-3
_MAX_RELATIVE_ROUNDING_ERROR = 0.01  # Relative to the range of an entry over the items.


class ArrayPreprocessor(BaseModel):
    """Passes arrays on as float32, or as int64 tokens if there is a `vocabulary`."""

    kind: Literal["arrays"] = "arrays"
    shape: tuple[int, ...]
    vocabulary: int | None = None
    input_scale: InputScale | None = None

    @property
    def space(self) -> Space[Any]:
        if self.vocabulary:
            return MultiDiscrete(np.full(self.shape, self.vocabulary))
        return Box(-np.inf, np.inf, self.shape)

    def create_items(self, examples: Examples) -> Tensor | LazyItems:
        """Return the preprocessed inputs of all `examples`, of shape `item ...`.

        A table, or a numeric NumPy array with at most two axes, is converted at once to a tensor. Any other inputs are
        returned as `LazyItems`, which convert an item when it is indexed.

        Raises:
            UsageError: An input has another shape, or is not finite.
        """
        all_rows = range(len(examples))
        if examples.kind == "columns":
            return self._convert_batch(self._read_columns(examples), examples, all_rows)
        if examples.kind != "arrays":
            raise create_kind_error("numbers", examples)
        inputs = examples.inputs
        if type(inputs) is np.ndarray and inputs.ndim <= 2 and inputs.dtype.kind in "biuf":
            return self._convert_batch(inputs, examples, all_rows)

        def read_rows(rows: list[int]) -> Tensor:
            return torch.cat(
                [self._convert_batch(self._read_item(examples, row)[None], examples, [row]) for row in rows]
            )

        return LazyItems(read_rows, torch.arange(len(examples)), hash_items(examples))

    def _read_item(self, examples: Examples, row: int) -> np.ndarray:
        item = examples.inputs[row]
        if isinstance(item, ImageSource):
            raise UsageError(
                f"{examples.describe_row(row)} is an image, but the inputs are arrays of shape "
                f"{list(self.shape)} in their own "
                "units. Convert it to such an array."
            )
        array = convert_item(item, examples, row)
        self._reject_raw_image(array, examples, row)
        if array.shape == self.shape:
            return array
        if (1, *array.shape) == self.shape:
            return array[None]
        if is_channels_last(array.shape) and (array.shape[2], *array.shape[:2]) == self.shape:
            return array.transpose(2, 0, 1)
        return array

    def _reject_raw_image(self, array: np.ndarray, examples: Examples, row: int) -> None:
        """Raise a UsageError if `array` holds raw uint8 pixels, but the training arrays were much smaller floats.

        The user scaled or standardized those by unknown constants, so the pixels cannot be converted.
        """
        scale = self.input_scale
        if scale is None or array.dtype != np.uint8 or array.ndim < 2:
            return
        if scale.has_fractions and array.max() > _MAX_BYTE_EXCESS * scale.max_peak:
            raise UsageError(
                f"{examples.describe_row(row)} has uint8 values up to {array.max()}, but the training or "
                "support arrays are "
                f"floats of magnitude up to {scale.max_peak:.3g}. Apply the same scaling or normalization to it."
            )

    def _read_columns(self, examples: Examples) -> np.ndarray:
        from tasksuite.families.user_data.columns import read_column

        if len(examples.columns) != prod(self.shape):
            raise UsageError(
                f"The inputs must be {prod(self.shape)} numbers a row, but {examples.source} has the columns "
                f"{', '.join(examples.columns) or 'of other roles only'}. Name any others in family.ignore."
            )
        return np.stack([read_column(examples, name, "number") for name in examples.columns], 1)

    def _convert_batch(self, batch: np.ndarray, examples: Examples, rows: Sequence[int]) -> Tensor:
        """Validate the shape and values of `batch`, and return it as a tensor. `rows` identify its items in errors."""
        values = batch.reshape(len(batch), -1)
        if values.shape[1] != prod(self.shape) or (batch.ndim > 2 and batch.shape[1:] != self.shape):
            raise UsageError(
                f"{examples.describe_row(rows[0])} has the shape {list(batch.shape[1:])}, but an input has "
                f"{list(self.shape)}."
            )
        if self.vocabulary:
            is_valid = (values >= 0) & (values < self.vocabulary) & (values % 1 == 0)
            requirement = f"tokens below {self.vocabulary}."
        else:
            is_valid = np.abs(values) <= np.finfo(np.float32).max
            requirement = "finite numbers."
            if examples.kind != "columns":
                requirement += " Missing values work in a data frame."
        if not is_valid.all():
            location = examples.describe_row(rows[int(is_valid.all(1).argmin())])
            raise UsageError(f"The input of {location} is not all {requirement}")
        return torch.from_numpy(values.astype(np.int64 if self.vocabulary else np.float32)).reshape(-1, *self.shape)


def fit_array_preprocessor(examples: Examples, probes: list[np.ndarray], vocabulary: int | None) -> ArrayPreprocessor:
    """Return the preprocessor for arrays like `probes`, a sample of the training items.

    Raises:
        UsageError: Rounding to float32 would erase the differences between items.
    """
    shape = probes[0].shape
    if not vocabulary and probes[0].dtype.itemsize >= 4 and probes[0].dtype != np.float32:
        _validate_precision(np.stack([probe.ravel() for probe in probes if probe.shape == shape]), examples)
    return ArrayPreprocessor(shape=shape, vocabulary=vocabulary)


def _validate_precision(values: np.ndarray, examples: Examples) -> None:
    """Raise a UsageError if float32 rounding is large relative to the variation of a column of `values`."""
    values = values.astype(np.float64)
    with np.errstate(over="ignore"):
        errors = np.abs(values - values.astype(np.float32)).max(0)
    spans = np.ptp(values, axis=0)
    is_erased = (errors > _MIN_HARMFUL_ROUNDING_ERROR) & (errors > _MAX_RELATIVE_ROUNDING_ERROR * spans) & (spans > 0)
    if is_erased.any():
        index = int(is_erased.argmax())
        raise UsageError(
            f"In {examples.source}, entry {index} of each item is about {values[0, index]:.6g} and varies by "
            f"{spans[index]:.3g}, which float32 cannot represent. Subtract its mean and scale it, or pass a data frame."
        )
