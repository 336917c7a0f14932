"""Aggregates a study's stored scores over seeds, and groups the resulting cells for tables and figures."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from tasksuite.protocol import get_ranking_metric
from tasksuite.runs import factory
from tasksuite.scoring.episode_scores import EpisodeScores, stack_seeds
from tasksuite.scoring.results import Results, Row, get_learner_labels
from tasksuite.scoring.statistics import Estimate, compute_estimate
from tasksuite.studies.jobs import Job
from tasksuite.studies.naming import CellId, Size, format_setting
from tasksuite.studies.store import StudyStore

CEILING_LABEL = " [ceiling]"  # follows the name of a privileged learner
ORACLE_NAME = f"oracle{CEILING_LABEL}"


@dataclass(frozen=True)
class CellResult:
    """The scores, over all seeds, of one cell: one model on one test family, condition and (ways, shots) size.

    Attributes:
        id: Identifies the cell.
        jobs: The job of each seed that has scores.
        scores: The per-episode scores of each metric. The main metric is first.
        rows: The result rows of one seed, in the same order.
        ranking_metric: The family's `ranking_metric`, or an empty string.
    """

    id: CellId
    jobs: list[Job]
    scores: dict[str, EpisodeScores]
    rows: tuple[Row, ...]
    ranking_metric: str = ""

    @property
    def main_row(self) -> Row:
        """The result row of the main metric. Its other fields, such as the split, are the same for every metric."""
        return self.rows[0]

    @property
    def main_metric(self) -> str:
        return next(iter(self.scores))

    @property
    def display_name(self) -> str:
        """The model's name in tables and legends."""
        return append_labels(self.id.model_name, self.rows)

    @property
    def has_common_score(self) -> bool:
        """Whether this result has the normalised metric `score`, which is 0 for `random` and 1 at the ceiling."""
        return "score" in self.scores

    @property
    def ranking_scores(self) -> EpisodeScores:
        """The per-episode normalised `score`, or else `compared_metric`, signed so that higher is better."""
        if self.has_common_score:
            return self.scores["score"]
        return self.scores[self.compared_metric] * (1 if self.is_maximized else -1)

    @property
    def compared_metric(self) -> str:
        """The family's ranking metric if it declares one, and otherwise the main metric."""
        return self.ranking_metric if self.ranking_metric in self.scores else self.main_metric

    @property
    def is_maximized(self) -> bool:
        """Whether higher values of `compared_metric` are better.

        A family's own ranking metric is always maximized.
        """
        return self.compared_metric != self.main_metric or self.main_row.higher_is_better

    @property
    def is_privileged(self) -> bool:
        """Whether the learner receives privileged information about the task."""
        return self.main_row.privileged

    @property
    def has_diverged(self) -> bool:
        return not np.isfinite(self.scores[self.main_metric].values).all()

    @property
    def size(self) -> Size:
        return self.id.size

    @property
    def is_grid_cell(self) -> bool:
        """Whether this result is in the main grid of ways and shots, which the leaderboard summarizes.

        It is False for a result under options that were changed at test time, and for a point of an adaptation curve,
        which varies the number of inner steps.
        """
        return not self.id.condition and self.id.inner_steps is None

    def uses_learner(self, name: str) -> bool:
        """Return whether its learner is the registered learner `name`, or a subclass of it."""
        return issubclass(factory.resolve_learner_class(self.jobs[0].learner), factory.resolve_learner_class(name))

    def estimate_metric(self, metric: str) -> Estimate | None:
        """Return the mean and the intervals of `metric`, or None if the cell does not have it."""
        return compute_estimate(self.scores[metric]) if metric in self.scores else None


CellGroups = dict[str, list[CellResult]]


def collect_results(jobs: list[Job], store: StudyStore) -> tuple[Results, list[CellResult]]:
    """Load the scores of `jobs`. Evaluations without stored scores are omitted.

    Returns:
        The rows of every seed, under the study's names, and the cells into which they aggregate.
    """
    rows: list[Row] = []
    samples: list[EpisodeScores] = []
    notes: dict[str, None] = {}
    seed_results: dict[CellId, list[tuple[Job, Results]]] = defaultdict(list)
    ranking_metrics: dict[CellId, str] = {}
    for job in jobs:
        for evaluation in job.evaluations:
            stored_results = store.load_scores(evaluation)
            if stored_results is None:
                continue
            cell_id = evaluation.cell_id
            results = _rename_rows(stored_results, cell_id)
            rows.extend(results.rows)
            samples.extend(results.samples)
            if not cell_id.condition:
                notes |= dict.fromkeys(results.notes)
            seed_results[cell_id].append((job, results))
            ranking_metrics[cell_id] = get_ranking_metric(evaluation.cell)
    cells = [_merge_seeds(cell_id, seed_results[cell_id], ranking_metrics[cell_id]) for cell_id in seed_results]
    return Results.create(rows, samples, notes), cells


