"""The compiled Karel interpreter.

It operates on `cells`: plane 0 of a grid, padded with one ring of `OUTSIDE` and flattened with `stride = side + 2`. The
hero (the robot) is an index into `cells`, where 0 means that there is none, and a heading is 0 to 3 for north, east,
south, west. No function here checks bounds.
"""

import numpy as np
from numpy import ndarray

from tasksuite.environments.karel.jit import jit
from tasksuite.environments.karel.opcodes import (
    CONDITION_COUNT,
    ELSE,
    END,
    IF,
    IFELSE,
    MOVE,
    NEGATION_OFFSET,
    OPCODE_COUNT,
    PICK_MARKER,
    PUT_MARKER,
    REPEAT,
    TURN_LEFT,
    TURN_RIGHT,
    WHILE,
)
from tasksuite.grids import OUTSIDE

MAX_TICKS = 200  # Each action, each evaluated condition and each iteration of a REPEAT is one tick.
CELL_CAPACITY = 101  # markers

# The exit statuses of a run.
SUCCESS, BLOCKED_MOVE, EMPTY_CELL, FULL_CELL, TIMEOUT = range(5)

# The rows of a control table, which has one column per opcode of a program.
JUMP_TARGET = 0  # The position of the other end of the block.
LOOP_COUNTER = 1  # The remaining iterations of a REPEAT.
BRANCH_FLAGS = 2  # The outcomes that the condition has had: `TAKEN`, `NOT_TAKEN` or both.
TAKEN = 1
NOT_TAKEN = 2


@jit
def create_control_table(program_length: int) -> ndarray:
    """Return a zeroed table of the jump target, loop counter and branch flags of each of `program_length` opcodes."""
    return np.zeros((3, program_length), np.int16)


@jit
def link_program(program: ndarray, control_table: ndarray) -> bool:
    """Write the jump targets of `program` to `control_table`, and return whether `program` is well-formed."""
    # While a block is open, its jump target holds the position of the enclosing block, which forms a stack.
    open_block = -1
    is_block_empty = True
    for position in range(len(program)):
        opcode = program[position]
        if opcode >= OPCODE_COUNT:
            return False
        if opcode >= REPEAT:
            control_table[JUMP_TARGET, position] = open_block
            open_block = position
        elif opcode == ELSE:
            if is_block_empty or open_block < 0 or program[open_block] < IFELSE:
                return False
            control_table[JUMP_TARGET, position] = control_table[JUMP_TARGET, open_block]
            control_table[JUMP_TARGET, open_block] = position
            open_block = position
        elif opcode == END:
            control_table[JUMP_TARGET, position] = open_block
            if is_block_empty or open_block < 0 or program[open_block] >= IFELSE:
                return not is_block_empty and open_block < 0
            enclosing_block = control_table[JUMP_TARGET, open_block]
            control_table[JUMP_TARGET, open_block] = position
            open_block = enclosing_block
        is_block_empty = opcode >= ELSE
    return False


@jit
def get_move_offset(heading: int, stride: int) -> int:
    """Return the change in the robot's flat cell index for one move in direction `heading`.

    `heading` modulo 4 is 0 to 3 for north, east, south and west. `stride` is the length of a row.
    """
    return (1 if heading & 1 else stride) * (-1 if heading & 2 else 1)


@jit
def _evaluate_condition(condition: int, cells: ndarray, stride: int, hero: int, heading: int) -> bool:
    """Evaluate a Karel condition, such as `frontIsClear`, for the robot at index `hero` of the flat `cells`."""
    predicate = condition % NEGATION_OFFSET
    is_negated = condition >= NEGATION_OFFSET
    if predicate < 3:  # frontIsClear, leftIsClear or rightIsClear
        clockwise_turns = (0, 3, 1)[predicate]
        return (cells[hero + get_move_offset(heading + clockwise_turns, stride)] >= 0) != is_negated
    return ((cells[hero] > 0) == (predicate == 3)) != is_negated  # markersPresent or noMarkersPresent


@jit
def execute_program(
    program: ndarray, control_table: ndarray, cells: ndarray, stride: int, hero: int, heading: int
) -> tuple[int, int, int]:
    """Run a well-formed program on one grid.

    Args:
        program: The opcodes.
        control_table: The result of `link_program`. The run adds its branch outcomes to `BRANCH_FLAGS`.
        cells: The padded grid, which is modified in place.
        stride: The length of a row of `cells`.
        hero: The hero's initial index in `cells`.
        heading: The hero's initial heading.

    Returns:
        The exit status, and the hero's final index and heading.
    """
    position = 0
    tick_count = 0
    while True:
        opcode = np.int64(program[position])
        if opcode == END:
            block_start = control_table[JUMP_TARGET, position]
            if block_start < 0:
                return SUCCESS, hero, heading
            opcode = np.int64(program[block_start])
            if opcode == ELSE or opcode >= IF:
                position += 1
                continue
            position = block_start  # A loop: test it again.
        elif REPEAT <= opcode < WHILE:
            control_table[LOOP_COUNTER, position] = opcode - REPEAT
        if opcode == ELSE or (REPEAT <= opcode < WHILE and control_table[LOOP_COUNTER, position] == 0):
            position = control_table[JUMP_TARGET, position] + 1
            continue

        tick_count += 1
        if tick_count > MAX_TICKS:
            return TIMEOUT, hero, heading
        if opcode == MOVE:
            if cells[hero + get_move_offset(heading, stride)] < 0:
                return BLOCKED_MOVE, hero, heading
            hero += get_move_offset(heading, stride)
        elif opcode == TURN_LEFT or opcode == TURN_RIGHT:  # noqa: SIM109 - numba compiles `in` to a loop.
            heading = (heading + (3 if opcode == TURN_LEFT else 1)) & 3
        elif opcode == PICK_MARKER:
            if cells[hero] == 0:
                return EMPTY_CELL, hero, heading
            cells[hero] -= 1
        elif opcode == PUT_MARKER:
            if cells[hero] >= CELL_CAPACITY:
                return FULL_CELL, hero, heading
            cells[hero] += 1
        elif opcode < WHILE:
            control_table[LOOP_COUNTER, position] -= 1
        elif _evaluate_condition(int(opcode - WHILE) % CONDITION_COUNT, cells, stride, hero, heading):
            control_table[BRANCH_FLAGS, position] |= TAKEN
        else:
            control_table[BRANCH_FLAGS, position] |= NOT_TAKEN
            position = control_table[JUMP_TARGET, position]
        position += 1


