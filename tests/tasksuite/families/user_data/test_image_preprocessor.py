import shutil

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from PIL import Image

import tasksuite as ts
from tasksuite.families.user_data.examples import Examples
from tasksuite.families.user_data.image_preprocessor import ImagePreprocessor
from tasksuite.families.user_data.preprocessors import to_format_1
from tasksuite.readers.image_decoding import EncodedImage

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def write_images(directory, images, suffix="tif", **options):
    """Write each array to `directory`/NAME.suffix, where NAME may include directories."""
    for name, values in images.items():
        path = directory / f"{name}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if suffix == "tif":
            tifffile.imwrite(path, values, **options)
        else:
            path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))
    return directory


def read_split(family, split="all"):
    pool = family.pool(split)
    return pool.take(torch.arange(len(pool.items))).numpy()


def preprocess_item(preprocessor, item):
    return preprocessor.create_items(Examples("the images", "arrays", [item], str)).read([0])[0].numpy()


def draw_icon(colour, row=4):
    icon = np.zeros((16, 16, 4), np.uint8)
    icon[row : row + 3, 2:14] = (*colour, 255)
    return icon


@pytest.mark.slow
@pytest.mark.parametrize(
    ("low", "high", "dtype", "suffix"),
    [
        (0, 1023, "uint16", "png"),
        (0, 4095, "uint16", "tif"),
        (0, 255, "uint16", "png"),
        (30000, 30255, "uint16", "png"),
        (-1000, 3080, "int16", "tif"),
        (0, 255_000_000, "uint32", "tif"),
        (280, 320, "float32", "tif"),
        (0, 1e-6, "float32", "tif"),
        (1e9, 1e9 + 1, "float64", "tif"),
    ],
)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_deep_image_spans_0_to_1_with_all_its_levels(tmp_path, low, high, dtype, suffix, channel_count):
    values = np.dstack([low + (high - low) * RAMP] * channel_count).squeeze()
    values = (values.round() if "int" in dtype else values).astype(dtype)
    options = {"photometric": "rgb"} if channel_count == 3 else {}
    (image,) = read_split(ts.family(write_images(tmp_path, {"a/0": values}, suffix, **options)))
    np.testing.assert_allclose(image, np.stack([RAMP] * 3), atol=0.005)
    assert len(np.unique(image)) > 250


def test_training_split_sets_one_scale_and_test_values_are_not_clipped(tmp_path):
    images = {"train/a/0": 100 + RAMP, "train/b/0": 101 + RAMP, "val/c/0": 100.5 + RAMP, "test/d/0": 103 + RAMP}
    family = ts.family(write_images(tmp_path, images))
    np.testing.assert_allclose(read_split(family, "train")[:, 0], [RAMP / 2, (1 + RAMP) / 2], atol=1e-6)
    np.testing.assert_allclose(read_split(family, "test")[0, 0], (3 + RAMP) / 2, atol=1e-6)
    assert "from 100 to 102" in family.notes("test")[-1]


@pytest.mark.slow
def test_every_training_image_counts_for_the_range(tmp_path):
    images = {f"a/{index:03}": (200 * RAMP + index).astype(np.uint16) for index in range(100)}
    images["a/001"] = (4095 * RAMP).astype(np.uint16)
    assert read_split(ts.family(write_images(tmp_path, images))).max() == 1


