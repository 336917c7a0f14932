"""A subclass that defines a hook under its name of version 0.1.0 is refused."""

from dataclasses import dataclass

import pytest

import tasksuite as ts
from tasksuite.agents.reference.random import Random
from tasksuite.families.curves import Line
from tasksuite.families.glyphs import Glyphs
from tasksuite.protocol import capabilities, learner_capabilities
from tasksuite.protocol.renamed_hooks import RENAMED_HOOKS, validate_hook_names
from tasksuite.samplers import Even, Sampler

BASE_CLASSES = [ts.Family, ts.Pooled, ts.PoolFamily, ts.Interactive, ts.Learner, ts.FewShot, Sampler, Even]


@pytest.mark.parametrize("base", BASE_CLASSES)
def test_each_old_name_is_refused_and_each_new_name_exists(base):
    protocols = [
        value
        for module in (capabilities, learner_capabilities)
        for value in vars(module).values()
        if getattr(value, "_is_protocol", False)
    ]
    providers = [base, *protocols, ts.Pooled] if base is ts.Family else [base, *protocols]
    for old_name, new_name in RENAMED_HOOKS[base.__name__].items():
        assert not hasattr(base, old_name)
        assert any(hasattr(provider, new_name) for provider in providers)
        with pytest.raises(ts.UsageError, match=f"Rename `{old_name}` to .*`{new_name}`"):
            validate_hook_names(type("Outdated", (base,), {old_name: None, "__module__": __name__}))


def test_family_with_an_old_method_in_a_mixin_is_refused():
    class Limit:
        def require(self, split):
            return {}

    class LimitedLine(Limit, Line):
        pass

    with pytest.raises(ts.UsageError, match=r"Limit defines `require`.*your own helper"):
        ts.evaluate("mean", LimitedLine(), episodes=4)


def test_learner_with_an_old_attribute_is_refused():
    class Limited(Random):
        most_ways = 3

    with pytest.raises(ts.UsageError, match="`max_ways`"):
        ts.learner(Limited, Line())
    with pytest.raises(ts.UsageError, match="`max_ways`"):
        ts.evaluate(Limited(Line().spec, Limited.Options()), "line", episodes=4)


def test_sampler_with_an_old_method_is_refused():
    class Outdated(Even):
        def fits(self, pool):
            return pool.sizes > 10

    with pytest.raises(ts.UsageError, match="`get_eligible_mask`"):
        Outdated(5, 1, 1)


def test_option_may_have_an_old_name():
    @dataclass(frozen=True)
    class Shifted(Glyphs):
        origin: int = 0

    assert ts.family(Shifted, origin=1).origin == 1


def test_old_name_is_accepted_beside_the_new_name_or_on_another_base_class():
    class Compatible(Line):
        origin = 0  # It was a hook of `Pooled` only.

        def get_caveat(self, split):
            return "Partial."

        caveat = get_caveat

    assert ts.family(Compatible).get_split_info("test").caveat == "Partial."
