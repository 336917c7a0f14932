"""Decodes the TIFF files that Pillow truncates or rejects: high bit depths, extra bands and multiple pages."""

from io import BytesIO

import numpy as np
from einops import rearrange
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from tasksuite.core.errors import validate_unpacked_size
from tasksuite.readers.image_raster import Raster, concatenate_pages, mask_missing_values, split_alpha

_PILLOW_BAND_COUNTS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}


def decode_tiff(content: bytes) -> Raster | None:
    """Decode every full-resolution page and band of a TIFF file. Thumbnails and overviews are skipped.

    Args:
        content: The file's bytes.

    Returns:
        The raster, or `None` for a single opaque page of up to 8 bits, which Pillow decodes without loss.

    Raises:
        NotImplementedError: The pages cannot be concatenated, or the colour space is unsupported.
        ValueError: The file is damaged.
    """
    with TiffFile(BytesIO(content)) as tiff:
        all_pages = [page.aspage() for page in tiff.pages]
        if not all_pages:
            raise ValueError("the TIFF file has no pages")
        pages = [page for page in all_pages if not page.is_reduced and not page.is_mask] or all_pages[:1]
        series = tiff.series[0]
        validate_unpacked_size(max(series.nbytes, sum(page.nbytes for page in pages)))
        if series.is_truncated:  # One header describes a whole stack, as ImageJ may write it.
            planes = series.asarray().reshape(-1, pages[0].imagelength, pages[0].imagewidth, pages[0].shaped[-1])
            return mask_missing_values(Raster(rearrange(planes, "page y x band -> y x (page band)")))
        # tifffile writes a `height width band` array as one page per row, unless it has 3 or 4 bands.
        if series.kind == "shaped" and series.axes == "QYX" and series.shape[2] < min(series.shape[:2]):
            return mask_missing_values(Raster(series.asarray()))
        if len(pages) == 1 and pages[0] is all_pages[0] and _is_pillow_compatible(pages[0]):
            return None
        raster = concatenate_pages([_decode_page(page) for page in pages])
        nodata = pages[0].nodata if "GDAL_NODATA" in pages[0].tags else None
        return mask_missing_values(raster, nodata).apply_orientation(pages[0].tags.valueof("Orientation", 1))


def _is_pillow_compatible(page: TiffPage) -> bool:
    has_standard_bands = page.samplesperpixel == _PILLOW_BAND_COUNTS.get(PHOTOMETRIC(page.photometric))
    return page.dtype in (np.uint8, np.bool_) and page.imagedepth == 1 and has_standard_bands


def _decode_page(page: TiffPage) -> Raster:
    """Decode one TIFF page to a raster. An alpha band is split off, and premultiplied colours are divided by it."""
    values = rearrange(page.asarray(squeeze=False), "plane depth y x band -> y x (depth plane band)")
    if values.dtype.kind == "c":
        raise NotImplementedError("the TIFF image holds complex numbers")
    max_value = 1 if values.dtype.kind == "f" else 2**page.bitspersample - 1
    if values.dtype == np.bool_:
        max_value = 255
        values = values * np.uint8(max_value)
    values = _convert_colour_space(page, values, max_value)
    extra_samples = tuple(page.extrasamples)
    if extra_samples not in ((EXTRASAMPLE.UNASSALPHA,), (EXTRASAMPLE.ASSOCALPHA,)):
        return Raster(values)
    raster = split_alpha(values, max_value)
    if extra_samples == (EXTRASAMPLE.UNASSALPHA,):  # Writers declare this by default for any fourth band.
        return raster._replace(alpha_band=values[..., -1])
    if raster.alpha is None:
        return raster
    straight_values = raster.values / np.where(raster.alpha > 0, raster.alpha, 1)[..., None]
    return raster._replace(values=straight_values.clip(max=max_value).astype(values.dtype))


def _convert_colour_space(page: TiffPage, values: np.ndarray, max_value: int) -> np.ndarray:
    """Return `values` as grey or RGB, followed by any extra bands."""
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        return np.dstack([max_value - values[..., :1], values[..., 1:]])
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        colours = (page.colormap.T >> 8).astype(np.uint8)
        return np.dstack([colours[values[..., 0]], values[..., 1:]])
    if page.photometric == PHOTOMETRIC.SEPARATED and values.shape[2] >= 4:
        colours = (max_value - values[..., :3]) * (1 - values[..., 3:4] / max_value)
        return np.dstack([colours.astype(values.dtype), values[..., 4:]])
    is_decoded_as_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    if page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) or is_decoded_as_rgb:
        return values
    raise NotImplementedError(f"the TIFF colour space {PHOTOMETRIC(page.photometric).name} is unsupported")
