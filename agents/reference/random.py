"""The chance-level baseline."""

import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from tasksuite.core.rng import Stream
from tasksuite.predictions import Categorical, Normal, Prediction
from tasksuite.protocol import Evidence, Learner, Query, Spec
from tasksuite.protocol.learner import Requirements
from tasksuite.protocol.targets import Target
from tasksuite.spaces import Choice


def _check_target_space(spec: Spec) -> str | None:
    """Return the reason why `Random` does not support `spec.targets`, or None if it does."""
    if isinstance(spec.targets, Choice | Discrete | Box | Target):
        return None
    return f"has no default distribution over {spec.targets}"


class Random(Learner[Tensor]):
    """Ignores all evidence, and predicts a uniform distribution over classes or actions, or a standard normal.

    For any other `Target`, it predicts what a head with all outputs zero would. Its state is the tasks' seeds.
    """

    requirements = Requirements(checks=(_check_target_space,))

    def embed(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), 1)

    def init(self, seeds: Tensor) -> Tensor:
        return seeds

    def observe(self, state: Tensor, evidence: Evidence) -> Tensor:
        return state

    def predict(self, state: Tensor, query: Query) -> Prediction:
        space = self.spec.targets
        zeros = torch.zeros(*query.mask.shape, 1, device=state.device)
        if isinstance(space, Target):
            return space.prediction(zeros + _sample_jitter(state, space.outputs))
        if isinstance(space, Box):
            mean = zeros.expand(-1, -1, *space.shape)
            return Normal(mean, torch.ones_like(mean))
        if isinstance(space, Discrete):
            return Categorical(zeros + _sample_jitter(state, int(space.n)))
        return Categorical.among(zeros + _sample_jitter(state, query.ways.shape[1]), query.ways)


def _sample_jitter(seeds: Tensor, output_count: int) -> Tensor:
    """Return tiny noise, of shape `task 1 output`, so that the argmax breaks ties between logits uniformly."""
    return Stream.of("guess", seeds).each(output_count).uniform(-5e-7, 5e-7).float()[:, None]
