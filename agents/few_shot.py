"""The base class of learners that fit a model to the embedded support and apply it to the queries."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

from gymnasium.spaces import Box, Space
from torch import Tensor

from tasksuite.agents.networks.encoders import ENCODER_REQUIREMENTS, EncoderOptions, create_encoder
from tasksuite.core.errors import UsageError
from tasksuite.predictions import Prediction
from tasksuite.protocol import Evidence, Learner, Query, Spec, concatenate_items
from tasksuite.protocol.learner import LearnerTraits, Requirements
from tasksuite.spaces import Choice

_TARGET_DESCRIPTIONS: dict[type, str] = {Choice: "classes", Box: "values"}


class FewShotState(NamedTuple):
    """What a `FewShot` learner knows about a batch of tasks."""

    seeds: Tensor  # task
    support: Evidence | None = None  # all the evidence so far
    adapted: Any = None  # the result of `adapt`


class FewShot(Learner[FewShotState]):
    """A supervised learner with a backbone. A subclass implements `adapt` and `answer`.

    Both receive embeddings as `x`, of shape `task item feature`. When more evidence arrives, `adapt` is called again
    on all of it.

    Attributes:
        targets: The classes of target space that it supports: `Choice` by default, and `Box` for regression.
        encoder: The backbone that `learner.backbone` selects.
        feature_count: The size of an embedding.
    """

    Options = EncoderOptions  # type: ignore[assignment]
    targets: ClassVar[tuple[type[Space[Any]], ...]] = (Choice,)
    requirements = ENCODER_REQUIREMENTS
    traits = LearnerTraits(is_compilable=True)

    def __init__(self, spec: Spec, options: EncoderOptions) -> None:
        super().__init__(spec, options)
        self.encoder, self.feature_count = create_encoder(spec.inputs, options.backbone, options.finetune)

    @classmethod
    def objection(cls, spec: Spec) -> str | None:
        descriptions = [_TARGET_DESCRIPTIONS.get(space_class, space_class.__name__) for space_class in cls.targets]
        label_requirements = Requirements(f"labelled {' or '.join(descriptions)}", "labels", targets=cls.targets)
        return label_requirements.find_violation(spec) or super().objection(spec)

    def adapt(self, support: Evidence) -> Any:
        """Fit each task to its support.

        Args:
            support: The labelled examples, with `x` of shape `task item feature`. Items outside `support.mask` are
                padding.

        Returns:
            Any value that `answer` needs, such as class prototypes.
        """
        raise UsageError(f"{type(self).__name__} must define `adapt`.")

    def adapt_with_seeds(self, support: Evidence, seeds: Tensor) -> Any:
        """Fit each task to `support` by calling `adapt`. A learner that samples overrides this method instead.

        Args:
            support: The labelled examples, as for `adapt`.
            seeds: One random seed for each task, of shape `task`.
        """
        return self.adapt(support)

    @abstractmethod
    def answer(self, adapted: Any, query: Query) -> Prediction:
        """Predict the targets of the queries.

        Args:
            adapted: The result of `adapt`.
            query: The queries, with `x` of shape `task item feature`.

        Returns:
            A distribution with leading axes `task item`, such as `Categorical.among(logits, query.ways)`.
        """

    def embed(self, x: Tensor) -> Tensor:
        return self.encoder(x)

    def init(self, seeds: Tensor) -> FewShotState:
        return FewShotState(seeds)

    def observe(self, state: FewShotState, evidence: Evidence) -> FewShotState:
        support = evidence if state.support is None else concatenate_items([state.support, evidence])
        return FewShotState(state.seeds, support, self.adapt_with_seeds(support, state.seeds))

    def predict(self, state: FewShotState, query: Query) -> Prediction:
        assert state.support is not None, "observe precedes predict, even if the evidence is empty."
        return self.answer(state.adapted, query)
