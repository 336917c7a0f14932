"""Workloads M: whole commands, including start-up, against plain scripts. Caches are warm, as after a first run."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from benchmark import Benchmark, Workload

import tasksuite as ts

PEER_SCRIPT = str(Path(__file__).with_name("plain_commands.py"))
# A child's `ru_maxrss` includes its parent's, so the command is started by a parent that uses little memory.
PEAK_MEMORY_SCRIPT = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def write_inputs(directory: Path) -> None:
    """Write image directories and tables, each named for its size, and a ProtoNet run."""
    import pandas as pd
    from PIL import Image

    generator = np.random.default_rng(0)
    for image_count in (100, 1000, 10_000):
        for index in range(image_count):
            class_directory = directory / f"{image_count}-images" / f"{image_count}-{index // 20}"
            class_directory.mkdir(parents=True, exist_ok=True)
            pixels = generator.integers(256, size=(64, 64, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(class_directory / f"{index}.png", compress_level=1)
    for row_count in (100, 10_000, 100_000):
        frame = pd.DataFrame(generator.normal(size=(row_count, 9)).round(4), columns=[*"abcdefgh", "y"])
        frame.to_csv(directory / f"{row_count}.csv", index=False)
    family = ts.family(directory / "1000-images", image_size=32)
    options = {"learner.backbone": "conv4", "train.val_episodes": 2}
    ts.train(family, "protonet", directory / "run", steps=1, options=options, progress=False)


def prepare_command(program: list[str], template: str) -> Benchmark:
    """In `template`, `{inputs}` is the directory of `write_inputs`, and `{out}` is a new path for each call."""
    directory = TemporaryDirectory()  # It is deleted when the closure below is.
    call_indices = count()
    if "{inputs}" in template:
        write_inputs(Path(directory.name))

    def run_command() -> int:
        arguments = template.format(inputs=directory.name, out=f"{directory.name}/{next(call_indices)}").split()
        command = [sys.executable, *program, *arguments]
        return int(subprocess.check_output([sys.executable, "-S", "-c", PEAK_MEMORY_SCRIPT, *command]))

    return Benchmark(run_command)


def list_commands() -> Iterator[tuple[str, str, str]]:
    """Yield the title of each command, our arguments, and those of the peer script."""
    maml_flags = "--set learner.inner_steps=1 --set train.optimiser=adam --set train.tasks=25"
    for step_count in (1, 1000, 10_000):
        arguments = f"train sinusoid maml --steps {step_count} --out {{out}} {maml_flags}"
        yield f"train {step_count} steps", arguments, f"train_maml {step_count}"
    arguments = "eval {inputs}/run --family {inputs}/10000-images --split all"
    yield "eval 10000 images", arguments, "evaluate_protonet {inputs}/10000-images 1000"
    for image_count in (1000, 10_000):
        support = "{inputs}/100-images"
        query = f"{{inputs}}/{image_count}-images"
        arguments = f"predict {{inputs}}/run --support {support} --query {query}"
        yield f"predict {image_count} images", arguments, f"predict_images {support} {query}"
    ridge_flags = "--set family.target=y --set learner.backbone=identity --out {out}.csv"
    for row_count in (10_000, 100_000):
        support = "{inputs}/100.csv"
        query = f"{{inputs}}/{row_count}.csv"
        arguments = f"predict ridge --support {support} --query {query} {ridge_flags}"
        yield f"predict {row_count} rows", arguments, f"predict_rows {support} {query}"


def list_workloads() -> Iterator[tuple[str, Workload]]:
    for title, arguments, peer_arguments in list_commands():
        implementations = {
            "tasksuite": partial(prepare_command, ["-m", "tasksuite"], arguments),
            "plain": partial(prepare_command, [PEER_SCRIPT], peer_arguments),
        }
        yield f"M-{title.replace(' ', '-')}", Workload(f"Command: {title}", implementations, is_command=True)
