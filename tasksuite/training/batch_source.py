"""Samples the batch of each training step on a family with labels.

`BatchSource` cycles through the training cells (the family at each number of ways and shots), and delegates each to
one `CellSource`:

- `AllClassesSource`: a minibatch of items from all training classes, for a learner that is not trained on episodes.
- `SubpoolSource`: tasks that share a small subset of the classes, whose items are embedded once (`train.pool`).
- `EpisodeSource`, `PoolSource` and `ProgramSource`: single-round episodes, prefetched for many steps at once.
- `MultiRoundSource`: episodes of several rounds.

A batch depends only on the recipe's seed and the step's index, so a run resumes exactly.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.core.inheritance import is_built_in
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.core.rng import Stream
from tasksuite.protocol import Episode, Family, Learner, Round, get_solved_episodes, is_online
from tasksuite.protocol.learner_capabilities import get_preprocessor
from tasksuite.protocol.runner import create_preprocess_function, map_items, map_tensors, play
from tasksuite.sampling.embedding_cache import EmbeddingCache
from tasksuite.sampling.plan import SamplingPlan, get_sampling_plan
from tasksuite.sampling.pools import Pool
from tasksuite.sampling.samplers import Even
from tasksuite.spaces import Choice
from tasksuite.training.batch import Batch
from tasksuite.training.cells import build_training_cells
from tasksuite.training.recipe import Recipe
from tasksuite.training.step_keys import CPU, generate_step_keys
from tasksuite.wrappers.online import collect_rounds

_MAX_PREFETCHED_VALUES = 2**17  # input values, over all cells
_MAX_PREFETCHED_STEPS = 64  # for each cell


def supports_device_sampling(family: Family) -> bool:
    """Return whether the training episodes of `family` can be sampled on a GPU.

    A family declares this with the attribute or property `supports_device_sampling`. A user's subclass does not inherit
    the declaration, because its methods may use NumPy. Any pool must also be small enough to move to the device, and
    be sampled with equal shots for all classes, as the other samplers create tensors on the CPU.
    """
    family_class = type(family)
    if not is_built_in(family_class) and "supports_device_sampling" not in family_class.__dict__:
        return False
    if not getattr(family, "supports_device_sampling", False):
        return False
    plan = get_sampling_plan(family, "train")
    if plan is None:
        return True
    return isinstance(plan.sampler, Even) and is_built_in(type(plan.sampler)) and plan.pool.can_move_to_device


class SamplingContext:
    """The learner, recipe and devices that all (ways, shots) cells of one family share.

    Attributes:
        device: The device on which the learner trains.
        sampling_device: The device on which episodes are sampled: `device` or the CPU.
    """

    def __init__(self, learner: Learner[Any], recipe: Recipe, device: torch.device, cells: list[Family]) -> None:
        self.learner = learner
        self.recipe = recipe
        self.device = device
        self.cell_count = len(cells)
        self._preprocess = create_preprocess_function(learner)
        self._preprocessed_pools: dict[Pool, EmbeddingCache] = {}
        self._has_preprocessor = get_preprocessor(learner) is not None
        # The cache of preprocessed items is indexed on the CPU.
        samples_on_device = device != CPU and not self._has_preprocessor and all(map(supports_device_sampling, cells))
        self.sampling_device = device if samples_on_device else CPU

    def generate_keys(self, purpose: str, steps: range | int, count: int) -> Tensor:
        """Generate `count` episode indices or seeds for each of `steps`, on the sampling device."""
        return generate_step_keys(purpose, self.recipe.seed, steps, count, self.sampling_device)

    def get_plan(self, cell: Family) -> SamplingPlan | None:
        """Return the cell's sampling plan with its pool on the sampling device, or None if it has no pool."""
        plan = get_sampling_plan(cell, "train")
        return None if plan is None else plan._replace(pool=plan.pool.to(self.sampling_device))

    def get_item_loader(self, pool: Pool) -> Callable[[Tensor], Tensor]:
        """Return a function from indices into `pool` to preprocessed inputs. Each item is preprocessed only once."""
        if not self._has_preprocessor:
            return pool.take
        if pool not in self._preprocessed_pools:
            self._preprocessed_pools[pool] = EmbeddingCache(self._preprocess, pool, self.device)
        return self._preprocessed_pools[pool]

    def move_tensor(self, tensor: Tensor) -> Tensor:
        """Move `tensor` to the training device without waiting for the copy."""
        return tensor.to(self.device, non_blocking=True)

    def move_batch(self, batch: Batch) -> Batch:
        """Move `batch` to the training device without waiting for the copy."""
        return batch if self.device == CPU else map_tensors(self.move_tensor, batch)

    def preprocess_items(self, items: Tensor) -> Tensor:
        """Move `items`, of shape `item ...`, to the training device, and apply the learner's preprocessor."""
        return self._preprocess(self.move_tensor(items))

    def preprocess_round(self, round_: Round) -> Round:
        """Move the inputs of `round_` to the training device, and apply the learner's preprocessor."""
        return round_.with_inputs(lambda x: map_items(self._preprocess, self.move_tensor(x)))


