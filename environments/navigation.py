"""2-D navigation of a point to a hidden goal (Finn et al. 2017)."""

from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from tasksuite.core.errors import UsageError
from tasksuite.core.rng import Stream
from tasksuite.environments.canvas import AGENT_COLOR, GRAY, LIGHT_GRAY, TASK_COLOR, Canvas
from tasksuite.environments.simulator import Array, Simulator, SimulatorFamily
from tasksuite.options import Count, Natural, NonNegative, Positive
from tasksuite.rl.trial import ExpertPolicy

MAX_STEP_SIZE = 0.1
GOAL_RADIUS = 0.01
DEFAULT_HALF_WIDTH = 0.5  # Of the square from which goals are sampled.


class NavigationSimulator(Simulator, supports_torch=True):
    """A point that starts at the origin and moves by at most 0.1 along each axis per step.

    The reward is minus the distance to the goal, and a rollout terminates within 0.01 of the goal.

    Departure: the paper's text specifies the squared distance, but its figures match the unsquared one.

    Args:
        num_envs: The number of sub-environments.
        horizon: The maximum number of steps in a rollout.
        render_mode: None or "rgb_array".
    """

    task_description = "the goal's two coordinates"

    def __init__(self, num_envs: int, horizon: int = 100, render_mode: str | None = None) -> None:
        action_space = Box(-MAX_STEP_SIZE, MAX_STEP_SIZE, (2,))
        super().__init__(num_envs, Box(-np.inf, np.inf, (2,)), action_space, horizon, render_mode)

    def sample_tasks(self, stream: Stream) -> Array:
        return stream.each(2).uniform(-DEFAULT_HALF_WIDTH, DEFAULT_HALF_WIDTH).numpy()

    def create_initial_state(self, noise: Array) -> Array:
        return self.xp.zeros_like(self.tasks[: len(noise)])

    def compute_transition(self, actions: Array, noise: Array) -> tuple[Array, Array, Array]:
        state = self.state + actions.clip(-MAX_STEP_SIZE, MAX_STEP_SIZE)
        distance = self.xp.hypot(*(state - self.tasks).T)
        return state, -distance, distance < GOAL_RADIUS

    def render_frame(self, env_index: int) -> Array:
        position = self.state[env_index]
        goal = self.tasks[env_index]
        zoom_out_factor = max(1, np.ceil(np.abs([position, goal]).max() / DEFAULT_HALF_WIDTH))
        half_width = 1.1 * DEFAULT_HALF_WIDTH * zoom_out_factor
        title = f"{np.hypot(*(position - goal)):.2f} from the goal"
        canvas = Canvas(title, (-half_width, -half_width), (half_width, half_width))
        default_corner = np.full(2, DEFAULT_HALF_WIDTH)
        canvas.draw_rectangle(-default_corner, default_corner, LIGHT_GRAY)
        for axis_end in half_width * np.eye(2):
            canvas.draw_line(-axis_end, axis_end, 1, GRAY)
        canvas.draw_circle(goal, 8, TASK_COLOR)
        canvas.draw_circle(position, 5, AGENT_COLOR)
        return canvas.to_array()


@dataclass(frozen=True)
class Navigation(SimulatorFamily):
    """2-D navigation to a hidden goal: shots are adaptation rollouts (Finn et al. 2017)."""

    shots: Natural = 20
    updates: Natural = 1
    horizon: Count = 100
    """The maximum number of steps in a rollout."""
    reach: Positive = DEFAULT_HALF_WIDTH
    """The half-width of the square, centered on the origin, from which goals are sampled uniformly."""
    beyond: NonNegative = 0.0
    """The half-width of an inner square that contains no goals. `beyond=0.5` with `reach=1` gives only goals outside
    the default range."""

    def __post_init__(self) -> None:
        if self.beyond > self.reach:
            raise UsageError(f"family.beyond ({self.beyond}) must be at most family.reach ({self.reach}).")

    def create_simulator(self, num_envs: int) -> NavigationSimulator:
        return NavigationSimulator(num_envs, self.horizon)

    def sample_tasks(self, split: str, stream: Stream) -> Array:
        # A radial map from the unit square to the region between two squares, which keeps the density uniform.
        unit_goals = super().sample_tasks(split, stream) / DEFAULT_HALF_WIDTH
        max_norms = np.abs(unit_goals).max(1, keepdims=True)
        return unit_goals / max_norms * np.sqrt(self.beyond**2 + max_norms**2 * (self.reach**2 - self.beyond**2))

    def goals(self, split: str, task: Stream) -> Array:
        """Return each task's goal position, of shape `task 2`."""
        return self.sample_tasks(split, task)

    def expert(self, split: str, task: Stream) -> ExpertPolicy:
        """Return the policy that moves towards the goal at the maximum step size along each axis."""
        goals = self.sample_tasks(split, task)[:, None]
        return lambda observations, step: (goals - observations).clip(-MAX_STEP_SIZE, MAX_STEP_SIZE)
