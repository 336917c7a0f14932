"""Converts decoded images to one value range, background, channel count and size."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from tasksuite.readers.image_decoding import ImageSource, open_image
from tasksuite.readers.image_files import ImageFile, map_opened_images
from tasksuite.readers.image_raster import Raster, convert_to_raster, is_deep

Fit = Literal["crop", "pad", "squeeze"]
ValueRange = tuple[float, float]  # The stored values that become 0 and 1.

WHITE = 255
BLACK = 0
BACKGROUNDS = (WHITE, BLACK, 128, 64, 192, 96, 160, 32, 224)  # Grey levels, in order of preference.
UNIT_RANGE = (0.0, 1.0)
_NOMINAL_MAXIMA = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_MIN_NOMINAL_COVERAGE = 0.25  # Values that span less of their nominal range are stretched.
_MIN_CONTRAST = 24 / 255  # A pixel closer than this to the background is hidden.
_NEGLIGIBLE_HIDDEN_FRACTION = 0.02
_MAX_HIDDEN_FRACTION = 0.25  # Above this, an image may use another background than its data set's.
_MAX_MEASURED_PIXELS = 2**14
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R 601, as in Pillow.


def choose_value_range(minimum: float, maximum: float, prefer_nominal: bool = False) -> ValueRange:
    """Return the range to scale by, for images whose values lie between `minimum` and `maximum`.

    Args:
        minimum: The lowest observed value.
        maximum: The highest observed value.
        prefer_nominal: Whether to use a nominal range however little of it is covered, to match 8-bit images.

    Returns:
        The smallest nominal range (0 to 1, or that of 8, 10, 12, 14 or 16 bits) that contains the values, if they cover
        a quarter of it. Otherwise the observed range.
    """
    nominal_maximum = next((bound for bound in _NOMINAL_MAXIMA if minimum >= 0 and maximum <= bound), None)
    is_constant = minimum == maximum
    if nominal_maximum is not None:
        coverage = (maximum - minimum) / nominal_maximum
        if prefer_nominal or is_constant or coverage >= _MIN_NOMINAL_COVERAGE:
            return 0.0, float(nominal_maximum)
    return minimum, minimum + max(1, abs(minimum)) if is_constant else maximum


def measure_value_range(values: np.ndarray) -> ValueRange:
    """Return the range for an image that is scaled independently of any other."""
    if values.dtype == np.uint8:
        return 0.0, 255.0
    return choose_value_range(float(values.min()), float(values.max()))


def scale_values(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Map `value_range` linearly onto 0 to 1 as float32, without clipping."""
    low, high = value_range
    if low == 0 and values.dtype != np.float64:
        return values.astype(np.float32) / np.float32(high)
    return ((values.astype(np.float64) - low) / (high - low)).astype(np.float32)  # An offset needs double precision.


