import pytest
import torch
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.protocol.learner_capabilities import get_preprocessor


@pytest.fixture(scope="module")
def learner():
    return ts.learner("protonet", ts.family("glyphs"), {"backbone": "strokes", "turns": True}).eval()


@pytest.fixture(scope="module")
def preprocessed_images(learner):
    """A small L, a large L elsewhere, a horizontal bar and an empty image."""
    images = torch.zeros(4, 1, 56, 56)
    images[0, 0, 4:20, 4:8] = images[0, 0, 16:20, 4:12] = 1
    images[1, 0, 20:52, 30:38] = images[1, 0, 44:52, 30:46] = 1
    images[2, 0, 9:13, 9:40] = 1
    return get_preprocessor(learner).preprocess(images)


def test_strokes_backbone_ignores_position_and_scale(preprocessed_images):
    small_shape, large_shape, other_shape, empty_image = preprocessed_images
    assert (small_shape - large_shape).abs().mean() < 0.1 * (small_shape - other_shape).abs().mean()
    assert not empty_image.any()


def test_turns_make_distances_invariant_to_rotation(learner, preprocessed_images):
    rotated_images = preprocessed_images.rot90(1, (2, 3))
    assert_close(torch.pdist(learner.embed(rotated_images)), torch.pdist(learner.embed(preprocessed_images)))
