"""SimpleShot (Wang et al. 2019), the inductive baseline of the transductive learners."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tasksuite.agents.metric.distances import fill_empty_ways
from tasksuite.agents.metric.prototypes import Prototypes
from tasksuite.agents.transductive.base import (
    NormalizedClassifier,
    PretrainingOptions,
    compute_item_mean,
    compute_nearest_mean_logits,
)
from tasksuite.predictions import Categorical
from tasksuite.protocol import Evidence, Query


class CenteredPrototypes(NamedTuple):
    prototypes: Prototypes
    center: Tensor | None  # task 1 feature


class SimpleShot(NormalizedClassifier):
    """SimpleShot: the nearest class mean of L2-normalized features (Wang et al. 2019).

    The default is the paper's L2N variant. Departures from the paper:

    - `center=True` is its CL2N variant, but subtracts the mean of the support. The paper subtracts the mean of the
      training classes, which a pretrained backbone does not provide.
    - The paper predicts only a label. The logits here are -8 times the squared distances.
    - A trainable backbone is pretrained with a cosine classifier, and not with a linear one.
    """

    @dataclass(frozen=True)
    class Options(PretrainingOptions):
        center: bool = False
        """Whether to subtract the mean support feature from every feature before L2 normalization."""

    pads = True

    def adapt(self, support: Evidence) -> CenteredPrototypes:
        center = None
        if self.options.center:
            center = compute_item_mean(torch.where(support.mask[..., None], support.x, 0), support.mask)
            support = support._replace(x=support.x - center)
        return CenteredPrototypes(self.normalize_support(support).prototypes, center)

    def answer(self, adapted: CenteredPrototypes, query: Query) -> Categorical:
        prototypes, center = adapted
        if center is not None:
            query = query._replace(x=query.x - center)
        logits = compute_nearest_mean_logits(prototypes, self.normalize_query(query).x)
        return Categorical.among(fill_empty_ways(logits, prototypes.counts > 0), query.ways)
