"""The preprocessor of a table: one vector for each row, scaled and one-hot encoded as fitted on the training rows."""

import re
import zlib
from collections import Counter
from decimal import Decimal
from functools import partial
from math import hypot
from typing import Literal

import numpy as np
import torch
from gymnasium.spaces import Box
from pydantic import BaseModel
from torch import Tensor

from tasksuite import spaces
from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.examples import Examples
from tasksuite.readers.name_matching import fold_spelling
from tasksuite.readers.table_schema import ColumnFormat, DateFormat, NumberFormat, TableSchema
from tasksuite.sampling.pools import LazyItems

MAX_CATEGORIES = 100  # Of one column. A rarer value is encoded as all zeros, as an unknown one is.
MAX_ONE_HOT_BYTES = 2**26  # A larger one-hot encoding is computed for each batch of rows, and never stored.
_UNKNOWN_CATEGORY = -1
_DECIMAL_NUMBER = re.compile(r"[-+]?[0-9]+(?:\.[0-9]+)?")


def fit_standardization(values: np.ndarray) -> tuple[float, float]:
    """Return the mean and standard deviation of the values that are not NaN. A constant has the scale 1."""
    present_values = values[~np.isnan(values)]
    if len(present_values) == 0:
        return 0.0, 1.0
    return float(present_values.mean()), float(present_values.std()) if np.ptp(present_values) else 1.0


class NumericColumn(BaseModel):
    """A standardized column of numbers or dates."""

    kind: Literal["number", "date"]
    name: str
    mean: float
    scale: float
    gaps: bool  # Whether training rows had missing values. A second input then flags them.

    @property
    def width(self) -> int:
        """The number of entries in the encoding: the value, and a missing-value flag if `gaps` is set."""
        return 1 + self.gaps


class CategoricalColumn(BaseModel):
    """A one-hot encoded column."""

    kind: Literal["category"] = "category"
    name: str
    values: list[str]  # The empty string stands for a missing value.

    @property
    def width(self) -> int:
        """The length of the column's one-hot encoding."""
        return len(self.values)


