"""Plots for generative tasks: examples beside generated samples, and densities in the plane."""

from collections.abc import Mapping
from itertools import zip_longest

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from torch import Tensor

from tasksuite.core.rng import Stream
from tasksuite.plotting.image_grid import plot_image_grid
from tasksuite.plotting.palette import PREDICTION_COLOR, QUERY_COLOR, SUPPORT_COLOR
from tasksuite.predictions import Prediction
from tasksuite.protocol import Family, has_light_strokes
from tasksuite.protocol.pixels import Pixels
from tasksuite.protocol.runner import Transcript, map_tensors

_DENSITY_GRID_SIZE = 80  # The number of points along each axis at which a density is evaluated.
_IMAGES_PER_ROW = 16


def plot_generated_samples(figure: Figure, samples_by_class: Mapping[str, tuple[Tensor, Tensor]], ink: bool) -> None:
    """Plot each class's support examples beside the samples generated from them.

    Args:
        figure: An empty figure. For images, it is resized to fit them.
        samples_by_class: For each class name, its examples and its samples. Both have shape `item channel height width`
            with values from 0 to 1, or both are points, of shape `item value`, of which only the first class is
            plotted.
        ink: Whether the images are light strokes on a dark background, and should be inverted.
    """
    axes = figure.subplots()
    examples, samples = next(iter(samples_by_class.values()))
    if examples.ndim == 2:
        _scatter_points(axes, samples, size=14, color=PREDICTION_COLOR, label="samples")
        _scatter_points(axes, examples, size=60, color=SUPPORT_COLOR, label="support")
        axes.legend()
        return
    rows = []
    row_labels = []
    for class_name, (examples, samples) in samples_by_class.items():
        class_rows = zip_longest(
            examples.split(_IMAGES_PER_ROW), samples.split(_IMAGES_PER_ROW), fillvalue=examples[:0]
        )
        for index, row in enumerate(class_rows):
            rows.append(row)
            row_labels.append(class_name if index == 0 else "")
    column_count = plot_image_grid(axes, rows, ["support", "samples"], row_labels, is_inverted=ink)
    label_width = 0.08 * max(map(len, row_labels))
    figure.set_size_inches(0.5 * column_count + 0.2 + label_width, 0.5 * len(rows) + 0.4)


def plot_generation_episode(
    figure: FigureBase,
    family: Family,
    transcript: Transcript,
    true_distribution: Prediction | None,
    shows_predictions: bool,
) -> None:
    """Plot the support and queries of a generative episode, with the learner's samples or density.

    Args:
        figure: An empty figure.
        family: The episode's family.
        transcript: The played episode, of one task.
        true_distribution: The task's own distribution, if it is known. It is plotted for points in the plane.
        shows_predictions: Whether to include the learner's prediction.
    """
    support, query, key = transcript.rounds[0]
    prediction = transcript.predictions[0]
    space = family.spec.targets
    if not isinstance(space, Pixels):
        densities = {"true density": true_distribution, "the learner's": prediction if shows_predictions else None}
        _plot_points_and_densities(figure, support.y[0], key.y[0], densities)
        return
    images_by_label = {"support": support.y[0], "queries": key.y[0]}
    if shows_predictions:
        images_by_label["samples"] = prediction.sample(Stream.of("samples", torch.arange(query.mask.numel())[None]))[0]
    rows = []
    row_labels = []
    for label, images in images_by_label.items():
        for row_images in space.dequantize(images).split(_IMAGES_PER_ROW):
            rows.append([row_images])
            row_labels.append(label)
    plot_image_grid(figure.subplots(), rows, [""], row_labels, is_inverted=has_light_strokes(family))


def _scatter_points(axes: Axes, points: Tensor, size: int, color: str, label: str) -> None:
    """Plot the first two coordinates of `points`, of shape `item value`. 1-D points lie on the horizontal axis."""
    heights = points[:, 1] if points.shape[1] > 1 else points.new_zeros(len(points))
    axes.scatter(points[:, 0], heights, s=size, color=color, label=label)


def _plot_points_and_densities(
    figure: FigureBase, support_points: Tensor, query_points: Tensor, densities: Mapping[str, Prediction | None]
) -> None:
    """Plot the points in one panel for each available density. Densities are shown only in two dimensions."""
    points = torch.cat([support_points, query_points])
    is_planar = points.shape[1] == 2
    plotted_densities = {title: density for title, density in densities.items() if density is not None and is_planar}
    panels = figure.subplots(1, max(1, len(plotted_densities)), sharey=True, squeeze=False)[0]
    for axes, (title, density) in zip(panels, plotted_densities.items(), strict=False):
        _plot_density(axes, density, points.amin(0) - 1, points.amax(0) + 1)
        axes.set_title(title, fontsize="medium")
    for axes in panels:
        _scatter_points(axes, query_points, size=10, color=QUERY_COLOR, label="queries")
        _scatter_points(axes, support_points, size=40, color=SUPPORT_COLOR, label="support")
        axes.set_aspect("equal")
    panels[0].legend(fontsize="small")


def _plot_density(axes: Axes, density: Prediction, low: Tensor, high: Tensor) -> None:
    """Plot contours of the square root of the first item's density, between the corners `low` and `high`."""
    x = torch.linspace(float(low[0]), float(high[0]), _DENSITY_GRID_SIZE)
    y = torch.linspace(float(low[1]), float(high[1]), _DENSITY_GRID_SIZE)
    grid_points = torch.cartesian_prod(x, y)
    grid_density = map_tensors(lambda field: field[:, :1].expand(-1, len(grid_points), *field.shape[2:]), density)
    log_densities = grid_density.log_prob(grid_points[None]).view(len(x), len(y)).T
    axes.contourf(x, y, (log_densities / 2).exp(), 12, cmap="Greens", alpha=0.8)
