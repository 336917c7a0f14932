"""Parsing a column of numbers into one unit."""

import re
from collections import Counter
from math import isinf, isnan, nan

import numpy as np

from tasksuite.readers import cell_parser, units
from tasksuite.readers.decimal_marks import DecimalNotation, fit_decimal_mark, resolve_decimal_notation
from tasksuite.readers.parsed_column import CellProblem, CellState, ParsedColumn, find_first_error, has_type_majority
from tasksuite.readers.table import CELL_SEPARATOR, RawColumn, Table, cache_on_table
from tasksuite.readers.table_schema import NumberFormat

type NumberColumn = ParsedColumn[NumberFormat]

_MAX_UNIT_COUNT = 16  # A column with more distinct suffixes holds codes or text.
_NOT_A_NUMBER = CellProblem("is not a number. Correct or empty it")
_PROBLEMS = {
    CellState.WRONG_TYPE: _NOT_A_NUMBER,
    CellState.SPREADSHEET_ERROR: _NOT_A_NUMBER,
    CellState.MISPLACED: _NOT_A_NUMBER,
    CellState.AMBIGUOUS: CellProblem(
        "may have a decimal mark or a thousands separator, and the table does not settle which. "
        "Write thousands with no separator (1234), or decimals with one more digit (1.2340)",
        can_exclude_column=False,
    ),
    CellState.WRONG_NOTATION: CellProblem("has another decimal mark than the table's other numbers. Use one mark"),
    CellState.WRONG_UNIT: CellProblem("cannot be converted to the unit of the column's other numbers. Use one unit"),
}


@cache_on_table
def parse_number_column(table: Table, column: str) -> NumberColumn:
    """Parse `column` into the schema's unit, or else into its own most frequent unit."""
    raw_column = table.get_raw_column(column)
    fitted = table.get_format(column, NumberFormat)
    notation = resolve_decimal_notation(table, column)
    values, states, unit_indices, spellings = _parse_cells(raw_column, len(table), notation)
    number_mask = states == CellState.VALID
    allows_booleans = not (number_mask & (values != 0) & (values != 1)).any()  # Among ages, `no` is not an age of 0.
    if not allows_booleans or (fitted is not None and not fitted.allows_booleans):
        states[states == CellState.BOOLEAN] = CellState.MISPLACED
    unit = ""
    converted_units: list[str] = []
    if len(spellings) > 1:
        unit, converted_units = _unify_units(values, states, unit_indices, spellings)
    decimal_mark = fit_decimal_mark(table, column, notation)
    column_format = NumberFormat(decimal_mark=decimal_mark, unit=unit, allows_booleans=allows_booleans)
    matches_type = has_type_majority(states, raw_column.format_cells)
    parsed = ParsedColumn(values, column_format, matches_type, find_first_error(states, _PROBLEMS))
    if converted_units:
        parsed.warnings.append(f"Converted {', '.join(converted_units)} to {unit} in column {column!r}.")
    if fitted is None or parsed.error is not None or not number_mask.any():
        return parsed
    if unit != fitted.unit:
        _convert_to_fitted_unit(parsed, fitted, column)
    elif not unit and fitted.is_other_scale(_compute_magnitude(values)):
        parsed.warnings.append(f"The numbers in column {column!r} are far from the fitted ones. Check their unit.")
    return parsed


def _compute_magnitude(values: np.ndarray) -> float:
    """Return the median of the nonzero absolute values, or NaN if there are none."""
    magnitudes = np.abs(values)
    magnitudes = magnitudes[magnitudes > 0]
    return float(np.median(magnitudes)) if len(magnitudes) else nan


