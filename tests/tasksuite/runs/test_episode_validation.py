"""A user's family whose episodes do not match its spec is refused before training or evaluation."""

from dataclasses import dataclass

import pytest
import torch

import tasksuite as ts
from tasksuite import spaces


@dataclass(frozen=True)
class DefectiveFamily(ts.Family):
    defect: str = ""

    @property
    def spec(self):
        return ts.Spec(spaces.values(), spaces.Choice() if self.defect == "no ways" else spaces.values())

    def episodes(self, split, indices):
        x = torch.zeros(len(indices), 0 if self.defect == "no queries" else 3, 1)
        y = x[..., 0] if self.defect == "no axis" else x
        return ts.Round.labelled(x.double() if self.defect == "float64" else x, y, x, y)


DEFECT_MESSAGES = {
    "no ways": "Pass `ways`",
    "no queries": "no queries",
    "no axis": r"targets are torch.float32 \[2, 3\]",
    "float64": "inputs are torch.float64",
}


@pytest.mark.parametrize("defect", DEFECT_MESSAGES)
def test_training_refuses_defective_episodes_before_writing(defect, tmp_path):
    with pytest.raises(ts.UsageError, match=DEFECT_MESSAGES[defect]):
        ts.train(DefectiveFamily(defect=defect), "maml", tmp_path / "run", steps=1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("defect", DEFECT_MESSAGES)
def test_evaluation_refuses_defective_episodes(defect):
    with pytest.raises(ts.UsageError, match=DEFECT_MESSAGES[defect]):
        ts.evaluate("random", DefectiveFamily(defect=defect))
