"""Plots an episode with rewards. The kind of plot depends on the observation and action spaces.

Each `_create_*_plot` function draws the static parts of its panels, and returns a `RolloutPlot` that draws the steps.
An animation calls that once per frame.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import FigureBase
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from tasksuite.plotting.palette import ERROR_COLOR, PREDICTION_COLOR, QUERY_COLOR, SUPPORT_COLOR
from tasksuite.plotting.recording import RecordedBatch, Recording, Rollout
from tasksuite.spaces import Choice

_MAX_GRID_SIZE = 30  # Integer positions are drawn as cells if their range along each axis is below this.
_MAX_NUMBERED_GRID_SIZE = 15  # In a larger grid, the cells are too small to show their visit counts.
_MAX_CONNECTED_PULL_COUNT = 150  # A line through more pulls would hide them.
_SNAPSHOT_COUNT = 5  # The number of image observations shown for each rollout.
_SERIES_COLORS = (SUPPORT_COLOR, ERROR_COLOR, PREDICTION_COLOR)  # One per plotted element of the observation.
_PATH_FIGURE_SIZES = {3: (9.0, 4.0), 4: (6.4, 7.0)}  # in inches, by the number of panels


class RolloutPlot(NamedTuple):
    step_count: int
    draw_steps: Callable[[int], list[Artist]]  # draws the given number of initial steps, and returns the new artists
    figure_size: tuple[float, float] | None = None  # in inches, if the default size would crowd the panels


def plot_rollouts(figure: FigureBase, recording: Recording, shows_adaptation: bool) -> tuple[float, float] | None:
    """Plot all steps of the first batch of rollouts and, if `shows_adaptation`, of up to three later batches.

    Returns:
        The figure size that the plot needs, in inches, or None for the default.
    """
    plot = create_rollout_plot(figure, recording, 4 if shows_adaptation else 1)
    plot.draw_steps(plot.step_count)
    return plot.figure_size


def create_rollout_plot(figure: FigureBase, recording: Recording, max_batch_count: int) -> RolloutPlot:
    """Add panels for up to `max_batch_count` batches to `figure`, without drawing any step yet.

    A bandit's plot always includes every batch.
    """
    spec = recording.spec
    if isinstance(spec.targets, Choice):
        return _create_bandit_plot(figure, recording)
    if isinstance(spec.inputs, Box) and spec.inputs.shape == (2,):
        return _create_path_plot(figure, recording, select_batches(recording.batches, max_batch_count))
    batches = select_batches(recording.batches, min(max_batch_count, 2))
    if isinstance(spec.inputs, Box) and _is_image_shape(spec.inputs.shape):
        return _create_snapshot_plot(figure, spec.inputs.shape, batches)
    return _create_time_series_plot(figure, batches, has_discrete_states=isinstance(spec.inputs, Discrete))


def select_batches(batches: list[RecordedBatch], max_count: int) -> list[RecordedBatch]:
    """Return up to `max_count` of `batches`, from the first to the last.

    They are spaced geometrically, because a learner's behaviour changes most in the early batches.
    """
    if len(batches) <= max_count:
        return batches
    indices = np.geomspace(1, len(batches), max_count).round().astype(int) - 1
    distinct_indices = np.maximum(indices, np.arange(max_count))
    return [batches[index] for index in distinct_indices]


def _use_integer_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def _add_legend(figure: FigureBase, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False, fontsize=9)


def _set_batch_title(axes: Axes, batch: RecordedBatch) -> None:
    axes.set_title(batch.title.replace(" (", "\n("), fontsize=9)


def _create_bandit_plot(figure: FigureBase, recording: Recording) -> RolloutPlot:
    """Plot the arm and the reward of every pull."""
    axes = figure.subplots()
    batches = recording.batches
    rollouts = [rollout for batch in batches for rollout in batch.rollouts]
    arms = np.concatenate([rollout.actions for rollout in rollouts])
    rewards = np.concatenate([rollout.rewards for rollout in rollouts])
    pull_count = len(arms)
    pull_numbers = np.arange(1, pull_count + 1)

    batch_ends = np.cumsum([sum(len(rollout.rewards) for rollout in batch.rollouts) for batch in batches])
    for index, end in enumerate(batch_ends[: recording.adaptation_batch_count]):
        axes.axvline(end + 0.5, color="black", linewidth=0.8, linestyle=":", label="update" if index == 0 else "")
    if recording.best_arm is not None:
        axes.axhspan(recording.best_arm - 0.4, recording.best_arm + 0.4, color="#fdf0c2", zorder=0, label="best arm")

    marker_size = float(np.clip(1800 / max(pull_count, 2 * recording.way_count), 8, 70))
    max_magnitude = np.abs(rewards).max()
    success_style: dict[str, Any] = {"s": marker_size, "color": PREDICTION_COLOR}
    failure_style: dict[str, Any] = {"s": marker_size, "color": ERROR_COLOR, "marker": "x", "linewidths": 1.2}
    continuous_style: dict[str, Any] = {
        "s": marker_size,
        "cmap": "RdBu",
        "vmin": -max_magnitude,
        "vmax": max_magnitude,
        "edgecolors": "black",
        "linewidths": 0.3,
    }
    has_binary_rewards = bool(np.isin(rewards, (0, 1)).all())
    if has_binary_rewards:
        axes.scatter([], [], label="reward 1", **success_style)
        axes.scatter([], [], label="reward 0", **failure_style)
    else:
        figure.colorbar(axes.scatter([], [], c=[], **continuous_style), ax=axes, label="reward")

    axes.set(xlabel="pull", xlim=(0.3 - pull_count / 100, 0.7 + 1.01 * pull_count))
    axes.set(ylabel="arm", ylim=(-0.5, recording.way_count - 0.5))
    title = batches[-1].title if recording.adaptation_batch_count else f"return {rewards.sum():.4g}"
    axes.set_title(title, fontsize=10)
    _use_integer_ticks(axes.xaxis)
    _use_integer_ticks(axes.yaxis)
    _add_legend(figure, axes)

    def draw_steps(step_count: int) -> list[Artist]:
        x = pull_numbers[:step_count]
        y = arms[:step_count]
        artists: list[Artist] = []
        if pull_count <= _MAX_CONNECTED_PULL_COUNT:
            artists += axes.plot(x, y, color=QUERY_COLOR, linewidth=0.6, alpha=0.7, zorder=0.5)
        if has_binary_rewards:
            is_success = rewards[:step_count] > 0
            artists.append(axes.scatter(x[is_success], y[is_success], **success_style))
            artists.append(axes.scatter(x[~is_success], y[~is_success], **failure_style))
        else:
            artists.append(axes.scatter(x, y, c=rewards[:step_count], **continuous_style))
        return artists

    return RolloutPlot(pull_count, draw_steps)


def _compute_path_limits(recording: Recording, batches: list[RecordedBatch]) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the lower and upper axis limits of all panels, and whether the positions are the cells of a grid."""
    space = recording.spec.inputs
    assert isinstance(space, Box)
    points = np.concatenate([rollout.observations for batch in batches for rollout in batch.rollouts]).astype(float)
    if recording.goal is not None:
        points = np.vstack([points, recording.goal])
    has_integer_positions = bool((points == points.round()).all())
    if has_integer_positions and (space.high.astype(float) - space.low).max() < _MAX_GRID_SIZE:
        return space.low - 0.5, space.high + 0.5, True
    low = points.min(0)
    high = points.max(0)
    ranges = high - low
    # With a goal, both coordinates are lengths and share a scale. Otherwise each may have its own unit.
    half_extents = 0.56 * np.maximum(ranges if recording.goal is None else ranges.max(), 1e-3)
    if has_integer_positions:
        half_extents += 0.5
    centre = (low + high) / 2
    return centre - half_extents, centre + half_extents, has_integer_positions and ranges.max() < _MAX_GRID_SIZE


