"""Hashing, noise and format conversion of single items, for families and wrappers."""

from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from tasksuite.core.rng import Stream

_LUMA_WEIGHTS = torch.tensor([0.299, 0.587, 0.114])  # ITU-R 601, as in Pillow


def hash_items(x: Tensor, batch_ndim: int) -> Tensor:
    """Hash each item by its content, so that it can be identified at any index of a shuffled batch.

    Args:
        x: Items. Floating-point values are rounded to multiples of 1/4096.
        batch_ndim: The number of leading axes that index items.

    Returns:
        Int64 hashes of shape `x.shape[:batch_ndim]`.
    """
    values = x.reshape(*x.shape[:batch_ndim], prod(x.shape[batch_ndim:]))
    integers = (values * 4096).round().long() if values.is_floating_point() else values.long()
    multipliers = Stream.of("digest", torch.arange(integers.shape[-1], device=x.device)).keys
    return (integers * multipliers).sum(-1)


def sample_gaussian(stream: Stream, shape: tuple[int, ...]) -> Tensor:
    """Return standard normal float32 values of shape `shape` for each key of `stream`."""
    return stream.each(prod(shape)).normal().float().reshape(*stream.keys.shape, *shape)


def add_gaussian_noise(x: Tensor, std: float, stream: Stream) -> Tensor:
    """Add noise with standard deviation `std`. `stream` has one key per item, over the leading axes of `x`."""
    return x + std * sample_gaussian(stream, x.shape[stream.keys.ndim :])


def convert_images(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Convert images to another channel count and size, without cropping.

    Args:
        x: Images, of shape `item channel height width`, with 1 or 3 channels.
        shape: The new shape, `(channels, height, width)`. RGB becomes luma, and greyscale is repeated.

    Returns:
        Contiguous images of shape `item *shape`.
    """
    if x.shape[1] == 3 and shape[0] == 1:
        x = (x * _LUMA_WEIGHTS[:, None, None]).sum(1, keepdim=True)
    if x.shape[2:] != shape[1:]:
        x = functional.interpolate(x, shape[1:], mode="bilinear", antialias=True)
    return x.expand(-1, *shape).contiguous()
