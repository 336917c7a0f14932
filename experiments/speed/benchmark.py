"""The types and measurements that the benchmarks share."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple


class Benchmark(NamedTuple):
    """A function to time, and the number of units of work (steps or episodes) in one call."""

    function: Callable[[], object]
    units_per_call: float = 1


class Workload(NamedTuple):
    """One job, with a function that sets up the benchmark of each implementation. Ours is named `tasksuite`.

    If `is_command` is true, each timed function runs a subprocess and returns its peak memory in KiB.
    """

    title: str
    implementations: Mapping[str, Callable[[], Benchmark]]
    is_command: bool = False


def get_peak_memory_kib() -> int:
    """Return this process's peak resident memory. `ru_maxrss` would include that of its parent. It needs Linux."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
