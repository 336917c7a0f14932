"""Karel grid worlds, with walls, markers and one agent (the hero), as inputs and as targets."""

from math import isqrt
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tasksuite.core.rng import Stream
from tasksuite.predictions import Categorical
from tasksuite.protocol.metrics import Metric, get_label_metrics
from tasksuite.protocol.targets import Target

MAX_SIDE = 16
MAX_MARKERS = 10  # in one cell
WALL = -1
OUTSIDE = -2  # The value of the padding cells beyond a grid's size.
HEADINGS = ("north", "east", "south", "west")  # North increases the row index, and east the column index.

_LOGITS_PER_CELL = len(HEADINGS) + MAX_MARKERS + 1


class Grids(Target):
    """Grid worlds, as int8 arrays of shape `2 row column`.

    The first plane holds each cell's marker count, or `WALL` or `OUTSIDE`. The second is 0 except at the hero, where it
    is 1 plus the index of its heading. A grid without a hero represents a failed execution. All `Grids` spaces are
    equal, because the networks accept any side length.

    Args:
        side: The number of rows and columns, including padding.
    """

    recipe_section = "grids"

    def __init__(self, side: int = MAX_SIDE) -> None:
        super().__init__((2, side, side), np.int8, _LOGITS_PER_CELL * side**2)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grids)

    def __hash__(self) -> int:
        return hash(Grids)

    def __repr__(self) -> str:
        return "grids"

    def contains(self, x: Any) -> bool:
        """Return whether `x` is a grid with valid marker counts and exactly one robot, which is on an open cell."""
        if not super().contains(x):
            return False
        cells, hero = x
        has_valid_hero = np.count_nonzero(hero) == 1 and 0 < hero.sum() <= len(HEADINGS) and cells[hero > 0][0] >= 0
        return bool(has_valid_hero and cells.min() >= OUTSIDE and cells.max() <= MAX_MARKERS)

    def prediction(self, outputs: Tensor) -> GridPrediction:
        """Split a network's `outputs` into logits of the robot's heading and of the marker count in each cell.

        The grid is taken to have no walls.
        """
        hero_logits, marker_logits = outputs.unflatten(-1, (_LOGITS_PER_CELL, -1)).tensor_split([len(HEADINGS)], -2)
        open_terrain = torch.zeros_like(hero_logits[..., 0, :], dtype=torch.int8)
        return GridPrediction(hero_logits, marker_logits, open_terrain)

    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.prediction(outputs).log_prob(y)

    def point(self, outputs: Tensor) -> Tensor:
        return self.prediction(outputs).point()

    def metrics(self) -> tuple[Metric, ...]:
        return (
            Metric("exact_match", lambda prediction, key: compare_grids(prediction.point(), key.y), True, perfect=1.0),
        )


@get_label_metrics.register
def _get_grid_metrics(space: Grids) -> tuple[Metric, ...]:
    return space.metrics()  # `nll` is omitted, because the output of a synthesized program has no likelihood.


def compare_grids(first_grids: Tensor, second_grids: Tensor) -> Tensor:
    """Return whether grids, of shape `... 2 row column`, have the same robot pose and markers. Walls are ignored."""
    return (first_grids.clamp(min=0) == second_grids.clamp(min=0)).flatten(-3).all(-1)


