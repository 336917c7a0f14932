"""The adjustment of a default recipe's sizes to the user's options."""

import pytest

import tasksuite as ts


def get_training_sizes(family_options):
    trainer = ts.Trainer(ts.family("glyphs", **family_options), "maml")
    cell = trainer.strategies[0].cells[0]
    return {"ways": cell.ways, "queries": cell.queries, "tasks": trainer.recipe.tasks}


@pytest.mark.parametrize("family_options", [{}, {"shots": 5}])
def test_recipe_sets_sizes_that_user_left_at_default(family_options):
    assert get_training_sizes(family_options) == {"ways": 30, "queries": 2, "tasks": 1}


def test_user_sizes_override_recipe_sizes():
    assert get_training_sizes({"ways": 3, "queries": 4}) == {"ways": 3, "queries": 4, "tasks": 10}
