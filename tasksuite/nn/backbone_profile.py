"""The results of probing a user's backbone, which are stored with that backbone."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tasksuite.nn.module_state import StateEntry

_PROFILE = "backbone_profile"


@dataclass
class BackboneProfile:
    """What test calls revealed about a user's backbone: its errors, the state it changes, and whether it mixes items.

    `probe_backbone` fills it in. Each string describes a layer, for an error message.
    """

    sample: Tensor  # 2 prepared items
    evaluation_error: str | None = None  # prevents any use
    training_error: str | None = None
    mixing_layer: str | None = None  # in evaluation mode, other than standard batch norm
    training_mixing_layer: str | None = None
    uses_batch_statistics: bool = False  # Whether a standard batch norm has no running statistics.
    state: tuple[StateEntry, ...] = ()  # all that a call changes
    accumulated_state: tuple[StateEntry, ...] = ()  # buffers that training updates, such as moving averages
    is_traceable: bool = True  # False if training has side effects that a traced graph would drop.
    suits_channels_last: bool = False
    # A learner that adapts the backbone within each task sets these.
    is_adapted: bool = False
    needs_second_derivative: bool = False
    kernels: Callable[[], AbstractContextManager[Any]] = nullcontext

    @property
    def is_mixing(self) -> bool:
        """Whether one item's features depend on the rest of its batch, so that the learner must be transductive."""
        if self.mixing_layer:
            return True
        return bool(self.training_mixing_layer) if self.is_adapted else self.uses_batch_statistics


def get_profiles(module: nn.Module) -> dict[nn.Module, BackboneProfile]:
    """Return each probed backbone within `module`, with its profile."""
    return {layer: vars(layer)[_PROFILE] for layer in module.modules() if _PROFILE in vars(layer)}


def attach_profile(backbone: nn.Module, profile: BackboneProfile) -> None:
    """Store `profile` on `backbone`, outside its state dict."""
    vars(backbone)[_PROFILE] = profile
