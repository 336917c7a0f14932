"""The default recipes that subclasses of learners and families inherit."""

from dataclasses import asdict, dataclass

import pytest

import tasksuite as ts
from tasksuite.agents.gradient.maml import MAML
from tasksuite.agents.pooling.cnp import CNP
from tasksuite.agents.reference.thompson import Thompson
from tasksuite.core import registry
from tasksuite.runs import factory
from tasksuite.training.recipe import get_recipe_defaults

ALIASES = {"soft-kmeans", "fomaml", "rl2", "unconditional"}


@pytest.mark.parametrize("family_name", ["sinusoid", "glyphs", "bandit", "density-2d"])
def test_learner_subclass_has_recipe_of_base(family_name):
    family = ts.family(family_name)
    for name in registry.TARGETS["learner"].keys() - ALIASES:
        subclass = type("Same", (factory.resolve_learner_class(name),), {"__module__": __name__})
        assert get_recipe_defaults(family, subclass) == get_recipe_defaults(family, name), name


@pytest.mark.slow
def test_subclass_from_file_trains_with_recipe_of_base(tmp_path):
    path = tmp_path / "same.py"
    path.write_text("from tasksuite.agents.gradient.maml import MAML\n\nclass Same(MAML):\n    pass\n")
    trainer = ts.Trainer("sinusoid", f"{path}:Same")
    assert (trainer.recipe.steps, trainer.recipe.optimiser) == (20_000, "muon")
    assert trainer.learner.options.inner_steps == 3


@pytest.mark.parametrize("family_name", ["sine-line", "bandit"])
def test_family_subclass_has_recipe_of_base(family_name):
    subclass = type("Same", (type(ts.family(family_name)),), {"__module__": __name__})
    assert get_recipe_defaults(ts.family(subclass), "maml") == get_recipe_defaults(ts.family(family_name), "maml")


def test_default_declared_by_subclass_overrides_inherited_recipe():
    class SevenSteps(MAML):
        @dataclass(frozen=True)
        class Options(MAML.Options):
            inner_steps: int = 7

    options = ts.Trainer("sine-line", SevenSteps).learner.options
    assert (options.inner_steps, options.inner_lr) == (7, 0.05)


def test_recipe_options_that_subclass_lacks_are_skipped():
    class Fixed(CNP):
        @dataclass(frozen=True)
        class Options:
            size: int = 8

        def __init__(self, spec, options):
            super().__init__(spec, CNP.Options(width=options.size))

    assert asdict(ts.Trainer("density-2d", Fixed).learner.options)["width"] == 8


def test_bandit_policy_subclass_samples_as_base():
    class Same(Thompson):
        pass

    expected, actual = (ts.evaluate(learner, "bandit", episodes=20).records()[0] for learner in ("thompson", Same))
    assert actual["mean"] == expected["mean"]


@pytest.mark.parametrize("function", [ts.train, ts.Trainer, lambda family, learner: ts.check_learner(learner)])
def test_learner_instance_is_rejected(function):
    family = ts.family("sinusoid")
    with pytest.raises(ts.UsageError, match=r"learner must be a name or a class.*instance of MAML"):
        function(family, ts.learner("maml", family))
