"""Detects and isolates the state that a forward pass changes: parameters, buffers and attributes."""

import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from tasksuite.core.torch_compat import (
    ConvBase,
    NormBase,
    get_buffer_dict,
    get_non_persistent_buffer_names,
    get_parameter_dict,
    get_tensor_version,
    tree_leaves,
)

Kind = Literal["parameter", "buffer", "attribute"]
_KINDS: tuple[Kind, ...] = ("parameter", "buffer", "attribute")
_MUTABLE_CONTAINERS = (list, dict, OrderedDict, defaultdict, set, deque)
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_NESTING_DEPTH = 3  # to which the containers and plain objects in an attribute are followed
_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class StateEntry(NamedTuple):
    """The location of one parameter, buffer or plain attribute within a network."""

    layer_name: str
    name: str
    kind: Kind

    def __str__(self) -> str:
        return f"{self.layer_name}.{self.name}".lstrip(".")


def _get_namespace(layer: nn.Module, kind: Kind) -> dict[str, Any]:
    if kind == "attribute":
        return vars(layer)
    return get_parameter_dict(layer) if kind == "parameter" else get_buffer_dict(layer)


def _is_managed_by_torch(layer: nn.Module, name: str) -> bool:
    if isinstance(layer, nn.RNNBase) and name.startswith("_flat_weight"):
        return True
    return name in _MODULE_ATTRIBUTES or (isinstance(layer, NormBase) and name in _RUNNING_STATISTICS)


def read_state(network: nn.Module) -> dict[StateEntry, Any]:
    """Return every parameter, buffer and attribute of `network`, except standard normalization statistics."""
    return {
        StateEntry(layer_name, name, kind): value
        for layer_name, layer in network.named_modules()
        for kind in _KINDS
        for name, value in _get_namespace(layer, kind).items()
        if not _is_managed_by_torch(layer, name)
    }


def get_tensors(value: Any) -> list[Tensor]:
    """Return the tensors within nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _get_address(tensor: Tensor) -> int:
    """Return the address of the tensor's storage, or 0 if it has none, as sparse and `vmap` tensors do not."""
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError, NotImplementedError, ValueError:
        return 0


class WriteRecorder(TorchFunctionMode):
    """Records the storages that in-place operations write to. A write through `.data` changes no version counter."""

    def __init__(self) -> None:
        super().__init__()
        self._written: dict[int, Tensor] = {}  # Holding each tensor prevents the reuse of its address.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        has_suffix = name.endswith("_") and not name.endswith("__") and name not in ("requires_grad_", "detach_")
        is_in_place = has_suffix or name == "__setitem__" or kwargs.get("inplace")
        for tensor in get_tensors(args[:1] if is_in_place else kwargs.get("out")):
            address = _get_address(tensor)
            if address:
                self._written[address] = tensor
        return func(*args, **kwargs)

    def has_written(self, tensor: Tensor) -> bool:
        """Return whether an in-place operation wrote to the storage of `tensor`."""
        return _get_address(tensor) in self._written


def _is_plain_object(value: Any) -> bool:
    """Return whether `value` holds data in its attributes, as a tracker of running statistics does."""
    if not hasattr(value, "__dict__") or isinstance(value, type | nn.Module | Tensor):
        return False
    return isinstance(value, SimpleNamespace) or type(value).__module__.partition(".")[0] not in sys.stdlib_module_names


def _list_leaves(value: Any, depth: int = _NESTING_DEPTH) -> list[Any]:
    if depth and isinstance(value, (*_MUTABLE_CONTAINERS, tuple)):
        elements = value.values() if isinstance(value, dict) else value
    elif depth and _is_plain_object(value):
        elements = vars(value).values()
    else:
        return [value]
    return [leaf for element in elements for leaf in _list_leaves(element, depth - 1)]


def _get_signature(value: Any) -> Any:
    """Return a comparable summary that changes when the leaf `value` is replaced, rebound or modified."""
    if isinstance(value, Tensor):
        return id(value), None if is_lazy(value) else (_get_address(value), get_tensor_version(value))
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    return repr(value) if isinstance(value, int | float | str | None) else id(value)


