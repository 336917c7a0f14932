"""Records rollouts under fixed seeds and actions, so that any difference is due to the task or to a defect."""

import pickle
import random
from contextlib import AbstractContextManager, closing
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Discrete, Space
from gymnasium.vector import VectorEnv

from tasksuite.core.errors import UsageError
from tasksuite.rl.action_masks import ActionMaskTracker
from tasksuite.rl.family import HasSimulator
from tasksuite.rl.snapshots import Snapshot, find_differing_attributes, take_snapshot
from tasksuite.rl.trial import create_horizon_error

_RECORDED_STEP_COUNT = 32
_MAX_RECORDED_VALUES = 1024  # Per observation. Larger observations are subsampled.


def get_global_rng_state() -> bytes:
    """Return the serialized states of the global generators of `random`, NumPy and torch."""
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _validate_finite(values: Any, description: str, step: int) -> np.ndarray:
    """Return `values` as a flat float32 array, or raise `UsageError` if any is NaN or infinite."""
    with np.errstate(over="ignore"):
        flat_values = np.asarray(values, np.float32).ravel()
    is_finite = np.isfinite(flat_values)
    if not is_finite.all():
        raise UsageError(
            f"The environment returned {description} that is not finite ({flat_values[~is_finite][0]}) at step {step} "
            "of a rollout. Check for a division by zero or an overflow, and clip the value or end the rollout earlier."
        )
    return flat_values


def _reset_with_seed_zero(envs: VectorEnv) -> tuple[Any, dict[str, Any]]:
    seeds: Any = [0] * envs.num_envs
    return envs.reset(seed=seeds)


def _sample_actions(
    rng: np.random.Generator, space: Space[Any], env_count: int, action_mask: np.ndarray | None
) -> np.ndarray:
    """Return one random action for all environments. Where it is masked, the next allowed action replaces it."""
    if not isinstance(space, Discrete):
        return np.array([rng.uniform(-1, 1, space.shape)] * env_count)
    action = rng.integers(space.n)
    if action_mask is None:
        return np.full(env_count, action)
    return (action + np.roll(action_mask, -action, 1).argmax(1)) % space.n


class RolloutRecord(NamedTuple):
    """An environment's attributes around `reset(seed=0)`, and its behavior under random actions after that."""

    before_reset: Snapshot
    after_reset: Snapshot
    first_steps: np.ndarray  # `step value`, through autoresets: the reward, the preceding observation, the done flag.


class ResetHistory(NamedTuple):
    """Records of one environment across several resets."""

    first: RolloutRecord  # From the newly constructed environment.
    second: RolloutRecord  # With the same seed and actions, after at least one complete rollout.
    after_unseeded_reset: Snapshot  # After a third `reset(seed=0)`, and then `reset()`.
    stepped_attributes: set[str]  # The attributes that `step` modified in the first rollout.


class EnvironmentProbe(NamedTuple):
    """Constructs and records the environments of `family` for tasks of `split`."""

    family: HasSimulator
    split: str

    def record_rollout(self, *indices: int, seed: int = 0) -> RolloutRecord:
        """Record the first steps of a new environment.

        Args:
            *indices: The episode indices of the tasks to run in one vector environment. Only the first task is
                recorded. With several, the record stops at the end of its first rollout.
            seed: The seed of the random actions.

        Raises:
            UsageError: If a reward or an observation is invalid, or a rollout exceeds the horizon.
        """
        with self._open_environments(*indices) as envs:
            return self._record_steps(envs, seed)

    def record_reset_history(self, index: int, seed: int) -> ResetHistory:
        """Record one new environment across repeated resets.

        Args:
            index: The episode index of the task.
            seed: The seed of the random actions.

        Raises:
            UsageError: If a reward or an observation is invalid, or a rollout exceeds the horizon.
        """
        with self._open_environments(index) as envs:
            stepped_attributes = set[str]()
            first_record = self._record_steps(envs, seed, stepped_attributes)
            second_record = self._record_steps(envs, seed)
            _reset_with_seed_zero(envs)
            envs.reset()
            return ResetHistory(first_record, second_record, take_snapshot(envs), stepped_attributes)

    def _open_environments(self, *indices: int) -> AbstractContextManager[VectorEnv]:
        task_stream, _ = self.family.streams(self.split, indices)
        return closing(self.family.simulator(self.split, task_stream, 1))

    def _record_steps(self, envs: VectorEnv, seed: int, stepped_attributes: set[str] | None = None) -> RolloutRecord:
        """Reset `envs`, and record sub-environment 0 under random actions from `seed`.

        If `stepped_attributes` is passed, the first rollout is run to its end, and the paths of the attributes that
        its steps modify are added to that set.
        """
        rng = np.random.default_rng(seed)
        interface = self.family.interface
        before_reset = take_snapshot(envs)
        observations, info = _reset_with_seed_zero(envs)
        after_reset = take_snapshot(envs)
        action_masks = ActionMaskTracker(envs, info)
        rows = []
        rollout_step = 0
        for total_steps in count(1):
            observation = _validate_finite(observations[0], "an observation", rollout_step)
            interface.convert_observations(observations[0])  # Raises if it is outside a Discrete space.
            actions = _sample_actions(rng, interface.targets, envs.num_envs, action_masks.mask)
            observations, rewards, terminated, truncated, info = envs.step(interface.to_env_actions(actions))
            rollout_step += 1
            action_masks.update(info, restarted=terminated | truncated)
            reward = _validate_finite(rewards[0], "a reward", rollout_step)
            done = terminated[0] or truncated[0]
            if total_steps <= _RECORDED_STEP_COUNT:
                stride = len(observation) // _MAX_RECORDED_VALUES + 1
                rows.append(np.concatenate([reward, observation[::stride], [done]]))
            if done:
                if "final_obs" in info:
                    _validate_finite(info["final_obs"][0], "an observation", rollout_step)
                interface.convert_observations(info.get("final_obs", observations)[0])
                stepped_attributes = None
                rollout_step = 0
                if envs.num_envs > 1:  # Sub-environment 0 may now be paused until the others finish.
                    break
            elif rollout_step >= self.family.longest:
                raise create_horizon_error(rollout_step)
            if stepped_attributes is None:
                if total_steps >= _RECORDED_STEP_COUNT:
                    break
            elif rollout_step.bit_count() == 1:  # Snapshots are slow, so compare only at powers of two.
                stepped_attributes |= find_differing_attributes(after_reset.values, take_snapshot(envs).values)
        return RolloutRecord(before_reset, after_reset, np.array(rows))
