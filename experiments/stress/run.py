"""The stress suite: `python experiments/stress/run.py [--quick]`. It needs Linux.

The full suite writes its counts to `results.json`. The exit status is 1 if any trial fails.
"""

import json
import os
import resource
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import corruption
import faults
from child_process import ChildProcess
from workloads import WORKLOADS

import tasksuite as ts

MAX_PEAK_GROWTH_MIB = 50


def train_for_steps(step_count: int) -> None:
    ts.train("line", "maml", steps=step_count, options={"train.compile": False, "train.tasks": 2})


def evaluate_episodes(episode_count: int) -> None:
    ts.evaluate("nearest", "sinusoid", episodes=episode_count)


def get_peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_peak_growth(function: Callable[[int], None], size: int) -> float:
    """Return the MiB by which `function(size)` raises the peak memory above that of `function(size // 10)`."""
    function(size // 10)
    previous_peak = get_peak_mib()
    function(size)
    return get_peak_mib() - previous_peak


def check_memory_growth(function: Callable[[int], None], size: int) -> Iterator[str]:
    outcome = ChildProcess(measure_peak_growth, function, size).wait(timeout=3600)
    if outcome.status == "done" and outcome.value < MAX_PEAK_GROWTH_MIB:
        yield f"grew by {outcome.value:.0f} MiB"
    else:
        yield f"FAILED: {outcome}"


def list_trials(root: Path, is_quick: bool) -> Iterator[tuple[str, Iterable[str]]]:
    """Yield the title of each group of trials, and an iterable that runs them and yields their verdicts."""
    file_size_limits = [5000] if is_quick else [0, 500, 5000, 50_000]
    for name, workload in WORKLOADS.items():
        yield f"kills while {name}", faults.inject_signals(workload, root, 1 if is_quick else 25, signal.SIGKILL)
        yield f"a full disk while {name}", faults.inject_full_disk(workload, root, file_size_limits)
        if not is_quick:
            yield f"Ctrl-C while {name}", faults.inject_signals(workload, root, 5, signal.SIGINT)
        if not is_quick or name in ("training", "caching"):
            yield f"two processes {name}", faults.inject_concurrent_process(workload, root)
    yield "a read-only cache", faults.inject_read_only_cache(root)
    for format_name in corruption.FORMATS:
        yield f"corrupt {format_name}", corruption.fuzz_format(format_name, root, 4 if is_quick else 112)
    if not is_quick:
        yield "100,000 training steps", check_memory_growth(train_for_steps, 100_000)
        yield "1,000,000 evaluation episodes", check_memory_growth(evaluate_episodes, 1_000_000)


def main(is_quick: bool) -> int:
    verdict_counts = {}
    with TemporaryDirectory() as root:
        os.environ["TASKSUITE_CACHE"] = f"{root}/cache"
        for title, verdicts in list_trials(Path(root), is_quick):
            verdict_counts[title] = Counter(verdicts)
            summary = ", ".join(f"{count} x {verdict}" for verdict, count in verdict_counts[title].items())
            print(f"{title}: {summary}", flush=True)
    if not is_quick:
        text = json.dumps(verdict_counts, indent=1) + "\n"
        Path(__file__).with_name("results.json").write_text(text, encoding="utf-8")
    return int(any(verdict.startswith("FAILED") for counts in verdict_counts.values() for verdict in counts))


if __name__ == "__main__":
    sys.exit(main("--quick" in sys.argv))
