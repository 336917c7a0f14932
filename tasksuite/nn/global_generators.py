"""Seeds, restores and monitors the global random generators, from which users' code may draw."""

import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _read_generator_states() -> tuple[Any, ...]:
    return torch.get_rng_state().numpy().tobytes(), pickle.dumps(np.random.get_state()), random.getstate()


@contextmanager
def monitor_generators() -> Iterator[SimpleNamespace]:
    """Seed the global generators with 0 within the block, and restore them afterwards.

    After the block, `has_drawn` of the yielded object tells whether it drew any random number from them.
    """
    monitor = SimpleNamespace(has_drawn=False)
    with fork_generators(0):
        initial_states = _read_generator_states()
        yield monitor
        monitor.has_drawn = _read_generator_states() != initial_states


@contextmanager
def fork_generators(seed: int, tensors: Iterable[Tensor] = ()) -> Iterator[None]:
    """Seed the global generators of Python, NumPy, the CPU and the GPUs of `tensors`, and restore them afterwards."""
    gpu_indices = {tensor.device.index for tensor in tensors if tensor.is_cuda}
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        with torch.random.fork_rng(devices=gpu_indices):
            torch.default_generator.manual_seed(seed)
            for gpu_index in gpu_indices:
                torch.cuda.default_generators[gpu_index].manual_seed(seed)
            np.random.seed(seed)
            random.seed(seed)
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
