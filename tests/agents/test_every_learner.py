"""Properties that all the built-in learners share."""

import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import tasksuite as ts
from tasksuite import agents
from tasksuite.core.registry import TARGETS
from tasksuite.protocol.runner import map_tensors
from tasksuite.runs.factory import resolve_learner_class

LEARNERS = [name for name in TARGETS["learner"] if name != "rl2"]  # It is an alias of `recurrent`.
CLASSIFIERS = ["protonet", "maml", "recurrent", "transformer", "nearest"]
FAST_TRAINING = {"train.val_episodes": 20, "train.compile": False}


def test_every_learner_is_exported():
    classes = {resolve_learner_class(name) for name in LEARNERS} | {ts.FewShot}
    assert {getattr(agents, name) for name in agents.__all__} == classes


def test_importing_the_package_imports_no_learner():
    script = "import sys, tasksuite.agents; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_compilable_learner_declares_padding():
    classes = map(resolve_learner_class, LEARNERS)
    assert not [cls.__name__ for cls in classes if cls.traits.is_compilable and not cls.pads]


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_learner_passes_the_checks(name):
    if name != "maml" and issubclass(resolve_learner_class(name), agents.MAML):
        # The variants of MAML share its handling of every space, and are slow to check with rollouts.
        families = [
            ts.family("glyphs", ways=3, queries=1),
            ts.family("sinusoid", queries=3),
            ts.family("bandit", shots=3),
        ]
        assert ts.check_learner(name, families, {"inner_steps": 2})
    else:
        assert ts.check_learner(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_trainable_classifier_has_a_gradient(name):
    family = ts.family("glyphs", ways=2, queries=1, descriptions="names")
    if resolve_learner_class(name).objection(family.spec) or ts.learner(name, family).ready:
        pytest.skip("It has nothing to learn on this family.")
    options = {"learner.backbone": "mlp", "train.tasks": 2, "train.pool": 0}
    assert ts.Trainer(family, name, options).strategies[0].compute_gradient(0)[:-1].norm() > 0


def mask_first_items(labels, class_counts):
    """Return the mask of the first `class_counts[task][label]` items of each class."""
    ranks = torch.nn.functional.one_hot(labels).cumsum(1).gather(2, labels[..., None])[..., 0]
    return ranks <= torch.tensor(class_counts).gather(1, labels)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_padded_batch_equals_separate_tasks(name):
    family = ts.family("glyphs", ways=3, shots=7, queries=4)
    learner = ts.learner(name, family, {"backbone": "mlp"} if name != "nearest" else {}).eval()
    support, query, key = family.episodes("test", range(2))
    support = support._replace(mask=mask_first_items(support.y, [[1, 3, 7], [2, 1, 1]]))
    query = query._replace(mask=mask_first_items(key.y, [[4, 1, 2], [1, 1, 3]]))
    (padded,) = ts.play(learner, ts.Round(support, query, key)).predictions
    for task in range(2):
        support_items = (task, support.mask[task])
        query_items = (task, query.mask[task])
        tensors = (support.x[support_items], support.y[support_items], query.x[query_items], key.y[query_items])
        episode = ts.Round.labelled(*map_tensors(lambda tensor: tensor[None], tensors), ways=3)
        (separate,) = ts.play(learner, episode, torch.tensor([task])).predictions
        assert_close(separate.logits[0], padded.logits[query_items], atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("protonet", 10), ("maml", 15), ("recurrent", 60), ("transformer", 30)])
def test_five_way_training_beats_random_guessing_at_other_ways(name, steps):
    run = ts.train("glyphs", name, steps=steps, ways=5, options=FAST_TRAINING | {"train.pool": 15})
    for row in ts.evaluate(run, ways=[2, 20], episodes=15, options={"family.queries": 2}):
        assert row.metric != "accuracy" or row.mean - row.ci95 > 1 / row.ways


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "steps"), [("maml", 1200), ("fomaml", 1200), ("recurrent", 100), ("transformer", 200)]
)
def test_sinusoid_training_beats_the_best_fixed_curve(name, steps):
    row = ts.evaluate(ts.train("sinusoid", name, steps=steps))[0]
    assert row.mean + row.ci95 < 2.9  # The mean curve scores about 3.0.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["maml", "rl2", "transformer"])
def test_bandit_training_scores_between_random_and_optimal(name):
    run = ts.train("bandit", name, steps=40, options=FAST_TRAINING | {"train.tasks": 256})
    row = ts.evaluate(run, episodes=4000)[0]
    assert 5 + row.ci95 < row.mean < 6.66 + row.ci95


@pytest.mark.slow
def test_random_bandit_policy_earns_half_the_rewards():
    row = ts.evaluate("random", "bandit", episodes=20_000)[0]
    assert row.mean == pytest.approx(5, abs=2 * row.ci95)


def test_protonet_and_nearest_differ_on_a_worked_example():
    family = ts.family("glyphs")
    x = torch.tensor([[[0.0], [4.0], [5.0]]])
    episode = ts.Round.labelled(x, torch.tensor([[0, 0, 1]]), torch.tensor([[[3.9]]]), torch.tensor([[0]]), ways=2)
    (prediction,) = ts.play(ts.learner("protonet", family, {"backbone": "identity"}), episode).predictions
    assert_close(prediction.logits.softmax(-1)[0, 0], torch.tensor([-(1.9**2), -(1.1**2)]).softmax(0))
    assert ts.play(ts.learner("nearest", family), episode).predictions[0].point().item() == 0


def test_only_maml_accepts_batch_norm_without_running_statistics():
    backbone = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.BatchNorm1d(784, track_running_stats=False))
    assert not ts.learner("maml", ts.family("glyphs"), {"backbone": backbone}).transductive
    with pytest.raises(ts.UsageError, match="inform each other"):
        ts.learner("protonet", ts.family("glyphs"), {"backbone": backbone})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("reptile", {"learner.inner_steps": 1}, "at least 2"),
        ("meta-sgd", {"learner.inner_steps": 0}, "no step"),
        ("meta-lstm", {"learner.first_order": False}, "no derivative"),
        ("anil", {"learner.transductive": True}, "by itself"),
        ("proto-maml", {"learner.head": "learned"}, "prototypes"),
        ("soft-kmeans-cluster", {"learner.distance": "cosine"}, "origin"),
        ("mann", {"learner.slots": 1, "learner.heads": 2}, "slot of its own"),
        ("leo", {"train.frozen": True}, "random backbone"),
        ("leo", {"learner.stochastic": False, "learner.samples": 2}, "every draw"),
        ("finetune", {"learner.head": "learned"}, "never trains"),
        ("pretrain-nearest", {"train.pool": 10}, "no effect"),
        ("matching", {"family.online": 10, "family.shots": 0}, "no family.queries"),
        ("matching", {"family.descriptions": 3}, "path of a table"),
    ],
)
def test_incompatible_options_are_refused(name, options, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.Trainer(ts.family("glyphs", ways=3, shots=2, queries=1), name, options)
