"""Time tasksuite against its peers: `python experiments/speed/run.py [WORKLOAD ...] [--save]`.

Each implementation runs in its own process, because a heap that one has grown makes the next one faster. After a
warm-up call they alternate in rounds, so that changes in machine load affect all alike. A time is the median round.
"""

import argparse
import fnmatch
import json
import os
import platform
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from statistics import median
from subprocess import PIPE, Popen
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
from benchmark import Workload, get_peak_memory_kib

WORKLOAD_GROUPS = (
    *("maml", "protonet", "transductive", "bandit", "linear", "generation", "karel"),
    *("learner", "family", "command"),
)
WORKLOADS: dict[str, Workload] = {
    name: workload
    for group in WORKLOAD_GROUPS
    for name, workload in import_module(f"{group}_workloads").list_workloads()
}
MIN_ROUNDS = 3
MAX_ROUNDS = 11
MIN_ROUND_SECONDS = 0.33
TIME_BUDGET_SECONDS = 2.0  # Per implementation. No round beyond MIN_ROUNDS starts once it is spent.
RESULTS_PATH = Path(__file__).with_name("results.json")


def serve_rounds(workload: Workload, implementation: str) -> None:
    """Run one round for each line of stdin, and print its seconds per unit of work and the peak memory in MiB."""
    reply_stream = sys.stdout
    sys.stdout = sys.stderr  # Some peers print.
    function, units_per_call = workload.implementations[implementation]()
    function()
    print("ready", file=reply_stream, flush=True)
    for _ in sys.stdin:
        call_count = 0
        start_time = perf_counter()
        while perf_counter() - start_time < MIN_ROUND_SECONDS:
            result = function()
            call_count += 1
        seconds_per_unit = (perf_counter() - start_time) / (call_count * units_per_call)
        peak_kib = result if workload.is_command else get_peak_memory_kib()
        print(seconds_per_unit, peak_kib / 1024, file=reply_stream, flush=True)


def run_rounds(workload_name: str) -> tuple[dict[str, float], dict[str, float]]:
    """Return the median seconds per unit of work, and the peak memory in MiB, of each implementation."""
    with ExitStack() as stack:
        working_directory = stack.enter_context(TemporaryDirectory())  # MuJoCo writes a log there.
        processes = {}
        for name in WORKLOADS[workload_name].implementations:
            command = [sys.executable, __file__, workload_name, "--serve", name]
            processes[name] = stack.enter_context(
                Popen(command, stdin=PIPE, stdout=PIPE, text=True, cwd=working_directory)
            )
        failed_names = [name for name, process in processes.items() if not process.stdout.readline()]
        if failed_names:
            raise SystemExit(f"{', '.join(failed_names)} did not start.")

        durations: dict[str, list[float]] = {name: [] for name in processes}
        peak_mib = {}
        deadline = perf_counter() + TIME_BUDGET_SECONDS * len(processes)
        for round_index in range(MAX_ROUNDS):
            if round_index >= MIN_ROUNDS and perf_counter() > deadline:
                break
            for name, process in processes.items():
                print(file=process.stdin, flush=True)
                seconds, peak_mib[name] = map(float, process.stdout.readline().split())
                durations[name].append(seconds)
    return {name: median(values) for name, values in durations.items()}, peak_mib


def measure_workload(workload_name: str) -> dict[str, Any]:
    """Time a workload, print a line for each implementation, and return its entry of `results.json`."""
    title = WORKLOADS[workload_name].title
    print(f"{workload_name}: {title}", flush=True)
    durations, peak_mib = run_rounds(workload_name)
    for name, seconds in durations.items():
        ratio = seconds / durations["tasksuite"]
        print(f"  {name:24}{seconds * 1e3:10.4g} ms {ratio:8.2f}x {peak_mib[name]:8.0f} MiB", flush=True)
    return {
        "title": title,
        "ms": {name: float(f"{seconds * 1e3:.4g}") for name, seconds in durations.items()},
        "MiB": {name: round(peak) for name, peak in peak_mib.items()},
        "machine": f"{os.cpu_count()} cores, {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
        "torch": version("torch"),
    }


def save_result(workload_name: str, result: dict[str, Any]) -> None:
    results = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
    results[workload_name] = result
    RESULTS_PATH.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="Names, or patterns such as K-maml*: " + ", ".join(WORKLOADS))
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    parser.add_argument("--save", action="store_true", help=f"Update {RESULTS_PATH.name}.")
    arguments = parser.parse_args()
    if arguments.serve:
        serve_rounds(WORKLOADS[arguments.workloads[0]], arguments.serve)
        return
    for pattern in arguments.workloads or ["*"]:
        workload_names = fnmatch.filter(WORKLOADS, pattern)
        if not workload_names:
            raise SystemExit(f"No workload matches {pattern!r}. See --help.")
        for workload_name in workload_names:
            result = measure_workload(workload_name)
            if arguments.save:
                save_result(workload_name, result)


if __name__ == "__main__":
    main()
