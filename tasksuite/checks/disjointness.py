"""Checks of invariant 2: splits share no class or task, and the parts of an episode share no example."""

from collections.abc import Iterable
from copy import copy
from hashlib import sha256
from itertools import combinations

import torch
from torch import Tensor

from tasksuite.checks.environments import check_disjoint_tasks
from tasksuite.checks.episodes import (
    STREAM_ADVICE,
    TaskItems,
    are_all_close,
    extract_task,
    extract_unlabelled_inputs,
    sample_single_round,
)
from tasksuite.checks.report import InvariantError, convert_usage_errors
from tasksuite.checks.shared_tasks import check_function_splits
from tasksuite.core.rng import Stream
from tasksuite.families.function_base import YieldsExamples
from tasksuite.families.user_data.capabilities import ValidatesItems
from tasksuite.protocol import PROGRAM, Family, Indices, Spec, get_capability, get_solved_episodes
from tasksuite.protocol.priors import Language
from tasksuite.rl.family import HasSimulator
from tasksuite.runs.fingerprints import collect_rounds
from tasksuite.sampling.pool_family import PoolBacked, PoolFamily, samples_pool_items
from tasksuite.sampling.pools import Pool
from tasksuite.sampling.sampler_validation import validate_user_sampler
from tasksuite.spaces import Choice

_EPISODE_COUNT = 32  # per split
_MAX_EQUAL_EPISODE_COUNT = 24  # Tasks with few outcomes can match by chance.
_PROGRAM_COUNT = 500  # per split


def check_disjoint_splits(family: Family) -> None:
    """Check that no two splits share a class, task, program or example."""
    interactive = get_capability(family, HasSimulator)
    if interactive is not None:
        check_disjoint_tasks(interactive)
        return
    dataset = get_capability(family, ValidatesItems)
    if dataset is not None:
        with convert_usage_errors():
            dataset.validate_unique_items()
    pool_family = get_capability(family, PoolBacked)
    if pool_family is None:
        for split, other_split in combinations(family.splits, 2):
            _compare_episodes(family, split, other_split)
    else:  # No wrapper moves a class to another split, so the pools suffice.
        for split, other_split in combinations(pool_family.splits, 2):
            # A user's data set has already dropped its duplicates, with a warning.
            _compare_pools(pool_family, split, other_split, compares_items=dataset is None)
    generator_family = get_capability(family, YieldsExamples)
    if generator_family is not None:
        check_function_splits(generator_family)


def _hash_pool_items(pool: Pool) -> set[bytes]:
    chunks = (pool.items.index_select(0, indices) for indices in torch.arange(len(pool.items)).split(1024))
    return {sha256(item).digest() for chunk in chunks for item in chunk.numpy()}


def _compare_pools(family: PoolBacked, split: str, other_split: str, compares_items: bool) -> None:
    pool = family.pool(split)
    other_pool = family.pool(other_split)
    shared_names = sorted(set(pool.names) & set(other_pool.names))
    if shared_names:
        raise InvariantError(
            f"{split} and {other_split} share {len(shared_names)} classes, such as {shared_names[0]!r}. Split by class."
        )
    if not compares_items:
        return
    duplicate_count = len(_hash_pool_items(pool) & _hash_pool_items(other_pool))
    if duplicate_count:
        raise InvariantError(f"{split} and {other_split} hold {duplicate_count} identical items. Remove the copies.")


def _sample_tasks_and_keys(family: Family, split: str) -> tuple[list[TaskItems], set[int]]:
    """Return the first tasks of `split`, and the keys of every task stream from which they were sampled."""
    task_keys: set[int] = set()

    def record_streams(split: str, indices: Indices) -> tuple[Stream, Stream]:
        task_stream, data_stream = family.streams(split, indices)
        task_keys.update(task_stream.keys.flatten().tolist())
        return task_stream, data_stream

    instrumented_family = copy(family)
    object.__setattr__(instrumented_family, "streams", record_streams)  # A family is a frozen dataclass.
    rounds = collect_rounds(instrumented_family, split, range(_EPISODE_COUNT))
    return [extract_task(rounds, task_index) for task_index in range(_EPISODE_COUNT)], task_keys


