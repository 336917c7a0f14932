"""An autoregressive image decoder: a small PixelCNN (van den Oord et al. 2016), as a function of its weights.

A prediction contains those weights, so they may differ between tasks. Tensors have the shape
`task item height width feature`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from math import prod
from operator import methodcaller
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tasksuite.core.rng import Stream
from tasksuite.predictions import prediction_dataclass
from tasksuite.protocol.pixels import Pixels
from tasksuite.protocol.runner import map_tensors

CELL_SIZE = 4
"""The side, in pixels, of a cell: a square of the image for which the decoder's context has one vector."""

POSITION_SIZE = 3
"""The number of leading entries that encode a position: in a key its patch's, and in a query the one it seeks."""

_DILATIONS = (1, 2, 4)


class CausalWindow(NamedTuple):
    """The pixels that a masked convolution reads. In its own row, it reads none to the right of the centre."""

    rows_above: int = 0
    half_width: int = 0
    dilation: int = 1
    includes_centre: bool = True

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width of the kernel."""
        return self.rows_above + 1, 2 * self.half_width + 1

    def pad_inputs(self, x: Tensor) -> Tensor:
        """Pad `x`, of shape `... height width feature`, so that the convolution preserves its size."""
        side_padding = self.half_width * self.dilation
        return functional.pad(x, (0, 0, side_padding, side_padding, self.rows_above * self.dilation, 0))

    def mask_kernel(self, weight: Tensor) -> Tensor:
        """Zero the entries of `weight`, of shape `output row column input`, that would read later pixels."""
        height, width = self.shape
        masked_count = self.half_width if self.includes_centre else self.half_width + 1
        is_read = torch.arange(height * width, device=weight.device) < height * width - masked_count
        return weight * is_read.view(height, width, 1)


_POINTWISE = CausalWindow()


class LayerShape(NamedTuple):
    """The window and the channel counts of one masked convolution."""

    window: CausalWindow
    input_size: int
    output_size: int


class PatchMemory(NamedTuple):
    """The patches of the support that the decoder can attend to."""

    keys: Tensor  # task patch feature
    values: Tensor  # task patch feature
    mask: Tensor  # task patch


Kernels = Mapping[str, tuple[Tensor, Tensor]]  # the masked weight and the bias of each layer
LayerFunction = Callable[[str, Tensor], Tensor]  # applies the named layer
DecoderFunction = Callable[[Kernels, Tensor, PatchMemory, Tensor], Tensor]


def compute_patch_centres(height: int, width: int, patch_size: int, device: torch.device) -> Tensor:
    """Return the centres of an image's square patches, of shape `row column 2`.

    They are measured from the centre of the image, in units of `CELL_SIZE` pixels.
    """
    axes = [
        (torch.arange(0, size, patch_size, device=device) + (patch_size - size) / 2) / CELL_SIZE
        for size in (height, width)
    ]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)


def _attend_to_patches(raw_queries: Tensor, positions: Tensor, patches: PatchMemory) -> Tensor:
    """Attend with a logit that is the content's dot product, minus half the squared distance from a chosen position."""
    precision = functional.softplus(raw_queries[..., 2:POSITION_SIZE] + 1)
    target_positions = positions + raw_queries[..., :2]
    queries = torch.cat([precision * target_positions, precision, raw_queries[..., POSITION_SIZE:]], -1)
    keys, values, mask = (tensor[:, None] for tensor in patches)
    flat_queries = queries.flatten(1, -2)[:, None]
    attended = functional.scaled_dot_product_attention(flat_queries, keys, values, mask[:, :, None], scale=1.0)
    attended = attended.view(queries.shape)
    # A value begins with its patch's position, which becomes relative to the pixel.
    return torch.cat([attended[..., :2] - positions, attended[..., 2:]], -1)


