"""Generalized advantage estimation and the linear baseline."""

import pytest
import torch
from gymnasium.spaces import Discrete
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.protocol import concatenate_items
from tasksuite.rl.advantages import (
    NormalEquations,
    compute_advantages,
    compute_linear_baseline,
    compute_rollout_advantages,
)


def create_rollout(*step_values):
    return torch.tensor(step_values)[None, :, None]


def test_advantages_match_worked_example_with_masked_step():
    rewards = create_rollout(1.0, 9, 2, 3)
    values = create_rollout(0.5, 9, 1, 2)
    mask = create_rollout(True, False, True, True)
    td_errors = 1 + 0.9 * 1 - 0.5, 2 + 0.9 * 2 - 1, 3 + 0.9 * 4 - 2
    second_advantage = td_errors[1] + 0.45 * td_errors[2]
    expected = create_rollout(td_errors[0] + 0.45 * second_advantage, 0, second_advantage, td_errors[2])
    assert_close(
        compute_advantages(rewards, values, mask, bootstrap_values=4.0, discount=0.9, gae_lambda=0.5), expected
    )


@pytest.mark.parametrize(("is_terminal", "last_return"), [(False, 2 + 0.5 * 8), (True, 2)])
def test_only_truncated_rollout_is_bootstrapped_from_final_observation(is_terminal, last_return, monkeypatch):
    """Two steps visit the states 0, 1 and 2, whose values are set to 4, 6 and 8."""
    weights = torch.tensor([0, 0, 0, 0, 4, 6, 8.0]).double()  # Four time features precede the one-hot state.
    monkeypatch.setattr("tasksuite.rl.advantages.fit_leave_one_out", lambda *args: (weights, NormalEquations()))
    states = torch.tensor([[0, 1]])
    done = torch.tensor([[False, True]])
    evidence = ts.Evidence(
        x=states,
        y=states,
        reward=torch.tensor([[1.0, 2.0]]),
        done=done,
        mask=torch.ones_like(done),
        ways=done[:, :0],
        terminal=done & is_terminal,
        after=states + 1,
        unlabelled=torch.zeros_like(done),
        descriptions=states[:, :0],
    )
    advantages, _ = compute_rollout_advantages(evidence, 1, Discrete(3), NormalEquations(), 0.5, 1.0)
    assert_close(advantages, torch.tensor([[1 + 0.5 * last_return - 4, last_return - 6.0]]))


@pytest.fixture
def states():
    return torch.randint(3, (2, 5, 400), generator=torch.Generator().manual_seed(0))


def create_task_specific_targets(states):
    return torch.stack([states[0] * 2.0, 5.0 - states[1]])


def fit_baseline(states, targets):
    return compute_linear_baseline(states, targets, torch.ones_like(states, dtype=torch.bool), Discrete(3))


def test_baseline_fits_each_task_separately(states):
    targets = create_task_specific_targets(states)
    assert_close(fit_baseline(states, targets), targets, atol=0.02, rtol=0)


def test_baseline_of_rollout_is_independent_of_its_targets(states):
    targets = create_task_specific_targets(states)
    expected = fit_baseline(states, targets)[:, :, 0]
    targets[:, :, 0] = 1000.0
    assert_close(fit_baseline(states, targets)[:, :, 0], expected)


def test_evidence_distinguishes_termination_and_has_final_observation():
    family = ts.family("navigation", horizon=4, shots=1, reach=0.8)
    task_stream, _ = family.streams("test", range(40))
    goals = torch.as_tensor(family.goals("test", task_stream)).float()
    transcript = ts.play(ts.learner("oracle", family), family.episodes("test", range(40)))
    assert transcript.adaptation_round_count == 4
    adaptation_evidence = concatenate_items([round_.support for round_ in transcript.rounds[:5]])
    assert adaptation_evidence.done.sum(1).eq(1).all()
    final_positions = adaptation_evidence.after[adaptation_evidence.done]
    assert_close(final_positions, goals.clamp(-0.4, 0.4), atol=0.01, rtol=0)
    assert torch.equal(adaptation_evidence.terminal.any(1), (final_positions - goals).norm(dim=1) < 0.01)
    assert 0 < adaptation_evidence.terminal.sum() < 40
    assert not transcript.rounds[4].query.x.any()
