"""Builds columns and tables that compare learners: a row for each, with the best entry and its ties in bold."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tasksuite.scoring.episode_scores import EpisodeScores
from tasksuite.scoring.statistics import Estimate
from tasksuite.studies.cell_results import ORACLE_NAME, CellGroups, CellResult
from tasksuite.studies.metric_definitions import is_percent_metric
from tasksuite.studies.naming import CellId
from tasksuite.studies.ranking import select_best
from tasksuite.studies.tables import LEARNER_COLUMN, PERCENT_SUFFIX, Column, Table, TableEntry, TableRow


class ComparisonColumn(NamedTuple):
    """One metric at one point of a grid, sweep or curve."""

    name: str
    metric: str
    cells: Mapping[str, CellResult]  # by the name of their row
    csv_key: tuple[TableEntry, ...] = ()
    ceiling: Estimate | None = None  # for a study that does not run the oracle


def select_row_cells(groups: CellGroups, get_point: Callable[[CellId], object], point: object) -> dict[str, CellResult]:
    """Return the cell of each group whose ID `get_point` maps to `point`, by the group's name."""
    return {name: cell for name, cells in groups.items() for cell in cells if get_point(cell.id) == point}


def find_best_rows(cells: Sequence[CellResult | None], metric: str) -> frozenset[int]:
    """Return the indices of the `cells` that have the best `metric` or tie with it.

    Only cells with the same episodes are compared with each other. Privileged and diverged learners are not compared.
    """
    groups: dict[Hashable, dict[int, EpisodeScores]] = defaultdict(dict)
    for index, cell in enumerate(cells):
        if cell is None or metric not in cell.scores or cell.is_privileged or cell.has_diverged:
            continue
        # The rows of `mse@K` that earlier versions stored have the wrong direction, so that of `mse` is used.
        higher_is_better = next(row.higher_is_better for row in cell.rows if row.metric == metric.partition("@")[0])
        scores = cell.scores[metric] if higher_is_better else cell.scores[metric] * -1
        groups[cell.id.benchmark_name, cell.size][index] = scores
    return frozenset(index for group in groups.values() for index in select_best(group))


def build_comparison_table(
    title: str,
    caption: str,
    row_names: Iterable[str],
    columns: Sequence[ComparisonColumn],
    definition: str,
    csv_key_header: Sequence[str] = (),
    axis_label: str = "",
) -> Table:
    """Build a table of one metric, with a row for each learner that has an entry, and a last row for any ceiling.

    Args:
        title: Its title.
        caption: Its caption.
        row_names: The keys of the columns' `cells`, in order.
        columns: At least one column. Their metrics may differ only after the `@`.
        definition: The definition that all columns share.
        csv_key_header: The names of the values in each column's `csv_key`, for a transposed file in `tables/`.
        axis_label: What the columns vary, if their names do not say so.
    """
    metric = columns[0].metric.partition("@")[0]
    is_percent = is_percent_metric(metric)
    rows: list[TableRow] = []
    for name in row_names:
        estimates = [
            column.cells[name].estimate_metric(column.metric) if name in column.cells else None for column in columns
        ]
        if any(estimates):
            rows.append([name, *estimates])
    table_columns = [LEARNER_COLUMN]
    for column in columns:
        best_rows = find_best_rows([column.cells.get(str(row[0])) for row in rows], column.metric)
        table_columns.append(Column(column.name, definition, is_percent, best_rows, column.csv_key))
    if any(column.ceiling for column in columns):
        rows.append([ORACLE_NAME, *(column.ceiling for column in columns)])
    spanner = metric + PERCENT_SUFFIX if is_percent else metric
    if axis_label:
        spanner += f" by {axis_label}"
    return Table.create(title, caption, table_columns, rows)._replace(spanner=spanner, csv_key_header=csv_key_header)
