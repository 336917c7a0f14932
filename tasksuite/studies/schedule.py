"""Runs a study's jobs sequentially, in local worker processes, or on a Ray cluster."""

import threading
from collections import deque
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from dataclasses import replace

import torch

from tasksuite.core.progress import open_progress_bar
from tasksuite.studies.executor import execute_job
from tasksuite.studies.file_staging import list_code_files
from tasksuite.studies.jobs import Failure, Job
from tasksuite.studies.monitor import POLL_INTERVAL_SECONDS, JobMonitor
from tasksuite.studies.store import StudyStore
from tasksuite.studies.worker_process import Worker


def run_jobs(
    jobs: list[Job], store: StudyStore, worker_count: int | None, progress: bool, ray_address: str | None = None
) -> list[Failure]:
    """Compute the evaluations of `jobs` that `store` does not have yet.

    Args:
        jobs: The jobs.
        store: Receives the runs and scores.
        worker_count: The number of local processes; 1 runs the jobs in this process. None means one per core if any
            job trains and there is no GPU, and otherwise 1.
        progress: Whether to show progress.
        ray_address: The address of a Ray cluster, which then runs the jobs in place of local processes.

    Returns:
        The failures of all jobs.
    """
    if not jobs:
        return []
    pending_jobs = _list_pending_jobs(jobs, store)
    worker_count = max(1, min(worker_count or _get_default_worker_count(pending_jobs), len(pending_jobs)))
    if not pending_jobs:
        ray_address = None  # There is no need to connect.
    pending_count = sum(len(job.evaluations) for job in pending_jobs)
    stored_count = len({evaluation.key for job in jobs for evaluation in job.evaluations}) - pending_count
    with open_progress_bar("Cells", pending_count, enabled=progress) as progress_bar:
        mode = "on Ray" if ray_address else f"{worker_count} at a time"
        progress_bar.print_line(
            f"{pending_count} cells to compute in {len(pending_jobs)} jobs, {mode}; {stored_count} are stored."
        )
        monitor = JobMonitor(progress_bar, store, len(pending_jobs))
        if ray_address:
            from tasksuite.studies.cluster import run_on_cluster  # Ray is an optional dependency.

            run_on_cluster(pending_jobs, store, ray_address, monitor)
        elif worker_count > 1:
            _run_in_parallel(pending_jobs, store, worker_count, monitor)
        else:
            _run_sequentially(pending_jobs, store, monitor)
    return monitor.failures


def _list_pending_jobs(jobs: list[Job], store: StudyStore) -> list[Job]:
    """Return one job per run, with only the evaluations that are not stored. Training jobs, the slowest, come first."""
    pending_jobs: dict[object, Job] = {}
    seen_keys = set()
    for job in jobs:
        for evaluation in job.evaluations:
            if evaluation.key not in seen_keys and not store.has_scores(evaluation):
                pending_job = pending_jobs.setdefault(job.run_name or id(job), replace(job, evaluations=[]))
                pending_job.evaluations.append(evaluation)
            seen_keys.add(evaluation.key)
    return sorted(pending_jobs.values(), key=lambda job: job.run_name is None)


def _get_default_worker_count(jobs: list[Job]) -> int:
    """Return one worker per thread of torch if any job trains on the CPU, and otherwise 1.

    Only such training takes long enough to offset the start-up time of worker processes.
    """
    is_training_on_cpu = any(job.run_name for job in jobs) and not torch.cuda.is_available()
    return torch.get_num_threads() if is_training_on_cpu else 1


def _run_sequentially(jobs: list[Job], store: StudyStore, monitor: JobMonitor) -> None:
    stop_event = threading.Event()
    monitor_lock = threading.Lock()

    def update_progress_until_stopped() -> None:
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            with monitor_lock:
                monitor.update_progress()

    threading.Thread(target=update_progress_until_stopped, daemon=True).start()
    try:
        for job in jobs:
            monitor.start_job(job)
            failures = execute_job(job, store)
            with monitor_lock:
                monitor.finish_job(job, failures)
    finally:
        stop_event.set()


def _get_failures(job: Job, future: Future[list[Failure]]) -> list[Failure]:
    error = future.exception()
    if error is None:
        return future.result()
    if isinstance(error, BrokenExecutor):
        return [Failure(job.title, "Its process died, possibly from running out of memory.", str(error))]
    return [Failure(job.title, f"{type(error).__name__}: {error}")]


def _run_in_parallel(jobs: list[Job], store: StudyStore, worker_count: int, monitor: JobMonitor) -> None:
    """Run `jobs` in `worker_count` separate processes, so that a crash fails only the job that caused it."""
    queue = deque(jobs)
    thread_count = max(1, torch.get_num_threads() // worker_count)
    code_files = list_code_files(jobs)
    idle_workers = [Worker(thread_count, code_files) for _ in range(worker_count)]
    running_jobs: dict[Future[list[Failure]], tuple[Job, Worker]] = {}
    try:
        while queue or running_jobs:
            while queue and idle_workers:
                job = queue.popleft()
                worker = idle_workers.pop()
                running_jobs[worker.submit(execute_job, job, store)] = job, worker
                monitor.start_job(job)
            for future in wait(running_jobs, POLL_INTERVAL_SECONDS, FIRST_COMPLETED).done:
                job, worker = running_jobs.pop(future)
                if isinstance(future.exception(), BrokenExecutor):
                    worker.shut_down(kill=True)
                    worker = Worker(thread_count, code_files)
                idle_workers.append(worker)
                monitor.finish_job(job, _get_failures(job, future))
            monitor.update_progress()
    finally:
        for _, worker in running_jobs.values():
            worker.shut_down(kill=True)
        for worker in idle_workers:
            worker.shut_down(kill=False)