@jit
def copy_array(source: ndarray, destination: ndarray) -> None:
    """Copy a 1-D array element by element, which numba runs many times faster than a slice assignment."""
    for index in range(len(destination)):
        destination[index] = source[index]


@jit
def create_cells(side: int) -> ndarray:
    """Return a flat Karel grid of `side` x `side` cells plus a one-cell border, filled with `OUTSIDE`."""
    return np.full((side + 2) ** 2, OUTSIDE, np.int8)


@jit
def unpack_grid(grid: ndarray, cells: ndarray) -> tuple[int, int]:
    """Copy `grid`, of shape `2 side side`, to the interior of `cells`. Return the robot's index and heading."""
    side = grid.shape[-1]
    hero = 0
    heading = 0
    for row in range(side):
        hero_bits = 0
        for column in range(side):
            # An unsigned index omits numba's wraparound test, which lets this loop be vectorized.
            cells[np.uint64((row + 1) * (side + 2) + column + 1)] = grid[0, row, column]
            hero_bits |= grid[1, row, column]
        if hero_bits:
            for column in range(side):
                if grid[1, row, column]:
                    hero = (row + 1) * (side + 2) + column + 1
                    heading = (grid[1, row, column] - 1) & 3
    return hero, heading


@jit
def pack_grid(cells: ndarray, hero: int, heading: int, grid: ndarray) -> None:
    """Write `cells` and the robot at index `hero` to `grid`, of shape `2 side side`. It inverts `unpack_grid`."""
    side = grid.shape[-1]
    for row in range(side):
        for column in range(side):
            grid[0, row, column] = cells[np.uint64((row + 1) * (side + 2) + column + 1)]
            grid[1, row, column] = 0
    if hero:
        grid[1, hero // (side + 2) - 1, hero % (side + 2) - 1] = heading + 1


@jit
def run_programs(programs: ndarray, grids: ndarray, outputs: ndarray) -> None:
    """Run each program of a task on each grid of that task.

    Args:
        programs: Opcodes of shape `task program opcode`, which need not be well-formed.
        grids: Inputs of shape `task item 2 side side`.
        outputs: Receives the results, of shape `task program item 2 side side`. A failed run leaves no hero.
    """
    side = grids.shape[-1]
    control_table = create_control_table(programs.shape[-1])
    cells = create_cells(side)
    for task in range(len(programs)):
        for program_index in range(programs.shape[1]):
            program = programs[task, program_index]
            is_well_formed = link_program(program, control_table)
            for item in range(grids.shape[1]):
                hero, heading = unpack_grid(grids[task, item], cells)
                status = BLOCKED_MOVE
                if is_well_formed and hero:
                    status, hero, heading = execute_program(program, control_table, cells, side + 2, hero, heading)
                pack_grid(cells, hero if status == SUCCESS else 0, heading, outputs[task, program_index, item])


@jit
def find_consistent_programs(programs: ndarray, x: ndarray, y: ndarray, max_count: int) -> ndarray:
    """Find the first programs that map every input grid to its output grid.

    Args:
        programs: Candidates of shape `program opcode`. Each is abandoned at its first mismatch.
        x: Inputs of shape `pair 2 side side`.
        y: Expected outputs, of the same shape.
        max_count: The number of programs at which the search stops. It must be at least 1.

    Returns:
        Increasing indices into `programs`.
    """
    side = x.shape[-1]
    pair_count = len(x)
    control_table = create_control_table(programs.shape[-1])
    cells = create_cells(side)
    input_cells = np.full((pair_count, len(cells)), OUTSIDE, np.int8)
    expected_cells = np.full((pair_count, len(cells)), OUTSIDE, np.int8)
    input_poses = [unpack_grid(x[pair], input_cells[pair]) for pair in range(pair_count)]
    expected_poses = [unpack_grid(y[pair], expected_cells[pair]) for pair in range(pair_count)]
    indices = np.empty(max_count, np.int64)
    count = 0
    for program_index in range(len(programs)):
        program = programs[program_index]
        is_consistent = link_program(program, control_table)
        pair = 0
        while is_consistent and pair < pair_count:
            hero, heading = input_poses[pair]
            if hero == 0:
                is_consistent = False
                break
            copy_array(input_cells[pair], cells)
            status, hero, heading = execute_program(program, control_table, cells, side + 2, hero, heading)
            is_consistent = status == SUCCESS and (hero, heading) == expected_poses[pair]
            if is_consistent:
                for index in range(len(cells)):  # Only marker counts are compared, since no program changes walls.
                    is_consistent &= max(cells[index], 0) == max(expected_cells[pair, index], 0)
            pair += 1
        if is_consistent:
            indices[count] = program_index
            count += 1
            if count == max_count:
                break
    return indices[:count]
