"""Replaces the kernels whose second derivative is missing or wrong, or that `vmap` batches incorrectly."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.overrides import TorchFunctionMode

from tasksuite.agents.gradient.normalisations import NORMALISATION_KERNELS
from tasksuite.agents.gradient.recurrences import RECURRENT_KERNELS
from tasksuite.core.errors import UsageError
from tasksuite.core.torch_compat import SpectralNormParametrization, get_forward_pre_hooks
from tasksuite.nn.kernel_safety import uses_safe_kernels


def _call_with_math_backend(attention: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with sdpa_kernel(SDPBackend.MATH):
        return attention(*args, **kwargs)


def _compute_embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Compute `functional.embedding` in a way that stays correct when `vmap` gives each task its own `weight`."""
    if max_norm is not None or scale_grad_by_freq:
        raise UsageError(
            f"MAML cannot differentiate an embedding with max_norm={max_norm} and "
            f"scale_grad_by_freq={scale_grad_by_freq}. Leave both at their defaults."
        )
    # `vmap` concatenates the tables of all tasks. An index past the end would then read the next task's table, so this
    # first lookup checks the bounds. `padding_idx` would apply to the first task only, so it is handled separately.
    row_indices = functional.embedding(input, torch.arange(len(weight), device=input.device)[:, None])
    vectors = functional.embedding(row_indices[..., 0], weight)
    if padding_idx is None:
        return vectors
    return torch.where(row_indices == padding_idx % len(weight), vectors.detach(), vectors)


def _compute_hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    result = functional.relu6(input + 3) / 6
    return input.copy_(result) if inplace else result


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **NORMALISATION_KERNELS,
    **RECURRENT_KERNELS,
    functional.scaled_dot_product_attention: partial(_call_with_math_backend, functional.scaled_dot_product_attention),
    functional.multi_head_attention_forward: partial(_call_with_math_backend, functional.multi_head_attention_forward),
    functional.embedding: _compute_embedding,
    functional.hardsigmoid: _compute_hardsigmoid,
}


class UnfusedKernelMode(TorchFunctionMode):
    """Replaces the kernels that `vmap` or a second derivative gets wrong by equivalent elementary operations.

    Any active `TorchFunctionMode` also disables the fused fast path of `nn.Transformer` layers.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **kwargs or {})


def _skip_flattening() -> None:
    """Do nothing. It replaces `RNNBase.flatten_parameters`, which on CUDA needs storage that adapted weights lack."""


def prepare_for_adaptation(backbone: nn.Module) -> bool:
    """Prepare `backbone` to run with per-task weights.

    Returns:
        Whether it must run within `UnfusedKernelMode`.

    Raises:
        UsageError: If it has a spectral norm.
    """
    for name, layer in backbone.named_modules(prefix="backbone"):
        layer_and_hooks = (layer, *get_forward_pre_hooks(layer).values())
        if any(isinstance(value, SpectralNorm | SpectralNormParametrization) for value in layer_and_hooks):
            raise UsageError(
                f"MAML cannot adapt the spectral norm at {name}: all tasks would share its estimate of the singular "
                "vector. Remove it, or use torch.nn.utils.parametrizations.weight_norm."
            )
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters = _skip_flattening  # type: ignore[method-assign]
    if all(map(uses_safe_kernels, backbone.modules())):
        return False
    # `vmap` loops over an operation that has no batching rule. The result is correct, and the user can do nothing.
    warnings.filterwarnings("ignore", "There is a performance drop because we have not yet implemented the batching")
    return True
