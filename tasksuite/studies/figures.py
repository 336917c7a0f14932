"""The report's figures of grids, sweeps and adaptation curves, and the tables of sweeps and adaptation curves.

A figure is omitted if it would have only one point.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

from matplotlib.figure import Figure

from tasksuite.core.errors import UsageError
from tasksuite.options import as_dict
from tasksuite.plotting import episode_figure
from tasksuite.scoring.statistics import compute_estimate
from tasksuite.studies.benchmarks import Benchmark
from tasksuite.studies.cell_results import (
    ORACLE_NAME,
    CellGroups,
    CellResult,
    flatten_groups,
    group_by_model,
    group_cells,
    select_condition_cells,
    select_grids,
)
from tasksuite.studies.charts import Chart, CurvePanel, HeatMapEntry, plot_curves, plot_heat_maps
from tasksuite.studies.comparison_tables import ComparisonColumn, build_comparison_table, select_row_cells
from tasksuite.studies.metric_definitions import define_metric
from tasksuite.studies.naming import CellId, format_setting
from tasksuite.studies.oracle_scores import has_oracle, recover_ceiling
from tasksuite.studies.plan import Plan
from tasksuite.studies.tables import Table
from tasksuite.wrappers.chain import get_family_options
from tasksuite.wrappers.options import WrapperOptions

BANDS_CAPTION = "Bands are 95% confidence intervals."

CoordinateGetter = Callable[[CellId], object]  # Returns a cell's value on one axis of a figure.


def exclude_random(groups: CellGroups) -> CellGroups:
    """Drop the `random` learner, whose score is 0 by definition, unless it is the only one."""
    return {name: cells for name, cells in groups.items() if not cells[0].uses_learner("random")} or groups


def build_curve_panels(
    title: str, groups: CellGroups, get_x: CoordinateGetter, x_label: str, metric: str, adds_ceiling: bool = True
) -> list[CurvePanel]:
    """Return a list of one panel with a curve per group, or an empty list if no curve has two points.

    Args:
        title: The panel's title.
        groups: The cells of each curve, by its name.
        get_x: Returns a cell's x value.
        x_label: The label of the x-axis.
        metric: The metric on the y-axis.
        adds_ceiling: Whether to add a curve for the ceiling, where regret gives it and `groups` have no oracle.
    """
    curves = {
        name: {str(get_x(cell.id)): compute_estimate(cell.scores[metric]) for cell in cells}
        for name, cells in groups.items()
        if cells
    }
    if adds_ceiling and metric != "score" and not has_oracle(groups):
        cells_by_x = group_cells(flatten_groups(groups), lambda cell_id: str(get_x(cell_id)))
        ceilings = {x: recover_ceiling(cells) for x, cells in cells_by_x.items()}
        ceiling_curve = {x: estimate for x, estimate in ceilings.items() if estimate is not None}
        if ceiling_curve:
            curves[ORACLE_NAME] = ceiling_curve
    return [CurvePanel(title, x_label, curves)] if any(len(curve) > 1 for curve in curves.values()) else []


def build_grid_charts(benchmark: Benchmark, cells: list[CellResult], color_order: list[str]) -> Iterator[Chart]:
    """Yield heat maps of ways against shots, and curves along each axis through the default size."""
    grids = select_grids(cells)
    main_metric = cells[0].main_metric
    has_score = _has_common_score(grids)
    figure = _plot_against_shots(exclude_random(grids), _get_ways, benchmark.ways_label, benchmark, main_metric)
    if figure is not None:
        if has_score:
            caption = f"Numbers show the {main_metric}, and colours the score."
        else:
            caption = f"Numbers and colours show the {main_metric}."
        yield Chart(f"{benchmark.name}: {benchmark.ways_label} and {benchmark.shots_label}", caption, figure)

    metric = "score" if benchmark.is_return_cumulative and has_score else main_metric
    ways, shots = benchmark.default_size
    ways_title = benchmark.format_size((ways, None)) if ways else ""
    shots_title = benchmark.format_size((None, shots))
    panels = [
        *build_curve_panels(ways_title, _select_ways(grids, ways), _get_shots, benchmark.shots_label, metric),
        *build_curve_panels(shots_title, _select_shots(grids, shots), _get_ways, benchmark.ways_label, metric),
    ]
    if panels:
        yield Chart(f"{benchmark.name}: curves", BANDS_CAPTION, plot_curves(panels, metric, color_order))


def build_test_sweep_items(
    benchmark: Benchmark, cells: list[CellResult], plan: Plan, color_order: list[str]
) -> Iterator[Chart | Table]:
    """Yield the table and the figures of each option of `test_sweep`. The unchanged family is one point of each."""
    family_options = as_dict(WrapperOptions()) | get_family_options(benchmark.family)
    condition_cells = select_condition_cells(cells)
    for key in plan.study.test_sweep:
        default_value = "as trained"
        if key.startswith("family."):
            default_value = family_options.get(key.rpartition(".")[2], default_value)
        if isinstance(default_value, float):
            default_value = f"{default_value:g}"
        groups = group_by_model(cell for cell in condition_cells if _is_in_test_sweep(cell.id, key))
        groups = {name: group for name, group in groups.items() if any(cell.id.condition for cell in group)}
        get_value = partial(_get_condition_value, key=key, default_value=default_value)
        caption = f"The same runs under each value of {key}."
        yield from _build_option_table(benchmark.name, caption, key, groups, get_value, benchmark)
        yield from _build_option_charts(benchmark.name, key, groups, get_value, benchmark, color_order)


def build_sweep_items(cells: list[CellResult], plan: Plan) -> Iterator[Chart | Table]:
    """Yield the table and the figures of each option of `sweep`, per family. Each combines several runs."""
    in_domain_cells = [cell for cell in cells if cell.is_grid_cell and cell.id.is_in_domain]
    for family_name, family_cells in group_cells(in_domain_cells, lambda cell_id: cell_id.family).items():
        benchmark = plan.benchmarks[family_cells[0].id.benchmark_name]
        for key in dict.fromkeys(key for cell in family_cells for key in _get_swept_values(cell.id)):
            swept_cells = [cell for cell in family_cells if key in _get_swept_values(cell.id)]
            groups = group_by_model(swept_cells, partial(_get_model_name_without, key=key))
            get_value = partial(_get_swept_value, key=key)
            title = f"{family_name}, trained anew"
            caption = f"A separate run for each value of {key}."
            yield from _build_option_charts(title, key, groups, get_value, benchmark, [])
            yield from _build_option_table(title, caption, key, groups, get_value, benchmark)


def build_adaptation_items(
    benchmark: Benchmark, cells: list[CellResult], color_order: list[str]
) -> Iterator[Chart | Table]:
    """Yield curves against the number of inner steps, for each test-time option and for none, and their tables."""
    points = [cell for cell in cells if cell.id.inner_steps is not None]
    if not points:
        return
    caption = "The same runs with different numbers of inner steps at test time. A curve ends where it diverges."
    if benchmark.has_rewards:
        caption += " All steps of one update use the same batch of rollouts; set family.updates for new rollouts."
    main_metric = points[0].main_metric
    points_by_model = group_by_model(points)
    metric = "score" if _has_common_score(points_by_model) else main_metric
    for key in dict.fromkeys(key for cell in points for key, _ in cell.id.condition):
        panels = []
        for model_name, model_points in points_by_model.items():
            groups = group_cells((cell for cell in model_points if _is_in_test_sweep(cell.id, key)), _format_condition)
            panels += build_curve_panels(model_name, groups, _get_steps, "inner steps", metric, adds_ceiling=False)
        if panels:
            yield Chart(f"{benchmark.name}: adaptation under {key}", caption, plot_curves(panels, metric))

    groups = group_by_model(cell for cell in points if not cell.id.condition)
    title = benchmark.format_size(benchmark.default_size)
    panels = build_curve_panels(title, groups, _get_steps, "inner steps", main_metric)
    if panels:
        yield Chart(f"{benchmark.name}: adaptation", caption, plot_curves(panels, main_metric, color_order))
    for condition, condition_points in group_cells(points, lambda cell_id: format_setting(cell_id.condition)).items():
        yield _build_adaptation_table(benchmark, condition, group_by_model(condition_points), main_metric)


def _build_adaptation_table(benchmark: Benchmark, condition: str, groups: CellGroups, metric: str) -> Table:
    columns = [
        ComparisonColumn(label, metric, select_row_cells(groups, _get_steps, int(label)))
        for label in _list_axis_labels(groups, _get_steps)
    ]
    title = f"{benchmark.name}: {metric} by inner steps"
    if condition:
        title += f", {condition}"
    size_text = benchmark.format_size(benchmark.default_size)
    caption = f"The same runs with different numbers of inner steps at test time, at {size_text}."
    definition = f"{define_metric(metric)} A column is one number of inner steps."
    table = build_comparison_table(title, caption, groups, columns, definition, axis_label="inner steps")
    return table._replace(is_named_last=True)


def build_shots_chart(cells_by_benchmark: CellGroups, plan: Plan, color_order: list[str]) -> Iterator[Chart]:
    """Yield one figure of score against shots, with a panel per benchmark, if at least two have such a curve."""
    panels = []
    for name, cells in cells_by_benchmark.items():
        benchmark = plan.benchmarks[name]
        groups = _select_ways(exclude_random(select_grids(cells)), benchmark.default_size[0])
        if _has_common_score(groups):
            panels += build_curve_panels(name, groups, _get_shots, benchmark.shots_label, "score")
    if len(panels) > 1:
        caption = f"The score is 0 for random and 1 at the family's ceiling. {BANDS_CAPTION}"
        yield Chart("Score by shots", caption, plot_curves(panels, "score", color_order))


def build_sample_chart(benchmark: Benchmark, split: str) -> Iterator[Chart]:
    """Yield a figure of the first test episode, unless the family's spaces cannot be plotted."""
    try:
        figure = episode_figure.show(benchmark.default_cell, split=split).get_figure(root=True)
    except UsageError:
        return
    assert figure is not None
    caption = "The first test episode, under a random policy." if benchmark.has_rewards else "The first test episode."
    yield Chart(f"{benchmark.name}: a sample episode", caption, figure)


