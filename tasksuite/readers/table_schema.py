"""The schema that is fitted on one table, stored with a run or predictor, and used to parse later tables."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

MIN_CONTRARY_CELLS = 3  # So many cells in another notation override the schema's decimal mark or date format.
MAGNITUDE_TOLERANCE = 3  # A plausible value is within this factor of the fitted magnitudes.
_MAX_NARROW_RANGE_RATIO = 20  # Normally distributed values around zero have a ratio of 31.


class NumberFormat(BaseModel):
    """How a numeric column was written."""

    kind: Literal["number"] = "number"
    decimal_mark: str | None = None  # None if the table showed neither mark.
    unit: str = ""
    allows_booleans: bool = True  # Whether yes and no can stand for 1 and 0.
    magnitude_range: tuple[float, float] | None = None  # The 5th and 95th percentiles of nonzero absolute values.

    def is_plausible(self, magnitude: float) -> bool:
        """Return whether `magnitude` is of the order of the fitted values. It is False if none were fitted."""
        if self.magnitude_range is None:
            return False
        low, high = self.magnitude_range
        return low / MAGNITUDE_TOLERANCE <= magnitude <= high * MAGNITUDE_TOLERANCE

    def is_other_scale(self, magnitude: float) -> bool:
        """Return whether `magnitude` suggests another unit. A small value does not, if fitted ones came near zero."""
        if self.magnitude_range is None:
            return False
        low, high = self.magnitude_range
        is_too_small = magnitude < low / MAGNITUDE_TOLERANCE and high < _MAX_NARROW_RANGE_RATIO * low
        return is_too_small or magnitude > high * MAGNITUDE_TOLERANCE


class DateFormat(BaseModel):
    """How a column of dates or durations was written. A field is None if the table did not show it."""

    kind: Literal["date"] = "date"
    date_format: str | None = (
        None  # The strptime format of dates such as 01/02/2024, whose day and month are ambiguous.
    )
    is_duration: bool | None = None
    time_zone: Literal["none", "utc", "offset"] | None = None
    value_range: tuple[float, float] | None = None  # Seconds since 1970.


class NameFormat(BaseModel):
    """How a column of class, task or group names was written."""

    kind: Literal["name"] = "name"
    literal_markers: list[str] = []  # Names that are spelled like a missing value, such as the region NA.
    is_case_sensitive: bool = False  # Whether names that differ only in letter case are distinct.
    is_explicit: bool = False  # Whether the names are Python values, of which only None and NaN are missing.


type ColumnFormat = Annotated[NumberFormat | DateFormat | NameFormat, Field(discriminator="kind")]


class TableSchema(BaseModel):
    """The names and formats of a training table's columns, by which later tables are parsed consistently."""

    formats: dict[str, ColumnFormat] = {}  # By column name.
    delimiter: str | None = None  # None unless the source was delimited text with several columns.
    target_columns: list[str] = []
    array_columns: list[str] = []  # For a learner that takes arrays: the column of each input, in order.

    def merge(self, newer: TableSchema) -> TableSchema:
        """Return a schema with the types and units of this one, and the notation and new columns of `newer`."""
        formats = dict(self.formats)
        columns_by_key = {column.casefold(): column for column in formats}
        for new_column, new_format in newer.formats.items():
            column = new_column if new_column in formats else columns_by_key.get(new_column.casefold(), new_column)
            old_format = formats.setdefault(column, new_format)
            if old_format.kind == new_format.kind:
                fields = ("decimal_mark", "date_format", "literal_markers", "is_case_sensitive")
                notation = {name: getattr(new_format, name) for name in fields if getattr(new_format, name, None)}
                formats[column] = old_format.model_copy(update=notation)
        return TableSchema(
            formats=formats,
            delimiter=newer.delimiter or self.delimiter,
            target_columns=self.target_columns or newer.target_columns,
            array_columns=self.array_columns or newer.array_columns,
        )
