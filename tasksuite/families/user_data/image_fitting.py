"""Fits an image preprocessor: decides whether arrays are images, and chooses their shape, range and background."""

from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np

from tasksuite.families.user_data.array_items import PROBE_COUNT, is_channels_last, open_item, sample_rows
from tasksuite.families.user_data.examples import Examples
from tasksuite.families.user_data.image_preprocessor import ImagePreprocessor
from tasksuite.readers.image_conversion import UNIT_RANGE, Fit, ValueRange, choose_background, choose_value_range
from tasksuite.readers.image_decoding import ImageSource
from tasksuite.readers.image_statistics import ImageStatistics, measure_file, measure_files, measure_image

MIN_SIDE = 16  # Of the default size. Conv-4 needs as much.
MAX_SIDE = 256
_MAX_LONG_SIDE = 1024
_MAX_SQUEEZE = 2  # Images with a higher aspect ratio get a default size that is not square.
_MIN_BYTE_IMAGE_MAXIMUM = 32  # uint8 arrays with only lower values hold codes or counts.
_MIN_CHANNELS_FIRST_SIDE = 5
_SAMPLED_FILE_COUNT = 1024
_MAX_MEASURED_FILE_COUNT = 20_000
_MAX_LOADED_ITEM_COUNT = 4096
_MAX_LOADED_VALUE_COUNT = 2**24
_JPEG_SUFFIXES = (".jpg", ".jpeg")

Measurements = dict[int, ImageStatistics]  # By row.


def fit_file_preprocessor(examples: Examples, rows: np.ndarray, side: int | None, fit: Fit) -> ImagePreprocessor:
    """Fit a preprocessor to image files.

    Args:
        examples: The data set.
        rows: The training or support rows.
        side: The user's `image_size`, if any.
        fit: How to change an image's aspect ratio.
    """
    measurements = _measure_files(examples, rows)
    probes = [measurements[row] for row in sample_rows(rows) if row in measurements]
    size = (side, side) if side else _choose_size(probes, fit)
    channel_count = _choose_channel_count(list(measurements.values()), min_count=3)
    return ImagePreprocessor(shape=(channel_count, *size), fit=fit, **_fit_intensities(measurements, rows))


def fit_item_preprocessor(
    examples: Examples, rows: np.ndarray, probes: Sequence[Any], side: int | None, fit: Fit
) -> ImagePreprocessor | None:
    """Fit a preprocessor to data in memory, if they are unambiguously images.

    Args:
        examples: The data set.
        rows: The training or support rows.
        probes: The items at `sample_rows(rows)`, as arrays or `ImageSource`.
        side: The user's `image_size`, which declares that arrays of any dtype and range are images.
        fit: How to change an image's aspect ratio.

    Returns:
        The preprocessor, or `None` if the items must keep their axes and values.
    """
    arrays = [probe for probe in probes if not isinstance(probe, ImageSource)]
    has_only_arrays = len(arrays) == len(probes)
    if not all(_has_image_shape(array, is_declared=side is not None) for array in arrays):
        return None
    measurements = _measure_items(examples, rows, has_only_arrays)
    all_statistics = list(measurements.values())
    if has_only_arrays and side is None and not _have_image_values(all_statistics):
        return None
    intensities = _fit_intensities(measurements, rows)
    if has_only_arrays and side is None and intensities["float_range"] is not None:
        intensities["float_range"] = UNIT_RANGE  # Arrays from 0 to 1 keep their values, however faint.
    channel_count = _choose_channel_count(all_statistics, min_count=1 if has_only_arrays else 3)
    if has_only_arrays and channel_count == 4 and all(map(_is_opaque_rgba, arrays)):
        channel_count = 3
    sizes = {(statistics.height, statistics.width) for statistics in all_statistics}
    size = min(sizes)
    is_large_photo = channel_count == 3 and min(size) > MAX_SIDE if has_only_arrays else max(size) > MAX_SIDE
    if side is not None:
        size = side, side
    elif len(sizes) > 1 or is_large_photo:
        size = _choose_size([measurements[row] for row in sample_rows(rows)], fit)
    return ImagePreprocessor(shape=(channel_count, *size), fit=fit, **intensities)


