"""Construction of families and learners from names and options."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tasksuite.core import registry
from tasksuite.core.errors import UsageError
from tasksuite.core.option_synonyms import create_unknown_option_error
from tasksuite.core.option_usage import Diagnostics, Usage, inspect_options, prefix_diagnostics, refuse_unused_options
from tasksuite.core.torch_compat import BatchNormBase
from tasksuite.families.user_data.capabilities import HasExamples, HasMetadata
from tasksuite.families.user_data.family import get_input_metadata
from tasksuite.families.user_data.metadata import DatasetMetadata
from tasksuite.families.user_data.overlap import validate_query_source
from tasksuite.nn.batch_statistics import uses_task_statistics
from tasksuite.nn.parameters import has_trainable_parameters
from tasksuite.options import as_dict, replace_options
from tasksuite.protocol import (
    Family,
    Learner,
    Spec,
    get_base_family,
    get_capability,
    get_max_ways,
    get_wrapper_defaults,
    is_wrapped,
)
from tasksuite.protocol.learner_capabilities import get_adapters
from tasksuite.protocol.renamed_hooks import validate_hook_names
from tasksuite.runs.family_sources import resolve_family, validate_dataclass
from tasksuite.sampling.pool_family import PoolFamily, samples_pool_classes
from tasksuite.wrappers.chain import apply_wrappers, get_wrapper_options
from tasksuite.wrappers.options import WrapperOptions

AnyLearner = Learner[Any]


def remove_group_prefix(options: Mapping[str, Any] | None, group: str) -> dict[str, Any]:
    """Return `options` without the optional prefix `group.` in their keys: `learner.lr` becomes `lr`.

    Raises:
        UsageError: If an option is given both with and without the prefix.
    """
    unprefixed_options = {}
    for key, value in (options or {}).items():
        name = key.removeprefix(f"{group}.")
        if name in unprefixed_options:
            raise UsageError(f"The options contain both {name} and {group}.{name}. Remove one.")
        unprefixed_options[name] = value
    return unprefixed_options


def family(name: Any, /, **options: Any) -> Family:
    """Build a family with options such as `ways=5`.

    Args:
        name: A registered name, a `file.py:name`, a function, the path of images or of a table, or data in memory:
            a data frame, a `Dataset`, a pair `(x, y)`, or inputs with arrays for options such as `label`.
        **options: The family's own options, and those of wrappers. The prefix `family.` is optional.

    Returns:
        The family.

    Raises:
        UsageError: If `name` is no family, or an option is unknown, invalid or has no effect.
    """
    options = remove_group_prefix(options, "family")
    built_family = build_family(name, **options)
    refuse_unused_options(prefix_diagnostics("family", inspect_family(built_family, options, Usage())))
    return built_family


def inspect_family(family: Family, names: Collection[str], usage: Usage) -> Diagnostics:
    """Return a diagnostic for each of the options `names` that neither `family` nor its wrappers read."""
    base = get_base_family(family)
    wrapper_options = get_wrapper_options(family)
    wrapper_names = [name for name in names if name not in as_dict(base)]
    diagnostics = inspect_options(wrapper_options, wrapper_options, wrapper_names, usage)
    size_names = [name for name in names if name in ("ways", "shots", "queries")]
    diagnostics |= inspect_options(wrapper_options, base, size_names, usage)
    return diagnostics | inspect_options(base, base, names, usage)


def build_family(source: Any, /, **options: Any) -> Family:
    """Build a family as `family` does, but accept options that have no effect, as those of a stored run may."""
    resolved_family, options = resolve_family(source, options)
    base = get_base_family(resolved_family)
    validate_hook_names(type(base))
    if is_wrapped(resolved_family):
        wrapper_options = get_wrapper_options(resolved_family)
    else:
        wrapper_options = WrapperOptions(**get_wrapper_defaults(base))
    base_values = as_dict(base)
    known_options = as_dict(wrapper_options) | base_values
    for key in options:
        if key not in known_options:
            raise create_unknown_option_error("family.", key, known_options)
    base = base.with_options({key: value for key, value in options.items() if key in base_values})
    wrapper_changes = {key: value for key, value in options.items() if key not in base_values}
    wrapper_options = replace_options(wrapper_options, wrapper_changes, "family")
    if wrapper_options.query_from is None or wrapper_options.generate:  # `apply_wrappers` refuses the combination.
        return apply_wrappers(base, wrapper_options)
    query_family = _build_query_family(wrapper_options.query_from, base)
    # The stored name is absolute, so that the run can be loaded from any working directory.
    query_dataset = get_capability(query_family, HasMetadata)
    query_name = wrapper_options.query_from if query_dataset is None else query_dataset.path
    return apply_wrappers(base, replace(wrapper_options, query_from=registry.make_absolute(query_name)), query_family)


def _build_query_family(name: str, support_family: Family) -> PoolFamily:
    """Build the family that `family.query_from` names. A user's data set is read and preprocessed as the support is."""
    query_family: Any = family(name)
    if not samples_pool_classes(query_family):
        raise UsageError(f"family.query_from needs classes drawn from a pool, which {name} does not have.")
    query_dataset = get_capability(query_family, HasExamples)
    if query_dataset is not None:
        support_dataset = get_capability(support_family, HasExamples)
        if support_dataset is not None and query_dataset.is_tabular:
            query_family = query_family.with_options(support_dataset.role_columns)
        support_metadata = get_input_metadata(support_family)
        input_metadata = DatasetMetadata(inputs=support_metadata.inputs, table_schema=support_metadata.table_schema)
        query_family = query_family.extend_metadata(input_metadata)
    validate_query_source(support_family, query_family)
    return query_family


