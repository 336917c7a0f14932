"""The main metric by kind of task, and by position in an online episode."""

from collections.abc import Iterator

from tasksuite.protocol import is_online
from tasksuite.scoring.statistics import compute_estimate
from tasksuite.studies.benchmarks import Benchmark
from tasksuite.studies.cell_results import CellResult, select_grid_cells
from tasksuite.studies.charts import Chart, CurvePanel, plot_curves
from tasksuite.studies.comparison_tables import ComparisonColumn, build_comparison_table
from tasksuite.studies.figures import BANDS_CAPTION
from tasksuite.studies.metric_definitions import define_metric
from tasksuite.studies.tables import Table


def build_breakdown_items(
    benchmark: Benchmark, cells: list[CellResult], color_order: list[str]
) -> Iterator[Chart | Table]:
    """Yield a table of the metrics `METRIC@SUBSET` at the default size, and for an online family their curves."""
    row_cells = {cell.display_name: cell for cell in select_grid_cells(cells, benchmark.default_size)}
    names = (name for cell in row_cells.values() for name in cell.scores)
    subsets = list(dict.fromkeys(name.partition("@")[2] for name in names if "@" in name))
    if benchmark.has_rewards or not subsets:
        return
    metric = cells[0].main_metric
    size_text = benchmark.format_size(benchmark.default_size)
    positions = sorted(filter(str.isdecimal, subsets), key=int) if is_online(benchmark.family) else []
    if positions:
        subsets = list(dict.fromkeys(positions + subsets))
        has_classes = benchmark.default_size[0] is not None
        axis_label = "instance" if has_classes else "position"
        item_text = "an item that is the n-th of its class" if has_classes else "the n-th item"
        definition = f"Column n covers {item_text} in an online episode."
    else:
        axis_label = "kind of task"
        definition = "A column covers the tasks of one kind. A task can belong to several kinds."

    title = f"{benchmark.name}: by {axis_label}"
    caption = f"Mean {metric} at {size_text}."
    columns = [ComparisonColumn(subset, f"{metric}@{subset}", row_cells, (subset,)) for subset in subsets]
    definition = f"{define_metric(metric)} {definition}"
    table = build_comparison_table(title, caption, row_cells, columns, definition, ["Kind"], axis_label)
    yield table._replace(file_title=f"{benchmark.name}: by kind of task")

    if len(positions) > 1:
        curves = {}
        for name, cell in row_cells.items():
            scores = {position: cell.scores.get(f"{metric}@{position}") for position in positions}
            curve = {position: compute_estimate(value) for position, value in scores.items() if value is not None}
            if curve:
                curves[name] = curve
        panel = CurvePanel(size_text, axis_label, curves, force_linear_x=True)
        yield Chart(title, f"{caption} {BANDS_CAPTION}", plot_curves([panel], metric, color_order))
