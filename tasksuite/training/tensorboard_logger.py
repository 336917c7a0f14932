"""The callback behind `train.tensorboard`."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from torch import Tensor

from tasksuite.core.errors import UsageError, require_extra
from tasksuite.training.callbacks import Callback, TrainingContext

_MAX_PENDING_STEPS = 100  # Losses are read in batches, because each read synchronizes with a GPU.


class TensorBoardLogger(Callback):
    """Writes `train/loss` and `train/learning_rate` at each step, and `val/NAME` at each validation.

    Each call of `train` adds an event file. TensorBoard discards the steps that a resumed run repeats.

    Args:
        log_directory: The directory of the event files. The default is the run's directory.

    Raises:
        UsageError: If the extra `tensorboard` is not installed.
    """

    def __init__(self, log_directory: str | PathLike[str] | None = None) -> None:
        require_extra("tensorboard", "tensorboard", "TensorBoard logging")
        self._log_directory = log_directory
        self._writer: Any = None
        self._pending_steps: list[tuple[int, float | Tensor, float | None]] = []

    def on_start(self, context: TrainingContext) -> None:
        from torch.utils.tensorboard import SummaryWriter

        log_directory = self._log_directory or context.directory
        if log_directory is None:
            raise UsageError("TensorBoard logging needs a directory. Pass out, or TensorBoardLogger(log_directory).")
        try:
            self._writer = SummaryWriter(str(log_directory), purge_step=context.step + 1)
        except OSError as error:
            raise UsageError(f"Cannot write to {log_directory} ({error.strerror}). Choose another directory.") from None

    def on_step(self, context: TrainingContext, loss: float | Tensor) -> None:
        self._pending_steps.append((context.step, loss, context.learning_rate))
        if len(self._pending_steps) >= _MAX_PENDING_STEPS:
            self._write_pending_steps()

    def on_validation(self, context: TrainingContext, metrics: Mapping[str, float]) -> None:
        self._write_pending_steps()
        for name, value in metrics.items():
            if name.startswith("val_"):
                self._writer.add_scalar(f"val/{name.removeprefix('val_')}", value, context.step)
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._write_pending_steps()
            self._writer.close()
            self._writer = None

    def _write_pending_steps(self) -> None:
        for step, loss, learning_rate in self._pending_steps:
            self._writer.add_scalar("train/loss", float(loss), step)
            if learning_rate is not None:
                self._writer.add_scalar("train/learning_rate", learning_rate, step)
        self._pending_steps.clear()
