"""A process that runs a study's jobs with its parent's code, and exits when its parent does."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from loky import ProcessPoolExecutor

from tasksuite.core import module_loader, registry
from tasksuite.core.errors import UsageError
from tasksuite.core.module_loader import SourceHashes

_changed_files: set[Path] = set()  # In a worker: the files that were edited after its parent had loaded them.


def _exit_on_close(connection: Connection) -> None:
    """Block until the parent process closes `connection` or dies, and then exit this process.

    Polling `os.getppid` would not work on Windows, where it never changes.
    """
    with suppress(EOFError, OSError):
        connection.recv_bytes()
    os._exit(1)  # This releases the lock of the run's directory.


def _initialize_worker(
    parent_connection: Connection, targets: dict[registry.Kind, dict[str, str]], sources: dict[Path, SourceHashes]
) -> None:
    """Set up a worker process: exit with the parent, copy its registry, and load and verify the user's code files."""
    threading.Thread(target=_exit_on_close, args=(parent_connection,), daemon=True).start()
    registry.TARGETS.update(targets)
    for file, source_hashes in sources.items():
        if file.is_file():
            module_loader.load_module(file)
        changed_files = module_loader.list_changed_files(source_hashes)
        _changed_files.update(path for path in changed_files if path.suffix == ".py")


def _call_function[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` in the worker, unless the user's code was edited after the parent had loaded it."""
    if _changed_files:
        raise UsageError(f"{min(_changed_files)} was edited while the study was running. Run the study again.")
    with module_loader.disable_reloading():
        return function(*arguments)


class Worker:
    """A worker process that runs one job at a time, so that a job that crashes it affects no other job."""

    def __init__(self, thread_count: int, code_files: set[Path]) -> None:
        """Create the worker. It loads `code_files`, the user's files that the jobs name, as the parent did."""
        self._worker_connection, self._connection = Pipe(duplex=False)
        loaded_sources = module_loader.get_loaded_sources()
        sources = {file: loaded_sources[file] for file in code_files & loaded_sources.keys()}
        self._executor = ProcessPoolExecutor(
            1,
            initializer=_initialize_worker,
            initargs=(self._worker_connection, registry.TARGETS, sources),
            env=dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(thread_count)),
        )

    def submit[Result](self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Schedule `function(*arguments)` in the process."""
        return self._executor.submit(_call_function, function, *arguments)

    def shut_down(self, kill: bool) -> None:
        """Wait for the process to exit. With `kill`, it does not finish its job."""
        self._executor.shutdown(kill_workers=kill)
        self._connection.close()
        self._worker_connection.close()
