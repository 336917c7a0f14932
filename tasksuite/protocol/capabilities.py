"""Optional behaviour of a family, as structural protocols.

A family has a capability if it defines the protocol's members. It needs no base class and no registration.
`get_capability` searches the wrapper chain, so a wrapper keeps every capability that it does not override. The other
functions here read one capability each, and return a default if no family of the chain has it.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, cast, runtime_checkable

from torch import Tensor

from tasksuite.predictions import Prediction
from tasksuite.protocol import hook_results
from tasksuite.protocol.messages import Indices, Round
from tasksuite.protocol.user_io import Answer, Given, Shown

if TYPE_CHECKING:
    from matplotlib.figure import FigureBase

DEFAULT_MAX_BATCH_SIZE = 2**11


@runtime_checkable
class WrapsFamily(Protocol):
    """A family that wraps another family. See `tasksuite.wrappers.base.FamilyWrapper`."""

    @property
    def base(self) -> Any:
        """The next inner family."""

    def get_source(self, split: str) -> Any:
        """Return the family whose episodes of `split` are transformed: `base`, or a resized copy of it."""


def get_capability[Capability](
    family: object, protocol: type[Capability] | Callable[..., Capability], split: str | None = None
) -> Capability | None:
    """Find the outermost family of a wrapper chain that implements `protocol`.

    Args:
        family: A family, with or without wrappers.
        protocol: A runtime-checkable protocol, or a wrapper class. No property is evaluated to test it.
        split: Pass it for a capability whose result depends on the episodes' ways or shots. The search then follows
            the resized families from which the wrappers sample that split.

    Returns:
        `family`, a family that it wraps, or None if none of them implements `protocol`.
    """
    while not isinstance(family, cast(type, protocol)):
        if not isinstance(family, WrapsFamily):
            return None
        family = family.base if split is None else family.get_source(split)
    return cast(Capability, family)


# Scoring


@runtime_checkable
class HasCeiling(Protocol):
    """A family on which even an oracle cannot reach the perfect score."""

    def ceiling(self, split: str, indices: Indices) -> Tensor | None:
        """Return an oracle's expected main metric, of shape `task`, or None if a perfect prediction is possible."""


def get_ceiling(family: object, split: str, indices: Indices) -> Tensor | None:
    """Return an oracle's expected main metric, of shape `task`, or None if a perfect prediction is possible.

    Raises:
        UsageError: If the family's `ceiling` returns anything but None or one finite number per task.
    """
    provider = get_capability(family, HasCeiling, split)
    scores = None if provider is None else provider.ceiling(split, indices)
    return None if scores is None else hook_results.parse_ceiling(scores, len(indices))


@runtime_checkable
class HasStrata(Protocol):
    """A family whose score is also reported for subsets of its tasks."""

    def strata(self, split: str, indices: Indices) -> dict[str, Tensor]:
        """Return a boolean membership mask of shape `task` for each named subset."""


def get_strata(family: object, split: str, indices: Indices) -> dict[str, Tensor]:
    """Return a boolean mask of shape `task` for each subset of tasks that is scored separately.

    Raises:
        UsageError: If the family's `strata` returns anything but a dict of masks with one entry per task.
    """
    provider = get_capability(family, HasStrata, split)
    return {} if provider is None else hook_results.parse_strata(provider.strata(split, indices), len(indices))


@runtime_checkable
class HasSamplingUnits(Protocol):
    """A family whose episodes reuse a finite set of subjects, classes or goals, and so are correlated.

    `Pooled` and `PoolFamily` implement it.
    """

    def get_sampling_units(self, split: str, indices: Indices) -> Tensor | None:
        """Identify the held-out subjects, classes, goals or programs that each episode samples.

        Episodes that share a unit are correlated, and `ci95` accounts for that.

        Args:
            split: The name of the split.
            indices: The episode indices.

        Returns:
            Non-negative integer IDs of shape `episode`, or `episode slot` if an episode has several units. Column `j`
            is then the unit of label `j`, and -1 pads a row. A unit has the same ID at any ways and shots. None means
            that episodes are independent draws from the full task distribution.
        """


