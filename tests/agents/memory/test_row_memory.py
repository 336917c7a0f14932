import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.agents.memory.row_memory import KeyIndex
from tasksuite.protocol import PackedRounds
from tasksuite.protocol.runner import embed_items

LEARNER_NAMES = ["rl2", "transformer"]


@given(st.lists(st.integers(0, 3), max_size=12), st.integers(0, 4), st.integers(0, 12))
def test_key_index_finds_latest_item_in_prefix(keys, key, prefix_length):
    prefix_length = min(prefix_length, len(keys))
    key_index = KeyIndex(torch.tensor([keys], dtype=torch.int64))
    expected = max((index + 1 for index in range(prefix_length) if keys[index] == key), default=0)
    assert key_index.find_latest(torch.tensor([[key]]), torch.tensor(prefix_length)).item() == expected


@pytest.mark.parametrize("name", LEARNER_NAMES)
def test_policy_is_equivariant_to_arm_permutations(name):
    family = ts.family("bandit", ways=7)
    learner = ts.learner(name, family, {"width": 16})
    transcript = ts.play(learner, family.episodes("test", range(4)))
    embedded_rounds = [round_.with_inputs(lambda x: embed_items(learner, x)) for round_ in transcript.rounds]
    rounds = PackedRounds.from_rounds(embedded_rounds)
    permutation = torch.tensor([3, 0, 6, 1, 5, 2, 4])
    permuted_rounds = rounds._replace(evidence=rounds.evidence._replace(y=permutation[rounds.evidence.y]))

    logits = learner.unroll(torch.arange(4), rounds).policy.logits
    permuted_logits = learner.unroll(torch.arange(4), permuted_rounds).policy.logits

    assert_close(permuted_logits[..., permutation], logits)
    assert logits[:, -1].std(1).min() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNER_NAMES)
def test_trained_model_supports_any_arm_count(name):
    run = ts.train("bandit", name, steps=30, options={"train.val_episodes": 20, "train.tasks": 128})
    random_return = 5
    infinite_arm_optimum = 6.75
    for row in ts.evaluate(run, ways=[2, 5, 70], episodes=1000).only("return"):
        assert random_return + row.ci95 < row.mean < infinite_arm_optimum + row.ci95


@pytest.mark.slow
def test_learner_without_rows_passes_checks():
    assert ts.check_learner("rl2", ["bandit"], {"rows": False})


def test_learner_without_rows_rejects_more_than_max_ways():
    learner = ts.learner("rl2", ts.family("bandit"), {"rows": False, "max_ways": 5, "width": 16})
    with pytest.raises(ts.UsageError, match="at most 5"):
        ts.evaluate(learner, "bandit", ways=6)
