"""The workloads into which faults are injected.

Each takes an output directory, and returns a value that depends on every bit of its result.
"""

import os
from hashlib import sha256
from pathlib import Path

import numpy as np
from PIL import Image

import tasksuite as ts
from tasksuite.core import atomic_io
from tasksuite.studies import report
from tasksuite.training import loop

FAST_OPTIONS = {"train.compile": False, "train.val_episodes": 10, "train.validate_every": 20}


def hash_run(run_directory: Path) -> str:
    digest = sha256()
    for file_name in ("weights.safetensors", "checkpoint.safetensors"):
        tensors, _ = atomic_io.load_tensors(run_directory / file_name)
        for name in sorted(tensors):
            digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()


def write_class_directories(root: Path, class_count: int = 30, images_per_class: int = 8) -> Path:
    """Write a data set of random images, unless `root` exists, and return `root`."""
    if not root.exists():
        images = np.random.default_rng(0).integers(256, size=(class_count * images_per_class, 24, 24, 3))
        for index, pixels in enumerate(images):
            class_directory = root / f"class {index % class_count:02}"
            class_directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(class_directory / f"{index}.png")
    return root


def train_run(directory: Path) -> str:
    ts.train("sinusoid", "maml", directory / "run", steps=150, options=FAST_OPTIONS, progress=False)
    return hash_run(directory / "run")


def save_checkpoints(directory: Path) -> str:
    """Train with a checkpoint after every step, so that most faults occur during a write."""
    loop.CHECKPOINT_INTERVAL_SECONDS = 0
    options = FAST_OPTIONS | {"train.tasks": 2}
    ts.train("sinusoid", "transformer", directory / "run", steps=40, options=options, progress=False)
    return hash_run(directory / "run")


def fill_caches(directory: Path) -> list[float]:
    """Fill both the file cache and the per-item cache. It reads the images in the parent of `directory`."""
    os.environ["TASKSUITE_CACHE"] = str(directory / "cache")
    families = [ts.family(directory.parent / "images", ways=2), "glyphs"]
    return [ts.evaluate("nearest", family, split="val", episodes=50, progress=False)[0].mean for family in families]


def run_study(directory: Path) -> list[dict[str, object]]:
    report.render_files = lambda *_: {}  # Rendering the figures would take most of the time.
    study = {"families": "line", "learners": "maml,nearest", "shots": "2,5,9", "seeds": 2, "steps": 30, "episodes": 200}
    outcome = ts.run(study | FAST_OPTIONS | {"adaptation": []}, directory / "study", workers=1, progress=False)
    return outcome.results.records()


WORKLOADS = {"training": train_run, "saving": save_checkpoints, "caching": fill_caches, "running a study": run_study}
