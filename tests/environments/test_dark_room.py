import gymnasium
import numpy as np
import pytest

import tasksuite as ts

ENV_ID = "tasksuite.environments:tasksuite/DarkRoom-v0"


@pytest.mark.slow
def test_ceiling_matches_shortest_path_for_every_goal():
    family = ts.family("dark-room", shots=1)
    returns_by_goal = {}
    for split in family.splits:
        goals = family.get_episode_tasks(split, range(1000))
        returns_by_goal |= zip(map(tuple, goals), family.ceiling(split, range(1000)).tolist(), strict=True)
    assert returns_by_goal == {(x, y): 21 - max(1, abs(x - 4) + abs(y - 4)) for x, y in np.ndindex(9, 9)}
    assert np.mean(list(returns_by_goal.values())) == pytest.approx(16.54, abs=0.005)


@pytest.fixture
def step_results():
    """The results of walking onto a goal at the right edge, into the edge, staying, and leaving upwards."""
    env = gymnasium.make(ENV_ID, side=5)
    observation, _ = env.reset(seed=0, options={"task": [4, 2]})
    assert observation.tolist() == [2, 2]
    return [env.step(action) for action in (1, 1, 1, 0, 3)]


def test_position_is_clipped_to_grid(step_results):
    assert [result[0].tolist() for result in step_results] == [[3, 2], [4, 2], [4, 2], [4, 2], [4, 3]]


def test_goal_gives_reward_without_terminating(step_results):
    assert [result[1:3] for result in step_results] == [(reward, False) for reward in (0, 1, 1, 1, 0)]


def test_boolean_actions_are_integers_not_a_mask():
    envs = gymnasium.make_vec(ENV_ID, 5)
    envs.reset(seed=0)
    assert envs.step(np.arange(5) < 1)[0].tolist() == [[5, 4]] + [[4, 4]] * 4


def test_goal_outside_grid_is_rejected():
    with pytest.raises(ValueError, match="column and row"):
        gymnasium.make(ENV_ID).reset(options={"task": [9, 0]})
