"""The base class of learners that infer programs from input-output examples."""

from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tasksuite.predictions import Deterministic, Prediction
from tasksuite.protocol import Evidence, Learner, Query, Spec, concatenate_items
from tasksuite.protocol.learner import Requirements
from tasksuite.protocol.priors import Language

MAX_PROGRAM_COUNT = 8  # Per task. The later programs are fallbacks for a query on which the first one fails.


def split_examples_by_task(support: Evidence) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Return each task's valid inputs and each task's valid targets, as CPU tensors of shape `item ...`."""
    item_counts = support.mask.sum(1).tolist()
    return support.x[support.mask].cpu().split(item_counts), support.y[support.mask].cpu().split(item_counts)


def stack_programs(programs_by_task: list[list[Tensor]]) -> Tensor:
    """Stack up to `MAX_PROGRAM_COUNT` programs per task, padded with zeros, into shape `task program opcode`."""
    empty_program = torch.zeros(1, dtype=torch.uint8)
    padded_programs = []
    for programs in programs_by_task:
        padded_programs += programs + [empty_program] * (MAX_PROGRAM_COUNT - len(programs))
    return nn.utils.rnn.pad_sequence(padded_programs, batch_first=True).unflatten(0, (-1, MAX_PROGRAM_COUNT))


class ProgramState(NamedTuple):
    support: Evidence
    programs: Tensor  # task program opcode; the best first, and all zeros where there are no more


class ProgramLearner(Learner[ProgramState | None]):
    """A learner that predicts the output of the first of its programs that runs without failure on a query."""

    requirements = Requirements("a language of programs", prior=Language)

    def __init__(self, spec: Spec, options: Any) -> None:
        super().__init__(spec, options)
        assert isinstance(spec.prior, Language)
        self.language = spec.prior

    @abstractmethod
    def find_programs(self, support: Evidence) -> Tensor:
        """Return programs consistent with each task's support, best first, in the format of `stack_programs`."""

    def init(self, seeds: Tensor) -> ProgramState | None:
        return None

    def observe(self, state: ProgramState | None, evidence: Evidence) -> ProgramState:
        support = evidence if state is None else concatenate_items([state.support, evidence])
        return ProgramState(support, self.find_programs(support).to(support.x.device))

    def predict(self, state: ProgramState | None, query: Query) -> Prediction:
        assert state is not None, "observe must be called first, even with empty evidence."
        outputs = self.language.run(state.programs, query.x)  # task program query ...
        program_indices = self.language.is_successful(outputs).byte().argmax(1)  # task query
        task_count, query_count = program_indices.shape
        task_indices = torch.arange(task_count, device=program_indices.device)[:, None]
        query_indices = torch.arange(query_count, device=program_indices.device)
        y = outputs[task_indices, program_indices, query_indices]
        programs = state.programs[task_indices, program_indices]
        return Deterministic(y, programs * self.language.is_successful(y)[..., None])
