"""MAML++: MAML with per-step learning rates and normalization parameters, and an annealed multi-step loss."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from tasksuite.agents.gradient.maml import MAML
from tasksuite.agents.gradient.maml_options import MAMLOptions
from tasksuite.agents.gradient.task_map import Weights
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.options import Count, PositiveFraction
from tasksuite.predictions import compute_weighted_nll
from tasksuite.protocol import Key, PackedRounds, Spec
from tasksuite.protocol.learner import Requirements

_MIN_EARLY_WEIGHT = 0.03  # Relative to the initial weight, as in the authors' code.


class MAMLPlusPlus(MAML):
    """MAML with the modifications of "How to train your MAML" (Antoniou et al. 2019).

    It learns a signed learning rate for each parameter tensor and inner step. Each step has its own meta-learned scale
    and shift in every normalization layer, which the inner loop does not adapt. The outer loss is a weighted mean of
    the query losses after every step, annealed from equal weights towards the last step.

    It shares the departures of `maml`. Further departures:

    - Batch norm keeps no per-step running statistics. Group, layer and RMS norms also get per-step parameters.
    - There is no derivative-order annealing, which the authors' 20-way Omniglot configuration also disables.
    - Earlier steps keep 3% of their weight after the annealing, whereas the authors' code then drops them.
    - Rates are learned as multipliers of `inner_lr` and `head_lr`. Steps past `inner_steps` repeat the last one's.
    - The recipes are those of `maml` with a cosine schedule, so they take 2 or 3 inner steps instead of 5.
    """

    @dataclass(frozen=True)
    class Options(MAMLOptions):
        inner_steps: Count = 2
        anneal_fraction: PositiveFraction = 0.1
        """The fraction of `train.steps` over which the outer loss moves from equal weights on all inner steps to the
        last step."""

    options: Options
    early_weight: Tensor
    requirements = Requirements("labelled examples", feedback="labels") & MAML.requirements
    pads = True

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        steps = range(options.inner_steps)
        self._rate_indices = {name: index for index, name in enumerate(self.get_adapted_shapes())}
        self._norm_indices = {name: index for index, name in enumerate(self.get_norm_parameters())}
        norm_sizes = [value.numel() for value in self.get_norm_parameters().values()]
        # All are vectors, because the optimizer decays and orthogonalizes matrices.
        self.rate_multipliers = nn.ParameterList(torch.ones(len(self._rate_indices)) for _ in steps)
        self.norm_offsets = nn.ModuleList(nn.ParameterList(map(torch.zeros, norm_sizes)) for _ in steps)
        self.register_buffer("early_weight", torch.tensor(1 / options.inner_steps), persistent=False)

    def should_adapt(self, name: str) -> bool:
        return name not in self.get_norm_parameters()

    def get_learning_rate(self, name: str, step: int) -> Tensor:
        multipliers = self.rate_multipliers[min(step, self.options.inner_steps - 1)]
        return super().get_learning_rate(name, step) * multipliers[self._rate_indices[name]]

    def get_step_parameters(self, step: int) -> Weights:
        offsets = cast(nn.ParameterList, self.norm_offsets[min(step, self.options.inner_steps - 1)])
        parameters = self.get_norm_parameters()
        return {name: value + offsets[self._norm_indices[name]].view_as(value) for name, value in parameters.items()}

    def set_training_progress(self, progress: float) -> None:
        """Set the outer loss's weight on each step before the last, given the completed fraction of training."""
        relative_weight = max(1 - progress / self.options.anneal_fraction, _MIN_EARLY_WEIGHT)
        self.early_weight.fill_(relative_weight / self.options.inner_steps)

    def training_loss(self, seeds: Tensor, rounds: PackedRounds, key: Key) -> Tensor:
        mask = rounds.query.mask
        predictions = self.unroll_each_step(seeds, rounds)
        *early_losses, last_loss = (
            compute_weighted_nll(prediction, key.y, key.reward, mask) for prediction in predictions
        )
        last_weight = 1 - len(early_losses) * self.early_weight
        return (self.early_weight * sum(early_losses) + last_weight * last_loss) / mask.sum(1).clamp(min=1)

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        if not usage.is_training or self.options.inner_steps == 1:
            yield Unused("anneal_fraction", reason="it applies only to training with 2 or more inner steps")
