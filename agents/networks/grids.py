"""The encoder and the head for Karel grids.

The hero is the robot that a program moves. Both networks work in its frame of reference, so the effect of a program
looks the same wherever the hero starts.
"""

from math import isqrt
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tasksuite.agents.networks.encoders import default_encoder
from tasksuite.agents.networks.heads import Head, HeadContext, HeadShape, head_for
from tasksuite.grids import HEADINGS, MAX_MARKERS, MAX_SIDE, OUTSIDE, GridPrediction, Grids, locate_hero

HEADING_COUNT = len(HEADINGS)
_MARKER_LEVELS = MAX_MARKERS + 1
_MAX_OFFSET = MAX_SIDE - 1
# The view is a cross around the hero that narrows along its arms. Its (ahead, right) offsets come first in the order.
_ALL_OFFSETS = torch.cartesian_prod(*[torch.arange(-_MAX_OFFSET, _MAX_OFFSET + 1)] * 2)
_OFFSET_AREAS = (_ALL_OFFSETS.abs() + 1).prod(1)
_OFFSET_ORDER = (_OFFSET_AREAS * 64 + _ALL_OFFSETS.abs().sum(1)).argsort(stable=True)
_VIEW_SIZE = int((_OFFSET_AREAS <= 16).sum())
_VIEW_OFFSETS = _ALL_OFFSETS[_OFFSET_ORDER[:_VIEW_SIZE]].T  # 2 view_cell
_NEAR_CELL_COUNT = 13  # The encoder also reads the marker counts of this many nearest cells.
_CHANGE_BINS = 6  # Each view cell has logits for a change of 1, 2 or more markers, in either direction.
_CONDITION_COUNT = 6  # See `_compute_conditions`.
_IMPOSSIBLE_LOGIT = -1e4


