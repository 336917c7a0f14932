import numpy as np
import pytest
import torch

import tasksuite as ts

LABELS = np.arange(60) // 3


def create_arrays(shape, low, high, dtype):
    return np.random.default_rng(0).uniform(low, high, (len(LABELS), *shape)).astype(dtype)


def read_items(inputs, **options):
    """Return the learner's inputs in their original order."""
    family = ts.family(inputs, label=[f"{label:02}" for label in LABELS], **options)
    return family.pool("all").take(torch.arange(len(LABELS))).numpy()


@pytest.mark.slow
@pytest.mark.parametrize("container", [np.asarray, list, torch.from_numpy])
@pytest.mark.parametrize(
    ("shape", "low", "high", "dtype"),
    [
        pytest.param((4, 16, 16), 0, 1, "float32", id="four bands"),
        pytest.param((1, 20, 1200), 0, 1, "float32", id="wide spectrogram"),
        pytest.param((1, 20, 20), 0, 1e-4, "float32", id="faint spectrogram"),
        pytest.param((20, 30), 0, 1, "float32", id="no channel axis"),
        pytest.param((3, 2, 400), 0, 1, "float32", id="multichannel signal"),
        pytest.param((3, 400), 0, 256, "uint8", id="8-bit signal"),
        pytest.param((40, 17, 3), -2, 2, "float32", id="skeleton"),
        pytest.param((40, 8, 3), 0, 1, "float32", id="normalized skeleton"),
        pytest.param((16, 16, 16), 0, 256, "uint8", id="volume"),
        pytest.param((1, 8, 8, 8), 0, 1, "float32", id="volume with a channel"),
        pytest.param((30, 30), 0, 10, "uint8", id="grid"),
        pytest.param((16, 16, 3), 0, 4096, "uint16", id="uint16"),
        pytest.param((16, 16, 4), 0, 2, "int64", id="one-hot grid"),
    ],
)
def test_array_keeps_its_axes_and_values(shape, low, high, dtype, container):
    inputs = create_arrays(shape, low, high, dtype)
    assert np.array_equal(read_items(container(inputs)), inputs)


@pytest.mark.slow
@pytest.mark.parametrize("container", [np.asarray, list])
def test_one_item_outside_the_unit_range_prevents_the_image_reading(container):
    for row in range(0, 60, 7):
        inputs = create_arrays((16, 16, 3), 0, 1, "float32")
        inputs[row, 0, 0, 0] = 50
        assert np.array_equal(read_items(container(inputs)), inputs)


@pytest.mark.parametrize("channel_count", [1, 3, 4])
@pytest.mark.parametrize(("high", "dtype"), [(255, "uint8"), (1, "float32")])
def test_image_array_keeps_every_channel(channel_count, high, dtype):
    inputs = create_arrays((16, 20, channel_count), 0, high, dtype)
    np.testing.assert_allclose(read_items(inputs), inputs.transpose(0, 3, 1, 2) / high, atol=1e-6)


def test_opaque_rgba_array_is_rgb():
    inputs = create_arrays((16, 16, 4), 0, 255, "uint8")
    inputs[..., 3] = 255
    np.testing.assert_allclose(read_items(inputs), inputs[..., :3].transpose(0, 3, 1, 2) / 255, atol=1e-6)


def test_image_size_declares_that_arrays_are_images():
    inputs = create_arrays((16, 16), 0, 4096, "uint16")
    np.testing.assert_allclose(read_items(inputs, image_size=16), inputs[:, None] / 4095, atol=1e-6)


def test_possible_images_that_keep_their_axes_are_reported():
    assert "keep their axes" in ts.family((create_arrays((16, 16, 3), -2, 2, "float32"), LABELS)).notes("all")[-1]


def test_spectrograms_are_not_augmented():
    inputs = create_arrays((1, 16, 16), 0, 1, "float32")
    batch = torch.from_numpy(inputs)[None]
    assert torch.equal(ts.family((inputs, LABELS)).augment_items(batch, ts.Stream.of("augment", 0)), batch)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (create_arrays((4, 4), 0, 1, "complex64"), "is complex"),
        (np.ma.masked_greater(create_arrays((4, 4), 0, 1, "float32"), 0.9), "not all finite"),
        (create_arrays((4,), 1.7e9, 1.7e9 + 60, "int64"), "float32 cannot represent"),
        (create_arrays((4,), 0, 1e6, "datetime64[s]"), "not all finite"),
    ],
)
def test_values_that_float32_would_lose_are_refused(inputs, message):
    with pytest.raises(ts.UsageError, match=message):
        read_items(inputs)


def test_standardized_query_is_refused_by_a_predictor_of_unit_images():
    predictor = ts.adapt("nearest", (create_arrays((3, 16, 16), 0, 1, "float32"), LABELS))
    with pytest.raises(ts.UsageError, match="Convert it to their scale"):
        predictor.predict(create_arrays((3, 16, 16), -2, 2, "float32"))


def test_editing_any_item_of_a_list_changes_the_content_checksum():
    inputs = list(create_arrays((4, 4), 0, 1, "float32"))
    checksums = {ts.family((inputs, LABELS)).metadata.content}
    for row in range(5):
        inputs[row] = inputs[row] + 1
        checksums.add(ts.family((inputs, LABELS)).metadata.content)
    assert len(checksums) == 6
