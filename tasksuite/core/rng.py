"""Counter-based random numbers: any draw of any episode is computed directly, in one vectorized pass.

The generator is SplitMix64 (Steele et al. 2014). On the CPU its integer operations run in NumPy, whose per-call
overhead is a third of PyTorch's.
"""

from functools import cache
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasksuite.core.torch_compat import is_concrete_cpu_tensor

# SplitMix64's increment and multipliers, as signed 64-bit integers.
STRIDE = 0x9E3779B97F4A7C15 - 2**64
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64

type _Bits = Any  # An int64 tensor or NumPy array.


def _shift_right_unsigned(bits: _Bits, shift: int) -> _Bits:
    if isinstance(bits, np.ndarray):
        return (bits.view(np.uint64) >> shift).view(np.int64)
    return (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # PyTorch's shift is arithmetic.


def _to_numpy_if_possible(tensor: Tensor) -> _Bits:
    return tensor.numpy() if tensor.ndim and is_concrete_cpu_tensor(tensor) else tensor


def _to_tensor(values: _Bits) -> Tensor:
    return torch.from_numpy(values) if isinstance(values, np.ndarray) else values


def _hash_bits(bits: _Bits) -> Tensor:
    """Apply SplitMix64's finalizer, without modifying `bits`."""
    for shift, multiplier in ((30, FIRST_MULTIPLIER), (27, SECOND_MULTIPLIER), (31, None)):
        mixed_bits = _shift_right_unsigned(bits, shift)
        mixed_bits ^= bits
        if multiplier:
            mixed_bits *= multiplier
        bits = mixed_bits
    return _to_tensor(bits)


@cache
def _hash_name(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), "little", signed=True)


def create_numpy_generator(key: int) -> np.random.Generator:
    """Return a NumPy generator seeded by one key of a `Stream`, for code that draws one value at a time."""
    return np.random.Generator(np.random.PCG64(key % 2**64))


class Stream(NamedTuple):
    """A tensor of independent random keys, like a batch of JAX PRNG keys. Each key yields one draw.

    A stream is immutable, so the same call returns the same numbers. Use `fork` for another independent draw, and
    `each` for many. `each(3)` is a prefix of `each(5)`, so an episode with more shots extends one with fewer.
    """

    keys: Tensor
    """int64, of any shape. Every draw has this shape."""

    @staticmethod
    def of(name: str, counters: Tensor | int) -> Stream:
        """Create a stream with one key for each counter.

        Args:
            name: Distinguishes this stream from others with the same counters.
            counters: Integers of any shape, such as episode indices.

        Returns:
            A stream with the shape of `counters`.
        """
        counter_bits = _to_numpy_if_possible(torch.as_tensor(counters).long())
        return Stream(_hash_bits(counter_bits * STRIDE ^ _hash_name(name)))

    def fork(self, name: str) -> Stream:
        """Derive an independent stream of the same shape, like JAX's `fold_in`.

        Args:
            name: Identifies the draw. The same name gives the same stream.

        Returns:
            The derived stream.
        """
        return Stream(_hash_bits(_to_numpy_if_possible(self.keys) ^ _hash_name(name)))

    def each(self, count: int, start: int = 0) -> Stream:
        """Split every key into `count` independent keys, like JAX's `split`.

        Args:
            count: The number of new keys for each key.
            start: The index of the first one, so that `each(2, start=3)` is the end of `each(5)`.

        Returns:
            A stream of shape `... count`.
        """
        keys = _to_numpy_if_possible(self.keys)
        bounds = (start + 1, start + count + 1)
        counters = np.arange(*bounds) if isinstance(keys, np.ndarray) else torch.arange(*bounds, device=keys.device)
        return Stream(_hash_bits(keys[..., None] + counters * STRIDE))

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        """Draw from a uniform distribution.

        Args:
            low: The exclusive lower bound.
            high: The exclusive upper bound.

        Returns:
            One float64 value for each key.
        """
        mantissas = _shift_right_unsigned(_to_numpy_if_possible(self.keys), 12)
        values = (mantissas if isinstance(mantissas, np.ndarray) else mantissas.double()) + 0.5
        values *= (high - low) / 2**52
        values += low
        return _to_tensor(values)

    def normal(self) -> Tensor:
        """Draw one float64 value from the standard normal distribution for each key."""
        return torch.special.ndtri(self.uniform())

    def gumbel(self) -> Tensor:
        """Draw standard Gumbel noise. The argmax of logits plus this noise is a sample from their softmax."""
        return -(-self.uniform().log()).log()

    def below(self, bound: Tensor | int) -> Tensor:
        """Draw uniform integers from 0 to `bound - 1`.

        Args:
            bound: The exclusive upper bound, below 2**31. A tensor broadcasts against the keys.

        Returns:
            One int64 value for each key.
        """
        return _shift_right_unsigned(self.keys, 32) * bound >> 32

    def order(self) -> Tensor:
        """Draw a permutation of the last axis. Adding keys does not change the relative order of the existing ones."""
        return self.keys.argsort(-1)

    def distinct(self, count: int, bound: Tensor | int) -> Tensor:
        """Sample integers without replacement. It decodes a Lehmer code, so its cost is independent of `bound`.

        Args:
            count: The number of integers for each key.
            bound: Their exclusive upper bound. A tensor broadcasts against the keys.

        Returns:
            int64 values of shape `... count`, in random order.
        """
        draw_indices = torch.arange(count, device=self.keys.device)
        remaining_counts = (bound[..., None] if isinstance(bound, Tensor) else bound) - draw_indices
        samples = self.each(count).below(remaining_counts).movedim(-1, 0).int().contiguous()
        ranks: _Bits = samples.numpy() if samples.is_cpu else samples  # A view; NumPy is several times faster here.
        for index in reversed(range(count - 1)):
            ranks[index + 1 :] += ranks[index + 1 :] >= ranks[index]
        return samples.movedim(0, -1).long()