class CellSource(ABC):
    """Samples the training batches of one cell: a family at one number of ways and shots."""

    def __init__(self, context: SamplingContext, cell: Family) -> None:
        self._context = context
        self._cell = cell

    @abstractmethod
    def get_batch(self, step: int) -> Batch:
        """Return the batch of training step `step`, preprocessed and on the training device."""


class AllClassesSource(CellSource):
    """One task with no support, whose ways are all training classes and whose queries are `train.tasks` items."""

    def __init__(self, context: SamplingContext, cell: Family, plan: SamplingPlan) -> None:
        super().__init__(context, cell)
        self._plan = plan

    def get_batch(self, step: int) -> Batch:
        """Sample a batch for ordinary classification: one task with no support, labelled over all training classes."""
        context = self._context
        pool = self._plan.pool
        stream = Stream(context.generate_keys("items", step, context.recipe.tasks))
        item_indices = stream.below(pool.sizes.sum())
        items = pool.take(item_indices)
        if context.recipe.augment:
            items = self._plan.augment_items(items[:, None], Stream(stream.fork("vary").keys[0]))[:, 0]
        x = items[None]
        y = pool.get_class_indices(item_indices)[None]
        episode = Round.labelled(x[:, :0], y[:, :0], x, y, len(pool.sizes))
        return context.move_batch(Batch([context.preprocess_round(episode)], stream.keys[:1]))


class SubpoolSource(CellSource):
    """Tasks that are all sampled from `train.pool` classes. The batch holds those classes' items once."""

    def __init__(self, context: SamplingContext, cell: Family, plan: SamplingPlan) -> None:
        super().__init__(context, cell)
        self._plan = plan

    def get_batch(self, step: int) -> Batch:
        context = self._context
        recipe = context.recipe
        stream = Stream(context.generate_keys("pool", step, 1)[0])
        subpool = self._plan.sample_subpool(stream, recipe.pool, recipe.augment)
        assert isinstance(subpool.items, Tensor)
        task_stream = stream.fork("deal").each(recipe.tasks)
        episode = self._plan.sample_episodes(subpool, task_stream, task_stream.fork("data"))
        rounds = [episode] if isinstance(episode, Round) else collect_rounds(episode)
        items = context.preprocess_items(subpool.items)
        return context.move_batch(Batch(rounds, task_stream.fork("seeds").keys, (items,)))


class MultiRoundSource(CellSource):
    """Episodes of several rounds. The learner plays them, except online ones, which do not depend on its answers."""

    def get_batch(self, step: int) -> Batch:
        context = self._context
        episode = self._cell.episodes("train", context.generate_keys("tasks", step, context.recipe.tasks))
        seeds = context.move_tensor(context.generate_keys("seeds", step, context.recipe.tasks))
        with torch.no_grad():  # The learner stays in training mode, so that the loss scores the policy that played.
            rounds = collect_rounds(episode) if is_online(self._cell) else play(context.learner, episode, seeds).rounds
        return context.move_batch(Batch([context.preprocess_round(round_) for round_ in rounds], seeds))


