"""Hashes a program's behavior on fixed probe grids.

That signature alone determines a program's split, so equivalent programs are never in different splits.
"""

from functools import cache

import numpy as np
import torch
from numpy import ndarray, uint64

from tasksuite.core.rng import Stream
from tasksuite.environments.karel.interpreter import (
    BRANCH_FLAGS,
    SUCCESS,
    copy_array,
    create_control_table,
    execute_program,
    link_program,
)
from tasksuite.environments.karel.jit import jit
from tasksuite.environments.karel.random_numbers import mix_bits
from tasksuite.grids import OUTSIDE, WALL

NO_OP_SIGNATURE = uint64(0)  # Of a program that leaves every probe on which it succeeds unchanged.

_PROBE_COUNT = 48
_PROBE_STRIDE = 32
# The hero starts at the center and faces north in every probe, because no program can observe its absolute heading.
_PROBE_HERO = _PROBE_STRIDE // 2 * (_PROBE_STRIDE + 1)
# One odd multiplier per 8 cells, and a last one for the hero's pose.
_HASH_WEIGHTS = (Stream.of("effects", 0).each(_PROBE_STRIDE**2 // 8 + 1).keys | 1).numpy().view(uint64)


@cache
def get_probe_grids() -> ndarray:
    """Return the fixed grids on which programs are run to hash their behavior, flattened to shape `probe cell`.

    They are padded with `OUTSIDE`, and are larger than any input grid, so that long paths can succeed.
    """
    cell_stream = Stream.of("probes", torch.arange(_PROBE_COUNT)).each(_PROBE_STRIDE**2)
    probe_indices = torch.arange(_PROBE_COUNT)[:, None]
    wall_probabilities = torch.tensor([0.03, 0.1, 0.2, 0.35])[probe_indices % 4]
    marker_probabilities = torch.tensor([0.4, 0.7, 0.9])[probe_indices % 3]
    max_marker_counts = torch.tensor([9, 1, 9, 3, 9])[probe_indices % 5]
    has_markers = cell_stream.uniform() < marker_probabilities
    marker_counts = (1 + cell_stream.fork("pile").below(max_marker_counts)) * has_markers
    cells = torch.where(cell_stream.fork("wall").uniform() < wall_probabilities, WALL, marker_counts)
    cells[:, _PROBE_HERO] = marker_counts[:, _PROBE_HERO]
    interior = cells.view(_PROBE_COUNT, _PROBE_STRIDE, _PROBE_STRIDE)[:, 1:-1, 1:-1]
    return torch.nn.functional.pad(interior, (1, 1, 1, 1), value=OUTSIDE).flatten(1).to(torch.int8).numpy()


@jit
def compute_signature(program: ndarray, control_table: ndarray, probes: ndarray, cells: ndarray) -> tuple[uint64, bool]:
    """Hash the changes that a well-formed program makes to each of the fixed probe grids.

    If every successful run has the same effect, the signature depends only on that effect, and not on which probes the
    program fails on.

    Args:
        program: The opcodes.
        control_table: The result of `link_program`. Its `BRANCH_FLAGS` receive the outcomes of the successful runs.
        probes: The result of `get_probe_grids`.
        cells: A scratch buffer with the shape of one probe.

    Returns:
        The signature, and whether the effect varies between successful runs.
    """
    probe_chunks = probes.view(uint64)  # 8 cells per element.
    cell_chunks = cells.view(uint64)
    successful_branch_flags = np.zeros(len(program), np.int16)
    combined_hash = uint64(0)
    last_effect = NO_OP_SIGNATURE
    has_succeeded = False
    is_effect_variable = False
    for probe_index in range(len(probes)):
        copy_array(probe_chunks[probe_index], cell_chunks)
        status, hero, heading = execute_program(program, control_table, cells, _PROBE_STRIDE, _PROBE_HERO, 0)
        effect = uint64(1)
        if status == SUCCESS:
            # The hash is linear in the difference, so one change to the grid has the same hash on every probe.
            effect = uint64(4 * (hero - _PROBE_HERO) + heading) * _HASH_WEIGHTS[-1]
            for index in range(len(cell_chunks)):
                effect += (cell_chunks[index] - probe_chunks[probe_index, index]) * _HASH_WEIGHTS[index]
            is_effect_variable |= has_succeeded and effect != last_effect
            last_effect = effect
            has_succeeded = True
        for position in range(len(program)):
            successful_branch_flags[position] |= control_table[BRANCH_FLAGS, position] * (status == SUCCESS)
            control_table[BRANCH_FLAGS, position] = 0
        combined_hash = mix_bits(combined_hash + effect)
    copy_array(successful_branch_flags, control_table[BRANCH_FLAGS])
    signature = combined_hash if is_effect_variable else mix_bits(last_effect)
    return signature, is_effect_variable


@jit
def get_split_index(signature: uint64) -> int:
    """Return 0, 1 or 2 for train, val or test, which receive signatures in the ratio 8:1:1.

    A signature is the hash of a program's behavior, so equivalent programs are in the same split.
    """
    return max(0, np.int64(signature % uint64(10)) - 7)  # type: ignore[return-value]


@jit
def compute_split_index(program: ndarray, probes: ndarray) -> int:
    """Return the index of the split of a well-formed `program`. `probes` is the result of `get_probe_grids`."""
    control_table = create_control_table(len(program))
    link_program(program, control_table)
    signature, _ = compute_signature(program, control_table, probes, probes[0].copy())
    return get_split_index(signature)
