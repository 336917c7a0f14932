"""A vector environment over a user's single Gymnasium environments, and queries on their wrapper chains."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Env, Space, Wrapper
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import FrameStackObservation, TimeLimit

from tasksuite.core.errors import UsageError
from tasksuite.rl.action_masks import ACTION_MASK, HAS_ACTION_MASK, read_action_mask
from tasksuite.rl.interface import Interface
from tasksuite.rl.observations import ObservationConverter, WrapperHints, get_space_signature, is_byte_image

AnyEnv = Env[Any, Any]


def iter_wrapper_chain(env: AnyEnv) -> Iterator[AnyEnv]:
    """Yield the wrappers of `env`, outermost first, and then the unwrapped environment."""
    while isinstance(env, Wrapper):
        yield env
        env = env.env
    yield env


def get_time_limit(env: AnyEnv) -> int | None:
    """Return the smallest step limit among the `TimeLimit` wrappers of `env`, or None if it has none."""
    limits = [wrapper._max_episode_steps for wrapper in iter_wrapper_chain(env) if isinstance(wrapper, TimeLimit)]
    return min(limits, default=None)


def get_wrapper_hints(env: AnyEnv) -> WrapperHints:
    """Return what the wrappers of `env` imply about the layout of its observations."""
    if not isinstance(env, Wrapper):
        return WrapperHints()
    inner = get_wrapper_hints(env.env)
    stack_shape = (env.stack_size, *inner.stack_shape) if isinstance(env, FrameStackObservation) else inner.stack_shape
    return WrapperHints(stack_shape, inner.wraps_images or is_byte_image(env.env.observation_space, inner))


class SharedEnvSpec(NamedTuple):
    """The spaces and the horizon that the environments of all tasks must share."""

    observation_space: Space[Any]
    action_space: Space[Any]
    converter: ObservationConverter
    interface: Interface  # Between `converter.space` and a learner.
    horizon: int

    def validate_env(self, env: AnyEnv) -> None:
        """Raise `UsageError` if `env` has other spaces, ignoring Box bounds, or a time limit above `horizon`."""
        comparisons = (
            ("observations", self.observation_space, env.observation_space),
            ("actions", self.action_space, env.action_space),
        )
        for name, expected_space, actual_space in comparisons:
            if get_space_signature(actual_space) != get_space_signature(expected_space):
                raise UsageError(
                    f"One task has {name} in {expected_space} and another in {actual_space}, but all tasks must share "
                    "their spaces. Pad them to the largest size, or make the size an option of the family."
                )
        time_limit = get_time_limit(env)
        if time_limit is not None and time_limit > self.horizon:
            raise UsageError(
                f"One task has a TimeLimit of {time_limit:,} steps, above the horizon of {self.horizon:,} that was "
                "inferred from other tasks. Use the same TimeLimit for all tasks."
            )


def _close_envs(envs: list[AnyEnv]) -> None:
    for env in envs:
        env.close()


def _to_scalar_reward(reward: Any) -> float:
    values = np.asarray(reward, float)
    if values.size != 1:
        raise UsageError(
            f"The environment returned a reward of shape {values.shape}. Reduce it to a scalar with "
            "gymnasium.wrappers.TransformReward."
        )
    return values.item()


class BarrierVectorEnv(VectorEnv):
    """Like `SyncVectorEnv` in `SAME_STEP` mode, but a finished sub-environment is not stepped until all have finished.

    A finished sub-environment therefore costs no time, and its state does not depend on the others. Observations are
    converted by `shared_spec.converter`, continuous actions are rescaled to each sub-environment's bounds, and `info`
    retains only final observations and action masks. The sub-environments are closed by `close` or garbage collection.

    Args:
        envs: The sub-environments.
        shared_spec: The spaces that they must all have.

    Raises:
        UsageError: If an environment does not match `shared_spec`.
    """

    metadata: dict[str, Any] = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, envs: Iterable[AnyEnv], shared_spec: SharedEnvSpec) -> None:
        self.envs: list[AnyEnv] = []
        self._finalizer = weakref.finalize(self, _close_envs, self.envs)
        for env in envs:
            self.envs.append(env)  # Before validation, so that an invalid environment is closed too.
            shared_spec.validate_env(env)
        self._shared_spec = shared_spec
        self.num_envs = len(self.envs)
        self.render_mode = self.envs[0].render_mode
        input_space = shared_spec.converter.space
        self.single_observation_space = input_space
        self.single_action_space = shared_spec.action_space
        self.observation_space = batch_space(input_space, self.num_envs)
        self.action_space = batch_space(shared_spec.action_space, self.num_envs)
        # Only a sub-environment whose action bounds differ from the shared ones needs its own interface.
        self._rescaling_interfaces = [
            None if env.action_space == shared_spec.action_space else Interface(input_space, env.action_space)
            for env in self.envs
        ]
        self._observations = np.zeros((self.num_envs, *(input_space.shape or ())), input_space.dtype)
        self._is_active = np.ones(self.num_envs, bool)
        self._action_masks: dict[int, np.ndarray] = {}  # By the index of each sub-environment that published one.

    def _record_state(self, index: int, observation: Any, info: dict[str, Any]) -> None:
        """Store the observation and the action mask of a state that is not final."""
        self._observations[index] = self._shared_spec.converter.convert(observation)
        action_mask = read_action_mask(self.envs[index], observation, info)
        if action_mask is None:
            self._action_masks.pop(index, None)
        else:
            self._action_masks[index] = action_mask

    def _get_action_mask_info(self) -> dict[str, Any]:
        if not self._action_masks:
            return {}
        indices = list(self._action_masks)
        published_masks = np.stack(list(self._action_masks.values()))
        masks = np.ones((self.num_envs, published_masks.shape[1]), bool)
        masks[indices] = published_masks
        has_mask = np.zeros(self.num_envs, bool)
        has_mask[indices] = True
        return {ACTION_MASK: masks, HAS_ACTION_MASK: has_mask}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Reset every sub-environment. `seed` is None or one seed per sub-environment. `options` is ignored."""
        for index, env in enumerate(self.envs):
            self._record_state(index, *env.reset(seed=None if seed is None else seed[index]))
        self._is_active[:] = True
        return self._observations.copy(), self._get_action_mask_info()

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        rewards = np.zeros(self.num_envs)
        terminated = np.zeros(self.num_envs, bool)
        truncated = np.zeros(self.num_envs, bool)
        for index in np.flatnonzero(self._is_active).tolist():
            action = actions[index]
            interface = self._rescaling_interfaces[index]
            if interface:
                action = interface.to_env_actions(self._shared_spec.interface.to_learner_actions(action[None]))[0]
            observation, reward, terminated[index], truncated[index], env_info = self.envs[index].step(action)
            rewards[index] = reward if isinstance(reward, float) else _to_scalar_reward(reward)
            if terminated[index] or truncated[index]:
                self._observations[index] = self._shared_spec.converter.convert(observation)
            else:
                self._record_state(index, observation, env_info)
        done = terminated | truncated
        info: dict[str, Any] = {}
        if done.any():
            info = {"final_obs": self._observations.copy(), "_final_obs": done}
            for index in np.flatnonzero(done).tolist():
                self._record_state(index, *self.envs[index].reset())
            self._is_active &= ~done
            if not self._is_active.any():
                self._is_active[:] = True
        return self._observations.copy(), rewards, terminated, truncated, info | self._get_action_mask_info()

    def render(self) -> tuple[Any, ...]:
        return tuple(env.render() for env in self.envs)

    def close_extras(self, **_: Any) -> None:
        self._finalizer()