def measure_hidden_fractions(raster: Raster, value_range: ValueRange) -> list[float]:
    """Return, for each of `BACKGROUNDS`, the fraction of the image's visible area that would blend into it."""
    if raster.alpha is None or not raster.alpha.any():
        return [0.0] * len(BACKGROUNDS)
    rows, columns = raster.alpha.nonzero()
    sample = slice(None, None, 1 + len(rows) // _MAX_MEASURED_PIXELS)
    weights = raster.alpha[rows[sample], columns[sample]]
    colours = scale_values(raster.values[rows[sample], columns[sample]], value_range)
    backgrounds = np.array(BACKGROUNDS, np.float32)[:, None] / WHITE
    contrast = np.maximum(colours.max(1) - backgrounds, backgrounds - colours.min(1))
    return ((contrast < _MIN_CONTRAST) @ weights / weights.sum()).tolist()


def choose_background(hidden_fractions: Sequence[float], preferred: int | None = None) -> int:
    """Return the grey level to put behind transparent pixels.

    Args:
        hidden_fractions: As `measure_hidden_fractions` returns them, or their maxima over a data set.
        preferred: The data set's background. It is kept unless it hides much more than another would.

    Returns:
        `preferred`, or else the first of `BACKGROUNDS` that hides about as little as any.
    """
    least_hidden = min(hidden_fractions)
    if preferred is not None and hidden_fractions[BACKGROUNDS.index(preferred)] <= least_hidden + _MAX_HIDDEN_FRACTION:
        return preferred
    limit = least_hidden + _NEGLIGIBLE_HIDDEN_FRACTION
    return next(level for level, fraction in zip(BACKGROUNDS, hidden_fractions, strict=True) if fraction <= limit)


def has_transparency(raster: Raster) -> bool:
    """Return whether to composite the raster. An all-zero alpha over varying colours is an unused channel."""
    if raster.alpha is None:
        return False
    return bool(raster.alpha.any() or (raster.values == raster.values[0, 0]).all())


def composite_values(values: np.ndarray, alpha: np.ndarray, background: int) -> np.ndarray:
    """Alpha-blend scaled `values`, of shape `height width channel`, over the grey level `background`."""
    return values * alpha[..., None] + np.float32(background / WHITE) * (1 - alpha[..., None])


def composite_image(image: Image.Image, background: int) -> Image.Image:
    """Blend an 8-bit image over a grey level."""
    canvas = Image.new("RGBA", image.size, (background, background, background, 255))
    return Image.alpha_composite(canvas, image.convert("RGBA"))


def convert_to_grey(values: np.ndarray) -> np.ndarray:
    """Return the luma of RGB `values`, of shape `height width 1`. Grey values are returned unchanged."""
    return (values @ _LUMA_WEIGHTS)[..., None] if values.shape[2] == 3 else values


def quantize_values(values: np.ndarray) -> np.ndarray:
    """Round scaled values to uint8."""
    return (values * 255).round().clip(0, 255).astype(np.uint8)


def resize_image(image: Image.Image, size: tuple[int, int], fit: Fit) -> Image.Image:
    """Resize an L, RGB or F image to `size` (width, height) with a Lanczos filter. Padding is white."""
    lanczos = Image.Resampling.LANCZOS
    if image.size == size:
        return image
    if fit == "crop":
        return ImageOps.fit(image, size, lanczos)
    if fit == "squeeze":
        return image.resize(size, lanczos)
    scale = min(size[0] / image.width, size[1] / image.height)
    resized = image.resize([max(1, round(side * scale)) for side in image.size], lanczos)
    canvas = Image.new(image.mode, size, 1.0 if image.mode == "F" else "white")
    canvas.paste(resized, ((size[0] - resized.width) // 2, (size[1] - resized.height) // 2))
    return canvas


def resize_values(values: np.ndarray, size: tuple[int, int], fit: Fit) -> np.ndarray:
    """Resize scaled `values` like `resize_image`, from the shape `height width channel` to `channel height width`."""
    bands = values.transpose(2, 0, 1)
    if values.shape[:2] == size[::-1]:
        return bands
    resized = np.stack([np.asarray(resize_image(Image.fromarray(band), size, fit)) for band in bands])
    return resized.clip(min(0, values.min()), max(1, values.max()))  # The Lanczos filter overshoots at edges.


def render_preview(source: ImageSource) -> Image.Image:
    """Render an image as upright 8-bit RGB for display, independently of any other image.

    Args:
        source: A file, its bytes or a Pillow image.

    Returns:
        The image scaled by its own range, on a background that keeps it visible. Extra bands and pages are averaged.

    Raises:
        UsageError: The image is damaged, or cannot be read without loss.
    """
    with open_image(source) as image:
        return convert_to_rgb(image if isinstance(image, Raster) else ImageOps.exif_transpose(image))


def convert_to_rgb(image: Image.Image | Raster) -> Image.Image:
    """Convert an image to 8-bit RGB, scaled by its own range and on a background that keeps it visible."""
    if isinstance(image, Image.Image) and not is_deep(image) and not image.has_transparency_data:
        return image.convert("RGB")
    raster = image if isinstance(image, Raster) else convert_to_raster(image)
    value_range = measure_value_range(raster.values)
    values = scale_values(raster.values, value_range)
    if raster.alpha is not None and has_transparency(raster):
        values = composite_values(
            values, raster.alpha, choose_background(measure_hidden_fractions(raster, value_range))
        )
    if values.shape[2] != 3:
        values = values.mean(2)
    return Image.fromarray(quantize_values(values)).convert("RGB")


def decode_squares(files: Sequence[ImageFile], side: int) -> Iterator[bytes]:
    """Yield the RGB bytes of each of `files`, resized without cropping to the shape `channel side side`."""

    def decode_square(image: Image.Image) -> bytes:
        return np.asarray(resize_image(convert_to_rgb(image), (side, side), "squeeze")).transpose(2, 0, 1).tobytes()

    return map_opened_images(files, decode_square)
