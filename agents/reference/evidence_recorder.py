"""The base class of non-parametric learners, which store the evidence unchanged."""

from torch import Tensor

from tasksuite.protocol import Evidence, Learner, concatenate_items


class EvidenceRecorder(Learner[tuple[Evidence, ...]]):
    """A learner whose state is a tuple of one element, all the evidence so far. A subclass defines `predict`.

    The tuple is empty before the first call of `observe`.
    """

    def init(self, seeds: Tensor) -> tuple[Evidence, ...]:
        return ()

    def observe(self, state: tuple[Evidence, ...], evidence: Evidence) -> tuple[Evidence, ...]:
        return (concatenate_items([*state, evidence]),)
