"""Estimates a family's ceiling (the oracle's result), for the report of a study that does not run `oracle`."""

from torch import Tensor

from tasksuite.protocol import Family, get_ceiling
from tasksuite.scoring.breakdown import REGRET
from tasksuite.scoring.episode_scores import EpisodeScores
from tasksuite.scoring.sampling_units import read_sampling_units
from tasksuite.scoring.statistics import Estimate, compute_estimate
from tasksuite.studies.benchmarks import Benchmark
from tasksuite.studies.cell_results import ORACLE_NAME, CellGroups, CellResult, flatten_groups
from tasksuite.studies.naming import Size


def estimate_reference(scores: Tensor, family: Family, split: str) -> Estimate:
    """Return the mean and interval of a ceiling's or baseline's `scores` on the first episodes of `split`.

    `scores` has shape `episode`.
    """
    return compute_estimate(EpisodeScores.create(scores.numpy(), read_sampling_units(family, split, len(scores))))


def has_oracle(groups: CellGroups) -> bool:
    """Return whether one of the groups is the `oracle` learner, under any name."""
    return ORACLE_NAME in groups or any(cells[0].uses_learner("oracle") for cells in groups.values())


def recover_ceiling(cells: list[CellResult]) -> Estimate | None:
    """Estimate the ceiling as return plus regret, without running the oracle again.

    Args:
        cells: Results on the same episodes.

    Returns:
        None if no cell has a finite regret.
    """
    cells_with_regret = [cell for cell in cells if REGRET in cell.scores and not cell.has_diverged]
    if not cells_with_regret:
        return None
    cell = max(cells_with_regret, key=lambda cell: cell.main_row.episodes)
    ceiling_scores = cell.scores[cell.main_metric] + cell.scores[REGRET]
    return compute_estimate(ceiling_scores.transform(lambda values: values[:1]))  # It is the same for every seed.


def estimate_ceiling(grids: CellGroups, benchmark: Benchmark, size: Size) -> Estimate | None:
    """Estimate the ceiling of the main metric at `size`. None if there is none, or if `grids` include the oracle."""
    if has_oracle(grids):
        return None
    cells = flatten_groups(grids)
    estimate = recover_ceiling([cell for cell in cells if cell.size == size])
    if estimate is not None:
        return estimate
    family = benchmark.family.with_size(*size)
    split = cells[0].main_row.split
    episode_count = max(cell.main_row.episodes for cell in cells)
    scores = get_ceiling(family, split, range(episode_count))
    return None if scores is None else estimate_reference(scores, family, split)
