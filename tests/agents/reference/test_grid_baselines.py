import pytest

import tasksuite as ts

EPISODE_COUNT = 300


def evaluate_karel(name, **arguments):
    return ts.evaluate(name, "karel", split="val", episodes=EPISODE_COUNT, **arguments)


def test_common_change_is_exact_on_programs_without_conditions():
    rows = {row.metric.partition("@")[2]: row for row in evaluate_karel("common-change")}
    assert rows["none"].mean == rows["repeat"].mean == 1
    assert 0.4 < rows["while"].mean < 0.8
    assert sum(rows[kind].episodes for kind in ("none", "repeat", "while", "if", "ifelse")) == EPISODE_COUNT


@pytest.mark.slow
def test_copy_and_zero_shot_common_change_score_fraction_of_unchanged_grids():
    episode = ts.family("karel").episodes("val", range(EPISODE_COUNT))
    unchanged_fraction = (episode.query.x == episode.key.y).flatten(1).all(1).double().mean()
    assert evaluate_karel("copy")[0].mean == unchanged_fraction
    assert evaluate_karel("common-change", shots=0)[0].mean == unchanged_fraction


@pytest.mark.parametrize("name", ["copy", "common-change"])
def test_family_without_grids_is_rejected(name):
    with pytest.raises(ts.UsageError, match="needs grids"):
        ts.learner(name, ts.family("sinusoid"))
