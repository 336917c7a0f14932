"""Enumerates the programs of one description length, for search from the shortest program upwards."""

import numpy as np
from numpy import ndarray

from tasksuite.environments.karel.jit import jit
from tasksuite.environments.karel.opcodes import (
    DISTINCT_CONDITION_COUNT,
    ELSE,
    END,
    IF,
    IFELSE,
    MOVE,
    OPCODE_COUNT,
    PICK_MARKER,
    PUT_MARKER,
    REPEAT,
    TURN_LEFT,
    TURN_RIGHT,
    WHILE,
)

_EXCLUDED = 2**20  # A cost above any description length.
_MIN_BLOCK_COST = 4  # An opening and one action.


def _create_cost_table() -> ndarray:
    """Return the description length of an opcode after another, with shape `previous_opcode opcode`.

    An action costs 1, a block opening 3, and a REPEAT of more than 10 iterations 5. A pair of opcodes is excluded if an
    equivalent program without it is enumerated.
    """
    costs = np.full(OPCODE_COUNT, _EXCLUDED)
    costs[MOVE : PUT_MARKER + 1] = 1
    costs[[END, ELSE]] = 0
    costs[REPEAT + 2 : REPEAT + 11] = 3
    costs[REPEAT + 11 : WHILE] = 5
    costs[WHILE : WHILE + DISTINCT_CONDITION_COUNT] = 3
    costs[IF : IF + DISTINCT_CONDITION_COUNT] = 3
    costs[IFELSE : IFELSE + 4] = 3  # The other conditions equal these with the two blocks swapped.

    pair_costs = np.tile(costs, (OPCODE_COUNT, 1))
    pair_costs[ELSE:, [END, ELSE]] = _EXCLUDED  # An empty block.
    # Marker actions commute with turns, so only the order with the marker action first is enumerated.
    pair_costs[TURN_LEFT, [TURN_RIGHT, PICK_MARKER, PUT_MARKER]] = _EXCLUDED
    pair_costs[TURN_RIGHT, [TURN_LEFT, TURN_RIGHT, PICK_MARKER, PUT_MARKER]] = _EXCLUDED
    pair_costs[PICK_MARKER, PUT_MARKER] = _EXCLUDED
    pair_costs[PUT_MARKER, PICK_MARKER] = _EXCLUDED
    return pair_costs


_PAIR_COSTS = _create_cost_table()


@jit
def _search_depth_first(description_length: int, pair_costs: ndarray, programs: ndarray, max_count: int) -> int:
    """Enumerate up to `max_count` programs whose cost is `description_length`, and return their number.

    They are written to the rows of `programs`, as many as fit. With zero rows, they are only counted.
    """
    max_opcodes = programs.shape[1]
    program = np.full(max_opcodes, -1)
    # These two hold the state before each position. A block stack has one bit per open block below a leading 1, and
    # that bit is set if the block still needs its ELSE.
    remaining_costs = np.full(max_opcodes + 1, description_length)
    block_stacks = np.ones(max_opcodes + 1, np.int64)
    count = 0
    position = 0
    while position >= 0 and count < max_count:
        program[position] += 1
        opcode = program[position]
        if opcode == OPCODE_COUNT or (opcode > ELSE and remaining_costs[position] < _MIN_BLOCK_COST):
            program[position] = -1
            position -= 1
            continue
        previous_opcode = program[position - 1] if position else ELSE  # ELSE stands for the start of a block.
        remaining_cost = remaining_costs[position] - pair_costs[previous_opcode, opcode]
        block_stack = block_stacks[position]
        needs_else = block_stack > 1 and block_stack & 1 == 1
        if remaining_cost < 0 or (opcode == ELSE and not needs_else) or (opcode == END and needs_else):
            continue
        if opcode == TURN_LEFT and position > 1 and program[position - 1] == program[position - 2] == TURN_LEFT:
            continue  # Three left turns equal one right turn.
        if opcode == END and block_stack == 1:
            is_complete = remaining_cost == 0
            if is_complete and count < len(programs):
                for index in range(position):
                    programs[count, index] = program[index]
            count += is_complete
            continue
        position += 1
        remaining_costs[position] = remaining_cost
        if opcode >= REPEAT:
            block_stacks[position] = 2 * block_stack + (opcode >= IFELSE)
        elif opcode == END:
            block_stacks[position] = block_stack >> 1
        else:
            block_stacks[position] = block_stack - (opcode == ELSE)
    return count


def enumerate_programs(description_length: int, max_count: int) -> ndarray:
    """Enumerate programs in lexicographic order, omitting those that trivially equal another.

    Args:
        description_length: The total cost of each program: 1 per action, and 3 or 5 per block.
        max_count: The maximum number of programs.

    Returns:
        uint8 opcodes of shape `program opcode`.
    """
    max_opcodes = description_length + 2
    count = _search_depth_first(description_length, _PAIR_COSTS, np.zeros((0, max_opcodes), np.uint8), max_count)
    programs = np.zeros((count, max_opcodes), np.uint8)
    _search_depth_first(description_length, _PAIR_COSTS, programs, count)
    return programs
