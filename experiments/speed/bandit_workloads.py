"""Workload F: stepping 1,024 five-armed bandits through the `VectorEnv` interface."""

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from benchmark import Benchmark, Workload
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

ENV_COUNT = 1024


class PlainBandit(gymnasium.Env[int, int]):
    """A minimal Bernoulli bandit."""

    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(5)

    def __init__(self) -> None:
        self.probabilities = self.np_random.random(5).tolist()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        return 0, float(self.np_random.random() < self.probabilities[action]), False, False, {}


def prepare_steps(envs: VectorEnv) -> Benchmark:
    envs.reset(seed=0)
    action_batches = np.random.default_rng(0).integers(5, size=(64, ENV_COUNT))
    return Benchmark(lambda: [envs.step(actions) for actions in action_batches], len(action_batches))


def prepare_tasksuite() -> Benchmark:
    return prepare_steps(gymnasium.make_vec("tasksuite.environments:tasksuite/Bandit-v0", ENV_COUNT))


def prepare_sync_vector_env() -> Benchmark:
    return prepare_steps(SyncVectorEnv([PlainBandit] * ENV_COUNT, autoreset_mode=AutoresetMode.SAME_STEP))


def list_workloads() -> Iterator[tuple[str, Workload]]:
    implementations = {"tasksuite": prepare_tasksuite, "SyncVectorEnv": prepare_sync_vector_env}
    yield "F", Workload("Stepping 1,024 bandits", implementations)
