"""Reduces each example's decoded input to a 64-bit digest, so that equal inputs can be found."""

from collections.abc import Hashable, Iterable, Sequence
from hashlib import sha256
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tasksuite.core.progress import open_progress_bar
from tasksuite.families.user_data.columns import TablePreprocessor, read_column
from tasksuite.families.user_data.examples import Examples
from tasksuite.families.user_data.image_digests import compute_byte_digests, compute_image_digest, compute_pixel_digests
from tasksuite.readers.image_decoding import ImageSource

MAX_EAGER_ITEM_COUNT = 80_000  # More files or `Dataset` items than this are not loaded to build a pool.
MAX_LEVEL_COUNT = 20  # A column with at most this many distinct values is discrete.
_MAX_MAPPED_BYTES = 2**33
_MAX_MATRIX_SIZE = 2**26  # values that are copied from a list or `Dataset` into one matrix
_MIN_IMAGE_SIZE = 256  # values; a smaller array is compared as a row of numbers
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MATRICES: WeakKeyDictionary[Examples, np.ndarray | None] = WeakKeyDictionary()  # so that a `Dataset` is loaded once
_ITEM_DIGESTS: WeakKeyDictionary[Examples, np.ndarray] = WeakKeyDictionary()


class Contents(NamedTuple):
    """The inputs of a data set, in a form that can be compared."""

    digests: np.ndarray  # row; uint64
    # Each numeric column of a table or matrix. None for images and texts, which do not repeat by chance.
    columns: Sequence[np.ndarray] | None = None


def encode_values(values: Iterable[Hashable]) -> np.ndarray:
    """Return an int64 code for each value, numbered from 0 in order of first occurrence."""
    codes: dict[Hashable, int] = {}
    return np.array([codes.setdefault(value, len(codes)) for value in values], dtype=np.int64)


def round_to_float32(values: np.ndarray) -> np.ndarray:
    """Return float64 values that are equal for a number and its float32 copy.

    Magnitudes from 2**24 are not rounded, because distinct timestamps or identifiers would become equal.
    """
    rounded = values.astype(np.float64)
    is_small = np.abs(rounded) < 2**24
    rounded[is_small] = rounded[is_small].astype(np.float32)
    return rounded


def hash_columns(columns: Iterable[np.ndarray], row_count: int) -> np.ndarray:
    """Return a uint64 digest of each row. Floats are compared by value, at float32 precision."""
    from pandas.util import hash_array

    digests = np.zeros(row_count, np.uint64)
    for column in columns:
        if column.dtype.kind == "f":
            column = np.where(np.isnan(column), np.nan, round_to_float32(column) + 0.0)  # One NaN, and no -0.0.
        digests = digests * _HASH_MULTIPLIER + hash_array(column)
    return digests


def is_too_large(examples: Examples) -> bool:
    """Return whether the data set is too large to load every input before the first episode."""
    if isinstance(examples.inputs, np.memmap):
        return examples.inputs.nbytes > _MAX_MAPPED_BYTES
    if examples.kind not in ("files", "arrays") or isinstance(examples.inputs, np.ndarray):
        return False
    if len(examples) <= MAX_EAGER_ITEM_COUNT:
        return False
    first = examples.inputs[0]
    return isinstance(first, ImageSource) or len(examples) * np.size(first) > _MAX_MATRIX_SIZE


def _as_matrix(array: np.ndarray) -> np.ndarray | None:
    """Return `array` with one flattened row per example, or None if it holds images or is not numeric."""
    is_image = array.ndim > 2 and array[0].size >= _MIN_IMAGE_SIZE
    return None if is_image or array.dtype.kind not in "biuf" else array.reshape(len(array), -1)


def read_matrix(examples: Examples) -> np.ndarray | None:
    """Return vector or scalar inputs as one matrix of shape `row column`, or None for any other inputs."""
    if examples.kind != "arrays" or is_too_large(examples):
        return None
    first = examples.inputs[0]
    if isinstance(first, ImageSource) or np.ndim(first) > 1:
        return None
    return _get_matrix(examples)


