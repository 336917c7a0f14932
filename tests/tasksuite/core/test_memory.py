import pytest
import torch

import tasksuite as ts
from tasksuite.core.memory import GIB, estimate_peak_bytes, get_memory_limit, measure_peak_bytes


def test_peak_counts_only_tensors_that_are_live_together():
    def allocate():
        torch.empty(1000)
        return torch.empty(300), torch.empty(400)

    assert measure_peak_bytes(allocate) == 4000


@pytest.mark.parametrize(
    ("get_shape", "expected"),
    [(lambda size: (size, 1000), 4e9), (lambda size: (size, size + 1000), 4.004e12)],
    ids=["linear", "quadratic"],
)
def test_estimate_extrapolates_without_running_the_full_size(get_shape, expected):
    trial_sizes = []

    def allocate(size):
        trial_sizes.append(size)
        return torch.empty(get_shape(size))

    assert estimate_peak_bytes(allocate, 10**6) == pytest.approx(expected, rel=1e-6)
    assert max(trial_sizes) <= 2**16


def test_environment_variable_sets_the_limit(monkeypatch):
    monkeypatch.setenv("TASKSUITE_MEMORY", "1.5")
    assert get_memory_limit() == 1.5 * GIB


def test_non_numeric_limit_is_refused(monkeypatch):
    monkeypatch.setenv("TASKSUITE_MEMORY", "8G")
    with pytest.raises(ts.UsageError, match=r"TASKSUITE_MEMORY.*'8G'"):
        get_memory_limit()
