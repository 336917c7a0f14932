"""Supervised families that are written as a generator function."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium.spaces import Space
from torch import Tensor

from tasksuite import spaces
from tasksuite.core.errors import UsageError
from tasksuite.core.rng import Stream, create_numpy_generator
from tasksuite.families.function_base import FunctionFamily
from tasksuite.families.function_inspection import (
    INITIAL_EXAMPLE_COUNT,
    copy_example,
    get_declaration,
    infer_spec,
    is_pair_generator,
    sample_initial_examples,
)
from tasksuite.families.task_signatures import TaskFunction, TaskSample
from tasksuite.families.time_leaks import find_overlap_span
from tasksuite.protocol import EpisodeSizeError, Indices, Round, Spec
from tasksuite.samplers import create_shuffled_round

_MAX_EXAMPLE_COUNT = 100_000  # of one task. A class that has too few examples by then is an error.
_PROBE_TASK_COUNT = 8
_PROBE_LENGTH = 24  # examples
_UNIT_PROBE_COUNT = 128  # tasks in each of two samples, which overlap if a split has up to about 1,000 tasks


@dataclass(frozen=True)
class GeneratorFamily(FunctionFamily):
    """Calls the function once per task, if it yields `(x, y)`, or once per class, if it yields `x`.

    It implements `YieldsExamples`. `create_family_class` adds the option `queries`, and `ways` for classification.
    """

    if TYPE_CHECKING:

        @property
        def queries(self) -> int: ...

    @cached_property
    def spec(self) -> Spec:
        function = type(self).function
        return infer_spec(function, sample_initial_examples(function, self.get_arguments("train")))

    def validate_split(self, split: str) -> dict[str, int]:
        """Sample one episode of `split` to surface the function's errors. No class is excluded, so the result is {}."""
        self.episodes(split, [0])
        return {}

    @property
    def function_name(self) -> str:
        return type(self).function.__name__

    @property
    def is_time_ordered(self) -> bool:
        return get_declaration(type(self).function).is_time_ordered

    @property
    def yields_pairs(self) -> bool:
        return is_pair_generator(type(self).function)

    def bind_function(self, split: str) -> TaskFunction:
        return partial(type(self).function, **self.get_arguments(split))

    def get_task_keys(self, split: str, task_count: int) -> list[int]:
        """Return the random seeds of the first `task_count` tasks of `split`."""
        return Stream.of(split, torch.arange(task_count)).keys.tolist()

    def sample_sequences(
        self, split: str, task_count: int = _PROBE_TASK_COUNT, max_length: int = _PROBE_LENGTH
    ) -> tuple[np.ndarray, np.ndarray]:
        function = self.bind_function(split)
        sequences = [
            list(map(copy_example, islice(function(create_numpy_generator(task_key)), max_length)))
            for task_key in self.get_task_keys(split, task_count)
        ]
        length = min(map(len, sequences))
        examples = [example for sequence in sequences for example in sequence[:length]]
        pairs = examples if self.yields_pairs else [(example, 0) for example in examples]
        inputs = self._convert_to_tensor([x for x, _ in pairs], self.spec.inputs).numpy()
        if isinstance(self.spec.targets, spaces.Choice):
            targets = np.array([y for _, y in pairs])
        else:
            targets = self._convert_to_tensor([y for _, y in pairs], self.spec.targets).numpy()
        shape = task_count, length
        return inputs.reshape(*shape, *inputs.shape[1:]), targets.reshape(*shape, *targets.shape[1:])

    def get_sampling_units(self, split: str, indices: Indices) -> Tensor | None:
        """Return the signature of each episode's task or classes, if the split has a finite set of them."""
        function = self.bind_function(split)
        if split not in self._is_finite_by_split:
            task_keys = self.get_task_keys(split, 2 * _UNIT_PROBE_COUNT)
            overlap = TaskSample(function, task_keys[::2]).measure_overlap(TaskSample(function, task_keys[1::2]))
            self._is_finite_by_split[split] = overlap > 0
        if not self._is_finite_by_split[split]:
            return None
        task, _ = self.streams(split, indices)
        ways, _ = self.size
        keys = task.keys if self.yields_pairs or ways is None else task.each(ways).keys
        task_keys = keys.flatten().tolist()
        signatures = TaskSample(function, task_keys).signatures
        return torch.tensor([signatures[task_key] for task_key in task_keys], dtype=torch.int64).view(keys.shape)

    @cached_property
    def _is_finite_by_split(self) -> dict[str, bool]:
        """A cache of whether each split has a finite set of tasks, which `get_sampling_units` fills."""
        return {}

    @cached_property
    def _gap_length(self) -> int:
        """The number of examples to skip between a time-ordered support and its queries.

        Without this gap, targets that span several time steps would overlap between the support and the queries.
        """
        _, targets = self.sample_sequences("train")
        span = find_overlap_span(targets)
        return 0 if span is None else span - 1

    def _iter_examples(self, split: str, task_key: int, data_key: int, count: int) -> Iterator[Any]:
        """Yield `count` examples. The draws before the first example define the task, and the rest are its data."""
        rng = create_numpy_generator(task_key)
        examples = iter(self.bind_function(split)(rng))
        if self.draw or (self.train_tasks and split == "train"):
            next(examples, None)
            rng.bit_generator.state = create_numpy_generator(data_key).bit_generator.state
        example_count = 0
        for example in islice(examples, count):
            example_count += 1
            yield copy_example(example)
        if example_count < count:
            raise UsageError(
                f"{self.function_name} ran out after {example_count} examples. Yield them in a `while True` loop."
            )

    def _sample_examples(self, split: str, task_key: int, data_key: int) -> list[Any]:
        """Return the queries and then the support of one task or class."""
        if not self.is_time_ordered:  # The queries are drawn first, so that more shots do not change them.
            return list(self._iter_examples(split, task_key, data_key, self.queries + self.shots))
        examples = list(self._iter_examples(split, task_key, data_key, self.shots + self._gap_length + self.queries))
        return examples[-self.queries :] + examples[: self.shots]

    def _sample_classes(self, split: str, task_key: int, data_key: int, ways: int) -> list[list[Any]]:
        """Return the query inputs and then the support inputs of each selected class of one task."""
        examples = self._iter_examples(split, task_key, data_key, _MAX_EXAMPLE_COUNT)
        initial_examples = list(islice(examples, INITIAL_EXAMPLE_COUNT))
        labels = sorted({str(label) for _, label in initial_examples})
        if len(labels) < ways:
            raise EpisodeSizeError(
                f"{ways} ways requested, but a task of {self.function_name} showed {len(labels)} classes.",
                "Lower the ways.",
            )
        labels = [labels[index] for index in create_numpy_generator(~task_key).permutation(len(labels))[:ways]]
        remaining_examples = chain(initial_examples, examples)
        if not self.is_time_ordered:
            return self._collect_inputs(remaining_examples, labels, self.queries + self.shots)
        supports = self._collect_inputs(remaining_examples, labels, self.shots)
        queries = self._collect_inputs(remaining_examples, labels, self.queries)
        return [class_queries + class_support for class_queries, class_support in zip(queries, supports, strict=True)]

    def _collect_inputs(self, examples: Iterator[Any], labels: list[str], count: int) -> list[list[Any]]:
        """Consume `examples` until each of `labels` has `count` inputs, and return those."""
        inputs_by_label = defaultdict[str, list[Any]](list)
        for label in labels:
            while len(inputs_by_label[label]) < count:
                example = next(examples, None)
                if example is None:
                    raise UsageError(
                        f"{self.function_name} yielded fewer than {count} examples of the class {label} in "
                        f"{_MAX_EXAMPLE_COUNT:,} examples. Balance its classes."
                    )
                inputs_by_label[str(example[1])].append(example[0])
        return [inputs_by_label[label][:count] for label in labels]

    def episodes(self, split: str, indices: Indices) -> Round:
        task, data = self.streams(split, indices)
        ways, _ = self.size
        if ways is None:
            return self._sample_target_episodes(split, task, data)
        if self.yields_pairs:
            tasks = (self._sample_classes(split, *keys, ways) for keys in _zip_keys(task, data))
            classes = list(chain.from_iterable(tasks))
        else:
            classes = [self._sample_examples(split, *keys) for keys in _zip_keys(task.each(ways), data.each(ways))]
        items = self._convert_to_tensor(list(chain.from_iterable(classes)), self.spec.inputs)
        item_indices = torch.arange(len(items)).view(-1, ways, self.queries + self.shots)
        return create_shuffled_round(item_indices, self.queries, data).with_inputs(items.__getitem__)

    def _sample_target_episodes(self, split: str, task: Stream, data: Stream) -> Round:
        """Return episodes that are not classification, whose targets are used as the function yields them."""
        tasks = (self._sample_examples(split, *keys) for keys in _zip_keys(task, data))
        inputs, targets = zip(*chain.from_iterable(tasks), strict=True)
        query_count = self.queries
        x = self._convert_to_tensor(inputs, self.spec.inputs).unflatten(0, (-1, query_count + self.shots))
        y = self._convert_to_tensor(targets, self.spec.targets).unflatten(0, (-1, query_count + self.shots))
        return Round.labelled(x[:, query_count:], y[:, query_count:], x[:, :query_count], y[:, :query_count])

    def _convert_to_tensor(self, values: Any, space: Space[Any]) -> Tensor:
        """Stack the inputs or targets that the user's function yielded, with the shape and dtype of `space`."""
        shape = space.shape or ()
        if isinstance(space, spaces.Text):
            capacity = shape[0] if shape else 0
            byte_count = max((len(text.encode()) for text in values), default=0)
            if capacity < min(byte_count, spaces.MAX_TEXT_BYTES):
                raise UsageError(
                    f"A text has {byte_count:,} bytes, but the input space holds {capacity:,}. "
                    f"Declare a larger one: @tasks(inputs=spaces.Text({2 * byte_count}))."
                )
            return spaces.encode_texts(values, capacity)
        try:
            array = np.asarray(values, dtype=space.dtype).reshape(len(values), *shape)
        except TypeError, ValueError:
            actual_shapes = sorted({str(list(np.shape(value))) for value in values})[:3]
            raise UsageError(
                f"{self.function_name} yielded values of shape {' and '.join(actual_shapes)}, but numbers of shape "
                f"{list(shape)} are expected. Give every example the same shape."
            ) from None
        return torch.from_numpy(array)


def _zip_keys(task: Stream, data: Stream) -> Iterator[tuple[int, int]]:
    """Pair the seed of each task with the seed of its examples."""
    return zip(task.keys.flatten().tolist(), data.keys.flatten().tolist(), strict=True)
