"""Reconstruction of a stored run's families, executing only the Python files that the user trusts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tasksuite.core import registry
from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.data_source import IN_MEMORY
from tasksuite.families.user_data.family import UserDataFamily
from tasksuite.families.user_data.metadata import DatasetMetadata
from tasksuite.options import as_dict
from tasksuite.protocol import Family
from tasksuite.runs import factory, migrations
from tasksuite.runs.mixture import Mixture, build_mixture, select_member_options
from tasksuite.wrappers.chain import accepts_option


def resolve_trusted_reference(value: Any, trusted_files: Sequence[Path]) -> Any:
    """Redirect a stored `file.py:name` reference to the trusted file of that name, which may have moved.

    Args:
        value: A stored name or option. Any value that is not such a reference is returned unchanged.
        trusted_files: The Python files that the user allows the run to execute.

    Raises:
        UsageError: If the file is not trusted, and there is not exactly one trusted file with its name.
    """
    stored_file = registry.get_reference_file(value)
    if stored_file is None:
        return value
    matching_files = {file.resolve() for file in trusted_files if file.name == stored_file.name}
    if stored_file in matching_files:
        return value
    if len(matching_files) != 1:
        raise UsageError(f"This run needs the code in {stored_file}. If you trust it, add: --code {stored_file}")
    attribute_name = value.rpartition(":")[2]
    return f"{matching_files.pop()}:{attribute_name}"


def restore_mixture(
    name: str,
    stored_options: Mapping[str, Any],
    dataset_metadata: Mapping[str, DatasetMetadata],
    trusted_files: Sequence[Path],
) -> Mixture:
    """Rebuild the training families of a stored run. The user's data are not read, and may be absent.

    Args:
        name: The stored name of the family or mixture.
        stored_options: The stored family options.
        dataset_metadata: The stored splits and preprocessing of the user's data sets, by family name.
        trusted_files: The Python files that the user allows the run to execute.

    Raises:
        UsageError: If a family or an option needs a file that is not trusted.
    """
    options = {key: resolve_trusted_reference(value, trusted_files) for key, value in stored_options.items()}
    # The path of a data set may itself contain a `+`.
    member_names = [name] if name in dataset_metadata else registry.split_mixture_name(name)
    trusted_names = [resolve_trusted_reference(member_name, trusted_files) for member_name in member_names]
    members = [
        _restore_user_data(member_name, options, dataset_metadata[member_name])
        if member_name in dataset_metadata
        else trusted_name
        for member_name, trusted_name in zip(member_names, trusted_names, strict=True)
    ]
    # A single family is built together with its options, because its defaults alone need not be valid.
    source = Mixture.from_families(*map(factory.build_family, members)) if len(members) > 1 else members[0]
    mixture = build_mixture(source, **options)
    complete_options = _get_format_1_defaults(mixture) | options
    return mixture if complete_options == options else build_mixture(source, **complete_options)


def _restore_user_data(name: str, options: Mapping[str, Any], metadata: DatasetMetadata) -> Family:
    """Rebuild a user's data set from its stored `options` and `metadata`, without reading its files."""
    family = UserDataFamily(path="" if name == IN_MEMORY else name)
    member_options = select_member_options(options, registry.get_display_name(name))
    data_option_names = as_dict(family)
    data_options = {key: value for key, value in member_options.items() if key in data_option_names}
    return family.with_options(data_options).with_metadata(metadata)


def _get_format_1_defaults(mixture: Mixture) -> dict[str, Any]:
    """Return the `adapter_version` that format 1 implied for each Gymnasium function family in `mixture`.

    `migrations` cannot add it, because only a family's code shows whether it is such a family.
    """
    default = {"adapter_version": migrations.ADDED_OPTIONS["adapter_version"]}
    return mixture.merge_member_options(
        [default if accepts_option(family, "adapter_version") else {} for family in mixture.members]
    )
