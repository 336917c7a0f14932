"""Measure one training step with and without `train.memory`: `python experiments/speed/memory.py`. It needs Linux.

Each step runs in its own process, whose peak includes Python, torch and the trainer's trials of plans that did not fit.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from benchmark import get_peak_memory_kib

import tasksuite as ts

BASE_OPTIONS = {"train.ways": 5, "train.queries": 1, "train.pool": 0, "train.compile": False, "train.device": "cpu"}
RESNET_OPTIONS = {"family.image": "3x84x84", "learner.backbone": "resnet12", "train.tasks": 1}
# Title -> (learner, options, `train.memory` in GiB).
CASES: dict[str, tuple[str, dict[str, Any], float]] = {
    "maml, conv4-item, 50 inner steps, 4 tasks": ("maml", {"learner.inner_steps": 50, "train.tasks": 4}, 0.1),
    "maml, resnet12 at 84 px, 4 inner steps": ("maml", RESNET_OPTIONS | {"learner.inner_steps": 4}, 2.5),
    "protonet, resnet12 at 84 px, 50 images": (
        "protonet",
        RESNET_OPTIONS | {"train.shots": 5, "train.queries": 5},
        1.2,
    ),
}


def measure_step(learner: str, options: dict[str, Any]) -> tuple[np.ndarray, float]:
    """Return the gradient of the first training step, and the peak memory of the process in GiB."""
    gradient = ts.Trainer("glyphs", learner, BASE_OPTIONS | options).strategies[0].compute_gradient(0)
    return gradient.numpy(), get_peak_memory_kib() / 2**20


def main() -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
        for title, (learner, options, limit) in CASES.items():
            gradient, peak = executor.submit(measure_step, learner, options).result()
            limited_options = options | {"train.memory": limit}
            limited_gradient, limited_peak = executor.submit(measure_step, learner, limited_options).result()
            relative_error = np.linalg.norm(limited_gradient - gradient) / np.linalg.norm(gradient)
            print(
                f"{title}: {peak:.2f} GiB, and {limited_peak:.2f} GiB with train.memory={limit}; "
                f"the gradients differ by {relative_error:.1g}",
                flush=True,
            )


if __name__ == "__main__":
    main()
