"""Samples input grids on which a program succeeds, and whose first few cover all of its branches.

A layout is one random candidate for an input grid. The hero is the robot that the program controls.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from tasksuite.environments.karel.difficulty import COVERAGE_GRID_COUNT, GridDistribution
from tasksuite.environments.karel.interpreter import (
    BLOCKED_MOVE,
    BRANCH_FLAGS,
    EMPTY_CELL,
    NOT_TAKEN,
    SUCCESS,
    TAKEN,
    copy_array,
    create_cells,
    create_control_table,
    execute_program,
    get_move_offset,
    link_program,
    pack_grid,
)
from tasksuite.environments.karel.jit import jit
from tasksuite.environments.karel.opcodes import WHILE
from tasksuite.environments.karel.random_numbers import sample_bits, sample_integer, seed_rng
from tasksuite.grids import MAX_MARKERS, OUTSIDE, WALL

# The branch coverage of a program's grids. `NO_COVERAGE` means that not enough valid grids were found.
NO_COVERAGE, PARTIAL_COVERAGE, FULL_COVERAGE = range(3)
MAX_GRID_ATTEMPTS = 100_000  # Layouts per grid, for a program that is known to have valid grids.

_ATTEMPTS_PER_PARAMETERS = 20  # Layouts before the size and the densities are resampled.
_MAX_REPAIRS = 24  # Per layout.
_PROBABILITY_SCALE = 2**16  # Probabilities are integers out of this, for comparison with 16 random bits.
_MAX_INPUT_MARKERS = MAX_MARKERS - 1


class _LayoutParameters(NamedTuple):
    row_count: int
    column_count: int
    wall_probability: int
    marker_probability: int
    min_markers: int  # In a cell that has any.
    max_markers: int


@jit
def _sample_layout_parameters(rng_state: ndarray, distribution: GridDistribution) -> _LayoutParameters:
    """Sample a grid's size and its densities of walls and markers, with one extreme if `distribution.is_shifted`."""
    row_count = sample_integer(rng_state, *distribution.side_range)
    column_count = sample_integer(rng_state, *distribution.side_range)
    wall_probability = sample_integer(rng_state, 0, _PROBABILITY_SCALE * 3 // 10)
    marker_probability = sample_integer(rng_state, 0, _PROBABILITY_SCALE)
    min_markers = 1
    max_markers = sample_integer(rng_state, 1, _MAX_INPUT_MARKERS)
    shift_kind = sample_integer(rng_state, 1, 3) if distribution.is_shifted else 0
    if shift_kind == 1:  # A corridor.
        if sample_integer(rng_state, 0, 1):
            row_count = 1
        else:
            column_count = 1
    elif shift_kind == 2:
        wall_probability = sample_integer(rng_state, _PROBABILITY_SCALE * 4 // 10, _PROBABILITY_SCALE * 7 // 10)
    elif shift_kind == 3:
        min_markers = _MAX_INPUT_MARKERS - 2
        max_markers = _MAX_INPUT_MARKERS
    return _LayoutParameters(row_count, column_count, wall_probability, marker_probability, min_markers, max_markers)


@jit
def _sample_layout(rng_state: ndarray, parameters: _LayoutParameters, cells: ndarray, stride: int) -> int:
    """Write random walls and markers to `cells`, and return a random index in `cells` for the hero (the robot)."""
    row_count, column_count, wall_probability, marker_probability, min_markers, max_markers = parameters
    for row in range(1, row_count + 1):
        for column in range(1, column_count + 1):
            bits = sample_bits(rng_state)  # Three independent fields of 16 bits.
            is_wall = (bits & 0xFFFF) < wall_probability
            has_markers = (bits >> 16 & 0xFFFF) < marker_probability
            marker_count = min_markers + ((bits >> 32 & 0xFFFF) * (max_markers - min_markers + 1) >> 16)
            cells[row * stride + column] = WALL if is_wall else marker_count * has_markers
    hero_row = sample_integer(rng_state, 1, row_count)
    hero = hero_row * stride + sample_integer(rng_state, 1, column_count)
    cells[hero] = max(cells[hero], 0)  # Removes a wall under the hero.
    return hero


@jit
def _run_with_repairs(
    program: ndarray,
    control_table: ndarray,
    input_cells: ndarray,
    output_cells: ndarray,
    stride: int,
    hero: int,
    heading: int,
) -> tuple[int, int]:
    """Run `program`, and after each crash remove the wall or add the marker in `input_cells` that caused it.

    Returns the hero's final index and heading, or zeros if no repair gives a valid output.
    """
    for _ in range(_MAX_REPAIRS):
        copy_array(input_cells, output_cells)
        for position in range(len(program)):
            control_table[BRANCH_FLAGS, position] = 0
        status, final_hero, final_heading = execute_program(program, control_table, output_cells, stride, hero, heading)
        front_cell = final_hero + get_move_offset(final_heading, stride)
        if status == BLOCKED_MOVE and input_cells[front_cell] == WALL:
            input_cells[front_cell] = 0
        elif status == EMPTY_CELL and input_cells[final_hero] < _MAX_INPUT_MARKERS:
            input_cells[final_hero] += 1
        else:
            max_marker_count = 0
            for index in range(len(output_cells)):
                max_marker_count = max(max_marker_count, output_cells[index])
            if status == SUCCESS and max_marker_count <= MAX_MARKERS:
                return final_hero, final_heading
            break
    return 0, 0


@jit
def _has_duplicate(grids: ndarray, slot: int, start: int, stop: int) -> bool:
    """Return whether `grids[slot]` equals any of `grids[start:stop]`."""
    flat_grids = grids.reshape(len(grids), -1)
    for other_slot in range(start, stop):
        is_equal = True
        for index in range(flat_grids.shape[1]):
            is_equal &= flat_grids[slot, index] == flat_grids[other_slot, index]
        if is_equal:
            return True
    return False


@jit
def _has_support_query_overlap(x: ndarray, slot: int, query_end: int) -> bool:
    """Return whether `x[slot]` is a query equal to an earlier support grid, or a support grid equal to a query."""
    if slot < COVERAGE_GRID_COUNT:
        return False
    if slot < query_end:
        return _has_duplicate(x, slot, 0, COVERAGE_GRID_COUNT)
    return _has_duplicate(x, slot, COVERAGE_GRID_COUNT, query_end)


@jit
def _get_substream_index(slot: int, query_count: int) -> int:
    """Return the index of the random substream that samples the grid at index `slot` of a task.

    Support grids count from 0 and queries are negative, so no grid's substream depends on `query_count`.
    """
    if slot < COVERAGE_GRID_COUNT:
        return slot
    if slot < COVERAGE_GRID_COUNT + query_count:
        return -slot
    return slot - query_count


@jit
def sample_grids(
    program: ndarray,
    key: int,
    distribution: GridDistribution,
    target_coverage: int,
    max_attempts: int,
    query_count: int,
    x: ndarray,
    y: ndarray,
) -> int:
    """Sample input grids for one program, and compute their outputs.

    The slots of `x` and `y` hold `COVERAGE_GRID_COUNT` support grids, then the queries, then any further support grids.
    No query equals a support grid.

    Args:
        program: The opcodes of a well-formed program.
        key: A `Stream` key.
        distribution: The distribution of grids.
        target_coverage: With `FULL_COVERAGE`, each of the first support grids must take a new branch while any remains.
        max_attempts: The maximum number of layouts per grid.
        query_count: The number of queries.
        x: Receives the inputs, of shape `slot 2 side side`.
        y: Receives the outputs, of the same shape.

    Returns:
        The coverage of the first support grids, or `NO_COVERAGE` if any slot could not be filled.
    """
    side = x.shape[-1]
    stride = side + 2
    rng_state = np.zeros(1, np.uint64)
    input_cells = create_cells(side)
    output_cells = create_cells(side)
    control_table = create_control_table(len(program))
    link_program(program, control_table)
    uncovered_flags = np.zeros(len(program), np.int16)
    for position in range(len(program)):
        if program[position] >= WHILE:
            uncovered_flags[position] = TAKEN | NOT_TAKEN

    for slot in range(len(x)):
        needs_new_branch = target_coverage == FULL_COVERAGE and slot < COVERAGE_GRID_COUNT and uncovered_flags.any()
        seed_rng(rng_state, key, _get_substream_index(slot, query_count))
        parameters = _LayoutParameters(0, 0, 0, 0, 0, 0)  # Declares the type for numba.
        for attempt in range(max_attempts):
            if attempt % _ATTEMPTS_PER_PARAMETERS == 0:
                parameters = _sample_layout_parameters(rng_state, distribution)
                input_cells.fill(OUTSIDE)
            hero = _sample_layout(rng_state, parameters, input_cells, stride)
            heading = sample_integer(rng_state, 0, 3)
            final_hero, final_heading = _run_with_repairs(
                program, control_table, input_cells, output_cells, stride, hero, heading
            )
            new_branch_flags = 0
            for position in range(len(program)):
                new_branch_flags |= uncovered_flags[position] & control_table[BRANCH_FLAGS, position]
            if final_hero and (new_branch_flags or not needs_new_branch):
                pack_grid(input_cells, hero, heading, x[slot])
                pack_grid(output_cells, final_hero, final_heading, y[slot])
                if not _has_support_query_overlap(x, slot, COVERAGE_GRID_COUNT + query_count):
                    break
        else:
            return NO_COVERAGE
        if slot < COVERAGE_GRID_COUNT:
            for position in range(len(program)):
                uncovered_flags[position] &= ~control_table[BRANCH_FLAGS, position]
    return PARTIAL_COVERAGE if uncovered_flags.any() else FULL_COVERAGE


@jit
def sample_grids_for_programs(
    programs: ndarray,
    keys: ndarray,
    distribution: GridDistribution,
    target_coverages: ndarray,
    max_attempts: int,
    query_count: int,
    x: ndarray,
    y: ndarray,
) -> ndarray:
    """Apply `sample_grids` to each program, and fall back to partial coverage where full coverage fails.

    The array arguments are those of `sample_grids` with a leading `task` axis. A task whose target is `NO_COVERAGE` is
    skipped.

    Returns:
        The coverage of each task.
    """
    coverages = np.zeros(len(programs), np.uint8)
    for task in range(len(programs)):
        for target_coverage in range(target_coverages[task], NO_COVERAGE, -1):
            coverages[task] = sample_grids(
                programs[task], keys[task], distribution, target_coverage, max_attempts, query_count, x[task], y[task]
            )
            if coverages[task] != NO_COVERAGE:
                break
    return coverages
