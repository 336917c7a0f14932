"""Conv-4 and its variants: four blocks of 3 x 3 convolution, batch norm, ReLU and 2 x 2 max-pooling."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tasksuite.agents.networks.norms import (
    ItemNorm,
    TaskNorm,
    compute_item_weights,
    compute_masked_moments,
    compute_scale_and_shift,
)
from tasksuite.nn.batch_statistics import are_batch_statistics_shared, has_frozen_statistics
from tasksuite.spaces import to_channels_last

FILTER_COUNT = 64
_CACHE_ELEMENT_COUNT = 2**20  # This many activations of a convolution are still in the CPU cache when pooled.
_MAX_PATCH_CHANNELS = 3  # Up to this, the moments of the input patches are cheaper than those of the output.


def _compute_pooled_convolution(x: Tensor, weight: Tensor) -> Tensor:
    """Apply a 3 x 3 convolution and 2 x 2 max-pooling to `x`, on the CPU in chunks that fit in its cache."""
    # With one input channel, only the strides of the weight can request a channels-last result.
    weight = to_channels_last(weight)
    activations_per_item = len(weight) * x.shape[-2] * x.shape[-1]
    chunk_size = max(8, _CACHE_ELEMENT_COUNT // activations_per_item) if x.is_cpu else len(x)
    if torch.compiler.is_exporting() or len(x) <= 2 * chunk_size:
        return functional.max_pool2d(functional.conv2d(x, weight, padding=1), 2)
    return torch.cat([_compute_pooled_convolution(chunk, weight) for chunk in x.split(chunk_size)])


def _compute_output_moments(x: Tensor, weight: Tensor, item_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of each output channel of a convolution, from the input's 3 x 3 patches."""
    height, width = x.shape[-2:]
    padded = functional.pad(x, (1, 1, 1, 1))
    shifts = [padded[..., row : row + height, column : column + width] for row in range(3) for column in range(3)]
    patches = torch.stack(shifts, 2).flatten(1, 2).flatten(2)  # item patch_entry pixel
    mean = (patches.mean(-1) * item_weights[:, None]).sum(0)
    centred = patches - mean[:, None]
    covariance = (centred @ centred.mT * item_weights[:, None, None]).sum(0) / (height * width)
    filters = weight.flatten(1)
    return (filters * mean).sum(1), (filters @ covariance * filters).sum(1)


class ConvBlock(nn.Module):
    """Convolution, batch norm, ReLU and max-pooling, reordered to pool early because memory bandwidth limits it.

    When the batch statistics are known before the convolution, the norm's scale is folded into the filters, and only
    the pooling reads the full-size activations. The convolution has no bias, which the norm would cancel.
    """

    has_safe_kernels = True

    def __init__(self, channel_count: int, filter_count: int = FILTER_COUNT) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channel_count, filter_count, 3, padding=1, bias=False)
        self.norm: nn.BatchNorm2d | TaskNorm = nn.BatchNorm2d(filter_count)

    def forward(self, x: Tensor) -> Tensor:
        norm = self.norm
        weight = self.conv.weight
        moments = self._find_moments_before_convolution(x)
        if moments is not None:
            scale, shift = compute_scale_and_shift(*moments, norm.weight, norm.bias, norm.eps)
            return (_compute_pooled_convolution(x, weight * scale[:, None, None, None]) + shift[:, None, None]).relu_()
        if isinstance(norm, nn.BatchNorm2d):
            return functional.max_pool2d(norm(self.conv(x)), 2).relu()
        # The maximum commutes with a positive scale only, so the sign of the scale moves into the filters.
        sign = torch.where(norm.weight < 0, -1.0, 1.0).to(x.dtype)
        activations = functional.conv2d(x, weight * sign[:, None, None, None], padding=1)
        mean, variance = compute_masked_moments(norm.statistics_mask, activations)
        scale, shift = compute_scale_and_shift(mean * sign, variance, norm.weight, norm.bias, norm.eps)
        return (functional.max_pool2d(activations, 2) * (scale * sign)[:, None, None] + shift[:, None, None]).relu()

    def _find_moments_before_convolution(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return the norm's mean and variance, or None if they need the convolution's output.

        In training it also updates the running statistics, since the norm itself is then not called.
        """
        norm = self.norm
        has_few_channels = self.conv.in_channels <= _MAX_PATCH_CHANNELS
        if isinstance(norm, TaskNorm):
            if not has_few_channels:
                return None
            item_weights = compute_item_weights(norm.statistics_mask, x)
            mean, variance = _compute_output_moments(x, self.conv.weight, item_weights)
            return mean, variance + ~norm.statistics_mask.any()
        assert norm.running_mean is not None and norm.running_var is not None and norm.momentum is not None
        if not self.training or has_frozen_statistics(norm) or not len(x):
            return norm.running_mean, norm.running_var
        if not has_few_channels or are_batch_statistics_shared():
            return None
        with torch.autocast(x.device.type, enabled=False):
            mean, variance = _compute_output_moments(x, self.conv.weight, x.new_full((len(x),), 1 / len(x)))
        value_count = x[:, 0].numel()
        norm.get_buffer("num_batches_tracked").add_(1)
        norm.running_mean.lerp_(mean.detach(), norm.momentum)
        norm.running_var.lerp_(variance.detach() * value_count / (value_count - 1), norm.momentum)
        return mean, variance


def create_conv4(channel_count: int, filter_count: int = FILTER_COUNT) -> nn.Module:
    """Create the standard Conv-4 (Vinyals et al. 2016), whose features are its flattened last map."""
    input_sizes = (channel_count, filter_count, filter_count, filter_count)
    return nn.Sequential(*(ConvBlock(input_size, filter_count) for input_size in input_sizes), nn.Flatten())


def create_wide_conv4(channel_count: int) -> nn.Module:
    """Create a Conv-4 whose last two blocks keep the border that pooling drops, with a linear map to 128 features."""
    wide_count = 2 * FILTER_COUNT
    return nn.Sequential(
        ConvBlock(channel_count),
        ConvBlock(FILTER_COUNT),
        nn.Conv2d(FILTER_COUNT, FILTER_COUNT, 3, padding=1, bias=False),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.BatchNorm2d(FILTER_COUNT),
        nn.ReLU(),
        nn.Conv2d(FILTER_COUNT, wide_count, 3, padding=1, bias=False),
        nn.BatchNorm2d(wide_count),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(4 * wide_count, wide_count, bias=False),
    )


class ItemNormBlock(nn.Module):
    """Convolution, max-pooling, `ItemNorm` and an optional ReLU."""

    has_safe_kernels = True

    def __init__(self, channel_count: int, has_relu: bool = True) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channel_count, FILTER_COUNT, 3, padding=1, bias=False)
        self.norm = ItemNorm(FILTER_COUNT)
        self.has_relu = has_relu

    def forward(self, x: Tensor) -> Tensor:
        normalised = self.norm(_compute_pooled_convolution(x, self.conv.weight))
        return normalised.relu() if self.has_relu else normalised


def create_item_norm_conv4(channel_count: int) -> nn.Module:
    """Create a Conv-4 without batch statistics, whose feature vectors are centred and have similar norms."""
    return nn.Sequential(
        ItemNormBlock(channel_count),
        ItemNormBlock(FILTER_COUNT),
        ItemNormBlock(FILTER_COUNT),
        ItemNormBlock(FILTER_COUNT, has_relu=False),
        nn.Flatten(),
    )
