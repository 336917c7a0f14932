"""Scales a probe's optional work to the cost of the network. It counts tensor elements, so every machine agrees."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_ELEMENT_BUDGET = 2**25  # for each optional check: about 16 items of conv4 at 84 x 84


class WorkBudget(TorchFunctionMode):
    """Measures the cost of a forward pass as the number of tensor elements that its operations return."""

    def __init__(self) -> None:
        super().__init__()
        self._element_count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self._element_count += result.numel()
        return result

    def get_repeat_count(self, minimum: int, maximum: int) -> int:
        """Return how often the measured forward pass fits in `_ELEMENT_BUDGET`, clamped to `minimum` and `maximum`."""
        return max(minimum, min(maximum, _ELEMENT_BUDGET // max(self._element_count, 1)))