def _build_option_table(
    title: str, caption: str, key: str, groups: CellGroups, get_value: CoordinateGetter, benchmark: Benchmark
) -> Iterator[Table]:
    """Yield a table of the main metric with a column for each size and value of the option `key`, if there is any."""
    cells = flatten_groups(groups)
    if not cells:
        return
    metric = cells[0].main_metric
    sizes = list(dict.fromkeys(cell.size for cell in cells))
    columns = []
    for size, value in product(sizes, _list_axis_labels(groups, get_value)):
        name = f"{value} ({benchmark.format_size(size)})" if len(sizes) > 1 else value
        row_cells = select_row_cells(groups, lambda cell_id: (cell_id.size, str(get_value(cell_id))), (size, value))
        if row_cells:
            columns.append(ComparisonColumn(name, metric, row_cells))
    definition = f"{define_metric(metric)} A column is one value of {key}"
    definition += " at one size." if len(sizes) > 1 else f", at {benchmark.format_size(sizes[0])}."
    table = build_comparison_table(f"{title}: {metric} by {key}", caption, groups, columns, definition, axis_label=key)
    yield table._replace(is_named_last=True)


def _build_option_charts(
    title: str, key: str, groups: CellGroups, get_value: CoordinateGetter, benchmark: Benchmark, color_order: list[str]
) -> Iterator[Chart]:
    """Yield heat maps of the option `key` against shots, and its curves at the default size."""
    ways, shots = benchmark.default_size
    groups = _select_ways(groups, ways)
    if not groups:
        return
    main_metric = flatten_groups(groups)[0].main_metric
    metric = "score" if _has_common_score(groups) else main_metric
    figure = _plot_against_shots(exclude_random(groups), get_value, key, benchmark, metric)
    if figure is not None:
        caption = f"Numbers and colours show the {metric}."
        if metric == "score":
            caption += " A negative score is worse than random."
        yield Chart(f"{title}: {key} and {benchmark.shots_label}", caption, figure)

    titles = {metric: f"{title}: {key}"}
    if benchmark.has_rewards:
        titles.setdefault(main_metric, f"{title}: {key}, as {main_metric}")
    panel_title = benchmark.format_size(benchmark.default_size)
    for curve_metric, chart_title in titles.items():
        panels = build_curve_panels(panel_title, _select_shots(groups, shots), get_value, key, curve_metric)
        if panels:
            yield Chart(chart_title, BANDS_CAPTION, plot_curves(panels, curve_metric, color_order))


