"""ANIL: almost no inner loop."""

from torch import Tensor, nn

from tasksuite.agents.gradient.maml import MAML
from tasksuite.agents.gradient.maml_options import MAMLOptions
from tasksuite.core.errors import UsageError
from tasksuite.grids import Grids
from tasksuite.protocol import Spec


class ANIL(MAML):
    """MAML whose inner loop adapts only the head (Raghu et al. 2020).

    It shares the departures of `maml` except one: with labels, each item is embedded once, outside the inner loop, so
    batch norm behaves as in `protonet`.
    """

    pads = True

    def __init__(self, spec: Spec, options: MAMLOptions) -> None:
        super().__init__(spec, options)
        if options.transductive and not self.transductive:
            raise UsageError(
                "anil embeds each item by itself, so learner.transductive=true has an effect only if its backbone "
                "mixes batch items. Leave it out."
            )

    def should_adapt(self, name: str) -> bool:
        return name.startswith("head.")

    def select_inner_encoder(self, encoder: nn.Module) -> nn.Module:
        # The baseline for rewards reads the raw inputs, and so does the head that predicts a change to a grid.
        needs_raw_inputs = self.spec.feedback == "rewards" or isinstance(self.spec.targets, Grids)
        self.encoder = nn.Identity() if needs_raw_inputs else encoder
        return encoder if needs_raw_inputs else nn.Identity()

    def embed(self, x: Tensor) -> Tensor:
        return self.encoder(x)