def _draw_cell_borders(axes: Axes, low: np.ndarray, high: np.ndarray) -> None:
    for axis, axis_low, axis_high in zip((axes.xaxis, axes.yaxis), low, high, strict=True):
        axis.set_ticks(np.arange(np.ceil(axis_low - 0.5) + 0.5, axis_high), minor=True)
        axis.grid(which="minor", color="#dddddd")
        _use_integer_ticks(axis)
    axes.set_axisbelow(True)
    axes.tick_params(which="both", length=0)


def _draw_visit_counts(axes: Axes, positions: np.ndarray, prints_counts: bool) -> list[Artist]:
    """Shade each cell by its number of visits, which the overlapping segments of a path would hide."""
    artists: list[Artist] = []
    cells, visit_counts = np.unique(positions, axis=0, return_counts=True)
    for (x, y), count in zip(cells, visit_counts, strict=True):
        alpha = min(0.45, 0.08 + 0.08 * np.log2(count))
        square = Rectangle((x - 0.5, y - 0.5), 1, 1, color=SUPPORT_COLOR, alpha=alpha, linewidth=0)
        artists.append(axes.add_patch(square))
        if prints_counts and count > 1:
            label = axes.text(x + 0.48, y + 0.45, str(count), ha="right", va="top", fontsize=6.5, in_layout=False)
            artists.append(label)
    return artists


