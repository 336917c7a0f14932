"""The units that families report, and the rows that `evaluate` computes from them."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

import tasksuite as ts
from tasksuite import samplers
from tasksuite.sampling.unit_ids import compute_unit_ids
from tasksuite.scoring.sampling_units import read_sampling_units
from tasksuite.scoring.statistics import compute_ci95

CLASS_SIZE = 12


@cache
def create_pool(class_count, seed):
    generator = torch.Generator().manual_seed(seed)
    centers = torch.randn(class_count, 1, 16, generator=generator)
    scales = 0.3 + 1.5 * torch.rand(class_count, 1, 1, generator=generator)
    items = centers + scales * torch.randn(class_count, CLASS_SIZE, 16, generator=generator)
    return ts.Pool(items.flatten(0, 1), torch.full((class_count,), CLASS_SIZE), list(map(str, range(class_count))))


@dataclass(frozen=True)
class GaussianClasses(ts.PoolFamily):
    """Each `pool_seed` draws another test set from one population of classes."""

    class_count: int = 8
    pool_seed: int = 0

    @property
    def spec(self):
        return ts.Spec(ts.spaces.values(16), ts.spaces.Choice())

    def pool(self, split):
        return create_pool(self.class_count, self.pool_seed)


@dataclass(frozen=True)
class FourLines(ts.Family):
    """Episode `i` has line `i % 4`. The stratum `first` has lines 0 and 1."""

    shots: int = 5

    @property
    def spec(self):
        return ts.family("line").spec

    def episodes(self, split, indices):
        return ts.family("line", shots=self.shots).episodes(split, self.get_sampling_units(split, indices))

    def get_sampling_units(self, split, indices):
        return torch.as_tensor(indices) % 4

    def strata(self, split, indices):
        return {"first": torch.as_tensor(indices) % 4 < 2}


def create_subject_table(subject_count=40, row_count=30):
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(subject_count), row_count)
    return pd.DataFrame(
        {
            "subject": [f"s{index}" for index in subjects],
            "clinic": [f"c{index // 4}" for index in subjects],
            "visit": np.arange(len(subjects)) % row_count,
            "dose": rng.normal(size=len(subjects)),
            "score": rng.normal(0, rng.uniform(1, 6, subject_count)[subjects]),
            "outcome": np.where(np.arange(len(subjects)) % 2, "well", "ill"),
        }
    )


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [5, 8], ids=["every-class-in-each-episode", "some-classes"])
def test_evaluation_covers_population_accuracy(class_count):
    population = GaussianClasses(class_count=5000)
    expected = ts.evaluate("nearest", population, episodes=5000)[0].mean
    families = [GaussianClasses(class_count=class_count, pool_seed=seed) for seed in range(150)]
    rows = [ts.evaluate("nearest", family, episodes=200, progress=False)[0] for family in families]
    assert 0.90 <= np.mean([abs(row.mean - expected) <= row.ci95 for row in rows]) <= 0.98
    assert np.mean([abs(row.mean - expected) <= row.ci95_episodes for row in rows]) < 0.5
    assert {row.sampling_units for row in rows} == {class_count}


def test_common_score_interval_is_rescaled_accuracy_interval_with_every_class_in_each_episode():
    results = ts.evaluate("nearest", GaussianClasses(class_count=5), episodes=50, all_metrics=True)
    accuracy, score = results.only("accuracy", "score")
    assert score.ci95 == pytest.approx(accuracy.ci95 / 0.8)


def test_row_keeps_episode_interval():
    results = ts.evaluate("nearest", GaussianClasses(), episodes=200)
    assert results[0].ci95_episodes == compute_ci95(results.scores[0])
    assert "ci95_episodes" in str(results)


def test_unbounded_family_has_equal_intervals_and_no_unit_count():
    row = ts.evaluate("mean", "line", episodes=50)[0]
    assert row.ci95 == row.ci95_episodes
    assert row.sampling_units is None


def test_stratum_row_counts_only_its_own_units():
    (row,) = ts.evaluate("mean", FourLines(), episodes=400).only("mse@first")
    assert (row.episodes, row.sampling_units) == (200, 2)
    assert row.ci95 > 10 * row.ci95_episodes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("roles", "unit_count"),
    [
        ({"target": "score", "ignore": "outcome,clinic,visit"}, 40),
        ({"target": "score", "time": "visit", "ignore": "outcome,clinic"}, 40),
        ({"target": "score", "group": "visit", "ignore": "outcome,clinic"}, 40),
        ({"target": "score", "group": "clinic", "ignore": "outcome,visit"}, 10),
        ({"label": "outcome", "ways": 2, "ignore": "clinic,visit"}, 40),
    ],
)
def test_table_unit_is_what_the_splits_hold_out(roles, unit_count):
    family = ts.family(create_subject_table(), task="subject", **roles)
    assert ts.evaluate("nearest", family, split="all", episodes=400)[0].sampling_units == unit_count


def test_one_test_task_gives_no_ci95_and_a_note():
    family = ts.family(create_subject_table(8), task="subject", target="score", test="s0")
    results = ts.evaluate("mean", family, episodes=50)
    assert (results[0].ci95, results[0].sampling_units) == (None, 1)
    assert "There is no ci95" in str(results)


@pytest.mark.parametrize(
    "options",
    [{}, {"shot_ratio": (1, 2)}, {"sampler": "meta-dataset"}],
    ids=["balanced", "imbalanced", "meta-dataset"],
)
def test_sampled_classes_are_those_of_the_queries(options):
    family = GaussianClasses(class_count=30, **options)
    arguments = family.pool("test"), *family.streams("test", range(50))
    from_queries = samplers.Sampler.sample_classes(family.dealing(), *arguments)
    assert torch.equal(family.dealing().sample_classes(*arguments), from_queries)


def test_derived_classes_and_their_groups_share_a_unit():
    names = ["a/0", "b/0", "c/0", "a/90", "b/90", "c/90"]
    pool = ts.Pool(torch.zeros(6, 1), torch.ones(6, dtype=torch.int64), names, torch.tensor([0, 0, 1, 2, 2, 3]))
    unit_ids = compute_unit_ids(pool, lambda name: name[0]).tolist()
    assert [unit_ids.index(unit_id) for unit_id in unit_ids] == [0, 0, 2, 0, 0, 2]


def test_dark_room_unit_is_the_goal():
    assert ts.evaluate("random", "dark-room", shots=1, episodes=100)[0].sampling_units == 8


@pytest.mark.parametrize(("name", "options"), [("pose", {}), ("segmentation", {"side": 16})])
def test_object_families_report_the_class_of_the_object(name, options):
    units = read_sampling_units(ts.family(name, objects="glyphs", **options), "test", 5000)
    assert len(units.distinct_ids) == len(ts.family("glyphs").pool("test").names)


@pytest.mark.parametrize("ids", [torch.zeros(10), torch.zeros(3, dtype=torch.int64), torch.full((10,), -1)])
def test_invalid_ids_are_rejected(ids, monkeypatch):
    monkeypatch.setattr(FourLines, "get_sampling_units", lambda *arguments: ids)
    with pytest.raises(ts.UsageError, match="get_sampling_units must"):
        read_sampling_units(FourLines(), "test", 10)
