"""Inspects a sample of a user's environments: their API, their spaces and the length of their rollouts."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from tasksuite.core.errors import UsageError
from tasksuite.rl.action_masks import read_action_mask
from tasksuite.rl.interface import Interface
from tasksuite.rl.observations import (
    ObservationConverter,
    create_converter,
    create_float_box,
    create_version_1_converter,
)
from tasksuite.rl.vector_env import AnyEnv, SharedEnvSpec, get_time_limit, get_wrapper_hints, iter_wrapper_chain

DEFAULT_HORIZON = 10_000  # Applies unless all tasks have the same TimeLimit.
GYMNASIUM_API_ADVICE = (
    "Subclass gymnasium.Env, where reset(self, *, seed=None, options=None) returns (observation, info), and step "
    "returns (observation, reward, terminated, truncated, info)."
)
_MAKE_WRAPPERS = (TimeLimit, OrderEnforcing, PassiveEnvChecker)  # Those that `gymnasium.make` adds.


class InspectionResult(NamedTuple):
    """The spaces, the horizon and the rollout length that are inferred from a sample of a family's environments."""

    shared_spec: SharedEnvSpec
    rollout_length: int  # The largest time limit or measured length, for estimating memory.


def _copy_seeded_space(space: Space[Any]) -> Space[Any]:
    space = deepcopy(space)
    space.seed(0)
    return space


def _sample_action(action_space: Space[Any], action_mask: np.ndarray | None) -> Any:
    return action_space.sample() if action_mask is None else action_space.sample(action_mask.astype(np.int8))


def _detect_old_api(env: AnyEnv) -> str | None:
    """Return how `env` follows the API of Gym before version 0.26, or None if it follows Gymnasium's."""
    try:
        signature(env.reset).bind(seed=0, options=None)
    except TypeError:
        return "reset does not take `seed` and `options`"
    reset_result = env.reset(seed=0)
    if not (isinstance(reset_result, tuple) and len(reset_result) == 2 and isinstance(reset_result[1], dict)):
        return "reset does not return (observation, info)"
    action = _sample_action(_copy_seeded_space(env.action_space), read_action_mask(env, *reset_result))
    step_result = env.step(action)
    if not (isinstance(step_result, tuple) and len(step_result) == 5):
        return "step does not return five values"
    return None


def _validate_api(env: AnyEnv) -> None:
    env_name = type(env.unwrapped).__name__
    violation = None
    try:
        violation = _detect_old_api(env)
    except UsageError:
        raise
    except Exception as error:
        with suppress(Exception):  # Wrappers raise unrelated errors on the old API, so retry without them.
            violation = _detect_old_api(env.unwrapped)
        if not violation:
            raise UsageError(
                f"{env_name} raised {type(error).__name__} ({error}) in reset(seed=0) or the first step. It is reset "
                "without options, so it must store its task in an attribute."
            ) from error
    if violation:
        raise UsageError(f"{env_name} follows the old Gym API: its {violation}. {GYMNASIUM_API_ADVICE}")


def _validate_initial_observation(env: AnyEnv, converter: ObservationConverter) -> None:
    observation, _ = env.reset(seed=0)
    space = converter.space
    with suppress(TypeError, ValueError, LookupError, UsageError):
        converted = np.asarray(converter.convert(observation), float)
        if converted.shape == space.shape and (isinstance(space, Box) or 0 <= converted < space.n):
            return
    raise UsageError(
        f"reset returned {observation!r:.80}, which is not in the observation_space, {env.observation_space}. "
        "Correct the observation or the space."
    )


def _validate_no_shadowed_attribute(env: AnyEnv) -> None:
    """Reject `env.gravity = 5` on a result of `gymnasium.make`, which sets the attribute on a wrapper only."""
    for wrapper in iter_wrapper_chain(env):
        if type(wrapper) not in _MAKE_WRAPPERS:
            continue
        for name in vars(wrapper):
            if name != "env" and not name.startswith("_") and hasattr(env.unwrapped, name):
                raise UsageError(
                    f"The attribute {name} is set on the {type(wrapper).__name__} wrapper, where it has no effect on "
                    f"the environment. Set env.unwrapped.{name}."
                )


def _measure_rollout_length(env: AnyEnv, repeat_action: bool) -> int:
    """Return the length of a rollout of random actions. `repeat_action` repeats each one until it is masked."""
    observation, info = env.reset(seed=0)
    action_space = _copy_seeded_space(env.action_space)
    action = action_space.sample()
    for step in range(1, DEFAULT_HORIZON + 1):
        action_mask = read_action_mask(env, observation, info)
        is_masked = action_mask is not None and not action_mask[action - getattr(action_space, "start", 0)]
        if is_masked or not repeat_action:
            action = _sample_action(action_space, action_mask)
        observation, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            return step
    raise UsageError(
        f"{type(env.unwrapped).__name__} has no time limit: a rollout did not end within {DEFAULT_HORIZON:,} steps. "
        "Return gymnasium.wrappers.TimeLimit(env, steps)."
    )


def _create_shared_converter(envs: Sequence[AnyEnv], adapter_version: int) -> ObservationConverter:
    """Return one observation converter for all `envs`. Its Box is unbounded if their observation spaces differ."""
    observation_space = envs[0].observation_space
    if adapter_version == 1:
        converter = create_version_1_converter(observation_space)
    else:
        converter = create_converter(observation_space, get_wrapper_hints(envs[0]))
    if isinstance(converter.space, Box) and any(env.observation_space != observation_space for env in envs):
        infinity = np.full(converter.space.shape, np.inf)  # The widest bounds cannot be inferred from a sample.
        return converter._replace(space=create_float_box(-infinity, infinity))
    return converter


def inspect_environments(envs: Sequence[AnyEnv], adapter_version: int) -> InspectionResult:
    """Infer the spaces, the horizon and the rollout length of a family from a sample of its environments.

    Args:
        envs: One new environment for each of a few tasks.
        adapter_version: The value of `family.adapter_version`, which selects the observation converter.

    Raises:
        UsageError: If the environments differ in their spaces, or do not follow Gymnasium's API.
    """
    first_env = envs[0]
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(first_env, name, None), Space):
            raise UsageError(f"{type(first_env.unwrapped).__name__} has no {name}. Set it to one of gymnasium.spaces.")
    converter = _create_shared_converter(envs, adapter_version)
    time_limits = {get_time_limit(env) for env in envs}
    max_time_limit = max(limit or 0 for limit in time_limits)
    horizon = max_time_limit if len(time_limits) == 1 and max_time_limit else max(max_time_limit, DEFAULT_HORIZON)
    interface = Interface(converter.space, first_env.action_space)
    shared_spec = SharedEnvSpec(first_env.observation_space, first_env.action_space, converter, interface, horizon)
    for env in envs:
        shared_spec.validate_env(env)
        _validate_no_shadowed_attribute(env)
    _validate_api(first_env)
    _validate_initial_observation(first_env, converter)
    unlimited_envs = [env for env in envs if get_time_limit(env) is None][:2]
    lengths = [_measure_rollout_length(env, repeat) for env in unlimited_envs for repeat in (False, True)]
    return InspectionResult(shared_spec, max([max_time_limit, *lengths]))
