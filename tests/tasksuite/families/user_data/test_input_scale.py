import numpy as np
import pytest
from PIL import Image

import tasksuite as ts

LABELS = np.arange(60) % 15
PIXELS = np.random.default_rng(0).uniform(0.05, 0.95, (60, 16, 16))
STANDARDIZED = (PIXELS - 0.5) / 0.25


def create_images(bit_depth):
    return [Image.fromarray((pixels * (2**bit_depth - 1)).astype(np.uint16)) for pixels in PIXELS]


@pytest.mark.parametrize(
    ("support", "queries", "expected"),
    [
        (create_images(12), create_images(16), "16 times as large"),
        (create_images(16), create_images(12), "16 times smaller"),
        (create_images(16), create_images(14), "4 times smaller"),
        (PIXELS * 255, PIXELS, "255 times smaller"),
        (PIXELS, STANDARDIZED, "have large negative values"),
        (STANDARDIZED, PIXELS, "between 0 and 1"),
    ],
)
def test_saved_predictor_warns_of_queries_on_another_scale(support, queries, expected, tmp_path):
    ts.adapt("nearest", (support, LABELS)).save(tmp_path / "predictor.safetensors")
    (warning,) = ts.load_predictor(tmp_path / "predictor.safetensors").predict(queries).notes
    assert expected in warning


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [create_images(12), PIXELS, STANDARDIZED, STANDARDIZED[:, 0, :2]])
def test_queries_on_the_fitted_scale_have_no_warning(inputs):
    predictor = ts.adapt("nearest", (inputs[:40], LABELS[:40]))
    assert [predictor.predict(inputs[index : index + 1]).notes for index in range(40, 60)] == [()] * 20


def test_evaluation_warns_of_test_data_on_another_scale(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(60, 8))
    run = ts.train(ts.family((vectors, LABELS), queries=2), "protonet", tmp_path / "run", steps=1)
    assert "times as large" not in str(ts.evaluate(run, episodes=2))
    assert "times as large" in str(ts.evaluate(run, ts.family((100 * vectors, LABELS), queries=2), episodes=2))


@pytest.mark.parametrize("support", [PIXELS, STANDARDIZED])
def test_uint8_queries_are_refused_after_scaled_floats(support):
    with pytest.raises(ts.UsageError, match="item 0 has uint8 values up to"):
        ts.predict("nearest", (support, LABELS), (PIXELS * 255).astype(np.uint8))


def test_uint8_queries_match_floats_up_to_255():
    answers = ts.predict("nearest", (PIXELS[:15] * 255, LABELS[:15]), (PIXELS[:15] * 255).astype(np.uint8))
    assert [answer.prediction for answer in answers] == list(map(str, range(15)))
