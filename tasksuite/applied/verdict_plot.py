"""Plots an episode whose items are texts with binary labels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

import tasksuite as ts
from tasksuite import spaces

if TYPE_CHECKING:
    from matplotlib.figure import FigureBase

LINES_PER_PANEL = 14
_MAX_LINE_LENGTH = 44
_LABEL_COLOURS = "#d55e00", "#0072b2"
_TEXT_STYLE = {"fontsize": 6, "family": "monospace", "va": "top", "parse_math": False, "in_layout": False}


def _format_item(text: str, probability: float | None, max_line_count: int) -> list[str]:
    """Return the truncated lines of `text`, preceded by `probability` if there is one."""
    if probability is not None:
        separator = "\n" if max_line_count > 1 else ""
        text = f"{probability:.2f}  {separator}{text}"
    lines = text.expandtabs(4).splitlines()[:max_line_count]
    return [line if len(line) <= _MAX_LINE_LENGTH else line[: _MAX_LINE_LENGTH - 3] + "..." for line in lines]


def plot_verdicts(
    figure: FigureBase,
    view: ts.Shown,
    space: spaces.Verdict,
    title: str,
    support_texts: Sequence[str],
    query_texts: Sequence[str],
    lines_per_item: int = 1,
) -> None:
    """Draw a column for each label, with the support above the queries.

    Args:
        figure: An empty figure.
        view: One episode, and optionally a prediction, whose probabilities are printed beside the queries.
        space: The target space, which names the two labels.
        title: The caption.
        support_texts: The text of each support item.
        query_texts: The text of each query.
        lines_per_item: The maximum number of lines of one item.
    """
    support, query, key = view.episode
    caption = title[:70]
    probabilities = None
    if view.prediction is not None:
        probabilities = view.prediction.log_prob(torch.ones_like(key.y))[0].exp().tolist()
        caption += f". Numbers are the probability of {space.names[1]!r}."
    rows = (
        ("support", support_texts, support.y, support.mask, None),
        ("queries", query_texts, key.y, query.mask, probabilities),
    )
    for row_axes, (row_name, texts, y, mask, row_probabilities) in zip(figure.subplots(2, 2), rows, strict=True):
        for axes, label in zip(row_axes, (1, 0), strict=True):
            item_indices = (mask & (y == label))[0].nonzero()[:, 0].tolist()
            lines = []
            for index in item_indices[: max(1, LINES_PER_PANEL // lines_per_item)]:
                probability = None if row_probabilities is None else row_probabilities[index]
                lines += _format_item(texts[index], probability, lines_per_item)
            panel_title = f"{row_name}: {len(item_indices)} {space.names[label]}"
            axes.set_title(panel_title, loc="left", fontsize=8, color=_LABEL_COLOURS[label])
            axes.text(0, 1, "\n".join(lines), **_TEXT_STYLE)
            axes.set(xticks=[], yticks=[], frame_on=False)
    figure.supxlabel(caption, fontsize=8, parse_math=False)
