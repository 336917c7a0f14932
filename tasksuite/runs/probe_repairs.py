"""Wrappers that correct harmless defects in the methods of a user's learner."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from tasksuite.core.user_methods import list_user_methods
from tasksuite.nn.backbone_guard import EvaluationDropout
from tasksuite.nn.global_generators import fork_generators
from tasksuite.nn.module_state import get_tensors
from tasksuite.protocol import Learner
from tasksuite.protocol.runner import map_tensors

_ADAPTATION_METHODS = ("observe", "adapt", "adapt_with_seeds")
_REPAIRED_METHODS = ("embed", *_ADAPTATION_METHODS, "predict", "answer", "unroll", "training_loss")


@dataclass
class MethodRepairs:
    """Flags for the workarounds, such as copying inputs, that wrap the methods of a user's learner."""

    copies_inputs: bool = False
    """Clone the tensor arguments, because a method modifies them in place."""
    disables_dropout: bool = False
    """Disable functional dropout that stays active in evaluation mode."""
    seeds_adaptation: bool = False
    """Seed the global generators in adaptation, as a randomly initialised head that is fitted to the support needs."""


def _call_with_repairs(learner: Learner[Any], name: str, repairs: MethodRepairs, *args: Any, **kwargs: Any) -> Any:
    """Call the learner's method `name`, with the workarounds that `repairs` enables for a user's code.

    They copy its input tensors, disable dropout in evaluation, and seed the random draws of its adaptation.
    """
    if repairs.copies_inputs:
        args, kwargs = map_tensors(Tensor.clone, (args, kwargs))
    with ExitStack() as contexts:
        if repairs.disables_dropout:
            contexts.enter_context(EvaluationDropout(learner))
        if repairs.seeds_adaptation and name in _ADAPTATION_METHODS and not learner.training:
            contexts.enter_context(fork_generators(0, get_tensors((args, kwargs))))
        return getattr(type(learner), name)(learner, *args, **kwargs)


def install_method_repairs(learner: Learner[Any], repairs: MethodRepairs) -> None:
    """Make every later call of the user's methods apply `repairs`, including later changes to that object."""
    for name in set(_REPAIRED_METHODS).intersection(list_user_methods(type(learner))):
        setattr(learner, name, partial(_call_with_repairs, learner, name, repairs))
