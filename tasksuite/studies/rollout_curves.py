"""Figures and tables of return and regret within a task, by rollout or by update."""

from collections.abc import Iterator
from operator import attrgetter

from tasksuite.scoring.breakdown import REGRET
from tasksuite.scoring.statistics import Estimate, compute_estimate
from tasksuite.studies.benchmarks import Benchmark
from tasksuite.studies.cell_results import ORACLE_NAME, CellGroups, CellResult, select_grids
from tasksuite.studies.charts import Chart, CurvePanel, plot_curves
from tasksuite.studies.comparison_tables import ComparisonColumn, build_comparison_table, select_row_cells
from tasksuite.studies.figures import BANDS_CAPTION
from tasksuite.studies.metric_definitions import define_metric
from tasksuite.studies.naming import Size
from tasksuite.studies.oracle_scores import estimate_ceiling
from tasksuite.studies.tables import Table

_REGRET_CAPTION = "The ceiling's cumulative return minus the learner's. Lower is better."
_Curves = dict[str, dict[str, Estimate]]  # by model name, then by rollout or update number


def build_rollout_items(
    benchmark: Benchmark, cells: list[CellResult], color_order: list[str]
) -> Iterator[Chart | Table]:
    """Yield the figures and tables of return and regret within a task, if `benchmark` has rewards.

    They cover the default size, and the size with the default ways and the most shots.
    """
    if not benchmark.has_rewards:
        return
    if benchmark.is_return_cumulative:
        unit = benchmark.shot_noun
        x_label = unit
        return_caption = f"The return of each {unit}, not accumulated."
    else:
        unit = "update"
        x_label = "updates"
        return_caption = f"The return of one {benchmark.shot_noun} after each number of updates."
    grids = select_grids(cells)
    sizes_at_default_ways = [size for size in benchmark.sizes if size[0] == benchmark.default_size[0]]
    longest_size = max(sizes_at_default_ways, key=lambda size: size[1] or 0)
    return_panels = []
    regret_panels = []
    curve_tables = []
    return_title = f"{benchmark.name}: return by {unit}"
    for size in dict.fromkeys([benchmark.default_size, longest_size]):
        title = benchmark.format_size(size)
        return_curves = _collect_return_curves(grids, size, benchmark)
        if return_curves:
            return_panels.append(CurvePanel(title, x_label, return_curves, force_linear_x=True))
            table = _build_curve_table(f"{return_title}, {title}", "return", return_panels[-1], grids, size)
            curve_tables.append(table._replace(caption=return_caption, csv_key_header=[x_label.capitalize()]))
        regret_curves = _collect_curves(grids, size, REGRET)
        if regret_curves:
            regret_panels.append(CurvePanel(title, x_label, regret_curves, force_linear_x=True))
            table = _build_curve_table(
                f"{benchmark.name}: regret by {unit}, {title}", REGRET, regret_panels[-1], grids, size
            )
            curve_tables.append(table._replace(caption=_REGRET_CAPTION, is_named_last=True))

    if return_panels:
        figure = plot_curves(return_panels, "return", color_order)
        yield Chart(return_title, f"{return_caption} {BANDS_CAPTION}", figure)
    if regret_panels:
        caption = f"{_REGRET_CAPTION} {BANDS_CAPTION}"
        yield Chart(f"{benchmark.name}: regret", caption, plot_curves(regret_panels, "cumulative regret", color_order))
    yield from curve_tables


def _build_curve_table(title: str, metric: str, panel: CurvePanel, grids: CellGroups, size: Size) -> Table:
    """Build a table without a caption, with a row for each curve of `panel`, which plots `metric` at `size`."""
    row_cells = select_row_cells(grids, attrgetter("size"), size)
    ceilings = {} if ORACLE_NAME in row_cells else panel.curves.get(ORACLE_NAME, {})
    columns = [
        ComparisonColumn(point, f"{metric}@{point}", row_cells, (int(point),), ceilings.get(point))
        for point in next(iter(panel.curves.values()))
    ]
    definition = f"{define_metric(metric)} A column is one point of the curve, by {panel.x_label}."
    return build_comparison_table(title, "", panel.curves, columns, definition, axis_label=panel.x_label)


def _collect_curves(grids: CellGroups, size: Size, metric: str) -> _Curves:
    """Return each model's curve of `metric` against the rollout or update number, at the (ways, shots) `size`.

    The points are the stored metrics named `METRIC@NUMBER`. A model with fewer than two is omitted.
    """
    prefix = f"{metric}@"
    curves = {}
    for name, grid in grids.items():
        scores = next((cell.scores for cell in grid if cell.size == size), {})
        curve = {key.removeprefix(prefix): compute_estimate(scores[key]) for key in scores if key.startswith(prefix)}
        if len(curve) > 1:
            curves[name] = curve
    return curves


def _collect_return_curves(grids: CellGroups, size: Size, benchmark: Benchmark) -> _Curves:
    """Return each model's curve of return against the rollout or update number, at the (ways, shots) `size`.

    If the family has a ceiling, a constant curve is added for the oracle's return per rollout.
    """
    curves = _collect_curves(grids, size, "return")
    ceiling = estimate_ceiling(grids, benchmark, size) if curves else None
    if ceiling is not None:
        rollout_count = (size[1] or 1) if benchmark.is_return_cumulative else 1
        half_width = None if ceiling.ci95 is None else ceiling.ci95 / rollout_count
        rollout_ceiling = ceiling._replace(mean=ceiling.mean / rollout_count, ci95=half_width)
        curves[ORACLE_NAME] = dict.fromkeys(next(iter(curves.values())), rollout_ceiling)
    return curves
