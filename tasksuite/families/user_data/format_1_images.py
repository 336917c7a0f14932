"""The legacy 8-bit image decoding of runs and predictors in storage format 1, whose predictions depend on it."""

import numpy as np
from PIL import Image, ImageOps

from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.array_items import convert_item, get_item_name, view_as_image
from tasksuite.families.user_data.examples import Examples
from tasksuite.readers import image_files
from tasksuite.readers.image_conversion import WHITE, Fit, composite_image, quantize_values, resize_image
from tasksuite.readers.image_decoding import EncodedImage
from tasksuite.readers.image_files import ImageFile


def read_format_1_image(examples: Examples, row: int, shape: tuple[int, int, int], fit: Fit, ink: bool) -> np.ndarray:
    """Decode one item with the legacy 8-bit conversion, to an array of shape `channel height width`.

    The result is uint8, or float32 for an array that needs no conversion. If `ink` is True, an image with a light
    background is inverted.

    Raises:
        UsageError: The item is damaged, or is not an image.
    """
    item = examples.inputs[row]
    if isinstance(item, ImageFile | EncodedImage):
        content = item.content if isinstance(item, EncodedImage) else image_files.read_file_bytes(item)
        name = get_item_name(examples, row, item)
        return image_files.apply_to_image(name, content, lambda image: _convert_image(image, shape, fit, ink))
    if isinstance(item, Image.Image):
        return _convert_image(item.copy(), shape, fit, ink)
    array = convert_item(item, examples, row)
    values = view_as_image(array.astype(np.float32) / np.float32(255 if array.dtype == np.uint8 else 1))
    if values is None or values.min() < 0 or values.max() > 1:
        raise UsageError(f"{examples.describe_row(row)} is not an image of bytes, or of values from 0 to 1.")
    if values.shape == (*shape[1:], shape[0]) and not ink:
        return values.transpose(2, 0, 1)
    return _convert_image(Image.fromarray(quantize_values(values).squeeze()), shape, fit, ink)


def _convert_image(image: Image.Image, shape: tuple[int, int, int], fit: Fit, ink: bool) -> np.ndarray:
    """Convert a Pillow image to uint8 of `shape`, as storage format 1 did. `ink` inverts a light background."""
    channel_count, height, width = shape
    image.draft(None, (2 * max(height, width),) * 2)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image))
        if image.mode == "F" and values.max() <= 1:
            values = (values * 255).round()
        elif image.mode.startswith("I;16") or values.max() > 255:
            values = values // 256
        image = Image.fromarray(values.clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = composite_image(image, WHITE)
    image = image.convert("RGB").convert("L" if channel_count == 1 else "RGB")
    pixels = np.atleast_3d(np.asarray(resize_image(image, (width, height), fit))).transpose(2, 0, 1)
    return 255 - pixels if ink and np.median(pixels) > 127 else pixels
