import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.nn.utils import parameters_to_vector

import tasksuite as ts
from tasksuite.core.rng import Stream
from tasksuite.predictions import Categorical, Deterministic, Valued, apply_action_mask, concatenate_action_masks
from tasksuite.rl.interface import Interface
from tasksuite.runs.fingerprints import collect_rounds
from tasksuite.training.recipe import Recipe
from tasksuite.training.rollout_buffer import collect_trials

ACTION_COUNT = 4


class StrictMaskEnv(gymnasium.Env):
    """Allows two random actions at each step, and raises on any other. The final mask allows none."""

    action_space = spaces.Discrete(ACTION_COUNT, start=2)

    def __init__(self, length, convention="info"):
        self.length = length
        self.convention = convention
        self.observation_space = spaces.Box(0, 1, (1,))
        if convention == "observation":
            self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(ACTION_COUNT))
        if convention == "method":
            self.action_masks = lambda: self.mask

    def sample_observation(self):
        self.mask = np.int8(self.np_random.permutation(ACTION_COUNT) < 2) * (self.step_count < self.length)
        if self.convention == "observation":
            return {"action_mask": self.mask}, {}
        infos = {"info": {"action_mask": self.mask}, "list": {"action_mask": self.mask.tolist()}, "method": {}}
        return np.zeros(1, np.float32), infos[self.convention]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation()

    def step(self, action):
        assert self.mask[action - 2], "A masked action was taken."
        self.step_count += 1
        observation, info = self.sample_observation()
        return observation, float(action), self.step_count == self.length, False, info


def create_strict_env(rng, convention="info", shots=2):
    return StrictMaskEnv(int(rng.integers(1, 5)), convention)


def create_one_step_env(rng, shots=5):
    return gymnasium.wrappers.TimeLimit(StrictMaskEnv(1), 1)


class VectorFamily(ts.Interactive):
    interface = Interface(spaces.Box(0, 1, (1,)), StrictMaskEnv.action_space)
    longest = 3

    def simulator(self, split, task, copies):
        lengths = (task.below(3) + 1).repeat_interleave(copies).tolist()
        factories = [lambda length=length: StrictMaskEnv(length, "list") for length in lengths]
        return gymnasium.vector.SyncVectorEnv(factories, autoreset_mode="SameStep")


@pytest.mark.slow
@pytest.mark.parametrize("convention", ["info", "list", "observation", "method"])
def test_evaluation_takes_no_masked_action(convention):
    results = ts.evaluate("random", ts.family(create_strict_env, convention=convention), episodes=16, progress=False)
    assert results[0].mean > 0


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (create_one_step_env, {}),
        (create_strict_env, {"updates": 1, "queries": 3}),
        (create_strict_env, {"input_noise": 0.1}),
    ],
    ids=["autoreset", "parallel rollouts", "wrapper"],
)
def test_every_allowed_action_is_sampled(family, options):
    rounds = collect_rounds(ts.family(family, **options), "test", range(16))
    actions = torch.cat([step.key.y[step.query.mask] for step in rounds])
    assert actions.unique().tolist() == list(range(ACTION_COUNT))


def test_vector_environment_mask_is_honoured():
    results = ts.evaluate("random", VectorFamily(shots=2), episodes=16, progress=False)
    assert results[0].mean > 0


def test_masked_probabilities_are_renormalised():
    policy = Valued(Categorical(torch.tensor([[[0.1, 0.6, 0.3]]]).log()), torch.tensor([[7.0]]))
    masked = apply_action_mask(policy, torch.tensor([[[True, False, True]]]))
    assert masked.policy.logits.softmax(-1).flatten().tolist() == pytest.approx([0.25, 0, 0.75])
    assert masked.value.item() == 7


@pytest.mark.parametrize(
    "policy",
    [
        Categorical.from_labels(torch.zeros(1, 400, dtype=torch.int64), 3),
        Categorical(torch.tensor([0, -math.inf, -math.inf]).expand(1, 400, 3)),
    ],
    ids=["finite", "infinite"],
)
def test_policy_certain_of_masked_action_becomes_uniform(policy):
    masked = apply_action_mask(policy, torch.tensor([False, True, True]).expand(1, 400, 3))
    actions = masked.sample(Stream.of("test", torch.arange(1)).each(400))
    assert actions.flatten().bincount().tolist() == pytest.approx([0, 200, 200], rel=0.15)
    assert masked.log_prob(actions).exp().unique().tolist() == pytest.approx([0.5])


