"""The network that MAML adapts: an encoder and a head, evaluated on one task with that task's weights."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call

from tasksuite.agents.gradient.kernels import UnfusedKernelMode, prepare_for_adaptation
from tasksuite.agents.gradient.task_map import TaskMapper, Weights
from tasksuite.agents.networks.heads import Head, HeadContext
from tasksuite.agents.networks.norms import ItemNorm, TaskNorm, install_task_norms
from tasksuite.core.torch_compat import BatchNormBase, ConvBase
from tasksuite.nn.backbone_profile import get_profiles
from tasksuite.nn.conv_ops import EagerConvMode
from tasksuite.nn.module_state import StateEntry, isolate_state
from tasksuite.nn.parameters import find_tied_names

_MIN_WIDE_CHANNELS = 128  # From this width, `EagerConvMode` is faster than torch's convolution.
_MIN_LARGE_PARAMETERS = 2**16
_NORM_LAYERS = (BatchNormBase, TaskNorm, ItemNorm, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def _list_mutable_state(encoder: nn.Module) -> list[StateEntry]:
    """Return the entries of `encoder` that a user's backbone changes in a forward pass."""
    profiles = get_profiles(encoder)
    return [
        entry._replace(layer_name=f"{name}.{entry.layer_name}".strip("."))
        for name, layer in encoder.named_modules()
        if layer in profiles
        for entry in profiles[layer].state
    ]


class TaskNetwork(nn.Module):
    """An encoder and a head, whose batch norm layers take their statistics from one task.

    Args:
        encoder: The part of the backbone that runs at every inner step. It is modified in place.
        head: The head for the target space.
        is_transductive: Whether queries may contribute to batch statistics.

    Attributes:
        mapper: Maps a function that calls this network over a batch of tasks.
        has_task_norms: Whether any batch norm takes its statistics from the task.
        norm_parameter_names: The names of the scales and shifts of its batch, group, layer and RMS norms.
        is_large: Whether evaluation on a CPU is faster in a loop over tasks, where its layers keep their fused kernels.

    Raises:
        UsageError: If `encoder` has a layer that cannot be adapted.
    """

    def __init__(self, encoder: nn.Module, head: Head, is_transductive: bool) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head
        self._needs_unfused_kernels = prepare_for_adaptation(encoder)
        self._has_wide_convolutions = any(
            isinstance(layer, nn.Conv2d) and layer.in_channels >= _MIN_WIDE_CHANNELS for layer in encoder.modules()
        )
        self._mutable_state = _list_mutable_state(encoder)
        self._mask_names = install_task_norms(self, is_transductive)
        self._tied_names = find_tied_names(self)
        self.has_task_norms = bool(self._mask_names)
        self.norm_parameter_names = tuple(
            name
            for name, _ in self.named_parameters()
            if isinstance(self.get_submodule(name.rpartition(".")[0]), _NORM_LAYERS)
        )
        has_fused_layers = any(isinstance(layer, ConvBase | nn.RNNBase | nn.LayerNorm) for layer in self.modules())
        parameter_count = sum(parameter.numel() for parameter in self.parameters())
        self.is_large = has_fused_layers and parameter_count >= _MIN_LARGE_PARAMETERS
        # Under `vmap` and `torch.func.grad`, an assignment to `weight.data` is refused or lost.
        self.mapper = TaskMapper(uses_loop=any(entry.kind == "parameter" for entry in self._mutable_state))

    def _select_kernels(self, allows_fused_kernels: bool) -> AbstractContextManager[Any]:
        """Return the context in which the encoder runs: one that replaces unsafe or slow kernels, or a null one."""
        if allows_fused_kernels:
            return EagerConvMode() if self._has_wide_convolutions else nullcontext()
        return UnfusedKernelMode() if self._needs_unfused_kernels else nullcontext()

    def compute_features(self, x: Tensor, allows_fused_kernels: bool) -> Tensor:
        """Return the encoder's output, of shape `item feature`. Each call gets its own copy of the state it changes."""
        isolation = isolate_state(self.encoder, self._mutable_state) if self._mutable_state else nullcontext()
        with self._select_kernels(allows_fused_kernels), isolation:
            return self.encoder(x)

    def forward(self, x: Tensor, ways: Tensor | None, context_count: int) -> Any:
        features = self.compute_features(x, self.mapper.allows_fused_kernels)
        if ways is None:
            return features
        context = HeadContext(ways, x=self.head.extract_carried_inputs(x[context_count:]))
        return self.head(features[context_count:], context)

    def call_with_weights(
        self, weights: Weights, x: Tensor, statistics_mask: Tensor, ways: Tensor | None, context_count: int = 0
    ) -> Any:
        """Run the network on one task.

        Args:
            weights: The tensors that replace the parameters of the same names.
            x: The inputs, of shape `item ...`.
            statistics_mask: Shape `item`, true for the items that contribute to batch statistics.
            ways: The task's class mask, of shape `way`. With None, the head is skipped.
            context_count: The number of leading items that only supply batch statistics, and get no prediction.

        Returns:
            The prediction for the remaining items, or the features of all items if `ways` is None.
        """
        masks = dict.fromkeys(self._mask_names, statistics_mask)
        tied_weights = {alias: weights[name] for alias, name in self._tied_names.items() if name in weights}
        return functional_call(self, {**weights, **tied_weights, **masks}, (x, ways, context_count), tie_weights=False)
