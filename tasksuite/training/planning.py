"""Combines the default recipes with the user's options, for each member of a mixture."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tasksuite.core.errors import UsageError
from tasksuite.options import as_dict, group_options, replace_options
from tasksuite.protocol import Family, get_max_ways
from tasksuite.runs.factory import LearnerArgument, get_spaces
from tasksuite.runs.mixture import Mixture
from tasksuite.runs.models import list_tied_options
from tasksuite.training.cells import find_unused_sizes
from tasksuite.training.recipe import PER_MEMBER_OPTIONS, Recipe, get_recipe_defaults
from tasksuite.training.size_fitting import fit_default_sizes
from tasksuite.training.torch_optim import BUILT_IN_OPTIMIZERS

type OptionGroups = Mapping[str, Mapping[str, Any]]  # The user's options under `family`, `learner` and `train`.

# A record omits these at their defaults, so that runs which predate them keep their identity.
_OPTIONAL_KEYS = ("early_stopping", "min_delta")
_LOGGING_KEYS = ("tensorboard",)  # They do not affect the result, so a record never has them.


class TrainingPlan(NamedTuple):
    """The complete options of a training run."""

    recipes: list[Recipe]  # One for each member of the mixture.
    learner_options: dict[str, Any]  # With several members, a key may start with a member's label.


def _validate_mixture_options(mixture: Mixture, train_options: Mapping[str, Any]) -> None:
    mixture.validate_member_keys(train_options, "train")
    for key in train_options:
        label, _, name = key.rpartition(".")
        if label and name not in PER_MEMBER_OPTIONS:
            raise UsageError(
                f"train.{key}: the members of a mixture can differ only in {', '.join(PER_MEMBER_OPTIONS)}."
            )
    if train_options.get("select"):
        raise UsageError("A mixture keeps the weights with the best common score, so it takes no train.select.")


def _get_shared_options(recipe: Recipe) -> dict[str, Any]:
    return {key: value for key, value in as_dict(recipe).items() if key not in PER_MEMBER_OPTIONS}


def _reconcile_learner_options(
    families: Sequence[Family], recipes: Sequence[Recipe], member_options: list[dict[str, Any]]
) -> None:
    """Make the default learner options of a mixture's members consistent, modifying `member_options` in place.

    Each `max_ways` is raised to the largest ways in use. An option that two members must share, because they share a
    part of the network, is copied from the earlier member to the later.
    """
    for index, (family, options) in enumerate(zip(families, member_options, strict=True)):
        for other_family, recipe in zip(families, recipes, strict=True):
            if "max_ways" in list_tied_options(options, family.spec, other_family.spec):
                options["max_ways"] = max(options["max_ways"], get_max_ways(other_family) or 1, *recipe.ways)
        for previous_family, previous_options in zip(families[:index], member_options, strict=False):
            for key in list_tied_options(options | previous_options, family.spec, previous_family.spec):
                options.pop(key, None)
                if key in previous_options:
                    options[key] = previous_options[key]


def plan_training(mixture: Mixture, learner: LearnerArgument, groups: OptionGroups) -> TrainingPlan:
    """Resolve each member's recipe and the learner's options. Options that must be shared are the first member's.

    Args:
        mixture: The training families.
        learner: The learner to train.
        groups: The options that the user set. They override the defaults.

    Raises:
        UsageError: If a `train` option is unknown or invalid, or cannot differ between members.
    """
    if mixture.is_mixed:
        _validate_mixture_options(mixture, groups["train"])
    first_spaces = get_spaces(mixture.members[0].spec)
    has_different_spaces = any(get_spaces(family.spec) != first_spaces for family in mixture.members)
    recipes: list[Recipe] = []
    learner_defaults = []
    for label, family in mixture.families.items():
        member_groups = {group: mixture.select_member_options(options, label) for group, options in groups.items()}
        unused_keys = {key for unused in find_unused_sizes(family) for key in unused.names}
        train_options = {key: value for key, value in member_groups["train"].items() if key not in unused_keys}
        defaults = get_recipe_defaults(family, learner, has_different_spaces, member_groups["learner"])
        train_defaults = fit_default_sizes(defaults["train"], family, member_groups["family"], train_options)
        if replace_options(Recipe(), train_options, "train").optimiser not in BUILT_IN_OPTIMIZERS:
            train_defaults = train_defaults | {"weight_decay": 0.0}  # Such an optimizer has its own.
        shared_options = _get_shared_options(recipes[0]) if recipes else {}
        recipes.append(replace_options(Recipe(), train_defaults | train_options | shared_options, "train"))
        learner_defaults.append(defaults["learner"])
    _reconcile_learner_options(mixture.members, recipes, learner_defaults)
    common_options = {key: value for key, value in groups["learner"].items() if "." not in key}
    labelled_options = {key: value for key, value in groups["learner"].items() if "." in key}
    member_options = [options | common_options for options in learner_defaults]
    return TrainingPlan(recipes, mixture.merge_member_options(member_options) | labelled_options)


def get_default_step_count(mixture: Mixture, learner: LearnerArgument, options: Mapping[str, Any]) -> int:
    """Return the default `train.steps` of `learner` on `mixture`, given the `learner.KEY` entries of `options`."""
    learner_options = {key: value for key, value in options.items() if key.startswith("learner.")}
    return plan_training(mixture, learner, group_options(learner_options)).recipes[0].steps


def get_train_options(mixture: Mixture, recipes: Sequence[Recipe]) -> dict[str, Any]:
    """Return the `train` options from which `plan_training` would rebuild `recipes`, apart from logging."""
    options = as_dict(recipes[0])
    if mixture.is_mixed:
        member_options = [{key: getattr(recipe, key) for key in PER_MEMBER_OPTIONS} for recipe in recipes]
        options = _get_shared_options(recipes[0]) | mixture.merge_member_options(member_options)
    omitted_keys = {*_LOGGING_KEYS, *(key for key in _OPTIONAL_KEYS if options[key] == getattr(Recipe, key))}
    return {key: value for key, value in options.items() if key not in omitted_keys}
