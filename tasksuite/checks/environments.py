"""Checks of a family whose episodes are rollouts in an environment."""

from itertools import combinations

from tasksuite.checks.report import InvariantError, NotApplicable, convert_usage_errors
from tasksuite.rl.family import HasSimulator
from tasksuite.rl.probing import EnvironmentProbe
from tasksuite.rl.snapshots import find_differing_attributes
from tasksuite.rl.validation import validate_environments

_TASK_COUNT = 32  # per split


def check_environments(family: HasSimulator) -> None:
    """Check that the environments of every split pass `validate_environments`."""
    with convert_usage_errors():
        for split in family.splits:
            validate_environments(family, split)


def check_disjoint_tasks(family: HasSimulator) -> None:
    """Check that no two splits share half of their tasks.

    Two tasks are equal if their environments have equal attributes, and equal first steps under the same seed.

    Raises:
        InvariantError: If two splits share at least half of the sampled tasks.
        NotApplicable: If they share fewer, or if the tasks are indistinguishable or fewer than the splits.
    """
    rollouts = {
        split: [EnvironmentProbe(family, split).record_rollout(index) for index in range(_TASK_COUNT)]
        for split in family.splits
    }
    first_split = family.splits[0]
    repeated_rollout = EnvironmentProbe(family, first_split).record_rollout(0)
    nondeterministic_names = find_differing_attributes(
        rollouts[first_split][0].after_reset.values, repeated_rollout.after_reset.values
    )
    snapshots = [rollout.after_reset.values for split_rollouts in rollouts.values() for rollout in split_rollouts]
    task_attribute_names = find_differing_attributes(*snapshots) - nondeterministic_names
    signatures = {
        split: [
            (*map(rollout.after_reset.values.get, task_attribute_names), rollout.first_steps.tobytes())
            for rollout in split_rollouts
        ]
        for split, split_rollouts in rollouts.items()
    }
    overlaps = [
        (sum(signature in signatures[split] for signature in signatures[other_split]), split, other_split)
        for split, other_split in combinations(signatures, 2)
    ]
    shared_count, split, other_split = max(overlaps, default=(0, first_split, first_split))
    if not shared_count:
        return
    if not task_attribute_names:
        raise NotApplicable(
            "Neither the environment's attributes nor rollouts under random actions tell its tasks apart."
        )
    distinct_count = len(set().union(*signatures.values()))
    if distinct_count < len(signatures):
        raise NotApplicable(f"The family has only {distinct_count} tasks, so its {len(signatures)} splits share them.")
    message = (
        f"{shared_count} of {_TASK_COUNT} tasks of {other_split} are also tasks of {split}. If tasks come from a "
        "short list, give each split its own part of it: a function can take the argument `split`."
    )
    if shared_count >= _TASK_COUNT // 2:
        raise InvariantError(message)
    raise NotApplicable(message)  # Any finite list of tasks repeats one occasionally.
