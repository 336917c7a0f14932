"""Building a user's own families, learners and networks."""

import pytest

import tasksuite as ts
from tasksuite.agents.reference.random import Random
from tasksuite.families.curves import Line
from tasksuite.families.glyphs import Glyphs


class UndecoratedFamily(Line):
    shots = 20


class AbstractFamily(ts.Family):
    pass


class TensorPredictor(Random):
    def predict(self, state, query):
        return query.x


class UndecoratedOptions(Random):
    class Options:
        learning_rate = 1


@pytest.mark.parametrize(("family", "message"), [(UndecoratedFamily, "@dataclass"), (AbstractFamily, "Define `spec`")])
def test_invalid_family_class_is_refused_before_writing(family, message, tmp_path):
    with pytest.raises(ts.UsageError, match=message):
        ts.train(family, "maml", tmp_path / "run", steps=1)
    with pytest.raises(ts.UsageError, match=message):
        ts.evaluate("random", family)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("learner", "message"), [(TensorPredictor, "must return a distribution"), (UndecoratedOptions, "@dataclass")]
)
def test_invalid_learner_class_is_refused(learner, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.evaluate(learner, "line")


@pytest.mark.slow
def test_backbone_class_can_import_a_sibling_file(tmp_path):
    (tmp_path / "my_widths.py").write_text("WIDTH = 7")
    (tmp_path / "net.py").write_text(
        "from torch import nn\nfrom my_widths import WIDTH\n"
        "class Net(nn.Linear):\n    def __init__(self):\n        super().__init__(1, WIDTH)\n"
    )
    learner = ts.learner("maml", Line(), {"backbone": f"{tmp_path}/net.py:Net"})
    assert learner.network.head.out.in_features == 7


def test_recipe_ways_are_limited_to_the_classes_of_a_subclass():
    class TwelveGlyphs(Glyphs):
        def pool(self, split):
            full_pool = super().pool(split)
            return ts.Pool(full_pool.items[:240], full_pool.sizes[:12], full_pool.names[:12])

    assert ts.Trainer(TwelveGlyphs(), "maml").recipe.ways == (12,)


def test_training_uses_the_episodes_that_a_subclass_overrides():
    class InvertedGlyphs(Glyphs):
        def episodes(self, split, indices):
            return super().episodes(split, indices).with_inputs(lambda x: 1 - x)

    batch = ts.Trainer(InvertedGlyphs(), "protonet").strategies[0].batch_source.get_batch(0)
    assert batch.rounds[0].query.x.mean() > 0.7


def test_group_prefix_of_options_is_optional():
    assert ts.learner("maml", Line(), {"learner.inner_steps": 2}).options.inner_steps == 2
    assert ts.family("line", **{"family.shots": 3}).shots == 3


def test_run_accepts_prefixed_learner_options():
    run = ts.train("line", "maml", steps=1, options={"train.val_episodes": 2}, progress=False)
    assert run.with_options({"learner.inner_steps": 2}).learner.options.inner_steps == 2


def test_option_given_with_and_without_prefix_is_refused():
    with pytest.raises(ts.UsageError, match=r"both inner_steps and learner\.inner_steps"):
        ts.learner("maml", Line(), {"learner.inner_steps": 2, "inner_steps": 3})
