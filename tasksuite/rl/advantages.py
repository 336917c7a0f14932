"""Generalized advantage estimation (GAE), and a linear value function as its baseline.

Unless stated otherwise, tensors have the shape `task step rollout ...`, and `mask` is true at valid steps.
"""

from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Discrete, Space
from torch import Tensor

from tasksuite.protocol import Evidence, map_item_fields
from tasksuite.spaces import symlog

_MAX_OBSERVATION_FEATURES = 128  # The baseline ignores an observation with more features, and uses only the time step.
_MAX_SIZE_FOR_PRODUCTS = 6
RIDGE_PENALTY = 1.0


def compute_advantages(
    rewards: Tensor, values: Tensor, mask: Tensor, bootstrap_values: Tensor | float, discount: float, gae_lambda: float
) -> Tensor:
    """Compute generalized advantage estimates (Schulman et al. 2016), skipping masked steps.

    Args:
        rewards: The reward of each step.
        values: The estimated value of each step's observation.
        mask: Whether each step is valid.
        bootstrap_values: The value of the state after each rollout's last valid step, of shape `task rollout`.
        discount: The discount factor.
        gae_lambda: The GAE parameter. At 1, the advantage is the return less the value.

    Returns:
        The advantages, which are 0 at masked steps.
    """
    advantage = torch.zeros_like(rewards[:, 0])
    next_value = advantage + bootstrap_values
    steps = zip((rewards - values).unbind(1), values.unbind(1), mask.unbind(1), strict=True)
    reversed_advantages = []
    for reward_less_value, value, is_valid in reversed(list(steps)):
        next_return = next_value.add(advantage, alpha=gae_lambda)
        advantage = torch.where(is_valid, reward_less_value.add(next_return, alpha=discount), advantage)
        next_value = torch.where(is_valid, value, next_value)
        reversed_advantages.append(advantage)
    return torch.stack(reversed_advantages[::-1], 1) * mask


def compute_returns(rewards: Tensor, mask: Tensor, discount: float) -> Tensor:
    """Compute the discounted return from each step to the end of its rollout."""
    return compute_advantages(rewards, torch.zeros_like(rewards), mask, 0.0, discount, 1.0)


def _compute_observation_features(observations: Tensor, space: Space[Any]) -> Tensor:
    device = observations.device
    if isinstance(space, Discrete):
        categories = torch.arange(min(int(space.n), _MAX_OBSERVATION_FEATURES + 1), device=device)
        return observations[..., None] - int(space.start) == categories
    components = symlog(observations.reshape(*observations.shape[:3], -1))
    size = components.shape[-1]
    if size <= _MAX_SIZE_FOR_PRODUCTS:
        left_indices, right_indices = torch.triu_indices(size, size, device=device)
    else:
        left_indices = right_indices = torch.arange(size, device=device)
    return torch.cat([components, components[..., left_indices] * components[..., right_indices]], -1)


def compute_baseline_features(observations: Tensor, time_steps: Tensor, space: Space[Any]) -> Tensor:
    """Compute the features of the linear baseline of Duan et al. 2016, "Benchmarking Deep Reinforcement Learning".

    They are a cubic in time, the observation and its squares. A small observation contributes all pairwise products
    instead of squares, since a value can depend on whether a velocity points towards a position.

    Args:
        observations: Elements of `space`.
        time_steps: The index of each step, broadcastable to `task step rollout`.
        space: The observation space. A discrete observation is one-hot encoded.

    Returns:
        Shape `task step rollout feature`, in float64.
    """
    observation_features = _compute_observation_features(observations, space)
    scaled_time = time_steps.expand(observations.shape[:3])[..., None] / 100
    features = [scaled_time ** torch.arange(4, device=observations.device)]
    if observation_features.shape[-1] <= _MAX_OBSERVATION_FEATURES:
        features.append(observation_features)
    return torch.cat(features, -1).double()


