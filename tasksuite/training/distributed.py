"""Data-parallel training in the processes that `torchrun` starts. In a single process, each function is a no-op."""

import atexit
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tasksuite.nn.batch_statistics import share_batch_statistics


def get_world_size() -> int:
    """Return the number of processes in the run."""
    return int(os.environ.get("WORLD_SIZE", "1")) if distributed.is_torchelastic_launched() else 1


def get_rank() -> int:
    """Return the index of this process in the run."""
    return int(os.environ["RANK"]) if get_world_size() > 1 else 0


def join_process_group(device: torch.device) -> torch.device:
    """Initialize the process group, and return this process's device: on CUDA, the GPU of its local rank."""
    if get_world_size() == 1:
        return device
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(distributed.destroy_process_group)
    return device


def get_local_slice(length: int) -> slice:
    """Return this process's part of a sequence of `length` elements. Parts differ by at most 1, and may be empty."""
    rank = get_rank()
    world_size = get_world_size()
    return slice(length * rank // world_size, length * (rank + 1) // world_size)


def broadcast_value[Value](value: Value) -> Value:
    """Return the `value` that rank 0 passes. Every process must call it."""
    values = [value]
    if get_world_size() > 1:
        distributed.broadcast_object_list(values)
    return values[0]


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return sum_over_ranks(gradients[0])


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """Return the differentiable sum of `tensor` over all processes. Every process must call it."""
    return _AllReduceSum.apply(tensor) if get_world_size() > 1 else tensor


class _SyncBatchNormMode(TorchFunctionMode):
    """Makes batch norm compute its statistics over the items of all processes. `nn.SyncBatchNorm` needs a GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.batch_norm or not kwargs["training"]:
            return func(*args, **kwargs or {})
        inputs, running_mean, running_variance = args
        x = inputs.movedim(1, -1).to(torch.promote_types(inputs.dtype, torch.float32))
        reduced_axes = list(range(x.ndim - 1))
        # One all-reduce carries each channel's sum and, as the last element, the number of values per channel.
        totals = sum_over_ranks(functional.pad(x.sum(reduced_axes), (0, 1), value=x[..., 0].numel()))
        value_count = totals[-1].detach()
        mean = totals[:-1] / value_count
        x = x - mean
        variance = sum_over_ranks(x.square().sum(reduced_axes)) / value_count
        if running_mean is not None:
            running_mean.lerp_(mean.detach(), kwargs["momentum"])
            running_variance.lerp_(variance.detach() * value_count / (value_count - 1), kwargs["momentum"])
        x = x * (variance + kwargs["eps"]).rsqrt()
        if kwargs["weight"] is not None:
            x = x * kwargs["weight"]
        if kwargs["bias"] is not None:
            x = x + kwargs["bias"]
        return x.movedim(-1, 1).to(inputs.dtype)


def embed_across_ranks(embed: Callable[[Tensor], Tensor], items: Tensor) -> Tensor:
    """Compute `embed(items)`, with each process embedding its own slice of `items` under synchronized batch norm."""
    if len(items) < get_world_size():
        return embed(items)
    local_slice = get_local_slice(len(items))
    with share_batch_statistics(), _SyncBatchNormMode():
        features = embed(items[local_slice])
    item_padding = (local_slice.start, len(items) - local_slice.stop)
    return sum_over_ranks(functional.pad(features, (0, 0) * (features.ndim - 1) + item_padding))
