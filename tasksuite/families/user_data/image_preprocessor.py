"""The preprocessor of images, which gives every image of a data set one scale, background and shape."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Literal

import numpy as np
import torch
from gymnasium.spaces import Box
from PIL import Image, ImageOps
from pydantic import BaseModel, Field
from torch import Tensor

from tasksuite.core.blob_cache import BlobCache
from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.array_items import create_kind_error, get_item_name, hash_items, open_item
from tasksuite.families.user_data.examples import Examples
from tasksuite.families.user_data.format_1_images import read_format_1_image
from tasksuite.families.user_data.input_scale import InputScale
from tasksuite.nn.ink import normalize_ink
from tasksuite.readers import image_conversion
from tasksuite.readers.image_conversion import BLACK, UNIT_RANGE, WHITE, Fit, ValueRange
from tasksuite.readers.image_files import compute_cache_key, hash_file_identity, hash_listing, map_images
from tasksuite.readers.image_raster import Raster, convert_to_raster, is_alpha_implausible, split_alpha
from tasksuite.readers.image_statistics import get_sample_type
from tasksuite.sampling.pools import LazyItems, to_float

DEFAULT_FIT: Fit = "squeeze"
# The fields that follow from the data, and that format 1 lacks. Checksums of the options leave them out.
FITTED_FIELDS = frozenset({"integer_range", "float_range", "background", "format_1_decoding", "input_scale"})
_MAX_EXCESS = 64  # An image may exceed the fitted range by this many times its span before its unit is deemed wrong.
_MAX_RGB_EXCESS = 0.5  # The same for RGB arrays from 0 to 1, where a larger excess means that they were standardized.
_MIN_16_BIT_MAXIMUM = 2**12  # Lower values in a 16-bit file may be those of a 10- or 12-bit sensor.
_MAX_HIDDEN_INK_FRACTION = 0.99  # If white would hide more of a drawing's strokes, its background is black.


class _ConversionError(Exception):
    """An image does not match the preprocessor. The message continues a sentence that starts with its name."""


@cache
def _get_unit_box(shape: tuple[int, ...]) -> Box:
    """Return the space of images of `shape` with values from 0 to 1."""
    return Box(0.0, 1.0, shape)  # A Box stores its bounds as whole images.


class ImagePreprocessor(BaseModel):
    """Converts images to `shape`, with the training range mapped onto 0 to 1. Values beyond it are not clipped."""

    kind: Literal["pictures"] = "pictures"
    shape: tuple[int, int, int]  # channel height width
    fit: Fit = DEFAULT_FIT
    ink: bool = False  # Whether drawings on a light background are inverted.
    integer_range: ValueRange | None = None  # Of integer images other than uint8.
    float_range: ValueRange | None = None
    background: int | None = None  # The grey level behind transparent pixels.
    format_1_decoding: bool = False  # Whether to use the legacy 8-bit decoder of storage format 1.
    # The magnitude of images with more than 8 bits. It is not in the repr, which is the key of the pixel cache.
    input_scale: InputScale | None = Field(default=None, repr=False)

    @property
    def space(self) -> Box:
        return _get_unit_box(self.shape)

    @property
    def is_deep(self) -> bool:
        """Whether the images have a high bit depth: more than the 8 bits per sample that uint8 holds."""
        return self.integer_range is not None or self.float_range is not None

    def create_items(self, examples: Examples) -> LazyItems:
        """Return every example's image, of shape `item channel height width`, decoded on demand.

        Files of 8 bits stay uint8, and all else is float32.

        Raises:
            UsageError: The inputs are not images.
        """
        rows = torch.arange(len(examples))
        if examples.kind == "files":
            return LazyItems(
                partial(self._read_files, examples),
                rows,
                f"{self._describe_settings()} {hash_listing(examples.inputs)}",
            )
        if examples.kind != "arrays":
            raise create_kind_error("images", examples)
        return LazyItems(
            partial(self._read_items, examples), rows, f"{self._describe_settings()} {hash_items(examples)}"
        )

    def _describe_settings(self) -> str:
        """Return the settings as text for a pool's checksum. Stored runs hold checksums of exactly this text."""
        description = f"kind={self.kind!r} shape={self.shape} fit={self.fit!r} ink={self.ink}"
        if self.integer_range is None and self.float_range in (None, UNIT_RANGE) and self.background in (None, WHITE):
            return description
        return f"{description} {self.integer_range} {self.float_range} {self.background}"

    def _read_files(self, examples: Examples, rows: list[int]) -> Tensor:
        """Return the images of the files at `rows`, converted to `shape`, through a disk cache of decoded pixels."""
        files = [examples.inputs[row] for row in rows]
        file_rows = dict(zip(files, rows, strict=True))

        def decode_uncached(indices: list[int]) -> Iterator[bytes]:
            return map_images(
                lambda file: self._read_item(examples, file_rows[file], self.is_deep).tobytes(),
                [files[index] for index in indices],
            )

        entries = BlobCache(f"pixels-{compute_cache_key([self])}").fetch(
            list(map(hash_file_identity, files)), decode_uncached
        )
        dtype = torch.float32 if self.is_deep else torch.uint8
        return self._invert_light_backgrounds(
            torch.frombuffer(bytearray().join(entries), dtype=dtype).view(-1, *self.shape)
        )

    def _read_items(self, examples: Examples, rows: list[int]) -> Tensor:
        images = np.empty((len(rows), *self.shape), np.float32)
        for index, row in enumerate(rows):
            images[index] = self._read_item(examples, row, as_float=True)
        return self._invert_light_backgrounds(torch.from_numpy(images))

    def _invert_light_backgrounds(self, images: Tensor) -> Tensor:
        """For line drawings (`ink`), invert the images with a light background, so that strokes are light on dark.

        The legacy decoder, which `format_1_decoding` selects, has already inverted them.
        """
        return normalize_ink(to_float(images)) if self.ink and not self.format_1_decoding else images

    def _read_item(self, examples: Examples, row: int, as_float: bool) -> np.ndarray:
        if self.format_1_decoding:
            pixels = read_format_1_image(examples, row, self.shape, self.fit, self.ink)
        else:
            try:
                with open_item(examples, row, self.shape[0]) as image:
                    pixels = self._convert_raster(image) if isinstance(image, Raster) else self._convert_image(image)
            except _ConversionError as error:
                raise UsageError(f"{get_item_name(examples, row, examples.inputs[row])} {error}") from None
        if pixels.dtype == np.uint8:
            return pixels / np.float32(255) if as_float else pixels
        return pixels if as_float else image_conversion.quantize_values(pixels)

    def _convert_image(self, image: Image.Image) -> np.ndarray:
        """Convert an 8-bit Pillow image to `shape`."""
        channel_count, height, width = self.shape
        image.draft(None, (2 * max(height, width),) * 2)  # A large JPEG is then decoded at a fraction of its size.
        ImageOps.exif_transpose(image, in_place=True)
        if channel_count not in (1, 3):
            raster = convert_to_raster(image)
            alpha = np.asarray(image.convert("RGBA"))[..., 3] if image.has_transparency_data else None
            return self._convert_raster(raster._replace(alpha_band=alpha))
        if image.has_transparency_data:
            raster = convert_to_raster(image)
            if image_conversion.has_transparency(raster):
                image = image_conversion.composite_image(image, self._choose_background(raster, (0, 255)))
        image = image.convert("RGB").convert("L") if channel_count == 1 else image.convert("RGB")
        image = image_conversion.resize_image(image, (width, height), self.fit)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def _convert_raster(self, raster: Raster) -> np.ndarray:
        """Convert a raster to `shape`."""
        channel_count, height, width = self.shape
        raster = self._match_channels(raster)
        if raster.values.dtype == np.uint8 and raster.alpha is None and channel_count in (1, 3):
            if raster.values.shape == (height, width, channel_count):
                return raster.values.transpose(2, 0, 1)
            is_grey = raster.values.shape[2] == 1
            return self._convert_image(Image.fromarray(raster.values[..., 0] if is_grey else raster.values))
        value_range = self._get_value_range(raster)
        values = image_conversion.scale_values(raster.values, value_range)
        self._validate_scale(values, raster, value_range)
        if raster.alpha is not None and image_conversion.has_transparency(raster):
            values = image_conversion.composite_values(
                values, raster.alpha, self._choose_background(raster, value_range)
            )
        if channel_count == 1:
            values = image_conversion.convert_to_grey(values)
        return np.broadcast_to(image_conversion.resize_values(values, (width, height), self.fit), self.shape)

    def _match_channels(self, raster: Raster) -> Raster:
        """Resolve whether the last channel is data or alpha, and refuse any channel that would be dropped."""
        expected_count = self.shape[0]
        expects_photo = expected_count in (1, 3)
        if raster.is_array and raster.values.shape[2] == 4 and expects_photo:
            opaque_value = 255 if raster.values.dtype == np.uint8 else 1
            raster = split_alpha(raster.values, opaque_value)._replace(alpha_band=raster.values[..., 3])
        if raster.alpha_band is not None and (not expects_photo or is_alpha_implausible(raster)):
            raster = Raster(np.dstack([raster.values, raster.alpha_band]))
        actual_count = raster.values.shape[2]
        if actual_count == expected_count or {actual_count, expected_count} == {1, 3}:
            return raster
        expected = "grey or RGB" if expects_photo else f"of {expected_count} channels"
        raise _ConversionError(
            f"has {actual_count} channels, counting all bands, pages and frames, but the images here are {expected}. "
            "Save it with the same channels as the others, or remove it."
        )

    def _get_value_range(self, raster: Raster) -> ValueRange:
        """Return the pixel values of `raster` that are mapped to 0 and 1."""
        sample_type = get_sample_type(raster.values)
        if sample_type == "byte":
            return 0, 255
        fitted_range = self.float_range if sample_type == "float" else self.integer_range
        if fitted_range is not None:
            return fitted_range
        minimum = raster.values.min().item()
        maximum = raster.values.max().item()
        if minimum >= 0 and maximum <= 1:
            return UNIT_RANGE
        other_range = self.integer_range or self.float_range  # The same quantity, saved with another dtype.
        if other_range is not None and other_range != UNIT_RANGE:
            return other_range
        if raster.values.dtype == np.uint16 and maximum >= _MIN_16_BIT_MAXIMUM:
            return 0, 2**16 - 1
        raise _ConversionError(
            f"is not an image of bytes, or of values from 0 to 1, as the training or support images are. Its "
            f"{raster.values.dtype} values run from {minimum:g} to {maximum:g}. Convert it to their scale."
        )

    def _validate_scale(self, scaled_values: np.ndarray, raster: Raster, value_range: ValueRange) -> None:
        """Raise `_ConversionError` if `scaled_values` lie far outside 0 to 1, which indicates another unit."""
        is_unit_rgb = value_range == UNIT_RANGE and raster.is_array and self.shape[0] == 3
        max_excess = _MAX_RGB_EXCESS if is_unit_rgb else _MAX_EXCESS
        if scaled_values.min() < -max_excess or scaled_values.max() > 1 + max_excess:
            raise _ConversionError(
                f"has values from {raster.values.min():g} to {raster.values.max():g}, but the training or support "
                f"images have values from {value_range[0]:g} to {value_range[1]:g}. Convert it to their scale."
            )

    def _choose_background(self, raster: Raster, value_range: ValueRange) -> int:
        """Return the grey level to put behind the transparent pixels of `raster`."""
        if self.shape[0] == 1:
            raster = raster._replace(values=image_conversion.convert_to_grey(raster.values))
        hidden_fractions = image_conversion.measure_hidden_fractions(raster, value_range)
        if self.ink:  # A drawing's background must be black, or white, which is then inverted to black.
            return BLACK if hidden_fractions[0] > _MAX_HIDDEN_INK_FRACTION else WHITE
        return image_conversion.choose_background(hidden_fractions, self.background)
