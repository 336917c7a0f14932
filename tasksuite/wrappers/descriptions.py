"""Class descriptions as evidence, for zero-shot learning: a class's name, a text, or a vector of attributes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from pydantic import BeforeValidator
from torch import Tensor

from tasksuite import spaces
from tasksuite.core.errors import UsageError
from tasksuite.options import parse_list
from tasksuite.protocol import Family, Indices, Round, Spec, get_capability
from tasksuite.readers.table_formats import TABLE_SUFFIXES
from tasksuite.sampling.plan import SamplingPlan, get_sampling_plan
from tasksuite.sampling.pool_family import PoolBacked, samples_pool_classes
from tasksuite.sampling.pools import Pool
from tasksuite.wrappers.base import FamilyWrapper

# The table readers are imported within functions, so that building a family does not load them.

NAMES = "names"  # The value of `family.descriptions` that describes each class by its name.


def _resolve_source(source: Any) -> str:
    """Return `NAMES`, or an absolute path that stays valid in another working directory."""
    if not isinstance(source, str | PathLike):
        raise ValueError(f"Give `{NAMES}`, or the path of a table")
    return NAMES if source == NAMES else str(Path(source).expanduser().resolve())


def encode_class_names(names: list[str]) -> Tensor:
    """Encode names as text, of shape `class byte`, with spaces in place of underscores and slashes."""
    return _encode_texts([" ".join(re.split(r"[\s_/]+", name)) for name in names])


def _encode_texts(texts: list[str]) -> Tensor:
    max_length = max([1, *(len(text.encode(errors="replace")) for text in texts)])
    return spaces.encode_texts(texts, min(spaces.MAX_TEXT_BYTES, max_length))


class _Descriptions(NamedTuple):
    class_names: list[str]
    values: Tensor  # class attribute, or class byte
    attribute_columns: list[str]  # Empty for text.


@lru_cache(maxsize=4)
def _parse_table(path: Path, file_signature: object) -> _Descriptions:
    """Parse a table whose column `class`, or else first column, names the class. The others are numbers or text."""
    from tasksuite.readers import column_parser
    from tasksuite.readers.name_matching import fold_name
    from tasksuite.readers.table_reader import read_table

    table = replace(read_table(path), suggests_options=False)
    types = {column: column_parser.infer_column_type(table, column) for column in table.columns}
    nonempty_columns = [column for column in table.columns if types[column] != "empty"] or table.columns
    class_column, *columns = sorted(nonempty_columns, key=lambda column: column.casefold() != "class")
    if not columns:
        raise UsageError(f"{path} has one column. Put the class first, and then its description or its attributes.")
    class_names = list(column_parser.parse_names(table, class_column))
    row_by_name: dict[str, int] = {}
    for row, name in enumerate(class_names):
        if not name:
            raise UsageError(f"{table.describe_row(row)} names no class. Fill in the column {class_column!r}.")
        if row_by_name.setdefault(fold_name(name), row) != row:
            raise UsageError(f"{table.describe_row(row)} describes {name!r} a second time. Keep one row per class.")
    text_columns = [
        column for column in columns if types[column] != "number" or column_parser.has_named_unit(table, column)
    ]
    if 0 < len(text_columns) < len(columns):
        raise UsageError(f"{path} has both numbers and text, as in {text_columns[0]!r}. Keep the columns of one kind.")
    if text_columns:
        cells_by_row = zip(*(column_parser.parse_texts(table, column) for column in columns), strict=True)
        texts = [" ".join(" ".join(cells).split()) for cells in cells_by_row]
        descriptions = _Descriptions(class_names, _encode_texts(texts), [])
        missing_mask = np.array([not text for text in texts])
    else:
        numbers = np.stack([column_parser.parse_numbers(table, column) for column in columns], 1)
        descriptions = _Descriptions(class_names, torch.from_numpy(numbers).float(), columns)
        missing_mask = np.isnan(numbers).any(1)
    if missing_mask.any():
        location = table.describe_row(int(missing_mask.argmax()))
        raise UsageError(f"{location} lacks its description, or one of its attributes. Fill in the empty cell.")
    return descriptions


def _read_descriptions(source: str) -> _Descriptions:
    path = Path(source)
    if not path.is_file():
        raise UsageError(
            f"There is no table of descriptions at {source}. Pass the path of a table with one row per class."
        )
    return _parse_table(path, (path.stat().st_size, path.stat().st_mtime_ns))


def _match_attributes(source: str, trained_source: str | None) -> list[int] | None:
    """Return the column index in the table `source` of each attribute column of the table `trained_source`.

    The result is None unless both are tables with the same number of numeric attributes.
    """
    if trained_source is None or NAMES in (source, trained_source):
        return None
    from tasksuite.readers.table import format_names, match_name

    columns = _read_descriptions(source).attribute_columns
    trained_columns = _read_descriptions(trained_source).attribute_columns
    if not columns or len(columns) != len(trained_columns):
        return None
    matches = [match_name(column, columns) for column in trained_columns]
    if None in matches:
        raise UsageError(
            f"The run was trained on the attributes {format_names(trained_columns)}, but {source} has "
            f"{format_names(columns)}. Give its columns the same names."
        )
    return [columns.index(match) for match in matches if match is not None]


def validate_attribute_order(source: str | None, trained_source: str | None) -> None:
    """Raise a UsageError if the table `source` has other attribute columns than `trained_source`, or another order."""
    indices = None if source is None else _match_attributes(source, trained_source)
    if indices is not None and indices != sorted(indices):
        raise UsageError(f"family.descriptions={source} must have its columns in the order of {trained_source}.")


def _infer_space(descriptions: Tensor) -> Space[Any]:
    return spaces.values(descriptions.shape[1]) if descriptions.is_floating_point() else spaces.Text()


def _get_class_descriptions(source: str, class_names: list[str]) -> Tensor:
    """Return the description of each named class, of shape `class ...`."""
    if source == NAMES:
        return encode_class_names(class_names)
    from tasksuite.readers.name_matching import fold_name

    descriptions = _read_descriptions(source)
    row_by_name = {fold_name(name): row for row, name in enumerate(descriptions.class_names)}
    missing_names = [name for name in class_names if fold_name(name) not in row_by_name]
    if missing_names:
        raise UsageError(
            f"{source} does not describe {len(missing_names):,} of the classes, such as {missing_names[0]!r}. "
            "Add a row for every class."
        )
    return descriptions.values[[row_by_name[fold_name(name)] for name in class_names]]


def parse_class_descriptions(
    classes: str | PathLike[str] | Iterable[str], space: Space[Any], trained_source: str | None = None
) -> dict[str, Tensor]:
    """Parse the class names or descriptions that a user gives for zero-shot prediction.

    Args:
        classes: The path of a table of descriptions, or class names as a list or as comma-separated text.
        space: The description space of the trained run.
        trained_source: The run's `family.descriptions`. Attribute columns are matched to its columns by name.

    Returns:
        The description of each class, by name.

    Raises:
        UsageError: If there is no class, the table is invalid, or the descriptions are not in `space`.
    """
    if isinstance(classes, PathLike) or (isinstance(classes, str) and classes.lower().endswith(TABLE_SUFFIXES)):
        source = _resolve_source(classes)
        names, descriptions, _ = _read_descriptions(source)
        column_indices = _match_attributes(source, trained_source)
        if column_indices is not None:
            descriptions = descriptions[:, column_indices]
    else:
        stripped_names = (str(name).strip() for name in parse_list(classes))
        names = [name for name in stripped_names if name]
        descriptions = encode_class_names(names)
    if not names:
        raise UsageError("Name at least one class, or give a table of descriptions.")
    if _infer_space(descriptions) != space:
        attribute_count = spaces.create_dummy_batch(space, 1).numel()
        expected = "text" if isinstance(space, spaces.Text) else f"a table of {attribute_count} attributes"
        raise UsageError(f"This run has its classes described by {expected}. Give descriptions of that kind.")
    return dict(zip(names, descriptions, strict=True))


@dataclass(frozen=True, kw_only=True)
class DescriptionWrapper(FamilyWrapper):
    """Adds a description of each way to the support, as `Evidence.descriptions`."""

    @dataclass(frozen=True)
    class Options(FamilyWrapper.Options):
        descriptions: Annotated[str, BeforeValidator(_resolve_source)] | None = None
        """Class descriptions for zero-shot learning, for a family with a pool: `names` for the class names, or the path
        of a table with a text or numeric attributes for each class."""

    options: Options

    @classmethod
    def find_missing_requirement(cls, option_name: str, family: Family) -> str | None:
        is_supported = samples_pool_classes(family) and isinstance(family.spec.targets, spaces.Choice)
        return None if is_supported else "named classes drawn from a pool"

    @property
    def _source_name(self) -> str:
        assert self.options.descriptions is not None
        return self.options.descriptions

    @property
    def spec(self) -> Spec:
        if self._source_name == NAMES:
            return replace(self.base.spec, descriptions=spaces.Text())
        return replace(self.base.spec, descriptions=_infer_space(_read_descriptions(self._source_name).values))

    def validate_split(self, split: str) -> dict[str, int]:
        excluded_classes = self.base.validate_split(split)
        pool_family = get_capability(self.base, PoolBacked)
        assert pool_family is not None, "`find_missing_requirement` accepts only families with a pool."
        _get_class_descriptions(self._source_name, list(pool_family.get_active_pool(split).names))
        return excluded_classes

    def _add_descriptions(self, episode: Round, pool: Pool) -> Round:
        """Add the descriptions to an episode whose inputs are indices into `pool`."""
        support, query, key = episode
        class_indices = torch.zeros_like(query.ways, dtype=torch.int64)
        class_indices = class_indices.scatter(1, key.y, pool.get_class_indices(query.x))
        unique_indices, inverse_indices = class_indices.unique(return_inverse=True)
        class_names = [pool.names[index] for index in unique_indices.tolist()]
        descriptions = _get_class_descriptions(self._source_name, class_names)
        return Round(support._replace(descriptions=descriptions[inverse_indices]), query, key)

    def get_sampling_plan(self, split: str) -> SamplingPlan:
        plan = get_sampling_plan(self.base, split)
        assert plan is not None, "`find_missing_requirement` accepts only families with a pool."
        return plan.with_transform(lambda episode, pool, data_stream: self._add_descriptions(episode, pool))

    def episodes(self, split: str, indices: Indices) -> Round:
        self.validate_split(split)
        return self.get_sampling_plan(split).load_episodes(*self.streams(split, indices))
