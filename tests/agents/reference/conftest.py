import pytest
import torch

import tasksuite as ts


@pytest.fixture
def create_evidence():
    """Return a function that builds one round of transitions, the same in every task. States default to 0."""

    def create_round(task_count, actions, rewards, ways=0, states=0, next_states=0, done=True):
        y = torch.tensor(actions, dtype=torch.int64).expand(task_count, -1)
        mask = torch.ones_like(y, dtype=torch.bool)
        way_mask = torch.ones(task_count, ways, dtype=torch.bool)
        evidence = ts.Evidence.labelled(torch.tensor(states).expand_as(y), y, mask, way_mask)
        return evidence._replace(
            reward=torch.tensor(rewards).float().expand_as(y),
            done=mask & done,
            after=torch.tensor(next_states).expand_as(y),
        )

    return create_round


@pytest.fixture
def select_actions():
    """Return a function that gives a learner's actions in state 0, of shape `task rollout`, after evidence."""

    def select_after_rounds(learner, *rounds, rollout_count=1):
        way_mask = rounds[0].ways
        task_count = len(way_mask)
        state = learner.init(torch.arange(task_count))
        for evidence in rounds:
            state = learner.observe(state, evidence)
        x = torch.zeros(task_count, rollout_count, dtype=torch.int64)
        return learner.predict(state, ts.Query(x, torch.ones_like(x, dtype=torch.bool), way_mask)).point()

    return select_after_rounds
