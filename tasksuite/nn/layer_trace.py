"""Records the layers of a forward pass, so that an error message can name the one that causes it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tasksuite.nn.module_state import get_tensors
from tasksuite.nn.probe_inputs import are_close


class LayerCall(NamedTuple):
    """One completed call of a layer, with copies of its tensors."""

    layer_name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    returns_tensor: bool


@dataclass
class LayerTrace:
    """A record of the layer calls of a forward pass: the completed ones, and the stack of those still running."""

    calls: list[LayerCall] = field(default_factory=list)  # in order of completion, so children precede parents
    active: list[tuple[str, list[Tensor]]] = field(default_factory=list)  # unfinished calls, outermost first

    def get_active_name(self) -> str:
        """Return the name of the innermost layer that is running, or that raised an exception."""
        return self.active[-1][0] if self.active else ""


class BatchItem(NamedTuple):
    """Locates one item in a recorded forward pass, by that pass's trace, its batch size and the item's index."""

    trace: LayerTrace
    batch_size: int
    item_index: int


def describe_layer(network: nn.Module, layer_name: str) -> str:
    """Return a layer's name and class for an error message. The empty name is `network` itself."""
    class_name = type(network.get_submodule(layer_name)).__name__
    return f"layer {layer_name!r} ({class_name})" if layer_name else f"the forward method of {class_name}"


def describe_error(error: BaseException) -> str:
    """Return an exception's type and the first line of its message."""
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0][:300].rstrip(".")


@contextmanager
def trace_layers(network: nn.Module, keep_tensors: bool = True) -> Iterator[LayerTrace]:
    """Yield a trace that records every call of a layer of `network` within the block."""
    trace = LayerTrace()

    def copy_tensors(value: Any) -> list[Tensor]:
        return [tensor.clone() for tensor in get_tensors(value)] if keep_tensors else []

    def enter_layer(name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        trace.active.append((name, copy_tensors((args, kwargs))))

    def exit_layer(layer: nn.Module, args: Any, output: Any) -> None:
        name, inputs = trace.active.pop()
        trace.calls.append(LayerCall(name, inputs, copy_tensors(output), isinstance(output, Tensor)))

    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # TorchScript accepts no hooks.
                hooks.enter_context(layer.register_forward_pre_hook(partial(enter_layer, name), with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(exit_layer))
        yield trace


def _slice_item(tensor: Tensor, item: BatchItem) -> Iterator[Tensor]:
    """Yield each slice that could belong to the item: a layer may move the batch axis or merge it with another."""
    for axis, size in enumerate(tensor.shape):
        if size and size % item.batch_size == 0:
            yield tensor.unflatten(axis, (item.batch_size, -1)).select(axis, item.item_index)
            yield tensor.unflatten(axis, (-1, item.batch_size)).select(axis + 1, item.item_index)


def find_first_divergence(first: BatchItem, second: BatchItem, tolerance: float) -> str:
    """Return the name of the innermost layer that got equal inputs for an item in two passes, but unequal outputs."""

    def match_item(first_tensors: list[Tensor], second_tensors: list[Tensor]) -> bool:
        for first_tensor, second_tensor in zip(first_tensors, second_tensors, strict=False):
            slice_pairs = product(_slice_item(first_tensor, first), _slice_item(second_tensor, second))
            if not any(are_close(*pair, tolerance) for pair in [(first_tensor, second_tensor), *slice_pairs]):
                return False
        return True

    for first_call, second_call in zip(first.trace.calls, second.trace.calls, strict=False):
        if first_call.layer_name != second_call.layer_name:
            break
        has_equal_inputs = match_item(first_call.inputs, second_call.inputs)
        if has_equal_inputs and not match_item(first_call.outputs[:1], second_call.outputs[:1]):
            return first_call.layer_name
    return ""


def describe_failure(network: nn.Module, call: Callable[[], Any], error: Exception) -> str:
    """Repeat a `call` of `network` that raised `error`, and describe the layer that raised it."""
    with trace_layers(network, keep_tensors=False) as trace:
        try:
            call()
        except Exception as repeated_error:  # User code may raise any type.
            error = repeated_error
    description = f"{describe_layer(network, trace.get_active_name())} raised {describe_error(error)}"
    if trace.calls and not trace.calls[-1].returns_tensor:
        previous_layer = describe_layer(network, trace.calls[-1].layer_name)
        return f"{description}. Before it, {previous_layer} returned no single tensor: select the features there"
    return description
