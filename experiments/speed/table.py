"""Generate `README.md` from `results.json`: `python experiments/speed/table.py`."""

import json
from pathlib import Path
from typing import Any

DIRECTORY = Path(__file__).parent
PAGE_HEADER = """# Every workload, the worst gap first

`python experiments/speed/run.py NAME` repeats one. [The manual](../../docs/reference/speed.md) has the method and the
hardware. Times are milliseconds, and the ratio is the fastest peer's time over ours.

| Name | Workload | tasksuite | Fastest peer | Ratio | Peak MiB, ours / theirs | torch |
|---|---|--:|---|--:|--:|---|
"""


def find_fastest_peer(times: dict[str, float]) -> str:
    return min((name for name in times if not name.startswith("tasksuite")), key=times.__getitem__)


def compute_speedup(times: dict[str, float]) -> float:
    return times[find_fastest_peer(times)] / times["tasksuite"]


def format_row(name: str, result: dict[str, Any]) -> str:
    times = result["ms"]
    peak_mib = result.get("MiB")
    peer = find_fastest_peer(times)
    cells = [
        f"`{name}`",
        result["title"],
        f"{times['tasksuite']:g}",
        f"{peer} {times[peer]:g}",
        f"{compute_speedup(times):.2f}",
        f"{peak_mib['tasksuite']} / {peak_mib[peer]}" if peak_mib else "",
        result["torch"].partition("+")[0],
    ]
    return f"| {' | '.join(cells)} |\n"


def format_page() -> str:
    results = json.loads((DIRECTORY / "results.json").read_text(encoding="utf-8"))
    names = sorted(results, key=lambda name: compute_speedup(results[name]["ms"]))
    return PAGE_HEADER + "".join(format_row(name, results[name]) for name in names)


if __name__ == "__main__":
    (DIRECTORY / "README.md").write_text(format_page(), encoding="utf-8")
