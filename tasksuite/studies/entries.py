"""Resolves a study's names to families and learners, and checks that each option applies to at least one of them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from itertools import product
from math import prod
from typing import Any, NamedTuple

from tasksuite.core import registry
from tasksuite.core.errors import UnknownNameError, UsageError, create_unknown_name_error
from tasksuite.core.option_synonyms import create_unknown_option_error
from tasksuite.options import as_dict, group_options, replace_options
from tasksuite.runs import factory
from tasksuite.runs.factory import AnyLearner
from tasksuite.runs.mixture import Mixture, build_mixture
from tasksuite.studies.definition import Study, Sweep, Variant, find_duplicate
from tasksuite.training.recipe import Recipe
from tasksuite.wrappers.chain import accepts_option

MAX_RUNS = 10_000
_SIZE_AXES = {"ways": 0, "shots": 1}  # indices into `Family.size`

Options = Mapping[str, Any]


def iter_combinations(sweep: Sweep) -> Iterator[dict[str, Any]]:
    """Yield each element of the Cartesian product of `sweep`, as a mapping from option key to value."""
    for values in product(*sweep.values()):
        yield dict(zip(sweep, values, strict=True))


@dataclass(frozen=True, eq=False)
class FamilyEntry:
    """An element of a study's `families` or `test_on`: a family or a mixture, with its name in the results."""

    name: str
    mixture: Mixture
    variant: Variant

    @property
    def has_train_split(self) -> bool:
        """Whether every member has a `train` split."""
        return all("train" in family.splits for family in self.mixture.members)

    def has_size_axis(self, axis: str) -> bool:
        """Return whether any member has a fixed number of `axis`, which is "ways" or "shots"."""
        return any(family.size[_SIZE_AXES[axis]] is not None for family in self.mixture.members)

    def accepts_option(self, key: str) -> bool:
        """Return whether the study's option `key` applies to this entry."""
        return self._translate_key(key) is not None

    def select_options(self, options: Options) -> dict[str, Any]:
        """Return the options that apply, under this entry's keys. `family.NAME.KEY` overrides `family.KEY`."""
        selected_options = {}
        for key in sorted(options, key=lambda key: key.count(".")):
            translated_key = self._translate_key(key)
            if translated_key is not None:
                selected_options[translated_key] = options[key]
        return selected_options

    def configure_mixture(self, options: Options) -> Mixture:
        """Return the mixture with those `family.KEY` options that apply to it."""
        return build_mixture(self.mixture, **group_options(self.select_options(options))["family"])

    def _translate_key(self, key: str) -> str | None:
        """Return the key under which the mixture takes the option, or None if the option does not apply.

        A single family also accepts `GROUP.NAME.KEY` with its own name, which is translated to `GROUP.KEY`.
        """
        group, _, qualified_name = key.partition(".")
        member_name, _, option_name = qualified_name.rpartition(".")
        if member_name and member_name not in self.mixture.families:
            return None
        local_name = qualified_name if self.mixture.is_mixed else option_name
        if group == "family" and not self.mixture.accepts_option(local_name):
            return None
        if group == "train" and option_name in _SIZE_AXES and not self.has_size_axis(option_name):
            return None
        return f"{group}.{local_name}"


class LearnerEntry(NamedTuple):
    """An element of a study's `learners`, with its name in the results."""

    name: str
    learner: str | type[AnyLearner]
    variant: Variant

    @property
    def learner_class(self) -> type[AnyLearner]:
        return factory.resolve_learner_class(self.learner)

    @property
    def option_names(self) -> set[str]:
        """The field names of the learner's `Options`."""
        return {option.name for option in fields(self.learner_class.Options)}

    def accepts_option(self, key: str) -> bool:
        """Return False for a `learner.KEY` option that this learner does not have, and True for any other key."""
        return not key.startswith("learner.") or key.rpartition(".")[2] in self.option_names


class Pair(NamedTuple):
    """A family entry and a learner entry, with one value for each swept option."""

    family: FamilyEntry
    learner: LearnerEntry
    swept_values: Options


class StudyEntries(NamedTuple):
    """The resolved `families`, `test_on` and `learners` of a study."""

    families: list[FamilyEntry]
    test_families: list[FamilyEntry]
    learners: list[LearnerEntry]

    @property
    def all_families(self) -> list[FamilyEntry]:
        return self.families + self.test_families


def resolve_entries(study: Study) -> StudyEntries:
    """Resolve the names in `study`.

    Raises:
        UsageError: If a name is unknown or ambiguous, an option applies to no entry, or the study exceeds `MAX_RUNS`.
    """
    entries = StudyEntries(
        families=[_resolve_family(name, study) for name in study.families],
        test_families=[_resolve_family(name, study) for name in study.test_on],
        learners=[_resolve_learner(name, study) for name in _expand_learner_names(study)],
    )
    _validate_entry_names(study, entries)
    _validate_study_options(study, entries)
    _validate_grids(study, entries.all_families)
    for family in entries.all_families:
        _validate_option_names(family.variant.options, entries.learners, f"variants.{family.name}.")
        if family.variant.sweep:
            raise UsageError(
                f"variants.{family.name}.sweep is invalid: only learner variants have a sweep. Move it to `sweep`."
            )
    run_count = count_runs_per_family(study, entries.learners) * len(entries.families)
    if run_count > MAX_RUNS:
        raise UsageError(f"This study has {run_count:,} runs; the maximum is {MAX_RUNS:,}. Sweep fewer values.")
    return entries


