"""Keeps a training step within a memory limit: `train.memory`, or else the machine's."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tasksuite.core.allocator import release_freed_memory
from tasksuite.core.errors import UsageError
from tasksuite.core.memory import GIB, measure_peak_bytes
from tasksuite.nn.checkpointing import preserve_buffers_and_rng
from tasksuite.protocol import Family, Learner
from tasksuite.runs import memory_limits
from tasksuite.training.batch import Batch
from tasksuite.training.objective import Objective, compute_flat_gradient, list_trainable_parameters
from tasksuite.training.recipe import Recipe

_INPUT_COPY_COUNT = 6  # Sampling and augmentation hold several copies of the inputs.

type ChunkedGradient = Callable[[Batch, int], Tensor]  # (batch, tasks in a chunk) -> flat gradient


@contextmanager
def enable_checkpointing(learner: Learner[Any]) -> Iterator[None]:
    """Make `learner` and its backbones recompute activations in the backward pass, within the context."""
    traits = learner.traits
    learner.traits = replace(traits, uses_checkpointing=True)
    try:
        yield
    finally:
        learner.traits = traits


class _MemoryPlan(NamedTuple):
    chunk_size: int
    uses_checkpointing: bool


class MemoryBudget:
    """Keeps a step within a limit, first by smaller chunks and then by activation checkpointing.

    Args:
        learner: The learner to train.
        limit_gib: The limit on a step's activations and gradients, in GiB.
        can_split: Whether smaller chunks give the same gradient, which they do not under batch norm.
    """

    def __init__(self, learner: Learner[Any], limit_gib: float, can_split: bool) -> None:
        release_freed_memory()
        self._learner = learner
        self._limit_gib = limit_gib
        self._can_split = can_split
        self._plans: dict[object, _MemoryPlan] = {}

    def compute_gradient(self, compute_in_chunks: ChunkedGradient, batch: Batch, max_chunk_size: int) -> Tensor:
        """Compute the flat gradient of `batch` within the limit. The first batch of each shape is measured.

        Raises:
            UsageError: If the step exceeds the limit even with the smallest chunks and checkpointing.
        """
        shape_key = batch.get_shape_key()
        if shape_key not in self._plans:
            self._plans[shape_key] = self._choose_plan(compute_in_chunks, batch, min(max_chunk_size, len(batch.seeds)))
        return self._run_plan(compute_in_chunks, batch, self._plans[shape_key])

    def _choose_plan(self, compute_in_chunks: ChunkedGradient, batch: Batch, max_chunk_size: int) -> _MemoryPlan:
        """Return the largest chunk size that fits the memory limit, with checkpointing only if none fits without."""
        limit_bytes = self._limit_gib * GIB
        size_count = max_chunk_size.bit_length() if self._can_split else 1
        chunk_sizes = [max_chunk_size >> halving_count for halving_count in range(size_count)]
        for uses_checkpointing, chunk_size in product((False, True), chunk_sizes):
            plan = _MemoryPlan(chunk_size, uses_checkpointing)
            # The peak occurs in the second chunk, while the gradient of the first is retained.
            two_chunks = batch.select_tasks(slice(2 * chunk_size))
            with preserve_buffers_and_rng(self._learner):
                peak_bytes = measure_peak_bytes(
                    partial(self._run_plan, compute_in_chunks, two_chunks, plan), limit_bytes
                )
            if peak_bytes <= limit_bytes:
                return plan
        raise UsageError(
            f"A step needs more than train.memory={self._limit_gib:g} GiB. Raise it, or lower train.chunk, "
            "train.pool, train.ways, train.shots or train.queries."
        )

    def _run_plan(self, compute_in_chunks: ChunkedGradient, batch: Batch, plan: _MemoryPlan) -> Tensor:
        with enable_checkpointing(self._learner) if plan.uses_checkpointing else nullcontext():
            return compute_in_chunks(batch, plan.chunk_size)


def validate_step_memory(
    learner: Learner[Any], cell: Family, recipe: Recipe, sample_batch: Callable[[], Batch]
) -> None:
    """Check that a training step on `cell` fits in the host's memory.

    Args:
        learner: A learner on the CPU. A GPU reports exhausted memory by itself.
        cell: The family at one of its training sizes.
        recipe: The training options.
        sample_batch: Returns a batch of `cell`. It is called only for a large step whose inputs fit.

    Raises:
        UsageError: If the batch, or the activations of one chunk of it, would exceed the memory limit.
    """
    item_count = _count_step_items(learner, cell, recipe)
    description = f"A training step on {item_count:,} items"
    input_bytes = _INPUT_COPY_COUNT * item_count * memory_limits.count_item_values(cell) * torch.float32.itemsize
    memory_limits.validate_memory(input_bytes, description, ", train.tasks or train.pool")
    is_one_chunk = recipe.pool or not learner.traits.is_episodic
    chunk_count = 1 if is_one_chunk else math.ceil(recipe.tasks / (recipe.chunk or 1))
    if recipe.memory or not memory_limits.is_large(item_count // chunk_count, cell):
        return
    batch = sample_batch()
    chunk = batch if batch.items else batch.select_tasks(slice(recipe.chunk or 1))
    objective = Objective(learner, recipe)
    parameters = list_trainable_parameters(learner)
    max_item_count = max(*chunk.list_item_counts(), *map(len, chunk.items))

    def compute_gradient(fraction: float) -> Tensor:
        return compute_flat_gradient(objective(_truncate_batch(chunk, fraction)), parameters)

    with preserve_buffers_and_rng(learner):
        byte_count = memory_limits.estimate_from_fractions(compute_gradient, max_item_count)
    remedy = " or train.pool, or set train.memory to recompute activations"
    memory_limits.validate_memory(byte_count, description, remedy)


def _count_step_items(learner: Learner[Any], cell: Family, recipe: Recipe) -> int:
    """Estimate the number of items that one training step embeds, on the family `cell` at one episode size."""
    if not learner.traits.is_episodic:
        return recipe.tasks
    episode_item_count = memory_limits.count_episode_items(cell)
    if recipe.pool:
        return max(episode_item_count, recipe.pool * episode_item_count // (cell.size[0] or 1))
    return recipe.tasks * episode_item_count


def _truncate_batch(batch: Batch, fraction: float) -> Batch:
    """Return `batch` with only `fraction` of its items, for extrapolating the memory that the full batch needs."""
    rounds = [memory_limits.truncate_round(episode, fraction) for episode in batch.rounds]
    if not batch.items:
        return batch._replace(rounds=rounds)
    (items,) = batch.items
    item_count = max(2, math.ceil(fraction * len(items)))  # Batch normalization needs two.
    rounds = [episode.with_inputs(lambda item_indices: item_indices % item_count) for episode in rounds]
    return Batch(rounds, batch.seeds, (items[:item_count],))
