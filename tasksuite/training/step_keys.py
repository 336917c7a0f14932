"""Counter-based random keys for each training step. They depend only on the step's index, so a run resumes exactly."""

import torch
from torch import Tensor

from tasksuite.core.rng import Stream

CPU = torch.device("cpu")


def generate_step_keys(purpose: str, seed: int, steps: range | int, count: int, device: torch.device = CPU) -> Tensor:
    """Generate `count` pseudo-random integers for each of `steps`, for use as episode indices or seeds.

    They are a deterministic function of the arguments, and have 62 bits, so that none repeats in practice.

    Args:
        purpose: The name of the random stream, such as `tasks`. Different names give independent values.
        seed: The seed of the run.
        steps: The index of one training step, or a range of them.
        count: The number of keys for each step.
        device: The device of the result.

    Returns:
        A vector of non-negative integers, with `count` consecutive entries for each step.
    """
    steps = range(steps, steps + 1) if isinstance(steps, int) else steps
    step_indices = torch.arange(steps.start, steps.stop, steps.step, device=device)
    return Stream.of(f"{purpose} {seed}", step_indices).each(count).keys.flatten() & (2**62 - 1)
