"""Workloads L: sampling a training batch of each family, and stepping each environment, at two batch sizes."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, product
from typing import Any

import gymnasium
import numpy as np
import torch
from bandit_workloads import PlainBandit
from benchmark import Benchmark, Workload
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor
from torch.nn import functional

import tasksuite as ts

BATCH_SIZES = (32, 320)


def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def sample_sinusoids(task_count: int) -> tuple[Tensor, Tensor]:
    x = sample_uniform(-5, 5, task_count, 30, 1)
    amplitudes = sample_uniform(0.1, 5, task_count, 1, 1)
    phases = sample_uniform(0, math.pi, task_count, 1, 1)
    return x, amplitudes * (x - phases).sin()


def sample_sinusoids_and_lines(task_count: int) -> tuple[Tensor, Tensor]:
    x, sinusoids = sample_sinusoids(task_count)
    lines = sample_uniform(-3, 3, task_count, 1, 1) * x + sample_uniform(-3, 3, task_count, 1, 1)
    return x, torch.where(torch.rand(task_count, 1, 1) < 0.5, sinusoids, lines) + 0.3 * torch.randn_like(x)


def sample_gaussian_processes(task_count: int) -> tuple[Tensor, Tensor]:
    x = sample_uniform(-2, 2, task_count, 35, 1)
    length_scales = sample_uniform(0.1, 0.6, task_count, 1, 1)
    amplitudes = sample_uniform(0.1, 1, task_count, 1, 1)
    covariance = amplitudes**2 * (-0.5 * ((x - x.mT) / length_scales) ** 2).exp() + 0.02**2 * torch.eye(35)
    return x, torch.linalg.cholesky(covariance) @ torch.randn_like(x)


def sample_gaussian_mixtures(task_count: int) -> Tensor:
    weights = sample_uniform(0.5, 1.5, task_count, 4) * (torch.arange(4) <= torch.randint(4, (task_count, 1)))
    components = torch.multinomial(weights, 25, replacement=True)[..., None].expand(-1, -1, 2)
    means = sample_uniform(-2, 2, task_count, 4, 2)
    stds = sample_uniform(math.log(0.1), math.log(0.6), task_count, 4, 2).exp()
    return torch.normal(means.gather(1, components), stds.gather(1, components))


def sample_classes(images: Tensor, task_count: int) -> Tensor:
    """Sample five classes of six items for each task, from `images` of shape `class item ...`."""
    class_indices = torch.rand(task_count, len(images)).topk(5).indices
    item_indices = torch.rand(task_count, 5, images.shape[1]).topk(6).indices
    return images[class_indices[..., None], item_indices]


def sample_rotations(images: Tensor, task_count: int) -> Tensor:
    """Sample 15 rotations of one image for each task, from `images` of shape `class item ...`."""
    x = images.flatten(0, 1)[torch.randint(images.shape[:2].numel(), (task_count,))].repeat_interleave(15, 0)
    angles = (sample_uniform(-1.57, 1.57, task_count, 15) + sample_uniform(0, 6.28, task_count, 1)).flatten()
    matrices = torch.stack([angles.cos(), -angles.sin(), 0 * angles, angles.sin(), angles.cos(), 0 * angles], 1)
    grid = functional.affine_grid(matrices.view(-1, 2, 3), list(x.shape), align_corners=False)
    return functional.grid_sample(x, grid, "bicubic", "border", align_corners=False)


# Family name -> (plain sampler, the family whose training images it takes, if any).
PLAIN_SAMPLERS: dict[str, tuple[Callable[..., object], str | None]] = {
    "sinusoid": (sample_sinusoids, None),
    "sine-line": (sample_sinusoids_and_lines, None),
    "gp": (sample_gaussian_processes, None),
    "density-2d": (sample_gaussian_mixtures, None),
    "omniglot": (sample_classes, "omniglot"),
    "cifar-fs": (sample_classes, "cifar-fs"),
    "pose": (sample_rotations, "omniglot"),
}


def prepare_plain_sampling(family: str, task_count: int) -> Benchmark:
    sampler, image_family = PLAIN_SAMPLERS[family]
    if image_family is None:
        return Benchmark(partial(sampler, task_count))
    pool = ts.family(image_family).pool("train")
    images = pool.take(pool.starts[:, None] + torch.arange(int(pool.sizes.min())))
    return Benchmark(partial(sampler, images, task_count))


def prepare_sampling(family: str, task_count: int) -> Benchmark:
    """Batches come from the trainer's source, which prefetches many steps at once if episodes are small."""
    options = {"train.tasks": task_count, "train.pool": 0, "train.shots": (), "train.queries": None}
    batch_source = ts.Trainer(family, "cnp", options | {"train.device": "cpu"}).strategies[0].batch_source
    steps = count()

    def sample_batches() -> None:
        for _ in range(64):
            batch_source.get_batch(next(steps))

    return Benchmark(sample_batches, 64)


