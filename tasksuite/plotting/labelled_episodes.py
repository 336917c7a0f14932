"""Plots an episode with labels. The kind of plot depends on the input and target spaces."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Box
from matplotlib.axes import Axes
from torch import Tensor, nn

from tasksuite.plotting.image_grid import ImagePosition, plot_image_grid
from tasksuite.plotting.palette import ERROR_COLOR, PREDICTION_COLOR, QUERY_COLOR, SUPPORT_COLOR
from tasksuite.predictions import concatenate_predictions
from tasksuite.protocol import Evidence, Family, Spec, is_online
from tasksuite.protocol.runner import Transcript
from tasksuite.sampling.plan import get_sampling_plan
from tasksuite.spaces import Choice, Scaled, Text, decode_texts, is_image
from tasksuite.wrappers.active import ActiveEpisode

_MAX_CAPTIONED_SUPPORT_COUNT = 20
_MAX_CAPTIONED_IMAGE_COUNT = 50
_MAX_TEXTS_PER_SECTION = 10


class PlotContext(NamedTuple):
    """What a plot needs in addition to the transcript."""

    spec: Spec
    class_names: list[str]  # as `identify_classes` returns them
    shows_predictions: bool  # False if the predictions are those of the `random` placeholder
    class_memberships: Tensor | None = None  # item way; as `identify_classes` returns them
    unlabelled_weights: Tensor | None = None  # task item way; the weight of each support item in each way

    def compute_assigned_ways(self) -> Tensor | None:
        """Return each support item's way of largest weight, or -1 if its weights sum to less than one half."""
        if self.unlabelled_weights is None:
            return None
        weights = self.unlabelled_weights[0]
        return torch.where(weights.sum(1) >= 0.5, weights.argmax(1), -1)

    def format_way(self, way: int) -> str:
        """Return the shortened name of the way's class, or its index if it has no name."""
        return _shorten_text(self.class_names[way], 28) if way < len(self.class_names) else str(way)

    def denormalize_targets(self, y: Tensor) -> Tensor:
        """Return `y` in the units of the original data."""
        return self.spec.targets.denormalize(y) if isinstance(self.spec.targets, Scaled) else y


def identify_classes(family: Family, split: str, index: int) -> tuple[list[str], Tensor | None]:
    """Look up the classes of the family's data set (its pool) from which episode `index` of `split` was sampled.

    Returns:
        The class name of each way, and a mask of shape `item way` of the true way of each support item. For regression,
        the only name is the task's. The mask is None for regression and for active learning. A family without a pool
        gives an empty list and None.
    """
    plan = None if is_online(family) else get_sampling_plan(family, split)
    if plan is None:
        return [], None
    pool = plan.pool
    episode = plan.sample_episodes(pool, *family.streams(split, [index]))  # Its inputs are item indices.
    support, query, key = episode.full_round if isinstance(episode, ActiveEpisode) else episode
    query_classes = pool.get_class_indices(query.x)[query.mask].tolist()
    if not query.ways.shape[1]:
        return [pool.names[query_classes[0]]], None
    class_by_way = dict(zip(key.y[query.mask].tolist(), query_classes, strict=True))
    way_classes = [class_by_way[way] for way in sorted(class_by_way)]
    class_names = [pool.names[class_index] for class_index in way_classes]
    if family.spec.picks:
        return class_names, None
    return class_names, pool.get_class_indices(support.x[0])[:, None] == torch.tensor(way_classes)


def plot_labelled_episode(
    axes: Axes, transcript: Transcript, context: PlotContext, is_online_episode: bool
) -> tuple[float, float] | None:
    """Plot the first task of `transcript` on `axes`.

    Returns:
        The figure size that the plot needs, in inches, or None for the default.
    """
    _select_plot_function(context.spec, is_online_episode)(axes, transcript, context)
    class_count = len(context.class_names)
    if is_image(context.spec.inputs) and class_count > 10:  # Each class has a row of images.
        return 6.4, 0.55 * min(class_count, 60)
    return None


def _select_plot_function(spec: Spec, is_online_episode: bool) -> Callable[[Axes, Transcript, PlotContext], None]:
    has_images = is_image(spec.inputs) and spec.inputs.shape[0] in (1, 3)
    has_classes = isinstance(spec.targets, Choice)
    if has_images and (is_online_episode or not has_classes) and spec.targets.shape in ((), (1,)):
        return _plot_captioned_images
    if is_online_episode:
        return _plot_online_targets
    if isinstance(spec.inputs, Text):
        return _plot_texts
    if has_classes:
        return _plot_images_by_class if has_images else _plot_principal_components
    if isinstance(spec.targets, Box) and spec.targets.shape == (1,):
        return _plot_curve
    return _plot_heatmaps


