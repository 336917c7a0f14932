"""Weight sharing between the learners of a mixture."""

import pytest

import tasksuite as ts
from tasksuite.runs import models
from tasksuite.runs.mixture import build_mixture


@pytest.fixture(scope="module")
def model():
    options = {"train.bandit.tasks": 16, "learner.width": 16, "learner.layers": 1}
    return ts.Trainer("glyphs+sine-line+bandit+line", "transformer", options).learner


@pytest.mark.slow
def test_learner_is_selected_by_spaces(model):
    _, regression_learner, _ = models.list_learners(model)
    assert models.get_learner(model, ts.family("sinusoid")) is regression_learner


def test_all_parameters_but_the_adapters_are_shared(model):
    image_learner, _, reward_learner = models.list_learners(model)
    expected = {*image_learner.layers.parameters(), image_learner.missing_label_embedding}
    assert set(models.list_shared_parameters(model)) == expected
    assert set(image_learner.parameters()) & set(reward_learner.parameters()) == expected


def test_model_of_a_single_family_is_the_learner_itself():
    assert isinstance(models.build_model("cnp", build_mixture("line"), {}), ts.Learner)
