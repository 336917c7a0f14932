"""The base class of family wrappers, and helpers that several wrappers share."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self, cast

from tasksuite.core.rng import Stream
from tasksuite.options import Count, Natural, list_non_default_options
from tasksuite.predictions import Prediction
from tasksuite.protocol import (
    Episode,
    EpisodeSizeError,
    Evidence,
    Family,
    Indices,
    Key,
    PrivilegedEpisode,
    Query,
    Round,
    Spec,
    Step,
)
from tasksuite.protocol.capabilities import get_warnings
from tasksuite.sampling.plan import SamplingPlan, get_sampling_plan


@dataclass(frozen=True, kw_only=True)
class FamilyWrapper(Family):
    """A family that transforms the episodes of another.

    A subclass defines `Options`, `find_missing_requirement` and `episodes`. The members of `Family` are delegated to
    `base`, or to `get_source(split)` if they take a split. Capabilities need no delegation, because `get_capability`
    searches the chain. The exception is `get_sampling_plan`: a wrapper defines it only if it can apply its transform to
    pool indices.

    Attributes:
        base: The next inner family, which may be another wrapper.
        options: An instance of this class's `Options`.
    """

    @dataclass(frozen=True)
    class Options:
        """The wrapper's options, which the user sets as `family.KEY`."""

    base: Family
    options: Any
    shots: Natural = field(init=False, repr=False)
    draw: Natural = field(init=False, repr=False)
    train_tasks: Count | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        for family_field in fields(Family):
            object.__setattr__(self, family_field.name, getattr(self.base, family_field.name))

    @classmethod
    def find_missing_requirement(cls, option_name: str, family: Family) -> str | None:
        """Return what `option_name` needs and `family` does not have, such as "numeric inputs", or None."""
        return None

    @classmethod
    def validate_combination(cls, option_names: Collection[str]) -> None:
        """Raise a `UsageError` if this wrapper conflicts with any of the wrapper options that are set."""

    @classmethod
    def is_enabled(cls, options: Any) -> bool:
        """Return whether the wrapper changes episodes under `options`, an instance of its `Options`."""
        return bool(list_non_default_options(options))

    @classmethod
    def list_disabled_warnings(cls, options: Any) -> tuple[str, ...]:
        """Return warnings about the `options` that are set although `is_enabled` is False."""
        return ()

    def get_source(self, split: str) -> Family:
        """Return the family whose episodes of `split` are transformed: `base`, or a resized copy of it."""
        return self.base

    @property
    def version(self) -> int:  # type: ignore[override]
        return self.base.version

    @property
    def splits(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.base.splits

    @property
    def extra_splits(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.base.extra_splits

    @property
    def spec(self) -> Spec:
        return self.base.spec

    @property
    def size(self) -> tuple[int | None, int | None]:
        return self.base.size

    def validate_split(self, split: str) -> dict[str, int]:
        return self.get_source(split).validate_split(split)

    def streams(self, split: str, indices: Indices) -> tuple[Stream, Stream]:
        return self.get_source(split).streams(split, indices)

    def with_size(self, ways: Count | None = None, shots: Natural | None = None) -> Self:
        return replace(self, base=self.base.with_size(ways, shots))

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """Return the same wrappers around a copy of the innermost family with other values for its options."""
        return replace(self, base=self.base.with_options(options))


@dataclass(frozen=True, kw_only=True)
class DisabledWrapper(FamilyWrapper):
    """An identity wrapper that retains the options of a wrapper that is switched off, so that they can be read back.

    Examples are `distractors` without `unlabelled`, and `unlabelled=0` on a family whose default is 5.

    Attributes:
        warnings: Sentences to append to the warnings of every split.
    """

    warnings: tuple[str, ...] = ()

    def episodes(self, split: str, indices: Indices) -> Episode:
        return self.base.episodes(split, indices)

    def get_sampling_plan(self, split: str) -> SamplingPlan | None:
        return get_sampling_plan(self.base, split)

    def notes(self, split: str) -> tuple[str, ...]:
        """Return the warnings of `base`, followed by this wrapper's own."""
        return (*get_warnings(self.base, split), *self.warnings)


class TransformedEpisode(NamedTuple):
    """A multi-round episode whose messages pass through one function each."""

    episode: Episode
    transform_evidence: Callable[[Evidence], Evidence]
    transform_query: Callable[[Query], Query]
    transform_key: Callable[[Key], Key]

    def start(self) -> tuple[Evidence, Query]:
        return self._transform_messages(*self.episode.start())

    def step(self, prediction: Prediction, stream: Stream) -> Step:
        step = self.episode.step(prediction, stream)
        next_messages = None if step.following is None else self._transform_messages(*step.following)
        return step._replace(key=self.transform_key(step.key), following=next_messages)

    def get_privileged_info(self) -> Any:
        return cast(PrivilegedEpisode, self.episode).get_privileged_info()

    def _transform_messages(self, evidence: Evidence, query: Query) -> tuple[Evidence, Query]:
        return self.transform_evidence(evidence), self.transform_query(query)


def _return_unchanged[Message](message: Message) -> Message:
    return message


def transform_episode(
    episode: Episode,
    *,
    evidence: Callable[[Evidence], Evidence] = _return_unchanged,
    query: Callable[[Query], Query] = _return_unchanged,
    key: Callable[[Key], Key] = _return_unchanged,
) -> Episode:
    """Apply the functions `evidence`, `query` and `key` to those messages of every round. A `Round` stays a `Round`."""
    if isinstance(episode, Round):
        return Round(evidence(episode.support), query(episode.query), key(episode.key))
    return TransformedEpisode(episode, evidence, query, key)


@contextmanager
def replace_size_remedy(remedy: str) -> Iterator[None]:
    """Re-raise an `EpisodeSizeError` with `remedy`, for a wrapper whose options determine the size of its source."""
    try:
        yield
    except EpisodeSizeError as error:
        raise EpisodeSizeError(error.cause, remedy) from None
