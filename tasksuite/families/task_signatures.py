"""Identifies the tasks of a generator function, so that two calls that drew the same task can be recognized.

A function draws its task before its first example. If its random generator is then reset to a fixed state, the
following examples depend on the task alone, and their digest is the task's signature.

A vectorized function also draws a batch of data before its first example. Its generator is reset at the first draw
that has one row for each example of the batch.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from hashlib import sha256
from itertools import islice, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tasksuite.core.rng import create_numpy_generator

TaskFunction = Callable[[np.random.Generator], Iterable[Any]]

MAX_SEPARABILITY = 0.05  # of two samples of one task, on average
_SEPARABILITY_LENGTH = 64  # examples
_MAX_BATCH_SIZE = 4096
_SIGNATURE_LENGTH = 8  # examples
_MAX_CONFIRMATION_LENGTH = 2048  # Discrete targets need this many examples to separate two similar tasks.
_CONFIRMING_TARGET_COUNT = 64  # distinct targets, after which two sequences count as equal
_MAX_CANDIDATE_COUNT = 32
_MIN_CONFIRMED_COUNT = 4
_MIN_SHARED_FRACTION = 0.1  # Below this, two samples of a combinatorial task space can overlap by chance.


class _BatchResettingGenerator(np.random.Generator):
    """A generator that switches to a fixed state at its first draw of `batch_size` rows."""

    def __init__(self, task_key: int, batch_size: int) -> None:
        super().__init__(create_numpy_generator(task_key).bit_generator)
        self._batch_size: int | None = batch_size

    def __getattribute__(self, name: str) -> Any:
        """Return the attribute `name`. A public method, such as `normal`, is wrapped so that it can reseed."""
        member = super().__getattribute__(name)
        return partial(self._draw_or_reset, member) if callable(member) and not name.startswith("_") else member

    def _draw_or_reset(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call the sampling `method`. At its first result with `batch_size` rows, reseed and call it again."""
        result = method(*args, **kwargs)
        if not isinstance(result, np.ndarray) or result.shape[:1] != (self._batch_size,):
            return result
        self._batch_size = None
        self.bit_generator.state = create_numpy_generator(0).bit_generator.state
        return method(*args, **kwargs)


def _find_batch_size(function: TaskFunction) -> int | None:
    """Return the number of examples that a vectorized `function` generates at once, or None if it does not.

    The batch is the initial run of examples during which the state of the random generator does not change. A run
    shorter than `_SIGNATURE_LENGTH` or longer than `_MAX_BATCH_SIZE` does not count as a batch.
    """
    rng = create_numpy_generator(0)
    examples = iter(function(rng))
    next(examples, None)
    state = repr(rng.bit_generator.state)
    batch = takewhile(lambda _: repr(rng.bit_generator.state) == state, islice(examples, _MAX_BATCH_SIZE))
    batch_size = 1 + sum(1 for _ in batch)
    return batch_size if _SIGNATURE_LENGTH <= batch_size <= _MAX_BATCH_SIZE else None


def measure_separability(first: Tensor, second: Tensor) -> float:
    """Return the accuracy above chance with which the nearest neighbour tells two samples apart.

    Args:
        first: One sample, of shape `example entry`.
        second: The other sample, of shape `example entry`.
    """
    size = min(len(first), len(second))
    examples = torch.cat([first[:size], second[:size]])
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(0))  # Ties then favour neither.
    examples = examples[order]
    is_first = order < size
    neighbours = torch.cdist(examples, examples).fill_diagonal_(torch.inf).argmin(1)
    return float((is_first[neighbours] == is_first).double().mean()) - (size - 1) / (2 * size - 1)


def _convert_to_array(value: Any) -> np.ndarray:
    return np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value)


def _serialize_value(value: Any) -> bytes:
    array = _convert_to_array(value)
    return repr(value).encode() if array.dtype == object else array.tobytes()


def _get_parts(example: Any) -> tuple[Any, ...]:
    return example if isinstance(example, tuple) else (example,)


def _sample_vectors(function: TaskFunction, task_key: int) -> Tensor:
    """Return the first examples of a task as flat vectors, of shape `example entry`, without any text.

    The random generator is not reset, so each `task_key` gives different data.
    """
    vectors = []
    for example in islice(function(create_numpy_generator(task_key)), _SEPARABILITY_LENGTH):
        arrays = [_convert_to_array(part).ravel() for part in _get_parts(example)]
        vectors.append(np.concatenate([np.zeros(1), *(array for array in arrays if array.dtype.kind in "biuf")]))
    return torch.from_numpy(np.stack(vectors))


