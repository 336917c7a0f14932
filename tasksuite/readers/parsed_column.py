"""The result of parsing a column, and the errors that name its first invalid cell."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from tasksuite.core.errors import UsageError
from tasksuite.readers.table import Table

_MIN_MEASUREMENT_COUNT = 8  # Fewer distinct numbers may be levels, as in 1, 2, 3 and 4+.
# A bound, an approximation, a footnote mark, an uncertainty, or a sign after an integer.
_QUALIFIED_NUMBER = re.compile(r"\s*+(?:[<>≤≥~≈]=? ?-?[\d.,]++|-?[\d.,]++ ?(?:[-+*†‡]++|± ?[\d.,]++))\s*+")


class CellState(IntEnum):
    """The result of parsing one cell."""

    MISSING = auto()
    VALID = auto()
    BOOLEAN = auto()
    DURATION = auto()
    WRONG_TYPE = auto()
    SPREADSHEET_ERROR = auto()
    AMBIGUOUS = auto()
    WRONG_NOTATION = auto()  # Another decimal mark, or order of day and month, than the column's.
    WRONG_UNIT = auto()
    SHORT_YEAR = auto()
    MISPLACED = auto()  # A boolean among numbers, or a duration among dates.


class CellProblem(NamedTuple):
    """The reason why a cell is invalid, for an error message."""

    message: str  # Completes "CELL in column NAME ...", and ends with the remedy and no full stop.
    can_exclude_column: bool = True  # Whether family.categorical and family.ignore are remedies too.


@dataclass(eq=False)
class ParsedColumn[Format]:
    """The values of a column under one type, with its detected format and its first error."""

    values: np.ndarray  # row; float64, and NaN where the cell is missing
    column_format: Format
    matches_type: bool = True  # Whether the column is of this type, even if some cells are invalid.
    error: tuple[int, CellProblem] | None = None  # The first invalid cell's row.
    warnings: list[str] = field(default_factory=list)

    def reject_column(self, problem: CellProblem) -> None:
        """Attach a problem of the entire column to its first value."""
        self.error = (int(np.isnan(self.values).argmin()), problem)

    def get_values(self, table: Table, column: str) -> np.ndarray:
        """Return a copy of the values, or raise a UsageError that names the first invalid cell."""
        if self.error is None:
            return self.values.copy()
        row, problem = self.error
        cell = table.raw_columns[column].format_cells()[row].strip()
        excerpt = cell if len(cell) <= 60 else cell[:57] + "..."
        message = f"{table.describe_row(row)}: {excerpt!r} in column {column!r} {problem.message}"
        if problem.can_exclude_column and table.suggests_options and table.schema is None:
            message += ", or name the column in family.categorical or family.ignore"
        raise UsageError(f"{message}.")


def find_first_error(states: np.ndarray, problems: Mapping[CellState, CellProblem]) -> tuple[int, CellProblem] | None:
    """Return the first row whose state is in `problems`, with its problem."""
    invalid_mask = np.isin(states, list(problems))
    if not invalid_mask.any():
        return None
    row = int(invalid_mask.argmax())
    return row, problems[CellState(states[row])]


def has_type_majority(states: np.ndarray, get_cells: Callable[[], list[str]]) -> bool:
    """Return whether the cells of the wrong type are few enough to be mistakes, and not categories."""
    wrong_mask = states == CellState.WRONG_TYPE
    matching_mask = ~np.isin(states, (CellState.MISSING, CellState.WRONG_TYPE, CellState.SPREADSHEET_ERROR))
    wrong_count = int(wrong_mask.sum())
    matching_count = int(matching_mask.sum())
    if wrong_count == 0 or matching_count > 4 * wrong_count or (wrong_count == 1 and matching_count > 1):
        return True
    if matching_count < _MIN_MEASUREMENT_COUNT:
        return False
    cells = np.array(get_cells(), object)
    distinct_count = len(set(cells[matching_mask]))
    wrong_cells = set(cells[wrong_mask])
    if distinct_count >= _MIN_MEASUREMENT_COUNT and all(map(_QUALIFIED_NUMBER.fullmatch, wrong_cells)):
        return True
    # Many distinct measurements and one frequent placeholder, such as `unknown` or `<0.5`, are not categories.
    return distinct_count >= 20 * len(wrong_cells)
