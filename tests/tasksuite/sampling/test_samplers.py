import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

import tasksuite as ts
from tasksuite import spaces
from tasksuite.checks import families as checks
from tasksuite.protocol import PER_WAY_FIELDS
from tasksuite.protocol.metrics import ACCURACY, NLL, compute_task_scores
from tasksuite.samplers import Even, MetaDataset, Uneven
from tasksuite.scoring.scorer import use_eval_mode

IMBALANCED_OPTIONS = {"ways": 4, "shot_ratio": "1,3,7", "queries": 1, "query_ratio": [1, 2, 5]}
PADDED_OPTIONS = [
    pytest.param(IMBALANCED_OPTIONS, id="ratios"),
    pytest.param({"sampler": "meta-dataset"}, id="meta-dataset"),
]

_NOISE = ts.Stream.of("clusters", torch.arange(12)).each(21).each(4).normal().float()
CLUSTERS = ts.Pool((_NOISE[:, :1] + 0.5 * _NOISE[:, 1:]).flatten(0, 1), torch.full((12,), 20), list("abcdefghijkl"))


@dataclass(frozen=True)
class Clusters(ts.PoolFamily):
    spec = ts.Spec(spaces.values(4), spaces.Choice())

    def pool(self, split):
        return CLUSTERS


def create_pool(sizes, groups=None):
    items = torch.arange(sum(sizes))[:, None].float()
    names = [str(index) for index in range(len(sizes))]
    return ts.Pool(items, torch.tensor(sizes), names, None if groups is None else torch.tensor(groups))


def sample_episodes(sampler, pool, indices):
    task_stream = ts.Stream.of("test", torch.as_tensor(indices))
    return sampler.sample_episodes(pool, task_stream, task_stream.fork("data"))


def count_labels(labels, mask, way_count):
    return ((labels[..., None] == torch.arange(way_count)) & mask[..., None]).sum(1)


def assert_well_formed(pool, episode):
    """Assert that no item repeats, and that labels and classes correspond one to one."""
    support, query, key = episode
    for task in range(len(query.x)):
        items = torch.cat([support.x[task, support.mask[task]], query.x[task, query.mask[task]]])
        labels = torch.cat([support.y[task, support.mask[task]], key.y[task, query.mask[task]]])
        assert len(items.unique()) == len(items)
        pairs = torch.stack([labels, pool.get_class_indices(items)], 1).unique(dim=0)
        assert len(pairs) == len(pairs[:, 1].unique()) == len(labels.unique()) == query.ways[task].sum()


def remove_padding(message, mask):
    fields = message._asdict().items()
    return type(message)(*(tensor if name in PER_WAY_FIELDS else tensor[:, mask[0]] for name, tensor in fields))


@pytest.mark.slow
@given(
    classes=st.lists(st.tuples(st.integers(1, 12), st.integers(0, 2)), min_size=4, max_size=25),
    ways=st.integers(1, 4),
    shots=st.integers(0, 3),
    queries=st.integers(1, 3),
    index=st.integers(0, 2**62),
)
def test_even_episodes_are_well_formed_within_one_group(classes, ways, shots, queries, index):
    sizes, groups = zip(*classes, strict=True)
    pool = create_pool(sizes, groups)
    _, eligible_counts = pool.group_eligible_classes(pool.sizes >= shots + queries)
    assume(eligible_counts.max() >= ways)
    episode = sample_episodes(Even(ways, shots, queries), pool, [index])
    assert_well_formed(pool, episode)
    item_indices = torch.cat([episode.support.x[0], episode.query.x[0]])
    assert len(item_indices) == ways * (shots + queries)
    assert episode.key.y[0].bincount().tolist() == [queries] * ways
    assert len(pool.groups[pool.get_class_indices(item_indices)].unique()) == 1


@pytest.mark.slow
def test_aligned_episodes_have_one_writer_for_the_support_and_another_for_the_queries(omniglot_directory):
    family = ts.family("omniglot", partition="lake", within_alphabet=True, same_hand=True, ways=20, queries=1)
    support, query, _ = family.sample_indexed_episodes("test", range(50))
    support_writers = support.x % 20
    query_writers = query.x % 20
    assert (support_writers == support_writers[:, :1]).all()
    assert (query_writers == query_writers[:, :1]).all()
    assert (support_writers != query_writers).all()
    assert len(support_writers.unique()) > 10


@pytest.mark.slow
@given(
    st.integers(1, 6),
    st.lists(st.integers(0, 4), min_size=1, max_size=4),
    st.lists(st.integers(1, 3), min_size=1, max_size=3),
)
def test_uneven_episodes_have_the_requested_counts(ways, shots, queries):
    pool = create_pool([7, 9, 8, 7, 12, 7, 2])
    episode = sample_episodes(Uneven(ways, tuple(shots), tuple(queries)), pool, range(6))
    assert_well_formed(pool, episode)
    support, query, key = episode
    for cycle, labels, mask in ((shots, support.y, support.mask), (queries, key.y, query.mask)):
        rotations = [[cycle[(start + way) % len(cycle)] for way in range(ways)] for start in range(len(cycle))]
        assert all(counts in rotations for counts in count_labels(labels, mask, ways).tolist())


