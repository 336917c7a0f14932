"""Detection of the options that have no effect on a mixture or on its model."""

from collections.abc import Callable, Mapping
from typing import Any

from tasksuite.core.option_usage import Diagnostic, Diagnostics, Usage, prefix_diagnostics, refuse_unused_options
from tasksuite.protocol import Family
from tasksuite.runs import factory, models
from tasksuite.runs.mixture import Mixture
from tasksuite.runs.models import Model
from tasksuite.wrappers.chain import accepts_option

Inspector = Callable[[Family, dict[str, Any]], Diagnostics | None]


def inspect_members(mixture: Mixture, options: Mapping[str, Any], inspect_member: Inspector) -> Diagnostics:
    """Find the options that have no effect on any of the members that they address.

    Args:
        mixture: One or more families.
        options: The options that the user set in one group, as `KEY` or, for one member, `LABEL.KEY`.
        inspect_member: Returns a member's diagnostics for one option, or `None` if the member lacks the option.

    Returns:
        The diagnostics under the keys of `options`.
    """
    diagnostics = {}
    for key, value in options.items():
        label, _, name = key.rpartition(".")
        inspections = [inspect_member(family, {name: value}) for family in mixture.select_members(label)]
        member_diagnostics = [inspection for inspection in inspections if inspection is not None]
        if member_diagnostics and all(member_diagnostics):
            diagnostics[key] = member_diagnostics[0][name]
    return diagnostics


def inspect_mixture(mixture: Mixture, options: Mapping[str, Any], usage: Usage) -> Diagnostics:
    """Return a diagnostic, under its key `family.KEY`, for each of `options` that has no effect on `mixture`."""
    if not mixture.is_mixed:
        return prefix_diagnostics("family", factory.inspect_family(mixture.members[0], options, usage))

    def inspect_member(family: Family, option: dict[str, Any]) -> Diagnostics | None:
        return factory.inspect_family(family, option, usage) if accepts_option(family, *option) else None

    diagnostics = inspect_members(mixture, options, inspect_member)
    if "weights" in options and not usage.is_training:
        diagnostics["weights"] = Diagnostic("it weighs the members' gradients in training", is_error=True)
    return prefix_diagnostics("family", diagnostics)


def inspect_model(model: Model, mixture: Mixture, options: Mapping[str, Any], usage: Usage) -> Diagnostics:
    """Return a diagnostic, under its key `learner.KEY`, for each of `options` that has no effect on `model`."""

    def inspect_member(family: Family, member_options: Mapping[str, Any]) -> Diagnostics:
        return factory.inspect_learner(models.get_learner(model, family), member_options, usage)

    if not mixture.is_mixed:
        return prefix_diagnostics("learner", inspect_member(mixture.members[0], options))
    return prefix_diagnostics("learner", inspect_members(mixture, options, inspect_member))


def select_changes(
    model: Model, mixture: Mixture, overrides: Mapping[str, Any], stored_options: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the `overrides` that change a learner option, by comparing `model`'s options with `stored_options`."""
    current_options = models.get_learner_options(model, mixture)
    changed_keys = {key for key, value in current_options.items() if stored_options.get(key) != value}
    changed_keys |= {key.rpartition(".")[2] for key in changed_keys}
    return {key: value for key, value in overrides.items() if key in changed_keys}


def refuse_unused_overrides(
    model: Model, mixture: Mixture, overrides: Mapping[str, Any], stored_options: Mapping[str, Any]
) -> None:
    """Refuse the learner options that the user gives to a stored run, if they have no effect on its evaluation.

    Args:
        model: The run's model, built with `overrides`.
        mixture: The run's families.
        overrides: The learner options that the user set.
        stored_options: The run's stored learner options. An override that repeats one of them is accepted.

    Raises:
        UsageError: If an override has no effect.
    """
    changes = select_changes(model, mixture, overrides, stored_options)
    refuse_unused_options(inspect_model(model, mixture, changes, Usage(is_training=False, is_restored=True)))
