"""Online episodes, in which each item's label is revealed after its prediction (Santoro et al. 2016)."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import Annotated, Self, cast

import torch
from pydantic import Field
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.core.rng import Stream
from tasksuite.options import Count, Natural, as_dict, list_non_default_options
from tasksuite.predictions import Prediction
from tasksuite.protocol import (
    Episode,
    Evidence,
    Family,
    Indices,
    Key,
    Query,
    Round,
    Spec,
    Step,
    get_base_family,
    get_capability,
    get_default_shots,
)
from tasksuite.protocol.runner import Transcript
from tasksuite.sampling.plan import SamplingPlan, get_sampling_plan
from tasksuite.sampling.pool_family import ClassPoolBacked
from tasksuite.spaces import NO_INPUT, Verdict
from tasksuite.wrappers.base import FamilyWrapper, replace_size_remedy

BY_INSTANCE = "by instance"  # The key of the result of `compute_instance_scores` among an evaluation's scores.


class OnlineEpisode:
    """Presents the first `length` queries of `full_round` one per round, each with the previous one's label."""

    def __init__(self, full_round: Round, length: int) -> None:
        self._full_round = full_round
        self._length = min(length, full_round.query.mask.shape[1])
        self._position = 0

    def _get_current_item(self) -> tuple[Query, Key]:
        _, query, key = self._full_round
        item = slice(self._position, self._position + 1)
        return Query(query.x[:, item], query.mask[:, item], query.ways), Key(key.y[:, item], key.reward[:, item])

    def start(self) -> tuple[Evidence, Query]:
        self._position = 0
        query, _ = self._get_current_item()
        return self._full_round.support, query

    def step(self, prediction: Prediction, stream: Stream) -> Step:
        query, key = self._get_current_item()
        self._position += 1
        if self._position >= self._length:
            return Step(key, None)
        next_query, _ = self._get_current_item()
        return Step(key, (Evidence.labelled(query.x, key.y, query.mask, query.ways), next_query))


def _create_conflict_error(option_name: str) -> UsageError:
    return UsageError(
        f"An online episode has no support and sets its own queries, so it takes no family.{option_name}. "
        f"Remove family.{option_name}, or set family.online to 0."
    )


@dataclass(frozen=True, kw_only=True)
class OnlineWrapper(FamilyWrapper):
    """Turns a supervised episode into a sequence of single-item rounds without a support."""

    @dataclass(frozen=True)
    class Options(FamilyWrapper.Options):
        online: Annotated[int, Field(ge=0, le=10_000)] = 0
        """For classification or regression, the length of an online episode, in which items arrive one at a time and
        each label is revealed after its prediction. 0 disables it."""

        def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
            if self.online:
                yield Unused("queries", reason=f"family.online={self.online} sets the number of queries")

    online = True

    options: Options

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shots not in (0, get_default_shots(self.base)):
            raise _create_conflict_error("shots")
        if "queries" in list_non_default_options(get_base_family(self)):
            raise _create_conflict_error("queries")

    @classmethod
    def find_missing_requirement(cls, option_name: str, family: Family) -> str | None:
        spec = family.spec
        is_supervised = spec.feedback == "labels" and spec.inputs != NO_INPUT
        has_fixed_size = family.size[1] is not None
        is_supported = is_supervised and has_fixed_size and not isinstance(spec.targets, Verdict)
        return None if is_supported else "inputs of one size with classes or values"

    @classmethod
    def validate_combination(cls, option_names: Collection[str]) -> None:
        for name in ("descriptions", "query_from", "unlabelled"):
            if name in option_names:
                raise _create_conflict_error(name)

    @cached_property
    def _source(self) -> Family:
        """`base` with 0 shots and up to twice as many queries as the episode's length.

        An episode uses only the first queries, so the surplus makes the number of items per class random.
        """
        length = self.options.online
        way_count = self.base.size[0] or 1
        query_count = length if way_count == 1 else ceil(2 * length / way_count)
        pool_family = get_capability(self.base, ClassPoolBacked)
        if pool_family is not None and way_count > 1:
            median_class_size = min(int(pool_family.get_active_pool(split).sizes.median()) for split in self.splits)
            query_count = max(min(query_count, median_class_size), ceil(length / way_count))
        sizes = {"shots": 0}
        if "queries" in as_dict(get_base_family(self)):
            sizes["queries"] = query_count
        return self.base.with_options(sizes)

    def get_source(self, split: str) -> Family:
        return self._source

    @property
    def spec(self) -> Spec:
        """The spec of `base` without privileged information, which an online episode does not provide."""
        return replace(self.base.spec, secret=None)

    @property
    def size(self) -> tuple[int | None, int | None]:
        """The ways of `base`, and 0 shots, because an online episode starts without a support."""
        return self.base.size[0], 0

    def with_size(self, ways: Count | None = None, shots: Natural | None = None) -> Self:
        """Return a copy with other ways. `shots=0`, which is what `size` reports, leaves `base`'s shots unchanged."""
        return super().with_size(ways, None if shots == 0 else shots)

    def validate_split(self, split: str) -> dict[str, int]:
        """Validate the resized source family. If it has too few items, the error suggests lowering `family.online`."""
        with replace_size_remedy("Lower family.online, or change the ways."):
            return self._source.validate_split(split)

    def episodes(self, split: str, indices: Indices) -> Episode:
        return OnlineEpisode(cast(Round, self._source.episodes(split, indices)), self.options.online)

    def get_sampling_plan(self, split: str) -> SamplingPlan | None:
        plan = get_sampling_plan(self._source, split)
        if plan is None:
            return None
        return plan.with_transform(lambda episode, pool, data_stream: OnlineEpisode(episode, self.options.online))


def collect_rounds(episode: Episode) -> list[Round]:
    """Return all rounds of an online episode, which ignores predictions."""
    rounds = []
    evidence, query = episode.start()
    while True:
        step = episode.step(None, None)  # type: ignore[arg-type]
        rounds.append(Round(evidence, query, step.key))
        if step.following is None:
            return rounds
        evidence, query = step.following


def compute_instance_scores(scores: Tensor, transcript: Transcript) -> Tensor:
    """Average the scores of the items that are the n-th occurrence of their class, for n from 1 to the item count.

    Args:
        scores: Item scores, of shape `task item`.
        transcript: The played online episode. With regression targets, all items count as one class.

    Returns:
        Float64 means of shape `task instance`, which are NaN if no class occurs that often.
    """
    labels = torch.cat([round_.key.y for round_ in transcript.rounds], 1)
    valid_mask = torch.cat([round_.query.mask for round_ in transcript.rounds], 1)
    way_count = transcript.rounds[0].query.ways.shape[1]
    class_mask = valid_mask[..., None]
    if way_count:
        class_mask = class_mask & (labels[..., None] == torch.arange(way_count, device=labels.device))
    occurrences = (class_mask.cumsum(1, dtype=torch.int32) * class_mask).sum(-1)  # 0 for an invalid item
    zeros = torch.zeros(len(scores), scores.shape[1] + 1, dtype=torch.float64, device=scores.device)
    score_sums = zeros.scatter_add(1, occurrences, scores.double())
    item_counts = zeros.scatter_add(1, occurrences, valid_mask.double())
    return score_sums[:, 1:] / item_counts[:, 1:]
