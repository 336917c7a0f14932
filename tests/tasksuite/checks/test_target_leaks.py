"""Detection of inputs that contain their target."""

import numpy as np
import pytest

import tasksuite as ts
from tasksuite.checks.families import check_hidden_targets
from tasksuite.checks.report import InvariantError


def create_family(create_input):
    def sample_line(rng):
        slope = rng.normal()
        while True:
            x = rng.normal()
            y = slope * x
            yield [x, *create_input(rng, y)], y

    return ts.family(sample_line)


@pytest.mark.parametrize(
    ("create_input", "message"),
    [
        (lambda rng, y: [y + rng.normal(0, 0.1)], "Entry 1"),
        (lambda rng, y: [0, round(y, 1)], "Entry 2"),
        (lambda rng, y: [np.exp(3 * y)], "Entry 1"),
        (lambda rng, y: np.array([y, 0]) + rng.normal(0, 5), "One linear combination"),
    ],
    ids=["noisy", "rounded", "monotonic", "difference"],
)
def test_near_copy_is_rejected(create_input, message):
    with pytest.raises(InvariantError, match=f"{message} .* nearly gives its target"):
        check_hidden_targets(create_family(create_input))


def test_correlated_input_is_accepted():
    check_hidden_targets(create_family(lambda rng, y: [y + rng.normal(0, 0.4)]))


def test_similar_tasks_are_accepted():
    def sample_line(rng):
        slope = rng.uniform(0.9, 1.1)
        while True:
            x = rng.normal()
            yield x, slope * x

    check_hidden_targets(ts.family(sample_line))


def test_level_shared_by_input_and_target_is_accepted():
    def sample_level(rng):
        level = rng.normal(0, 1000)
        while True:
            yield rng.normal(level), rng.normal(level)

    check_hidden_targets(ts.family(sample_level))


def test_copy_of_the_label_is_rejected_despite_relabelling():
    def sample_labelled(rng):
        while True:
            label = int(rng.integers(5))
            yield [rng.normal(), rng.normal(label, 0.01)], label

    with pytest.raises(InvariantError, match="Entry 1"):
        check_hidden_targets(ts.family(sample_labelled))


def test_copy_of_any_entry_of_a_wide_target_is_rejected():
    def sample_wide(rng):
        while True:
            y = rng.normal(size=600)
            yield y[301], y

    with pytest.raises(InvariantError, match="Entry 0 of a query's input gives"):
        check_hidden_targets(ts.family(sample_wide))


def test_copy_of_a_rarely_nonzero_target_is_rejected():
    def sample_rare(rng):
        while True:
            y = rng.normal() if rng.random() < 0.006 else 0.0
            yield [rng.normal(), y], y

    family = ts.family(sample_rare)
    assert 0 < family.episodes("test", range(64)).key.y.count_nonzero() < 8
    with pytest.raises(InvariantError, match="Entry 1 of a query's input gives"):
        check_hidden_targets(family)
