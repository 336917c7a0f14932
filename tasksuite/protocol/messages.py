"""The messages between an episode and a learner.

Tensors have the leading axes `task item`. Masks are boolean, and True marks a valid (non-padding) element.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tasksuite.core.rng import Stream
from tasksuite.predictions import Prediction

Indices = Sequence[int] | Tensor
PER_WAY_FIELDS = ("ways", "descriptions")  # The fields of `Evidence` and `Query` that have no item axis.

# The values of `Spec.secret`.
EXPERT = "expert"  # The family knows the optimal action in each task.
PROGRAM = "program"  # Each task is a program in the `Language` that is the family's prior.


class Evidence(NamedTuple):
    """Inputs with their feedback: labels, or the learner's own actions and their rewards.

    Attributes:
        x: Inputs or observations, of shape `task item ...`.
        y: Labels or actions, of shape `task item ...`.
        reward: Shape `task item`. A label counts as an action with reward 1.
        done: Shape `task item`, whether a rollout ended at this step.
        mask: Shape `task item`, True for labelled items and for transitions that are not padding.
        ways: Shape `task way`, True for the classes or arms in use. It is `task 0` if the targets are not choices.
        terminal: Shape `task item`, whether the rollout terminated, as opposed to being truncated.
        after: The next observation before any reset, of shape `task item ...`. With labels it is `task item 0`.
        unlabelled: Shape `task item`, True for inputs without a label. `mask` is False there, as it is for padding.
        descriptions: A description of each class, of shape `task way ...`. Without descriptions it is `task way 0`.
    """

    x: Tensor
    y: Tensor
    reward: Tensor
    done: Tensor
    mask: Tensor
    ways: Tensor
    terminal: Tensor
    after: Tensor
    unlabelled: Tensor
    descriptions: Tensor

    @staticmethod
    def labelled(x: Tensor, y: Tensor, mask: Tensor, ways: Tensor) -> Evidence:
        """Create supervised evidence. The arguments are the fields of the same names."""
        all_false = torch.zeros_like(mask)
        return Evidence(
            x=x,
            y=y,
            reward=mask.float(),
            done=all_false,
            mask=mask,
            ways=ways,
            terminal=all_false,
            after=x.new_zeros(*mask.shape, 0),
            unlabelled=all_false,
            descriptions=ways[..., None][..., :0],
        )

    @staticmethod
    def from_unlabelled(x: Tensor, ways: Tensor) -> Evidence:
        """Create evidence for a classification task in which every item of `x` is unlabelled."""
        all_false = torch.zeros(x.shape[:2], dtype=torch.bool, device=x.device)
        return Evidence.labelled(x, all_false.long(), all_false, ways)._replace(unlabelled=~all_false)

    def without_unlabelled(self) -> Evidence:
        """Return the evidence without the item positions that are unlabelled in every task."""
        if not self.unlabelled.any():
            return self
        retained_mask = ~self.unlabelled.all(0)
        return map_item_fields(lambda tensor: tensor[:, retained_mask], self)

    def with_inputs(self, convert: Callable[[Tensor], Tensor]) -> Evidence:
        """Return a copy with `convert` applied to `x`, and to `after` if it holds observations."""
        x = convert(self.x)
        after = self.after if self.after.shape[2:] == (0,) else convert(self.after)
        return self._replace(x=x, after=after)

    def ends_batch(self) -> bool:
        """Return whether every rollout has ended. The next batch of rollouts starts only then."""
        return bool((self.done | ~self.mask).all())

    def one_hot(self) -> Tensor:
        """Return one-hot labels of shape `task item way`, in the dtype of `x`. Rows outside `mask` are zero."""
        way_indices = torch.arange(self.ways.shape[-1], device=self.y.device)
        return ((self.y[..., None] == way_indices) & self.mask[..., None]).to(self.x.dtype)


class Query(NamedTuple):
    """The inputs for which the learner predicts targets or actions.

    Attributes:
        x: Inputs or observations, of shape `task item ...`.
        mask: Shape `task item`, False for padding.
        ways: Shape `task way`, True for the classes or arms in use.
    """

    x: Tensor
    mask: Tensor
    ways: Tensor

    def with_inputs(self, convert: Callable[[Tensor], Tensor]) -> Query:
        """Return a copy with `convert` applied to `x`."""
        return self._replace(x=convert(self.x))


class Key(NamedTuple):
    """The ground truth against which a round is scored. The learner never receives it.

    Attributes:
        y: The true targets, or the actions taken, of shape `task item ...`.
        reward: Shape `task item`: the actions' rewards, or with labels 1 for a valid item and 0 for padding.
    """

    y: Tensor
    reward: Tensor


class Step(NamedTuple):
    """The result of `Episode.step`.

    Attributes:
        key: The ground truth of the round that just ended.
        following: The next round's evidence and query, or None if the episode is over.
        practice: Whether the round is an adaptation round, which is excluded from the score.
        scores: With the last step, any additional scores, each of shape `task`. Higher is better.
        action_mask: Shape `task item action`, True for the actions that the round allowed. None means all.
    """

    key: Key
    following: tuple[Evidence, Query] | None
    practice: bool = False
    scores: Mapping[str, Tensor] = MappingProxyType({})
    action_mask: Tensor | None = None


def map_item_fields[Message: (Evidence, Query)](function: Callable[..., Tensor], *messages: Message) -> Message:
    """Apply `function` to every field that has an item axis.

    Args:
        function: Takes that field of each message, as positional arguments.
        *messages: One or more messages of the same type.

    Returns:
        A message of the results. Its `PER_WAY_FIELDS` are those of the first message.
    """
    tensors_by_field = zip(messages[0]._fields, zip(*messages, strict=True), strict=True)
    values = [tensors[0] if name in PER_WAY_FIELDS else function(*tensors) for name, tensors in tensors_by_field]
    return type(messages[0])(*values)


def concatenate_items[Message: (Evidence, Query)](messages: Sequence[Message]) -> Message:
    """Concatenate the evidence, or the queries, of several rounds along the item axis."""
    if len(messages) == 1:
        return messages[0]
    return map_item_fields(lambda *tensors: torch.cat(tensors, 1), *messages)


def _split_items[Message: (Evidence, Query)](message: Message, lengths: tuple[int, ...]) -> list[Message]:
    if len(lengths) == 1:
        return [message]
    chunks_by_field = [
        [tensor] * len(lengths) if name in PER_WAY_FIELDS else tensor.split(lengths, 1)
        for name, tensor in message._asdict().items()
    ]
    return [type(message)(*values) for values in zip(*chunks_by_field, strict=True)]


class PackedRounds(NamedTuple):
    """A recorded sequence of rounds, concatenated along the item axis.

    Attributes:
        evidence: The evidence of all rounds.
        query: The queries of all rounds.
        evidence_lengths: The number of evidence items in each round.
        query_lengths: The number of query items in each round.
    """

    evidence: Evidence
    query: Query
    evidence_lengths: tuple[int, ...]
    query_lengths: tuple[int, ...]

    @staticmethod
    def from_rounds(rounds: Sequence[Round]) -> PackedRounds:
        """Concatenate the evidence and queries of `rounds`. Their keys are dropped."""
        supports, queries, _ = zip(*rounds, strict=True)
        return PackedRounds(
            evidence=concatenate_items(supports),
            query=concatenate_items(queries),
            evidence_lengths=tuple(support.mask.shape[1] for support in supports),
            query_lengths=tuple(query.mask.shape[1] for query in queries),
        )

    def unpack_rounds(self) -> Iterator[tuple[Evidence, Query]]:
        """Yield the evidence and query of each round."""
        supports = _split_items(self.evidence, self.evidence_lengths)
        queries = _split_items(self.query, self.query_lengths)
        return zip(supports, queries, strict=True)


class Episode(Protocol):
    """A batch of tasks that is played in rounds. Only the episode holds hidden targets and true task parameters."""

    def start(self) -> tuple[Evidence, Query]:
        """Start or restart the episode, and return the first round's evidence and query."""

    def step(self, prediction: Prediction, stream: Stream) -> Step:
        """Advance by one round.

        Args:
            prediction: The learner's prediction for the last query.
            stream: A random stream of shape `task`, for sampling actions.

        Returns:
            The round's key, and the next round if there is one.
        """


