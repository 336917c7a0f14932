"""A SplitMix64 generator for compiled code, seeded from a `Stream` key. Its state is a uint64 array of length 1."""

import numpy as np
from numpy import ndarray, uint64

from tasksuite.core import rng
from tasksuite.environments.karel.jit import jit

_INCREMENT = uint64(rng.STRIDE % 2**64)
_FIRST_MULTIPLIER = uint64(rng.FIRST_MULTIPLIER % 2**64)
_SECOND_MULTIPLIER = uint64(rng.SECOND_MULTIPLIER % 2**64)


@jit
def mix_bits(bits: uint64) -> uint64:
    """Apply SplitMix64's output function, a bijective hash."""
    bits = (bits ^ (bits >> uint64(30))) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> uint64(27))) * _SECOND_MULTIPLIER
    return bits ^ (bits >> uint64(31))


@jit
def seed_rng(rng_state: ndarray, key: int, substream_index: int) -> None:
    """Set `rng_state` to the start of one substream of `key`."""
    rng_state[0] = mix_bits(uint64(key) + uint64(substream_index + 1) * _INCREMENT)


@jit
def sample_bits(rng_state: ndarray) -> int:
    """Advance `rng_state`, and return 63 random bits."""
    rng_state[0] += _INCREMENT
    return np.int64(mix_bits(rng_state[0]) >> uint64(1))  # type: ignore[return-value]


@jit
def sample_integer(rng_state: ndarray, low: int, high: int) -> int:
    """Advance `rng_state`, and return a uniform integer from `low` to `high`, inclusive."""
    return low + ((sample_bits(rng_state) >> 31) * (high - low + 1) >> 32)
