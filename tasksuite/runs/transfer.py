"""Preparation of a family for evaluating a run that may have been trained on another."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from gymnasium.spaces import Box

from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.capabilities import HasExamples, HasMetadata
from tasksuite.families.user_data.family import get_input_metadata
from tasksuite.families.user_data.image_preprocessor import ImagePreprocessor
from tasksuite.families.user_data.metadata import DatasetMetadata
from tasksuite.families.user_data.preprocessors import complete_preprocessor
from tasksuite.families.user_data.schemas import apply_table_schema
from tasksuite.options import as_dict, list_non_default_options
from tasksuite.protocol import Family, Spec, get_base_family, get_capability, is_wrapped
from tasksuite.runs.factory import get_spaces
from tasksuite.runs.leakage import get_class_names, validate_no_leakage
from tasksuite.runs.mixture import Mixture, build_mixture, convert_images
from tasksuite.runs.records import Run
from tasksuite.sampling.pool_family import PoolBacked
from tasksuite.spaces import describe_space
from tasksuite.wrappers.chain import get_wrapper_options, replace_base_family
from tasksuite.wrappers.descriptions import validate_attribute_order

_SPLIT_OPTIONS = ("partition", "val", "test", "fold", "folds")
_IMAGE_OPTIONS = ("image_size", "fit")
_INPUT_ROLES = ("ignore", "categorical", "tab")  # The run's preprocessor already records their effect.


def _get_unwrapped_dataset(mixture: Mixture) -> HasExamples | None:
    """Return the only member of `mixture` if it is a user's data set without wrappers."""
    family = mixture.members[0]
    return None if mixture.is_mixed or is_wrapped(family) else get_capability(family, HasExamples)


def inherit_column_roles(training_mixture: Mixture, test_mixture: Mixture) -> Mixture:
    """Apply the run's column roles, such as `label` and `task`, to a test table for which the user set none.

    The roles come from the first training table that has any.

    Any other `test_mixture` is returned unchanged.
    """
    table = _get_unwrapped_dataset(test_mixture)
    if table is None or not table.is_tabular or set(list_non_default_options(table.column_roles)) - {"trusted"}:
        return test_mixture
    for family in training_mixture.members:
        dataset = get_capability(family, HasExamples)
        if dataset is not None and dataset.role_columns:
            roles = {role: columns for role, columns in dataset.role_columns.items() if role not in _INPUT_ROLES}
            return Mixture.from_families(test_mixture.members[0].with_options(roles | table.role_columns))
    return test_mixture


def resolve_moved_dataset(training_mixture: Mixture, test_mixture: Mixture) -> Mixture:
    """Return the run's own family at the path of `test_mixture`, if the run's data have moved there.

    The data count as moved if their old path is absent and the new one has all of their classes. Otherwise
    `test_mixture` is returned unchanged.
    """
    training_dataset = None if training_mixture.is_mixed else get_capability(training_mixture.members[0], HasMetadata)
    test_dataset = _get_unwrapped_dataset(test_mixture)
    if training_dataset is None or test_dataset is None or not (training_dataset.path and test_dataset.path):
        return test_mixture
    if Path(training_dataset.path).exists():
        return test_mixture
    with suppress(UsageError):
        training_names = get_class_names(cast(PoolBacked, training_dataset), "all")
        if training_names <= get_class_names(cast(PoolBacked, test_dataset), "all"):
            return build_mixture(training_mixture, path=test_dataset.path)
    return test_mixture


def prepare_test_family(run: Run, family: Family, split: str, keep_splits: bool = True) -> Family:
    """Convert a family's inputs to those of a run, and check that the run can be evaluated on it.

    Args:
        run: The run to evaluate.
        family: The family to evaluate on.
        split: The split to evaluate on.
        keep_splits: Whether a class or task of a user's data set stays in the split that it had in training.

    Returns:
        `family` with the run's preprocessing and image shape.

    Raises:
        UsageError: If the family has other spaces than the run, or `split` overlaps the run's training data.
    """
    training_families = run.mixture.members
    dataset = get_capability(family, HasExamples)
    if dataset is not None and not any(_is_same_dataset(member, family) for member in training_families):
        base = _apply_run_preprocessing(training_families, dataset, keep_splits)
        family = replace_base_family(family, cast(Family, base))
    family = convert_images(family, [member.spec for member in training_families])
    _validate_spaces(run.mixture, family.spec)
    for member in training_families:
        if is_wrapped(member) and is_wrapped(family):
            validate_attribute_order(get_wrapper_options(family).descriptions, get_wrapper_options(member).descriptions)
    validate_no_leakage((run.mixture, *run.earlier), family, split)
    return family


def _is_same_dataset(training_family: Family, test_family: Family) -> bool:
    # Equal options do not suffice: a newly built family has fitted its scaling to the data as they are now.
    return training_family == test_family and get_input_metadata(training_family) == get_input_metadata(test_family)


