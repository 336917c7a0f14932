import numpy as np
import pytest
import torch

import tasksuite as ts
from tasksuite.predictions import Normal


class NanPolicy(ts.Learner):
    def init(self, seeds):
        return None

    def observe(self, state, evidence):
        return None

    def predict(self, state, query):
        return Normal(query.x * torch.nan, torch.ones_like(query.x))


@pytest.mark.slow
def test_diverged_prediction_is_a_result_and_not_a_failure(run_small_study):
    outcome = run_small_study("line", "maml", test_sweep={"family.input_range": [1e20]})
    assert not outcome.failures
    assert "diverged" in str(outcome)
    assert [np.isnan(row.mean) for row in outcome.results.only("mse")] == [False, True]


@pytest.mark.slow
def test_diverged_policy_is_a_result_and_not_a_failure(report_items, tmp_path):
    outcome = ts.compare(ts.family("navigation", horizon=3, shots=1), [NanPolicy, "random"], tmp_path, episodes=4)
    assert not outcome.failures
    assert any("NanPolicy" in note and "diverged" in note for note in outcome.notes)
