"""The top-level CSV files of a study: results per seed, their summary, paired differences and per-episode scores."""

import gzip
from collections.abc import Iterator
from dataclasses import fields
from itertools import combinations

from tasksuite.core.text_tables import format_csv
from tasksuite.scoring.results import Results, Row
from tasksuite.scoring.statistics import Estimate, compute_estimate, estimate_difference
from tasksuite.studies.cell_results import CellResult, group_cells
from tasksuite.studies.ranking import get_verdict

_CELL_COLUMNS = ("family", "learner", "trained_on", "condition", "ways", "shots")
_LABEL_COLUMNS = ("partial", "transductive", "privileged", "bound", "taught", "stored_by")
_DERIVED_METRICS = ("calibration", "worst_tenth", "score")  # `episodes.csv.gz` omits them.


def render_csv_files(results: Results, cells: list[CellResult]) -> dict[str, bytes]:
    """Return the content of each CSV file, by its name."""
    return {
        "results.csv": format_csv(_iter_result_rows(results)).encode(),
        "summary.csv": format_csv(iter_summary_rows(cells)).encode(),
        "differences.csv": format_csv(_iter_difference_rows(cells)).encode(),
        "episodes.csv.gz": gzip.compress(_format_episode_scores(results).encode(), compresslevel=2, mtime=0),
    }


def _get_fields(row: Row, names: tuple[str, ...]) -> list[object]:
    return [getattr(row, name) for name in names]


def _iter_result_rows(results: Results) -> Iterator[list[object]]:
    header = tuple(field.name for field in fields(Row))
    yield list(header)
    for row in results:
        yield _get_fields(row, header)


def iter_summary_rows(cells: list[CellResult]) -> Iterator[list[object]]:
    """Yield the header of `summary.csv`, then a row for each cell and metric."""
    yield [*_CELL_COLUMNS, "metric", *Estimate._fields, *_LABEL_COLUMNS]
    for cell in cells:
        cell_values = _get_fields(cell.main_row, _CELL_COLUMNS)
        label_values = _get_fields(cell.main_row, _LABEL_COLUMNS)
        for metric, scores in cell.scores.items():
            estimate = compute_estimate(scores)
            rounded_values = [float(f"{value:.6g}") if isinstance(value, float) else value for value in estimate]
            yield [*cell_values, metric, *rounded_values, *label_values]


def _iter_difference_rows(cells: list[CellResult]) -> Iterator[list[object]]:
    """Yield the header, then a row for every pair of models that were scored on the same episodes."""
    pair_columns = ["family", "condition", "ways", "shots", "learner", "against", "metric"]
    yield [*pair_columns, "difference", *Estimate._fields[1:], "p_value", "verdict"]
    groups = group_cells(
        (cell for cell in cells if cell.id.inner_steps is None),
        lambda cell_id: (cell_id.benchmark_name, cell_id.condition, cell_id.ways, cell_id.shots),
    )
    for group in groups.values():
        for cell, other_cell in combinations(group, 2):
            metric = cell.compared_metric if cell.compared_metric in other_cell.scores else cell.main_metric
            difference = estimate_difference(cell.scores[metric], other_cell.scores[metric])
            improvement = difference if cell.is_maximized else difference._replace(mean=-difference.mean)
            yield [
                cell.id.benchmark_name,
                cell.main_row.condition,
                *cell.size,
                cell.display_name,
                other_cell.display_name,
                metric,
                *difference,
                None if difference.ci95 is None else difference.p_value,
                "ceiling" if cell.is_privileged or other_cell.is_privileged else get_verdict(improvement),
            ]


def _format_episode_scores(results: Results) -> str:
    row_columns = (*_CELL_COLUMNS, "seed", "metric", "privileged")
    chunks = [format_csv([[*row_columns, "episode", "value"]])]
    for row, scores in zip(results, results.scores, strict=True):
        if row.metric in _DERIVED_METRICS or "@" in row.metric:
            continue
        # The text columns are escaped once per row, because the file can have millions of lines.
        prefix = format_csv([_get_fields(row, row_columns)]).removesuffix("\n")
        chunks.append("".join([f"{prefix},{index},{value:.7g}\n" for index, value in enumerate(scores.tolist())]))
    return "".join(chunks)