@pytest.mark.slow
@pytest.mark.parametrize("container", ["zip", "table", "paths", "pillow"])
def test_every_container_gives_the_same_pixels(tmp_path, container):
    rgb = np.dstack([4095 * RAMP] * 3).astype(np.uint16)
    root = write_images(tmp_path / "scans", {"a/0": rgb, "b/0": rgb // 2}, "png")
    paths = sorted(root.rglob("*.png"))
    if container == "zip":
        family = ts.family(shutil.make_archive(root, "zip", root))
    elif container == "table":
        family = ts.family(pd.DataFrame({"path": list(map(str, paths)), "kind": ["a", "b"]}), file="path", label="kind")
    elif container == "paths":
        family = ts.family((paths, ["a", "b"]))
    else:
        with Image.open(paths[0]) as first, Image.open(paths[1]) as second:
            assert np.array_equal(read_split(ts.family(([first, second], ["a", "b"]))), read_split(ts.family(root)))
        return
    assert np.array_equal(read_split(family), read_split(ts.family(root)))


def test_8_bit_files_are_stored_as_bytes(write_classes):
    assert ts.family(write_classes(names="a")).pool("all").items.read([0]).dtype == torch.uint8


@pytest.mark.slow
@pytest.mark.parametrize("band_count", [2, 4, 7])
@pytest.mark.parametrize(("high", "dtype"), [(255, "uint8"), (4095, "uint16")])
def test_bands_become_channels(tmp_path, band_count, high, dtype):
    values = np.random.default_rng(0).integers(high + 1, size=(16, 16, band_count), dtype=dtype)
    (image,) = read_split(ts.family(write_images(tmp_path, {"a/0": values})))
    np.testing.assert_allclose(image, values.transpose(2, 0, 1) / high, atol=1e-6)


def test_file_with_extra_frames_among_photographs_is_refused_by_name(write_classes):
    root = write_classes(names="a")
    Image.new("RGB", (16, 16), "red").save(root / "a/clip.gif", append_images=[Image.new("RGB", (16, 16), "blue")])
    with pytest.raises(ts.UsageError, match=r"clip\.gif has 6 channels"):
        read_split(ts.family(root))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(
    ("colours", "background"),
    [
        ([(0, 0, 0), (255, 0, 0)], 255),
        ([(255, 255, 255), (255, 0, 0)], 0),
        ([(255, 255, 255), (0, 0, 0), (0, 0, 255)], 128),
        ([(255, 255, 255), (0, 0, 0), (128, 128, 128)], 64),
    ],
)
def test_one_background_keeps_every_shape_visible(tmp_path, colours, background, suffix):
    icons = {f"a/{index}": draw_icon(colour) for index, colour in enumerate(colours)}
    pixels = (255 * read_split(ts.family(write_images(tmp_path, icons, suffix)))).round()
    assert (pixels[:, :, 0, 0] == background).all()
    assert pixels[:, :, 5, 5].tolist() == list(map(list, colours))


def test_query_that_matches_the_fitted_background_stays_visible():
    image = preprocess_item(
        ImagePreprocessor(shape=(3, 16, 16), background=255), Image.fromarray(draw_icon((255,) * 3))
    )
    assert (image[0, 0, 0], image[0, 5, 5]) == (0, 1)


@pytest.mark.parametrize("shade", [0, 255])
def test_transparent_drawing_becomes_light_ink(shade):
    icon = draw_icon((shade,) * 3)
    image = preprocess_item(ImagePreprocessor(shape=(1, 16, 16), ink=True), Image.fromarray(icon))
    assert np.array_equal(image[0], icon[..., 3] / 255)


@pytest.mark.parametrize(("size", "expected"), [((30, 40), (30, 30)), ((300, 20), (20, 300)), ((3000, 1), (16, 1024))])
def test_default_size_keeps_the_long_axis_of_wide_images(write_classes, size, expected):
    assert ts.family(write_classes(names="a", images=1, size=size)).spec.inputs.shape == (3, *expected)


def test_default_fit_keeps_the_ends_of_a_portrait(tmp_path):
    portrait = np.zeros((32, 16), np.uint8)
    portrait[:4] = 255
    (image,) = read_split(ts.family(write_images(tmp_path, {"a/0": portrait}, "png")))
    assert image[0, 0].min() > 0.9


def test_image_of_unknown_scale_is_refused_by_name():
    upload = EncodedImage("scan.png", imagecodecs.png_encode((1000 * RAMP).astype(np.uint16)))
    with pytest.raises(ts.UsageError, match=r"scan\.png .* from 0 to 1000"):
        preprocess_item(ImagePreprocessor(shape=(3, 16, 16)), upload)


@pytest.mark.slow
@pytest.mark.parametrize("training_family", [None, "glyphs"])
def test_saved_predictor_keeps_the_scale_of_its_support(tmp_path, training_family):
    def create_scan(brightness):
        return (brightness * (draw_icon((0, 0, 0))[..., 3] > 0)).astype(np.uint16)

    support = write_images(tmp_path / "support", {"dim/0": create_scan(900), "bright/0": create_scan(3600)})
    queries = write_images(tmp_path / "queries", {"0": create_scan(1000)})
    subject = ts.train(training_family, "protonet", steps=1) if training_family else "nearest"
    ts.adapt(subject, support).save(tmp_path / "saved.safetensors")
    assert ts.load_predictor(tmp_path / "saved.safetensors").predict(queries)[0].prediction == "dim"


def test_format_1_decoding_truncates_and_composites_on_white():
    preprocessor = to_format_1(ImagePreprocessor(shape=(3, 16, 16), fit="crop"))
    deep = (4095 * RAMP).astype(np.uint16)
    np.testing.assert_allclose(preprocess_item(preprocessor, Image.fromarray(deep))[0], (deep // 256) / 255, atol=1e-6)
    assert preprocess_item(preprocessor, Image.fromarray(draw_icon((255,) * 3))).min() == 1


@pytest.mark.parametrize(
    ("fourth_band", "dtype"), [(255 * (RAMP > 0.5), "uint8"), (2 + 253 * RAMP, "float32")], ids=["mask", "float"]
)
def test_measured_band_that_is_declared_as_alpha_is_kept(tmp_path, fourth_band, dtype):
    values = np.dstack([255 * RAMP.T] * 3 + [fourth_band]).astype(dtype)
    (image,) = read_split(ts.family(write_images(tmp_path, {"a/0": values}, photometric="rgb")))
    np.testing.assert_allclose(image, values.transpose(2, 0, 1) / 255, atol=1e-6)


def test_four_band_array_is_refused_by_an_rgb_preprocessor():
    with pytest.raises(ts.UsageError, match="has 4 channels"):
        preprocess_item(ImagePreprocessor(shape=(3, 16, 16)), np.stack([RAMP] * 4))
