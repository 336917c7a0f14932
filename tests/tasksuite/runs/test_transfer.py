"""Evaluation of a run on another family than its own."""

import pytest

import tasksuite as ts


@pytest.fixture(scope="module")
def sinusoid_run():
    return ts.train("sinusoid", "maml", steps=2)


@pytest.mark.slow
def test_family_with_the_same_spaces_is_accepted(sinusoid_run):
    assert ts.evaluate(sinusoid_run, "line", episodes=5)[0].family == "line"


def test_family_with_other_spaces_is_refused(sinusoid_run):
    with pytest.raises(ts.UsageError, match="Train a run on it"):
        ts.evaluate(sinusoid_run, "bandit")


@pytest.mark.slow
def test_images_are_converted_to_the_shape_of_the_run():
    run = ts.train(ts.family("glyphs", image="3x16x16"), "protonet", steps=1, options={"train.val_episodes": 2})
    assert ts.evaluate(run, ts.family("glyphs"), episodes=2)[0].family_options["image"] == "3x16x16"
