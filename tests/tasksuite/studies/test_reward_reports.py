"""The report of a study with rewards: ceilings, regret, return by rollout, and test-time conditions."""

import re

import pytest

import tasksuite as ts

pytestmark = pytest.mark.slow

ORACLE_NAME = "oracle [ceiling]"
GRID = {"ways": [2, 5], "shots": [10, 20]}


def get_column(table, name):
    return [row[table.header.index(name)] for row in table.rows]


def get_curves(chart, panel_index=0):
    """Return the y values of each line of one panel, by its name in the legend."""
    names = [text.get_text() for text in chart.figure.legends[0].get_texts()]
    return dict(zip(names, (line.get_ydata() for line in chart.figure.axes[panel_index].lines), strict=True))


def evaluate_thompson(metric, **arguments):
    return [row.mean for row in ts.evaluate("thompson", "bandit", episodes=60, **arguments).only(metric)]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    study = {
        "families": "bandit",
        "learners": ["oracle", "thompson", "random"],
        "episodes": 60,
        "test_sweep": {"family.lowest": [0.5]},
        **GRID,
    }
    return ts.run(study, tmp_path_factory.mktemp("bandit"), workers=1)


@pytest.fixture
def read_thompson_column(outcome, read_csv):
    return lambda name: [float(row["thompson"]) for row in read_csv(outcome.path / f"tables/bandit-{name}.csv")]


def test_oracle_is_labelled_as_ceiling_in_every_table(outcome):
    page = (outcome.path / "report.html").read_text()
    page = re.sub(r"<pre>.*?</pre>|base64,[^\"]*|family's oracle", "", page, flags=re.DOTALL)
    tables = "".join(path.read_text().replace("{[}", "[") for path in (outcome.path / "tables").iterdir())
    summary_without_path = str(outcome).rpartition("\n")[0]
    for text in (summary_without_path, page, (outcome.path / "differences.csv").read_text(), tables):
        assert 0 < text.count("oracle") == text.count(ORACLE_NAME)


@pytest.mark.parametrize("name", ["results.csv", "summary.csv", "episodes.csv.gz"])
def test_oracle_is_flagged_as_privileged_in_csv(name, outcome, read_csv):
    assert {row["learner"] for row in read_csv(outcome.path / name) if row["privileged"] == "True"} == {"oracle"}


def test_oracle_has_no_rank(outcome):
    assert [row[:2] for row in outcome.leaderboards[0].rows] == [[1, "thompson"], [2, "random"], [None, ORACLE_NAME]]


def test_oracle_has_no_verdict(outcome, read_csv):
    differences = read_csv(outcome.path / "differences.csv")
    assert {row["verdict"] for row in differences if row["learner"] == ORACLE_NAME} == {"ceiling"}
    assert [row["Learner"] for row in read_csv(outcome.path / "tables/bandit-paired-differences.csv")] == ["thompson"]


def test_grid_tables_match_evaluate(read_thompson_column):
    assert read_thompson_column("the-grid") == pytest.approx(evaluate_thompson("return", **GRID))
    assert read_thompson_column("regret-over-the-grid") == pytest.approx(evaluate_thompson("regret", **GRID))


def test_returns_by_pull_sum_to_total_return(read_thompson_column):
    assert sum(read_thompson_column("return-by-pull-5-arms-10-pulls")) == pytest.approx(*evaluate_thompson("return"))


def test_regret_by_condition_matches_evaluate(read_thompson_column):
    expected = evaluate_thompson("regret") + evaluate_thompson("regret", options={"family.lowest": 0.5})
    assert read_thompson_column("regret-by-condition") == pytest.approx(expected)


def test_leaderboard_regret_matches_evaluate(outcome):
    assert get_column(outcome.leaderboards[0], "regret")[0].mean == pytest.approx(*evaluate_thompson("regret"))


def test_report_shows_ceiling_and_regret_without_oracle(report_items, tmp_path):
    ts.compare("bandit", "thompson", tmp_path, shots=[10, 30], episodes=40, test_sweep={"family.highest": [0.5]})
    ceiling = float(ts.family("bandit").ceiling("test", range(40)).mean())
    assert get_curves(report_items["bandit: return by pull"])[ORACLE_NAME] == pytest.approx([ceiling / 10] * 10)
    sweep_curves = get_curves(report_items["bandit: family.highest, as return"])
    assert sweep_curves[ORACLE_NAME] == pytest.approx([ceiling / 2, ceiling])
    name, *condition_ceilings = report_items["bandit: return by condition"].rows[-1]
    assert name == ORACLE_NAME
    assert [estimate.mean for estimate in condition_ceilings] == pytest.approx([ceiling, ceiling / 2])
    (regret_row,) = ts.evaluate("thompson", "bandit", shots=30, episodes=40).only("regret")
    assert get_curves(report_items["bandit: regret"], 1)["thompson"][-1] == pytest.approx(regret_row.mean)


def test_return_by_update_is_plotted_outside_training_range(report_items, tmp_path):
    shifted_options = {"family.beyond": 0.5, "family.reach": 1}
    study = {
        "families": "navigation",
        "test_on": "shifted",
        "variants": {"shifted": {"base": "navigation", **shifted_options}},
        "learners": "maml",
        "steps": 1,
        "episodes": 8,
        "family": {"horizon": 5, "shots": 2, "updates": 2},
        "train": {"tasks": 2, "val_episodes": 2},
    }
    assert not ts.run(study, tmp_path, workers=1).failures
    (run_directory,) = (tmp_path / "runs").iterdir()
    results = ts.evaluate(run_directory, episodes=8, options=shifted_options)
    expected = [row.mean for row in results.only("return@0", "return@1", "return@2")]
    assert get_curves(report_items["shifted: return by update"])["maml from navigation"] == pytest.approx(expected)
    assert "navigation: adaptation" not in report_items
