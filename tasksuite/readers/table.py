"""A table of unparsed columns, whose rows can be traced to their source."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from difflib import get_close_matches
from functools import wraps
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from tasksuite.core.errors import UsageError
from tasksuite.readers.table_schema import TableSchema

# A column's text is stored in blocks: strings of BLOCK_SIZE cells. One str per cell would take ten times the memory.
CELL_SEPARATOR = "\0"
BLOCK_SIZE = 512
_EMPTY_CELL = re.compile(r"\0\s*+\0")
_MAX_LISTED_NAMES = 40


def pack_cells(cells: Sequence[str] | np.ndarray) -> tuple[str, ...]:
    """Join each run of `BLOCK_SIZE` table cells into one string, which takes less memory than a string per cell."""
    return tuple(CELL_SEPARATOR.join(cells[start : start + BLOCK_SIZE]) for start in range(0, len(cells), BLOCK_SIZE))


def _find_nonempty_cells(block: str) -> np.ndarray:
    """Return which cells are not blank, in a `block` of cell texts that are joined by `CELL_SEPARATOR`."""
    if _EMPTY_CELL.search(CELL_SEPARATOR + block + CELL_SEPARATOR):
        return np.array([bool(cell.strip()) for cell in block.split(CELL_SEPARATOR)])
    return np.ones(block.count(CELL_SEPARATOR) + 1, bool)


@dataclass(frozen=True, eq=False)
class RawColumn:
    """The cells of one column, as text or as the numbers that a typed source provided."""

    blocks: tuple[str, ...]  # Empty if every cell is typed.
    typed_values: np.ndarray | None = None  # row; NaN where the cell is text
    is_categorical: bool = False
    nested_mask: np.ndarray | None = None  # row; True where the cell was a list, an array or a mapping

    @staticmethod
    def from_series(series: pd.Series) -> RawColumn:
        """Copy a pandas column."""
        if isinstance(series.dtype, np.dtype) and series.dtype.kind in "iuf":
            return RawColumn((), series.to_numpy(copy=True))
        cells = series.astype(object).to_numpy(copy=True)
        cells[series.isna().to_numpy()] = ""
        typed_values = np.full(len(cells), np.nan)
        nested_mask = np.zeros(len(cells), bool)
        for row, cell in enumerate(cells):
            if isinstance(cell, str):
                text = cell
            elif isinstance(cell, Decimal) and cell == cell.to_integral():
                text = str(cell.to_integral())
            elif isinstance(cell, float | np.floating | Decimal):
                typed_values[row] = cell  # As text, its decimal point could be ambiguous.
                text = ""
            elif isinstance(cell, bytes):
                text = cell.decode(errors="backslashreplace")
            elif pd.api.types.is_list_like(cell):
                nested_mask[row] = True
                text = "[...]"
            else:
                text = str(cell)
            cells[row] = text.replace(CELL_SEPARATOR, "")
        return RawColumn(pack_cells(cells), typed_values, isinstance(series.dtype, pd.CategoricalDtype), nested_mask)

    @staticmethod
    def from_cells(cells: Sequence[Any]) -> RawColumn:
        """Copy Python objects, with no type coercion."""
        return RawColumn.from_series(pd.Series(cells, dtype=object))

    def _split_blocks(self) -> list[str]:
        """Return the text of each cell, by splitting the strings that `pack_cells` joined."""
        return CELL_SEPARATOR.join(self.blocks).split(CELL_SEPARATOR) if self.blocks else []

    def format_cells(self) -> list[str]:
        """Return every cell as text."""
        cells = self._split_blocks()
        if self.typed_values is not None:
            cells = cells or [""] * len(self.typed_values)
            for row in np.flatnonzero(~np.isnan(self.typed_values)):
                cells[row] = str(self.typed_values[row]).removesuffix(".0")
        return cells

    def find_nonempty(self) -> np.ndarray:
        """Return the mask of cells that hold a number, or text other than whitespace."""
        text_mask = np.concatenate([np.zeros(0, bool), *map(_find_nonempty_cells, self.blocks)])
        if self.typed_values is None:
            return text_mask
        typed_mask = ~np.isnan(self.typed_values)
        return typed_mask | text_mask if self.blocks else typed_mask

    def select_rows(self, mask: np.ndarray) -> RawColumn:
        """Return the column of the rows where `mask` is True."""
        blocks = pack_cells(np.array(self._split_blocks(), object)[mask]) if self.blocks else ()
        typed_values = None if self.typed_values is None else self.typed_values[mask]
        nested_mask = None if self.nested_mask is None else self.nested_mask[mask]
        return RawColumn(blocks, typed_values, self.is_categorical, nested_mask)


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns. `column_parser` converts them, under `schema` if the table has one."""

    source: str
    raw_columns: dict[str, RawColumn] = field(repr=False)
    row_labels: Sequence[Any] = field(repr=False)  # row; the line number, row number or index label
    row_noun: str = "row"
    delimiter: str | None = None  # None unless the source is delimited text with several columns.
    schema: TableSchema | None = None  # Its formats are keyed by this table's column names.
    suggests_options: bool = True  # Whether errors may suggest family.categorical and family.ignore.
    cache: dict[Any, Any] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.row_labels)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self.raw_columns)

    def describe_row(self, row: int) -> str:
        """Return the location of `row`, such as `data.csv, line 7`."""
        return f"{self.source}, {self.row_noun} {self.row_labels[row]}"

    def find_column(self, name: str) -> str | None:
        """Return the column called `name`, or else the only one that differs in letter case, or else None."""
        return name if name in self.raw_columns else match_name(name, self.columns)

    def resolve_column(self, name: str) -> str:
        """Return what `find_column` does, but raise a UsageError that lists the columns in place of None."""
        column = self.find_column(name)
        if column is not None:
            return column
        by_key = {column.casefold(): column for column in self.columns}
        nearest = get_close_matches(normalize_header(name).casefold(), by_key, n=1, cutoff=0.5)
        hint = f" Did you mean {by_key[nearest[0]]!r}?" if nearest else ""
        raise UsageError(f"There is no column {name!r} in {self.source}.{hint} It has: {format_names(self.columns)}.")

    def get_raw_column(self, column: str) -> RawColumn:
        """Return the cells of `column`, or raise a UsageError if one is not a scalar."""
        raw_column = self.raw_columns[column]
        if raw_column.nested_mask is not None and raw_column.nested_mask.any():
            raise UsageError(
                f"{self.describe_row(int(raw_column.nested_mask.argmax()))}: column {column!r} holds a list or an "
                "array. Spread it over several columns, pass arrays instead of a table, or name it in family.ignore."
            )
        return raw_column

    def get_format[Format](self, column: str, format_type: type[Format]) -> Format | None:
        """Return the schema's format of `column`, if there is one of `format_type`."""
        column_format = self.schema.formats.get(column) if self.schema else None
        return column_format if isinstance(column_format, format_type) else None

    def apply_schema(self, schema: TableSchema) -> Table:
        """Return the same cells, to be parsed under `schema`. Columns match by name, as in `find_column`."""
        matches = ((self.find_column(name), column_format) for name, column_format in schema.formats.items())
        formats = {column: column_format for column, column_format in matches if column is not None}
        return replace(self, schema=schema.model_copy(update={"formats": formats}), cache={})


