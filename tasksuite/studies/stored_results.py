"""Decides which of the runs and scores in a study's directory a plan reuses.

The planner's keys omit the library's version. This module appends a version tag to each. It is the current version's,
unless results of another version are reused: those of format 1, or any when the directory's own `study.toml` is run.
"""

import logging
from collections import defaultdict
from pathlib import Path

from tasksuite.core.versions import get_code_hash, get_library_version
from tasksuite.studies.format_1 import Format1Index
from tasksuite.studies.jobs import Evaluation, Job
from tasksuite.studies.plan import Plan, StudyCandidate
from tasksuite.studies.store import StudyStore

logger = logging.getLogger(__name__)

_FORMAT_1_TAG = "format1"  # of scores that this version computes with a run of format 1
_CHANGED_EPISODES_WARNING = (
    "Some scores of an earlier version are of other episodes than this version samples, so they are not paired with "
    "current scores. Run the study in a new directory before comparing them."
)


def _add_tag_to_run_name(run_name: str, tag: str) -> str:
    """Insert `tag`, a hash of the library's code, into `run_name`: `NAME-seed0` becomes `NAME-TAG-seed0`."""
    stem, separator, seed = run_name.rpartition("-seed")
    return f"{stem}-{tag}{separator}{seed}"


class _Binder:
    """Chooses the version tag (a hash of the library's code) in the name of each run directory and score file."""

    def __init__(self, store: StudyStore, format_1_index: Format1Index, is_reopened: bool) -> None:
        """Index the stored score files, named `KEY-TAG`, where TAG is a hash of the library code that wrote them."""
        self._store = store
        self._format_1_index = format_1_index
        self._is_reopened = is_reopened
        self._current_tag = get_code_hash(get_library_version())
        self._tags_by_key: dict[str, list[str]] = defaultdict(list)  # newest first
        for path in sorted(store.list_score_files(), key=lambda path: path.stat().st_mtime_ns, reverse=True):
            key, _, tag = path.stem.partition("-")
            self._tags_by_key[key].append(tag)

    def _list_reusable_tags(self, evaluation: Evaluation) -> list[str]:
        """Return the library code hashes (tags) of the reusable score files of `evaluation`, the current one first."""
        tags = [
            tag for tag in self._tags_by_key.get(evaluation.key, ()) if self._is_reopened or tag == self._current_tag
        ]
        return sorted(tags, key=lambda tag: tag != self._current_tag)

    def _get_run_directory(self, job: Job, tag: str) -> Path:
        """Return the directory of the job's run under the library version whose code hash is `tag`."""
        return self._store.directory / "runs" / _add_tag_to_run_name(str(job.run_name), tag)

    def _choose_run_tag(self, job: Job, evaluations: list[Evaluation]) -> str | None:
        """Return the library code hash (tag) in the name of the job's stored run, or None if no run is stored."""
        if self._get_run_directory(job, self._current_tag).exists():
            return self._current_tag
        tags = (tag for evaluation in evaluations for tag in self._list_reusable_tags(evaluation))
        return next((tag for tag in tags if self._get_run_directory(job, tag).exists()), None)

    def bind_job(self, candidate: StudyCandidate, job: Job, evaluations: list[Evaluation]) -> list[Evaluation]:
        """Set `job.run_name`, and return `evaluations` with the names of their score files as keys."""
        if job.run_name is None:
            return [self._bind_untrained_evaluation(job, evaluation) for evaluation in evaluations]
        tag = self._choose_run_tag(job, evaluations)
        format_1_run = None if tag else self._format_1_index.find_run(candidate, job)
        if format_1_run is None:
            tag = tag or self._current_tag
            job.run_name = _add_tag_to_run_name(job.run_name, tag)
            return [evaluation._replace(key=f"{evaluation.key}-{tag}") for evaluation in evaluations]
        keys = [self._format_1_index.find_scores(job, evaluation, format_1_run) for evaluation in evaluations]
        if format_1_run.is_resumable:
            tag = _FORMAT_1_TAG
            job.run_name = format_1_run.directory.name
        else:  # Any missing scores need a new run.
            tag = self._current_tag
            job.run_name = _add_tag_to_run_name(job.run_name, tag)
        return [
            evaluation._replace(key=key or f"{evaluation.key}-{tag}")
            for evaluation, key in zip(evaluations, keys, strict=True)
        ]

    def _bind_untrained_evaluation(self, job: Job, evaluation: Evaluation) -> Evaluation:
        """Return `evaluation` with the key of a reusable score file, or else with a key for the current version."""
        tags = self._list_reusable_tags(evaluation)
        format_1_key = None if tags else self._format_1_index.find_scores(job, evaluation, None)
        return evaluation._replace(key=format_1_key or f"{evaluation.key}-{next(iter(tags), self._current_tag)}")


def bind_stored_results(plan: Plan, store: StudyStore, format_1_index: Format1Index, is_reopened: bool) -> None:
    """Assign each job of `plan` its run directory and score files, and log if scores of another version go unused.

    Args:
        plan: The plan, which is modified in place.
        store: The study's directory.
        format_1_index: The format-1 results in that directory.
        is_reopened: Whether the directory's own `study.toml` is run.
    """
    binder = _Binder(store, format_1_index, is_reopened)
    keys: set[str] = set()
    for candidate in plan.candidates:
        for index, job in enumerate(candidate.jobs):
            evaluation_count = len(job.evaluations)
            evaluations = binder.bind_job(candidate, job, job.evaluations + candidate.validation_evaluations[index])
            job.evaluations = evaluations[:evaluation_count]
            candidate.validation_evaluations[index] = evaluations[evaluation_count:]
            keys.update(evaluation.key for evaluation in evaluations)
    if format_1_index.has_changed_episodes:
        plan.add_note(_CHANGED_EPISODES_WARNING)
    stored_keys = {path.stem for path in store.list_score_files()}
    current_tag = get_code_hash(get_library_version())
    unused_keys = [key for key in stored_keys - keys if not key.endswith(current_tag)]
    if unused_keys and keys - stored_keys:
        logger.info(
            f"{store.directory} holds {len(unused_keys):,} scores of another version of tasksuite that this study does "
            f"not reuse. They are kept, and version {get_library_version()} computes the missing ones."
        )
