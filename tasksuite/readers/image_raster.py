"""Decoded images as arrays, for those that 8-bit grey or RGB cannot represent."""

from typing import NamedTuple

import numpy as np
from PIL import Image

# For each EXIF orientation: whether to mirror left to right, and the number of anticlockwise quarter turns after that.
_ORIENTATIONS = {2: (True, 0), 3: (False, 2), 4: (True, 2), 5: (True, 1), 6: (False, 3), 7: (True, 3), 8: (False, 1)}
_MIN_BINARY_ALPHA_FRACTION = 0.25  # Real transparency is exactly 0 or 1 on at least this much of an image.
_MIN_PEAK_ALPHA = 0.3  # A 10- to 14-bit band in a 16-bit file stays below this.


class Raster(NamedTuple):
    """A decoded image as NumPy arrays, at its original bit depth and with all of its bands and pages."""

    values: np.ndarray  # height width channel, in the stored dtype. Pages and frames are concatenated as channels.
    alpha: np.ndarray | None = None  # height width; float32 from 0 (transparent) to 1. None if the image is opaque.
    alpha_band: np.ndarray | None = None  # height width; a TIFF's declared alpha as stored, which may be data.
    is_array: bool = False  # Whether it came from an array, which does not declare what its channels are.

    def apply_orientation(self, orientation: int) -> Raster:
        """Return the raster turned upright according to an EXIF orientation tag."""
        if orientation not in _ORIENTATIONS:
            return self
        is_mirrored, turn_count = _ORIENTATIONS[orientation]
        step = -1 if is_mirrored else 1
        arrays = [None if array is None else np.rot90(array[:, ::step], turn_count) for array in self[:3]]
        return Raster(*arrays)  # type: ignore[arg-type]


def split_alpha(values: np.ndarray, opaque_value: float) -> Raster:
    """Return a raster whose alpha is the last channel of `values`, which has shape `height width channel`."""
    alpha = values[..., -1].astype(np.float32) / opaque_value
    return Raster(values[..., :-1], alpha.clip(0, 1) if alpha.min() < 1 else None)


def is_alpha_implausible(raster: Raster) -> bool:
    """Return whether the band that is declared as alpha looks like measured data, and not like transparency."""
    band = raster.alpha_band
    if band is None or band.min() == band.max():
        return False
    if band.min() < 0 or (band.dtype.kind == "f" and band.max() > 1):
        return True
    if raster.alpha is None:
        return False
    is_binary = (raster.alpha == 0) | (raster.alpha == 1)
    return bool(raster.alpha.max() < _MIN_PEAK_ALPHA or is_binary.mean() < _MIN_BINARY_ALPHA_FRACTION)


def has_hidden_values(raster: Raster) -> bool:
    """Return whether compositing by `alpha_band` would discard values that vary under fully transparent pixels."""
    if raster.alpha_band is None or raster.alpha is None or not raster.alpha.any():
        return False
    hidden_values = raster.values[raster.alpha == 0]
    return bool((hidden_values != hidden_values[:1]).any())


def mask_missing_values(raster: Raster, nodata: float | None = None) -> Raster:
    """Make the pixels that hold NaN, an infinity or `nodata` transparent.

    Args:
        raster: The decoded image.
        nodata: The file's marker of a missing value, if it declares one.

    Returns:
        A raster with only finite values. A pixel that lacks just some bands stays opaque, with those at the minimum.
    """
    if raster.values.dtype.kind != "f" and nodata is None:
        return raster
    is_missing = ~np.isfinite(raster.values)
    if nodata is not None:
        is_missing |= raster.values == nodata
    if not is_missing.any():
        return raster
    fill_value = 0 if is_missing.all() else raster.values[~is_missing].min()
    alpha = (~is_missing.all(2)).astype(np.float32)
    if raster.alpha is not None:
        alpha *= raster.alpha
    return raster._replace(values=np.where(is_missing, fill_value, raster.values), alpha=alpha)


def is_deep(image: Image.Image) -> bool:
    """Return whether a Pillow image has more than 8 bits per sample."""
    return image.mode.startswith(("I", "F"))


def convert_to_raster(image: Image.Image) -> Raster:
    """Decode the current frame of a Pillow image as grey or RGB, with its alpha."""
    if is_deep(image):
        return mask_missing_values(Raster(np.asarray(image)[..., None]))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        return split_alpha(np.asarray(image.convert(f"{mode}A")), 255)
    return Raster(np.atleast_3d(np.asarray(image.convert(mode))))


def concatenate_pages(pages: list[Raster]) -> Raster:
    """Concatenate pages or frames along the channel axis.

    Raises:
        NotImplementedError: The pages differ in size or dtype.
    """
    if len(pages) == 1:
        return pages[0]
    formats = {(page.values.shape[:2], page.values.dtype) for page in pages}
    if len(formats) > 1:
        raise NotImplementedError(f"the image's {len(pages)} pages or frames differ in size or bit depth")
    if any(page.alpha is not None for page in pages):
        raise NotImplementedError(f"the image has {len(pages)} pages or frames with transparency")
    return Raster(np.concatenate([page.values for page in pages], 2))
