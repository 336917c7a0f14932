"""Static analysis of the side effects of a function."""

import dis
from collections.abc import Iterator
from types import CodeType

_MUTATING_METHODS = frozenset({"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"})
# A function that uses one of these attributes or modes may write a file, such as a log.
_WRITING_NAMES = frozenset(
    {"dump", "save", "savetxt", "savez", "to_csv", "touch", "write", "write_bytes", "write_text"}
)
_WRITING_MODES = ("a", "ab", "w", "wb")
_NAME_OPERATIONS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR")


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of its nested functions, classes and generators."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)


def list_instructions(code: CodeType) -> list[dis.Instruction]:
    """Return the instructions of `code` and of its nested code."""
    return [instruction for nested_code in walk_code(code) for instruction in dis.get_instructions(nested_code)]


def _get_start_position(instruction: dis.Instruction) -> object:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)


def _list_mutated_loads(instructions: list[dis.Instruction]) -> list[dis.Instruction]:
    """Return the instructions that load an object which the code then modifies in place."""
    mutation_positions = set()
    for instruction in instructions:
        is_mutating_call = instruction.opname == "LOAD_ATTR" and instruction.argval in _MUTATING_METHODS
        if is_mutating_call or instruction.opname in ("STORE_SUBSCR", "STORE_ATTR"):
            mutation_positions.add(_get_start_position(instruction))
    # All parts of an expression such as `STATE.cache[key]` start at the same source position.
    return [
        instruction
        for instruction in instructions
        if instruction.opname in _NAME_OPERATIONS and _get_start_position(instruction) in mutation_positions
    ]


def find_mutated_variables(instructions: list[dis.Instruction], free_variables: tuple[str, ...]) -> set[str]:
    """Return the globals and `free_variables` that the code modifies, such as counters and memoization tables."""
    global_names = set()
    cell_names = set()
    stores = [instruction for instruction in instructions if instruction.opname.startswith("STORE_")]
    for instruction in (*stores, *_list_mutated_loads(instructions)):
        if instruction.opname.endswith("_GLOBAL"):
            global_names.add(instruction.argval)
        elif instruction.opname.endswith("_DEREF"):
            cell_names.add(instruction.argval)
    return global_names | cell_names.intersection(free_variables)


def find_mutated_attributes(instructions: list[dis.Instruction]) -> set[str]:
    """Return the names of the attributes that the code reads and modifies, as in `self.cache[key] = value`."""
    return {
        instruction.argval for instruction in _list_mutated_loads(instructions) if instruction.opname == "LOAD_ATTR"
    }


def may_write_files(instructions: list[dis.Instruction]) -> bool:
    """Return whether the code opens a file for writing, or calls a method that usually writes one."""
    names = {instruction.argval for instruction in instructions if instruction.opname in _NAME_OPERATIONS}
    strings = {instruction.argval for instruction in instructions if isinstance(instruction.argval, str)}
    return not names.isdisjoint(_WRITING_NAMES) or ("open" in names and not strings.isdisjoint(_WRITING_MODES))