def _shorten_text(text: str, max_length: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= max_length else text[: max_length - 3] + "..."


def _list_true_indices(mask: Tensor) -> list[int]:
    return mask.nonzero()[:, 0].tolist()


def _flatten_items(values: Tensor, mask: Tensor) -> Tensor:
    """Return the items of the first task that `mask` selects, with shape `item feature`."""
    return values[0].reshape(mask.shape[1], values[0].shape[1:].numel())[mask[0]].float()


def _compute_principal_components(x: Tensor) -> Tensor:
    """Project `x`, of shape `item feature`, onto its first two principal components. Returns shape `2 item`."""
    centred_x = nn.functional.pad(x - x.mean(0), (0, 1))  # The zero feature gives scalars a second component.
    return torch.linalg.svd(centred_x, full_matrices=False).Vh[:2] @ centred_x.T


def _collect_queries(transcript: Transcript, context: PlotContext) -> tuple[Tensor, Tensor, Tensor]:
    """Return the inputs, targets and point predictions of the valid queries of all rounds, each of shape `item ...`."""
    mask = torch.cat([round_.query.mask for round_ in transcript.rounds], 1)
    x = torch.cat([round_.query.x for round_ in transcript.rounds], 1)
    targets = context.denormalize_targets(torch.cat([round_.key.y for round_ in transcript.rounds], 1))
    predictions = context.denormalize_targets(concatenate_predictions(transcript.predictions).point())
    return x[mask], targets[mask], predictions[mask]


def _plot_images_by_class(axes: Axes, transcript: Transcript, context: PlotContext) -> None:
    """Plot one row per class: its support, any unlabelled items assigned to it, and its queries."""
    support, query, key = transcript.rounds[0]
    predicted_ways = transcript.predictions[0].point()[0]
    rows = []
    row_labels = []
    error_positions = []
    for way in range(query.ways.shape[1]):
        is_way_support = support.mask[0] & (support.y[0] == way)
        is_way_query = query.mask[0] & (key.y[0] == way)
        rows.append([support.x[0, is_way_support], query.x[0, is_way_query]])
        row_labels.append(context.format_way(way))
        if context.shows_predictions:
            error_indices = _list_true_indices(predicted_ways[is_way_query] != way)
            error_positions += [ImagePosition(way, -1, index) for index in error_indices]
    block_titles = ["support", "queries"]
    if support.unlabelled[0].any():
        block_titles.insert(1, "unlabelled")
        error_positions += _insert_unlabelled_block(rows, row_labels, support, context)
    plot_image_grid(axes, rows, block_titles, row_labels, error_positions=error_positions)
    axes.set_xlabel("Errors are outlined." if context.shows_predictions else "")


def _insert_unlabelled_block(
    rows: list[list[Tensor]], row_labels: list[str], support: Evidence, context: PlotContext
) -> list[ImagePosition]:
    """Add the unlabelled support images to the image grid `rows`, in place, between the support and the queries.

    Each image goes in the row of the way to which the learner assigned it. Unassigned images go in appended rows.

    Returns:
        The positions of the images that were assigned to a wrong way, or rejected although they belong to one.
    """
    images = support.x[0]
    is_unlabelled = support.unlabelled[0]
    assigned_ways = context.compute_assigned_ways()
    memberships = context.class_memberships
    unassigned_label = "rejected"
    if assigned_ways is None:  # The learner ignores unlabelled items, so it makes no errors on them.
        assigned_ways = torch.full(is_unlabelled.shape, -1)
        memberships = None
        unassigned_label = "no label"

    error_positions = []
    for way, row in enumerate(rows):
        is_assigned = is_unlabelled & (assigned_ways == way)
        row.insert(1, images[is_assigned])
        if memberships is not None:
            error_indices = _list_true_indices(~memberships[is_assigned, way])
            error_positions += [ImagePosition(way, 1, index) for index in error_indices]

    row_length = max(10, *(len(row[1]) for row in rows))
    unassigned_indices = _list_true_indices(is_unlabelled & (assigned_ways < 0))
    for start in range(0, len(unassigned_indices), row_length):
        row_indices = unassigned_indices[start : start + row_length]
        if memberships is not None:
            error_indices = _list_true_indices(memberships[row_indices].any(1))
            error_positions += [ImagePosition(len(rows), 1, index) for index in error_indices]
        rows.append([images[:0], images[row_indices], images[:0]])
        row_labels.append(unassigned_label)
    return error_positions


def _plot_captioned_images(axes: Axes, transcript: Transcript, context: PlotContext) -> None:
    """Plot the first images in order, each above its target and any prediction."""
    support = transcript.rounds[0].support
    support_images = support.x[support.mask][:_MAX_CAPTIONED_SUPPORT_COUNT]
    support_targets = context.denormalize_targets(support.y)[support.mask][:_MAX_CAPTIONED_SUPPORT_COUNT]
    cells = [
        (image, f"{float(target):.3g}", SUPPORT_COLOR)
        for image, target in zip(support_images, support_targets, strict=True)
    ]
    queries = list(zip(*_collect_queries(transcript, context), strict=True))
    for image, target, prediction in queries[: _MAX_CAPTIONED_IMAGE_COUNT - len(cells)]:
        caption = f"{float(target):.3g}"
        color = "black"
        if context.shows_predictions:
            caption += f" / {float(prediction):.3g}"
            if not target.is_floating_point() and prediction != target:
                color = ERROR_COLOR
        cells.append((image, caption, color))

    column_count = 5 if len(cells) <= 20 else 10
    row_height = 1.3
    for index, (image, caption, color) in enumerate(cells):
        row, left = divmod(index, column_count)
        top = row_height * row
        pixels = image.expand(3, -1, -1).movedim(0, -1).clamp(0, 1)
        axes.imshow(pixels.numpy(), extent=(left, left + 0.94, top + 0.94, top))
        axes.text(left + 0.47, top + 1, caption, color=color, fontsize=7, ha="center", va="top")
    row_count = math.ceil(len(cells) / column_count)
    axes.set(xlim=(0, column_count), ylim=(row_height * row_count, 0), xticks=[], yticks=[], frame_on=False)
    order_description = "Support (blue), then queries" if len(support_images) else "In order of arrival"
    caption_description = "target / prediction" if context.shows_predictions else "target"
    axes.set_xlabel(f"{order_description}: {caption_description}")


def _plot_online_targets(axes: Axes, transcript: Transcript, context: PlotContext) -> None:
    """Plot the targets and predictions of an online episode in order; for vectors, their first elements."""
    _, targets, predictions = _collect_queries(transcript, context)
    item_count = len(targets)
    item_numbers = range(1, item_count + 1)
    axes.plot(item_numbers, targets.reshape(item_count, -1)[:, 0], "o", color=QUERY_COLOR, label="targets")
    if context.shows_predictions:
        first_elements = predictions.reshape(item_count, -1)[:, 0]
        axes.plot(item_numbers, first_elements, "x", color=PREDICTION_COLOR, label="predictions")
    axes.set(xlabel="item, in order of arrival", ylabel="y" if targets.is_floating_point() else "way")
    axes.legend()


def _plot_principal_components(axes: Axes, transcript: Transcript, context: PlotContext) -> None:
    """Plot feature vectors on their first two principal components, coloured by class."""
    support, query, key = transcript.rounds[0]
    item_groups = [
        _flatten_items(support.x, support.mask),
        _flatten_items(query.x, query.mask),
        _flatten_items(support.x, support.unlabelled),
    ]
    points = _compute_principal_components(torch.cat(item_groups))
    group_sizes = [len(group) for group in item_groups]
    (support_x, support_y), (query_x, query_y), unlabelled_points = points.split(group_sizes, 1)
    support_labels = support.y[0, support.mask[0]]
    class_colors: dict[str, Any] = {"cmap": "tab10", "vmin": 0, "vmax": max(9, query.ways.shape[1] - 1)}
    axes.scatter(query_x, query_y, c=key.y[0, query.mask[0]], s=14, label="queries", **class_colors)
    axes.scatter(support_x, support_y, c=support_labels, s=140, marker="*", label="support", **class_colors)
    has_unlabelled_items = unlabelled_points.shape[1] > 0
    assigned_ways = context.compute_assigned_ways()
    if has_unlabelled_items and assigned_ways is not None:
        assigned_ways = assigned_ways[support.unlabelled[0]]
        is_assigned = assigned_ways >= 0
        assigned_x, assigned_y = unlabelled_points[:, is_assigned]
        rejected_x, rejected_y = unlabelled_points[:, ~is_assigned]
        axes.scatter(assigned_x, assigned_y, c=assigned_ways[is_assigned], marker="+", label="assigned", **class_colors)
        axes.scatter(rejected_x, rejected_y, color="black", marker="x", s=20, label="rejected")
    elif has_unlabelled_items:
        axes.scatter(*unlabelled_points, color=QUERY_COLOR, marker="+", label="unlabelled")
    axes.set(xlabel="first principal component", ylabel="second principal component")
    axes.legend()


def _plot_curve(axes: Axes, transcript: Transcript, context: PlotContext) -> None:
    """Plot a scalar target against a scalar input, or against the first principal component of a vector input."""
    support, query, key = transcript.rounds[0]
    inputs = torch.cat([_flatten_items(support.x, support.mask), _flatten_items(query.x, query.mask)])
    is_scalar_input = inputs.shape[1] == 1
    if is_scalar_input:
        positions = inputs[:, 0]
        x_label = "x, scaled" if isinstance(context.spec.targets, Scaled) else "x"
    else:
        positions = _compute_principal_components(inputs)[0]
        x_label = "first principal component of the inputs"
    support_positions, query_positions = positions.tensor_split([int(support.mask.sum())])
    query_targets = _flatten_items(context.denormalize_targets(key.y), query.mask)
    support_targets = _flatten_items(context.denormalize_targets(support.y), support.mask)
    axes.scatter(query_positions, query_targets, s=16, color=QUERY_COLOR, label="queries")
    axes.scatter(support_positions, support_targets, s=60, color=SUPPORT_COLOR, label="support")
    if context.shows_predictions:
        predictions = _flatten_items(context.denormalize_targets(transcript.predictions[0].point()), query.mask)
        sorted_positions, order = query_positions.sort()
        line_format = "-" if is_scalar_input else "x"
        axes.plot(sorted_positions, predictions[order], line_format, color=PREDICTION_COLOR, label="predictions")
    axes.set(xlabel=x_label, ylabel="y")
    title = f"task {_shorten_text(context.class_names[0], 40)}" if context.class_names else ""
    axes.set_title(title, fontsize="medium", parse_math=False)
    axes.legend()


def _plot_texts(axes: Axes, transcript: Transcript, context: PlotContext) -> None:
    """Print the first texts of the support and of the queries, each beside its target."""
    support, query, key = transcript.rounds[0]
    sections = (
        ("support", SUPPORT_COLOR, support.x, support.y, support.mask),
        ("queries", "black", query.x, key.y, query.mask),
    )
    lines = []
    for title, color, x, y, mask in sections:
        lines.append((f"{title}: {int(mask.sum())}", "", QUERY_COLOR))
        examples = list(zip(decode_texts(x[mask]), context.denormalize_targets(y)[mask], strict=True))
        for text, target in examples[:_MAX_TEXTS_PER_SECTION]:
            if query.ways.shape[1]:
                target_text = context.format_way(int(target))
            else:
                target_text = " ".join(f"{value:.4g}" for value in target.flatten())
            lines.append((_shorten_text(target_text, 28), _shorten_text(text, 76), color))
    max_line_count = len(sections) * (1 + _MAX_TEXTS_PER_SECTION)
    for index, (target_text, input_text, color) in enumerate(lines):
        top = 1 - index / max_line_count
        axes.text(0.0, top, target_text, color=color, fontsize=7, va="top", parse_math=False)
        axes.text(0.3, top, input_text, color=color, fontsize=7, va="top", parse_math=False)
    axes.set_axis_off()


def _plot_heatmaps(axes: Axes, transcript: Transcript, context: PlotContext) -> None:
    """Plot the flattened inputs, targets and any predictions as heatmaps, with one row per example."""
    support, query, key = transcript.rounds[0]
    support_targets = _flatten_items(support.y, support.mask)
    support_count = len(support_targets)
    matrices = {
        "input": torch.cat([_flatten_items(support.x, support.mask), _flatten_items(query.x, query.mask)]),
        "target": torch.cat([support_targets, _flatten_items(key.y, query.mask)]),
    }
    if context.shows_predictions:
        predictions = _flatten_items(transcript.predictions[0].point(), query.mask)
        matrices["prediction"] = torch.cat([torch.full_like(support_targets, torch.nan), predictions])
    axes.set_axis_off()
    for index, (title, matrix) in enumerate(matrices.items()):
        panel = axes.inset_axes((index / len(matrices), 0, 0.92 / len(matrices), 1))
        color_range = (matrices["target"] if title == "prediction" else matrix).aminmax()
        image = panel.imshow(matrix.numpy(), aspect="auto", vmin=float(color_range.min), vmax=float(color_range.max))
        panel.figure.colorbar(image, cax=panel.inset_axes((0, -0.07, 1, 0.04)), orientation="horizontal")
        panel.axhline(support_count - 0.5, color="white", linewidth=4)
        panel.set(title=title, xticks=[], yticks=[])
        if index == 0:
            section_centres = [(support_count - 1) / 2, (support_count + len(matrix) - 1) / 2]
            panel.set_yticks(section_centres, ["support", "queries"])
