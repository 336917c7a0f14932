"""The traceable image transforms equal the libraries' own."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.models import ResNet18_Weights

from tasksuite.agents.networks.image_transforms import ImageTransform
from tasksuite.agents.networks.traceable_transforms import create_traceable_transform


@pytest.mark.slow
def test_exported_torchvision_transform_equals_original_for_8_bit_and_float_images():
    preset = ResNet18_Weights.DEFAULT.transforms
    transform = ImageTransform(preset(crop_size=16, resize_size=20), preset(crop_size=16, resize_size=16), 16)
    images = torch.rand(2, 3, 27, 27, generator=torch.Generator().manual_seed(0))
    images[0] = (255 * images[0]).round() / 255

    class Transform(nn.Module):
        def forward(self, x):
            return create_traceable_transform(transform)(x)

    assert_close(torch.export.export(Transform(), (images,)).module()(images), transform(images))