def _rename_rows(results: Results, cell_id: CellId) -> Results:
    """Return `results` with the study's names for the family, the learner, the training family and the condition."""
    condition = cell_id.condition
    if cell_id.inner_steps is not None:
        condition += (("steps", str(cell_id.inner_steps)),)
    rows = tuple(
        replace(
            row,
            family=cell_id.benchmark_name,
            learner=cell_id.learner_name,
            trained_on=cell_id.trained_on,
            condition=format_setting(condition),
        )
        for row in results
    )
    return replace(results, rows=rows)


def _merge_seeds(cell_id: CellId, seed_results: list[tuple[Job, Results]], ranking_metric: str) -> CellResult:
    all_results = [results for _, results in seed_results]
    # A seed that diverged may be missing some metrics, which are filled with NaN.
    complete_results = max(all_results, key=len)
    samples_by_seed = [
        dict(zip((row.metric for row in results), results.samples, strict=True)) for results in all_results
    ]
    finite_seeds = [
        samples for results, samples in zip(all_results, samples_by_seed, strict=True) if np.isfinite(results[0].mean)
    ]
    scores = {}
    for row, sample in zip(complete_results, complete_results.samples, strict=True):
        # A seed of an earlier library version may have fewer points of a curve. That is no divergence.
        if "@" not in row.metric or all(row.metric in samples for samples in finite_seeds):
            scores[row.metric] = stack_seeds(
                [samples.get(row.metric) or sample * np.nan for samples in samples_by_seed]
            )
    # One seed from another library version labels the entire cell.
    stored_by = max(results[0].stored_by for results in all_results)
    rows = complete_results.only(*scores).label_version(stored_by).rows
    return CellResult(cell_id, [job for job, _ in seed_results], scores, rows, ranking_metric)


def append_labels(name: str, rows: Iterable[Row]) -> str:
    """Return a learner's `name` with the labels that qualify its `rows`, such as `[ceiling]` or `[transductive]`."""
    return name + "".join(f" [{label}]" for label in get_learner_labels(list(rows)))


def group_cells[Key: Hashable](
    cells: Iterable[CellResult], get_key: Callable[[CellId], Key]
) -> dict[Key, list[CellResult]]:
    """Group `cells` by a function of their IDs, in order of first appearance."""
    groups: dict[Key, list[CellResult]] = defaultdict(list)
    for cell in cells:
        groups[get_key(cell.id)].append(cell)
    return dict(groups)


def group_by_model(
    cells: Iterable[CellResult], get_name: Callable[[CellId], str] = lambda cell_id: cell_id.model_name
) -> CellGroups:
    """Group `cells` by model, under the labelled names that tables and legends show."""
    groups = group_cells(cells, get_name)
    return {append_labels(name, (cell.main_row for cell in group)): group for name, group in groups.items()}


def group_by_benchmark(cells: Iterable[CellResult]) -> CellGroups:
    """Group `cells` by the name of their benchmark."""
    return group_cells(cells, lambda cell_id: cell_id.benchmark_name)


def flatten_groups(groups: CellGroups) -> list[CellResult]:
    """Concatenate the cells of all groups."""
    return [cell for group in groups.values() for cell in group]


def select_grids(cells: list[CellResult]) -> CellGroups:
    """Return the results at each (ways, shots) size, by model, for the models on one benchmark's leaderboard.

    Models that were trained on other families are included only if no model was trained on this one.
    """
    grid_cells = [cell for cell in cells if cell.is_grid_cell]
    if any(cell.id.is_in_domain and cell.id.trained_on for cell in grid_cells):
        grid_cells = [cell for cell in grid_cells if cell.id.is_in_domain]
    return group_by_model(grid_cells)


def select_grid_cells(cells: list[CellResult], size: Size) -> list[CellResult]:
    """Return each leaderboard model's result at the (ways, shots) `size`, with no test-time changes."""
    return [cell for cell in flatten_groups(select_grids(cells)) if cell.size == size]


def select_condition_cells(cells: list[CellResult]) -> list[CellResult]:
    """Return the leaderboard models' results under every test-time condition, without adaptation curves."""
    model_names = {grid[0].id.model_name for grid in select_grids(cells).values()}
    return [cell for cell in cells if cell.id.model_name in model_names and cell.id.inner_steps is None]
