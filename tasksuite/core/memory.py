"""Measurement and extrapolation of the memory that a computation's tensors need."""

import math
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import psutil
from torch import Tensor, UntypedStorage

from tasksuite.core.errors import UsageError
from tasksuite.core.torch_compat import TorchDispatchMode, is_zero_tensor, tree_leaves

GIB = 2**30
_TRIAL_GROWTH_BYTES = 2**26  # Trials stop once doubling the size adds this much, which is enough to extrapolate from.


class _LimitExceededError(Exception):
    """Stops a measurement. MAML would mistake a `RuntimeError` for a network that `vmap` cannot run."""


def _collect_storages(tree: Any) -> set[UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return {tensor.untyped_storage() for tensor in tensors if not is_zero_tensor(tensor)}


class _AllocationTracker(TorchDispatchMode):
    def __init__(self, max_bytes: float) -> None:
        super().__init__()
        self.max_bytes = max_bytes
        self.live_bytes = 0
        self.peak_bytes = 0

    def _release(self, byte_count: int) -> None:
        self.live_bytes -= byte_count

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for storage in _collect_storages(result) - _collect_storages((args, kwargs)):
            self.live_bytes += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        if self.peak_bytes > self.max_bytes:
            raise _LimitExceededError
        return result


def measure_peak_bytes(computation: Callable[[], object], max_bytes: float = math.inf) -> int:
    """Run `computation`, and count the bytes of the tensors that it creates. The count is deterministic.

    Args:
        computation: The function to run.
        max_bytes: The computation is stopped as soon as its tensors exceed this.

    Returns:
        The largest number of bytes that were live at once.
    """
    with _AllocationTracker(max_bytes) as tracker, suppress(_LimitExceededError):
        computation()
    return tracker.peak_bytes


def estimate_peak_bytes(computation: Callable[[int], object], size: int, max_bytes: float = math.inf) -> float:
    """Estimate the peak memory of `computation(size)` from trials at sizes 1, 2, 4 and so on.

    The estimate is exact for memory that is at most quadratic in the size.

    Args:
        computation: Runs the computation at a given size.
        size: The size for which to estimate.
        max_bytes: A trial is stopped as soon as its tensors exceed this.

    Returns:
        The estimated bytes. If a trial was stopped, a lower bound that exceeds `max_bytes`.
    """
    trial_sizes: list[int] = []
    peaks: list[int] = []
    while len(peaks) < 2 or peaks[-1] - peaks[-2] < _TRIAL_GROWTH_BYTES:
        trial_sizes.append(min(size, 2 ** len(peaks)))
        peaks.append(measure_peak_bytes(partial(computation, trial_sizes[-1]), max_bytes))
        if trial_sizes[-1] == size or peaks[-1] > max_bytes:
            return peaks[-1]
    linear_estimate = np.polynomial.Polynomial.fit(trial_sizes[-2:], peaks[-2:], 1)(size)
    if len(peaks) == 2:
        return float(linear_estimate)
    quadratic_estimate = np.polynomial.Polynomial.fit(trial_sizes[-3:], peaks[-3:], 2)(size)
    return float(max(linear_estimate, quadratic_estimate))


def get_memory_limit() -> float:
    """Return the bytes that one computation may use: `$TASKSUITE_MEMORY` GiB, or else 80% of physical memory.

    Raises:
        UsageError: If the variable is not a number.
    """
    setting = os.environ.get("TASKSUITE_MEMORY")
    if not setting:
        return 0.8 * psutil.virtual_memory().total
    try:
        return float(setting) * GIB
    except ValueError:
        raise UsageError(f"TASKSUITE_MEMORY must be a number of GiB, such as 16; got {setting!r}.") from None
