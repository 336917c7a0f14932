"""Queries about the parameters and buffers of a module."""

from torch import Tensor, nn


def has_trainable_parameters(module: nn.Module) -> bool:
    """Return whether any parameter of `module` requires a gradient."""
    return any(parameter.requires_grad for parameter in module.parameters())


def find_tied_names(module: nn.Module) -> dict[str, str]:
    """Map each further name of a tied parameter or buffer to the first name of that tensor.

    The result replaces `tie_weights=True` of `functional_call`, which does not restore a submodule with two names.
    """
    first_names: dict[Tensor, str] = {}
    tied_names = {}
    for prefix, layer in module.named_modules():
        for list_tensors in (layer.named_parameters, layer.named_buffers):
            for name, tensor in list_tensors(prefix, recurse=False, remove_duplicate=False):
                first_name = first_names.setdefault(tensor, name)
                if first_name != name:
                    tied_names[name] = first_name
    return tied_names
