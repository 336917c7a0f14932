"""Baselines for grid-to-grid tasks that infer no program."""

import torch
from torch import Tensor, nn

from tasksuite.agents.networks.grids import HEADING_COUNT, HeroFrame, gather_cells
from tasksuite.agents.reference.evidence_recorder import EvidenceRecorder
from tasksuite.grids import Grids, assemble_grids
from tasksuite.predictions import Deterministic, Prediction
from tasksuite.protocol import Evidence, Query
from tasksuite.protocol.learner import Requirements


class Copy(EvidenceRecorder):
    """Predicts that the output grid equals the query's input grid."""

    requirements = Requirements("grids", condition=lambda spec: spec.inputs == spec.targets == Grids())

    def predict(self, state: tuple[Evidence, ...], query: Query) -> Prediction:
        return Deterministic.from_targets(query.x)


class CommonChange(Copy):
    """Applies the support's most frequent input-to-output change to the query's grid.

    A change is the displacement of the hero (Karel's robot), its rotation and the changes of markers, all relative to
    the hero. Among the changes that are valid in the query's grid, ties go to the earliest example. If none is valid,
    it copies the input.
    """

    def predict(self, state: tuple[Evidence, ...], query: Query) -> Prediction:
        (support,) = state
        query_grids = query.x[:, :, None]
        # task query item plane row column
        candidates = _apply_changes(support.x[:, None], support.y[:, None], query_grids)
        has_hero = candidates[..., 1, :, :].flatten(-2).any(-1).bool()
        is_valid = support.mask[:, None] & has_hero  # task query item
        candidate_ids = _assign_grid_ids(candidates)
        is_duplicate = candidate_ids[..., None] == candidate_ids[..., None, :]
        vote_counts = (is_duplicate & is_valid[..., None, :]).sum(-1) * is_valid
        # The unchanged grid comes first with no votes, so it wins only if no candidate is valid.
        winner_indices = nn.functional.pad(vote_counts, (1, 0)).argmax(-1)
        candidates = torch.cat([query_grids, candidates], 2)
        winners = candidates.take_along_dim(winner_indices[..., None, None, None, None], 2)[:, :, 0]
        return Deterministic.from_targets(winners)


def _assign_grid_ids(grids: Tensor) -> Tensor:
    """Return one integer per grid, equal for equal grids. `grids` has shape `task query item plane row column`."""
    batch_shape = grids.shape[:3]
    if not batch_shape.numel():
        return grids.new_zeros(batch_shape, dtype=torch.int64)
    # Sorting finds the duplicates faster than comparing all pairs of grids.
    _, grid_ids = grids.flatten(3).flatten(0, 2).unique(dim=0, return_inverse=True)
    return grid_ids.view(batch_shape)


def _apply_changes(inputs: Tensor, outputs: Tensor, queries: Tensor) -> Tensor:
    """Apply the change from `inputs` to `outputs` to `queries`, relative to the hero (Karel's robot).

    The arguments have shape `... plane row column`, and broadcast. Where a change is invalid, the result has no hero.
    """
    input_frame = HeroFrame.from_grids(inputs)
    output_frame = HeroFrame.from_grids(outputs)
    query_frame = HeroFrame.from_grids(queries)
    side = queries.shape[-1]

    # For each cell of the query, look up the change of markers at the same offset from the example's hero.
    cell_indices = torch.arange(side**2, device=inputs.device)
    rows, columns = input_frame.to_cells(*query_frame.to_offsets(cell_indices // side, cell_indices % side))
    batch_shape = rows.shape[:-1]
    example_changes = (outputs - inputs)[..., 0, :, :]
    marker_changes = gather_cells(example_changes.expand(*batch_shape, -1, -1), rows, columns, 0)
    query_cells = queries[..., 0, :, :]  # Marker counts, and negative values for walls and cells outside the grid.
    old_cells = query_cells.flatten(-2)
    new_cells = old_cells + marker_changes

    hero_row, hero_column = query_frame.to_cells(*input_frame.to_offsets(output_frame.row, output_frame.column))
    heading = (query_frame.heading + output_frame.heading - input_frame.heading)[..., 0] % HEADING_COUNT

    is_hero_cell_free = gather_cells(query_cells.expand(*batch_shape, -1, -1), hero_row, hero_column, -1)[..., 0] >= 0
    are_markers_valid = ((marker_changes == 0) | (torch.minimum(old_cells, new_cells) >= 0)).all(-1)
    are_changes_in_grid = (marker_changes != 0).sum(-1) == (example_changes != 0).flatten(-2).sum(-1)
    is_valid = is_hero_cell_free & are_markers_valid & are_changes_in_grid
    hero_cell_index = torch.where(is_valid, (hero_row * side + hero_column)[..., 0], -1)
    return assemble_grids(new_cells, hero_cell_index, heading)
