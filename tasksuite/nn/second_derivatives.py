"""Finds layers whose second derivative is missing, or silently wrong."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from string import digits
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from tasksuite.core.torch_compat import get_autograd_function
from tasksuite.nn.global_generators import fork_generators
from tasksuite.nn.layer_trace import LayerTrace, describe_error, describe_layer, trace_layers
from tasksuite.nn.module_state import get_tensors

# The first suits float64 and rarely crosses a kink; the second suits a function that computes in float32.
_STEP_SIZES = (1e-7, 1e-3)
_TOLERANCE = 0.01
# Names of autograd nodes that have a second derivative. A network with no others skips the double backward pass.
# CopySlices wraps an in-place operation on a view, such as an in-place ReLU.
_COMMON_OPERATIONS = frozenset(
    """
    AccumulateGrad AdaptiveAvgPool2D Add Addmm Alias AsStrided AvgPool2D Bmm Cat Clone ConstantPadNd Convolution Div
    Expand Gelu Hardtanh Index LeakyRelu MaxPool2DWithIndices Mean Mm Mul NativeBatchNorm Permute Pow Relu ReshapeAlias
    Roll Rsqrt SafeSoftmax Select Sigmoid Silu Slice Softmax Split Squeeze Sub Sum T Tanh Transpose Unbind UnsafeView
    Unsqueeze View CopySlices
    """.split()  # noqa: SIM905
)


class _FunctionCall(NamedTuple):
    layer_name: str
    arguments: tuple[Any, ...]


class _GradientRecorder(TorchFunctionMode):
    """Records the first argument of each `torch.autograd.grad` call, such as an inner loss.

    A custom backward pass that is not differentiable may disconnect the graph of that argument from the outer loss.
    """

    def __init__(self) -> None:
        super().__init__()
        self.outputs: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            self.outputs += get_tensors(args[:1])
        return func(*args, **kwargs or {})


def _collect_nodes(outputs: list[Tensor]) -> set[Node]:
    visited: set[Node] = set()
    pending = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return visited


def _find_custom_functions(outputs: list[Tensor]) -> set[type[Function]]:
    return set(filter(None, map(get_autograd_function, _collect_nodes(outputs))))


@contextmanager
def _observe_calls(function: type[Function], method_name: str, observe: Callable[..., None]) -> Iterator[None]:
    """Pass the arguments of a static method to `observe`. autograd offers no hook for a Function's inputs."""
    original_attribute = vars(function).get(method_name)
    method = getattr(function, method_name)

    @wraps(method)
    def call_observed(*arguments: Any) -> Any:
        observe(*arguments)
        return method(*arguments)

    setattr(function, method_name, staticmethod(call_observed))
    try:
        yield
    finally:
        if original_attribute is None:
            delattr(function, method_name)
        else:
            setattr(function, method_name, original_attribute)


class _FunctionObserver:
    """Records the first call of a Function, and whether its backward pass became part of a graph."""

    def __init__(self, trace: LayerTrace) -> None:
        self._trace = trace
        self.call: _FunctionCall | None = None
        self.is_differentiated_twice = False

    def observe_forward(self, *arguments: Any) -> None:
        if self.call is None:
            inputs = [value for value in arguments if not isinstance(value, torch.autograd.function.FunctionCtx)]
            self.call = _FunctionCall(self._trace.get_active_name(), tuple(map(_copy_argument, inputs)))

    def observe_backward(self, *arguments: Any) -> None:
        """Record whether a backward pass ran with gradients enabled, which means `create_graph=True`."""
        self.is_differentiated_twice |= torch.is_grad_enabled()


def _copy_argument(value: Any) -> Any:
    return value.detach().clone().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value


def _matches_finite_difference(function: type[Function], arguments: tuple[Any, ...], step_size: float) -> bool:
    """Compare a directional derivative of the backward pass, in its inputs and incoming gradients, with autograd's.

    The first derivative is not compared with the forward pass, so surrogate gradients are accepted.
    """

    def compute_gradient_projection(step: Tensor) -> Tensor:
        with fork_generators(0):
            inputs = [_shift_argument(value, step) for value in arguments]
            outputs = [tensor for tensor in get_tensors(function.apply(*inputs)) if tensor.requires_grad]
            cotangents = [torch.randn_like(tensor) + step * torch.randn_like(tensor) for tensor in outputs]
            variables = [tensor for tensor in get_tensors(inputs) if tensor.requires_grad]
            gradients = torch.autograd.grad(outputs, variables, cotangents, create_graph=True, materialize_grads=True)
            return torch.stack([(gradient * torch.randn_like(gradient)).sum() for gradient in gradients]).sum()

    steps = [torch.tensor(size, dtype=torch.float64, requires_grad=True) for size in (0.0, step_size, -step_size)]
    centre, upper, lower = map(compute_gradient_projection, steps)
    expected = (upper - lower).item() / (2 * step_size)
    actual = 0.0
    if centre.requires_grad:
        actual = torch.autograd.grad(centre, steps[0], materialize_grads=True)[0].item()
    return not abs(actual - expected) > _TOLERANCE * abs(expected) + 1e-6


