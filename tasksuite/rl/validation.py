"""Detects environments that lose their task on reset, ignore their seed or share state.

The checks compare both rollouts and attribute snapshots. Neither suffices alone: sparse rewards hide a task from random
actions, and a closure hides it from a snapshot.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from tasksuite.core.errors import UsageError
from tasksuite.rl.family import HasSimulator
from tasksuite.rl.probing import EnvironmentProbe, ResetHistory, RolloutRecord, get_global_rng_state
from tasksuite.rl.snapshots import Snapshot, find_differing_attributes

_PROBED_INDICES = range(6)
_PERSISTENCE_ADVICE = (
    "A trial calls reset many times, with or without a seed, and never with options. Store the task in an attribute "
    "that reset changes only when options contain a new task."
)
_SEEDING_ADVICE = (
    "Sample the task once, from the function's `rng`. Call super().reset(seed=seed) in reset, and sample everything "
    "else from self.np_random."
)


def _format_attributes(paths: Iterable[str]) -> str:
    return ", ".join(sorted(paths)[:3])


def _are_steps_close(steps: np.ndarray, other_steps: np.ndarray) -> bool:
    return steps.shape == other_steps.shape and np.allclose(steps, other_steps, rtol=1e-4, atol=1e-6)


def _find_differing_values(*snapshots: Snapshot) -> set[str]:
    return find_differing_attributes(*(snapshot.values for snapshot in snapshots))


def _validate_task_persistence(histories: Sequence[ResetHistory], replicas: Sequence[RolloutRecord]) -> None:
    """Raise `UsageError` if a reset overwrites an attribute that holds the task.

    Such an attribute differs between new environments of different tasks, but not between two of the same task.
    """
    initial_snapshots = [history.first.before_reset for history in histories]
    nondeterministic_attributes = set[str]()
    for snapshot, replica in zip(initial_snapshots, replicas, strict=True):
        nondeterministic_attributes |= _find_differing_values(snapshot, replica.before_reset)
    task_attributes = _find_differing_values(*initial_snapshots) - nondeterministic_attributes
    # An attribute that `step` modifies is state, which a reset may overwrite.
    constant_attributes = task_attributes.difference(*(history.stepped_attributes for history in histories))
    if any(path.endswith("._np_random") for path in initial_snapshots[0].rng_states):
        constant_attributes = set()  # It was reset during construction, so any attribute may be a per-rollout sample.

    seeded_snapshots = [history.first.after_reset for history in histories]
    unseeded_snapshots = [history.after_unseeded_reset for history in histories]
    for snapshots in (seeded_snapshots, unseeded_snapshots):
        retained_attributes = _find_differing_values(*snapshots) - nondeterministic_attributes
        lost_attributes = constant_attributes - retained_attributes if retained_attributes else task_attributes
        if lost_attributes:
            raise UsageError(
                f"A reset loses the task: {_format_attributes(lost_attributes)} differs between tasks before reset, "
                f"but not after it. {_PERSISTENCE_ADVICE}"
            )

    modified_attributes = set[str]()
    for history in histories:
        modified_attributes |= _find_differing_values(history.first.after_reset, history.second.after_reset)
    lost_attributes = constant_attributes & modified_attributes
    if lost_attributes:
        raise UsageError(
            f"A reset loses the task: it changes {_format_attributes(lost_attributes)}. {_PERSISTENCE_ADVICE}"
        )


def _validate_determinism(histories: Sequence[ResetHistory], replicas: Sequence[RolloutRecord]) -> None:
    """Raise `UsageError` if two new environments of one task behave differently under the same seed and actions."""
    for history, replica in zip(histories, replicas, strict=True):
        if not _are_steps_close(history.first.first_steps, replica.first_steps):
            raise UsageError(
                f"The same task, seed and actions produce different rollouts in two environments. {_SEEDING_ADVICE}"
            )


def _validate_seeded_reset(history: ResetHistory) -> None:
    """Raise `UsageError` if a second `reset(seed=0)` does not restore the state that the first produced."""
    first_snapshot = history.first.after_reset
    second_snapshot = history.second.after_reset
    modified_attributes = _find_differing_values(first_snapshot, second_snapshot)
    detail = ""
    if modified_attributes:
        detail = f"Two resets with the same seed differ in {_format_attributes(modified_attributes)}. "
    unseeded_rngs = find_differing_attributes(first_snapshot.rng_states, second_snapshot.rng_states)
    if unseeded_rngs:
        raise UsageError(
            f"The environment samples from {_format_attributes(unseeded_rngs)}, which the seed does not set, so a "
            f"reset loses the task or ignores its seed. {detail}{_SEEDING_ADVICE}"
        )
    if not _are_steps_close(history.first.first_steps, history.second.first_steps):
        raise UsageError(
            "A reset loses the task, or retains state from previous rollouts such as a running mean: the same seed "
            f"and actions produce a different rollout the second time. {detail}{_SEEDING_ADVICE}"
        )


def _validate_isolation(single_record: RolloutRecord, batched_record: RolloutRecord) -> None:
    """Raise `UsageError` if a task's first rollout changes when other tasks are in the same vector environment."""
    done_flags = single_record.first_steps[:, -1]
    first_rollout_length = done_flags.argmax() + 1 if done_flags.any() else len(done_flags)
    if not _are_steps_close(single_record.first_steps[:first_rollout_length], batched_record.first_steps):
        raise UsageError(
            "A task changes when other tasks run in parallel with it. Store the task on the environment instance, "
            "not on its class, in a global, or in a shared object."
        )


def validate_environments(family: HasSimulator, split: str) -> None:
    """Run a few tasks under fixed seeds and random actions, and check that their environments are valid.

    Args:
        family: The family whose environments are checked.
        split: The split from which the tasks are taken.

    Raises:
        UsageError: If a reward or an observation is not finite, a rollout exceeds the horizon, the environment uses
            randomness that its seed does not control, a reset loses the task, or tasks share state.
    """
    probe = EnvironmentProbe(family, split)
    initial_rng_state = get_global_rng_state()
    histories = []
    replicas = []  # Records of a second environment for each task.
    for index in _PROBED_INDICES:
        histories.append(probe.record_reset_history(index, seed=index))
        if get_global_rng_state() != initial_rng_state:
            raise UsageError(f"The environment samples from a global random generator, or seeds one. {_SEEDING_ADVICE}")
        replicas.append(probe.record_rollout(index, seed=index))
    _validate_task_persistence(histories, replicas)
    _validate_determinism(histories, replicas)
    for history in histories:
        _validate_seeded_reset(history)
    _validate_isolation(replicas[0], probe.record_rollout(*_PROBED_INDICES[:3]))
