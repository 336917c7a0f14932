"""Loads `family.programs`: a file with one program per line, or the published JSON records with their examples."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache
from hashlib import file_digest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasksuite import data
from tasksuite.core.errors import UsageError
from tasksuite.core.progress import open_progress_bar
from tasksuite.core.rng import Stream
from tasksuite.environments.karel import syntax
from tasksuite.environments.karel.difficulty import COVERAGE_GRID_COUNT, GridDistribution
from tasksuite.environments.karel.grid_sampler import (
    FULL_COVERAGE,
    NO_COVERAGE,
    PARTIAL_COVERAGE,
    sample_grids_for_programs,
)
from tasksuite.environments.karel.interpreter import run_programs
from tasksuite.environments.karel.opcodes import stack_programs
from tasksuite.environments.karel.program_signatures import compute_split_index, get_probe_grids
from tasksuite.environments.karel.records import parse_examples, read_lines, read_records
from tasksuite.grids import MAX_SIDE

# If a program gets this many grids within this many layouts each, sampling further grids for it reliably succeeds.
_SCREENING_GRID_COUNT = 4 * COVERAGE_GRID_COUNT
_MAX_SCREENING_ATTEMPTS = 2000
_MAX_LISTED_LOCATIONS = 20


class _Defect(Enum):
    """What can be wrong with a program. Each value is the template of a warning."""

    NO_EFFECT = "Excluded {count:,} programs that have no effect"
    NO_VALID_GRIDS = (
        "Excluded {count:,} programs for which no valid grids were found, because they crash, do not terminate, or "
        "need over 10 markers in a cell"
    )
    WRONG_OUTPUTS = "Excluded {count:,} programs that do not produce their recorded output grids"
    UNCOVERED_BRANCH = "Retained {count:,} programs with a branch that no sampled grid covers"


class RaggedBytes(NamedTuple):
    """Byte strings of different lengths, stored in two tensors."""

    content: Tensor  # uint8: all strings, concatenated.
    offsets: Tensor  # The start of each string, and then the total length.

    @staticmethod
    def from_list(strings: list[bytes]) -> RaggedBytes:
        """Concatenate `strings`."""
        content = np.frombuffer(bytearray().join(strings), np.uint8)
        return RaggedBytes(torch.from_numpy(content), torch.tensor([0, *map(len, strings)]).cumsum(0))

    def select_items(self, indices: Tensor) -> list[bytes]:
        """Return the strings at `indices`."""
        content = self.content.numpy()
        starts = self.offsets[indices].tolist()
        ends = self.offsets[indices + 1].tolist()
        return [content[start:end].tobytes() for start, end in zip(starts, ends, strict=True)]


@dataclass(frozen=True)
class ProgramFile:
    """The usable Karel programs of a file. Every tensor and every `RaggedBytes` has one entry per program."""

    programs: RaggedBytes
    compressed_examples: RaggedBytes
    example_counts: Tensor  # 0 for a program whose grids are sampled.
    coverages: Tensor  # The branch coverage that the grid sampler can reach.
    split_indices: Tensor  # 0, 1 or 2 for train, val or test.
    warnings: tuple[str, ...]
    checksum: str

    @cached_property
    def indices_by_split(self) -> dict[str, Tensor]:
        """The indices of the programs of each split, and of "all", in the shuffled order that episodes follow."""
        order = Stream.of("programs", 0).each(len(self.split_indices)).order()
        split_indices = self.split_indices[order]
        indices_by_split = {name: order[split_indices == index] for index, name in enumerate(("train", "val", "test"))}
        return indices_by_split | {"all": order}

    def get_examples(self, indices: Tensor) -> list[np.ndarray]:
        """Return the recorded grids of the programs at `indices`, each of shape `example role 2 16 16`."""
        return [
            np.frombuffer(zlib.decompress(compressed), np.int8).reshape(-1, 2, 2, MAX_SIDE, MAX_SIDE)
            for compressed in self.compressed_examples.select_items(indices)
        ]


def _get_program_text(record: dict[str, Any]) -> str:
    """Return the source text of a JSON record's program, from its `program_tokens` or else its `program_json`."""
    tokens = record.get("program_tokens")
    if tokens is not None:
        return " ".join(map(str, tokens)) if isinstance(tokens, list) else str(tokens)
    if "program_json" not in record:
        raise UsageError("there is no program_tokens or program_json.")
    try:
        return " ".join(syntax.iter_tree_tokens(record["program_json"]))
    except RecursionError:
        raise UsageError(f"nesting is at most {syntax.MAX_DEPTH} deep.") from None


