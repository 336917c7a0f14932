import os
import pickle
import subprocess
import sys
from ctypes.util import find_library

import gymnasium
import numpy as np
import pytest

import tasksuite as ts
from tasksuite.protocol.metrics import RETURN, compute_task_scores

metaworld = pytest.importorskip("metaworld")
sawyer = pytest.importorskip("tasksuite.environments.sawyer")
pytestmark = pytest.mark.filterwarnings("ignore:.*WARN.*Box")
ENV_ID = "tasksuite.environments:tasksuite/MetaWorld-v0"
SKILL = "lever-pull-v3"  # Its tasks move bodies of the model, and its observations contain a rotation.


def unpack_tasks(metaworld_tasks):
    return [(task.env_name, tuple(pickle.loads(task.data)["rand_vec"])) for task in metaworld_tasks]


def play_oracle(family, split, indices):
    return ts.play(ts.learner("oracle", family), family.episodes(split, indices))


@pytest.fixture
def two_tasks_per_skill(monkeypatch):
    """Reduce the tasks per skill here and in `metaworld`, which takes seconds to sample 50."""
    monkeypatch.setattr(metaworld, "_N_GOALS", 2)
    monkeypatch.setattr("tasksuite.environments.meta_world.TASKS_PER_SKILL", 2)
    monkeypatch.setattr("tasksuite.environments.meta_world.VALIDATION_TASKS_PER_SKILL", 1)


@pytest.mark.slow
@pytest.mark.parametrize("benchmark", ["ML1", "ML10"])
def test_tasks_match_package_benchmark(benchmark, two_tasks_per_skill):
    reference = metaworld.ML1(SKILL, seed=0) if benchmark == "ML1" else metaworld.ML10(seed=0)
    expected_tasks = {
        "train": reference.train_tasks[::2],
        "val": reference.train_tasks[1::2],
        "test": reference.test_tasks,
    }
    envs = gymnasium.make_vec(ENV_ID, 1, benchmark=benchmark, task=SKILL)
    for split, tasks in expected_tasks.items():
        assert list(map(envs.get_task, envs.list_task_indices(split))) == unpack_tasks(tasks)


@pytest.mark.parametrize(("benchmark", "skill_count"), [("ML1", 1), ("ML10", 10), ("ML45", 45)])
def test_split_sizes_follow_skill_count(benchmark, skill_count):
    envs = gymnasium.make_vec(ENV_ID, 1, benchmark=benchmark)
    sizes = [len(envs.list_task_indices(split)) for split in ("train", "val", "test")]
    assert sizes == [40 * skill_count, 10 * skill_count, metaworld._N_GOALS * min(skill_count, 5)]


@pytest.mark.slow
def test_rollouts_on_shared_model_match_package_envs(two_tasks_per_skill):
    benchmark = metaworld.ML1(SKILL, seed=0)
    reference_envs = [benchmark.train_classes[SKILL]() for _ in range(2)]
    for reference_env, task in zip(reference_envs, benchmark.train_tasks, strict=True):
        reference_env.set_task(task)
    envs = gymnasium.make_vec(ENV_ID, 2, task=SKILL)
    observations, _ = envs.reset(seed=0, options={"task": [0, 1]})
    assert np.array_equal(observations, np.float32([env.reset()[0] for env in reference_envs]))
    success_counts = np.zeros(2)
    for _ in range(120):
        actions = [sawyer.compute_scripted_action(envs.get_task(index), observations[index]) for index in range(2)]
        observations, rewards, _, _, info = envs.step(np.stack(actions))
        assert not observations[:, -3:].any(), "The goal must be hidden."
        for index, reference_env in enumerate(reference_envs):
            expected_observation, expected_reward, _, _, expected_info = reference_env.step(actions[index])
            assert np.array_equal(observations[index], np.float32(expected_observation))
            assert (rewards[index], info["success"][index]) == (expected_reward, expected_info["success"])
        success_counts += info["success"]
    assert success_counts.all()


@pytest.mark.slow
@pytest.mark.parametrize(("learner", "expected_success"), [("random", 0), ("oracle", 1)])
def test_success_is_reported_as_metric(learner, expected_success):
    results = ts.evaluate(learner, ts.family("metaworld", shots=0, horizon=80), episodes=3, progress=False)
    assert [row.mean for row in results if row.metric == "success"] == [expected_success]