def complete_image_preprocessor(
    preprocessor: ImagePreprocessor, examples: Examples, rows: np.ndarray
) -> ImagePreprocessor:
    """Return `preprocessor` with its unset value ranges and background fitted on the images at `rows`.

    They are unset if the original training images did not need them, as opaque 8-bit images do not.
    """
    if preprocessor.format_1_decoding or examples.kind not in ("files", "arrays"):
        return preprocessor
    if examples.kind == "files":
        measurements = _measure_files(examples, rows)
    elif isinstance(examples.inputs[int(rows[0])], ImageSource):
        measurements = _measure_items(examples, rows, has_only_arrays=False)
    else:  # An array outside 0 to 1 may be standardized, so it has no range of its own.
        return preprocessor
    fitted = _fit_intensities(measurements, rows)
    if {preprocessor.integer_range, preprocessor.float_range} - {None, UNIT_RANGE}:
        fitted = {"background": fitted["background"]}  # One fitted range serves both dtypes.
    missing = {name: value for name, value in fitted.items() if getattr(preprocessor, name) is None}
    return preprocessor.model_copy(update=missing)


def _has_image_shape(array: np.ndarray, is_declared: bool) -> bool:
    """Return whether `array` is shaped like an image. If `is_declared` (by `image_size`), any size is accepted."""
    is_bytes = array.dtype == np.uint8
    if array.ndim == 2:
        return is_declared or (is_bytes and min(array.shape) >= MIN_SIDE)
    if is_channels_last(array.shape):
        return is_declared or is_bytes or min(array.shape[:2]) >= MIN_SIDE
    is_channels_first = array.ndim == 3 and len(array) in (1, 3, 4)
    return is_channels_first and (is_declared or min(array.shape[1:]) >= _MIN_CHANNELS_FIRST_SIDE)


def _have_image_values(all_statistics: list[ImageStatistics]) -> bool:
    """Return whether every array holds floats from 0 to 1, or bytes that are more than a few small codes."""
    byte_maxima = [statistics.maximum for statistics in all_statistics if statistics.sample_type == "byte"]
    if byte_maxima and max(byte_maxima) < _MIN_BYTE_IMAGE_MAXIMUM:
        return False
    return all(
        statistics.sample_type == "float" and statistics.minimum >= 0 and statistics.maximum <= 1
        for statistics in all_statistics
        if statistics.sample_type != "byte"
    )


def _is_opaque_rgba(array: np.ndarray) -> bool:
    opaque_value = 255 if array.dtype == np.uint8 else 1
    return is_channels_last(array.shape, (4,)) and bool((array[..., 3] == opaque_value).all())


def _measure_files(examples: Examples, rows: np.ndarray) -> Measurements:
    """Return pixel statistics of a sample of the files, and of every training file if any has more than 8 bits."""
    files = examples.inputs
    # A JPEG is nearly always opaque and 8-bit, and reading one costs much more than its header.
    candidate_rows = np.flatnonzero([not file.name.lower().endswith(_JPEG_SUFFIXES) for file in files])
    sampled_rows = list(dict.fromkeys(sample_rows(rows) + sample_rows(candidate_rows, _SAMPLED_FILE_COUNT)))

    def measure_with_cache(selected_rows: list[int]) -> Measurements:
        results = zip(selected_rows, measure_files([files[row] for row in selected_rows]), strict=True)
        return {row: statistics for row, statistics in results if statistics is not None}

    measurements: Measurements = {}
    for row in sampled_rows:
        statistics = measure_file(files[row])
        if statistics is None:
            continue
        if not statistics.is_plain:  # Such files must be decoded, so their statistics are worth caching.
            measurements = measure_with_cache(sampled_rows)
            break
        measurements[row] = statistics
    if any(statistics.sample_type != "byte" for statistics in measurements.values()):
        measurements |= measure_with_cache(sample_rows(rows, _MAX_MEASURED_FILE_COUNT))
    return measurements


