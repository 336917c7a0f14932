"""The tables that compare the learners on one benchmark."""

import math
from collections.abc import Iterator
from itertools import pairwise
from operator import attrgetter

import numpy as np

from tasksuite.protocol.metrics import get_metrics
from tasksuite.runs import factory
from tasksuite.scoring.breakdown import REGRET
from tasksuite.scoring.episode_scores import EpisodeScores
from tasksuite.scoring.scorer import compute_baseline_scores
from tasksuite.scoring.statistics import Estimate, compute_estimate, estimate_difference
from tasksuite.studies.benchmarks import Benchmark
from tasksuite.studies.cell_results import (
    CEILING_LABEL,
    ORACLE_NAME,
    CellGroups,
    CellResult,
    flatten_groups,
    select_grid_cells,
    select_grids,
)
from tasksuite.studies.comparison_tables import (
    ComparisonColumn,
    build_comparison_table,
    find_best_rows,
    select_row_cells,
)
from tasksuite.studies.metric_definitions import define_metric, is_percent_metric
from tasksuite.studies.oracle_scores import estimate_ceiling, estimate_reference
from tasksuite.studies.ranking import (
    CLIPPING_RULE,
    RANKING_RULE,
    compute_ranks,
    compute_robustness,
    count_cells_below_random,
    get_verdict,
    select_best,
)
from tasksuite.studies.store import StudyStore
from tasksuite.studies.tables import LEARNER_COLUMN, Column, Table, TableRow

RANK_COLUMN = Column("Rank", "1 is best. Learners that a paired test does not separate have the same rank.")
BELOW_RANDOM_COLUMN = Column("Cells below random", "The number of cells whose score is below 0, or that diverged.")
_SAMPLE_SIZE_COLUMNS = (
    Column("Episodes", "The number of test episodes in a cell."),
    Column("Tasks or classes", "The number of distinct test tasks or classes, where that is finite."),
    Column("Seeds", "The number of training runs."),
)
_DIRECTED_DIAGNOSTICS = ("score", REGRET, "worst_tenth", "calibration")  # Others, such as `diversity`, have no best.


def compute_grid_robustness(grids: CellGroups, benchmark: Benchmark) -> dict[str, EpisodeScores]:
    """Return the robustness (mean clipped score) of each model that ran at every (ways, shots) size.

    The best model is first, and learners with privileged information are last.
    """
    robustness = {name: compute_robustness(grid) for name, grid in grids.items() if len(grid) == len(benchmark.sizes)}

    def get_sort_key(name: str) -> tuple[bool, float]:
        return grids[name][0].is_privileged, -float(np.nan_to_num(robustness[name].mean(), nan=-np.inf))

    return {name: robustness[name] for name in sorted(robustness, key=get_sort_key)}


def build_leaderboard(benchmark: Benchmark, cells: list[CellResult], store: StudyStore) -> Table:
    """Build the ranking of the models, with rows for the ceiling and the baseline if those were not run."""
    grids = select_grids(cells)
    robustness = compute_grid_robustness(grids, benchmark)
    ranked_scores = compute_grid_robustness(_exclude_privileged(grids), benchmark)
    ranks = compute_ranks(ranked_scores)
    main_metric = cells[0].main_metric
    rows: list[TableRow] = []
    names = sorted(dict.fromkeys([*robustness, *grids]), key=lambda name: grids[name][0].is_privileged)
    default_cells = select_row_cells(grids, attrgetter("size"), benchmark.default_size)
    for name in names:
        grid = grids[name]
        first_cell = grid[0]
        default_cell = default_cells.get(name)
        training_seconds = store.list_training_seconds(first_cell.jobs)
        model_info = first_cell.jobs[0].model_info
        rows.append(
            [
                ranks.get(name),
                f"{name} [partial data]" if first_cell.main_row.partial else name,
                *_summarize_grid(grid, robustness.get(name), main_metric),
                default_cell.estimate_metric(main_metric) if default_cell else None,
                default_cell.estimate_metric(REGRET) if default_cell else None,
                model_info.parameter_count,
                math.ceil(np.mean(training_seconds)) if training_seconds else None,
                model_info.backbone,
            ]
        )
    if _has_common_score(cells):
        rows += _build_reference_rows(grids, benchmark)
    row_cells = [default_cells.get(name) for name in names]
    size_text = benchmark.format_size(benchmark.default_size)
    summary_column = _create_summary_column(cells)
    columns = [
        RANK_COLUMN,
        LEARNER_COLUMN,
        summary_column._replace(best_rows=frozenset(map(names.index, select_best(ranked_scores)))),
        Column("Worst cell", "The lowest of the means that the previous column averages.", summary_column.is_percent),
        BELOW_RANDOM_COLUMN,
        Column(
            f"{main_metric}, {size_text}",
            define_metric(main_metric),
            is_percent_metric(main_metric),
            find_best_rows(row_cells, main_metric),
        ),
        Column(REGRET, f"{define_metric(REGRET)} At {size_text}.", best_rows=find_best_rows(row_cells, REGRET)),
        Column("Parameters", "The number of trainable parameters of the model."),
        Column("Training (s)", "The mean duration of a training run, in seconds."),
        Column("Backbone", "The network that encodes the inputs."),
    ]

    sentences = [_describe_summary(cells, benchmark), RANKING_RULE]
    if any(compute_estimate(scores).ci95 is None and np.isfinite(scores.mean()) for scores in robustness.values()):
        sentences.append("A learner with too few test tasks or episodes for a confidence interval is not ranked.")
    if len(robustness) < len(grids):
        sentences.append("A learner that ran in only some cells is not ranked.")
    if any(CEILING_LABEL in str(row[1]) for row in rows):
        sentences.append("A ceiling has privileged information about the task, and is not ranked.")
    return Table.create(f"{benchmark.name}: leaderboard", " ".join(sentences), columns, rows)


