"""Zero-shot prototypical networks, whose prototypes are computed from class descriptions (Snell et al. 2017)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from tasksuite.agents.few_shot import FewShot
from tasksuite.agents.metric.distances import Distance, DistanceOptions
from tasksuite.agents.metric.prototypes import Prototypes, classify_queries, compute_prototypes
from tasksuite.agents.networks.encoders import BackboneSource, create_encoder
from tasksuite.predictions import Categorical
from tasksuite.protocol import Evidence, Preprocessor, Query, Spec
from tasksuite.protocol.learner import Requirements, find_preprocessor
from tasksuite.protocol.runner import map_items
from tasksuite.spaces import Text


class ZeroShotProtoNet(FewShot):
    """Zero-shot prototypical network: embeds each class's description as its prototype (Snell et al. 2017).

    Departures from the paper:

    - Only the descriptions pass through a linear map. The items do not, which preserves more of a pretrained
      backbone's features for unseen classes.
    - Any support examples are averaged into the prototype, in which the description has a learned weight.
    """

    @dataclass(frozen=True)
    class Options(DistanceOptions):
        distance: Distance = "cosine"
        describer: BackboneSource = "auto"
        """Backbone of the class descriptions. `auto` is the default text backbone, or `scaled` for numbers."""

    requirements = FewShot.requirements & Requirements(
        "family.descriptions", condition=lambda spec: spec.descriptions is not None
    )
    # A tokeniser or a frozen model preprocesses the descriptions inside `adapt`, which cannot be traced.
    traits = replace(FewShot.traits, is_compilable=False, takes_descriptions=True)
    options: Options

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        assert spec.descriptions is not None
        backbone = options.describer
        if backbone == "auto" and not isinstance(spec.descriptions, Text):
            backbone = "scaled"
        self.describer, description_size = create_encoder(spec.descriptions, backbone)
        self.mapping = nn.Linear(description_size, self.feature_count)
        self.mapping.weight.data *= 0.1
        # The log of a description's weight in its prototype, where each support example has weight 1.
        self.log_weight = nn.Parameter(torch.zeros(()))

    def get_input_preprocessor(self) -> Preprocessor | None:
        """Return the preprocessor of the items, which is separate from the preprocessor of the class descriptions."""
        return find_preprocessor(self.encoder)

    def _embed_descriptions(self, descriptions: Tensor) -> Tensor:
        """Return class description embeddings, of shape `description feature`. Duplicates are encoded only once."""
        unique_descriptions, inverse_indices = descriptions.unique(dim=0, return_inverse=True)
        preprocessor = find_preprocessor(self.describer)
        if preprocessor is not None:
            unique_descriptions = preprocessor.preprocess(unique_descriptions)
        return self.mapping(self.describer(unique_descriptions))[inverse_indices]

    def adapt(self, support: Evidence) -> Prototypes:
        example_prototypes = compute_prototypes(support)
        description_weight = self.log_weight.exp()
        description_embeddings = map_items(self._embed_descriptions, support.descriptions)  # task way feature
        sums = example_prototypes.sums + description_weight * description_embeddings
        counts = example_prototypes.counts + description_weight
        # Divide here, because `compute_means` would clamp a count below 1.
        return Prototypes(sums / counts[..., None], torch.ones_like(counts))

    def answer(self, adapted: Prototypes, query: Query) -> Categorical:
        return classify_queries(adapted, query, self.options.distance)
