"""Infers the options and spaces of a family function from its signature and its first examples."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from inspect import Parameter, signature
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Space
from torch import Tensor

from tasksuite import spaces
from tasksuite.core.errors import UsageError
from tasksuite.core.rng import create_numpy_generator
from tasksuite.protocol import Spec
from tasksuite.protocol.targets import Mask

INITIAL_EXAMPLE_COUNT = 100  # This many examples determine the spaces, and the classes of a task.


class TaskDeclaration(NamedTuple):
    """The arguments of the `tasks` decorator."""

    inputs: Space[Any] | None = None
    targets: Space[Any] | None = None
    is_time_ordered: bool = False


def tasks[Function: Callable[..., Any]](
    inputs: Space[Any] | None = None, targets: Space[Any] | None = None, *, ordered: bool = False
) -> Callable[[Function], Function]:
    """Declare the properties of a family function that cannot be inferred from its first examples.

    Args:
        inputs: The space of the inputs, or None to infer it.
        targets: The space of the targets, or None to infer it.
        ordered: Whether the function yields its examples in time order. The whole support then precedes the queries.

    Returns:
        A decorator that records the declaration on the function and returns that function.
    """

    def attach_declaration(function: Function) -> Function:
        function.spaces = inputs, targets  # type: ignore[attr-defined]
        function.ordered = ordered  # type: ignore[attr-defined]
        return function

    return attach_declaration


def get_declaration(function: Callable[..., Any]) -> TaskDeclaration:
    """Return what the `tasks` decorator recorded on `function`, or the defaults if it is not decorated."""
    inputs, targets = getattr(function, "spaces", (None, None))
    return TaskDeclaration(inputs, targets, getattr(function, "ordered", False))


def get_default_arguments(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the default of each parameter after `rng`, with "train" for `split`.

    Raises:
        UsageError: If the function has no parameter, or an option has no default.
    """
    parameters = list(signature(function).parameters.values())
    defaults = {parameter.name: parameter.default for parameter in parameters[1:]}
    if "split" in defaults:
        defaults["split"] = "train"
    if not parameters or any(default is Parameter.empty for default in defaults.values()):
        raise UsageError(f"{function.__name__} must take `rng` first, and have a default for every option after it.")
    return defaults


def copy_example(example: Any) -> Any:
    """Copy the arrays, tensors and lists in `example` to NumPy, because a generator may modify them after yielding."""
    if isinstance(example, tuple):
        return tuple(map(copy_example, example))
    if isinstance(example, Tensor):
        return example.detach().cpu().numpy().copy()
    return np.array(example) if isinstance(example, np.ndarray | list) else example


def sample_initial_examples(function: Callable[..., Any], arguments: dict[str, Any]) -> list[Any]:
    """Return up to `INITIAL_EXAMPLE_COUNT` examples of the task with seed 0.

    Raises:
        UsageError: If the function yields nothing, or tuples that are not pairs.
    """
    result = function(create_numpy_generator(0), **arguments)
    is_iterable = isinstance(result, Iterator | list)
    examples = list(map(copy_example, islice(result, INITIAL_EXAMPLE_COUNT))) if is_iterable else []
    if not examples or (isinstance(examples[0], tuple) and len(examples[0]) != 2):
        raise UsageError(
            f"{function.__name__} must draw a task from its `rng`, and then yield its examples as (x, y), "
            "or return a Gymnasium environment."
        )
    return examples


@lru_cache(maxsize=64)
def is_pair_generator(function: Callable[..., Any]) -> bool:
    """Return whether `function` yields `(x, y)`, and not inputs alone."""
    return isinstance(sample_initial_examples(function, get_default_arguments(function))[0], tuple)


def infer_spec(function: Callable[..., Any], examples: list[Any]) -> Spec:
    """Return the spaces that `function` declares, and infer the others from its initial `examples`."""
    input_space, target_space, _ = get_declaration(function)
    pairs = examples if isinstance(examples[0], tuple) else [(x, 0) for x in examples]
    if input_space is None:
        input_space = _infer_input_space([x for x, _ in pairs])
    if target_space is None:
        target_space = _infer_target_space([np.asarray(y) for _, y in pairs])
    return Spec(input_space, target_space)


def _infer_input_space(inputs: list[Any]) -> Space[Any]:
    if isinstance(inputs[0], str):
        max_byte_count = max(len(text.encode()) for text in inputs)
        return spaces.Text(min(spaces.MAX_TEXT_BYTES, 256 + 4 * max_byte_count))
    shape = np.shape(inputs[0]) or (1,)
    is_image = len(shape) == 3 and all(np.asarray(x).min() >= 0 and np.asarray(x).max() <= 1 for x in inputs)
    return Box(0.0, 1.0, shape) if is_image else Box(-np.inf, np.inf, shape)


def _infer_target_space(targets: list[np.ndarray]) -> Space[Any]:
    # A single float makes it a regression, whatever the type of the first target.
    target = next((y for y in targets if y.dtype.kind == "f"), targets[0])
    if target.ndim == 0 and target.dtype.kind != "f":
        return spaces.Choice()
    return Mask(*target.shape) if target.dtype == bool else spaces.values(target.size)
