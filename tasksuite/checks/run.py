"""The entry points of the conformance checks. A report is truthy if no check failed, so a test can assert it."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from tasksuite.checks import families, learners
from tasksuite.checks.report import Finding, Report, run_check
from tasksuite.core import registry
from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.core.option_usage import Usage, prefix_diagnostics, refuse_unused_options
from tasksuite.families.user_data.capabilities import ValidatesItems
from tasksuite.options import group_options
from tasksuite.protocol import Family, Learner, get_capability
from tasksuite.runs import factory
from tasksuite.runs.factory import AnyLearner, ResolvedLearner
from tasksuite.runs.memory_limits import validate_episode_size
from tasksuite.scoring.scorer import use_eval_mode
from tasksuite.training.recipe import get_recipe_defaults
from tasksuite.wrappers.generation import GenerationWrapper

# One family of each kind, with no download. Rollouts are short, so that the first rounds include the end of one.
DEFAULT_FAMILIES: list[tuple[str, dict[str, Any]]] = [
    ("glyphs", {"unlabelled": 1, "distractors": 1, "descriptions": "names"}),
    ("sinusoid", {}),
    ("glyphs", {"generate": True, "image": "1x3x3", "shots": 2, "queries": 2}),
    ("density-2d", {"queries": 3}),
    ("karel", {"shots": 2, "queries": 2}),
    ("bandit", {}),
    ("tabular-mdp", {"horizon": 2, "shots": 3, "states": 2}),
    ("navigation", {"horizon": 3, "shots": 2, "queries": 2}),
]
# These are tried only for a learner that runs on none of `DEFAULT_FAMILIES`.
FALLBACK_FAMILIES: list[tuple[str, dict[str, Any]]] = [
    ("glyphs", {"active": 3}),
    ("segmentation", {"objects": "glyphs", "side": 48, "queries": 2}),
]


def check_family(family: Any) -> Report:
    """Test invariants 1 to 4 on a family: reproducibility, disjoint splits, permuted labels and hidden targets.

    Args:
        family: Anything that `tasksuite.family` takes.

    Returns:
        A report that is truthy if no check failed.

    Raises:
        UsageError: If the family cannot be built, or one of its splits cannot fill an episode.
    """
    family = factory.family(family)
    validate_episode_size(family)
    for split in dict.fromkeys(("test", *family.splits)):
        family.validate_split(split)
    label = factory.get_family_label(family)
    findings = [run_check(number, claim, label, partial(check, family)) for number, claim, check in families.CHECKS]
    dataset = get_capability(family, ValidatesItems)
    if dataset is not None:
        check_items = partial(families.check_readable_items, dataset)
        findings.insert(0, run_check(1, "every item can be read", label, check_items))
    return Report(tuple(findings), family.get_split_info("test").warnings)


def check_learner(
    learner: str | type[AnyLearner],
    on: Iterable[Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Report:
    """Test invariants 4 to 7 on a learner: causality, independence, stateless evaluation and other episode sizes.

    Args:
        learner: A learner's name or class.
        on: The families to test on, of which those that it cannot run on are skipped. The default is one small family
            of each kind.
        options: The learner's options. The prefix `learner.` is optional.

    Returns:
        A report that is truthy if no check failed.

    Raises:
        UsageError: If the learner runs on none of the families, or an option has no effect on any.
    """
    resolved_learner = factory.resolve_learner(learner)
    options = factory.remove_group_prefix(options, "learner")
    selected_families = _select_families(resolved_learner, on)
    if not selected_families:
        raise UsageError(
            f"{resolved_learner.name} runs on none of the families tried. Name one: "
            "check_learner(learner, on=[family])."
        )
    instances = []
    for family in selected_families:
        recipe_options = get_recipe_defaults(family, resolved_learner, options=options)["learner"]
        instances.append(factory.build_learner(resolved_learner, family, {**recipe_options, **options}))
    inspections = [factory.inspect_learner(instance, options, Usage()) for instance in instances]
    unused_options = {key: reason for key, reason in inspections[0].items() if all(key in keys for keys in inspections)}
    refuse_unused_options(prefix_diagnostics("learner", unused_options))

    findings = []
    for family, instance in zip(selected_families, instances, strict=True):
        findings += _run_learner_checks(instance, family, resolved_learner.label)
    return Report(tuple(findings))


def _run_learner_checks(learner: AnyLearner, family: Family, learner_label: str) -> list[Finding]:
    generator = torch.Generator().manual_seed(0)
    for parameter in learner.parameters():  # A zero-initialized layer would hide a defect in the layers before it.
        parameter.data += 0.02 * torch.randn(parameter.shape, generator=generator)
    subject = f"{learner_label} on {factory.get_family_label(family)}"
    if get_capability(family, GenerationWrapper) is not None:
        subject += ", generating"
    findings = []
    for number, claim, check in learners.CHECKS:
        selected_check = learners.skip_privileged_learner if learner.privileged else check
        learner_copy = deepcopy(learner)
        with use_eval_mode(learner_copy):
            findings.append(run_check(number, claim, subject, partial(selected_check, learner_copy, family)))
    return findings


def _select_families(learner: ResolvedLearner, requested_families: Iterable[Any] | None) -> list[Family]:
    """Return those of the requested or default families that the learner can run on."""

    def filter_supported(candidates: Iterable[Family]) -> list[Family]:
        return [family for family in candidates if not learner.learner_class.objection(family.spec)]

    if requested_families is not None:
        return filter_supported(map(factory.family, requested_families))
    supported = filter_supported(factory.family(name, **options) for name, options in DEFAULT_FAMILIES)
    return supported or filter_supported(factory.family(name, **options) for name, options in FALLBACK_FAMILIES)


def _infer_kind(name: str) -> registry.Kind:
    if registry.get_reference_file(name):
        definition = registry.load_reference(name)
        return "learner" if isinstance(definition, type) and issubclass(definition, Learner) else "family"
    kinds: tuple[registry.Kind, ...] = ("family", "learner")
    kinds_by_name = {registered_name: kind for kind in kinds for registered_name in registry.TARGETS[kind]}
    if name in kinds_by_name:
        return kinds_by_name[name]
    if Path(name).exists():
        return "family"
    raise create_unknown_name_error("family or learner", name, kinds_by_name)


def check(name: str, options: Mapping[str, Any] | None = None) -> Report:
    """Run `check_family` or `check_learner`, whichever `name` refers to.

    Args:
        name: A registered name, a `file.py:name` or the path of a data set.
        options: Options with the keys `family.KEY` for a family, or `learner.KEY` for a learner.

    Returns:
        A report that is truthy if no check failed.

    Raises:
        UsageError: If `name` is unknown or is not a string or path, or an option is invalid.
    """
    if not isinstance(name, str | PathLike):
        raise UsageError(
            f"check takes a name or a path; got a {type(name).__name__}. Use check_family or check_learner for objects."
        )
    kind = _infer_kind(name)
    kind_options = group_options(options, only=kind)[kind]
    if kind == "learner":
        return check_learner(name, options=kind_options)
    return check_family(factory.family(name, **kind_options))
