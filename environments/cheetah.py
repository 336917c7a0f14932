"""Gymnasium's half-cheetah with a hidden target direction or velocity. MuJoCo is imported at the first step."""

from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from typing import Any, Literal, get_args
from xml.etree import ElementTree

import numpy as np
import torch
from gymnasium.spaces import Box

from tasksuite.core.errors import UsageError, require_extra
from tasksuite.core.rng import Stream
from tasksuite.environments.canvas import AGENT_COLOR, GRAY, LIGHT_GRAY, TASK_COLOR, Canvas
from tasksuite.environments.simulator import Array, Simulator, SimulatorFamily
from tasksuite.options import Count, Natural, NonNegative
from tasksuite.rl.interface import Interface

GoalKind = Literal["direction", "velocity"]
JOINT_COUNT = 9
ACTUATOR_COUNT = 6
FRAME_SKIP = 5
RESET_NOISE_SCALE = 0.1
CONTROL_COST_WEIGHT = 0.05
DEFAULT_MIN_VELOCITY = 0.0
DEFAULT_MAX_VELOCITY = 2.0
DEFAULT_HORIZON = 200


def _require_mujoco() -> None:
    require_extra("mujoco", "mujoco", "The cheetah")


def _create_spaces() -> tuple[Box, Box]:
    """Return the observation space and the action space."""
    return Box(-np.inf, np.inf, (2 * JOINT_COUNT - 1,)), Box(-1, 1, (ACTUATOR_COUNT,))


@cache
def _load_model() -> Any:
    import mujoco

    root = ElementTree.fromstring((files("gymnasium") / "envs/mujoco/assets/half_cheetah.xml").read_text())
    # MuJoCo warns about this attribute in a log file in the working directory, so it is applied through the API.
    total_masses = [element.attrib.pop("settotalmass") for element in root.iterfind("compiler[@settotalmass]")]
    model = mujoco.MjModel.from_xml_string(ElementTree.tostring(root, "unicode"))
    for total_mass in total_masses:
        mujoco.mj_setTotalmass(model, float(total_mass))
        mujoco.mj_setConst(model, mujoco.MjData(model))
    return model


class CheetahSimulator(Simulator):
    """The model, frame skip, initial states and observations of `HalfCheetah-v5`, with the rewards of Finn et al. 2017.

    The state is the joint positions followed by the joint velocities. The constraint solver is not warm-started, so a
    step depends only on that state. Gymnasium's is warm-started, and agrees to within the solver's tolerance.

    Args:
        num_envs: The number of sub-environments.
        goal: With "direction", the reward is the velocity in the task's direction. With "velocity", it is minus the
            absolute difference from the task's velocity. Both subtract 0.05 times the squared norm of the action.
        horizon: The maximum number of steps in a rollout.
        render_mode: None or "rgb_array".
    """

    task_description = "a direction of 1 or -1 for goal='direction', or a target velocity for goal='velocity'"
    reset_noise_size = 2 * JOINT_COUNT
    render_fps = 20

    def __init__(
        self,
        num_envs: int,
        goal: GoalKind = "direction",
        horizon: int = DEFAULT_HORIZON,
        render_mode: str | None = None,
    ) -> None:
        _require_mujoco()
        if goal not in get_args(GoalKind):
            raise ValueError(f"goal must be 'direction' or 'velocity'; got {goal!r}.")
        super().__init__(num_envs, *_create_spaces(), horizon, render_mode)
        self.goal = goal

    @cached_property
    def _thread_data(self) -> list[Any]:
        """One `MjData` per thread of `mujoco.rollout`."""
        import mujoco

        return [mujoco.MjData(_load_model()) for _ in range(min(torch.get_num_threads(), self.num_envs))]

    def sample_tasks(
        self, stream: Stream, min_velocity: float = DEFAULT_MIN_VELOCITY, max_velocity: float = DEFAULT_MAX_VELOCITY
    ) -> Array:
        """Sample one goal per key of `stream`, of shape `task`: a direction, or a uniform velocity in the bounds."""
        if self.goal == "velocity":
            return stream.uniform(min_velocity, max_velocity).numpy()
        return (2.0 * stream.below(2).double() - 1).numpy()

    def is_valid_task_batch(self, tasks: Array) -> bool:
        return self.goal == "velocity" or bool((np.abs(tasks) == 1).all())

    def create_initial_state(self, noise: Array) -> Array:
        positions = 2 * noise[:, :JOINT_COUNT] - 1  # The model's reference position is 0 for every joint.
        velocities = self.to_standard_normal(noise[:, JOINT_COUNT:])
        return RESET_NOISE_SCALE * np.hstack([positions, velocities])

    def compute_transition(self, actions: Array, noise: Array) -> tuple[Array, Array, bool]:
        from mujoco.rollout import rollout

        model = _load_model()
        actions = actions.astype(float)
        full_state = np.hstack([np.zeros((self.num_envs, 1)), self.state])  # MuJoCo's state begins with the time.
        trajectory, _ = rollout(model, self._thread_data, full_state, actions[:, None].repeat(FRAME_SKIP, 1))
        state = trajectory[:, -1, 1:]
        velocity = (state[:, 0] - self.state[:, 0]) / (FRAME_SKIP * model.opt.timestep)
        goal_reward = -np.abs(velocity - self.tasks) if self.goal == "velocity" else velocity * self.tasks
        return state, goal_reward - CONTROL_COST_WEIGHT * (actions**2).sum(1), False

    def get_observations(self, state: Array) -> Array:
        """Return `state` without its first component, the horizontal position, which `HalfCheetah-v5` also omits."""
        return super().get_observations(state[:, 1:])

    def _format_goal(self, task: float) -> str:
        if self.goal == "velocity":
            return f"{task:.2f} m/s"
        return "forwards" if task > 0 else "backwards"

    def render_frame(self, env_index: int) -> Array:
        import mujoco

        model = _load_model()
        data = self._thread_data[0]
        data.qpos = self.state[env_index, :JOINT_COUNT]
        mujoco.mj_kinematics(model, data)

        task = self.tasks[env_index]
        x = self.state[env_index, 0]
        title = f"goal {self._format_goal(task)}   speed {self.state[env_index, JOINT_COUNT]:.2f} m/s"
        canvas = Canvas(title, (x - 1.3, -0.3), (x + 1.3, 1.4))
        canvas.draw_rectangle((x - 2, 0), (x + 2, -1), LIGHT_GRAY)
        for tick in range(round(x) - 2, round(x) + 3):
            canvas.draw_line((tick, -0.01), (tick, -0.08), 2, GRAY)
            canvas.draw_text((tick, -0.18), f"{tick} m")
        canvas.draw_arrow((x, 1.3), (x + np.clip(task / 2, -1.2, 1.2), 1.3), TASK_COLOR)
        for geom_index in range(1, model.ngeom):  # Geom 0 is the floor. The others are capsules along their z axes.
            radius, half_length, _ = model.geom_size[geom_index]
            center = data.geom_xpos[geom_index, ::2]
            half_axis = half_length * data.geom_xmat[geom_index, 2::6]
            canvas.draw_line(center - half_axis, center + half_axis, 2 * radius * canvas.scale[0], AGENT_COLOR)
        return canvas.to_array()


