"""Reading and embedding a predictor's inputs."""

import numpy as np
import pytest

import tasksuite as ts

LABELS = ["a", "b", "c"]


def create_pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8)


@pytest.mark.parametrize("shape", [(20, 20, 3), (20, 20), (4, 20, 20), (5,), (6, 2)])
def test_array_with_the_shape_of_one_input_is_one_query(shape):
    inputs = create_pixels(*shape)
    assert [answer.prediction for answer in ts.predict("nearest", (inputs, LABELS), inputs[1])] == ["b"]


def test_array_that_may_be_one_rgb_image_or_three_grey_ones_has_a_warning():
    inputs = create_pixels(3, 20, 20)
    (warning,) = ts.predict("nearest", (inputs, LABELS), inputs[1]).notes
    assert "read as 3 grey images" in warning


@pytest.mark.slow
def test_support_beyond_the_memory_limit_is_rejected(monkeypatch):
    monkeypatch.setenv("TASKSUITE_MEMORY", "0.01")
    with pytest.raises(ts.UsageError, match=r"embeddings of the data in memory need about .* Pass fewer examples"):
        ts.adapt("nearest", (np.eye(2000), np.arange(2000) % 2))
