"""Progress bars on standard error. They are hidden when it is not a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from tasksuite.core.terminal import escape_controls

_REFRESH_INTERVAL_SECONDS = 0.2  # A refresh takes longer than a small training step.


class ProgressBar:
    """One bar, as `open_progress_bar` yields it."""

    def __init__(self, progress: Progress, title: str, total: int | None, completed: int) -> None:
        self._progress = progress
        self._completed = completed
        self._last_refresh_time = 0.0
        self._task_id = progress.add_task(escape_controls(title, keep_newlines=False), total=total, completed=completed)

    def advance(self, count: int) -> None:
        """Record `count` more completed units."""
        self._completed += count
        if monotonic() - self._last_refresh_time > _REFRESH_INTERVAL_SECONDS:
            self._progress.update(self._task_id, completed=self._completed, refresh=True)
            self._last_refresh_time = monotonic()

    def print_line(self, line: str) -> None:
        """Print `line` above the bar. It is printed also when standard error is not a terminal."""
        self._progress.console.print(escape_controls(line), markup=False, highlight=False, soft_wrap=True)


@contextmanager
def open_progress_bar(title: str, total: int | None, completed: int = 0, enabled: bool = True) -> Iterator[ProgressBar]:
    """Display a progress bar for the duration of the block.

    Args:
        title: The text before the bar.
        total: The number of units of work, or None if it is unknown.
        completed: The units that are already complete.
        enabled: If False, neither the bar nor its lines are displayed.

    Yields:
        The bar.
    """
    console = Console(stderr=True, quiet=not enabled)
    title_column = TextColumn("{task.description}", markup=False)
    columns = (title_column, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    is_hidden = not (enabled and console.is_terminal)
    with Progress(*columns, console=console, auto_refresh=False, transient=True, disable=is_hidden) as progress:
        yield ProgressBar(progress, title, total, completed)
