import pytest
import torch
from torch import nn

import tasksuite as ts
from tasksuite.agents import CNP
from tasksuite.runs.weight_migrations import migrate_weights


@pytest.mark.parametrize(
    ("name", "family", "options", "stored_key", "expected_key"),
    [
        ("rl2", "bandit", {}, "actor.rows.cell.bias_ih", "reward_codec.row_memory.cell.bias_ih"),
        ("snail", "line", {}, "blocks.1.own.bias", "blocks.1.current_projection.bias"),
        ("cnp", "line", {"cues": 2}, "cues.cues.weight", "cues.cue_projection.weight"),
        ("matching", "glyphs", {"readings": 1}, "passes.1.weight_hh", "support_lstms.1.weight_hh"),
        ("kde", "density-2d", {}, "width", "bandwidth_coefficients"),
    ],
)
def test_format_1_key_becomes_current_key(name, family, options, stored_key, expected_key):
    learner = ts.learner(name, ts.family(family), options)
    weights = learner.state_dict()
    assert list(migrate_weights(learner, {stored_key: weights[expected_key]})) == [expected_key]
    assert list(migrate_weights(learner, weights)) == list(weights)


def test_user_subclass_keeps_attribute_with_old_name():
    class UserCNP(CNP):
        def __init__(self, spec, options):
            super().__init__(spec, options)
            self.read = nn.Linear(1, 1)

    learner = UserCNP(ts.family("line").spec, CNP.Options())
    weights = {"read.bias": torch.zeros(1), "write.0.bias": torch.zeros(1)}
    assert list(migrate_weights(learner, weights)) == ["read.bias", "pair_encoder.0.bias"]
