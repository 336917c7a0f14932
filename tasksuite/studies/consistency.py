"""The consistency table: whether more shots or inner steps improve a model, also under distribution shift."""

from collections import defaultdict
from collections.abc import Iterator

from tasksuite.scoring.episode_scores import EpisodeScores, align_scores
from tasksuite.scoring.statistics import Estimate, compute_estimate, estimate_difference, estimate_ratio
from tasksuite.studies.benchmarks import Benchmark
from tasksuite.studies.cell_results import CellResult, group_by_model
from tasksuite.studies.metric_definitions import is_percent_metric
from tasksuite.studies.naming import format_setting
from tasksuite.studies.ranking import CLIPPING_RULE, get_clipped_scores, get_verdict
from tasksuite.studies.tables import LEARNER_COLUMN, Column, Table, TableRow


def describe_trend(curve: dict[int, EpisodeScores], default_point: int, has_score: bool) -> str:
    """Return a verdict such as `helps` or `peaks at 10` for a curve, from `default_point` onwards.

    Args:
        curve: The result of `get_clipped_scores` at each number of shots or steps.
        default_point: The key of `curve` that the later points are compared with.
        has_score: Whether the values are common scores, for which 0 is the level of `random`.
    """
    points = [point for point in sorted(curve) if point >= default_point]
    best_point = max(points, key=lambda point: curve[point].mean())
    if has_score and curve[best_point].mean() <= 0:
        return "never above random"
    if estimate_difference(curve[best_point], curve[points[-1]]).sign > 0:
        return "hurts" if best_point == default_point else f"peaks at {best_point}"
    verdict = get_verdict(estimate_difference(curve[points[-1]], curve[default_point]))
    return {"better": "helps", "worse": "hurts"}.get(verdict, verdict)


def build_consistency_table(benchmark: Benchmark, cells: list[CellResult]) -> Table:
    """Build a row for each in-domain model, condition and axis (shots or inner steps), at the default ways.

    Privileged learners are omitted. So are the shots of a cumulative return without a score, which always grows.
    """
    has_score = any(cell.has_common_score for cell in cells)
    default_ways, default_shots = benchmark.default_size
    shots_name = f"{benchmark.shot_noun}s"
    selected_cells = [
        cell for cell in cells if cell.id.is_in_domain and cell.id.ways == default_ways and not cell.is_privileged
    ]
    rows: list[TableRow] = []
    for model_name, model_cells in group_by_model(selected_cells).items():
        if has_score or not benchmark.is_return_cumulative:
            points = [(cell.id.shots, cell) for cell in model_cells if cell.id.inner_steps is None]
            rows += _build_axis_rows(model_name, shots_name, points, default_shots, has_score)
        points = [(cell.id.inner_steps, cell) for cell in model_cells]
        default_steps = next((cell.id.inner_steps for cell in model_cells if cell.id.has_default_steps), None)
        rows += _build_axis_rows(model_name, "steps", points, default_steps, has_score)

    metric = "score" if has_score else cells[0].compared_metric
    if not (has_score or cells[0].is_maximized):
        metric = f"negated {metric}"
    caption = f"The effect of more {shots_name} or inner steps."
    if has_score:
        caption += f" {CLIPPING_RULE}"
    is_percent = is_percent_metric(metric)
    columns = [
        LEARNER_COLUMN,
        Column("Condition", "The option that is changed at test time, if any."),
        Column("More", "What increases, from its default number to the largest number tested."),
        Column("Usual", f"The {metric} at the default number.", is_percent),
        Column("At most", f"The {metric} at the largest number.", is_percent),
        Column("Verdict", "Whether the increase helps, hurts, ties or peaks before the end, in paired tests."),
        Column("Rescued", f"The fraction of the condition's loss of {metric} that the largest number recovers."),
    ]
    return Table.create(f"{benchmark.name}: consistency", caption, columns, rows)


def _build_axis_rows(
    model_name: str,
    axis_name: str,
    points: list[tuple[int | None, CellResult]],
    default_point: int | None,
    has_score: bool,
) -> Iterator[TableRow]:
    """Yield a row of the consistency table for each test-time condition, along one axis: shots or inner steps.

    `points` pairs each number of shots or steps with its result. A condition is skipped unless it has results at
    `default_point` and at a larger number.
    """
    if default_point is None:
        return
    curves: dict[str, dict[int, CellResult]] = defaultdict(dict)  # by condition
    for point, cell in points:
        if point is not None:
            curves[format_setting(cell.id.condition)][point] = cell
    unshifted_cell = curves.get("", {}).get(default_point)
    for condition, curve in curves.items():
        last_point = max(curve)
        if default_point not in curve or last_point == default_point:
            continue
        scores = {point: get_clipped_scores(cell) for point, cell in curve.items()}
        recovery = None
        if unshifted_cell is not None:
            recovery = _estimate_recovery(scores[last_point], get_clipped_scores(unshifted_cell), scores[default_point])
        yield [
            model_name,
            condition,
            f"{axis_name}, {default_point} to {last_point}",
            compute_estimate(curve[default_point].ranking_scores),
            compute_estimate(curve[last_point].ranking_scores),
            describe_trend(scores, default_point, has_score),
            recovery,
        ]


def _estimate_recovery(adapted: EpisodeScores, unshifted: EpisodeScores, shifted: EpisodeScores) -> Estimate | None:
    """Estimate the fraction of the score lost to a shift, `unshifted - shifted`, that `adapted` recovers.

    The result is None if the shift does not lower the score significantly.
    """
    if estimate_difference(unshifted, shifted).sign <= 0:
        return None
    adapted, unshifted, shifted = align_scores([adapted, unshifted, shifted])
    return estimate_ratio(adapted - shifted, unshifted - shifted)
