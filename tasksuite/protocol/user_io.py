"""The values that a family's `read`, `answers` and `paint` methods take and return."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from tasksuite.predictions import Prediction
from tasksuite.protocol.messages import Round

if TYPE_CHECKING:
    from PIL.Image import Image


class Given(NamedTuple):
    """A user's examples, as parsed by a family's `read` method.

    Attributes:
        x: Inputs, of shape `item ...`.
        y: Targets, of shape `item ...`. Queries need none.
        names: The source of each item, such as a file name or a table row.
        tasks: The name of each item's task, if the data state it.
        details: Any data per item that the family's `answers` method needs, such as an image's original size.
        notes: Warnings about how the data were read.
        has_directory_tasks: Whether `tasks` are only directory names. A support with one task then applies to all
            queries.
        image_files: The files of `x`, if their intensity scale must match that of other reads. The predictor's
            preprocessor then decodes them.
    """

    x: Tensor
    y: Tensor | None
    names: Sequence[str]
    tasks: Sequence[str] | None = None
    details: Sequence[Any] = ()
    notes: tuple[str, ...] = ()
    has_directory_tasks: bool = False
    image_files: Sequence[Any] = ()

    def select_rows(self, rows: Sequence[int]) -> Given:
        """Return the `x`, `y`, `names`, `tasks` and `details` of the items at the indices `rows`."""
        indices = list(rows)

        def select_values(values: Any) -> Any:
            return [values[index] for index in indices] if values else values

        return Given(
            x=self.x[indices],
            y=None if self.y is None else self.y[indices],
            names=select_values(self.names),
            tasks=select_values(self.tasks),
            details=select_values(self.details),
        )


@dataclass(frozen=True)
class Answer:
    """The prediction for one query, in the user's units and class names.

    Attributes:
        input: The source of the query: a file name, a text or a table row.
        prediction: A class name, a value, a list of values, or any JSON value that the family returns.
        probabilities: The probability of each class, in descending order.
        spread: The standard deviation, in the units of the target.
        program: The program that produced the prediction, if the learner searches for one. It is empty if the search
            found none.
        summary: The text that the printed table shows instead of `prediction`.
        image: The predicted mask, if the target is a mask.
    """

    input: str
    prediction: Any
    probabilities: dict[str, float] | None = None
    spread: float | list[float] | None = None
    program: str | None = None
    summary: str | None = field(default=None, repr=False)
    image: Image | None = field(default=None, repr=False)

    def with_input(self, input: str) -> Answer:
        """Return a copy with another `input`."""
        return Answer(input, self.prediction, self.probabilities, self.spread, self.program, self.summary, self.image)


class Shown(NamedTuple):
    """The task that a family's `paint` method draws.

    Attributes:
        episode: The episode, with a batch size of 1.
        prediction: The learner's prediction for the queries, or None if no learner played the episode.
        split: The name of the split.
        number: The episode's index in the split.
    """

    episode: Round
    prediction: Prediction | None
    split: str
    number: int
