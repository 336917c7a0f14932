"""Checks of invariants 1 to 4 on a family. Each raises `InvariantError` on failure, or `NotApplicable` to skip."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from gymnasium.spaces import Box, Space
from torch import Tensor

from tasksuite.checks.disjointness import check_disjoint_items, check_disjoint_splits
from tasksuite.checks.environments import check_environments
from tasksuite.checks.episodes import (
    STREAM_ADVICE,
    TaskItems,
    are_all_close,
    extract_task,
    extract_unlabelled_inputs,
    limit_rollouts,
    sample_single_round,
)
from tasksuite.checks.labels import check_label_permutation, check_query_shuffling
from tasksuite.checks.report import InvariantError, NotApplicable, convert_usage_errors
from tasksuite.checks.target_leaks import check_query_inputs
from tasksuite.core.errors import UsageError
from tasksuite.core.inheritance import is_built_in
from tasksuite.core.torch_compat import tree_leaves
from tasksuite.families.function_base import YieldsExamples
from tasksuite.families.time_order import validate_time_order
from tasksuite.families.user_data.capabilities import HasMetadata, ValidatesItems
from tasksuite.families.user_data.image_preprocessor import ImagePreprocessor
from tasksuite.grids import Grids, compare_grids
from tasksuite.protocol import Family, Round, get_base_family, get_capability, get_ceiling, get_strata, is_online
from tasksuite.protocol.metrics import validate_ceiling_range
from tasksuite.rl.family import HasSimulator
from tasksuite.rl.probing import get_global_rng_state
from tasksuite.runs.fingerprints import collect_rounds
from tasksuite.sampling.pool_family import PoolBacked
from tasksuite.scoring.sampling_units import read_sampling_units
from tasksuite.spaces import is_generative

_REPRODUCIBILITY_INDICES = [3, 0, 10**12, 7, 3]  # Unordered, with a repeat and an index beyond 32 bits.
_NESTING_EPISODE_COUNT = 8
_CEILING_EPISODE_COUNT = 16
_MAX_INPUT_VALUE_COUNT = 2**24


def check_readable_items(dataset: ValidatesItems) -> None:
    """Check that every file of a user's data set can be decoded."""
    with convert_usage_errors():
        dataset.decode_items("all")


def _get_input_space(family: Family) -> Space[object]:
    """Return the space in which inputs must lie: that of the spec, but unbounded for images of over 8 bits."""
    dataset = get_capability(family, HasMetadata)
    preprocessor = None if dataset is None else dataset.metadata.inputs
    if isinstance(preprocessor, ImagePreprocessor) and preprocessor.is_deep:
        return Box(-math.inf, math.inf, family.spec.inputs.shape)  # Images of over 8 bits are not clipped.
    return family.spec.inputs


def check_spec_conformance(family: Family) -> None:
    """Check that tensors have the task axis first, and that query inputs and targets lie in the spec's spaces."""
    episode_count = 4
    read_sampling_units(family, "test", episode_count)  # It raises an error for malformed IDs.
    input_space = _get_input_space(family)
    for round_ in collect_rounds(limit_rollouts(family), "test", range(episode_count)):
        if any(len(tensor) != episode_count for tensor in tree_leaves(round_)):
            raise InvariantError(
                f"Every tensor's first axis must be the task, but a batch of {episode_count} episodes has a tensor "
                "of another length."
            )
        fields = (("input", input_space, round_.query.x), ("target", family.spec.targets, round_.key.y))
        for name, space, values in fields:
            for value in values[round_.query.mask].numpy():
                if not space.contains(value):
                    raise InvariantError(f"A query's {name}, {value.dtype}{list(value.shape)}, is not in {space}.")


@contextmanager
def _report_method_errors(method_name: str) -> Iterator[None]:
    """Turn any exception from a call of the family's `method_name(split, indices)` into an `InvariantError`."""
    try:
        yield
    except UsageError as error:
        raise InvariantError(str(error)) from None
    except Exception as error:
        raise InvariantError(f"{method_name}(split, indices) raised {type(error).__name__}: {error}") from error


