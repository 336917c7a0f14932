"""Enumerative search for the shortest consistent program."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from tasksuite.agents.programs.program_learner import (
    MAX_PROGRAM_COUNT,
    ProgramLearner,
    split_examples_by_task,
    stack_programs,
)
from tasksuite.protocol import Evidence
from tasksuite.protocol.priors import Language

# To collect fallbacks, the search tests this many candidates even if one is consistent earlier. It then stops at the
# end of the first batch that leaves it with a consistent program.
_MIN_CANDIDATE_COUNT = 2**12
_BATCH_SIZE = 2**18


@lru_cache(maxsize=16)
def _enumerate_cached_programs(language: Language, length: int, max_count: int) -> Tensor:
    return language.enumerate_programs(length, max_count)


class ProgramSearch(ProgramLearner):
    """Enumerative search for the shortest program that is consistent with the support. It needs no training."""

    @dataclass(frozen=True)
    class Options:
        budget: Annotated[int, Field(ge=1, le=10**8)] = 10_000_000
        """Maximum number of candidate programs to test for each task, shortest first. In Karel, an action has length
        1, and a loop or a branch has length 3."""

    options: Options

    def _iter_candidate_batches(self) -> Iterator[Tensor]:
        """Yield batches of shape `program opcode`, shortest programs first, up to `options.budget` programs in all."""
        remaining_budget = self.options.budget
        for length in count(1):
            programs = _enumerate_cached_programs(self.language, length, remaining_budget)
            yield from programs.split(_BATCH_SIZE)
            remaining_budget -= len(programs)
            if remaining_budget == 0:
                return

    def _search_task(self, x: Tensor, y: Tensor) -> list[Tensor]:
        """Return up to `MAX_PROGRAM_COUNT` programs that map the inputs `x` to the outputs `y`, shortest first."""
        programs: list[Tensor] = []
        tested_count = 0
        for candidates in self._iter_candidate_batches():
            indices = self.language.find_consistent_programs(candidates, x, y, MAX_PROGRAM_COUNT - len(programs))
            programs.extend(candidates[indices])
            tested_count += len(candidates)
            if len(programs) == MAX_PROGRAM_COUNT or (programs and tested_count >= _MIN_CANDIDATE_COUNT):
                break
        return programs

    def find_programs(self, support: Evidence) -> Tensor:
        inputs, targets = split_examples_by_task(support)
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            return stack_programs(list(executor.map(self._search_task, inputs, targets)))