@dataclass(frozen=True)
class Cheetah(SimulatorFamily):
    """MuJoCo's half-cheetah with a hidden target direction or velocity (Finn et al. 2017).

    Departure: the paper uses rllab's model and this uses Gymnasium's, so returns need not match the published ones.
    """

    shots: Natural = 4
    updates: Natural = 1
    goal: GoalKind = "direction"
    """The hidden goal: `direction` rewards velocity forwards or backwards, and `velocity` penalizes the absolute
    difference from a target velocity. Both subtract 0.05 times the squared norm of the action."""
    slowest: NonNegative = DEFAULT_MIN_VELOCITY
    """The minimum target velocity, in metres per second. It requires `goal=velocity`."""
    fastest: NonNegative = DEFAULT_MAX_VELOCITY
    """The maximum target velocity, in metres per second. It requires `goal=velocity`."""
    horizon: Count = DEFAULT_HORIZON
    """The maximum number of steps in a rollout."""

    def __post_init__(self) -> None:
        if self.slowest > self.fastest:
            raise UsageError(f"family.slowest ({self.slowest}) must be at most family.fastest ({self.fastest}).")
        if self.goal == "direction" and (self.slowest, self.fastest) != (DEFAULT_MIN_VELOCITY, DEFAULT_MAX_VELOCITY):
            raise UsageError(
                f"family.slowest={self.slowest} and family.fastest={self.fastest} have no effect with "
                "family.goal=direction. Set family.goal=velocity."
            )

    # `interface` and `longest` construct no simulator, so that the spec is available without MuJoCo.
    @cached_property
    def interface(self) -> Interface:
        return Interface(*_create_spaces())

    @cached_property
    def longest(self) -> int:
        """Return `horizon`, the maximum number of steps in a rollout."""
        return self.horizon

    def validate_split(self, split: str) -> dict[str, int]:
        _require_mujoco()
        return super().validate_split(split)

    def notes(self, split: str) -> tuple[str, ...]:
        """Return the warnings for `split`."""
        if self.goal == "velocity":
            return ()
        return ("With family.goal=direction every split has the same two tasks; only the initial states differ.",)

    def create_simulator(self, num_envs: int) -> CheetahSimulator:
        return CheetahSimulator(num_envs, self.goal, self.horizon)

    def sample_tasks(self, split: str, stream: Stream) -> Array:
        return self.create_simulator(1).sample_tasks(stream, self.slowest, self.fastest)
