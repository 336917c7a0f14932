from dataclasses import dataclass
from functools import cache

import pytest
import torch
from scipy import stats

import tasksuite as ts
from tasksuite import spaces
from tasksuite.protocol import get_capability
from tasksuite.sampling.pool_family import ClassPoolBacked, PoolBacked, samples_pool_items


@dataclass(frozen=True)
class LongTail(ts.PoolFamily):
    """Six Gaussian clusters per split, of which class 2 has only three items."""

    queries: int = 1

    @property
    def spec(self):
        return ts.Spec(spaces.values(4), spaces.Choice())

    @staticmethod
    @cache
    def pool(split):
        sizes = torch.tensor([10, 10, 3, 10, 10, 10])
        generator = torch.Generator().manual_seed(len(split))
        centres = torch.randn(len(sizes), 4, generator=generator).repeat_interleave(sizes, 0)
        items = centres + 0.1 * torch.randn(centres.shape, generator=generator)
        return ts.Pool(items, sizes, [f"{split}{index}" for index in range(len(sizes))])


def test_pool_capabilities_are_found_under_wrappers():
    family = ts.family(LongTail(), input_noise=0.1)
    assert get_capability(family, PoolBacked) == get_capability(family, ClassPoolBacked) == LongTail()
    assert not samples_pool_items(family)
    assert get_capability(ts.family("line"), PoolBacked) is None


def test_each_class_gets_each_label_equally_often():
    support = LongTail().sample_indexed_episodes("test", range(6000)).support
    class_label_pairs = LongTail.pool("test").get_class_indices(support.x) * 5 + support.y
    assert stats.chisquare(class_label_pairs.flatten().bincount(minlength=30)).pvalue > 0.001


def test_small_class_is_never_sampled():
    query = LongTail(shots=5).sample_indexed_episodes("test", range(200)).query
    assert 2 not in LongTail.pool("test").get_class_indices(query.x)


def test_results_name_the_excluded_class():
    results = ts.evaluate("nearest", LongTail(shots=5), shots=[2, 5], episodes=10)
    assert [row.left_out for row in results if row.metric == "accuracy"] == [{}, {"test2": 3}]
    assert "test2 (3 items)" in str(results)


def test_run_record_names_the_excluded_class():
    assert ts.train(LongTail(shots=5), "protonet", steps=1).record.left_out == {"train2": 3}


def test_too_few_classes_are_rejected_before_training(tmp_path):
    with pytest.raises(ts.UsageError, match=r"6 items.*has 5.*'train2' has 3.*Lower the shots"):
        ts.train(LongTail(), "protonet", tmp_path / "run", ways=6, shots="1,5")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_label_permutation_prevents_memorization():
    options = {"learner.head": "learned", "learner.inner_steps": 1, "learner.head_lr": 0.05, "train.lr": 0.01}
    run = ts.train(LongTail(), "maml", steps=100, options=options | {"learner.inner_clip": None})
    adapted = ts.evaluate(run, split="train")[0]
    unadapted = ts.evaluate(run, split="train", options={"learner.test_steps": 0})[0]
    assert adapted.mean > 0.9
    assert unadapted.mean == pytest.approx(0.2, abs=2 * unadapted.ci95_episodes)


def test_overridden_episodes_disable_the_fast_path():
    class ZeroQueries(LongTail):
        def episodes(self, split, indices):
            episode = super().episodes(split, indices)
            return episode._replace(query=episode.query._replace(x=episode.query.x * 0))

    assert ts.evaluate("nearest", ZeroQueries(), episodes=20)[0].mean == pytest.approx(0.2)
    assert ts.evaluate("nearest", LongTail(), episodes=20)[0].mean > 0.9


def test_train_classes_limits_training_to_nested_subsets():
    pool = ts.family("glyphs").pool("train")
    class_by_item = {item.tobytes(): index // 20 for index, item in enumerate(pool.items.numpy())}

    def collect_training_classes(limit):
        trainer = ts.Trainer(ts.family("glyphs", train_classes=limit), "protonet", {"train.augment": False})
        items = torch.cat([trainer.strategies[0].batch_source.get_batch(step).items[0] for step in range(3)])
        return {class_by_item[item.tobytes()] for item in (items * 255).round().byte().numpy()}

    small_subset = collect_training_classes(10)
    assert len(small_subset) == 10
    assert small_subset < collect_training_classes(30)


def test_train_classes_does_not_change_the_test_split():
    expected = ts.family("glyphs").episodes("test", [0]).key.y
    assert torch.equal(ts.family("glyphs", train_classes=10).episodes("test", [0]).key.y, expected)


def test_omniglot_alphabets_can_be_the_classes(omniglot_directory):
    pool = ts.family("omniglot", classes="alphabets", rotations=False).pool("val")
    assert dict(zip(pool.names, pool.sizes.tolist(), strict=True))["Hebrew/rot000"] == 22 * 20
    assert len(pool.names) == 5
