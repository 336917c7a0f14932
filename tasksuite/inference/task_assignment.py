"""Assigns new examples and queries to the tasks of a predictor's support."""

from collections.abc import Sequence

import numpy as np

from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.families.user_data.examples import Examples
from tasksuite.inference.support_set import UNNAMED_TASK, group_indices
from tasksuite.readers.name_matching import match_spellings


def _get_only_task(examples: Examples, support_tasks: Sequence[str], task_hint: str) -> str:
    """Return the support's only task, for `examples` that name none. Raise a UsageError if it has several."""
    distinct_tasks = set(support_tasks)
    if len(distinct_tasks) > 1:
        raise UsageError(
            f"The examples are of {len(distinct_tasks)} tasks, so {examples.source} needs {task_hint} too."
        )
    return next(iter(distinct_tasks), UNNAMED_TASK)


def select_task(task: object, support_tasks: Sequence[str]) -> str:
    """Return the support's spelling of the name `task`, or its only task if `task` is None.

    Raises:
        UsageError: If `task` is not in the support, or is None although the support has several tasks.
    """
    known_tasks = sorted(set(support_tasks) - {UNNAMED_TASK})
    if task is None:
        if len(known_tasks) > 1:
            raise UsageError(
                f"An exported program holds one task, but the support has {len(known_tasks)}. Give the support of one "
                f"task, or in Python name one, as in export(path, task={known_tasks[0]!r})."
            )
        return next(iter(known_tasks), UNNAMED_TASK)
    (name,) = match_spellings(known_tasks, [str(task)])
    if name not in known_tasks:
        raise create_unknown_name_error("task", name, known_tasks)
    return name


def assign_example_tasks(
    examples: Examples, rows: np.ndarray, support_tasks: Sequence[str], task_hint: str
) -> list[str]:
    """Return the task name of each new example at the indices `rows`, before they are added to a support.

    Args:
        examples: The new examples.
        rows: The indices of those that will be added.
        support_tasks: The task of each example that is already in the support.
        task_hint: How the user can name a task, for an error message.

    Raises:
        UsageError: If the examples name no task but the support has several, or only the new examples name tasks.
    """
    if examples.tasks is None:
        return [_get_only_task(examples, support_tasks, task_hint)] * len(rows)
    if UNNAMED_TASK in support_tasks:
        raise UsageError(
            f"The earlier examples name no task, but those of {examples.source} do. Remove their task column."
        )
    return match_spellings(support_tasks, examples.tasks[rows])


def group_queries_by_task(queries: Examples, support_tasks: Sequence[str], task_hint: str) -> dict[str, list[int]]:
    """Return the indices of each task's queries.

    Args:
        queries: The queries, or unlabelled examples.
        support_tasks: The task of each example in the support.
        task_hint: How the user can name a task, for an error message.

    Raises:
        UsageError: If a query's task is ambiguous, or has no examples.
    """
    known_tasks = set(support_tasks)
    all_rows = list(range(len(queries)))
    if queries.given and queries.given.has_directory_tasks and len(known_tasks) == 1:
        return {known_tasks.pop(): all_rows}
    if queries.tasks is not None and UNNAMED_TASK in known_tasks and len(set(queries.tasks)) > 1:
        raise UsageError(
            f"{queries.source} has several tasks, but the examples name none. Give the support a task column too."
        )
    if queries.tasks is None or known_tasks <= {UNNAMED_TASK}:
        return {_get_only_task(queries, support_tasks, task_hint): all_rows}
    rows_by_task = group_indices(match_spellings(known_tasks, queries.tasks))
    for task, rows in rows_by_task.items():
        if task not in known_tasks:
            raise UsageError(
                f"{queries.describe_row(rows[0])} is of the task {task!r}, which has no examples. Add examples of it "
                "to the support."
            )
    return rows_by_task