def _create_path_plot(figure: FigureBase, recording: Recording, batches: list[RecordedBatch]) -> RolloutPlot:
    """Plot two-dimensional observations as paths in the plane, with one panel per batch."""
    low, high, is_grid = _compute_path_limits(recording, batches)
    width, height = high - low
    panel_shape = (2, 2) if len(batches) == 4 else (1, len(batches))
    panels = list(figure.subplots(*panel_shape, sharex=True, sharey=True, squeeze=False).flat)
    for axes, batch in zip(panels, batches, strict=True):
        starts = np.array([rollout.observations[0] for rollout in batch.rollouts])
        axes.scatter(*starts.T, s=60, marker="s", facecolors="white", edgecolors="black", zorder=1.5, label="start")
        if recording.goal is not None:
            goal_zorder = 1.5 if is_grid else 2.5
            axes.scatter(*recording.goal, s=200, marker="*", color="#f0b400", zorder=goal_zorder, label="goal")
        axes.plot([], [], color=SUPPORT_COLOR, label="path, with visits to each cell" if is_grid else "path")
        axes.plot([], [], "o", color=ERROR_COLOR, markersize=4, label="end")
        axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
        axes.set_box_aspect(height / width if is_grid else 1)
        _set_batch_title(axes, batch)
        axes.tick_params(labelsize=8)
        if is_grid:
            _draw_cell_borders(axes, low, high)
    _add_legend(figure, panels[0])

    def draw_steps(step_count: int) -> list[Artist]:
        artists: list[Artist] = []
        for axes, batch in zip(panels, batches, strict=True):
            paths = [rollout.truncate_steps(step_count).observations for rollout in batch.rollouts]
            if is_grid:
                prints_counts = max(width, height) <= _MAX_NUMBERED_GRID_SIZE
                artists += _draw_visit_counts(axes, np.concatenate(paths), prints_counts)
            line_width, alpha, marker_size = (1.2, 1, 4) if len(paths) == 1 else (0.6, 0.45, 2.5)
            for path in paths:
                artists += axes.plot(*path.T, color=SUPPORT_COLOR, linewidth=line_width, alpha=alpha)
                artists += axes.plot(*path[-1], "o", color=ERROR_COLOR, markersize=marker_size, zorder=3)
        return artists

    return RolloutPlot(max(batch.step_count for batch in batches), draw_steps, _PATH_FIGURE_SIZES.get(len(batches)))


def _compute_cumulative_rewards(rollout: Rollout) -> np.ndarray:
    """Return the return after 0, 1, 2, ... steps."""
    return np.r_[0, rollout.rewards.cumsum()]


