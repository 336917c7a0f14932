"""Resolution of what a user passes for evaluation, a run or a learner, into learners paired with families."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from tasksuite.core import registry
from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.core.option_usage import Diagnostics, Usage, prefix_diagnostics, refuse_unused_options
from tasksuite.core.versions import get_library_version
from tasksuite.families.user_data.data_source import select_array_roles
from tasksuite.options import as_dict, replace_options
from tasksuite.protocol import Episode, Family, Learner
from tasksuite.runs import factory, models, records, transfer
from tasksuite.runs.factory import AnyLearner, LearnerArgument
from tasksuite.runs.leakage import list_overlap_warnings
from tasksuite.runs.learner_probe import probe_learner
from tasksuite.runs.mixture import Mixture, build_mixture
from tasksuite.runs.records import CodePaths, Run, serialize_options
from tasksuite.runs.unused_options import inspect_members, inspect_mixture, refuse_unused_overrides, select_changes
from tasksuite.spaces import Text, is_image

ModelSource = Run | AnyLearner | type[AnyLearner] | str | PathLike[str]
OptionGroups = Mapping[str, Mapping[str, Any]]  # as `group_options` returns them
CHANGED_OPTIONS_PREFIX = "Unlike in training:"


class Candidate(NamedTuple):
    """A learner that is ready to be evaluated on a family.

    Attributes:
        learner: The learner.
        name: Its name in the results.
        family: The family, converted to the learner's inputs.
        seed: The seed of its training run, if it has one.
        trained_on: The name of that run's family.
        has_partial_data: Whether it was trained on a partial copy of its data.
        notes: Warnings that its results must include.
        stored_by: The version of the library that trained it, if that is not the current one.
    """

    learner: AnyLearner
    name: str
    family: Family
    seed: int | None = None
    trained_on: str | None = None
    has_partial_data: bool = False
    notes: tuple[str, ...] = ()
    stored_by: str = ""

    def rebuild_for_cell(self, cell: Family) -> Candidate:
        """Return the candidate to evaluate on `cell`, its family at one combination of ways and shots.

        A learner without weights is rebuilt if the cell has another prior, such as another number of bandit pulls.
        """
        learner = self.learner
        if learner.spec.prior == cell.spec.prior or learner.state_dict():
            return self
        return self._replace(learner=factory.build_learner(type(learner), cell, as_dict(learner.options)))


def get_device_option(groups: OptionGroups) -> str:
    """Return `train.device`, for a command that does not train.

    Raises:
        UsageError: If any other `train` option is set.
    """
    for key in groups["train"]:
        if key != "device":
            raise UsageError(f"train.{key} has no effect here; of the train options, only train.device applies.")
    return str(groups["train"].get("device", "auto"))


def resolve_run(source: ModelSource, family: Any, groups: OptionGroups, code: CodePaths) -> Run | None:
    """Return the run that `source` refers to, with the learner options of `groups` applied.

    Args:
        source: A run, a run's directory, or a learner. A directory takes precedence over a learner of its name.
        family: The family that the command names, or `None`. If it is defined in a file of the run, that is trusted.
        groups: The user's options.
        code: Further Python files that the run is allowed to execute.

    Returns:
        The run, or `None` if `source` refers to a learner.

    Raises:
        UsageError: If the run cannot be loaded, or a learner option is invalid or has no effect.
    """
    if isinstance(source, Run):
        run = source.with_options(groups["learner"])
        refuse_unused_overrides(run.learner, run.mixture, groups["learner"], run.record.learner_options)
        return run
    if not isinstance(source, str | PathLike):
        return None
    is_learner_name = isinstance(source, str) and (
        source in registry.TARGETS["learner"] or registry.get_reference_file(source)
    )
    if is_learner_name and not Path(source, records.RECORD_FILE).is_file():
        return None
    return _load_run(Path(source), family, groups["learner"], code)


def _load_run(directory: Path, family: Any, learner_options: Mapping[str, Any], code: CodePaths) -> Run:
    """Load the run in `directory`, trusting `code` and those of the run's Python files that the command names."""
    if not directory.exists() and len(directory.parts) == 1:
        raise create_unknown_name_error("run directory or learner", str(directory), registry.TARGETS["learner"])
    if isinstance(family, Family | FunctionType | type):
        family = factory.get_family_name(factory.build_family(family))
    family_names = registry.split_mixture_name(family) if isinstance(family, str) else []
    # A file that the command names anyway is trusted, if it is exactly a file that the run needs.
    record = records.read_record(directory)
    stored_values = [*registry.split_mixture_name(record.family), *record.get_settings().values()]
    required_files = set(map(registry.get_reference_file, stored_values))
    named_files = filter(None, map(registry.get_reference_file, [*family_names, *learner_options.values()]))
    implicitly_trusted_files = [file.resolve() for file in named_files if file.resolve() in required_files]
    options = {f"learner.{key}": value for key, value in learner_options.items()}
    return records.load(directory, [*records.list_code_paths(code), *implicitly_trusted_files], options)