def _plot_against_shots(
    groups: CellGroups, get_y: CoordinateGetter, y_label: str, benchmark: Benchmark, metric: str
) -> Figure | None:
    """Draw a heat map per group, with shots on the x-axis. Return None if either axis has only one value."""
    rows = _list_axis_labels(groups, get_y)
    columns = _list_axis_labels(groups, _get_shots)
    if min(len(rows), len(columns)) < 2:
        return None
    has_score = _has_common_score(groups)

    def create_entry(cell: CellResult) -> HeatMapEntry:
        mean = cell.scores[metric].mean()
        if has_score:
            return HeatMapEntry(mean, cell.ranking_scores.mean())
        return HeatMapEntry(mean, mean if cell.main_row.higher_is_better else -mean)

    heat_maps = {
        name: {(str(get_y(cell.id)), str(cell.id.shots)): create_entry(cell) for cell in cells}
        for name, cells in groups.items()
    }
    x_label = benchmark.shots_label
    return plot_heat_maps(
        heat_maps, rows, columns, y_label=y_label, x_label=x_label, metric=metric, is_colored_by_score=has_score
    )


def _list_axis_labels(groups: CellGroups, get_coordinate: CoordinateGetter) -> list[str]:
    """Return the distinct coordinates as text: sorted if all are numbers, and otherwise in order of appearance."""
    labels = list(dict.fromkeys(str(get_coordinate(cell.id)) for cell in flatten_groups(groups)))
    try:
        return sorted(labels, key=float)
    except ValueError:
        return labels


