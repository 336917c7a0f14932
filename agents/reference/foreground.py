"""The trivial baseline for segmentation."""

import torch
from torch import Tensor

from tasksuite.agents.reference.random import Random
from tasksuite.predictions import Prediction
from tasksuite.protocol import Query
from tasksuite.protocol.learner import Requirements
from tasksuite.protocol.targets import Mask, Outline


class Foreground(Random):
    """Predicts that every pixel is foreground, so its `iou` is the fraction of the image that the object covers."""

    requirements = Requirements("segmentation masks", targets=Mask | Outline)

    def predict(self, state: Tensor, query: Query) -> Prediction:
        space = self.spec.targets
        assert isinstance(space, Mask | Outline)
        positive_logits = torch.full((*query.mask.shape, space.outputs), 1e-3, device=state.device)
        return space.prediction(positive_logits)
