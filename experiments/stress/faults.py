"""Fault injection: signals, a full disk, concurrent processes and a read-only cache.

Each `inject_*` function yields one verdict per trial. The verdict of a failed trial starts with `FAILED`.
"""

import ctypes
import os
import random
import resource
import signal
import time
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from child_process import ChildProcess, Outcome
from workloads import fill_caches, write_class_directories

from tasksuite.core import atomic_io

Workload = Callable[[Path], Any]
_MAX_SIGNALS_PER_DIRECTORY = 3
_LINUX_CAPABILITY_VERSION_3 = 0x20080522
_CAP_DAC_READ_SEARCH = 1 << 2


class Reference(NamedTuple):
    """A workload's outcome and duration with no fault."""

    outcome: Outcome
    seconds: float


@cache
def get_reference(workload: Workload, root: Path) -> Reference:
    write_class_directories(root / "images")
    child = ChildProcess(workload, root / f"{workload.__name__} reference")
    start_time = time.monotonic()
    outcome = child.wait()
    assert outcome.status == "done", outcome
    return Reference(outcome, time.monotonic() - start_time)


def _snapshot_scores(directory: Path) -> dict[Path, tuple[bytes, int]]:
    """Return the content and inode of each score file of a study. Raises `CorruptFileError` for any bad tensor file."""
    snapshot = {}
    for path in directory.rglob("*.safetensors"):
        atomic_io.load_tensors(path)
        if path.parent.name == "scores":
            snapshot[path] = path.read_bytes(), path.stat().st_ino
    return snapshot


def _can_resume(workload: Workload, directory: Path) -> bool:
    """Return whether the workload, run again, gives the reference result and rewrites no finished score file."""
    try:
        previous_scores = _snapshot_scores(directory)
    except atomic_io.CorruptFileError:
        return False
    if ChildProcess(workload, directory).wait() != get_reference(workload, directory.parent).outcome:
        return False
    return previous_scores.items() <= _snapshot_scores(directory).items()


def _judge_outcomes(workload: Workload, directory: Path, outcomes: list[Outcome]) -> str:
    expected = get_reference(workload, directory.parent).outcome
    unexpected = [outcome for outcome in outcomes if outcome != expected]
    if any(outcome.status != "refused" for outcome in unexpected) or not _can_resume(workload, directory):
        return f"FAILED in {directory.name}: {str(outcomes)[:300]}"
    return "a clear message" if unexpected else "the right result"


def inject_signals(workload: Workload, root: Path, signal_count: int, stop_signal: signal.Signals) -> Iterator[str]:
    """Stop the workload at random times, a few times per output directory, and then let it finish."""
    generator = random.Random(workload.__name__)
    max_delay = 0.7 * get_reference(workload, root).seconds
    for trial in count():
        directory = root / f"{workload.__name__} {stop_signal.name} {trial}"
        statuses = [
            ChildProcess(workload, directory).wait(generator.uniform(0, max_delay), stop_signal).status
            for _ in range(min(_MAX_SIGNALS_PER_DIRECTORY, signal_count))
        ]
        if not set(statuses) <= {"stopped", "done"} or not _can_resume(workload, directory):
            yield f"FAILED in {directory.name}: {statuses}"
            return
        yield from ["resumed to the same bits"] * statuses.count("stopped")
        signal_count -= statuses.count("stopped")
        if signal_count <= 0:
            return


def _run_with_file_size_limit(workload: Workload, directory: Path, max_bytes: int) -> Any:
    # A write past the limit fails with an OSError, as a write to a full disk does.
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    return workload(directory)


def inject_full_disk(workload: Workload, root: Path, file_size_limits: list[int]) -> Iterator[str]:
    get_reference(workload, root)
    for max_bytes in file_size_limits:
        directory = root / f"{workload.__name__} full at {max_bytes}"
        outcome = ChildProcess(_run_with_file_size_limit, workload, directory, max_bytes).wait()
        yield _judge_outcomes(workload, directory, [outcome])


def inject_concurrent_process(workload: Workload, root: Path) -> Iterator[str]:
    """Run the workload in two processes at once, with the same output directory."""
    get_reference(workload, root)
    directory = root / f"{workload.__name__} concurrent"
    children = [ChildProcess(workload, directory) for _ in range(2)]
    yield _judge_outcomes(workload, directory, [child.wait() for child in children])


def _fill_caches_unprivileged(directory: Path) -> Any:
    if os.getuid() == 0:  # Root ignores file modes, so drop every capability except that of reading.
        header = (ctypes.c_uint32 * 2)(_LINUX_CAPABILITY_VERSION_3, 0)
        effective_and_permitted = (ctypes.c_uint32 * 6)(_CAP_DAC_READ_SEARCH, _CAP_DAC_READ_SEARCH)
        ctypes.CDLL(None).capset(header, effective_and_permitted)
    assert not os.access(directory / "cache", os.W_OK, effective_ids=True)
    return fill_caches(directory)


def inject_read_only_cache(root: Path) -> Iterator[str]:
    get_reference(fill_caches, root)
    directory = root / "read only"
    cache_directory = directory / "cache"
    cache_directory.mkdir(0o555, parents=True)
    outcome = ChildProcess(_fill_caches_unprivileged, directory).wait()
    cache_directory.chmod(0o755)
    yield _judge_outcomes(fill_caches, directory, [outcome])
