"""Small episodes on which a learner is probed."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from gymnasium.spaces import Box
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.nn.probe_inputs import create_items
from tasksuite.protocol import Family, Key, Round, Spec
from tasksuite.protocol.messages import map_item_fields
from tasksuite.runs.fingerprints import collect_rounds
from tasksuite.spaces import Choice, Verdict

TASK_COUNT = 3
_QUERY_COUNT = 3
_ROUND_COUNT = 3
# The size limits of `resize_round`.
_MAX_WAYS = 20
_MAX_SHOTS = 5
_QUERIES_PER_WAY = 8


def _create_inputs(spec: Spec, item_count: int, seed: int) -> Tensor:
    """Return synthetic inputs of shape `task item ...`.

    The last task has extreme values, so that any influence on another task is visible.
    """
    tasks = [
        create_items(spec.inputs, item_count, seed + task_index, extreme=task_index == TASK_COUNT - 1)
        for task_index in range(TASK_COUNT)
    ]
    return torch.stack(tasks)


def _create_targets(spec: Spec, item_count: int, ways: int, seed: int) -> Tensor:
    """Return synthetic targets of shape `task item ...`: labels that cycle through `ways`, or values if that is 0."""
    if ways:
        return (torch.arange(item_count) + torch.arange(TASK_COUNT)[:, None]) % ways
    return create_items(spec.targets, TASK_COUNT * item_count, seed, extreme=True).unflatten(0, (TASK_COUNT, -1))


def _create_round(spec: Spec, ways: int, shots: int) -> Round:
    """Return a synthetic labelled round in the spaces of `spec`, for testing a learner. In regression `ways` is 0."""
    support_size = shots * max(ways, 1)
    return Round.labelled(
        _create_inputs(spec, support_size, seed=10),
        _create_targets(spec, support_size, ways, seed=20),
        _create_inputs(spec, _QUERY_COUNT, seed=30),
        _create_targets(spec, _QUERY_COUNT, ways, seed=40),
        ways,
    )


def has_synthetic_rounds(spec: Spec) -> bool:
    """Return whether rounds of `spec` can be created without the family's data."""
    return spec.feedback == "labels" and spec.descriptions is None and isinstance(spec.targets, Choice | Box)


def select_queries(round_: Round, selection: slice) -> Round:
    """Return the round with only the selected queries."""
    query = map_item_fields(lambda field: field[:, selection], round_.query)
    return Round(round_.support, query, Key(*(field[:, selection] for field in round_.key)))


def resize_round(round_: Round, family: Family) -> Round:
    """Return a labelled round of about the family's size that repeats the items of `round_`, which may be embedded."""
    ways = min(family.size[0] or 0, _MAX_WAYS)
    support_size = max(ways, 1) * min(family.size[1] or 1, _MAX_SHOTS)
    query_count = max(ways, 1) * _QUERIES_PER_WAY

    def repeat_items(tensor: Tensor, item_count: int) -> Tensor:
        return tensor[:, torch.arange(item_count) % tensor.shape[1]]

    def repeat_targets(y: Tensor, item_count: int) -> Tensor:
        return _create_targets(family.spec, item_count, ways, seed=0) if ways else repeat_items(y, item_count)

    return Round.labelled(
        repeat_items(round_.support.x, support_size),
        repeat_targets(round_.support.y, support_size),
        repeat_items(round_.query.x, query_count),
        repeat_targets(round_.key.y, query_count),
        ways,
    )


def generate_probe_rounds(family: Family, max_ways: int | None) -> Iterator[list[Round]]:
    """Yield alternative lists of rounds, each of `TASK_COUNT` tasks, on which to test a learner.

    Synthetic rounds come first, because they need no data. The family's own follow, truncated and then complete.
    """
    spec = family.spec
    if has_synthetic_rounds(spec):
        if isinstance(spec.targets, Choice):
            yield [_create_round(spec, 2 if isinstance(spec.targets, Verdict) else min(3, max_ways or 3), shots=2)]
        else:
            yield [_create_round(spec, ways=0, shots=4)]
    with suppress(UsageError):  # A predictor's run may lack its data.
        rounds = collect_rounds(family, family.splits[0], range(TASK_COUNT))[:_ROUND_COUNT]
        yield [select_queries(round_, slice(_QUERY_COUNT)) for round_ in rounds]
        yield rounds
