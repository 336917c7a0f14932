"""The `Table` type, the formatting of its entries, and its rendering as plain text and CSV."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tasksuite.core.text_tables import format_csv, format_table
from tasksuite.scoring.statistics import Estimate

TableEntry = str | int | float | Estimate | None
TableRow = list[TableEntry]

PERCENT_SUFFIX = " (%)"
BOLD_RULE = "The best mean of a column, and those that a paired test with Holm's correction does not separate from it."
_ROUNDING_ERROR = 1e-10


class Column(NamedTuple):
    """A column of a table, with the metadata that its presentation needs.

    Attributes:
        name: Its name in the header.
        definition: What its entries mean. The report prints it below the table.
        is_percent: Whether its entries are fractions that are displayed in percent.
        best_rows: The indices of the rows whose entries are bold.
        csv_key: Its values of `Table.csv_key_header`.
    """

    name: str
    definition: str = ""
    is_percent: bool = False
    best_rows: frozenset[int] = frozenset()
    csv_key: tuple[TableEntry, ...] = ()


LEARNER_COLUMN = Column("Learner")


class Table(NamedTuple):
    """A table of the report. Its entries are in the units of `results.csv`, whatever unit is displayed.

    Attributes:
        title: Its title.
        caption: The text above it.
        header: The name of each column.
        rows: Its entries.
        columns: The metadata of each column, or nothing for plain columns.
        spanner: A heading that spans all columns but the first, and names their quantity and unit.
        csv_key_header: If set, the file in `tables/` is transposed: it has these columns, then one for each row.
        file_title: The text that determines its file names, if that is not `title`.
        is_named_last: Whether any other table takes precedence for a file name that both would have.
    """

    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[TableEntry]]
    columns: Sequence[Column] = ()
    spanner: str = ""
    csv_key_header: Sequence[str] = ()
    file_title: str = ""
    is_named_last: bool = False

    @staticmethod
    def create(title: str, caption: str, columns: Sequence[Column], rows: Sequence[Sequence[TableEntry]]) -> Table:
        """Create a table whose header is the names of `columns`."""
        return Table(title, caption, [column.name for column in columns], rows, columns)

    @property
    def row_header_index(self) -> int:
        """The index of the column that identifies a row: the learner's, or else the first."""
        return self.header.index(LEARNER_COLUMN.name) if LEARNER_COLUMN.name in self.header[:2] else 0

    def list_columns(self) -> Sequence[Column]:
        """Return `columns`, or plain columns for `header`."""
        return self.columns or [Column(name) for name in self.header]

    def list_headings(self) -> list[str]:
        """Return the displayed header, which marks the columns in percent unless `spanner` does."""
        return [
            column.name + PERCENT_SUFFIX if column.is_percent and not self.spanner else column.name
            for column in self.list_columns()
        ]

    def list_definitions(self) -> list[tuple[str, str]]:
        """Return pairs of a term and its definition. The term is `spanner`, or the headings that share a definition."""
        headings_by_definition = defaultdict(list)
        for heading, column in zip(self.list_headings(), self.list_columns(), strict=True):
            if column.definition:
                headings_by_definition[column.definition].append(heading)
        definitions = []
        for definition, headings in headings_by_definition.items():
            definitions.append((self.spanner or "; ".join(headings), definition))
        if any(column.best_rows for column in self.columns):
            definitions.append(("Bold", BOLD_RULE))
        return definitions

    def is_numeric_column(self, column: int) -> bool:
        """Return whether the column at index `column` has no text."""
        return not any(isinstance(row[column], str) and row[column] for row in self.rows)

    def without_empty_columns(self) -> Table:
        """Return a copy without the columns whose entries are all None or empty."""
        indices = [index for index in range(len(self.header)) if any(row[index] not in (None, "") for row in self.rows)]
        columns = self.list_columns()
        return self._replace(
            header=[self.header[index] for index in indices],
            rows=[[row[index] for index in indices] for row in self.rows],
            columns=[columns[index] for index in indices],
        )


def format_entry(entry: TableEntry) -> str:
    """Format an entry for display. An estimate is rounded to the second significant digit of its interval."""
    if entry is None or isinstance(entry, str):
        return entry or ""
    if isinstance(entry, int):
        return f"{entry:,}"
    if isinstance(entry, Estimate):
        return _format_mean(entry.mean, entry.ci95)
    return _format_mean(entry, None)


