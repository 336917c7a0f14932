"""Plots rows of images, whose columns are grouped into titled blocks."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from einops import rearrange
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor, nn

from tasksuite.plotting.palette import ERROR_COLOR

_MAX_ROW_LABEL_COUNT = 40


class ImagePosition(NamedTuple):
    row: int
    block: int
    item: int  # within the block


def plot_image_grid(
    axes: Axes,
    rows: Sequence[Sequence[Tensor]],
    block_titles: Sequence[str],
    row_labels: Sequence[str],
    is_inverted: bool = False,
    error_positions: Iterable[ImagePosition] = (),
) -> int:
    """Plot the images as one mosaic, with an empty column between blocks.

    Args:
        axes: The axes to fill.
        rows: For each row and each block, images with values from 0 to 1, of shape `item channel height width`.
        block_titles: The title of each block.
        row_labels: The label of each row. With many rows, only evenly spaced labels are printed.
        is_inverted: Whether to plot `1 - image`, which makes light strokes dark.
        error_positions: The images to outline.

    Returns:
        The number of columns.
    """
    block_widths = [max(len(row[block]) for row in rows) for block in range(len(block_titles))]
    block_starts = [sum(block_widths[:block]) + block for block in range(len(block_titles))]
    column_count = max(1, block_starts[-1] + block_widths[-1])
    cells = torch.full((len(rows), column_count, *rows[0][0].shape[1:]), torch.nan)
    for row_index, row in enumerate(rows):
        for start, images in zip(block_starts, row, strict=True):
            cells[row_index, start : start + len(images)] = 1 - images if is_inverted else images
    cells = nn.functional.pad(cells, (1, 1, 1, 1), value=torch.nan)
    mosaic = rearrange(cells, "row column channel height width -> (row height) (column width) channel")
    # Matplotlib leaves NaN transparent only in a single-channel image.
    mosaic = mosaic.nan_to_num(1.0) if mosaic.shape[-1] == 3 else mosaic[..., 0]
    axes.imshow(mosaic.numpy(), cmap="gray", vmin=0, vmax=1, extent=(0, column_count, len(rows), 0))
    for position in error_positions:
        corner = (block_starts[position.block] + position.item + 0.04, position.row + 0.04)
        axes.add_patch(Rectangle(corner, 0.92, 0.92, fill=False, color=ERROR_COLOR, lw=2))

    block_centres = [start + width / 2 for start, width in zip(block_starts, block_widths, strict=True)]
    axes.set_xticks(block_centres, block_titles)
    label_stride = 1 + len(rows) // (_MAX_ROW_LABEL_COUNT + 1)
    row_centres = [row_index + 0.5 for row_index in range(0, len(rows), label_stride)]
    axes.set_yticks(row_centres, row_labels[::label_stride], parse_math=False)
    axes.set(frame_on=False)
    axes.tick_params(length=0)
    return column_count
