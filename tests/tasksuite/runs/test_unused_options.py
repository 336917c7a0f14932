"""Unused options in training, on mixtures and on stored runs."""

import re

import pytest

import tasksuite as ts
from tasksuite.training.loop import run_training

FAST_OPTIONS = {"train.val_episodes": 2, "train.tasks": 2}


def expect_refusal(key):
    return pytest.raises(ts.UsageError, match=re.escape(f"{key} has no effect"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "learner", "key", "value"),
    [
        ("line", "maml", "train.entropy", 0.5),
        ("line", "maml", "train.update", "ppo"),
        ("line", "maml", "train.ways", 3),
        ("line", "maml", "learner.by_cost", True),
        ("line", "leo", "train.compile", True),
        ("bandit", "rl2", "train.kl", 0.05),
        ("bandit", "rl2", "train.augment", False),
        ("bandit", "maml", "train.critic", 1),
        ("navigation", "maml", "train.lr", 0.001),
        ("navigation", "maml", "train.epochs", 3),
        ("glyphs", "pretrain-nearest", "train.ways", 20),
        ("glyphs", "pretrain-nearest", "family.train_tasks", 20),
        ("glyphs", "protonet", "family.judge", "nearest"),
        ("line+sinusoid", "cnp", "train.entropy", 0.5),
        ("line+bandit", "transformer", "train.line.entropy", 0.5),
        ("line+bandit", "transformer", "train.epochs", 3),
        ("line+bandit", "transformer", "learner.line.rows", False),
        ("line+glyphs", "cnp", "family.distractors", 2),
    ],
)
def test_training_refuses_unused_option(family, learner, key, value):
    with expect_refusal(key):
        ts.Trainer(family, learner, {key: value})


def test_mixture_gives_option_to_members_that_use_it():
    options = {"train.entropy": 0.5, "train.ways": 3, "learner.mixture": 2}
    line, bandit = ts.Trainer("line+bandit", "transformer", options).strategies
    assert (bandit.recipe.entropy, bandit.recipe.ways, line.recipe.ways) == (0.5, (3,), ())
    assert line.learner.options.mixture == 2


def test_ways_argument_sets_validation_size_of_non_episodic_learner():
    options = FAST_OPTIONS | {"learner.backbone": "mlp"}
    assert ts.train("glyphs", "pretrain-nearest", steps=1, ways=3, options=options).family.ways == 3
    with expect_refusal("train.ways"):
        ts.train("glyphs", "pretrain-nearest", steps=1, ways=[3, 4], options=options)


@pytest.fixture(scope="module")
def ridge_run(tmp_path_factory):
    return ts.train("line", "ridge", tmp_path_factory.mktemp("ridge"), steps=1, options=FAST_OPTIONS)


@pytest.mark.parametrize(("key", "value"), [("learner.penalty", 5), ("family.train_tasks", 3), ("train.lr", 0.1)])
def test_evaluation_refuses_training_option(ridge_run, key, value):
    for source in (ridge_run, ridge_run.path):
        with expect_refusal(key):
            ts.evaluate(source, episodes=2, options={key: value})


def test_load_refuses_initial_value_of_learned_parameter(ridge_run):
    with expect_refusal("learner.penalty"):
        ts.load(ridge_run.path, options={"learner.penalty": 5})


def test_evaluation_accepts_stored_value(ridge_run):
    options = {"learner.penalty": ridge_run.learner.options.penalty}
    assert ts.evaluate(ridge_run.path, episodes=2, options=options)[0] == ts.evaluate(ridge_run, episodes=2)[0]


def test_train_tasks_applies_to_evaluation_on_train_split():
    (row,) = ts.evaluate("mean", "line", split="train", episodes=4, options={"family.train_tasks": 2}).only("mse")
    assert row.family_options["train_tasks"] == 2


def test_evaluation_refuses_shots_with_label_budget():
    with expect_refusal("family.shots"):
        ts.evaluate("nearest", "glyphs", options={"family.active": 3, "family.budget": 4, "family.shots": 2})


def test_refinement_is_refused_without_unlabelled_items():
    options = {"learner.backbone": "identity", "learner.refine": 2}
    assert ts.evaluate("protonet", "glyphs", episodes=2, options=options | {"family.unlabelled": 2})
    with expect_refusal("learner.refine"):
        ts.evaluate("protonet", "glyphs", episodes=2, options=options)


def test_stored_run_with_unused_options_opens_and_resumes(tmp_path):
    options = FAST_OPTIONS | {
        "train.entropy": 0.5,
        "learner.discount": 0.5,
        "family.distractors": 2,
        "learner.backbone": "mlp",
    }
    run_training(ts.Trainer("glyphs", "maml", options | {"train.steps": 1}, check_options=False), tmp_path, False)
    (row,) = ts.evaluate(tmp_path, episodes=2).only("accuracy")
    assert (row.learner_options["discount"], row.family_options["distractors"]) == (0.5, 2)
    assert ts.train("glyphs", "maml", tmp_path, steps=1, options=options).record.train["entropy"] == 0.5


@pytest.mark.parametrize(
    "run_command",
    [
        lambda options: ts.show("glyphs", options=options),
        lambda options: ts.freeze("glyphs", "episodes.npz", options=options),
        lambda options: ts.evaluate("random", "glyphs", options=options),
    ],
    ids=["show", "freeze", "evaluate"],
)
def test_judge_is_refused_where_no_sample_is_judged(run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with expect_refusal("family.judge"):
        run_command({"family.generate": True, "family.judge": "nearest"})
