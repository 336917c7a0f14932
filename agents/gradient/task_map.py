"""Applies a function of one task to a batch of tasks: with `vmap` where possible, and otherwise in a loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.func import grad_and_value, vmap

from tasksuite.core.torch_compat import tree_flatten, tree_map, tree_unflatten

Weights = dict[str, Tensor]
"""Tensors by parameter name, such as "encoder.1.weight" or "head.out.bias"."""

LossFunction = Callable[[Weights], Tensor]

_CHECKPOINTING_ERROR = (
    "MAML cannot use the backbone's own activation checkpointing, which would recompute with the initial weights "
    "instead of the adapted ones. Disable it, and set train.memory."
)


def _map_in_loop[Result](function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
    tensors, structure = tree_flatten(arguments)
    tasks = zip(*(tensor.unbind() for tensor in tensors), strict=True)
    with disable_saved_tensors_hooks(_CHECKPOINTING_ERROR):
        results = [function(*tree_unflatten(task_tensors, structure)) for task_tensors in tasks]
    return tree_map(lambda *task_tensors: torch.stack(task_tensors), *results)


def _compute_gradients_with_autograd(compute_loss: LossFunction, weights: Weights) -> tuple[Weights, Tensor]:
    """Return the gradients of `compute_loss` at `weights`, and the loss, using `torch.autograd.grad`.

    It replaces `torch.func.grad_and_value`, under which a network cannot pack sequences or read a tensor's memory.
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A new node for each weight gives partial derivatives, even if one weight was computed from another.
        variables = {
            name: weight.view_as(weight) if create_graph and weight.requires_grad else weight.detach().requires_grad_()
            for name, weight in weights.items()
        }
        loss = compute_loss(variables)
        gradients = torch.autograd.grad(
            loss, list(variables.values()), create_graph=create_graph, materialize_grads=True
        )
    return dict(zip(variables, map(Tensor.to_dense, gradients), strict=True)), loss.detach()


class TaskMapper:
    """Maps functions over the first axis of their arguments, which may be nested containers of tensors.

    Attributes:
        uses_loop: Whether tasks are processed one at a time. It becomes true when `vmap` fails and the loop succeeds.
        allows_fused_kernels: Whether the running function is neither vectorised nor differentiated twice, so that
            torch's fused kernels are correct.
    """

    def __init__(self, uses_loop: bool = False) -> None:
        self.uses_loop = uses_loop
        self.allows_fused_kernels = False

    def map_tasks[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return the results of `function` for each task, stacked along a new first axis."""
        if self.uses_loop or torch.compiler.is_exporting():  # Under `vmap`, export would fix the batch size.
            return _map_in_loop(function, arguments)
        rng_state = torch.get_rng_state()
        try:
            return vmap(function, randomness="different")(*arguments)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # If the error is in the network itself, the loop raises it again with a clearer message.
            torch.set_rng_state(rng_state)  # A resumed run retries `vmap`, and must draw as an uninterrupted run does.
        self.uses_loop = True
        try:
            return _map_in_loop(function, arguments)
        except BaseException:
            self.uses_loop = False
            raise

    def map_with_fused_kernels[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function` on each task in a loop that allows torch's fused kernels, and stack the results.

        For a large network this is faster than `map_tasks`. Gradients must be disabled.
        """
        self.allows_fused_kernels = True
        try:
            return _map_in_loop(function, arguments)
        finally:
            self.allows_fused_kernels = False

    def compute_gradients(self, compute_loss: LossFunction, weights: Weights) -> tuple[Weights, Tensor]:
        """Return the gradients of a scalar loss, and the loss, from within a mapped function.

        The gradients are differentiable unless gradients are disabled.
        """
        if self.uses_loop or self.allows_fused_kernels:
            return _compute_gradients_with_autograd(compute_loss, weights)
        return grad_and_value(compute_loss)(weights)
