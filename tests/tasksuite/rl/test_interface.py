import numpy as np
from gymnasium import spaces

from tasksuite.rl.interface import Interface


def test_actions_map_into_box_with_two_one_or_no_bounds():
    max_float = np.finfo(np.float32).max
    low = np.float32([0, 2, -np.inf, -np.inf, -max_float])
    high = np.float32([10, np.inf, -3, np.inf, max_float])
    interface = Interface(spaces.Discrete(1), spaces.Box(low, high))
    env_actions = interface.to_env_actions(np.float32([[-1] * 5, [1] * 5]))
    assert env_actions.tolist() == [[0, 2, -5, -1, -1], [10, 4, -3, 1, 1]]
