"""Random tabular Markov decision processes (Duan et al. 2016)."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from gymnasium.spaces import Discrete
from pydantic import Field

from tasksuite.core.rng import Stream
from tasksuite.environments.canvas import ACTION_COLOR, AGENT_COLOR, TASK_COLOR, Canvas, interpolate_from_white
from tasksuite.environments.simulator import Array, Simulator, SimulatorFamily
from tasksuite.options import Count, Positive
from tasksuite.protocol import Indices, Spec
from tasksuite.protocol.priors import MdpPrior, compute_optimal_q_values
from tasksuite.rl.trial import ExpertPolicy

_MAX_TRANSITION_ENTRIES = 2**23  # In all sub-environments of one evaluation batch.
_MAX_LABELLED_CELLS = 10  # Along each axis of a frame. With more, the printed rewards would overlap.


class TabularMdpSimulator(Simulator, supports_torch=True):
    """Tabular MDPs whose rollouts start in state 0.

    Each state-action pair has a mean reward from Normal(1, 1), unit-variance reward noise, and transition
    probabilities from a flat Dirichlet. A task has shape `state action (1 + next_state)`: the mean reward, followed by
    the transition probabilities.

    Args:
        num_envs: The number of sub-environments.
        states: The number of states.
        actions: The number of actions.
        horizon: The number of steps in a rollout.
        render_mode: None or "rgb_array".
    """

    task_description = "for each state and action, the mean reward and then the probability of each next state"
    step_noise_size = 2

    def __init__(
        self, num_envs: int, states: int = 10, actions: int = 5, horizon: int = 10, render_mode: str | None = None
    ) -> None:
        super().__init__(num_envs, Discrete(states), Discrete(actions), horizon, render_mode)
        self.state_count = states
        self.action_count = actions

    def sample_tasks(self, stream: Stream) -> Array:
        pair_stream = stream.each(self.state_count).each(self.action_count)
        mean_rewards = 1 + pair_stream.normal()[..., None]
        exponentials = -pair_stream.each(self.state_count).uniform().log()  # Normalized, they are Dirichlet(1).
        return torch.cat([mean_rewards, exponentials / exponentials.sum(-1, keepdim=True)], -1).numpy()

    def is_valid_task_batch(self, tasks: Array) -> bool:
        probabilities = tasks[..., 1:]
        return bool((probabilities >= 0).all() and np.allclose(probabilities.sum(-1), 1))

    def create_initial_state(self, noise: Array) -> Array:
        """Return state 0 for each row of `noise`, with the array type and the device of `env_indices`."""
        return self.env_indices[: len(noise)] * 0

    def compute_transition(self, actions: Array, noise: Array) -> tuple[Array, Array, bool]:
        pair_parameters = self.tasks[self.env_indices, self.state, actions]
        next_state = (pair_parameters[:, 1:-1].cumsum(1) < noise[0, :, None]).sum(1)  # Inverse CDF sampling.
        rewards = pair_parameters[:, 0] + self.to_standard_normal(noise[1])
        return next_state, rewards, False

    def render_frame(self, env_index: int) -> Array:
        mean_rewards = self.tasks[env_index, :, :, 0]
        max_magnitude = np.abs(mean_rewards).max() or 1
        state = self.state[env_index]
        marker_height = self.action_count / 12
        title = f"mean rewards; now in state {state}"
        canvas = Canvas(title, (0, -marker_height), (self.state_count, self.action_count), equal_aspect=False)
        for (column, row), mean in np.ndenumerate(mean_rewards):
            color = interpolate_from_white(TASK_COLOR if mean > 0 else ACTION_COLOR, abs(mean) / max_magnitude)
            canvas.draw_rectangle((column + 0.03, row + 0.03), (column + 0.97, row + 0.97), color)
            if max(mean_rewards.shape) <= _MAX_LABELLED_CELLS:
                canvas.draw_text((column + 0.5, row + 0.5), f"{mean:.1f}")
        canvas.draw_rectangle((state, -marker_height), (state + 1, -marker_height / 4), AGENT_COLOR)
        return canvas.to_array()


@dataclass(frozen=True)
class TabularMdp(SimulatorFamily):
    """Random MDPs of 10 states and 5 actions: shots are rollouts of 10 steps (Duan et al. 2016)."""

    states: Annotated[int, Field(ge=1, le=200)] = 10
    """The number of states, at most 200."""
    actions: Annotated[int, Field(ge=1, le=50)] = 5
    """The number of actions, at most 50."""
    horizon: Count = 10
    """The number of steps in a rollout."""
    spread: Positive = 1.0
    """The standard deviation of the mean rewards, which are normal with mean 1."""

    @property
    def spec(self) -> Spec:
        return replace(super().spec, prior=MdpPrior(self.horizon))

    @property
    def max_batch_size(self) -> int:
        entries_per_task = self.states**2 * self.actions * max(batch.rollout_count for batch in self.batches)
        return max(1, min(super().max_batch_size, _MAX_TRANSITION_ENTRIES // entries_per_task))

    def create_simulator(self, num_envs: int) -> TabularMdpSimulator:
        return TabularMdpSimulator(num_envs, self.states, self.actions, self.horizon)

    def sample_tasks(self, split: str, stream: Stream) -> Array:
        """Sample MDPs, and scale the deviations of their mean rewards from 1 by `spread`."""
        tasks = super().sample_tasks(split, stream)
        tasks[..., 0] = 1 + self.spread * (tasks[..., 0] - 1)
        return tasks

    def _compute_q_values(self, split: str, stream: Stream) -> torch.Tensor:
        """Return the optimal action values, of shape `task step state action`."""
        tasks = torch.from_numpy(self.sample_tasks(split, stream))
        return compute_optimal_q_values(tasks[..., 0], tasks[..., 1:], self.horizon)

    def expert(self, split: str, task: Stream) -> ExpertPolicy:
        """Return the optimal finite-horizon policy."""
        optimal_actions = self._compute_q_values(split, task).argmax(-1).numpy()
        return lambda observations, step: np.take_along_axis(optimal_actions[:, step], observations, 1)

    def ceiling(self, split: str, indices: Indices) -> torch.Tensor:
        """Return the expected return of the optimal policy, of shape `task`."""
        task_stream, _ = self.streams(split, indices)
        initial_values = [
            self._compute_q_values(split, Stream(keys))[:, 0, 0].amax(-1)
            for keys in task_stream.keys.split(self.max_batch_size)
        ]
        return self.summed_rollout_count * torch.cat(initial_values)
