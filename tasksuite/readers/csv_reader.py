"""Delimited text. The standard `csv` module splits it, with the delimiter under which the header fits the rows.

`csv.Sniffer`, CleverCSV and DuckDB cannot use the expected column names, and misjudge short files that have a title
line, decimal commas or one column.
"""

import csv
import io
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from tasksuite.core.errors import UsageError
from tasksuite.readers.header_detection import HEADER_SAMPLE_SIZE, Record, find_header, iter_data_records
from tasksuite.readers.table import BLOCK_SIZE, CELL_SEPARATOR, RawColumn, Table, build_table, normalize_header

_NO_DELIMITER = "\x1f"  # For a file of one column: the csv module requires some character.
_DELIMITER_DECLARATION = re.compile(rb'(?:\xef\xbb\xbf)?"?sep=([,;\t|:])"?[,;\t ]*[\r\n]', re.IGNORECASE)
_QUOTING_EVIDENCE = re.compile(rb'\A(?:\xef\xbb\xbf)?"|[\t\n]"[^"\t\n]*""')  # A quoted header, or an escaped quote.


class _QuotingError(UsageError):
    pass


class _Layout(NamedTuple):
    delimiter: str
    header_line: int
    field_count: int


def read_csv(source: str, data: bytes, suffix: str, expected_columns: Sequence[str]) -> Table:
    """Read delimited text.

    Args:
        source: The file's name in messages.
        data: Valid UTF-8.
        suffix: The file's suffix. A `.tsv` or `.txt` file of one column may hold commas, and no tabs.
        expected_columns: Names that identify the header.

    Raises:
        UsageError: The file is empty, a quote is not closed, or a row has the wrong number of fields.
    """
    field_size_limit = csv.field_size_limit(2**31 - 1)
    try:
        layout = _detect_layout(source, data, suffix, expected_columns)
        return _read_rows(source, data, layout, quote='"')
    except _QuotingError as error:
        # Many programs write tab-separated text with no quoting, so that a quote is an ordinary character.
        if layout.delimiter == "\t" and not _QUOTING_EVIDENCE.search(data):
            with suppress(UsageError):
                return _read_rows(source, data, layout, quote=None)
        raise UsageError(str(error)) from None
    finally:
        csv.field_size_limit(field_size_limit)


def _iter_records(
    source: str, data: bytes, delimiter: str, field_count: int = 0, quote: str | None = '"'
) -> Iterator[Record]:
    """Yield the nonempty records. Quoting is validated only if `field_count` is known."""
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig")
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=field_count > 0)
    line = 1
    try:
        for cells in reader:
            if field_count > 1 and delimiter == "\t" and reader.line_num > line:
                tab_counts = {part.count("\t") for part in "\t".join(cells).split("\n") if part}
                if tab_counts == {field_count - 1} and "\t" in "".join(cells):  # Two stray quotes joined full rows.
                    raise csv.Error
            if cells and (cells[0].strip() or "".join(cells).strip()):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        excerpt = data.splitlines()[line - 1].decode("utf-8-sig")[:60]
        raise _QuotingError(
            f"{source}, line {line}: a quote in {excerpt!r} does not close its value. Put the whole value in quotes, "
            'and write each quote inside it twice ("").'
        ) from None


def _detect_layout(source: str, data: bytes, suffix: str, expected_columns: Sequence[str]) -> _Layout:
    """Return the delimiter, header line and field count that best fit `expected_columns` and the first rows."""
    declaration = _DELIMITER_DECLARATION.match(data)
    default_delimiter = "\t" if suffix in (".tsv", ".txt") else _NO_DELIMITER
    delimiters = declaration[1].decode() if declaration else "\t;|," + default_delimiter
    first_line = 2 if declaration else 1
    ranks = {}
    for delimiter in delimiters:
        records = islice(_iter_records(source, data, delimiter), HEADER_SAMPLE_SIZE)
        sample = [(line, cells) for line, cells in records if line >= first_line]
        if not sample:
            continue
        header_index, match_count = find_header(sample, expected_columns)
        header_line, header = sample[header_index]
        field_count, consistency = _measure_rows(header, [cells for _, cells in sample[header_index + 1 :]])
        rank = (match_count, consistency, -header_line, field_count > 1, delimiter == default_delimiter)
        ranks[_Layout(delimiter, header_line, field_count)] = rank
    if not ranks:
        raise UsageError(f"{source} is empty.")
    return max(ranks, key=ranks.__getitem__)


def _measure_rows(header: list[str], rows: list[list[str]]) -> tuple[int, float]:
    """Return the number of fields per row, and the fraction of `rows` that have that many.

    The fraction is 0 if the rows do not fit `header`, or have one field, which is no evidence for a delimiter.
    """
    field_count, row_count = Counter(map(len, rows or [header])).most_common(1)[0]
    named_count = max(number for number, name in enumerate(header, 1) if name.strip())
    has_unnamed_values = any(cell.strip() for row in rows if len(row) == field_count for cell in row[len(header) :])
    if field_count < named_count or has_unnamed_values:  # Any other difference is only in trailing delimiters.
        return len(header), 0.0
    return field_count, row_count / max(len(rows), 1) if field_count > 1 else 0.0


def _read_rows(source: str, data: bytes, layout: _Layout, quote: str | None) -> Table:
    """Parse `data` into a table. Rows are packed one block at a time, so few cells are Python strings at once."""
    delimiter, header_line, field_count = layout
    records = _iter_records(source, data, delimiter, field_count, quote)
    header_cells = next(cells for line, cells in records if line >= header_line)
    header = [normalize_header(cell) for cell in header_cells[:field_count]]
    header += [""] * (field_count - len(header))
    records = iter_data_records(records, header, f"{source}, line")
    line_numbers = array("q")
    blocks = []
    while batch := list(islice(records, BLOCK_SIZE)):
        for line, cells in batch:
            if len(cells) != field_count:
                is_long = len(cells) > field_count
                remedy = f"Quote each value that holds {delimiter!r}" if is_long else "Complete or delete the row"
                raise UsageError(
                    f"{source}, line {line}: {delimiter.join(cells)[:60]!r} should have {field_count} fields, but has "
                    f"{len(cells)}. {remedy}."
                )
        line_numbers.extend(line for line, _ in batch)
        blocks.append([CELL_SEPARATOR.join(column) for column in zip(*(cells for _, cells in batch), strict=True)])
    columns = [RawColumn(tuple(block[index] for block in blocks)) for index in range(field_count)]
    table = build_table(source, header, columns, line_numbers, "line")
    return replace(table, delimiter=delimiter) if field_count > 1 else table
