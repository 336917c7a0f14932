import pytest
import torch
from torch.testing import assert_close

import tasksuite as ts

TOKENS = torch.eye(8)
LEAST_USED_GATE = -99.0
LAST_READ_GATE = 99.0


@pytest.fixture
def learner():
    """A MANN with three slots, whose keys equal its tokens and whose reads are sharp."""
    learner = ts.learner("mann", ts.family("line"), {"width": 8, "slots": 3}).requires_grad_(False)
    learner.key.weight.zero_()
    learner.key.bias.zero_()
    learner.gate.weight.zero_()
    learner.log_sharpness.fill_(5.0)
    return learner


def write_tokens(learner, token_indices, last_gate_bias):
    """Return the memory matrix after the tokens. All but the last are written to the least-used slot."""
    tokens = TOKENS[None, token_indices]
    learner.gate.bias.fill_(LEAST_USED_GATE)
    memory = learner.init_memory(torch.zeros(1, dtype=torch.int64))
    memory = learner.write_memory(memory, tokens[:, :-1], torch.ones(1, len(token_indices) - 1, dtype=torch.bool))
    learner.gate.bias.fill_(last_gate_bias)
    return learner.write_token(memory, tokens[:, -1]).matrix[0]


def test_full_memory_overwrites_oldest_slot(learner):
    assert_close(write_tokens(learner, [0, 1, 2, 3], LEAST_USED_GATE), TOKENS[[3, 1, 2]])


def test_recently_read_slot_is_not_overwritten(learner):
    assert_close(write_tokens(learner, [0, 1, 0, 3], LEAST_USED_GATE), TOKENS[[0, 1, 3]])


def test_open_gate_adds_to_last_read_slot(learner):
    expected = torch.stack([TOKENS[0], TOKENS[1] + TOKENS[4], torch.zeros(8)])
    assert_close(write_tokens(learner, [0, 1, 4], LAST_READ_GATE), expected)
