"""A finite set of items, grouped into classes, from which episodes are sampled."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tasksuite.core.rng import Stream

MAX_DEVICE_BYTES = 2**32  # A larger pool stays on the host.

# The device copies of each `Pool.items`, which several pools may share. An entry is freed with its host tensor.
_DEVICE_ITEMS = WeakTensorKeyDictionary()


@dataclass(frozen=True, eq=False)
class LazyItems:
    """Items that are read on demand, so that they need not fit in memory.

    Attributes:
        read: Maps a list of values from `rows` to their items, of shape `item ...`.
        rows: The row of each item in the underlying storage, of shape `item`.
        signature: A string that changes whenever the results of `read` do.
    """

    read: Callable[[list[int]], Tensor]
    rows: Tensor
    signature: str

    def __len__(self) -> int:
        return len(self.rows)

    def index_select(self, dim: int, indices: Tensor) -> Tensor:
        """Read the items at `indices`, each only once. `dim` must be 0; it mirrors `Tensor.index_select`."""
        if len(indices) == 0:
            return self.read([int(self.rows[0])])[:0]
        unique_rows, inverse_indices = self.rows[indices].unique(return_inverse=True)
        return self.read(unique_rows.tolist()).index_select(dim, inverse_indices)


def select_items(items: Tensor | LazyItems, indices: Tensor) -> Tensor | LazyItems:
    """Return the items at `indices`. Lazy items stay unread."""
    return replace(items, rows=items.rows[indices]) if isinstance(items, LazyItems) else items[indices]


def to_float(items: Tensor) -> Tensor:
    """Convert uint8 values to floats from 0 to 1, and return any other dtype unchanged."""
    return items.float().mul_(1 / 255) if items.dtype == torch.uint8 else items


class EligibleClasses(NamedTuple):
    """The classes of a pool that have enough items for an episode.

    Attributes:
        class_indices: Their indices in the pool, sorted by group.
        groups: The group of each.
        usable_positions: The positions in `class_indices` of those whose group has enough classes for an episode.
    """

    class_indices: Tensor
    groups: Tensor
    usable_positions: Tensor


@dataclass(frozen=True, eq=False)
class Pool:
    """The items of one split, stored class by class. Samplers refer to an item by its index in `items`.

    Attributes:
        items: Shape `item ...`. uint8 values represent floats from 0 to 1.
        sizes: The number of items in each class, of shape `class`.
        names: The name of each class.
        groups: A group number for each class. All classes of an episode come from one group.
        caveat: A sentence for the results that states what this copy omits from the published data set.
        transform: A function of a batch of shape `item ...`, which `take` applies.
        tags: Further values per item for the sampler, each of shape `item ...`.
        unlabelled_sizes: The number of items in each class's unlabelled partition, whose labels no episode reveals
            (see `family.labelled`). They are stored class by class after all the items that `sizes` counts.
        unit_names: The held-out subject or group of each class, if that is not the class itself.
    """

    items: Tensor | LazyItems
    sizes: Tensor
    names: Sequence[str]
    groups: Tensor | None = None
    caveat: str = ""
    transform: Callable[[Tensor], Tensor] | None = None
    tags: Mapping[str, Tensor] = field(default_factory=dict)
    unlabelled_sizes: Tensor | None = None
    unit_names: Sequence[str] | None = None

    @cached_property
    def starts(self) -> Tensor:
        """The index of each class's first item."""
        return self.sizes.cumsum(0) - self.sizes

    @cached_property
    def unlabelled_starts(self) -> Tensor:
        """The index of the first item in each class's unlabelled partition."""
        assert self.unlabelled_sizes is not None
        return self.sizes.sum() + self.unlabelled_sizes.cumsum(0) - self.unlabelled_sizes

    @cached_property
    def group_count(self) -> int:
        """The number of groups, which is 1 without `groups`."""
        return 1 if self.groups is None else int(self.groups.max()) + 1

    @cached_property
    def checksum(self) -> int:
        """The CRC-32 of the items, sizes and tags. Lazy items contribute their signature and rows, and stay unread."""
        items = self.items
        checksum = 0
        if isinstance(items, LazyItems):
            checksum = zlib.crc32(items.signature.encode())
            items = items.rows
        for tensor in (items, self.sizes, *self.tags.values()):
            checksum = zlib.crc32(tensor.contiguous().view(torch.uint8).numpy().data, checksum)
        return checksum

    @property
    def can_move_to_device(self) -> bool:
        """Whether `to` can copy the pool: its items are in memory, and take at most `MAX_DEVICE_BYTES`."""
        return not isinstance(self.items, LazyItems) and self.items.nbytes <= MAX_DEVICE_BYTES

    @cached_property
    def _device_copies(self) -> dict[torch.device, Pool]:
        """The cache of `to`: this pool's copy on each device. It starts empty."""
        return {}

    @cached_property
    def _eligible_classes_cache(self) -> dict[tuple[int, int], EligibleClasses]:
        """The cache of `find_eligible_classes`, by its arguments. It starts empty."""
        return {}

    def to(self, device: torch.device) -> Pool:
        """Return the pool on `device`. The copy is cached.

        Raises:
            MemoryError: If the items are lazy, or larger than `MAX_DEVICE_BYTES`.
        """
        if device == self.sizes.device:
            return self
        if not self.can_move_to_device:
            raise MemoryError(
                f"A pool that is lazy or larger than {MAX_DEVICE_BYTES >> 30} GiB cannot be copied to {device}."
            )
        if device not in self._device_copies:
            assert isinstance(self.items, Tensor)
            items_by_device = _DEVICE_ITEMS.setdefault(self.items, {})
            if device not in items_by_device:
                items_by_device[device] = self.items.to(device)
            self._device_copies[device] = replace(
                self,
                items=items_by_device[device],
                sizes=self.sizes.to(device),
                groups=None if self.groups is None else self.groups.to(device),
                tags={name: tensor.to(device) for name, tensor in self.tags.items()},
                unlabelled_sizes=None if self.unlabelled_sizes is None else self.unlabelled_sizes.to(device),
            )
        return self._device_copies[device]

    def take(self, indices: Tensor) -> Tensor:
        """Return the items at `indices`, after `to_float` and `transform`, with the shape `*indices.shape ...`."""
        if not indices.is_cpu and self.sizes.is_cpu:
            return self.to(indices.device).take(indices)
        items = to_float(self.items.index_select(0, indices.flatten()))
        if self.transform:
            items = self.transform(items)
        return items.reshape(*indices.shape, *items.shape[1:])

    def get_class_indices(self, item_indices: Tensor) -> Tensor:
        """Return the class index of each item index, labelled or not."""
        starts = self.starts if self.unlabelled_sizes is None else torch.cat([self.starts, self.unlabelled_starts])
        return (torch.bucketize(item_indices.contiguous(), starts, right=True) - 1) % len(self.sizes)

    def group_eligible_classes(self, eligible_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Sort the classes by group.

        Args:
            eligible_mask: Of shape `class`, True for the classes that may be sampled.

        Returns:
            All class indices, with the eligible ones first and sorted by group, and the eligible count of each group.
        """
        groups = torch.zeros_like(self.sizes) if self.groups is None else self.groups
        counts = self.sizes.new_zeros(self.group_count).index_add_(0, groups, eligible_mask.to(self.sizes.dtype))
        return torch.where(eligible_mask, groups, self.group_count).argsort(stable=True), counts

    def find_eligible_classes(self, min_class_size: int, way_count: int) -> EligibleClasses:
        """Find the classes that an episode of `way_count` classes can use.

        A class is eligible if it has at least `min_class_size` items. All classes of an episode come from one group,
        such as an alphabet, so `usable_positions` indexes those whose group has at least `way_count` eligible classes.
        The result is cached, because computing it synchronizes with a GPU.
        """
        cache_key = (min_class_size, way_count)
        if cache_key not in self._eligible_classes_cache:
            class_indices, counts = self.group_eligible_classes(self.sizes >= min_class_size)
            groups = torch.repeat_interleave(counts)
            usable_positions = (counts >= way_count)[groups].nonzero()[:, 0]
            eligible_classes = EligibleClasses(class_indices[: len(groups)], groups, usable_positions)
            self._eligible_classes_cache[cache_key] = eligible_classes
        return self._eligible_classes_cache[cache_key]


def _reorder_items(pool: Pool, labelled_indices: Tensor, unlabelled_indices: Sequence[Tensor]) -> Pool:
    """Return `pool` with the items at `labelled_indices`, followed by those at `unlabelled_indices`.

    The caller must update the class sizes.
    """
    tags = {name: tensor[labelled_indices] for name, tensor in pool.tags.items()}
    items = select_items(pool.items, torch.cat([labelled_indices, *unlabelled_indices]))
    return replace(pool, items=items, tags=tags)


@lru_cache(maxsize=8)
def select_classes(pool: Pool, names: tuple[str, ...]) -> Pool:
    """Return the pool of the classes `names`, in that order."""
    index_by_name = {name: index for index, name in enumerate(pool.names)}
    class_indices = [index_by_name[name] for name in names]
    block_sizes = pool.sizes if pool.unlabelled_sizes is None else torch.cat([pool.sizes, pool.unlabelled_sizes])
    blocks = torch.arange(len(pool.items)).split(block_sizes.tolist())
    labelled_indices = torch.cat([blocks[index] for index in class_indices])
    unlabelled_indices = []
    if pool.unlabelled_sizes is not None:
        unlabelled_indices = [blocks[len(pool.sizes) + index] for index in class_indices]
    return replace(
        _reorder_items(pool, labelled_indices, unlabelled_indices),
        sizes=pool.sizes[class_indices],
        names=names,
        groups=None if pool.groups is None else pool.groups[class_indices],
        unlabelled_sizes=None if pool.unlabelled_sizes is None else pool.unlabelled_sizes[class_indices],
        unit_names=None if pool.unit_names is None else [pool.unit_names[index] for index in class_indices],
    )


@lru_cache(maxsize=8)
def partition_labelled_items(pool: Pool, labelled_fraction: float, get_source_name: Callable[[str], str]) -> Pool:
    """Split each class into a labelled partition and an unlabelled one, whose labels no episode reveals.

    Args:
        pool: A pool without an unlabelled partition.
        labelled_fraction: The fraction of each class that may be labelled, rounded to the nearest item.
        get_source_name: Maps a class name to the seed of its partition. The labelled part is thus independent of the
            other classes, and that of a smaller fraction is a subset of that of a larger one.

    Returns:
        The pool with `unlabelled_sizes` set.
    """
    labelled_sizes = (pool.sizes * labelled_fraction + 0.5).long()
    labelled_indices = []
    unlabelled_indices = []
    class_layout = zip(pool.names, pool.starts.tolist(), pool.sizes.tolist(), labelled_sizes.tolist(), strict=True)
    for name, start, size, labelled_size in class_layout:
        item_indices = start + Stream.of(f"division {get_source_name(name)}", 0).each(size).order()
        labelled_indices.append(item_indices[:labelled_size])
        unlabelled_indices.append(item_indices[labelled_size:])
    reordered_pool = _reorder_items(pool, torch.cat(labelled_indices), unlabelled_indices)
    return replace(reordered_pool, sizes=labelled_sizes, unlabelled_sizes=pool.sizes - labelled_sizes)
