"""Descriptions of options, read from the string literal that follows each field of their dataclass."""

import ast
import inspect
import textwrap
from dataclasses import fields, is_dataclass
from itertools import pairwise
from typing import Any, NamedTuple


class OptionDescription(NamedTuple):
    """One row of an option table."""

    name: str
    default: str
    description: str


def _read_field_docstrings(options_class: type) -> dict[str, str]:
    try:
        source = textwrap.dedent(inspect.getsource(options_class))
    except OSError, TypeError:  # The class was created at run time, or at a prompt.
        return {}
    (class_node,) = ast.parse(source).body
    docstrings = {}
    for statements in pairwise(getattr(class_node, "body", ())):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(docstring))):
                docstrings[name] = " ".join(docstring.split())
    return docstrings


def format_option_value(value: Any) -> str:
    """Return `value` as it is written after `--set KEY=`."""
    if isinstance(value, list | tuple):
        return ",".join(map(format_option_value, value)) or "none"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value)


def describe_options(options: Any) -> list[OptionDescription]:
    """Describe each option of a dataclass. A field with no docstring inherits that of a base class.

    Args:
        options: A dataclass instance, whose values are reported as the defaults.

    Returns:
        One description for each field that is not hidden, in their order of declaration.
    """
    docstrings: dict[str, str] = {}
    for base in reversed(type(options).__mro__):
        if is_dataclass(base):
            docstrings |= _read_field_docstrings(base)
    return [
        OptionDescription(field.name, format_option_value(getattr(options, field.name)), docstrings.get(field.name, ""))
        for field in fields(options)
        if not field.metadata.get("hidden")
    ]
