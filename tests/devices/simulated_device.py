"""A simulated GPU. Each tensor on torch's `meta` device keeps its values in a shadow storage on the CPU.

Like CUDA, it rejects an operation that mixes devices. It also counts each source line that would synchronize.
"""

import traceback
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from tasksuite.core.torch_compat import TorchDispatchMode, is_zero_tensor, tree_leaves, tree_map_only

aten = torch.ops.aten

DEVICE = torch.device("meta")
CPU = torch.device("cpu")
COPY_OPERATORS = {aten.copy_, aten._to_copy}
INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
SYNCHRONIZING_OPERATORS = {
    aten._linalg_check_errors,
    aten._local_scalar_dense,
    aten._unique2,
    aten.bincount,
    aten.equal,
    aten.masked_select,
    aten.nonzero,
}
SHADOW_STORAGES = weakref.WeakKeyDictionary()  # Global, because a pool's device copy outlives one simulation.


def _create_view(storage, template, device):
    tensor = torch.empty(0, dtype=template.dtype, device=device)
    return tensor.set_(storage, template.storage_offset(), template.shape, template.stride())


def _get_shadow(device_tensor):
    """Return the CPU tensor that holds the values of `device_tensor`."""
    storage = device_tensor.untyped_storage()
    if storage not in SHADOW_STORAGES:
        SHADOW_STORAGES[storage] = torch.zeros(storage.nbytes(), dtype=torch.uint8).untyped_storage()
    return _create_view(SHADOW_STORAGES[storage], device_tensor, CPU)


def _create_device_tensor(shadow):
    """Return a new device tensor whose values are held by `shadow`."""
    storage = torch.empty(shadow.untyped_storage().nbytes(), dtype=torch.uint8, device=DEVICE).untyped_storage()
    SHADOW_STORAGES[storage] = shadow.untyped_storage()
    return _create_view(storage, shadow, DEVICE)


class SimulatedDeviceMode(TorchDispatchMode):
    """Runs each operation on the shadows of its device tensors."""

    def __init__(self):
        super().__init__()
        self.sync_counts = Counter()

    def _record_sync(self):
        project_frames = [frame for frame in traceback.extract_stack() if "site-packages" not in frame.filename]
        caller = next(frame for frame in reversed(project_frames) if frame.filename != __file__)
        self.sync_counts[f"{caller.filename}:{caller.lineno}"] += 1

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        operator = func.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        device_tensors = [tensor for tensor in tensors if tensor.is_meta]
        output_device = kwargs.get("device")
        if not device_tensors and output_device != DEVICE:
            return func(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags or any(map(is_zero_tensor, tensors)):
            return func(*args, **kwargs)

        mixes_devices = bool(device_tensors) and any(tensor.is_cpu and tensor.ndim for tensor in tensors)
        indices = [index for index in args[1] if index is not None] if operator in INDEXING_OPERATORS else []
        if mixes_devices and operator not in COPY_OPERATORS and not (indices and args[0].is_meta):
            raise RuntimeError(f"{func} received tensors on two devices.")
        has_cpu_output = output_device == CPU or (operator is aten.copy_ and args[0].is_cpu)
        is_download = operator in COPY_OPERATORS and has_cpu_output
        is_blocking_upload = operator is aten._to_copy and not device_tensors and not kwargs.get("non_blocking")
        has_mask_index = any(index.dtype == torch.bool for index in indices)
        if operator in SYNCHRONIZING_OPERATORS or is_download or is_blocking_upload or mixes_devices or has_mask_index:
            self._record_sync()

        if output_device:
            kwargs["device"] = CPU
        shadows = {id(tensor): _get_shadow(tensor) for tensor in device_tensors}
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: shadows.get(id(tensor), tensor), (args, kwargs))
        result = func(*args, **kwargs)
        if has_cpu_output:
            return result
        originals = {id(shadows[id(tensor)]): tensor for tensor in device_tensors}

        def move_to_device(output):
            return originals[id(output)] if id(output) in originals else _create_device_tensor(output)

        return tree_map_only(torch.Tensor, move_to_device, result)


class _LiteralMode(TorchFunctionMode):
    """Creates tensors from Python literals on the CPU first, since torch drops their values on the `meta` device."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor and args[0].is_meta:
            return torch.tensor(args[1], **{"dtype": args[0].dtype} | kwargs).to(DEVICE)
        is_literal = func in (torch.tensor, torch.as_tensor) and not isinstance(args[0], torch.Tensor)
        if is_literal and kwargs.get("device") == DEVICE:
            return func(*args, **kwargs | {"device": CPU}).to(DEVICE)
        if func is torch.Tensor.tolist and args[0].is_meta:
            return args[0].cpu().tolist()
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            tensor, key, *assigned_values = args
            indices = key if isinstance(key, tuple) else (key,)
            indices = tuple(torch.tensor(index) if isinstance(index, list) else index for index in indices)
            if assigned_values and not isinstance(assigned_values[0], torch.Tensor):
                assigned_values = [torch.full((), assigned_values[0], dtype=tensor.dtype, device=DEVICE)]
            return func(tensor, indices, *assigned_values)
        return func(*args, **kwargs)


@contextmanager
def simulate_device():
    """Make `DEVICE` behave as a GPU, and yield a counter of synchronizations by source line."""
    with patch("torch.autocast", lambda *args, **kwargs: nullcontext()), _LiteralMode(), SimulatedDeviceMode() as mode:
        yield mode.sync_counts
