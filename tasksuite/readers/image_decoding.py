"""Decodes images without losing levels, bands or pages.

Pillow handles single 8-bit images. It truncates colour of a higher bit depth to 8 bits and ignores extra bands, so
tifffile and imagecodecs decode those.
"""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

from tasksuite.core.errors import UsageError, validate_unpacked_size
from tasksuite.readers import image_files
from tasksuite.readers.image_files import ImageFile
from tasksuite.readers.image_raster import Raster, concatenate_pages, convert_to_raster, is_deep, split_alpha

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_PNG_BIT_DEPTH_OFFSET = 24
_SGI_SAMPLE_SIZE_OFFSET = 3
_AV1_HIGH_BIT_DEPTH_FLAG = 0x40
# Their further frames are previews, gain maps or the layers of the first, which is the complete image.
_SINGLE_FRAME_FORMATS = ("MPO", "PSD")
# tifffile raises these too for a corrupt header.
_DECODING_ERRORS = (*image_files.READ_ERRORS, ArithmeticError, LookupError, TypeError, struct.error)


@dataclass(frozen=True)
class EncodedImage:
    """The bytes of an image file that is not on disk, such as an upload."""

    name: str
    content: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.name


ImageSource = ImageFile | EncodedImage | Image.Image


@contextmanager
def open_image(source: ImageSource, name: object = None) -> Iterator[Image.Image | Raster]:
    """Open an image, and report decoding errors within the context under its name.

    Args:
        source: A file, its bytes or a Pillow image. It is not modified.
        name: The name for error messages, if not the source's own.

    Yields:
        A Pillow image, possibly not yet decoded or turned upright, if the source is one frame of 8-bit samples.
        Otherwise an upright `Raster`.

    Raises:
        UsageError: The image is damaged, or cannot be read without loss.
    """
    try:
        if isinstance(source, Image.Image):
            yield _open_pillow_image(source)
        else:
            yield _open_content(
                source.content if isinstance(source, EncodedImage) else image_files.read_file_bytes(source)
            )
    except UsageError:
        raise
    except NotImplementedError as error:
        raise UsageError(
            f"{name or source} cannot be read without loss: {error}. Save it as a single PNG or TIFF image, or pass "
            "its values as an array."
        ) from None
    except _DECODING_ERRORS as error:
        raise image_files.create_damage_error(name or source, error) from None


def decode_raster(source: ImageSource) -> Raster:
    """Decode an image with all its levels, bands and pages, turned upright.

    Args:
        source: A file, its bytes or a Pillow image.

    Returns:
        The stored values, with a palette expanded, and the alpha if any pixel is not opaque.

    Raises:
        UsageError: The image is damaged, or cannot be read without loss.
    """
    with open_image(source) as image:
        return image if isinstance(image, Raster) else convert_to_raster(ImageOps.exif_transpose(image))


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation in the header. PNG's own `getexif` would decode the pixels."""
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _open_pillow_image(image: Image.Image) -> Image.Image | Raster:
    """Return a copy of a user's Pillow image, decoded again from its file if that preserves more of its data."""
    # An image that was never loaded is unmodified, so its file can supply the bits and bands that Pillow would drop.
    is_unloaded = bool(getattr(image, "tile", None))
    is_entire_file = (is_unloaded or vars(image).get("is_animated")) and image.tell() == 0
    filename = getattr(image, "filename", "")
    stream = getattr(image, "fp", None)
    if is_entire_file and filename and Path(filename).is_file():
        return _open_content(Path(filename).read_bytes())
    if is_entire_file and isinstance(stream, BytesIO):
        return _open_content(stream.getvalue())
    return convert_to_raster(ImageOps.exif_transpose(image)) if is_deep(image) else image.copy()


