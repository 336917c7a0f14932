"""The optional members of a learner, and the functions through which the library reads them.

A learner gains a capability by defining its members, and need not inherit from the protocol. The functions do not use
`isinstance`, which cannot see a member that is a submodule.
"""

from typing import Any, NamedTuple, Protocol, cast

from torch import Tensor

from tasksuite.protocol.learner import Learner, Preprocessor, find_preprocessor


class Privileged[State](Protocol):
    """A learner that receives each task's hidden information, as an oracle does. It also sets `privileged = True`."""

    def confide(self, state: State, secret: Any) -> State:
        """Return the state after receiving the tasks' hidden information. It is called once, after `init`."""


class Iterative(Protocol):
    """A learner that adapts in steps, for which a study draws adaptation curves."""

    @property
    def steps_option(self) -> str:
        """The name of the option that sets the number of adaptation steps at evaluation."""

    @property
    def usual_steps(self) -> int:
        """The number of adaptation steps at evaluation under its present options."""


class SelectsLabels(Protocol):
    """A learner with its own acquisition policy for active learning. See `tasksuite.wrappers.active`."""

    @property
    def picker(self) -> Learner[Any]:
        """The policy that selects the items to label."""


class WeighsUnlabelledItems[State](Protocol):
    """A semi-supervised learner whose soft assignments can be plotted."""

    def compute_unlabelled_weights(self, state: State) -> Tensor | None:
        """Return the weight of each item in each class, of shape `task item way`, or None if it assigned none."""


class HasInputPreprocessor(Protocol):
    """A learner that names the `Preprocessor` of its inputs, because it has another, as for class descriptions."""

    def get_input_preprocessor(self) -> Preprocessor | None:
        """Return the preprocessor of the inputs, or None if they have none."""


class TracksTrainingProgress(Protocol):
    """A learner whose training loss follows a schedule."""

    def set_training_progress(self, progress: float) -> None:
        """Receive the completed fraction of `train.steps`, before each training step.

        Copy it into a buffer in place. A traced graph reads the buffer again, but keeps a Python number constant.
        """


class ValidatesTraining(Protocol):
    """A learner that can tell, once it is built and its backbone is loaded, that training cannot succeed."""

    def validate_training(self) -> None:
        """Raise a `UsageError` if the learner cannot learn in its present configuration."""


class AdaptationSteps(NamedTuple):
    """The name of the option that sets a learner's number of adaptation steps at evaluation, and that number."""

    option_name: str
    default_count: int | None


class Adapters(NamedTuple):
    """The names of a learner's attributes that depend on the input space, and of those that depend on the targets.

    When one learner trains on a mixture of families, all other attributes are shared between them.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def _get_optional_member(learner: Learner[Any], name: str) -> Any:
    if hasattr(type(learner), name):  # An AttributeError within a property must not pass for a missing member.
        return getattr(learner, name)
    return getattr(learner, name, None)


def give_privileged_info[State](learner: Learner[State], state: State, privileged_info: Any) -> State:
    """Return the state of a `Privileged` learner after it receives `privileged_info`, or `state` for any other."""
    if not learner.privileged:
        return state
    return cast("Privileged[State]", learner).confide(state, privileged_info)


def get_adaptation_steps(learner: Learner[Any]) -> AdaptationSteps | None:
    """Return how the number of steps of an `Iterative` learner is set, or None for any other learner."""
    option_name = _get_optional_member(learner, "steps_option")
    if not option_name:
        return None
    return AdaptationSteps(option_name, _get_optional_member(learner, "usual_steps"))


def set_training_progress(learner: Learner[Any], progress: float) -> None:
    """Pass the completed fraction of `train.steps` to a learner that `TracksTrainingProgress`."""
    if hasattr(type(learner), "set_training_progress"):
        cast("TracksTrainingProgress", learner).set_training_progress(progress)


def validate_training(learner: Learner[Any]) -> None:
    """Raise a `UsageError` if a learner that `ValidatesTraining` cannot learn. Any other learner is accepted."""
    if hasattr(type(learner), "validate_training"):
        cast("ValidatesTraining", learner).validate_training()


def get_picker(learner: Learner[Any]) -> Learner[Any] | None:
    """Return the acquisition policy of a learner that `SelectsLabels`, or None for any other learner."""
    return _get_optional_member(learner, "picker")


def get_unlabelled_weights[State](learner: Learner[State], state: State) -> Tensor | None:
    """Return the soft assignments of a learner that `WeighsUnlabelledItems`, of shape `task item way`, or else None."""
    compute_weights = _get_optional_member(learner, "compute_unlabelled_weights")
    return None if compute_weights is None else compute_weights(state)


def get_preprocessor(learner: Learner[Any]) -> Preprocessor | None:
    """Return the `Preprocessor` that must be applied to the inputs before `learner.embed`, or None."""
    if hasattr(type(learner), "get_input_preprocessor"):
        return cast("HasInputPreprocessor", learner).get_input_preprocessor()
    return find_preprocessor(learner)


def get_adapters(learner: Learner[Any] | type[Learner[Any]]) -> Adapters:
    """Return the learner's `input_adapters` and `output_adapters`. Without either, it cannot mix different spaces."""
    return Adapters(tuple(getattr(learner, "input_adapters", ())), tuple(getattr(learner, "output_adapters", ())))


def has_second_derivatives(learner: Learner[Any]) -> bool:
    """Return whether the learner's predictions are twice differentiable, as TRPO needs.

    A learner declares that they are not by setting `second_derivatives = False`.
    """
    return bool(getattr(learner, "second_derivatives", True))


def allows_padding(learner: Learner[Any]) -> bool:
    """Return whether compiled training may pad the learner's episodes."""
    return learner.pads and not learner.traits.mixes_batch_items


def describe_transductive_setting(learner: Learner[Any]) -> str:
    """Return how a user declares `learner` transductive, for an error message."""
    if hasattr(learner.options, "transductive"):
        return "set learner.transductive=true"
    return f"set `transductive = True` in the class {type(learner).__name__}"
