import random
import re
from dataclasses import dataclass
from itertools import cycle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from gymnasium.wrappers import NormalizeObservation, RecordEpisodeStatistics, TimeLimit, TransformObservation

import tasksuite as ts
from tasksuite.checks.families import check_disjoint_splits
from tasksuite.checks.report import run_check
from tasksuite.environments.navigation import Navigation, NavigationSimulator
from tasksuite.runs.episode_validation import validate_episodes

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")


class LineEnv(gymnasium.Env):
    """A 1-D walk to a goal. Unless `is_dense`, the reward is so sparse that random actions never reveal the goal."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, goal, is_dense=False, on_reset=None, compute_reward=None):
        self.goal = goal
        self.is_dense = is_dense
        self.on_reset = on_reset
        self.compute_reward = compute_reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal()
        if self.on_reset:
            self.on_reset(self, seed, options or {})
        return np.float32([self.position]), {}

    def step(self, action):
        self.position += action - 0.5
        if self.compute_reward:
            reward = self.compute_reward(self)
        else:
            distance = abs(self.position - self.goal)
            reward = -distance if self.is_dense else float(distance < 1e-9)
        return np.float32([self.position]), reward, False, False, {}


def create_line_env(rng, attributes=(), **kwargs):
    env = LineEnv(rng.normal(), **kwargs)
    vars(env).update(attributes)
    return TimeLimit(env, 5)


def create_reset_hook(attribute_name, compute_value):
    """Return an `on_reset` that sets the attribute to `compute_value(env, seed, options)`."""
    return lambda env, seed, options: setattr(env, attribute_name, compute_value(env, seed, options))


def define_family(attributes=(), **kwargs):
    """Return a family function that calls `create_line_env` with these arguments."""
    return lambda rng: create_line_env(rng, attributes, **kwargs)


def create_env_with_task_option(rng, get_default_goal):
    on_reset = create_reset_hook("goal", lambda env, seed, options: options.get("task", get_default_goal(env)))
    env = create_line_env(rng, on_reset=on_reset)
    env.reset(options={"task": rng.normal()})
    return env


def create_env_with_cycling_goal(rng):
    goals = cycle(rng.normal(size=1009))
    return create_line_env(rng, on_reset=create_reset_hook("goal", lambda *_: next(goals)))


def create_env_with_retained_rng(rng):
    return create_line_env(rng, {"rng": rng}, on_reset=create_reset_hook("wind", lambda env, *_: env.rng.normal()))


def create_env_with_task_on_wrapper(rng):
    env = gymnasium.make("CartPole-v1")
    env.gravity = rng.uniform(5, 15)
    return env


GLOBAL_TASK = {}


def create_env_with_global_task(rng):
    GLOBAL_TASK["goal"] = rng.normal()
    return create_line_env(rng, compute_reward=lambda env: GLOBAL_TASK["goal"])


@dataclass(frozen=True)
class NavigationWithoutSetTasks(Navigation):
    def simulator(self, split, task, copies):
        envs = NavigationSimulator(len(task.keys) * copies, self.horizon)
        envs.tasks = self.sample_tasks(split, task).repeat(copies, 0)
        return envs


@dataclass(frozen=True)
class NavigationWithWrongHorizon(Navigation):
    longest = 7


ZERO_GOAL_HOOK = create_reset_hook("goal", lambda *_: 0.0)
LOST_GOAL_MESSAGE = "A reset loses the task: .*LineEnv.goal"
INVALID_FAMILIES = {
    "text observations": (define_family({"observation_space": spaces.Text(5)}), "Observations in Text"),
    "multi-binary actions": (define_family({"action_space": spaces.MultiBinary(2)}), "Actions in MultiBinary"),
    "varying action space": (
        lambda rng: create_line_env(rng, {"action_space": spaces.Discrete(rng.integers(2, 99))}),
        "One task has actions",
    ),
    "wrong observation shape": (
        define_family({"observation_space": spaces.Box(0, 1, (3,))}),
        "not in the observation_space",
    ),
    "old API": (lambda rng: create_line_env(rng, {"reset": lambda: 0}).env, "old Gym API"),
    "required reset options": (define_family(on_reset=lambda env, _, options: options["task"]), "without options"),
    "NaN reward": (define_family(compute_reward=lambda env: np.nan), r"a reward that is not finite \(nan\)"),
    "rare infinite reward": (
        define_family(compute_reward=lambda env: np.inf if env.position > 1 else 0),
        r"not finite \(inf\)",
    ),
    "NaN observation": (
        define_family(on_reset=create_reset_hook("position", lambda *_: np.nan)),
        "an observation that",
    ),
    "no time limit": (lambda rng: LineEnv(rng.normal()), "LineEnv has no time limit"),
    "simulator exceeds horizon": (NavigationWithWrongHorizon, "no time limit: a rollout did not end within 7 steps"),
    "reset zeroes goal": (define_family(on_reset=ZERO_GOAL_HOOK), LOST_GOAL_MESSAGE),
    "reset resamples goal": (
        define_family(on_reset=create_reset_hook("goal", lambda env, *_: env.np_random.normal())),
        LOST_GOAL_MESSAGE,
    ),
    "reset zeroes part of task": (
        lambda rng: create_line_env(rng, {"wind": rng.normal()}, on_reset=ZERO_GOAL_HOOK),
        LOST_GOAL_MESSAGE,
    ),
    "unseeded reset zeroes goal": (
        define_family(on_reset=create_reset_hook("goal", lambda env, seed, _: 0.0 if seed is None else env.goal)),
        LOST_GOAL_MESSAGE,
    ),
    "reset without options zeroes goal": (
        lambda rng: create_env_with_task_option(rng, lambda env: 0.0),
        LOST_GOAL_MESSAGE,
    ),
    "reset cycles goal": (create_env_with_cycling_goal, LOST_GOAL_MESSAGE),
    "simulator resamples tasks": (NavigationWithoutSetTasks, "A reset loses the task: NavigationSimulator.tasks"),
    "retained rng": (create_env_with_retained_rng, "samples from LineEnv.rng, which the seed does not set"),
    "running mean": (lambda rng: NormalizeObservation(create_line_env(rng)), "running mean.*obs_rms"),
    "global NumPy rng": (define_family(compute_reward=lambda env: np.random.rand()), "global random generator"),
    "global Python rng": (lambda rng: create_line_env(rng, {"wind": random.random()}), "global random generator"),
    "global torch rng": (define_family(compute_reward=lambda env: torch.rand(()).item()), "global random generator"),
    "unseeded rng": (
        lambda rng: create_line_env(np.random.default_rng(), is_dense=True),
        "different rollouts in two environments",
    ),
    "task on wrapper": (create_env_with_task_on_wrapper, "Set env.unwrapped.gravity"),
    "global task": (create_env_with_global_task, "changes when other tasks run in parallel"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", INVALID_FAMILIES)
def test_invalid_environment_is_rejected_before_training(case, tmp_path):
    family, message = INVALID_FAMILIES[case]
    with pytest.raises(ts.UsageError, match=message):
        ts.train(family, "rl2", out=tmp_path / "run", steps=1)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["NaN reward", "reset zeroes goal", "global NumPy rng", "global task"])
def test_check_family_reports_validation_error(case):
    family, message = INVALID_FAMILIES[case]
    report = ts.check_family(ts.family(family, shots=1))
    assert any(re.search(message, failure.detail) for failure in report.failures)


@pytest.mark.parametrize("case", ["text observations", "no time limit"])
def test_check_family_raises_if_environment_cannot_run(case):
    family, message = INVALID_FAMILIES[case]
    with pytest.raises(ts.UsageError, match=message):
        ts.check_family(family)


def create_cart_pole(rng):
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.length = rng.uniform(0.25, 1)
    return env


def create_frozen_lake(rng):
    return gymnasium.make("FrozenLake-v1", desc=generate_random_map(4, seed=int(rng.integers(2**31))))


def create_env_with_initial_reset(rng):
    env = create_line_env(rng, on_reset=create_reset_hook("wind", lambda env, *_: env.np_random.normal()))
    env.reset(seed=int(rng.integers(2**31)))
    return env


def create_env_with_task_in_closure(rng):
    goal = rng.normal()
    return TimeLimit(LineEnv(0.0, compute_reward=lambda env: float(abs(env.position - goal) < 1e-9)), 5)


VALID_FAMILIES = {
    "cart-pole": create_cart_pole,
    "single task": lambda rng: gymnasium.make("CartPole-v1"),
    "pendulum": lambda rng: gymnasium.make("Pendulum-v1", g=rng.uniform(5, 15), max_episode_steps=20),
    "frozen lake": create_frozen_lake,
    "blackjack": lambda rng: gymnasium.make("Blackjack-v1", natural=bool(rng.integers(2))),
    "episode statistics": lambda rng: RecordEpisodeStatistics(create_cart_pole(rng)),
    "sparse reward": define_family(),
    "noisy reward": define_family(compute_reward=lambda env: env.np_random.normal(env.goal)),
    "random state before reset": lambda rng: create_line_env(rng, {"position": rng.normal()}),
    "task from reset options": lambda rng: create_env_with_task_option(rng, lambda env: env.goal),
    "reset during construction": create_env_with_initial_reset,
    "task in closure": create_env_with_task_in_closure,
}


@pytest.mark.slow
@pytest.mark.parametrize("case", VALID_FAMILIES)
def test_valid_environment_is_accepted(case):
    validate_episodes(ts.family(VALID_FAMILIES[case], shots=2), "train")


def define_finite_family(goal_count, has_disjoint_splits=False):
    def create_env(rng, split):
        offset = goal_count * ("train", "val", "test").index(split) if has_disjoint_splits else 0
        return TimeLimit(LineEnv(rng.integers(goal_count) + offset), 5)

    return create_env


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "status", "detail"),
    [
        (define_finite_family(5), "FAIL", "32 of 32 tasks"),
        (define_finite_family(5, has_disjoint_splits=True), "pass", ""),
        (define_finite_family(200), "skip", "of 32 tasks"),
        (define_finite_family(2), "skip", "only 2 tasks"),
        (create_env_with_task_in_closure, "skip", "tell its tasks apart"),
    ],
)
def test_split_check_detects_shared_tasks(function, status, detail):
    result = run_check(2, "", "", lambda: check_disjoint_splits(ts.family(function)))
    assert result.status == status
    assert detail in result.detail


@pytest.mark.slow
@pytest.mark.parametrize("time_limit", [5, 10, 15])
def test_paused_environment_does_not_count_towards_horizon(time_limit):
    def create_env(rng):
        return gymnasium.make("FrozenLake-v1", success_rate=rng.uniform(0.3, 1), max_episode_steps=time_limit)

    assert ts.check_family(ts.family(create_env, shots=2))


def test_final_observation_outside_space_is_rejected():
    def create_env(rng):
        env = create_line_env(rng)
        return TransformObservation(env, lambda _: env._elapsed_steps, spaces.Discrete(5))

    with pytest.raises(ts.UsageError, match="observation 5, which is not in"):
        ts.Trainer(create_env, "rl2")


def test_vector_reward_is_rejected():
    with pytest.raises(ts.UsageError, match=r"shape \(2,\)"):
        ts.Trainer(define_family(compute_reward=lambda env: np.ones(2)), "rl2")
