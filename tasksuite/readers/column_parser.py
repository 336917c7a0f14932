"""A table's columns as numbers, timestamps, names or texts. Every file format gives the same values."""

from typing import Literal

import numpy as np

from tasksuite.readers import cell_parser
from tasksuite.readers.date_parser import fit_date_format, has_any_date, parse_date_column
from tasksuite.readers.name_parser import factorize_names, normalize_text
from tasksuite.readers.number_parser import fit_number_format, parse_number_column
from tasksuite.readers.parsed_column import ParsedColumn
from tasksuite.readers.table import CELL_SEPARATOR, Table, cache_on_table
from tasksuite.readers.table_schema import DateFormat, NumberFormat
from tasksuite.readers.units import is_currency

type ColumnType = Literal["number", "date", "category", "empty"]

_SAMPLED_BLOCK_COUNT = 4


@cache_on_table
def infer_column_type(table: Table, column: str) -> ColumnType:
    """Return the type of `column`. A few invalid cells do not make it a category: parsing it reports them."""
    if table.get_raw_column(column).is_categorical:
        return "category"
    sample = _sample_text_cells(table, column)
    if sample is None or any(map(_may_be_number, sample)):
        numbers = parse_number_column(table, column)
        if numbers.error is None and np.isnan(numbers.values).all():
            return "empty"
        if numbers.matches_type:
            return "number"
    if sample is not None and not has_any_date(sample):
        return "category"
    return "date" if parse_date_column(table, column).matches_type else "category"


def _sample_text_cells(table: Table, column: str) -> list[str] | None:
    """Return a sample of the distinct, non-missing text cells of `column`.

    The result is None if the column has typed numbers, or if at least half of the sampled cells are missing.
    """
    raw_column = table.raw_columns[column]
    if raw_column.typed_values is not None and not np.isnan(raw_column.typed_values).all():
        return None
    blocks = raw_column.blocks[:: max(1, len(raw_column.blocks) // _SAMPLED_BLOCK_COUNT)]
    cells = CELL_SEPARATOR.join(blocks).split(CELL_SEPARATOR)
    sample = {cell for cell in set(cells) if not cell_parser.is_missing_marker(cell)}
    return list(sample) if 2 * sum(map(sample.__contains__, cells)) > len(cells) else None


def _may_be_number(cell: str) -> bool:
    text = cell_parser.normalize_cell(cell)
    is_word = text.lower() in cell_parser.BOOLEAN_VALUES or cell_parser.SPREADSHEET_ERROR.fullmatch(text) is not None
    return is_word or cell_parser.parse_number(text) is not None


def parse_numbers(table: Table, column: str) -> np.ndarray:
    """Return float64 values, with NaN where a cell is missing. Booleans are 1 and 0.

    Raises:
        UsageError: A cell is invalid or ambiguous, or its unit cannot be converted.
    """
    return parse_number_column(table, column).get_values(table, column)


def parse_dates(table: Table, column: str) -> np.ndarray:
    """Return seconds since 1970 in UTC, or the seconds of durations, with NaN where a cell is missing.

    Raises:
        UsageError: A cell is invalid or ambiguous.
    """
    return parse_date_column(table, column).get_values(table, column)


def is_numeric(table: Table, column: str) -> bool:
    """Return whether the cells of `column` are numbers, apart from a few invalid ones."""
    return parse_number_column(table, column).matches_type


def parse_timestamps(table: Table, column: str) -> np.ndarray:
    """Return `parse_numbers` for a column of numbers, and otherwise `parse_dates`."""
    return parse_numbers(table, column) if is_numeric(table, column) else parse_dates(table, column)


def parse_names(table: Table, column: str) -> np.ndarray:
    """Return an object array of str, with "" for an empty cell. Integers and ISO dates have one spelling each."""
    codes, names = factorize_names(table, column)
    return names[codes]


def parse_texts(table: Table, column: str) -> list[str]:
    """Return free text, stripped, in NFC, and with line feeds as line ends."""
    if infer_column_type(table, column) in ("number", "date"):  # Typed formats do not retain the spelling of these.
        return list(parse_names(table, column))
    return [normalize_text(cell) for cell in table.get_raw_column(column).format_cells()]


def find_missing(names: np.ndarray) -> np.ndarray:
    """Return the mask of `names` that are empty or a conventional spelling of a missing value."""
    markers = {name for name in set(names) if cell_parser.is_missing_marker(name)}
    return np.fromiter((name in markers for name in names), bool, len(names))


def has_named_unit(table: Table, column: str) -> bool:
    """Return whether the numbers of `column` have a unit other than a percent sign or a currency."""
    unit = parse_number_column(table, column).column_format.unit
    return unit not in ("", "%") and not is_currency(unit)


def fit_column_format(table: Table, column: str, is_date: bool, rows: np.ndarray) -> NumberFormat | DateFormat:
    """Return the format of a column of numbers or dates, with the range of values in `rows`."""
    if is_date:
        return fit_date_format(parse_date_column(table, column), rows)
    return fit_number_format(parse_number_column(table, column), rows)


def list_conversion_warnings(table: Table) -> list[str]:
    """Return a sentence for each conversion that was applied to a column that has been parsed."""
    parsed_columns = [result for result in table.cache.values() if isinstance(result, ParsedColumn)]
    return [warning for parsed in parsed_columns if parsed.error is None for warning in parsed.warnings]