def build_uncertainty_table(benchmark: Benchmark, cells: list[CellResult]) -> Table:
    """Build a table that separates each model's variation over episodes from its variation over seeds."""
    rows: list[TableRow] = []
    for name, scores in compute_grid_robustness(select_grids(cells), benchmark).items():
        estimate = compute_estimate(scores)
        rows.append([name, estimate, estimate.ci95_episodes, estimate.sd_seeds, *_get_sample_sizes(estimate)])
    caption = "The variation over test episodes, and that between training runs."
    summary_column = _create_summary_column(cells)
    columns = [
        LEARNER_COLUMN,
        summary_column,
        _create_episode_interval_column(summary_column.is_percent),
        Column("SD over seeds", "The standard deviation of the training runs' means.", summary_column.is_percent),
        *_SAMPLE_SIZE_COLUMNS,
    ]
    return Table.create(f"{benchmark.name}: sources of uncertainty", caption, columns, rows)


def build_differences_table(benchmark: Benchmark, cells: list[CellResult]) -> Table:
    """Build the paired differences between adjacent models of the leaderboard. `differences.csv` has every pair."""
    robustness = compute_grid_robustness(_exclude_privileged(select_grids(cells)), benchmark)
    rows: list[TableRow] = []
    for name, next_name in pairwise(robustness):
        difference = estimate_difference(robustness[name], robustness[next_name])
        verdict = get_verdict(difference)
        rows.append([name, next_name, difference, verdict, difference.ci95_episodes, *_get_sample_sizes(difference)])
    caption = (
        "Each learner minus the next on the leaderboard, paired by episode. Unlike ranks, verdicts are not corrected "
        "for multiple comparisons."
    )
    summary_column = _create_summary_column(cells)
    definition = f"The learner's value minus the other's. {summary_column.definition}"
    columns = [
        LEARNER_COLUMN,
        Column("Against", "The next learner on the leaderboard."),
        Column(f"Difference in {_get_summary_name(cells)}", definition, summary_column.is_percent),
        Column("Verdict", "A tie if the interval of the difference contains zero, and otherwise better or worse."),
        _create_episode_interval_column(summary_column.is_percent),
        *_SAMPLE_SIZE_COLUMNS,
    ]
    return Table.create(f"{benchmark.name}: paired differences", caption, columns, rows)


def build_metrics_table(benchmark: Benchmark, cells: list[CellResult]) -> Table:
    """Build a table of every metric at the default size, except the breakdowns named `METRIC@SUBSET`."""
    default_cells = select_grid_cells(cells, benchmark.default_size)
    metrics = list(dict.fromkeys(metric for cell in default_cells for metric in cell.scores if "@" not in metric))
    rows: list[TableRow] = [[cell.display_name, *map(cell.estimate_metric, metrics)] for cell in default_cells]
    caption = f"Results at {benchmark.format_size(benchmark.default_size)}."
    minimized_metrics = {row.metric for cell in default_cells for row in cell.rows if not row.higher_is_better}
    listed_metrics = [metric for metric in metrics if metric in minimized_metrics and metric != "worst_tenth"]
    if listed_metrics:
        caption += f" Lower is better for {', '.join(listed_metrics)}."
    directed_metrics = [*(metric.name for metric in get_metrics(benchmark.family.spec)), *_DIRECTED_DIAGNOSTICS]
    columns = [LEARNER_COLUMN]
    for metric in metrics:
        is_percent = is_percent_metric(cells[0].main_metric if metric == "worst_tenth" else metric)
        best_rows = find_best_rows(default_cells, metric) if metric in directed_metrics else frozenset()
        columns.append(Column(metric, define_metric(metric), is_percent, best_rows))
    return Table.create(f"{benchmark.name}: all metrics", caption, columns, rows)


