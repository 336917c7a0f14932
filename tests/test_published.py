"""The published results state their commands and intervals, reproduce, and beat the random baseline."""

import csv
import json
from pathlib import Path

import pytest

import tasksuite as ts
from tasksuite.studies import study_file

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
STUDY_FILES = sorted(EXPERIMENTS.glob("studies/*.toml"))
RESULTS = {path.stem: json.loads(path.read_text()) for path in sorted(EXPERIMENTS.glob("results/*.json"))}
RECIPE_NAMES = [name for name, result in RESULTS.items() if "run" in result and "not-adapting" not in name]


def read_summary(study_name):
    with (EXPERIMENTS / "studies" / study_name / "summary.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_report(study_name):
    return (EXPERIMENTS / "studies" / study_name / "README.md").read_text(encoding="utf-8")


def get_random_baseline(row):
    """Return the mean and the interval half-width of the `random` learner in the cell of `row`."""
    if row["metric"] == "accuracy":
        return 1 / row["ways"], 0
    baseline = RESULTS[f"{row['family']}-random"]["rows"][0]
    if baseline["shots"] != row["shots"]:
        baseline = ts.evaluate("random", row["family"], shots=row["shots"], episodes=2000).records()[0]
    return baseline["mean"], baseline["ci95_episodes"]


@pytest.mark.parametrize("path", STUDY_FILES, ids=lambda path: path.stem)
def test_study_report_states_its_command_and_whether_training_was_shortened(path):
    report = read_report(path.stem)
    assert f"tasksuite run experiments/studies/{path.name}" in report
    is_shortened = any(table.steps for table in study_file.read_study(path).get_tables().values())
    assert ("demonstration" in report) == is_shortened


@pytest.mark.parametrize("path", STUDY_FILES, ids=lambda path: path.stem)
def test_study_rows_state_their_sizes_intervals_and_seed_count(path):
    rows = read_summary(path.stem)
    scored_rows = [row for row in rows if row["mean"]]
    assert all(row["shots"] and (row["ways"] or row["metric"] != "accuracy") for row in rows)
    assert all(row["ci95_episodes"] for row in scored_rows)
    assert all(row["ci95"] for row in scored_rows) or "holds the test classes fixed" in read_report(path.stem)
    assert {int(row["seeds"]) for row in rows if row["trained_on"]} == {len(study_file.read_study(path).all_seeds)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study_name", "learner", "family_label", "family_name", "options"),
    [
        ("transfer-regression", "nearest", "matern", "gp", {"kernel": "matern", "shots": 10}),
        ("transfer-images", "nearest", "glyphs", "glyphs", {}),
        ("mixture", "thompson", "bandit", "bandit", {}),
    ],
)
def test_published_reference_result_reproduces(study_name, learner, family_label, family_name, options):
    published = next(
        row for row in read_summary(study_name) if row["learner"] == learner and row["family"] == family_label
    )
    measured = ts.evaluate(learner, ts.family(family_name, **options), episodes=int(published["episodes"]))[0]
    assert measured.metric == published["metric"]
    assert measured.mean == pytest.approx(float(published["mean"]), abs=float(published["ci95_episodes"]) / 10)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPE_NAMES)
def test_recipe_beats_random_by_more_than_both_intervals(name):
    row = RESULTS[name]["rows"][0]
    baseline_mean, baseline_interval = get_random_baseline(row)
    improvement = baseline_mean - row["mean"] if row["metric"] == "mse" else row["mean"] - baseline_mean
    assert improvement > row["ci95_episodes"] + baseline_interval


@pytest.mark.parametrize("name", [name for name, result in RESULTS.items() if "rows" in result])
def test_episode_interval_is_not_published_as_ci95_of_a_finite_pool(name):
    for row in RESULTS[name]["rows"]:
        if row["family"].startswith(("omniglot", "cifar-fs", "dark-room")):
            assert row["ci95"] is None or row["sampling_units"]


@pytest.mark.parametrize("family", ["control", "cheetah"])
@pytest.mark.parametrize("learner", ["rl2", "maml"])
def test_adaptation_beats_the_same_training_without_adaptation(family, learner):
    adaptive = RESULTS[f"{family}-{learner}"]
    ablated = RESULTS[f"{family}-{learner}-not-adapting"]
    assert adaptive["run"]["train"] == ablated["run"]["train"]
    adaptive_row = adaptive["rows"][0]
    ablated_row = ablated["rows"][0]
    assert adaptive_row["mean"] - adaptive_row["ci95"] > ablated_row["mean"] + ablated_row["ci95"]


@pytest.mark.parametrize("study_name", ["omniglot", "cifar-fs", "mixture"])
def test_trained_learners_beat_random_in_every_cell(study_name):
    rows = [row for row in read_summary(study_name) if row["trained_on"] and not row["condition"]]
    score_rows = [row for row in rows if row["metric"] == "score"]
    assert score_rows
    for row in score_rows:
        half_width = row["ci95"] or row.get("ci95_episodes_and_seeds") or row["ci95_episodes"]
        assert float(row["mean"]) > float(half_width)


def test_bandit_leaderboard_includes_the_reference_learners():
    leaderboard = read_report("mixture").partition("## bandit: leaderboard")[2].partition("##")[0]
    assert all(f"| {name} |" in leaderboard for name in ("transformer", "random", "thompson", "oracle [ceiling]"))
