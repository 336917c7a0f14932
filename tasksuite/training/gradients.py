"""Computes the gradient of a batch, combining padding, distribution over processes, chunking and graph execution."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tasksuite.core.errors import UsageError
from tasksuite.core.torch_compat import BatchNormBase
from tasksuite.protocol import Learner
from tasksuite.protocol.learner_capabilities import allows_padding
from tasksuite.runs.records import GradientMode
from tasksuite.training import distributed
from tasksuite.training.batch import Batch
from tasksuite.training.chunking import ChunkSizer, average_chunk_gradients
from tasksuite.training.graph_cache import GraphCache
from tasksuite.training.memory import MemoryBudget
from tasksuite.training.objective import Objective, compute_flat_gradient, has_embedding, list_trainable_parameters
from tasksuite.training.padding import BatchSize, assign_buckets, pad_batch
from tasksuite.training.recipe import Recipe
from tasksuite.training.thread_pool import get_single_core_executor


class GradientFunction:
    """Maps a batch to its flat gradient (see `compute_flat_gradient`).

    Several processes divide the tasks among themselves. If tasks share their embeddings or batch norm's statistics,
    the processes divide the items to embed instead. Either way, the result equals that of a single process.

    Attributes:
        parameters: The learner's trainable parameters, in the order of the flat gradient.
        is_recurrent: Whether the learner has a recurrent layer.
        is_compilable: Whether `mode` may be `traced` or `compiled`.

    Raises:
        UsageError: If `train.memory` conflicts with compilation or with distributed embedding.
    """

    def __init__(self, learner: Learner[Any], recipe: Recipe) -> None:
        self.parameters = list_trainable_parameters(learner)
        self._parameter_count = sum(map(Tensor.numel, self.parameters))
        self._world_size = distributed.get_world_size()
        has_batch_norm = any(isinstance(module, BatchNormBase) for module in learner.modules())
        tasks_share_embeddings = has_batch_norm or bool(recipe.pool) or not learner.traits.is_episodic
        self._distributes_items = self._world_size > 1 and has_embedding(learner) and tasks_share_embeddings
        if recipe.memory and (self._distributes_items or recipe.compile is True):
            raise UsageError(
                "train.memory cannot be combined with train.compile=true, or with several processes that divide the "
                "items to embed. Remove one of them."
            )
        self.is_recurrent = any(isinstance(module, nn.RNNBase) for module in learner.modules())
        # A traced graph would not update batch norm's running statistics, and convolutions dominate such a network
        # anyway. A fused RNN kernel cannot be traced, and is faster than any traceable form.
        has_fused_rnn = has_embedding(learner) and self.is_recurrent
        needs_eager_mode = has_batch_norm or has_fused_rnn or self._distributes_items or bool(recipe.memory)
        self.is_compilable = learner.traits.is_compilable and not needs_eager_mode

        self._objective = Objective(learner, recipe, self._distributes_items)
        self._graph_cache = GraphCache(self._objective)
        self._buckets: dict[BatchSize, BatchSize] = {}
        self._chunk_size = recipe.chunk
        self._chunk_sizer = ChunkSizer(learner, self._parameter_count)
        self._budget = MemoryBudget(learner, recipe.memory, can_split=not has_batch_norm) if recipe.memory else None

    @property
    def mode(self) -> GradientMode:
        """How the gradient is computed: `eager`, `traced` or `compiled`."""
        return self._graph_cache.mode

    @mode.setter
    def mode(self, mode: GradientMode) -> None:
        self._graph_cache.mode = mode

    def plan_buckets(self, batches: Iterable[Batch]) -> int:
        """Choose the sizes to which compiled mode pads, from one batch of each size, and return the graph count."""
        sizes = [BatchSize.from_batch(batch) if len(batch.rounds) == 1 else None for batch in batches]
        if not allows_padding(self._objective.learner) or None in sizes:
            return len(sizes)
        self._buckets = assign_buckets(filter(None, sizes))
        return len(set(self._buckets.values()))

    def __call__(self, batch: Batch) -> Tensor:
        if self._buckets and self.mode == "compiled":
            bucket = self._buckets.get(BatchSize.from_batch(batch))
            if bucket is not None:
                batch = pad_batch(batch, bucket)
        if self._world_size == 1:
            return self._compute_local_gradient(batch)
        return self._compute_distributed_gradient(batch)

    def _compute_distributed_gradient(self, batch: Batch) -> Tensor:
        if self._distributes_items:
            return distributed.sum_over_ranks(self._compute_local_gradient(batch)) / self._world_size
        local_batch = batch.select_tasks(distributed.get_local_slice(len(batch.seeds)))
        if not len(local_batch.seeds):
            return distributed.sum_over_ranks(self.parameters[0].new_zeros(self._parameter_count + 1))
        task_fraction = len(local_batch.seeds) / len(batch.seeds)
        return distributed.sum_over_ranks(self._compute_local_gradient(local_batch) * task_fraction)

    def _compute_local_gradient(self, batch: Batch) -> Tensor:
        chunk_size = self._chunk_size or self._chunk_sizer.choose_size(batch, self.mode == "compiled")
        if self._budget:
            return self._budget.compute_gradient(self._compute_in_chunks, batch, chunk_size)
        return self._compute_in_chunks(batch, chunk_size)

    def _compute_in_chunks(self, batch: Batch, chunk_size: int) -> Tensor:
        if chunk_size >= len(batch.seeds):
            return self._compute_chunk_gradient(batch)
        chunks = batch.split(chunk_size)
        return average_chunk_gradients(chunks, self._iter_chunk_gradients(chunks))

    def _iter_chunk_gradients(self, chunks: list[Batch]) -> Iterator[Tensor]:
        """Yield the flat gradient of each of `chunks`, in order.

        Compiled graphs release the GIL, so chunks of equal size run in parallel, on one core each, where possible.
        """
        thread_count = torch.get_num_threads()
        first_chunk = chunks[0]
        has_equal_chunks = len(chunks[-1].seeds) == len(first_chunk.seeds)
        can_fill_threads = first_chunk.seeds.is_cpu and 1 < thread_count <= len(chunks)
        if self.mode == "compiled" and can_fill_threads and has_equal_chunks:
            executor = get_single_core_executor(thread_count)
            # Inductor compiles for the thread count of the calling thread.
            graph = executor.submit(self._graph_cache.get_graph, first_chunk).result()
            # Threads would consume random numbers in a nondeterministic order.
            if graph and self.mode == "compiled" and not graph.is_stochastic:
                return executor.map(graph.run, map(Batch.get_tensors, chunks))
        return map(self._compute_chunk_gradient, chunks)

    def _compute_chunk_gradient(self, chunk: Batch) -> Tensor:
        graph = self._graph_cache.get_graph(chunk)
        if graph:
            return graph.run(chunk.get_tensors())
        return compute_flat_gradient(self._objective(chunk), self.parameters)
