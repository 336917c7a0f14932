"""The base class of task distributions, and the `Spec` that describes one to a learner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self, runtime_checkable

import torch
from gymnasium import Space
from torch import Tensor

from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.core.rng import Stream
from tasksuite.options import Count, Natural, replace_options
from tasksuite.protocol import capabilities, hook_results
from tasksuite.protocol.capabilities import get_capability
from tasksuite.protocol.dataset import EpisodeDataset
from tasksuite.protocol.messages import Episode, Indices, Round


@dataclass(frozen=True)
class Spec:
    """Everything that a learner may know about a family before it observes a task.

    Attributes:
        inputs: The space of one input.
        targets: The space of one target or action.
        feedback: Whether the learner receives true labels, or rewards for its own actions.
        prior: Public knowledge of the task distribution. See `tasksuite.protocol.priors`.
        secret: The kind of privileged information that the episodes offer: `EXPERT`, `PROGRAM` or None.
        descriptions: The space of a class description in the first evidence, or None if there are none.
        picks: Whether the learner selects the items to label (active learning).
    """

    inputs: Space[Any]
    targets: Space[Any]
    feedback: Literal["labels", "rewards"] = "labels"
    prior: object = None
    secret: str | None = None
    descriptions: Space[Any] | None = None
    picks: bool = False


class EpisodeSizeError(UsageError):
    """A split has too few classes or items for the requested episode size.

    A wrapper that enlarges the episodes replaces `remedy` with one that names its own options.

    Attributes:
        cause: Sentences that state the requested and the available sizes.
        remedy: A sentence that names the options to change.
    """

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause} {remedy}")
        self.cause = cause
        self.remedy = remedy

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.remedy)


@dataclass(frozen=True)
class Family(ABC):
    """A distribution over tasks.

    A subclass is a frozen dataclass whose fields are its options. It implements `spec` and `episodes`, and adds the
    field `ways` if its tasks have classes or arms. It may also define the methods of any protocol in
    `tasksuite.protocol.capabilities`, such as `ceiling`, `strata`, `paint` or `read`.

    Attributes:
        version: Incremented whenever the tasks or their scoring change.
        splits: The names of the disjoint splits.
        extra_splits: The names of further splits that overlap those, such as "all".
    """

    version: ClassVar[int] = 1
    splits: ClassVar[tuple[str, ...]] = ("train", "val", "test")
    extra_splits: ClassVar[tuple[str, ...]] = ()

    shots: Natural = 1
    """Number of support examples per class, or per task if there are no classes."""
    draw: Natural = 0
    """Seed of the data sampled within each task. Another value keeps the tasks and resamples their examples."""
    train_tasks: Count | None = field(default=None, kw_only=True)
    """Number of distinct training tasks, which repeat with newly sampled data. None means no limit."""

    @property
    @abstractmethod
    def spec(self) -> Spec:
        """The spaces and the kind of feedback."""

    @abstractmethod
    def episodes(self, split: str, indices: Indices) -> Episode:
        """Sample a batch of episodes.

        Args:
            split: The name of the split.
            indices: One index per task. Task `i` must depend only on the options, `split` and `i`.

        Returns:
            The batch. A supervised episode is a `Round`.
        """

    def validate_split(self, split: str) -> dict[str, int]:
        """Check that `split` exists and has enough data for an episode.

        Returns:
            The item count of each class that is excluded because it is too small.

        Raises:
            UsageError: If `split` is unknown.
            EpisodeSizeError: If the split cannot fill an episode.
        """
        split_names = self.splits + self.extra_splits
        if split not in split_names:
            raise create_unknown_name_error("split", split, split_names)
        return {}

    def get_split_info(self, split: str) -> SplitInfo:
        """Return the excluded classes, episode limit, warnings, caveat and checksum of `split`."""
        return SplitInfo(self, split)

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        """Yield the options that have no effect under `usage`. An override need not call `super`.

        The library also calls this method of each base class.
        """
        if not usage.is_training:
            yield Unused("train_tasks", reason="it applies only to the train split")

    def streams(self, split: str, indices: Indices) -> tuple[Stream, Stream]:
        """Return two random streams of shape `task`: one to sample each task, and one to sample its data.

        Raises:
            UsageError: If `split` is unknown.
        """
        Family.validate_split(self, split)
        indices = torch.as_tensor(indices, dtype=torch.int64)
        task_stream = Stream.of(split, indices)
        data_stream = task_stream.fork(f"draw {self.draw}")
        if split == "train" and self.train_tasks:
            task_stream = Stream.of(split, indices % self.train_tasks)
        return task_stream, data_stream

    def dataset(self, split: str, episodes: int) -> EpisodeDataset:
        """Return episodes 0 to `episodes - 1` of `split` as a PyTorch `Dataset`, for a `DataLoader`.

        Raises:
            UsageError: If the split cannot fill an episode, or the episodes have more than one round.
        """
        self.validate_split(split)
        return EpisodeDataset(partial(self.episodes, split), episodes)

    @property
    def size(self) -> tuple[int | None, int | None]:
        """The ways and the shots. Ways are None without classes or arms, and both are None if they vary by episode."""
        return vars(self).get("ways"), self.shots

    def with_size(self, ways: Count | None = None, shots: Natural | None = None) -> Self:
        """Return a copy with other ways or shots. None keeps the current value.

        Raises:
            UsageError: If `ways` is set for a family without classes or arms, or a value is invalid.
        """
        if ways is not None and self.size[0] is None:
            raise UsageError(
                f"{type(self).__name__} has no classes or arms, so it takes no ways; got ways={ways}. "
                "Vary the shots instead."
            )
        sizes = {"ways": ways, "shots": shots}
        return self.with_options({name: value for name, value in sizes.items() if value is not None})

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """Return a copy with other values for the given options.

        Raises:
            UsageError: If an option is unknown or its value is invalid.
        """
        return replace_options(self, options, "family")

    if not TYPE_CHECKING:  # A visible `__getattr__` would make every attribute name pass type checking.

        def __getattr__(self, name):
            """Let users call a documented optional method on any family, including one that only wraps it."""
            if name in _DOCUMENTED_HOOKS and not hasattr(type(self), name):
                return _DOCUMENTED_HOOKS[name](self)
            # Repeating the lookup raises the original error, which may come from within a property.
            return object.__getattribute__(self, name)


@dataclass(frozen=True)
class SplitInfo:
    """Metadata of one split. Each value is computed on access, because some require reading the data."""

    family: Family
    split: str

    @property
    def excluded_classes(self) -> dict[str, int]:
        """The item count of each class that is too small for an episode. It raises as `Family.validate_split` does."""
        return self.family.validate_split(self.split)

    @property
    def max_episodes(self) -> int | None:
        """The number of distinct episodes, or None if unbounded. `evaluate` stops there, to keep `ci95` valid."""
        provider = get_capability(self.family, capabilities.HasEpisodeLimit, self.split)
        episode_count = None if provider is None else provider.most_episodes(self.split)
        return None if episode_count is None else hook_results.parse_max_episodes(episode_count)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Warnings about how the data were read."""
        return capabilities.get_warnings(self.family, self.split)

    @property
    def caveat(self) -> str:
        """A sentence that every result includes, for example that the data are a partial copy, or ""."""
        provider = get_capability(self.family, capabilities.HasCaveat)
        return "" if provider is None else provider.get_caveat(self.split)

    @property
    def checksum(self) -> str:
        """The checksum of the family's source file, or "" if it has none. A pool has its own checksum."""
        return capabilities.get_checksum(self.family)


