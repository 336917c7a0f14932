"""A backbone for drawings whose classes differ in small details, such as the characters of one alphabet."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tasksuite.agents.networks.conv4 import ConvBlock
from tasksuite.nn.feature_versions import VersionedFeatures
from tasksuite.nn.ink import normalize_ink
from tasksuite.protocol import Preprocessor

_CROP_SIZE = 40  # in pixels
_CROP_RADIUS = 2.3  # Half the width of the crop, in standard deviations of the stroke pixels' positions.
_ASPECT_NORMALISATION = 0.3  # 0 keeps the aspect ratio of a drawing, and 1 gives both axes the same variance.
_FILTER_COUNT = 32
_FEATURE_COUNT = 192


class InkCropper(Preprocessor, VersionedFeatures):
    """Centres each drawing on the centroid of its strokes and scales it to a fixed size. An empty image stays empty.

    A drawing on a light background is inverted first, except in feature version 1.
    """

    def preprocess(self, x: Tensor) -> Tensor:
        """Crop each drawing around the centroid of its strokes, in proportion to their standard deviation."""
        x = torch.where(self.feature_version > 1, normalize_ink(x), x)
        ink = x.abs().sum(1) + 1e-9
        means = []
        variances = []
        for marginal in (ink.sum(1), ink.sum(2)):
            probabilities = marginal / marginal.sum(1, keepdim=True)
            pixel_count = marginal.shape[1]
            coordinates = (2 * torch.arange(pixel_count, device=x.device) + 1) / pixel_count - 1
            mean = (probabilities * coordinates).sum(1)
            means.append(mean)
            variances.append((probabilities * (coordinates - mean[:, None]).square()).sum(1))
        variance = torch.stack(variances, 1)
        radius = _CROP_RADIUS * variance.mean(1, keepdim=True).lerp(variance, _ASPECT_NORMALISATION).sqrt()
        affine = torch.cat([torch.diag_embed(radius), torch.stack(means, 1)[..., None]], 2)
        grid = functional.affine_grid(affine, [*x.shape[:2], _CROP_SIZE, _CROP_SIZE], align_corners=False)
        return functional.grid_sample(x, grid, align_corners=False)


def _create_conv_layer(channel_count: int, filter_count: int, has_pooling: bool = False) -> nn.Module:
    convolution = nn.Conv2d(channel_count, filter_count, 3, padding=1, bias=False)
    pooling = [nn.MaxPool2d(2)] if has_pooling else []
    return nn.Sequential(convolution, *pooling, nn.BatchNorm2d(filter_count), nn.ReLU(inplace=True))


class DownsamplingStage(nn.Module):
    """Halves the size of the map and doubles its channels, and then applies a residual layer."""

    has_safe_kernels = True

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.down = _create_conv_layer(channel_count, 2 * channel_count, has_pooling=True)
        self.residual = _create_conv_layer(2 * channel_count, 2 * channel_count)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return x + self.residual(x)


def create_stroke_encoder(channel_count: int) -> nn.Module:
    """Create five convolutions and a linear map of the entire last map, so that features encode stroke positions."""
    # The order in which the layers are created determines their seeded weights.
    output_layer = nn.Linear(4 * _FILTER_COUNT * (_CROP_SIZE // 8) ** 2, _FEATURE_COUNT, bias=False)
    return nn.Sequential(
        InkCropper(),
        ConvBlock(channel_count, _FILTER_COUNT),
        DownsamplingStage(_FILTER_COUNT),
        DownsamplingStage(2 * _FILTER_COUNT),
        nn.Flatten(),
        output_layer,
    )
