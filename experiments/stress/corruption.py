"""Mutation fuzzing of stored files. A mutant must be refused clearly, or give the result that its content implies."""

import csv
import random
import shutil
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from child_process import ChildProcess
from workloads import FAST_OPTIONS, write_class_directories

import tasksuite as ts
from tasksuite.readers import column_parser
from tasksuite.readers.table_reader import read_table
from tasksuite.studies import study_file
from tasksuite.studies.planner import build_plan

STUDY_TEXT = """title = "Lines"
families = ["line"]
learners = ["slow", "nearest"]
shots = [2, 5]
episodes = 20
train.lr = 0.01

[variants.slow]
base = "maml"
learner.inner_lr = 0.003
"""


def mutate_bytes(content: bytes, generator: random.Random) -> bytes:
    """Apply one random mutation. Half are in the first or last 500 bytes, where most formats keep their structure."""
    size = len(content)
    uniform_offset = generator.randrange(size)
    edge_offset = generator.choice([1, -1]) * generator.randrange(min(500, size)) % size
    offset = generator.choice([uniform_offset, edge_offset])
    head, tail = content[:offset], content[offset:]
    length = generator.choice([1, 2, 8, 64])
    mutants = [
        head,  # truncation
        head + bytes([tail[0] ^ 1 << generator.randrange(8)]) + tail[1:],  # bit flip
        head + generator.randbytes(length) + tail[length:],  # random bytes
        head + bytes(length) + tail[length:],  # zeros
        head + b"9" * length + tail[1:],  # digits
        head + tail[length:],  # deletion
        head + tail[:length] + tail,  # duplication
    ]
    return generator.choice(mutants)


def write_valid_files(directory: Path) -> None:
    ts.train("line", "maml", directory / "run", steps=2, options=FAST_OPTIONS, progress=False)
    ts.adapt(directory / "run", (np.arange(5.0)[:, None], np.arange(5.0))).save(directory / "predictor")
    (directory / "study.toml").write_text(STUDY_TEXT, encoding="utf-8")
    image_root = write_class_directories(directory / "classes", class_count=3, images_per_class=3)
    shutil.make_archive(str(directory / "images"), "zip", image_root)
    shutil.rmtree(image_root)
    frame = pd.DataFrame({"kind": list("abc") * 10, "x": np.arange(30) / 4, "y": np.arange(30) * 3})
    frame.to_csv(directory / "table.csv", index=False)
    frame.to_excel(directory / "table.xlsx", index=False)
    frame.to_parquet(directory / "table.parquet", write_page_checksum=True)


def evaluate_run(path: Path) -> Any:
    return ts.evaluate(path.parent, episodes=5, progress=False).records()


def resume_run(path: Path) -> Any:
    run = ts.train("line", "maml", path.parent, steps=2, options=FAST_OPTIONS, progress=False)
    return ts.evaluate(run, episodes=5, progress=False).records()


def apply_predictor(path: Path) -> Any:
    return ts.load_predictor(path).predict(np.ones((1, 1))).records()


def read_archive(path: Path) -> Any:
    pool = ts.family(path, image_size=24).pool("all")
    return list(pool.names), pool.take(torch.arange(len(pool.items))).tolist()


def matches_tomllib(path: Path) -> bool:
    """Return whether the planned study has the episode count and learning rate that `tomllib` reads."""
    study = build_plan(study_file.read_study(path)).study
    content = tomllib.loads(path.read_text(encoding="utf-8"))
    expected_episodes = int(content.get("episodes", 1000))
    return study.episodes == expected_episodes and study.options.get("train.lr") == content.get("train", {}).get("lr")


def read_columns(path: Path) -> Any:
    table = read_table(path)
    text_column, *number_columns = table.columns
    texts = list(column_parser.parse_texts(table, text_column))
    return [texts, *(column_parser.parse_numbers(table, column).tolist() for column in number_columns)]


def matches_csv_module(path: Path) -> bool:
    """Return whether the numeric columns equal those that the `csv` module reads, in the same order."""
    columns = read_columns(path)[1:]
    with path.open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.reader(file) if any(cell.strip() for cell in row)][1:]
    expected = [[float(row[index].strip() or "nan") for row in rows] for index in range(1, len(columns) + 1)]
    return np.array_equal(columns, expected, equal_nan=True)


# Format name -> (path of a valid file, function that uses the file).
FORMATS: dict[str, tuple[str, Callable[[Path], Any]]] = {
    "run records": ("run/run.json", evaluate_run),
    "weights": ("run/weights.safetensors", evaluate_run),
    "checkpoints": ("run/checkpoint.safetensors", resume_run),
    "predictors": ("predictor", apply_predictor),
    "study files": ("study.toml", matches_tomllib),
    "archives": ("images.zip", read_archive),
    "CSV tables": ("table.csv", matches_csv_module),
    "workbooks": ("table.xlsx", read_columns),
    "Parquet tables": ("table.parquet", read_columns),
}


def fuzz_format(format_name: str, root: Path, trial_count: int) -> Iterator[str]:
    """Yield a verdict for each of `trial_count` mutants of a valid file. A failure starts with `FAILED`."""
    file_name, use_file = FORMATS[format_name]
    valid_directory = root / "valid"
    if not valid_directory.exists():
        outcome = ChildProcess(write_valid_files, valid_directory).wait()
        assert outcome.status == "done", outcome
    expected = ChildProcess(use_file, valid_directory / file_name).wait()
    assert expected.status == "done" and expected.value, expected
    for trial in range(trial_count):
        trial_name = f"{format_name} {trial}"
        path = shutil.copytree(valid_directory, root / trial_name) / file_name
        path.write_bytes(mutate_bytes(path.read_bytes(), random.Random(trial_name)))
        outcome = ChildProcess(use_file, path).wait()
        shutil.rmtree(root / trial_name)
        if outcome == expected:
            yield "the right result"
        elif outcome.status == "refused":
            yield "a clear message"
        else:
            status = "misread" if outcome.status == "done" else outcome.status
            yield f"FAILED in {trial_name}: {status}, {str(outcome.value)[:200]}"
