"""Builds a wrapper chain from options, and reads the options back from a chain."""

from dataclasses import fields, replace
from typing import Any

from gymnasium.spaces import Box

from tasksuite.core.errors import UsageError
from tasksuite.options import as_dict, list_inactive_options, list_non_default_options
from tasksuite.protocol import Family, get_base_family, get_capability, get_wrapper_defaults, is_wrapped
from tasksuite.sampling.pool_family import PoolFamily
from tasksuite.sampling.sampler_option import get_stored_sampler
from tasksuite.wrappers.base import DisabledWrapper, FamilyWrapper
from tasksuite.wrappers.cross_domain import CrossDomainWrapper
from tasksuite.wrappers.generation import GenerationWrapper
from tasksuite.wrappers.inputs import InputWrapper
from tasksuite.wrappers.options import WRAPPER_CLASSES, WrapperOptions, find_missing_requirement


def _select_options(options: WrapperOptions, wrapper_class: type[FamilyWrapper]) -> Any:
    """Return an instance of `wrapper_class.Options` with its fields' values taken from `options`."""
    names = [field.name for field in fields(wrapper_class.Options)]
    return wrapper_class.Options(**{name: getattr(options, name) for name in names})


def _validate_options(base: Family, options: WrapperOptions) -> None:
    option_names = list_non_default_options(options)
    for name in option_names:
        requirement = find_missing_requirement(name, base)
        if requirement is not None:
            raise UsageError(f"family.{name} needs {requirement}, which this family does not have. Remove the option.")
    for wrapper_class in WRAPPER_CLASSES:
        if wrapper_class.is_enabled(_select_options(options, wrapper_class)):
            wrapper_class.validate_combination(option_names)


def apply_wrappers(base: Family, options: WrapperOptions, query_family: PoolFamily | None = None) -> Family:
    """Wrap a family in the wrappers that `options` enable.

    Args:
        base: A family without wrappers.
        options: The options of all wrappers, which already include the `wrapper_defaults` of `base`.
        query_family: The family that `options.query_from` names, if it is set.

    Returns:
        The outermost wrapper, or `base` itself if no option is set and it has no `wrapper_defaults`.

    Raises:
        UsageError: If an option does not apply to `base`, or conflicts with another option.
    """
    recorded_names = {*get_wrapper_defaults(base), *list_non_default_options(options)}
    if not recorded_names:
        return base
    _validate_options(base, options)
    converts_queries = options.query_from is not None and isinstance(base.spec.inputs, Box)
    family = base
    for wrapper_class in WRAPPER_CLASSES:
        wrapper_options = _select_options(options, wrapper_class)
        if wrapper_class is CrossDomainWrapper and options.query_from is not None:
            assert query_family is not None, "The caller resolves `query_from`."
            family = CrossDomainWrapper(base=family, options=wrapper_options, query_family=query_family)
        elif wrapper_class.is_enabled(wrapper_options) or (wrapper_class is InputWrapper and converts_queries):
            family = wrapper_class(base=family, options=wrapper_options)
        elif recorded_names.intersection(as_dict(wrapper_options)):
            warnings = wrapper_class.list_disabled_warnings(wrapper_options)
            family = DisabledWrapper(base=family, options=wrapper_options, warnings=warnings)
    return family


def get_wrapper_options(family: Family) -> WrapperOptions:
    """Return the options from which `apply_wrappers` built `family`. Without wrappers they are the defaults."""
    values: dict[str, Any] = {}
    while isinstance(family, FamilyWrapper):
        values |= as_dict(family.options)
        family = family.base
    return WrapperOptions(**values)


def replace_base_family(family: Family, base: Family) -> Family:
    """Return `base` under the wrappers of `family`.

    Raises:
        UsageError: If a wrapper does not apply to `base`.
    """
    if not is_wrapped(family):
        return base
    cross_domain = get_capability(family, CrossDomainWrapper)
    query_family = None if cross_domain is None else cross_domain.query_family
    return apply_wrappers(base, get_wrapper_options(family), query_family)


def list_wrapper_options(family: Family) -> list[str]:
    """Return the names of the wrapper options of `family` that differ from the defaults of `WrapperOptions`."""
    return list_non_default_options(get_wrapper_options(family))


def _get_base_options(base: Family) -> dict[str, Any]:
    inactive_names = list_inactive_options(base)
    options = {name: value for name, value in as_dict(base).items() if name not in inactive_names}
    if isinstance(base, PoolFamily):
        options["sampler"] = get_stored_sampler(base.sampler)
    return options


def get_family_options(family: Family) -> dict[str, Any]:
    """Return the options that rebuild `family`: its active ones, and the wrapper options that it or the user sets."""
    if not is_wrapped(family):
        return _get_base_options(family)
    base = get_base_family(family)
    options = get_wrapper_options(family)
    names = [*get_wrapper_defaults(base), *list_non_default_options(options)]
    return _get_base_options(base) | {name: getattr(options, name) for name in names}


def list_overridden_options(family: Family) -> list[str]:
    """Return the names of the family's own options, and then of its wrapper options, that differ from its defaults."""
    if not is_wrapped(family):
        return list_non_default_options(family)
    base = get_base_family(family)
    defaults = as_dict(replace(WrapperOptions(), **get_wrapper_defaults(base)))
    wrapper_names = [name for name, value in as_dict(get_wrapper_options(family)).items() if value != defaults[name]]
    return list_non_default_options(base) + wrapper_names


def accepts_option(family: Family, option_name: str) -> bool:
    """Return whether `option_name` is an option of `family`, or of a wrapper that applies to it."""
    base = get_base_family(family)
    if option_name in as_dict(base):
        return True
    if option_name not in as_dict(WrapperOptions()):
        return False
    if get_capability(family, GenerationWrapper) is not None and not GenerationWrapper.is_compatible(option_name):
        return False
    return find_missing_requirement(option_name, base) is None
