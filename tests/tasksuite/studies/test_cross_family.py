import pytest

import tasksuite as ts


@pytest.mark.slow
@pytest.mark.parametrize(("learners", "is_ranked"), [("nearest,mean", False), ("nearest,random", True)])
def test_cross_family_rank_needs_two_learners(learners, is_ranked, run_small_study):
    """`mean` cannot classify, so only `nearest` runs on both families."""
    outcome = run_small_study("line,glyphs", learners)
    assert outcome.leaderboards[0].title == "Across families"
    assert ("Rank" in outcome.leaderboards[0].header) == is_ranked


@pytest.mark.slow
def test_mixture_is_compared_with_specialist(run_small_study):
    keys = {"test_on": "sinusoid", "steps": 30, "train.tasks": 32, "learner.width": 16}
    outcome = run_small_study(["line+bandit", "line"], "rl2", **keys)
    (table,) = (table for table in outcome.leaderboards if table.title == "Mixtures")
    shares = {row[table.header.index("Tested on")]: row[table.header.index("Share")] for row in table.rows}
    assert set(shares) == {"line", "bandit", "sinusoid [left out]"}
    mse = {row.trained_on: row.mean for row in outcome.results.only("mse") if row.family == "line"}
    baseline_mse = ts.evaluate("random", "line", episodes=20)[0].mean
    assert shares["line"].mean == pytest.approx((baseline_mse - mse["line+bandit"]) / (baseline_mse - mse["line"]))
