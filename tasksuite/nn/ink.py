"""Detects whether a drawing is dark on light or light on dark."""

import torch
from torch import Tensor


def has_light_background(images: Tensor) -> Tensor:
    """Return whether each image has dark strokes on a light background.

    The background is the half of the image's own range that covers most of it, with the border weighted as much as the
    whole area. That holds for dim photographs of paper, for bold shapes and for framed drawings.

    Args:
        images: Shape `... channel height width`, with white at 1.

    Returns:
        Booleans, of shape `...`.
    """
    intensity = images.mean(-3)
    minimum = intensity.amin((-2, -1), keepdim=True)
    maximum = intensity.amax((-2, -1), keepdim=True)
    threshold = torch.where(maximum > minimum, (minimum + maximum) / 2, 0.5)
    is_light = (intensity > threshold).float()
    border = torch.cat([is_light[..., 0, :], is_light[..., -1, :], is_light[..., 0], is_light[..., -1]], -1)
    return border.mean(-1) + is_light.mean((-2, -1)) > 1


def normalize_ink(images: Tensor) -> Tensor:
    """Invert the images that have a light background, so that all strokes are light on a dark background.

    Args:
        images: Shape `... channel height width`, with white at 1.

    Returns:
        Images of the same shape.
    """
    return torch.where(has_light_background(images)[..., None, None, None], 1 - images, images)
