"""Optional members take effect however a learner defines them, and have defaults otherwise."""

from dataclasses import replace

import pytest

import tasksuite as ts
from tasksuite import spaces
from tasksuite.protocol import learner_capabilities as capabilities

SPEC = ts.Spec(spaces.values(1), spaces.values(1))


class Minimal(ts.Learner):
    def init(self, seeds):
        return ()

    def observe(self, state, evidence):
        return state

    def predict(self, state, query):
        return ts.Normal.around(query.x)


def create_learner(**members):
    return type("Custom", (Minimal,), members)(SPEC, Minimal.Options())


def test_minimal_learner_has_no_capability():
    learner = create_learner()
    assert capabilities.get_picker(learner) is None
    assert capabilities.get_preprocessor(learner) is None
    assert capabilities.get_adaptation_steps(learner) is None
    assert capabilities.get_unlabelled_weights(learner, ()) is None
    assert capabilities.get_adapters(learner) == ((), ())
    assert capabilities.has_second_derivatives(learner)
    assert not capabilities.allows_padding(learner)


def test_class_attributes_declare_capabilities():
    learner = create_learner(steps_option="steps", usual_steps=3, input_adapters=["encoder"], second_derivatives=False)
    assert capabilities.get_adaptation_steps(learner) == ("steps", 3)
    assert capabilities.get_adapters(type(learner)) == (("encoder",), ())
    assert not capabilities.has_second_derivatives(learner)


def test_picker_may_be_a_submodule():
    learner = create_learner()
    picker = create_learner()
    learner.picker = picker
    assert capabilities.get_picker(learner) is picker


def test_error_within_picker_property_is_not_hidden():
    with pytest.raises(AttributeError):
        capabilities.get_picker(create_learner(picker=property(lambda self: self.misspelled_policy)))


@pytest.mark.parametrize(("privileged", "expected"), [(True, "goal"), (False, ())])
def test_only_privileged_learner_receives_hidden_information(privileged, expected):
    learner = create_learner(privileged=privileged, confide=lambda self, state, secret: secret)
    assert capabilities.give_privileged_info(learner, (), "goal") == expected


def test_batch_mixing_overrides_pads():
    learner = create_learner(pads=True)
    assert capabilities.allows_padding(learner)
    learner.traits = replace(learner.traits, mixes_batch_items=True)
    assert not capabilities.allows_padding(learner)
