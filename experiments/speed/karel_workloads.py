"""Workloads J: 200 Karel programs on 50 grids each, and the fraction of a training step that samples episodes."""

import runpy
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

from benchmark import Benchmark, Workload
from torch import Tensor

import tasksuite as ts
from tasksuite.environments import karel
from tasksuite.environments.karel.records import serialize_grid

PROGRAM_COUNT = 200
GRID_COUNT = 50
REFERENCE_INTERPRETER_PATH = Path(__file__).parents[2] / "tests/environments/karel/oracle.py"


def sample_programs_and_grids(tier: str) -> tuple[Tensor, Tensor]:
    episode, programs = ts.family("karel", tier=tier, shots=GRID_COUNT).solved("val", range(PROGRAM_COUNT))
    return programs, episode.support.x


def prepare_interpreter(tier: str) -> Benchmark:
    programs, grids = sample_programs_and_grids(tier)
    return Benchmark(lambda: karel.run(programs[:, None], grids))


def prepare_tree_walk(tier: str) -> Benchmark:
    """The syntax trees and worlds are built in advance, and no output array is written."""
    reference = runpy.run_path(str(REFERENCE_INTERPRETER_PATH))
    programs, grids = sample_programs_and_grids(tier)
    cases = []
    for program, program_grids in zip(programs, grids.numpy(), strict=True):
        tree = reference["parse_tree"](karel.text(program))
        cases += [(tree, reference["World"](serialize_grid(grid))) for grid in program_grids]
    return Benchmark(lambda: [reference["run_program"](tree, world) for tree, world in cases])


def prepare_sampling() -> Benchmark:
    batch_source = ts.Trainer("karel", "cnp").strategies[0].batch_source
    steps = count()
    return Benchmark(lambda: batch_source.get_batch(next(steps)))


def prepare_training_step() -> Benchmark:
    return Benchmark(ts.Trainer("karel", "cnp").step)


def list_workloads() -> Iterator[tuple[str, Workload]]:
    for tier in ("easy", "hard"):
        implementations = {
            "tasksuite": partial(prepare_interpreter, tier),
            "tree walk": partial(prepare_tree_walk, tier),
        }
        yield f"J-{tier}", Workload(f"10,000 runs of {tier} Karel programs", implementations)
    implementations = {"tasksuite": prepare_sampling, "cnp's step": prepare_training_step}
    yield "J-sampling", Workload("Sampling a Karel batch", implementations)
