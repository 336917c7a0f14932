"""The nearest-neighbour baseline, on raw inputs."""

from typing import Any

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from tasksuite.agents.metric.distances import fill_empty_ways
from tasksuite.agents.networks.code import TokenCounts
from tasksuite.agents.reference.evidence_recorder import EvidenceRecorder
from tasksuite.predictions import Categorical, Normal, Prediction
from tasksuite.protocol import Evidence, Query, Spec
from tasksuite.protocol.learner import Requirements
from tasksuite.spaces import Choice, Text

_MAX_CHUNK_VALUES = 2**23  # The number of elements of one task's support that are converted to float64 at once.
_PADDING_DISTANCE = 1e9


def compute_distances(query_x: Tensor, support_x: Tensor) -> Tensor:
    """Return the Euclidean distance from each query to each support item, of shape `task query item`.

    `query_x` has shape `task query feature`, and `support_x` has shape `task item feature`. The distances are computed
    in float64: in float32, the matrix product would lose the digits that tell close points apart.
    """
    chunk_size = max(1, _MAX_CHUNK_VALUES // max(1, support_x.shape[2]))
    queries = query_x.double()
    distances = query_x.new_empty(*query_x.shape[:2], support_x.shape[1])
    for start in range(0, support_x.shape[1], chunk_size):
        items = slice(start, start + chunk_size)
        distances[..., items] = torch.cdist(queries, support_x[:, items].double())
    return distances


class Nearest(EvidenceRecorder):
    """Predicts the target of the nearest support item, by Euclidean distance between raw inputs.

    A text is represented by its token counts. A class's logit is the negative distance to its nearest item. With an
    empty support it predicts a uniform distribution over the classes, or the value zero.
    """

    requirements = Requirements("labelled classes or values", feedback="labels", targets=Choice | Box) & Requirements(
        "numeric inputs or text", inputs=Box | Text
    )

    def __init__(self, spec: Spec, options: Any) -> None:
        super().__init__(spec, options)
        self.counts = TokenCounts() if isinstance(spec.inputs, Text) else None  # The runner applies it before `embed`.

    def embed(self, x: Tensor) -> Tensor:
        return x.flatten(1)

    def predict(self, state: tuple[Evidence, ...], query: Query) -> Prediction:
        (support,) = state
        distances = compute_distances(query.x, support.x)
        distances = torch.where(support.mask[:, None], distances, _PADDING_DISTANCE)  # task query item
        if isinstance(self.spec.targets, Choice):
            labels = support.y[:, None].expand_as(distances)
            way_distances = distances.new_full((*query.mask.shape, query.ways.shape[1]), _PADDING_DISTANCE)
            way_distances = way_distances.scatter_reduce(-1, labels, distances, "amin")
            has_examples = way_distances[:, 0] < _PADDING_DISTANCE
            return Categorical.among(fill_empty_ways(-way_distances, has_examples), query.ways)
        # An extra item with target zero is nearer than padding, and so is selected if the support is empty.
        nearest_indices = nn.functional.pad(distances, (0, 1), value=_PADDING_DISTANCE / 2).argmin(-1)
        targets = nn.functional.pad(support.y, (0, 0, 0, 1))
        return Normal.around(targets.take_along_dim(nearest_indices[..., None], 1))
