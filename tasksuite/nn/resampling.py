"""Pillow's image resampling as tensor operations, which `torch.export` can trace for any image size."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Filter = Literal["bilinear", "bicubic", "lanczos"]
_WEIGHT_DENOMINATOR = 2**22  # Pillow resamples 8-bit images in fixed-point arithmetic with this precision.


class AxisMapping(NamedTuple):
    """How one axis is resampled. The tensors are float64 scalars, so they may depend on a symbolic size.

    Attributes:
        indices: Shape `output`: the index of each output pixel in the resized axis.
        start: The input coordinate at which the resized axis starts.
        step: The number of input pixels per output pixel.
        resized_size: The size of the resized axis.
    """

    indices: Tensor
    start: Tensor
    step: Tensor
    resized_size: Tensor


def convert_size(size: int) -> Tensor:
    """Return `size`, which may be symbolic, as a float64 scalar."""
    return torch.scalar_tensor(size, dtype=torch.float64)


def create_axis_mapping(input_size: int, output_size: int) -> AxisMapping:
    """Return the mapping that stretches all `input_size` pixels to `output_size`."""
    indices = torch.arange(output_size, dtype=torch.float64)
    return AxisMapping(indices, convert_size(0), convert_size(input_size) / output_size, convert_size(output_size))


def _evaluate_filter(filter_name: Filter, distance: Tensor) -> Tensor:
    if filter_name == "bilinear":
        return (1 - distance).clamp(min=0)
    if filter_name == "lanczos":
        return torch.where(distance < 3, distance.sinc() * (distance / 3).sinc(), 0)
    inner_lobe = (1.5 * distance - 2.5) * distance * distance + 1
    outer_lobe = -0.5 * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance < 1, inner_lobe, torch.where(distance < 2, outer_lobe, 0))


def _compute_weights(input_size: int, mapping: AxisMapping, filter_name: Filter) -> Tensor:
    """Return the resampling matrix of one axis, of shape `input output`."""
    centres = mapping.start + (mapping.indices + 0.5) * mapping.step
    positions = torch.arange(input_size, dtype=torch.float64) + 0.5
    distances = (positions[:, None] - centres).abs() / mapping.step.clamp(min=1)
    weights = _evaluate_filter(filter_name, distances)
    return weights / weights.sum(0)


def _resample_8_bit_rows(images: Tensor, weights: Tensor) -> Tensor:
    weights = (weights * _WEIGHT_DENOMINATOR).round() / _WEIGHT_DENOMINATOR
    return (images @ weights + 0.5).floor().clamp(0, 255)


def resample_images(
    images: Tensor, rows: AxisMapping, columns: AxisMapping, filter_name: Filter, is_8_bit: bool
) -> Tensor:
    """Resample images as `PIL.Image.Image.resize` does.

    Args:
        images: Shape `... height width`.
        rows: The mapping of the vertical axis.
        columns: The mapping of the horizontal axis.
        filter_name: The resampling filter.
        is_8_bit: Whether the values are levels from 0 to 255, which are rounded and clipped after each axis.

    Returns:
        float32 values, of shape `... output_height output_width`.
    """
    height, width = images.shape[-2:]
    row_weights = _compute_weights(height, rows, filter_name)
    column_weights = _compute_weights(width, columns, filter_name)
    images = images.double()
    if not is_8_bit:
        return (row_weights.T @ images @ column_weights).float()
    horizontal_first = _resample_8_bit_rows(_resample_8_bit_rows(images, column_weights).mT, row_weights).mT
    vertical_first = _resample_8_bit_rows(_resample_8_bit_rows(images.mT, row_weights).mT, column_weights)
    # The rounding depends on the order of the passes, which Pillow selects by the pixels that each one removes.
    removed_rows = convert_size(height) - rows.resized_size
    removed_columns = convert_size(width) - columns.resized_size
    is_vertical_first = removed_rows > (2 * removed_columns).clamp(min=0)
    return torch.where(is_vertical_first, vertical_first, horizontal_first).float()
