"""Plots an episode of input and output grids, with its program."""

from textwrap import fill
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from torch import Tensor

from tasksuite.grids import OUTSIDE, WALL, compare_grids
from tasksuite.plotting.palette import ERROR_COLOR, PREDICTION_COLOR, SUPPORT_COLOR
from tasksuite.predictions import Deterministic, Prediction
from tasksuite.protocol.priors import Language
from tasksuite.protocol.runner import Transcript

FIGURE_SIZE = (10.0, 5.0)  # in inches
_MAX_SUPPORT_COLUMNS = 5
_MAX_QUERY_COUNT = 2
_CELL_COLORS = ListedColormap(["#444444", "white", "#f0e442"])  # wall, empty, markers
_HEADING_VECTORS = ((0, 1), (1, 0), (0, -1), (-1, 0))
# The bottom edges of the two rows of grids, as fractions of the height of the axes.
_INPUT_BOTTOM = 0.62
_OUTPUT_BOTTOM = 0.24


class _Column(NamedTuple):
    title: str
    input_grid: Tensor | None
    output_grid: Tensor
    border_color: str | None = None


def plot_grid_episode(
    axes: Axes, transcript: Transcript, prior: object, program: Tensor | None, shows_predictions: bool
) -> None:
    """Plot the input grids of the first round above their outputs, with each prediction beside its target.

    Args:
        axes: The axes to fill.
        transcript: The played episode, of one task.
        prior: The family's `Spec.prior`. If it is a `Language`, programs are printed below the grids.
        program: The task's true program, if it is known.
        shows_predictions: Whether to include the learner's predictions and the program that it found.
    """
    columns = _list_columns(transcript, shows_predictions)
    column_width = 1 / max(len(columns), 6)
    for index, column in enumerate(columns):
        left = (index + 0.06) * column_width
        for bottom, grid in ((_INPUT_BOTTOM, column.input_grid), (_OUTPUT_BOTTOM, column.output_grid)):
            if grid is not None:
                _draw_grid(axes.inset_axes((left, bottom, 0.88 * column_width, 0.32)), grid, column.border_color)
        title_x = (index + 0.5) * column_width
        title_y = (_OUTPUT_BOTTOM if column.input_grid is None else _INPUT_BOTTOM) + 0.335
        axes.text(title_x, title_y, column.title, ha="center", fontsize=8, color=column.border_color or "black")
    axes.text(0, 0.78, "input", rotation=90, ha="right", va="center", fontsize=8)
    axes.text(0, 0.4, "output", rotation=90, ha="right", va="center", fontsize=8)
    caption = _format_programs(prior, program, transcript.predictions[0] if shows_predictions else None)
    axes.text(0, 0.18, caption, family="monospace", fontsize=7.5, va="top", parse_math=False, in_layout=False)
    axes.set_axis_off()


def _list_columns(transcript: Transcript, shows_predictions: bool) -> list[_Column]:
    support, query, key = transcript.rounds[0]
    support_indices = support.mask[0].nonzero()[:, 0]
    columns = [
        _Column(f"support {number} of {len(support_indices)}", support.x[0, index], support.y[0, index])
        for number, index in enumerate(support_indices[:_MAX_SUPPORT_COLUMNS], start=1)
    ]
    predicted_grids = transcript.predictions[0].point()[0]
    for index, predicted_grid in enumerate(predicted_grids[:_MAX_QUERY_COUNT]):
        columns.append(_Column("query", query.x[0, index], key.y[0, index]))
        if not shows_predictions:
            continue
        if compare_grids(predicted_grid, key.y[0, index]):
            columns.append(_Column("prediction: correct", None, predicted_grid, PREDICTION_COLOR))
        else:
            columns.append(_Column("prediction: wrong", None, predicted_grid, ERROR_COLOR))
    return columns


def _format_programs(prior: object, program: Tensor | None, prediction: Prediction | None) -> str:
    if not isinstance(prior, Language):
        return ""
    lines = []
    if program is not None:
        lines.append(f"Program: {prior.text(program)}")
    if isinstance(prediction, Deterministic) and prediction.program.shape[-1]:
        lines.append(f"Found:   {prior.text(prediction.program[0, 0]) or 'none'}")
    return "\n".join(fill(line, 150, subsequent_indent=" " * len("Program: "), max_lines=4) for line in lines)


def _draw_grid(axes: Axes, grid: Tensor, border_color: str | None) -> None:
    """Draw the walls, the marker counts and the robot of one Karel grid, of shape `plane row column`."""
    cells, hero_headings = grid.numpy()
    row_count = int((cells[:, 0] != OUTSIDE).sum())
    column_count = int((cells[0] != OUTSIDE).sum())
    cells = cells[:row_count, :column_count]
    column_edges = np.arange(column_count + 1) - 0.5
    row_edges = np.arange(row_count + 1) - 0.5
    cell_kinds = cells.clip(WALL, 1)
    axes.pcolormesh(
        column_edges, row_edges, cell_kinds, cmap=_CELL_COLORS, vmin=-1, vmax=1, edgecolors="#cccccc", linewidth=0.3
    )
    for row, column in np.argwhere(hero_headings):
        dx, dy = _HEADING_VECTORS[hero_headings[row, column] - 1]
        arrowhead = np.array([(dx, dy), (-dx - dy, dx - dy), (-dx / 2.5, -dy / 2.5), (dy - dx, -dx - dy)])
        vertices = 0.44 * arrowhead + (column, row)
        axes.fill(*vertices.T, facecolor="#56b4e9", edgecolor=SUPPORT_COLOR, linewidth=0.6)
    font_size = 56 / max(row_count, column_count, 5)
    for row, column in np.argwhere(cells > 0):
        axes.text(column, row, str(cells[row, column]), fontsize=font_size, ha="center", va="center_baseline")
    axes.set(aspect="equal", xticks=[], yticks=[], xlabel="" if hero_headings.any() else "no prediction")
    for spine in axes.spines.values():
        spine.set(color=border_color or "black", linewidth=2.5 if border_color else 0.8)
