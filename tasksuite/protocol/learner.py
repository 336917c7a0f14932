"""The base class of every learner, and the declarations that describe one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from inspect import isroutine
from types import UnionType
from typing import Any, ClassVar

from torch import Tensor, nn

from tasksuite.core.option_usage import Unused, Usage
from tasksuite.core.user_methods import list_user_methods
from tasksuite.nn.backbone_profile import get_profiles
from tasksuite.nn.parameters import has_trainable_parameters
from tasksuite.predictions import Prediction, compute_weighted_nll, concatenate_predictions, validate_prediction
from tasksuite.protocol.family import Spec
from tasksuite.protocol.messages import Evidence, Key, PackedRounds, Query

ClassInfo = type | UnionType | tuple[type, ...]


class Preprocessor(nn.Module, ABC):
    """The first stage of an encoder, with nothing to learn, such as a tokenizer or a frozen model.

    The runner calls `preprocess` before `Learner.embed`, without gradients, and may cache the result. Within the
    encoder, `forward` is therefore the identity.
    """

    has_safe_kernels = True

    @abstractmethod
    def preprocess(self, x: Tensor) -> Tensor:
        """Convert one or more raw inputs, of shape `item ...`, to the next stage's inputs, of shape `item ...`."""

    def list_export_stages(self) -> list[Callable[[Tensor], Tensor]]:
        """Return functions that `torch.export` can trace, and whose composition in order equals `preprocess`."""
        return [self.preprocess]

    def forward(self, x: Tensor) -> Tensor:
        return x


def find_preprocessor(module: nn.Module) -> Preprocessor | None:
    """Return the first `Preprocessor` within `module`, or None if it has none."""
    return next((layer for layer in module.modules() if isinstance(layer, Preprocessor)), None)


@dataclass(frozen=True)
class Requirements:
    """The families that a learner can run on. The default accepts all, and `first & second` requires both.

    Attributes:
        description: What the next five fields require, as the object of "needs", such as "class labels".
        feedback: The required `Spec.feedback`, "labels" or "rewards".
        inputs: The accepted classes of input space, as `isinstance` takes them.
        targets: The accepted classes of target space.
        prior: The accepted classes of `Spec.prior`.
        condition: Any other test of the spec.
        checks: Further tests, each of which returns its own reason for rejecting a spec, or None.
    """

    description: str = "another family"
    feedback: str | None = None
    inputs: ClassInfo = object
    targets: ClassInfo = object
    prior: ClassInfo = object
    condition: Callable[[Spec], object] | None = None
    checks: tuple[Callable[[Spec], str | None], ...] = ()

    def __and__(self, other: Requirements) -> Requirements:
        return replace(self, checks=(*self.checks, other.find_violation))

    def find_violation(self, spec: Spec) -> str | None:
        """Return the first requirement that `spec` violates, as in "needs class labels", or None."""
        is_satisfied = (
            self.feedback in (None, spec.feedback)
            and isinstance(spec.inputs, self.inputs)
            and isinstance(spec.targets, self.targets)
            and isinstance(spec.prior, self.prior)
            and (self.condition is None or self.condition(spec))
        )
        if not is_satisfied:
            return f"needs {self.description}"
        return next(filter(None, (check(spec) for check in self.checks)), None)


@dataclass(frozen=True)
class LearnerTraits:
    """How the trainer and the evaluator must treat a learner. Change one with `dataclasses.replace`.

    Attributes:
        is_compilable: Whether its meta-gradient can be traced, and is faster when compiled.
        is_episodic: Whether it trains on episodes. Otherwise it trains on all the training classes at once.
        has_bounded_log_prob: Whether its `log_prob` is only a lower bound. Its results are then marked `bound`.
        takes_descriptions: Whether it reads `Evidence.descriptions`.
        mixes_batch_items: Whether each task must be embedded and evaluated separately, without padding. The probe
            that precedes training and evaluation sets it.
        has_side_effects: Whether a training step changes module state, which a traced graph would not do. The probe
            sets it.
        uses_checkpointing: Whether it should recompute activations to save memory. The trainer sets it.
    """

    is_compilable: bool = False
    is_episodic: bool = True
    has_bounded_log_prob: bool = False
    takes_descriptions: bool = False
    mixes_batch_items: bool = False
    has_side_effects: bool = False
    uses_checkpointing: bool = False


def _defines_methods(cls: type) -> bool:
    """Return whether the body of `cls` itself defines a method or a property."""
    members = (member for name, member in vars(cls).items() if not name.startswith("__annotate"))
    return any(isroutine(member) or isinstance(member, property) for member in members)