class PlainEnv(gymnasium.Env[Any, Any]):
    """Base class for fixed-horizon environments. A subclass defines `initial_state` and `compute_transition`."""

    horizon = 10

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.state = self.initial_state
        self.step_count = 0
        return self.state, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.state, reward = self.compute_transition(action)
        self.step_count += 1
        return self.state, reward, False, self.step_count == self.horizon, {}


class PlainTabularMDP(PlainEnv):
    observation_space = Discrete(10)
    action_space = Discrete(5)
    initial_state = 0

    def __init__(self) -> None:
        self.mean_rewards = self.np_random.normal(1, 1, (10, 5))
        self.transition_cdfs = self.np_random.dirichlet([1] * 10, (10, 5)).cumsum(-1)

    def compute_transition(self, action: int) -> tuple[int, float]:
        next_state = self.transition_cdfs[self.state, action, :-1].searchsorted(self.np_random.random())
        return next_state, self.mean_rewards[self.state, action] + self.np_random.normal()


class PlainNavigation(PlainEnv):
    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Box(-0.1, 0.1, (2,))
    initial_state = np.zeros(2, np.float32)
    goal = (0.3, -0.2)
    horizon = 100

    def compute_transition(self, action: np.ndarray) -> tuple[np.ndarray, float]:
        next_state = self.state + action.clip(-0.1, 0.1)
        return next_state, -math.dist(next_state, self.goal)


class PlainDarkRoom(PlainEnv):
    observation_space = Box(0, 8, (2,))
    action_space = Discrete(5)
    initial_state = (4, 4)
    goal = (1, 7)
    horizon = 20

    def compute_transition(self, action: int) -> tuple[tuple[int, int], float]:
        dx, dy = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))[action]
        next_state = min(8, max(0, self.state[0] + dx)), min(8, max(0, self.state[1] + dy))
        return next_state, float(next_state == self.goal)


PLAIN_ENVIRONMENTS: dict[str, Callable[[], Any]] = {
    "Bandit": PlainBandit,
    "TabularMDP": PlainTabularMDP,
    "Navigation": PlainNavigation,
    "DarkRoom": PlainDarkRoom,
    "Pendulum": partial(gymnasium.make, "Pendulum-v1"),
    "Cheetah": partial(gymnasium.make, "HalfCheetah-v5"),
}


def prepare_steps(envs: VectorEnv) -> Benchmark:
    envs.reset(seed=0)
    action_batches = [envs.action_space.sample() for _ in range(8)]
    return Benchmark(lambda: [envs.step(actions) for actions in action_batches], len(action_batches))


def prepare_vector_env(name: str, env_count: int) -> Benchmark:
    return prepare_steps(gymnasium.make_vec(f"tasksuite.environments:tasksuite/{name}-v0", env_count))


def prepare_sync_vector_env(name: str, env_count: int) -> Benchmark:
    return prepare_steps(SyncVectorEnv([PLAIN_ENVIRONMENTS[name]] * env_count, autoreset_mode=AutoresetMode.SAME_STEP))


def list_workloads() -> Iterator[tuple[str, Workload]]:
    for name, size in product(PLAIN_SAMPLERS, BATCH_SIZES):
        implementations = {
            "tasksuite": partial(prepare_sampling, name, size),
            "plain": partial(prepare_plain_sampling, name, size),
        }
        yield f"L-{name}-{size}", Workload(f"{name}: sampling {size} tasks", implementations)
    for name, size in product(PLAIN_ENVIRONMENTS, BATCH_SIZES):
        implementations = {
            "tasksuite": partial(prepare_vector_env, name, size),
            "SyncVectorEnv": partial(prepare_sync_vector_env, name, size),
        }
        yield f"L-{name}-{size}", Workload(f"{name}: a step of {size} environments", implementations)