def _get_matrix(examples: Examples) -> np.ndarray | None:
    """Return the inputs as one cached numeric matrix, or None if they are images, ragged or too large."""
    if examples not in _MATRICES:
        _MATRICES[examples] = _stack_inputs(examples.inputs)
    return _MATRICES[examples]


def _stack_inputs(inputs: Any) -> np.ndarray | None:
    """Return `inputs` as one numeric matrix, or None if they are images, ragged or too large to copy."""
    if isinstance(inputs, np.ndarray):
        return _as_matrix(inputs)
    try:
        first = inputs[0]
        if isinstance(first, ImageSource) or _as_matrix(np.asarray(first)[None]) is None:
            return None
        if len(inputs) * np.size(first) > _MAX_MATRIX_SIZE:
            return None
        return _as_matrix(np.array([inputs[index] for index in range(len(inputs))]))
    except ValueError:  # The shapes differ. The preprocessor names the item.
        return None


def _digest_item(item: Any) -> bytes:
    if isinstance(item, ImageSource):
        return compute_image_digest(item)
    array = np.asarray(item)
    content = array.tobytes() if array.dtype != object else repr(item).encode()
    return sha256(f"{array.shape} {array.dtype}".encode() + content).digest()


def truncate_digests(digests: Iterable[bytes]) -> np.ndarray:
    """Return the first 64 bits of each digest."""
    return np.frombuffer(b"".join(digest[:8] for digest in digests), np.uint64)


def _get_item_digests(examples: Examples) -> np.ndarray:
    """Return a hash of each example's input, for finding duplicates. The result is cached for `examples`."""
    if examples not in _ITEM_DIGESTS:
        digests = []
        with open_progress_bar("Comparing inputs", len(examples)) as progress:
            for index in range(len(examples)):
                digests.append(_digest_item(examples.inputs[index]))
                progress.advance(1)
        _ITEM_DIGESTS[examples] = truncate_digests(digests)
    return _ITEM_DIGESTS[examples]


def _is_identifier(values: np.ndarray, kind: str) -> bool:
    """Return whether a column is a unique row ID, which would make two copies of a row differ."""
    if kind == "number" and not (values % 1 == 0).all():
        return False
    return len(values) > MAX_LEVEL_COUNT and len(set(values.tolist())) == len(values)


def read_contents(examples: Examples, preprocessor: object, decode: bool = True, skip_ids: bool = True) -> Contents:
    """Digest every input.

    Args:
        examples: The data set.
        preprocessor: The fitted preprocessor, which selects the input columns of a table.
        decode: Whether to decode files and load `Dataset` items. If False, files are compared by their bytes, and
            arrays are not compared.
        skip_ids: Whether to omit table columns that number the rows.

    Returns:
        The digests, and the numeric columns if the inputs are rows of numbers.
    """
    inputs = examples.inputs
    if examples.kind == "files":
        return Contents(truncate_digests(compute_pixel_digests(inputs) if decode else compute_byte_digests(inputs)))
    if examples.kind == "texts":
        return Contents(truncate_digests(sha256(text.encode(errors="surrogatepass")).digest() for text in inputs))
    if examples.kind == "columns" and isinstance(preprocessor, TablePreprocessor):
        columns = [(read_column(examples, column.name, column.kind), column.kind) for column in preprocessor.columns]
        compared = [values for values, kind in columns if not (skip_ids and _is_identifier(values, kind))]
        compared = compared or [values for values, _ in columns]
        return Contents(
            hash_columns(compared, len(examples)), [values for values in compared if values.dtype != object]
        )
    if examples.kind != "arrays" or not decode:
        return Contents(np.arange(len(examples), dtype=np.uint64))
    matrix = _get_matrix(examples)
    if matrix is None:
        return Contents(_get_item_digests(examples))
    if matrix.shape[1] >= _MIN_IMAGE_SIZE:  # Hashing rows avoids one strided pass per column.
        return Contents(truncate_digests(_digest_item(row.astype(np.float32)) for row in matrix), list(matrix.T))
    compared = [values for values in matrix.T if not (skip_ids and _is_identifier(values, "number"))] or list(matrix.T)
    return Contents(hash_columns((values.astype(np.float64) for values in compared), len(matrix)), compared)
