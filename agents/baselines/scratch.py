"""Training on each task from random weights."""

from dataclasses import dataclass

from tasksuite.agents.gradient.maml import MAML
from tasksuite.agents.gradient.maml_options import MAMLOptions
from tasksuite.agents.gradient.task_map import Weights
from tasksuite.core.errors import UsageError
from tasksuite.options import Natural, Positive
from tasksuite.protocol import Spec


class Scratch(MAML):
    """Runs gradient descent on each task's support from random weights, with no meta-training."""

    @dataclass(frozen=True)
    class Options(MAMLOptions):
        inner_steps: Natural = 30
        inner_lr: Positive = 0.02
        inner_clip: Positive | None = 10.0
        first_order: bool = True

    pads = True
    _adapted_names: list[str] | None = None  # They are recorded before every parameter is frozen.

    def __init__(self, spec: Spec, options: Options) -> None:
        if options.inner_loss == "learned":
            raise UsageError("scratch has no training in which to learn a loss. Leave out learner.inner_loss=learned.")
        super().__init__(spec, options)
        self._adapted_names = list(self.get_initial_weights())
        self.requires_grad_(False)

    def get_initial_weights(self) -> Weights:
        if self._adapted_names is None:
            return super().get_initial_weights()
        return {name: self.network.get_parameter(name) for name in self._adapted_names}