def _factorize_categories(examples: Examples, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's index into an array of categories, and that array: case-folded, with "" for missing."""
    from tasksuite.readers.name_parser import factorize_names, find_missing_names

    codes, names = factorize_names(examples.inputs, column)
    distinct_names = set(names)
    if column in examples.categorical:  # Every cell is literal, so its case is retained where it tells two apart.
        counts = Counter(name.casefold() for name in distinct_names)
        return codes, np.array([name if counts[name.casefold()] > 1 else name.casefold() for name in names], object)
    missing_names = find_missing_names(distinct_names)
    keys = [fold_spelling(name) for name in names]
    spelling_by_key: dict[str, str] = {}
    for index in np.argsort(-np.bincount(codes), stable=True):
        spelling_by_key.setdefault(keys[index], names[index].casefold())
    categories = ["" if name in missing_names else spelling_by_key[key] for name, key in zip(names, keys, strict=True)]
    return codes, np.array(categories, object)


def read_column(examples: Examples, name: str, kind: str) -> np.ndarray:
    """Return an input column: unscaled float64 with NaN for missing, or for a category, str with "" for missing."""
    from tasksuite.readers import column_parser

    column = examples.inputs.resolve_column(name)
    if kind == "category":
        codes, categories = _factorize_categories(examples, column)
        return categories[codes]
    parse = column_parser.parse_dates if kind == "date" else column_parser.parse_numbers
    return parse(examples.inputs, column)


def _fit_category(examples: Examples, column: str, rows: np.ndarray) -> CategoricalColumn:
    """Return the categories of `column` in `rows`: all, or the `MAX_CATEGORIES` most frequent that repeat.

    A column with more categories than that, of 4 or more words on average, raises a UsageError as free text.
    """
    codes, categories = _factorize_categories(examples, column)
    counts = Counter[str]()
    for category, count in zip(categories, np.bincount(codes[rows]).tolist(), strict=False):
        if count:
            counts[category] += count
    if len(counts) <= MAX_CATEGORIES:
        return CategoricalColumn(name=column, values=sorted(counts))
    if np.mean([category.count(" ") for category in counts]) >= 3:
        raise UsageError(f"{column!r} in {examples.source} is free text. Name it in family.text or family.ignore.")
    repeated = [category for category, count in counts.items() if count > 1]
    repeated.sort(key=lambda category: (-counts[category], category))
    return CategoricalColumn(name=column, values=sorted(repeated[:MAX_CATEGORIES]))


def _parse_decimal(name: str) -> Decimal | None:
    return Decimal(name) if _DECIMAL_NUMBER.fullmatch(name) else None


def _index_by_number(values: list[str]) -> dict[Decimal | None, str]:
    """Map each numeric value to the one category in `values` that has it, so that `7` can match `007`.

    Spreadsheets drop leading zeros. A number that several categories share is omitted.
    """
    numbers = [_parse_decimal(value) for value in values]
    counts = Counter(numbers)
    return {
        number: value
        for number, value in zip(numbers, values, strict=True)
        if number is not None and counts[number] == 1
    }


def _encode_category(examples: Examples, column: CategoricalColumn) -> tuple[np.ndarray, list[str]]:
    """Return each row's index into `column.values`, and warnings about unknown and merged spellings."""
    from tasksuite.readers.cell_parser import is_missing_marker
    from tasksuite.readers.name_parser import factorize_names

    codes, names = factorize_names(examples.inputs, examples.resolve_input_column(column.name))
    index_by_value = {value: index for index, value in enumerate(column.values)}
    value_by_key = {fold_spelling(value): value for value in column.values}
    value_by_number = _index_by_number(column.values)
    name_indices = np.full(len(names), _UNKNOWN_CATEGORY, np.int16)
    unknown_mask = np.zeros(len(names), bool)
    first_spellings: dict[str, str] = {}
    merged_spellings = []
    for position, name in enumerate(names):
        value = name if name in index_by_value else name.casefold()
        if value not in index_by_value:
            value = "" if is_missing_marker(name) else value_by_key.get(fold_spelling(name), value)
        if value not in index_by_value and value_by_number:
            value = value_by_number.get(_parse_decimal(name), value)
        name_indices[position] = index_by_value.get(value, _UNKNOWN_CATEGORY)
        unknown_mask[position] = value != "" and value not in index_by_value
        if value and first_spellings.setdefault(value, name) != name:
            merged_spellings.append(f"{first_spellings[value]!r} and {name!r}")
    warnings = []
    if unknown_mask.any():
        warnings.append(
            f"{unknown_mask[codes].sum():,} values of {column.name!r}, such as {names[unknown_mask][0].casefold()!r}, "
            f"are not among the {column.width} that it was fitted on, and count as none of them."
        )
    if merged_spellings:
        warnings.append(
            f"Spellings in column {column.name!r}, such as {merged_spellings[0]}, are one category. To fit them as "
            "two, name the column in family.categorical."
        )
    return name_indices[codes], warnings


class TablePreprocessor(BaseModel):
    """The input columns, in the order of their encodings in the vector."""

    kind: Literal["columns"] = "columns"
    columns: list[NumericColumn | CategoricalColumn]

    @staticmethod
    def fit(examples: Examples, rows: np.ndarray) -> TablePreprocessor:
        """Infer each input column's type, and fit its scaling or categories on `rows`.

        Raises:
            UsageError: A cell is invalid, a column is free text, or no column is usable.
        """
        from tasksuite.readers.column_parser import infer_column_type

        columns: list[NumericColumn | CategoricalColumn] = []
        for name in sorted(examples.columns, key=str.casefold):  # The order in the file then has no effect.
            kind = "category" if name in examples.categorical else infer_column_type(examples.inputs, name)
            if kind == "category":
                category = _fit_category(examples, name, rows)
                if category.values:
                    columns.append(category)
            elif kind != "empty":
                values = read_column(examples, name, kind)[rows]
                mean, scale = fit_standardization(values)
                columns.append(
                    NumericColumn(kind=kind, name=name, mean=mean, scale=scale, gaps=bool(np.isnan(values).any()))
                )
        if not columns:
            raise UsageError(f"{examples.source} has no column left for the inputs. For text, set family.text.")
        return TablePreprocessor(columns=columns)

    @property
    def space(self) -> Box:
        return spaces.values(sum(column.width for column in self.columns))

    def create_items(self, examples: Examples) -> Tensor | LazyItems:
        """Return the vectors, of shape `row input`.

        Raises:
            UsageError: `examples` is not a table with these columns, or a cell is invalid.
        """
        if examples.kind != "columns":
            names = ", ".join(column.name for column in self.columns)
            raise UsageError(f"The inputs must be a table with the columns {names}, which {examples.source} is not.")
        encodings = [self._encode_column(examples, column) for column in self.columns]
        one_hot_width = sum(column.width for column in self.columns if isinstance(column, CategoricalColumn))
        if 4 * one_hot_width * len(examples) <= MAX_ONE_HOT_BYTES:
            return self._build_vectors(encodings, slice(None))
        checksum = zlib.crc32(self.model_dump_json().encode())
        for encoding in encodings:
            checksum = zlib.crc32(encoding.data, checksum)
        return LazyItems(partial(self._build_vectors, encodings), torch.arange(len(examples)), f"{checksum:08x}")

    @staticmethod
    def _encode_column(examples: Examples, column: NumericColumn | CategoricalColumn) -> np.ndarray:
        """Return category indices, or standardized values with NaN for missing."""
        if isinstance(column, CategoricalColumn):
            return _encode_category(examples, column)[0]
        name = examples.resolve_input_column(column.name)
        if name in examples.categorical:
            raise UsageError(f"This run takes {name!r} as numbers, so omit it from family.categorical.")
        return ((read_column(examples, name, column.kind) - column.mean) / column.scale).astype(np.float32)

    def _build_vectors(self, encodings: list[np.ndarray], rows: list[int] | slice) -> Tensor:
        """Assemble the input vectors of `rows` from the `encodings` of the columns.

        A number takes one entry, followed by any indicator of a missing value. A category is one-hot.
        """
        row_indices = rows if isinstance(rows, slice) else np.array(rows)
        row_count = len(encodings[0][row_indices])
        vectors = np.zeros((row_count, sum(column.width for column in self.columns)), np.float32)
        start = 0
        for column, encoding in zip(self.columns, encodings, strict=True):
            values = encoding[row_indices]
            if isinstance(column, NumericColumn):
                vectors[:, start] = np.nan_to_num(values)
                vectors[:, start + 1 : start + column.width] = np.isnan(values)[:, None]
            else:
                known_mask = values != _UNKNOWN_CATEGORY
                vectors[known_mask, start + values[known_mask].astype(np.intp)] = 1
            start += column.width
        return torch.from_numpy(vectors)

    def list_warnings(self, examples: Examples) -> list[str]:
        """Parse every input column, and return warnings about its categories and its missing values."""
        warnings = []
        empty_row_mask = np.ones(len(examples), bool)
        for column in self.columns:
            if isinstance(column, CategoricalColumn):
                indices, category_warnings = _encode_category(examples, column)
                warnings += category_warnings
                missing_index = column.values.index("") if "" in column.values else _UNKNOWN_CATEGORY
                empty_row_mask &= (indices == missing_index) | (indices == _UNKNOWN_CATEGORY)
                continue
            missing_mask = np.isnan(self._encode_column(examples, column))
            empty_row_mask &= missing_mask
            if missing_mask.any() and not column.gaps:
                warnings.append(
                    f"{missing_mask.sum():,} missing values of {column.name!r}, such as in "
                    f"{examples.describe_row(int(missing_mask.argmax()))}, are replaced by the fitted mean."
                )
        if empty_row_mask.any():
            first_row = examples.describe_row(int(empty_row_mask.argmax()))
            warnings.append(f"{empty_row_mask.sum():,} rows, such as {first_row}, have no known value in any input.")
        return warnings

    def derive_schema(self) -> TableSchema:
        """Infer a table schema from each column's mean and scale, for a run in storage format 1, which has none."""
        formats: dict[str, ColumnFormat] = {}
        for column in self.columns:
            if column.kind == "date":
                value_range = (column.mean - 2 * column.scale, column.mean + 2 * column.scale)
                is_calendar_date = abs(column.mean) > 1e8  # A smaller mean may be of durations.
                formats[column.name] = DateFormat(value_range=value_range if is_calendar_date else None)
            elif column.kind == "number":
                magnitude = hypot(column.mean, column.scale)
                may_be_percentages = magnitude < 3  # They were stored as fractions, and are then read as before.
                magnitude_range = None if may_be_percentages else (magnitude / 10, magnitude * 2)
                formats[column.name] = NumberFormat(magnitude_range=magnitude_range)
        return TableSchema(formats=formats)

    def get_column_name(self, index: int) -> str:
        """Return the name of the column that input `index` encodes."""
        return [column.name for column in self.columns for _ in range(column.width)][index]
