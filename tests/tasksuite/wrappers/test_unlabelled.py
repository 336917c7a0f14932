import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.checks import families as checks
from tasksuite.checks.report import InvariantError
from tasksuite.sampling.plan import get_sampling_plan
from tasksuite.wrappers.unlabelled import UnlabelledWrapper


def sample_indexed_episodes(split="test", count=1000, name="glyphs", **options):
    family = ts.family(name, **options)
    plan = get_sampling_plan(family, split)
    return plan.pool, plan.sample_episodes(plan.pool, *family.streams(split, range(count)))


def select_inputs(support, mask):
    return support.x[mask].view(len(mask), -1)


def blobs(rng):
    centre = rng.normal(size=6) * 2
    while True:
        yield centre + rng.normal(size=6)


@pytest.mark.slow
@given(st.integers(2, 6), st.integers(1, 3), st.integers(1, 6), st.integers(0, 4), st.sampled_from([1.0, 0.3]))
def test_each_class_has_the_requested_counts_without_duplicates(ways, shots, unlabelled, distractors, fraction):
    sizes = {"ways": ways, "shots": shots, "queries": 2, "unlabelled": unlabelled, "distractors": distractors}
    pool, (support, query, key) = sample_indexed_episodes("train", 20, labelled=fraction, **sizes)
    assert not (support.mask & support.unlabelled).any()
    assert not support.y[support.unlabelled].any()
    for task in range(20):
        item_indices = torch.cat([support.x[task], query.x[task]])
        assert len(item_indices.unique()) == len(item_indices) == ways * (shots + 2) + (ways + distractors) * unlabelled
        class_by_label = dict(zip(key.y[task].tolist(), pool.get_class_indices(query.x[task]).tolist(), strict=True))
        labelled_mask = support.mask[task]
        expected_classes = [class_by_label[label] for label in support.y[task, labelled_mask].tolist()]
        assert pool.get_class_indices(support.x[task, labelled_mask]).tolist() == expected_classes
        classes, counts = pool.get_class_indices(support.x[task, ~labelled_mask]).unique(return_counts=True)
        assert counts.tolist() == [unlabelled] * (ways + distractors)
        assert set(class_by_label.values()) <= set(classes.tolist())


@pytest.mark.slow
@pytest.mark.parametrize("fraction", [1.0, 0.3])
def test_position_does_not_reveal_distractors(fraction):
    pool, (support, query, _) = sample_indexed_episodes("train", labelled=fraction, unlabelled=3, distractors=5)
    unlabelled_classes = pool.get_class_indices(select_inputs(support, support.unlabelled))
    is_query_class = (unlabelled_classes[..., None] == pool.get_class_indices(query.x)[:, None]).any(-1)
    assert (is_query_class.float().mean(0) - 0.5).abs().max() < 0.07  # about four standard errors


@pytest.fixture(scope="module")
def small_and_large_episodes():
    _, small_episode = sample_indexed_episodes(shots=2, unlabelled=2, distractors=1)
    _, large_episode = sample_indexed_episodes(shots=2, unlabelled=5, distractors=3)
    return small_episode, large_episode


def test_labelled_items_and_queries_are_those_of_the_supervised_episode(small_and_large_episodes):
    _, supervised_episode = sample_indexed_episodes(shots=2)
    for support, query, key in small_and_large_episodes:
        assert torch.equal(select_inputs(support, support.mask), supervised_episode.support.x)
        assert torch.equal(query.x, supervised_episode.query.x)
        assert torch.equal(key.y, supervised_episode.key.y)


def test_more_unlabelled_items_extend_the_episode(small_and_large_episodes):
    small_episode, large_episode = small_and_large_episodes
    assert (small_episode.support.x[..., None] == large_episode.support.x[:, None]).any(-1).all()


@pytest.mark.slow
def test_family_without_a_pool_gets_unlabelled_items():
    family = ts.family(blobs, unlabelled=4, distractors=2)
    support = family.episodes("test", range(3)).support
    assert ts.check_family(family)
    assert support.unlabelled.sum(1).tolist() == [28] * 3
    assert_close(support.x[support.mask], ts.family(blobs).episodes("test", range(3)).support.x.flatten(0, 1))


