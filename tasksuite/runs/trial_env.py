"""`TrialEnv`, which presents a family's trials as one Gymnasium environment for other libraries' agents."""

import math
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, Space
from gymnasium.vector import VectorEnv

from tasksuite.core import registry
from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.protocol import Family, get_capability
from tasksuite.rl.action_masks import ACTION_MASK
from tasksuite.rl.family import HasSimulator
from tasksuite.rl.trial import RolloutBatch, create_horizon_error, create_observation_error, create_reward_error
from tasksuite.runs import factory
from tasksuite.runs.episode_validation import validate_episodes
from tasksuite.wrappers.chain import list_wrapper_options


class _ScheduledRollout(NamedTuple):
    batch: RolloutBatch
    index_in_batch: int
    reward_weight: float


def _get_simulator_family(family: Family) -> HasSimulator:
    simulator_family = get_capability(family, HasSimulator)
    if simulator_family is None:
        name = registry.get_display_name(factory.get_family_name(family))
        raise UsageError(f"TrialEnv requires a family with an environment, such as bandit, but {name} has none.")
    wrapper_options = list_wrapper_options(family)
    if wrapper_options:
        raise UsageError(
            f"TrialEnv does not apply family.{wrapper_options[0]}. Remove that option, and wrap the TrialEnv in "
            "gymnasium.wrappers.TransformObservation."
        )
    return simulator_family


def _schedule_rollouts(batches: tuple[RolloutBatch, ...], rewards_adaptation: bool) -> list[_ScheduledRollout]:
    """List the rollouts of a trial in order, with reward weights that average over each batch.

    Adaptation rollouts have weight 0 unless `rewards_adaptation` is true.
    """
    schedule = []
    for batch in batches:
        reward_weight = 1 / batch.rollout_count if rewards_adaptation or not batch.is_adaptation else 0.0
        schedule += [_ScheduledRollout(batch, index, reward_weight) for index in range(batch.rollout_count)]
    return schedule


def _get_encoded_size(space: Space[Any]) -> int:
    """Return the length of a one-hot or flattened element of `space`."""
    return int(space.n) if isinstance(space, Discrete) else math.prod(space.shape or ())


def _create_observation_space(inputs: Space[Any], targets: Space[Any]) -> Box:
    """Return the bounds of the concatenated observation, previous action, previous reward and done flag."""
    input_bounds = (0, 1) if isinstance(inputs, Discrete) else (-np.inf, np.inf)
    action_bounds = (0, 1) if isinstance(targets, Discrete) else (-1, 1)
    bounds = [input_bounds] * _get_encoded_size(inputs) + [action_bounds] * _get_encoded_size(targets)
    bounds += [(-np.inf, np.inf), (0, 1)]  # The reward and the done flag.
    low, high = np.array(bounds, np.float32).T
    return Box(low, high)


