"""Fast, deterministic construction of Meta-World's Sawyer environments.

This is the only module that imports `metaworld` or uses its private attributes. Compiling a MuJoCo model takes longer
than 300 steps, and a model occupies over 20 MB, so all environments of a skill share one. They must therefore be
stepped from a single thread.
"""

import atexit
import pickle
import warnings
from functools import cache, partial
from typing import Any, NamedTuple

import metaworld
import mujoco
import numpy as np
from metaworld.policies import ENV_POLICY_MAP

from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.environments.canvas import FRAME_HEIGHT, FRAME_WIDTH
from tasksuite.environments.simulator import Array


class SawyerTask(NamedTuple):
    """One Meta-World task: an environment (a skill), with fixed positions of its objects and its goal."""

    skill: str  # Meta-World's environment name, such as "reach-v3".
    position: tuple[float, ...]  # The coordinates of the objects and the goal: Meta-World's `rand_vec`.


class _ModelPositions(NamedTuple):
    """The only arrays of a MuJoCo model that Meta-World modifies between tasks."""

    body_positions: Array
    site_positions: Array

    @staticmethod
    def from_model(model: Any) -> _ModelPositions:
        return _ModelPositions(model.body_pos.copy(), model.site_pos.copy())

    def write_to_model(self, model: Any) -> None:
        model.body_pos = self.body_positions
        model.site_pos = self.site_positions


def list_skills(benchmark: str, ml1_skill: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """List the skills (environment names) of a benchmark, in Meta-World's order.

    Args:
        benchmark: "ML1", "ML10" or "ML45".
        ml1_skill: The single skill of ML1. The other benchmarks ignore it.

    Returns:
        The training skills and the test skills.

    Raises:
        UsageError: If `benchmark` is "ML1" and `ml1_skill` does not exist.
    """
    if benchmark != "ML1":
        skills_by_split = {"ML10": metaworld.env_dict.ML10_V3, "ML45": metaworld.env_dict.ML45_V3}[benchmark]
        return tuple(skills_by_split["train"]), tuple(skills_by_split["test"])
    if ml1_skill not in metaworld.ALL_V3_ENVIRONMENTS:
        raise create_unknown_name_error("Meta-World task", ml1_skill, metaworld.ALL_V3_ENVIRONMENTS)
    return (ml1_skill,), (ml1_skill,)


@cache
def _compile_model(skill: str) -> tuple[Any, _ModelPositions]:
    model = metaworld.ALL_V3_ENVIRONMENTS[skill]().model
    return model, _ModelPositions.from_model(model)


def _create_env(skill: str) -> Any:
    """Construct Meta-World's environment for `skill` on the shared model, without compiling another."""
    model, initial_positions = _compile_model(skill)
    initial_positions.write_to_model(model)
    env_class = metaworld.ALL_V3_ENVIRONMENTS[skill]
    env: Any = env_class.__new__(env_class)
    env._initialize_simulation = lambda: (model, mujoco.MjData(model))
    env.__init__()
    return env


@cache
def generate_tasks(skills: tuple[str, ...], tasks_per_skill: int, seed: int) -> tuple[SawyerTask, ...]:
    """Generate the same tasks as Meta-World's benchmark classes.

    Those seed NumPy's global generator. A local `RandomState` yields the same sequence without that side effect.

    Args:
        skills: The skills, in the benchmark's order.
        tasks_per_skill: The number of positions to sample for each skill.
        seed: The benchmark's seed.

    Returns:
        The tasks, grouped by skill.
    """
    random_state = np.random.RandomState(seed)
    tasks = []
    for skill in skills:
        env = _create_env(skill)
        env._freeze_rand_vec = False
        env.seeded_rand_vec = True
        env.np_random = random_state
        # Settling the hand dominates a reset and consumes no random numbers. One step is needed to compute poses.
        env._reset_hand = partial(env._reset_hand, 1)
        for _ in range(tasks_per_skill):
            env.reset()
            tasks.append(SawyerTask(skill, tuple(env._last_rand_vec)))
    return tuple(tasks)


class SawyerRollout:
    """One rollout of `task`, in a new environment, because Meta-World's `reset` depends on the previous rollout.

    Attributes:
        initial_observation: The observation after the reset, with zeros for the goal.
        goal: The hidden goal position.
    """

    def __init__(self, task: SawyerTask) -> None:
        self._skill = task.skill
        self._env = _create_env(task.skill)
        task_data = {"env_cls": type(self._env), "rand_vec": np.array(task.position), "partially_observable": True}
        self._env.set_task(metaworld.Task(task.skill, pickle.dumps(task_data)))
        self.initial_observation: Array = self._env.reset()[0]
        self.goal: Array = self._env._get_pos_goal().copy()
        self._positions = _ModelPositions.from_model(self._env.model)

    def step(self, action: Array) -> tuple[Array, float, float]:
        """Apply `action`. Return the observation, the reward, and 1.0 if the new state is a success or else 0.0."""
        self._positions.write_to_model(self._env.model)
        observation, reward, _, _, info = self._env.step(action)
        return observation, reward, float(info["success"])

    def render_frame(self) -> Array:
        """Render the current state as uint8 of shape `height width 3`.

        Raises:
            UsageError: If OpenGL is not available.
        """
        self._positions.write_to_model(self._env.model)
        renderer = _get_renderer(self._skill)
        renderer.update_scene(self._env.data, "corner3")
        return renderer.render()[::-1, ::-1].copy()  # This camera is rotated by 180 degrees.


@cache
def get_initial_observation_and_goal(task: SawyerTask) -> tuple[Array, Array]:
    """Return the initial observation and the hidden goal position, both of which depend only on `task`."""
    rollout = SawyerRollout(task)
    return rollout.initial_observation, rollout.goal


def compute_scripted_action(task: SawyerTask, observation: Array) -> Array:
    """Return the clipped action of Meta-World's scripted policy, after inserting the goal into `observation`."""
    policy_class: Any = ENV_POLICY_MAP[task.skill]
    _, goal = get_initial_observation_and_goal(task)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # It warns that the action will be clipped.
        action = policy_class().get_action(np.concatenate([observation[:-3], goal]))
    return action.clip(-1, 1)


@cache
def _get_renderer(skill: str) -> Any:
    model, _ = _compile_model(skill)
    try:
        with warnings.catch_warnings(action="ignore"):  # GLFW warns of a missing display before MuJoCo raises.
            renderer = mujoco.Renderer.__new__(mujoco.Renderer)
            renderer._gl_context = renderer._mjr_context = None  # Its destructor reads these even if __init__ fails.
            renderer.__init__(model, FRAME_HEIGHT, FRAME_WIDTH)
    except (AttributeError, ImportError, RuntimeError, mujoco.FatalError) as error:
        raise UsageError(
            "Rendering Meta-World requires OpenGL. Without a display, install OSMesa (libosmesa6 on Debian) and set "
            "MUJOCO_GL=osmesa, or set MUJOCO_GL=egl on a GPU."
        ) from error
    atexit.register(renderer.close)  # At interpreter shutdown the OpenGL bindings are gone, and closing would fail.
    return renderer
