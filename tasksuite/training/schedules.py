"""Learning rate schedules: the built-in functions of the step, and the schedulers of `torch.optim`."""

import math
import warnings
from typing import Any

import torch
from torch import optim
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tasksuite.training.recipe import Recipe
from tasksuite.training.torch_optim import BUILT_IN_SCHEDULES, build_scheduler

WARMUP_FRACTION = 0.03
_SCHEDULED_KEYS = ("lr", "momentum", "betas")  # The entries of a parameter group that a scheduler may change.


def compute_schedule_factor(recipe: Recipe, step: int) -> float:
    """Return the fraction of the peak learning rate at the zero-based `step`, under a built-in `recipe.schedule`."""
    if recipe.schedule == "constant":
        return 1.0
    progress = step / recipe.steps
    decay = (1 + math.cos(math.pi * progress)) / 2 if recipe.schedule == "cosine" else 1 - progress
    return min((step + 1) / (WARMUP_FRACTION * recipe.steps), decay)


class _LearningRateHolder(optim.Optimizer):
    """An optimizer that updates nothing. A scheduler sets its learning rate, which a built-in optimizer reads."""

    def __init__(self, learning_rate: float) -> None:
        super().__init__([torch.zeros(())], {"lr": learning_rate})

    def step(self, closure: Any = None) -> Any:
        return None


class Schedule:
    """Sets the learning rate of each training step, as `train.schedule` specifies.

    Args:
        recipe: The training options.
        optimizer: The `torch.optim` optimizer, or `None` for a built-in one.

    Raises:
        UsageError: If the scheduler cannot be built.
    """

    def __init__(self, recipe: Recipe, optimizer: optim.Optimizer | None = None) -> None:
        self._recipe = recipe
        self._scheduler = None
        if recipe.schedule not in BUILT_IN_SCHEDULES:
            optimizer = optimizer or _LearningRateHolder(recipe.lr)
            self._scheduler = build_scheduler(recipe.schedule, optimizer, recipe.steps)
        self._optimizer = optimizer
        self._peak_rates = [float(group["lr"]) for group in self._get_groups()]

    def _get_groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups if self._optimizer else []

    def set_learning_rate(self, step: int) -> float:
        """Set the learning rates of the zero-based `step`, and return that of the first parameter group."""
        if self._optimizer is None:
            return self._recipe.lr * compute_schedule_factor(self._recipe, step)
        groups = self._get_groups()
        if self._scheduler is None:
            for group, peak_rate in zip(groups, self._peak_rates, strict=True):
                group["lr"] = peak_rate * compute_schedule_factor(self._recipe, step)
        return float(groups[0]["lr"])

    def advance_step(self) -> None:
        """Step the scheduler after a training step, unless it depends on validation scores."""
        if self._scheduler is None or isinstance(self._scheduler, ReduceLROnPlateau):
            return
        if isinstance(self._optimizer, _LearningRateHolder):
            self._optimizer.step()  # A scheduler warns if its optimizer has taken no step.
        self._scheduler.step()

    def report_score(self, score: float) -> None:
        """Pass a validation score, where higher is better, to a `ReduceLROnPlateau`. Other schedules ignore it."""
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(score if self._scheduler.mode == "max" else -score)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the `torch.optim` optimizer and scheduler. It is empty if both are built in."""
        components = {"optimizer": self._optimizer, "scheduler": self._scheduler}
        return {name: component.state_dict() for name, component in components.items() if component is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        if self._optimizer is not None:
            self._optimizer.load_state_dict(state["optimizer"])
        if self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"])

    def load_for_extension(self, state: dict[str, Any], step_count: int) -> None:
        """Restore the `state` of a run of another length after `step_count` steps, but keep this run's schedule."""
        if self._scheduler is None or isinstance(self._scheduler, ReduceLROnPlateau):
            self.load_state_dict(state)
            return
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The optimizer has taken no step.
            for _ in range(step_count):
                self._scheduler.step()
        for stored_group, group in zip(state["optimizer"]["param_groups"], self._get_groups(), strict=True):
            stored_group.update({key: group[key] for key in _SCHEDULED_KEYS if key in group})
        self._scheduler.optimizer.load_state_dict(state["optimizer"])
