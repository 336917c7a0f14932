"""Fitting a table schema on examples, and parsing later examples with it.

The parsers import pandas, so each function imports them only once it has a table.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.columns import NumericColumn, TablePreprocessor
from tasksuite.families.user_data.examples import Examples
from tasksuite.readers.table_schema import ColumnFormat, NumberFormat, TableSchema

_FITTED_SCHEMA_KEY = "fitted schema"
_MAX_LISTED_COLUMNS = 30


def fit_table_schema(examples: Examples, rows: np.ndarray, preprocessor: Any) -> TableSchema | None:
    """Return the formats of the columns that are in use, or None if `examples` has no table.

    Args:
        examples: The training data, or a support.
        rows: The rows whose range of values is recorded. The notation is that of the entire table.
        preprocessor: The preprocessor of the inputs.
    """
    table = examples.table
    if table is None:
        return None
    from tasksuite.readers import column_parser

    target_columns = list(examples.role_columns.get("target", ()))
    date_flags = dict.fromkeys(target_columns, False)
    array_columns = []
    if examples.kind == "columns" and isinstance(preprocessor, TablePreprocessor):
        numeric_inputs = [column for column in preprocessor.columns if isinstance(column, NumericColumn)]
        date_flags |= {table.resolve_column(column.name): column.kind == "date" for column in numeric_inputs}
    elif examples.kind == "columns":
        array_columns = list(examples.columns)
        date_flags |= dict.fromkeys(array_columns, False)
    for column in examples.role_columns.get("time", ()):
        date_flags[column] = not column_parser.is_numeric(table, column)
    formats: dict[str, ColumnFormat] = {
        column: column_parser.fit_column_format(table, column, is_date, rows) for column, is_date in date_flags.items()
    }
    for column, name_format in examples.name_formats.items():
        formats[column] = name_format.model_copy(update={"is_explicit": False})
    schema = TableSchema(
        formats=formats, delimiter=table.delimiter, target_columns=target_columns, array_columns=array_columns
    )
    if table.schema is None:
        table.cache[_FITTED_SCHEMA_KEY] = schema
    return schema


def extend_table_schema(
    schema: TableSchema | None, examples: Examples, rows: np.ndarray, preprocessor: Any
) -> TableSchema | None:
    """Return a run's `schema`, merged with the schema that is fitted on the support `examples`.

    The support supplies its decimal marks and date formats, and the column names if the run was trained on arrays.
    """
    schema = _resolve_schema(schema, preprocessor)
    support_schema = fit_table_schema(examples, rows, preprocessor)
    if schema is None or support_schema is None:
        return schema or support_schema
    return schema.merge(support_schema)


def _resolve_schema(schema: TableSchema | None, preprocessor: Any) -> TableSchema | None:
    """Return `schema`, or derive one from a table's `preprocessor` if the run stored none (storage format 1)."""
    return preprocessor.derive_schema() if schema is None and isinstance(preprocessor, TablePreprocessor) else schema


def list_input_columns(schema: TableSchema | None, preprocessor: Any) -> list[str]:
    """Return the names of the input columns that a later table must have."""
    if isinstance(preprocessor, TablePreprocessor):
        return [column.name for column in preprocessor.columns]
    return schema.array_columns if schema else []


def apply_table_schema(examples: Examples, schema: TableSchema | None, preprocessor: Any) -> Examples:
    """Return `examples` with its table parsed under `schema`.

    Args:
        examples: A test table, a support or queries. Examples that have no table are returned unchanged.
        schema: The stored schema. A format-1 run has none, and its preprocessor then gives the column types.
        preprocessor: The stored preprocessor of the inputs.

    Raises:
        UsageError: An input column of `schema` is absent, or the targets are in another order.
    """
    if examples.table is None:
        return examples
    schema = _resolve_schema(schema, preprocessor)
    if schema is None or examples.table.cache.get(_FITTED_SCHEMA_KEY) == schema:
        return examples
    from tasksuite.families.user_data.tables import parse_name_roles

    table = examples.table.apply_schema(schema)
    assert table.schema is not None
    table.schema.formats.update(_match_targets(examples, schema))
    examples = replace(
        examples, table=table, warnings=list(examples.warnings), name_formats=dict(examples.name_formats)
    )
    parse_name_roles(examples)
    if examples.kind == "columns":
        examples.inputs = table
    if examples.kind == "columns" and schema.array_columns:
        input_columns = tuple(examples.resolve_input_column(name) for name in schema.array_columns)
        examples.warnings += _describe_unused([column for column in examples.columns if column not in input_columns])
        examples.columns = input_columns
    return examples


def _match_targets(examples: Examples, schema: TableSchema) -> dict[str, NumberFormat]:
    """Return the format of each target column. Targets may be renamed, and then match by position."""
    columns = examples.role_columns.get("target", ())
    if len(columns) != len(schema.target_columns):
        return {}
    fitted_keys = [name.casefold() for name in schema.target_columns]
    formats = {}
    for column, fitted_column in zip(columns, schema.target_columns, strict=True):
        if column.casefold() != fitted_column.casefold() and column.casefold() in fitted_keys:
            raise UsageError(
                f"family.target={','.join(columns)} has {column!r} in another position than the fitted targets. "
                f"Give them in the order {','.join(schema.target_columns)}."
            )
        fitted_format = schema.formats[fitted_column]
        assert isinstance(fitted_format, NumberFormat)
        formats[column] = fitted_format
    return formats


def describe_input_columns(preprocessor: Any) -> list[str]:
    """Return a sentence that lists the input columns and their types, if `preprocessor` takes a table."""
    if not isinstance(preprocessor, TablePreprocessor):
        return []
    suffixes = {"number": "", "date": " (dates)", "category": " (categories)"}
    return [f"Inputs: {_join_columns([column.name + suffixes[column.kind] for column in preprocessor.columns])}."]


def list_table_warnings(examples: Examples, preprocessor: Any) -> list[str]:
    """Return a sentence for each column that is unused or converted, or that has unknown categories.

    Raises:
        UsageError: An input column is absent, or has an invalid cell.
    """
    table = examples.table
    if table is None:
        return []
    from tasksuite.readers import column_parser

    warnings = []
    if examples.kind == "columns" and isinstance(preprocessor, TablePreprocessor):
        used_columns = {examples.resolve_input_column(column.name) for column in preprocessor.columns}
        warnings += _describe_unused([column for column in examples.columns if column not in used_columns])
        warnings += preprocessor.list_warnings(examples)
    elif examples.kind == "columns" and len(examples.columns) > 1 and not (table.schema and table.schema.array_columns):
        warnings.append(
            f"The learner was trained without column names, so its inputs are, in order: "
            f"{_join_columns(list(examples.columns))}."
        )
    return warnings + column_parser.list_conversion_warnings(table)


def _describe_unused(columns: list[str]) -> list[str]:
    return [f"Columns that are not used: {_join_columns(columns)}."] if columns else []


def _join_columns(columns: list[str]) -> str:
    text = ", ".join(columns[:_MAX_LISTED_COLUMNS])
    omitted_count = len(columns) - _MAX_LISTED_COLUMNS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
