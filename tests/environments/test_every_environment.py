"""Properties that hold for every registered Gymnasium environment."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from itertools import combinations
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import tasksuite as ts
from tasksuite.environments import SIMULATORS
from tasksuite.environments.navigation import NavigationSimulator

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN.*Box")  # The checker's advice on bounds.
REQUIRED_EXTRAS = {"Cheetah": "mujoco", "MetaWorld": "metaworld"}
INSTALLED_NAMES = [name for name in SIMULATORS if name not in REQUIRED_EXTRAS or find_spec(REQUIRED_EXTRAS[name])]


@pytest.fixture(params=SIMULATORS)
def name(request):
    if request.param not in INSTALLED_NAMES:
        pytest.skip(f"The extra {REQUIRED_EXTRAS[request.param]} is not installed.")
    return request.param


def get_make_arguments(name, horizon=3):
    return {"id": f"tasksuite/{name}-v0"} | ({} if name == "Bandit" else {"horizon": horizon})


def flatten_arrays(arrays):
    return np.hstack([np.ravel(array) for array in arrays])


@pytest.mark.slow
def test_env_passes_gymnasium_checker(name):
    env = gymnasium.make(f"tasksuite/{name}-v0").unwrapped
    check_env(env, skip_render_check=name == "MetaWorld")  # Its rendering requires OpenGL, and has a separate test.


@pytest.mark.slow
def test_vector_env_matches_sync_vector_of_single_envs(name):
    step_count = 7 if name == "MetaWorld" else 70  # 70 steps refill the noise buffer twice.
    arguments = get_make_arguments(name, horizon=3 if name == "MetaWorld" else 20) | {"num_envs": 3}
    envs = gymnasium.make_vec(**arguments)
    sync_envs = gymnasium.make_vec(**arguments, vectorization_mode="sync", vector_kwargs={"autoreset_mode": "SameStep"})
    assert np.array_equal(envs.reset(seed=[5, 9, 2])[0], sync_envs.reset(seed=[5, 9, 2])[0])
    envs.action_space.seed(0)
    finished_rollout_count = 0
    for _ in range(step_count):
        actions = envs.action_space.sample()
        *arrays, info = envs.step(actions)
        *expected_arrays, expected_info = sync_envs.step(actions)
        np.testing.assert_allclose(flatten_arrays(arrays), flatten_arrays(expected_arrays), atol=1e-9)
        observations, _, terminated, truncated = arrays
        assert observations in envs.observation_space
        assert info.keys() == expected_info.keys()
        for index in np.flatnonzero(terminated | truncated):
            np.testing.assert_allclose(info["final_obs"][index], expected_info["final_obs"][index], atol=1e-9)
            assert info["final_info"].keys() == expected_info["final_info"].keys()
            finished_rollout_count += 1
    assert finished_rollout_count >= 6


def record_trajectory(name, seed):
    envs = gymnasium.make_vec(**get_make_arguments(name), num_envs=2)
    envs.action_space.seed(0)
    arrays = [envs.reset(seed=seed)[0]]
    for _ in range(20 if name == "Bandit" else 4):
        arrays += envs.step(envs.action_space.sample())[:4]
    return flatten_arrays([envs.tasks, *arrays]).tolist()


SUBPROCESS_SCRIPT = """
import json, runpy, sys
from tasksuite.rl.probing import get_global_rng_state
namespace = runpy.run_path(sys.argv[1])
initial_state = get_global_rng_state()
print(json.dumps({name: namespace["record_trajectory"](name, 7) for name in namespace["INSTALLED_NAMES"]}))
assert get_global_rng_state() == initial_state, "The state of a global random generator changed."
"""


@pytest.mark.slow
def test_trajectory_depends_only_on_seed_across_processes():
    command = [sys.executable, "-c", SUBPROCESS_SCRIPT, Path(__file__)]
    trajectories = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "123"}))
    for name in INSTALLED_NAMES:
        assert record_trajectory(name, 7) == trajectories[name], name
        assert record_trajectory(name, 8) != trajectories[name], name


def test_horizon_truncates_and_bandit_pull_terminates(name):
    env = gymnasium.make(**get_make_arguments(name))
    env.action_space.seed(0)
    expected_flags = [(True, False)] if name == "Bandit" else [(False, False), (False, False), (False, True)]
    for seed in (0, None):
        env.reset(seed=seed)
        assert [env.step(env.action_space.sample())[2:4] for _ in expected_flags] == expected_flags


def test_sampled_task_persists_through_unseeded_reset(name):
    envs = gymnasium.make_vec(**get_make_arguments(name), num_envs=4)
    envs.reset(seed=0)
    sampled_tasks = envs.tasks.copy()
    envs.reset()
    assert np.array_equal(envs.tasks, sampled_tasks)


def test_explicit_task_persists_through_every_kind_of_reset(name):
    envs = gymnasium.make_vec(**get_make_arguments(name, horizon=1), num_envs=4)
    envs.reset(seed=1)
    explicit_tasks = envs.tasks.copy()
    envs.reset(seed=0)
    assert not np.array_equal(envs.tasks, explicit_tasks)
    envs.reset(options={"task": explicit_tasks})
    envs.reset()
    envs.reset(seed=0)
    assert "final_obs" in envs.step(envs.action_space.sample())[4]
    assert np.array_equal(envs.tasks, explicit_tasks)


def test_step_before_reset_is_rejected(name):
    envs = gymnasium.make_vec(**get_make_arguments(name), num_envs=2)
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step(envs.action_space.sample())


def test_invalid_tasks_are_rejected(name):
    envs = gymnasium.make_vec(**get_make_arguments(name), num_envs=2)
    envs.reset(seed=0)
    for invalid_tasks in (envs.tasks[:1], envs.tasks * np.nan):
        with pytest.raises(ValueError, match="A task is"):
            envs.reset(options={"task": invalid_tasks})


def test_invalid_actions_are_rejected(name):
    envs = gymnasium.make_vec(**get_make_arguments(name), num_envs=2)
    envs.reset(seed=0)
    actions = envs.action_space.sample()
    for invalid_actions in (actions[:1], actions * np.nan):
        with pytest.raises(ValueError, match="expects 2 actions"):
            envs.step(invalid_actions)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Bandit", {"kind": "normal"}, "kind must be one of"),
        ("DarkRoom", {"horizon": 0}, "at least 1"),
        ("Cheetah", {"goal": "speed"}, "'direction' or 'velocity'"),
        ("MetaWorld", {"benchmark": "MT10"}, "benchmark must be one of"),
        ("MetaWorld", {"horizon": 501}, "horizon must be at most 500"),
    ],
    indirect=["name"],
)
def test_invalid_options_are_rejected(name, options, message):
    with pytest.raises(ValueError, match=message):
        gymnasium.make(f"tasksuite/{name}-v0", **options)


def test_torch_support_is_not_inherited():
    class SubclassSimulator(NavigationSimulator):
        pass

    assert NavigationSimulator.supports_torch
    assert not SubclassSimulator.supports_torch


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SIMULATORS if name != "MetaWorld"], indirect=True)
def test_frames_depend_on_state_and_task(name):
    envs = gymnasium.make_vec(f"tasksuite/{name}-v0", 4, render_mode="rgb_array")
    envs.action_space.seed(0)
    envs.reset(seed=1)
    tasks = envs.tasks
    initial_frames = np.stack(envs.render())
    assert initial_frames.shape == (4, 240, 320, 3)
    assert initial_frames.dtype == np.uint8
    envs.step(envs.action_space.sample())
    assert not np.array_equal(envs.render(), initial_frames)
    envs.reset(seed=1, options={"task": tasks})
    assert np.array_equal(envs.render(), initial_frames)

    envs.reset(seed=0, options={"task": tasks})
    original_task_frames = envs.render()
    envs.reset(seed=0, options={"task": np.roll(tasks, 1, 0)})
    assert not np.array_equal(envs.render(), original_task_frames)


@pytest.mark.parametrize(
    ("name", "family_name", "options"),
    [
        ("Bandit", "bandit", {}),
        ("TabularMDP", "tabular-mdp", {}),
        ("Navigation", "navigation", {}),
        ("DarkRoom", "dark-room", {}),
        ("CartPole", "control", {"system": "cartpole"}),
        ("Pendulum", "control", {"system": "pendulum"}),
        ("Cheetah", "cheetah", {"goal": "velocity"}),
        ("MetaWorld", "metaworld", {}),
        ("MetaWorld", "metaworld", {"benchmark": "ML45"}),
    ],
    indirect=["name"],
)
def test_splits_share_no_task(name, family_name, options):
    family = ts.family(family_name, **options)
    task_sets = [
        {task.tobytes() for task in family.get_episode_tasks(split, range(500))} for split in ("train", "val", "test")
    ]
    assert min(map(len, task_sets)) >= 8
    for tasks, other_tasks in combinations(task_sets, 2):
        assert not tasks & other_tasks


@pytest.mark.parametrize(("family_name", "extra"), [("cheetah", "mujoco"), ("metaworld", "metaworld")])
def test_missing_extra_reports_install_command_in_one_line(family_name, extra, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    monkeypatch.delitem(sys.modules, "tasksuite.environments.sawyer", raising=False)
    status, _, stderr = cli(f"eval random --family {family_name} --episodes 2")
    assert status != 0
    assert len(stderr.strip().splitlines()) == 1
    assert f'pip install ".[{extra}]"' in stderr
    assert family_name in [entry["name"] for entry in ts.catalogue().families]