def get_family_name(family: Family) -> str:
    """Return the name from which `family` can be rebuilt: a registered name, a `file.py:name` or a data set's path."""
    dataset = get_capability(family, HasMetadata)
    if dataset is not None:
        return dataset.name
    family_class = type(get_base_family(family))
    return registry.get_name("family", getattr(family_class, "function", family_class))


def get_family_label(family: Family) -> str:
    """Return the name of `family` as tables and messages show it, without a path's directory."""
    return registry.get_display_name(get_family_name(family))


@dataclass(frozen=True)
class ResolvedLearner:
    """A learner class, with the name under which the user requested it.

    Attributes:
        name: A registered name or a `file.py:Name`. It selects the preset options, so two names can share a class.
        learner_class: The class.
    """

    name: str
    learner_class: type[AnyLearner]

    @property
    def label(self) -> str:
        """The name as tables and messages show it, without a file's directory."""
        return registry.get_display_name(self.name)


LearnerArgument = ResolvedLearner | str | type[AnyLearner]


def resolve_learner(learner: LearnerArgument) -> ResolvedLearner:
    """Resolve a registered name, a `file.py:Name` or a class. A `ResolvedLearner` is returned unchanged.

    Raises:
        UsageError: If `learner` does not refer to a subclass of `Learner`.
    """
    if isinstance(learner, ResolvedLearner):
        return learner
    return ResolvedLearner(get_learner_name(learner), resolve_learner_class(learner))


def resolve_learner_class(learner: LearnerArgument) -> type[AnyLearner]:
    """Return the class that `learner` refers to.

    Raises:
        UsageError: If that is not a subclass of `Learner`, or it defines a hook under an obsolete name.
    """
    if isinstance(learner, ResolvedLearner):
        return learner.learner_class
    if isinstance(learner, Learner):
        raise UsageError(
            f"learner must be a name or a class; got an instance of {type(learner).__name__}. "
            "Pass type(learner), with its options as options={'learner.KEY': VALUE}."
        )
    learner_class = registry.resolve_name("learner", learner) if isinstance(learner, str) else learner
    if not (isinstance(learner_class, type) and issubclass(learner_class, Learner)):
        raise UsageError(f"{learner} is not a learner. Name a subclass of tasksuite.Learner.")
    validate_hook_names(learner_class)
    return learner_class


def get_learner_name(learner: LearnerArgument) -> str:
    """Return the registered name or `file.py:Name` of `learner`. A string is returned without loading its class."""
    if isinstance(learner, ResolvedLearner):
        return learner.name
    return learner if isinstance(learner, str) else registry.get_name("learner", resolve_learner_class(learner))


def find_incompatibility(families: Sequence[Family], learner: LearnerArgument) -> str | None:
    """Return why one model of `learner` cannot run on all `families`, as a phrase that follows "it", or `None`."""
    learner_class = resolve_learner_class(learner)
    specs = [family.spec for family in families]
    for spec in specs:
        reason = learner_class.objection(spec)
        if reason:
            return reason
    has_different_spaces = any(get_spaces(spec) != get_spaces(specs[0]) for spec in specs[1:])
    if has_different_spaces and not _has_adapters(learner_class):
        return "has no weights that can serve different spaces"
    return None


def _has_adapters(learner_class: type[AnyLearner]) -> bool:
    """Return whether the learner declares input or output layers that a mixture's families do not share."""
    adapters = get_adapters(learner_class)
    return bool(adapters.inputs or adapters.outputs)


