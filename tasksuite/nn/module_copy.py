"""Copies users' modules, for which `copy.deepcopy` alone fails or leaves references to the original."""

from copy import deepcopy
from types import CellType, FunctionType
from typing import Any

from torch import nn
from torch.nn.parameter import UninitializedBuffer, is_lazy

from tasksuite.core.torch_compat import get_forward_hooks, get_forward_pre_hooks
from tasksuite.nn.module_state import get_tensors, read_state


def _rebind_closure(value: Any, copies: dict[int, Any]) -> Any:
    """Return a function that refers to the copies of the objects that `value` captured. Other values are unchanged."""
    if not isinstance(value, FunctionType):
        return value
    try:
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # A variable of the closure is unassigned.
        return value
    defaults = value.__defaults__ or ()
    if not any(id(variable) in copies for variable in (*captured, *defaults)):
        return value
    cells = tuple(
        CellType(copies[id(variable)]) if id(variable) in copies else cell
        for variable, cell in zip(captured, value.__closure__ or (), strict=True)
    )
    copied_defaults = tuple(copies.get(id(default), default) for default in defaults)
    return FunctionType(value.__code__, value.__globals__, value.__name__, copied_defaults, cells, value.__kwdefaults__)


def _is_copyable(value: Any, copies: dict[int, Any]) -> bool:
    try:
        deepcopy(value, dict(copies))
    except TypeError:
        return False
    return True


def copy_module[Module: nn.Module](module: Module) -> Module:
    """Return a deep copy of `module`.

    Stored activations and the weights of the legacy `weight_norm` are detached. A lambda or hook that captured a part
    of `module` refers to that part's copy. An attribute that cannot be copied, such as a lock or a file, is shared.
    """
    values = list(read_state(module).values())
    seeds: dict[int, Any] = {
        id(tensor): tensor.detach().clone() for tensor in get_tensors(values) if not tensor.is_leaf
    }
    for buffer in filter(is_lazy, module.buffers()):  # torch cannot copy these.
        seeds[id(buffer)] = UninitializedBuffer()
    copies = dict(seeds)
    try:
        clone = deepcopy(module, copies)
    except TypeError:
        shared_layers = seeds | {id(layer): layer for layer in module.modules()}
        copies = seeds | {id(value): value for value in values if not _is_copyable(value, shared_layers)}
        clone = deepcopy(module, copies)
    for layer in clone.modules():
        namespaces: list[dict[Any, Any]] = [vars(layer), get_forward_hooks(layer), get_forward_pre_hooks(layer)]
        for namespace in namespaces:
            namespace.update({key: _rebind_closure(value, copies) for key, value in namespace.items()})
    return clone
