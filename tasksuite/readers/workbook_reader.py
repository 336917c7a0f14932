"""Excel and OpenDocument workbooks, read by python-calamine."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile, is_zipfile

from tasksuite.core.errors import UsageError, require_extra, validate_unpacked_size
from tasksuite.readers.header_detection import HEADER_SAMPLE_SIZE, Record, find_header, iter_data_records
from tasksuite.readers.table import RawColumn, Table, build_table, format_names, match_name, normalize_header

MAX_WORKSHEET_CELLS = 30_000_000


def read_workbook(path: Path, tab: str | None, expected_columns: Sequence[str]) -> Table:
    """Read the worksheet `tab`, or else the only visible one that has `expected_columns`.

    Raises:
        UsageError: The file is damaged or empty, or the worksheet is absent, ambiguous or too large.
    """
    worksheets = _read_worksheets(path, tab)
    if not worksheets:
        raise UsageError(f"{path} is empty." if tab is None else f"The worksheet {tab!r} of {path} is empty.")
    candidates = []
    for records in worksheets.values():
        header_index, match_count = find_header(records[:HEADER_SAMPLE_SIZE], expected_columns)
        if match_count == len(expected_columns) or len(worksheets) == 1:
            candidates.append(records[header_index:])
    if len(candidates) != 1:
        raise UsageError(
            f"{path} has the worksheets {format_names(list(worksheets))}. Set family.tab to the one with the table."
        )
    (_, header_cells), *records = candidates[0]
    header = [normalize_header(name) for name in RawColumn.from_cells(header_cells).format_cells()]
    records = list(iter_data_records(iter(records), header, f"{path}, row"))
    columns = [RawColumn.from_cells([cells[index] for _, cells in records]) for index in range(len(header))]
    return build_table(str(path), header, columns, [row_number for row_number, _ in records])


def _read_worksheets(path: Path, tab: str | None) -> dict[str, list[Record]]:
    require_extra("python_calamine", "tables", "Reading a workbook")
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        content = path.read_bytes()
        if is_zipfile(io.BytesIO(content)):
            with ZipFile(io.BytesIO(content)) as archive:
                validate_unpacked_size(sum(member.file_size for member in archive.infolist()))
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as workbook:
            names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            if tab is not None:
                selected = match_name(tab, workbook.sheet_names)
                if selected is None:
                    raise UsageError(
                        f"{path} has no worksheet {tab!r}. Set family.tab to one of {format_names(names)}."
                    )
                names = [selected]
            worksheets = {name: _read_records(path, workbook, name) for name in names}
    except (BadZipFile, CalamineError, NotImplementedError, OSError, UnicodeError) as error:
        raise UsageError(f"{path} cannot be read as a workbook ({error}). Save it again, with no password.") from None
    return {name: records for name, records in worksheets.items() if records}


def _read_records(path: Path, workbook: Any, name: str) -> list[Record]:
    from python_calamine import CellError

    reports_merges = path.suffix.lower() != ".ods"  # python-calamine does not read merged cells from ODS.
    worksheet = workbook.get_sheet_by_name(name, load_merged_cells=reports_merges)
    row_count, column_count = (index + 1 for index in worksheet.end or (0, 0))
    if row_count * column_count > MAX_WORKSHEET_CELLS:
        raise UsageError(
            f"{path} reaches row {row_count:,} and column {column_count:,} of {name!r}, which is over "
            f"{MAX_WORKSHEET_CELLS:,} cells. Clear any stray cell, or save it as CSV."
        )
    grid = worksheet.to_python(skip_empty_area=False, preserve_errors=True)
    rows = [[cell.value if isinstance(cell, CellError) else cell for cell in row] for row in grid]
    for (top, left), (bottom, _) in worksheet.merged_cell_ranges if reports_merges else ():
        for row in rows[top : bottom + 1]:  # A cell that is merged over several rows is the value of each.
            row[left : left + 1] = rows[top][left : left + 1]
    return [(number, row) for number, row in enumerate(rows, 1) if any(str(cell).strip() for cell in row)]