def get_sampling_units(family: object, split: str, indices: Indices) -> Tensor | None:
    """Return the IDs of the subjects, classes or goals that each episode samples, or None for independent episodes.

    Episodes that share an ID are correlated, which confidence intervals account for.
    """
    provider = get_capability(family, HasSamplingUnits, split)
    ids = None if provider is None else provider.get_sampling_units(split, indices)
    return None if ids is None else hook_results.parse_sampling_units(ids)


@runtime_checkable
class HasRankingMetric(Protocol):
    """A family on which studies rank learners by a metric other than the main one."""

    @property
    def ranking_metric(self) -> str:
        """The name of the metric to maximize."""


def get_ranking_metric(family: object) -> str:
    """Return the name of the metric by which studies rank learners, or "" for the main metric."""
    provider = get_capability(family, HasRankingMetric)
    return "" if provider is None else provider.ranking_metric


@runtime_checkable
class HasPrograms(Protocol):
    """A family whose tasks are programs. Its `spec.secret`, the kind of privileged information, is `PROGRAM`."""

    def solved(self, split: str, indices: Indices) -> tuple[Round, Tensor]:
        """Return the episodes, and the ground-truth program of each task as integers of shape `task opcode`."""


# Split metadata, which `Family.get_split_info` collects


@runtime_checkable
class HasNotes(Protocol):
    """A family with warnings about how its data were read."""

    def notes(self, split: str) -> tuple[str, ...]:
        """Return the warnings for `split`, as complete sentences."""


def get_warnings(family: object, split: str) -> tuple[str, ...]:
    """Return the warnings about how the data of `split` were read."""
    provider = get_capability(family, HasNotes)
    return () if provider is None else hook_results.parse_warnings(provider.notes(split))


@runtime_checkable
class HasCaveat(Protocol):
    """A family whose results need a qualification, for example because its data are a partial copy."""

    def get_caveat(self, split: str) -> str:
        """Return the sentence that every result on `split` includes, or ""."""


@runtime_checkable
class HasEpisodeLimit(Protocol):
    """A family with a finite number of distinct episodes."""

    def most_episodes(self, split: str) -> int | None:
        """Return the number of distinct episodes in `split`, or None if it is unbounded."""


@runtime_checkable
class HasChecksum(Protocol):
    """A family whose tasks come from a file that no `Pool` of items covers, such as a file of Karel programs."""

    @property
    def checksum(self) -> str:
        """The checksum of the file from which the family reads its tasks."""


def get_checksum(family: object) -> str:
    """Return the checksum of the family's source file, or "" if it has none. A pool has its own checksum."""
    provider = get_capability(family, HasChecksum)
    return "" if provider is None else provider.checksum


@runtime_checkable
class PreloadsSplits(Protocol):
    """A family that reads its files lazily."""

    def preload_split(self, split: str) -> None:
        """Read the files of `split`, so that a corrupt one raises an error before training or evaluation starts."""


def preload_split(family: object, split: str) -> None:
    """Read the files of `split` now, if the family reads them lazily."""
    provider = get_capability(family, PreloadsSplits, split)
    if provider is not None:
        provider.preload_split(split)


# Episode sizes and options


@runtime_checkable
class HasMaxWays(Protocol):
    """A family whose largest number of ways differs from `size[0]`."""

    @property
    def max_ways(self) -> int | None:
        """The largest number of ways in an episode, or None if the targets are not choices."""


@runtime_checkable
class HasDefaultShots(Protocol):
    """A family whose default number of shots depends on its data."""

    @property
    def default_shots(self) -> int:
        """The number of shots if the user does not set `shots`."""


@runtime_checkable
class HasBatchLimit(Protocol):
    """A family whose episodes need too much memory for `DEFAULT_MAX_BATCH_SIZE` tasks."""

    @property
    def max_batch_size(self) -> int:
        """The largest number of tasks that evaluation plays in one batch."""