def _parse_cells(
    raw_column: RawColumn, row_count: int, notation: DecimalNotation
) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[str]]:
    """Return each row's value, state and unit index, and the units as they are spelled. Index 0 is no unit."""
    values = np.full(row_count, nan)
    states = np.full(row_count, CellState.MISSING, np.int8)
    unit_indices = np.zeros(row_count, np.int32)
    spellings = {"": 0}
    start = 0
    for block in raw_column.blocks:
        rows = slice(start, start + block.count(CELL_SEPARATOR) + 1)
        start = rows.stop
        plain_values = cell_parser.parse_plain_block(block, *notation)
        if plain_values is not None:
            values[rows] = plain_values
            states[rows] = np.where(np.isnan(plain_values), CellState.MISSING, CellState.VALID)
            continue
        distinct_cells: dict[str, int] = {}
        codes = [distinct_cells.setdefault(cell, len(distinct_cells)) for cell in block.split(CELL_SEPARATOR)]
        results = (_parse_cell(cell, notation) for cell in distinct_cells)
        cell_values, cell_states, cell_units = zip(*results, strict=True)
        values[rows] = np.array(cell_values)[codes]
        states[rows] = np.fromiter(cell_states, np.int8)[codes]
        unit_indices[rows] = np.array([spellings.setdefault(unit, len(spellings)) for unit in cell_units])[codes]
    if raw_column.typed_values is not None:
        typed_mask = ~np.isnan(raw_column.typed_values)
        values[typed_mask] = raw_column.typed_values[typed_mask]
        states[typed_mask] = np.where(np.isinf(values[typed_mask]), CellState.SPREADSHEET_ERROR, CellState.VALID)
    return values, states, unit_indices, list(spellings)


def _parse_cell(cell: str, notation: DecimalNotation) -> tuple[float, CellState, str]:
    """Return the value, the parsing state and the unit of one table cell. An unreadable value is NaN."""
    text = cell_parser.normalize_cell(cell)
    number = cell_parser.parse_number(text)
    if number is None:
        word = text.lower()
        if word in cell_parser.MISSING_MARKERS:
            return nan, CellState.MISSING, ""
        if word in cell_parser.BOOLEAN_VALUES:
            return cell_parser.BOOLEAN_VALUES[word], CellState.BOOLEAN, ""
        is_error = cell_parser.SPREADSHEET_ERROR.fullmatch(word)
        return nan, CellState.SPREADSHEET_ERROR if is_error else CellState.WRONG_TYPE, ""
    value = number.get_value(notation.decimal_mark)
    if value is None:
        return nan, CellState.WRONG_NOTATION, ""
    if notation.ambiguous_marks and None not in number and any(mark in text for mark in notation.ambiguous_marks):
        return nan, CellState.AMBIGUOUS, ""
    return value, CellState.SPREADSHEET_ERROR if isinf(value) else CellState.VALID, number.unit


def _unify_units(
    values: np.ndarray, states: np.ndarray, unit_indices: np.ndarray, spellings: list[str]
) -> tuple[str, list[str]]:
    """Convert `values` in place to the most frequent unit. Return that unit, and the units that were converted."""
    number_mask = states == CellState.VALID
    voting_mask = number_mask & ((values != 0) | (unit_indices != 0))  # A zero is often written without its unit.
    counts = np.bincount(unit_indices[voting_mask], minlength=len(spellings))
    unit_counts = Counter[str]()
    for spelling, count in zip(spellings, counts.tolist(), strict=True):
        unit_counts[spelling.strip()] += count
    used_indices = np.flatnonzero(counts).tolist()
    used_indices.sort(key=lambda index: (-unit_counts[spellings[index].strip()], spellings[index].strip()))
    if not used_indices:
        return "", []
    unit = spellings[used_indices[0]].strip()
    mismatch_mask = voting_mask & (unit_indices != used_indices[0])
    if len(used_indices) > _MAX_UNIT_COUNT:
        states[mismatch_mask] = CellState.WRONG_TYPE
        return unit, []
    has_fractions = bool((values[voting_mask] % 1).any())
    converted_units = set()
    for index in used_indices[1:]:
        rows = voting_mask & (unit_indices == index)
        converted = units.convert_unit(values[rows], spellings[index].strip(), unit)
        if converted is not None:
            if not np.array_equal(converted, values[rows]):
                converted_units.add(spellings[index].strip())
            values[rows] = converted
            mismatch_mask &= ~rows
    if mismatch_mask.any():
        are_measurements = has_fractions or _are_measurement_units([spellings[index] for index in used_indices])
        states[mismatch_mask] = CellState.WRONG_UNIT if are_measurements else CellState.WRONG_TYPE
    return unit, sorted(converted_units)


