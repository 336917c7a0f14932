"""Tools for a family that reads its users' files: tables, directories and zips, and splits by name."""

import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Annotated, Any
from unicodedata import normalize

import numpy as np
from pydantic import AfterValidator, Field

from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.readers.image_conversion import convert_to_rgb
from tasksuite.readers.image_decoding import decode_raster
from tasksuite.readers.image_files import ImageFile as File
from tasksuite.readers.image_files import (
    compute_cache_key,
    compute_file_signature,
    create_file_entry,
    is_image_name,
    list_files,
    map_opened_images,
    read_file_bytes,
)
from tasksuite.readers.name_matching import unify_spellings
from tasksuite.readers.paths import validate_path_exists
from tasksuite.readers.splitting import SPLITS, Names, assign_split, match_split_lists
from tasksuite.readers.table_formats import TABLE_SUFFIXES

__all__ = [
    "TABLE_SUFFIXES", "File", "Location", "Splits", "Table", "assign_split", "collect_files", "compute_path_signature",
    "convert_to_rgb", "decode_raster", "derive_task_names", "is_image_name", "map_opened_images", "read_file_bytes",
]  # fmt: skip

Location = Annotated[Path, AfterValidator(lambda path: str(path.expanduser().resolve()))]
"""The type of an option that is a path. The family receives it as an absolute path, in a string."""

_TRUE_CELLS = {"1", "yes", "y", "true", "t", "pass", "met", "correct", "✓", "✔"}
_FALSE_CELLS = {"0", "no", "n", "false", "f", "fail", "unmet", "wrong", "✗", "✘"}


def collect_files(source: Any) -> list[File]:
    """List the files that a user's argument refers to.

    Args:
        source: The path of a directory, a zip or one file, or a list of such paths.

    Returns:
        The files. Those of a directory or zip are listed recursively, sorted by name, without hidden and system files.

    Raises:
        UsageError: If `source` is not a path, or does not exist.
    """
    if isinstance(source, list | tuple):
        return [file for path in source for file in collect_files(path)]
    if not isinstance(source, str | PathLike):
        raise UsageError(f"This family reads files, so give a path, and not a {type(source).__name__}.")
    path = Path(source).expanduser()
    validate_path_exists(path)
    return list_files(path) if path.is_dir() or path.suffix.lower() == ".zip" else [create_file_entry(path)]


def compute_path_signature(path: str | PathLike[str]) -> str:
    """Return a cache key that changes when any file at `path` changes in name, size or modification time.

    Args:
        path: A file, a zip or a directory.

    Raises:
        UsageError: If `path` does not exist.
    """
    return compute_file_signature(Path(path)) if Path(path).is_file() else compute_cache_key(collect_files(path))


def derive_task_names(directories: Iterable[str]) -> list[str]:
    """Return the last component of each directory path, as the name of its task.

    Args:
        directories: Paths with forward slashes. A path can repeat.

    Raises:
        UsageError: If two different paths have the same last component.
    """
    names = []
    directory_by_name: dict[str, str] = {}
    for directory in directories:
        name = normalize("NFC", PurePosixPath(directory).name)
        first_directory = directory_by_name.setdefault(name, directory)
        if first_directory != directory:
            raise UsageError(
                f"The directories {first_directory} and {directory} would both be the task {name!r}. "
                "Give each task one directory, with a unique name."
            )
        names.append(name)
    return names