def _describe_spaces(spec: Spec) -> str:
    return f"{describe_space(spec.inputs)} to {describe_space(spec.targets)} from {spec.feedback}"


def _has_only_other_bounds(training_spec: Spec, test_spec: Spec) -> bool:
    """Return whether two environments differ only in the bounds of their observations."""
    inputs = training_spec.inputs
    if test_spec.feedback != "rewards" or not isinstance(inputs, Box):
        return False
    has_same_format = inputs.shape == test_spec.inputs.shape and inputs.dtype == test_spec.inputs.dtype
    return has_same_format and get_spaces(training_spec) == get_spaces(replace(test_spec, inputs=inputs))


def _validate_spaces(training_mixture: Mixture, test_spec: Spec) -> None:
    """Raise a UsageError unless a model trained on `training_mixture` accepts the spaces of `test_spec`."""
    training_specs = [member.spec for member in training_mixture.members]
    if get_spaces(test_spec) in map(get_spaces, training_specs):
        return
    # A single learner keeps its own observation scaling. With several, the spaces must select one of them.
    if not training_mixture.is_mixed and _has_only_other_bounds(training_specs[0], test_spec):
        return
    training_spaces = ", and ".join(dict.fromkeys(map(_describe_spaces, training_specs)))
    raise UsageError(
        f"This run maps {training_spaces}, but that family maps {_describe_spaces(test_spec)}. Train a run on it, or "
        "evaluate on a family with the run's input and target spaces."
    )


def _get_path(family: Family) -> Any:
    """Return the path of the user's data set that `family` reads, or None if it has no `path` option."""
    return getattr(get_base_family(family), "path", None)


def _apply_run_preprocessing(
    training_families: Sequence[Family], dataset: HasExamples, keep_splits: bool
) -> HasExamples:
    """Return `dataset` with the preprocessing of the first training family that has such inputs and targets.

    A family at the same path is tried first. If none matches, `dataset` is returned unchanged.
    """
    for family in sorted(training_families, key=lambda family: _get_path(family) != dataset.path):
        if _can_preprocess(family, dataset, is_only_family=len(training_families) == 1):
            return dataset.extend_metadata(_transfer_metadata(family, dataset, keep_splits))
    return dataset


def _can_preprocess(training_family: Family, dataset: HasExamples, is_only_family: bool) -> bool:
    """Return whether the preprocessing of `training_family` accepts the inputs and the target count of `dataset`."""
    metadata = get_input_metadata(training_family)
    is_user_data = get_capability(training_family, HasMetadata) is not None
    if not (is_user_data or isinstance(metadata.inputs, ImagePreprocessor)):
        return False
    accepted_kinds: tuple[str, ...] = (metadata.inputs.kind,)
    if metadata.inputs.kind == "pictures":
        accepted_kinds = ("files", "arrays")
    elif is_only_family and metadata.inputs.kind in ("arrays", "columns"):
        # The run's preprocessor converts or refuses the other kind. Refitting would rescale the inputs.
        accepted_kinds = ("arrays", "columns")
    return dataset.examples.kind in accepted_kinds and dataset.examples.target_count == len(metadata.scaling or ())


def _has_conflicting_option(training_family: Family, dataset: HasExamples, names: Sequence[str]) -> bool:
    """Return whether the user set one of the options `names` of `dataset` to another value than the run had."""
    base = get_base_family(training_family)
    values = as_dict(dataset.preprocessing_options)
    user_names = list_non_default_options(dataset.preprocessing_options)
    return any(values[name] != getattr(base, name, None) for name in names if name in user_names)


def _transfer_metadata(training_family: Family, dataset: HasExamples, keep_splits: bool) -> DatasetMetadata:
    """Return the preprocessing, target scaling, splits and table schema that `dataset` takes from a training family.

    Image or split options that the user set to other values take precedence.
    """
    metadata = get_input_metadata(training_family)
    # Another directory may define its own splits by its subdirectories.
    has_own_splits = dataset.examples.splits and _get_path(training_family) != dataset.path
    overrides_splits = has_own_splits or _has_conflicting_option(training_family, dataset, _SPLIT_OPTIONS)
    overrides_images = _has_conflicting_option(training_family, dataset, _IMAGE_OPTIONS)
    preprocessor = dataset.metadata.inputs if overrides_images else metadata.inputs
    examples = apply_table_schema(dataset.examples, metadata.table_schema, preprocessor)
    return DatasetMetadata(
        inputs=complete_preprocessor(preprocessor, examples, examples.find_complete_rows()[0]),
        scaling=metadata.scaling,
        splits=metadata.splits if keep_splits and not overrides_splits else {},
        table_schema=metadata.table_schema,
    )
