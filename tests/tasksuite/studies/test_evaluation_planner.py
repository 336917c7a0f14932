import pytest

import tasksuite as ts


@pytest.mark.slow
def test_adaptation_curve_evaluates_same_run_with_other_step_counts(run_small_study):
    outcome = run_small_study("line", "maml", adaptation=[0, 3])
    rows = outcome.results.only("mse")
    (run_directory,) = outcome.path.glob("runs/*")
    expected_means = [
        ts.evaluate(run_directory, episodes=20, options={"learner.test_steps": step_count})[0].mean
        for step_count in (1, 0, 1, 3)
    ]
    assert [row.condition for row in rows] == ["", "steps=0", "steps=1", "steps=3"]
    assert [row.mean for row in rows] == expected_means


def test_learner_variant_sets_episode_count_per_family(run_small_study):
    outcome = run_small_study("line,sinusoid", "nearest", variants={"nearest": {"episodes": {"line": 7}}})
    assert {row.family: row.episodes for row in outcome.results.only("mse")} == {"line": 7, "sinusoid": 20}


def test_episode_count_for_unknown_family_is_rejected(run_small_study):
    with pytest.raises(ts.UsageError, match=r"episodes\.lines"):
        run_small_study("line", "nearest", variants={"nearest": {"episodes": {"lines": 7}}})
