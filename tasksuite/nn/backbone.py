"""Identifies the backbones within a learner, for warm starts, activation checkpointing and reports.

A backbone is tagged rather than wrapped, because a wrapper module would change its state-dict keys and hide its
attributes from the user's code.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import nn


class Backbone(NamedTuple):
    """A network that maps a learner's inputs to features.

    Attributes:
        name: The name that reports show, such as "conv4".
        network: The submodule of the learner.
    """

    name: str
    network: nn.Module


@dataclass(frozen=True)
class _BackboneTag:
    name: str


def register_backbone(network: nn.Module, name: str) -> None:
    """Declare `network` a backbone called `name`. Its copies are backbones too, and its state dict is unchanged."""
    object.__setattr__(network, "_backbone_tag", _BackboneTag(name))  # TorchScript modules refuse new attributes.


def find_backbones(module: nn.Module) -> list[Backbone]:
    """Return the registered backbones within `module`, in the order of `module.modules()`."""
    backbones = []
    for layer in module.modules():
        tag = vars(layer).get("_backbone_tag")  # `getattr` would also match a wrapper that forwards attributes.
        if isinstance(tag, _BackboneTag):
            backbones.append(Backbone(tag.name, layer))
    return backbones
