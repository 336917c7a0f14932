import pytest

import tasksuite as ts
from tasksuite.agents.reference.thompson import Thompson
from tasksuite.studies import run as run_module

pytestmark = pytest.mark.slow


def test_learners_share_episodes_and_rows_match_evaluate(run_small_study):
    outcome = run_small_study("line", "maml,nearest", shots=[2, 5], seeds=2)
    rows = outcome.results.only("mse")
    assert [(row.learner, row.seed) for row in rows if row.shots == 2] == [("maml", 0), ("maml", 1), ("nearest", None)]
    assert len({(row.shots, row.fingerprint) for row in rows}) == len({row.fingerprint for row in rows}) == 2
    (run_directory,) = outcome.path.glob("runs/*seed1")
    expected_rows = ts.evaluate(run_directory, shots=[2, 5], episodes=20, all_metrics=True)
    assert [row for row in outcome.results if row.seed == 1] == list(expected_rows)


def test_transfer_runs_compatible_pairs_and_lists_the_others(run_small_study):
    keys = {"test_on": "gp", "transfer": True, "ways": [3, 7], "train.tasks": 8}
    outcome = run_small_study(["line", "bandit"], "rl2,thompson", **keys)
    pairs = {(row.trained_on, row.family) for row in outcome.results}
    assert pairs == {("line", "line"), ("line", "gp"), ("bandit", "bandit"), (None, "bandit")}
    assert {row.ways for row in outcome.results if row.learner == "rl2"} == {None, 3, 7}
    reasons = {(pair.family, pair.learner): pair.reason for pair in outcome.skipped}
    assert "needs arms" in reasons["line", "thompson"]
    assert "This run maps one value" in reasons["bandit", "rl2 from line"]


def test_sweep_trains_new_runs_and_test_sweep_reuses_them(run_small_study):
    sweep = {"train.shots": [1, 4], "learner.inner_lr": [0.001]}
    outcome = run_small_study("line", "maml,random", sweep=sweep, test_sweep={"family.amplitude": [1, 3]})
    rows = outcome.results.only("mse")
    assert sorted(ts.load(path).record.train["shots"] for path in outcome.path.glob("runs/*")) == [[1], [4]]
    assert [row.learner for row in rows if not row.condition] == [
        "maml (train.shots=1, inner_lr=0.001)",
        "maml (train.shots=4, inner_lr=0.001)",
        "random",
    ]
    default_row, scaled_row = (row for row in rows if row.learner == "random")
    assert scaled_row.condition == "family.amplitude=3"
    assert scaled_row.mean == pytest.approx(9 * default_row.mean)


class FivePullThompson(Thompson):
    @classmethod
    def objection(cls, spec):
        return super().objection(spec) or ("can plan at most 5 pulls" if spec.prior.pulls > 5 else None)


def test_unsupported_cell_is_logged_before_jobs_and_skipped(skip_report, tmp_path, capsys, monkeypatch):
    run_jobs = run_module.run_jobs
    logs_before_jobs = []

    def capture_log_and_run_jobs(*arguments):
        logs_before_jobs.append(capsys.readouterr().err)
        return run_jobs(*arguments)

    monkeypatch.setattr(run_module, "run_jobs", capture_log_and_run_jobs)
    outcome = ts.compare("bandit", [FivePullThompson, "thompson"], tmp_path, shots=[5, 10], episodes=10)
    assert "Not run on bandit: FivePullThompson (5 arms, 10 pulls). It can plan at most 5 pulls." in logs_before_jobs[0]
    assert not outcome.failures
    assert {row.shots for row in outcome.results if row.learner == "FivePullThompson"} == {5}
    assert [row[:2] for row in outcome.leaderboards[0].rows[:2]] == [[1, "thompson"], [None, "FivePullThompson"]]