def test_custom_distribution_is_masked_through_log_prob():
    class CustomPolicy(Deterministic):
        def log_prob(self, y):
            return (y + 1.0).log()

    policy = CustomPolicy(torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, 1, 0))
    masked = apply_action_mask(policy, torch.tensor([[[True, False, True]]]))
    assert masked.logits.softmax(-1).flatten().tolist() == pytest.approx([0.25, 0, 0.75])


@pytest.mark.parametrize("family", [create_strict_env, create_one_step_env])
def test_trial_env_publishes_mask_of_next_action(family):
    env = ts.TrialEnv(family)
    env.action_space.seed(0)
    for seed in range(5):
        _, info = env.reset(seed=seed)
        terminated = False
        while not terminated:
            assert info["action_mask"].sum() == 2
            assert env.action_masks().tolist() == info["action_mask"].tolist()
            _, _, terminated, _, info = env.step(env.action_space.sample(info["action_mask"]))


def test_trial_env_without_mask_allows_every_action():
    env = ts.TrialEnv("bandit", ways=3)
    assert "action_mask" not in env.reset(seed=0)[1]
    assert env.action_masks().tolist() == [True] * 3


class FixedInfoEnv(gymnasium.Env):
    observation_space = spaces.Discrete(1)

    def __init__(self, action_space, reset_info, step_info):
        self.action_space = action_space
        self.reset_info = reset_info
        self.step_info = step_info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, self.reset_info

    def step(self, action):
        return 0, 0.0, False, False, self.step_info


@pytest.mark.parametrize(
    ("action_space", "reset_mask", "step_mask", "message"),
    [
        (spaces.Discrete(3), [1, 0], [1, 0], r"must have shape \(3,\)"),
        (spaces.Discrete(3), [0, 1, 2], [0, 1, 2], "1 for each allowed action"),
        (spaces.Discrete(3), [1, 1, 0], [0, 0, 0], "allows no action"),
        (spaces.Discrete(3), [1, 1, 0], None, "none at this step"),
        (spaces.Box(0, 1, (3,)), [1, 1, 0], [1, 1, 0], "requires Discrete actions"),
    ],
)
def test_invalid_mask_is_rejected(action_space, reset_mask, step_mask, message):
    def create_env(rng):
        env = FixedInfoEnv(action_space, {"action_mask": reset_mask}, {"action_mask": step_mask})
        return gymnasium.wrappers.TimeLimit(env, 3)

    with pytest.raises(ts.UsageError, match=message):
        ts.evaluate("random", create_env, episodes=2, progress=False)


class SingleChoiceEnv(StrictMaskEnv):
    """Allows one action at each step, so every log-probability under the mask is 0."""

    def sample_observation(self):
        self.mask = np.int8(self.np_random.permutation(ACTION_COUNT) == 0)
        return np.zeros(1, np.float32), {"action_mask": self.mask}


@pytest.mark.parametrize(("learner", "updates"), [("rl2", 0), ("transformer", 0), ("maml", 1)])
def test_recorded_and_replayed_log_probabilities_are_masked(learner, updates):
    def create_env(rng):
        return SingleChoiceEnv(int(rng.integers(1, 4)))

    family = ts.family(create_env, shots=2, updates=updates)
    model = ts.learner(learner, family)
    trials = collect_trials(model, family.episodes("train", range(4)), torch.arange(4), Recipe())
    assert not trials.log_prob.any()
    assert not trials.replay(model).log_prob(trials.actions).any()


@pytest.mark.slow
@pytest.mark.parametrize(("learner", "update"), [("rl2", "ppo"), ("maml", "ppo"), ("maml", "trpo")])
def test_training_under_masks_keeps_weights_finite(learner, update):
    family = ts.family(create_strict_env, updates=1)
    trainer = ts.Trainer(family, learner, {"train.tasks": 4, "train.update": update})
    initial_weights = parameters_to_vector(trainer.learner.parameters()).detach()
    trainer.step()
    weights = parameters_to_vector(trainer.learner.parameters())
    assert weights.isfinite().all()
    assert not torch.equal(weights, initial_weights)


def test_round_without_mask_allows_every_action():
    query_mask = torch.ones(1, 1, dtype=torch.bool)
    joined = concatenate_action_masks([None, torch.tensor([[[True, False]]])], [query_mask, query_mask])
    assert joined.tolist() == [[[True, True], [True, False]]]
