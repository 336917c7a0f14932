"""Detection of function families whose splits share tasks or classes."""

import numpy as np
import pytest

import tasksuite as ts
from tasksuite.checks.report import InvariantError
from tasksuite.checks.shared_tasks import check_function_splits

SPLITS = ("train", "val", "test")
CENTERS = np.random.default_rng(0).normal(size=(3000, 8))


def draw_center(rng, split, source, pool_size=30):
    """Draw from one pool for all splits, from one pool for each split, or from a continuous distribution."""
    if source == "continuous":
        return rng.normal(size=8)
    return CENTERS[rng.integers(pool_size) + (1000 * SPLITS.index(split) if source == "disjoint" else 0)]


def sample_class(rng, split, source="shared"):
    center = draw_center(rng, split, source, pool_size=1000)
    while True:
        yield rng.normal(center)


def sample_sinusoid(rng, split, source="shared"):
    phase = draw_center(rng, split, source)[0]
    while True:
        x = rng.uniform(-5, 5)
        yield x, np.sin(x + phase) + rng.normal(0, 0.5)


def sample_threshold(rng, split, source="shared"):
    threshold = np.tanh(draw_center(rng, split, source, pool_size=5)[0]) / 2
    while True:
        x = rng.uniform(-1, 1)
        yield x, int(x > threshold)


def sample_class_subset(rng, split, source="shared"):
    centers = [draw_center(rng, split, source) for _ in range(5)]
    while True:
        label = int(rng.integers(5))
        yield rng.normal(centers[label], 0.5), label


def sample_line_in_advance(rng, split, source="shared"):
    slope = draw_center(rng, split, source, pool_size=5)[0]
    x = rng.uniform(-1, 1, 40)
    return list(zip(x, slope * x + rng.normal(0, 0.01, 40), strict=True))


FUNCTIONS = [sample_class, sample_sinusoid, sample_threshold, sample_class_subset, sample_line_in_advance]


@pytest.mark.slow
@pytest.mark.parametrize("function", FUNCTIONS)
def test_shared_pool_is_rejected(function):
    with pytest.raises(InvariantError, match=r"train and val share (tasks|classes).*argument `split`"):
        check_function_splits(ts.family(function))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["disjoint", "continuous"])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_separate_tasks_are_accepted(function, source):
    check_function_splits(ts.family(function, source=source))


def test_one_shared_task_among_twenty_is_rejected():
    def sample_line(rng, split):
        slope = rng.integers(20) + 19 * SPLITS.index(split)
        while True:
            x = rng.normal()
            yield x, slope * x

    with pytest.raises(InvariantError, match="share tasks"):
        check_function_splits(ts.family(sample_line))


def test_similar_noisy_tasks_are_accepted():
    def sample_line(rng, split):
        slope = 10 * rng.integers(5) + 0.01 * SPLITS.index(split)
        while True:
            x = rng.normal(size=3)
            yield x, slope * x[0] + rng.normal()

    check_function_splits(ts.family(sample_line))


def test_classes_with_shared_means_and_distinct_shapes_are_accepted():
    def sample_elongated_class(rng):
        center = 10 * CENTERS[rng.integers(6)]
        direction = rng.normal(size=8)
        while True:
            yield center + rng.normal() * direction

    check_function_splits(ts.family(sample_elongated_class))


def test_finite_test_split_reports_its_tasks_as_sampling_units():
    family = ts.family(sample_sinusoid, source="disjoint")
    assert len(family.get_sampling_units("test", range(400)).unique()) == 30


def test_finite_test_split_reports_one_unit_for_each_class():
    def sample_constant_class(rng):
        value = float(rng.integers(12))
        while True:
            yield value

    family = ts.family(sample_constant_class)
    support = family.episodes("test", range(50)).support
    units = family.get_sampling_units("test", range(50)).gather(1, support.y)
    assert len(set(zip(units.flatten().tolist(), support.x.flatten().tolist(), strict=True))) == 12


@pytest.mark.parametrize("function", [sample_sinusoid, sample_threshold])
def test_continuous_tasks_have_no_sampling_units(function):
    assert ts.family(function, source="continuous").get_sampling_units("test", range(10)) is None


def sample_wave_batch(rng, split, source="shared"):
    amplitude, frequency = draw_center(rng, split, source, pool_size=12)[:2]
    x = rng.uniform(-5, 5, 60)
    yield from zip(x[:, None], amplitude * np.sin(3 * frequency * x) + rng.normal(0, 0.1, 60), strict=True)


def test_vectorized_function_with_shared_tasks_fails():
    with pytest.raises(InvariantError, match="share tasks"):
        check_function_splits(ts.family(sample_wave_batch))


@pytest.mark.slow
@pytest.mark.parametrize(("source", "unit_count"), [("disjoint", 12), ("continuous", None)])
def test_vectorized_function_with_distinct_tasks_passes_and_has_their_units(source, unit_count):
    family = ts.family(sample_wave_batch, source=source)
    check_function_splits(family)
    assert ts.evaluate("mean", family, episodes=200)[0].sampling_units == unit_count


@pytest.mark.slow
def test_gaussian_process_with_shared_length_scales_passes():
    def sample_process(rng):
        length_scale = rng.choice([0.3, 1, 3])
        x = rng.uniform(-2, 2, 60)
        covariance = np.exp(-(((x[:, None] - x) / length_scale) ** 2)) + 1e-4 * np.eye(60)
        yield from zip(x[:, None], np.linalg.cholesky(covariance) @ rng.normal(size=60), strict=True)

    check_function_splits(ts.family(sample_process))
