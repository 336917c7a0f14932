import pytest

import tasksuite as ts

pytestmark = pytest.mark.slow

KAREL_OPTIONS = {"train.val_episodes": 4, "train.compile": False, "learner.width": 64}


def test_cnp_learns_regression():
    run = ts.train("sinusoid", "cnp", steps=150, options={"train.val_episodes": 10})
    error = ts.evaluate(run, episodes=100)[0]
    assert error.mean + error.ci95 < 2.9


def test_cnp_learns_classification():
    run = ts.train("glyphs", "cnp", steps=30, options={"train.val_episodes": 10, "train.pool": 15, "train.ways": 5})
    accuracy = ts.evaluate(run, episodes=100)[0]
    assert accuracy.mean - accuracy.ci95 > 0.2


def test_cnp_learns_karel_and_generalises_to_larger_grids():
    run = ts.train("karel", "cnp", steps=150, options=KAREL_OPTIONS | {"train.tasks": 32})

    def evaluate_accuracy(**arguments):
        return ts.evaluate(run, split="val", **arguments)[0].mean

    assert evaluate_accuracy(episodes=200) > 0.25 > evaluate_accuracy(episodes=200, shots=0)
    assert evaluate_accuracy(episodes=100, options={"family.sides": "12,16"}) > 0.2


def test_only_karel_member_of_mixture_has_cues():
    run = ts.train("karel+sinusoid", "cnp", steps=2, options=KAREL_OPTIONS | {"train.tasks": 4})
    karel_learner, sinusoid_learner = run.learner.learners
    assert karel_learner.cues is not None
    assert sinusoid_learner.cues is None