def build_grid_tables(benchmark: Benchmark, cells: list[CellResult]) -> Iterator[Table]:
    """Yield tables of the main metric and of regret, with a column per size, if the grid has several cells."""
    if len(benchmark.sizes) == 1:
        return
    grids = select_grids(cells)
    main_metric = cells[0].main_metric
    for metric, subtitle in ((main_metric, "the grid"), (REGRET, "regret over the grid")):
        if not any(metric in cell.scores for cell in flatten_groups(grids)):
            continue
        columns = []
        for size in benchmark.sizes:
            ceiling = estimate_ceiling(grids, benchmark, size) if metric == main_metric else None
            row_cells = select_row_cells(grids, attrgetter("size"), size)
            columns.append(ComparisonColumn(benchmark.format_size(size), metric, row_cells, size, ceiling))
        yield build_comparison_table(
            f"{benchmark.name}: {subtitle}",
            f"Mean {metric} in each cell of the grid.",
            grids,
            columns,
            definition=f"{define_metric(metric)} A column is one size of the test episodes.",
            csv_key_header=[benchmark.ways_label.capitalize(), benchmark.shots_label.capitalize()],
        )


def _exclude_privileged(grids: CellGroups) -> CellGroups:
    return {name: grid for name, grid in grids.items() if not grid[0].is_privileged}


def _has_common_score(cells: list[CellResult]) -> bool:
    return any(cell.has_common_score for cell in cells)


def _get_sample_sizes(estimate: Estimate) -> TableRow:
    return [estimate.episodes, estimate.sampling_units, estimate.seeds]


def _get_summary_name(cells: list[CellResult]) -> str:
    """Return the name of the quantity that `compute_robustness` gives for `cells`."""
    if _has_common_score(cells):
        return "robustness"
    prefix = "mean" if cells[0].is_maximized else "minus"
    return f"{prefix} {cells[0].compared_metric}"


def _create_summary_column(cells: list[CellResult]) -> Column:
    """Return the column of the quantity that `compute_robustness` gives for `cells`."""
    name = _get_summary_name(cells).capitalize()
    if _has_common_score(cells):
        return Column(
            name, "The mean score over the cells of the grid. The score is 0 for random and 1 at the ceiling."
        )
    metric = cells[0].compared_metric
    negation = "" if cells[0].is_maximized else ", negated so that higher is better"
    definition = f"The mean {metric} over the cells of the grid{negation}. {define_metric(metric)}"
    return Column(name, definition, is_percent_metric(metric))


def _create_episode_interval_column(is_percent: bool) -> Column:
    definition = "Half the 95% interval over episodes, with the trained models and the test tasks or classes fixed."
    return Column("± over episodes", definition, is_percent)


def _describe_summary(cells: list[CellResult], benchmark: Benchmark) -> str:
    cell_count = "1 cell" if len(benchmark.sizes) == 1 else f"{len(benchmark.sizes)} cells"
    if _has_common_score(cells):
        return f"Robustness is the mean score over {cell_count}. {CLIPPING_RULE}"
    return (
        "This family has no normalised score, which requires a baseline and a ceiling, so learners are ranked by "
        f"{_get_summary_name(cells)} over {cell_count}."
    )


def _summarize_grid(grid: list[CellResult], robustness: EpisodeScores | None, main_metric: str) -> TableRow:
    """Return one model's leaderboard entries: its robustness, its worst mean, and its count of cells below random."""
    below_random_count = count_cells_below_random(grid) if _has_common_score(grid) else None
    repeats_main_metric = len(grid) == 1 and not grid[0].has_common_score and grid[0].compared_metric == main_metric
    if robustness is None or repeats_main_metric:
        return [None, None, below_random_count]
    worst_mean = float(np.min([cell.ranking_scores.mean() for cell in grid])) if len(grid) > 1 else None
    return [compute_estimate(robustness), worst_mean, below_random_count]


def _estimate_baseline(grids: CellGroups, benchmark: Benchmark) -> Estimate | None:
    """Estimate the main metric of `random` at the default size. None if it is among `grids` or cannot run."""
    if any(grid[0].main_row.learner == "random" for grid in grids.values()):
        return None
    cells = flatten_groups(grids)
    family = benchmark.default_cell
    split = cells[0].main_row.split
    episode_count = max(cell.main_row.episodes for cell in cells)
    scores = compute_baseline_scores(family, split, episode_count, factory.build_baseline_learner(family))
    return None if scores is None else estimate_reference(scores, family, split)


def _build_reference_rows(grids: CellGroups, benchmark: Benchmark) -> list[TableRow]:
    """Return the leaderboard rows of the oracle (score 1) and of `random` (score 0), unless the study ran them.

    A ceiling that is simply a perfect prediction has no row.
    """
    references = [
        (ORACLE_NAME, 1, estimate_ceiling(grids, benchmark, benchmark.default_size)),
        ("random [floor]", 0, _estimate_baseline(grids, benchmark)),
    ]
    return [
        [None, name, score, None, None, estimate, None, None, None, None]
        for name, score, estimate in references
        if estimate is not None
    ]