def _read_text_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield a record for each line of a text file that is not blank or a `#` comment."""
    for line_number, line in read_lines(path):
        program_text, _, _ = line.partition("#")
        if program_text:
            yield f"line {line_number}", {"program_tokens": program_text}


def _read_programs(path: Path, uses_examples: bool) -> Iterator[tuple[str, bytes, np.ndarray]]:
    """Yield the location, the opcodes and the example grids of each program."""
    _, first_line = next(read_lines(path), (0, ""))
    records = read_records(path) if first_line.startswith(("{", "[")) else _read_text_records(path)
    for location, record in records:
        examples = record.get("examples") if uses_examples else None
        try:
            program = syntax.parse_program(_get_program_text(record))
            example_grids = parse_examples({"examples": examples or []})
        except UsageError as error:
            raise UsageError(f"In {location} of {path}, {error}") from None
        yield location, program, example_grids


def _screen_program(
    program: np.ndarray, example_grids: np.ndarray, distribution: GridDistribution
) -> tuple[int, _Defect | None]:
    """Check `program` against its recorded `example_grids`, or on sampled grids if there are none.

    Returns:
        The branch coverage that its grids reach, which is `NO_COVERAGE` for a program to exclude, and any defect.
    """
    if len(example_grids):
        outputs = np.empty((1, 1, len(example_grids), 2, MAX_SIDE, MAX_SIDE), np.int8)
        run_programs(program[None, None], example_grids[None, :, 0].copy(), outputs)
        if (outputs[0, 0] == example_grids[:, 1]).all():
            return FULL_COVERAGE, None
        return NO_COVERAGE, _Defect.WRONG_OUTPUTS
    x, y = np.empty((2, 1, _SCREENING_GRID_COUNT, 2, MAX_SIDE, MAX_SIDE), np.int8)
    keys = np.zeros(1, np.int64)
    target_coverages = np.full(1, FULL_COVERAGE, np.uint8)
    (coverage,) = sample_grids_for_programs(
        program[None], keys, distribution, target_coverages, _MAX_SCREENING_ATTEMPTS, 0, x, y
    )
    if coverage == NO_COVERAGE:
        return NO_COVERAGE, _Defect.NO_VALID_GRIDS
    if (x == y).all():
        return NO_COVERAGE, _Defect.NO_EFFECT
    return int(coverage), _Defect.UNCOVERED_BRANCH if coverage == PARTIAL_COVERAGE else None


def _format_warning(defect: _Defect, locations: list[str]) -> str:
    listed_locations = locations[:_MAX_LISTED_LOCATIONS]
    if len(locations) > _MAX_LISTED_LOCATIONS:
        listed_locations.append("...")
    return f"{defect.value.format(count=len(locations))}: {', '.join(listed_locations)}."


def _index_file(path: Path, distribution: GridDistribution, uses_examples: bool) -> tuple[dict[str, Tensor], str]:
    """Parse and validate every program. Return the tensors of a `ProgramFile`, and its warnings as JSON."""
    programs = []
    compressed_examples = []
    metadata_rows = []
    locations_by_defect = {defect: list[str]() for defect in _Defect}
    with open_progress_bar("Reading programs", None) as progress_bar:
        for location, program, example_grids in _read_programs(path, uses_examples):
            opcodes = stack_programs([program])[0]
            coverage, defect = _screen_program(opcodes, example_grids, distribution)
            if defect is not None:
                locations_by_defect[defect].append(location)
            if coverage != NO_COVERAGE:
                programs.append(program)
                compressed_examples.append(zlib.compress(example_grids.tobytes(), 1) if len(example_grids) else b"")
                metadata_rows.append((len(example_grids), coverage, compute_split_index(opcodes, get_probe_grids())))
            progress_bar.advance(1)
    warnings = [_format_warning(defect, locations) for defect, locations in locations_by_defect.items() if locations]
    if not programs:
        raise UsageError(" ".join([f"{path} has no usable program.", *warnings]))
    tensors = {"metadata": torch.from_numpy(np.array(metadata_rows, np.int64))}
    tensors["programs"], tensors["program_offsets"] = RaggedBytes.from_list(programs)
    tensors["examples"], tensors["example_offsets"] = RaggedBytes.from_list(compressed_examples)
    return tensors, json.dumps(warnings)


@lru_cache(maxsize=8)
def _load_cached_file(
    path: Path, file_signature: tuple[int, int], distribution: GridDistribution, uses_examples: bool, version: int
) -> ProgramFile:
    """Load the file through the disk cache. `file_signature` is unused, but invalidates the in-memory cache."""
    with path.open("rb") as file:
        checksum = file_digest(file, "sha256").hexdigest()[:16]
    min_side, max_side = distribution.side_range
    cache_name = f"karel-programs-{version}-{checksum}-{min_side}-{max_side}-{uses_examples}"
    tensors, warnings_json = data.load_cached_tensors(
        cache_name, lambda: _index_file(path, distribution, uses_examples)
    )
    example_counts, coverages, split_indices = tensors["metadata"].T
    return ProgramFile(
        programs=RaggedBytes(tensors["programs"], tensors["program_offsets"]),
        compressed_examples=RaggedBytes(tensors["examples"], tensors["example_offsets"]),
        example_counts=example_counts,
        coverages=coverages,
        split_indices=split_indices,
        warnings=tuple(json.loads(warnings_json)),
        checksum=checksum,
    )


def load_program_file(path: Path, distribution: GridDistribution, uses_examples: bool, version: int) -> ProgramFile:
    """Load a file of programs. The result is cached in memory and on disk until the file changes.

    Args:
        path: A text file with one program per line, or a file of published JSON records.
        distribution: The distribution of grids on which programs without examples are screened.
        uses_examples: Whether to retain each record's examples, in place of sampling grids.
        version: The family's version, which is part of the cache key.

    Raises:
        UsageError: If the file cannot be read, is malformed, or has no usable program.
    """
    try:
        stat = path.stat()
        return _load_cached_file(path, (stat.st_size, stat.st_mtime_ns), distribution, uses_examples, version)
    except OSError as error:
        raise UsageError(f"Cannot read the programs in {path} ({error.strerror}).") from None
