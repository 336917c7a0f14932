"""The preprocessing within an exported program equals that of `predict`."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.families.user_data.image_preprocessor import ImagePreprocessor
from tasksuite.inference.export_inputs import create_program_input
from tasksuite.readers.image_conversion import resize_image, resize_values
from tasksuite.readers.table_schema import TableSchema


def create_image_input(**fields):
    return create_program_input(ImagePreprocessor(**fields), TableSchema())


@pytest.mark.parametrize("fit", ["squeeze", "crop", "pad"])
@pytest.mark.parametrize("size", [(20, 24), (97, 41), (7, 130), (1, 1)])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_8_bit_images_equal_those_of_pillow(fit, size, mode):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    expected = np.atleast_3d(np.array(resize_image(Image.fromarray(pixels).convert(mode), (24, 20), fit)))
    encoded = create_image_input(shape=(len(mode), 20, 24), fit=fit).encode(torch.from_numpy(pixels)[None])
    assert_close(encoded[0], torch.from_numpy(expected).movedim(-1, 0) / 255)


@pytest.mark.parametrize("fit", ["squeeze", "crop", "pad"])
def test_high_bit_depth_images_are_scaled_by_fitted_range(fit):
    values = np.random.default_rng(0).integers(0, 4096, (33, 50, 5)).astype(np.float32)
    program_input = create_image_input(shape=(5, 16, 16), fit=fit, integer_range=(0, 4095))
    expected = resize_values(values / 4095, (16, 16), fit)
    assert_close(program_input.encode(torch.from_numpy(values)[None])[0], torch.from_numpy(expected))


def test_float_images_on_another_scale_are_refused():
    with pytest.raises(RuntimeError, match="from 0 to 1"):
        create_image_input(shape=(3, 16, 16), float_range=(0, 1)).encode(torch.full((1, 16, 16, 3), 255.0))


@pytest.mark.slow
def test_table_is_encoded_as_its_description_says(tmp_path):
    support = pd.DataFrame(
        {
            "weight": ["1 kg", "2 kg", None, "5 kg"],
            "Colour": ["Red", "blue", None, "red"],
            "day": ["2024-01-01", "2024-01-02", "2024-01-05", "2024-01-09"],
            "kind": ["a", "b", "a", "b"],
        }
    )
    predictor = ts.adapt("nearest", support, options={"family.label": "kind"})
    predictor.export(tmp_path / "model.pt2")
    extra_files = {"metadata.json": ""}
    program = torch.export.load(tmp_path / "model.pt2", extra_files=extra_files).module()
    assert json.loads(extra_files["metadata.json"])["input"]["columns"] == [
        {"name": "Colour", "kind": "category", "categories": ["", "blue", "red"]},
        {"name": "day", "kind": "date", "unit": "seconds since 1970-01-01 UTC"},
        {"name": "weight", "kind": "number", "unit": "kg"},
    ]

    queries = pd.DataFrame({"weight": ["3 kg", None, "1 kg"], "Colour": ["RED", "green", None], "day": "2024-01-03"})
    day = 1_704_240_000
    x = torch.tensor([[2, day, 3], [-1, day, torch.nan], [torch.nan, day, 1]], dtype=torch.float64)
    expected = [[answer.probabilities[name] for name in "ab"] for answer in predictor.predict(queries)]
    assert_close(program(x), torch.tensor(expected))
    with pytest.raises(RuntimeError, match="Column 0 must hold category indices from -1 to 2"):
        program(x[:, [2, 1, 0]])
