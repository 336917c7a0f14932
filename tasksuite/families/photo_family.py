"""The base class and the training augmentation of the published photograph data sets."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from tasksuite import spaces
from tasksuite.core.rng import Stream
from tasksuite.protocol import Spec
from tasksuite.sampling.pool_family import PoolFamily

MAX_SHIFT = 1 / 8  # as a fraction of the shorter side
MAX_COLOUR_JITTER = 0.3  # The largest relative change of brightness, contrast and saturation.


@dataclass(frozen=True)
class PhotoFamily(PoolFamily):
    """Base class for classification of square RGB photographs. A subclass sets `side` and implements `pool`."""

    side: ClassVar[int]  # pixels

    @property
    def spec(self) -> Spec:
        return Spec(spaces.images(3, self.side), spaces.Choice())

    def augment_items(self, x: Tensor, stream: Stream) -> Tensor:
        return augment_photos(x, stream)


def augment_photos(x: Tensor, stream: Stream) -> Tensor:
    """Apply a random crop with reflection padding, a random horizontal flip and colour jitter to each image.

    Args:
        x: Images with values from 0 to 1, of shape `class item channel height width`. They are not modified.
        stream: One random stream for the entire batch.

    Returns:
        Images of the same shape.
    """
    images = x.flatten(0, 1)
    image_count, channel_count, height, width = images.shape
    margin = int(MAX_SHIFT * min(height, width))
    top, left = stream.fork("shift").each(2).each(image_count).below(2 * margin + 1)[..., None]
    is_flipped = stream.fork("mirror").each(image_count).below(2).bool()[:, None]
    rows = top + torch.arange(height, device=x.device)
    columns = left + torch.arange(width, device=x.device)
    columns = torch.where(is_flipped, columns.flip(1), columns)
    pixel_indices = (rows[:, :, None] * (width + 2 * margin) + columns[:, None]).view(image_count, 1, -1)
    padded = functional.pad(images, (margin,) * 4, mode="reflect")
    images = padded.flatten(2).gather(2, pixel_indices.expand(-1, channel_count, -1))  # item channel pixel

    factors = stream.fork("colour").each(3).each(image_count).uniform(1 - MAX_COLOUR_JITTER, 1 + MAX_COLOUR_JITTER)
    brightness, contrast, saturation = factors.to(x.dtype)[..., None, None]
    images = images.mean(1, keepdim=True).lerp(images, saturation)
    images = images.mean((1, 2), keepdim=True).lerp(images, contrast)
    return images.mul_(brightness).clamp_(0, 1).view(x.shape)
