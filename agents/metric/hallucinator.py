"""Low-shot learning from hallucinated examples (Wang et al. 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tasksuite.agents.few_shot import FewShot
from tasksuite.agents.metric.distances import DistanceOptions
from tasksuite.agents.metric.prototypes import Prototypes, classify_queries, compute_prototypes
from tasksuite.core.rng import Stream
from tasksuite.options import Natural
from tasksuite.predictions import Categorical
from tasksuite.protocol import Evidence, Query, Spec


class Hallucinator(FewShot):
    """A prototypical network whose support is augmented by a learned hallucinator (Wang et al. 2018).

    The hallucinator is a three-layer network that maps a seed example's features and noise to new features. It starts
    close to the identity, and is trained by the classification loss.

    Departures from the paper:

    - Every example seeds the same number of hallucinations, whereas the paper fills each class from random seeds.
    - The backbone is trained jointly with the hallucinator.
    """

    @dataclass(frozen=True)
    class Options(DistanceOptions):
        imagined: Natural = 4
        """Number of examples hallucinated from each support example."""

    pads = True
    options: Options

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        size = self.feature_count
        self.feature_projection = nn.Linear(size, size)
        self.noise_projection = nn.Linear(size, size)
        self.out = nn.Linear(size, size)
        self.hidden_layers = nn.Sequential(nn.ReLU(), nn.Linear(size, size), nn.ReLU())
        self.out.weight.data *= 0.1

    def generate_examples(self, x: Tensor, seeds: Tensor) -> Tensor:
        """Hallucinate examples. All items of a task share the same noise, so their order does not matter.

        Args:
            x: Shape `task item feature`.
            seeds: Shape `task`: the random seeds.

        Returns:
            Shape `task item hallucination feature`.
        """
        noise = Stream.of("imagined", seeds).each(self.options.imagined).each(self.feature_count).normal().to(x.dtype)
        hidden = self.feature_projection(x)[:, :, None] + self.noise_projection(noise)[:, None]
        return x[:, :, None] + self.out(self.hidden_layers(hidden))

    def adapt_with_seeds(self, support: Evidence, seeds: Tensor) -> Prototypes:
        augmented_x = torch.cat([support.x[:, :, None], self.generate_examples(support.x, seeds)], 2)
        return compute_prototypes(support._replace(x=augmented_x.mean(2)))

    def answer(self, adapted: Prototypes, query: Query) -> Categorical:
        return classify_queries(adapted, query, self.options.distance)
