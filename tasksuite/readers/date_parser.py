"""Parsing a column of dates or durations into seconds. pandas parses each listed format.

The formats are listed because a lenient parser such as dateutil also reads `1.2.3` and `5 may` as dates, and guesses
the order of day and month for each cell.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tasksuite.readers.cell_parser import MAX_CELL_LENGTH, MISSING_MARKERS, normalize_cell
from tasksuite.readers.number_parser import parse_number_column
from tasksuite.readers.parsed_column import CellProblem, CellState, ParsedColumn, find_first_error, has_type_majority
from tasksuite.readers.table import Table, cache_on_table
from tasksuite.readers.table_schema import MIN_CONTRARY_CELLS, DateFormat

type DateColumn = ParsedColumn[DateFormat]

_DAY = 86_400
_EXCEL_EPOCH = -25_569 * _DAY  # 1899-12-30
_RANGE_MARGIN = 20 * 365 * _DAY  # A number is read as a date only if it lies this near to the fitted dates.

_YEAR_FIRST_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%Y/%m")
_DAY_FIRST_FORMATS = ("%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y")
_MONTH_FIRST_FORMATS = ("%m/%d/%Y", "%m.%d.%Y", "%m-%d-%Y")
_MONTH_NAME_FORMATS = ("%d %b %Y", "%b %d %Y", "%Y %b %d", "%b %Y")
_SHORT_YEAR_FORMATS = ("%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%m-%y", "%m-%d-%y", "%d %b %y")
_TIME_FORMATS = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M:%S%p", "%I:%M%p", "%I:%M:%S.%f%p")

_ISO_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?)?")
_CLOCK = r"\d+:[0-5]\d(?::[0-5]\d(?:[.,]\d+)?)?(?: ?[AP]M)?"
_TIME_SUFFIX = re.compile(rf"(?:^|T|,? +| AT )({_CLOCK}) ?((?:Z|UTC|GMT)?(?:[-+]\d\d(?::?\d\d)?)?)$")
_DAY_COUNT = re.compile(r"(?:(-?\d+) DAYS?,? \+?)?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
_WEEKDAY_OR_ORDINAL = re.compile(r"^(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? |(?<=\d)(?:ST|ND|RD|TH)\b")
_VERSION_OR_CODE = re.compile(r"\d[-.]\d+[-.]\d\d|\d+[-.]\d[-.]\d\d?|(?!19|20)\d{4}[-/]\d+|\d{4}[-/]\d")
_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_MONTH_ABBREVIATIONS = {month: month[:3] for month in _MONTHS.split()} | {"SEPT": "SEP"}

_WRITE_ISO = "Write the dates as year-month-day, as in 2024-01-31"
_PROBLEMS = {
    CellState.WRONG_TYPE: CellProblem(f"is not a date. {_WRITE_ISO}"),
    CellState.MISPLACED: CellProblem(f"is a time with no day, among dates. {_WRITE_ISO}"),
    CellState.SHORT_YEAR: CellProblem(f"has a year of two digits. {_WRITE_ISO}"),
    CellState.AMBIGUOUS: CellProblem(
        f"may have the day or the month first, and the column does not settle which. {_WRITE_ISO}", False
    ),
    CellState.WRONG_NOTATION: CellProblem(
        f"has the day and the month in another order than the column's other dates. {_WRITE_ISO}", False
    ),
}


class _DateCells:
    """Distinct cells, parsed both day first and month first, in seconds since 1970. UTC is the default zone."""

    def __init__(self, cells: Sequence[str]) -> None:
        """Parse each text in `cells` as a date, time or duration, under both the day-first and month-first order."""
        self.texts = [normalize_cell(cell).upper() for cell in cells]
        self.states = np.full(len(cells), CellState.WRONG_TYPE, np.int8)
        self.day_first = np.full(len(cells), np.nan)
        self.month_first = np.full(len(cells), np.nan)
        self.zone_offsets = np.full(len(cells), np.nan)
        iso_indices = []
        split_cells = {}
        for index, text in enumerate(self.texts):
            if _ISO_TIMESTAMP.fullmatch(text):
                iso_indices.append(index)
            elif text.lower() in MISSING_MARKERS:
                self.states[index] = CellState.MISSING
            elif len(text) <= MAX_CELL_LENGTH and not self._parse_duration(index, text):
                match = _TIME_SUFFIX.search(text) if ":" in text else None
                split_cells[index] = (text[: match.start()], *match.groups()) if match else (text, "0:00", "")
        self._store_values(iso_indices, _parse_formats([self.texts[index] for index in iso_indices], ["ISO8601"]))
        if split_cells:
            self._parse_split_cells(np.array(list(split_cells)), *zip(*split_cells.values(), strict=True))

    def _store_values(self, indices: Any, day_first: np.ndarray, month_first: np.ndarray | None = None) -> None:
        """Store the seconds of the cells at `indices` under each date order. A cell with NaN in both is invalid."""
        self.day_first[indices] = day_first
        self.month_first[indices] = day_first if month_first is None else month_first
        is_invalid = np.isnan(self.day_first[indices]) & np.isnan(self.month_first[indices])
        self.states[indices] = np.where(is_invalid, CellState.WRONG_TYPE, CellState.VALID)

    def _parse_duration(self, index: int, text: str) -> bool:
        """If `text` is a duration such as `2 DAYS 3:04`, store its seconds at `index`. Return whether it is one."""
        match = _DAY_COUNT.fullmatch(text)
        if match:
            days, hours, minutes, seconds = map(float, match.groups("0"))
            self.day_first[index] = self.month_first[index] = days * _DAY + hours * 3600 + minutes * 60 + seconds
            self.states[index] = CellState.DURATION
        return match is not None

    def _parse_split_cells(
        self, indices: np.ndarray, days: Sequence[str], times: Sequence[str], zones: Sequence[str]
    ) -> None:
        """Parse and store the cells at `indices`, each already split into its date, time of day and time zone."""
        time_codes, time_texts = _factorize_texts(times)
        time_texts = [text.replace(",", ".").replace(" ", "") for text in time_texts]
        seconds = (_parse_formats(time_texts, _TIME_FORMATS) % _DAY)[time_codes]
        zone_codes, zone_texts = _factorize_texts(zones)
        self.zone_offsets[indices] = np.array([_parse_zone_offset(text) for text in zone_texts])[zone_codes]
        seconds -= np.nan_to_num(self.zone_offsets[indices])
        day_codes, day_texts = _factorize_texts(days)
        is_time_only = np.array([text == "" for text in day_texts])
        day_texts = [_normalize_day(text) for text in day_texts]
        midnights = _parse_formats(day_texts, _YEAR_FIRST_FORMATS + _MONTH_NAME_FORMATS)
        midnights[is_time_only] = 0
        day_first = _parse_formats(day_texts, _DAY_FIRST_FORMATS, midnights)
        month_first = _parse_formats(day_texts, _MONTH_FIRST_FORMATS, midnights)
        self._store_values(indices, day_first[day_codes] + seconds, month_first[day_codes] + seconds)
        self.states[indices[is_time_only[day_codes] & ~np.isnan(seconds)]] = CellState.DURATION
        full_years = np.fmin(day_first, month_first)
        has_short_year = np.isnan(full_years) & ~np.isnan(_parse_formats(day_texts, _SHORT_YEAR_FORMATS, full_years))
        self.states[indices[has_short_year[day_codes]]] = CellState.SHORT_YEAR

    def find_separator(self, mask: np.ndarray) -> str:
        """Return the character between day and month in the first cell of `mask`."""
        match = re.search(r"\d([-/.])", self.texts[int(mask.argmax())])
        assert match is not None
        return match[1]


def _factorize_texts(texts: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    codes, distinct_texts = pd.factorize(np.array(texts, object))
    return codes, distinct_texts.tolist()


def _normalize_day(text: str) -> str:
    """Remove weekdays, ordinal suffixes and the punctuation around month names. A version or a code becomes empty."""
    text = _WEEKDAY_OR_ORDINAL.sub("", text)
    if re.search("[A-Z]", text):
        words = [_MONTH_ABBREVIATIONS.get(word, word) for word in re.split(r"[-/., ]+", text)]
        return " ".join(words) if len(words) > 1 else ""  # pandas would read NOW and TODAY.
    return "" if _VERSION_OR_CODE.fullmatch(text) else text.replace(". ", ".")


def _parse_zone_offset(text: str) -> float:
    """Return the seconds by which a zone such as `UTC+02:00` is ahead of UTC, or NaN if `text` is empty."""
    if not text:
        return np.nan
    offset = text.lstrip("ZUTCGM").replace(":", "").ljust(5, "0")
    return (int(offset[1:3]) * 3600 + int(offset[3:]) * 60) * (-1 if offset[0] == "-" else 1)


def _parse_formats(texts: list[str], formats: Sequence[str], known: np.ndarray | None = None) -> np.ndarray:
    """Return the seconds of each text under the first format that fits, or NaN. `known` values are retained."""
    seconds = np.full(len(texts), np.nan) if known is None else known.copy()
    text_array = np.array(texts, object)
    for date_format in formats:
        pending_mask = np.isnan(seconds)
        if pending_mask.any():
            timestamps = pd.to_datetime(text_array[pending_mask], format=date_format, errors="coerce", cache=False)
            microseconds = timestamps.as_unit("us").to_numpy() - np.datetime64(0, "us")
            seconds[pending_mask] = microseconds / np.timedelta64(1, "s")
    return seconds


def has_any_date(cells: Sequence[str]) -> bool:
    """Return whether any of `cells` is a date or a duration."""
    candidates = [cell for cell in cells if len(cell) <= MAX_CELL_LENGTH and re.search(r"\d[-/.: ]|[-/., ]\d{4}", cell)]
    return bool(candidates) and bool((_DateCells(candidates).states != CellState.WRONG_TYPE).any())


@cache_on_table
def parse_date_column(table: Table, column: str) -> DateColumn:
    """Parse `column` into seconds. If the schema says that it holds dates, numbers such as Unix times count too."""
    raw_column = table.get_raw_column(column)
    fitted = table.get_format(column, DateFormat)
    codes, distinct_cells = _factorize_texts(raw_column.format_cells())
    cells = _DateCells(distinct_cells)
    date_mask = cells.states == CellState.VALID
    values, date_format = _resolve_day_order(cells, fitted)
    is_duration = None
    if date_mask.any():
        cells.states[cells.states == CellState.DURATION] = CellState.MISPLACED
        is_duration = False
    elif (cells.states == CellState.DURATION).any():
        is_duration = True
    column_format = DateFormat(date_format=date_format, is_duration=is_duration, time_zone=_classify_zones(cells))
    states = cells.states[codes]
    matches_type = has_type_majority(states, raw_column.format_cells)
    parsed = ParsedColumn(values[codes], column_format, matches_type, find_first_error(states, _PROBLEMS))
    if fitted is not None and is_duration is None:
        _parse_numeric_dates(parsed, table, column, fitted)
    elif fitted is not None and parsed.error is None:
        _validate_against_schema(parsed, fitted)
    return parsed


def _resolve_day_order(cells: _DateCells, fitted: DateFormat | None) -> tuple[np.ndarray, str | None]:
    """Return the values under one order of day and month, and its format if known. Mark the cells that do not fit."""
    date_mask = cells.states == CellState.VALID
    day_only_mask = date_mask & np.isnan(cells.month_first)
    month_only_mask = date_mask & np.isnan(cells.day_first)
    is_day_first = day_only_mask.sum() >= month_only_mask.sum()
    evidence_mask = day_only_mask if is_day_first else month_only_mask
    cells.states[month_only_mask if is_day_first else day_only_mask] = CellState.WRONG_NOTATION
    ambiguous_mask = date_mask & ~day_only_mask & ~month_only_mask & (cells.day_first != cells.month_first)
    date_format = None
    if (evidence_mask | ambiguous_mask).any():
        separator = cells.find_separator(evidence_mask | ambiguous_mask)
        day_format = separator.join(["%d", "%m", "%Y"])
        month_format = separator.join(["%m", "%d", "%Y"])
        fitted_format = fitted.date_format if fitted and fitted.date_format in (day_format, month_format) else None
        observed_format = day_format if is_day_first else month_format
        if not evidence_mask.any():
            date_format = fitted_format
        elif fitted_format in (None, observed_format) or evidence_mask.sum() >= MIN_CONTRARY_CELLS:
            date_format = observed_format
        if date_format is None:
            cells.states[ambiguous_mask] = CellState.AMBIGUOUS
        else:
            is_day_first = date_format == day_format
    return cells.day_first if is_day_first else cells.month_first, date_format


def _classify_zones(cells: _DateCells) -> Any:
    """Return the column's `DateFormat.time_zone`: "offset", "utc", "none", or None if no cell has a time of day."""
    offsets = cells.zone_offsets[~np.isnan(cells.zone_offsets)]
    if len(offsets):
        return "offset" if offsets.any() else "utc"
    return "none" if any(":" in text for text in cells.texts) else None


