"""Measure the reference learners for bandits and MDPs: `python experiments/references.py [bandit] [tabular-mdp] [ucb]`.

`bandit` and `tabular-mdp` compare test returns with those of Duan et al. 2016, and `ucb` searches for `c` on the
validation split. Each prints a table, and writes its entries with their commands to `results/references-NAME.json`.
"""

import json
import platform
import sys
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

import tasksuite as ts

OUTPUT_DIRECTORY = Path(__file__).with_name("results")

BANDIT_LEARNERS = ("gittins", "thompson", "thompson samples=20", "ucb", "greedy")
# (pulls, arms) -> (episode count, the returns of BANDIT_LEARNERS in table 1 of Duan et al.).
BANDIT_SETTINGS = {
    (10, 5): (20_000, (6.6, 5.7, 6.5, 6.7, 6.6)),
    (10, 10): (20_000, (6.6, 5.5, 6.2, 6.7, 6.6)),
    (10, 50): (20_000, (6.5, 5.2, 5.5, 6.6, 6.5)),
    (100, 5): (10_000, (78.3, 74.7, 77.9, 78.0, 74.8)),
    (100, 10): (8000, (82.8, 76.7, 81.4, 82.4, 77.1)),
    (100, 50): (4000, (85.2, 64.5, 67.7, 84.3, 78.0)),
    (500, 5): (4000, (405.8, 402.0, 406.7, 405.8, 380.6)),
    (500, 10): (4000, (437.8, 429.5, 438.9, 437.1, 395.0)),
    (500, 50): (1200, (463.7, 427.2, 437.6, 457.6, 402.8)),
}
MDP_LEARNERS = ("psrl", "psrl prior_mean=1", "psrl samples=10")
# Rollout count -> (episode count, the returns of PSRL and OPSRL in table 2 of Duan et al.).
MDP_SETTINGS = {
    10: (4000, (138.1, 144.1)),
    25: (2000, (408.8, 425.2)),
    50: (2000, (904.4, 930.7)),
    75: (2000, (1417.1, 1449.2)),
    100: (2000, (1939.5, 1973.9)),
}
UCB_WEIGHTS = {"bernoulli": (0.05, 0.1, 0.15, 0.2, 0.3, 1), "gaussian": (0.15, 0.3, 0.45, 0.6, 0.8, 1)}
UCB_EPISODES_BY_PULLS = {10: 10_000, 100: 3000, 500: 1000}


class Entry(NamedTuple):
    """One cell of a table. `learner` and `family` are each a name, followed by `KEY=VALUE` for each option."""

    row: str
    column: str
    learner: str
    family: str
    episodes: int
    published_return: float | None = None
    split: str = "test"


def list_comparisons(
    row: str, family: str, episodes: int, learners: Sequence[str], published_returns: Sequence[float]
) -> Iterator[Entry]:
    for learner, published_return in zip(learners, published_returns, strict=True):
        # Each posterior sample costs as much as the one-sample learner does.
        episode_count = episodes // 4 if "samples" in learner else episodes
        yield Entry(row, learner, learner, family, episode_count, published_return)


def list_bandit_entries() -> Iterator[Entry]:
    for (pulls, arms), (episodes, published_returns) in BANDIT_SETTINGS.items():
        family = f"bandit shots={pulls} ways={arms}"
        yield from list_comparisons(f"{pulls}, {arms}", family, episodes, BANDIT_LEARNERS, published_returns)


def list_mdp_entries() -> Iterator[Entry]:
    for rollouts, (episodes, (psrl_return, opsrl_return)) in MDP_SETTINGS.items():
        family = f"tabular-mdp shots={rollouts}"
        published_returns = (psrl_return, psrl_return, opsrl_return)
        yield from list_comparisons(str(rollouts), family, episodes, MDP_LEARNERS, published_returns)


def list_ucb_entries() -> Iterator[Entry]:
    for kind, (pulls, episodes), arms in product(UCB_WEIGHTS, UCB_EPISODES_BY_PULLS.items(), (5, 50)):
        family = f"bandit kind={kind} shots={pulls} ways={arms}"
        for weight in UCB_WEIGHTS[kind]:
            yield Entry(f"{kind}, {pulls}, {arms}", f"c={weight}", f"ucb c={weight}", family, episodes, split="val")


# Table name -> (title of the first column, function that lists the entries).
TABLES = {
    "bandit": ("Pulls, arms", list_bandit_entries),
    "tabular-mdp": ("Rollouts", list_mdp_entries),
    "ucb": ("Kind, pulls, arms", list_ucb_entries),
}


def measure_entry(entry: Entry) -> dict[str, Any]:
    learner, *learner_settings = entry.learner.split()
    family, *family_settings = entry.family.split()
    settings = [f"family.{setting}" for setting in family_settings]
    settings += [f"learner.{setting}" for setting in learner_settings]
    options = dict(setting.split("=") for setting in settings)
    row = ts.evaluate(learner, family, split=entry.split, episodes=entry.episodes, options=options)[0]
    command = f"tasksuite eval {learner} --family {family} --split {entry.split} --episodes {entry.episodes}"
    return {
        "line": entry.row,
        "column": entry.column,
        "mean": row.mean,
        "ci95": row.ci95,
        "published": entry.published_return,
        "episodes": row.episodes,
        "family_version": row.family_version,
        "fingerprint": row.fingerprint,
        "command": " --set ".join([command, *settings]),
    }


def format_result(result: dict[str, Any]) -> str:
    digits = 2 if result["mean"] < 20 else 1
    published = "" if result["published"] is None else f" ({result['published']})"
    return f"{result['mean']:.{digits}f} ± {result['ci95']:.{digits}f}{published}"


def format_table(row_title: str, results: list[dict[str, Any]]) -> str:
    columns = sorted({result["column"] for result in results})
    rows = [[row_title, "Episodes", *(f"`{column}`" for column in columns)], ["---"] * (len(columns) + 2)]
    for row_label in dict.fromkeys(result["line"] for result in results):
        row_results = [result for result in results if result["line"] == row_label]
        cells = {result["column"]: format_result(result) for result in row_results}
        episodes = max(result["episodes"] for result in row_results)
        rows.append([row_label, f"{episodes:,}", *(cells.get(column, "") for column in columns)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(table_names: list[str]) -> None:
    unknown_names = set(table_names) - set(TABLES)
    if unknown_names:
        raise SystemExit(f"Unknown table: {', '.join(unknown_names)}. Choose from: {', '.join(TABLES)}.")
    machine = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)"
    for name in table_names or TABLES:
        row_title, list_entries = TABLES[name]
        results = [measure_entry(entry) for entry in list_entries()]
        text = json.dumps({"entries": results, "machine": machine}, indent=1)
        (OUTPUT_DIRECTORY / f"references-{name}.json").write_text(text + "\n")
        print(format_table(row_title, results), end="\n\n")


if __name__ == "__main__":
    main(sys.argv[1:])
