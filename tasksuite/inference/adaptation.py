"""`adapt` and `predict`: create a predictor from a run, an untrained learner or a saved predictor, and a support."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

from tasksuite.core import registry
from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import Usage, refuse_unused_options
from tasksuite.families.user_data.capabilities import HasExamples
from tasksuite.families.user_data.data_source import IN_MEMORY
from tasksuite.families.user_data.examples import ColumnRoles
from tasksuite.families.user_data.family import UserDataFamily
from tasksuite.families.user_data.image_preprocessor import ImagePreprocessor
from tasksuite.families.user_data.metadata import DatasetMetadata
from tasksuite.families.user_data.preprocessing_options import PreprocessingOptions
from tasksuite.inference.answers import Answers
from tasksuite.inference.input_reading import override_roles, read_support
from tasksuite.inference.predictor import Predictor, load_predictor
from tasksuite.inference.predictor_file import read_predictor_file
from tasksuite.options import group_options, replace_options
from tasksuite.protocol import Family, Learner, ReadsFiles, Spec, get_capability
from tasksuite.readers.paths import contains_karel_records, validate_path_exists
from tasksuite.runs import candidates, factory, provenance
from tasksuite.runs.candidates import ModelSource
from tasksuite.runs.factory import LearnerArgument
from tasksuite.runs.mixture import Mixture
from tasksuite.runs.records import CodePaths, Record, Run, serialize_options
from tasksuite.runs.unused_options import inspect_model
from tasksuite.spaces import Choice, is_generative, values
from tasksuite.wrappers.chain import get_family_options
from tasksuite.wrappers.options import WrapperOptions

type ClassDescriptions = str | PathLike[str] | Iterable[str] | None
type OptionGroups = dict[str, dict[str, Any]]

_PREPROCESSING_OPTIONS = ("image_size", "fit", "vocabulary")
_SAMPLING_OPTIONS = (
    "ways",
    "shots",
    "queries",
    "sampler",
    "concentration",
    "draw",
    "train_tasks",
    "val",
    "test",
    "fold",
    "folds",
    "partition",
)
_GRID_FAMILY = "karel"  # It reads grids for an untrained learner, and provides the programming language.
_DEFAULT_IMAGE_SIZE = 32
_PRETRAINED_IMAGE_SIZE = 224


def adapt(
    subject: ModelSource,
    support: Any = None,
    *,
    unlabelled: Any = None,
    classes: ClassDescriptions = None,
    family: Any = None,
    options: Mapping[str, Any] | None = None,
    code: CodePaths = (),
) -> Predictor:
    """Adapt a trained run, or a learner that needs no training, to labelled examples.

    Args:
        subject: A run or its directory, a learner's name or class, or a saved predictor's file. A saved predictor is
            loaded and given `support` in addition to its examples; the file is not modified.
        support: A directory of class directories, a table, a data frame, a pair `(x, y)`, a `Dataset`, or a dict from
            each class to a list of its examples. A family that defines `read` takes its own file layout instead.
        unlabelled: Examples without labels, in any form that `Predictor.predict` accepts.
        classes: Class names or a table of class descriptions, for a run that needs no examples of them.
        family: For an untrained learner, the family whose `read` method reads the support and the queries.
        options: `learner.KEY`, `train.device`, and the `family.KEY` options that assign column roles. The roles
            default to the run's.
        code: The Python files that loading the run or predictor may execute.

    Returns:
        The adapted predictor.

    Raises:
        UsageError: If an input cannot be read or does not suit the learner, or an option has no effect.
    """
    _validate_path(unlabelled)
    has_examples = support is not None or classes is not None
    predictor = _create_predictor(subject, support, has_examples, family, group_options(options), code)
    if classes is not None:
        predictor.describe(classes)
    return predictor if unlabelled is None else predictor.add_unlabelled(unlabelled)


def predict(
    subject: ModelSource,
    support: Any,
    query: Any,
    *,
    unlabelled: Any = None,
    classes: ClassDescriptions = None,
    family: Any = None,
    options: Mapping[str, Any] | None = None,
    code: CodePaths = (),
) -> Answers:
    """Adapt to `support` and answer `query` in one call, as `adapt(...).predict(query)` does.

    Args:
        subject: A run or its directory, a learner's name or class, or a saved predictor's file.
        support: The labelled examples, as for `adapt`. It may be None with a saved predictor or with `classes`.
        query: A directory, an image, a table, a data frame, an array, or a list of paths, images or texts.
        unlabelled: As for `adapt`.
        classes: As for `adapt`.
        family: As for `adapt`.
        options: As for `adapt`.
        code: As for `adapt`.

    Returns:
        One answer for each query, in order.

    Raises:
        UsageError: If an input cannot be read or does not suit the learner, or an option has no effect.
        DivergedError: If a prediction is not finite.
    """
    _validate_path(query)
    predictor = adapt(
        subject, support, unlabelled=unlabelled, classes=classes, family=family, options=options, code=code
    )
    return predictor.predict(query)


def create_image_predictor(subject: ModelSource, options: Mapping[str, Any] | None, code: CodePaths) -> Predictor:
    """Create a single-task image classifier. It has no examples, unless `subject` is a saved predictor.

    The arguments are those of `adapt`.

    Raises:
        UsageError: If `subject` does not classify images for one task, or an option has no effect.
    """
    _validate_subject_exists(subject, has_examples=True)
    if isinstance(subject, str | PathLike) and Path(subject).is_file():
        predictor = adapt(subject, options=options, code=code)
    else:
        groups = group_options(options)
        run = candidates.resolve_run(subject, None, groups, code)
        if run is None:
            predictor = _create_untrained_image_predictor(subject, groups)
        else:
            predictor = _create_trained_image_predictor(run, groups)
    if not predictor.is_single_task_image_classifier:
        raise UsageError(
            f"{subject} does not classify images for one task. Train a run on omniglot, or on your images."
        )
    return predictor


def _create_trained_image_predictor(run: Run, groups: OptionGroups) -> Predictor:
    """Return a predictor for the run's first family that classifies images, or else for its first family."""
    device = candidates.get_device_option(groups)
    if groups["family"]:
        raise UsageError(
            f"family.{min(groups['family'])} has no effect on a run, which reads images as it did in training."
        )
    predictors = (Predictor(run, member, ColumnRoles(), device) for member in run.mixture.families)
    return max(predictors, key=lambda predictor: predictor.is_single_task_image_classifier)


