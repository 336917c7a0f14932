"""Backbones that map images to feature maps, of shape `item feature height width`."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from tasksuite.agents.networks.conv4 import create_conv4

_MAX_REGIONS = 65
_COLOUR_TOLERANCE = 0.02  # Colours within this L1 distance belong to one region.
_CROP_SIZE = 28  # in pixels
_CROP_RADIUS = 2.3  # Half the width of a region's crop, in standard deviations of its pixel coordinates.


def _create_conv_block(channel_count: int, filter_count: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(channel_count, filter_count, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(filter_count), nn.ReLU())


class UNet(nn.Module):
    """Downsamples four times, and upsamples with additive skip connections to half the resolution of the image."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        widths = (16, 32, 64, 96)
        self.down = nn.ModuleList(
            nn.Sequential(_create_conv_block(input_width, width, stride=2), _create_conv_block(width, width))
            for input_width, width in pairwise((channel_count, *widths))
        )
        self.across = nn.ModuleList(nn.Conv2d(width, 48, 1) for width in widths)  # the skip connections

    def forward(self, x: Tensor) -> Tensor:
        skip_maps = []
        for stage, skip_connection in zip(self.down, self.across, strict=True):
            x = stage(x)
            skip_maps.append(skip_connection(x))
        features = skip_maps.pop()
        for skip_map in reversed(skip_maps):
            features = skip_map + functional.interpolate(features, skip_map.shape[-2:], mode="bilinear")
        return features


def segment_by_colour(x: Tensor) -> Tensor:
    """Cluster the pixels of each image by colour, with farthest-point sampling from the top left pixel.

    Args:
        x: Shape `item channel height width`.

    Returns:
        The region index of each pixel, of shape `item pixel`. The top left pixel is in region 0.
    """
    pixels = x.flatten(2)
    min_distances = (pixels - pixels[..., :1]).abs().sum(1)
    region_indices = torch.zeros_like(pixels[:, 0], dtype=torch.int64)
    for region_index in range(1, _MAX_REGIONS):
        max_distance, farthest_index = min_distances.max(1, keepdim=True)
        has_new_colour = max_distance > _COLOUR_TOLERANCE
        if not has_new_colour.any():
            break
        distances = (pixels - pixels.take_along_dim(farthest_index[:, None], 2)).abs().sum(1)
        is_closer = (distances < min_distances) & has_new_colour
        min_distances = torch.where(is_closer, distances, min_distances)
        region_indices.masked_fill_(is_closer, region_index)
    return region_indices


def _crop_regions(masks: Tensor) -> Tensor:
    """Centre each of `masks`, of shape `region 1 height width`, and scale it to `_CROP_SIZE` pixels a side."""
    offsets = torch.linspace(-_CROP_RADIUS, _CROP_RADIUS, 2 * _CROP_SIZE, device=masks.device)
    sample_coordinates = []
    for marginal in (masks.sum((1, 2)), masks.sum((1, 3))):
        pixel_count = marginal.shape[1]
        coordinates = (torch.arange(pixel_count, device=masks.device) * 2 + 1) / pixel_count - 1
        probabilities = marginal / marginal.sum(1, keepdim=True)
        mean = (probabilities * coordinates).sum(1, keepdim=True)
        std = (probabilities * (coordinates - mean).square()).sum(1, keepdim=True).sqrt()
        sample_coordinates.append(mean + (std + 1 / pixel_count) * offsets)
    columns, rows = sample_coordinates
    grid = torch.stack(torch.broadcast_tensors(columns[:, None], rows[:, :, None]), -1)
    return functional.avg_pool2d(functional.grid_sample(masks, grid, align_corners=False), 2)


class RegionEncoder(nn.Module):
    """For images of flat colours: gives each pixel the features of the shape of its colour's region.

    It segments first and matches afterwards, as MaskNet does (Michaelis et al. 2018). Departures: the segmentation is
    not learned, and each region is encoded at a normalised position and scale.
    """

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.shapes = nn.Sequential(create_conv4(1, 48), nn.Linear(48, 32))

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        region_indices = segment_by_colour(x)
        # The regions of all images are encoded as one batch.
        region_counts = region_indices.amax(1) + 1
        image_indices = torch.repeat_interleave(region_counts)
        region_offsets = region_counts.cumsum(0) - region_counts
        indices_in_image = torch.arange(len(image_indices), device=x.device) - region_offsets[image_indices]
        masks = (region_indices[image_indices] == indices_in_image[:, None]).to(x.dtype)
        region_features = self.shapes(_crop_regions(masks.view(-1, 1, height, width)))
        pixel_features = functional.embedding(region_indices + region_offsets[:, None], region_features)
        return pixel_features.view(len(x), height, width, -1).movedim(-1, 1)
