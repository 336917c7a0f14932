from contextlib import suppress
from io import BytesIO

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

import tasksuite as ts
from tasksuite.readers.image_decoding import EncodedImage, decode_raster

DEEP = np.random.default_rng(0).integers(4096, size=(18, 20, 6), dtype=np.uint16)
BYTES = (DEEP // 16).astype(np.uint8)
RGB = np.ascontiguousarray(DEEP[..., :3])
GREY = np.ascontiguousarray(DEEP[..., 0])


def encode_tiff(values, **options):
    stream = BytesIO()
    tifffile.imwrite(stream, values, **options)
    return stream.getvalue()


def encode_frames(frames, image_format, **options):
    first, *others = map(Image.fromarray, frames)
    stream = BytesIO()
    first.save(stream, image_format, save_all=bool(others), append_images=others, **options)
    return stream.getvalue()


def decode_bytes(content):
    return decode_raster(EncodedImage("scan", content))


ENCODINGS = {
    "grey png": (imagecodecs.png_encode(GREY), GREY),
    "rgb png": (imagecodecs.png_encode(RGB), RGB),
    "jpeg 2000": (imagecodecs.jpeg2k_encode(RGB, level=0, bitspersample=12), RGB),
    "avif": (imagecodecs.avif_encode(RGB, level=100, bitspersample=12), RGB),
    "ppm": (b"P6 20 18 4095\n" + RGB.astype(">u2").tobytes(), RGB),
    "rgb tiff": (encode_tiff(RGB, compression="lzw"), RGB),
    "big-endian tiff": (encode_tiff(GREY, byteorder=">", bigtiff=True), GREY),
    "packed 12-bit tiff": (encode_tiff(GREY, bitspersample=12), GREY),
    "signed tiff": (encode_tiff(GREY.astype(np.int16) - 1000), GREY.astype(np.int16) - 1000),
    "int8 tiff": (encode_tiff(BYTES[..., 0].astype(np.int8)), BYTES[..., 0].astype(np.int8)),
    "float64 rgb tiff": (encode_tiff(RGB / 7, photometric="rgb"), RGB / 7),
    "inverted tiff": (encode_tiff(GREY, photometric="miniswhite"), 65535 - GREY),
    "interleaved bands": (encode_tiff(DEEP, photometric="minisblack", planarconfig="contig"), DEEP),
    "planar bands": (encode_tiff(BYTES.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"), BYTES),
    "bands saved as rows": (encode_tiff(DEEP), DEEP),
    "pages": (encode_tiff(DEEP.transpose(2, 0, 1)), DEEP),
    "imagej stack": (encode_tiff(DEEP.transpose(2, 0, 1), imagej=True, truncate=True), DEEP),
    "animated png": (encode_frames(BYTES.transpose(2, 0, 1), "png"), BYTES),
    "animated webp": (encode_frames([BYTES[..., :3], BYTES[..., 3:]], "webp", lossless=True), BYTES),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_decoded_values_equal_the_stored_ones(encoding):
    content, expected = ENCODINGS[encoding]
    raster = decode_bytes(content)
    assert np.array_equal(raster.values, np.atleast_3d(expected))
    assert raster.alpha is None


def test_12_bit_jpeg_keeps_its_range():
    assert (
        decode_bytes(imagecodecs.jpeg8_encode(np.full((8, 8), 3000, np.uint16), bitspersample=12)).values.max() == 3000
    )


@pytest.mark.parametrize("encoding", ["rgb png", "pages", "animated webp"])
def test_opened_pillow_image_is_read_in_full(encoding, tmp_path):
    content, expected = ENCODINGS[encoding]
    (tmp_path / "scan").write_bytes(content)
    with Image.open(tmp_path / "scan") as image:
        assert np.array_equal(decode_raster(image).values, expected)


def test_thumbnail_page_is_skipped():
    stream = BytesIO()
    with tifffile.TiffWriter(stream) as writer:
        writer.write(GREY)
        writer.write(GREY[::2, ::2], subfiletype=1)
    assert np.array_equal(decode_bytes(stream.getvalue()).values[..., 0], GREY)


def test_preview_frame_of_a_camera_jpeg_is_skipped():
    assert decode_bytes(encode_frames([BYTES[..., :3], BYTES[::2, ::2, :3]], "mpo")).values.shape == (18, 20, 3)


def test_pages_of_different_sizes_are_refused_by_name():
    with pytest.raises(ts.UsageError, match="scan cannot be read without loss: the image's 2 pages"):
        decode_bytes(encode_frames([GREY, GREY[::2]], "tiff"))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_of_a_deep_image_matches_pillow(orientation):
    image = Image.fromarray(GREY)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    content = encode_tiff(GREY, extratags=[(ExifTags.Base.Orientation.value, "H", 1, orientation)])
    assert np.array_equal(decode_bytes(content).values[..., 0], ImageOps.exif_transpose(image))


@pytest.mark.parametrize("missing", [np.nan, np.inf, -9999])
def test_missing_values_become_transparent(missing):
    values = np.array([[missing, 5, 7]], np.float32)
    raster = decode_bytes(encode_tiff(values, extratags=[(42113, "s", 0, "-9999")]))
    assert raster.alpha.tolist() == [[0, 1, 1]]
    assert raster.values.min() == 5


@given(st.sampled_from(sorted(ENCODINGS)), st.floats(0, 1))
def test_truncated_file_raises_only_usage_errors(encoding, fraction):
    content = ENCODINGS[encoding][0]
    with suppress(ts.UsageError):
        decode_bytes(content[: int(fraction * len(content))])


def encode_fits(values):
    axes = {f"NAXIS{number}": length for number, length in enumerate(values.shape[::-1], 1)}
    cards = {"SIMPLE": "T", "BITPIX": 16, "NAXIS": values.ndim} | axes
    header = "".join(f"{key:8}= {value:>20}".ljust(80) for key, value in cards.items()) + "END"
    return header.ljust(2880).encode() + values.astype(">i2").tobytes().ljust(2880, b"\0")


def test_fits_integers_are_signed():
    assert decode_bytes(encode_fits(np.array([[1, -2, 300]]))).values.ravel().tolist() == [1, -2, 300]


def test_fits_cube_is_refused_by_name():
    with pytest.raises(ts.UsageError, match="scan cannot be read without loss: it is a FITS cube"):
        decode_bytes(encode_fits(np.zeros((2, 3, 4))))
