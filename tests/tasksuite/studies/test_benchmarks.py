from dataclasses import dataclass

import pytest
import torch

import tasksuite as ts
from tasksuite import spaces


@dataclass(frozen=True)
class Imbalanced(ts.PoolFamily):
    """Each split has classes of 10, 10 and 3 items."""

    ways: int = 2
    queries: int = 1
    spec = ts.Spec(spaces.values(), spaces.Choice())

    def pool(self, split):
        caveat = "Partial copy of nothing." if split == "train" else ""
        class_names = [split + letter for letter in "abc"]
        return ts.Pool(torch.arange(23.0)[:, None], torch.tensor([10, 10, 3]), class_names, caveat=caveat)


def get_test_cells(jobs):
    """Return the family of each evaluation, by its training family, its benchmark and any condition."""
    cells = {evaluation.cell_id: evaluation.cell for job in jobs for evaluation in job.evaluations}
    return {(cell_id.trained_on, cell_id.benchmark_name, *cell_id.condition): cell for cell_id, cell in cells.items()}


def test_cell_that_cannot_be_filled_is_rejected_before_any_output(tmp_path):
    with pytest.raises(ts.UsageError, match=r"need 3 classes of 6 items.*'testc' has 3\. Lower the shots"):
        ts.compare(Imbalanced(), "protonet", tmp_path / "out", ways=[2, 3], shots=[1, 5])
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_outcome_reports_excluded_classes_and_caveats(tmp_path, skip_report):
    outcome = ts.compare(Imbalanced(), "protonet", tmp_path, shots=[1, 5], steps=1, episodes=5)
    assert [row.left_out for row in outcome.results.only("accuracy")] == [{}, {"testc": 3}]
    for fragment in ("testc (3 items)", "Partial copy", "[partial data]", "demonstration"):
        assert fragment in str(outcome)


@pytest.mark.slow
def test_mixture_member_is_tested_with_its_training_options(plan_jobs):
    keys = {"variants": {"gp": {"family.kernel": "matern"}}, "family.line.noise": 2}
    cells = get_test_cells(plan_jobs(["gp+line", "gp", "line"], "rl2", **keys))
    assert {key: (getattr(cell, "kernel", None), cell.noise) for key, cell in cells.items()} == {
        ("gp+line", "gp in gp+line"): ("rbf", 0.02),
        ("gp+line", "line"): (None, 2),
        ("gp", "gp"): ("matern", 0.02),
        ("line", "line"): (None, 2),
    }


@pytest.mark.slow
def test_sweeps_apply_to_mixture_members_and_test_only_families(plan_jobs):
    sweeps = {"sweep": {"family.kernel": ["rbf", "matern"]}, "test_sweep": {"family.line.noise": [3]}}
    cells = get_test_cells(plan_jobs("sinusoid+line", "rl2", test_on="gp", **sweeps))
    assert [key[1:] for key in cells] == [
        ("gp (kernel=rbf)",),
        ("sinusoid",),
        ("line",),
        ("line", ("family.line.noise", "3")),
        ("gp (kernel=matern)",),
    ]