@dataclass(frozen=True)
class PixelDecoder:
    """A PixelCNN that holds no parameters: its methods take the weights of its masked convolutions as `kernels`.

    Attributes:
        space: The space of the images.
        filter_count: The number of hidden channels.
        depth: The number of residual blocks.
        has_attention: Whether it attends to a `PatchMemory` before the middle block.
    """

    space: Pixels
    filter_count: int
    depth: int
    has_attention: bool

    @cached_property
    def layers(self) -> dict[str, LayerShape]:
        """The shape of each layer by name, in the order of the flat weights."""
        width = self.filter_count
        pointwise = LayerShape(_POINTWISE, width, width)
        layers = {"input": LayerShape(CausalWindow(3, 5, includes_centre=False), self.space.shape[0], width)}
        for block in range(self.depth):
            dilation = _DILATIONS[block % len(_DILATIONS)]
            layers[f"spatial{block}"] = LayerShape(CausalWindow(1, 1, dilation), width, width)
            layers[f"pointwise{block}"] = pointwise
        if self.has_attention:
            layers["attention_query"] = pointwise
            layers["attention_output"] = pointwise
        layers["output"] = LayerShape(_POINTWISE, width, self.space.outputs_per_pixel)
        return layers

    def unpack_kernels(self, flat_weights: Tensor) -> Kernels:
        """Split a vector, in which each layer's weight is followed by its bias, and mask the weights."""
        shapes = [(layer.output_size, *layer.window.shape, layer.input_size) for layer in self.layers.values()]
        tensors = flat_weights.split([size for shape in shapes for size in (prod(shape), shape[0])])
        layers = zip(self.layers.items(), shapes, tensors[::2], tensors[1::2], strict=True)
        return {
            name: (layer.window.mask_kernel(weight.view(shape)), bias) for (name, layer), shape, weight, bias in layers
        }

    def _compute_hidden(
        self, apply_layer: LayerFunction, image: Tensor, context: Tensor, positions: Tensor, patches: PatchMemory
    ) -> Tensor:
        """Run all layers but the output. `apply_layer` determines whether that is on entire images or on one pixel."""
        hidden = apply_layer("input", image) + context
        for block in range(self.depth):
            if self.has_attention and block == self.depth // 2:
                attended = _attend_to_patches(apply_layer("attention_query", hidden), positions, patches)
                hidden = hidden + apply_layer("attention_output", attended)
            residual = apply_layer(f"spatial{block}", functional.silu(hidden))
            hidden = hidden + apply_layer(f"pointwise{block}", functional.silu(residual))
        return functional.silu(hidden)

    def _compute_pixel_positions(self, context: Tensor) -> Tensor:
        _, height, width = self.space.shape
        return compute_patch_centres(height, width, 1, context.device).to(context.dtype)

    def compute_outputs(
        self, kernels: Kernels, context: Tensor, patches: PatchMemory, y: Tensor, returns_hidden: bool = False
    ) -> Tensor:
        """Return each pixel's outputs given the preceding pixels of `y`, or the input of the output layer."""

        def apply_layer(name: str, x: Tensor) -> Tensor:
            weight, bias = kernels[name]
            window = self.layers[name].window
            if window == _POINTWISE:
                return functional.linear(x, weight.flatten(1), bias)
            images = window.pad_inputs(x).flatten(0, 1).movedim(-1, 1)
            outputs = functional.conv2d(images, weight.movedim(-1, 1), bias, dilation=window.dilation)
            return outputs.movedim(1, -1).unflatten(0, x.shape[:2])

        image = self.space.dequantize(y).movedim(-3, -1).to(context.dtype)
        hidden = self._compute_hidden(apply_layer, image, context, self._compute_pixel_positions(context), patches)
        return hidden if returns_hidden else apply_layer("output", hidden)

    @torch.no_grad()
    def sample_images(self, kernels: Kernels, context: Tensor, patches: PatchMemory, noise: Tensor) -> Tensor:
        """Sample images of shape `task item channel height width` pixel by pixel, adding `noise` to the outputs.

        Each layer caches its inputs, so a pixel costs only its own activations.
        """
        channel_count, height, width = self.space.shape
        positions = self._compute_pixel_positions(context)
        flat_kernels = {name: (weight.flatten(1), bias) for name, (weight, bias) in kernels.items()}
        input_caches = {
            name: layer.window.pad_inputs(context.new_zeros(*context.shape[:-1], layer.input_size))
            for name, layer in self.layers.items()
            if layer.window != _POINTWISE
        }

        def cache_input(name: str, x: Tensor) -> Tensor:
            """Store the layer's input at the current pixel, and return the window around it."""
            rows_above, half_width, dilation, _ = self.layers[name].window
            rows = slice(row, row + rows_above * dilation + 1, dilation)
            columns = slice(column, column + 2 * half_width * dilation + 1, dilation)
            window = input_caches[name][:, :, rows, columns]
            window[:, :, rows_above, half_width] = x
            return window

        def apply_layer(name: str, x: Tensor) -> Tensor:
            if name in input_caches:
                x = cache_input(name, x).flatten(2)
            return functional.linear(x, *flat_kernels[name])

        y = torch.empty(*context.shape[:-1], channel_count, dtype=torch.uint8, device=context.device)
        placeholder = context.new_zeros(channel_count)  # The input layer masks the current pixel.
        for row, column in product(range(height), range(width)):
            pixel_context = context[:, :, row, column]
            hidden = self._compute_hidden(apply_layer, placeholder, pixel_context, positions[row, column], patches)
            pixel = self.space.select_pixels(apply_layer("output", hidden) + noise[:, :, row, column])
            y[:, :, row, column] = pixel
            cache_input("input", self.space.dequantize(pixel))
        return y.movedim(-1, -3)


