"""Reads a user's examples from a path or a Python object, and caches the result."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.examples import ColumnRoles, Examples, reject_roles
from tasksuite.options import list_non_default_options
from tasksuite.readers.image_directory import index_image_directory
from tasksuite.readers.image_files import ImageFile, create_file_entry, is_image_name, list_files
from tasksuite.readers.paths import contains_karel_records, validate_path_exists
from tasksuite.readers.table_formats import WORKBOOK_SUFFIXES, is_table_path

IN_MEMORY = "in-memory"  # The name of a family that has no path.
ARRAY_ROLES = ("label", "task", "target", "group", "time")


def _is_column_reference(role: str, value: Any) -> bool:
    """Return whether the option `role`, such as `label`, is unset or names columns, instead of holding values."""
    if role == "target" and isinstance(value, list | tuple):
        return all(isinstance(name, str) for name in value)
    return value is None or isinstance(value, str)


def select_array_roles(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the roles in `options` that hold one value for each example, instead of naming columns."""
    return {role: options[role] for role in ARRAY_ROLES if not _is_column_reference(role, options.get(role))}


def read_examples(source: Any, role_values: Mapping[str, Any], roles: ColumnRoles, answer_role: str | None) -> Examples:
    """Read the examples at a path or in a Python object.

    Args:
        source: The path of a table or of images, or data in memory.
        role_values: The roles that hold one value for each example. They require data in memory.
        roles: The roles that name columns.
        answer_role: The role of a pair's second element: `label`, `target`, or `either` to decide by its dtype.
            None for queries, whose images need no class directories.

    Raises:
        UsageError: If the source is missing or unreadable, or a role does not apply to it.
    """
    if not isinstance(source, str | PathLike):
        from tasksuite.families.user_data.in_memory import read_examples_from_object  # It imports pandas.

        return read_examples_from_object(source, role_values, roles, answer_role)
    if role_values:
        raise UsageError(
            f"With a path, family.{min(role_values)} is the name of a column. An array of per-example values applies "
            "only to data in memory."
        )
    path = Path(source).expanduser()
    validate_path_exists(path)
    is_image = is_image_name(path.name) and path.is_file()
    if is_table_path(path) and not is_image:
        return _read_table_examples(path, roles)
    if answer_role is None:
        return _list_unlabelled_images(path, [create_file_entry(path)] if is_image else list_files(path))
    if is_image:
        raise UsageError(f"{path} is one image, with no class. Give a directory or zip of class directories.")
    return _list_labelled_images(path, roles)


def _read_table_examples(path: Path, roles: ColumnRoles) -> Examples:
    # These import pandas, which images do not need.
    from tasksuite.families.user_data.tables import create_table_examples, list_required_columns
    from tasksuite.readers.table_reader import read_table

    reject_roles(roles, ["class_depth"], "a directory or zip of images")
    if path.suffix.lower() not in WORKBOOK_SUFFIXES:
        reject_roles(roles, ["tab"], "a workbook")
    return create_table_examples(read_table(path, roles.tab, list_required_columns(roles)), roles, path.parent)


def _list_labelled_images(path: Path, roles: ColumnRoles) -> Examples:
    for role in list_non_default_options(roles):
        if role != "class_depth" and roles.is_explicit(role):
            raise UsageError(f"family.{role} is for a table, but {path} is a directory of images. Leave it out.")
    files_by_class, splits, warnings = index_image_directory(path, roles.class_depth)
    files = [file for class_files in files_by_class.values() for file in class_files]
    labels = np.array([name for name, class_files in files_by_class.items() for _ in class_files], dtype=object)
    return Examples(
        str(path), "files", files, lambda row: str(files[row]), labels=labels, splits=splits, warnings=warnings
    )


def _list_unlabelled_images(path: Path, files: list[ImageFile]) -> Examples:
    images = [file for file in files if is_image_name(file.name)]
    if not images:
        raise UsageError(f"There are no images in {path}.")
    examples = Examples(str(path), "files", images, lambda row: str(images[row]))
    skipped = [file for file in files if not is_image_name(file.name)]
    if skipped:
        examples.warnings.append(f"Skipped {len(skipped):,} files that are not readable images, such as {skipped[0]}.")
    return examples


class DataSource:
    """The data in memory, if any, and a cache of what was read. A family shares it with the copies made from it.

    Sources without data in memory compare equal. Pickling drops the cache, and a new source reads the files again.

    Args:
        content: The data in memory, or None for data at a path.
        role_values: The roles that hold one value for each example.
    """

    def __init__(self, content: Any = None, role_values: Mapping[str, Any] | None = None) -> None:
        self.content = content
        self.role_values = dict(role_values or {})
        self.collection_cache: dict[object, Any] = {}
        self._examples_cache: dict[object, Examples] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the data and the per-example role arrays, without the caches."""
        return DataSource, (self.content, self.role_values)

    def __eq__(self, other: object) -> bool:
        """Compare data in memory by identity. All sources without such data, which read from a path, are equal."""
        return self is other or (isinstance(other, DataSource) and self.content is None and other.content is None)

    def __hash__(self) -> int:
        return id(self.content)

    def get_examples(self, path: str, roles: ColumnRoles, partition: str | None) -> Examples:
        """Return the examples at `path`, or those in memory if it is "". The column `partition` is not an input."""
        key = path, roles, partition
        if key not in self._examples_cache:
            self._examples_cache[key] = self._read_examples(path, roles, partition)
        return self._examples_cache[key]

    def _read_examples(self, path: str, roles: ColumnRoles, partition: str | None) -> Examples:
        if not path and self.content is None:
            raise UsageError("This run's data were in memory. Give them again: evaluate(run, family).")
        source = path or self.content
        if contains_karel_records(source):
            raise UsageError(
                "These are Karel's records. The data have the format of the published Karel data set, and are not a "
                "table. Name the family karel, with family.programs=FILE."
            )
        # The options hold only placeholders for the roles in `role_values`.
        column_roles = replace(roles, **{role: getattr(ColumnRoles(), role) for role in self.role_values})
        examples = read_examples(source, self.role_values, column_roles, "either" if roles.task else "label")
        split_column = examples.table.find_column(partition) if examples.table is not None and partition else None
        return replace(examples, columns=tuple(column for column in examples.columns if column != split_column))