class TrialEnv(gymnasium.Env[np.ndarray, Any]):
    """A Gymnasium environment whose episode is a complete trial: all rollouts of one task, in sequence, as in RL².

    An observation concatenates the underlying observation (one-hot if discrete), the previous action (one-hot, or
    controls from -1 to 1), the previous reward, and 1 if a rollout has just ended. An episode's rewards sum to the
    family's `return`. If the environment publishes an action mask, it is in `info["action_mask"]` and in
    `action_masks()`.

    Args:
        family: A family with rewards, in any form that `tasksuite.family` accepts.
        split: The split from which tasks are sampled.
        pay_practice: Whether adaptation rollouts have nonzero rewards. Their rewards are in the observation either way.
        render_mode: None or "rgb_array".
        **options: Options of the family.

    Raises:
        UsageError: If the family has no environment, has wrapper options, or fails validation.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(
        self,
        family: Any,
        split: str = "train",
        *,
        pay_practice: bool = False,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        resolved_family = factory.family(family, **options)
        self.family = _get_simulator_family(resolved_family)
        if render_mode not in (None, "rgb_array"):
            raise UsageError(f"render_mode must be None or 'rgb_array'; got {render_mode!r}.")
        resolved_family.validate_split(split)
        validate_episodes(resolved_family, split)
        self.split = split
        self.render_mode = render_mode
        self._config = self.family.get_trial_config(split)
        self._schedule = _schedule_rollouts(self._config.batches, pay_practice)

        inputs = self._config.interface.inputs
        targets = self._config.interface.targets
        self._discrete_input_start = int(inputs.start) if isinstance(inputs, Discrete) else None
        self._input_size = _get_encoded_size(inputs)
        action_size = _get_encoded_size(targets)
        self._discrete_action_count = action_size if isinstance(targets, Discrete) else 0
        self._observation_size = self._input_size + action_size + 2
        self.action_space = Discrete(action_size) if self._discrete_action_count else Box(-1.0, 1.0, (action_size,))
        self.observation_space = _create_observation_space(inputs, targets)
        self._envs: VectorEnv | None = None
        self._rollout_index = len(self._schedule)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start a trial on a new task.

        Args:
            seed: Seeds the sequence of tasks.
            options: `{"index": i}` selects the task of episode `i` of the split.

        Returns:
            The first observation, and `info` with the episode's "index" and any "action_mask".

        Raises:
            UsageError: If `options` has another key, or the index is not a non-negative integer.
        """
        super().reset(seed=seed)
        for key in options or {}:
            if key != "index":
                raise create_unknown_name_error("option of reset", key, ["index"])
        index = options["index"] if options else self.np_random.integers(2**62)
        if not isinstance(index, int | np.integer) or not 0 <= index < 2**63:
            raise UsageError(f"options['index'] must be an integer from 0 to 2**63 - 1; got {index!r}.")
        self.close()
        task_stream, self._data_stream = self.family.streams(self.split, [int(index)])
        self._envs = self.family.simulator(self.split, task_stream, 1)
        self._rollout_index = 0
        self._step_count = 0
        observation = self._encode_observation(self._start_rollout(self._envs))
        return observation, {"index": int(index)} | self._get_action_mask_info()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Apply `action`. The episode terminates when the last rollout ends, and is never truncated.

        Raises:
            gymnasium.error.ResetNeeded: Before the first `reset`, or after the trial has ended.
            UsageError: If `action` is invalid, a reward or an observation is not finite, or a rollout exceeds the
                horizon.
        """
        envs = self._envs
        if envs is None or self._rollout_index == len(self._schedule):
            raise gymnasium.error.ResetNeeded("Call reset to start a trial.")
        actions = self._batch_action(action)
        observations, rewards, terminated, truncated, info = envs.step(self._config.interface.to_env_actions(actions))
        self._step_count += 1
        reward = float(rewards[0])
        if not math.isfinite(reward):
            raise create_reward_error(reward, self._step_count)
        weighted_reward = reward * self._schedule[self._rollout_index].reward_weight
        self._action_masks.update(info, restarted=terminated | truncated)

        is_rollout_done = bool(terminated[0] or truncated[0])
        if is_rollout_done:
            self._rollout_index += 1
            self._step_count = 0
            # As in `Trial`, one-step rollouts continue from autoreset, because reseeding would cost more than a step.
            uses_autoreset = self._config.horizon == 1 and not self.family.updates
            if self._rollout_index < len(self._schedule) and not uses_autoreset:
                observations = self._start_rollout(envs)
        elif self._step_count >= self._config.horizon:
            raise create_horizon_error(self._config.horizon)

        observation = self._encode_observation(observations)
        if self._discrete_action_count:
            observation[self._input_size + int(action)] = 1
        else:
            observation[self._input_size : -2] = actions[0].clip(-1, 1)
        observation[-2] = reward
        observation[-1] = is_rollout_done
        is_trial_done = self._rollout_index == len(self._schedule)
        return observation, weighted_reward, is_trial_done, False, self._get_action_mask_info()

    def action_masks(self) -> np.ndarray:
        """Return whether each discrete action is allowed at the next step, for sb3-contrib's `MaskablePPO`.

        Raises:
            gymnasium.error.ResetNeeded: Before the first `reset`.
        """
        if self._envs is None:
            raise gymnasium.error.ResetNeeded("Call reset before action_masks.")
        mask = self._action_masks.mask
        return np.ones(self._discrete_action_count, bool) if mask is None else mask[0].copy()

    def render(self) -> Any:
        """Return the current frame as `height width 3`, or None if `render_mode` is None.

        Raises:
            gymnasium.error.ResetNeeded: Before the first `reset`.
            UsageError: If the family's environments do not render.
        """
        if self.render_mode is None:
            return None
        if self._envs is None:
            raise gymnasium.error.ResetNeeded("Call reset before render.")
        frame = self.family.frame(self._envs, 0)
        if frame is None:
            raise UsageError("The family's environments do not render. Construct them with render_mode='rgb_array'.")
        return frame

    def close(self) -> None:
        """Close the environment of the current task."""
        if self._envs is not None:
            self._envs.close()
        self._envs = None

    def _start_rollout(self, envs: VectorEnv) -> Any:
        """Reset `envs` for the trial's current rollout, store their action masks, and return the observations."""
        batch, index_in_batch, _ = self._schedule[self._rollout_index]
        stream = self._data_stream.fork(batch.stream_name).each(1, index_in_batch)
        observations, self._action_masks = self._config.reset_environments(envs, batch, stream)
        return observations

    def _batch_action(self, action: Any) -> np.ndarray:
        """Validate `action`, and return it with a leading axis of size 1."""
        actions = np.array([action])
        if self._discrete_action_count:
            is_integer = actions.shape == (1,) and actions.dtype.kind in "iu"
            is_valid = is_integer and 0 <= action < self._discrete_action_count
        else:
            is_valid = actions.shape[1:] == self.action_space.shape and np.isfinite(actions).all()
        if not is_valid:
            raise UsageError(f"The action {action!r} is not in {self.action_space}.")
        return actions

    def _encode_observation(self, observations: Any) -> np.ndarray:
        """Return an observation that holds `observations[0]`, with zeros for the action, reward and done flag."""
        encoded = np.zeros(self._observation_size, np.float32)
        if self._discrete_input_start is not None:
            encoded[observations[0] - self._discrete_input_start] = 1
            return encoded
        encoded[: self._input_size] = observations[0].ravel()
        if not np.isfinite(encoded).all():
            raise create_observation_error(self._step_count)
        return encoded

    def _get_action_mask_info(self) -> dict[str, Any]:
        mask = self._action_masks.mask
        return {} if mask is None else {ACTION_MASK: mask[0].astype(np.int8)}  # The dtype of `Discrete.sample`'s mask.
