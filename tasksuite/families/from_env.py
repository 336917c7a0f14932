"""Families that are defined by a function that returns a Gymnasium environment."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any
from weakref import WeakValueDictionary

import numpy as np
from gymnasium import Env
from gymnasium.vector import VectorEnv
from pydantic import Field

from tasksuite.core.errors import UsageError
from tasksuite.core.rng import Stream, create_numpy_generator
from tasksuite.families.function_base import FunctionFamily
from tasksuite.rl.family import Interactive
from tasksuite.rl.inspection import GYMNASIUM_API_ADVICE, InspectionResult, inspect_environments
from tasksuite.rl.interface import Interface
from tasksuite.rl.vector_env import AnyEnv, BarrierVectorEnv

_MAX_OPEN_ENVS = 128  # In one evaluation batch, since each environment may hold a physics engine.
_MAX_OBSERVATION_VALUES = 2**25  # In all trials of one evaluation batch.
_INSPECTED_TASKS_PER_SPLIT = 3


def is_environment(value: Any, function_name: str) -> bool:
    """Return whether `value` is a `gymnasium.Env`.

    Args:
        value: The result of a user's family function.
        function_name: The name of that function, for error messages.

    Raises:
        UsageError: If `value` is a vector environment, an environment class, or another object with `reset` and `step`.
    """
    if isinstance(value, VectorEnv):
        raise UsageError(
            f"{function_name} returns a vector environment. Return a single one, or subclass tasksuite.Interactive."
        )
    if isinstance(value, type) and issubclass(value, Env):
        raise UsageError(
            f"{function_name} returns the class {value.__name__}. Return an instance: {value.__name__}(...)."
        )
    if isinstance(value, Env):
        return True
    if all(callable(getattr(value, method_name, None)) for method_name in ("reset", "step")):
        raise UsageError(
            f"{function_name} returns a {type(value).__name__}, which is not a gymnasium.Env. {GYMNASIUM_API_ADVICE}"
        )
    return False


@dataclass(frozen=True)
class EnvFunctionFamily(FunctionFamily, Interactive):
    """Calls a function once per environment. All calls for one task receive generators in the same state."""

    version = 2

    adapter_version: Annotated[int, Field(ge=1, le=2)] = field(default=2, kw_only=True)
    """The version of the environment adapter. Runs of format 1 use version 1, in which reset seeds have 63 bits and
    an image that does not have exactly three axes is flattened."""

    @property
    def seed_bits(self) -> int:
        """The number of bits in the seeds that are passed to an environment's `reset`.

        Version 1 of the environment adapter, which runs in storage format 1 use, always passed 63 bits.
        """
        return 63 if self.adapter_version == 1 else super().seed_bits

    @cached_property
    def _live_envs(self) -> WeakValueDictionary[int, AnyEnv]:
        """The unwrapped environments that the function has returned to this family, by `id`."""
        return WeakValueDictionary()

    def _create_env(self, split: str, task_key: int) -> AnyEnv:
        function = type(self).function
        env = function(create_numpy_generator(task_key), **self.get_arguments(split))
        if not is_environment(env, function.__name__):
            raise UsageError(f"{function.__name__} returned {env!r:.40} for a task of {split}. Return an environment.")
        if id(env.unwrapped) in self._live_envs:
            raise UsageError(
                f"{function.__name__} returned the same environment twice, but tasks run in parallel. Construct a new "
                "environment in each call."
            )
        self._live_envs[id(env.unwrapped)] = env.unwrapped
        return env

    @cached_property
    def _inspection(self) -> InspectionResult:
        """The spaces and rollout lengths that are measured on a few environments of each split."""
        with ExitStack() as stack:
            envs = []
            for split in self.splits:
                for task_key in Stream.of(split, 0).each(_INSPECTED_TASKS_PER_SPLIT).keys.tolist():
                    env = self._create_env(split, task_key)
                    stack.callback(env.close)
                    envs.append(env)
            return inspect_environments(envs, self.adapter_version)

    @property
    def interface(self) -> Interface:
        """The observation and action spaces that all sampled environments share."""
        return self._inspection.shared_spec.interface

    @property
    def longest(self) -> int:
        """The maximum number of steps in a rollout (the horizon)."""
        return self._inspection.shared_spec.horizon

    @property
    def max_batch_size(self) -> int:
        """The maximum number of tasks in an evaluation batch, which bounds the open environments and the memory."""
        rollout_counts = [batch.rollout_count for batch in self.batches] or [1]
        envs_per_task = sum(set(rollout_counts))  # Batches of equal size reuse one vector environment.
        observation_size = math.prod(self.interface.inputs.shape or ())
        values_per_task = self._inspection.rollout_length * sum(rollout_counts) * observation_size
        return max(1, min(_MAX_OPEN_ENVS // envs_per_task, _MAX_OBSERVATION_VALUES // values_per_task))

    def validate_split(self, split: str) -> dict[str, int]:
        excluded_classes = super().validate_split(split)
        _ = self._inspection  # Raises if the sampled environments are invalid.
        return excluded_classes

    def simulator(self, split: str, task: Stream, copies: int) -> BarrierVectorEnv:
        """Return a vector environment with `copies` environments for each task in `task`."""
        task_keys = task.keys.repeat_interleave(copies).tolist()
        envs = (self._create_env(split, task_key) for task_key in task_keys)
        return BarrierVectorEnv(envs, self._inspection.shared_spec)

    def frame(self, envs: Any, env: int) -> np.ndarray | None:
        """Return an RGB rendering of the environment at index `env`, or None if it does not render to arrays."""
        return np.array(envs.envs[env].render()) if envs.render_mode == "rgb_array" else None
