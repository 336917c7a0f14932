import pytest

import tasksuite as ts

pytestmark = pytest.mark.usefixtures("skip_report")


def test_study_with_only_reward_families_cannot_be_frozen(tmp_path):
    with pytest.raises(ts.UsageError, match=r"bandit cannot be frozen: its rollouts depend on .* Remove `freeze`"):
        ts.compare("bandit", "random", tmp_path / "out", freeze=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_reward_family_is_skipped_and_others_are_frozen(tmp_path):
    outcome = ts.compare("bandit,line", "random", tmp_path, episodes=3, freeze=True)
    assert [(pair.family, pair.learner) for pair in outcome.skipped] == [("bandit", "freezing")]
    assert [path.name.partition("-")[0] for path in (tmp_path / "frozen").iterdir()] == ["line"]
