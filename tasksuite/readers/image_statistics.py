"""Measures the properties of images that decide their preprocessing."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image
from pydantic import TypeAdapter

from tasksuite.core.blob_cache import BlobCache
from tasksuite.core.errors import UsageError
from tasksuite.readers.image_conversion import has_transparency, measure_hidden_fractions, measure_value_range
from tasksuite.readers.image_decoding import get_orientation, open_image
from tasksuite.readers.image_files import ImageFile, hash_file_identity, map_images
from tasksuite.readers.image_raster import Raster, convert_to_raster, has_hidden_values, is_alpha_implausible

SampleType = Literal["byte", "integer", "float"]
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


class ImageStatistics(NamedTuple):
    """What fitting a preprocessor needs to know of one image."""

    height: int
    width: int
    channel_count: int = 3  # Without alpha.
    sample_type: SampleType = "byte"
    minimum: float = 0.0
    maximum: float = 255.0
    hidden_fractions: list[float] | None = None  # For each of `BACKGROUNDS`; None if the image is opaque.
    has_alpha_band: bool = False  # Whether it is a TIFF that declares its last band as alpha.
    alpha_is_data: bool = False  # Whether that band looks like a measurement.

    @property
    def is_plain(self) -> bool:
        """Whether the image is opaque, has 8 bits per sample, and is greyscale or RGB.

        Such an image needs no fitted value range or background colour.
        """
        is_opaque = self.hidden_fractions is None and not self.has_alpha_band
        return is_opaque and self.sample_type == "byte" and self.channel_count in (1, 3)


def get_sample_type(values: np.ndarray) -> SampleType:
    """Return the category of the dtype of `values`, which selects the value range that scales them."""
    if values.dtype == np.uint8:
        return "byte"
    return "float" if values.dtype.kind in "fb" else "integer"


def measure_image(image: Image.Image | Raster) -> ImageStatistics:
    """Measure what `open_image` yields. An opaque 8-bit image is not decoded."""
    if isinstance(image, Raster):
        return _measure_raster(image)
    if image.has_transparency_data:
        statistics = _measure_raster(convert_to_raster(image))._replace(channel_count=3)
    else:
        statistics = ImageStatistics(image.height, image.width)
    if get_orientation(image) in _TRANSPOSING_ORIENTATIONS:
        return statistics._replace(height=image.width, width=image.height)
    return statistics


def _measure_raster(raster: Raster) -> ImageStatistics:
    """Return the size, value range and transparency of an image. An alpha band that holds data counts as values."""
    values = raster.values
    alpha_is_data = is_alpha_implausible(raster) or has_hidden_values(raster)
    if alpha_is_data:
        values = np.dstack([values, raster.alpha_band])  # type: ignore[list-item]
    hidden_fractions = None
    if has_transparency(raster):
        hidden_fractions = measure_hidden_fractions(raster, measure_value_range(raster.values))
    return ImageStatistics(
        height=values.shape[0],
        width=values.shape[1],
        channel_count=raster.values.shape[2],
        sample_type=get_sample_type(values),
        minimum=float(values.min()),
        maximum=float(values.max()),
        hidden_fractions=hidden_fractions,
        has_alpha_band=raster.alpha_band is not None,
        alpha_is_data=alpha_is_data,
    )


def measure_file(file: ImageFile) -> ImageStatistics | None:
    """Measure a file, or return `None` if it is unreadable. The error is raised when its pixels are needed."""
    try:
        with open_image(file) as image:
            return measure_image(image)
    except UsageError:
        return None


def measure_files(files: Sequence[ImageFile]) -> list[ImageStatistics | None]:
    """Return `measure_file` of each file, through a cache on disk."""
    adapter = TypeAdapter[ImageStatistics | None](ImageStatistics | None)

    def measure_uncached(indices: list[int]) -> Iterator[bytes]:
        return map(adapter.dump_json, map_images(measure_file, [files[index] for index in indices]))

    entries = BlobCache("image-statistics").fetch(list(map(hash_file_identity, files)), measure_uncached)
    return list(map(adapter.validate_json, entries))
