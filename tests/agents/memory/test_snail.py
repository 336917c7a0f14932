import torch
from torch.nn.functional import pad
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.agents.memory.snail import DenseBlock


def apply_causal_block(block, tokens):
    """Apply an untrained block, whose initial cache is zero, to tokens of shape `token feature`, uncached."""
    token_count = len(tokens)
    projections = block.cache_projection(tokens)
    if isinstance(block, DenseBlock):
        delayed_projections = pad(projections, (0, 0, block.dilation, 0))[:token_count]
        filters, gates = (block.current_projection(tokens) + delayed_projections).chunk(2, 1)
        return filters.tanh() * gates.sigmoid()
    keys, values = pad(projections, (0, 0, 1, 0)).chunk(2, 1)
    causal_bias = torch.ones(token_count, token_count + 1).tril().log()
    return (block.query_projection(tokens) @ keys.T / keys.shape[1] ** 0.5 + causal_bias).softmax(1) @ values


def test_query_is_last_token_of_causal_network():
    learner = ts.learner("snail", ts.family("line"), {"width": 8, "depth": 3, "filters": 2})
    generator = torch.Generator().manual_seed(0)
    evidence_tokens = torch.randn(1, 6, 8, generator=generator)
    query_x = torch.randn(1, 1, 4, generator=generator)
    tokens = torch.cat([evidence_tokens, learner.create_query_tokens(query_x)], 1)[0]
    for block in learner.blocks:
        tokens = torch.cat([tokens, apply_causal_block(block, tokens)], 1)

    memory = learner.init_memory(torch.zeros(1, dtype=torch.int64))
    memory = learner.write_memory(memory, evidence_tokens, torch.ones(1, 6, dtype=torch.bool))

    assert_close(learner.read_memory(memory, query_x)[0, 0], learner.out(tokens[-1]))