def resolve_candidates(
    source: ModelSource, family: Any, split: str, groups: OptionGroups, code: CodePaths, *, judges_samples: bool = False
) -> list[Candidate]:
    """Resolve the arguments of `evaluate` into one candidate per family.

    Args:
        source: A run, a run's directory, or a learner that needs no training.
        family: A family or mixture, or `None` for that of the run.
        split: The split to evaluate on.
        groups: The user's options.
        code: The Python files that a stored run is allowed to execute.
        judges_samples: Whether generated samples will be scored, without which `family.judge` has no effect.

    Raises:
        UsageError: If the learner cannot be evaluated on the family, or an option is invalid or has no effect.
    """
    run = resolve_run(source, family, groups, code)
    if run is not None:
        test_mixture = _resolve_test_mixture(run, family, groups["family"])
        candidates = [_prepare_trained_candidate(run, member, split) for member in test_mixture.members]
    elif family is None:
        raise UsageError("A learner needs a family to be evaluated on. Name one, as in --family sinusoid.")
    else:
        assert not isinstance(source, PathLike | Run)
        test_mixture = build_mixture(family, **groups["family"])
        candidates = [build_untrained_candidate(source, member, groups["learner"]) for member in test_mixture.members]
    family_usage = Usage(is_training=split == "train", judges_samples=judges_samples)
    _refuse_unused_options(candidates, run, split, groups, family_usage)
    return candidates


def _resolve_test_mixture(run: Run, family: Any, options: Mapping[str, Any]) -> Mixture:
    """Return the families on which `run` is evaluated, with the user's family `options` applied."""
    if family is None:
        return build_mixture(run.mixture, **options)
    # Data in memory need their arrays, such as `label`, to be built at all.
    array_options = {} if isinstance(family, str | PathLike | Family) else select_array_roles(options)
    mixture = transfer.inherit_column_roles(run.mixture, build_mixture(family, **array_options))
    mixture = transfer.resolve_moved_dataset(run.mixture, mixture)
    if isinstance(family, str | PathLike):  # Naming the run's own mixture, or a member of it, keeps its options.
        run_mixtures = [run.mixture, *map(Mixture.from_families, run.mixture.members)]
        mixture = next((run_mixture for run_mixture in run_mixtures if run_mixture.name == mixture.name), mixture)
    return build_mixture(mixture, **{key: value for key, value in options.items() if key not in array_options})


def _prepare_trained_candidate(run: Run, family: Family, split: str) -> Candidate:
    """Pair `run` with `family`, converted to the run's inputs, and add warnings about data that they share."""
    candidate = build_trained_candidate(run, transfer.prepare_test_family(run, family, split))
    return candidate._replace(notes=candidate.notes + list_overlap_warnings(run.mixture, candidate.family, split))


def _refuse_unused_options(
    candidates: list[Candidate], run: Run | None, split: str, groups: OptionGroups, family_usage: Usage
) -> None:
    """Refuse each option of `groups` that has no effect on the evaluation of any candidate."""
    mixture = Mixture.from_families(*(candidate.family for candidate in candidates))
    learners_by_family_id = {id(candidate.family): candidate.learner for candidate in candidates}

    def inspect_member(family: Family, option: dict[str, Any]) -> Diagnostics:
        sample_episode = partial(_sample_episode, family, split)
        usage = Usage(is_training=False, is_restored=run is not None, sample_episode=sample_episode)
        return factory.inspect_learner(learners_by_family_id[id(family)], option, usage)

    learner_options = groups["learner"]
    if run is not None:
        learner_options = select_changes(run.learner, run.mixture, learner_options, run.record.learner_options)
    diagnostics = inspect_mixture(mixture, groups["family"], family_usage)
    diagnostics |= prefix_diagnostics("learner", inspect_members(mixture, learner_options, inspect_member))
    refuse_unused_options(diagnostics)


