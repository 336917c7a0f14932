"""Declares which layers call only kernels whose second derivatives are correct under `vmap`.

MAML runs a network of such layers directly. It runs any other network within a `TorchFunctionMode` that replaces the
unsafe kernels, which is always correct but slower.
"""

from torch import nn
from torch.nn.utils.weight_norm import WeightNorm

from tasksuite.core.torch_compat import get_forward_pre_hooks

_SAFE_TORCH_LAYERS = frozenset(
    (
        *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict),
        *(nn.Identity, nn.Flatten, nn.Unflatten, nn.Linear, nn.Bilinear),
        *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
        *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
        *(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d, nn.AdaptiveMaxPool3d),
        *(nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d),
        *(nn.Dropout, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh),
    )
)


def uses_safe_kernels(layer: nn.Module) -> bool:
    """Return whether `layer.forward` calls only safe kernels: those with correct second derivatives under `vmap`.

    A class declares this with `has_safe_kernels = True`. The declaration covers a subclass only if that keeps the same
    `forward`. The hook of the legacy `weight_norm` calls an unsafe kernel. The layer's children are not inspected.
    """
    if any(isinstance(hook, WeightNorm) for hook in get_forward_pre_hooks(layer).values()):
        return False
    layer_class = type(layer)
    if layer_class in _SAFE_TORCH_LAYERS:
        return True
    forward_class = next(base for base in layer_class.__mro__ if "forward" in vars(base))
    return bool(vars(forward_class).get("has_safe_kernels"))
