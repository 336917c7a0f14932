"""Reads and validates the action masks that environments publish. True means that an action is allowed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Env, Space
from gymnasium.spaces import Discrete
from gymnasium.vector import VectorEnv
from torch import Tensor

from tasksuite.core.errors import UsageError

ACTION_MASK = "action_mask"  # The key in `info`, and in a Dict observation.
HAS_ACTION_MASK = "_action_mask"  # Gymnasium's key for which sub-environments returned a mask.


def _parse_action_mask(values: Any, action_space: Space[Any], leading_shape: tuple[int, ...] = ()) -> np.ndarray:
    if not isinstance(action_space, Discrete):
        raise UsageError(
            f"The environment returned an action_mask, which requires Discrete actions, but its "
            f"action_space is {action_space}. Remove action_mask from info."
        )
    expected_shape = (*leading_shape, int(action_space.n))
    try:
        mask = np.asarray(values, float)
    except TypeError, ValueError:
        mask = None
    if mask is None or mask.shape != expected_shape or not ((mask == 0) | (mask == 1)).all():
        raise UsageError(
            f"The environment returned the action_mask {values!r:.80}. For {action_space} it must have shape "
            f"{expected_shape}, with 1 for each allowed action and 0 for each other."
        )
    return mask.astype(bool)


def _validate_any_action_allowed(mask: np.ndarray) -> None:
    if not mask.any(-1).all():
        raise UsageError(
            "The environment returned an action_mask that allows no action, in a state that is not final. "
            "End the rollout there, or allow a no-op action."
        )


def read_action_mask(env: Env[Any, Any], observation: Any, info: Mapping[str, Any]) -> np.ndarray | None:
    """Return a single environment's mask for its next action, or None if it publishes none.

    Args:
        env: An environment in a state that is not final.
        observation: The result of its last `reset` or `step`.
        info: The `info` of that call. `info["action_mask"]` is Gymnasium's convention, and takes precedence over
            `observation["action_mask"]` (PettingZoo, RLlib) and `env.action_masks()` (sb3-contrib).

    Returns:
        A boolean array of shape `action`, or None.

    Raises:
        UsageError: If the mask does not match the action space, or allows no action.
    """
    values = info.get(ACTION_MASK)
    if values is None and isinstance(env.action_space, Discrete):
        if isinstance(observation, Mapping) and ACTION_MASK in observation:
            values = observation[ACTION_MASK]
        elif env.has_wrapper_attr("action_masks"):
            attribute = env.get_wrapper_attr("action_masks")
            values = attribute() if callable(attribute) else attribute
    if values is None:
        return None
    mask = _parse_action_mask(values, env.action_space)
    _validate_any_action_allowed(mask)
    return mask


class ActionMaskTracker:
    """Tracks `info["action_mask"]` of a vector environment in `SAME_STEP` mode, from a reset onwards.

    Args:
        envs: The vector environment.
        reset_info: The `info` that its `reset` returned.

    Attributes:
        mask: The allowed actions of the next step, of shape `env action`, or None if no sub-environment has published a
            mask.
    """

    def __init__(self, envs: VectorEnv, reset_info: Mapping[str, Any]) -> None:
        self._envs = envs
        self._has_mask = np.zeros(envs.num_envs, bool)
        self.mask: np.ndarray | None = None
        self.update(reset_info, restarted=True)

    def update(self, info: Mapping[str, Any], restarted: Any) -> None:
        """Set `self.mask` from the action masks in the `info` of a step.

        Args:
            info: The vector environment's `info`.
            restarted: Whether this step reset each sub-environment: booleans of shape `env`, or one bool for all.

        Raises:
            UsageError: If a mask is invalid, or a rollout stops publishing its mask.
        """
        if ACTION_MASK not in info and self.mask is None:
            return
        has_mask = np.broadcast_to(_to_numpy(info.get(HAS_ACTION_MASK, ACTION_MASK in info)), self._has_mask.shape)
        if (self._has_mask & ~_to_numpy(restarted) & ~has_mask).any():
            raise UsageError(
                "The environment returned an action_mask earlier in this rollout, and none at this step. Return "
                "one from reset and from every step, with all ones where every action is allowed."
            )
        self._has_mask = has_mask
        if not has_mask.any():
            self.mask = None
            return
        raw_masks = _to_numpy(info[ACTION_MASK])
        if raw_masks.shape[:1] == has_mask.shape:
            raw_masks = raw_masks[has_mask].tolist()  # Gymnasium collects masks that are lists in an object array.
        published_masks = _parse_action_mask(raw_masks, self._envs.single_action_space, (int(has_mask.sum()),))
        _validate_any_action_allowed(published_masks)
        self.mask = np.ones((len(has_mask), published_masks.shape[1]), bool)
        self.mask[has_mask] = published_masks


def _to_numpy(values: Any) -> np.ndarray:
    return np.asarray(values.cpu() if isinstance(values, Tensor) else values)
