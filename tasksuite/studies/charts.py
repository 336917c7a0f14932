"""Matplotlib drawing for the report: grids of heat maps, and grids of curves with confidence bands."""

import math
from collections.abc import Mapping, Sequence
from textwrap import fill
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullLocator

from tasksuite.scoring.statistics import Estimate
from tasksuite.studies.cell_results import CEILING_LABEL, ORACLE_NAME

RC_PARAMS: Any = {
    "text.parse_math": False,  # A name that contains `$` stays plain text.
    "pdf.fonttype": 42,  # Publishers require Type 42 fonts.
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777", "#000000", "#8c564b")
_LINE_STYLES = ("-", "--", ":", "-.")
_MAX_PANEL_COLUMNS = 3
_MAX_TICKS = 12
_ROW_LABEL_WIDTH = 18  # characters


class Chart(NamedTuple):
    """A figure of the report. Its title determines its file names."""

    title: str
    caption: str
    figure: Figure


class HeatMapEntry(NamedTuple):
    value: float  # the number that is printed
    color_value: float  # higher is better


HeatMap = Mapping[tuple[str, str], HeatMapEntry]  # by row label and column label
Curve = Mapping[str, Estimate]  # by tick label


class CurvePanel(NamedTuple):
    """One subplot of curves."""

    title: str
    x_label: str
    curves: Mapping[str, Curve]  # by name in the legend
    force_linear_x: bool = False


def has_glyphs(text: str) -> bool:
    """Return whether the font of the figures has every character of `text`."""
    if text.isascii():
        return True
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return all(font.get_char_index(ord(character)) for character in set(text))


def _create_subplots(count: int, width: float, height: float, share_y: bool = False) -> tuple[Figure, list[Axes]]:
    """Create a figure with `count` subplots, each of `width` by `height` inches."""
    column_count = 2 if count == 4 else min(count, _MAX_PANEL_COLUMNS)
    row_count = math.ceil(count / column_count)
    figure = Figure(figsize=(0.9 + column_count * width, 0.3 + row_count * height), dpi=150, layout="constrained")
    subplots = list(figure.subplots(row_count, column_count, squeeze=False, sharey=share_y).flat)
    for unused_axes in subplots[count:]:
        unused_axes.remove()
    return figure, subplots[:count]


def _label_first_column(subplots: Sequence[Axes], y_label: str) -> None:
    for axes in subplots:
        if axes.get_position().x0 == subplots[0].get_position().x0:
            axes.set_ylabel(y_label)


def _format_compact_number(value: float) -> str:
    """Format `value` in a few characters for a heat map. A non-finite value is "div.", for diverged."""
    if not math.isfinite(value):
        return "div."
    if value < -99:
        return "<-99"
    if abs(value) >= 1e4 or 0 < abs(value) < 5e-4:
        return f"{value:.0e}".replace("e-0", "e-").replace("e+0", "e")
    decimals = sum(abs(value) < limit for limit in (1, 10, 100))
    return f"{value + 0.0:.{decimals}f}"  # Adding 0.0 converts a negative zero to zero.


def _draw_heat_map(
    axes: Axes, heat_map: HeatMap, rows: Sequence[str], columns: Sequence[str], color_range: tuple[float, float]
) -> AxesImage:
    low, high = color_range
    intensities = np.full((len(rows), len(columns)), np.nan)
    for (row, column), entry in heat_map.items():
        y = rows.index(row)
        x = columns.index(column)
        intensities[y, x] = np.clip(np.nan_to_num((entry.color_value - low) / (high - low), nan=0), 0, 1)
        text_color = "black" if intensities[y, x] > 0.6 else "white"
        text = _format_compact_number(entry.value)
        axes.text(x, y, text, ha="center", va="center", fontsize=7.5, color=text_color, in_layout=False)
    colormap = colormaps["viridis"].with_extremes(bad="#eeeeee")
    return axes.imshow(intensities, cmap=colormap, vmin=0, vmax=1, aspect="auto", interpolation="none")


def plot_heat_maps(
    heat_maps: Mapping[str, HeatMap],
    rows: Sequence[str],
    columns: Sequence[str],
    *,
    y_label: str,
    x_label: str,
    metric: str = "score",
    is_colored_by_score: bool = True,
) -> Figure:
    """Draw one annotated heat map per subplot, with a shared colour scale.

    Args:
        heat_maps: The entries of each subplot, by its title. Missing entries are grey.
        rows: The row labels, from top to bottom.
        columns: The column labels, from left to right.
        y_label: What the rows vary.
        x_label: What the columns vary.
        metric: The name of the printed values.
        is_colored_by_score: Whether the colour values are common scores, on a scale from 0 to 1. Otherwise the scale
            spans the worst to the best value.
    """
    entries = [entry for heat_map in heat_maps.values() for entry in heat_map.values()]
    color_values = {entry.color_value for entry in entries if math.isfinite(entry.color_value)}
    color_range = (0, 1) if is_colored_by_score or len(color_values) < 2 else (min(color_values), max(color_values))
    row_labels = [fill(row, _ROW_LABEL_WIDTH) for row in rows]
    margin = 0.07 * max(len(line) for label in row_labels for line in label.splitlines())
    width = max(2.0, 0.5 + margin + 0.5 * len(columns))
    height = 0.9 + 0.34 * len(rows)
    tick_style: dict[str, Any] = {}
    if max(map(len, columns)) > 6:
        tick_style = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
        height += 0.5

    figure, subplots = _create_subplots(len(heat_maps), width, height)
    for axes, (title, heat_map) in zip(subplots, heat_maps.items(), strict=True):
        image = _draw_heat_map(axes, heat_map, rows, columns, color_range)
        axes.set_xticks(range(len(columns)), [fill(column, 24) for column in columns], **tick_style)
        axes.set_yticks(range(len(rows)), row_labels)
        axes.set(title=fill(title, 12 + 5 * len(columns)), xlabel=x_label, frame_on=False)
        axes.tick_params(length=0)
    _label_first_column(subplots, y_label)
    label = f"score (numbers: {metric})" if is_colored_by_score and metric != "score" else metric
    colorbar = figure.colorbar(image, ax=subplots, label=label, aspect=25, shrink=0.9)
    colorbar.outline.set_visible(False)
    if not is_colored_by_score:
        colorbar.set_ticks([0, 1], labels=["worst", "best"])
    return figure


def _choose_x_scale(axes: Axes, values: Sequence[float]) -> None:
    """Use a logarithmic x-axis for non-negative values that span more than a factor of 12."""
    positive_values = [value for value in values if value > 0]
    if not positive_values or min(values) < 0 or max(positive_values) <= 12 * min(positive_values):
        return
    if len(positive_values) == len(values):
        axes.set_xscale("log")
    else:
        axes.set_xscale("symlog", linthresh=min(positive_values), linscale=0.3)


def _configure_x_axis(axes: Axes, panel: CurvePanel) -> dict[str, float]:
    """Set the ticks, and return the position of each label. Numbers are drawn to scale, and other labels evenly."""
    labels = list(dict.fromkeys(label for curve in panel.curves.values() for label in curve))
    try:
        positions = {label: float(label) for label in labels}
    except ValueError:
        positions = {label: float(index) for index, label in enumerate(labels)}
    else:
        if not panel.force_linear_x:
            _choose_x_scale(axes, list(positions.values()))
    stride = math.ceil(len(positions) / _MAX_TICKS)
    tick_labels = sorted(positions, key=positions.__getitem__)[::stride]
    axes.set_xticks([positions[label] for label in tick_labels], tick_labels)
    axes.xaxis.set_minor_locator(NullLocator())
    return positions


def _draw_curve(
    axes: Axes, name: str, curve: Curve, positions: Mapping[str, float], style_index: int, metric: str
) -> Line2D:
    points = sorted((positions[label], estimate.mean, estimate.ci95 or 0.0) for label, estimate in curve.items())
    x, means, half_widths = np.array(points).T
    cycle, color_index = divmod(style_index, len(_COLORS))
    color = "black" if name == ORACLE_NAME else _COLORS[color_index]
    if CEILING_LABEL in name:
        (line,) = axes.plot(x, means, color=color, linestyle="--", linewidth=1.1)
    else:
        line_style = _LINE_STYLES[cycle % len(_LINE_STYLES)]
        (line,) = axes.plot(x, means, color=color, linestyle=line_style, linewidth=1.4, marker="o", markersize=3)
    if metric == "score":  # The wide band of a point below the axis limit would cover the other curves.
        half_widths = np.where(means > -1, half_widths, np.nan)
    alpha = 0.08 if name == ORACLE_NAME else 0.18
    axes.fill_between(x, means - half_widths, means + half_widths, color=color, alpha=alpha, linewidth=0)
    return line


def _configure_y_axis(axes: Axes, panels: Sequence[CurvePanel], metric: str) -> None:
    """Limit the range, so that an exact or a diverged result does not flatten the other curves."""
    curves = [curve for panel in panels for curve in panel.curves.values()]
    means = np.array([estimate.mean for curve in curves for estimate in curve.values()])
    means = means[np.isfinite(means)]
    if metric == "mse" and len(means) and means.min() >= 0 and means.max() > 30 * means.min():
        bottom = max(means.min(), 1e-5) / 2
        top = np.clip(means.max(), 1e-4, max(1e3, 100 * means.min())) * 2
        axes.set(yscale="log", ylim=(bottom, top))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_locator(NullLocator())
    elif metric == "score":
        bottom, top = axes.get_ylim()
        axes.set_ylim(max(bottom, -1.0), min(max(top, -0.5), means.max(initial=1) + 0.05))


def plot_curves(panels: Sequence[CurvePanel], metric: str, color_order: Sequence[str] = ()) -> Figure:
    """Draw one panel per subplot, with 95% confidence bands, a shared y-axis and one legend.

    Args:
        panels: The subplots.
        metric: The label of the y-axis.
        color_order: Curve names. A curve has the same colour in every figure that is given the same order.
    """
    names = list(dict.fromkeys(name for panel in panels for name in panel.curves))
    style_order = list(dict.fromkeys([*color_order, *names]))
    legend_width = 40 * min(len(panels), _MAX_PANEL_COLUMNS)  # characters
    legend_columns = max(1, legend_width // (8 + max(map(len, names))))
    figure, subplots = _create_subplots(len(panels), width=3.3, height=2.7, share_y=True)
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(names) / legend_columns))
    lines = {}
    for axes, panel in zip(subplots, panels, strict=True):
        positions = _configure_x_axis(axes, panel)
        for name, curve in panel.curves.items():
            lines[name] = _draw_curve(axes, name, curve, positions, style_order.index(name), metric)
        axes.set(title=fill(panel.title, 44), xlabel=panel.x_label)
        axes.grid(alpha=0.25)
    _label_first_column(subplots, metric)
    _configure_y_axis(subplots[0], panels, metric)
    figure.legend(list(lines.values()), list(lines), loc="outside lower center", ncols=legend_columns, frameon=False)
    return figure
