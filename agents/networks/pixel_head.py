"""The head for image generation. It encodes an image as a coarse feature map, and such a map conditions the decoder."""

import math
from types import MappingProxyType

import torch
from torch import Tensor, nn
from torch.nn import functional

from tasksuite.agents.networks.decoder import CELL_SIZE, PatchMemory, PixelDecoder, PixelDistribution
from tasksuite.agents.networks.heads import Head, HeadContext, HeadShape, head_for
from tasksuite.protocol.pixels import Pixels


def apply_channels_last(layers: nn.Module, x: Tensor) -> Tensor:
    """Apply `layers`, which take channels-first images, to `x`, of shape `... height width channel`."""
    outputs = layers(x.flatten(0, -4).movedim(-1, 1)).movedim(1, -1)
    return outputs.reshape(*x.shape[:-3], *outputs.shape[1:])


def _get_initial_gain(layer_name: str) -> float:
    """Return the factor on the default initial weights of the pixel decoder's layer `layer_name`."""
    if layer_name.startswith("spatial"):
        return 2.0
    return {"input": 4.0, "attention_query": 0.2}.get(layer_name, 1.0)


class PixelHead(Head):
    """Predicts images with a `PixelDecoder` that is conditioned on the features.

    The features are one vector for the image or, with the shape `... row column feature`, one for each cell: a square
    of `CELL_SIZE` pixels a side.
    """

    shape_options = ("filters", "depth")
    # The gradient of a filter sums over the entire image, but that of `rest` only over one cell.
    learning_rate_multipliers = MappingProxyType({"rest": 300.0})

    def __init__(self, space: Pixels, shape: HeadShape) -> None:
        super().__init__()
        filter_count = shape.filters
        self.space = space
        self.size = shape.features
        self.decoder = PixelDecoder(space, filter_count, shape.depth, shape.attends)
        self.cell_counts = tuple(math.ceil(side / CELL_SIZE) for side in space.shape[1:])
        # `patches` and `reader` are the two strided layers of the image encoder.
        self.patches = nn.Sequential(nn.Conv2d(space.shape[0], filter_count, 6, 2, 2), nn.SiLU())
        self.reader = nn.Sequential(nn.Conv2d(filter_count, self.size, 4, 2, 1), nn.SiLU())
        self.rest = nn.Parameter(torch.zeros(*self.cell_counts, self.size))  # a learned bias for each cell
        self.spread = nn.Conv2d(self.size, self.size, 3, padding=1)  # mixes neighbouring cells
        self.out = nn.Linear(self.size, CELL_SIZE * CELL_SIZE * filter_count)
        # All the pixels of a cell start with the same filters, so the initial context is smooth.
        self.out.weight.data = self.out.weight.data[:filter_count].repeat(CELL_SIZE * CELL_SIZE, 1)
        nn.init.zeros_(self.out.bias)
        self.kernels = nn.ParameterList()
        for name, layer in self.decoder.layers.items():
            default_weight = nn.Linear(math.prod(layer.window.shape) * layer.input_size, layer.output_size).weight.data
            self.kernels.extend([_get_initial_gain(name) * default_weight, torch.zeros(layer.output_size)])

    def to_padded_image(self, y: Tensor) -> Tensor:
        """Return the images `y` as floats of shape `... height width channel`, padded to a multiple of `CELL_SIZE`."""
        _, height, width = self.space.shape
        padding = (0, -width % CELL_SIZE, 0, -height % CELL_SIZE)
        return functional.pad(self.space.dequantize(y), padding).movedim(-3, -1).to(self.rest.dtype)

    def encode(self, y: Tensor, context: HeadContext) -> Tensor:
        """Return a feature map of each image, of shape `task item row column size`."""
        return apply_channels_last(self.reader, apply_channels_last(self.patches, 3 * self.to_padded_image(y)))

    def forward(self, features: Tensor, context: HeadContext) -> PixelDistribution:
        """Return an autoregressive distribution over images, conditioned on `features` for each square of pixels."""
        batch_shape = features.shape[: context.ways.ndim]  # `task item`, or `item` within `vmap`
        if features.ndim == len(batch_shape) + 1:
            features = features[..., None, None, :]
        cells = features + self.rest
        cells = self.out(cells + functional.silu(apply_channels_last(self.spread, cells)))
        weights = torch.cat([kernel.flatten() for kernel in self.kernels])
        empty = cells.new_zeros(*batch_shape, 0, 0)
        no_patches = PatchMemory(empty, empty, empty.new_zeros(*batch_shape, 0, dtype=torch.bool))
        return PixelDistribution(self.decoder, weights.expand(*batch_shape, -1), cells, no_patches)

    def create_learned_loss(self) -> nn.Module:
        return LearnedPixelLoss(self.space, self.decoder.filter_count)


class LearnedPixelLoss(nn.Module):
    """A learned loss for each image: the squared norm of a small network's output on it and the decoder's features."""

    def __init__(self, space: Pixels, filter_count: int) -> None:
        super().__init__()
        self.space = space
        self.layers = nn.Sequential(
            nn.Conv2d(filter_count + space.shape[0], filter_count, 3, 2, 1),
            nn.SiLU(),
            nn.Conv2d(filter_count, filter_count, 3, 2, 1),
        )

    def forward(self, prediction: PixelDistribution, y: Tensor) -> Tensor:
        inputs = torch.cat([prediction.compute_features(y), 8 * self.space.dequantize(y).movedim(-3, -1)], -1)
        return apply_channels_last(self.layers, inputs).square().sum((-3, -2, -1))


head_for.register(Pixels, PixelHead)
