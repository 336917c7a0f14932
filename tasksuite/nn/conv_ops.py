"""Implementations of convolution and max pooling whose second derivatives stay fast under `vmap`.

`CompiledConvMode` substitutes them for torch's functions while a meta-gradient is traced for compilation, and
`EagerConvMode` substitutes a few in eager code, so networks remain ordinary modules. torch computes a convolution's
second derivative by swapping its batch and channel axes, one group at a time, and pools through scattered 64-bit
indices. Here each operation belongs to a set that is closed under differentiation.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tasksuite.nn.matrix_convolution import convolve_with_im2col, convolve_with_selection, convolve_with_winograd
from tasksuite.spaces import to_channels_last

# The three operands of a convolution. INPUT and WEIGHT also index the result of `convolution_backward`.
_OPERANDS = INPUT, WEIGHT, OUTPUT = range(3)
# With AVX-512, torch's convolution can run at twice the rate of its matrix product, which cancels Winograd's saving.
_IS_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"


class Geometry(NamedTuple):
    """The arguments and spatial sizes of a 2D convolution."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    input_size: tuple[int, ...]
    kernel_size: tuple[int, ...]


class Convolution(torch.autograd.Function):
    """Computes one operand of a convolution from the other two, which are passed in the order input, weight, output.

    The sum of `conv2d(input, weight) * output` is trilinear, and each operand's result is that sum's gradient with
    respect to it. Every derivative of this function is therefore another call of it.

    The geometry is passed as a function, because `vmap` would search a tuple for tensors.
    """

    @staticmethod
    def forward(result_operand: int, get_geometry: Callable[[], Geometry], first: Tensor, second: Tensor) -> Tensor:
        """Compute a 2D convolution, its input gradient or its weight gradient, as `result_operand` selects.

        `first` and `second` are the other two of the input, the weight and the output gradient, in that order.
        """
        stride, padding, dilation, groups, input_size, kernel_size = get_geometry()
        first = to_channels_last(first)
        second = to_channels_last(second)
        if result_operand == OUTPUT:
            return functional.conv2d(first, second, None, stride, padding, dilation, groups)
        # `convolution_backward` reads only the shape and layout of the operand whose gradient it computes.
        create_empty = partial(torch.empty, dtype=first.dtype, device=first.device, memory_format=torch.channels_last)
        if result_operand == INPUT:
            weight = first
            x = create_empty((len(second), weight.shape[1] * groups, *input_size))
        else:
            x = first
            weight = create_empty((second.shape[1], x.shape[1] // groups, *kernel_size))
        output_mask = [result_operand == INPUT, result_operand == WEIGHT, False]
        gradients = torch.ops.aten.convolution_backward(
            second, x, weight, None, stride, padding, dilation, False, [0, 0], groups, output_mask
        )
        return gradients[result_operand]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.result_operand, ctx.get_geometry, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Compute each argument's gradient by another `Convolution`, with the incoming gradient as the result."""
        tensors = list(ctx.saved_tensors)
        tensors.insert(ctx.result_operand, gradients[0])
        argument_operands = [operand for operand in _OPERANDS if operand != ctx.result_operand]
        argument_gradients = []
        for operand, needs_gradient in zip(argument_operands, ctx.needs_input_grad[2:], strict=True):
            other_tensors = tensors[:operand] + tensors[operand + 1 :]
            gradient = Convolution.apply(operand, ctx.get_geometry, *other_tensors) if needs_gradient else None
            argument_gradients.append(gradient)
        return None, None, *argument_gradients

    @staticmethod
    def vmap(
        info: Any,
        in_dims: tuple[int | None, ...],
        result_operand: int,
        get_geometry: Callable[[], Geometry],
        *tensors: Tensor,
    ) -> tuple[Tensor, int]:
        task_count = info.batch_size
        argument_operands = [operand for operand in _OPERANDS if operand != result_operand]
        task_axes = dict(zip(argument_operands, in_dims[2:], strict=True))
        # Tasks that share one weight merge into the batch axis. Tasks with separate weights become channel groups.
        shares_weight = result_operand != WEIGHT and task_axes[WEIGHT] is None
        merged_tensors = []
        for (operand, task_axis), tensor in zip(task_axes.items(), tensors, strict=True):
            if operand == WEIGHT and shares_weight:
                merged_tensors.append(tensor)
                continue
            tensor = tensor.expand(task_count, *tensor.shape) if task_axis is None else tensor.movedim(task_axis, 0)
            layout = "(task item) h w c" if operand == WEIGHT or shares_weight else "item h w (task c)"
            merged_tensors.append(rearrange(tensor, f"task item c h w -> {layout}").movedim(-1, 1))
        geometry = get_geometry()
        if not shares_weight:
            geometry = geometry._replace(groups=geometry.groups * task_count)
        result = Convolution.apply(result_operand, lambda: geometry, *merged_tensors)
        layout = "(task item) c h w" if result_operand == WEIGHT or shares_weight else "item (task c) h w"
        return rearrange(result, f"{layout} -> task item c h w", task=task_count), 0


def _split_windows(x: Tensor) -> Tensor:
    """View `x`, of shape `item c h w`, as 2 x 2 windows of shape `item row 2 column 2 c`, cropping an odd size."""
    row_count = x.shape[-2] // 2
    column_count = x.shape[-1] // 2
    cropped = x.movedim(1, -1)[:, : 2 * row_count, : 2 * column_count]
    return cropped.unflatten(2, (column_count, 2)).unflatten(1, (row_count, 2))


def _list_corners(x: Tensor) -> list[Tensor]:
    """Return the four corners of every 2 x 2 window in row-major order, each of shape `item row column c`."""
    return [_split_windows(x)[:, :, row, :, column] for row in range(2) for column in range(2)]


class GatherCorners(torch.autograd.Function):
    """Selects from each 2 x 2 window the corner with index `corner_indices`. Its adjoint is `ScatterCorners`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, corner_indices: Tensor) -> Tensor:
        """Select one element of each 2 x 2 window of `x`. `corner_indices` numbers them 0 to 3 in row-major order."""
        top_left, top_right, bottom_left, bottom_right = _list_corners(x)
        is_top = corner_indices < 2
        top = torch.where(corner_indices == 0, top_left, top_right)
        bottom = torch.where(corner_indices == 2, bottom_left, bottom_right)
        return torch.where(is_top, top, bottom).movedim(-1, 1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        x, corner_indices = inputs
        ctx.input_size = tuple(x.shape[-2:])
        ctx.save_for_backward(corner_indices)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ScatterCorners.apply(gradients[0], *ctx.saved_tensors, *ctx.input_size), None


class ScatterCorners(torch.autograd.Function):
    """Writes each value to one corner of a 2 x 2 window of zeros. Its adjoint is `GatherCorners`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, corner_indices: Tensor, height: int, width: int) -> Tensor:
        """Max-unpool `x` to `height` x `width`: write each value to element `corner_indices` of a 2 x 2 window."""
        window_indices = torch.arange(4, dtype=corner_indices.dtype, device=corner_indices.device).view(2, 1, 2, 1)
        is_selected = corner_indices[:, :, None, :, None] == window_indices
        windows = torch.where(is_selected, x.movedim(1, -1)[:, :, None, :, None], 0)
        output = windows.flatten(3, 4).flatten(1, 2)
        if height % 2 or width % 2:
            output = functional.pad(output, (0, 0, 0, width % 2, 0, height % 2))
        return output.movedim(-1, 1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return GatherCorners.apply(gradients[0], *ctx.saved_tensors), None, None, None


def _to_pair(value: Any) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else tuple(value)


def _try_matrix_convolution(x: Tensor, weight: Tensor, geometry: Geometry, is_compiled: bool) -> Tensor | None:
    """Convolve by matrix products if that is faster for these shapes, and otherwise return None."""
    item_count, channel_count = x.shape[:2]
    stride = geometry.stride
    input_size = geometry.input_size
    supported_geometry = Geometry(stride, (1, 1), (1, 1), 1, input_size, (3, 3))
    if not (x.is_cpu and item_count) or geometry != supported_geometry:
        return None
    if channel_count >= 128 and all(size <= 2 * step <= 4 for size, step in zip(input_size, stride, strict=True)):
        return convolve_with_selection(x, weight, stride)
    if stride != (1, 1):
        return None
    if channel_count <= 3:
        return convolve_with_im2col(x, weight) if is_compiled else None
    if not _IS_AVX2:
        return None
    # Eager code cannot fuse Winograd's copies, so it needs more arithmetic to amortize them.
    amortizes_copies = is_compiled or (
        channel_count >= 32 and x[:, 0].numel() >= 24 * channel_count and torch.is_grad_enabled()
    )
    min_winograd_size = 6 if is_compiled else 4
    if amortizes_copies and min_winograd_size <= min(input_size) <= max(input_size) <= 32:
        return convolve_with_winograd(x, weight)
    return convolve_with_selection(x, weight) if is_compiled and max(input_size) <= 3 else None


def _try_conv2d(
    is_compiled: bool,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """Compute `functional.conv2d`, or return None where torch's implementation should be used."""
    if isinstance(padding, str) or input.ndim != 4:
        return None
    input_size = tuple(input.shape[2:])
    kernel_size = tuple(weight.shape[2:])
    geometry = Geometry(_to_pair(stride), _to_pair(padding), _to_pair(dilation), groups, input_size, kernel_size)
    output = _try_matrix_convolution(input, weight, geometry, is_compiled)
    if output is None and is_compiled:
        output = Convolution.apply(OUTPUT, lambda: geometry, input, weight)
    if output is None:
        return None
    if bias is not None:
        output = output + bias[:, None, None]
    if is_compiled:
        return output
    # A network may call `view` on the result, so its layout must follow the input's. Eager code has no fallback.
    return to_channels_last(output) if input.stride(1) == 1 else output.contiguous()


def _try_max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    """Compute `functional.max_pool2d` over disjoint 2 x 2 windows, or return None for any other arguments."""
    window = _to_pair(kernel_size), _to_pair(stride or kernel_size), _to_pair(padding), _to_pair(dilation)
    if window != ((2, 2), (2, 2), (0, 0), (1, 1)) or ceil_mode or return_indices or input.ndim != 4:
        return None
    top_left, top_right, bottom_left, bottom_right = _list_corners(input.detach())
    # A tie selects the first corner, as in torch.
    is_top = top_left.maximum(top_right) >= bottom_left.maximum(bottom_right)
    top_indices = (top_right > top_left).to(input.dtype)
    bottom_indices = (bottom_right > bottom_left).to(input.dtype) + 2
    return GatherCorners.apply(input, torch.where(is_top, top_indices, bottom_indices))


class _ReplacementMode(TorchFunctionMode):
    """Calls `replacements[func]` instead of `func`, unless the replacement returns None."""

    replacements: ClassVar[dict[Any, Callable[..., Tensor | None]]]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = self.replacements[func](*args, **kwargs) if func in self.replacements else None
        return func(*args, **kwargs) if result is None else result


class CompiledConvMode(_ReplacementMode):
    """A context that replaces `conv2d` and `max_pool2d`, for tracing a graph that will be compiled."""

    replacements: ClassVar[dict[Any, Callable[..., Tensor | None]]] = {
        functional.conv2d: partial(_try_conv2d, True),
        functional.max_pool2d: _try_max_pool2d,
    }


class EagerConvMode(_ReplacementMode):
    """A context that replaces `conv2d` at the shapes for which matrix products are faster without a compiler."""

    replacements: ClassVar[dict[Any, Callable[..., Tensor | None]]] = {functional.conv2d: partial(_try_conv2d, False)}
