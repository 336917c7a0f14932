"""Progress reporting for a study's jobs."""

import time

from tasksuite.core.progress import ProgressBar
from tasksuite.studies.jobs import Failure, Job
from tasksuite.studies.store import StudyStore

POLL_INTERVAL_SECONDS = 1.0
_STATUS_INTERVAL_SECONDS = 30.0


class JobMonitor:
    """Tracks running jobs through the files that they write, and collects their failures.

    Attributes:
        progress_bar: Counts finished evaluations (cells).
        failures: Those of all finished jobs.
    """

    def __init__(self, progress_bar: ProgressBar, store: StudyStore, job_count: int) -> None:
        self.progress_bar = progress_bar
        self.failures: list[Failure] = []
        self._store = store
        self._job_count = job_count
        self._finished_job_count = 0
        self._finished_cell_counts: dict[Job, int] = {}  # of each running job
        self._last_status_time = time.monotonic()

    def start_job(self, job: Job) -> None:
        """Start tracking `job`."""
        self._finished_cell_counts[job] = 0

    def update_progress(self) -> None:
        """Advance the bar by the new score files, and periodically print the status of each running job."""
        is_status_due = time.monotonic() - self._last_status_time > _STATUS_INTERVAL_SECONDS
        for job, previous_count in list(self._finished_cell_counts.items()):
            cell_count = sum(self._store.get_score_path(evaluation).exists() for evaluation in job.evaluations)
            self.progress_bar.advance(cell_count - previous_count)
            self._finished_cell_counts[job] = cell_count
            if is_status_due:
                self.progress_bar.print_line(f"  {job.title}: {self._format_status(job, cell_count)}")
                self._last_status_time = time.monotonic()

    def finish_job(self, job: Job, failures: list[Failure]) -> None:
        """Count all evaluations of `job` as finished, record its failures and print its outcome."""
        self.progress_bar.advance(len(job.evaluations) - self._finished_cell_counts.pop(job, 0))
        self._finished_job_count += 1
        self.failures += failures
        outcome = f"FAILED. {failures[0].cause}" if failures else "done"
        self.progress_bar.print_line(f"[{self._finished_job_count}/{self._job_count}] {job.title}: {outcome}")

    def _format_status(self, job: Job, finished_cell_count: int) -> str:
        record = self._store.read_record(job)
        if record and not record.finished:
            return f"step {record.step} of {record.train['steps']}"
        return f"{finished_cell_count} of {len(job.evaluations)} cells"
