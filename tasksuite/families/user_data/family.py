"""The family of a user's own data set: class directories, a table, or data in memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.core.rng import Stream
from tasksuite.families.photo_family import augment_photos
from tasksuite.families.user_data.array_items import PROBE_COUNT
from tasksuite.families.user_data.capabilities import HasMetadata
from tasksuite.families.user_data.collection import ExampleCollection
from tasksuite.families.user_data.contents import is_too_large, read_contents
from tasksuite.families.user_data.data_source import IN_MEMORY, DataSource, select_array_roles
from tasksuite.families.user_data.examples import ColumnRoles, Examples
from tasksuite.families.user_data.image_preprocessor import ImagePreprocessor
from tasksuite.families.user_data.image_reader import ImageReader
from tasksuite.families.user_data.metadata import DatasetMetadata
from tasksuite.families.user_data.preprocessing_options import PreprocessingOptions
from tasksuite.families.user_data.preprocessors import (
    create_preprocessor_for_space,
    describe_preprocessor,
    list_scale_warnings,
)
from tasksuite.options import HIDDEN, list_non_default_options
from tasksuite.protocol import (
    EpisodeSizeError,
    Family,
    Spec,
    get_base_family,
    get_capability,
    get_classification_family,
    has_light_strokes,
)
from tasksuite.readers.image_files import compute_cache_key
from tasksuite.readers.splitting import SPLITS
from tasksuite.readers.table_formats import is_table_path
from tasksuite.samplers import Even, Sampler, Valued
from tasksuite.sampling.grouped_samplers import ByGroup, ByTime
from tasksuite.sampling.plan import SamplingPlan
from tasksuite.sampling.pool_family import PoolFamily
from tasksuite.sampling.pools import Pool

MAX_PRELOADED_FILE_COUNT = 20_000  # A split with at most this many image files is decoded before training or scoring.
_DEFAULT_REGRESSION_SHOTS = 5


@dataclass(frozen=True)
class UserDataFamily(PoolFamily, PreprocessingOptions, ColumnRoles):
    """A directory or zip of class directories, a table, or data in memory. Nothing is read until it is needed.

    It implements `HasMetadata`, `HasExamples` and `ValidatesItems`, which document those members.
    """

    supports_device_sampling: ClassVar[bool] = False

    path: str = ""
    """The path of the data set. It is empty for data in memory."""
    data_source: DataSource = field(default_factory=DataSource, repr=False, metadata=HIDDEN)
    stored_metadata: DatasetMetadata | None = field(default=None, repr=False, compare=False, metadata=HIDDEN)

    extra_splits = ("all",)

    @staticmethod
    def from_memory(content: Any, options: Mapping[str, Any]) -> tuple[UserDataFamily, dict[str, Any]]:
        """Create a family from data in memory.

        Args:
            content: A data frame, arrays, a list, a dict or a torch data set.
            options: The family's options. Roles such as `label` can hold one value for each example.

        Returns:
            The family with default options, and `options` with a placeholder such as `(label)` for each such array.
        """
        role_values = select_array_roles(options)
        placeholders = {role: f"({role})" for role in role_values}
        return UserDataFamily(data_source=DataSource(content, role_values)), {**options, **placeholders}

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties."""
        return {option.name: getattr(self, option.name) for option in fields(self)}

    def _extract_options[Options: (ColumnRoles, PreprocessingOptions)](self, options_class: type[Options]) -> Options:
        """Return the options that `options_class` declares, as an instance of it."""
        return options_class(**{option.name: getattr(self, option.name) for option in fields(options_class)})

    @property
    def column_roles(self) -> ColumnRoles:
        return self._extract_options(ColumnRoles)

    @property
    def preprocessing_options(self) -> PreprocessingOptions:
        return self._extract_options(PreprocessingOptions)

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """Return a copy with `options`. Changing a role or a preprocessing option discards the stored metadata."""
        family = super().with_options(options)
        if family.partition and family.partition != self.partition:
            partition_directory = Path(family.partition).expanduser()
            if partition_directory.is_dir():
                family = replace(family, partition=str(partition_directory.resolve()))
        if family.is_regression:
            if not self.is_regression and "shots" not in (*options, *list_non_default_options(self)):
                family = replace(family, shots=family.default_shots)
            if "ways" in list_non_default_options(family):
                raise UsageError(
                    f"Regression tasks take no ways; got family.ways={family.ways}. Vary the shots instead."
                )
        if family.column_roles == self.column_roles and family.preprocessing_options == self.preprocessing_options:
            return family
        return replace(family, stored_metadata=None)

    def with_metadata(self, metadata: DatasetMetadata) -> Self:
        return replace(self, stored_metadata=metadata)

    def extend_metadata(self, metadata: DatasetMetadata) -> Self:
        """Return a copy that uses a run's `metadata`, with its splits updated to this data set's classes or tasks."""
        return self.with_metadata(self.with_metadata(metadata).collection.metadata)

    @property
    def default_shots(self) -> int:
        return _DEFAULT_REGRESSION_SHOTS if self.is_regression else type(self).shots

    @property
    def is_regression(self) -> bool:
        """Whether the targets are numbers, and not classes."""
        if self.target or self.label or not self.task:
            return bool(self.target)
        # Only `task` is set, so the labels or targets came with the inputs in memory.
        if self.stored_metadata:
            return bool(self.stored_metadata.scaling)
        return self.data_source.content is not None and self.examples.target_count > 0

    @property
    def name(self) -> str:
        return str(Path(self.path).expanduser().resolve()) if self.path else IN_MEMORY

    @property
    def is_tabular(self) -> bool:
        return is_table_path(Path(self.name)) if self.path else hasattr(self.data_source.content, "columns")

    @property
    def content_type(self) -> type:
        return type(self.data_source.content)

    @property
    def role_columns(self) -> dict[str, Any]:
        """The column names that each role option, such as `label`, is set to. Roles given as arrays are omitted."""
        columns_by_role = {}
        for role in list_non_default_options(self.column_roles):
            value = getattr(self, role)
            placeholder = f"({role})"
            if role != "class_depth" and value not in (placeholder, (placeholder,)):
                columns_by_role[role] = value
        return columns_by_role

    @property
    def examples(self) -> Examples:
        if self.stored_metadata and self.path and not Path(self.path).exists():
            raise UsageError(
                f"There is no file or directory {self.path}. If the run's data moved, give their path: --family PATH"
            )
        return self.data_source.get_examples(self.path, self.column_roles, self.partition)

    @cached_property
    def collection(self) -> ExampleCollection:
        """The split and deduplicated examples. Copies of the family that differ only in episode sizes share them."""
        cache = self.data_source.collection_cache
        key = self.path, self.column_roles, self.preprocessing_options, id(self.stored_metadata)
        if key not in cache:
            collection = ExampleCollection(self.examples, self.preprocessing_options, self.stored_metadata)
            cache[key] = collection, self.stored_metadata  # The reference keeps another object from reusing its id.
        return cache[key][0]

    @property
    def metadata(self) -> DatasetMetadata:
        """The stored or fitted preprocessing and splits. For data in memory, the first access adds a content hash."""
        metadata = self.stored_metadata or self.collection.metadata
        if self.data_source.content is not None and not metadata.content:
            pool = self.pool("all")
            metadata.content = compute_cache_key([pool.checksum, *pool.names, *self._hash_unprobed_items()])
        return metadata

    def _hash_unprobed_items(self) -> list[int]:
        """Return a digest of every item of a list, `Dataset` or memory map, whose pool checksum samples only a few.

        The result is empty if that checksum already covers every item, or if the data set is too large to load.
        """
        examples = self.examples
        is_covered = type(examples.inputs) is np.ndarray or len(examples) <= PROBE_COUNT
        if examples.kind != "arrays" or is_covered or is_too_large(examples):
            return []
        return read_contents(examples, None).digests.tolist()

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        """Yield the options that these inputs ignore. `DatasetMetadata.fit` refuses those that depend on the data."""
        if "ways" in usage.option_names and self.is_regression:
            yield Unused("ways", reason="these tasks have values and no classes")
        if self.stored_metadata:
            has_images = isinstance(self.stored_metadata.inputs, ImagePreprocessor)
        else:
            has_images = not self.is_tabular or self.file is not None
        if not has_images:
            yield Unused("image_size", "fit", reason="it is for images, which these data lack")

    @property
    def dataset_id(self) -> object:
        """A value that identifies the data set: its absolute path, or the content hash of data in memory."""
        return self.name if self.path else self.metadata.content

    @property
    def spec(self) -> Spec:
        return (self.stored_metadata or self.collection.metadata).spec

    @property
    def splits(self) -> tuple[str, ...]:  # type: ignore[override]
        """The splits that are not empty."""
        if self.stored_metadata:
            return tuple(split for split in SPLITS if split in self.stored_metadata.splits)
        return self.collection.splits

    @property
    def size(self) -> tuple[int | None, int | None]:
        return (None, self.shots) if self.is_regression else super().size

    @property
    def max_ways(self) -> int | None:
        return None if self.is_regression else super().max_ways

    def pool(self, split: str) -> Pool:
        if split not in SPLITS + self.extra_splits:
            raise create_unknown_name_error("split", split, SPLITS + self.extra_splits)
        if split not in self.collection.splits + self.extra_splits:
            raise UsageError(f"{self.name} has nothing in the {split} split. {self._suggest_other_splits(split)}")
        return self.collection.get_pool(split)

    def _suggest_other_splits(self, split: str) -> str:
        """Return the remedy for an empty or too small `split`, with the number of classes or tasks in each split."""
        names_by_split = self.collection.metadata.splits
        counts = ", ".join(f"{len(names_by_split.get(name, ()))} in {name}" for name in SPLITS)
        alternative = ", or use the split `all` if the learner was not trained on them" if split == "test" else ""
        return f"It has {counts}: choose others with family.val and family.test{alternative}."

    def validate_split(self, split: str) -> dict[str, int]:
        # Errors in the data or the options are raised here, so that they get no suggestion about the splits.
        self.pool(split)
        self.dealing()
        try:
            return super().validate_split(split)
        except EpisodeSizeError as error:
            if split not in SPLITS:
                raise
            raise EpisodeSizeError(error.cause, f"{error.remedy} {self._suggest_other_splits(split)}") from None

    def validate_unique_items(self) -> None:
        self.collection.validate_unique_items()

    def decode_items(self, split: str) -> None:
        self.collection.decode_pool(self.pool(split))

    def preload_split(self, split: str) -> None:
        """Decode a split of image files unless it is large, so that a corrupt file is reported early."""
        pool = self.get_active_pool(split)
        if self.collection.examples.kind == "files" and len(pool.items) <= MAX_PRELOADED_FILE_COUNT:
            self.collection.decode_pool(pool)

    def notes(self, split: str) -> tuple[str, ...]:
        """Return the warnings about how the data set was read, followed by those of the sampler for `split`."""
        preprocessor_warnings = describe_preprocessor(self.collection.metadata.inputs)
        return *self.collection.warnings, *preprocessor_warnings, *self._scale_warnings, *super().notes(split)

    @cached_property
    def _scale_warnings(self) -> list[str]:
        """Warnings that the inputs differ in magnitude from those on which the stored metadata was fitted."""
        if self.stored_metadata is None:
            return []
        return list_scale_warnings(self.stored_metadata.inputs, self.collection.examples)

    def dealing(self) -> Sampler:
        """Return the episode sampler, which separates the support from the queries by `time` or `group` if set."""
        default_sampler = super().dealing()
        sampler_class: type[Even] = Even
        if self.time:
            sampler_class = ByTime
        elif self.group and self.collection.has_inner_groups:
            sampler_class = ByGroup
        elif not self.is_regression:
            return default_sampler
        if type(default_sampler) is not Even:
            raise UsageError(
                "family.shot_ratio, family.query_ratio and family.sampler apply only to classification with no "
                "family.group or family.time, whose own samplers keep the support and the queries apart. Unset them."
            )
        if self.is_regression:
            return Valued(sampler_class(1, self.shots, self.queries))
        return sampler_class(self.ways, self.shots, self.queries)

    def get_sampling_plan(self, split: str) -> SamplingPlan | None:
        """Return the sampling plan. If items have tags, such as groups, training must sample from the entire pool."""
        plan = super().get_sampling_plan(split)
        return plan._replace(allows_subpools=False) if plan and plan.pool.tags else plan

    def augment_items(self, x: Tensor, stream: Stream) -> Tensor:
        """Augment photographs. Mirroring or colour jitter could change the class of a spectrogram or of other bands."""
        preprocessor = self.metadata.inputs
        if not isinstance(preprocessor, ImagePreprocessor):
            return x
        is_augmented = preprocessor.shape[0] == 3 or preprocessor.format_1_decoding  # Format 1 augmented every image.
        return augment_photos(x, stream) if is_augmented else x


def get_input_metadata(family: Family) -> DatasetMetadata:
    """Return the metadata that converts a user's inputs for a learner trained on `family`, which can be any family."""
    family = get_classification_family(family)
    space = family.spec.inputs
    user_data = get_capability(family, HasMetadata)
    image_reader = getattr(get_base_family(family), "image_reader", None)
    if user_data is not None:
        metadata = user_data.metadata
    elif isinstance(image_reader, ImageReader):
        metadata = DatasetMetadata(inputs=image_reader.preprocessor)
    else:
        metadata = DatasetMetadata(inputs=create_preprocessor_for_space(space, has_light_strokes(family)))
    preprocessor = metadata.inputs
    if isinstance(preprocessor, ImagePreprocessor) and preprocessor.shape != space.shape:  # `family.image` resizes.
        return metadata.model_copy(update={"inputs": preprocessor.model_copy(update={"shape": space.shape})})
    return metadata
