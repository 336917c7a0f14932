import numpy as np
import torch
from PIL import Image

from tasksuite.sampling.item_transforms import convert_images


def test_image_conversion_matches_pillow():
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    expected = np.array(Image.fromarray(pixels).convert("L").resize((20, 20), Image.Resampling.BILINEAR)) / 255
    converted = convert_images(torch.tensor(pixels).permute(2, 0, 1)[None] / 255, (1, 20, 20))
    assert np.abs(converted[0, 0].numpy() - expected).max() < 2 / 255