def _sample_episode(family: Family, split: str) -> Episode | None:
    """Return the first episode of `split`, or `None` if the split is too small for the family's default size.

    That is not an error, because the evaluation may use other ways and shots.
    """
    with suppress(UsageError):
        return family.episodes(split, [0])
    return None


def build_untrained_candidate(
    source: AnyLearner | LearnerArgument, family: Family, options: Mapping[str, Any]
) -> Candidate:
    """Return the candidate for a learner that has no run.

    Args:
        source: A learner instance, which is used as it is, or a name or class of a learner that needs no training.
        family: The family to evaluate on.
        options: Learner options, without the prefix `learner.`.

    Raises:
        UsageError: If the learner needs training or fails its probe, or `options` accompany an instance.
    """
    if isinstance(source, Learner):
        if options:
            raise UsageError(
                f"learner.{next(iter(options))} cannot change a learner that is already built. Pass it to "
                "tasksuite.learner instead."
            )
        probe_learner(source, family)
        return Candidate(source, factory.resolve_learner(type(source)).label, family)
    resolved_learner = factory.resolve_learner(source)
    learner = factory.build_learner(resolved_learner, family, options)
    if not learner.ready:
        raise UsageError(
            f"{resolved_learner.label} has weights to learn. Train it first, and name the run's directory."
            f"{_suggest_fixed_backbone(learner)}"
        )
    probe_learner(learner, family)
    return Candidate(learner, resolved_learner.label, family, notes=_list_pretraining_notes(learner))


def _suggest_fixed_backbone(learner: AnyLearner) -> str:
    """Return a sentence that names a backbone with which `learner` needs no training, or "" if there is none."""
    input_space = learner.spec.inputs
    backbone_name = "ngrams" if isinstance(input_space, Text) else "identity"
    learner_class = type(learner)
    try:
        options = replace_options(learner_class.Options(), {"backbone": backbone_name}, "learner")
        if not learner_class(learner.spec, options).ready:
            return ""
    except UsageError:
        return ""
    has_pretrained_models = isinstance(input_space, Text) or is_image(input_space)
    alternative = " or a pretrained one, hf:NAME" if has_pretrained_models else ""
    return f" Or give it a backbone with nothing to learn: learner.backbone={backbone_name}{alternative}."


def _list_pretraining_notes(learner: AnyLearner) -> tuple[str, ...]:
    backbone = as_dict(learner.options).get("backbone")
    if not registry.is_pretrained_name(backbone):
        return ()
    return (f"{backbone} was pretrained on other data, which may hold these classes.",)


def build_trained_candidate(run: Run, family: Family) -> Candidate:
    """Return the candidate for `run` on a family that `prepare_test_family` has returned.

    Raises:
        UsageError: If the run's learner fails its probe.
    """
    record = run.record
    learner = models.get_learner(run.learner, family)
    probe_learner(learner, family)
    return Candidate(
        learner=learner,
        name=registry.get_display_name(record.learner),
        family=family,
        seed=record.train["seed"],
        trained_on=registry.get_display_name(record.family),
        has_partial_data=bool(record.caveats),
        notes=_list_run_notes(run) + _list_pretraining_notes(learner),
        stored_by="" if record.version == get_library_version() else record.version,
    )


def _list_run_notes(run: Run) -> tuple[str, ...]:
    record = run.record
    notes = [f"In training: {caveat}" for caveat in record.caveats]
    notes += run.warnings
    if not record.finished:
        progress = f"{record.step} of {record.train['steps']} steps"
        notes.append(f"This run is unfinished: {progress}. These are its weights of step {record.best_step}.")
    if record.family_version != run.mixture.version:
        notes.append(f"It was trained on version {record.family_version} of its family, now {run.mixture.version}.")
    current_options = serialize_options(models.get_learner_options(run.learner, run.mixture))
    changed_options = [
        f"{key}={current_options[key]}"
        for key, stored_value in record.learner_options.items()
        if current_options[key] != stored_value and not registry.get_reference_file(stored_value)
    ]
    if changed_options:
        notes.append(f"{CHANGED_OPTIONS_PREFIX} {', '.join(changed_options)}")
    return tuple(notes)
