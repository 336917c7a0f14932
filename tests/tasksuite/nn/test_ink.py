"""The polarity of a drawing is detected from its background."""

import pytest
import torch

from tasksuite.nn.ink import has_light_background, normalize_ink


def draw_square(side, ink, paper):
    image = torch.full((1, 20, 20), paper)
    image[:, 1 : 1 + side, 1 : 1 + side] = ink
    return image


@pytest.mark.parametrize("side", [2, 18])
@pytest.mark.parametrize(("ink", "paper"), [(0.0, 1.0), (1.0, 0.0), (0.05, 0.4), (0.9, 0.7)])
def test_background_is_detected_for_thin_and_bold_ink(side, ink, paper):
    assert has_light_background(draw_square(side, ink, paper)).item() == (paper > ink)


def test_blank_images_normalize_to_black():
    assert not normalize_ink(torch.stack([torch.zeros(1, 4, 4), torch.ones(1, 4, 4)])).any()
