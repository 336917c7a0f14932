"""`Trial`, which presents a vector environment as an `Episode`. A trial is all rollouts of one task, as in RL²."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from tasksuite.core.errors import DivergedError, UsageError
from tasksuite.core.rng import Stream
from tasksuite.predictions import Prediction, apply_action_mask
from tasksuite.protocol import Evidence, Key, Query, Step
from tasksuite.rl.action_masks import ActionMaskTracker
from tasksuite.rl.interface import Interface
from tasksuite.sampling.item_transforms import add_gaussian_noise

# Maps observations and the step index within the rollout to actions in the environment's units. Both arrays have shape
# `task rollout ...`.
ExpertPolicy = Callable[[np.ndarray, int], np.ndarray]


def create_observation_error(step_count: int) -> UsageError:
    """Return the error for a NaN or infinite observation after `step_count` steps of a rollout."""
    return UsageError(
        f"The environment returned an observation that is not finite, after {step_count} steps. Clip it, or end the "
        "rollout earlier."
    )


def create_reward_error(reward: float, step_count: int) -> UsageError:
    """Return the error for a NaN or infinite `reward` at step `step_count` of a rollout."""
    return UsageError(f"The environment returned a reward of {reward} at step {step_count}. Rewards must be finite.")


def create_horizon_error(horizon: int) -> UsageError:
    """Return the error for a rollout that has neither terminated nor been truncated after `horizon` steps."""
    return UsageError(
        f"The environment has no time limit: a rollout did not end within {horizon:,} steps. Truncate it, as "
        "gymnasium.wrappers.TimeLimit does."
    )


class RolloutBatch(NamedTuple):
    """Rollouts of one task that start together. The next batch starts when all of them have ended."""

    rollout_count: int
    is_adaptation: bool  # The rewards of adaptation rollouts do not count towards `return`.
    batch_index: int  # Adaptation batches and scored batches are indexed separately.

    @property
    def stream_name(self) -> str:
        """The name from which this batch's random streams are forked. Changing it changes the episodes."""
        return f"{'practice' if self.is_adaptation else 'scored'} {self.batch_index}"


class TrialConfig(NamedTuple):
    """The settings that all trials of one split share. `Interactive` documents each."""

    interface: Interface
    batches: tuple[RolloutBatch, ...]
    horizon: int
    ways: int  # The number of arms, or 0 if the family has no `ways`.
    info_metrics: tuple[str, ...]
    seed_bits: int
    get_reset_options: Callable[[bool], dict[str, Any] | None]  # Its argument is `RolloutBatch.is_adaptation`.

    def reset_environments(self, envs: VectorEnv, batch: RolloutBatch, stream: Stream) -> tuple[Any, ActionMaskTracker]:
        """Start rollouts of `batch`, seeded by the keys of `stream`. Return their observations and action masks."""
        seeds: Any = (stream.keys.flatten() & (2**self.seed_bits - 1)).tolist()
        observations, info = envs.reset(seed=seeds, options=self.get_reset_options(batch.is_adaptation))
        return observations, ActionMaskTracker(envs, info)


