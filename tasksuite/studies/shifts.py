"""Tables of return and regret under each test-time condition, such as tasks outside the training range."""

from collections.abc import Iterator

from tasksuite.scoring.breakdown import REGRET
from tasksuite.studies.benchmarks import Benchmark
from tasksuite.studies.cell_results import CellResult, group_by_model, group_cells, select_condition_cells, select_grids
from tasksuite.studies.comparison_tables import ComparisonColumn, build_comparison_table, select_row_cells
from tasksuite.studies.metric_definitions import define_metric
from tasksuite.studies.naming import CellId, format_setting
from tasksuite.studies.oracle_scores import has_oracle, recover_ceiling
from tasksuite.studies.tables import Table


def _format_condition(cell_id: CellId) -> str:
    return format_setting(cell_id.condition) or "unchanged"


def build_shift_tables(benchmark: Benchmark, cells: list[CellResult]) -> Iterator[Table]:
    """Yield tables with a row per model and a column per condition, for a family with rewards and a test sweep."""
    default_cells = [cell for cell in select_condition_cells(cells) if cell.size == benchmark.default_size]
    conditions = group_cells(default_cells, _format_condition)
    if not benchmark.has_rewards or len(conditions) < 2:
        return
    groups = group_by_model(default_cells)
    for metric in (cells[0].main_metric, REGRET):
        if not any(metric in cell.scores for cell in default_cells):
            continue
        adds_ceiling = metric != REGRET and not has_oracle(select_grids(cells))
        columns = []
        for condition, condition_cells in conditions.items():
            row_cells = select_row_cells(groups, _format_condition, condition)
            ceiling = recover_ceiling(condition_cells) if adds_ceiling else None
            columns.append(ComparisonColumn(condition, metric, row_cells, (condition,), ceiling))
        caption = f"The same runs under each test-time condition, at {benchmark.format_size(benchmark.default_size)}."
        if metric == REGRET:
            caption += " Lower is better."
        title = f"{benchmark.name}: {metric} by condition"
        definition = f"{define_metric(metric)} A column names the option that is changed at test time."
        yield build_comparison_table(title, caption, groups, columns, definition, ["Condition"])