class HeroFrame(NamedTuple):
    """The position and heading of the hero (Karel's robot) in each grid. Every field has the shape `... 1`."""

    row: Tensor
    column: Tensor
    heading: Tensor
    row_step: Tensor  # what a move adds to the row
    column_step: Tensor

    @staticmethod
    def from_grids(grids: Tensor) -> HeroFrame:
        """Return the frames of `grids`, of shape `... 2 row column`."""
        cell, heading = (tensor[..., None] for tensor in locate_hero(grids))
        side = grids.shape[-1]
        row_step = (1 - heading) * (1 - heading % 2)
        column_step = (2 - heading) * (heading % 2)
        return HeroFrame(cell // side, cell % side, heading, row_step, column_step)

    def to_offsets(self, row: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
        """Return how far the cells at `row` and `column` are ahead of the hero, and to its right."""
        row_offset = row - self.row
        column_offset = column - self.column
        ahead = row_offset * self.row_step + column_offset * self.column_step
        right = column_offset * self.row_step - row_offset * self.column_step
        return ahead, right

    def to_cells(self, ahead: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        """Return the row and the column at these offsets from the hero. This is the inverse of `to_offsets`."""
        row = self.row + ahead * self.row_step - right * self.column_step
        column = self.column + ahead * self.column_step + right * self.row_step
        return row, column


def gather_cells(plane: Tensor, row: Tensor, column: Tensor, outside_value: int) -> Tensor:
    """Return the values of `plane` at the coordinates `row` and `column`, or `outside_value` outside the grid.

    `plane` has the shape `... row column`. The coordinates and the result have the shape `... cell`.
    """
    side = plane.shape[-1]
    is_inside = (torch.minimum(row, column) >= 0) & (torch.maximum(row, column) < side)
    return torch.where(is_inside, plane.flatten(-2).gather(-1, (row * side + column) * is_inside), outside_value)


def _to_one_hot(values: Tensor, class_count: int) -> Tensor:
    return values == torch.arange(class_count, device=values.device)


class EgocentricEncoder(nn.Module):
    """Encodes the walls and marker counts of the Karel grid cells around the robot, in its frame of reference."""

    has_safe_kernels = True
    view_offsets: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("view_offsets", _VIEW_OFFSETS.clone(), persistent=False)
        # `loudness` is a learned scale of each feature. Programs mostly test nearby cells, so theirs start largest.
        scales = 6 * 0.5 ** self.view_offsets.abs().sum(0)
        self.loudness = nn.Parameter(torch.cat([scales, scales, scales[:_NEAR_CELL_COUNT].repeat(3) / 2]))

    def forward(self, x: Tensor) -> Tensor:
        """Return scaled indicators of walls and marker counts in the cells around the robot of each grid of `x`."""
        view = gather_cells(x[..., 0, :, :], *HeroFrame.from_grids(x).to_cells(*self.view_offsets), OUTSIDE)
        near_view = view[..., :_NEAR_CELL_COUNT]
        indicators = torch.cat([view < 0, view > 0, near_view > 1, near_view > 2, near_view > 4], -1)
        return (indicators.to(self.loudness.dtype) - 0.5) * self.loudness


def _compute_conditions(cells: Tensor, heading: Tensor) -> Tensor:
    """Return the conditions that a Karel program could test in each grid cell, of shape `... condition cell`.

    The conditions are a wall ahead, to the right, behind and to the left, and at least 1 and 2 markers.
    """
    is_blocked = functional.pad(cells < 0, (1, 1, 1, 1), value=True)
    neighbours = [
        is_blocked[..., 2:, 1:-1],
        is_blocked[..., 1:-1, 2:],
        is_blocked[..., :-2, 1:-1],
        is_blocked[..., 1:-1, :-2],
    ]
    directions = (heading + torch.arange(HEADING_COUNT, device=cells.device)) % HEADING_COUNT
    walls = torch.stack(neighbours, -3).flatten(-2).take_along_dim(directions[..., None], -2)
    return torch.cat([walls, torch.stack([cells > 0, cells > 1], -3).flatten(-2)], -2)


class ChangeHead(Head):
    """Predicts where the hero (Karel's robot) stops, how it turns, and how each cell's marker count changes.

    All cells outside the view share their logits. The conditions that hold in a cell also raise or lower the logit of
    stopping there, which models the exit of a loop.
    """

    shape_options = ()
    view_indices: Tensor  # for each offset, its index in the view, or the view's size if it is outside
    view_offsets: Tensor

    def __init__(self, space: Grids, shape: HeadShape) -> None:
        super().__init__()
        position_count = _VIEW_SIZE + 1
        change_count = 2 * MAX_MARKERS + 1
        self._output_sizes = [
            position_count,
            HEADING_COUNT,
            _CONDITION_COUNT,
            _CHANGE_BINS * position_count,
            change_count,
            1,
        ]
        self.size = 5 * _VIEW_SIZE + HEADING_COUNT + _CONDITION_COUNT + 2 * _MARKER_LEVELS
        self.out = nn.Linear(shape.features, sum(self._output_sizes))
        self.register_buffer("view_indices", _OFFSET_ORDER.argsort().clamp(max=_VIEW_SIZE), persistent=False)
        self.register_buffer("view_offsets", _VIEW_OFFSETS.clone(), persistent=False)

    def extract_carried_inputs(self, x: Tensor) -> Tensor:
        """Return the flattened input grids, which the head needs because it predicts a change to them."""
        return x.flatten(1)

    @staticmethod
    def _get_input_grids(context: HeadContext) -> Tensor:
        assert context.x is not None
        side = isqrt(context.x.shape[-1] // 2)
        return context.x.unflatten(-1, (2, side, -1)).to(torch.int8)

    def encode(self, y: Tensor, context: HeadContext) -> Tensor:
        """Encode the change from each input Karel grid to its output `y` as indicators, relative to the robot."""
        x = self._get_input_grids(context)
        start = HeroFrame.from_grids(x)
        end = HeroFrame.from_grids(y)
        ahead, right = start.to_offsets(end.row, end.column)
        changes = gather_cells((y - x)[..., 0, :, :], *start.to_cells(*self.view_offsets), 0)
        end_cell = (end.row * x.shape[-1] + end.column)[..., None, :]
        indicators = [
            (ahead == self.view_offsets[0]) & (right == self.view_offsets[1]),
            _to_one_hot((end.heading - start.heading) % HEADING_COUNT, HEADING_COUNT),
            _compute_conditions(y[..., 0, :, :], start.heading).take_along_dim(end_cell, -1)[..., 0],
            changes == 1,
            changes == -1,
            changes > 1,
            changes < -1,
            _to_one_hot(changes.amax(-1, keepdim=True), _MARKER_LEVELS),
            _to_one_hot(-changes.amin(-1, keepdim=True), _MARKER_LEVELS),
        ]
        return 4 * torch.cat(indicators, -1).to(self.out.weight.dtype)  # They are sparse, so they are scaled up.

    def forward(self, features: Tensor, context: HeadContext) -> GridPrediction:
        """Return a distribution over the output Karel grid: the robot's final pose, and each cell's marker count.

        The outputs are relative to the robot's pose in the input grid, and are mapped here to absolute cells.
        """
        x = self._get_input_grids(context)
        device = features.device
        frame = HeroFrame.from_grids(x)
        side = x.shape[-1]
        cells = x[..., 0, :, :].flatten(-2)
        cell_indices = torch.arange(side**2, device=device)
        ahead, right = frame.to_offsets(cell_indices // side, cell_indices % side)
        view_indices = self.view_indices[(ahead + _MAX_OFFSET) * (2 * _MAX_OFFSET + 1) + right + _MAX_OFFSET]
        outputs = self.out(features).split(self._output_sizes, -1)
        position_logits, turn_logits, condition_weights, bin_logits, change_logits, emptying_logit = outputs
        distance_penalty = 3 * (ahead.abs() + right.abs()).to(position_logits.dtype).log1p()  # a prior for near cells

        condition_logits = (condition_weights[..., None] * _compute_conditions(x[..., 0, :, :], frame.heading)).sum(-2)
        stop_logits = position_logits.gather(-1, view_indices) + condition_logits - distance_penalty
        turns = (torch.arange(HEADING_COUNT, device=device) - frame.heading) % HEADING_COUNT
        stop_logits = torch.where(cells >= 0, stop_logits, _IMPOSSIBLE_LOGIT)
        hero_logits = turn_logits.gather(-1, turns)[..., None] + stop_logits[..., None, :]

        # An unchanged marker count has the logit 0.
        bin_logits = bin_logits.unflatten(-1, (_CHANGE_BINS, -1)).take_along_dim(view_indices[..., None, :], -1)
        decrease_logits, increase_logits = (bin_logits - distance_penalty[..., None, :] - 4).chunk(2, -2)
        bin_logits = torch.cat([decrease_logits, torch.zeros_like(increase_logits[..., :1, :]), increase_logits], -2)
        change_logits = change_logits * (torch.arange(change_logits.shape[-1], device=device) != MAX_MARKERS)
        marker_counts = torch.arange(_MARKER_LEVELS, dtype=torch.int8, device=device)
        changes = marker_counts[:, None] - cells.clamp(min=0)[..., None, :]  # ... marker_count cell
        marker_logits = bin_logits.gather(-2, (changes.clamp(-3, 3) + 3).long())
        change_indices = (changes + MAX_MARKERS).flatten(-2).long()
        marker_logits = marker_logits + change_logits.gather(-1, change_indices).view_as(marker_logits)
        emptying_logits = functional.pad((emptying_logit * (cells > 0))[..., None, :], (0, 0, 0, MAX_MARKERS))
        return GridPrediction(hero_logits, marker_logits + emptying_logits, cells)


default_encoder.register(Grids, lambda space: EgocentricEncoder())
head_for.register(Grids, ChangeHead)
