"""Dark Room: a grid world whose goal cell is not observed (Laskin et al. 2023)."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from pydantic import Field
from torch import Tensor

from tasksuite.core.rng import Stream
from tasksuite.environments.canvas import AGENT_COLOR, LIGHT_GRAY, TASK_COLOR, WHITE, Canvas
from tasksuite.environments.simulator import Array, Simulator, SimulatorFamily
from tasksuite.options import Count
from tasksuite.protocol import Indices
from tasksuite.rl.trial import ExpertPolicy

ACTION_OFFSETS = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])  # stay, right, left, up, down


class DarkRoomSimulator(Simulator, supports_torch=True):
    """A square grid on which the agent starts at the center and observes only its own position.

    Actions 0 to 4 stay, or move right, left, up or down. Every step that ends on the goal has reward 1.

    Args:
        num_envs: The number of sub-environments.
        side: The number of cells along each side of the grid.
        horizon: The number of steps in a rollout.
        render_mode: None or "rgb_array".
    """

    task_description = "the goal's column and row"

    def __init__(self, num_envs: int, side: int = 9, horizon: int = 20, render_mode: str | None = None) -> None:
        super().__init__(num_envs, Box(0, side - 1, (2,)), Discrete(len(ACTION_OFFSETS)), horizon, render_mode)
        self.side = side
        self._action_offsets = ACTION_OFFSETS  # An attribute, so that `to` moves it to the device.

    def sample_tasks(self, stream: Stream) -> Array:
        return stream.each(2).below(self.side).numpy()

    def is_valid_task_batch(self, tasks: Array) -> bool:
        return bool(np.isin(tasks, np.arange(self.side)).all())

    def create_initial_state(self, noise: Array) -> Array:
        return self.xp.full((len(noise), 2), self.side // 2, device=noise.device)

    def compute_transition(self, actions: Array, noise: Array) -> tuple[Array, Array, bool]:
        state = (self.state + self._action_offsets[actions]).clip(0, self.side - 1)
        rewards = self.xp.asarray((state == self.tasks).all(1), dtype=float)
        return state, rewards, False

    def render_frame(self, env_index: int) -> Array:
        low = -0.5
        high = self.side - 0.5
        goal = self.tasks[env_index]
        canvas = Canvas(f"step {self.elapsed_steps[env_index]} of {self.horizon}", (low, low), (high, high))
        marker_radius = max(0.5, 3 / canvas.scale[0])  # At least 3 pixels, since a large grid's cells are too small.
        canvas.draw_rectangle((low, low), (high, high), LIGHT_GRAY)
        canvas.draw_rectangle(goal - marker_radius, goal + marker_radius, TASK_COLOR)
        if marker_radius == 0.5:
            for edge in np.arange(low + 1, high):
                canvas.draw_line((edge, low), (edge, high), 1, WHITE)
                canvas.draw_line((low, edge), (high, edge), 1, WHITE)
        canvas.draw_circle(self.state[env_index], 0.7 * marker_radius * canvas.scale[0], AGENT_COLOR)
        return canvas.to_array()


@dataclass(frozen=True)
class DarkRoom(SimulatorFamily):
    """An unobserved goal on a 9 x 9 grid: shots are rollouts of 20 steps (Laskin et al. 2023).

    `val` and `test` each have a fixed tenth of the cells as goals, and `train` has the rest.
    """

    side: Annotated[int, Field(ge=4, le=1000)] = 9
    """The number of cells along each side of the square grid."""
    horizon: Count = 20
    """The number of steps in a rollout."""

    def create_simulator(self, num_envs: int) -> DarkRoomSimulator:
        return DarkRoomSimulator(num_envs, self.side, self.horizon)

    def _list_goal_cells(self, split: str) -> Array:
        """Return the column and the row of every goal of `split`, of shape `goal 2`."""
        cell_count = self.side**2
        test_size = cell_count // 10
        shuffled_cells = Stream.of("goals", 0).each(cell_count).order()
        test_cells, val_cells, train_cells = shuffled_cells.tensor_split([test_size, 2 * test_size])
        cells = {"train": train_cells, "val": val_cells, "test": test_cells}[split]
        return torch.stack(torch.unravel_index(cells, (self.side, self.side)), 1).numpy()

    def sample_tasks(self, split: str, stream: Stream) -> Array:
        goals = self._list_goal_cells(split)
        return goals[stream.below(len(goals)).numpy()]

    def get_sampling_units(self, split: str, indices: Indices) -> Tensor:
        """Return the flat index of each episode's goal cell, of shape `episode`."""
        goals = torch.from_numpy(self.get_episode_tasks(split, indices))
        return goals[:, 0] * self.side + goals[:, 1]

    def goals(self, split: str, task: Stream) -> Array:
        """Return each task's goal position, of shape `task 2`."""
        return self.sample_tasks(split, task)

    def expert(self, split: str, task: Stream) -> ExpertPolicy:
        """Return the policy that follows a shortest path to the goal, and stays there."""
        goals = self.sample_tasks(split, task)[:, None, None]

        def select_actions(observations: Array, step: int) -> Array:
            next_positions = observations[:, :, None] + ACTION_OFFSETS
            return np.abs(next_positions - goals).sum(-1).argmin(-1)

        return select_actions