def _are_measurement_units(spellings: list[str]) -> bool:
    """Distinguish `5 kg` and `3 m`, whose units conflict, from categories such as `1a` and `2b`, or `5 Oak`."""
    are_code_letters = all(re.fullmatch("[A-Za-z]?", spelling) for spelling in spellings)
    return not are_code_letters and all(units.is_known_unit(spelling.strip()) for spelling in spellings)


def _convert_to_fitted_unit(parsed: NumberColumn, fitted: NumberFormat, column: str) -> None:
    """Convert `parsed` in place to the unit of `fitted`, and record any warning or error on it."""
    unit = parsed.column_format.unit
    if {unit, fitted.unit} == {"", "%"}:
        _rescale_percentages(parsed, fitted, column)
    elif not unit and not units.is_currency(fitted.unit) and fitted.is_other_scale(_compute_magnitude(parsed.values)):
        parsed.reject_column(
            CellProblem(f"has no unit, and is far from the fitted values in {fitted.unit}. Append its unit")
        )
    elif not unit:
        parsed.warnings.append(f"Column {column!r} has no unit, so it is read in {fitted.unit}, as it was fitted.")
    elif not fitted.unit:
        header_words = re.split(r"[\s_()\[\],]+", column)
        if units.is_currency(unit):
            parsed.warnings.append(f"Column {column!r} is in {unit}, and is compared with numbers that had no unit.")
        elif unit not in header_words:
            message = f"has the unit {unit}, but the column takes numbers with no unit. Convert them, and omit {unit}"
            parsed.reject_column(CellProblem(message))
    else:
        converted = units.convert_unit(parsed.values, unit, fitted.unit)
        if converted is None:
            parsed.reject_column(CellProblem(f"cannot be converted to {fitted.unit}, the fitted unit. Use that unit"))
        else:
            parsed.values = converted
            parsed.warnings.append(f"Converted {unit} to {fitted.unit} in column {column!r}.")


def _rescale_percentages(parsed: NumberColumn, fitted: NumberFormat, column: str) -> None:
    """Reconcile `parsed` with `fitted`, in place, when only one of the two has percent signs.

    The plain numbers are either fractions (0.85) or percentage points (85). Their magnitude decides which, and the
    column is rejected if it does not.
    """
    magnitude = _compute_magnitude(parsed.values)
    if fitted.magnitude_range is None or isnan(magnitude):
        return
    has_percent_sign = parsed.column_format.unit == "%"
    points_factor = 100 if has_percent_sign else 0.01
    are_fractions = fitted.is_plausible(magnitude)
    are_points = fitted.is_plausible(magnitude * points_factor)
    if has_percent_sign and fitted.magnitude_range[1] <= 1 and not are_fractions:
        are_points = False  # Against fitted values of at most 1, 0.5% may be an unusually small fraction.
    if are_fractions == are_points:
        notation = "as plain numbers on the fitted scale" if has_percent_sign else "with a percent sign, as fitted"
        parsed.reject_column(CellProblem(f"may be a fraction or percentage points. Write the column {notation}"))
    elif are_points:
        parsed.values = parsed.values * points_factor
        parsed.warnings.append(f"In column {column!r}, 85% is taken to equal the plain number 85.")
    else:
        parsed.warnings.append(f"In column {column!r}, 85% is taken to equal the plain number 0.85.")


def fit_number_format(parsed: NumberColumn, rows: np.ndarray) -> NumberFormat:
    """Return the column's format, with the magnitudes of `rows`."""
    magnitudes = np.abs(parsed.values[rows])
    magnitudes = magnitudes[magnitudes > 0]
    if len(magnitudes) == 0:
        return parsed.column_format
    low, high = np.quantile(magnitudes, [0.05, 0.95], method="inverted_cdf").tolist()
    return parsed.column_format.model_copy(update={"magnitude_range": (low, high)})