@runtime_checkable
class HasClassificationFamily(Protocol):
    """A generative family whose targets are the inputs of a classification family."""

    @property
    def classification_family(self) -> Family:
        """The classification family whose input images this generative family uses as its targets."""


def is_wrapped(family: object) -> bool:
    """Return whether `family` is a wrapper around another family."""
    return isinstance(family, capabilities.WrapsFamily)


def get_base_family(family: Family) -> Family:
    """Return the innermost family of a wrapper chain, which has the registered name and the non-wrapper options."""
    while isinstance(family, capabilities.WrapsFamily):
        family = family.base
    return family


def get_classification_family(family: Family) -> Family:
    """Return the family whose inputs are the targets of `family` if it generates images, and otherwise `family`."""
    provider = get_capability(family, HasClassificationFamily)
    return family if provider is None else provider.classification_family


def get_max_ways(family: Family) -> int | None:
    """Return the largest number of ways in an episode, or None if the family has no classes or arms."""
    provider = get_capability(family, capabilities.HasMaxWays)
    return family.size[0] if provider is None else provider.max_ways


def get_default_shots(family: Family) -> int:
    """Return the number of shots that the family has if the user does not set `shots`."""
    provider = get_capability(family, capabilities.HasDefaultShots)
    return type(get_base_family(family)).shots if provider is None else provider.default_shots


def get_solved_episodes(family: Family, split: str, indices: Indices) -> tuple[Round, Tensor]:
    """Sample episodes together with the programs that generate their targets.

    Returns:
        The episodes after any wrappers, and the programs, of shape `task opcode`.

    Raises:
        UsageError: If the family does not define `solved`.
    """
    provider = get_capability(family, capabilities.HasPrograms, split)
    if provider is None:
        class_name = type(get_base_family(family)).__name__
        raise UsageError(f"{class_name} does not provide the programs of its tasks. Define solved(split, indices).")
    episode, programs = provider.solved(split, indices)
    if not is_wrapped(family):
        return episode, programs
    transformed_episode = family.episodes(split, indices)
    assert isinstance(transformed_episode, Round), "Only a single-round episode exposes its program."
    return transformed_episode, programs


def _get_member(protocol: type, name: str, default: Any, family: Family) -> Any:
    """Return the attribute `name` of the family in the wrapper chain that implements `protocol`, or `default`."""
    provider = get_capability(family, protocol)
    return default if provider is None else getattr(provider, name)


def _raise_not_implemented(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "This family has no file format of its own: it does not implement the hook `read` or `written`."
    )


# For each optional member in the manual, a function that resolves it on a family that does not define it.
_DOCUMENTED_HOOKS: Mapping[str, Callable[[Family], Any]] = {
    "ceiling": lambda family: partial(capabilities.get_ceiling, family),
    "strata": lambda family: partial(capabilities.get_strata, family),
    "notes": lambda family: partial(capabilities.get_warnings, family),
    "paint": lambda family: partial(capabilities.paint_episode, family),
    "solved": lambda family: partial(get_solved_episodes, family),
    "read": partial(_get_member, capabilities.ReadsFiles, "read", _raise_not_implemented),
    "answers": partial(_get_member, capabilities.FormatsAnswers, "answers", lambda *args, **kwargs: None),
    "written": partial(_get_member, capabilities.WritesFiles, "written", _raise_not_implemented),
    "suffix": partial(_get_member, capabilities.WritesFiles, "suffix", ""),
}
