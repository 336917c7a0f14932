"""Choosing a column's decimal mark from its cells, the table's other columns, and the schema."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from statistics import median
from typing import NamedTuple

from tasksuite.readers.cell_parser import is_missing_marker, normalize_cell, parse_number
from tasksuite.readers.table import CELL_SEPARATOR, Table, cache_on_table
from tasksuite.readers.table_schema import MIN_CONTRARY_CELLS, NumberFormat

_SAMPLE_SIZE = 50
_AMBIGUOUS_NUMBER = r"[-+ ]*+([1-9]\d{0,2}[.,]\d{3}) *+(?=\0|$)"  # Such as 1.234 and 12,345.
_AMBIGUOUS_CELL = re.compile(rf"\0{_AMBIGUOUS_NUMBER}")
_OTHER_MARKED_CELL = re.compile(rf"\0(?!{_AMBIGUOUS_NUMBER})([^\0.,]*+[.,][^\0]*+)")
_OTHER_MARK = {".": ",", ",": "."}
_MARK_OF_DELIMITER = {",": ".", ";": ","}  # Spreadsheets write semicolons in locales with a decimal comma.


class DecimalNotation(NamedTuple):
    """The decimal mark by which a column is parsed."""

    decimal_mark: str
    ambiguous_marks: str = ""  # An ambiguous number, such as 1,234, is an error if it has one of these marks.


def resolve_decimal_notation(table: Table, column: str) -> DecimalNotation:
    """Return the decimal mark for `column`, from its cells, the table's other columns and any stored schema."""
    fitted = table.get_format(column, NumberFormat)
    notation = _infer_notation(table, column)
    if fitted is None:
        return notation
    votes = _count_column_votes(table, column)
    if fitted.decimal_mark is not None:
        if votes and votes[fitted.decimal_mark] >= votes[_OTHER_MARK[fitted.decimal_mark]]:
            return DecimalNotation(fitted.decimal_mark)
        contrary_count = _count_contrary_votes(table)
        if contrary_count == 0 and not _has_contrary_delimiter(table, fitted.decimal_mark):
            notation = DecimalNotation(fitted.decimal_mark)
        elif contrary_count < MIN_CONTRARY_CELLS:
            return _resolve_conflict(table, column, fitted)
    if not votes and _find_plausible_mark(table, column, fitted) == _OTHER_MARK[notation.decimal_mark]:
        return DecimalNotation(notation.decimal_mark, ".,")
    return notation


def fit_decimal_mark(table: Table, column: str, notation: DecimalNotation) -> str | None:
    """Return the decimal mark (point or comma) to store for `column`, or None if the table leaves it ambiguous."""
    has_points = any("." in block for block in table.raw_columns[column].blocks)
    if notation.ambiguous_marks == "" or (notation.ambiguous_marks == "," and has_points):
        return notation.decimal_mark
    return None


def uses_decimal_comma(table: Table) -> bool:
    """Return whether the table's numbers mostly have a decimal comma."""
    votes = _count_table_votes(table)
    return votes[","] > votes["."]


def _infer_notation(table: Table, column: str) -> DecimalNotation:
    """Infer the decimal mark of `column` from the unambiguous numbers and the delimiter, ignoring any schema."""
    column_votes = _count_column_votes(table, column)
    table_mark = "," if uses_decimal_comma(table) else "."
    if column_votes["."] > column_votes[","]:  # 1.5 is a number whatever other columns hold, but 1,5 may be a list.
        return DecimalNotation(".", "" if table_mark == "." else ",")
    if column_votes[table_mark] or (len(_count_table_votes(table)) == 1 and table_mark == "."):
        return DecimalNotation(table_mark)
    is_unanimous = len(_count_table_votes(table)) == 1
    if table.delimiter not in (None, ","):
        return DecimalNotation(table_mark, "" if is_unanimous else ".,")
    if table_mark == ".":
        return DecimalNotation(".", ",")
    return DecimalNotation(",", "." if is_unanimous else ".,")


def _resolve_conflict(table: Table, column: str, fitted: NumberFormat) -> DecimalNotation:
    """Choose the decimal mark of `column` when the table weakly contradicts the `fitted` one.

    An ambiguous number, such as 1,234, is then accepted only if the chosen mark alone gives it the fitted magnitude.
    """
    assert fitted.decimal_mark is not None
    plausible_mark = _find_plausible_mark(table, column, fitted)
    has_contrary_cells = bool(_count_column_votes(table, column))
    mark = _OTHER_MARK[fitted.decimal_mark] if has_contrary_cells else plausible_mark or fitted.decimal_mark
    return DecimalNotation(mark, "" if mark == plausible_mark else ".,")


def _find_plausible_mark(table: Table, column: str, fitted: NumberFormat) -> str | None:
    """Return the only decimal mark, if any, that gives ambiguous numbers such as 1,234 the `fitted` magnitude."""
    cells = list(islice(_iter_matching_cells(table, column, _AMBIGUOUS_CELL), _SAMPLE_SIZE))
    plausible_marks = []
    for mark, separator in _OTHER_MARK.items():
        values = [float(cell.replace(separator, "").replace(mark, ".")) for cell in cells]
        if values and fitted.is_plausible(median(values)):
            plausible_marks.append(mark)
    return plausible_marks[0] if len(plausible_marks) == 1 else None


def _has_contrary_delimiter(table: Table, fitted_mark: str) -> bool:
    """Return whether the delimiter differs from the schema's, and implies a decimal mark other than `fitted_mark`."""
    assert table.schema is not None
    implied_mark = _MARK_OF_DELIMITER.get(table.delimiter or "", fitted_mark)
    return table.delimiter != table.schema.delimiter and implied_mark != fitted_mark


@cache_on_table
def _count_contrary_votes(table: Table) -> int:
    """Count the sampled cells, in all columns, whose unambiguous decimal mark differs from the schema's."""
    count = 0
    for column in table.columns:
        fitted = table.get_format(column, NumberFormat)
        if fitted is not None and fitted.decimal_mark is not None:
            count += _count_column_votes(table, column)[_OTHER_MARK[fitted.decimal_mark]]
    return count


def _iter_matching_cells(table: Table, column: str, pattern: re.Pattern[str]) -> Iterator[str]:
    """Yield the last group of each match of `pattern` in the text cells of `column`.

    `pattern` must start at a cell separator and require a point or a comma, so blocks of cells with neither are
    skipped.
    """
    for block in table.raw_columns[column].blocks:
        if "." in block or "," in block:
            yield from (match[pattern.groups] for match in pattern.finditer(CELL_SEPARATOR + block))


@cache_on_table
def _count_column_votes(table: Table, column: str) -> Counter[str]:
    """Count, for each decimal mark, the sampled cells of `column` that are valid numbers only under that mark.

    The counts are empty if most of the sampled cells are not numbers.
    """
    votes = Counter[str]()
    text_count = 0
    for cell in islice(_iter_matching_cells(table, column, _OTHER_MARKED_CELL), _SAMPLE_SIZE):
        number = parse_number(normalize_cell(cell))
        if number is None:
            text_count += not is_missing_marker(cell)
        elif number.with_point is None:
            votes[","] += 1
        elif number.with_comma is None:
            votes["."] += 1
    return votes if votes.total() >= text_count else Counter()


@cache_on_table
def _count_table_votes(table: Table) -> Counter[str]:
    """Count, for each decimal mark, the sampled cells of all columns that are valid only under that mark."""
    return sum((_count_column_votes(table, column) for column in table.columns), Counter())
