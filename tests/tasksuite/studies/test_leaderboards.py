from dataclasses import dataclass

import numpy as np
import pytest

import tasksuite as ts
from tasksuite.runs.factory import build_baseline_learner
from tasksuite.scoring.scorer import compute_baseline_scores

pytestmark = pytest.mark.usefixtures("skip_report")


def get_column(table, name):
    return {row[table.header.index("Learner")]: row[table.header.index(name)] for row in table.rows}


@pytest.mark.slow
def test_leaderboard_states_rule_and_counts_cells_below_random(tmp_path):
    outcome = ts.run(
        {"families": "line", "learners": "mean,random", "shots": [1, 50], "episodes": 200}, tmp_path, workers=1
    )
    (leaderboard,) = outcome.leaderboards
    scores = [row.mean for row in outcome.results.only("score") if row.learner == "mean"]
    assert get_column(leaderboard, "Robustness")["mean"].mean == pytest.approx(np.clip(scores, -1, None).mean())
    assert get_column(leaderboard, "Cells below random") == {"mean": 1, "random": 0, "oracle [ceiling]": None}
    assert "counts as -1" in leaderboard.caption


@dataclass(frozen=True)
class RankedByLikelihood(ts.Family):
    """Its ranking metric prefers the learner with the higher `nll`, and it has no common score."""

    ranking_metric = "nll"

    @property
    def spec(self):
        return ts.family("line").spec

    def episodes(self, split, indices):
        return ts.family("line", shots=20).episodes(split, indices)

    def ceiling(self, split, indices):
        return compute_baseline_scores(self, split, len(indices), build_baseline_learner(self))


@pytest.mark.slow
def test_study_ranks_by_declared_ranking_metric(tmp_path):
    outcome = ts.compare(RankedByLikelihood(), "nearest,random", tmp_path, episodes=100)
    nll = {row.learner: row.mean for row in outcome.results.only("nll")}
    (leaderboard,) = outcome.leaderboards
    assert leaderboard.rows[0][1] == max(nll, key=nll.get)
    assert get_column(leaderboard, "Mean nll")["random"].mean == pytest.approx(nll["random"])


@pytest.mark.slow
def test_study_intervals_account_for_test_classes(tmp_path):
    outcome = ts.run({"families": "glyphs", "learners": "nearest", "episodes": 1000}, tmp_path, workers=1)
    robustness = get_column(outcome.leaderboards[0], "Robustness")["nearest"]
    assert robustness.ci95 == pytest.approx(outcome.results.only("score")[0].ci95)
    assert robustness.ci95 > 1.5 * robustness.ci95_episodes


def test_learner_worse_than_random_ranks_below_it(run_small_study):
    outcome = run_small_study("sinusoid", "nearest,random", episodes=200, **{"family.label_noise": 5})
    (leaderboard,) = outcome.leaderboards
    assert [row[:2] for row in leaderboard.rows[:2]] == [[1, "random"], [2, "nearest"]]
