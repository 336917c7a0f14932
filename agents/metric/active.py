"""A prototypical network with a learned policy for active learning."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tasksuite.agents.metric.protonet import ProtoNet
from tasksuite.predictions import Prediction, Valued
from tasksuite.protocol import Evidence, Learner, Query, Spec
from tasksuite.protocol.learner import Requirements
from tasksuite.wrappers.active import SELECTION_SPEC, ItemFeatures, create_selection_policy

POLICY_WIDTH = 32


class SelectionPolicy(Learner[None]):
    """A stateless policy that selects the next item to label, from a pool of any size.

    It scores each item from its `ItemFeatures`, and from their differences from the mean and the maximum of the pool.
    """

    def __init__(self) -> None:
        super().__init__(SELECTION_SPEC, None)
        input_size = 3 * len(ItemFeatures._fields)
        self.item_encoder = nn.Sequential(
            nn.Linear(input_size, POLICY_WIDTH), nn.SiLU(), nn.Linear(POLICY_WIDTH, POLICY_WIDTH), nn.SiLU()
        )
        self.score = nn.Linear(POLICY_WIDTH, 1)
        self.critic = nn.Linear(POLICY_WIDTH, 1)
        nn.init.zeros_(self.score.weight)  # The initial policy is uniform.

    def init(self, seeds: Tensor) -> None:
        return None

    def observe(self, state: None, evidence: Evidence) -> None:
        return None

    def predict(self, state: None, query: Query) -> Prediction:
        item_features = query.x  # task query pool_item feature
        relative_to_mean = item_features - item_features.mean(2, keepdim=True)
        relative_to_max = item_features - item_features.amax(2, keepdim=True)
        encodings = self.item_encoder(torch.cat([item_features, 4 * relative_to_mean, 4 * relative_to_max], -1))
        policy = create_selection_policy(4 * self.score(encodings)[..., 0], item_features)
        return Valued(policy, self.critic(encodings.mean(2))[..., 0])


class ActiveProtoNet(ProtoNet):
    """A prototypical network with a policy, trained by policy gradient, that selects the items to label.

    The reward of a selection is the accuracy that it adds, as in Bachman et al. 2017. The policy reads fixed features
    of each item instead of its embedding, as in Konyushkova et al. 2017.
    """

    requirements = ProtoNet.requirements & Requirements(
        "episodes in which it selects the labels; set family.active", condition=lambda spec: bool(spec.picks)
    )
    traits = replace(ProtoNet.traits, is_compilable=False)

    def __init__(self, spec: Spec, options: ProtoNet.Options) -> None:
        super().__init__(spec, options)
        self.policy = SelectionPolicy()

    @property
    def picker(self) -> Learner[Any]:
        """The active-learning policy, which selects the support items to label."""
        return self.policy
