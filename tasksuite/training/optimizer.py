"""Optimizers of one flat gradient: the built-in AdamW and Muon, and an adapter for those of `torch.optim`.

The Python overhead of `torch.optim` exceeds the total time of a small step, and its Muon computes in bfloat16, which
most CPUs only emulate.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from tasksuite.core.errors import DivergedError
from tasksuite.core.torch_compat import foreach_add_, foreach_mul_, fused_adamw_
from tasksuite.nn.storage_aliases import StorageAliases
from tasksuite.training.recipe import Recipe
from tasksuite.training.schedules import Schedule
from tasksuite.training.state_encoding import encode_state
from tasksuite.training.torch_optim import BUILT_IN_OPTIMIZERS, build_optimizer

type Loss = float | Tensor  # A tensor on a GPU, where reading the value would synchronize with the host.

BETAS = (0.9, 0.999)
_MIN_MUON_DIMENSION = 16
_ADAM_ARGUMENTS: dict[str, Any] = {
    "beta1": BETAS[0],
    "beta2": BETAS[1],
    "eps": 1e-8,
    "weight_decay": 0.0,  # `FlatOptimizer.step` applies it, to the matrices of Muon too.
    "amsgrad": False,
    "maximize": False,
}


def read_loss_and_norm(flat_gradient: Tensor, step: int) -> tuple[float, float]:
    """Return the loss and the gradient norm of `flat_gradient`, whose last element is the loss.

    Raises:
        DivergedError: If either is not finite. The message names the zero-based `step` as `step + 1`.
    """
    loss = float(flat_gradient[-1])
    norm = float(torch.linalg.vector_norm(flat_gradient[:-1]))
    if not math.isfinite(loss + norm):
        raise DivergedError(
            f"The loss is {loss:.3g} and the gradient norm is {norm:.3g} at step {step + 1}. Both must be finite."
        )
    return loss, norm


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move each matrix's singular values near 1, by five quintic Newton-Schulz steps (Jordan et al. 2024)."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalize_matrices(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(-2, -1), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


def _get_muon_shape(parameter: Tensor) -> tuple[int, int] | None:
    """Return the shape of `parameter` as a matrix, or None if it is too small for Muon."""
    if parameter.ndim < 2:
        return None
    shape = len(parameter), parameter[0].numel()
    return shape if min(shape) >= _MIN_MUON_DIMENSION else None


class Optimizer(ABC):
    """Applies flat gradients to parameters, with gradient clipping and the recipe's learning rate schedule.

    Attributes:
        schedule: The learning rate schedule. Its `state_dict` has the state of the `torch.optim` objects in use.
        state: The state tensors of a built-in optimizer.
        learning_rate: That of the latest update, or `None` before the first.
    """

    def __init__(self, recipe: Recipe, schedule: Schedule) -> None:
        self._recipe = recipe
        self.schedule = schedule
        self.state: dict[str, Tensor] = {}
        self.learning_rate: float | None = None
        encode_state(schedule.state_dict(), "", {})  # Raises before training if a checkpoint cannot store it.

    def clip_and_step(self, flat_gradient: Tensor, step: int, update_index: int = 0, update_count: int = 1) -> Loss:
        """Clip a flat gradient to the norm `train.clip`, pass it to `step`, and return its loss.

        On a GPU nothing is read back, and the returned loss is NaN if the loss or the gradient is not finite.

        Raises:
            DivergedError: On the CPU, before any weight changes, if the loss or the gradient is not finite.
        """
        gradient = flat_gradient[:-1]
        max_norm = self._recipe.clip
        loss: Loss
        if flat_gradient.is_cpu:
            loss, norm = read_loss_and_norm(flat_gradient, step)
            if norm > max_norm:
                gradient *= max_norm / norm
        else:
            norm_tensor = torch.linalg.vector_norm(gradient)
            loss = flat_gradient[-1] + 0 * norm_tensor
            gradient = gradient * (max_norm / norm_tensor).clamp(max=1)
        self.step(gradient, step, update_index, update_count)
        return loss

    @abstractmethod
    def step(self, gradient: Tensor, step: int, update_index: int = 0, update_count: int = 1) -> None:
        """Update the parameters in place.

        Args:
            gradient: The concatenated gradients of all parameters.
            step: The zero-based index of the training step, which determines the learning rate.
            update_index: The zero-based index of this update within the step.
            update_count: The number of updates in each step, which exceeds 1 in PPO.
        """


class TorchOptimizer(Optimizer):
    """Updates parameters by the `torch.optim` optimizer that `train.optimiser` specifies."""

    def __init__(self, named_parameters: Sequence[tuple[str, Tensor]], recipe: Recipe) -> None:
        self._parameters = [parameter for _, parameter in named_parameters]
        self._sizes = [parameter.numel() for parameter in self._parameters]
        for parameter in self._parameters:  # Fused kernels need the gradient's memory format.
            parameter.data = parameter.data.contiguous()
        self._optimizer = build_optimizer(recipe.optimiser, named_parameters, recipe.lr)
        super().__init__(recipe, Schedule(recipe, self._optimizer))

    def step(self, gradient: Tensor, step: int, update_index: int = 0, update_count: int = 1) -> None:
        self.learning_rate = self.schedule.set_learning_rate(step)
        for parameter, values in zip(self._parameters, gradient.split_with_sizes(self._sizes), strict=True):
            parameter.grad = values.view_as(parameter).to(parameter.dtype)
        self._optimizer.step()
        self._optimizer.zero_grad()


class FlatOptimizer(Optimizer):
    """Updates parameters by AdamW.

    With `train.optimiser=muon`, weight matrices instead move along their orthogonalized Nesterov momentum, scaled to
    the size of an AdamW update.

    Attributes:
        state: The flat moving averages of the gradient (`mean`) and of its square (`square`).
    """

    def __init__(self, parameters: Sequence[Tensor], recipe: Recipe) -> None:
        super().__init__(recipe, Schedule(recipe))
        self._storage = StorageAliases(parameters)
        self._sizes = [parameter.numel() for parameter in parameters]
        dtype = reduce(torch.promote_types, (parameter.dtype for parameter in parameters), torch.float32)
        self.state = {name: parameters[0].new_zeros(sum(self._sizes), dtype=dtype) for name in ("mean", "square")}
        self._first_moments = self.state["mean"].split(self._sizes)
        self._second_moments = self.state["square"].split(self._sizes)
        self._update_count = torch.zeros((), device=parameters[0].device)
        self._create_views()
        self._adam_indices: list[int] = []
        self._muon_indices_by_shape = defaultdict[tuple[int, int], list[int]](list)
        for index, parameter in enumerate(parameters):
            shape = _get_muon_shape(parameter) if recipe.optimiser == "muon" else None
            if shape is None:
                self._adam_indices.append(index)
            else:
                self._muon_indices_by_shape[shape].append(index)

    def _create_views(self) -> None:
        """Create flat views of the parameters' current storages, and master copies of those with lower precision."""
        views = [alias.view(-1) for alias in self._storage.aliases]
        self._weights = [view.to(self.state["mean"].dtype) for view in views]
        self._master_copies = [
            (view, weight) for view, weight in zip(views, self._weights, strict=True) if view is not weight
        ]
        self._decayed_weights = [alias for alias in self._storage.aliases if alias.ndim > 1]

    def step(self, gradient: Tensor, step: int, update_index: int = 0, update_count: int = 1) -> None:
        if self._storage.refresh():
            self._create_views()
        learning_rate = self.schedule.set_learning_rate(step)
        self.learning_rate = learning_rate
        gradients = gradient.to(self._weights[0].dtype).split_with_sizes(self._sizes)
        if self._recipe.weight_decay and self._decayed_weights:
            foreach_mul_(self._decayed_weights, 1 - learning_rate * self._recipe.weight_decay)
        for view, master_copy in self._master_copies:
            master_copy.copy_(view)
        if self._adam_indices:
            self._apply_adam(gradients, learning_rate, step * update_count + update_index + 1)
        for shape, indices in self._muon_indices_by_shape.items():
            self._apply_muon(gradients, learning_rate, shape, indices)
        for view, master_copy in self._master_copies:
            view.copy_(master_copy)

    def _apply_adam(self, gradients: Sequence[Tensor], learning_rate: float, update_number: int) -> None:
        """Apply one Adam update to the parameters that Muon does not update.

        The fused kernel makes one pass over memory, where separate operations would make eight.
        """
        indices = self._adam_indices
        fused_adamw_(
            [self._weights[index] for index in indices],
            [gradients[index] for index in indices],
            [self._first_moments[index] for index in indices],
            [self._second_moments[index] for index in indices],
            [],
            [self._update_count.fill_(update_number)] * len(indices),
            lr=learning_rate,
            **_ADAM_ARGUMENTS,
        )

    def _apply_muon(
        self, gradients: Sequence[Tensor], learning_rate: float, shape: tuple[int, int], indices: list[int]
    ) -> None:
        """Update the matrices at `indices`, all of one `shape`, along their orthogonalized Nesterov momentum."""
        decay = BETAS[0]
        nesterov_momenta = []
        for index in indices:
            momentum = self._first_moments[index].lerp_(gradients[index], 1 - decay)
            nesterov_momenta.append(gradients[index].lerp(momentum, decay))
        updates = orthogonalize_matrices(torch.stack(nesterov_momenta).unflatten(1, shape)).flatten(1).unbind()
        weights = [self._weights[index] for index in indices]
        foreach_add_(weights, updates, alpha=-learning_rate * 0.2 * max(shape) ** 0.5)


def create_optimizer(model: nn.Module, parameters: Sequence[Tensor], recipe: Recipe) -> Optimizer:
    """Create the optimizer that `recipe` specifies, for the trainable `parameters` of `model`.

    Raises:
        UsageError: If `train.optimiser` or `train.schedule` cannot be built.
    """
    if recipe.optimiser in BUILT_IN_OPTIMIZERS:
        return FlatOptimizer(parameters, recipe)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return TorchOptimizer([(names[id(parameter)], parameter) for parameter in parameters], recipe)
