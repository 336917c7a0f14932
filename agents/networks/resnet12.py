"""ResNet-12, the standard larger backbone for few-shot image classification."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

FILTER_COUNTS = (64, 160, 320, 640)
_NEGATIVE_SLOPE = 0.1  # of the leaky ReLU


def _create_conv_norm(channel_count: int, filter_count: int, kernel_size: int) -> nn.Module:
    convolution = nn.Conv2d(channel_count, filter_count, kernel_size, padding=kernel_size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, _NEGATIVE_SLOPE, mode="fan_out")
    return nn.Sequential(convolution, nn.BatchNorm2d(filter_count))


class ResidualBlock(nn.Module):
    """Three 3 x 3 convolutions plus a 1 x 1 shortcut, each with batch norm, followed by 2 x 2 max-pooling."""

    has_safe_kernels = True

    def __init__(self, channel_count: int, filter_count: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            _create_conv_norm(channel_count, filter_count, 3),
            nn.LeakyReLU(_NEGATIVE_SLOPE),
            _create_conv_norm(filter_count, filter_count, 3),
            nn.LeakyReLU(_NEGATIVE_SLOPE),
            _create_conv_norm(filter_count, filter_count, 3),
        )
        self.shortcut = _create_conv_norm(channel_count, filter_count, 1)

    def forward(self, x: Tensor) -> Tensor:
        # The activation is increasing, so it can follow the pooling and process a quarter of the values.
        return functional.leaky_relu(functional.max_pool2d(self.path(x) + self.shortcut(x), 2), _NEGATIVE_SLOPE)


def create_resnet12(channel_count: int) -> nn.Module:
    """Create four residual blocks of 64, 160, 320 and 640 filters, as in MetaOptNet (Lee et al. 2019).

    Departures: it has no DropBlock or dropout, and it averages the last map, so any image size gives 640 features.
    """
    blocks = [ResidualBlock(*sizes) for sizes in pairwise((channel_count, *FILTER_COUNTS))]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