def _measure_items(examples: Examples, rows: np.ndarray, has_only_arrays: bool) -> Measurements:
    """Return the statistics of a sample of in-memory images, by row.

    For a NumPy array, the sample includes the items with the lowest and the highest value. For any other container, its
    size is bounded.
    """
    inputs = examples.inputs

    def measure_item(row: int) -> ImageStatistics:
        with open_item(examples, row) as image:
            return measure_image(image)

    measurements = {row: measure_item(row) for row in sample_rows(rows)}
    first = next(iter(measurements.values()))
    if has_only_arrays and type(inputs) is np.ndarray and inputs.dtype != object:
        axes = tuple(range(1, inputs.ndim))
        minima = inputs.min(axes)
        maxima = inputs.max(axes)
        extra_rows = {int(minima.argmin()), int(maxima.argmax())}
        extra_rows |= {int(rows[minima[rows].argmin()]), int(rows[maxima[rows].argmax()])}
    else:
        item_count = _MAX_LOADED_VALUE_COUNT // (first.height * first.width * first.channel_count)
        item_count = max(PROBE_COUNT, min(item_count, _MAX_LOADED_ITEM_COUNT))
        extra_rows = set(sample_rows(np.arange(len(examples)), item_count))
    return measurements | {row: measure_item(row) for row in sorted(extra_rows - measurements.keys())}


def _choose_channel_count(all_statistics: list[ImageStatistics], min_count: int) -> int:
    """Return the commonest channel count. Grey and RGB count together, as either converts to the other."""
    alpha_is_data = any(statistics.alpha_is_data for statistics in all_statistics)
    counts = [statistics.channel_count + (alpha_is_data and statistics.has_alpha_band) for statistics in all_statistics]
    frequencies = Counter(3 if count == 1 else count for count in counts)
    commonest_count = max(frequencies, key=frequencies.__getitem__, default=3)
    return min_count if commonest_count == 3 and 3 not in counts else commonest_count


def _choose_size(probes: list[ImageStatistics], fit: Fit) -> tuple[int, int]:
    """Return the default image height and width: a square, unless `fit` would squeeze very elongated images."""
    short_side = max([MIN_SIDE, *(min(probe.height, probe.width) for probe in probes)])
    if fit != "squeeze" or not probes:
        return min(short_side, MAX_SIDE), min(short_side, MAX_SIDE)
    long_side = max(max(probe.height, probe.width) for probe in probes)
    aspect_ratio = median(probe.width / probe.height for probe in probes)
    if 1 / _MAX_SQUEEZE <= aspect_ratio <= _MAX_SQUEEZE:
        side = min(max(short_side, long_side // _MAX_SQUEEZE), MAX_SIDE)
        return side, side
    scale = min(1, MAX_SIDE / (short_side * long_side) ** 0.5)
    short_side = max(MIN_SIDE, round(scale * short_side))
    long_side = min(max(short_side, round(scale * long_side)), _MAX_LONG_SIDE)
    return (short_side, long_side) if aspect_ratio > 1 else (long_side, short_side)


def _fit_intensities(measurements: Measurements, rows: np.ndarray) -> dict[str, Any]:
    """Estimate the value ranges of 16-bit and float images, and the grey level behind transparent pixels."""
    training_rows = set(rows.tolist())
    deep = {row: statistics for row, statistics in measurements.items() if statistics.sample_type != "byte"}
    has_bytes = len(deep) < len(measurements)
    # Other splits supply the range only if no training image has one.
    deep_statistics = [statistics for row, statistics in deep.items() if row in training_rows] or list(deep.values())
    integers = [statistics for statistics in deep_statistics if statistics.sample_type == "integer"]
    floats = [statistics for statistics in deep_statistics if statistics.sample_type == "float"]
    integer_range = _fit_value_range(integers, has_bytes)
    float_range = _fit_value_range(floats, has_bytes or bool(integers))
    if integer_range and float_range and float_range != UNIT_RANGE:  # The same quantity, saved with two dtypes.
        integer_range = float_range = _fit_value_range(deep_statistics, has_bytes)
    hidden_fractions = [
        statistics.hidden_fractions
        for statistics in measurements.values()
        if statistics.hidden_fractions is not None and not statistics.alpha_is_data
    ]
    background = choose_background(np.max(hidden_fractions, 0).tolist()) if hidden_fractions else None
    return {"integer_range": integer_range, "float_range": float_range, "background": background}


def _fit_value_range(all_statistics: list[ImageStatistics], prefer_nominal: bool) -> ValueRange | None:
    """Return the range of pixel values to scale to 0 to 1, from the images' extremes, or None without images."""
    if not all_statistics:
        return None
    minimum = min(statistics.minimum for statistics in all_statistics)
    maximum = max(statistics.maximum for statistics in all_statistics)
    return choose_value_range(minimum, maximum, prefer_nominal)
