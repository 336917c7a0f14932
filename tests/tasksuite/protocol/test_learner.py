"""The declarations of a learner: its requirements, and whether it may be padded."""

import pytest
from gymnasium.spaces import Box
from torch import nn

import tasksuite as ts
from tasksuite import spaces
from tasksuite.protocol.learner import Requirements

CLASSIFICATION = ts.Spec(spaces.values(1), spaces.Choice())
REGRESSION = ts.Spec(spaces.values(1), spaces.values(1))


class Padded(ts.Learner):
    pads = True


class EmbeddingMixin:
    def embed(self, x):
        return x


def test_learner_has_at_most_18_public_members():
    assert len([name for name in set(dir(ts.Learner)) - set(dir(nn.Module)) if not name.startswith("_")]) <= 18


def test_default_requirements_accept_any_spec():
    assert ts.Learner.objection(REGRESSION) is None


@pytest.mark.parametrize(
    "fields",
    [
        {"feedback": "rewards"},
        {"inputs": spaces.Text},
        {"targets": spaces.Choice},
        {"prior": int},
        {"condition": lambda spec: False},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_objection_describes_violated_requirement(fields):
    class Restricted(ts.Learner):
        requirements = Requirements("something else", **fields)

    assert Restricted.objection(REGRESSION) == "needs something else"


def test_combined_requirements_report_the_first_violation():
    requirements = Requirements("values", targets=Box) & Requirements(checks=(lambda spec: "is never satisfied",))
    assert requirements.find_violation(CLASSIFICATION) == "needs values"
    assert requirements.find_violation(REGRESSION) == "is never satisfied"


def test_subclass_without_methods_inherits_pads():
    class Configured(Padded):
        max_ways = 5

    assert Configured.pads


@pytest.mark.parametrize(
    ("bases", "members"),
    [((Padded,), {"embed": EmbeddingMixin.embed}), ((EmbeddingMixin, Padded), {}), ((Padded, EmbeddingMixin), {})],
    ids=["override", "leading mixin", "trailing mixin"],
)
def test_subclass_with_methods_must_declare_pads(bases, members):
    assert not type("Undeclared", bases, members).pads
    assert type("Declared", bases, members | {"pads": True}).pads