def _open_content(content: bytes) -> Image.Image | Raster:
    """Open the bytes of an image file without loss.

    One frame of 8-bit samples is returned as a Pillow image. High-bit-depth or multi-frame data become a `Raster`.
    """
    if content.startswith(_TIFF_SIGNATURES):
        from tasksuite.readers.image_tiff import decode_tiff

        return decode_tiff(content) or image_files.open_with_pillow(content)
    try:
        image = image_files.open_with_pillow(content)
    except Image.UnidentifiedImageError:
        if not content.startswith(_JPEG_SIGNATURE):
            raise
        import imagecodecs

        return Raster(np.atleast_3d(imagecodecs.jpeg8_decode(content)))  # Pillow rejects 12-bit JPEG.

    frame_count = 1 if image.format in _SINGLE_FRAME_FORMATS else getattr(image, "n_frames", 1)
    values = _decode_deep_values(image, content)
    if values is not None and frame_count > 1:
        raise NotImplementedError(f"the image has {frame_count} frames of more than 8 bits")
    if values is not None:
        return _split_deep_alpha(np.atleast_3d(values), image).apply_orientation(get_orientation(image))
    if frame_count == 1 and not is_deep(image):
        return image
    validate_unpacked_size(4 * frame_count * image.width * image.height)
    frames = [convert_to_raster(frame) for frame in ImageSequence.Iterator(image)]
    return concatenate_pages(frames).apply_orientation(get_orientation(image))


def _decode_deep_values(image: Image.Image, content: bytes) -> np.ndarray | None:
    """Return the stored values if Pillow would truncate or rescale them, and otherwise `None`."""
    if image.format == "PPM" and image.mode == "RGB":
        return _decode_deep_ppm(image, content)
    if image.format == "FITS":
        return _decode_fits(image, content)
    if image.format == "SGI" and content[_SGI_SAMPLE_SIZE_OFFSET] > 1:
        raise NotImplementedError("16-bit SGI is unsupported")
    is_deep_png = image.format == "PNG" and content[_PNG_BIT_DEPTH_OFFSET] > 8
    is_deep_avif = image.format == "AVIF" and content[content.find(b"av1C") + 6] & _AV1_HIGH_BIT_DEPTH_FLAG
    if not (is_deep_png or is_deep_avif or image.format == "JPEG2000"):
        return None
    import imagecodecs

    decoders = {"PNG": imagecodecs.png_decode, "AVIF": imagecodecs.avif_decode, "JPEG2000": imagecodecs.jpeg2k_decode}
    values = decoders[str(image.format)](content)
    return None if values.dtype == np.uint8 else values


def _decode_deep_ppm(image: Image.Image, content: bytes) -> np.ndarray | None:
    """Return the unscaled uint16 values of an RGB PPM image whose maximum value exceeds 255, and otherwise None."""
    codec, _, offset, arguments = image.tile[0]  # type: ignore[attr-defined]
    if codec == "raw" or arguments[-1] <= 255:  # The last decoder argument is the header's maximum value.
        return None
    value_count = 3 * image.width * image.height
    if codec == "ppm_plain":
        values = np.array(content[offset:].split()[:value_count], np.uint16)
    else:
        values = np.frombuffer(content, ">u2", value_count, offset).astype(np.uint16)
    return values.reshape(image.height, image.width, 3)


def _decode_fits(image: Image.Image, content: bytes) -> np.ndarray | None:
    """Return the values of a 16-bit FITS image as signed integers, or None for any other bit depth.

    Pillow reads those values as unsigned. It also reads only the first plane of a cube, so a cube raises
    NotImplementedError.
    """
    header = content[: image.tile[0].offset]  # type: ignore[attr-defined]
    if any(int(length) > 1 for length in re.findall(rb"NAXIS[3-9] *= *(\d+)", header)):
        raise NotImplementedError("it is a FITS cube, an image of which Pillow decodes only the first plane")
    return np.asarray(image).astype(np.int16) if image.mode.startswith("I;16") else None


def _split_deep_alpha(values: np.ndarray, image: Image.Image) -> Raster:
    """Return a raster of high-bit-depth `values`, whose last channel is alpha if there are 2 or 4 channels."""
    if values.shape[2] not in (2, 4):
        return Raster(values)
    # Only PNG always uses all 16 bits.
    bit_depth = 16 if image.format == "PNG" else max(8, int(values.max()).bit_length())
    return split_alpha(values, 2**bit_depth - 1)