class Table:
    """A user's table, whose errors name the file and the line.

    Each method that takes a column name matches it as `find_column` does, and raises a UsageError if it is absent.

    Args:
        source: A CSV, JSON Lines, Parquet or Excel file, as a path or a `File`, or a data frame.
        required_columns: Column names that identify the header row, if a title precedes it.

    Attributes:
        source: A description of the table, for messages.
        columns: The column names.

    Raises:
        UsageError: If `source` is not a readable table.
    """

    def __init__(self, source: Any, required_columns: Sequence[str] = ()) -> None:
        from tasksuite.readers import column_parser  # It imports pandas, which most families do not need.
        from tasksuite.readers.table import convert_frame
        from tasksuite.readers.table_reader import read_table

        if isinstance(source, File) and source.root.is_file():
            read_file_bytes(source, 0)  # Validates the archive and the member's size.
            table = read_table(zipfile.Path(source.root, source.name), None, required_columns)  # type: ignore[arg-type]
        elif isinstance(source, File | str | PathLike):
            table = read_table(Path(str(source)).expanduser(), None, required_columns)
        elif hasattr(source, "columns"):
            table = convert_frame(source)
        else:
            raise UsageError(f"Give a table's path or a data frame, and not a {type(source).__name__}.")
        self._parser = column_parser
        self._table = replace(table, suggests_options=False)
        self.source = table.source
        self.columns = table.columns

    def __len__(self) -> int:
        return len(self._table)

    def place(self, row: int) -> str:
        """Return the location of the row with index `row`, such as `ratings.csv, line 3`."""
        return self._table.describe_row(row)

    def find_column(self, *names: str) -> str | None:
        """Return the first of `names` that is a column, ignoring letter case, spaces and underscores, or None."""
        for name in names:
            matches = [column for column in self.columns if _simplify_name(column) == _simplify_name(name)]
            if name in matches:
                return name
            if len(matches) > 1:
                raise UsageError(f"{self.source} has both {matches[0]!r} and {matches[1]!r} for {name!r}. Rename one.")
            if matches:
                return matches[0]
        return None

    def resolve_column(self, *names: str) -> str:
        """Return the result of `find_column`, but raise a UsageError instead of returning None."""
        return self.find_column(*names) or self._table.resolve_column(names[0])

    def parse_texts(self, column: str) -> list[str]:
        """Return the cells of `column` as stripped text."""
        return self._parser.parse_texts(self._table, self.resolve_column(column))

    def names(self, column: str) -> np.ndarray:
        """Return the cells of `column` as text, with one spelling for each name. An empty cell is a UsageError."""
        names, _ = unify_spellings(self._parse_names(column))
        self._validate_complete(column, names == "")
        return names

    def numbers(self, column: str) -> np.ndarray:
        """Return the cells of `column` as float64. An empty or invalid cell, or a unit such as kg, is a UsageError."""
        return self._parse_values(self._parser.parse_numbers, self.resolve_column(column))

    def parse_timestamps(self, column: str) -> np.ndarray:
        """Return numbers as `numbers` does, and dates and times as seconds since 1970."""
        return self._parse_values(self._parser.parse_timestamps, self.resolve_column(column))

    def is_free_text(self, column: str) -> bool:
        """Return whether `column` has some value, and none that `verdicts` reads as yes or no."""
        cells = self._parse_names(column)
        has_values = not self._parser.find_missing(cells).all()
        return has_values and (_TRUE_CELLS | _FALSE_CELLS).isdisjoint(cell.casefold() for cell in cells)

    def verdicts(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Parse a column of binary labels, such as yes and no, 1 and 0, or true and false.

        Returns:
            A boolean mask of the cells that mean yes, and one of those that mean no. An empty cell is in neither.

        Raises:
            UsageError: If a cell has any other value.
        """
        cells = self._parse_names(column)
        yes_mask = np.array([cell.casefold() in _TRUE_CELLS for cell in cells])
        no_mask = np.array([cell.casefold() in _FALSE_CELLS for cell in cells])
        invalid_mask = ~(yes_mask | no_mask | self._parser.find_missing(cells))
        if invalid_mask.any():
            row = int(invalid_mask.argmax())
            raise UsageError(f"{self.place(row)}: {column!r} is {cells[row][:40]!r}, and must be yes, no or empty.")
        return yes_mask, no_mask

    def _parse_names(self, column: str) -> np.ndarray:
        return self._parser.parse_names(self._table, self.resolve_column(column))

    def _parse_values(self, parse: Callable[..., np.ndarray], column: str) -> np.ndarray:
        """Return `parse(table, column)` as numbers. An empty cell, or a unit such as kg, is a UsageError."""
        values = parse(self._table, column)
        self._validate_complete(column, np.isnan(values))
        # The family does not receive the unit, so it could not reconcile a support in kg with queries in g.
        if self._parser.is_numeric(self._table, column) and self._parser.has_named_unit(self._table, column):
            raise UsageError(f"The numbers in column {column!r} of {self.source} have a unit. Write them without it.")
        return values

    def _validate_complete(self, column: str, empty_mask: np.ndarray) -> None:
        if empty_mask.any():
            location = self.place(int(empty_mask.argmax()))
            raise UsageError(f"{location}: {column!r} is empty. Fill it in, or remove the row.")


def _simplify_name(name: str) -> str:
    """Return `name` case-folded and without spaces or punctuation, for matching column names."""
    return "".join(filter(str.isalnum, name.casefold())) or name


@dataclass(frozen=True, kw_only=True)
class Splits:
    """A base class that gives split options to a family whose tasks have names.

    A hash of each name decides its split, 60 / 20 / 20, unless the options list the names of that split.
    """

    val: Names = ()
    """The names of the validation tasks. By default, a hash of each name selects 20%."""
    test: Names = ()
    """The names of the test tasks. By default, a hash of each name selects 20%."""
    fold: Annotated[int, Field(ge=0, lt=5)] = 0
    """The cross-validation fold, from 0 to 4. Each task is in the test split of exactly one fold."""

    def select_names(self, split: str, names: Iterable[str]) -> tuple[str, ...]:
        """Return the sorted, distinct names that belong to `split`.

        Args:
            split: "train", "val" or "test".
            names: The names of all tasks.

        Raises:
            UsageError: If the split is unknown or empty, or the options conflict or list an unknown name.
        """
        all_names = sorted(set(names))
        if split not in SPLITS:
            raise create_unknown_name_error("split", split, SPLITS)
        split_lists = {name: members for name, members in (("val", self.val), ("test", self.test)) if members}
        if split_lists and self.fold:
            raise UsageError("family.fold makes its own splits, so leave out family.val and family.test.")
        hashed_splits = {name: assign_split(name, self.fold) for name in all_names}
        splits = {name: "train" if hashed in split_lists else hashed for name, hashed in hashed_splits.items()}
        splits |= match_split_lists(split_lists, all_names, "task")
        selected_names = tuple(name for name in all_names if splits[name] == split)
        if not selected_names:
            raise UsageError(
                f"None of the {len(all_names)} tasks, such as {all_names[0]!r}, falls in the {split} split. List some "
                "in family.val and others in family.test; the rest are for training."
            )
        return selected_names
