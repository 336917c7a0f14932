"""Applies a pretrained model's own image preprocessing to a family's tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from tasksuite.core.errors import UsageError

Transform = Callable[[Image.Image | Tensor], Tensor]  # A tensor is float, with white at 1.


@dataclass(frozen=True)
class ImageTransform:
    """Passes each image to a library's transform: as a PIL image if it has 8-bit levels, and otherwise as floats.

    The library's centre crop applies only to a square image that is at least as large as the model's input. It would
    discard a quarter of a thumbnail, or most of an elongated image.
    """

    cropping: Transform
    uncropped: Transform
    crop_size: int  # 0 if the library does not crop
    channel_count: int = 3  # of the model's input
    version: int = 2  # Version 1 rounds every image to 8 bits, and crops elongated ones.

    def __call__(self, x: Tensor, uncropped: bool = False) -> Tensor:
        transform, images = self.select_transform(x, uncropped)
        return torch.stack([transform(self._convert_image(image)) for image in images]).to(x.device)

    def select_transform(self, x: Tensor, uncropped: bool = False) -> tuple[Transform, Tensor]:
        """Return the library's transform for images of the size of `x`, and the images to pass to it, on the CPU."""
        if x.shape[1] > self.channel_count:
            raise UsageError(
                f"This pretrained model takes greyscale images, but the inputs have {x.shape[1]} channels."
            )
        height, width = x.shape[2:]
        is_stretched = self.version > 1 and self.crop_size > 0 and height != width
        is_uncropped = uncropped or is_stretched or min(height, width) < self.crop_size
        transform = self.uncropped if is_uncropped else self.cropping
        images = x.cpu().expand(-1, self.channel_count, -1, -1)
        if is_stretched:
            images = functional.interpolate(images, self.crop_size, mode="bilinear", antialias=True)
        return transform, images

    def _convert_image(self, image: Tensor) -> Image.Image | Tensor:
        """Convert `image`, from 0 to 1, to an 8-bit PIL image. From version 2, keep floats if rounding loses detail."""
        levels = (image * 255).round().clamp(0, 255)
        if self.version > 1 and not torch.allclose(levels, image * 255, rtol=0, atol=1e-3):
            return image.float()
        return Image.fromarray(levels.to(torch.uint8).movedim(0, -1).squeeze(-1).numpy())


def wrap_image_processor(processor: Any) -> ImageTransform:
    """Return the transform of a Hugging Face image processor."""
    crop_size = 0
    uncropped_options: dict[str, Any] = {}
    if getattr(processor, "crop_pct", None) and "shortest_edge" in dict(processor.size):
        crop_size = processor.size["shortest_edge"]
        uncropped_options = {"crop_pct": 1.0}
    elif getattr(processor, "do_center_crop", False):
        crop_size = processor.crop_size["height"]
        uncropped_options = {"size": dict.fromkeys(dict(processor.size), crop_size)}
    cropping = partial(_apply_processor, processor, {})
    return ImageTransform(cropping, partial(_apply_processor, processor, uncropped_options), crop_size)


def _apply_processor(processor: Any, options: dict[str, Any], image: Image.Image | Tensor) -> Tensor:
    if isinstance(image, Tensor) and not hasattr(processor, "val_transforms"):  # A wrapped timm transform has those.
        image = image * 255
    pixels = processor(images=image, return_tensors="pt", **options)["pixel_values"]
    if pixels.ndim != 4:
        raise UsageError(
            f"{type(processor).__name__} returns pixel_values of shape {list(pixels.shape)}, not one image of fixed "
            "size. Choose a checkpoint with a fixed resolution."
        )
    return pixels[0]
