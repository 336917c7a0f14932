"""The reference policies reproduce the returns of Duan et al. 2016, and those that the repository publishes."""

import json
from pathlib import Path

import pytest

import tasksuite as ts
from tasksuite.agents.reference.ucb import compute_default_coefficient

ROOT = Path(__file__).parents[3]


def load_entries(name):
    return json.loads((ROOT / f"experiments/results/references-{name}.json").read_text())["entries"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "published_return"),
    [
        ("gittins", {}, 78.3),
        ("thompson", {}, 74.7),
        ("thompson", {"learner.samples": 20}, 77.9),
        ("ucb", {}, 78.0),
        ("greedy", {}, 74.8),
    ],
)
def test_bandit_return_matches_duan_et_al(name, options, published_return):
    row = ts.evaluate(name, "bandit", shots=100, episodes=600 if options else 2000, options=options)[0]
    assert row.mean == pytest.approx(published_return, abs=1.0 + row.ci95)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "published_return"), [({}, 138.1), ({"learner.samples": 10}, 144.1)])
def test_psrl_return_matches_duan_et_al(options, published_return):
    row = ts.evaluate("psrl", "tabular-mdp", episodes=300, options=options)[0]
    assert row.mean == pytest.approx(published_return, abs=1.6 + row.ci95)


def test_default_ucb_coefficient_is_near_best_of_stored_search():
    entries = load_entries("ucb")
    for line in {entry["line"] for entry in entries}:
        kind, pull_count, arm_count = line.split(", ")
        prior = ts.family("bandit", kind=kind, shots=int(pull_count), ways=int(arm_count)).spec.prior
        return_by_coefficient = {
            float(entry["column"].removeprefix("c=")): entry["mean"] for entry in entries if entry["line"] == line
        }
        default_return = return_by_coefficient[round(compute_default_coefficient(prior), 9)]
        assert default_return > 0.997 * max(return_by_coefficient.values()), line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family_name", "line", "column"),
    [
        ("bandit", "10, 5", "greedy"),
        ("bandit", "10, 5", "ucb"),
        ("bandit", "10, 5", "gittins"),
        ("bandit", "10, 5", "thompson"),
        ("tabular-mdp", "10", "psrl"),
    ],
)
def test_stored_command_reproduces_stored_return(family_name, line, column, cli):
    (entry,) = (entry for entry in load_entries(family_name) if (entry["line"], entry["column"]) == (line, column))
    _, output, _ = cli(entry["command"].removeprefix("tasksuite ") + " --json")
    row = json.loads(output)[0]
    assert row["fingerprint"] == entry["fingerprint"]
    assert row["mean"] == pytest.approx(entry["mean"], abs=entry["ci95"] / 10)


def test_manual_shows_stored_returns():
    page = (ROOT / "docs/reference/references.md").read_text(encoding="utf-8")
    for entry in load_entries("bandit") + load_entries("tabular-mdp"):
        digits = 2 if entry["mean"] < 20 else 1
        assert f"{entry['mean']:.{digits}f} ± {entry['ci95']:.{digits}f} ({entry['published']})" in page
