"""Multi-armed bandits. A rollout is one pull, and a task is the vector of the arms' mean rewards."""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import torch
from gymnasium.spaces import Discrete

from tasksuite.core.errors import UsageError
from tasksuite.core.rng import Stream
from tasksuite.environments.canvas import ACTION_COLOR, GRAY, TASK_COLOR, Canvas
from tasksuite.environments.simulator import Array, Simulator, SimulatorFamily
from tasksuite.options import Count, Fraction
from tasksuite.protocol import Indices, Spec
from tasksuite.protocol.priors import ArmPrior
from tasksuite.rl.trial import ExpertPolicy
from tasksuite.spaces import Choice

BanditKind = Literal["bernoulli", "gaussian", "correlated"]
_MAX_LABELLED_ARMS = 10  # With more arms, the printed means would overlap in a frame.


class BanditSimulator(Simulator, supports_torch=True):
    """Multi-armed bandits, in which every step terminates.

    Args:
        num_envs: The number of sub-environments.
        arms: The number of arms.
        kind: "bernoulli" arms have success probabilities uniform on (0, 1). "gaussian" arms have standard normal
            means and unit-variance noise. With "correlated", one Bernoulli arm has a success probability `p` uniform
            on (1/2, 1), and all others have `1 - p` (Wang et al. 2016).
        render_mode: None or "rgb_array".
    """

    task_description = "each arm's mean reward, which is a probability from 0 to 1 unless kind='gaussian'"
    step_noise_size = 1

    def __init__(
        self, num_envs: int, arms: int = 5, kind: BanditKind = "bernoulli", render_mode: str | None = None
    ) -> None:
        if kind not in get_args(BanditKind):
            raise ValueError(f"kind must be one of {get_args(BanditKind)}; got {kind!r}.")
        super().__init__(num_envs, Discrete(1), Discrete(arms), 1, render_mode)
        self.arm_count = arms
        self.kind = kind
        self._row_offsets = self.env_indices * arms  # Into the flattened `tasks`.
        self._last_pull: tuple[Array, Array] | None = None  # The actions and the rewards, for rendering.

    def sample_tasks(self, stream: Stream, low_quantile: float = 0.0, high_quantile: float = 1.0) -> Array:
        """Sample mean rewards of shape `task arm`, from between two quantiles of their default distribution."""
        quantiles = stream.each(self.arm_count).uniform(low_quantile, high_quantile)
        if self.kind == "correlated":
            is_best_arm = torch.arange(self.arm_count) == stream.fork("good").below(self.arm_count)[:, None]
            return (0.5 + torch.where(is_best_arm, 0.5, -0.5) * quantiles[:, :1]).numpy()
        if self.kind == "gaussian":
            return torch.special.ndtri(quantiles).numpy()
        return quantiles.numpy()

    def is_valid_task_batch(self, tasks: Array) -> bool:
        return self.kind == "gaussian" or bool(((tasks >= 0) & (tasks <= 1)).all())

    def create_initial_state(self, noise: Array) -> Array:
        """Return state 0 for each row of `noise`, with the array type and the device of `env_indices`."""
        return self.env_indices[: len(noise)] * 0

    def compute_transition(self, actions: Array, noise: Array) -> tuple[Array, Array, bool]:
        means = self.tasks.take(self._row_offsets + actions)
        if self.kind == "gaussian":
            rewards = means + self.to_standard_normal(noise[0])
        else:
            rewards = self.xp.asarray(noise[0] < means, dtype=float)
        self._last_pull = actions, rewards
        return self.state, rewards, True

    def reset(
        self, *, seed: int | list[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        # A reset without arguments follows every pull, and the next frame should still show that pull.
        if seed is not None or options:
            self._last_pull = None
        return super().reset(seed=seed, options=options)

    def render_frame(self, env_index: int) -> Array:
        means = self.tasks[env_index]
        pulled_arm = None
        title = "the arms' means"
        if self._last_pull is not None:
            actions, rewards = self._last_pull
            pulled_arm = actions[env_index]
            title = f"arm {pulled_arm} paid {rewards[env_index]:.3g}"
        low = min(0, means.min())
        high = max(1, means.max())
        label_offset = (high - low) / 20
        bottom = low - 2 * label_offset if low < 0 else low
        canvas = Canvas(title, (-0.5, bottom), (self.arm_count - 0.5, high + 2 * label_offset), equal_aspect=False)
        for arm, mean in enumerate(means):
            canvas.draw_rectangle((arm - 0.4, 0), (arm + 0.4, mean), ACTION_COLOR if arm == pulled_arm else TASK_COLOR)
            if self.arm_count <= _MAX_LABELLED_ARMS:
                canvas.draw_text((arm, mean + np.copysign(label_offset, mean)), f"{mean:.2f}")
        canvas.draw_line((-0.5, 0), (self.arm_count - 0.5, 0), 1, GRAY)
        return canvas.to_array()


@dataclass(frozen=True)
class Bandit(SimulatorFamily):
    """Bernoulli, Gaussian or correlated multi-armed bandits: ways are arms, and shots are pulls (Duan et al. 2016)."""

    version = 2

    ways: Count = 5
    """The number of arms."""
    kind: BanditKind = "bernoulli"
    """The reward distribution: `bernoulli` has probabilities uniform on (0, 1), and `gaussian` has standard normal
    means and unit-variance noise. With `correlated`, one arm has probability p from 1/2 to 1, and the others 1 - p."""
    lowest: Fraction = 0.0
    """The lower quantile of the default distribution from which mean rewards are sampled."""
    highest: Fraction = 1.0
    """The upper quantile of the default distribution from which mean rewards are sampled."""

    def __post_init__(self) -> None:
        if self.lowest >= self.highest:
            raise UsageError(f"family.lowest ({self.lowest}) must be below family.highest ({self.highest}).")

    @property
    def spec(self) -> Spec:
        """The spec, whose actions are the arms. It includes the prior over arms unless `updates` is set."""
        is_prior_exact = self.kind != "correlated" and (self.lowest, self.highest) == (0, 1)
        prior = ArmPrior("gaussian" if self.kind == "gaussian" else "bernoulli", self.ways, self.shots, is_prior_exact)
        return replace(super().spec, targets=Choice(), prior=None if self.updates else prior)

    def create_simulator(self, num_envs: int) -> BanditSimulator:
        return BanditSimulator(num_envs, self.ways, self.kind)

    def sample_tasks(self, split: str, stream: Stream) -> Array:
        return self.create_simulator(1).sample_tasks(stream, self.lowest, self.highest)

    def expert(self, split: str, task: Stream) -> ExpertPolicy:
        """Return the policy that always pulls the arm with the highest mean reward."""
        best_arms = self.sample_tasks(split, task).argmax(1)[:, None]
        # Observations are always 0, so adding them only broadcasts the arms to `task rollout`.
        return lambda observations, step: best_arms + observations

    def ceiling(self, split: str, indices: Indices) -> torch.Tensor:
        """Return the expected return of always pulling the best arm, of shape `task`."""
        return self.summed_rollout_count * torch.from_numpy(self.get_episode_tasks(split, indices).max(1))
