"""Animates rollouts before and after adaptation, side by side, as a GIF."""

from collections.abc import Iterator
from io import BytesIO

import numpy as np
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from tasksuite.plotting.recording import MAX_FRAME_COUNT, RecordedBatch, Recording
from tasksuite.plotting.rollout_plots import RolloutPlot, create_rollout_plot, select_batches

_MAX_DURATION_SECONDS = 6.0
_MAX_FRAME_SECONDS = 0.25
_FINAL_FRAME_MILLISECONDS = 1500


def render_gif(recording: Recording, title: str, shows_adaptation: bool) -> bytes:
    """Return a looping GIF of a recording.

    It shows the frames that the environment rendered. If there are none, or only one per rollout, it shows the static
    figure being drawn step by step.

    Args:
        recording: The rollouts of one task.
        title: The figure's title.
        shows_adaptation: Whether to show the last batch of rollouts beside the first.
    """
    batches = select_batches(recording.batches, 2 if shows_adaptation else 1)
    figure = Figure(figsize=(7.2, 4.4), dpi=100, layout="constrained")
    figure.suptitle(title, parse_math=False)
    if all(batch.frames for batch in batches) and any(len(batch.frames) > 1 for batch in batches):
        plot = _create_video_plot(figure, batches)
    else:
        plot = create_rollout_plot(figure, recording, len(batches))
    first_frame, *later_frames = _render_frames(figure, plot)
    frame_seconds = min(_MAX_FRAME_SECONDS, _MAX_DURATION_SECONDS / len(later_frames))
    frame_milliseconds = 10 * round(100 * frame_seconds)  # A GIF stores durations in hundredths of a second.
    durations = [frame_milliseconds] * len(later_frames) + [_FINAL_FRAME_MILLISECONDS]
    buffer = BytesIO()
    first_frame.save(buffer, "GIF", save_all=True, append_images=later_frames, duration=durations, loop=0)
    return buffer.getvalue()


def _create_video_plot(figure: Figure, batches: list[RecordedBatch]) -> RolloutPlot:
    """Show the rendered frames of each batch's first rollout. A rollout that has ended keeps its last frame."""
    panels = list(figure.subplots(1, len(batches), squeeze=False).flat)
    batches = [batch.select_first_rollout() for batch in batches]
    for axes, batch in zip(panels, batches, strict=True):
        axes.imshow(batch.frames[0])
        axes.set_title(batch.title, fontsize=10)
        axes.set(xticks=[], yticks=[], xlabel=" ")  # The empty label reserves space for the caption.
        axes.spines[:].set_position(("outward", 1))  # Otherwise each frame would cover the spines.

    def draw_steps(step_count: int) -> list[Artist]:
        artists: list[Artist] = []
        for axes, batch in zip(panels, batches, strict=True):
            frame_step = max(step for step in batch.frames if step <= step_count)
            partial_return = batch.rollouts[0].rewards[:step_count].sum()
            caption = f"step {min(step_count, batch.step_count)}, return so far {partial_return:.4g}"
            artists.append(axes.imshow(batch.frames[frame_step]))
            artists.append(axes.text(0.5, -0.02, caption, transform=axes.transAxes, ha="center", va="top", fontsize=9))
        return artists

    return RolloutPlot(max(batch.step_count for batch in batches), draw_steps)


def _render_frames(figure: Figure, plot: RolloutPlot) -> Iterator[Image.Image]:
    """Yield frames at evenly spaced steps. The background is drawn once, because its layout is the slowest part."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)
    frame_count = min(plot.step_count + 1, MAX_FRAME_COUNT)
    for step_count in np.linspace(0, plot.step_count, frame_count).round().astype(int).tolist():
        canvas.restore_region(background)
        for artist in sorted(plot.draw_steps(step_count), key=Artist.get_zorder):
            figure.draw_artist(artist)
            artist.remove()
        frame = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        yield frame.quantize(method=Image.Quantize.FASTOCTREE)
