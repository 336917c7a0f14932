"""Gamma sampling from a `Stream`. PyTorch's sampler cannot take a separate seed for each task."""

import math

import torch
from torch import Tensor

from tasksuite.core.rng import Stream


def sample_gamma(concentration: Tensor, stream: Stream) -> Tensor:
    """Sample from Gamma(`concentration`, 1) by the rejection method of Marsaglia and Tsang 2000.

    Args:
        concentration: The shape parameter, at least 1. It broadcasts to the shape of `stream.keys`.
        stream: One key per sample.

    Returns:
        Float32 samples, in the shape of `stream.keys`.
    """
    # `d`, `z` and `v` are the paper's d, x and v.
    d = concentration.float().expand(stream.keys.shape) - 1 / 3
    z = math.sqrt(2) * stream.uniform(-1, 1).float().erfinv()  # Several times faster than `stream.normal`.
    v = (1 + z * (9 * d).rsqrt()) ** 3
    samples = d * v
    retry_stream = stream.fork("again")
    log_uniform = retry_stream.fork("test").uniform().float().log()
    is_accepted = log_uniform < z * z / 2 + d * (1 - v + v.log())  # A negative or infinite `v` gives NaN, and False.
    (rejected_indices,) = torch.where(~is_accepted.flatten())
    if len(rejected_indices):
        rejected_concentration = concentration.expand(d.shape).take(rejected_indices)
        rejected_stream = Stream(retry_stream.keys.take(rejected_indices))
        samples.put_(rejected_indices, sample_gamma(rejected_concentration, rejected_stream))
    return samples
