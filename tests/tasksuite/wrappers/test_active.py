from dataclasses import replace
from math import comb

import pytest
import torch

import tasksuite as ts
from tasksuite.wrappers.active import ActiveEpisode


@ts.tasks()
def clusters(rng, std=0.02):
    centre = rng.normal(size=8)
    while True:
        yield centre + std * rng.normal(size=8)


def evaluate_accuracy(**options):
    return ts.evaluate("nearest", ts.family(clusters, active=4, **options), episodes=300)[0]


@pytest.fixture(scope="module")
def random_row():
    return evaluate_accuracy(pick="random")


def test_random_selection_matches_the_closed_form(random_row):
    labelled_class_probability = 1 - comb(16, 5) / comb(20, 5)
    assert random_row.mean == pytest.approx(labelled_class_probability, abs=1.5 * random_row.ci95_episodes)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"pick": "diverse"}, {}], ids=["explicit", "default"])
def test_diverse_selection_labels_every_class(options):
    assert evaluate_accuracy(**options).mean == 1


def test_uncertainty_selection_beats_random_selection(random_row):
    assert evaluate_accuracy(pick="uncertain").mean > random_row.mean + 2 * random_row.ci95_episodes


def test_budget_limits_the_number_of_labels():
    assert evaluate_accuracy(budget=2).mean == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("name", "rule"), [("active-protonet", "auto"), ("transformer", "uncertain"), ("maml", "uncertain")]
)
@torch.no_grad()
def test_only_selected_labels_reach_the_learner(name, rule):
    family = ts.family("glyphs", ways=3, queries=2, active=3, pick=rule)
    learner = ts.learner(name, family, {"backbone": "mlp"}).eval()
    episode = family.episodes("test", range(4))
    assert isinstance(episode, ActiveEpisode)
    transcript = ts.play(learner, episode)
    support = transcript.rounds[0].support
    candidates, query, key = episode.full_round
    selected_mask = (candidates.x[:, :, None] == support.x[:, None, :3]).flatten(3).all(-1).any(-1)
    assert support.mask.sum(1).tolist() == selected_mask.sum(1).tolist() == [3] * 4
    assert not support.y[~support.mask].any()

    corrupted_candidates = candidates._replace(y=torch.where(selected_mask, candidates.y, (candidates.y + 1) % 3))
    corrupted_round = ts.Round(corrupted_candidates, query, key._replace(y=0 * key.y))
    corrupted_transcript = ts.play(learner, replace(episode, full_round=corrupted_round))
    assert torch.equal(corrupted_transcript.predictions[0].logits, transcript.predictions[0].logits)


@pytest.mark.slow
def test_trained_policy_covers_the_classes():
    family = ts.family(clusters, active=3, queries=1)
    untrained_learner = ts.learner("active-protonet", family, {"backbone": "identity"})
    untrained_accuracy = ts.evaluate(untrained_learner, family, episodes=200)[0].mean
    options = {"learner.backbone": "identity", "train.val_episodes": 2, "train.tasks": 16, "train.lr": 0.01}
    run = ts.train(family, "active-protonet", steps=30, options=options)
    assert ts.evaluate(run, episodes=200)[0].mean > 0.95 > untrained_accuracy


@pytest.fixture(scope="module")
def protonet_run():
    options = {"train.val_episodes": 2, "train.pool": 8}
    return ts.train(ts.family("glyphs", active=2), "protonet", steps=2, options=options)


def test_classifier_without_a_policy_is_evaluated_on_active_episodes(protonet_run):
    assert len(ts.evaluate(protonet_run, ways=[2, 3], episodes=3, all_metrics=True).only("accuracy")) == 2


def test_active_episode_is_plotted(protonet_run):
    assert ts.show(protonet_run).axes[0].has_data()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pick": "random"}, "family.pick has no effect.*family.active is 0"),
        ({"active": 2, "budget": 11}, "11 labels cannot be picked among 10"),
        ({"active": 2, "unlabelled": 1}, "no family.unlabelled"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.family("glyphs", **options)


def test_too_many_candidates_names_the_active_option():
    with pytest.raises(ts.UsageError, match=r"has 20\. Lower family\.active"):
        ts.family("glyphs", active=30).validate_split("test")