@pytest.mark.slow
def test_scored_test_rollout_matches_package_termination_wrapper(two_tasks_per_skill):
    family = ts.family("metaworld", shots=0, horizon=80)
    indices = range(8)
    transcript = play_oracle(family, "test", indices)
    lengths = sum(step.query.mask[:, 0].long() for step in transcript.rounds).tolist()
    returns = compute_task_scores(RETURN, transcript).tolist()
    assert len(set(lengths)) > 1

    benchmark = metaworld.ML1("reach-v3", seed=0)
    simulator = family.create_simulator(1)
    for index, task_index in enumerate(family.get_episode_tasks("test", indices)):
        env = benchmark.test_classes["reach-v3"]()
        env.set_task((benchmark.train_tasks + benchmark.test_tasks)[task_index])
        env = metaworld.wrappers.AutoTerminateOnSuccessWrapper(env)
        observation, _ = env.reset()
        rewards = []
        terminated = False
        while not terminated:
            action = sawyer.compute_scripted_action(simulator.get_task(task_index), observation)
            observation, reward, terminated, _, _ = env.step(action)
            rewards.append(reward)
        assert lengths[index] == len(rewards)
        assert returns[index] == pytest.approx(sum(rewards), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("split", "terminates"), [("train", False), ("val", False), ("test", True)])
def test_only_scored_test_rollouts_terminate_on_success(split, terminates, two_tasks_per_skill):
    transcript = play_oracle(ts.family("metaworld", shots=1, horizon=80), split, [0])
    assert transcript.adaptation_round_count == 80
    assert (len(transcript.rounds) < 160) == terminates
    assert transcript.scores["success"].tolist() == [1]


@pytest.mark.slow
def test_trial_env_terminates_scored_test_rollout_on_success(two_tasks_per_skill):
    family = ts.family("metaworld", shots=0, horizon=80)
    transcript = play_oracle(family, "test", [0])
    env = ts.TrialEnv(family, "test")
    env.reset(options={"index": 0})
    terminated_flags = [env.step(step.key.y[0, 0].numpy())[2] for step in transcript.rounds]
    assert len(terminated_flags) < 80
    assert terminated_flags[-1]


@pytest.mark.slow
def test_test_split_reports_no_regret_and_names_success():
    results = ts.evaluate("random", ts.family("metaworld", shots=0, horizon=3), episodes=2, progress=False)
    assert "regret" not in {row.metric for row in results}
    assert "compare by `success`" in str(results)


@pytest.mark.parametrize(("benchmark", "unit_count"), [("ML1", 50), ("ML10", 5)])
def test_sampling_units_are_positions_or_skills(benchmark, unit_count):
    units = ts.family("metaworld", benchmark=benchmark).get_sampling_units("test", range(1000))
    assert len(units.unique()) == unit_count


def test_unknown_skill_error_suggests_nearest_name():
    with pytest.raises(ts.UsageError, match="Did you mean 'reach-v3'"):
        ts.family("metaworld", task="reach-v2").validate_split("test")


def test_task_option_requires_ml1():
    with pytest.raises(ts.UsageError, match="benchmark=ML1"):
        ts.family("metaworld", benchmark="ML10", task=SKILL)


RENDER_SCRIPT = f"""
import gymnasium
from gymnasium.utils.env_checker import check_env
env = gymnasium.make("{ENV_ID}", render_mode="rgb_array").unwrapped
check_env(env)
env.reset(seed=0)
initial_frame = env.render()
for _ in range(5):
    env.step([1.0, 1.0, 1.0, 0.0])
assert initial_frame.shape == (240, 320, 3)
assert (env.render() != initial_frame).any()
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_library("OSMesa"), reason="OSMesa is not installed.")
def test_headless_rendering_exits_without_traceback():
    """MuJoCo selects its OpenGL backend on import, so this requires a new process."""
    environment = os.environ | {"MUJOCO_GL": "osmesa", "PYOPENGL_PLATFORM": "osmesa"}
    process = subprocess.run([sys.executable, "-c", RENDER_SCRIPT], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "Traceback" not in process.stderr
