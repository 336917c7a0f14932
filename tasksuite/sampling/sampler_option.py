"""The option `family.sampler`: a built-in or registered name, a `file.py:Name` reference, or a class."""

import inspect
from typing import Annotated, Any

from pydantic import PlainValidator

from tasksuite.core import registry
from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.options import OBJECT_PREFIX
from tasksuite.sampling.dirichlet import Dirichlet
from tasksuite.sampling.samplers import Even, MetaDataset, Sampler

BUILT_IN_SAMPLERS: dict[str, type[Sampler]] = {"fixed": Even, "dirichlet": Dirichlet, "meta-dataset": MetaDataset}


def resolve_sampler_class(value: str | type[Sampler]) -> type[Sampler]:
    """Return the class that a value of `family.sampler` refers to.

    Raises:
        UsageError: If the name is unknown, or does not refer to a subclass of `Sampler`.
    """
    definition = _resolve_name(value) if isinstance(value, str) else value
    if not (isinstance(definition, type) and issubclass(definition, Sampler)):
        raise UsageError(f"family.sampler must be a subclass of ts.samplers.Sampler, or name one; got {value!r}.")
    return definition


def _resolve_name(name: str) -> Any:
    registered_targets = registry.TARGETS["sampler"]
    if name in BUILT_IN_SAMPLERS:
        if name in registered_targets:
            raise UsageError(
                f"The sampler name {name!r} is built in, but is also registered for {registered_targets[name]}. "
                "Register that class under another name."
            )
        return BUILT_IN_SAMPLERS[name]
    if name.startswith(OBJECT_PREFIX):
        raise UsageError(
            "family.sampler was a class that is not defined at the top level of a file, so the run does not store it. "
            "Pass it again, or another sampler: options={'family.sampler': ...}"
        )
    if name not in registered_targets and not registry.get_reference_file(name):
        raise create_unknown_name_error("family.sampler", name, [*BUILT_IN_SAMPLERS, *registered_targets])
    return registry.resolve_name("sampler", name)


def create_user_sampler(value: str | type[Sampler], ways: int, shots: int, queries: int) -> Sampler:
    """Instantiate the class that `value` refers to with a family's sizes.

    Raises:
        UsageError: If `value` is no sampler class, the class is abstract, or it does not take these keywords.
    """
    sampler_class: Any = resolve_sampler_class(value)
    sizes = {"ways": ways, "shots": shots, "queries": queries}
    if inspect.isabstract(sampler_class):
        missing_names = " and ".join(sorted(sampler_class.__abstractmethods__))
        raise UsageError(f"family.sampler is {sampler_class.__name__}, which is abstract. Define {missing_names}.")
    if not _accepts_keywords(sampler_class, sizes):
        raise UsageError(
            f"family.sampler is {sampler_class.__name__}, which cannot be created from the keywords ways, shots and "
            "queries. Make it a @dataclass(frozen=True) with those fields, and give any other field a default."
        )
    sampler: Sampler = sampler_class(**sizes)
    return sampler


def _accepts_keywords(cls: Any, keywords: dict[str, int]) -> bool:
    if cls.__init__ is object.__init__:  # `Sampler.__new__` would accept the keywords and discard them.
        return False
    try:
        inspect.signature(cls.__init__).bind(None, **keywords)
    except TypeError:
        return False
    return True


def get_stored_sampler(value: str | type[Sampler]) -> str | type[Sampler]:
    """Return the name under which a run stores `value`, or the class itself if no name resolves to it."""
    if isinstance(value, str):
        return value
    name = registry.get_name("sampler", value)
    is_top_level = registry.get_reference_file(name) is not None and "." not in value.__qualname__
    return name if is_top_level or name in registry.TARGETS["sampler"] else value


def _parse_sampler(value: Any) -> Any:
    if isinstance(value, Sampler):
        raise UsageError(
            f"family.sampler must be a name or a class; got an instance of {type(value).__name__}. Pass the class, "
            "which the family instantiates with its ways, shots and queries."
        )
    if isinstance(value, str) and value.startswith(OBJECT_PREFIX):
        return value  # The run can be loaded. Only sampling from its family fails.
    sampler_class = resolve_sampler_class(value)
    for name, built_in_class in BUILT_IN_SAMPLERS.items():
        if sampler_class is built_in_class:
            return name
    return registry.make_absolute(value)


SamplerOption = Annotated[str | type[Sampler], PlainValidator(_parse_sampler)]