class Trial:
    """An episode that runs batches of rollouts for several tasks, with one round per environment step.

    A finished rollout is masked until its whole batch has finished. Each batch has separate seeds for the environments
    and for action sampling, so no task depends on the length of another task's rollouts.

    Args:
        create_simulator: Maps a number of copies per task to a vector environment, as `Interactive.simulator` does.
        config: The settings of the trial.
        data_stream: One key per task, for reset seeds and observation noise.
        create_expert: Returns the expert policy, if the family has one.

    Attributes:
        envs: The vector environment of the current batch.
        noise_std: The standard deviation of Gaussian observation noise, which is resampled at every step.
        device: If set before `start`, a simulator that declares `supports_torch` is moved to this device and stepped
            there. Its rewards, observations and actions are then not validated.
    """

    envs: VectorEnv

    def __init__(
        self,
        create_simulator: Callable[[int], VectorEnv],
        config: TrialConfig,
        data_stream: Stream,
        create_expert: Callable[[], ExpertPolicy] | None = None,
    ) -> None:
        self.noise_std = 0.0
        self.device: torch.device | None = None
        self._get_simulator = cache(create_simulator)
        self._config = config
        self._data_stream = data_stream
        self._task_count = len(data_stream.keys)
        self._create_expert = create_expert
        self._xp: Any = np  # The simulator's array namespace: `numpy`, or `torch` on a device.
        self._rollout_counts_on_device = set[int]()  # Identifies the cached simulators that are on `device`.
        self._convert_actions: Callable[[Tensor], Any] = config.interface.to_env_actions

    def get_privileged_info(self) -> Callable[[], Tensor]:
        """Return a function that gives the expert's next actions, of shape `task rollout ...`, in the learner's units.

        The expert sees the true observations, without noise or any wrapper's transform.
        """
        assert self._create_expert is not None, "Only a family whose spec names an expert has privileged information."
        expert = self._create_expert()

        def compute_expert_actions() -> Tensor:
            actions = expert(self._observations.numpy(), self._step_count)
            flat_actions = self._config.interface.to_learner_actions(actions.reshape(-1, *actions.shape[2:]))
            return flat_actions.unflatten(0, self._observations.shape[:2])

        return compute_expert_actions

    def start(self) -> tuple[Evidence, Query]:
        """Start or restart the trial. Return empty evidence, and the initial observations as the query."""
        self._action_streams: dict[int, Stream] = {}
        self._first_round_stream: Stream | None = None
        self._metric_values: dict[str, list[Tensor]] = {name: [] for name in self._config.info_metrics}
        self._start_batch(0)
        empty_x = self._query.x[:, :0]
        empty_mask = self._query.mask[:, :0]
        action_space = self._config.interface.targets
        empty_actions = torch.from_numpy(np.zeros((*empty_mask.shape, *(action_space.shape or ())), action_space.dtype))
        evidence = Evidence(
            x=empty_x,
            y=empty_actions.to(empty_x.device, non_blocking=True),
            reward=empty_mask.float(),
            done=empty_mask,
            mask=empty_mask,
            ways=self._way_mask,
            terminal=empty_mask,
            after=empty_x,
            unlabelled=empty_mask,
            descriptions=self._empty_descriptions,
        )
        return evidence, self._query

    def step(self, prediction: Prediction, stream: Stream) -> Step:
        """Sample actions from `prediction`, and step every environment once.

        Args:
            prediction: The policy for the last query, over `task rollout`.
            stream: One key per task, for sampling actions.

        Returns:
            The actions and rewards, and the next evidence and query unless the trial has ended.

        Raises:
            UsageError: If a reward or an observation is not finite, or a rollout exceeds the horizon.
            DivergedError: If a sampled action is not finite.
        """
        batch = self._batch
        action_mask = None if self._action_masks.mask is None else self._group_by_task(self._action_masks.mask)
        actions = self._sample_actions(apply_action_mask(prediction, action_mask), stream)
        evidence, observations = self._step_environments(actions)
        key = Key(actions, evidence.reward)
        if self._is_active.any():  # On a GPU, this is the only synchronization with the host.
            if self._step_count >= self._config.horizon:
                raise create_horizon_error(self._config.horizon)
            self._set_observations(observations)
            return Step(key, (evidence, self._query), batch.is_adaptation, action_mask=action_mask)

        if not batch.is_adaptation:
            for name, max_values in self._max_info_values.items():
                self._metric_values[name].append(self._group_by_task(max_values))
        next_position = self._batch_position + 1
        if next_position == len(self._config.batches):
            scores = {name: torch.cat(values, 1).mean(1) for name, values in self._metric_values.items()}
            return Step(key, None, scores=scores, action_mask=action_mask)
        # One-step rollouts all end together, so they continue from autoreset. Reseeding would cost more than a step.
        uses_autoreset = self._config.horizon == 1 and self._config.batches[next_position].batch_index > 0
        self._start_batch(next_position, observations if uses_autoreset else None)
        return Step(key, (evidence, self._query), batch.is_adaptation, action_mask=action_mask)

    def _start_batch(self, position: int, autoreset_observations: Tensor | None = None) -> None:
        """Start `config.batches[position]`, with a seeded reset unless `autoreset_observations` is passed."""
        self._batch_position = position
        self._batch = self._config.batches[position]
        self._step_count = 0
        self.envs = self._get_simulator(self._batch.rollout_count)
        self._move_simulator_to_device()
        device = self.device if self._xp is torch else "cpu"
        self._is_active = self._xp.ones(self.envs.num_envs, dtype=bool, device=device)
        if position == 0:
            self._way_mask = torch.ones(self._task_count, self._config.ways, dtype=torch.bool, device=device)
            self._empty_descriptions = self._way_mask[..., None][..., :0]
        self._max_info_values = {name: np.full(self.envs.num_envs, -np.inf) for name in self._config.info_metrics}
        self._set_observations(self._reset_environments() if autoreset_observations is None else autoreset_observations)

    def _move_simulator_to_device(self) -> None:
        if self.device is None or not getattr(self.envs, "supports_torch", False):
            return
        if self._batch.rollout_count not in self._rollout_counts_on_device:
            self._rollout_counts_on_device.add(self._batch.rollout_count)
            cast(Any, self.envs).to(self.device)
            self._xp = torch
            self._convert_actions = self._config.interface.create_action_converter(self.device)

    def _reset_environments(self) -> Tensor:
        autoreset_mode = self.envs.metadata.get("autoreset_mode")
        if autoreset_mode != AutoresetMode.SAME_STEP:  # In the other modes, some steps would be resets.
            raise ValueError(
                f"simulator must return a vector environment with AutoresetMode.SAME_STEP; got {autoreset_mode}."
            )
        stream = self._data_stream.fork(self._batch.stream_name).each(self._batch.rollout_count)
        observations, self._action_masks = self._config.reset_environments(self.envs, self._batch, stream)
        return self._convert_observations(observations)

    def _set_observations(self, observations: Tensor) -> None:
        self._observations = observations
        self._query = Query(self._add_noise(observations), self._group_by_task(self._is_active), self._way_mask)

    def _sample_actions(self, prediction: Prediction, stream: Stream) -> Tensor:
        if self._first_round_stream is None:
            self._first_round_stream = stream  # Later rounds' streams depend on the length of other tasks' rollouts.
        rollout_count = self._batch.rollout_count
        if rollout_count not in self._action_streams:
            self._action_streams[rollout_count] = self._first_round_stream.each(rollout_count)
        step_stream = self._action_streams[rollout_count].fork(f"{self._batch.stream_name} {self._step_count}")
        actions = prediction.sample(step_stream).detach()
        if self._xp is torch:  # Checking would synchronize with the host, and a NaN shows in the loss.
            return actions
        actions = actions.cpu()
        if actions.is_floating_point() and not np.isfinite(actions.numpy()).all():
            raise DivergedError(f"The learner sampled an action that is NaN or infinite at step {self._step_count}.")
        return actions

    def _step_environments(self, actions: Tensor) -> tuple[Evidence, Tensor]:
        """Apply `actions`. Return the transition as evidence, and the observations after any autoreset."""
        env_actions = self._convert_actions(actions.flatten(0, 1))
        env_observations, rewards, terminated, truncated, info = self.envs.step(env_actions)
        self._step_count += 1
        rewards = self._xp.asarray(self._xp.where(self._is_active, rewards, 0), dtype=self._xp.float32)
        if self._xp is np and not np.isfinite(rewards).all():
            raise create_reward_error(rewards[~np.isfinite(rewards)][0], self._step_count)
        observations = self._convert_observations(env_observations)
        is_reset = terminated | truncated
        done = is_reset & self._is_active
        grouped_done = self._group_by_task(done)
        evidence = Evidence(
            x=self._query.x,
            y=actions,
            reward=self._group_by_task(rewards),
            done=grouped_done,
            mask=self._query.mask,
            ways=self._way_mask,
            terminal=self._group_by_task(terminated & self._is_active),
            after=self._add_noise(self._get_final_observations(observations, done, info)),
            unlabelled=grouped_done & False,
            descriptions=self._empty_descriptions,
        )
        self._update_info_metrics(done, info)
        self._action_masks.update(info, restarted=is_reset)
        self._is_active = self._is_active & ~done
        return evidence, observations

    def _get_final_observations(self, observations: Tensor, done: np.ndarray, info: dict[str, Any]) -> Tensor:
        """Return `observations` with `info["final_obs"]` in place of each autoreset observation."""
        if self._xp is torch:
            trailing_ones = [1] * (observations.ndim - 2)
            done_mask = self._group_by_task(done).view(*observations.shape[:2], *trailing_ones)
            return torch.where(done_mask, self._group_by_task(info["final_obs"]), observations)
        if not done.any():
            return observations
        flat_observations = observations.numpy().reshape(-1, *observations.shape[2:]).copy()
        final_observations = info["final_obs"][done]
        if final_observations.dtype == object:  # As in Gymnasium's `SyncVectorEnv`.
            final_observations = np.stack(final_observations)
        flat_observations[done] = final_observations
        return self._convert_observations(flat_observations)

    def _update_info_metrics(self, done: np.ndarray, info: dict[str, Any]) -> None:
        """Update each active rollout's running maximum of every `info` entry that is reported as a metric."""
        for name, max_values in self._max_info_values.items():
            values = np.where(done, info.get("final_info", {}).get(name, -np.inf), info.get(name, -np.inf))
            np.maximum(max_values, values, out=max_values, where=self._is_active)

    def _group_by_task(self, values: Any) -> Tensor:
        """Return `values`, of shape `env ...`, as a tensor view of shape `task rollout ...`."""
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
        return tensor.view(self._task_count, self._batch.rollout_count, *tensor.shape[1:])

    def _convert_observations(self, observations: Any) -> Tensor:
        if self._xp is torch:
            return self._group_by_task(observations)
        tensor = self._config.interface.convert_observations(observations)
        if tensor.is_floating_point() and not np.isfinite(tensor.numpy()[self._is_active]).all():
            raise create_observation_error(self._step_count)
        return self._group_by_task(tensor)

    def _add_noise(self, observations: Tensor) -> Tensor:
        if not self.noise_std:
            return observations
        step_stream = self._data_stream.fork(f"noise {self._batch.stream_name} {self._step_count}")
        return add_gaussian_noise(observations, self.noise_std, step_stream.each(self._batch.rollout_count))
