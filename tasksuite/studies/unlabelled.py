"""The table and figures of the grid of unlabelled items and distractors, at the default ways and shots."""

from collections.abc import Iterator

from tasksuite.studies.benchmarks import Benchmark
from tasksuite.studies.cell_results import CellResult, group_by_model, select_condition_cells
from tasksuite.studies.charts import Chart, HeatMapEntry, plot_curves, plot_heat_maps
from tasksuite.studies.comparison_tables import ComparisonColumn, build_comparison_table, select_row_cells
from tasksuite.studies.figures import BANDS_CAPTION, build_curve_panels, exclude_random
from tasksuite.studies.metric_definitions import define_metric
from tasksuite.studies.naming import CellId
from tasksuite.studies.tables import Table

_UNLABELLED_KEY = "family.unlabelled"
_DISTRACTORS_KEY = "family.distractors"
_UNLABELLED_LABEL = "unlabelled items per class"


def build_unlabelled_items(
    benchmark: Benchmark, cells: list[CellResult], color_order: list[str]
) -> Iterator[Chart | Table]:
    """Yield a table, curves and heat maps of the main metric, if the study has this grid."""
    cells = [
        cell
        for cell in select_condition_cells(cells)
        if cell.size == benchmark.default_size and {_UNLABELLED_KEY, _DISTRACTORS_KEY} <= dict(cell.id.condition).keys()
    ]
    if not cells:
        return
    groups = group_by_model(cells)
    metric = cells[0].main_metric
    size_text = benchmark.format_size(benchmark.default_size)
    columns = [
        ComparisonColumn(f"{point[0]}, {point[1]}", metric, select_row_cells(groups, _get_point, point), point)
        for point in sorted({_get_point(cell.id) for cell in cells})
    ]
    yield build_comparison_table(
        f"{benchmark.name}: {metric} with unlabelled items",
        f"The same runs with each number of {_UNLABELLED_LABEL} and of distractor classes, at {size_text}.",
        groups,
        columns,
        definition=f"{define_metric(metric)} Column U, D has U {_UNLABELLED_LABEL} and D distractor classes.",
        csv_key_header=["Unlabelled", "Distractors"],
        axis_label="unlabelled items, distractors",
    )

    groups = exclude_random(groups)
    unlabelled_counts = sorted({_get_unlabelled_count(cell.id) for cell in cells})
    distractor_counts = sorted({_get_distractor_count(cell.id) for cell in cells})
    panels = []
    for count in distractor_counts:
        curve_cells = {
            name: [cell for cell in group if _get_distractor_count(cell.id) == count] for name, group in groups.items()
        }
        title = f"{size_text}, {count} distractors"
        panels += build_curve_panels(title, curve_cells, _get_unlabelled_count, _UNLABELLED_LABEL, metric)
    if panels:
        yield Chart(f"{benchmark.name}: unlabelled items", BANDS_CAPTION, plot_curves(panels, metric, color_order))

    if min(len(unlabelled_counts), len(distractor_counts)) > 1:
        figure = plot_heat_maps(
            {name: _build_heat_map(group, metric) for name, group in groups.items()},
            rows=list(map(str, distractor_counts)),
            columns=list(map(str, unlabelled_counts)),
            y_label="distractors",
            x_label=_UNLABELLED_LABEL,
            metric=metric,
            is_colored_by_score=False,
        )
        caption = f"Numbers and colours show the {metric}."
        yield Chart(f"{benchmark.name}: unlabelled items and distractors", caption, figure)


def _get_unlabelled_count(cell_id: CellId) -> int:
    return int(dict(cell_id.condition)[_UNLABELLED_KEY])


def _get_distractor_count(cell_id: CellId) -> int:
    return int(dict(cell_id.condition)[_DISTRACTORS_KEY])


def _get_point(cell_id: CellId) -> tuple[int, int]:
    """Return the number of unlabelled items per class and the number of distractor classes of `cell_id`."""
    return _get_unlabelled_count(cell_id), _get_distractor_count(cell_id)


def _build_heat_map(cells: list[CellResult], metric: str) -> dict[tuple[str, str], HeatMapEntry]:
    heat_map = {}
    for cell in cells:
        mean = cell.scores[metric].mean()
        heat_map[str(_get_distractor_count(cell.id)), str(_get_unlabelled_count(cell.id))] = HeatMapEntry(mean, mean)
    return heat_map
