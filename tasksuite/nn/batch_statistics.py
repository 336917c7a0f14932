"""Where a batch norm layer takes its statistics from, when that is not its own input batch.

A network that computes batch statistics by a shortcut, as Conv-4 does, must consult these functions first.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn

from tasksuite.core.torch_compat import BatchNormBase, get_forward_pre_hooks

STATISTICS_MASK = "statistics_mask"
"""The buffer of a batch norm that selects the items from which it computes a task's statistics."""

_are_statistics_shared = ContextVar("are_statistics_shared", default=False)


@contextmanager
def share_batch_statistics() -> Iterator[None]:
    """Within the block, declare that other processes hold the rest of each batch."""
    token = _are_statistics_shared.set(True)
    try:
        yield
    finally:
        _are_statistics_shared.reset(token)


def are_batch_statistics_shared() -> bool:
    """Return whether batches are split across processes, as declared by an enclosing `share_batch_statistics`."""
    return _are_statistics_shared.get()


def _force_evaluation_mode(layer: nn.Module, inputs: object) -> None:
    layer.training = False


def freeze_running_statistics(network: nn.Module, include_trainable: bool) -> None:
    """Make batch norm layers use their running statistics in training too, and never update them.

    Args:
        network: The network that contains the layers.
        include_trainable: Whether this applies to every layer with running statistics, or only to those whose scale
            and shift are frozen.
    """
    for layer in network.modules():
        if isinstance(layer, BatchNormBase) and layer.track_running_stats:
            is_frozen = layer.affine and not any(parameter.requires_grad for parameter in layer.parameters())
            if include_trainable or is_frozen:
                layer.register_forward_pre_hook(_force_evaluation_mode)


def has_frozen_statistics(layer: nn.Module) -> bool:
    """Return whether `freeze_running_statistics` has been applied to the batch norm `layer`."""
    return _force_evaluation_mode in get_forward_pre_hooks(layer).values()


def uses_task_statistics(layer: nn.Module) -> bool:
    """Return whether the batch norm `layer` takes its statistics from selected items of one task, as in MAML."""
    return hasattr(layer, STATISTICS_MASK)
