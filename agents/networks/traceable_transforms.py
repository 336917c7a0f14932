"""A pretrained model's image preprocessing without Pillow images, so that `torch.export` can trace it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tasksuite.agents.networks.image_transforms import ImageTransform, Transform
from tasksuite.core.errors import UsageError
from tasksuite.nn.resampling import create_axis_mapping, resample_images


class _PillowResizeMode(TorchFunctionMode):
    """Makes `functional.interpolate` resize images from 0 to 1 as Pillow resizes 8-bit ones."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not functional.interpolate or kwargs["mode"] not in ("bilinear", "bicubic", "lanczos"):
            return func(*args, **kwargs)
        images = args[0]
        rows, columns = map(create_axis_mapping, images.shape[-2:], kwargs["size"], strict=True)
        return resample_images((images * 255).round(), rows, columns, kwargs["mode"], is_8_bit=True) / 255


def _apply_torchvision_transform(transform: Any, images: Tensor) -> Tensor:
    """Apply timm's `Compose` or torchvision's preset, without `normalize`, whose check cannot be traced."""
    from torchvision import transforms

    if isinstance(transform, transforms.Compose):
        for step in transform.transforms:
            images = _normalize_images(images, step) if isinstance(step, transforms.Normalize) else step(images)
        return images
    images = transforms.functional.resize(images, transform.resize_size, transform.interpolation)
    return _normalize_images(transforms.functional.center_crop(images, transform.crop_size), transform)


def _normalize_images(images: Tensor, transform: Any) -> Tensor:
    mean = torch.as_tensor(transform.mean).view(-1, 1, 1)
    std = torch.as_tensor(transform.std).view(-1, 1, 1)
    return (images - mean) / std


def _transform_images(transform: Transform, images: Tensor, is_8_bit: bool) -> Tensor:
    """Apply `transform` to `images`, from 0 to 1. If `is_8_bit`, reproduce its result for Pillow images."""
    if isinstance(transform, partial):  # It is from `wrap_image_processor`.
        processor, options = transform.args
        if not hasattr(processor, "val_transforms"):  # Hugging Face's processors convert a Pillow image to uint8.
            levels = (images * 255).round().to(torch.uint8) if is_8_bit else images * 255
            return processor(images=list(levels), return_tensors="pt", **options)["pixel_values"]
        transform = processor.val_transforms
    if not is_8_bit:
        return _apply_torchvision_transform(transform, images)
    with _PillowResizeMode():
        return _apply_torchvision_transform(transform, images)


def _apply_image_transform(transform: ImageTransform, x: Tensor) -> Tensor:
    library_transform, images = transform.select_transform(x)
    levels = (images * 255).round().clamp(0, 255)
    pixels = _transform_images(library_transform, levels / 255, is_8_bit=True)
    if transform.version == 1:
        return pixels
    is_8_bit = (levels - images * 255).abs().amax((1, 2, 3), keepdim=True) <= 1e-3
    return torch.where(is_8_bit, pixels, _transform_images(library_transform, images, is_8_bit=False))


def create_traceable_transform(preprocess: Any) -> partial[Tensor]:
    """Return a traceable equivalent of a model's `preprocess`, for images of shape `item channel height width`.

    Raises:
        UsageError: If `preprocess` is a tokenizer.
    """
    if not isinstance(preprocess, ImageTransform):
        raise UsageError(
            "A pretrained text model cannot be exported, because its tokenizer is not a tensor operation. Use "
            "learner.backbone=ngrams, or store the predictor with --save."
        )
    return partial(_apply_image_transform, preprocess)