def _create_untrained_image_predictor(learner: Any, groups: OptionGroups) -> Predictor:
    device = candidates.get_device_option(groups)
    _reject_sampling_options(groups["family"])
    if "vocabulary" in groups["family"]:
        raise UsageError("family.vocabulary has no effect: the inputs are images, and not tokens.")
    preprocessing = replace_options(PreprocessingOptions(), groups["family"], "family")
    is_pretrained = registry.is_pretrained_name(groups["learner"].get("backbone"))
    size = preprocessing.image_size or (_PRETRAINED_IMAGE_SIZE if is_pretrained else _DEFAULT_IMAGE_SIZE)
    metadata = DatasetMetadata(inputs=ImagePreprocessor(shape=(3, size, size), fit=preprocessing.fit))
    return Predictor(_create_in_memory_run(learner, metadata, groups["learner"]), IN_MEMORY, ColumnRoles(), device)


def _validate_path(source: Any) -> None:
    """Report a missing file or directory before any slow work begins."""
    if isinstance(source, str | PathLike):
        validate_path_exists(Path(source).expanduser())


def _validate_subject_exists(subject: ModelSource, has_examples: bool) -> None:
    """Raise a UsageError if `subject` can only be the path of a predictor, and that path does not exist."""
    if not isinstance(subject, str | PathLike) or Path(subject).exists():
        return
    if isinstance(subject, str) and (subject in registry.TARGETS["learner"] or registry.get_reference_file(subject)):
        return
    if Path(subject).suffix == ".safetensors" or not has_examples:
        read_predictor_file(Path(subject))


def _reject_sampling_options(family_options: Mapping[str, Any]) -> None:
    for key in (*_SAMPLING_OPTIONS, *(field.name for field in fields(WrapperOptions))):
        if key in family_options:
            raise UsageError(f"family.{key} has no effect: a predictor samples no episodes.")


def _create_predictor(
    subject: ModelSource, support: Any, has_examples: bool, layout_family: Any, groups: OptionGroups, code: CodePaths
) -> Predictor:
    device = candidates.get_device_option(groups)
    if layout_family is not None and (isinstance(subject, Run) or Path(str(subject)).exists()):
        raise UsageError(
            "A run or a predictor reads its own family's layout, so leave out the family. The argument `family` "
            "selects the file layout only for an untrained learner."
        )
    if isinstance(subject, str | PathLike) and Path(subject).is_file():
        return _extend_saved_predictor(subject, support, groups, code, device)
    _validate_subject_exists(subject, has_examples)
    run = candidates.resolve_run(subject, None, groups, code) if has_examples else None
    if run is not None:
        return _adapt_run(run, support, groups["family"], device)
    if support is None:
        raise UsageError(
            "Give the examples to learn from, as in --support DIRECTORY, or a run of zero-shot and --classes."
        )
    if isinstance(subject, Learner | PathLike | Run):
        raise UsageError("A predictor builds its own learner, so give it a run, a name or a class.")
    if layout_family is None and _needs_grid_layout(subject, support):
        layout_family = _GRID_FAMILY
    if layout_family is None:
        return _adapt_untrained_learner(subject, support, groups, device)
    return _adapt_untrained_learner_with_layout(subject, support, layout_family, groups, device)


def _extend_saved_predictor(
    path: str | PathLike[str], support: Any, groups: OptionGroups, code: CodePaths, device: str
) -> Predictor:
    options = {f"learner.{key}": value for key, value in groups["learner"].items()} | {"train.device": device}
    predictor = load_predictor(path, code, options)
    if support is not None:
        return predictor.add(support, **groups["family"])
    if groups["family"]:
        raise UsageError(
            f"family.{min(groups['family'])} has no effect on a saved predictor, unless you add a support."
        )
    return predictor