def check_ceiling_and_strata(family: Family) -> None:
    """Check that the optional methods `ceiling` and `strata` can be called, and return valid values."""
    family = limit_rollouts(family)
    # The ceiling of an environment plays an expert policy, which is slow, and is already tested if it is built in.
    has_simulator = get_capability(family, HasSimulator) is not None
    is_built_in_environment = has_simulator and is_built_in(type(get_base_family(family)))
    if not is_built_in_environment:
        with _report_method_errors("ceiling"):
            get_ceiling(family, "test", torch.arange(2))
            validate_ceiling_range(family, "test", _CEILING_EPISODE_COUNT)
    with _report_method_errors("strata"):
        batch_names = sorted(get_strata(family, "test", torch.arange(8)))
        single_task_names = sorted(get_strata(family, "test", torch.arange(1)))
    if batch_names != single_task_names:
        raise InvariantError(
            f"strata returned the keys {batch_names} for 8 tasks, but {single_task_names} for 1. Return the same keys "
            "for every batch, with a mask of False where no task is in the subset."
        )


def _extract_all_tensors(rounds: list[Round], task_index: int) -> list[Tensor]:
    return [*extract_task(rounds, task_index), extract_unlabelled_inputs(rounds, task_index)]


def check_reproducibility(family: Family) -> None:
    """Check that an episode depends on its split and index only, and not on its batch or a global generator."""
    interactive = get_capability(family, HasSimulator)
    if interactive is not None:
        check_environments(interactive)
    family = limit_rollouts(family)
    for split in family.splits:
        initial_rng_state = get_global_rng_state()
        batch = collect_rounds(family, split, _REPRODUCIBILITY_INDICES)
        if get_global_rng_state() != initial_rng_state:
            raise InvariantError(f"Sampling an episode advanced a global random generator. {STREAM_ADVICE}")
        for task_index, episode_index in reversed(list(enumerate(_REPRODUCIBILITY_INDICES))):
            single_episode = collect_rounds(family, split, [episode_index])
            if not are_all_close(_extract_all_tensors(batch, task_index), _extract_all_tensors(single_episode, 0)):
                raise InvariantError(
                    f"Episode {episode_index} of {split} differs between sampling it alone and in a batch. "
                    f"{STREAM_ADVICE}"
                )
        # Short trials can match by chance. `check_disjoint_splits` compares their tasks instead.
        if interactive is None and are_all_close(extract_task(batch, 0), extract_task(batch, 1)):
            raise InvariantError(f"Episodes 3 and 0 of {split} are identical despite their indices. {STREAM_ADVICE}")


def _skip_unless_nested(family: Family) -> None:
    """Raise `NotApplicable` if the family does not promise that a larger episode contains the smaller one."""
    if family.size[1] is None:
        raise NotApplicable("Each episode samples its own ways and shots.")
    if is_online(family):
        raise NotApplicable("An online episode has no shots, and keeps its length under more ways.")
    pool_family = get_capability(family, PoolBacked)
    if pool_family is not None and not pool_family.dealing().is_nested:
        raise NotApplicable("The sampler is not nested, so ways and shots change which items are support or queries.")
    generator_family = get_capability(family, YieldsExamples)
    if generator_family is not None and generator_family.is_time_ordered:
        raise NotApplicable("The family's queries follow its support in time, so more shots shift the queries.")


