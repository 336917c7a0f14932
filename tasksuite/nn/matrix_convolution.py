"""3 x 3 convolutions with padding 1 as matrix products, for the shapes at which these beat torch's CPU kernel.

Each function takes `x` of shape `item in_channel height width` and `weight` of shape `out_channel in_channel 3 3`,
and returns a tensor of shape `item out_channel height width`.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

# The interpolation points of Winograd's algorithm for each tile size, besides infinity. In float32, the relative
# error of a convolution is 1e-6 with tiles of 4, and 2e-6 with tiles of 5.
_INTERPOLATION_POINTS = {4: (0.0, 1.0, -1.0, 2.0, -0.5), 5: (0.0, 1.0, -1.0, 0.5, -0.5, 2.0)}


def convolve_with_im2col(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve by multiplying the matrix of all 3 x 3 patches by the filters. It suits inputs with few channels."""
    height, width = x.shape[-2:]
    padded = functional.pad(x, (1, 1, 1, 1))
    shifts = [padded[..., row : row + height, column : column + width] for row in range(3) for column in range(3)]
    patches = rearrange(shifts, "shift item c h w -> (c shift) (item h w)")
    output = patches.T @ weight.flatten(1).T.contiguous()
    return rearrange(output, "(item h w) c -> item c h w", h=height, w=width)


class _WinogradTransforms(NamedTuple):
    input: np.ndarray  # For one spatial axis, including its padding and its division into tiles.
    filter: np.ndarray  # For both axes of the kernel.
    output: np.ndarray  # For one spatial axis, including the concatenation of the tiles.


@cache
def _create_winograd_transforms(axis_length: int, tile_size: int) -> _WinogradTransforms:
    def create_vandermonde_matrix(term_count: int) -> np.ndarray:
        finite_rows = np.vander(_INTERPOLATION_POINTS[tile_size], term_count, increasing=True)
        infinity_row = np.eye(term_count)[-1]
        return np.vstack([finite_rows, infinity_row])

    window_size = tile_size + 2
    tile_starts = range(0, axis_length, tile_size)
    input_windows = np.stack([np.eye(window_size, axis_length, start - 1) for start in tile_starts], 1)
    output_windows = np.stack([np.eye(tile_size, axis_length, start) for start in tile_starts], 1)
    interpolation = np.linalg.inv(create_vandermonde_matrix(window_size))
    return _WinogradTransforms(
        input=np.tensordot(interpolation.T, input_windows, 1).reshape(-1, axis_length),
        filter=np.kron(create_vandermonde_matrix(3), create_vandermonde_matrix(3)),
        output=np.tensordot(create_vandermonde_matrix(tile_size), output_windows, 1).reshape(-1, axis_length).T,
    )


def _apply_matrix(matrix: np.ndarray, batch: Tensor) -> Tensor:
    """Return `matrix @ batch[i]` for each `i`."""
    left = torch.tensor(matrix.tolist(), dtype=batch.dtype, device=batch.device)
    return torch.bmm(left.expand(len(batch), -1, -1), batch)


def convolve_with_winograd(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve by Winograd's algorithm (Lavin and Gray 2016).

    A 4 x 4 output tile takes 36 multiplications instead of 144, and a 5 x 5 tile takes 49 instead of 225.
    """
    item_count, channel_count, height, width = x.shape

    def count_multiplications(tile_size: int) -> int:
        return math.ceil(height / tile_size) * math.ceil(width / tile_size) * (tile_size + 2) ** 2

    tile_size = min(_INTERPOLATION_POINTS, key=count_multiplications)
    window_size = tile_size + 2
    vertical = _create_winograd_transforms(height, tile_size)
    horizontal = _create_winograd_transforms(width, tile_size)
    tile_row_count = len(vertical.input) // window_size
    tile_column_count = len(horizontal.input) // window_size

    # `u` and `v` index the interpolation points of the two axes, and `row` and `column` index the tiles.
    tiles = _apply_matrix(horizontal.input, rearrange(x, "item c h w -> h w (item c)"))
    tiles = _apply_matrix(vertical.input, rearrange(tiles, "h (v column) rest -> v h (column rest)", v=window_size))
    tiles = rearrange(tiles, "v (u row) (rest c) -> (v u) (row rest) c", u=window_size, c=channel_count)
    filters = _apply_matrix(vertical.filter, rearrange(weight, "out c h w -> 1 (w h) (c out)"))
    tiles = torch.bmm(tiles, filters.reshape(window_size**2, channel_count, -1))
    tiles = rearrange(tiles, "(v u) (row rest) c -> v (u row) (rest c)", u=window_size, row=tile_row_count)
    tiles = _apply_matrix(vertical.output, tiles)
    tiles = rearrange(tiles, "v h (column rest) -> h (v column) rest", column=tile_column_count)
    return rearrange(_apply_matrix(horizontal.output, tiles), "h w (item c) -> item c h w", item=item_count)


def _select_taps(axis_length: int, stride: int) -> tuple[slice, np.ndarray]:
    """Return the kernel taps that touch a pixel along one axis, and their selections, of shape `tap output input`."""
    selections = np.stack([np.eye(axis_length, k=shift)[::stride] for shift in (-1, 0, 1)])
    first, last = np.flatnonzero(selections.any((1, 2)))[[0, -1]].tolist()
    taps = slice(first, last + 1)
    return taps, selections[taps]


def convolve_with_selection(x: Tensor, weight: Tensor, stride: tuple[int, ...] = (1, 1)) -> Tensor:
    """Convolve by gathering the patches with a 0/1 selection matrix.

    It suits inputs of a few pixels, on which torch's kernel spends most of its time on filter reordering and padding.
    """
    height, width = x.shape[-2:]
    row_taps, row_selections = _select_taps(height, stride[0])
    column_taps, column_selections = _select_taps(width, stride[1])
    selection = np.einsum("rhy,swx->hwrsyx", row_selections, column_selections).reshape(-1, height * width)
    filters = rearrange(weight[:, :, row_taps, column_taps], "out c h w -> out (h w c)").T
    # A small product is fastest with the output channels last. For a large one, the copy costs more than it saves.
    if x.shape[1] < 128:
        filters = filters.contiguous()
    patches = _apply_matrix(selection, rearrange(x, "item c h w -> item (h w) c")).reshape(-1, len(filters))
    output_height = row_selections.shape[1]
    output_width = column_selections.shape[1]
    return rearrange(patches @ filters, "(item h w) c -> item c h w", h=output_height, w=output_width)
