"""Conversion between an environment's spaces and a learner's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Space
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.rl.observations import create_float_box, has_channels_last
from tasksuite.spaces import Controls

_UNBOUNDED_THRESHOLD = 1e9  # Environments often declare a very large finite bound in place of infinity.


def _compute_center_and_half_range(space: Box) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset and the scale of the affine map from [-1, 1] onto `space`.

    A dimension with one bound maps onto the interval of length 2 that ends at that bound. An unbounded dimension is
    unchanged.
    """
    low = space.low.astype(float)
    high = space.high.astype(float)
    has_low = low > -_UNBOUNDED_THRESHOLD
    has_high = high < _UNBOUNDED_THRESHOLD
    low = np.where(has_low, low, np.where(has_high, high - 2, -1))
    high = np.where(has_high, high, low + 2)
    return ((low + high) / 2).astype(space.dtype), ((high - low) / 2).astype(space.dtype)


class Interface:
    """Converts observations and actions between one sub-environment's spaces and a learner's.

    Args:
        observation_space: A `Discrete`, or a `Box` with any channel axis first.
        action_space: A `Discrete`, or a `Box` of floats.

    Attributes:
        inputs: The learner's input space: a `Discrete`, or a float32 `Box`.
        targets: The learner's action space: a `Discrete` that starts at 0, or `Controls` from -1 to 1.

    Raises:
        UsageError: If either space is not supported.
    """

    def __init__(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        if not isinstance(observation_space, Box | Discrete) or has_channels_last(observation_space):
            raise UsageError(
                f"A vector environment's observations in {observation_space} are not supported. Use a Discrete, or a "
                "Box with any channel axis first. Alternatively define the family as a function that returns one "
                "environment, whose observations are converted automatically."
            )
        is_float_box = isinstance(action_space, Box) and action_space.dtype.kind == "f"
        if not (isinstance(action_space, Discrete) or is_float_box):
            raise UsageError(
                f"Actions in {action_space} are not supported: action_space must be a Discrete or a Box of floats. "
                "Map one of those onto it with gymnasium.wrappers.TransformAction."
            )
        assert isinstance(action_space, Discrete | Box)
        self._action_space = action_space
        self.inputs: Space[Any]
        if isinstance(observation_space, Box):
            self.inputs = create_float_box(observation_space.low, observation_space.high)
        else:
            self.inputs = Discrete(int(observation_space.n), start=int(observation_space.start))
        self.targets: Space[Any]
        if isinstance(action_space, Box):
            self.targets = Controls(action_space.low.size)
            self._center, self._half_range = _compute_center_and_half_range(action_space)
        else:
            self.targets = Discrete(int(action_space.n))

    def convert_observations(self, observations: Any) -> Tensor:
        """Copy `observations`, of shape `env ...`, to a tensor with the dtype of `inputs`.

        Raises:
            UsageError: If a discrete observation is outside its space.
        """
        space = self.inputs
        array = np.array(observations, space.dtype)
        if isinstance(space, Discrete):
            is_outside = (array < space.start) | (array >= space.start + space.n)
            if is_outside.any():
                raise UsageError(
                    f"The environment returned the observation {array[is_outside][0]}, which is not in its "
                    f"observation_space, {space}."
                )
        return torch.from_numpy(array)

    def to_env_actions(self, actions: Tensor | np.ndarray) -> np.ndarray:
        """Convert a learner's actions, of shape `env ...`, to the environment's units, clipped to its bounds."""
        space = self._action_space
        array = actions if isinstance(actions, np.ndarray) else actions.numpy()
        if isinstance(space, Discrete):
            return array + space.start
        scaled_actions = self._center + self._half_range * array.reshape(-1, *space.shape)
        return scaled_actions.clip(space.low, space.high).astype(space.dtype)

    def create_action_converter(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """Return the equivalent of `to_env_actions` for tensors on `device`."""
        space = self._action_space
        if isinstance(space, Discrete):
            return lambda actions: actions + int(space.start)
        center, half_range, low, high = (
            torch.tensor(array).to(device, non_blocking=True)
            for array in (self._center, self._half_range, space.low, space.high)
        )
        return lambda actions: (center + half_range * actions.reshape(-1, *space.shape)).clip(low, high)

    def to_learner_actions(self, actions: np.ndarray) -> Tensor:
        """Convert an environment's actions, of shape `env ...`, to a learner's. It inverts `to_env_actions`."""
        space = self._action_space
        if isinstance(space, Discrete):
            return torch.from_numpy(actions - space.start).long()
        nonzero_half_range = np.where(self._half_range > 0, self._half_range, 1)
        return torch.from_numpy((actions - self._center) / nonzero_half_range).flatten(1).float()