def _format_mean(mean: float, half_width: float | None) -> str:
    """Format `mean ± half_width`, rounded to the interval's precision. A non-finite mean is "diverged"."""
    # Adding 0.0 below converts a negative zero to zero.
    if not math.isfinite(mean):
        return "diverged"
    magnitude = max(abs(mean), half_width or 0)
    if magnitude < _ROUNDING_ERROR:
        return "0"
    if half_width is not None and half_width < 5e-6 < abs(mean) / 1000:  # The interval is negligible.
        return f"{mean:.5g}"
    if not half_width:
        return f"{mean + 0.0:.3g}"
    if abs(mean) >= 1e5 or magnitude < 1e-4:
        return f"{mean + 0.0:.3g} ± {half_width:.2g}"
    decimals = min(5, max(0, 1 - math.floor(math.log10(half_width))))
    return f"{round(mean, decimals) + 0.0:.{decimals}f} ± {half_width:.{decimals}f}"


def _convert_to_percent(entry: TableEntry) -> TableEntry:
    if isinstance(entry, Estimate):
        return entry._replace(mean=100 * entry.mean, ci95=None if entry.ci95 is None else 100 * entry.ci95)
    return 100 * entry if isinstance(entry, float) else entry


def _list_display_rows(table: Table) -> list[TableRow]:
    """Return the rows in their displayed units."""
    columns = table.list_columns()
    return [
        [_convert_to_percent(entry) if column.is_percent else entry for entry, column in zip(row, columns, strict=True)]
        for row in table.rows
    ]


def _format_fixed_point(entry: TableEntry, decimals: int) -> str:
    if not isinstance(entry, Estimate) or not math.isfinite(entry.mean):
        return format_entry(entry)
    mean_text = f"{entry.mean:z.{decimals}f}"
    return mean_text if entry.ci95 is None else f"{mean_text} ± {entry.ci95:.{decimals}f}"


def format_rows(table: Table) -> list[list[str]]:
    """Format every entry for display. All percentages have one decimal, or two if an interval is below 0.1."""
    columns = table.list_columns()
    rows = [list(zip(row, columns, strict=True)) for row in _list_display_rows(table)]
    percentages = [entry for row in rows for entry, column in row if column.is_percent and isinstance(entry, Estimate)]
    decimals = 2 if any(_ROUNDING_ERROR < (entry.ci95 or 0) < 0.1 for entry in percentages) else 1
    return [
        [_format_fixed_point(entry, decimals) if column.is_percent else format_entry(entry) for entry, column in row]
        for row in rows
    ]


def to_text(table: Table) -> str:
    """Return the title and the aligned columns, for a terminal."""
    return f"{table.title}\n{format_table([table.list_headings(), *format_rows(table)])}"


def to_csv(table: Table) -> str:
    """Return the CSV text for `tables/`, whose columns and units are a stable interface for users' programs."""
    if table.csv_key_header:
        header = [*table.csv_key_header, *(str(row[0]) for row in table.rows)]
        rows = [
            [*column.csv_key, *(row[index] for row in table.rows)] for index, column in enumerate(table.columns[1:], 1)
        ]
        table = Table(table.title, table.caption, header, rows)
    table = table.without_empty_columns()
    return _format_estimates_csv(table.header, table.rows)


def to_publication_csv(table: Table) -> str:
    """Return CSV text with the displayed layout and units, and with unrounded numbers."""
    header = [column.name + PERCENT_SUFFIX if column.is_percent else column.name for column in table.list_columns()]
    return _format_estimates_csv(header, _list_display_rows(table))


def _format_estimates_csv(header: Sequence[str], rows: Sequence[Sequence[TableEntry]]) -> str:
    """Return CSV text. A column of estimates becomes two columns: `NAME` for the mean, and `NAME ci95`."""
    columns: list[list[TableEntry]] = []
    for index, name in enumerate(header):
        entries = [row[index] for row in rows]
        columns.append([name, *(entry.mean if isinstance(entry, Estimate) else entry for entry in entries)])
        if any(isinstance(entry, Estimate) for entry in entries):
            columns.append(
                [f"{name} ci95", *(entry.ci95 if isinstance(entry, Estimate) else None for entry in entries)]
            )
    return format_csv(zip(*columns, strict=True))
