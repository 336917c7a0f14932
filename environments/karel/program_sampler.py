"""Samples programs from Karel's grammar by rejection, together with their input and output grids."""

import numpy as np
from numpy import ndarray

from tasksuite.environments.karel.difficulty import COVERAGE_GRID_COUNT, GridDistribution, ProgramDistribution
from tasksuite.environments.karel.grid_sampler import FULL_COVERAGE, MAX_GRID_ATTEMPTS, sample_grids
from tasksuite.environments.karel.interpreter import BRANCH_FLAGS, NOT_TAKEN, TAKEN, create_control_table, link_program
from tasksuite.environments.karel.jit import jit
from tasksuite.environments.karel.opcodes import (
    DEPTH_CHANGES,
    DISTINCT_CONDITION_COUNT,
    ELSE,
    END,
    IF,
    IFELSE,
    MOVE,
    PICK_MARKER,
    PUT_MARKER,
    REPEAT,
    TURN_LEFT,
    TURN_RIGHT,
    WHILE,
)
from tasksuite.environments.karel.program_signatures import NO_OP_SIGNATURE, compute_signature, get_split_index
from tasksuite.environments.karel.random_numbers import sample_integer, seed_rng

_MAX_PROGRAM_ATTEMPTS = 200_000
# The length and the constructs are resampled only at these intervals, so that rejection biases them little.
_ATTEMPTS_PER_LENGTH = 100
_ATTEMPTS_PER_CONSTRUCTS = 500
_MAX_SCREENING_ATTEMPTS = 100  # Layouts per grid, when testing whether a candidate program has valid grids.


@jit
def _insert_opcode(program: ndarray, position: int, opcode: int) -> None:
    for index in range(len(program) - 1, position, -1):
        program[index] = program[index - 1]
    program[position] = opcode


@jit
def _skip_statements(program: ndarray, position: int, max_count: int) -> tuple[int, int]:
    """Advance over up to `max_count` statements of one block. Return the new position and the number skipped."""
    skipped_count = 0
    depth = 0
    while skipped_count < max_count and (depth or (program[position] != END and program[position] != ELSE)):
        depth += DEPTH_CHANGES[program[position]]
        position += 1
        if depth == 0:
            skipped_count += 1
    return position, skipped_count


@jit
def _sample_constructs(rng_state: ndarray, distribution: ProgramDistribution) -> ndarray:
    """Return the base opcodes of a program's loops and branches."""
    is_straight_line = sample_integer(rng_state, 1, 100) <= distribution.straight_line_percent
    count = 0 if is_straight_line else sample_integer(rng_state, *distribution.construct_range)
    return np.array([(REPEAT, WHILE, IF, IFELSE)[sample_integer(rng_state, 0, 3)] for _ in range(count)])


@jit
def _sample_candidate(
    rng_state: ndarray, distribution: ProgramDistribution, statement_count: int, constructs: ndarray, program: ndarray
) -> bool:
    """Write random actions to `program`, and then wrap a random range of statements in each of `constructs`.

    Returns False if a construct does not fit, two adjacent actions cancel, or the depth is out of range.
    """
    length = statement_count - len(constructs)
    if length < 1:
        return False
    for position in range(len(program)):
        # Mapping 0 to MOVE makes it twice as likely as each other action.
        program[position] = max(MOVE, sample_integer(rng_state, 0, PUT_MARKER)) if position < length else END
    for construct in constructs:
        start = sample_integer(rng_state, 0, length - 1)
        block_count = 2 if construct == IFELSE else 1
        _, available_count = _skip_statements(program, start, statement_count)
        if available_count < block_count:
            return False
        body_count = sample_integer(rng_state, block_count, available_count)
        end_position, _ = _skip_statements(program, start, body_count)
        _insert_opcode(program, end_position, END)
        if construct == IFELSE:
            else_position, _ = _skip_statements(program, start, sample_integer(rng_state, 1, body_count - 1))
            _insert_opcode(program, else_position, ELSE)
        if construct == REPEAT:
            operand = sample_integer(rng_state, 2, distribution.max_repeat_count)
        else:
            operand = sample_integer(rng_state, 0, DISTINCT_CONDITION_COUNT - 1)
        _insert_opcode(program, start, construct + operand)
        length += block_count + 1

    depth = 0
    max_depth = 0
    for position in range(length):
        depth += DEPTH_CHANGES[program[position]]
        max_depth = max(max_depth, depth)
        sorted_pair = min(program[position], program[position + 1]), max(program[position], program[position + 1])
        if sorted_pair == (TURN_LEFT, TURN_RIGHT) or sorted_pair == (PICK_MARKER, PUT_MARKER):
            return False
    return len(constructs) == 0 or distribution.depth_range[0] <= max_depth <= distribution.depth_range[1]


