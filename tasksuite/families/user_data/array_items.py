"""Reads the items of data in memory as arrays or images."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image

from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.examples import Examples
from tasksuite.readers.image_conversion import render_preview
from tasksuite.readers.image_decoding import ImageSource, open_image
from tasksuite.readers.image_files import compute_cache_key
from tasksuite.readers.image_raster import Raster

PROBE_COUNT = 32
IMAGE_CHANNEL_COUNTS = (1, 3, 4)
_INPUT_DESCRIPTIONS = {"files": "images", "texts": "text", "columns": "a table", "arrays": "arrays"}
_COLUMN_HINTS = {"text": " Name its column in family.text.", "images": " Name a column of paths in family.file."}


def sample_rows(rows: np.ndarray, max_count: int = PROBE_COUNT) -> list[int]:
    """Return up to `max_count` evenly spaced entries of `rows`, including the first and the last."""
    if len(rows) <= max_count:
        return rows.tolist()
    return rows[np.unique(np.linspace(0, len(rows) - 1, max_count).astype(int))].tolist()


def create_kind_error(expected: str, examples: Examples) -> UsageError:
    """Return the error for inputs that are not of the `expected` kind."""
    hint = _COLUMN_HINTS.get(expected, "") if examples.kind == "columns" else ""
    actual = _INPUT_DESCRIPTIONS[examples.kind]
    return UsageError(f"The inputs must be {expected}, but {examples.source} is {actual}.{hint}")


def convert_item(item: object, examples: Examples, row: int) -> np.ndarray:
    """Return an item as a finite, real array with its own axes and dtype.

    Args:
        item: `examples.inputs[row]`.
        examples: The data set, which names the item in errors.
        row: The item's index.

    Raises:
        UsageError: The item is complex, has missing values or is not numeric.
    """
    try:
        array = np.atleast_1d(np.asarray(item))
        if array.dtype.kind in "OUS":
            array = array.astype(np.float64)
    except TypeError, ValueError:
        array = np.array([np.nan])
    if array.dtype.kind == "c":
        raise UsageError(
            f"In {examples.source}, {examples.describe_row(row)} is complex. Pass its magnitude, or its "
            "real and imaginary "
            "parts as channels: np.stack([x.real, x.imag], 1)."
        )
    is_finite = array.dtype.kind in "biu" or (array.dtype.kind == "f" and np.isfinite(array).all())
    if not is_finite or np.ma.is_masked(item):
        raise UsageError(
            f"In {examples.source}, {examples.describe_row(row)} is not all finite numbers. Missing values "
            "and categories "
            "work in a data frame."
        )
    return array


def is_channels_last(shape: tuple[int, ...], channel_counts: tuple[int, ...] = IMAGE_CHANNEL_COUNTS) -> bool:
    """Return whether an array of `shape` is an image with its channels last, and cannot have them first."""
    return len(shape) == 3 and shape[2] in channel_counts and min(shape[:2]) > max(IMAGE_CHANNEL_COUNTS)


def view_as_image(array: np.ndarray, channel_counts: tuple[int, ...] = IMAGE_CHANNEL_COUNTS) -> np.ndarray | None:
    """Return a view of `array` of shape `height width channel`, or `None` if no axis can be its channels."""
    if array.ndim == 2:
        return array[..., None]
    if is_channels_last(array.shape, channel_counts):
        return array
    return array.transpose(1, 2, 0) if array.ndim == 3 and len(array) in channel_counts else None


@contextmanager
def open_item(examples: Examples, row: int, channel_count: int = 3) -> Iterator[Image.Image | Raster]:
    """Open an item as `open_image` does. An array becomes a `Raster`.

    Args:
        examples: Files, or data in memory.
        row: The item's index.
        channel_count: A length that marks a channel axis, besides 1, 3 and 4.

    Raises:
        UsageError: The item is not an image.
    """
    item = examples.inputs[row]
    if isinstance(item, ImageSource):
        with open_image(item, get_item_name(examples, row, item)) as image:
            yield image
        return
    array = convert_item(item, examples, row)
    values = view_as_image(array, (*IMAGE_CHANNEL_COUNTS, channel_count))
    if values is None:
        raise UsageError(
            f"{examples.describe_row(row)} is not an image: its shape {list(array.shape)} has no channel axis."
        )
    yield Raster(values, is_array=True)


def get_item_name(examples: Examples, row: int, item: object) -> object:
    """Return the name of an item for messages: a file's own name, or else its position."""
    has_name = isinstance(item, ImageSource) and not isinstance(item, Image.Image)
    return item if has_name else examples.describe_row(row)


def hash_items(examples: Examples) -> str:
    """Return a hash of the inputs: all of a NumPy array, or `PROBE_COUNT` items of any other container."""
    if type(examples.inputs) is np.ndarray and examples.inputs.dtype != object:
        arrays = [examples.inputs]
    else:
        arrays = [_read_for_hash(examples, row) for row in sample_rows(np.arange(len(examples)))]
    return compute_cache_key([len(examples), *(zlib.crc32(np.ascontiguousarray(array).data) for array in arrays)])


def _read_for_hash(examples: Examples, row: int) -> np.ndarray:
    """Return an item as float32 or integers with channels first. Stored runs hold hashes of exactly this."""
    item = examples.inputs[row]
    if isinstance(item, ImageSource):
        item = render_preview(item)
    array = convert_item(item, examples, row)
    if array.dtype.kind == "f":
        array = array.astype(np.float32)
    return array.transpose(2, 0, 1) if is_channels_last(array.shape) else array
