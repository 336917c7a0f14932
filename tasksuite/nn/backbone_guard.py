"""Repairs around the forward pass of a user's backbone. They change neither its class nor its state-dict keys."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tasksuite.nn.backbone_outputs import get_elements
from tasksuite.nn.module_state import StateEntry, isolate_state

_FUNCTIONAL_DROPOUTS = (
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.alpha_dropout,
    functional.feature_alpha_dropout,
)
_NATIVE_DROPOUTS = (torch.dropout, torch.feature_dropout, torch.alpha_dropout)
_ATTENTION_DROPOUT_INDEX = 4  # of `dropout_p` in `scaled_dot_product_attention`


class EvaluationDropout(TorchFunctionMode):
    """Disables functional dropout while `module` is in evaluation mode.

    Attributes:
        intervened: Whether any call would have applied dropout in evaluation mode.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module
        self.intervened = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._module.training:
            return func(*args, **kwargs)
        if func in _FUNCTIONAL_DROPOUTS:
            call = signature(func).bind(*args, **kwargs)
            self.intervened |= bool(call.arguments["training"] and call.arguments["p"])
            return call.arguments["input"]
        if func in _NATIVE_DROPOUTS and args:
            self.intervened |= bool(kwargs.get("train", args[-1]))
            return args[0]
        if func is functional.scaled_dot_product_attention:
            if len(args) > _ATTENTION_DROPOUT_INDEX:
                self.intervened |= bool(args[_ATTENTION_DROPOUT_INDEX])
                args = (*args[:_ATTENTION_DROPOUT_INDEX], 0.0, *args[_ATTENTION_DROPOUT_INDEX + 1 :])
            else:
                self.intervened |= bool(kwargs.get("dropout_p"))
                kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)


@dataclass
class Repairs:
    """The workarounds that wrap a user's backbone's `forward`, such as copying inputs or disabling stray dropout.

    By default none is enabled.
    """

    copies_inputs: bool = False
    disables_dropout: bool = False  # in evaluation mode
    pads_small_batches: bool = False  # Whether a batch of fewer than 2 items is padded to 2.
    evaluation_key: int | str | None = None  # of the features in a tuple or dict output
    training_key: int | str | None = None
    evaluation_state: tuple[StateEntry, ...] = ()  # restored after each call
    training_state: tuple[StateEntry, ...] = ()


def _call_repaired(network: nn.Module, forward: Callable[..., Any], repairs: Repairs, x: Tensor, **named: Any) -> Any:
    """Call a user's backbone with the workarounds that `repairs` enables.

    They pad a batch of under 2 items, copy the inputs, restore modified state, disable dropout in evaluation mode, and
    select the features from a structured output.
    """
    item_count = len(x)
    is_padded = repairs.pads_small_batches and item_count < 2
    if is_padded:
        x = torch.cat([x, x]) if item_count else x.new_zeros(2, *x.shape[1:])
    elif repairs.copies_inputs:
        x = x.clone()
    entries = repairs.training_state if network.training else repairs.evaluation_state
    with isolate_state(network, entries), EvaluationDropout(network) if repairs.disables_dropout else nullcontext():
        output = forward(x, **named)
    key = repairs.training_key if network.training else repairs.evaluation_key
    if key is not None and not isinstance(output, Tensor):
        output = get_elements(output)[key]
    return output[:item_count] if is_padded else output


def install_repairs(network: nn.Module, repairs: Repairs) -> None:
    """Wrap `network.forward` in the workarounds that `repairs` enables, including later changes to that object."""
    vars(network)["forward"] = partial(_call_repaired, network, network.forward, repairs)