def locate_hero(grids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row-major cell index and the heading index of the robot (hero), for `... 2 row column` grids."""
    hero_values, cell_indices = grids[..., 1, :, :].flatten(-2).long().max(-1)
    return cell_indices, (hero_values - 1).clamp(min=0)


def assemble_grids(cells: Tensor, hero_cells: Tensor, headings: Tensor) -> Tensor:
    """Build square grids.

    Args:
        cells: The first plane in row-major order, of shape `... cell`.
        hero_cells: The hero's cell index, of shape `...`.
        headings: The hero's heading index, of shape `...`.

    Returns:
        Grids of shape `... 2 row column`.
    """
    cell_count = cells.shape[-1]
    hero_mask = torch.arange(cell_count, device=cells.device) == hero_cells[..., None]
    hero_plane = hero_mask * (headings[..., None] + 1)
    flat_grids = torch.stack([cells.to(torch.int8), hero_plane.to(torch.int8)], -2)
    return flat_grids.unflatten(-1, (isqrt(cell_count), -1))


class GridPrediction(NamedTuple):
    """A distribution over grids with fixed walls, in which the hero and the cells' marker counts are independent.

    Attributes:
        hero_logits: Shape `task item heading cell`, normalized jointly over the last two axes.
        marker_logits: Shape `task item count cell`.
        terrain: Shape `task item cell`. Only its `WALL` and `OUTSIDE` values are used.
    """

    hero_logits: Tensor
    marker_logits: Tensor
    terrain: Tensor

    def log_prob(self, y: Tensor) -> Tensor:
        """Return the log-probability of the grids `y`: of the robot's cell and heading, and of each marker count."""
        hero_cells, headings = locate_hero(y)
        marker_counts = y[..., 0, :, :].flatten(-2).clamp(min=0).long()
        marker_log_probs = self.marker_logits.log_softmax(-2).gather(-2, marker_counts.unsqueeze(-2)).squeeze(-2)
        hero_states = headings * marker_counts.shape[-1] + hero_cells
        hero_log_prob = Categorical(self.hero_logits.flatten(-2)).log_prob(hero_states)
        return hero_log_prob + torch.where(self.terrain >= 0, marker_log_probs, 0).sum(-1)

    def point(self) -> Tensor:
        """Return the most likely grid: the argmax of each marker count, and of the robot's cell and heading."""
        hero_states = self.hero_logits.flatten(-2).argmax(-1)
        cell_count = self.terrain.shape[-1]
        cells = torch.where(self.terrain >= 0, self.marker_logits.max(-2).indices, self.terrain)
        return assemble_grids(cells, hero_states % cell_count, hero_states // cell_count)

    def sample(self, stream: Stream) -> Tensor:
        def add_gumbel_noise(logits: Tensor, stream_name: str) -> Tensor:
            return logits + stream.fork(stream_name).each(logits.shape[2:].numel()).gumbel().view_as(logits)

        hero_logits = add_gumbel_noise(self.hero_logits, "hero")
        marker_logits = add_gumbel_noise(self.marker_logits, "markers")
        return GridPrediction(hero_logits, marker_logits, self.terrain).point()


def planes(grids: Tensor) -> Tensor:
    """Convert grids to the one-hot encoding of the published Karel data set.

    Args:
        grids: Shape `... 2 row column`.

    Returns:
        Booleans of shape `... 16 18 18`. The planes are 4 headings, the walls, the border around the grid, and the
        marker counts from 1 to 10.
    """
    end_padding = MAX_SIDE + 1 - grids.shape[-1]
    padding = (1, end_padding, 1, end_padding)
    cells = functional.pad(grids[..., :1, :, :], padding, value=OUTSIDE)
    hero = functional.pad(grids[..., 1:, :, :], padding)
    inside_mask = cells != OUTSIDE
    dilated_mask = functional.max_pool2d(inside_mask.flatten(0, -3).float(), 3, 1, 1).view_as(inside_mask) > 0
    plane_values = torch.arange(1, MAX_MARKERS + 1, device=grids.device)[:, None, None]
    heading_planes = hero == plane_values[: len(HEADINGS)]
    return torch.cat([heading_planes, cells == WALL, dilated_mask & ~inside_mask, cells == plane_values], -3)


def _decode_one_hot(one_hot_planes: np.ndarray) -> np.ndarray:
    """Return the one-based index of the plane that is set at each cell, or 0 where none is."""
    return np.tensordot(np.arange(1, len(one_hot_planes) + 1), one_hot_planes, 1)


def decode_planes(encoded: np.ndarray) -> np.ndarray:
    """Invert `planes` for one grid: convert an array of shape `16 18 18` to an int8 grid of shape `2 16 16`."""
    border = encoded[5]
    interior = encoded[:, 1:-1, 1:-1]
    cells = _decode_one_hot(interior[6:])
    cells[interior[4] > 0] = WALL
    height = max(0, int(border[:, 0].sum()) - 2)
    width = max(0, int(border[0].sum()) - 2)
    cells[height:] = OUTSIDE
    cells[:, width:] = OUTSIDE
    return np.stack([cells, _decode_one_hot(interior[:4])]).astype(np.int8)
