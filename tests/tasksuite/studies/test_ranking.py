import numpy as np
import pytest

from tasksuite.scoring.episode_scores import EpisodeScores
from tasksuite.scoring.sampling_units import SamplingUnits
from tasksuite.scoring.statistics import estimate_difference
from tasksuite.studies.cell_results import CellResult
from tasksuite.studies.ranking import compute_ranks, compute_robustness, count_cells_below_random, select_best


def create_cells(means):
    return [CellResult(None, [], {"score": EpisodeScores.create(np.full(4, mean))}, ()) for mean in means]


@pytest.mark.parametrize(
    ("means", "expected", "below_random_count"),
    [
        ([-0.73, 0.72], -0.005, 1),
        ([-0.73, -0.27], -0.5, 2),
        ([-1e6, 0.9, 0.7], 0.2, 1),
        ([np.nan, 0.9, 0.7], 0.2, 1),
        ([-1e6, -0.5], -0.75, 2),
        ([0, 0.5], 0.25, 0),
    ],
)
def test_robustness_is_mean_of_scores_clipped_at_minus_one(means, expected, below_random_count):
    assert compute_robustness(create_cells(means)).mean() == pytest.approx(expected)
    assert count_cells_below_random(create_cells(means)) == below_random_count


def test_tied_learners_share_a_rank():
    noise = np.random.default_rng(0).normal(size=(4, 400))
    noise -= noise.mean(1, keepdims=True)
    learner_scores = dict(
        zip("abcd", map(EpisodeScores.create, noise + np.array([[0], [1.01], [1], [2]])), strict=True)
    )
    assert compute_ranks(learner_scores) == {"d": 1, "b": 2, "c": 2, "a": 4}


def test_one_episode_gives_no_rank():
    assert not compute_ranks({"a": EpisodeScores.create(np.ones(1)), "b": EpisodeScores.create(np.zeros(1))})


@pytest.mark.slow
def test_holm_correction_limits_false_separations_of_equal_learners():
    rng = np.random.default_rng(0)
    separation_count = 0
    for _ in range(300):
        learner_scores = {name: EpisodeScores.create(rng.normal(size=50)) for name in "abcdef"}
        separation_count += max(compute_ranks(learner_scores).values()) > 1
    assert separation_count / 300 <= 0.06


def test_advantage_on_some_test_tasks_is_a_tie():
    task_ids = np.arange(800) % 8
    units = SamplingUnits(task_ids[:, None])
    scores = EpisodeScores.create(np.array([3.0, -2, 2, -1, 1, -2, 3, 0])[task_ids], units)
    baseline = EpisodeScores.create(np.zeros(800), units)
    difference = estimate_difference(scores, baseline)
    assert difference.mean > difference.ci95_episodes
    assert compute_ranks({"a": scores, "b": baseline}) == {"a": 1, "b": 1}


def test_best_learners_are_selected_by_a_paired_test():
    rng = np.random.default_rng(0)
    difficulties = rng.normal(scale=10, size=200)  # The unpaired intervals overlap.
    noise = rng.normal(scale=0.1, size=(3, 200))
    values = difficulties + noise - noise.mean(1, keepdims=True) + np.array([[0], [0.2], [0.199]])
    assert select_best(dict(zip("abc", map(EpisodeScores.create, values), strict=True))) == ["b", "c"]


@pytest.mark.parametrize("values", [[[1, 2]], [[1, 2], [np.nan, 0]], [[9], [1, 2], [0, 1]]], ids=str)
def test_no_learner_is_best_without_a_test(values):
    assert select_best({index: EpisodeScores.create(np.array(row, float)) for index, row in enumerate(values)}) == []
