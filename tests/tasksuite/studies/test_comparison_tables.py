import pytest

import tasksuite as ts

pytestmark = pytest.mark.slow


def list_bold_names(table):
    return [sorted(table.rows[index][0] for index in column.best_rows) for column in table.columns[1:]]


def test_lowest_error_and_its_tie_are_bold_and_the_ceiling_is_not(report_items, tmp_path):
    study = {"families": "line", "learners": "random,nearest,copy,oracle", "shots": [10, 20], "episodes": 50}
    ts.run(study | {"variants": {"copy": {"base": "nearest"}}}, tmp_path, workers=1)
    table = report_items["line: the grid"]
    assert table.header == ["Learner", "10-shot", "20-shot"]
    assert list_bold_names(table) == [["copy", "nearest"]] * 2


@pytest.mark.parametrize(("key", "title"), [("sweep", "line, trained anew"), ("test_sweep", "line")])
def test_sweep_table_matches_evaluate(key, title, report_items, tmp_path):
    ts.compare("line", "nearest,random", tmp_path, episodes=10, **{key: {"family.noise": [3, 2]}})
    table = report_items[f"{title}: mse by family.noise"]
    expected = [ts.evaluate("nearest", ts.family("line", noise=noise), episodes=10)[0].mean for noise in (2, 3)]
    assert table.header[-2:] == ["2", "3"]
    assert table.rows[0][0] == "nearest"
    assert [estimate.mean for estimate in table.rows[0][-2:]] == pytest.approx(expected)


def test_learners_are_compared_only_on_the_same_episodes(report_items, tmp_path):
    sweep = {"family.noise": [0.1, 0.2], "family.label_noise": [0.1, 0.5]}
    ts.compare("line", "nearest,random", tmp_path, episodes=50, shots=20, sweep=sweep)
    expected = ["nearest (label_noise=0.1)", "nearest (label_noise=0.5)"]
    assert list_bold_names(report_items["line, trained anew: mse by family.noise"]) == [expected] * 2


def test_adaptation_curve_has_a_table(report_items, tmp_path):
    study = {"families": "line", "learners": "maml", "steps": 1, "episodes": 4, "adaptation": [0, 2]}
    outcome = ts.run(study | {"train.val_episodes": 2}, tmp_path, workers=1)
    table = report_items["line: mse by inner steps"]
    expected = {row.condition.removeprefix("steps="): row.mean for row in outcome.results.only("mse") if row.condition}
    assert dict(zip(table.header[1:], (entry.mean for entry in table.rows[0][1:]), strict=True)) == pytest.approx(
        expected
    )


def test_online_table_and_figure_have_every_position(tmp_path, read_csv):
    outcome = ts.compare("line", "nearest", tmp_path, episodes=4, options={"family.online": 23})
    expected = [row.mean for row in outcome.results if "@" in row.metric]
    rows = read_csv(tmp_path / "tables/line-by-kind-of-task.csv")
    assert [int(row["Kind"]) for row in rows] == list(range(1, 24))
    assert [float(row["nearest"]) for row in rows] == pytest.approx(expected)
    assert (tmp_path / "figures/line-by-position.pdf").exists()


def test_lowest_error_is_bold_at_a_position(report_items, tmp_path):
    ts.compare("line", "random,nearest", tmp_path, episodes=100, options={"family.online": 20})
    assert list_bold_names(report_items["line: by position"])[-1] == ["nearest"]