def _shift_argument(value: Any, step: Tensor) -> Any:
    """Return a float tensor in float64, moved by `step` in a random direction if it requires a gradient.

    Any other value is returned unchanged.
    """
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return value
    shifted = value.detach().double()
    if not value.requires_grad:
        return shifted
    # The jitter moves exact zeros, such as a ReLU's outputs, off the point where most kinks are.
    shifted = shifted + 1e-2 * torch.rand_like(shifted)
    return shifted + step * torch.randn_like(shifted)


def _is_twice_differentiable(function: type[Function], arguments: tuple[Any, ...]) -> bool:
    try:
        return any(_matches_finite_difference(function, arguments, step_size) for step_size in _STEP_SIZES)
    except Exception:  # User code may raise any type, as Tensor.numpy() does on a gradient that is part of a graph.
        return False


def find_inexact_function(module: nn.Module, compute_loss: Callable[[], Tensor]) -> str | None:
    """Describe a custom autograd Function whose backward pass is differentiated, but not correctly.

    Args:
        module: The module whose layers the description names.
        compute_loss: Runs `module`, including any inner gradient with `create_graph=True`. It is called twice.

    Returns:
        The layer, the Function and the fix, or None if there is no such Function.
    """
    with _GradientRecorder() as recorder:
        loss = compute_loss()
    functions = _find_custom_functions([loss, *recorder.outputs])
    if not functions:
        return None
    with trace_layers(module, keep_tensors=False) as trace, ExitStack() as patches:
        observers = {function: _FunctionObserver(trace) for function in functions}
        for function, observer in observers.items():
            patches.enter_context(_observe_calls(function, "forward", observer.observe_forward))
            patches.enter_context(_observe_calls(function, "backward", observer.observe_backward))
        compute_loss()
    for function, observer in observers.items():
        call = observer.call
        if call and observer.is_differentiated_twice and not _is_twice_differentiable(function, call.arguments):
            return _describe_function(module, call.layer_name, function)
    return None


def _describe_function(module: nn.Module, layer_name: str, function: type[Function]) -> str:
    return (
        f"{describe_layer(module, layer_name)} calls {function.__name__}, whose backward pass autograd cannot "
        "differentiate. Write it with torch operations on the saved inputs, without once_differentiable, NumPy, "
        "detach or stored intermediate values"
    )


def _compute_gradient_norm(output: Tensor, variables: Sequence[Tensor]) -> Tensor:
    """Return a scalar whose gradient needs the second derivative of `output`."""
    loss = output.square().sum()
    if not (loss.requires_grad and variables):
        return loss.detach()
    gradients = torch.autograd.grad(loss, variables, create_graph=True, materialize_grads=True)
    return torch.stack([gradient.to_dense().square().sum() for gradient in gradients]).sum()


def _find_second_derivative_error(output: Tensor, variables: Sequence[Tensor]) -> Exception | None:
    try:
        norm = _compute_gradient_norm(output, variables)
        if norm.requires_grad:
            torch.autograd.grad(norm, variables, allow_unused=True, retain_graph=True)
    except Exception as error:  # User code may raise any type.
        return error
    return None


def find_missing_second_derivative(network: nn.Module, forward: Callable[[], Tensor]) -> str | None:
    """Describe a layer of `network` whose second derivative is missing or wrong.

    Args:
        network: The network, whose trainable parameters are the variables.
        forward: Runs `network` on a batch, and returns its features.

    Returns:
        The layer and the fix, or None if the second derivative is exact.
    """
    variables = [parameter for parameter in network.parameters() if parameter.requires_grad]
    with torch.enable_grad():
        output = forward()
        operations = {type(node).__name__.rstrip(digits).removesuffix("Backward") for node in _collect_nodes([output])}
        if operations <= _COMMON_OPERATIONS and not _find_custom_functions([output]):
            return None
        error = _find_second_derivative_error(output, variables)
        if error is not None:
            with trace_layers(network) as trace:
                forward()
            failing_calls = (
                call
                for call in trace.calls
                if call.outputs and _find_second_derivative_error(call.outputs[0], variables)
            )
            layer = describe_layer(network, next((call.layer_name for call in failing_calls), ""))
            return f"{layer} cannot be differentiated twice ({describe_error(error)}). Replace that operation"
        if _find_custom_functions([output]):
            return find_inexact_function(network, lambda: _compute_gradient_norm(forward(), variables))
    return None
