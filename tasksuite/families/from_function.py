"""Creates the family class of a function that yields examples or returns an environment."""

from collections.abc import Callable
from dataclasses import field, make_dataclass
from functools import cache
from typing import Any, NamedTuple, get_protocol_members, get_type_hints, is_protocol

from tasksuite import spaces
from tasksuite.core import registry
from tasksuite.core.errors import UsageError
from tasksuite.core.rng import create_numpy_generator
from tasksuite.families.from_env import EnvFunctionFamily, is_environment
from tasksuite.families.function_base import FunctionFamily
from tasksuite.families.function_inspection import (
    get_declaration,
    get_default_arguments,
    infer_spec,
    is_pair_generator,
    sample_initial_examples,
)
from tasksuite.families.generator_family import GeneratorFamily
from tasksuite.options import Count, Natural
from tasksuite.protocol import capabilities
from tasksuite.rl.family import Interactive

_MAX_DEFAULT_WAYS = 5
# An unannotated option has the type of its default, except that these defaults admit more.
_WIDENED_TYPES: dict[type, Any] = {int: int | float, type(None): int | float | str | None}
# An option with one of these names would be mistaken for a capability of the family.
_CAPABILITY_MEMBERS = {
    member
    for protocol in vars(capabilities).values()
    if is_protocol(protocol) and protocol is not capabilities.WrapsFamily
    for member in get_protocol_members(protocol)
}


class _Option(NamedTuple):
    annotation: Any
    default: Any


def _select_base_class(
    function: Callable[..., Any], defaults: dict[str, Any]
) -> tuple[type[FunctionFamily], dict[str, _Option]]:
    """Call `function` once, and return the base class for its result and that class's size options."""
    result = function(create_numpy_generator(0), **defaults)
    if is_environment(result, function.__name__):
        result.close()
        if get_declaration(function).is_time_ordered:
            raise UsageError(f"ordered=True has no effect on {function.__name__}, which returns an environment.")
        hints = get_type_hints(Interactive, include_extras=True)
        size_names = "shots", "updates", "queries"
        return EnvFunctionFamily, {name: _Option(hints[name], getattr(Interactive, name)) for name in size_names}
    examples = sample_initial_examples(function, defaults)
    if not isinstance(infer_spec(function, examples).targets, spaces.Choice):
        return GeneratorFamily, {"shots": _Option(Natural, 5), "queries": _Option(Count, 10)}
    ways = _MAX_DEFAULT_WAYS
    if is_pair_generator(function):
        class_count = len({str(label) for _, label in examples})
        ways = max(2, min(ways, class_count))
    return GeneratorFamily, {"shots": _Option(Natural, 1), "queries": _Option(Count, 5), "ways": _Option(Count, ways)}


@cache
def create_family_class(function: Callable[..., Any]) -> type[FunctionFamily]:
    """Return a frozen dataclass family whose options are the episode sizes and the function's keyword parameters.

    Args:
        function: Takes `rng` and options with defaults. It yields examples, or returns a Gymnasium environment.

    Raises:
        UsageError: If the signature or the result of `function` is invalid, or an option has a reserved name.
    """
    defaults = get_default_arguments(function)
    hints = get_type_hints(function, include_extras=True)
    base_class, options = _select_base_class(function, defaults)
    for name, default in defaults.items():
        if name in options:
            options[name] = options[name]._replace(default=default)
        elif name in ("ways", *dir(base_class), *_CAPABILITY_MEMBERS):
            raise UsageError(
                f"{function.__name__} cannot have an option called {name}. Rename it, as families reserve that name."
            )
        elif name != "split":
            inferred_type = _WIDENED_TYPES.get(type(default), type(default))
            options[name] = _Option(hints.get(name, inferred_type), default)
    fields = [(name, option.annotation, field(default=option.default)) for name, option in options.items()]
    namespace = {
        "function": staticmethod(function),
        "parameters": tuple(defaults),
        "restore_family": staticmethod(_restore_family),
        "__doc__": function.__doc__ or " ",
    }
    class_name = function.__name__.strip("<>")
    family_class = make_dataclass(class_name, fields, bases=(base_class,), namespace=namespace, frozen=True)
    family_class.__module__ = function.__module__
    family_class.__qualname__ = function.__qualname__
    return family_class


def _restore_family(reference: Any, options: dict[str, Any]) -> FunctionFamily:
    """Unpickle a family from its function, or from the function's `file.py:name`."""
    function = registry.load_reference(reference) if isinstance(reference, str) else reference
    return create_family_class(function)(**options)
