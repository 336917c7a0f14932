"""Time the applied families on synthetic data of two sizes: `python experiments/speed/applied_sizes.py`.

They have no peer. Each line gives the seconds of one evaluation in Python, and of the whole command.
"""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pandas as pd
import torch
from PIL import Image

import tasksuite as ts
from tasksuite.applied import midi


def write_media_files(root: Path, file_count: int, generator: np.random.Generator) -> None:
    """Write `file_count` photos with masks, and as many MIDI files, in classes of ten."""
    for index in range(file_count):
        class_directory = root / f"class {index // 10}"
        class_directory.mkdir(exist_ok=True)
        photo = Image.fromarray(generator.integers(256, size=(28, 28, 3), dtype=np.uint8))
        photo.resize((224, 224)).save(class_directory / f"{index}.jpg")
        mask = Image.fromarray(generator.random((7, 7)) < 0.5)
        mask.resize((224, 224)).save(class_directory / f"{index}.png")
        notes = torch.from_numpy(generator.integers(1, 16, (1, 200, 2)))
        (class_directory / f"{index}.mid").write_bytes(midi.encode_tunes(notes))


def write_ratings(root: Path, rating_count: int, generator: np.random.Generator) -> None:
    upper_bounds = {"userId": rating_count // 200, "movieId": 5000, "rating": 6, "timestamp": 10**9}
    ratings = pd.DataFrame({name: generator.integers(bound, size=rating_count) for name, bound in upper_bounds.items()})
    ratings.to_csv(root / "ratings.csv", index=False)
    movies = pd.DataFrame({"movieId": range(5000), "genres": generator.choice(["a|b", "c"], 5000)})
    movies.to_csv(root / "movies.csv", index=False)


def write_programs(path: Path, program_count: int, generator: np.random.Generator) -> None:
    programs = [
        "def f(x):\n" + "".join(f"    x = x + {constant}\n" for constant in constants)
        for constants in generator.integers(99, size=(program_count, 20))
    ]
    rubric = {f"item {index}": generator.integers(2, size=program_count) for index in range(4)}
    frame = pd.DataFrame({"question": generator.integers(5, size=program_count), "program": programs, **rubric})
    frame.to_csv(path, index=False)


def create_cases(root: Path, scale: int) -> Iterator[tuple[str, str, str, dict[str, object]]]:
    """Write the data of each case, and yield its title, an untrained learner, the family and the family's options."""
    generator = np.random.default_rng(0)
    write_media_files(root, 200 * scale, generator)
    yield f"{200 * scale:,} photos", "foreground", "segmentation", {"data": root}
    yield f"{200 * scale:,} MIDI files", "random", "melody", {"data": root}
    write_ratings(root, 100_000 * scale, generator)
    yield f"{100_000 * scale:,} ratings", "nearest", "cold-start", {"data": root}
    write_programs(root / "programs.csv", 1000 * scale, generator)
    yield f"{1000 * scale:,} programs", "nearest", "code-feedback", {"data": root / "programs.csv"}
    yield f"a pool of {25 * min(scale, 3)}", "nearest", "glyphs", {"active": 5 * min(scale, 3)}


def time_evaluation(learner: str, family: str, options: dict[str, object]) -> float:
    start_time = perf_counter()
    ts.evaluate(learner, ts.family(family, **options), progress=False)
    return perf_counter() - start_time


def time_command(learner: str, family: str, options: dict[str, object]) -> float:
    flags = [f"--set=family.{key}={value}" for key, value in options.items()]
    command = [sys.executable, "-m", "tasksuite", "eval", learner, "--family", family, *flags]
    start_time = perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return perf_counter() - start_time


def main() -> None:
    for scale in (1, 10):
        with TemporaryDirectory() as root:
            for title, learner, family, options in create_cases(Path(root), scale):
                python_seconds = time_evaluation(learner, family, options)
                command_seconds = time_command(learner, family, options)
                print(f"{family}, {title}, 1,000 episodes: {python_seconds:.1f}, {command_seconds:.1f}", flush=True)


if __name__ == "__main__":
    main()
