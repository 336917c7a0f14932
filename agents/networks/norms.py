"""Normalisation layers under which the prediction for one query does not depend on the other queries."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tasksuite.core.errors import UsageError
from tasksuite.core.torch_compat import BatchNormBase, get_forward_hooks, get_forward_pre_hooks
from tasksuite.nn.batch_statistics import STATISTICS_MASK, has_frozen_statistics


def compute_item_weights(statistics_mask: Tensor, x: Tensor) -> Tensor:
    """Return the weight of each item of `x` in the batch statistics.

    Args:
        statistics_mask: Shape `item`, true for the items that contribute, or a scalar that applies to all.
        x: Shape `item channel ...`.

    Raises:
        UsageError: If the first axis of `x` is not the items.
    """
    if statistics_mask.ndim and statistics_mask.shape[0] != x.shape[0]:
        raise UsageError(
            f"A batch norm received the shape {tuple(x.shape)} for {len(statistics_mask)} items, so it cannot exclude "
            "the queries from its statistics. Give it the items on the first axis, or use LayerNorm or GroupNorm."
        )
    weights = statistics_mask.to(x.dtype).expand(x.shape[0])
    return weights / weights.sum().clamp(min=1)


def compute_masked_moments(statistics_mask: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of each channel of `x` over the items that `statistics_mask` selects.

    `x` has the shape `item channel ...`. If no item is selected, the mean is 0 and the variance is 1.
    """
    item_weights = compute_item_weights(statistics_mask, x)[:, None]
    x = x.movedim(1, -1).reshape(x.shape[0], -1, x.shape[1])
    mean = (x.mean(1) * item_weights).sum(0)
    variance = ((x - mean).square().mean(1) * item_weights).sum(0)
    return mean, variance + ~statistics_mask.any()


def compute_scale_and_shift(
    mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the scale and shift of each channel that are equivalent to batch norm with these statistics."""
    scale = (variance + eps).rsqrt()
    if weight is not None:
        scale = scale * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    return scale, shift


def _apply_masked_batch_norm(
    statistics_mask: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    mean, variance = compute_masked_moments(statistics_mask, x)
    scale, shift = compute_scale_and_shift(mean, variance, weight, bias, eps)
    return (x.movedim(1, -1) * scale + shift).movedim(-1, 1)


class TaskNorm(nn.Module):
    """Batch norm within one task, with statistics from the items that `statistics_mask` selects.

    Attributes:
        statistics_mask: Shape `item`. `functional_call` supplies it for each call. By default every item contributes.
    """

    has_safe_kernels = True
    statistics_mask: Tensor

    def __init__(self, original: BatchNormBase) -> None:
        super().__init__()
        vars(self).update(vars(original) | vars(self))  # The enclosing network may read, say, `num_features`.
        self.weight = original.weight
        self.bias = original.bias
        self.eps = original.eps
        self.register_buffer(STATISTICS_MASK, torch.tensor(True), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return _apply_masked_batch_norm(self.statistics_mask, x, self.weight, self.bias, self.eps)


class _MaskedBatchNormMode(TorchFunctionMode):
    """Makes `functional.batch_norm` take any batch statistics from the items that `statistics_mask` selects."""

    def __init__(self, statistics_mask: Tensor) -> None:
        super().__init__()
        self.statistics_mask = statistics_mask
        self.has_seen_batch_norm = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm:  # It passes all but the input and the running statistics by keyword.
            self.has_seen_batch_norm = True
            if kwargs["training"]:
                return _apply_masked_batch_norm(
                    self.statistics_mask, args[0], kwargs["weight"], kwargs["bias"], kwargs["eps"]
                )
        return func(*args, **kwargs or {})


def _run_with_task_statistics(layer: BatchNormBase, is_transductive: bool, *args: Any, **kwargs: Any) -> Any:
    """Call the `forward` of a batch norm subclass, which may do more than normalise."""
    was_training = layer.training
    layer.training = True  # It then requests batch statistics, unless it never uses them.
    try:
        with _MaskedBatchNormMode(layer.get_buffer(STATISTICS_MASK)) as mode:
            output = type(layer).forward(layer, *args, **kwargs)
    finally:
        layer.training = was_training
    if not (mode.has_seen_batch_norm or is_transductive):
        raise UsageError(
            f"{type(layer).__name__} is a batch norm that does not call torch.nn.functional.batch_norm, so the "
            "queries cannot be excluded from its statistics. Call that function, or use LayerNorm or GroupNorm."
        )
    return output


def _convert_to_task_norm(layer: BatchNormBase, is_transductive: bool) -> nn.Module:
    """Return a batch norm like `layer` whose statistics come from the items that a mask selects.

    A subclass, or a layer with hooks, is modified in place instead of being replaced.
    """
    has_hooks = get_forward_hooks(layer) or get_forward_pre_hooks(layer)
    if type(layer) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d) and not has_hooks:
        return TaskNorm(layer)
    layer.track_running_stats = False
    layer.register_buffer(STATISTICS_MASK, torch.tensor(True), persistent=False)
    layer.forward = partial(_run_with_task_statistics, layer, is_transductive)  # type: ignore[method-assign]
    return layer


def install_task_norms(network: nn.Module, is_transductive: bool = False) -> list[str]:
    """Make every batch norm of `network` whose statistics are not frozen take them from one task.

    Args:
        network: The network, which is modified in place.
        is_transductive: Whether queries may contribute to the statistics. A batch norm subclass that computes its own
            statistics is then accepted.

    Returns:
        The name of each such layer's `statistics_mask` buffer, for `functional_call`.
    """
    names_by_layer: dict[BatchNormBase, list[str]] = {}
    for name, layer in network.named_modules(remove_duplicate=False):
        if isinstance(layer, BatchNormBase) and not has_frozen_statistics(layer):
            names_by_layer.setdefault(layer, []).append(name)
    for layer, names in names_by_layer.items():
        replacement = _convert_to_task_norm(layer, is_transductive)
        for name in names:
            network.set_submodule(name, replacement)
    return [f"{names[0]}.{STATISTICS_MASK}" for names in names_by_layer.values()]


class ItemNorm(nn.Module):
    """Normalises each image over its channels and pixels, as `GroupNorm` with one group, but stays channels-last."""

    has_safe_kernels = True

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channel_count))
        self.bias = nn.Parameter(torch.zeros(channel_count))

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1)
        centred = x - x.mean((1, 2, 3), keepdim=True)
        inverse_std = (centred.square().mean((1, 2, 3), keepdim=True) + 1e-5).rsqrt()
        return (centred * inverse_std * self.weight + self.bias).movedim(-1, 1)
