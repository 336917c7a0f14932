"""Validated types for options, and functions on the frozen dataclasses that hold options."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from functools import cache
from typing import Annotated, Any, get_type_hints

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.core.option_synonyms import create_unknown_option_error


def parse_list(value: Any) -> Any:
    """Split text such as `1,3,7` into strings, wrap a scalar in a list, and return other iterables unchanged."""
    if isinstance(value, str):
        return [item.strip() for item in value.strip("[]() ").split(",")]
    return value if isinstance(value, Iterable) else [value]


Count = Annotated[int, Field(ge=1)]
"""An integer of at least 1."""
Natural = Annotated[int, Field(ge=0)]
"""An integer of at least 0."""
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
"""A finite number above 0."""
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
"""A finite number of at least 0."""
Fraction = Annotated[float, Field(ge=0, le=1)]
"""A number from 0 to 1."""
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
"""A number above 0 and at most 1."""
Ratio = Annotated[tuple[Count, ...], BeforeValidator(parse_list), Field(min_length=1)]
"""One or more positive integers, such as `1,3,7`."""
Sizes = int | str | Iterable[int]
"""Ways or shots: an integer, several, or text such as `2,5,20` or `1:10`."""

MAX_SIZE = 10_000
HIDDEN = {"hidden": True}  # The metadata of a dataclass field that is not an option.
OBJECT_PREFIX = "<Python object> "  # It starts the stored description of an option that JSON cannot hold.
GROUPS = ("family", "learner", "train")
_MAX_SIZE_DIGITS = 19  # Longer text is refused before `int` parses it.


@cache
def _create_field_validator(options_class: type, name: str) -> TypeAdapter[Any]:
    annotation = get_type_hints(options_class, include_extras=True)[name]
    # Pydantic accepts no config for a dataclass or model, so the value is validated inside a 1-tuple.
    return TypeAdapter(tuple[annotation], config=ConfigDict(arbitrary_types_allowed=True))  # type: ignore[valid-type]


def as_dict(options: Any) -> dict[str, Any]:
    """Return the value of each field of the dataclass instance `options`, except those marked `HIDDEN`."""
    return {field.name: getattr(options, field.name) for field in fields(options) if not field.metadata.get("hidden")}


def list_inactive_options(options: Any) -> list[str]:
    """List the options that have their default value, and whose metadata `requires`, a `(name, value)`, is not met.

    Runs, results and cache keys omit them, so adding such an option changes none that exists.
    """
    names = []
    for field in fields(options):
        if "requires" not in field.metadata:
            continue
        required_name, required_value = field.metadata["requires"]
        if getattr(options, required_name) != required_value and getattr(options, field.name) == field.default:
            names.append(field.name)
    return names


def list_non_default_options(options: Any) -> list[str]:
    """List the options whose values differ from their defaults.

    Args:
        options: A dataclass instance, such as a family or a learner's `Options`.

    Returns:
        The field names, in their order of declaration.
    """
    values = as_dict(options)
    return [field.name for field in fields(options) if field.name in values and values[field.name] != field.default]


def replace_options[Options](options: Options, changes: Mapping[str, Any], group: str) -> Options:
    """Return a copy of `options` with validated changes. Text is converted, so `"5"` is accepted for 5.

    Args:
        options: A dataclass instance.
        changes: New values by field name.
        group: The prefix of the option keys in error messages, such as "family". It may be empty.

    Raises:
        UsageError: If a name is unknown, or a value does not satisfy its field's type.
    """
    prefix = f"{group}." if group else ""
    known_names = as_dict(options)
    validated_changes = {}
    for name, value in changes.items():
        if name not in known_names:
            raise create_unknown_option_error(prefix, name, known_names)
        validator = _create_field_validator(type(options), name)  # type: ignore[arg-type]
        try:
            (validated_changes[name],) = validator.validate_python((value,))
        except ValidationError as error:
            reasons = dict.fromkeys(item["msg"].removeprefix("Value error, ").rstrip(".") for item in error.errors())
            raise UsageError(f"{prefix}{name} cannot be {value!r}. {'; '.join(reasons)}.") from None
    return replace(options, **validated_changes)  # type: ignore[type-var]


def group_options(options: Mapping[str, Any] | None, only: str | None = None) -> dict[str, dict[str, Any]]:
    """Split options by prefix: `{"train.lr": 0.1}` becomes `{"family": {}, "learner": {}, "train": {"lr": 0.1}}`.

    Args:
        options: Values by `GROUP.KEY`.
        only: The one group that the caller accepts, or None for all.

    Raises:
        UsageError: If a key has no group, an unknown group, or a group other than `only`.
    """
    groups: dict[str, dict[str, Any]] = {group: {} for group in GROUPS}
    for key, value in (options or {}).items():
        group, separator, name = key.partition(".")
        if not separator:
            raise UsageError(f"The option {key!r} needs its group: family.{key}, learner.{key} or train.{key}.")
        if group not in groups:
            raise create_unknown_name_error("option group", group, GROUPS)
        if only not in (None, group):
            raise UsageError(f"{key} has no effect here, where only {only}.* options apply. Remove it.")
        groups[group][name] = value
    return groups


def parse_sizes(value: Sizes) -> tuple[int, ...]:
    """Parse ways or shots from integers, or from text such as `5`, `2,5,20` or the inclusive range `1:10`.

    Returns:
        The distinct sizes, in their order of first occurrence.

    Raises:
        UsageError: If the text is malformed, a range descends, or a size exceeds `MAX_SIZE`.
    """
    items = [str(item) for item in parse_list(value)]
    sizes: dict[int, None] = {}
    for item in items or [""]:
        bounds = [bound.strip() for bound in item.split(":")]
        if len(bounds) > 2 or not all(bound.isdecimal() and len(bound) <= _MAX_SIZE_DIGITS for bound in bounds):
            raise UsageError(f"Cannot read {value!r} as ways, shots or sides. Write 5, or 2,5,20, or 1:10.")
        first_size = int(bounds[0])
        last_size = int(bounds[-1])
        if not first_size <= last_size <= MAX_SIZE:
            raise UsageError(f"Ways and shots must be at most {MAX_SIZE:,}, and a range must ascend; got {item!r}.")
        sizes.update(dict.fromkeys(range(first_size, last_size + 1)))
    return tuple(sizes)
