"""Resolution of the things that a user can pass as a family: names, paths, functions, classes and data."""

import logging
from collections.abc import Iterable, Sized
from dataclasses import fields, is_dataclass
from functools import cache
from inspect import get_annotations
from os import PathLike
from pathlib import Path
from types import FunctionType
from typing import Any

from gymnasium import Env

from tasksuite.core import registry
from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.families.from_function import create_family_class
from tasksuite.families.user_data.family import UserDataFamily
from tasksuite.protocol import Family
from tasksuite.readers.paths import validate_path_exists

logger = logging.getLogger(__name__)


def resolve_family(source: Any, options: dict[str, Any]) -> tuple[Family, dict[str, Any]]:
    """Return the family that `source` refers to, and the options that remain to be applied to it.

    Args:
        source: Anything that `tasksuite.family` takes.
        options: The user's options. Data in memory consume those that are arrays, such as `label`.

    Raises:
        UsageError: If `source` does not refer to a family.
    """
    definition = source
    if isinstance(source, str):
        definition = _resolve_name(source)
    elif isinstance(source, PathLike):
        definition = _open_dataset(Path(source))
    if isinstance(definition, Env) or (isinstance(definition, type) and issubclass(definition, Env)):
        raise UsageError(
            f"{source} is an environment. Name a function that takes `rng` and returns an environment for one task."
        )
    if isinstance(definition, FunctionType):
        return create_family_class(definition)(), options
    if isinstance(definition, Iterable | Sized) and not isinstance(definition, str):
        return UserDataFamily.from_memory(definition, options)
    if isinstance(definition, type) and issubclass(definition, Family):
        return _instantiate_family(definition, source), options
    if not isinstance(definition, Family):
        raise UsageError(
            f"{source} is not a family. Name a function that yields examples or returns an environment, "
            "a subclass of Family, or data."
        )
    return definition, options


def _resolve_name(name: str) -> Any:
    if len(registry.split_mixture_name(name)) > 1:
        raise UsageError(f"{name} is a mixture, which only training and evaluation accept. Name one of its families.")
    path = Path(name)
    is_registered = name in registry.TARGETS["family"]
    if is_registered and path.is_dir():
        _warn_once_about_directory(path.resolve())
    if is_registered or registry.get_reference_file(name) or name.endswith(".py"):
        return registry.resolve_name("family", name)
    if name and (path.expanduser().exists() or path.name != name or path.suffix):
        return _open_dataset(path)
    raise create_unknown_name_error("family", name, registry.TARGETS["family"])


@cache
def _warn_once_about_directory(directory: Path) -> None:
    name = directory.name
    logger.warning("%s is the registered family. For the directory of that name, write ./%s", name, name)


def _open_dataset(path: Path) -> UserDataFamily:
    expanded_path = path.expanduser()
    validate_path_exists(expanded_path)
    return UserDataFamily(path=str(expanded_path.resolve()))


def _instantiate_family(family_class: type[Family], source: Any) -> Family:
    validate_dataclass(family_class)
    try:
        return family_class()
    except TypeError as error:
        raise UsageError(
            f"{source} cannot be instantiated: {error}. Define `spec` and `episodes`, and a default for each option."
        ) from None


def validate_dataclass(options_class: type) -> None:
    """Check that each class in the hierarchy that declares or overrides an option is decorated as a dataclass.

    Without the decorator, such an option would be silently ignored.

    Args:
        options_class: A family class, or a learner's `Options`.

    Raises:
        UsageError: With the name of the undecorated class.
    """
    field_names = {field.name for field in fields(options_class)} if is_dataclass(options_class) else set()
    for base in options_class.__mro__:
        if "__dataclass_fields__" in vars(base):
            continue
        declares_option = any("ClassVar" not in str(annotation) for annotation in get_annotations(base).values())
        overrides_option = not field_names.isdisjoint(vars(base))
        if declares_option or overrides_option or not is_dataclass(options_class):
            raise UsageError(f"{base.__qualname__} declares options, so decorate it with @dataclass(frozen=True).")