def _create_time_series_plot(
    figure: FigureBase, batches: list[RecordedBatch], has_discrete_states: bool
) -> RolloutPlot:
    """Plot the cumulative reward of every rollout, above a few observation elements of each batch's first rollout."""
    panels = figure.subplots(2, len(batches), sharex=True, sharey="row", squeeze=False)
    observations = np.concatenate([batch.rollouts[0].observations for batch in batches])
    element_count = observations.shape[1]
    is_constant = (observations == observations[0]).all(0)
    element_order = np.argsort(is_constant, kind="stable").tolist()  # The elements that change come first.
    color_by_element = dict(zip(element_order, _SERIES_COLORS, strict=False))
    observation_style: dict[str, Any] = {"marker": "o" if has_discrete_states else "", "markersize": 4, "linewidth": 1}
    other_rollout_style: dict[str, Any] = {"color": "black", "linewidth": 0.5, "alpha": 0.3}

    for (return_axes, observation_axes), batch in zip(panels.T, batches, strict=True):
        _set_batch_title(return_axes, batch)
        observation_axes.set_xlabel("step")
        _use_integer_ticks(observation_axes.xaxis)
        if has_discrete_states:
            _use_integer_ticks(observation_axes.yaxis)
    left_return_axes, left_observation_axes = panels[:, 0]
    observation_label = "state" if has_discrete_states else "observation"
    if element_count > len(color_by_element):
        observation_label += f", {len(color_by_element)} of {element_count}"
    left_return_axes.set_ylabel("return so far")
    left_observation_axes.set_ylabel(observation_label)
    if element_count > 1:
        for element, color in color_by_element.items():
            left_observation_axes.plot([], [], color=color, label=f"element {element}")
    has_other_rollouts = any(len(batch.rollouts) > 1 for batch in batches)
    if has_other_rollouts:
        left_observation_axes.plot([], [], label="other rollouts", **other_rollout_style)
    if has_other_rollouts or element_count > 1:
        _add_legend(figure, left_observation_axes)

    def draw_steps(step_count: int) -> list[Artist]:
        artists: list[Artist] = []
        for (return_axes, observation_axes), batch in zip(panels.T, batches, strict=True):
            first_rollout, *other_rollouts = (rollout.truncate_steps(step_count) for rollout in batch.rollouts)
            artists += return_axes.plot(_compute_cumulative_rewards(first_rollout), color="black", linewidth=1.4)
            for element, color in color_by_element.items():
                series = first_rollout.observations[:, element]
                artists += observation_axes.plot(series, color=color, **observation_style)
            for rollout in other_rollouts:
                artists += return_axes.plot(_compute_cumulative_rewards(rollout), **other_rollout_style)
        return artists

    # Fix the axis limits at those of the complete rollouts, so that they do not change during an animation.
    total_step_count = max(batch.step_count for batch in batches)
    temporary_artists = draw_steps(total_step_count)
    for axes in panels.flat:
        axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
    for artist in temporary_artists:
        artist.remove()
    return RolloutPlot(total_step_count, draw_steps)


def _is_image_shape(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` has two or three axes, of which at least two are longer than 4."""
    return len(shape) in (2, 3) and sorted(shape)[-2] > 4


def _convert_to_images(observations: np.ndarray) -> np.ndarray:
    """Convert `observations` to grayscale images of shape `step height width`, or RGB of shape `step height width 3`.

    If an observation has three axes, the shortest is taken as the channel axis.
    """
    if observations.ndim == 3:
        return observations
    channel_axis = 1 + int(np.argmin(observations.shape[1:]))
    images = np.moveaxis(observations, channel_axis, -1)
    return images if images.shape[-1] == 3 else images.mean(-1)


def _create_snapshot_plot(
    figure: FigureBase, observation_shape: tuple[int, ...], batches: list[RecordedBatch]
) -> RolloutPlot:
    """Plot a row of evenly spaced image observations for each batch's first rollout.

    In an animation, each panel follows the rollout until it reaches that panel's step.
    """
    videos = [_convert_to_images(batch.rollouts[0].observations.reshape(-1, *observation_shape)) for batch in batches]
    min_value = min(float(video.min()) for video in videos)
    value_range = max(float(video.max()) for video in videos) - min_value or 1
    clips_by_panel: dict[Axes, np.ndarray] = {}
    panel_rows = figure.subplots(len(batches), _SNAPSHOT_COUNT, squeeze=False)
    for panel_row, batch, video in zip(panel_rows, batches, videos, strict=True):
        panel_row[_SNAPSHOT_COUNT // 2].set_title(batch.select_first_rollout().title, fontsize=9)
        snapshot_steps = np.linspace(0, len(video) - 1, _SNAPSHOT_COUNT).round().astype(int)
        for axes, step in zip(panel_row, snapshot_steps, strict=True):
            axes.set(xticks=[], yticks=[], xlabel=f"step {step}", aspect=1)
            axes.set(xlim=(-0.5, video.shape[2] - 0.5), ylim=(video.shape[1] - 0.5, -0.5))
            clips_by_panel[axes] = video[: step + 1]

    def draw_steps(step_count: int) -> list[Artist]:
        artists: list[Artist] = []
        for axes, clip in clips_by_panel.items():
            image = clip[min(step_count, len(clip) - 1)]
            artists.append(axes.imshow((image - min_value) / value_range, cmap="gray", vmin=0, vmax=1))
        return artists

    return RolloutPlot(max(map(len, videos)) - 1, draw_steps, figure_size=(8.0, 0.5 + 2.1 * len(batches)))
