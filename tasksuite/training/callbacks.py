"""The events of a training run, and their delivery to callbacks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.runs.models import Model
from tasksuite.runs.records import Run
from tasksuite.training import distributed
from tasksuite.training.checkpoints import TrainingState
from tasksuite.training.trainer import Trainer


class TrainingContext:
    """The current state of a run, as each method of a `Callback` receives it.

    Attributes:
        directory: The run's directory, or `None` if it is not stored.
        stop_reason: The argument of the first call of `request_stop`, or `None`.
    """

    def __init__(self, trainer: Trainer, state: TrainingState, directory: Path | None) -> None:
        self._trainer = trainer
        self._state = state
        self.directory = directory
        self.stop_reason: str | None = None

    @property
    def step(self) -> int:
        """The number of completed steps, including those before the run was resumed."""
        return self._trainer.steps

    @property
    def total_steps(self) -> int:
        """The value of `train.steps`."""
        return self._trainer.recipe.steps

    @property
    def learner(self) -> Model:
        """The model that is being trained, and not a copy."""
        return self._trainer.learner

    @property
    def learning_rate(self) -> float | None:
        """The first parameter group's learning rate in the latest step. It is `None` in `on_start` and under TRPO."""
        return self._trainer.optimizer.learning_rate

    @property
    def scores(self) -> tuple[float, ...]:
        """The score of each validation so far, including those before the run was resumed. Higher is better.

        It is the metric `train.select`, negated if lower is better, or a mixture's common score.
        """
        return tuple(self._state.scores)

    @property
    def options(self) -> dict[str, Any]:
        """The run's family, learner and resolved options as JSON values, under keys such as `train.lr`."""
        return self._state.record.get_settings()

    def request_stop(self, reason: str = "a callback's request") -> None:
        """Finish the run at the current step, after validating it. In `on_start`, that is after the next step.

        Args:
            reason: The text that the run's record stores as `stop_reason`.
        """
        if self.stop_reason is None:
            self.stop_reason = str(reason)


class Callback:
    """The base class of the objects in `train(callbacks=[...])`. Override the methods for the events that you need.

    An exception propagates from `train` and leaves the last checkpoint. The resumed run repeats the events after that
    checkpoint. A run that is already finished has no events. Under `torchrun`, only rank 0 receives events.
    """

    def on_start(self, context: TrainingContext) -> None:
        """Handle the start of training. `context.step` is positive if the run is resumed or extended."""

    def on_step(self, context: TrainingContext, loss: float | Tensor) -> None:
        """Handle a completed step. On a GPU, `loss` may be a scalar tensor, which `float` reads by synchronizing."""

    def on_validation(self, context: TrainingContext, metrics: Mapping[str, float]) -> None:
        """Handle a validation. `metrics` has the mean `loss` since the previous one, and `val_NAME` for each metric."""

    def on_end(self, context: TrainingContext, run: Run) -> None:
        """Handle the end of a completed or stopped run, which is stored and has its best weights."""

    def close(self) -> None:
        """Release resources. It is called last for each callback whose `on_start` was called, also after an error."""


def validate_callbacks(callbacks: Any) -> list[Callback]:
    """Return the `callbacks` argument of `train` as a list.

    Raises:
        UsageError: If it is not an iterable of `Callback` instances, or one has a handler of an unknown event.
    """
    if not isinstance(callbacks, Iterable):
        raise UsageError(f"callbacks must be a list of ts.Callback instances; got {callbacks!r}.")
    callbacks = list(callbacks)
    event_names = [name for name in vars(Callback) if name.startswith("on_")]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UsageError(f"callbacks must hold instances of subclasses of ts.Callback; got {callback!r}.")
        for name in dir(type(callback)):
            if name.startswith("on_") and name not in event_names and callable(getattr(callback, name)):
                raise UsageError(
                    f"{type(callback).__name__}.{name} would never be called. Rename it to one of: "
                    f"{', '.join(event_names)}."
                )
    return callbacks


class CallbackDispatcher:
    """Calls the callbacks of rank 0 in order, and shares a request to stop with all ranks.

    Attributes:
        has_step_handlers: Whether a callback overrides `on_step`. Otherwise a step needs no `dispatch_step`.
    """

    def __init__(self, callbacks: Sequence[Callback], context: TrainingContext) -> None:
        self._callbacks = callbacks if distributed.get_rank() == 0 else ()
        self._context = context
        handlers: list[Callable[..., None]] = [callback.on_step for callback in self._callbacks]
        self._step_handlers = [
            handler for handler in handlers if getattr(handler, "__func__", None) is not Callback.on_step
        ]
        self.has_step_handlers = distributed.broadcast_value(bool(self._step_handlers))

    def _finish_event(self) -> str | None:
        """Restore training mode, which a callback may have left, and return the reason to stop, if there is one."""
        if not self._context.learner.training:
            self._context.learner.train()
        return distributed.broadcast_value(self._context.stop_reason)

    def dispatch_start(self, exit_stack: ExitStack) -> str | None:
        """Call each `on_start`, register each `close` with `exit_stack`, and return any reason to stop."""
        for callback in self._callbacks:
            exit_stack.callback(callback.close)
            callback.on_start(self._context)
        return self._finish_event()

    def dispatch_step(self, loss: float | Tensor) -> str | None:
        """Call each `on_step`, and return any reason to stop."""
        for handler in self._step_handlers:
            handler(self._context, loss)
        return self._finish_event()

    def dispatch_validation(self, metrics: Mapping[str, float]) -> str | None:
        """Call each `on_validation`, and return any reason to stop."""
        for callback in self._callbacks:
            callback.on_validation(self._context, dict(metrics))
        return self._finish_event()

    def dispatch_end(self, run: Run) -> None:
        """Call each `on_end`."""
        for callback in self._callbacks:
            callback.on_end(self._context, run)