def get_max_batch_size(family: object) -> int:
    """Return the largest number of tasks that evaluation plays in one batch."""
    provider = get_capability(family, HasBatchLimit)
    return DEFAULT_MAX_BATCH_SIZE if provider is None else provider.max_batch_size


@runtime_checkable
class HasOnlineEpisodes(Protocol):
    """A family whose episodes can be a fixed sequence of rounds."""

    @property
    def online(self) -> bool:
        """Whether an episode has many rounds, none of which depends on a prediction."""


def is_online(family: object) -> bool:
    """Return whether an episode has many rounds, none of which depends on a prediction."""
    provider = get_capability(family, HasOnlineEpisodes)
    return provider is not None and bool(provider.online)


@runtime_checkable
class HasWrapperDefaults(Protocol):
    """A family that enables a wrapper option by default, as `omniglot-semi` enables `unlabelled`."""

    @property
    def wrapper_defaults(self) -> Mapping[str, Any]:
        """The family's default values for wrapper options."""


def get_wrapper_defaults(family: object) -> Mapping[str, Any]:
    """Return the family's default values for wrapper options."""
    provider = get_capability(family, HasWrapperDefaults)
    return {} if provider is None else provider.wrapper_defaults


# Figures


@runtime_checkable
class Plottable(Protocol):
    """A family that draws its own figure for `show` and reports."""

    def paint(self, figure: FigureBase, shown: Shown) -> bool:
        """Draw one task on `figure` and return True, or return False to use the default figure for its spaces."""


def paint_episode(family: object, figure: FigureBase, shown: Shown) -> bool:
    """Let the family draw one task on `figure`, and return whether it did."""
    provider = get_capability(family, Plottable)
    return provider is not None and provider.paint(figure, shown)


@runtime_checkable
class HasTrueDistribution(Protocol):
    """A generative family that knows the density of each task."""

    def get_true_distribution(self, split: str, indices: Indices) -> Prediction | None:
        """Return the distribution from which each task's examples are drawn, for figures."""


def get_true_distribution(family: object, split: str, indices: Indices) -> Prediction | None:
    """Return the distribution from which each task's examples are drawn, or None if it is unknown."""
    provider = get_capability(family, HasTrueDistribution, split)
    return None if provider is None else provider.get_true_distribution(split, indices)


@runtime_checkable
class HasStrokePolarity(Protocol):
    """A family of line drawings."""

    @property
    def has_light_strokes(self) -> bool:
        """Whether its images are light strokes on a dark background."""


def has_light_strokes(family: object) -> bool:
    """Return whether the family's images are light strokes on a dark background."""
    provider = get_capability(family, HasStrokePolarity)
    return provider is not None and provider.has_light_strokes


# The user's files, for `predict` and `generate`


@runtime_checkable
class ReadsFiles(Protocol):
    """A family with its own file layout for a user's support and queries."""

    def read(self, source: Any, /, answered: bool) -> Given:
        """Parse `source` into tensors. `answered` is True for a support set, whose examples must have targets."""


@runtime_checkable
class FormatsAnswers(Protocol):
    """A family that converts predictions to the user's units or formats."""

    def answers(self, prediction: Prediction, queries: Given, /) -> list[Answer] | None:
        """Return an answer for each of one task's `queries`, or None to use the default for the target space."""


@runtime_checkable
class WritesFiles(Protocol):
    """A family whose generated examples are saved in its own file format."""

    @property
    def suffix(self) -> str:
        """The file name extension, such as ".mid"."""

    def written(self, examples: Tensor, /) -> bytes:
        """Serialize the samples `examples` of `generate` to a file's bytes, in the format that `suffix` names."""


@runtime_checkable
class PreprocessesImages(Protocol):
    """A family that processes its images beyond resizing them."""

    def preprocess_images(self, x: Tensor) -> Tensor:
        """Apply the same processing to a user's images, of shape `item channel height width`."""
