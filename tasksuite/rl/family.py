"""The base class of families whose tasks are Gymnasium environments."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from tasksuite.core import registry
from tasksuite.core.errors import UsageError
from tasksuite.core.rng import Stream
from tasksuite.options import Count, Natural
from tasksuite.protocol import EXPERT, Family, Indices, Spec
from tasksuite.protocol.metrics import RETURN, compute_task_scores
from tasksuite.protocol.runner import play
from tasksuite.rl.interface import Interface
from tasksuite.rl.trial import ExpertPolicy, RolloutBatch, Trial, TrialConfig

_MAX_BATCH_STEPS = 2**19  # The total number of environment steps in one evaluation batch.


@runtime_checkable
class HasSimulator(Protocol):
    """The capability of a family whose tasks are environments. `Interactive` implements and documents its members."""

    splits: ClassVar[tuple[str, ...]]

    @property
    def spec(self) -> Spec: ...

    @property
    def shots(self) -> int: ...

    @property
    def updates(self) -> int: ...

    @property
    def interface(self) -> Interface: ...

    @property
    def longest(self) -> int: ...

    @property
    def batches(self) -> tuple[RolloutBatch, ...]: ...

    def streams(self, split: str, indices: Indices) -> tuple[Stream, Stream]: ...

    def simulator(self, split: str, task: Stream, copies: int) -> VectorEnv: ...

    def get_trial_config(self, split: str) -> TrialConfig: ...

    def frame(self, envs: VectorEnv, env: int) -> np.ndarray | None: ...

    def goals(self, split: str, task: Stream) -> np.ndarray | None: ...


@dataclass(frozen=True)
class Interactive(Family):
    """The base class of reinforcement-learning families. An episode is a trial: several rollouts of one task.

    A subclass defines `interface`, `longest` and `simulator`, and optionally `expert`, `frame` and `goals`.

    With `updates=0`, a trial is `shots` consecutive rollouts and `return` is their sum, as in RL². Otherwise it is
    `updates` batches of `shots` adaptation rollouts, followed by `queries` scored rollouts, and `return` is the mean of
    those, as in MAML.

    Attributes:
        info_metrics: Keys of the environment's `info` that are reported as metrics. A rollout scores the maximum value
            over its steps.
    """

    info_metrics: ClassVar[tuple[str, ...]] = ()

    shots: Natural = 10
    """The number of rollouts per task if `updates` is 0, and otherwise the number of adaptation rollouts per update."""
    updates: Natural = 0
    """The number of batches of adaptation rollouts that precede the scored rollouts, as MAML's inner-loop steps do.
    With 0, every rollout is scored, and `return` is their sum."""
    queries: Count = 1
    """The number of scored rollouts after adaptation, whose mean is `return`. More than 1 requires `updates`."""

    @property
    @abstractmethod
    def interface(self) -> Interface:
        """The conversion between the spaces of one sub-environment and those of a learner."""

    @property
    @abstractmethod
    def longest(self) -> int:
        """The horizon: the maximum number of steps in a rollout."""

    @abstractmethod
    def simulator(self, split: str, task: Stream, copies: int) -> VectorEnv:
        """Construct a vector environment for a batch of tasks.

        Args:
            split: The name of the split.
            task: One key per task, which must determine that task.
            copies: The number of sub-environments per task.

        Returns:
            An environment with `AutoresetMode.SAME_STEP`, in which the copies of each task are adjacent. The tasks
            must persist through every reset.
        """

    @property
    def seed_bits(self) -> int:
        """The width of reset seeds. 31 bits fit `np.random.RandomState` and a C API's signed 32-bit integer."""
        return 31

    def get_reset_options(self, split: str, practice: bool) -> dict[str, Any] | None:
        """Return the `options` of the simulator's `reset`, where `practice` marks adaptation rollouts."""
        return None

    def expert(self, split: str, task: Stream) -> ExpertPolicy:
        """Return a policy that knows each task, for the `oracle` learner and for `ceiling`. Overriding it is optional.

        Args:
            split: The name of the split.
            task: One key per task, as passed to `simulator`.

        Returns:
            A function of observations, of shape `task rollout ...`, and the step index within the rollout. It returns
            actions of shape `task rollout ...`, in the environment's units.
        """
        raise NotImplementedError

    def frame(self, envs: VectorEnv, env: int) -> np.ndarray | None:
        """Render one sub-environment.

        Args:
            envs: A result of `simulator`.
            env: The index of the sub-environment.

        Returns:
            An RGB image of shape `height width 3`, or None if the environment does not render.
        """
        frames = envs.render() if envs.render_mode == "rgb_array" else None
        return None if frames is None else np.asarray(frames[env])

    def goals(self, split: str, task: Stream) -> np.ndarray | None:
        """Return each task's goal position for plots, of shape `task 2`. The default, None, means no 2-D goal."""
        return None

    @property
    def spec(self) -> Spec:
        """The learner's spaces and reward feedback.

        If a subclass overrides `expert`, the spec declares that policy as its privileged information (`secret`).
        """
        has_expert = type(self).expert is not Interactive.expert
        return Spec(self.interface.inputs, self.interface.targets, "rewards", secret=EXPERT if has_expert else None)

    @property
    def batches(self) -> tuple[RolloutBatch, ...]:
        """The batches of rollouts in one trial, in order."""
        if not self.updates:
            return tuple(RolloutBatch(1, is_adaptation=False, batch_index=index) for index in range(self.shots))
        update_count = self.updates if self.shots else 0
        adaptation = [RolloutBatch(self.shots, is_adaptation=True, batch_index=index) for index in range(update_count)]
        return (*adaptation, RolloutBatch(self.queries, is_adaptation=False, batch_index=0))

    @property
    def summed_rollout_count(self) -> int:
        """The number of rollouts whose returns are summed in the `return` metric; 1 if `updates` makes it a mean."""
        return 1 if self.updates else self.shots

    @property
    def max_batch_size(self) -> int:
        """The maximum number of tasks that evaluation runs in parallel."""
        steps_per_trial = self.longest * sum(batch.rollout_count for batch in self.batches)
        return max(1, _MAX_BATCH_STEPS // steps_per_trial)

    def validate_split(self, split: str) -> dict[str, int]:
        if not self.updates and not self.shots:
            raise UsageError(
                "family.shots must be at least 1 with family.updates=0, because `return` is the sum over those "
                "rollouts; got 0."
            )
        if not self.updates and self.queries > 1:
            raise UsageError(
                f"family.queries={self.queries} counts the scored rollouts after adaptation, but family.updates is 0. "
                "Set family.updates=1, or family.queries=1."
            )
        return super().validate_split(split)

    def get_trial_config(self, split: str) -> TrialConfig:
        """Return the settings that all trials of `split` share."""
        ways, _ = self.size
        return TrialConfig(
            interface=self.interface,
            batches=self.batches,
            horizon=self.longest,
            ways=ways or 0,
            info_metrics=self.info_metrics,
            seed_bits=self.seed_bits,
            get_reset_options=partial(self.get_reset_options, split),
        )

    def episodes(self, split: str, indices: Indices) -> Trial:
        self.validate_split(split)
        task_stream, data_stream = self.streams(split, indices)
        create_simulator = partial(self.simulator, split, task_stream)
        create_expert = partial(self.expert, split, task_stream)
        return Trial(create_simulator, self.get_trial_config(split), data_stream, create_expert)

    def ceiling(self, split: str, indices: Indices) -> Tensor | None:
        """Return the expert's `return` from the same initial states. Override this if a closed form exists.

        Args:
            split: The name of the split.
            indices: The episode indices.

        Returns:
            The returns, of shape `task`, or None if the family has no `expert`.
        """
        if self.spec.secret is None:
            return None
        oracle_class: Any = registry.resolve_name("learner", "oracle")
        scored_family = self.with_options({"shots": 0}) if self.updates else self  # The expert needs no adaptation.
        returns = []
        for chunk in torch.as_tensor(indices).split(scored_family.max_batch_size):
            oracle = oracle_class(self.spec, oracle_class.Options())
            transcript = play(oracle, scored_family.episodes(split, chunk), chunk)
            returns.append(compute_task_scores(RETURN, transcript))
        return torch.cat(returns)
