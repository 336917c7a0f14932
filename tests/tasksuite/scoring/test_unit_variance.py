"""Coverage of `ci95` when episodes sample a finite pool. In every simulation the population mean is 0."""

import tracemalloc

import numpy as np
import pytest
from scipy import stats

from tasksuite.scoring.episode_scores import EpisodeScores, average_scores
from tasksuite.scoring.sampling_units import SamplingUnits
from tasksuite.scoring.statistics import compute_estimate, estimate_difference

REPEAT_COUNT = 1000
UNIT_COUNTS = [8, 40, 400]


def sample_units(rng, unit_count, ways=1, episode_count=400):
    return SamplingUnits(rng.random((episode_count, unit_count)).argsort(1)[:, :ways])


def simulate_scores(rng, units, effects, noise_std=1.0):
    """An episode's score is the mean of its units' `effects` (shape `unit` or `seed unit`), plus noise."""
    values = effects[..., units.ids].mean(-1)
    return EpisodeScores.create(values + noise_std * rng.normal(size=values.shape), units)


def assert_nominal_coverage(simulate_estimate):
    coverage = np.mean([simulate_estimate().sign == 0 for _ in range(REPEAT_COUNT)])
    assert 0.90 <= coverage <= 0.98


@pytest.mark.slow
@pytest.mark.parametrize("unit_count", UNIT_COUNTS)
@pytest.mark.parametrize("effect_std", [0.1, 2])
def test_task_pool_coverage(unit_count, effect_std):
    rng = np.random.default_rng(0)
    units = sample_units(rng, unit_count)
    assert_nominal_coverage(
        lambda: compute_estimate(simulate_scores(rng, units, effect_std * rng.normal(size=unit_count)))
    )


@pytest.mark.slow
@pytest.mark.parametrize("unit_count", UNIT_COUNTS)
def test_skewed_task_pool_coverage(unit_count):
    """Task means are exponential, like squared errors, and the noise is proportional to them."""
    rng = np.random.default_rng(0)
    units = sample_units(rng, unit_count)

    def simulate_estimate():
        errors = rng.exponential(size=unit_count)[units.ids[:, 0]] * rng.chisquare(5, len(units.ids)) / 5
        return compute_estimate(EpisodeScores.create(errors - 1, units))

    assert_nominal_coverage(simulate_estimate)


@pytest.mark.slow
@pytest.mark.parametrize(("unit_count", "ways"), [(8, 2), (8, 5), (20, 5), (40, 20), (400, 5)])
@pytest.mark.parametrize("effect_std", [0.7, 3])
def test_class_pool_coverage(unit_count, ways, effect_std):
    rng = np.random.default_rng(0)
    units = sample_units(rng, unit_count, ways, episode_count=1000)
    assert_nominal_coverage(
        lambda: compute_estimate(simulate_scores(rng, units, effect_std * rng.normal(size=unit_count)))
    )


@pytest.mark.slow
@pytest.mark.parametrize("unit_count", UNIT_COUNTS)
def test_unequal_task_size_coverage(unit_count):
    """Tasks are sampled in proportion to sizes from 1 to 10, and a small task is noisier."""
    rng = np.random.default_rng(0)
    sizes = np.geomspace(1, 10, unit_count)
    units = SamplingUnits(rng.choice(unit_count, (400, 1), p=sizes / sizes.sum()))

    def simulate_estimate():
        effects = rng.normal(size=unit_count) * np.sqrt(1 + 1 / sizes)
        return compute_estimate(simulate_scores(rng, units, effects))

    assert_nominal_coverage(simulate_estimate)


