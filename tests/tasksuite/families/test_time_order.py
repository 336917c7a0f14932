"""Time series as function families."""

from dataclasses import dataclass
from itertools import count

import numpy as np
import pytest
import torch

import tasksuite as ts
from tasksuite import spaces
from tasksuite.runs.episode_validation import validate_episodes


def create_forecasts(width=8, horizon=1, stride=1, transform=lambda x, y: (x, y), order=slice(None), ordered=False):
    @ts.tasks(ordered=ordered)
    def sample_windows(rng):
        series = rng.normal(0, 100) + rng.normal(size=400).cumsum()
        for end in np.arange(width, 390, stride)[order]:
            yield transform(series[end - width : end], series[end : end + horizon])

    return sample_windows


LEAKING_FUNCTIONS = {
    "sliding": create_forecasts(),
    "one lag": create_forecasts(width=1),
    "disjoint windows": create_forecasts(stride=8),
    "long horizon": create_forecasts(horizon=4),
    "rounded": create_forecasts(transform=lambda x, y: (x.round(), y.round())),
    "scaled inputs": create_forecasts(width=1, transform=lambda x, y: (x / 100, y)),
    "differenced target": create_forecasts(transform=lambda x, y: (x, y - x[-1])),
    "direction label": create_forecasts(transform=lambda x, y: (x, int(y[0] > x[-1]))),
    "normalized windows": create_forecasts(transform=lambda x, y: ((x - x.mean()) / x.std(), (y - x.mean()) / x.std())),
    "latest lag first": create_forecasts(transform=lambda x, y: (x[::-1].copy(), y - x[-1])),
    "noisy inputs": create_forecasts(transform=lambda x, y: (x + 0.05 * np.sin(1e4 * x * y), y)),
    "shuffled": create_forecasts(width=24, order=np.random.default_rng(0).permutation(100)),
    "newest first": create_forecasts(order=slice(None, None, -1)),
}


@pytest.mark.parametrize("name", LEAKING_FUNCTIONS)
def test_undeclared_series_is_refused_by_evaluate(name):
    with pytest.raises(ts.UsageError, match=r"sample_windows.*ordered=True"):
        ts.evaluate("random", LEAKING_FUNCTIONS[name], episodes=2)


def test_undeclared_series_is_refused_by_train_under_a_wrapper():
    with pytest.raises(ts.UsageError, match="ordered=True"):
        ts.train(ts.family(create_forecasts(), input_noise=0.1), "maml", steps=1)


def test_ordered_series_that_runs_backwards_is_refused():
    with pytest.raises(ts.UsageError, match="oldest example first"):
        validate_episodes(ts.family(create_forecasts(order=slice(None, None, -1), ordered=True)), "test")


@pytest.mark.parametrize(("horizon", "stride"), [(1, 1), (4, 1), (5, 2)])
def test_ordered_support_contains_no_query_target(horizon, stride):
    family = ts.family(create_forecasts(horizon=horizon, stride=stride, ordered=True))
    support, _, key = family.episodes("test", range(4))
    for task in range(4):
        assert not torch.isin(key.y[task], torch.cat([support.x[task], support.y[task]], 1)).any()


@pytest.mark.slow
def test_ordered_series_passes_the_checks():
    report = ts.check_family(create_forecasts(horizon=2, ordered=True))
    assert report, report


def test_ordered_queries_directly_follow_the_support():
    @ts.tasks(ordered=True)
    def sample_trend(rng):
        for time in count():
            yield float(time), rng.normal()

    support, query, _ = ts.family(sample_trend, shots=3, queries=2).episodes("test", [0])
    assert support.x.flatten().tolist() == [0, 1, 2]
    assert query.x.flatten().tolist() == [3, 4]


@pytest.mark.parametrize("has_labels", [True, False])
def test_ordered_support_of_every_class_precedes_every_query(has_labels):
    @ts.tasks(ordered=True)
    def sample_events(rng):
        for time in count():
            yield (float(time), int(rng.integers(3))) if has_labels else float(time)

    support, query, _ = ts.family(sample_events, shots=2).episodes("test", range(20))
    assert (support.x.amax((1, 2)) < query.x.amin((1, 2))).all()


def sample_rounded_level(rng):
    level = rng.uniform(0, 50)
    while True:
        yield (level + rng.normal(size=8)).round(1), round(level + rng.normal(), 1)


def sample_sparse_values(rng):
    weights = rng.normal(size=4)
    while True:
        x = np.maximum(rng.normal(size=4), 0)
        yield x, max(x @ weights, 0.0)


def sample_padded_inputs(rng):
    slope = rng.normal()
    while True:
        x = rng.normal()
        yield [0, 0, x, 0, 0], slope * x


@pytest.mark.parametrize("function", [sample_rounded_level, sample_sparse_values, sample_padded_inputs])
def test_values_that_repeat_by_chance_are_accepted(function):
    for split in ("train", "val", "test"):
        validate_episodes(ts.family(function), split)


def test_class_family_with_future_support_is_refused():
    @dataclass(frozen=True)
    class RandomWalk(ts.Family):
        @property
        def spec(self):
            return ts.Spec(spaces.values(8), spaces.values(1))

        def episodes(self, split, indices):
            windows = self.streams(split, indices)[0].each(23).normal().cumsum(1).float().unfold(1, 9, 1)
            return ts.Round.labelled(windows[:, 10:, :8], windows[:, 10:, 8:], windows[:, :10, :8], windows[:, :10, 8:])

    with pytest.raises(ts.UsageError, match="RandomWalk, query targets appear in the support inputs"):
        ts.evaluate("random", RandomWalk(), episodes=2)
