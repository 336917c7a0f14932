import json
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import tasksuite as ts
from tasksuite import spaces
from tasksuite.samplers import Dirichlet, Even
from tasksuite.sampling.dirichlet import allocate_counts, sample_log_gamma


@dataclass(frozen=True)
class Clusters(ts.PoolFamily):
    """Twelve Gaussian clusters of 40 items per split."""

    spec = ts.Spec(spaces.values(4), spaces.Choice())

    @staticmethod
    @cache
    def pool(split):
        noise = ts.Stream.of(split, torch.arange(12)).each(41).each(4).normal().float()
        items = (noise[:, :1] + 0.5 * noise[:, 1:]).flatten(0, 1)
        return ts.Pool(items, torch.full((12,), 40), [f"{split} {index}" for index in range(12)])


def create_pool(sizes):
    return ts.Pool(torch.arange(sum(sizes))[:, None].float(), torch.tensor(sizes), list(map(str, range(len(sizes)))))


def sample_episodes(sampler, pool, indices):
    task_stream = ts.Stream.of("test", torch.as_tensor(indices))
    return sampler.sample_episodes(pool, task_stream, task_stream.fork("data"))


def count_queries(episode):
    return (episode.key.y[..., None] == torch.arange(episode.query.ways.shape[1])).sum(1)


def create_table():
    labels = np.repeat(np.arange(40), 30)
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(40, 2))[labels] + 0.5 * generator.normal(size=(1200, 2))
    return pd.DataFrame({"kind": [f"k{label}" for label in labels], "a": inputs[:, 0], "b": inputs[:, 1]})


@st.composite
def samplers_with_pools(draw):
    ways = draw(st.integers(1, 6))
    concentration = draw(st.sampled_from([1e-6, 0.1, 2.0, 1e6]))
    sampler = Dirichlet(ways, draw(st.integers(0, 3)), draw(st.integers(1, 5)), concentration)
    eligible_sizes = draw(st.lists(st.integers(sampler.items, sampler.items + 12), min_size=ways, max_size=10))
    return sampler, create_pool(eligible_sizes + draw(st.lists(st.integers(1, 8), max_size=3)))


@given(samplers_with_pools())
def test_episode_has_all_queries_and_repeats_no_item(sampler_with_pool):
    sampler, pool = sampler_with_pool
    support, query, key = sample_episodes(sampler, pool, range(8))
    assert query.mask.shape == (8, sampler.ways * sampler.queries)
    assert all(mask.all() for mask in (support.mask, query.mask, query.ways))
    items = torch.cat([support.x, query.x], 1)
    assert (items.sort(1).values.diff(dim=1) > 0).all()
    task_stream = ts.Stream.of("test", torch.arange(8))
    class_indices = sampler.sample_classes(pool, task_stream, task_stream.fork("data"))
    assert torch.equal(pool.get_class_indices(items), class_indices.gather(1, torch.cat([support.y, key.y], 1)))


@given(samplers_with_pools(), st.integers(0, 2**40))
def test_episode_is_independent_of_its_batch(sampler_with_pool, index):
    batch = sample_episodes(*sampler_with_pool, [1, index, 2])
    single = sample_episodes(*sampler_with_pool, [index])
    assert torch.equal(batch.query.x[1], single.query.x[0])
    assert torch.equal(batch.key.y[1], single.key.y[0])


@given(samplers_with_pools())
def test_support_equals_that_of_the_balanced_episode(sampler_with_pool):
    sampler, pool = sampler_with_pool
    support = sample_episodes(sampler, pool, range(8)).support
    expected = sample_episodes(Even(sampler.ways, sampler.shots, sampler.queries), pool, range(8)).support
    assert torch.equal(support.x, expected.x)
    assert torch.equal(support.y, expected.y)


@pytest.mark.parametrize("concentration", [0.05, 0.5, 2.0, 100.0])
def test_gamma_samples_follow_scipy(concentration):
    samples = sample_log_gamma(concentration, ts.Stream.of("gamma", torch.arange(5000)))
    assert stats.kstest(samples.numpy(), stats.loggamma(concentration).cdf).pvalue > 0.001


@pytest.mark.parametrize("concentration", [0.5, 2.0])
def test_query_proportions_follow_scipy(concentration):
    counts = count_queries(sample_episodes(Dirichlet(5, 1, 15, concentration), create_pool([80] * 8), range(3000)))
    reference = 75 * stats.dirichlet([concentration] * 5).rvs(30_000, random_state=0)
    assert np.allclose(np.cov(counts.T), 75**2 * stats.dirichlet([concentration] * 5).cov(), rtol=0.2)
    for actual, expected in ((counts[:, 0], reference[:, 0]), (counts.amax(1), reference.max(1))):
        assert stats.ks_2samp(actual, expected.round(), method="asymp").pvalue > 0.001


