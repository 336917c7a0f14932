import numpy as np
import pytest
import torch
from scipy import stats

import tasksuite as ts


def simulate_psrl(task_count, state_count, action_count, horizon, rollout_count):
    """Return the mean return of PSRL with the true prior, from an independent NumPy implementation."""
    rng = np.random.default_rng(0)
    tasks = np.arange(task_count)
    true_rewards = rng.normal(1, 1, (task_count, state_count, action_count))
    true_transitions = rng.dirichlet(np.ones(state_count), true_rewards.shape)
    transition_counts = np.ones_like(true_transitions)
    reward_sums = np.ones_like(true_rewards)
    visit_counts = np.ones_like(true_rewards)
    returns = np.zeros(task_count)
    for _ in range(rollout_count):
        transitions = rng.gamma(transition_counts)
        transitions /= transitions.sum(-1, keepdims=True)
        rewards = rng.normal(reward_sums / visit_counts, visit_counts**-0.5)
        q_values = [rewards]  # by the number of remaining steps
        for _ in range(horizon - 1):
            q_values.append(rewards + (transitions * q_values[-1].max(-1)[:, None, None]).sum(-1))
        states = np.zeros_like(tasks)
        for step_q_values in reversed(q_values):
            pairs = (tasks, states, step_q_values[tasks, states].argmax(-1))
            states = (true_transitions[pairs].cumsum(-1) > rng.random((task_count, 1))).argmax(-1)
            transition_counts[(*pairs, states)] += 1
            visit_counts[pairs] += 1
            reward_sums[pairs] += rng.normal(true_rewards[pairs])
            returns += true_rewards[pairs]
    return returns.mean()


@pytest.mark.slow
def test_return_matches_numpy_simulation():
    expected = simulate_psrl(task_count=10_000, state_count=3, action_count=2, horizon=4, rollout_count=6)
    family = ts.family("tabular-mdp", states=3, actions=2, horizon=4, shots=6)
    row = ts.evaluate("psrl", family, episodes=10_000, options={"learner.prior_mean": 1})[0]
    assert row.mean == pytest.approx(expected, abs=2 * row.ci95)


def test_parallel_rollouts_sample_independently_and_keep_their_samples(create_evidence, select_actions):
    learner = ts.learner("psrl", ts.family("tabular-mdp", states=1, actions=2, horizon=3))
    finished_round = create_evidence(20_000, [0, 0], [2, 2])
    actions = select_actions(learner, finished_round, rollout_count=2)
    probability = stats.norm.cdf(4 / 3 / np.sqrt(1 / 3 + 1))
    assert (actions == 0).float().mean().item() == pytest.approx(probability, abs=0.01)
    assert (actions == 0).all(1).float().mean().item() == pytest.approx(probability**2, abs=0.01)
    unfinished_round = create_evidence(20_000, [1, 1], [9, 9], done=False)
    assert torch.equal(select_actions(learner, finished_round, unfinished_round, rollout_count=2), actions)


def test_policy_forgoes_reward_to_reach_better_state(create_evidence, select_actions):
    learner = ts.learner("psrl", ts.family("tabular-mdp", states=2, actions=2, horizon=2))
    evidence = create_evidence(
        100, [0, 1, 0, 1] * 50, [1, 0, 9, 9] * 50, states=[0, 0, 1, 1] * 50, next_states=[0, 1, 0, 0] * 50
    )
    assert (select_actions(learner, evidence) == 1).all()


def test_tasks_may_end_rollouts_in_different_rounds(create_evidence, select_actions):
    learner = ts.learner("psrl", ts.family("tabular-mdp", states=1, actions=5, horizon=3))
    first, second, third = (create_evidence(400, [action], [3], done=action == 2) for action in range(3))
    ends_early = torch.arange(400)[:, None] >= 200

    actions = select_actions(learner, first._replace(done=ends_early), second._replace(mask=~ends_early), third)

    assert torch.equal(actions[:200], select_actions(learner, first, second, third)[:200])
    assert torch.equal(actions[200:], select_actions(learner, create_evidence(400, [0], [3]), third)[200:])


@pytest.mark.slow
def test_psrl_passes_checks_with_parallel_rollouts():
    family = ts.family("tabular-mdp", states=3, horizon=2, shots=3, updates=1, queries=2)
    assert ts.check_learner("psrl", on=[family], options={"samples": 2})