def check_nested_sizes(family: Family) -> None:
    """Check that an episode with one more shot or way contains every example of the smaller episode."""
    family = limit_rollouts(family)
    _skip_unless_nested(family)
    ways, shots = family.size
    assert shots is not None
    larger_families = {"shots": family.with_size(shots=shots + 1)}
    if ways and family.spec.feedback == "labels":
        larger_families["ways"] = family.with_size(ways=ways + 1)
    pool_family = get_capability(family, PoolBacked)
    episode_indices = range(_NESTING_EPISODE_COUNT)
    rounds = collect_rounds(family, "test", episode_indices)
    for size_name, larger_family in larger_families.items():
        try:
            if larger_family.validate_split("test") != family.validate_split("test"):
                continue  # The larger size excludes other classes.
        except UsageError:
            continue
        larger_rounds = collect_rounds(larger_family, "test", episode_indices)
        is_nested = [
            _contains_task(extract_task(larger_rounds, index), extract_task(rounds, index)) for index in episode_indices
        ]
        # One more way can exclude a whole group of classes, which replaces the episodes that sampled that group.
        has_groups = size_name == "ways" and pool_family is not None and pool_family.pool("test").groups is not None
        if not (any(is_nested) if has_groups else all(is_nested)):
            raise InvariantError(
                f"With more {size_name}, an episode loses examples that it had. Sample the queries first, and each "
                "item from its own stream, as Stream.each provides."
            )


def _contains_task(larger: TaskItems, task: TaskItems) -> bool:
    contains_support = _contains_examples(larger.support_x, larger.support_y, task.support_x, task.support_y)
    return contains_support and _contains_examples(larger.query_x, larger.query_y, task.query_x, task.query_y)


def _flatten_examples(x: Tensor, y: Tensor) -> Tensor:
    return torch.cat([x.reshape(len(x), -1).double(), y.reshape(len(y), -1).double()], 1)


def _contains_examples(larger_x: Tensor, larger_y: Tensor, x: Tensor, y: Tensor) -> bool:
    """Return whether every example of `(x, y)` is in `(larger_x, larger_y)`, up to rounding."""
    if len(x) == 0 or len(larger_x) == 0:
        return len(x) == 0
    rows = _flatten_examples(x, y)
    larger_rows = _flatten_examples(larger_x, larger_y)
    # Exact matches are removed first, because the distances between all steps of two trials would be slow.
    exact_rows = {row.tobytes() for row in larger_rows.numpy()}
    unmatched_rows = rows[[row.tobytes() not in exact_rows for row in rows.numpy()]]
    return bool((torch.cdist(unmatched_rows, larger_rows, p=math.inf).amin(1) < 1e-3).all())


def check_hidden_targets(family: Family) -> None:
    """Check that a query's input does not contain its target."""
    spec = family.spec
    if is_generative(spec.inputs, spec.feedback):
        raise NotApplicable("The family is generative, so its queries have no inputs that could reveal a target.")
    if isinstance(spec.targets, Grids):  # Most cells of a target grid rightly equal those of the input grid.
        episode = sample_single_round(family, 64)
        if compare_grids(episode.query.x, episode.key.y).all():
            raise InvariantError(
                "Every query's input grid equals its target grid, so copying the input solves each task."
            )
        return
    query_count = sample_single_round(family, 1).query.x.shape[1]
    values_per_episode = query_count * math.prod(spec.inputs.shape or ())
    check_query_inputs(family, episode_count=max(4, min(64, _MAX_INPUT_VALUE_COUNT // values_per_episode)))


def check_time_order(family: Family) -> None:
    """Check that the support inputs of a time series do not contain the targets of its queries."""
    sample_single_round(family, 1)  # It skips a family with several rounds.
    base = get_base_family(family)
    with convert_usage_errors():
        validate_time_order(base, "test", base.episodes("test", range(16)))


# The number of the invariant, the claim that a report shows, and the check.
CHECKS = (
    (1, "episodes lie within the spec", check_spec_conformance),
    (1, "any ceiling and strata are valid", check_ceiling_and_strata),
    (1, "an episode depends on its index alone", check_reproducibility),
    (1, "more ways or shots extend an episode", check_nested_sizes),
    (2, "splits are disjoint", check_disjoint_splits),
    (2, "support and queries are disjoint", check_disjoint_items),
    (3, "labels are permuted in each episode", check_label_permutation),
    (3, "queries are shuffled", check_query_shuffling),
    (4, "inputs do not contain their targets", check_hidden_targets),
    (4, "support inputs do not contain query targets", check_time_order),
)
