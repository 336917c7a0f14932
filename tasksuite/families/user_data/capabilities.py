"""The optional interfaces of a family that holds a user's data set. Look them up with `get_capability`."""

from typing import Protocol, Self, runtime_checkable

from tasksuite.families.user_data.examples import ColumnRoles, Examples
from tasksuite.families.user_data.metadata import DatasetMetadata
from tasksuite.families.user_data.preprocessing_options import PreprocessingOptions


@runtime_checkable
class HasMetadata(Protocol):
    """A family whose preprocessor, target scaling and splits are fitted on a user's data set, and stored by a run."""

    @property
    def path(self) -> str:
        """The path of the data set, or "" if it is in memory."""

    @property
    def name(self) -> str:
        """The resolved path of the data set, or `IN_MEMORY`."""

    @property
    def metadata(self) -> DatasetMetadata:
        """The stored metadata if there is any. Otherwise it is fitted, which reads the data set."""

    def with_metadata(self, metadata: DatasetMetadata) -> Self:
        """Return a copy that uses `metadata` instead of fitting its own. It reads no data."""

    def extend_metadata(self, metadata: DatasetMetadata) -> Self:
        """Return a copy that uses `metadata`, with its splits updated to this data set's classes or tasks.

        Names that the data set lacks are dropped, and new names are assigned to splits.
        """


@runtime_checkable
class HasExamples(HasMetadata, Protocol):
    """A family that exposes a user's examples before preprocessing, and the options by which they were read."""

    @property
    def examples(self) -> Examples:
        """The examples. The first access reads the data set."""

    @property
    def is_tabular(self) -> bool:
        """Whether the data set is a table or a data frame. It reads no data."""

    @property
    def role_columns(self) -> dict[str, str | tuple[str, ...]]:
        """The column names that each role option, such as `label`, is set to. Roles given as arrays are omitted."""

    @property
    def column_roles(self) -> ColumnRoles:
        """All options that assign roles to columns."""

    @property
    def preprocessing_options(self) -> PreprocessingOptions:
        """All options that select the splits and the preprocessor."""

    @property
    def content_type(self) -> type:
        """The class of the object that holds the data in memory, or NoneType if there is none."""


@runtime_checkable
class ValidatesItems(Protocol):
    """A family that loads its items lazily, and can validate all of them on request."""

    def validate_unique_items(self) -> None:
        """Raise a UsageError if a data set that was too large to deduplicate has two equal inputs."""

    def decode_items(self, split: str) -> None:
        """Decode every item of `split` into the cache, and raise a UsageError for one that is corrupt."""