def _validate_against_schema(parsed: DateColumn, fitted: DateFormat) -> None:
    """Mark the column `parsed` as invalid if it differs from the `fitted` format in type or in having a time zone."""
    observed = parsed.column_format
    if fitted.is_duration not in (None, observed.is_duration):
        expected = "times with no day" if fitted.is_duration else "dates"
        parsed.reject_column(CellProblem(f"is not of the fitted type. Write the column as {expected}"))
    elif (fitted.time_zone, observed.time_zone) == ("offset", "none"):
        parsed.reject_column(
            CellProblem("has no time zone, but the fitted times had one. Append its offset, as in +02:00")
        )
    elif (fitted.time_zone, observed.time_zone) == ("none", "offset"):
        parsed.reject_column(
            CellProblem("has a time zone, but the fitted times had none. Write it in their zone, without it")
        )


def _parse_numeric_dates(parsed: DateColumn, table: Table, column: str, fitted: DateFormat) -> None:
    """Read numbers as dates, if exactly one convention puts them all near the fitted dates."""
    numbers = parse_number_column(table, column)
    if fitted.value_range is None or fitted.is_duration or numbers.error is not None or numbers.column_format.unit:
        return
    present_mask = ~np.isnan(numbers.values)
    unix_seconds = np.where(np.abs(numbers.values) >= 1e8, numbers.values, np.nan)  # Smaller ones are not timestamps.
    serial_days = np.where(np.abs(numbers.values - 2000) > 200, numbers.values, np.nan)  # 1800 to 2200 may be years.
    compact_dates = [f"{value:.0f}" if 1e7 <= value < 1e8 else "" for value in numbers.values]
    readings = {
        "Excel serial dates": _EXCEL_EPOCH + serial_days * _DAY,
        "dates of the form YYYYMMDD": _parse_formats(compact_dates, ["%Y%m%d"]),
        "Unix times in seconds": unix_seconds,
        "Unix times in milliseconds": np.where(np.abs(unix_seconds) >= 1e11, unix_seconds / 1000, np.nan),
    }
    low, high = fitted.value_range
    plausible = [
        name
        for name, seconds in readings.items()
        if ((seconds >= low - _RANGE_MARGIN) & (seconds <= high + _RANGE_MARGIN))[present_mask].all()
    ]
    if len(plausible) == 1:
        parsed.values = readings[plausible[0]]
        parsed.error = None
        parsed.warnings.append(f"Read the numbers in column {column!r} as {plausible[0]}.")


def fit_date_format(parsed: DateColumn, rows: np.ndarray) -> DateFormat:
    """Return the column's format, with the range of `rows`."""
    values = parsed.values[rows]
    values = values[~np.isnan(values)]
    if len(values) == 0:
        return parsed.column_format
    return parsed.column_format.model_copy(update={"value_range": (float(values.min()), float(values.max()))})
