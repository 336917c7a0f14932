import numpy as np
import pytest
import torch

import tasksuite as ts

HEURISTIC_POLICIES = ["greedy", "ucb", "gittins", "thompson"]


@pytest.mark.slow
@pytest.mark.parametrize("name", HEURISTIC_POLICIES)
def test_policy_passes_checks_on_gaussian_and_correlated_arms(name):
    assert ts.check_learner(name, on=[ts.family("bandit", kind=kind) for kind in ("gaussian", "correlated")])


@pytest.mark.parametrize("name", [*HEURISTIC_POLICIES, "optimal"])
def test_untried_arms_are_selected_uniformly(name, create_evidence, select_actions):
    arms = select_actions(ts.learner(name, ts.family("bandit")), create_evidence(10_000, [], [], ways=5))
    assert (arms.flatten().bincount() / 10_000).tolist() == pytest.approx([0.2] * 5, abs=0.015)


@pytest.mark.parametrize("name", [*HEURISTIC_POLICIES, "optimal"])
def test_padding_rounds_do_not_change_actions(name, create_evidence, select_actions):
    learner = ts.learner(name, ts.family("bandit"))
    evidence = create_evidence(200, [0], [0], ways=5)
    padding = create_evidence(200, [99], [torch.nan], ways=5)._replace(mask=~evidence.mask)
    assert torch.equal(select_actions(learner, padding, evidence, padding), select_actions(learner, evidence))


def test_greedy_prefers_pulled_arm_in_tie(create_evidence, select_actions):
    learner = ts.learner("greedy", ts.family("bandit"))
    assert (select_actions(learner, create_evidence(100, [3, 3], [1, 0], ways=5)) == 3).all()


def test_greedy_abandons_arm_below_prior_mean(create_evidence, select_actions):
    learner = ts.learner("greedy", ts.family("bandit"))
    assert (select_actions(learner, create_evidence(100, [3, 3, 3], [1, 0, 0], ways=5)) != 3).all()


@pytest.mark.parametrize(("offset", "expected_arm"), [(-0.01, 0), (0.01, 1)])
def test_ucb_switches_arm_at_break_even_coefficient(offset, expected_arm, create_evidence, select_actions):
    bonus_difference = np.sqrt(2 * np.log(3) / 2) - np.sqrt(2 * np.log(3) / 4)
    break_even_coefficient = (3 / 4 - 1 / 2) / bonus_difference
    learner = ts.learner("ucb", ts.family("bandit", ways=2), {"c": break_even_coefficient + offset})
    assert select_actions(learner, create_evidence(1, [0, 0], [1, 1], ways=2)).item() == expected_arm


@pytest.mark.slow
def test_exploring_policies_beat_greedy_on_gaussian_arms():
    family = ts.family("bandit", kind="gaussian", ways=10, shots=100)
    greedy_return = ts.evaluate("greedy", family, episodes=500)[0]
    for name in ("ucb", "gittins", "thompson"):
        policy_return = ts.evaluate(name, family, episodes=500)[0]
        assert policy_return.mean - policy_return.ci95 > greedy_return.mean + greedy_return.ci95, name
