"""The base classes of the built-in vector environments and of their task families.

Each environment is implemented once, as array operations over all sub-environments.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, cast

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Discrete, Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from tasksuite.core.rng import Stream
from tasksuite.protocol import Indices
from tasksuite.rl.family import Interactive
from tasksuite.rl.interface import Interface

Array = np.ndarray
_NOISE_BUFFER_STEPS = 32  # Step noise is sampled for this many steps per call, to amortize the overhead.


class Simulator(VectorEnv, ABC):
    """A vector environment with `SAME_STEP` autoreset. Each sub-environment depends only on its own seed and task.

    `reset(options={"task": tasks})` sets the tasks, which persist through all later resets. Until tasks are set, a
    reset with a seed samples them from that seed.

    A subclass that is declared with `supports_torch=True` can be moved to a torch device with `to`. Its
    `create_initial_state`, `compute_transition` and `get_observations` must then use only operations of `self.xp` that
    NumPy and torch share. The declaration is not inherited, because a further subclass may add NumPy code.

    Args:
        num_envs: The number of sub-environments.
        observation_space: The observation space of one sub-environment.
        action_space: The action space of one sub-environment.
        horizon: The number of steps after which a rollout is truncated.
        render_mode: None or "rgb_array".

    Attributes:
        tasks: The task parameters, of shape `env ...`.
        state: The current state, of shape `env ...`.
        elapsed_steps: The number of steps since each sub-environment was reset, of shape `env`.
        step_info: Entries for `info`, each of shape `env`, which `compute_transition` may set.
        xp: The array namespace: `numpy`, or `torch` after `to`.

    Raises:
        ValueError: If `render_mode` is unknown, or `num_envs` or `horizon` is below 1.
    """

    metadata: dict[str, Any] = {  # noqa: RUF012
        "autoreset_mode": AutoresetMode.SAME_STEP,
        "render_modes": ["rgb_array"],
        "render_fps": 10,
    }
    task_description: ClassVar[str]  # Completes "A task is ..." in the error for an invalid task.
    step_noise_size: ClassVar[int] = 0  # The number of uniform random values per step.
    reset_noise_size: ClassVar[int] = 0  # The number of uniform random values per initial state.
    render_fps: ClassVar[int] = 10
    supports_torch: ClassVar[bool] = False
    xp: Any = np
    tasks: Array
    state: Array
    elapsed_steps: Array

    def __init_subclass__(cls, supports_torch: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.supports_torch = supports_torch

    def __init__(
        self,
        num_envs: int,
        observation_space: Space[Any],
        action_space: Space[Any],
        horizon: int,
        render_mode: str | None,
    ) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"render_mode must be None or 'rgb_array'; got {render_mode!r}.")
        if min(num_envs, horizon) < 1:
            raise ValueError(f"num_envs and horizon must be at least 1; got num_envs={num_envs}, horizon={horizon}.")
        self.num_envs = num_envs
        self.horizon = horizon
        self.render_mode = render_mode
        self.single_observation_space = observation_space
        self.single_action_space = action_space
        self.metadata = self.metadata | {"render_fps": self.render_fps}
        self.env_indices = np.arange(num_envs)
        self.step_info: dict[str, Array] = {}
        self._all_false = np.zeros(num_envs, bool)
        self._has_fixed_tasks = False
        self._observation_dtype: Any = observation_space.dtype
        self._noise_stream: Stream | None = None

    @cached_property
    def observation_space(self) -> Space[Any]:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    @cached_property
    def action_space(self) -> Space[Any]:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)

    @abstractmethod
    def sample_tasks(self, stream: Stream) -> Array:
        """Sample one task per key of `stream` from the default task distribution. Returns shape `task ...`."""

    def is_valid_task_batch(self, tasks: Array) -> bool:
        """Return whether all `tasks` are within their valid range. They are finite and have the correct shape."""
        return True

    @abstractmethod
    def create_initial_state(self, noise: Array) -> Array:
        """Return one initial state per row of `noise`, which is uniform on (0, 1) with shape `env reset_noise_size`."""

    @abstractmethod
    def compute_transition(self, actions: Array, noise: Array) -> tuple[Array, Array, Array | bool]:
        """Apply the dynamics to `self.state`.

        Args:
            actions: The actions, of shape `env ...`.
            noise: Uniform random values on (0, 1), of shape `step_noise_size env`.

        Returns:
            The next state, of shape `env ...`; the rewards, of shape `env`; and the termination flags, of shape `env`
            or as one bool for all sub-environments.
        """

    @abstractmethod
    def render_frame(self, env_index: int) -> Array:
        """Render the state and the hidden task of one sub-environment, as uint8 of shape `height width 3`."""

    def get_observations(self, state: Array) -> Array:
        """Return the observations of `state` as a new array of shape `env ...`."""
        return self.xp.asarray(state, dtype=self._observation_dtype, copy=True)

    def to(self, device: torch.device) -> None:
        """Move the simulator to `device`, before a reset. It then uses tensors, and does not validate actions."""
        self.xp = torch
        self._observation_dtype = getattr(torch, str(self.single_observation_space.dtype))
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                setattr(self, name, torch.tensor(value).to(device, non_blocking=True))

    def to_standard_normal(self, uniform_noise: Array) -> Array:
        """Map uniform random values to standard normal ones through the inverse CDF."""
        tensor = torch.from_numpy(uniform_noise) if self.xp is np else cast(Tensor, uniform_noise)
        return self._to_namespace(torch.special.ndtri(tensor))

    def set_tasks(self, tasks: Any) -> None:
        """Set the tasks, which persist through all later resets.

        Args:
            tasks: One task per sub-environment, of shape `env ...`.

        Raises:
            ValueError: If `tasks` has the wrong shape, is not finite, or is out of range.
        """
        task_shape = self.sample_tasks(Stream.of("task", torch.arange(1))).shape[1:]
        tasks = np.array(tasks, float)
        has_expected_shape = tasks.shape == (self.num_envs, *task_shape)
        if not (has_expected_shape and np.isfinite(tasks).all() and self.is_valid_task_batch(tasks)):
            raise ValueError(
                f"Invalid options['task']: {tasks.tolist()!r:.80}. A task is {self.task_description}, with shape "
                f"{task_shape}. Pass one task per environment (num_envs={self.num_envs})."
            )
        self.tasks = tasks
        self._has_fixed_tasks = True

    def reset(
        self, *, seed: int | list[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """Reset all sub-environments.

        Args:
            seed: One seed per sub-environment, an integer from which those are derived, or None to continue the
                current random streams.
            options: `{"task": tasks}` is passed to `set_tasks`.

        Returns:
            The observations, of shape `env ...`, and an empty `info`.
        """
        if options and "task" in options:
            self.set_tasks(options["task"])
        if isinstance(seed, int) or (seed is None and self._noise_stream is None):
            super().reset(seed=seed)
            seed = self.np_random.integers(2**63, size=self.num_envs).tolist()
        if seed is not None:
            self._seed_streams(seed)
        self.elapsed_steps = self.xp.zeros_like(self.env_indices)
        self.state = self._sample_initial_state(slice(None))
        return self.get_observations(self.state), {}

    def step_without_autoreset(self, actions: Array) -> tuple[Array, Array, Array]:
        """Advance `self.state` by one step, and leave finished sub-environments in their final state.

        Args:
            actions: The actions, of shape `env ...`.

        Returns:
            The rewards, the termination flags and the truncation flags, each of shape `env`.

        Raises:
            gymnasium.error.ResetNeeded: Before the first `reset`.
            ValueError: If `actions` has the wrong shape, or invalid values.
        """
        if self._noise_stream is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        if self.xp is np:
            actions = self._validate_actions(actions)
        self.state, rewards, is_terminal = self.compute_transition(actions, self._sample_step_noise())
        self.elapsed_steps += 1
        terminated = self._all_false | is_terminal  # Broadcasts a bool to `env`.
        truncated = (self.elapsed_steps >= self.horizon) & ~terminated
        return rewards, terminated, truncated

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        rewards, terminated, truncated = self.step_without_autoreset(actions)
        done = terminated | truncated
        info: dict[str, Any] = {}
        if self.xp is torch or np.count_nonzero(done):
            final_observations = self.get_observations(self.state)
            info = {"final_obs": final_observations, "_final_obs": done, "final_info": {}, "_final_info": done}
            self._reset_finished_envs(done)
        for name, values in self.step_info.items():
            for target_info, mask in ((info, ~done), (info.get("final_info", {}), done)):
                if mask.any():
                    target_info[name] = values * mask
                    target_info[f"_{name}"] = mask
        return self.get_observations(self.state), rewards, terminated, truncated, info

    def render(self) -> tuple[Array, ...] | None:
        return tuple(map(self.render_frame, range(self.num_envs))) if self.render_mode else None

    def _to_namespace(self, tensor: Tensor) -> Any:
        """Return `tensor` as an array of `self.xp`."""
        return tensor.numpy() if self.xp is np else tensor

    def _seed_streams(self, seeds: list[int]) -> None:
        """Seed the noise of each sub-environment, and sample new tasks unless `set_tasks` has fixed them."""
        stream = Stream.of("simulator", torch.from_numpy(np.array(seeds, np.int64).reshape(self.num_envs)))
        if not self._has_fixed_tasks:
            self.tasks = self.sample_tasks(stream)
        self._noise_stream = Stream(stream.fork("luck").keys.to(self.env_indices.device, non_blocking=True))
        self._steps_since_seeding = 0
        self._rollout_counts = self.xp.zeros_like(self.env_indices)

    def _sample_initial_state(self, selection: Array | slice, count_increment: Array | int = 1) -> Array:
        """Return initial states for the selected sub-environments, after advancing their rollout counters."""
        assert self._noise_stream is not None
        if not self.reset_noise_size:
            empty_noise = self.xp.empty((len(self.env_indices[selection]), 0), device=self.env_indices.device)
            return self.create_initial_state(empty_noise)
        self._rollout_counts[selection] += count_increment
        counters = self._to_namespace(self._noise_stream.keys)[selection] + self._rollout_counts[selection]
        noise = Stream.of("start", torch.as_tensor(counters)).each(self.reset_noise_size).uniform()
        return self.create_initial_state(self._to_namespace(noise))

    def _reset_finished_envs(self, done: Array) -> None:
        if self.xp is torch:
            # Boolean indexing would synchronize a GPU with the host, so sample an initial state for every row.
            initial_state = self._sample_initial_state(slice(None), count_increment=done)
            state_mask = done.reshape(-1, *[1] * (self.state.ndim - 1))
            self.elapsed_steps = self.elapsed_steps * ~done
            self.state = self.xp.where(state_mask, initial_state, self.state)
        else:
            selection = slice(None) if np.count_nonzero(done) == self.num_envs else done
            self.elapsed_steps[selection] = 0
            self.state[selection] = self._sample_initial_state(selection)

    def _sample_step_noise(self) -> Array:
        """Return the next step's uniform noise, of shape `step_noise_size env`, from a periodically refilled buffer."""
        assert self._noise_stream is not None
        buffer_index = self._steps_since_seeding % _NOISE_BUFFER_STEPS
        if buffer_index == 0:
            first_counter = self._steps_since_seeding * self.step_noise_size
            noise = self._noise_stream.each(_NOISE_BUFFER_STEPS * self.step_noise_size, first_counter).uniform()
            buffer_shape = (_NOISE_BUFFER_STEPS, self.step_noise_size, self.num_envs)
            self._noise_buffer = self._to_namespace(noise.T.contiguous().view(buffer_shape))
        self._steps_since_seeding += 1
        return self._noise_buffer[buffer_index]

    def _validate_actions(self, actions: Any) -> Array:
        actions = np.asarray(actions)
        space = self.single_action_space
        has_expected_shape = actions.shape == (self.num_envs, *(space.shape or ()))
        if isinstance(space, Discrete):
            if has_expected_shape and actions.dtype.kind in "iub" and actions.min() >= 0 and actions.max() < space.n:
                return actions.astype(np.int64, copy=False)  # Used as indices, booleans would act as a mask.
            requirement = f"an integer from 0 to {space.n - 1}"
        elif has_expected_shape and np.isfinite(actions).all():
            return actions
        else:
            requirement = f"finite with shape {space.shape}"
        raise ValueError(f"step expects {self.num_envs} actions, each {requirement}; got {actions.tolist()!r:.80}.")


