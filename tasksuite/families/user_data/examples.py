"""A user's examples before preprocessing, and the options that assign roles to the columns of a table."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tasksuite.core.errors import UsageError
from tasksuite.options import HIDDEN, Count
from tasksuite.protocol import Given
from tasksuite.readers.splitting import Names
from tasksuite.readers.table_schema import NameFormat

if TYPE_CHECKING:
    from tasksuite.readers.table import Table

# Image files, strings, the columns of a table, indexable arrays or images, or tensors from a family's own `read`.
InputKind = Literal["files", "texts", "columns", "arrays", "ready"]


@dataclass(frozen=True, kw_only=True)
class ColumnRoles:
    """The options that assign roles to the columns of a table. Every column without a role is an input."""

    label: str | None = None
    """The column of class labels, for classification. With `task` too, an episode's classes come from one task."""
    task: str | None = None
    """The column that identifies each row's task, such as a patient or a user. Splits are then by task."""
    target: Names = ()
    """The columns of numeric targets, for regression, which has 5 shots by default. Training also requires `task`."""
    text: Names = ()
    """The columns of text, which are then the only input. Several are joined with line breaks, and a text is truncated
    to 8,192 bytes."""
    file: str | None = None
    """The column of image paths, relative to the table's directory, which is then the only input."""
    group: str | None = None
    """The column that identifies correlated rows, such as one recording session. A group is never in both the support
    and the queries; if groups contain entire classes or tasks, a group is never in two splits."""
    time: str | None = None
    """The column of dates or numbers that orders the rows. The entire support then precedes every query."""
    ignore: Names = ()
    """The columns to exclude. Every other column without a role is an input."""
    categorical: Names = ()
    """The columns whose cells are literal names: numbers are codes, letter case counts, and only an empty cell is
    missing. It can name the label, task or group column."""
    trusted: Names = ()
    """The input columns, or the indices of an array's columns, that are exempt from the tests for target leakage."""
    tab: str | None = None
    """The worksheet of a workbook, if several have the required columns."""
    class_depth: Count | None = None
    """The number of directory levels that name a class: 2 for `GROUP/CLASS/IMAGE`, and 1 for `CLASS/SESSION/IMAGE`.
    If it is unset, it is 1, with a warning if a class spans several directories."""

    @property
    def optional_roles(self) -> tuple[str, ...]:
        """The roles whose columns may be absent."""
        return ()

    def is_explicit(self, role: str) -> bool:
        """Return whether the user set `role` for this data set, as opposed to inheriting it from a run."""
        return bool(getattr(self, role))


@dataclass(frozen=True, kw_only=True)
class InheritedRoles(ColumnRoles):
    """The column roles that a run was trained with, applied to the support or the queries of a prediction."""

    absent: tuple[str, ...] = field(default=(), metadata=HIDDEN)  # The roles whose columns may be absent.
    input_columns: tuple[str, ...] = field(default=(), metadata=HIDDEN)  # They identify the header and the worksheet.
    overridden: tuple[str, ...] = field(default=(), metadata=HIDDEN)  # The roles that are not inherited from the run.

    @property
    def optional_roles(self) -> tuple[str, ...]:
        """The column roles, such as `task`, that come from the run and whose columns this table may lack."""
        return self.absent

    def is_explicit(self, role: str) -> bool:
        """Return whether the user set the column option `role` for this table, instead of inheriting the run's."""
        return role in self.overridden and super().is_explicit(role)


