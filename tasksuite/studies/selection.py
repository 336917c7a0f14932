"""Model selection on the validation split, with the same number of candidates for each learner."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tasksuite.core import registry
from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.core.rng import Stream
from tasksuite.runs import factory
from tasksuite.scoring.episode_scores import EpisodeScores, average_scores
from tasksuite.studies.cell_results import append_labels, collect_results
from tasksuite.studies.definition import Study, is_training_option
from tasksuite.studies.jobs import Job
from tasksuite.studies.naming import CellId, Setting
from tasksuite.studies.plan import Plan, StudyCandidate
from tasksuite.studies.store import StudyStore

_VARIANTS_KEY = "variants"  # In `choose`, it selects among the variants of a learner.


class CandidateResult(NamedTuple):
    """The validation result of one candidate."""

    family: str
    learner: str  # the name of its group of candidates
    candidate: str
    scores: EpisodeScores | None  # None if it failed or diverged
    is_selected: bool
    jobs: list[Job]


class ModelSelection:
    """Groups the candidates that differ only in the keys of `choose`. Without `choose`, each group has one candidate.

    Raises:
        UsageError: If `choose` or `budget` is invalid, there is nothing to select among, a family has no validation
            split, or the learners have different numbers of candidates.
    """

    def __init__(self, plan: Plan) -> None:
        self._selected_keys = _resolve_selected_keys(plan.study)
        self._variant_names: dict[object, set[str]] = defaultdict(set)  # by base learner
        for candidate in plan.candidates:
            self._variant_names[candidate.entry.learner].add(candidate.entry.name)
        groups: dict[CellId, list[StudyCandidate]] = defaultdict(list)
        for candidate in plan.candidates:
            groups[self._get_group_id(candidate.base_id, candidate)].append(candidate)
        # A group needs validation if it has several candidates, even when `budget` then leaves only one.
        self._validated_ids = {group_id for group_id, group in groups.items() if len(group) > 1}
        self._groups = {
            group_id: _sample_candidates(group, group_id.learner, plan.study.budget)
            for group_id, group in groups.items()
        }
        if self._selected_keys and not self._validated_ids:
            raise UsageError("`choose` has nothing to choose among. Sweep an option, or define variants of a learner.")
        for group_id, group in groups.items():
            if group_id in self._validated_ids and not any(group[0].validation_evaluations):
                raise UsageError(
                    f"{group_id.family} has no validation split, so `choose` cannot select among the candidates of "
                    f"{group_id.learner_name}."
                )
        self._validate_equal_budgets()

    def list_validation_jobs(self) -> list[Job]:
        """Return the jobs that train each candidate and score it on the validation split."""
        groups = [group for group_id, group in self._groups.items() if group_id in self._validated_ids]
        return [job for group in groups for candidate in group for job in _get_validation_jobs(candidate)]

    def select_candidates(self, store: StudyStore) -> tuple[list[Job], list[CandidateResult]]:
        """Select the best candidate of each group from the validation scores in `store`.

        Returns:
            The test jobs of the selected candidates, and the validation result of every candidate. A group in which
            all candidates failed has no test job.
        """
        test_jobs = []
        results = []
        for group_id, group in self._groups.items():
            best_candidate: StudyCandidate | None = group[0]
            if group_id in self._validated_ids:
                best_candidate, group_results = _compare_candidates(group_id, group, store)
                results += group_results
            if best_candidate is not None:
                test_jobs += [self._rename_cells(job, best_candidate) for job in best_candidate.jobs]
        return test_jobs, results

    def _get_group_id(self, cell_id: CellId, candidate: StudyCandidate) -> CellId:
        """Remove the keys of `choose` from `cell_id`, so that a learner has the same name whichever candidate wins."""
        entry = candidate.entry
        learner_name = entry.name
        if _VARIANTS_KEY in self._selected_keys and len(self._variant_names[entry.learner]) > 1:
            learner_name = registry.get_display_name(factory.get_learner_name(entry.learner))
        setting = tuple((key, value) for key, value in cell_id.learner_setting if key not in self._selected_keys)
        return cell_id._replace(learner=learner_name, learner_setting=setting)

    def _rename_cells(self, job: Job, candidate: StudyCandidate) -> Job:
        """Return `job` with its results named after the group of `candidate`, without the selected options."""
        evaluations = [
            evaluation._replace(cell_id=self._get_group_id(evaluation.cell_id, candidate))
            for evaluation in job.evaluations
        ]
        return replace(job, evaluations=evaluations)

    def _validate_equal_budgets(self) -> None:
        """Raise a UsageError unless all learners on a family have the same number of candidates."""
        candidate_counts: dict[tuple[str, Setting], dict[str, int]] = defaultdict(dict)
        for group_id, group in self._groups.items():
            if group_id.trained_on is not None or group_id in self._validated_ids:
                family_name = group_id.trained_on or group_id.family
                candidate_counts[family_name, group_id.family_setting][group_id.learner_name] = len(group)
        for (family_name, _), counts in candidate_counts.items():
            if len(set(counts.values())) > 1:
                listing = ", ".join(f"{name} has {count}" for name, count in counts.items())
                raise UsageError(
                    f"`choose` needs the same number of candidates for each learner, but on {family_name} {listing}. "
                    f"Give each learner its own sweep under `variants`, or set budget = {min(counts.values())} to "
                    "sample that many candidates per learner."
                )


def _resolve_selected_keys(study: Study) -> set[str]:
    """Return the swept keys among whose values `study.choose` selects, and `variants` if it selects among those."""
    swept_keys = {key for table in study.get_tables().values() for key in table.sweep}
    selectable_keys = {key for key in swept_keys if not key.startswith("family.") or is_training_option(key)}
    selectable_keys.add(_VARIANTS_KEY)
    if study.budget and not study.choose:
        raise UsageError(f"budget = {study.budget} limits the candidates of `choose`. Set `choose`, or remove budget.")
    if isinstance(study.choose, bool):
        return selectable_keys if study.choose else set()
    for key in study.choose:
        if key in swept_keys - selectable_keys:
            raise UsageError(f"`choose` cannot select {key}, which changes the test episodes. Remove it from `choose`.")
        if key not in selectable_keys:
            raise create_unknown_name_error("swept option, in choose:", key, selectable_keys)
    return set(study.choose)


def _sample_candidates(group: list[StudyCandidate], learner_name: str, budget: int | None) -> list[StudyCandidate]:
    """Return at most `budget` random candidates in their original order. The sample is seeded by `learner_name`."""
    permutation = Stream.of(f"budget {learner_name}", 0).each(len(group)).order()
    return [group[index] for index in sorted(permutation[:budget].tolist())]


def _get_validation_jobs(candidate: StudyCandidate) -> list[Job]:
    pairs = zip(candidate.jobs, candidate.validation_evaluations, strict=True)
    return [replace(job, evaluations=evaluations) for job, evaluations in pairs]


def _count_validation_evaluations(candidate: StudyCandidate) -> int:
    return sum(map(len, candidate.validation_evaluations))


def _compare_candidates(
    group_id: CellId, group: list[StudyCandidate], store: StudyStore
) -> tuple[StudyCandidate | None, list[CandidateResult]]:
    """Return the candidate with the best validation score, or None if all failed, and the result of each."""
    max_evaluation_count = max(map(_count_validation_evaluations, group))
    group_scores = [_compute_validation_scores(candidate, store, max_evaluation_count) for candidate in group]
    means = [np.nan if scores is None else scores.mean() for scores in group_scores]
    best_candidate = None if np.isnan(means).all() else group[int(np.nanargmax(means))]
    family_name = group_id._replace(family=group_id.trained_on or group_id.family).benchmark_name
    results = [
        CandidateResult(
            family=family_name,
            learner=group_id.learner_name,
            candidate=_format_candidate_name(candidate, store),
            scores=scores,
            is_selected=candidate is best_candidate,
            jobs=candidate.jobs,
        )
        for candidate, scores in zip(group, group_scores, strict=True)
    ]
    return best_candidate, results


def _format_candidate_name(candidate: StudyCandidate, store: StudyStore) -> str:
    rows = [row for evaluation in candidate.validation_evaluations[0] for row in store.load_scores(evaluation) or ()]
    return append_labels(candidate.base_id.learner_name, rows)


def _compute_validation_scores(
    candidate: StudyCandidate, store: StudyStore, max_evaluation_count: int
) -> EpisodeScores | None:
    """Average the ranking scores over `max_evaluation_count` evaluations. An unsupported cell counts as 0.

    Returns:
        None if an evaluation failed or diverged.
    """
    evaluation_count = _count_validation_evaluations(candidate)
    _, cells = collect_results(_get_validation_jobs(candidate), store)
    if not cells or sum(len(cell.jobs) for cell in cells) < evaluation_count:
        return None
    scores = average_scores([cell.ranking_scores for cell in cells]) * (evaluation_count / max_evaluation_count)
    return scores if np.isfinite(scores.mean()) else None