class SingleRoundSource(CellSource):
    """Episodes of one round, which need not be played. Small ones are sampled for many steps at once."""

    def __init__(self, context: SamplingContext, cell: Family) -> None:
        super().__init__(context, cell)
        self._prefetch_count = 1
        self._prefetched_batches: dict[int, Batch] = {}

    @abstractmethod
    def sample_episodes(self, indices: Tensor) -> Episode:
        """Sample the training episodes with `indices`."""

    def plan_prefetching(self, example: Round) -> None:
        """Choose the number of steps to sample at once from `example`, an episode of one task."""
        if self._cell.size[1] is None:  # Episodes of different sizes would be padded to the largest.
            return
        task_count = self._context.cell_count * self._context.recipe.tasks
        value_count = task_count * Batch([example], torch.zeros(1)).count_values_per_task()
        self._prefetch_count = min(_MAX_PREFETCHED_STEPS, max(1, _MAX_PREFETCHED_VALUES // value_count))

    def get_batch(self, step: int) -> Batch:
        if step in self._prefetched_batches:
            return self._prefetched_batches[step]
        batches = self._sample_block(step)
        if self._prefetch_count > 1:
            self._prefetched_batches = batches
        return batches[step]

    def _sample_block(self, step: int) -> dict[int, Batch]:
        """Sample this cell's batches, by step, in the aligned block of steps that contains `step`."""
        context = self._context
        block_length = self._prefetch_count * context.cell_count
        block_start = step - step % block_length
        steps = range(block_start + step % context.cell_count, block_start + block_length, context.cell_count)
        task_count = context.recipe.tasks
        episode = self.sample_episodes(context.generate_keys("tasks", steps, task_count))
        assert isinstance(episode, Round)
        block = self._move_block(Batch([episode], context.generate_keys("seeds", steps, task_count)))
        return dict(zip(steps, block.split(task_count), strict=True))

    def _move_block(self, block: Batch) -> Batch:
        return self._context.move_batch(block)


class EpisodeSource(SingleRoundSource):
    """The episodes that `Family.episodes` returns."""

    def sample_episodes(self, indices: Tensor) -> Episode:
        episode = self._cell.episodes("train", indices)
        return self._context.preprocess_round(episode) if isinstance(episode, Round) else episode


class ProgramSource(SingleRoundSource):
    """Episodes whose key holds the task's program instead of the query targets, for a learner that is `taught`."""

    def sample_episodes(self, indices: Tensor) -> Episode:
        """Sample training episodes whose target is the program that generated each task, in place of its outputs."""
        episode, programs = get_solved_episodes(self._cell, "train", indices)
        return self._context.preprocess_round(episode._replace(key=episode.key._replace(y=programs[:, None])))


class PoolSource(SingleRoundSource):
    """Episodes of a pool's items. Only item indices are prefetched, and each step loads its own items."""

    def __init__(self, context: SamplingContext, cell: Family, plan: SamplingPlan) -> None:
        super().__init__(context, cell)
        self._plan = plan
        self._load_items = context.get_item_loader(plan.pool)

    def sample_episodes(self, indices: Tensor) -> Episode:
        return self._plan.sample_episodes(self._plan.pool, *self._cell.streams("train", indices))

    def get_batch(self, step: int) -> Batch:
        indexed_batch = super().get_batch(step)
        episode = indexed_batch.rounds[0].with_inputs(self._load_items)
        return self._context.move_batch(Batch([episode], indexed_batch.seeds))

    def _move_block(self, block: Batch) -> Batch:
        """Return `block`, the prefetched batches of several steps, unmoved: its inputs are indices into the pool."""
        return block  # The indices must stay on the pool's device.


def _trains_on_all_classes(learner: Learner[Any], cell: Family) -> bool:
    return not learner.traits.is_episodic and cell.spec.targets == Choice()


def create_cell_source(context: SamplingContext, cell: Family) -> CellSource:
    """Create the source that suits the learner, the recipe and the episodes of `cell`.

    Raises:
        UsageError: If the learner trains on all classes at once, and `cell` has no pool of them.
    """
    plan = context.get_plan(cell)
    if _trains_on_all_classes(context.learner, cell):
        if plan is None:
            raise UsageError(
                "This learner trains on all classes at once, which needs a pool of classes. Use a family that has "
                "one, without family.shift or family.query_from."
            )
        return AllClassesSource(context, cell, plan)
    if context.recipe.pool and plan is not None:
        return SubpoolSource(context, cell, plan)
    source: SingleRoundSource
    if context.learner.taught:
        source = ProgramSource(context, cell)
    elif plan is None or is_online(cell):
        source = EpisodeSource(context, cell)
    else:
        source = PoolSource(context, cell, plan)
    example = source.sample_episodes(context.generate_keys("tasks", 0, 1))
    if not isinstance(example, Round):
        return MultiRoundSource(context, cell)
    source.plan_prefetching(example)
    return source


class BatchSource:
    """Gives the batch of each training step on one family, cycling through its (ways, shots) sizes.

    Attributes:
        cells: The family at each training size, in the order in which steps use them.

    Raises:
        UsageError: If the learner is trained on programs and the family is online.
    """

    def __init__(self, family: Family, learner: Learner[Any], recipe: Recipe, device: torch.device) -> None:
        self.cells = build_training_cells(family, recipe, learner)
        if learner.taught and is_online(family):
            raise UsageError(
                "This learner trains on a support and its program, so it cannot be trained online. Remove "
                "family.online."
            )
        self._context = SamplingContext(learner, recipe, device, self.cells)
        self._cell_sources: dict[int, CellSource] = {}  # Created on first use, as creating one samples an episode.

    @property
    def sampling_device(self) -> torch.device:
        """The device on which episodes are sampled."""
        return self._context.sampling_device

    def get_batch(self, step: int) -> Batch:
        """Return the batch of training step `step`, preprocessed and on the training device."""
        cell_index = step % len(self.cells)
        if cell_index not in self._cell_sources:
            self._cell_sources[cell_index] = create_cell_source(self._context, self.cells[cell_index])
        return self._cell_sources[cell_index].get_batch(step)

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        """Yield the `train` options, and the family's `train_tasks`, that have no effect on the batches."""
        if _trains_on_all_classes(self._context.learner, self.cells[0]):
            names = "ways", "shots", "queries", "pool", "chunk", "train_tasks"
            yield Unused(*names, reason="a step is one batch of train.tasks items of all the classes")
        elif not self._context.recipe.pool:
            yield Unused("augment", reason="it augments the items of train.pool, which is 0")
        if "augment" in usage.option_names and not self._has_augmentation():
            yield Unused("augment", reason="this family has no augmentation")

    def _has_augmentation(self) -> bool:
        plan = get_sampling_plan(self.cells[0], "train")
        if plan is None:
            return False
        items = plan.pool.take(torch.zeros(1, 1, dtype=torch.int64))
        return plan.augment_items(items, Stream.of("augment", 0)) is not items
