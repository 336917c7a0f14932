import csv

import pytest

import tasksuite as ts


@pytest.mark.slow
def test_report_lists_only_settings_that_differ(tmp_path):
    study = {
        "families": "line",
        "learners": "short,long,random",
        "episodes": 10,
        "adaptation": [],
        "train.val_episodes": 2,
        "variants": {
            "short": {"base": "maml", "steps": 1, "learner.inner_lr": 0.01},
            "long": {"base": "maml", "steps": 2, "learner.inner_lr": 0.02},
        },
    }
    ts.run(study, tmp_path, workers=1)
    with (tmp_path / "tables/line-settings-that-differ.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["Setting", "short", "long"], ["train.steps", "1", "2"], ["learner.inner_lr", "0.01", "0.02"]]