class Learner[State](nn.Module, ABC):
    """An algorithm that adapts to a batch of tasks. A subclass implements `init`, `observe` and `predict`.

    Meta-parameters belong to the module. What is known about a task belongs to a state, which is an immutable value.
    `tasksuite.protocol.learner_capabilities` lists the optional members that a subclass may add.

    Args:
        spec: The spaces and the kind of feedback of the family.
        options: An instance of the class's `Options`.

    Attributes:
        requirements: The families that it can run on.
        traits: How it must be trained and evaluated.
        max_ways: The largest number of classes that it accepts, or None for any number.
        takes_unlabelled: Whether it receives unlabelled items. Otherwise they are removed before they are embedded.
        transductive: Whether a prediction may depend on the other queries. Its results are then marked.
        privileged: Whether it receives the task's hidden information through `confide`. Its results are then marked.
        taught: Whether it trains on the programs that solve the tasks. Its results are then marked.
        pads: Whether compiled training may pad its episodes to a few sizes. Set it once `tasksuite check` passes. A
            subclass that adds or overrides a method does not inherit it.
    """

    @dataclass(frozen=True)
    class Options:
        """A learner with options defines its own frozen dataclass under this name."""

    requirements: ClassVar[Requirements] = Requirements()
    traits: LearnerTraits = LearnerTraits()
    max_ways: int | None = None
    takes_unlabelled: bool = False
    transductive: bool = False
    privileged: ClassVar[bool] = False
    taught: ClassVar[bool] = False
    pads: bool = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # `pads` vouches for the methods of the class that declares it, and a new method may ignore the mask.
        declaring_class = next(base for base in cls.__mro__ if "pads" in vars(base))
        added_classes = set(cls.__mro__) - set(declaring_class.__mro__)
        if issubclass(declaring_class, Learner) and any(map(_defines_methods, added_classes)):
            cls.pads = False

    def __init__(self, spec: Spec, options: Any) -> None:
        super().__init__()
        self.spec = spec
        self.options = options
        if getattr(options, "transductive", False) is True and not self.transductive:
            self.transductive = True

    @classmethod
    def objection(cls, spec: Spec) -> str | None:
        """Return why the learner is incompatible with a family of this `spec`, as in "needs class labels", or None.

        The default tests `requirements`.
        """
        return cls.requirements.find_violation(spec)

    @property
    def ready(self) -> bool:
        """Whether it can be evaluated without training. By default, whether it has no trainable parameter."""
        return not has_trainable_parameters(self)

    def embed(self, x: Tensor) -> Tensor:
        """Compute whatever depends on one item alone. The default is the identity.

        `observe` and `predict` receive the result in place of the raw inputs, so the runner embeds an item once
        however many episodes contain it.

        Args:
            x: Inputs, of shape `item ...`, after any `Preprocessor`.

        Returns:
            Embeddings, of shape `item ...`.
        """
        return x

    @abstractmethod
    def init(self, seeds: Tensor) -> State:
        """Return the state before any evidence.

        Args:
            seeds: One integer for each task, of shape `task`, for a learner that samples.
        """

    @abstractmethod
    def observe(self, state: State, evidence: Evidence) -> State:
        """Return the state after adapting to `evidence`, which may have no items. Do not modify `state`."""

    @abstractmethod
    def predict(self, state: State, query: Query) -> Prediction:
        """Return a distribution over the target of each item of `query`, with leading axes `task item`."""

    def unroll(self, seeds: Tensor, rounds: PackedRounds) -> Prediction:
        """Return the predictions for all the queries of recorded rounds, concatenated along the item axis.

        A learner that can compute them in one pass overrides this, and then trains faster on rewards.

        Args:
            seeds: As for `init`.
            rounds: The evidence and the queries of every round.
        """
        state = self.init(seeds)
        predictions = []
        for evidence, query in rounds.unpack_rounds():
            state = self.observe(state, evidence)
            predictions.append(self.predict(state, query))
        return concatenate_predictions(predictions)

    def training_loss(self, seeds: Tensor, rounds: PackedRounds, key: Key) -> Tensor:
        """Return the outer loss of training on labels. The default is the queries' mean negative log-likelihood.

        Args:
            seeds: As for `init`.
            rounds: The evidence and the queries of every round.
            key: The targets of all the queries. For a `taught` learner, it holds the task's program.

        Returns:
            The loss of each task, of shape `task`.
        """
        mask = rounds.query.mask
        prediction = validate_prediction(self.unroll(seeds, rounds))
        return compute_weighted_nll(prediction, key.y, key.reward, mask) / mask.sum(1).clamp(min=1)

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        """Yield the options that have no effect under `usage`. See `tasksuite.core.option_usage`."""
        if not self._can_be_transductive():
            yield Unused("transductive", reason="neither the learner nor its backbone lets queries inform each other")

    def _can_be_transductive(self) -> bool:
        """Return whether the option `learner.transductive` could have an effect on this learner.

        It could if a backbone mixes batch items, or if the class has a user-defined method, which might do so.
        """
        return bool(list_user_methods(type(self))) or any(profile.is_mixing for profile in get_profiles(self).values())
