"""Prepares a user's module for a probe."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tasksuite.core.torch_compat import BatchNormBase
from tasksuite.nn.batch_statistics import uses_task_statistics
from tasksuite.nn.global_generators import fork_generators
from tasksuite.nn.module_copy import copy_module
from tasksuite.nn.module_state import perturb_constant_parameters


def create_probe_copy[Module: nn.Module](module: Module) -> Module:
    """Return a CPU copy in which no zero parameter hides a branch, and every batch norm has running statistics."""
    clone = copy_module(module).cpu()
    perturb_constant_parameters(clone)
    for layer in clone.modules():
        if isinstance(layer, BatchNormBase) and layer.running_mean is None and not uses_task_statistics(layer):
            layer.running_mean = torch.zeros(layer.num_features)
            layer.running_var = torch.ones(layer.num_features)
    return clone


def _get_structure(network: nn.Module) -> Mapping[str, Any]:
    """Return the shape of each state-dict entry, or None for a lazy tensor that is not initialised yet."""
    return {name: None if is_lazy(value) else value.shape for name, value in network.state_dict(keep_vars=True).items()}


def materialize_weights(network: nn.Module, x: Tensor) -> None:
    """Call `network` once if its first call creates weights, as lazy modules do. That draws from the generator."""
    clone = copy_module(network).eval()
    with suppress(Exception):  # The probe repeats the call, and describes the failure.
        with fork_generators(0):
            clone(x.clone())
            structure = _get_structure(clone)
            if structure == _get_structure(network):
                return
            clone(torch.cat([x, x[:1]]))
        if structure == _get_structure(clone):
            network.eval()(x.clone())
