"""The batch of tasks from which one training step learns."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import starmap
from math import prod
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

from torch import Tensor

from tasksuite.protocol import Round
from tasksuite.protocol.runner import map_tensors


def _build_tuples(tuple_class: type, field_values: Iterable[Iterable[Any]]) -> Iterator[Any]:
    """Yield instances of a named tuple, the i-th of which has the i-th value of each field."""
    return starmap(tuple_class, zip(*field_values, strict=True))


class Batch(NamedTuple):
    """The rounds of several tasks.

    `split` and `get_tensors` traverse the fields explicitly, as a pytree traversal would cost a tenth of a small step.
    """

    rounds: list[Round]
    seeds: Tensor  # task
    items: tuple[Tensor, ...] = ()  # Empty, or one tensor of pool inputs, into which the rounds' inputs are indices.

    def split(self, chunk_size: int) -> list[Batch]:
        """Split the tasks into consecutive chunks of `chunk_size`. The last chunk may be smaller."""
        split_tensor = cache(methodcaller("split", chunk_size))  # Several fields may be the same tensor.
        round_chunks = []
        for round_ in self.rounds:
            message_chunks = [_build_tuples(type(message), map(split_tensor, message)) for message in round_]
            round_chunks.append(_build_tuples(Round, message_chunks))
        chunks = zip(split_tensor(self.seeds), *round_chunks, strict=True)
        return [Batch(rounds, seeds, self.items) for seeds, *rounds in chunks]

    def select_tasks(self, tasks: slice) -> Batch:
        """Return the batch of a slice of the tasks."""
        return Batch(map_tensors(itemgetter(tasks), self.rounds), self.seeds[tasks], self.items)

    def get_tensors(self) -> list[Tensor]:
        """Return the batch's pytree leaves, in order, as contiguous tensors."""
        round_tensors = [tensor for round_ in self.rounds for message in round_ for tensor in message]
        return [tensor.contiguous() for tensor in (*round_tensors, self.seeds, *self.items)]

    def get_shape_key(self) -> object:
        """Return a hashable value that is equal for batches whose tensors have the same shapes."""
        input_shapes = tuple(message.x.shape for round_ in self.rounds for message in (round_.support, round_.query))
        return input_shapes, self.rounds[0].query.ways.shape, *(tensor.shape for tensor in self.items)

    def list_item_counts(self) -> list[int]:
        """Return the length of the item axis of each round's support and query."""
        return [message.mask.shape[1] for round_ in self.rounds for message in (round_.support, round_.query)]

    def count_values_per_task(self) -> int:
        """Count one task's values, taking the larger of the inputs and the targets in each support and query."""
        value_count = 0
        for support, query, key in self.rounds:
            value_count += max(prod(support.x.shape[1:]), prod(support.y.shape[1:]))
            value_count += max(prod(query.x.shape[1:]), prod(key.y.shape[1:]))
        return value_count
