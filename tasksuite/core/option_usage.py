"""Finds and refuses options that have no effect on a run.

A component that consumes options (a learner, a family, a training strategy) declares those that it does not read in
its present configuration:

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        if self.spec.feedback != "rewards":
            yield Unused("discount", "smoothing", reason="it applies only to rewards")

The declarations of every class in the method resolution order apply, so the method does not call `super`.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, fields, replace
from inspect import get_annotations, unwrap
from types import CodeType
from typing import Any, NamedTuple

from tasksuite.core.errors import UsageError
from tasksuite.core.inheritance import is_built_in, list_user_classes


@dataclass(frozen=True)
class Usage:
    """How a command uses a component.

    Attributes:
        is_training: Whether the learner is trained, or the family's train split is sampled.
        is_restored: Whether the learner's weights are loaded from a run, and so replace their initial values.
        judges_samples: Whether generated samples may be scored by a judge.
        sample_episode: Samples an episode of the evaluation, if the command has any. It may return `None`.
        option_names: The options in question, so that a costly declaration can be skipped. `inspect_options` sets
            it.
    """

    is_training: bool = True
    is_restored: bool = False
    judges_samples: bool = True
    sample_episode: Callable[[], Any] | None = None
    option_names: Collection[str] = ()


class Unused:
    """Names of options that a component does not read, with a `reason` that completes "KEY has no effect: ..."."""

    def __init__(self, *names: str, reason: str) -> None:
        self.names = names
        self.reason = reason


class Diagnostic(NamedTuple):
    """Why an option that the user set has no effect.

    It is no error if the value requests nothing, as a default of `None`, `False` or 0 does.
    """

    reason: str
    is_error: bool


Diagnostics = dict[str, Diagnostic]

_DATACLASS_METHODS = ("__eq__", "__hash__", "__repr__")  # `dataclass` generates them, and they read every field.

TRAINING_ONLY = "it applies only to training"
INITIAL_VALUE_ONLY = "it is the initial value of a parameter that the run has learned. Train a new run to change it"


def _list_code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_code_names(constant)


def _list_mentioned_names(cls: type) -> Iterator[str]:
    """Yield the options that the body of `cls` declares, and the attribute names that its methods use."""
    yield from get_annotations(vars(cls).get("Options", cls))
    for name, member in vars(cls).items():
        if name in _DATACLASS_METHODS:
            continue
        function = member.fget if isinstance(member, property) else member
        code = getattr(unwrap(function), "__code__", None) if callable(function) else None
        if code is not None:
            yield from _list_code_names(code)


def _collect_reasons(component: object, names: Collection[str], usage: Usage) -> dict[str, str]:
    """Map each unused option among `names` to the reason that a `find_unused_options` of `component` gives."""
    usage = replace(usage, option_names=names)
    user_names = {name for cls in list_user_classes(type(component)) for name in _list_mentioned_names(cls)}
    reasons: dict[str, str] = {}
    for cls in type(component).__mro__:
        if "find_unused_options" not in vars(cls):
            continue
        covered_names = set(names) - user_names if is_built_in(cls) else set(names)
        for unused in vars(cls)["find_unused_options"](component, usage):
            for name in covered_names.intersection(unused.names):
                reasons.setdefault(name, unused.reason)
    return reasons


def inspect_options(component: object, options: Any, names: Collection[str], usage: Usage) -> Diagnostics:
    """Report the options among `names` that have no effect on `component`.

    Each class of `component` reports them in `find_unused_options`. A built-in class's report is ignored for an option
    that a user's subclass declares again or reads itself.

    Args:
        component: The consumer of the options.
        options: The dataclass with their validated values.
        names: The options that the user set, without their group. Those that `options` lacks are skipped.
        usage: How the command uses `component`.

    Returns:
        A diagnostic for each of `names` that has no effect, in their order.
    """
    defaults = {field.name: field.default for field in fields(options) if not field.metadata.get("hidden")}
    names = [name for name in names if name in defaults]
    if not names:
        return {}
    reasons = _collect_reasons(component, names, usage)
    # A result row lists every option but the inactive conditional ones, and must be accepted if it is passed back.
    conditional_names = {field.name for field in fields(options) if "requires" in field.metadata}
    sets_all_options = defaults.keys() - conditional_names <= set(names)
    diagnostics = {}
    for name in filter(reasons.__contains__, names):
        value = getattr(options, name)
        is_default = isinstance(value, int | float | str | tuple | None) and value == defaults[name]
        is_harmless = is_default and (sets_all_options or not value)
        diagnostics[name] = Diagnostic(reasons[name], is_error=not is_harmless)
    return diagnostics


def prefix_diagnostics(group: str, diagnostics: Diagnostics) -> Diagnostics:
    """Return `diagnostics` under the keys that the user writes, such as `train.kl` for the group `train`."""
    return {f"{group}.{name}": diagnostic for name, diagnostic in diagnostics.items()}


def refuse_unused_options(diagnostics: Diagnostics) -> None:
    """Raise a `UsageError` with the key and reason of each diagnostic that is an error, if there are any."""
    messages = [
        f"{key} has no effect: {diagnostic.reason}." for key, diagnostic in diagnostics.items() if diagnostic.is_error
    ]
    if messages:
        raise UsageError(" ".join(messages))
