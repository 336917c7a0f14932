"""Runs a study's jobs on a Ray cluster. Its nodes need this package, but no shared file system."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import ray
from ray.exceptions import NodeDiedError, RayError, RayTaskError, WorkerCrashedError

from tasksuite import data
from tasksuite.core import atomic_io
from tasksuite.core.errors import UsageError
from tasksuite.core.versions import get_library_version
from tasksuite.runs import records
from tasksuite.studies.executor import execute_job
from tasksuite.studies.file_staging import StagedFiles, read_translated_files, serialize_job
from tasksuite.studies.jobs import Failure, Job
from tasksuite.studies.monitor import POLL_INTERVAL_SECONDS, JobMonitor
from tasksuite.studies.store import StudyStore

MAX_RETRIES = 3  # of a job whose worker or node dies
# The record is written last, as in training.
_RUN_FILE_NAMES = (records.CHECKPOINT_FILE, records.WEIGHTS_FILE, records.LOG_FILE, records.RECORD_FILE)

FileContents = dict[str, bytes]  # by path relative to the study's directory


def run_on_cluster(jobs: list[Job], store: StudyStore, address: str, monitor: JobMonitor) -> None:
    """Run each job as a Ray task with one core, a new process and, if the cluster has any, one GPU.

    Args:
        jobs: The jobs.
        store: Provides any partly trained runs, and receives the runs and scores.
        address: The cluster's address, or `auto`. It is ignored if the caller has already connected to Ray.
        monitor: Receives the outcome of each job.

    Raises:
        UsageError: If the cluster is unreachable.
    """
    with _connect_to_cluster(address):
        staged_files = StagedFiles.from_jobs(jobs, data.get_used_directories(), monitor.progress_bar.print_line)
        staged_files_reference = ray.put(staged_files)
        has_gpus = bool(ray.cluster_resources().get("GPU"))
        remote_function = ray.remote(max_calls=1, max_retries=MAX_RETRIES)(_execute_remote_job)
        running_jobs = {}
        for job in jobs:
            uses_gpu = has_gpus and job.options.get("train.device") != "cpu"
            run_files = {
                path.relative_to(store.directory).as_posix(): path.read_bytes() for path in _list_run_files(job, store)
            }
            task = remote_function.options(num_gpus=int(uses_gpu)).remote(
                serialize_job(job), run_files, staged_files_reference, get_library_version()
            )
            running_jobs[task] = job
        while running_jobs:
            finished_tasks, _ = ray.wait(list(running_jobs), timeout=POLL_INTERVAL_SECONDS)
            for task in finished_tasks:
                job = running_jobs.pop(task)
                try:
                    failures, output_files = ray.get(task)
                    _write_files(output_files, store.directory)
                except RayError as error:
                    failures = [Failure(job.title, _describe_ray_error(error), str(error))]
                monitor.finish_job(job, failures)


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[None]:
    if ray.is_initialized():  # The caller's connection is used, and stays open.
        yield
        return
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UsageError(f"Cannot join the Ray cluster at {address}: {cause}. Start it with `ray start`.") from None
    try:
        yield
    finally:
        ray.shutdown()


def _describe_ray_error(error: RayError) -> str:
    if isinstance(error, RayTaskError):
        return f"{type(error.cause).__name__}: {error.cause}"
    if isinstance(error, WorkerCrashedError | NodeDiedError):
        return f"Its Ray worker died in each of {MAX_RETRIES + 1} attempts."
    return f"Ray raised {type(error).__name__}."


def _list_run_files(job: Job, store: StudyStore) -> list[Path]:
    if job.run_name is None:
        return []
    paths = [store.get_run_directory(job) / name for name in _RUN_FILE_NAMES]
    return [path for path in paths if path.exists()]


def _write_files(contents: Mapping[str, bytes], directory: Path) -> None:
    for relative_path, content in contents.items():
        atomic_io.write_file(directory / relative_path, content)


def _execute_remote_job(
    serialized_job: bytes, run_files: FileContents, staged_files: StagedFiles, driver_version: str
) -> tuple[list[Failure], FileContents]:
    """On a worker: execute a job in a temporary directory, and return its failures and the files that it wrote."""
    if get_library_version() != driver_version:
        raise UsageError(f"A worker has tasksuite {get_library_version()}. Install {driver_version} on every machine.")
    with staged_files.install_on_worker() as translator, TemporaryDirectory() as temporary_directory:
        job = translator.deserialize_job(serialized_job)
        store = StudyStore(Path(temporary_directory))
        _write_files(run_files, store.directory)
        run_paths = _list_run_files(job, store)
        _write_files(read_translated_files(run_paths, store.directory, translator.to_worker_json), store.directory)
        failures = [Failure(*map(translator.to_driver_text, failure)) for failure in execute_job(job, store)]
        output_paths = [*_list_run_files(job, store), *store.list_score_files()]
        return failures, read_translated_files(output_paths, store.directory, translator.to_driver_text)
