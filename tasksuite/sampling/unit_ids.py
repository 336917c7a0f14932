"""IDs of the held-out subjects, groups or classes that a pool's classes belong to."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from hashlib import blake2b

import torch
from torch import Tensor

from tasksuite.sampling.pools import Pool


def _hash_name(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(errors="surrogatepass"), digest_size=7).digest())


def _get_unit_names(pool: Pool, get_source_name: Callable[[str], str]) -> Sequence[str]:
    """Return the name of each class's sampling unit: its entry in `pool.unit_names`, its group, or its source class."""
    if pool.unit_names is not None:
        return pool.unit_names
    source_names = [get_source_name(name) for name in pool.names]
    if pool.groups is None or pool.group_count == 1:
        return source_names
    # A group takes its first source name, so that the rotations of one alphabet are one unit.
    groups = pool.groups.tolist()
    group_names: dict[int, str] = {}
    for source_name, group in sorted(zip(source_names, groups, strict=True)):
        group_names.setdefault(group, source_name)
    return [group_names[group] for group in groups]


@lru_cache(maxsize=8)
def compute_unit_ids(pool: Pool, get_source_name: Callable[[str], str] = str) -> Tensor:
    """Compute the sampling unit of each class of a pool.

    The unit is the class's entry in `pool.unit_names`, else its group, else the class itself. An ID is a hash of the
    unit's name, so it is the same in every pool that has that unit.

    Args:
        pool: The pool of one split.
        get_source_name: Maps classes that are derived from the same items, such as rotations, to one name.

    Returns:
        Non-negative IDs of shape `class`.
    """
    return torch.tensor([_hash_name(name) for name in _get_unit_names(pool, get_source_name)])
