import math

import numpy as np
import pytest
import torch
from PIL import Image

import tasksuite as ts


@pytest.fixture
def object_directory(tmp_path):
    """Twelve objects, each of which is one dot to the right of the image centre."""
    directory = tmp_path / "objects"
    for index in range(12):
        pixels = np.zeros((32, 32), np.uint8)
        pixels[14:18, 22:26] = 255 - index
        (directory / f"dot {index}").mkdir(parents=True)
        Image.fromarray(pixels).save(directory / f"dot {index}/a.png")
    return directory


@pytest.mark.slow
def test_target_is_the_angle_from_a_hidden_reference_per_task(object_directory):
    support = ts.family("pose", objects=str(object_directory)).episodes("test", range(300)).support
    coordinates = torch.arange(32) - 15.5
    intensities = support.x[:, :, 0]
    horizontal_moments = (intensities * coordinates).sum((2, 3))
    vertical_moments = (intensities * -coordinates[:, None]).sum((2, 3))
    dot_angles = torch.complex(horizontal_moments, vertical_moments).angle()
    reference_directions = torch.exp(1j * (dot_angles - support.y[..., 0]))
    assert (reference_directions - reference_directions[:, :1]).abs().max() < 0.03
    assert reference_directions.mean().abs() < 0.15
    assert support.y.abs().max() < math.pi / 2


@pytest.mark.slow
def test_run_loads_after_its_objects_have_moved(object_directory, tmp_path):
    options = {"family.objects": str(object_directory), "train.val_episodes": 2}
    run = ts.train("pose", "cnp", tmp_path / "run", steps=1, options=options)
    object_directory.rename(tmp_path / "renamed")
    assert ts.load(run.path).family.spec == run.family.spec
