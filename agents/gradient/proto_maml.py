"""Proto-MAML: MAML whose head is initialised from class prototypes."""

import torch

from tasksuite.agents.gradient.inner_batches import EvidenceBuffer
from tasksuite.agents.gradient.maml import MAML, MAMLState
from tasksuite.agents.gradient.maml_options import MAMLOptions
from tasksuite.agents.gradient.task_map import Weights
from tasksuite.core.errors import UsageError
from tasksuite.protocol import Evidence, Spec, concatenate_items
from tasksuite.protocol.learner import Requirements
from tasksuite.spaces import Choice

_PERMUTED_LABELS = Requirements(
    "class labels that are permuted in each episode", "labels", condition=lambda spec: spec.targets == Choice()
)


class ProtoMAML(MAML):
    """MAML whose head starts each task as the classifier of a prototypical network (Triantafillou et al. 2020).

    The meta-gradient passes through that initialisation. When more evidence arrives, it restarts from all of it. Batch
    norm is as in `maml`.
    """

    requirements = _PERMUTED_LABELS & MAML.requirements
    pads = True

    def __init__(self, spec: Spec, options: MAMLOptions) -> None:
        if options.head != "auto":
            raise UsageError(
                f"proto-maml computes its head from the prototypes. Leave out learner.head={options.head}."
            )
        super().__init__(spec, options)

    def initialize_task_weights(self, batch: Evidence) -> Weights:
        membership = batch.one_hot().mT  # way item
        features = self.network.call_with_weights({}, batch.x, batch.mask, ways=None)
        prototypes = membership @ features / membership.sum(1, keepdim=True).clamp(min=1)
        squared_norms = prototypes.square().sum(1)
        # The logit of a class without examples is the mean logit of the other classes, minus 1.
        has_examples = membership.sum(1) > 0
        class_count = has_examples.sum().clamp(min=1)
        prototypes = torch.where(has_examples[:, None], prototypes, prototypes.sum(0) / class_count)
        squared_norms = torch.where(has_examples, squared_norms, squared_norms.sum() / class_count + 1)
        return {"head.out.weight": 2 * prototypes, "head.out.bias": -squared_norms}

    def observe(self, state: MAMLState, evidence: Evidence) -> MAMLState:
        support = concatenate_items([*state.buffer.pending, evidence])
        restarted_state = state._replace(weights={}, context=(), buffer=EvidenceBuffer(pending=(support,)))
        return super().observe(restarted_state, support)