@contextmanager
def record_changes(network: nn.Module) -> Iterator[dict[StateEntry, Any]]:
    """Yield a dict that, when the block ends, maps each entry of `network` that it changed to its new value."""
    changes: dict[StateEntry, Any] = {}
    previous = {entry: _list_leaves(value) for entry, value in read_state(network).items()}
    signatures = {entry: list(map(_get_signature, leaves)) for entry, leaves in previous.items()}
    aliases = [tensor.data for tensor in get_tensors(previous) if not is_lazy(tensor)]
    with WriteRecorder() as recorder:
        yield changes
    for entry, value in read_state(network).items():
        leaves = _list_leaves(value)
        is_written = any(isinstance(leaf, Tensor) and recorder.has_written(leaf) for leaf in leaves)
        if is_written or list(map(_get_signature, leaves)) != signatures.get(entry):
            changes[entry] = copy(value) if type(value) in _MUTABLE_CONTAINERS else value
    del aliases  # They kept the old storages allocated, so a rebound tensor could not reuse its address.


def _restore_contents(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict | set):
        container.update(contents)
    else:
        container.extend(contents)


def _isolate_value(value: Any, restorations: ExitStack, depth: int = _NESTING_DEPTH) -> Any:
    """Return a copy of `value` if it is a tensor or an array, and otherwise `value` itself.

    A container or plain object keeps its identity, since a hook may refer to it. Its elements are isolated in turn, and
    `restorations` restores its contents.
    """
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    container = vars(value) if _is_plain_object(value) else value
    if depth and type(container) in _MUTABLE_CONTAINERS:
        restorations.callback(_restore_contents, container, copy(container))
        if isinstance(container, dict | list):
            for key in list(container) if isinstance(container, dict) else range(len(container)):
                if not isinstance(container[key], nn.Parameter):
                    container[key] = _isolate_value(container[key], restorations, depth - 1)
    return value


@contextmanager
def isolate_state(network: nn.Module, entries: Iterable[StateEntry]) -> Iterator[None]:
    """Restore the `entries` of `network` after the block. Within it, a tensor is replaced by a differentiable copy."""
    with ExitStack() as restorations:
        for entry in entries:
            namespace = _get_namespace(network.get_submodule(entry.layer_name), entry.kind)
            if entry.name not in namespace:
                restorations.callback(namespace.pop, entry.name, None)
                continue
            original = namespace[entry.name]
            restorations.callback(namespace.__setitem__, entry.name, original)
            namespace[entry.name] = _isolate_value(original, restorations)
        yield


def is_saved(network: nn.Module, entry: StateEntry) -> bool:
    """Return whether the state dict of `network`, and therefore a stored run, holds `entry`."""
    layer = network.get_submodule(entry.layer_name)
    if entry.kind == "attribute":
        return type(layer).get_extra_state is not nn.Module.get_extra_state
    return entry.name not in get_non_persistent_buffer_names(layer)


def describe_unsaved_state(network: nn.Module, entries: Iterable[StateEntry]) -> str:
    """Return the error message for `entries` that training changes and evaluation reads, but no run stores."""
    names = ", ".join(f"self.{entry}" for entry in entries)
    return (
        f"{type(network).__name__} accumulates {names} in training and reads that in evaluation, but its state dict "
        "lacks it, so the stored run would give other results. Keep it in a tensor made with register_buffer"
    )


@torch.no_grad()
def perturb_constant_parameters(network: nn.Module) -> None:
    """Replace constant and zero initial values of trainable parameters, which can hide a branch until it is trained.

    The new values are random, from 0.25 to 0.75. Those of a matrix or a convolution's weight are divided by its fan-in,
    so that activations neither overflow nor saturate a gate. Any other parameter is taken to act elementwise, as a
    layer scale or a position embedding does, and is not scaled down.
    """
    convolution_fan_ins = {
        weight: weight.numel() // layer.out_channels
        for layer in network.modules()
        if isinstance(layer, ConvBase)
        for weight in layer.parameters(recurse=False)
        if weight.ndim > 2 and weight.numel()
    }
    generator = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        if not (parameter.requires_grad and parameter.is_floating_point() and parameter.numel()):
            continue
        is_constant = bool(parameter.min() == parameter.max())
        if is_constant or parameter.count_nonzero() < parameter.numel():
            fan_in = parameter[0].numel() if parameter.ndim == 2 else convolution_fan_ins.get(parameter, 1)
            values = (0.25 + 0.5 * torch.rand(parameter.shape, generator=generator)) / fan_in
            parameter.copy_(torch.where((parameter == 0) | is_constant, values.to(parameter), parameter))