def test_check_detects_a_query_among_the_unlabelled_items(monkeypatch):
    sample_episodes = UnlabelledWrapper.episodes

    def sample_leaking_episodes(self, split, indices):
        episode = sample_episodes(self, split, indices)
        episode.support.x[:, -1] = episode.query.x[:, 0]
        return episode

    monkeypatch.setattr(UnlabelledWrapper, "episodes", sample_leaking_episodes)
    with pytest.raises(InvariantError, match="An unlabelled item"):
        checks.check_disjoint_items(ts.family(blobs, unlabelled=1))


GROUPED_OPTIONS = {"label": "kind", "group": "subject", "ways": 2, "queries": 3, "distractors": 1}


@pytest.fixture
def grouped_table():
    rows = np.arange(12 * 24)
    return pd.DataFrame({"x": rows * 1.0, "kind": [f"c{index}" for index in rows // 24], "subject": rows // 3})


def test_unlabelled_items_share_no_group_with_the_queries(grouped_table):
    pool, (support, query, _) = sample_indexed_episodes("all", 100, grouped_table, unlabelled=5, **GROUPED_OPTIONS)
    groups = pool.tags["group"]
    assert support.unlabelled.any()
    assert not (groups[support.x][..., None] == groups[query.x][:, None]).any()


def test_labelled_fraction_is_rejected_with_groups(grouped_table):
    with pytest.raises(ts.UsageError, match="support's side"):
        ts.family(grouped_table, unlabelled=1, labelled=0.8, **GROUPED_OPTIONS).validate_split("train")


@pytest.mark.slow
def test_omniglot_labels_the_same_two_drawings_in_every_rotation(omniglot_directory):
    pool, (support, query, _) = sample_indexed_episodes("train", name="omniglot-semi", distractors=5)
    assert set(pool.sizes.tolist()) == {2}
    assert set(pool.unlabelled_sizes.tolist()) == {18}
    labelled_item_count = 2 * 4112
    assert max(select_inputs(support, support.mask).max(), query.x.max()) < labelled_item_count
    assert select_inputs(support, support.unlabelled).min() >= labelled_item_count
    upright_items = pool.items[: 2 * 1028]
    rotated_items = pool.items[2 * 1028 : 4 * 1028]
    assert torch.equal(upright_items.rot90(1, (-2, -1)), rotated_items)


def test_labelled_fraction_does_not_apply_to_the_test_split(omniglot_directory):
    assert get_sampling_plan(ts.family("omniglot-semi"), "test").pool.unlabelled_sizes is None


def test_subpool_training_never_labels_the_unlabelled_part():
    family_options = {"family.labelled": 0.1, "family.unlabelled": 3, "family.distractors": 2}
    train_options = {"train.augment": False, "train.pool": 12, "train.ways": 5, "train.tasks": 3}
    trainer = ts.Trainer("glyphs", "soft-kmeans", family_options | train_options)
    pool = get_sampling_plan(trainer.family, "train").pool
    labelled_items = {item.numpy().tobytes() for item in pool.take(torch.arange(int(pool.sizes.sum())))}
    batch = trainer.strategies[0].batch_source.get_batch(0)
    is_labelled = torch.tensor([item.numpy().tobytes() in labelled_items for item in batch.items[0]])
    support, query, _ = batch.rounds[0]
    assert is_labelled[query.x].all()
    assert torch.equal(is_labelled[support.x], support.mask)
    assert support.unlabelled.sum() == 3 * 7 * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unlabelled": 19}, r"19 unlabelled items for each of 5 ways.*22 items.*has 20"),
        ({"unlabelled": 1, "distractors": 4000}, r"4,?000 distractors.*4,?005 ways requested.*has [\d,]+ classes"),
        ({"unlabelled": 12, "labelled": 0.5}, r"never labelled.*has 0\. A class has up to 10"),
        ({"labelled": 0.05}, r"has 1 that may be labelled"),
        ({"unlabelled": 1, "shot_ratio": "1,2"}, "equal shots"),
    ],
)
@pytest.mark.parametrize("learner", ["soft-kmeans", "protonet"])
def test_too_few_items_or_classes_are_rejected_before_training(learner, options, message, tmp_path):
    with pytest.raises(ts.UsageError, match=message):
        ts.train(ts.family("glyphs", **options), learner, tmp_path / "run", steps=1)
    assert not (tmp_path / "run").exists()


def test_training_and_test_counts_are_both_recorded(omniglot_directory, tmp_path):
    options = {"family.unlabelled": 1, "family.distractors": 2, "learner.backbone": "mlp", "train.val_episodes": 2}
    ts.train("omniglot-semi", "soft-kmeans", tmp_path, steps=1, options=options)
    row = ts.evaluate(tmp_path, episodes=2, options={"family.unlabelled": 7})[0]
    stored_options = json.loads((tmp_path / "run.json").read_text())["family_options"]
    assert (stored_options["unlabelled"], stored_options["distractors"]) == (1, 2)
    assert row.family_options["unlabelled"] == 7
    assert ts.evaluate(tmp_path, episodes=2)[0].family_options["unlabelled"] == 1


@pytest.mark.slow
def test_study_evaluates_one_run_on_the_grid_of_counts(tmp_path):
    settings = {"unlabelled": "0,8", "distractors": "0,5", "episodes": 300, "workers": 1}
    outcome = ts.compare(blobs, "protonet,soft-kmeans", tmp_path, options={"learner.backbone": "identity"}, **settings)
    assert not outcome.failures
    table = pd.read_csv(next(tmp_path.glob("tables/*unlabelled-items.csv")), index_col=[0, 1])
    supervised = table["protonet"]
    semi_supervised = table["soft-kmeans"]
    assert supervised.nunique() == 1
    assert semi_supervised[0, 0] == semi_supervised[0, 5] == supervised[0, 0]
    assert semi_supervised[8, 0] > semi_supervised[8, 5]
    assert semi_supervised[8, 0] > supervised[0, 0]
    assert len(list(tmp_path.glob("figures/*unlabelled*.png"))) == 2


SUPPORT_ARGUMENTS = "--support support --set learner.backbone=identity"


@pytest.fixture
def predict_query(cli, write_image, tmp_path):
    """Writes a query just nearer to the light class, and unlabelled images that move the dark prototype toward it."""
    intensities = {"support/dark/a": 0, "support/light/a": 255, "query": 135}
    intensities |= {f"unlabelled/{index}": 120 for index in range(9)}
    for name, intensity in intensities.items():
        write_image(tmp_path / f"{name}.png", (intensity,) * 3)
    (tmp_path / "empty").mkdir()

    def run_prediction(arguments):
        status, output, errors = cli(f"predict {arguments} --query query.png --json")
        return json.loads(output)[0]["prediction"] if status == 0 else errors

    return run_prediction


def test_empty_unlabelled_directory_changes_no_prediction(predict_query):
    assert predict_query(f"soft-kmeans {SUPPORT_ARGUMENTS}") == "light"
    assert predict_query(f"soft-kmeans {SUPPORT_ARGUMENTS} --unlabelled empty") == "light"


def test_unlabelled_files_change_the_prediction_and_are_saved(predict_query):
    assert predict_query(f"soft-kmeans {SUPPORT_ARGUMENTS} --unlabelled unlabelled --save saved") == "dark"
    assert predict_query("saved") == "dark"


def test_supervised_learner_rejects_unlabelled_files(predict_query):
    assert "would ignore unlabelled" in predict_query(f"protonet {SUPPORT_ARGUMENTS} --unlabelled unlabelled")


@pytest.mark.parametrize("name", ["glyphs", blobs])
def test_figure_shows_rejected_items(name):
    family = ts.family(name, unlabelled=2, distractors=2)
    learner = ts.learner("soft-kmeans-masked", family, {"backbone": "identity"})
    learner.mask_network[-1].bias.data[0] = -9  # a threshold that rejects every item
    axes = ts.show(family, learner=learner).axes[0]
    texts = axes.get_legend().texts if axes.get_legend() else axes.get_yticklabels()
    assert "rejected" in [text.get_text() for text in texts]