@dataclass(frozen=True)
class SimulatorFamily(Interactive):
    """The base class of families whose environment is a `Simulator`. A subclass defines `create_simulator`."""

    @abstractmethod
    def create_simulator(self, num_envs: int) -> Simulator:
        """Construct a simulator with this family's options and `num_envs` sub-environments, without setting tasks."""

    def sample_tasks(self, split: str, stream: Stream) -> Array:
        """Sample one task of `split` per key of `stream`. Returns the task parameters, of shape `task ...`."""
        return self.create_simulator(1).sample_tasks(stream)

    def get_episode_tasks(self, split: str, indices: Indices) -> Array:
        """Return the task parameters of the episodes `indices` of `split`, of shape `task ...`."""
        task_stream, _ = self.streams(split, indices)
        return self.sample_tasks(split, task_stream)

    @property
    def seed_bits(self) -> int:
        """The width of reset seeds: a `Simulator` accepts any non-negative int64. The episodes depend on this value."""
        return 63

    @cached_property
    def interface(self) -> Interface:
        simulator = self.create_simulator(1)
        return Interface(simulator.single_observation_space, simulator.single_action_space)

    @cached_property
    def longest(self) -> int:
        """The horizon: the maximum number of steps in a rollout."""
        return self.create_simulator(1).horizon

    def frame(self, envs: Any, env: int) -> Array:
        """Render the sub-environment at index `env` of the simulator `envs` as an RGB image."""
        return envs.render_frame(env)

    def simulator(self, split: str, task: Stream, copies: int) -> Simulator:
        """Construct a simulator with `copies` adjacent sub-environments for each key of `task`, and set its tasks."""
        simulator = self.create_simulator(len(task.keys) * copies)
        simulator.set_tasks(self.sample_tasks(split, task).repeat(copies, 0))
        return simulator
