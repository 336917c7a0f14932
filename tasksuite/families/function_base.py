"""The base class of families that are written as a function, and the capability of those that yield examples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np

from tasksuite.core import registry
from tasksuite.families.task_signatures import TaskFunction
from tasksuite.options import as_dict
from tasksuite.protocol import Family, Spec


@dataclass(frozen=True)
class FunctionFamily(Family):
    """A family whose options are the keyword parameters of a function. `create_family_class` makes its subclasses."""

    function: ClassVar[Callable[..., Any]]
    parameters: ClassVar[tuple[str, ...]]  # The function's parameter names after `rng`.
    # Takes the function or its `file.py:name`, and the options. The class is dynamic, so pickle cannot import it.
    restore_family: ClassVar[Callable[[Any, dict[str, Any]], FunctionFamily]]

    def __reduce__(self) -> tuple[Any, ...]:
        function = type(self).function
        # Another process cannot import the module of a user's file by its name.
        is_from_file = function.__module__.startswith(registry.USER_MODULE_PREFIX)
        reference = registry.get_name("family", function) if is_from_file else function
        return type(self).restore_family, (reference, as_dict(self))

    def get_arguments(self, split: str) -> dict[str, Any]:
        """Return the function's keyword arguments for `split`."""
        return {name: split if name == "split" else getattr(self, name) for name in self.parameters}


@runtime_checkable
class YieldsExamples(Protocol):
    """A family whose examples come from a generator function, which the leak checks can call directly."""

    @property
    def splits(self) -> tuple[str, ...]:
        """The names of the splits."""

    @property
    def spec(self) -> Spec:
        """The input and target spaces, before any wrapper."""

    @property
    def function_name(self) -> str:
        """The name of the function, for messages."""

    @property
    def is_time_ordered(self) -> bool:
        """Whether the function is declared with `ordered=True`."""

    @property
    def yields_pairs(self) -> bool:
        """Whether one call draws a task and yields `(x, y)`. Otherwise it draws a class and yields `x`."""

    def bind_function(self, split: str) -> TaskFunction:
        """Return the function with every argument bound except its random generator."""

    def get_task_keys(self, split: str, task_count: int) -> list[int]:
        """Return the seeds of the first `task_count` tasks of `split`."""

    def sample_sequences(
        self, split: str, task_count: int = ..., max_length: int = ...
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the first examples of each task, in the order in which the function yields them.

        Args:
            split: The name of the split.
            task_count: The number of tasks.
            max_length: The number of examples per task, unless a task has fewer.

        Returns:
            Inputs and targets, of shape `task example ...`. Class labels are the function's own, and are 0 if it
            yields none.
        """
