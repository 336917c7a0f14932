"""Tables and figures that span several families: the overall ranking, transfer, and mixtures."""

from collections.abc import Iterator

from tasksuite.scoring.episode_scores import EpisodeScores, average_scores
from tasksuite.scoring.statistics import compute_estimate, estimate_ratio
from tasksuite.studies.cell_results import (
    CellResult,
    append_labels,
    group_by_benchmark,
    group_by_model,
    group_cells,
)
from tasksuite.studies.charts import Chart, HeatMapEntry, plot_heat_maps
from tasksuite.studies.leaderboards import BELOW_RANDOM_COLUMN, RANK_COLUMN, compute_grid_robustness
from tasksuite.studies.naming import CellId
from tasksuite.studies.plan import Plan
from tasksuite.studies.ranking import (
    CLIPPING_RULE,
    RANKING_RULE,
    compute_ranks,
    compute_robustness,
    count_cells_below_random,
    select_best,
)
from tasksuite.studies.tables import LEARNER_COLUMN, Column, Table, TableRow

_TransferMatrix = dict[tuple[str, str], EpisodeScores]  # by training family and test benchmark
_TRANSFER_CAPTION = (
    "Mean score over the grid, by training family and test family. A negative score is worse than random."
)


def _get_learner_name(cell_id: CellId) -> str:
    return cell_id.learner_name


def build_overall_leaderboard(cells: list[CellResult], plan: Plan) -> Table:
    """Rank the learners by their robustness (mean clipped score) averaged over the families, with a run on each.

    The table has no rows unless at least two families have a normalised score.
    """
    trained_benchmarks = {cell.id.benchmark_name for cell in cells if cell.id.trained_on == cell.id.family}
    cells = [cell for cell in cells if cell.is_grid_cell and cell.id.trained_on in (None, cell.id.family)]
    cells_by_learner = group_cells(cells, _get_learner_name)
    columns = {  # by benchmark, then by learner
        name: compute_grid_robustness(group_cells(group, _get_learner_name), plan.benchmarks[name])
        for name, group in group_by_benchmark(cell for cell in cells if cell.has_common_score).items()
        if name in trained_benchmarks or not trained_benchmarks
    }
    learner_names = dict.fromkeys(name for column in columns.values() for name in column)
    mean_scores = {
        name: average_scores([column[name] for column in columns.values()])
        for name in learner_names
        if all(name in column for column in columns.values())
    }

    def is_privileged(name: str) -> bool:
        return cells_by_learner[name][0].is_privileged

    ranks = compute_ranks({name: scores for name, scores in mean_scores.items() if not is_privileged(name)})
    if len(ranks) == 1:
        ranks = {}
    rows: list[TableRow] = []
    row_names = sorted(dict.fromkeys([*ranks, *mean_scores, *learner_names]), key=is_privileged)
    for name in row_names:
        learner_cells = cells_by_learner[name]
        display_name = append_labels(name, [cell.main_row for cell in learner_cells])
        estimates = [
            compute_estimate(column[name]) if name in column else None for column in (mean_scores, *columns.values())
        ]
        counted_cells = [cell for cell in learner_cells if name in columns.get(cell.id.benchmark_name, ())]
        rows.append([ranks.get(name), display_name, *estimates, count_cells_below_random(counted_cells)])
    caption = (
        f"Robustness of each learner, trained separately on each family. {CLIPPING_RULE} Only learners that ran on all "
        f"families have a mean, and they are ranked if there are at least two. {RANKING_RULE}"
    )

    def create_column(name: str, definition: str, learner_scores: dict[str, EpisodeScores]) -> Column:
        best_names = select_best({key: scores for key, scores in learner_scores.items() if not is_privileged(key)})
        return Column(name, definition, best_rows=frozenset(map(row_names.index, best_names)))

    family_definition = "The mean score over the family's grid. The score is 0 for random and 1 at the ceiling."
    table_columns = [
        RANK_COLUMN,
        LEARNER_COLUMN,
        create_column("Mean", "The mean of the families' columns.", mean_scores),
        *(create_column(name, family_definition, column) for name, column in columns.items()),
        BELOW_RANDOM_COLUMN,
    ]
    return Table.create("Across families", caption, table_columns, rows if len(columns) > 1 else [])


