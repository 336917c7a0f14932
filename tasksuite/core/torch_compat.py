"""The private PyTorch APIs that the library uses. Check this module first when a new release of PyTorch breaks it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _len_torch_dispatch_stack
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._higher_order_ops.map import map_impl
from torch._ops import OpOverload
from torch.fx import Graph
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.nn.modules.conv import _ConvNd as ConvBase
from torch.nn.utils.parametrizations import _SpectralNorm as SpectralNormParametrization
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import (
    register_pytree_node,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_structure,
    tree_unflatten,
)

__all__ = [
    "BatchNormBase",
    "ConvBase",
    "NormBase",
    "OpOverload",
    "SpectralNormParametrization",
    "TorchDispatchMode",
    "assert_async",
    "assert_tensor_metadata",
    "compile_graph",
    "eliminate_common_subexpressions",
    "foreach_add_",
    "foreach_mul_",
    "fused_adamw_",
    "get_autograd_function",
    "get_buffer_dict",
    "get_forward_hooks",
    "get_forward_pre_hooks",
    "get_non_persistent_buffer_names",
    "get_parameter_dict",
    "get_tensor_version",
    "is_concrete_cpu_tensor",
    "is_zero_tensor",
    "map_impl",
    "register_pytree_node",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_structure",
    "tree_unflatten",
    "weight_norm_kernel",
]

assert_async = torch._assert_async
assert_tensor_metadata = torch.ops.aten._assert_tensor_metadata.default
foreach_add_ = torch._foreach_add_
foreach_mul_ = torch._foreach_mul_
fused_adamw_ = torch._fused_adamw_
weight_norm_kernel = torch._weight_norm


def is_concrete_cpu_tensor(tensor: Tensor) -> bool:
    """Return whether reading the values of `tensor` is free: it is on the CPU, and neither vmapped nor traced."""
    return tensor.is_cpu and not (_len_torch_dispatch_stack() or is_functorch_wrapped_tensor(tensor))


def is_zero_tensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is one of autograd's symbolic zeros, which have no storage."""
    return tensor._is_zerotensor()


def get_tensor_version(tensor: Tensor) -> int:
    """Return the counter that each in-place modification of `tensor` increments."""
    return tensor._version


def get_forward_hooks(module: nn.Module) -> dict[int, Any]:
    """Return the mutable dictionary of the forward hooks of `module`."""
    return module._forward_hooks


def get_forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    """Return the mutable dictionary of the forward pre-hooks of `module`."""
    return module._forward_pre_hooks


def get_parameter_dict(module: nn.Module) -> dict[str, Any]:
    """Return the mutable dictionary of the direct parameters of `module`."""
    return module._parameters


def get_buffer_dict(module: nn.Module) -> dict[str, Any]:
    """Return the mutable dictionary of the direct buffers of `module`."""
    return module._buffers


def get_non_persistent_buffer_names(module: nn.Module) -> set[str]:
    """Return the names of the direct buffers of `module` that its state dict omits."""
    return module._non_persistent_buffers_set


def get_autograd_function(node: Any) -> type | None:
    """Return the `torch.autograd.Function` that created a graph node, or None for a built-in operation."""
    return getattr(node, "_forward_cls", None)


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    """Return a copy of `graph` in which equal nodes are computed once."""
    from torch._functorch.compile_utils import fx_graph_cse  # It is slow to import, and eager training needs none.

    return fx_graph_cse(graph)


def compile_graph(*args: Any, **kwargs: Any) -> Any:
    """Call Inductor's `standalone_compile`, which is imported only when a graph is compiled."""
    from torch._inductor import standalone_compile

    return standalone_compile(*args, **kwargs)