def _is_same_task(first: Iterator[tuple[bytes, ...]], second: Iterator[tuple[bytes, ...]]) -> bool:
    """Return whether two sequences of serialized examples are equal over a prefix long enough to exclude chance."""
    targets = set[bytes]()
    for first_example, second_example in islice(zip(first, second, strict=False), _MAX_CONFIRMATION_LENGTH):
        if first_example != second_example:
            return False
        targets.add(first_example[-1])
        if len(targets) >= _CONFIRMING_TARGET_COUNT:
            break
    return True


class TaskSample:
    """A sample of a function's tasks, with their signatures.

    Args:
        function: Takes a random generator, draws a task and yields its examples.
        task_keys: The seed of each task.
    """

    def __init__(self, function: TaskFunction, task_keys: Sequence[int]) -> None:
        """Compute the signature (a hash of the first examples) of the task that `function` draws for each key."""
        self.function = function
        self._batch_size = _find_batch_size(function)
        self.signatures = {task_key: self._compute_signature(task_key) for task_key in task_keys}

    def _replay_task(self, task_key: int) -> Iterator[tuple[bytes, ...]]:
        """Yield the serialized examples of a task, with the generator reseeded once the task has been drawn.

        The examples then depend only on the task's parameters, and not on `task_key`.
        """
        rng = (
            create_numpy_generator(task_key)
            if self._batch_size is None
            else _BatchResettingGenerator(task_key, self._batch_size)
        )
        examples = iter(self.function(rng))
        next(examples, None)
        rng.bit_generator.state = create_numpy_generator(0).bit_generator.state
        for example in examples:
            yield tuple(map(_serialize_value, _get_parts(example)))

    def _compute_signature(self, task_key: int) -> int:
        """Return a non-negative 63-bit integer that is equal for two keys that draw the same task."""
        digest = sha256()
        for example in islice(self._replay_task(task_key), _SIGNATURE_LENGTH):
            digest.update(b"".join(example))
        return int.from_bytes(digest.digest()[:8]) >> 1

    def _are_inseparable(self, other: TaskSample, key_pairs: Sequence[tuple[int, int]]) -> bool:
        """Return whether the two tasks of each of `key_pairs` have the same distribution of examples, on average.

        Equal signatures do not prove this for a vectorized function, whose reseeded batch can be the task itself, as a
        sample of a Gaussian process is.
        """
        separabilities = [
            measure_separability(_sample_vectors(self.function, task_key), _sample_vectors(other.function, other_key))
            for task_key, other_key in key_pairs
        ]
        return bool(np.mean(separabilities) < MAX_SEPARABILITY)

    def has_repeats(self) -> bool:
        """Return whether at least half of the tasks have the same signature as an earlier task.

        It is False for a vectorized function, whose signatures can be equal for different tasks.
        """
        return self._batch_size is None and 2 * len(set(self.signatures.values())) <= len(self.signatures)

    def measure_overlap(self, other: TaskSample) -> float:
        """Return the fraction of these tasks that also occur in `other`, or 0 if chance explains the overlap."""
        counts = Counter(self.signatures.values())
        other_counts = Counter(other.signatures.values())
        other_keys = {signature: task_key for task_key, signature in other.signatures.items()}
        matches = [(task_key, signature) for task_key, signature in self.signatures.items() if signature in other_keys]
        if len(matches) < _MIN_SHARED_FRACTION * len(self.signatures):
            matches = [
                (task_key, signature)
                for task_key, signature in matches
                if min(counts[signature], other_counts[signature]) >= _MIN_CONFIRMED_COUNT
            ]
        key_pairs = [(task_key, other_keys[signature]) for task_key, signature in matches[:_MAX_CANDIDATE_COUNT]]
        confirmed_pairs = (
            pair for pair in key_pairs if _is_same_task(self._replay_task(pair[0]), other._replay_task(pair[1]))
        )
        if len(list(islice(confirmed_pairs, _MIN_CONFIRMED_COUNT))) < _MIN_CONFIRMED_COUNT:
            return 0.0
        # With a single signature, the reset has replaced the task's parameters too.
        if self._batch_size is not None and not (len(counts) > 1 and self._are_inseparable(other, key_pairs)):
            return 0.0
        return len(matches) / len(self.signatures)
