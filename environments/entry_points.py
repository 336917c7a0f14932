"""The entry points through which `gymnasium.make` and `gymnasium.make_vec` construct a simulator."""

from pkgutil import resolve_name
from typing import Any

import gymnasium
import numpy as np

from tasksuite.environments.simulator import Simulator


def create_vector_env(simulator: str, num_envs: int, **options: Any) -> Simulator:
    """Construct a simulator from a reference to its class.

    Args:
        simulator: The class, as `module:Class`.
        num_envs: The number of sub-environments.
        **options: Keyword arguments for the class.

    Returns:
        The simulator, which needs a `reset` before its first `step`.
    """
    return resolve_name(simulator)(num_envs, **options)


class SingleEnv(gymnasium.Env[Any, Any]):
    """A `gymnasium.Env` view of a simulator with one sub-environment.

    `reset(options={"task": task})` sets the task, which persists through all later resets.

    Args:
        simulator: The simulator's class, as `module:Class`.
        **options: Keyword arguments for that class.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, simulator: str, **options: Any) -> None:
        self.simulator = create_vector_env(simulator, 1, **options)
        self.render_mode = self.simulator.render_mode
        self.metadata = self.metadata | {"render_fps": self.simulator.render_fps}
        self.observation_space = self.simulator.single_observation_space
        self.action_space = self.simulator.single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        seeds = None if seed is None else [seed]
        vector_options = {"task": [options["task"]]} if options and "task" in options else None
        observations, _ = self.simulator.reset(seed=seeds, options=vector_options)
        return observations[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        simulator = self.simulator
        rewards, terminated, truncated = simulator.step_without_autoreset(np.array([action]))
        observations = simulator.get_observations(simulator.state)
        info = {name: values.item() for name, values in simulator.step_info.items()}
        return observations[0], rewards.item(), terminated.item(), truncated.item(), info

    def render(self) -> Any:
        return self.simulator.render_frame(0) if self.render_mode else None