def _adapt_run(run: Run, support: Any, role_options: Mapping[str, Any], device: str) -> Predictor:
    """Adapt the first member of the run's mixture that accepts `support`. If none does, raise the first one's error."""
    errors = []
    for member, family in run.mixture.families.items():
        if family.spec.feedback == "labels":
            try:
                return _adapt_member(run, member, support, role_options, device)
            except UsageError as error:
                errors.append(error)
    raise errors[0] if errors else UsageError("This run learns from rewards, so it takes no labelled support.")


def _adapt_member(run: Run, member: str, support: Any, role_options: Mapping[str, Any], device: str) -> Predictor:
    family = run.mixture.families[member]
    roles = ColumnRoles()
    if get_capability(family, ReadsFiles) is None:
        if is_generative(family.spec.inputs, family.spec.feedback):
            raise UsageError("This run generates new examples, and answers no queries. Use `tasksuite generate`.")
        dataset = get_capability(family, HasExamples)
        run_columns = {} if dataset is None else dataset.role_columns
        roles = override_roles(roles, {**run_columns, **role_options})
    predictor = Predictor(run, member, roles, device)
    if support is not None:
        return predictor.add(support, **role_options)
    if role_options:
        raise UsageError(f"family.{min(role_options)} has no effect without a support.")
    return predictor


def _needs_grid_layout(learner: LearnerArgument, support: Any) -> bool:
    """Return whether `support` holds Karel records, or `learner` accepts grids but not plain classification."""
    find_objection = factory.resolve_learner_class(learner).objection
    if contains_karel_records(support):
        return True
    return bool(find_objection(Spec(values(), Choice()))) and not find_objection(factory.family(_GRID_FAMILY).spec)


def _adapt_untrained_learner(learner: LearnerArgument, support: Any, groups: OptionGroups, device: str) -> Predictor:
    """Fit the preprocessing to `support`, and build the learner for the resulting spaces."""
    role_options = dict(groups["family"])
    preprocessing_options = {key: role_options.pop(key) for key in _PREPROCESSING_OPTIONS if key in role_options}
    preprocessing = replace_options(PreprocessingOptions(), preprocessing_options, "family")
    roles = override_roles(ColumnRoles(), role_options)
    examples = read_support(support, roles, role_options, None)
    rows, _ = examples.find_complete_rows()
    run = _create_in_memory_run(learner, DatasetMetadata.fit(examples, rows, preprocessing), groups["learner"])
    return Predictor(run, IN_MEMORY, roles, device).add_examples(examples)


def _adapt_untrained_learner_with_layout(
    learner: LearnerArgument, support: Any, layout_family: Any, groups: OptionGroups, device: str
) -> Predictor:
    """Read `support` with the `read` method of `layout_family`, and build the learner for that family's spaces."""
    _reject_sampling_options(groups["family"])
    family = factory.family(layout_family, **groups["family"])
    if get_capability(family, ReadsFiles) is None:
        raise UsageError(f"{layout_family} has no layout of its own, so leave out the family.")
    examples = read_support(support, ColumnRoles(), {}, family)
    run = _create_untrained_run(
        learner,
        family,
        groups["learner"],
        family_name=registry.make_absolute(factory.get_family_name(family)),
        family_options=serialize_options(get_family_options(family)),
        metadata_by_name={},
    )
    (member,) = run.mixture.families
    return Predictor(run, member, ColumnRoles(), device).add_examples(examples)


def _create_in_memory_run(learner: Any, metadata: DatasetMetadata, learner_options: Mapping[str, Any]) -> Run:
    """Create an untrained run whose family has the spaces and preprocessing in `metadata`, but holds no examples."""
    family = UserDataFamily(stored_metadata=metadata)
    return _create_untrained_run(
        learner,
        family,
        learner_options,
        family_name=IN_MEMORY,
        family_options={},
        metadata_by_name={IN_MEMORY: family.metadata},
    )


def _create_untrained_run(
    learner: Any,
    family: Family,
    learner_options: Mapping[str, Any],
    *,
    family_name: str,
    family_options: dict[str, Any],
    metadata_by_name: dict[str, DatasetMetadata],
) -> Run:
    """Create a run of zero steps, so that a predictor without a trained run is saved and loaded like any other."""
    mixture = Mixture.from_families(family)
    model = candidates.build_untrained_candidate(learner, family, learner_options).learner
    refuse_unused_options(inspect_model(model, mixture, learner_options, Usage(is_training=False)))
    record = Record(
        family=family_name,
        family_version=family.version,
        family_options=family_options,
        facts=metadata_by_name,
        learner=registry.make_absolute(factory.get_learner_name(learner)),
        learner_options={},
        code=provenance.sign_components(mixture, model),
        train={"steps": 0, "seed": 0},
    )
    return Run(mixture, model, record, [])