def _has_common_score(groups: CellGroups) -> bool:
    return all(cell.has_common_score for cell in flatten_groups(groups))


def _filter_groups(groups: CellGroups, predicate: Callable[[CellId], bool]) -> CellGroups:
    """Keep the cells that satisfy `predicate`, and drop the groups that become empty."""
    filtered_groups = {name: [cell for cell in cells if predicate(cell.id)] for name, cells in groups.items()}
    return {name: cells for name, cells in filtered_groups.items() if cells}


def _select_ways(groups: CellGroups, ways: int | None) -> CellGroups:
    return _filter_groups(groups, lambda cell_id: cell_id.ways == ways)


def _select_shots(groups: CellGroups, shots: int | None) -> CellGroups:
    return _filter_groups(groups, lambda cell_id: cell_id.shots == shots)


def _get_ways(cell_id: CellId) -> int | None:
    return cell_id.ways


def _get_shots(cell_id: CellId) -> int | None:
    return cell_id.shots


def _get_steps(cell_id: CellId) -> int | None:
    """Return the number of inner steps of a point on an adaptation curve, and otherwise None."""
    return cell_id.inner_steps


def _is_in_test_sweep(cell_id: CellId, key: str) -> bool:
    """Return whether the cell is a point of the test sweep of `key`. A cell without a condition is in every sweep."""
    return not cell_id.condition or key in dict(cell_id.condition)


def _get_condition_value(cell_id: CellId, key: str, default_value: object) -> object:
    """Return the value of the test-time option `key` in the result `cell_id`, or `default_value` if it is unset."""
    return dict(cell_id.condition).get(key, default_value)


def _format_condition(cell_id: CellId) -> str:
    return format_setting(cell_id.condition).removeprefix("family.") or "unchanged"


def _get_swept_values(cell_id: CellId) -> dict[str, str]:
    return dict(cell_id.family_setting + cell_id.learner_setting)


def _get_swept_value(cell_id: CellId, key: str) -> str:
    return _get_swept_values(cell_id)[key]


def _get_model_name_without(cell_id: CellId, key: str) -> str:
    """Return the model's name with every swept option except `key`, so that the runs along `key` share a name."""
    setting = tuple(item for item in cell_id.family_setting + cell_id.learner_setting if item[0] != key)
    return cell_id._replace(learner_setting=setting).model_name
