"""Meta-SGD: MAML with a learned learning rate for every weight."""

import torch
from torch import Tensor, nn

from tasksuite.agents.gradient.maml import MAML
from tasksuite.agents.gradient.maml_options import MAMLOptions
from tasksuite.core.errors import UsageError
from tasksuite.protocol import Spec


class MetaSGD(MAML):
    """MAML that also learns an inner learning rate, of either sign, for every weight (Li et al. 2017).

    The rates start at `inner_lr` and `head_lr`. It shares the departures of `maml`, and all the ways of a zero head
    share their rates.
    """

    pads = True

    def __init__(self, spec: Spec, options: MAMLOptions) -> None:
        if options.inner_steps == 0:
            raise UsageError(
                "With learner.inner_steps=0, meta-sgd has no step whose size to learn. Set it to 1 or more."
            )
        super().__init__(spec, options)
        self._shapes = self.get_adapted_shapes()
        self._indices = {name: index for index, name in enumerate(self._shapes)}
        # These multiply the default rates, so that the outer optimizer changes each rate in proportion to its size.
        self.gains = nn.ParameterList(torch.ones(shape.numel()) for shape in self._shapes.values())

    def get_learning_rate(self, name: str, step: int) -> Tensor:
        multipliers = self.gains[self._indices[name]].view(self._shapes[name])
        return super().get_learning_rate(name, step) * multipliers
