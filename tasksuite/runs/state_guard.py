"""Detection of a user's learner that carries information from one evaluation episode to later ones.

The probe before an evaluation plays only a few episodes, so it misses a memory that takes effect after more of them.
This guard compares the learner after the evaluation with the learner before it.
"""

import logging
import sys
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tasksuite.core.definition_hash import is_user_class
from tasksuite.core.user_methods import list_user_methods
from tasksuite.nn.global_generators import fork_generators
from tasksuite.nn.module_state import StateEntry, read_state
from tasksuite.nn.probe_inputs import SAME_SHAPE_TOLERANCE, are_close
from tasksuite.nn.probe_setup import create_probe_copy
from tasksuite.protocol import Family, Learner, Round
from tasksuite.runs.method_probe import create_task_storage_error
from tasksuite.runs.probe_episodes import generate_probe_rounds, has_synthetic_rounds, resize_round
from tasksuite.runs.probe_runner import compute_outputs, embed_rounds

logger = logging.getLogger(__name__)

_NESTING_DEPTH = 3  # to which the containers and objects in an attribute are compared


def _summarize_value(value: Any, depth: int = _NESTING_DEPTH) -> Any:
    """Return a small immutable summary that differs after `value` or its content has changed."""
    if isinstance(value, Tensor):
        with suppress(RuntimeError, ValueError):  # A lazy parameter has no values yet.
            return tuple(value.shape), repr(value.detach().sum().item())
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if isinstance(value, int | float | str | np.generic | None):
        return repr(value)
    is_library_object = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    is_data_object = isinstance(value, SimpleNamespace) or not (is_library_object or isinstance(value, nn.Module))
    if is_data_object and hasattr(value, "__dict__"):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set | deque):
        return tuple(_summarize_value(element, depth - 1) for element in value) if depth else len(value)
    return type(value)


def _summarize_state(learner: Learner[Any]) -> dict[StateEntry, Any]:
    """Summarize the parameters, buffers and attributes of the modules in `learner` whose classes the user wrote."""
    user_layer_names = {name for name, layer in learner.named_modules() if not name or is_user_class(type(layer))}
    state = read_state(learner)
    return {entry: _summarize_value(value) for entry, value in state.items() if entry.layer_name in user_layer_names}


def _compute_probe_outputs(learner: Learner[Any], rounds: list[Round], family: Family) -> Tensor | None:
    """Return the outputs of a copy of `learner` on `rounds`, or `None` if it raises an exception."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"), fork_generators(0), torch.no_grad():
        learner_copy = create_probe_copy(learner).eval()
        embedded_rounds = embed_rounds(learner_copy, rounds)
        if has_synthetic_rounds(family.spec):  # Stored tensors have the shapes of the family's episodes.
            embedded_rounds = [resize_round(embedded_rounds[0], family)]
        return compute_outputs(learner_copy, embedded_rounds)
    return None


@contextmanager
def guard_learner_state(learner: Learner[Any], family: Family) -> Iterator[None]:
    """Check that the evaluation inside the block leaves a user's learner as it was.

    A changed attribute that does not change the outputs on a probe episode, such as a call counter, only logs a
    warning. A learner with only built-in code is not checked.

    Args:
        learner: A learner that has passed `probe_learner`.
        family: The family on which the block evaluates it.

    Raises:
        UsageError: If the learner's outputs on a probe episode differ before and after the block.
    """
    if learner.privileged or not list_user_methods(type(learner)):
        yield
        return
    initial_state = _summarize_state(learner)
    expected = None
    for rounds in generate_probe_rounds(family, learner.max_ways):
        expected = _compute_probe_outputs(learner, rounds, family)
        if expected is not None:
            break
    yield
    final_state = _summarize_state(learner)
    changed_entries = [entry for entry, summary in final_state.items() if summary != initial_state.get(entry)]
    actual = None if expected is None else _compute_probe_outputs(learner, rounds, family)
    if expected is not None and actual is not None and not are_close(expected, actual, SAME_SHAPE_TOLERANCE):
        raise create_task_storage_error(learner, changed_entries)
    if changed_entries:
        logger.warning(
            "%s changed %s during evaluation. If a prediction reads that, the scores depend on earlier episodes.",
            type(learner).__name__,
            ", ".join(f"self.{entry}" for entry in changed_entries),
        )
