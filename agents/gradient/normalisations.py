"""torch's normalisation kernels, computed from elementary operations. Each takes the arguments of its kernel.

Under `vmap`, the second derivative of a fused kernel can treat the mean and the variance as constants, and raise no
error.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tasksuite.core.torch_compat import weight_norm_kernel


def _standardize_axes(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    centred = x - x.mean(tuple(axes), keepdim=True)
    variance = centred.square().mean(tuple(axes), keepdim=True)
    return centred * (variance + eps).rsqrt()


def _apply_affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        x = x * weight
    return x if bias is None else x + bias


def _apply_channel_affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return _apply_affine(x.movedim(1, -1), weight, bias).movedim(-1, 1)


def _compute_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    # The kernel's result is contiguous, and networks rely on that when they call `view`.
    standardized = _standardize_axes(input.contiguous(), range(-len(normalized_shape), 0), eps)
    return _apply_affine(standardized, weight, bias)


def _compute_rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    if eps is None:
        eps = torch.finfo(input.dtype).eps
    mean_square = input.square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    return _apply_affine(input * (mean_square + eps).rsqrt(), weight, None)


def _compute_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    groups = input.unflatten(1, (num_groups, -1))
    standardized = _standardize_axes(groups, range(2, groups.ndim), eps).flatten(1, 2)
    return _apply_channel_affine(standardized, weight, bias)


# With running statistics, the next two functions call the fused kernel. `vmap` refuses to update those statistics, so
# the tasks then run in a loop, where the kernel is correct.


def _compute_instance_norm(input: Tensor, **options: Any) -> Tensor:
    if options["running_mean"] is not None or not options["use_input_stats"]:
        return functional.instance_norm(input, **options)
    standardized = _standardize_axes(input.contiguous(), range(2, input.ndim), options["eps"])
    return _apply_channel_affine(standardized, options["weight"], options["bias"])


def _compute_batch_norm(input: Tensor, mean: Tensor | None, variance: Tensor | None, **options: Any) -> Tensor:
    """Compute `functional.batch_norm` for a network that calls it directly, as weight standardisation does.

    Batch norm layers do not reach this function, because `install_task_norms` replaces them.
    """
    if mean is not None or not options["training"]:
        return functional.batch_norm(input, mean, variance, **options)
    standardized = _standardize_axes(input, (0, *range(2, input.ndim)), options["eps"])
    return _apply_channel_affine(standardized, options["weight"], options["bias"])


def _compute_weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


NORMALISATION_KERNELS: dict[Any, Callable[..., Tensor]] = {
    functional.layer_norm: _compute_layer_norm,
    torch.layer_norm: _compute_layer_norm,
    functional.rms_norm: _compute_rms_norm,
    torch.rms_norm: _compute_rms_norm,
    functional.group_norm: _compute_group_norm,
    torch.group_norm: _compute_group_norm,
    functional.instance_norm: _compute_instance_norm,
    functional.batch_norm: _compute_batch_norm,
    weight_norm_kernel: _compute_weight_norm,
}
