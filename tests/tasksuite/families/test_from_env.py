import json
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from torch.utils.data import DataLoader

import tasksuite as ts
from tasksuite.runs.fingerprints import collect_rounds

CART_POLE_SOURCE = """
import gymnasium


def create_env(rng, max_length=1.0, shots=2):
    env = gymnasium.make("CartPole-v1", max_episode_steps=15)
    env.unwrapped.length = rng.uniform(0.1, max_length)
    return env
"""


class ActionRewardEnv(gymnasium.Env):
    """Returns its action as the reward and its step number as the observation, and terminates after `length` steps."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012
    observation_space = spaces.Discrete(9, start=1)
    render_mode = "rgb_array"

    def __init__(self, length, max_action=1.0):
        self.length = length
        self.action_space = spaces.Box(0, max_action, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_number = 1
        return self.step_number, {}

    def step(self, action):
        self.step_number += 1
        return self.step_number, action[0], self.step_number > self.length, False, {}

    def render(self):
        return np.full((2, 2, 3), self.step_number, np.uint8)


def create_variable_length_env(rng):
    length = int(rng.integers(2, 8))
    return ActionRewardEnv(length, max_action=length)


@pytest.mark.slow
def test_function_in_file_works_in_every_command(cli):
    Path("poles.py").write_text(CART_POLE_SOURCE)
    short_training = "--steps 1 --set train.tasks=2 --set train.val_episodes=2"
    for command in (
        "check poles.py:create_env",
        f"train poles.py:create_env rl2 {short_training} --out rl2",
        f"train poles.py:create_env maml {short_training} --set family.updates=1 --out maml",
        "compare poles.py:create_env --learners random --episodes 3 --seeds 1 --out study",
        "eval rl2 --code poles.py --episodes 3 --set family.max_length=2 --json",
    ):
        status, stdout, stderr = cli(command)
        assert status == 0, stdout + stderr
    row = json.loads(stdout)[0]
    assert (row["metric"], row["shots"]) == ("return", 2)
    assert 2 < row["mean"] <= 30


@pytest.mark.slow
def test_function_in_file_gives_same_episodes_in_spawned_worker(tmp_path):
    (tmp_path / "poles.py").write_text(CART_POLE_SOURCE)
    collect_batch = partial(collect_rounds, ts.family(f"{tmp_path}/poles.py:create_env", max_length=3.0), "train")
    loader = DataLoader(range(3), 3, collate_fn=collect_batch, num_workers=1, multiprocessing_context="spawn")
    (worker_rounds,) = loader
    torch.testing.assert_close(worker_rounds, collect_batch(range(3)), rtol=0, atol=0)


@pytest.fixture(scope="module")
def variable_length_rounds():
    return collect_rounds(ts.family(create_variable_length_env, shots=3, updates=1, queries=3), "test", range(6))


def test_rollout_length_is_constant_within_task_and_varies_across_tasks(variable_length_rounds):
    step_counts = sum(step.query.mask.long() for step in variable_length_rounds)
    assert (step_counts == step_counts[:, :1]).all()
    assert len(step_counts.unique()) > 1


def test_actions_are_rescaled_to_bounds_of_each_task(variable_length_rounds):
    max_actions = sum(step.query.mask.long() for step in variable_length_rounds) / 2  # Two batches of rollouts.
    for step in variable_length_rounds:
        expected_rewards = (step.key.y[..., 0].clip(-1, 1) + 1) / 2 * max_actions
        torch.testing.assert_close(step.key.reward, expected_rewards * step.query.mask, atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_trial_env_accepts_function_and_renders():
    env = ts.TrialEnv(create_variable_length_env, shots=2, render_mode="rgb_array")
    check_env(env)
    env.reset(seed=0)
    observation, *_ = env.step(np.float32([0]))
    assert observation[:9].argmax() == 1
    assert (env.render() == 2).all()


SHARED_ENV = ActionRewardEnv(3)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (ActionRewardEnv, "is an environment. Name a function"),
        (lambda rng: ActionRewardEnv, "returns the class ActionRewardEnv"),
        (lambda rng: gymnasium.make_vec("CartPole-v1"), "returns a vector environment"),
        (lambda rng: SHARED_ENV, "the same environment twice"),
        (lambda rng, split: ActionRewardEnv(3) if split == "train" else None, "returned None for a task of val"),
    ],
)
def test_function_must_return_new_single_environment(family, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.family(family).validate_split("train")


def create_image_env(rng, shots=2):
    env = gymnasium.wrappers.TimeLimit(ActionRewardEnv(int(rng.integers(2, 4))), 3)
    image_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    create_image = partial(np.full, image_space.shape, dtype=np.uint8)
    return gymnasium.wrappers.TransformObservation(env, create_image, image_space)


def test_rl2_defaults_to_per_item_backbone_for_images():
    assert ts.Trainer(create_image_env, "rl2").learner.options.backbone == "conv4-item"


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["conv4-item", "conv4"])
def test_rl2_trains_on_images(backbone):
    trainer = ts.Trainer(create_image_env, "rl2", {"learner.backbone": backbone, "train.tasks": 4})
    assert -6 <= trainer.step() < 0  # A trial has at most 6 steps, each with a reward from 0 to 1.


class LegacySeedEnv(ActionRewardEnv):
    """Passes its seed to `RandomState`, and to a signed 32-bit integer as a C API would."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.random_state = np.random.RandomState(np.int32(seed))
        return super().reset(seed=seed)


def create_legacy_seed_env(rng, shots=3):
    return LegacySeedEnv(2)


def test_evaluation_seeds_fit_signed_32_bits():
    assert len(collect_rounds(ts.family(create_legacy_seed_env), "test", range(32))) == 6


def test_trial_env_seeds_fit_signed_32_bits():
    env = ts.TrialEnv(create_legacy_seed_env)
    assert [env.reset(options={"index": index})[1]["index"] for index in range(32)] == list(range(32))
