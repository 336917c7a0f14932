"""Examples from a table, whose columns have been given roles."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.examples import ColumnRoles, Examples, InheritedRoles
from tasksuite.options import as_dict
from tasksuite.readers import column_parser
from tasksuite.readers.image_files import ImageFile, compute_file_signature
from tasksuite.readers.name_matching import unify_spellings
from tasksuite.readers.name_parser import factorize_names, find_missing_names
from tasksuite.readers.table import Table
from tasksuite.readers.table_schema import NameFormat

_NON_COLUMN_ROLES = ("tab", "class_depth", "trusted")


def _group_names_by_role(roles: ColumnRoles) -> dict[str, tuple[str, ...]]:
    assigned = {role: names for role, names in as_dict(roles).items() if names and role not in _NON_COLUMN_ROLES}
    return {role: (names,) if isinstance(names, str) else names for role, names in assigned.items()}


def list_required_columns(roles: ColumnRoles) -> list[str]:
    """Return the names of the columns that a table must have under `roles`."""
    names_by_role = _group_names_by_role(roles)
    columns = [name for role, names in names_by_role.items() if role not in roles.optional_roles for name in names]
    return [*columns, *roles.input_columns] if isinstance(roles, InheritedRoles) else columns


def _resolve_columns(table: Table, names: tuple[str, ...], is_optional: bool) -> tuple[str, ...]:
    """Return the columns of `table` that `names` refer to. An absent one is skipped if `is_optional`, else an error."""
    if len(names) > 1:
        joined_column = table.find_column(", ".join(names)) or table.find_column(",".join(names))
        if joined_column:
            return (joined_column,)  # The comma was part of one name.
    columns = map(table.find_column if is_optional else table.resolve_column, names)
    return tuple(column for column in columns if column)


def _resolve_roles(table: Table, roles: ColumnRoles) -> dict[str, tuple[str, ...]]:
    """Return the columns of `table` that each role option, such as `label`, names. Conflicting roles are errors."""
    role_columns = {}
    for role, names in _group_names_by_role(roles).items():
        columns = _resolve_columns(table, names, role in roles.optional_roles)
        if columns:
            role_columns[role] = columns
    if "label" in role_columns and "target" in role_columns:
        raise UsageError("family.label is for classes and family.target for values. Give one of them.")
    if "text" in role_columns and "file" in role_columns:
        raise UsageError("The inputs are either family.text or family.file. Give one of them.")
    for column in (*role_columns.get("label", ()), *role_columns.get("target", ())):
        for role in ("text", "file", "task"):
            if column in role_columns.get(role, ()):
                raise UsageError(f"{column!r} is the label or target column, so it cannot be family.{role} too.")
    return role_columns


def create_table_examples(
    table: Table, roles: ColumnRoles, base_directory: Path, explicit_formats: dict[str, NameFormat] | None = None
) -> Examples:
    """Assign `roles` to the columns of `table`. Numbers and dates are parsed later, when a schema may be known.

    Args:
        table: The unparsed columns.
        roles: The names of the columns that are not inputs.
        base_directory: The directory from which the paths in `roles.file` start.
        explicit_formats: The format of each column of names that the caller supplied as Python values.

    Raises:
        UsageError: A column is absent, two roles conflict, or an image file does not exist.
    """
    role_columns = _resolve_roles(table, roles)
    excluded = {column for role, columns in role_columns.items() if role != "categorical" for column in columns}
    examples = Examples(
        table.source,
        "columns",
        table,
        table.describe_row,
        columns=tuple(column for column in table.columns if column not in excluded),
        categorical=role_columns.get("categorical", ()),
        trusted=roles.trusted,
        table=table,
        role_columns=role_columns,
        name_formats=dict(explicit_formats or {}),
    )
    parse_name_roles(examples)
    if "text" in role_columns:
        parts = [column_parser.parse_texts(table, column) for column in role_columns["text"]]
        texts = ["\n".join(row_parts) for row_parts in zip(*parts, strict=True)]
        return replace(examples, kind="texts", inputs=texts, columns=())
    if "file" in role_columns:
        files = _list_image_files(table, role_columns["file"][0], base_directory)
        return replace(examples, kind="files", inputs=files, columns=())
    return examples


def parse_name_roles(examples: Examples) -> None:
    """Set the labels, tasks and groups of `examples` from its table, with "" where one is missing."""
    examples.labels = _parse_name_role(examples, "label")
    examples.tasks = _parse_name_role(examples, "task")
    examples.groups = _parse_name_role(examples, "group")


def _parse_name_role(examples: Examples, role: str) -> np.ndarray | None:
    """Return each row's name in the column of `role` (label, task or group), or None if there is no such column.

    A missing name is "". The column's format and any warnings are recorded in `examples`.
    """
    if role not in examples.role_columns:
        return None
    table = examples.table
    assert table is not None
    (column,) = examples.role_columns[role]
    codes, names = factorize_names(table, column)
    name_format = examples.name_formats.get(column) or NameFormat(is_case_sensitive=column in examples.categorical)
    fitted = table.get_format(column, NameFormat) or NameFormat()
    markers = set(names[column_parser.find_missing(names)]) - {""}
    missing_names = find_missing_names(set(names)) - {*name_format.literal_markers, *fitted.literal_markers}
    if name_format.is_explicit or column in examples.categorical or table.raw_columns[column].is_categorical:
        missing_names = set()
    name_format = NameFormat(
        literal_markers=sorted(markers - missing_names),
        is_case_sensitive=name_format.is_case_sensitive or fitted.is_case_sensitive,
        is_explicit=name_format.is_explicit,
    )
    examples.name_formats[column] = name_format
    row_names = np.array(["" if name in missing_names else name for name in names], object)[codes]
    if name_format.is_case_sensitive:
        return row_names
    row_names, warnings = unify_spellings(row_names)
    warnings = [f"{warning} To keep them apart, name {column!r} in family.categorical." for warning in warnings]
    examples.warnings += [warning for warning in warnings if warning not in examples.warnings]
    return row_names


def _list_image_files(table: Table, column: str, base_directory: Path) -> list[ImageFile]:
    files = []
    for row, cell in enumerate(column_parser.parse_texts(table, column)):
        name = cell.replace("\\", "/")
        path = base_directory / name
        if not path.is_file():
            raise UsageError(f"{table.describe_row(row)}: there is no image {path}. Paths start at {base_directory}.")
        files.append(ImageFile(base_directory, name, compute_file_signature(path)))
    return files