@pytest.mark.slow
def test_coverage_with_several_classes_of_one_group_in_an_episode():
    rng = np.random.default_rng(0)
    units = SamplingUnits(sample_units(rng, 40, ways=5).ids // 5)
    assert_nominal_coverage(lambda: compute_estimate(simulate_scores(rng, units, 3 * rng.normal(size=8))))


@pytest.mark.slow
@pytest.mark.parametrize(("unit_count", "ways"), [(8, 1), (20, 5), (400, 1)])
@pytest.mark.parametrize(("seed_count", "seed_std"), [(2, 0.5), (3, 0.1), (3, 1)])
def test_coverage_with_training_seeds(unit_count, ways, seed_count, seed_std):
    rng = np.random.default_rng(0)
    units = sample_units(rng, unit_count, ways)

    def simulate_estimate():
        effects = rng.normal(size=unit_count) + seed_std * rng.normal(size=(seed_count, 1))
        return compute_estimate(simulate_scores(rng, units, effects + 0.5 * rng.normal(size=effects.shape)))

    assert_nominal_coverage(simulate_estimate)


@pytest.mark.slow
@pytest.mark.parametrize(("unit_count", "ways"), [(8, 1), (8, 5), (400, 1), (400, 5)])
def test_paired_difference_coverage(unit_count, ways):
    rng = np.random.default_rng(0)
    units = sample_units(rng, unit_count, ways)

    def simulate_estimate():
        effects = 10 * rng.normal(size=unit_count) + 2 * rng.normal(size=(2, unit_count))
        return estimate_difference(simulate_scores(rng, units, effects[0]), simulate_scores(rng, units, effects[1]))

    assert_nominal_coverage(simulate_estimate)


@pytest.mark.slow
def test_coverage_of_average_over_cells_with_different_ways():
    rng = np.random.default_rng(0)
    wide_units = sample_units(rng, 12, ways=8)
    designs = [SamplingUnits(wide_units.ids[:, :2]), SamplingUnits(wide_units.ids[:, :5]), wide_units]

    def simulate_estimate():
        effects = 2 * rng.normal(size=12)
        return compute_estimate(average_scores([simulate_scores(rng, units, effects) for units in designs]))

    assert_nominal_coverage(simulate_estimate)


@pytest.mark.slow
def test_coverage_of_average_over_families():
    rng = np.random.default_rng(0)
    few_tasks = sample_units(rng, 8)
    many_classes = SamplingUnits(8 + sample_units(rng, 100, ways=5).ids)

    def simulate_estimate():
        effects = np.concatenate([rng.normal(size=8), 3 * rng.normal(size=100)])
        cells = [simulate_scores(rng, units, effects) for units in (few_tasks, many_classes)]
        return compute_estimate(average_scores([*cells, EpisodeScores.create(rng.normal(size=400))]))

    assert_nominal_coverage(simulate_estimate)


def test_balanced_symmetric_task_pool_gives_t_interval_over_task_means():
    task_means = np.array([-4.0, -2, -1, -0.5, 0.5, 1, 2, 4])
    scores = simulate_scores(np.random.default_rng(0), SamplingUnits(np.arange(400)[:, None] % 8), task_means, 0)
    estimate = compute_estimate(scores)
    assert estimate.ci95 == pytest.approx(stats.t.ppf(0.975, 7) * stats.sem(task_means))
    assert estimate.sampling_units == 8


def test_one_episode_for_each_task_gives_episode_interval():
    values = np.random.default_rng(0).normal(size=30)
    estimate = compute_estimate(EpisodeScores.create(values, SamplingUnits(np.arange(30)[:, None])))
    assert estimate.ci95 == estimate.ci95_episodes


def test_pairing_cancels_shared_task_effects():
    rng = np.random.default_rng(0)
    units = sample_units(rng, 8)
    effects = 10 * rng.normal(size=8)
    better_scores = simulate_scores(rng, units, effects + 1)
    assert compute_estimate(better_scores).ci95 > 3
    assert estimate_difference(better_scores, simulate_scores(rng, units, effects)).sign == 1


@pytest.mark.parametrize("ids", [[[7]] * 4, [[0, 1], [1, 0]] * 2, [[-1]] * 4], ids=["one", "saturated", "unknown"])
def test_unidentified_design_has_only_episode_interval(ids):
    estimate = compute_estimate(EpisodeScores.create(np.arange(4.0), SamplingUnits(np.array(ids))))
    assert estimate.ci95 is None
    assert estimate.ci95_episodes > 0


def test_memory_is_linear_in_episodes_and_units():
    rng = np.random.default_rng(0)
    units = SamplingUnits(rng.integers(50_000, size=(50_000, 5)))
    scores = EpisodeScores.create(rng.normal(size=50_000), units)
    tracemalloc.start()
    compute_estimate(scores)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20 * units.ids.nbytes