@dataclass(eq=False)
class Examples:
    """A data set's raw inputs, with the label, task, group, target and time of each example."""

    source: str  # A description of the data set, for messages.
    kind: InputKind
    inputs: Any  # ImageFiles, strings, a Table, or a sequence of arrays or images
    describe_row: Callable[[int], str]  # Returns the location of an example, for messages.
    columns: tuple[str, ...] = ()  # The input columns of a table.
    categorical: tuple[str, ...] = ()
    trusted: tuple[str, ...] = ()  # `ColumnRoles.trusted`
    labels: np.ndarray | None = None  # item; strings, with "" for a missing value
    tasks: np.ndarray | None = None  # item; strings, with "" for a missing value
    groups: np.ndarray | None = None  # item; strings, with "" for a missing value
    table: Table | None = None  # The source of the labels, tasks, groups, values and times.
    role_columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    name_formats: dict[str, NameFormat] = field(default_factory=dict)  # Of the label, task and group columns.
    splits: Mapping[str, str] = field(default_factory=dict)  # The split of each class, if directories assign them.
    warnings: list[str] = field(default_factory=list)
    given: Given | None = None  # The result of a family's own `read`.

    @staticmethod
    def from_given(source: Any, family_examples: Given, class_names: Sequence[str] = ()) -> Examples:
        """Wrap the result of a family's own `read`.

        Args:
            source: The argument of `read`.
            family_examples: Its result.
            class_names: The name of each label, if the targets are labels with a fixed meaning.
        """
        description = str(source) if isinstance(source, str | os.PathLike) else "the given data"
        examples = Examples(
            description,
            "ready",
            family_examples.x,
            family_examples.names.__getitem__,
            warnings=list(family_examples.notes),
            given=family_examples,
        )
        # The predictor decodes these files itself, with one intensity range for the support and the queries.
        if family_examples.image_files:
            examples.kind = "files"
            examples.inputs = list(family_examples.image_files)
        if family_examples.tasks is not None:
            examples.tasks = np.array(family_examples.tasks, dtype=object)
        if family_examples.y is not None and class_names:
            examples.labels = np.array(class_names, dtype=object)[family_examples.y.numpy()]
        return examples

    @cached_property
    def values(self) -> np.ndarray | None:
        """The regression targets, of shape `item value`, with NaN for missing, or None if there are none.

        They are parsed on first use, so that a stored table schema can be applied first.
        """
        if self.given is not None and self.given.y is not None and self.labels is None:
            return self.given.y.reshape(len(self.given.y), -1).numpy()
        if self.table is None or "target" not in self.role_columns:
            return None
        return self.parse_number_columns(self.role_columns["target"])

    @property
    def target_count(self) -> int:
        """The number of values in a target, or 0 if there are none. It parses no cell."""
        if self.table is not None:
            return len(self.role_columns.get("target", ()))
        return 0 if self.values is None else self.values.shape[1]

    @property
    def has_case_sensitive_labels(self) -> bool:
        """Whether labels that differ only in letter case are distinct classes."""
        if self.table is None and self.labels is not None:
            class_names = set(self.labels)
            return len({name.casefold() for name in class_names}) < len(class_names)
        return any(self.name_formats[column].is_case_sensitive for column in self.role_columns.get("label", ()))

    @cached_property
    def times(self) -> np.ndarray | None:
        """The time of each example, as a number or in seconds, with NaN for missing. It is parsed on first use."""
        if self.table is None or "time" not in self.role_columns:
            return None
        from tasksuite.readers.column_parser import parse_timestamps

        return parse_timestamps(self.table, self.role_columns["time"][0])

    def parse_number_columns(self, columns: Sequence[str]) -> np.ndarray:
        """Return `columns` of the table as float64, of shape `item column`, with NaN for missing."""
        from tasksuite.readers.column_parser import parse_numbers

        assert self.table is not None
        return np.stack([parse_numbers(self.table, column) for column in columns], 1)

    def parse_name_column(self, name: str) -> np.ndarray:
        """Return the table's column `name` as str, with "" for an empty cell."""
        from tasksuite.readers.column_parser import parse_names

        assert self.table is not None
        return parse_names(self.table, self.table.resolve_column(name))

    def resolve_input_column(self, name: str) -> str:
        """Return the table's column `name`, or raise a UsageError if it is absent or has another role."""
        assert self.table is not None
        column = self.table.resolve_column(name)
        if column not in self.columns:
            raise UsageError(
                f"This run takes {column!r} as an input, and cannot read it otherwise. Train a new run to ignore that "
                "column, or to give it another role, such as family.label."
            )
        return column

    def __len__(self) -> int:
        return len(self.inputs)

    def find_complete_rows(self) -> tuple[np.ndarray, list[str]]:
        """Return the indices of the examples that lack no label, task, target or text, and a warning about the rest.

        Raises:
            UsageError: No example is complete.
        """
        incomplete_mask = np.zeros(len(self), bool)
        for names in (self.labels, self.tasks):
            if names is not None:
                incomplete_mask |= names == ""
        if self.values is not None:
            incomplete_mask |= np.isnan(self.values).any(1)
        if self.kind == "texts":
            incomplete_mask |= np.array([not text.strip() for text in self.inputs])
        if incomplete_mask.all():
            raise UsageError(f"Every row of {self.source} lacks its label, target, task or text. Fill them in.")
        if not incomplete_mask.any():
            return np.arange(len(self)), []
        warning = (
            f"Left out {incomplete_mask.sum():,} rows with no label, target, task or text, such as "
            f"{self.describe_row(int(incomplete_mask.argmax()))}."
        )
        return np.flatnonzero(~incomplete_mask), [warning + self._describe_markers()]

    def _describe_markers(self) -> str:
        """Return a hint for a warning if a cell such as `N/A` was read as a missing label or task, or else ""."""
        for role, names in (("label", self.labels), ("task", self.tasks)):
            if names is not None and role in self.role_columns:
                (column,) = self.role_columns[role]
                markers = sorted(set(self.parse_name_column(column)[names == ""]) - {""})
                if markers:
                    return f" If {markers[0]!r} is a real {role}, name {column!r} in family.categorical."
        return ""


def reject_roles(roles: ColumnRoles, names: Sequence[str], requirement: str) -> None:
    """Raise a UsageError if the user set any of the role options in `names`.

    `requirement` describes the kind of data that those options need, for the message.

    A role that is inherited from a run is exempt, since a later support may come in another form.
    """
    for name in filter(roles.is_explicit, names):
        value = getattr(roles, name)
        text = ",".join(value) if isinstance(value, tuple) else value
        raise UsageError(f"family.{name}={text} has no effect: it applies only to {requirement}. Leave it out.")