class PrivilegedEpisode(Episode, Protocol):
    """An episode that can reveal hidden task information, such as an expert policy. `spec.secret` names its kind."""

    def get_privileged_info(self) -> Any:
        """Return the information about the tasks that only a privileged learner receives."""


class SelectionEpisode(ABC):
    """An episode that reduces to one round after the learner has selected the items to label."""

    @abstractmethod
    def select_labels(self, learner: Any, seeds: Tensor, embed: Callable[[Tensor], Tensor]) -> Round:
        """Run the selection.

        Args:
            learner: The learner that selects the items.
            seeds: One integer per task, on the learner's device.
            embed: Maps inputs of shape `task item ...` to the learner's embeddings.

        Returns:
            The round in which only the selected support items have labels.
        """


class Round(NamedTuple):
    """One round of an episode. A `Round` is itself a complete supervised episode.

    Attributes:
        support: The evidence since the previous round.
        query: The inputs to predict.
        key: The ground truth of the query.
    """

    support: Evidence
    query: Query
    key: Key

    @staticmethod
    def labelled(x: Tensor, y: Tensor, query_x: Tensor, query_y: Tensor, ways: int = 0) -> Round:
        """Create a supervised episode without padding.

        Args:
            x: Support inputs, of shape `task item ...`.
            y: Support targets, of shape `task item ...`.
            query_x: Query inputs, of shape `task item ...`.
            query_y: Query targets, of shape `task item ...`.
            ways: The number of classes, or 0 if the targets are not classes.

        Returns:
            The episode.
        """
        support_mask = x.new_ones(x.shape[:2], dtype=torch.bool)
        query_mask = query_x.new_ones(query_x.shape[:2], dtype=torch.bool)
        way_mask = support_mask.new_ones(len(x), ways)
        support = Evidence.labelled(x, y, support_mask, way_mask)
        return Round(support, Query(query_x, query_mask, way_mask), Key(query_y, query_mask.float()))

    def with_inputs(self, convert: Callable[[Tensor], Tensor]) -> Round:
        """Return a copy with `convert` applied to the support inputs and to the query inputs."""
        return Round(self.support.with_inputs(convert), self.query.with_inputs(convert), self.key)

    def start(self) -> tuple[Evidence, Query]:
        """Return the support and the query."""
        return self.support, self.query

    def step(self, prediction: Prediction, stream: Stream) -> Step:
        """Return the queries' ground truth (`key`), and end the episode."""
        return Step(self.key, None)


def create_generation_round(support_targets: Tensor, query_targets: Tensor) -> Round:
    """Create an episode without inputs (`spaces.NO_INPUT`) from targets of shape `task item ...`."""
    support_x = support_targets.new_zeros(support_targets.shape[:2], dtype=torch.int64)
    query_x = query_targets.new_zeros(query_targets.shape[:2], dtype=torch.int64)
    return Round.labelled(support_x, support_targets, query_x, query_targets)