def validate_learner_support(families: Sequence[Family], learner: LearnerArgument) -> None:
    """Check that one model of `learner` can run on each of `families`, and on all of them together.

    Raises:
        UsageError: With the reason, and the registered learners that can.
    """
    if len(families) > 1:
        for family in families:
            validate_learner_support([family], learner)
    reason = find_incompatibility(families, learner)
    if not reason:
        return
    action = "be trained on this mixture" if len(families) > 1 else f"run on {get_family_label(families[0])}"
    alternatives = [
        name for name in registry.list_loadable_names("learner") if not find_incompatibility(families, name)
    ]
    raise UsageError(
        f"{resolve_learner(learner).label} cannot {action}: it {reason}. These can: {', '.join(alternatives)}."
    )


def get_spaces(spec: Spec) -> tuple[object, ...]:
    """Return the input space, target space and feedback of `spec`. Families with equal ones share a learner."""
    return spec.inputs, spec.targets, spec.feedback


def build_baseline_learner(family: Family) -> AnyLearner | None:
    """Return the `random` learner, from which scores are normalized, or `None` if it cannot run on `family`."""
    return None if find_incompatibility([family], "random") else build_learner("random", family)


def validate_ways(learner: AnyLearner, family: Family) -> None:
    """Check that no episode of `family` has more ways than `learner` supports.

    Raises:
        UsageError: If one can.
    """
    ways = get_max_ways(family)
    if ways and learner.max_ways and ways > learner.max_ways:
        raise UsageError(
            f"{ways} ways requested, but this learner was built for at most {learner.max_ways}. "
            f"Lower the ways, or train with learner.max_ways={ways}."
        )


def build_learner(
    name: LearnerArgument, family: Family, options: Mapping[str, Any] | None = None, seed: int = 0
) -> AnyLearner:
    """Build a learner as `learner` does, but accept options that have no effect, as those of a recipe may."""
    resolved_learner = resolve_learner(name)
    validate_learner_support([family], resolved_learner)
    learner_class = resolved_learner.learner_class
    validate_dataclass(learner_class.Options)
    option_values = {**registry.PRESETS.get(resolved_learner.name, {}), **(options or {})}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        built_learner = learner_class(family.spec, replace_options(learner_class.Options(), option_values, "learner"))
    _validate_batch_norms(built_learner)
    return built_learner


def _validate_batch_norms(learner: AnyLearner) -> None:
    for layer_name, layer in learner.named_modules():
        uses_batch_statistics = isinstance(layer, BatchNormBase) and layer.running_mean is None
        # MAML normalizes such a layer by the statistics of the support, so its queries stay independent.
        if uses_batch_statistics and not uses_task_statistics(layer) and not learner.transductive:
            raise UsageError(
                f"The batch norm at {layer_name} keeps no running statistics, so test items would inform each other. "
                "Create it with track_running_stats=True, use GroupNorm, or set learner.transductive=true."
            )


def learner(
    name: LearnerArgument, family: Family, options: Mapping[str, Any] | None = None, seed: int = 0
) -> AnyLearner:
    """Build an untrained learner for the spec of `family`.

    Args:
        name: A registered name, a `file.py:Name` or a class.
        family: The family that it will run on.
        options: Fields of the learner's `Options`. The prefix `learner.` is optional.
        seed: The seed of its initial weights.

    Returns:
        The learner.

    Raises:
        UsageError: If it cannot run on `family`, or an option is unknown, invalid or has no effect.
    """
    options = remove_group_prefix(options, "learner")
    built_learner = build_learner(name, family, options, seed)
    usage = Usage(is_training=has_trainable_parameters(built_learner))
    diagnostics = inspect_learner(built_learner, options, usage)
    refuse_unused_options(prefix_diagnostics("learner", diagnostics))
    return built_learner


def inspect_learner(learner: AnyLearner, options: Mapping[str, Any], usage: Usage) -> Diagnostics:
    """Return a diagnostic for each of `options` that `learner` does not read."""
    if not options:
        return {}
    return inspect_options(learner, replace_options(learner.options, options, "learner"), options, usage)


def resolve_device(name: str) -> torch.device:
    """Return the device that the option `train.device` names.

    Args:
        name: `cpu`, `cuda`, `cuda:N`, or `auto` for CUDA if it is available and otherwise the CPU.

    Raises:
        UsageError: If `name` has another form, or the CUDA device does not exist.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index_text = name.partition(":")
    if device_type not in ("cpu", "cuda") or not (index_text or "0").isdecimal():
        raise UsageError(f"train.device cannot be {name!r}. Choose auto, cpu, cuda or cuda:N.")
    if device_type == "cpu":
        return torch.device("cpu")
    device_count = torch.cuda.device_count()
    if int(index_text or 0) >= device_count:
        raise UsageError(f"train.device is {name}, but torch sees {device_count} CUDA devices. Use train.device=cpu.")
    return torch.device("cuda", int(index_text or torch.cuda.current_device()))
