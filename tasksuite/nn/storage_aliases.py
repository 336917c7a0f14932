"""Detects that a tensor's storage was rebound, as `weight.data = ...` and cuDNN's `flatten_parameters` do."""

from collections.abc import Sequence

from torch import Tensor


class StorageAliases:
    """Detached aliases of some tensors, which follow each tensor when its storage is rebound.

    Attributes:
        aliases: A contiguous alias of each tensor, as of the last call of `refresh`.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = list(tensors)
        self._bind_aliases()

    def _bind_aliases(self) -> None:
        for tensor in self._tensors:
            tensor.data = tensor.data.contiguous()
        self.aliases = [tensor.detach() for tensor in self._tensors]
        # The aliases keep these addresses allocated, so a new storage cannot reuse one.
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def refresh(self) -> bool:
        """Rebuild the aliases if any tensor has moved, and return whether one had."""
        is_rebound = list(map(Tensor.data_ptr, self._tensors)) != self._addresses
        if is_rebound:
            self._bind_aliases()
        return is_rebound
