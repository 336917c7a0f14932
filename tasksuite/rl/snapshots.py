"""Snapshots of an environment's attributes, from which validation infers where the task is stored."""

from collections.abc import Iterator
from contextlib import suppress
from inspect import isclass, ismodule, isroutine
from itertools import islice
from random import Random
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Env, Space
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from torch import Tensor

from tasksuite.rl.vector_env import BarrierVectorEnv

# Gymnasium's copies of constructor arguments, which would still hold a task that the environment has overwritten.
_IGNORED_ATTRIBUTES = ("_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "_np_random_seed", "metadata")
_MAX_DEPTH = 3  # Below the nearest enclosing environment or wrapper.
_MAX_CHILDREN = 256  # Per object or container.
_MAX_ATTRIBUTES = 4096  # Per snapshot.

Digests = dict[str, Any]  # Maps an attribute path, such as `Maze.walls[0]`, to a hashable summary of its value.


class Snapshot(NamedTuple):
    """The attributes of an environment, of its wrappers and of the objects that they reference."""

    values: Digests  # Strings, numbers and numeric arrays.
    rng_states: Digests


class _Attribute(NamedTuple):
    path: str
    digest: Any
    is_rng: bool


def _compute_value_digest(value: Any) -> Any:
    """Return a hashable summary of a string, a number, a set or a numeric array, or None for any other value."""
    if isinstance(value, str | bytes | int):
        return value
    if isinstance(value, set | frozenset):
        return frozenset(value)
    if isinstance(value, float | np.generic | np.ndarray | Tensor | list | tuple):
        with suppress(TypeError, ValueError, RuntimeError):
            array = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value)
            if array.dtype != object:
                return array.shape, hash(array.tobytes())
    return None


def _serialize_rng_state(value: Any) -> str | None:
    """Return the state of a random number generator, or None for any other value."""
    if isinstance(value, np.random.Generator):
        return str(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return str(value.get_state())
    if isinstance(value, Random):
        return str(hash(value.getstate()[1]))
    return None


def _iter_children(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield f"{path}[{key!r}]", child
    else:
        for name, child in getattr(value, "__dict__", {}).items():
            if name not in _IGNORED_ATTRIBUTES:
                yield f"{path}.{name}", child


def _iter_attributes(value: Any, path: str, depth: int, visited_ids: set[int]) -> Iterator[_Attribute]:
    """Yield every value and random number generator that is reachable from `value`, depth first."""
    digest = _compute_value_digest(value)
    if digest is not None:
        yield _Attribute(path, digest, is_rng=False)
        return
    rng_state = _serialize_rng_state(value)
    if rng_state is not None:
        yield _Attribute(path, rng_state, is_rng=True)
        return
    if isinstance(value, Env | VectorEnv):
        path = type(value).__name__
        depth = 0
    is_ignored = isinstance(value, Space | EnvSpec) or isclass(value) or ismodule(value) or isroutine(value)
    if is_ignored or depth > _MAX_DEPTH or id(value) in visited_ids:
        return
    visited_ids.add(id(value))
    for child_path, child in islice(_iter_children(value, path), _MAX_CHILDREN):
        yield from _iter_attributes(child, child_path, depth + 1, visited_ids)


def take_snapshot(envs: VectorEnv) -> Snapshot:
    """Record the current attributes of a vector environment, or of the user's environments that it holds."""
    root = envs.envs if isinstance(envs, BarrierVectorEnv) else envs
    snapshot = Snapshot(values={}, rng_states={})
    for attribute in islice(_iter_attributes(root, "", 0, set()), _MAX_ATTRIBUTES):
        digests = snapshot.rng_states if attribute.is_rng else snapshot.values
        digests[attribute.path] = attribute.digest
    return snapshot


def find_differing_attributes(*all_digests: Digests) -> set[str]:
    """Return the attribute paths whose value is not the same in all arguments, or that some of them lack."""
    paths = set().union(*all_digests)
    return {path for path in paths if any(digests.get(path) != all_digests[0].get(path) for digests in all_digests)}