@jit
def _is_acceptable(program: ndarray, control_table: ndarray, split_index: int, probes: ndarray, cells: ndarray) -> bool:
    """Return whether `program` belongs to the split, has an effect, and has no redundant loop or branch.

    These properties are tested by running it on the fixed grids `probes`. `cells` and `control_table` are scratch
    buffers.
    """
    link_program(program, control_table)
    signature, is_effect_variable = compute_signature(program, control_table, probes, cells)
    if signature == NO_OP_SIGNATURE or get_split_index(signature) != split_index:
        return False
    if program.max() >= WHILE:  # Every condition must be both true and false on the probes.
        for position in range(len(program)):
            if program[position] >= WHILE and control_table[BRANCH_FLAGS, position] != TAKEN | NOT_TAKEN:
                return False
        return is_effect_variable
    for position in range(len(program)):  # Every REPEAT must differ from running its body 0 times or once.
        opcode = program[position]
        if opcode < REPEAT:
            continue
        for repeat_count in range(2):
            program[position] = REPEAT + repeat_count
            mutant_signature, _ = compute_signature(program, control_table, probes, cells)
            program[position] = opcode
            if mutant_signature == signature:
                return False
    return True


@jit
def sample_programs_with_grids(
    keys: ndarray,
    program_distribution: ProgramDistribution,
    grid_distribution: GridDistribution,
    split_index: int,
    probes: ndarray,
    query_count: int,
    programs: ndarray,
    x: ndarray,
    y: ndarray,
) -> bool:
    """Sample one program per task, and grids that cover all of its branches.

    Args:
        keys: `Stream` keys of shape `task 3`: for the program, for the grids that screen candidates, and for the task's
            grids. Screening has its own key, so that the program does not depend on `family.draw`.
        program_distribution: The distribution of programs.
        grid_distribution: The distribution of grids.
        split_index: 0, 1 or 2 for train, val or test.
        probes: The result of `get_probe_grids`.
        query_count: The number of queries.
        programs: Receives the opcodes, of shape `task opcode`.
        x: Receives the inputs, of shape `task slot 2 side side`, in the slot order of `sample_grids`.
        y: Receives the outputs, of the same shape.

    Returns:
        Whether every task was sampled within the limit on attempts.
    """
    rng_state = np.zeros(1, np.uint64)
    control_table = create_control_table(programs.shape[1])
    cells = probes[0].copy()
    for task in range(len(keys)):
        program = programs[task]
        program_key, screening_key, grid_key = keys[task]
        screening_x = x[task, :COVERAGE_GRID_COUNT]
        screening_y = y[task, :COVERAGE_GRID_COUNT]
        seed_rng(rng_state, program_key, 0)
        constructs = np.zeros(0, np.int64)
        statement_count = 0
        for attempt in range(_MAX_PROGRAM_ATTEMPTS):
            if attempt % _ATTEMPTS_PER_CONSTRUCTS == 0:
                constructs = _sample_constructs(rng_state, program_distribution)
            if attempt % _ATTEMPTS_PER_LENGTH == 0:
                statement_count = sample_integer(rng_state, *program_distribution.statement_range)
            if not _sample_candidate(rng_state, program_distribution, statement_count, constructs, program):
                continue
            if not _is_acceptable(program, control_table, split_index, probes, cells):
                continue
            screening_coverage = sample_grids(
                program,
                screening_key,
                grid_distribution,
                FULL_COVERAGE,
                _MAX_SCREENING_ATTEMPTS,
                0,
                screening_x,
                screening_y,
            )
            if screening_coverage != FULL_COVERAGE:
                continue
            coverage = sample_grids(
                program, grid_key, grid_distribution, FULL_COVERAGE, MAX_GRID_ATTEMPTS, query_count, x[task], y[task]
            )
            if coverage == FULL_COVERAGE:
                break
        else:
            return False
    return True