def count_runs_per_family(study: Study, learners: list[LearnerEntry]) -> int:
    """Count the combinations of a learner, its swept values and a seed."""
    sweeps = [study.sweep | learner.variant.sweep for learner in learners]
    configuration_count = sum(prod(map(len, sweep.values())) for sweep in sweeps)
    return configuration_count * len(study.all_seeds)


@contextmanager
def _add_variant_suggestions(kind: registry.Kind, name: str, study: Study) -> Iterator[None]:
    """If the body finds `name` unknown, raise again with the study's variants among the suggested names."""
    try:
        yield
    except UnknownNameError as error:
        if (error.kind, error.name) != (kind, name):
            raise
        raise create_unknown_name_error(kind, name, {*registry.TARGETS[kind], *study.variants} - {name}) from None


def _resolve_family(name: str, study: Study) -> FamilyEntry:
    variant = study.get_variant(name)
    with _add_variant_suggestions("family", name, study):
        mixture = build_mixture(variant.base)
    display_name = name if name in study.variants else registry.get_display_name(mixture.name)
    entry = FamilyEntry(display_name, mixture, variant)
    variant_options = group_options(variant.options)["family"]
    return replace(entry, mixture=build_mixture(entry.configure_mixture(study.options), **variant_options))


def _list_all_learner_names(study: Study) -> list[str]:
    """Return the meaning of `all`: the registered learners without aliases, and the variants that are not families."""
    names_by_definition: dict[tuple[str, str], str] = {}
    for name in registry.list_loadable_names("learner"):
        definition = (registry.TARGETS["learner"][name], str(registry.PRESETS.get(name)))
        names_by_definition.setdefault(definition, name)
    variant_names = [name for name in study.variants if name not in study.families + study.test_on]
    return [*names_by_definition.values(), *variant_names]


def _expand_learner_names(study: Study) -> list[str]:
    names: list[str] = []
    for name in study.learners:
        names += _list_all_learner_names(study) if name == "all" else [name]
    return list(dict.fromkeys(names))


def _resolve_learner(name: str, study: Study) -> LearnerEntry:
    variant = study.get_variant(name)
    with _add_variant_suggestions("learner", name, study):
        factory.resolve_learner_class(variant.base)
    variant_options = variant.options | variant.sweep
    if variant.ways or variant.shots or group_options(variant_options)["family"]:
        raise UsageError(
            f"variants.{name} is a learner, so it cannot change the family, which all learners share. Move its "
            "`ways`, `shots` and family options to the study or to a family variant."
        )
    display_name = name if name in study.variants else registry.get_display_name(name)
    entry = LearnerEntry(display_name, variant.base, variant)
    _validate_option_names(variant_options, [entry], f"variants.{name}.")
    return entry


def _validate_entry_names(study: Study, entries: StudyEntries) -> None:
    family_names = [family.name for family in entries.all_families]
    learner_names = [learner.name for learner in entries.learners]
    for name in study.variants:
        if name not in family_names + learner_names:
            raise UsageError(
                f"variants.{name} is in none of families, test_on and learners. Add it to one, or remove it."
            )
    for names in (family_names, learner_names):
        duplicate = find_duplicate(names)
        if duplicate:
            raise UsageError(f"Two entries would be named {duplicate} in the results. Define variants to rename them.")


def _validate_option_names(options: Options, learners: list[LearnerEntry], prefix: str) -> None:
    """Reject `learner.KEY` options that none of `learners` has, and unknown `train.KEY` options."""
    for key in options:
        group, _, name = key.partition(".")
        if group == "learner" and not any(learner.accepts_option(key) for learner in learners):
            known_names = {name for learner in learners for name in learner.option_names}
            raise create_unknown_option_error(f"{prefix}learner.", name, known_names)
        if group == "train" and name.rpartition(".")[2] not in as_dict(Recipe()):
            raise create_unknown_option_error(f"{prefix}train.", name, as_dict(Recipe()))


def _validate_study_options(study: Study, entries: StudyEntries) -> None:
    """Validate the keys of the study's options and sweeps, and the values of swept `train.KEY` options."""
    single_values = {key: (value,) for key, value in study.options.items()}
    for prefix, table in {"": single_values, "sweep.": study.sweep, "test_sweep.": study.test_sweep}.items():
        _validate_option_names(table, entries.learners, prefix)
        for key, values in table.items():
            group, _, name = key.partition(".")
            if not any(family.accepts_option(key) for family in entries.all_families):
                if group == "family":  # The factory's error says whether the name or the family is at fault.
                    for value in values:
                        build_mixture(entries.families[0].mixture, **{name: value})
                raise UsageError(f"{prefix}{key} applies to none of the study's families. Remove it.")
            if table is study.sweep and group == "train" and "." not in name:
                for value in values:
                    replace_options(Recipe(), {name: value}, "train")


def _validate_grids(study: Study, families: list[FamilyEntry]) -> None:
    for axis in _SIZE_AXES:
        if getattr(study, axis) and not any(family.has_size_axis(axis) for family in families):
            raise UsageError(
                f"{axis} applies to none of the study's families, as none has a fixed number of {axis}. Remove it."
            )
    members = [member for family in families for member in family.mixture.members]
    if study.has_unlabelled_grid and not any(accepts_option(member, "unlabelled") for member in members):
        raise UsageError(
            "unlabelled and distractors need a family of classes with equal shots, and the study has none."
        )
