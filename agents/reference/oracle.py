"""The privileged policy that gives the performance ceiling of a family with rewards."""

from collections.abc import Callable

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from tasksuite.predictions import Categorical, Normal, Prediction
from tasksuite.protocol import EXPERT, Evidence, Learner, Query
from tasksuite.protocol.learner import Requirements

# Returns the expert's next action in each rollout, `task item ...`. It is None until `confide` supplies it.
ExpertPolicy = Callable[[], Tensor] | None


class Oracle(Learner[ExpertPolicy]):
    """Follows the family's expert policy, which knows the task. It is a ceiling, and not a competing method."""

    requirements = Requirements("an expert policy", condition=lambda spec: spec.secret == EXPERT)
    privileged = True

    def init(self, seeds: Tensor) -> ExpertPolicy:
        return None

    def confide(self, state: ExpertPolicy, secret: ExpertPolicy) -> ExpertPolicy:
        """Store the episode's privileged information, which is the expert policy, as the state."""
        return secret

    def observe(self, state: ExpertPolicy, evidence: Evidence) -> ExpertPolicy:
        return state

    def predict(self, state: ExpertPolicy, query: Query) -> Prediction:
        assert state is not None, "confide must be called before predict."
        actions = state().to(query.x.device)
        if actions.is_floating_point():
            return Normal(actions, torch.full_like(actions, 1e-9))
        space = self.spec.targets
        action_count = int(space.n) if isinstance(space, Discrete) else query.ways.shape[1]
        return Categorical.from_labels(actions, action_count)
