"""Declarations of unused options, through `ts.family` and `ts.learner`."""

from dataclasses import dataclass

import pytest

import tasksuite as ts
from tasksuite.agents.gradient.maml import MAML
from tasksuite.core.option_usage import Unused
from tasksuite.options import as_dict


@pytest.mark.parametrize(
    ("name", "options", "key"),
    [
        ("glyphs", {"judge": "nearest"}, "judge"),
        ("glyphs", {"distractors": 2}, "distractors"),
        ("glyphs", {"pick": "auto"}, "pick"),
        ("glyphs", {"generate": True, "ways": 5}, "ways"),
    ],
)
def test_unused_family_option_is_refused(name, options, key):
    with pytest.raises(ts.UsageError, match=rf"family\.{key} has no effect"):
        ts.family(name, **options)


@pytest.mark.parametrize(
    ("learner", "family", "options"),
    [
        ("maml", "line", {"discount": 0.95}),
        ("maml", "line", {"filters": 8}),
        ("maml", "glyphs", {"max_ways": 30}),
        ("cnp", "glyphs", {"mixture": 2}),
        ("rl2", "line", {"rows": False}),
        ("rl2", "bandit", {"max_ways": 8}),
        ("scratch", "line", {"first_order": False}),
    ],
)
def test_unused_learner_option_is_refused(learner, family, options):
    with pytest.raises(ts.UsageError, match=rf"learner\.{next(iter(options))} has no effect"):
        ts.learner(learner, ts.family(family), options)


def test_value_that_requests_nothing_is_accepted():
    assert ts.family("glyphs", distractors=0, budget=None) == ts.family("glyphs")


def test_complete_set_of_options_can_be_passed_back():
    family = ts.family("line")
    options = ts.learner("maml", family, {"inner_steps": 4}).options
    assert ts.learner("maml", family, as_dict(options)).options == options


def test_subclass_inherits_declarations():
    class Same(MAML):
        pass

    with pytest.raises(ts.UsageError, match=r"learner\.discount has no effect"):
        ts.learner(Same, ts.family("line"), {"discount": 0.5})


def test_option_that_subclass_reads_is_accepted():
    class Discounted(MAML):
        def get_learning_rate(self, name, step):
            return self.options.discount * super().get_learning_rate(name, step)

    learner = ts.learner(Discounted, ts.family("line"), {"discount": 0.5})
    assert learner.get_learning_rate("encoder", 0) == 0.005


def test_option_that_subclass_declares_again_is_accepted():
    class Smoothed(MAML):
        @dataclass(frozen=True)
        class Options(MAML.Options):
            smoothing: float = 0.0

    assert ts.learner(Smoothed, ts.family("line"), {"smoothing": 0.1}).options.smoothing == 0.1


def test_user_declaration_is_applied():
    class Noisy(MAML):
        @dataclass(frozen=True)
        class Options(MAML.Options):
            is_noisy: bool = False
            noise: float = 0.1

        def find_unused_options(self, usage):
            if not self.options.is_noisy:
                yield Unused("noise", reason="learner.is_noisy is false")

    family = ts.family("line")
    assert ts.learner(Noisy, family, {"is_noisy": True, "noise": 0.2}).options.noise == 0.2
    with pytest.raises(ts.UsageError, match=r"^learner\.noise has no effect: learner\.is_noisy is false\.$"):
        ts.learner(Noisy, family, {"noise": 0.2})
