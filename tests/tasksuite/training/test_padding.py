"""Padding batches to a few bucket sizes, so that they share compiled graphs."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.utils import counters
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.training.padding import MAX_BUCKET_COUNT, BatchSize, assign_buckets, pad_batch

CLASSIFICATION_OPTIONS = {"train.ways": "2,3,4", "train.shots": "0,1,3", "train.tasks": 2, "learner.backbone": "mlp"}
WITH_SUBPOOL = CLASSIFICATION_OPTIONS | {"train.pool": 5}
WITHOUT_SUBPOOL = CLASSIFICATION_OPTIONS | {"train.pool": 0}
SEMI_SUPERVISED = CLASSIFICATION_OPTIONS | {"train.shots": "1,2", "family.unlabelled": 2, "family.distractors": 1}
REGRESSION_OPTIONS = {"train.shots": "0:6", "train.tasks": 2}


@given(st.lists(st.builds(BatchSize, *[st.integers(0, 300)] * 4), min_size=1))
def test_few_buckets_contain_every_size(sizes):
    buckets = assign_buckets(sizes)
    assert buckets.keys() == set(sizes)
    assert len(set(buckets.values())) <= MAX_BUCKET_COUNT + 1
    for size, bucket in buckets.items():
        assert bool(size.support_count) == bool(bucket.support_count)
        assert all(length <= padded_length for length, padded_length in zip(size, bucket, strict=True))
        if len(buckets) <= MAX_BUCKET_COUNT and size.support_count:
            assert bucket == size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "learner", "options"),
    [
        *(("glyphs", learner, WITH_SUBPOOL) for learner in ("maml", "protonet", "matching", "transformer")),
        *(("glyphs", learner, WITHOUT_SUBPOOL) for learner in ("proto-maml", "cnp", "ridge")),
        ("glyphs", "meta-lstm", WITH_SUBPOOL | {"learner.head": "learned"}),
        ("glyphs", "soft-kmeans-masked", SEMI_SUPERVISED),
        *(("sinusoid", learner, REGRESSION_OPTIONS) for learner in ("maml", "cnp", "ridge")),
    ],
)
def test_padding_preserves_gradient(family, learner, options):
    (strategy,) = ts.Trainer(family, learner, options).strategies
    assert strategy.plan_graphs() <= MAX_BUCKET_COUNT + 1 < len(strategy.cells)
    for batch in map(strategy.batch_source.get_batch, range(len(strategy.cells))):
        doubled_size = BatchSize(*(2 * length for length in BatchSize.from_batch(batch)))
        padded_gradient = strategy.gradient_function(pad_batch(batch, doubled_size))
        assert_close(padded_gradient, strategy.gradient_function(batch), atol=2e-4, rtol=1e-3)


class MaskIgnoringLearner(ts.FewShot):
    def adapt(self, support):
        return torch.nn.functional.one_hot(support.y, support.ways.shape[1]).mT.float() @ support.x

    def answer(self, class_sums, query):
        return ts.Categorical(query.x @ class_sums.mT)


def test_user_learner_is_not_padded_by_default():
    (strategy,) = ts.Trainer("glyphs", MaskIgnoringLearner, WITHOUT_SUBPOOL).strategies
    assert strategy.plan_graphs() == len(strategy.cells) == 9


def test_user_learner_is_padded_if_it_declares_pads():
    class PaddedLearner(MaskIgnoringLearner):
        pads = True

    (strategy,) = ts.Trainer("glyphs", PaddedLearner, CLASSIFICATION_OPTIONS).strategies
    assert strategy.plan_graphs() <= MAX_BUCKET_COUNT + 1


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="Needs a C++ compiler.")
def test_sizes_and_later_runs_share_one_compiled_graph(monkeypatch):
    monkeypatch.setattr("tasksuite.training.padding.MAX_BUCKET_COUNT", 1)
    options = {"train.shots": "1:4", "train.ways": 2, "train.pool": 0, "learner.backbone": "mlp", "train.tasks": 2}

    def take_steps(is_compiled, seed=0):
        counters.clear()
        trainer = ts.Trainer("glyphs", "protonet", options | {"train.compile": is_compiled, "train.seed": seed})
        losses = [trainer.step() for _ in range(4)]
        return losses, dict(counters["inductor"])

    compiled_losses, first_counts = take_steps(is_compiled=True)
    eager_losses, _ = take_steps(is_compiled=False)
    assert compiled_losses == pytest.approx(eager_losses, rel=1e-3)
    assert first_counts.get("fxgraph_cache_miss", 0) + first_counts.get("fxgraph_cache_hit", 0) == 1
    _, second_counts = take_steps(is_compiled=True, seed=1)
    assert second_counts["fxgraph_cache_hit"] == 1
    assert "fxgraph_cache_miss" not in second_counts