def cache_on_table[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Memoize `function(table, *columns)` for the lifetime of the table."""

    @wraps(function)
    def get_result(table: Table, *columns: str) -> Result:
        key = (function.__name__, *columns)
        if key not in table.cache:
            table.cache[key] = function(table, *columns)
        return table.cache[key]

    return get_result


def normalize_header(name: object) -> str:
    """Return a column name in NFC, without outer whitespace. pandas' placeholder `Unnamed: 0` becomes empty."""
    text = normalize("NFC", str(name).replace("\ufeff", "").replace("\N{NO-BREAK SPACE}", " ").strip())
    return "" if re.fullmatch(r"Unnamed: [\d.]+", text) else text


def match_name(name: str, candidates: Sequence[str]) -> str | None:
    """Return the candidate that equals `name`, or else the only one that does so ignoring case, or else None."""
    name = normalize_header(name)
    if name in candidates:
        return name
    matches = [candidate for candidate in candidates if candidate.strip().casefold() == name.casefold()]
    return matches[0] if len(matches) == 1 else None


def format_names(names: Sequence[str]) -> str:
    """Return the first of `names`, quoted, for a message."""
    text = ", ".join(repr(name[:60]) for name in names[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def build_table(
    source: str, header: Iterable[str], columns: Sequence[RawColumn], row_labels: Any, row_noun: str = "row"
) -> Table:
    """Assemble a table without its empty rows, its unnamed empty columns, or a leading unnamed index.

    Raises:
        UsageError: A name repeats, a column has values and no name, or no row remains.
    """
    raw_columns: dict[str, RawColumn] = {}
    for column_number, (name, column) in enumerate(zip(header, columns, strict=True), 1):
        if name in raw_columns:
            raise UsageError(f"Two columns of {source} are called {name!r}. Give each its own name in the header row.")
        if name:
            raw_columns[name] = column
        elif raw_columns and column.find_nonempty().any():
            row = int(column.find_nonempty().argmax())
            raise UsageError(
                f"{source}, {row_noun} {row_labels[row]}: {column.format_cells()[row][:60]!r} is in column "
                f"{column_number}, which has no name. Name the column in the header row, or delete it."
            )
    row_mask = np.zeros(len(row_labels), bool)
    for column in raw_columns.values():
        if not row_mask.all():
            row_mask |= column.find_nonempty()
    if not row_mask.any():
        raise UsageError(f"There are no rows of data in {source}. A table is a header row, and then a row per item.")
    if not row_mask.all():
        raw_columns = {name: column.select_rows(row_mask) for name, column in raw_columns.items()}
        row_labels = pd.Index(row_labels)[row_mask]
    return Table(source, raw_columns, row_labels, row_noun)


def convert_frame(frame: pd.DataFrame, source: str = "the data frame", row_labels: Any = None) -> Table:
    """Copy a data frame. Each named index level counts as a column, and `row_labels` defaults to the index."""
    named_series = [
        (name, frame.index.get_level_values(level).to_series())
        for level, name in enumerate(frame.index.names)
        if name is not None and name not in list(frame)
    ]
    named_series += frame.items()
    header = [normalize_header(name) for name, _ in named_series]
    columns = [RawColumn.from_series(series) for _, series in named_series]
    return build_table(source, header, columns, frame.index if row_labels is None else row_labels)