def _collect_continuous_queries(tasks: list[TaskItems], spec: Spec) -> set[bytes]:
    """Return the queries with at least two continuous values, which cannot repeat by chance.

    A class label is omitted, because each episode permutes the labels.
    """
    queries: set[bytes] = set()
    if spec.feedback != "labels":
        return queries
    for task in tasks:
        rows = task.query_x.flatten(1) if task.query_x.ndim > 1 else task.query_x[:, None]
        if not isinstance(spec.targets, Choice):
            rows = torch.cat([rows, task.query_y.reshape(len(rows), -1)], 1)
        if rows.is_floating_point():
            continuous_value_counts = (rows * 1024 % 1 != 0).sum(1)
            queries |= _serialize_rows(rows[continuous_value_counts >= 2])
    return queries


def _collect_programs(family: Family, split: str) -> set[str]:
    language = family.spec.prior
    assert isinstance(language, Language)
    _, programs = get_solved_episodes(family, split, range(_PROGRAM_COUNT))
    return set(map(language.text, programs))


def _compare_episodes(family: Family, split: str, other_split: str) -> None:
    tasks, keys = _sample_tasks_and_keys(family, split)
    other_tasks, other_keys = _sample_tasks_and_keys(family, other_split)
    split_names = f"{split} and {other_split}"
    if keys & other_keys:
        raise InvariantError(f"{split_names} draw tasks from the same stream. Pass `split` on to self.streams.")
    equal_count = sum(any(are_all_close(task, other_task) for task in tasks) for other_task in other_tasks)
    if equal_count > _MAX_EQUAL_EPISODE_COUNT:
        raise InvariantError(f"{split_names} give the same episodes. {STREAM_ADVICE}")
    if family.spec.secret == PROGRAM:
        shared_programs = _collect_programs(family, split) & _collect_programs(family, other_split)
        if shared_programs:
            raise InvariantError(
                f"{split_names} share programs, such as {min(shared_programs)!r}. Split them by behaviour."
            )
    queries = _collect_continuous_queries(tasks, family.spec)
    shared_queries = queries & _collect_continuous_queries(other_tasks, family.spec)
    if shared_queries:
        raise InvariantError(
            f"{len(shared_queries)} examples are in both {split_names} episodes. If tasks come from a fixed list, "
            "give each split its own part of it: a function can take the argument `split`."
        )


def _serialize_rows(rows: Iterable[Tensor]) -> set[bytes]:
    return {row.numpy().tobytes() for row in rows}


def _serialize_examples(inputs: Tensor, targets: Tensor) -> set[bytes]:
    return {x.numpy().tobytes() + y.numpy().tobytes() for x, y in zip(inputs, targets, strict=True)}


def check_disjoint_items(family: Family) -> None:
    """Check that the support, the queries and the unlabelled items of an episode share no example."""
    episode_count = 1000 if samples_pool_items(family) else 100  # A pool's item indices are cheap to compare.
    pool_family = get_capability(family, PoolFamily)
    for split in family.splits:
        if pool_family is not None:
            with convert_usage_errors():
                validate_user_sampler(pool_family, split, episode_count)
        rounds = [sample_single_round(family, episode_count, split)]
        for task_index in range(len(rounds[0].query.x)):
            task = extract_task(rounds, task_index)
            if _serialize_examples(task.support_x, task.support_y) & _serialize_examples(task.query_x, task.query_y):
                raise InvariantError(
                    f"A query of {split} episode {task_index} is also in its support. Sample them without replacement."
                )
            labelled_inputs = _serialize_rows([*task.support_x, *task.query_x])
            if _serialize_rows(extract_unlabelled_inputs(rounds, task_index)) & labelled_inputs:
                raise InvariantError(
                    f"An unlabelled item of {split} episode {task_index} is also a query or in the support."
                )