def build_mixtures_table(cells: list[CellResult], plan: Plan) -> Table:
    """Compare each model trained on a mixture with the same learner trained on the test family alone."""
    grids = group_cells(
        _select_trained_cells(cells), lambda cell_id: (cell_id.trained_on, cell_id.learner_name, cell_id.benchmark_name)
    )
    rows: list[TableRow] = []
    for (mixture_name, learner_name, benchmark_name), grid in grids.items():
        job = grid[0].jobs[0]
        cell_id = grid[0].id
        if not job.mixture.is_mixed or len(grid) != len(plan.benchmarks[benchmark_name].sizes):
            continue
        robustness = compute_robustness(grid)
        specialist_grid = grids.get((cell_id.family, learner_name, benchmark_name), [])
        specialist_estimate = None
        ratio = None
        if len(specialist_grid) == len(grid):
            specialist_robustness = compute_robustness(specialist_grid)
            specialist_estimate = compute_estimate(specialist_robustness)
            if specialist_robustness.mean() > 0:
                ratio = estimate_ratio(robustness, specialist_robustness)
        rows.append(
            [
                mixture_name,
                append_labels(learner_name, grid[0].rows),
                benchmark_name if cell_id.is_in_domain else f"{benchmark_name} [left out]",
                compute_estimate(robustness),
                specialist_estimate,
                ratio,
                job.model_info.shared_parameter_count,
                job.model_info.parameter_count,
            ]
        )
    columns = [
        Column("Mixture", "The families that one model was trained on."),
        LEARNER_COLUMN,
        Column("Tested on", "The test family. It is marked as left out if it is not in the mixture."),
        Column("Robustness", "The mean score over the grid. The score is 0 for random and 1 at the ceiling."),
        Column("Specialist", "The robustness of the same learner, trained on the test family alone."),
        Column("Share", "The mixture's robustness divided by the specialist's."),
        Column("Shared weights", "The number of parameters that all families of the mixture use."),
        Column("All weights", "The number of trainable parameters of the model."),
    ]
    return Table.create("Mixtures", f"One model trained on a mixture of families. {CLIPPING_RULE}", columns, rows)


def build_transfer_items(cells: list[CellResult], plan: Plan) -> Iterator[Chart | Table]:
    """Yield a figure, and a table per learner, for the learners that were tested outside their training families."""
    matrices = _compute_transfer_matrices(cells, plan)
    if not matrices:
        return
    heat_maps = {
        name: {pair: HeatMapEntry(scores.mean(), scores.mean()) for pair, scores in matrix.items()}
        for name, matrix in matrices.items()
    }
    sources, targets = _list_matrix_axes([pair for matrix in matrices.values() for pair in matrix], plan)
    figure = plot_heat_maps(heat_maps, sources, targets, y_label="trained on", x_label="tested on")
    yield Chart("Transfer", f"{_TRANSFER_CAPTION} Grey pairs were not run.", figure)
    for name, matrix in matrices.items():
        sources, targets = _list_matrix_axes(list(matrix), plan)
        estimates = {pair: compute_estimate(scores) for pair, scores in matrix.items()}
        rows: list[TableRow] = [
            [source, *(estimates.get((source, target)) for target in targets)] for source in sources
        ]
        columns = [Column("Trained on", "The training family or mixture.")]
        for target in targets:
            scores = {
                index: matrix[source, target] for index, source in enumerate(sources) if (source, target) in matrix
            }
            definition = "The mean score on this test family, which is 0 for random and 1 at the ceiling."
            columns.append(Column(target, definition, best_rows=frozenset(select_best(scores))))
        yield Table.create(f"Transfer of {name}", _TRANSFER_CAPTION, columns, rows)


def _select_trained_cells(cells: list[CellResult]) -> list[CellResult]:
    """Return the trained models' results in the main grid of ways and shots that have a normalised score."""
    return [cell for cell in cells if cell.is_grid_cell and cell.id.trained_on and cell.has_common_score]


def _compute_transfer_matrices(cells: list[CellResult], plan: Plan) -> dict[str, _TransferMatrix]:
    """Return each learner's mean score for each pair of training family and test benchmark.

    Only learners with an out-of-domain result are included, and only pairs that ran at every (ways, shots) size.
    """
    matrices = {}
    for name, learner_cells in group_by_model(_select_trained_cells(cells), _get_learner_name).items():
        if all(cell.id.is_in_domain for cell in learner_cells):
            continue
        grids = group_cells(learner_cells, lambda cell_id: (str(cell_id.trained_on), cell_id.benchmark_name))
        matrix = {
            (source, target): average_scores([cell.ranking_scores for cell in grid])
            for (source, target), grid in grids.items()
            if len(grid) == len(plan.benchmarks[target].sizes)
        }
        if matrix:
            matrices[name] = matrix
    return matrices


def _list_matrix_axes(pairs: list[tuple[str, str]], plan: Plan) -> tuple[list[str], list[str]]:
    """Return the training families of `pairs`, and their test benchmarks in the study's order."""
    sources = list(dict.fromkeys(source for source, _ in pairs))
    targets = {target for _, target in pairs}
    return sources, [name for name in plan.benchmarks if name in targets]
