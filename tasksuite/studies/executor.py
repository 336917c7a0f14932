"""Executes one job: trains its model, and saves the scores of each evaluation as soon as they are computed."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple, cast

import torch

from tasksuite.core.errors import DivergedError
from tasksuite.evaluation.evaluator import evaluate_cell
from tasksuite.options import group_options
from tasksuite.protocol import Family
from tasksuite.protocol.metrics import get_metrics
from tasksuite.runs import candidates, factory
from tasksuite.runs.candidates import Candidate
from tasksuite.runs.records import Run
from tasksuite.scoring.results import Results
from tasksuite.scoring.scorer import Scorer
from tasksuite.studies.jobs import Evaluation, Failure, Job
from tasksuite.studies.store import StudyStore
from tasksuite.training.loop import run_training
from tasksuite.training.trainer import Trainer


def train_or_load_run(job: Job, store: StudyStore) -> Run | None:
    """Train, resume or load the job's run. Return None for an untrained learner."""
    if job.run_name is None:
        return None
    directory = store.get_run_directory(job)
    options = job.options | {"train.seed": job.seed}
    trainer = Trainer(job.mixture, job.learner, options, out=directory, check_options=False)
    return run_training(trainer, directory, progress=False, check_provenance=False)


def build_candidate(job: Job, evaluation: Evaluation, run: Run | None) -> Candidate:
    """Return the model to score in `evaluation`: that of `run`, or a new untrained learner if `run` is None."""
    if run is not None:
        return candidates.build_trained_candidate(run, evaluation.cell)
    # The learner is built for each evaluation, because a condition can change the prior in its spec.
    learner_options = group_options(job.options)["learner"] | evaluation.option_overrides
    return candidates.build_untrained_candidate(job.learner, evaluation.cell, learner_options)


def execute_job(job: Job, store: StudyStore) -> list[Failure]:
    """Train or resume the job's run, then score and save each evaluation.

    An evaluation that raises does not stop the others.

    Returns:
        One failure for each distinct exception.
    """
    failures: dict[str, Failure] = {}

    @contextmanager
    def record_failure() -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Learners and families may raise anything, and other jobs must continue.
            cause = f"{type(error).__name__}: {error}"
            failures.setdefault(cause, Failure(job.title, cause, traceback.format_exc()))

    with record_failure():
        device = factory.resolve_device(job.options.get("train.device", "auto"))
        run = train_or_load_run(job, store)
        for (option_overrides, split, _), evaluations in groupby(job.evaluations, _get_scorer_key):
            configured_run = None if run is None else run.with_options(option_overrides)
            scorer = None
            for evaluation in evaluations:
                with record_failure():
                    candidate = _remove_override_notes(build_candidate(job, evaluation, configured_run))
                    if scorer is None or scorer.learner.spec != candidate.learner.spec:
                        scorer = Scorer(candidate.learner.to(device), split, device)
                    store.save_scores(evaluation, _score_candidate(candidate, scorer, evaluation))
    return list(failures.values())


def _get_scorer_key(evaluation: Evaluation) -> tuple[dict[str, Any], str, str]:
    """Return the key by which consecutive evaluations share one `Scorer`, and so its cached embeddings."""
    return evaluation.option_overrides, evaluation.split, evaluation.cell_id.benchmark_name


def _remove_override_notes(candidate: Candidate) -> Candidate:
    """Drop the notes about overridden options, which the `condition` column already shows."""
    notes = tuple(note for note in candidate.notes if not note.startswith(candidates.CHANGED_OPTIONS_PREFIX))
    return candidate._replace(notes=notes)


class _NanScorer(NamedTuple):
    """Replaces the `Scorer` of a learner that diverged, and returns NaN for every metric and episode."""

    split: str

    def __call__(self, cell: Family, episode_count: int, *args: object, **kwargs: object) -> dict[str, torch.Tensor]:
        """Return NaN for each metric of the family `cell`, in each of `episode_count` episodes, without playing any."""
        metrics = get_metrics(cell.spec)
        return {metric.name: torch.full((episode_count,), torch.nan, dtype=torch.float64) for metric in metrics}


def _score_candidate(candidate: Candidate, scorer: Scorer, evaluation: Evaluation) -> Results:
    """Evaluate `candidate`, and return NaN scores if it diverges.

    A NaN action raises `DivergedError`. Like a NaN prediction, it is recorded as a result and not as a failed job.
    """
    try:
        return evaluate_cell(candidate, scorer, evaluation.cell, evaluation.episode_count, all_metrics=True)
    except DivergedError:
        nan_scorer = cast(Scorer, _NanScorer(evaluation.split))
        return evaluate_cell(candidate, nan_scorer, evaluation.cell, evaluation.episode_count, all_metrics=True)
