"""The options of one family, one learner or the trainer, as `tasksuite list NAME` prints them."""

import inspect
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tasksuite.core import registry
from tasksuite.core.errors import UnknownNameError, create_unknown_name_error
from tasksuite.core.option_docs import OptionDescription, describe_options
from tasksuite.options import replace_options
from tasksuite.protocol import Learner, get_base_family
from tasksuite.runs import factory
from tasksuite.training.recipe import Recipe
from tasksuite.wrappers.chain import accepts_option, get_wrapper_options

_LINE_WIDTH = 100


@dataclass(frozen=True)
class OptionHelp:
    """The description of a family, a learner or the trainer, and of its options."""

    name: str
    docstring: str
    group: str
    """The prefix of its option keys: `family`, `learner` or `train`."""
    options: list[OptionDescription]

    def records(self) -> dict[str, Any]:
        """Return the content as JSON-compatible values."""
        return vars(self) | {"options": [option._asdict() for option in self.options]}

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.docstring}", ""]
        for option in self.options:
            lines.append(f"{self.group}.{option.name} (default: {option.default})")
            lines += textwrap.wrap(option.description, _LINE_WIDTH, initial_indent="    ", subsequent_indent="    ")
        if self.group != "family":
            lines += ["", "The recipe of a family and learner may override these defaults."]
        return "\n".join(lines)


def describe_family(name: str) -> OptionHelp:
    """Describe a family's own options, followed by those of the wrappers that apply to it."""
    family = factory.family(name)
    base = get_base_family(family)
    options = describe_options(base)
    base_option_names = {option.name for option in options}
    for option in describe_options(get_wrapper_options(family)):
        if option.name not in base_option_names and accepts_option(family, option.name):
            options.append(option)
    return OptionHelp(name, inspect.getdoc(base) or "", "family", options)


def describe_learner(name: str) -> OptionHelp:
    """Describe a learner's options, with any values that its registered name implies."""
    learner_class = factory.resolve_learner_class(name)
    defaults = replace_options(learner_class.Options(), registry.PRESETS.get(name, {}), "learner")
    return OptionHelp(name, inspect.getdoc(learner_class) or "", "learner", describe_options(defaults))


def _is_learner_name(name: str) -> bool:
    if not registry.get_reference_file(name):
        return name in registry.TARGETS["learner"]
    definition = registry.load_reference(name)
    return isinstance(definition, type) and issubclass(definition, Learner)


def describe_name(name: str) -> OptionHelp:
    """Describe the options of whatever `name` identifies.

    Args:
        name: A registered name, a `file.py:name` reference, or "train".

    Raises:
        UsageError: If `name` is unknown.
    """
    if name == "train":
        return OptionHelp(name, "The options of meta-training.", "train", describe_options(Recipe()))
    if _is_learner_name(name):
        return describe_learner(name)
    with suppress(UnknownNameError):
        return describe_family(name)
    known_names = [*registry.TARGETS["family"], *registry.TARGETS["learner"], "train"]
    raise create_unknown_name_error("family or learner", name, known_names)