def test_uneven_query_counts_are_independent_of_labels_and_shots():
    support, query, key = sample_episodes(Uneven(3, (1, 3, 7), (1, 2, 5)), create_pool([12] * 5), range(4000))
    shot_counts = count_labels(support.y, support.mask, 3).double()
    query_counts = count_labels(key.y, query.mask, 3).double()
    assert_close(query_counts.mean(0), torch.full((3,), 8 / 3).double(), atol=0.1, rtol=0)
    assert abs(np.corrcoef(shot_counts.flatten(), query_counts.flatten())[0, 1]) < 0.04


def test_uneven_episodes_are_nested():
    checks.check_nested_sizes(ts.family(Clusters(), **IMBALANCED_OPTIONS))


@pytest.mark.slow
@pytest.mark.parametrize("options", PADDED_OPTIONS)
def test_padded_episodes_pass_the_family_checks(options):
    family = ts.family(Clusters(), **options)
    for check in (checks.check_reproducibility, checks.check_label_permutation, checks.check_query_shuffling):
        check(family)


@pytest.mark.slow
@pytest.mark.parametrize("options", PADDED_OPTIONS)
@pytest.mark.parametrize("name", ["protonet", "maml", "recurrent", "transformer", "nearest"])
def test_padded_batch_scores_equal_unpadded_scores(name, options):
    family = ts.family(Clusters(), **options)
    if name == "nearest":
        learner = ts.learner(name, family)
    else:
        learner = ts.train(family, name, steps=2, options={"train.val_episodes": 2}).learner

    with use_eval_mode(learner):
        batch_transcript = ts.play(learner, family.episodes("test", range(5)))
        assert not batch_transcript.rounds[0].support.mask.all()
        assert not batch_transcript.rounds[0].query.mask.all()
        for index in range(5):
            support, query, key = family.episodes("test", [index])
            unpadded_round = ts.Round(
                remove_padding(support, support.mask),
                remove_padding(query, query.mask),
                remove_padding(key, query.mask),
            )
            transcript = ts.play(learner, unpadded_round, torch.tensor([index]))
            for metric in (ACCURACY, NLL):
                expected = compute_task_scores(metric, batch_transcript)[index]
                assert_close(compute_task_scores(metric, transcript)[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@given(st.lists(st.integers(2, 150), min_size=5, max_size=60), st.integers(0, 10**9))
def test_meta_dataset_sizes_are_within_the_published_bounds(sizes, first_index):
    pool = create_pool(sizes)
    episode = sample_episodes(MetaDataset(), pool, range(first_index, first_index + 2))
    assert_well_formed(pool, episode)
    support, query, key = episode
    for task, way_mask in enumerate(query.ways):
        shot_counts = count_labels(support.y, support.mask, len(way_mask))[task, way_mask]
        query_counts = count_labels(key.y, query.mask, len(way_mask))[task, way_mask]
        min_class_size = pool.sizes[pool.get_class_indices(query.x[task, query.mask[task]])].min()
        assert 5 <= way_mask.sum() <= min(50, len(sizes))
        assert shot_counts.min() >= 1
        assert shot_counts.sum() <= 500
        assert set(query_counts.tolist()) == {min(10, int(min_class_size) // 2)}


def sample_reference_statistics(pool_sizes, rng):
    """Follow the paper's steps, and return the ways, the support size, the largest shots and the queries per class."""
    sizes = rng.choice(pool_sizes, rng.integers(5, len(pool_sizes) + 1), replace=False)
    query_count = min(10, min(sizes // 2))
    beta = rng.uniform()
    support_size = min(500, sum(math.floor(beta * min(100, size - query_count) + 1) for size in sizes))
    weights = sizes * np.exp(rng.uniform(math.log(0.5), math.log(2), len(sizes)))
    shots = np.minimum(np.floor(weights / weights.sum() * (support_size - len(sizes))) + 1, sizes - query_count)
    return len(sizes), shots.sum(), shots.max(), query_count


@pytest.mark.slow
def test_meta_dataset_matches_a_reference_implementation():
    rng = np.random.default_rng(0)
    sizes = rng.integers(6, 140, 30)
    support, query, _ = sample_episodes(MetaDataset(), create_pool(sizes.tolist()), range(1500))
    way_counts = query.ways.sum(1)
    shots = count_labels(support.y, support.mask, 30)
    statistics = way_counts, shots.sum(1), shots.amax(1), query.mask.sum(1) // way_counts
    reference_statistics = np.array([sample_reference_statistics(sizes, rng) for _ in range(3000)]).T
    for actual, expected in zip(statistics, reference_statistics, strict=True):
        assert stats.ks_2samp(actual, expected).pvalue > 0.005


def test_meta_dataset_samples_within_one_large_enough_group():
    pool = create_pool([6] * 16, [0] * 3 + [1] * 5 + [2] * 8)
    query = sample_episodes(MetaDataset(), pool, range(200)).query
    groups = pool.groups[pool.get_class_indices(query.x)]
    assert (groups == groups[:, :1]).all()
    assert set(groups[:, 0].tolist()) == {1, 2}


def test_meta_dataset_results_have_no_ways_or_shots():
    results = ts.evaluate("nearest", ts.family(Clusters(), sampler="meta-dataset"), episodes=3)
    assert {(row.ways, row.shots) for row in results} == {(None, None)}


def test_meta_dataset_rejects_size_options():
    family = ts.family(Clusters(), sampler="meta-dataset")
    with pytest.raises(ts.UsageError, match="give no ways or shots"):
        ts.evaluate("nearest", family, shots=5)
    with pytest.raises(ts.UsageError, match=r"leave out family\.queries"):
        ts.family(family, queries=2)
