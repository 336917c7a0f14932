"""Reptile: first-order meta-learning that moves the initial weights towards the adapted ones."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tasksuite.agents.gradient.maml import MAML
from tasksuite.agents.gradient.maml_options import MAMLOptions
from tasksuite.core.errors import UsageError
from tasksuite.options import Natural
from tasksuite.protocol import Evidence, Key, PackedRounds, Spec, concatenate_items
from tasksuite.protocol.learner import Requirements


class Reptile(MAML):
    """Trains on a task for a few steps, and moves the initial weights towards the result (Nichol et al. 2018).

    In training, a task's support and queries are one set of examples. The logged loss is half the squared distance
    between the initial and the adapted weights. Departures: the inner steps are full-batch gradient descent; the
    difference of the weights goes through the outer optimizer as a gradient; and the head and batch norm are as in
    `maml`.
    """

    @dataclass(frozen=True)
    class Options(MAMLOptions):
        inner_steps: Natural = 5
        first_order: bool = True

    requirements = Requirements("labelled examples", feedback="labels") & MAML.requirements
    pads = True

    def __init__(self, spec: Spec, options: Options) -> None:
        if options.inner_steps < 2:
            raise UsageError(
                "reptile needs at least 2 inner steps, because 1 is joint training on all tasks; got "
                f"learner.inner_steps={options.inner_steps}."
            )
        if not options.first_order or options.inner_loss == "learned":
            raise UsageError(
                "reptile takes no derivative of its inner steps, so it needs learner.first_order=true and "
                f"learner.inner_loss=likelihood; got {options.first_order} and {options.inner_loss}."
            )
        super().__init__(spec, options)

    def training_loss(self, seeds: Tensor, rounds: PackedRounds, key: Key) -> Tensor:
        examples = Evidence.labelled(rounds.query.x, key.y, rounds.query.mask, rounds.query.ways)
        if len(rounds.evidence_lengths) == 1:  # With several rounds, the evidence only repeats the earlier queries.
            examples = concatenate_items([rounds.evidence, examples])
        adapted_weights = self.observe(self.init(seeds), examples).weights
        squared_distances = [
            (weight - adapted_weights[name].detach()).square().flatten(1).sum(1)
            for name, weight in self.get_initial_weights().items()
        ]
        return torch.stack(squared_distances).sum(0) / 2
