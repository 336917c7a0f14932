"""Karel's bytecode: one uint8 opcode per action, per block opening, per `ELSE` and per block end.

A block opening is a base opcode plus its operand: `REPEAT + count`, or `WHILE`, `IF` or `IFELSE` plus a condition. An
`END` outside all blocks ends the program, and any further `END` is padding.
"""

from collections.abc import Sequence

import numpy as np

ACTIONS = ("move", "turnLeft", "turnRight", "pickMarker", "putMarker")
PREDICATES = ("frontIsClear", "leftIsClear", "rightIsClear", "markersPresent", "noMarkersPresent")

# A condition is the index of its predicate, plus `NEGATION_OFFSET` under `not`.
NEGATION_OFFSET = len(PREDICATES)
CONDITION_COUNT = 2 * len(PREDICATES)
DISTINCT_CONDITION_COUNT = 8  # The last two conditions negate a marker predicate, which equals the other one.
MAX_REPEAT_COUNT = 19

END, MOVE, TURN_LEFT, TURN_RIGHT, PICK_MARKER, PUT_MARKER, ELSE = range(7)
REPEAT = ELSE + 1
WHILE = REPEAT + MAX_REPEAT_COUNT + 1
IF = WHILE + CONDITION_COUNT
IFELSE = IF + CONDITION_COUNT
OPCODE_COUNT = IFELSE + CONDITION_COUNT

CONSTRUCTS = {"repeat": REPEAT, "while": WHILE, "if": IF, "ifelse": IFELSE}  # The base opcode of each.
DEPTH_CHANGES = np.array([-1] + [0] * ELSE + [1] * (OPCODE_COUNT - REPEAT))  # Indexed by opcode.


def stack_programs(programs: Sequence[bytes]) -> np.ndarray:
    """Pad `programs` with `END` to a common length, and return uint8 of shape `program opcode`."""
    max_length = max(map(len, programs), default=1)
    buffer = bytearray().join(program.ljust(max_length, b"\0") for program in programs)
    return np.frombuffer(buffer, np.uint8).reshape(len(programs), max_length)


def count_statements(programs: np.ndarray) -> np.ndarray:
    """Return the number of actions, loops and branches in each of `programs`, which has shape `... opcode`."""
    return ((programs != END) & (programs != ELSE)).sum(-1)


def compute_depths(programs: np.ndarray) -> np.ndarray:
    """Return the maximum nesting depth of each of `programs`, which has shape `... opcode`."""
    return DEPTH_CHANGES[programs].cumsum(-1).max(-1).clip(min=0)


def detect_constructs(programs: np.ndarray) -> dict[str, np.ndarray]:
    """Detect the kinds of loop and branch that each program contains.

    Args:
        programs: Opcodes of shape `program opcode`.

    Returns:
        A boolean mask of shape `program` for each key of `CONSTRUCTS`, and for "none": the programs with only actions.
    """
    construct_numbers = np.searchsorted(list(CONSTRUCTS.values()), programs, side="right")  # 0 if not an opening.
    has_construct = (construct_numbers[..., None] == np.arange(1, len(CONSTRUCTS) + 1)).any(-2)
    return {"none": ~has_construct.any(-1)} | dict(zip(CONSTRUCTS, has_construct.T, strict=True))