@pytest.mark.parametrize(
    ("capacities", "expected"), [([10, 10, 10], [6, 3, 1]), ([2, 10, 10], [2, 6, 2]), ([2, 4, 10], [2, 4, 4])]
)
def test_excess_of_a_small_class_is_divided_in_proportion(capacities, expected):
    log_weights = torch.tensor([[0.57, 0.31, 0.12]]).double().log()
    assert allocate_counts(log_weights, 10, torch.tensor([capacities])).tolist() == [expected]


def test_class_sizes_change_only_the_episodes_that_exceed_them():
    expected = count_queries(sample_episodes(Dirichlet(5, 1, 5), create_pool([30] * 8), range(200)))
    counts = count_queries(sample_episodes(Dirichlet(5, 1, 5), create_pool([11] * 8), range(200)))
    assert torch.equal((counts == expected).all(1), expected.amax(1) <= 10)


@pytest.mark.parametrize(("queries", "warning_count"), [(5, 0), (30, 1)])
def test_results_warn_if_class_sizes_limit_the_imbalance(queries, warning_count):
    family = ts.family(Clusters(), sampler="dirichlet", queries=queries, input_noise=0.1)
    notes = ts.evaluate("nearest", family, episodes=3).notes
    assert sum("more balanced than Dirichlet(2)" in note for note in notes) == warning_count


@pytest.mark.parametrize(("sampler", "expected"), [("fixed", None), ("meta-dataset", None), ("dirichlet", 2)])
def test_concentration_is_stored_only_if_it_applies(sampler, expected):
    (row, *_) = ts.evaluate("nearest", ts.family(Clusters(), sampler=sampler), episodes=2).records()
    assert row["family_options"].get("concentration") == expected
    assert ts.family(Clusters(), **row["family_options"]).sampler == sampler


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "fixed", "concentration": 1}, "concentration has no effect"),
        ({"concentration": 0}, "concentration cannot be 0"),
        ({"concentration": "nan"}, "concentration cannot be"),
        ({"query_ratio": "1,2"}, "query_ratio needs family.sampler=fixed"),
        ({"unlabelled": 2}, "equal shots and queries"),
        ({"active": 3}, "equal shots and queries"),
        ({"query_from": "glyphs"}, "family.sampler=fixed"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.family(Clusters(), **{"sampler": "dirichlet"} | options)


def test_subpools_are_refused_because_they_would_balance_the_queries():
    with pytest.raises(ts.UsageError, match=r"train\.pool has no effect"):
        ts.train(ts.family(Clusters(), sampler="dirichlet"), "protonet", steps=1, options={"train.pool": 6})


def test_frozen_episodes_equal_sampled_episodes(tmp_path):
    family = ts.family(Clusters(), sampler="dirichlet", concentration=0.5)
    ts.freeze(family, out=tmp_path / "episodes.npz", episodes=6)
    arrays = np.load(tmp_path / "episodes.npz")
    assert np.array_equal(arrays["inputs"][arrays["query_index"]], family.episodes("test", range(6)).query.x)
    assert json.loads(str(arrays["about"]))["family_options"]["concentration"] == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"concentration": 0.1}, {"label_noise": 0.2}, {"online": 8}])
def test_invariants_hold(options):
    report = ts.check_family(ts.family(Clusters(), sampler="dirichlet", **options))
    assert report, str(report)


@pytest.mark.slow
def test_inductive_learner_has_the_same_accuracy_as_on_balanced_queries():
    balanced, imbalanced = (
        ts.evaluate("nearest", ts.family(Clusters(), sampler=sampler), episodes=1000).records()[0]
        for sampler in ("fixed", "dirichlet")
    )
    assert imbalanced["mean"] == pytest.approx(balanced["mean"], abs=0.01)
    assert imbalanced["ci95"] == pytest.approx(balanced["ci95"], rel=0.15)


@pytest.mark.slow
def test_run_on_a_table_restores_the_sampler(tmp_path):
    create_table().to_csv(tmp_path / "table.csv", index=False)
    family = ts.family(tmp_path / "table.csv", label="kind", sampler="dirichlet", concentration=0.5)
    ts.train(family, "protonet", steps=2, out=tmp_path / "run", options={"train.val_episodes": 2})
    assert ts.load(tmp_path / "run").family.dealing() == Dirichlet(5, 1, 5, 0.5)


def test_class_directories_have_imbalanced_queries(write_classes):
    family = ts.family(write_classes(), sampler="dirichlet", queries=2)
    assert count_queries(family.episodes("train", range(8))).max() > 2


@pytest.mark.parametrize("role", ["group", "time"])
def test_table_with_groups_or_times_is_refused(role):
    table = create_table().assign(visit=np.tile(np.arange(30), 40))
    with pytest.raises(ts.UsageError, match="keep the support and the queries apart"):
        ts.family(table, label="kind", sampler="dirichlet", **{role: "visit"}).validate_split("train")
