"""The plan of a study: its benchmarks, its jobs, and the pairs of family and learner that cannot run."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tasksuite.runs.records import Record
from tasksuite.studies.benchmarks import Benchmark
from tasksuite.studies.definition import Study
from tasksuite.studies.entries import LearnerEntry
from tasksuite.studies.jobs import Evaluation, Job
from tasksuite.studies.naming import CellId


class Skipped(NamedTuple):
    """A pair of family and learner that cannot run, in some cells or in all."""

    family: str
    learner: str
    reason: str

    def __str__(self) -> str:
        return f"Not run on {self.family}: {self.learner}. {self.reason}"


class StudyCandidate(NamedTuple):
    """A learner on one training family under one setting of the sweep.

    Attributes:
        entry: The study's entry for the learner.
        base_id: Identifies the candidate. Its `family` is the training family.
        jobs: One job per seed, or a single job for an untrained learner.
        validation_evaluations: For each job, the evaluations on the validation split that `choose` compares.
        record: The record of its runs before training, with the default seed. None for an untrained learner.
    """

    entry: LearnerEntry
    base_id: CellId
    jobs: list[Job]
    validation_evaluations: list[list[Evaluation]]
    record: Record | None = None


@dataclass
class Plan:
    """A validated study, expanded into jobs. `skipped` and `notes` are dictionaries used as ordered sets."""

    study: Study
    benchmarks: dict[str, Benchmark]
    candidates: list[StudyCandidate] = field(default_factory=list)
    skipped: dict[Skipped, None] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)  # of every family and learner, by its name

    def add_note(self, note: str) -> None:
        """Add a note for the report, unless it is already present."""
        self.notes[note] = None

    def skip_pair(self, family_name: str, learner_name: str, reason: str) -> None:
        """Record that a learner cannot run on a family."""
        self.skipped[Skipped(family_name, learner_name, reason)] = None

    def summarize_skipped(self) -> list[Skipped]:
        """Return the skipped pairs, with learners that share a family and a reason merged into one entry."""
        learner_names: dict[tuple[str, str], list[str]] = defaultdict(list)
        for pair in self.skipped:
            learner_names[pair.family, pair.reason].append(pair.learner)
        return [Skipped(family, "; ".join(names), reason) for (family, reason), names in learner_names.items()]
