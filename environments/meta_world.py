"""Meta-World's meta-learning benchmarks. The `metaworld` package is imported when a simulator is constructed."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import numpy as np
import torch
from gymnasium.spaces import Box
from pydantic import Field
from torch import Tensor

from tasksuite.core.errors import UsageError, require_extra
from tasksuite.core.rng import Stream
from tasksuite.environments.simulator import Array, Simulator, SimulatorFamily
from tasksuite.options import Natural
from tasksuite.protocol import Indices
from tasksuite.rl.interface import Interface
from tasksuite.rl.trial import ExpertPolicy

if TYPE_CHECKING:
    from tasksuite.environments.sawyer import SawyerRollout, SawyerTask

Benchmark = Literal["ML1", "ML10", "ML45"]
DEFAULT_SKILL = "reach-v3"
MAX_HORIZON = 500
BENCHMARK_SEED = 0
TASKS_PER_SKILL = 50
VALIDATION_TASKS_PER_SKILL = 10  # The last tasks of each training skill.
_MAX_PARALLEL_ROLLOUTS = 200


def _create_spaces() -> tuple[Box, Box]:
    """Return the observation space and the action space.

    An observation holds the hand, the gripper and two objects; the same at the previous step; and zeros for the goal.
    """
    low = [-0.525, 0.348, -0.0525, -1, *[-np.inf] * 14] * 2 + [0] * 3
    high = [0.525, 1.025, 0.7, 1, *[np.inf] * 14] * 2 + [0] * 3
    return Box(np.array(low, np.float32), np.array(high, np.float32)), Box(-1, 1, (4,))


class MetaWorldSimulator(Simulator):
    """Meta-World's Sawyer arm, with the goal hidden. Rollouts are deterministic.

    A task is an index into the benchmark's `train_tasks + test_tasks`, and a seeded reset samples a training task.
    After `reset(options={"terminate_on_success": True})`, a rollout terminates at its first success. Rendering
    requires OpenGL, and raises `UsageError` without it.

    Args:
        num_envs: The number of sub-environments.
        benchmark: "ML1", "ML10" or "ML45".
        task: The single skill of ML1.
        horizon: The maximum number of steps in a rollout, at most 500.
        render_mode: None or "rgb_array".
    """

    task_description = "an index into the benchmark's train_tasks + test_tasks"
    render_fps = 80

    def __init__(
        self,
        num_envs: int,
        benchmark: Benchmark = "ML1",
        task: str = DEFAULT_SKILL,
        horizon: int = MAX_HORIZON,
        render_mode: str | None = None,
    ) -> None:
        require_extra("metaworld", "metaworld", "Meta-World")
        from tasksuite.environments.sawyer import list_skills

        if benchmark not in get_args(Benchmark):
            raise ValueError(f"benchmark must be one of {get_args(Benchmark)}; got {benchmark!r}.")
        if horizon > MAX_HORIZON:
            raise ValueError(f"horizon must be at most {MAX_HORIZON}; got {horizon}.")
        super().__init__(num_envs, *_create_spaces(), horizon, render_mode)
        self._train_skills, self._test_skills = list_skills(benchmark, task)
        # ML1 tests on its training skill, so Meta-World samples its test positions with another seed.
        self._test_seed = BENCHMARK_SEED + 1 if benchmark == "ML1" else BENCHMARK_SEED
        self._first_test_index = TASKS_PER_SKILL * len(self._train_skills)
        self._task_count = self._first_test_index + TASKS_PER_SKILL * len(self._test_skills)
        self._terminate_on_success = False
        self._active_rollouts: dict[int, SawyerRollout] = {}  # By sub-environment index.

    def list_task_indices(self, split: str) -> Array:
        """Return the indices of all tasks of `split`, which is "train", "val" or "test"."""
        if split == "test":
            return np.arange(self._first_test_index, self._task_count)
        indices_by_skill = np.arange(self._first_test_index).reshape(-1, TASKS_PER_SKILL)
        train_indices, val_indices = np.split(indices_by_skill, [-VALIDATION_TASKS_PER_SKILL], 1)
        return (val_indices if split == "val" else train_indices).flatten()

    def get_task(self, task_index: float) -> SawyerTask:
        """Return the skill and the object and goal positions of the task at `task_index`."""
        from tasksuite.environments.sawyer import generate_tasks

        if task_index < self._first_test_index:
            return generate_tasks(self._train_skills, TASKS_PER_SKILL, BENCHMARK_SEED)[int(task_index)]
        test_tasks = generate_tasks(self._test_skills, TASKS_PER_SKILL, self._test_seed)
        return test_tasks[int(task_index) - self._first_test_index]

    def sample_tasks(self, stream: Stream, split: str = "train") -> Array:
        """Sample one task index of `split` per key of `stream`. Returns shape `task`."""
        task_indices = self.list_task_indices(split)
        return task_indices[stream.below(len(task_indices)).numpy()]

    def is_valid_task_batch(self, tasks: Array) -> bool:
        return bool(np.isin(tasks, np.arange(self._task_count)).all())

    def reset(
        self, *, seed: int | list[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        if options and "terminate_on_success" in options:
            self._terminate_on_success = bool(options["terminate_on_success"])
        return super().reset(seed=seed, options=options)

    def _start_rollouts(self, env_indices: Array) -> Array:
        """Discard the current rollouts of the sub-environments `env_indices`, and return their initial observations.

        A `SawyerRollout` is constructed only at its first step, so the autoreset after the last rollout builds none.
        """
        from tasksuite.environments.sawyer import get_initial_observation_and_goal

        observations = []
        for env_index in env_indices.tolist():
            self._active_rollouts.pop(env_index, None)
            observation, _ = get_initial_observation_and_goal(self.get_task(self.tasks[env_index]))
            observations.append(observation)
        return np.stack(observations)

    def create_initial_state(self, noise: Array) -> Array:
        return self._start_rollouts(self.env_indices)

    def _reset_finished_envs(self, done: Array) -> None:
        self.elapsed_steps[done] = 0
        self.state[done] = self._start_rollouts(np.flatnonzero(done))

    def _get_rollout(self, env_index: int) -> SawyerRollout:
        from tasksuite.environments.sawyer import SawyerRollout

        if env_index not in self._active_rollouts:
            self._active_rollouts[env_index] = SawyerRollout(self.get_task(self.tasks[env_index]))
        return self._active_rollouts[env_index]

    def compute_transition(self, actions: Array, noise: Array) -> tuple[Array, Array, Array]:
        step_results = [self._get_rollout(env_index).step(action) for env_index, action in enumerate(actions)]
        state, rewards, success = map(np.array, zip(*step_results, strict=True))
        self.step_info["success"] = success
        return state, rewards.astype(float), (success == 1) & self._terminate_on_success

    def render_frame(self, env_index: int) -> Array:
        return self._get_rollout(env_index).render_frame()


@dataclass(frozen=True)
class MetaWorld(SimulatorFamily):
    """Meta-World's ML1, ML10 or ML45: a robot arm with a hidden goal or skill (Yu et al. 2019).

    The tasks are those that Meta-World samples with seed 0. `success` is the fraction of scored rollouts that succeed
    at any step. On `test`, a scored rollout terminates at its first success, as in Meta-World's evaluation. Adaptation
    rollouts, and all rollouts on `train` and `val`, run to the horizon, as in its training: the reward is dense, so
    termination would train a policy to avoid success.

    Departures:
        - 10 of each training skill's 50 positions are held out for validation.
        - One scored rollout follows the 10 adaptation rollouts, where Meta-World's evaluation runs 3.
    """

    version = 2
    info_metrics = ("success",)
    ranking_metric = "success"

    shots: Natural = 10
    updates: Natural = 1
    benchmark: Benchmark = "ML1"
    """`ML1` tests one skill at 50 new positions. `ML10` and `ML45` train on 10 or 45 skills, and test on 5 others."""
    task: str = DEFAULT_SKILL
    """The skill of `ML1`, as a Meta-World environment name."""
    horizon: Annotated[int, Field(ge=1, le=MAX_HORIZON)] = MAX_HORIZON
    """The maximum number of steps in a rollout, at most 500."""

    def __post_init__(self) -> None:
        if self.benchmark != "ML1" and self.task != DEFAULT_SKILL:
            raise UsageError(
                f"family.task={self.task} requires family.benchmark=ML1, because {self.benchmark} has a fixed list of "
                "skills."
            )

    # `interface` and `longest` construct no simulator, so that the spec is available without `metaworld`.
    @cached_property
    def interface(self) -> Interface:
        return Interface(*_create_spaces())

    @cached_property
    def longest(self) -> int:
        """Return `horizon`, the maximum number of steps in a rollout."""
        return self.horizon

    @property
    def max_batch_size(self) -> int:
        max_rollout_count = max(batch.rollout_count for batch in self.batches)
        return max(1, min(super().max_batch_size, _MAX_PARALLEL_ROLLOUTS // max_rollout_count))

    def validate_split(self, split: str) -> dict[str, int]:
        self.create_simulator(1)  # Raises if the package is missing or the skill is unknown.
        return super().validate_split(split)

    def notes(self, split: str) -> tuple[str, ...]:
        """Return the warnings for `split`."""
        if split == "test":
            return ()
        return (
            f"Of each training skill's {TASKS_PER_SKILL} positions, {VALIDATION_TASKS_PER_SKILL} are held out for "
            "validation.",
        )

    def get_caveat(self, split: str) -> str:
        """Return the sentence that accompanies every result on `split`, or an empty string."""
        if split != "test":
            return ""
        return "A scored rollout ends at its first success, so an early success lowers `return`: compare by `success`."

    def get_reset_options(self, split: str, practice: bool) -> dict[str, Any]:
        """Return reset options that end a scored test rollout at its first success. `practice` means adaptation."""
        return {"terminate_on_success": split == "test" and not practice}

    def ceiling(self, split: str, indices: Indices) -> Tensor | None:
        """Return the expert's return, or None on `test`, where an early success has a lower return than a failure."""
        return None if split == "test" else super().ceiling(split, indices)

    def get_sampling_units(self, split: str, indices: Indices) -> Tensor:
        """Return the index of each episode's goal position for ML1, and of its skill for ML10 and ML45."""
        task_indices = torch.as_tensor(self.get_episode_tasks(split, indices), dtype=torch.int64)
        return task_indices if self.benchmark == "ML1" else task_indices // TASKS_PER_SKILL

    def create_simulator(self, num_envs: int) -> MetaWorldSimulator:
        return MetaWorldSimulator(num_envs, self.benchmark, self.task, self.horizon)

    def sample_tasks(self, split: str, stream: Stream) -> Array:
        return self.create_simulator(1).sample_tasks(stream, split)

    def expert(self, split: str, task: Stream) -> ExpertPolicy:
        """Return Meta-World's scripted policies. They optimize for success, so a learner can exceed their return."""
        from tasksuite.environments.sawyer import compute_scripted_action

        sawyer_tasks = list(map(self.create_simulator(1).get_task, self.sample_tasks(split, task)))

        def select_actions(observations: Array, step: int) -> Array:
            actions = [
                [compute_scripted_action(sawyer_task, observation) for observation in task_observations]
                for sawyer_task, task_observations in zip(sawyer_tasks, observations, strict=True)
            ]
            return np.array(actions)

        return select_actions