def _is_varying(tensor: Tensor, axis: int) -> bool:
    """Return whether `tensor` may differ along `axis`, rather than being expanded along it."""
    return tensor.numel() > 0 and tensor.shape[axis] > 1 and tensor.stride(axis) != 0


@prediction_dataclass
class PixelDistribution:
    """A distribution over images. Every tensor has the shape `task item ...`.

    A tensor that all tasks or all items share is expanded along that axis, not copied.
    """

    decoder: PixelDecoder
    weights: Tensor  # task item weight
    cells: Tensor  # task item row column (CELL_SIZE CELL_SIZE filter): the context
    patches: PatchMemory

    def _run_decoder(self, function: DecoderFunction, inputs: Tensor) -> Tensor:
        """Call `function` once for each group of items that share their weights and patches."""
        if self.weights.ndim == 2:  # Within `vmap` there is no task axis.
            return map_tensors(lambda tensor: tensor[None], self)._run_decoder(function, inputs[None])[0]
        varies_by_item = _is_varying(self.weights, 1) or _is_varying(self.patches.keys, 1)
        if varies_by_item or _is_varying(self.weights, 0):
            axis = 1 if varies_by_item else 0
            selectors = [methodcaller("narrow", axis, index, 1) for index in range(inputs.shape[axis])]
            outputs = [map_tensors(select, self)._run_decoder(function, select(inputs)) for select in selectors]
            return torch.cat(outputs, axis)
        _, height, width = self.decoder.space.shape
        pixels_by_cell = self.cells.unflatten(-1, (CELL_SIZE, CELL_SIZE, -1)).transpose(3, 4)
        context = pixels_by_cell.flatten(4, 5).flatten(2, 3)[:, :, :height, :width]
        patches = PatchMemory(*(tensor[:, 0] for tensor in self.patches))
        return function(self.decoder.unpack_kernels(self.weights[0, 0]), context, patches, inputs)

    def compute_outputs(self, y: Tensor) -> Tensor:
        """Return the parameters of each pixel's distribution, given the preceding pixels of the images `y`."""
        return self._run_decoder(self.decoder.compute_outputs, y)

    def compute_features(self, y: Tensor) -> Tensor:
        """Return the features that the decoder's output layer reads for the images `y`."""
        return self._run_decoder(partial(self.decoder.compute_outputs, returns_hidden=True), y)

    def log_prob(self, y: Tensor) -> Tensor:
        return self.decoder.space.compute_pixel_log_prob(self.compute_outputs(y), y.movedim(-3, -1)).sum((-2, -1))

    def point(self) -> Tensor:
        """Return the result of greedy decoding, which is seldom a typical image."""
        zero_noise = self.cells.new_zeros(*self.cells.shape[:2], *self.decoder.space.shape[1:], 1)
        return self._run_decoder(self.decoder.sample_images, zero_noise)

    def sample(self, stream: Stream) -> Tensor:
        return self._run_decoder(self.decoder.sample_images, self.decoder.space.sample_noise(stream))
