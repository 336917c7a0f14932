"""BOIL: body-only update in the inner loop."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from gymnasium.spaces import Box

from tasksuite.agents.gradient.maml import MAML
from tasksuite.agents.gradient.maml_options import MAMLOptions
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.protocol.learner import Requirements
from tasksuite.spaces import NO_INPUT, Choice

_LABELLED_INPUTS = Requirements(
    "inputs with class labels or numeric targets",
    feedback="labels",
    targets=Choice | Box,
    condition=lambda spec: spec.inputs != NO_INPUT,
)


class BOIL(MAML):
    """MAML whose inner loop adapts only the backbone, under a meta-learned head (Oh et al. 2021).

    The head has `max_ways` outputs, and training on fewer ways leaves the other outputs untrained. It shares the
    departures of `maml` other than the zero head. Further departures: it also runs on regression; `resnet12` keeps its
    last skip connection; and the recipes' backbones, inner steps and learning rates are not the paper's.
    """

    @dataclass(frozen=True)
    class Options(MAMLOptions):
        head: Literal["auto", "zero", "learned"] = "learned"

    requirements = _LABELLED_INPUTS & MAML.requirements
    pads = True

    def should_adapt(self, name: str) -> bool:
        return name.startswith("encoder.")

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        if not any(name.startswith("head.") for name in self.get_adapted_shapes()):
            yield Unused("head_lr", reason="the inner loop does not adapt the head")
