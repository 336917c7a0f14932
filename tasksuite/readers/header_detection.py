"""Locating the header and the data among the records of a text file or worksheet."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tasksuite.core.errors import UsageError
from tasksuite.readers.cell_parser import is_missing_marker, is_number
from tasksuite.readers.table import normalize_header

type Record = tuple[int, list[Any]]  # The line or row number on which the record starts, and its cells.

HEADER_SAMPLE_SIZE = 60  # The header is among so many first records.
_TOTAL_LABELS = ("total", "totals", "grand total", "sum")


def find_header(sample: Sequence[Record], expected_columns: Sequence[str]) -> tuple[int, int]:
    """Return the index of the header in `sample`, below any titles, and how many of `expected_columns` it has."""
    first_index = _find_first_full_record(sample)
    expected_keys = [normalize_header(name).casefold() for name in expected_columns]
    match_counts = []
    for _, cells in sample:
        keys = {normalize_header(cell).casefold() for cell in cells} if expected_keys else set()
        match_counts.append(sum(key in keys for key in expected_keys))
    rivals = [index for index, count in enumerate(match_counts) if index < first_index or count == len(expected_keys)]
    header_index = max([first_index, *rivals], key=match_counts.__getitem__)
    return header_index, match_counts[header_index]


def _find_first_full_record(sample: Sequence[Record]) -> int:
    """Return the index of the likely header: the first record that fills most of the data columns.

    If that record is mostly numbers, it is data, and the index of the record before it is returned.
    """
    occupancy = [{index for index, cell in enumerate(cells) if str(cell).strip()} for _, cells in sample]
    second_half = occupancy[len(occupancy) // 2 :]
    counts = Counter(index for indices in second_half for index in indices)
    data_indices = {index for index, count in counts.items() if 2 * count > len(second_half)}
    named_indices = data_indices - {0} if len(data_indices) > 1 else data_indices  # Column 0 may be an unnamed index.
    for record_index, indices in enumerate(occupancy):
        if indices >= named_indices or len(indices) > max(1, len(data_indices) / 2):
            number_count = sum(is_number(str(cell)) for cell in sample[record_index][1])
            is_data = record_index > 0 and 2 * number_count > len(indices)
            return record_index - 1 if is_data else record_index
    return 0


def iter_data_records(records: Iterator[Record], header: list[str], location: str) -> Iterator[Record]:
    """Yield the records that do not repeat `header`.

    Raises:
        UsageError: The last record is a row of totals. The message starts with `location` and the record's number.
    """
    first_index = next((index for index, name in enumerate(header) if name), 0)
    can_repeat = len(header) > 1 and not all(is_number(name) for name in header if name)  # `0,1` may be data too.
    total_count = 0
    is_total = False
    for record in records:
        cells = record[1]
        first_cell = str(cells[first_index]).strip("\ufeff :") if first_index < len(cells) else ""
        starts_as_header = can_repeat and first_cell == header[first_index]
        if starts_as_header and [normalize_header(cell) for cell in cells[: len(header)]] == header:
            continue
        is_total = first_cell.lower() in _TOTAL_LABELS
        total_count += is_total
        yield record
    if is_total and total_count == 1:
        values = [str(cell) for cell in cells[first_index + 1 :] if not is_missing_marker(str(cell))]
        if values and all(map(is_number, values)):
            raise UsageError(
                f"{location} {record[0]}: {first_cell!r} looks like a row of totals. Delete it, or rename it."
            )
