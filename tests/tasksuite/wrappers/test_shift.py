from dataclasses import dataclass

import pytest
import torch

import tasksuite as ts
from tasksuite.sampling.plan import get_sampling_plan


@dataclass(frozen=True)
class LineWithoutShiftOption(ts.Family):
    spec = ts.family("line").spec

    def episodes(self, split, indices):
        return ts.family("line").episodes(split, indices)


def test_shift_adds_one_offset_to_the_queries_of_a_task():
    original = LineWithoutShiftOption().episodes("test", range(2000))
    shifted = ts.family(LineWithoutShiftOption(), shift=0.5).episodes("test", range(2000))
    offsets = shifted.query.x - original.query.x
    assert torch.equal(shifted.support.x, original.support.x)
    assert offsets.std(1).max() < 1e-5
    assert offsets[:, 0].std() == pytest.approx(0.5, rel=0.05)


def test_shift_disables_the_fast_path_of_outer_wrappers():
    assert get_sampling_plan(ts.family("glyphs", shift=0.1, active=2), "test") is None
