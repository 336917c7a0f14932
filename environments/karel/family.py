"""The `karel` family, whose tasks are hidden programs. Compiled modules are imported on first use."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.core.rng import Stream
from tasksuite.environments.karel import LANGUAGE, opcodes
from tasksuite.environments.karel.difficulty import COVERAGE_GRID_COUNT, TIERS, GridDistribution, ProgramDistribution
from tasksuite.environments.karel.examples import read_grid_examples
from tasksuite.environments.karel.records import serialize_grid
from tasksuite.grids import MAX_SIDE, Grids
from tasksuite.options import Count, Natural, Sizes, parse_sizes
from tasksuite.predictions import Deterministic, Prediction
from tasksuite.protocol import PROGRAM, Answer, Family, Given, Indices, Round, Spec
from tasksuite.reading import Location

if TYPE_CHECKING:
    from tasksuite.environments.karel.program_file import ProgramFile

Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
_SHIFTED_SPLITS = ("longer", "deeper", "unusual")
_LENGTH_STRATA = {f"length {length}": (length, length) for length in range(1, 11)} | {
    f"length {low}-{high}": (low, high) for low, high in ((11, 15), (16, 20), (21, 200))
}


def _parse_side_range(value: Sizes) -> tuple[int, int]:
    """Return the minimum and the maximum of a range that is written as `8`, `4,8` or `4:8`."""
    sizes = parse_sizes(value)
    min_side = sizes[0]
    max_side = sizes[-1]
    if min_side > max_side or (len(sizes) > 2 and sizes != tuple(range(min_side, max_side + 1))):
        raise ValueError("Pass the minimum side and then the maximum, as in 4,8")
    return min_side, max_side


@dataclass(frozen=True)
class Karel(Family):
    """Karel program induction: predict a hidden program's output grid from input-output examples (Devlin et al. 2017).

    A program's behavior, which is its effect on a fixed set of probe grids, determines its split. The splits `longer`,
    `deeper` and `unusual` shift the distribution, and contain only behaviors of the test split.
    """

    extra_splits: ClassVar[tuple[str, ...]] = (*_SHIFTED_SPLITS, "all")

    shots: Natural = 5
    queries: Count = 1
    """The number of query grids per task. No query is also in the support."""
    tier: Literal["easy", "medium", "hard"] = "easy"
    """The difficulty. `easy` has 2 to 6 statements, depth at most 1 and grid sides of 4 to 8; `medium` has 5 to 10,
    depth 1 or 2 and sides of 4 to 12; `hard` has 6 to 20, depth 2 to 4 and sides of 2 to 16."""
    sides: Annotated[tuple[Side, Side], BeforeValidator(_parse_side_range)] | None = None
    """The minimum and maximum number of rows and of columns in a grid, as in `4,8`, up to 16. If unset, the range is
    that of `tier`, or 2 to 16 with `programs`."""
    programs: Location | None = None
    """A file of programs that replaces `tier`: one program per line with `#` comments, or the published JSON records.
    It is split by behavior, and the split `all` has every program."""
    own_grids: bool = True
    """Whether a JSON record's recorded examples are used, with the last as the query. If false, grids are sampled, so
    any number of shots is possible. It requires `programs`."""

    def __post_init__(self) -> None:
        if self.programs and self.tier != "easy":
            raise UsageError(
                f"family.programs replaces the tier, so family.tier={self.tier} has no effect. To change the size of "
                "the grids, set family.sides."
            )

    @property
    def spec(self) -> Spec:
        _, max_side = self._get_grid_distribution("train").side_range
        grids = Grids(MAX_SIDE if self.programs else max_side)
        return Spec(grids, grids, prior=LANGUAGE, secret=PROGRAM)

    def episodes(self, split: str, indices: Indices) -> Round:
        episode, _ = self.solved(split, indices)
        return episode

    def solved(self, split: str, indices: Indices) -> tuple[Round, Tensor]:
        """Sample episodes together with their hidden programs.

        Args:
            split: The name of the split.
            indices: The episode indices.

        Returns:
            The episodes, and the opcodes of their programs, of shape `task opcode`.

        Raises:
            UsageError: If not enough distinct valid grids exist at this grid size.
        """
        task_stream, data_stream = self.streams(split, indices)
        slot_count = max(COVERAGE_GRID_COUNT, self.shots) + self.queries
        x, y = torch.zeros(2, len(task_stream.keys), slot_count, *(self.spec.inputs.shape or ()), dtype=torch.int8)
        if self.programs:
            programs = self._fill_from_file(split, indices, data_stream, x.numpy(), y.numpy())
        else:
            programs = self._fill_from_sampler(split, task_stream, data_stream, x.numpy(), y.numpy())
        support_slots = torch.from_numpy(self._get_support_slots())
        query_slots = slice(COVERAGE_GRID_COUNT, COVERAGE_GRID_COUNT + self.queries)
        support_x = x.index_select(1, support_slots)
        support_y = y.index_select(1, support_slots)
        return Round.labelled(support_x, support_y, x[:, query_slots], y[:, query_slots]), torch.from_numpy(programs)

    def strata(self, split: str, indices: Indices) -> dict[str, Tensor]:
        """Group the tasks for a breakdown of scores, by their programs' kinds of loop or branch and statement counts.

        Returns:
            A boolean mask of shape `task` for each group's name.
        """
        programs = self.with_size(shots=0).solved(split, indices)[1].numpy()
        masks = opcodes.detect_constructs(programs)
        statement_counts = opcodes.count_statements(programs)
        for name, (low, high) in _LENGTH_STRATA.items():
            masks[name] = (low <= statement_counts) & (statement_counts <= high)
        return {name: torch.from_numpy(mask) for name, mask in masks.items()}

    def validate_split(self, split: str) -> dict[str, int]:
        super().validate_split(split)
        if not self.programs:
            if split == "all":
                raise UsageError("The split `all` requires family.programs. Set that, or choose another split.")
            return {}
        if split in _SHIFTED_SPLITS:
            raise UsageError(f"The split `{split}` is not available with family.programs. Use train, val, test or all.")
        program_file = self._load_program_file()
        example_counts = program_file.example_counts[program_file.indices_by_split[split]]
        if not len(example_counts):
            raise UsageError(
                f"None of the {len(program_file.example_counts):,} programs of {self.programs} is in the {split} "
                "split, which a program's behavior determines. Add more programs, or evaluate with --split all."
            )
        required_count = self.shots + self.queries
        insufficient_counts = example_counts[(example_counts > 0) & (example_counts < required_count)]
        if len(insufficient_counts):
            raise UsageError(
                f"{self.shots} shots and {self.queries} queries need {required_count} examples, but "
                f"{len(insufficient_counts):,} records have as few as {int(insufficient_counts.min())}. Lower shots or "
                "queries, or set family.own_grids=false."
            )
        return {}

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        if not self.programs:
            yield Unused("own_grids", reason="it applies only with family.programs")

    def notes(self, split: str) -> tuple[str, ...]:
        """Return the size of `split` within `programs`, and the warnings about excluded programs."""
        if not self.programs:
            return ()
        program_file = self._load_program_file()
        total_count = len(program_file.example_counts)
        if split == "all":
            summary = f"The split has all {total_count:,} programs, so a trained run may have trained on some of them."
        else:
            summary = (
                f"The {split} split has {len(program_file.indices_by_split[split]):,} of the file's {total_count:,} "
                "programs. The split `all` has every one."
            )
        return summary, *program_file.warnings

    def most_episodes(self, split: str) -> int | None:
        """Return one episode per program if the file gives fixed input-output grids, or else None for no limit."""
        if not self.programs:
            return None
        program_file = self._load_program_file()
        program_indices = program_file.indices_by_split[split]
        return len(program_indices) if program_file.example_counts[program_indices].any() else None

    def get_sampling_units(self, split: str, indices: Indices) -> Tensor | None:
        """Return the index of each episode's program in `programs`, or None if programs are sampled."""
        return self._get_program_indices(split, indices) if self.programs else None

    @property
    def checksum(self) -> str:
        """The checksum of the file `programs`, or an empty string."""
        return self._load_program_file().checksum if self.programs else ""

    def read(self, source: Any, answered: bool) -> Given:
        """Read a user's grids, with their outputs if `answered` is True. See `read_grid_examples` for the formats."""
        return read_grid_examples(source, has_outputs=answered)

    def answers(self, prediction: Prediction, queries: Given) -> list[Answer]:
        """Return one task's predicted grids in the Karel dataset's JSON format, with any inferred programs."""
        programs = None
        if isinstance(prediction, Deterministic) and prediction.program.shape[-1] > 0:
            programs = prediction.program[0]
        answers = []
        for index, (name, grid) in enumerate(zip(queries.names, prediction.point()[0], strict=True)):
            if grid[1].any():
                world = serialize_grid(grid.numpy())
                # The size and the walls are omitted, because they equal the input's.
                summary = f"hero {world['hero']}, markers {world['markers'] or 'none'}"
            else:
                world = {"crashed": True}
                summary = "none"
            program_text = None if programs is None else LANGUAGE.text(programs[index])
            answers.append(Answer(name, world, program=program_text, summary=summary))
        return answers

    def _get_grid_distribution(self, split: str) -> GridDistribution:
        tier = TIERS["hard" if self.programs else self.tier]
        return GridDistribution(self.sides or tier.side_range, is_shifted=split == "unusual")

    def _get_program_distribution(self, split: str) -> ProgramDistribution:
        distribution = TIERS[self.tier].programs
        if split == "longer":
            return distribution.with_longer_programs()
        if split == "deeper":
            return distribution.with_deeper_programs()
        return distribution

    def _get_support_slots(self) -> np.ndarray:
        """Return the indices (slots) of the support grids among a task's sampled grids.

        The order is `COVERAGE_GRID_COUNT` support grids, then the queries, then any further support grids.
        """
        slots = np.arange(self.shots)
        slots[COVERAGE_GRID_COUNT:] += self.queries
        return slots

    def _load_program_file(self) -> ProgramFile:
        from tasksuite.environments.karel.program_file import load_program_file

        path = Path(self.programs or "")
        return load_program_file(path, self._get_grid_distribution("train"), self.own_grids, self.version)

    def _get_program_indices(self, split: str, indices: Indices) -> Tensor:
        """Return the index in the file of each episode's program."""
        episode_indices = torch.as_tensor(indices, dtype=torch.int64)
        if split == "train" and self.train_tasks:
            episode_indices = episode_indices % self.train_tasks
        program_indices = self._load_program_file().indices_by_split[split]
        return program_indices[episode_indices % len(program_indices)]

    def _fill_from_sampler(
        self, split: str, task_stream: Stream, data_stream: Stream, x: np.ndarray, y: np.ndarray
    ) -> np.ndarray:
        """Sample programs, write their grids to `x` and `y`, and return their opcodes."""
        from tasksuite.environments.karel.program_sampler import sample_programs_with_grids
        from tasksuite.environments.karel.program_signatures import get_probe_grids

        program_distribution = self._get_program_distribution(split)
        grid_distribution = self._get_grid_distribution(split)
        split_index = self.splits.index("test" if split in _SHIFTED_SPLITS else split)
        # Each construct adds at most an ELSE and an END to its statement, and one END closes the program.
        max_length = program_distribution.statement_range[1] + 2 * program_distribution.construct_range[1] + 1
        programs = np.zeros((len(x), max_length), np.uint8)
        keys = torch.stack([task_stream.keys, task_stream.fork("trial").keys, data_stream.keys], 1).numpy()
        has_succeeded = sample_programs_with_grids(
            keys, program_distribution, grid_distribution, split_index, get_probe_grids(), self.queries, programs, x, y
        )
        if not has_succeeded:
            raise UsageError(
                f"Grids with sides in {grid_distribution.side_range} are too small for the programs of "
                f"family.tier={self.tier}, or too few of them are distinct. Raise family.sides."
            )
        return programs

    def _fill_from_file(
        self, split: str, indices: Indices, data_stream: Stream, x: np.ndarray, y: np.ndarray
    ) -> np.ndarray:
        """Select the file's programs, write their recorded or sampled grids to `x` and `y`, and return opcodes."""
        from tasksuite.environments.karel.grid_sampler import MAX_GRID_ATTEMPTS, NO_COVERAGE, sample_grids_for_programs

        program_file = self._load_program_file()
        program_indices = self._get_program_indices(split, indices)
        programs = opcodes.stack_programs(program_file.programs.select_items(program_indices))
        has_examples = program_file.example_counts[program_indices] > 0
        target_coverages = program_file.coverages[program_indices].masked_fill(has_examples, NO_COVERAGE)
        coverages = sample_grids_for_programs(
            programs,
            data_stream.keys.numpy(),
            self._get_grid_distribution(split),
            target_coverages.to(torch.uint8).numpy(),
            MAX_GRID_ATTEMPTS,
            self.queries,
            x,
            y,
        )
        has_failed = (coverages == NO_COVERAGE) & ~has_examples.numpy()
        if has_failed.any():
            program_text = LANGUAGE.text(torch.from_numpy(programs[has_failed.argmax()]))
            raise UsageError(
                f"Too few distinct valid grids exist for the program {program_text}. Lower family.queries, or raise "
                "family.sides."
            )

        slots = np.concatenate([self._get_support_slots(), COVERAGE_GRID_COUNT + np.arange(self.queries)])
        example_indices = [*range(self.shots), *range(-1, -1 - self.queries, -1)]  # Queries are the last examples.
        tasks_with_examples = has_examples.nonzero()[:, 0].tolist()
        recorded_examples = program_file.get_examples(program_indices[has_examples])
        for task, examples in zip(tasks_with_examples, recorded_examples, strict=True):
            if split == "train" or self.draw:  # Otherwise the order is the published one.
                examples = examples[Stream(data_stream.keys[task]).each(len(examples)).order().numpy()]
            x[task, slots], y[task, slots] = examples[example_indices].swapaxes(0, 1)
        return programs
