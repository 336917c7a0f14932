"""Activation checkpointing: save only a function's inputs, and recompute its activations in the backward pass.

`torch.utils.checkpoint` cannot wrap `torch.func.grad`, and would update batch norm's running statistics twice.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tasksuite.core.torch_compat import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

_CONTAINER_TYPES = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def _copy_buffers(module: nn.Module) -> list[tuple[Tensor, Tensor]]:
    return [(buffer, buffer.clone()) for buffer in module.buffers()]


def _restore_buffers(buffer_copies: list[tuple[Tensor, Tensor]]) -> None:
    for buffer, value in buffer_copies:
        buffer.data.copy_(value)  # `data` bypasses the version counter, so a graph that saved the buffer stays valid.


@contextmanager
def preserve_buffers_and_rng(module: nn.Module) -> Iterator[None]:
    """Restore the buffers of `module` and torch's random number generators when the context exits."""
    buffer_copies = _copy_buffers(module)
    cuda_devices = {parameter.device for parameter in module.parameters() if parameter.is_cuda}
    try:
        with torch.random.fork_rng(cuda_devices):
            yield
    finally:
        _restore_buffers(buffer_copies)


def _select_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _TreeTemplate:
    """The structure and non-tensor leaves of a pytree. It holds no reference to the tensors."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = tree_flatten(tree)
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def fill_tensors(self, tensors: Iterable[Tensor]) -> Any:
        tensor_iterator = iter(tensors)
        leaves = [next(tensor_iterator) if leaf is Tensor else leaf for leaf in self._leaves]
        return tree_unflatten(leaves, self._structure)


class _RecordedCall:
    """The state that is needed to repeat a call of `function` exactly. Create it just before the call."""

    def __init__(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.module = module
        self._function = function
        self._arguments = _TreeTemplate((args, kwargs))
        self._buffer_copies = _copy_buffers(module)  # The function may read a buffer that it also updates.
        self._device = _list_trainable_parameters(module)[-1].device
        device_type = self._device.type
        self._cpu_rng_state = torch.get_rng_state()
        self._cuda_rng_state = torch.cuda.get_rng_state(self._device) if device_type == "cuda" else None
        self._autocast_arguments = (
            device_type,
            torch.get_autocast_dtype(device_type),
            torch.is_autocast_enabled(device_type),
        )

    def attach_result(self, inputs: list[Tensor], result: Any) -> Any:
        """Connect `result`, which was computed without a graph, to `inputs` and to the module's parameters."""
        parameters = _list_trainable_parameters(self.module)
        outputs = _Checkpoint.apply(self, _select_tensors(result), len(inputs), *inputs, *parameters)
        return _TreeTemplate(result).fill_tensors(outputs)

    def recompute_outputs(self, inputs: Iterable[Tensor]) -> list[Tensor]:
        """Repeat the call with a graph. This overwrites the module's buffers and the generators' states."""
        _restore_buffers(self._buffer_copies)
        torch.set_rng_state(self._cpu_rng_state)
        if self._cuda_rng_state is not None:
            torch.cuda.set_rng_state(self._cuda_rng_state, self._device)
        args, kwargs = self._arguments.fill_tensors(inputs)
        with torch.enable_grad(), torch.autocast(*self._autocast_arguments):
            return _select_tensors(self._function(*args, **kwargs))


class _Checkpoint(torch.autograd.Function):
    """Returns precomputed outputs, and differentiates them by repeating the call."""

    @staticmethod
    def forward(ctx: Any, call: _RecordedCall, outputs: list[Tensor], input_count: int, *tensors: Tensor) -> Any:
        """`tensors` holds `input_count` inputs, followed by the module's trainable parameters."""
        ctx.save_for_backward(*tensors)
        ctx.call = call
        ctx.input_count = input_count
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved_tensors = ctx.saved_tensors
        inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in saved_tensors[: ctx.input_count]]
        tensors = [*inputs, *saved_tensors[ctx.input_count :]]
        with preserve_buffers_and_rng(ctx.call.module):
            outputs = ctx.call.recompute_outputs(inputs)
            differentiable_indices = [index for index, output in enumerate(outputs) if output.requires_grad]
            gradients = torch.autograd.grad(
                [outputs[index] for index in differentiable_indices],
                [tensor for tensor in tensors if tensor.requires_grad],
                [output_gradients[index] for index in differentiable_indices],
                allow_unused=True,
            )
        gradient_iterator = iter(gradients)
        return None, None, None, *(next(gradient_iterator) if tensor.requires_grad else None for tensor in tensors)


def _list_trainable_parameters(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _needs_checkpoint(module: nn.Module) -> bool:
    return torch.is_grad_enabled() and bool(_list_trainable_parameters(module))


def run_checkpointed[Result](module: nn.Module, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Call `function` without saving its activations. The backward pass calls it again.

    Args:
        module: The module whose parameters and buffers `function` uses.
        function: A function that does not modify its arguments in place.
        *args: Its positional arguments, as pytrees.
        **kwargs: Its keyword arguments, as pytrees.

    Returns:
        The function's result. It can be differentiated once, with respect to the arguments and the parameters.
    """
    if not _needs_checkpoint(module):
        return function(*args, **kwargs)
    call = _RecordedCall(module, function, args, kwargs)
    with torch.no_grad():
        result = function(*args, **kwargs)
    attached_result: Result = call.attach_result(_select_tensors((args, kwargs)), result)
    return attached_result


def _iter_blocks(network: nn.Module) -> Iterator[nn.Module]:
    """Yield the children of `network`, descending into plain containers."""
    for child in network.children():
        if type(child) in _CONTAINER_TYPES:
            yield from _iter_blocks(child)
        else:
            yield child


def _clone_arguments(args: Any, kwargs: Any) -> Any:
    """Clone the argument tensors: a block may modify them in place, and the backward pass needs their old values."""
    return tree_map_only(Tensor, Tensor.clone, (args, kwargs))


def _run_forward_on_clones(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _clone_arguments(args, kwargs)
    return block.forward(*args, **kwargs)


@contextmanager
def checkpoint_blocks(networks: Iterable[nn.Module]) -> Iterator[None]:
    """Checkpoint each call of a block of `networks` within the context, by means of forward hooks.

    Args:
        networks: Modules whose children are the blocks. The children of a plain container count separately.
    """
    # One entry for each block that is running: its call and inputs, or None if it is not checkpointed.
    call_stack: list[tuple[_RecordedCall, list[Tensor]] | None] = []

    def enter_block(block: nn.Module, args: Any, kwargs: Any) -> Any:
        if not _needs_checkpoint(block):
            call_stack.append(None)
            return None
        call = _RecordedCall(block, partial(_run_forward_on_clones, block), args, kwargs)
        call_stack.append((call, _select_tensors((args, kwargs))))
        torch.set_grad_enabled(False)
        return _clone_arguments(args, kwargs)

    def exit_block(block: nn.Module, args: Any, result: Any) -> Any:
        entry = call_stack.pop()
        if entry is None:
            return None
        torch.set_grad_enabled(True)
        call, inputs = entry
        return call.attach_result(inputs, result)

    blocks = {block for network in networks for block in _iter_blocks(network)}
    # The outer context restores the grad mode if a block raises between its two hooks.
    with torch.set_grad_enabled(torch.is_grad_enabled()), ExitStack() as hooks:
        for block in blocks:
            # These are the innermost hooks, so that only `forward` is recomputed.
            hooks.enter_context(block.register_forward_pre_hook(enter_block, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(exit_block, prepend=True))
        yield