class NormalEquations(NamedTuple):
    """The sufficient statistics of each task's least-squares problem. The defaults represent no data."""

    gram: Tensor | float = 0.0  # task 1 feature feature
    moment: Tensor | float = 0.0  # task 1 feature 1


def fit_leave_one_out(
    features: Tensor, targets: Tensor, mask: Tensor, previous_equations: NormalEquations
) -> tuple[Tensor, NormalEquations]:
    """Fit a ridge regression for each rollout to its task's other rollouts, so that the baseline adds no bias.

    Args:
        features: Shape `task step rollout feature`.
        targets: The values to predict.
        mask: Whether each step is valid.
        previous_equations: The statistics of the tasks' previous rollouts.

    Returns:
        The weights, of shape `task 1 rollout feature`, and the statistics of all rollouts so far.
    """
    design = (features * mask[..., None]).transpose(1, 2)
    gram = design.mT @ design
    moment = design.mT @ targets.mT[..., None].double()
    total = NormalEquations(
        gram.sum(1, keepdim=True) + previous_equations.gram, moment.sum(1, keepdim=True) + previous_equations.moment
    )
    penalty = RIDGE_PENALTY * torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    weights, _ = torch.linalg.solve_ex(total.gram - gram + penalty, total.moment - moment)
    return weights[:, None, :, :, 0], total


def compute_linear_baseline(observations: Tensor, targets: Tensor, mask: Tensor, space: Space[Any]) -> Tensor:
    """Predict `targets` at each step with a linear model that is fitted to the task's other rollouts."""
    time_steps = torch.arange(observations.shape[1], device=observations.device)[:, None]
    features = compute_baseline_features(observations, time_steps, space)
    weights, _ = fit_leave_one_out(features, targets, mask, NormalEquations())
    return (features * weights).sum(-1).to(targets.dtype)


def compute_rollout_advantages(
    evidence: Evidence,
    rollout_count: int,
    space: Space[Any],
    previous_equations: NormalEquations,
    discount: float,
    gae_lambda: float,
) -> tuple[Tensor, NormalEquations]:
    """Compute the advantages of a complete batch of rollouts, under a linear value function for each task.

    A truncated rollout is bootstrapped with the value of its last observation, and a terminated one is not.

    Args:
        evidence: The transitions in the order in which they were observed, of shape `task (step rollout) ...`.
        rollout_count: The number of parallel rollouts of each task.
        space: The observation space.
        previous_equations: The value function's statistics from the tasks' previous batches.
        discount: The discount factor.
        gae_lambda: The GAE parameter.

    Returns:
        The advantages, of shape `task (step rollout)`, and the statistics including this batch.
    """
    rollouts = map_item_fields(lambda field: field.unflatten(1, (-1, rollout_count)), evidence)
    mask = rollouts.mask
    time_steps = torch.arange(mask.shape[1], device=mask.device)[:, None]
    lengths = mask.sum(1, keepdim=True)
    is_truncated = (rollouts.done & ~rollouts.terminal & mask).any(1, keepdim=True)
    last_steps = (lengths - 1).clamp(min=0)
    last_steps = last_steps.view(*last_steps.shape, *[1] * (rollouts.x.ndim - 3))
    final_observations = rollouts.after.take_along_dim(last_steps, 1)
    final_features = compute_baseline_features(final_observations, lengths, space) * is_truncated[..., None]
    features = compute_baseline_features(rollouts.x, time_steps, space)

    # value(observation) = return + final_discount * value(final observation) is linear in the weights.
    final_discounts = discount ** (lengths - time_steps).clamp(min=0).double()
    returns = compute_returns(rollouts.reward, mask, discount)
    difference_features = features - final_discounts[..., None] * final_features
    weights, equations = fit_leave_one_out(difference_features, returns, mask, previous_equations)
    values = (features * weights).sum(-1)
    bootstrap_values = (final_features * weights).sum(-1)[:, 0]
    advantages = compute_advantages(rollouts.reward.double(), values, mask, bootstrap_values, discount, gae_lambda)
    return advantages.flatten(1).to(rollouts.reward.dtype), equations
