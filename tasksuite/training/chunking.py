"""Splits a batch into chunks of tasks that fit in the CPU's cache, and accumulates their gradients."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from tasksuite.protocol import Learner
from tasksuite.scoring.scorer import use_eval_mode
from tasksuite.training.batch import Batch
from tasksuite.training.objective import has_embedding

# A chunk may be as large as either limit allows.
_MAX_INPUT_VALUES = 2**15
_MAX_LAYER_OUTPUT_VALUES = 2**19  # in the widest layer of the learner's embedding


def _measure_widest_layer(learner: Learner[Any], item: Tensor) -> int:
    """Return the largest number of values in `item` or in any layer's output when `learner` embeds it."""
    pair_sizes = [2 * item.numel()]

    def record_size(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            pair_sizes.append(output.numel())

    with ExitStack() as hooks, use_eval_mode(learner), torch.random.fork_rng(devices=[]):
        for layer in learner.modules():
            hooks.enter_context(layer.register_forward_hook(record_size))
        learner.embed(torch.stack([item, item]))  # A network may squeeze a batch axis of length 1.
    return max(pair_sizes) // 2


class ChunkSizer:
    """Chooses the number of tasks in a chunk, when `train.chunk` is not set."""

    def __init__(self, learner: Learner[Any], parameter_count: int) -> None:
        self._learner = learner
        self._has_embedding = has_embedding(learner)
        # Each chunk reads and writes all parameters, so activations smaller than those save no memory traffic.
        self._max_layer_values = max(_MAX_LAYER_OUTPUT_VALUES, parameter_count)
        self._widest_layer_size: int | None = None

    def choose_size(self, batch: Batch, is_compiled: bool) -> int:
        """Return a divisor of the batch's task count, so that all chunks share one compiled graph."""
        task_count = len(batch.seeds)
        if batch.items or not batch.seeds.is_cpu:  # Each chunk would embed all of `items` again.
            return task_count
        max_size = max(1, _MAX_INPUT_VALUES // batch.count_values_per_task())
        if max_size >= task_count:
            return task_count
        _, query, key = batch.rounds[0]
        if self._has_embedding and query.x.numel() > key.y.numel():  # Otherwise predicting dominates the cost.
            if self._widest_layer_size is None:
                self._widest_layer_size = _measure_widest_layer(self._learner, query.x[0, 0])
            layer_values_per_task = self._widest_layer_size * sum(batch.list_item_counts())
            max_size = max(max_size, self._max_layer_values // layer_values_per_task)
        thread_count = torch.get_num_threads()
        if is_compiled and max_size < task_count and thread_count <= task_count:
            max_size = max(1, max_size // thread_count)  # Chunks that run in parallel share the cache.
        return max(size for size in range(1, min(max_size, task_count) + 1) if task_count % size == 0)


def average_chunk_gradients(chunks: list[Batch], gradients: Iterable[Tensor]) -> Tensor:
    """Return the mean of the chunks' flat gradients, weighted by their task counts. It consumes one at a time."""
    task_count = sum(len(chunk.seeds) for chunk in chunks)
    average = None
    for chunk, gradient in zip(chunks, gradients, strict=True):
        weight = len(chunk.seeds) / task_count
        average = gradient * weight if average is None else average.add_(gradient, alpha=weight)
    assert average is not None
    return average
