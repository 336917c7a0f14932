import numpy as np
import pytest

from tasksuite.scoring.episode_scores import EpisodeScores
from tasksuite.studies import report
from tasksuite.studies.consistency import build_consistency_table, describe_trend


@pytest.mark.parametrize(
    ("means", "expected"),
    [((1, 2, 3), "helps"), ((1, 1, 1), "tie"), ((1, 3, 2), "peaks at 10"), ((3, 2, 1), "hurts")],
)
def test_trend_verdict(means, expected):
    noise = np.random.default_rng(0).normal(size=(3, 1, 400))
    noise -= noise.mean(-1, keepdims=True)
    curve = {
        shots: EpisodeScores.create(mean + deviations)
        for shots, mean, deviations in zip((5, 10, 20), means, noise, strict=True)
    }
    assert describe_trend(curve, 5, has_score=True) == expected


def test_shots_that_raise_a_negative_score_count_as_helping(run_small_study, monkeypatch):
    rows = []

    def collect_rows(report_data, *arguments):
        table = build_consistency_table(report_data.plan.benchmarks["line"], report_data.cells)
        rows.extend(dict(zip(table.header, row, strict=True)) for row in table.rows)
        return {}

    monkeypatch.setattr(report, "render_files", collect_rows)
    run_small_study(
        "line", "nearest", shots=[1, 200], episodes=100, test_sweep={"family.label_noise": [4]}, family={"shots": 1}
    )
    clean_row, noisy_row = rows
    assert noisy_row["Usual"].mean < clean_row["Usual"].mean < 0 < noisy_row["At most"].mean
    assert clean_row["Verdict"] == noisy_row["Verdict"] == "helps"
