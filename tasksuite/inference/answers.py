"""Converts a learner's predictions to a user's class names and units, and formats them as a table, CSV or images."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from os import PathLike
from pathlib import Path, PurePath
from typing import Any

import torch
from gymnasium.spaces import Box, Space
from torch import Tensor

from tasksuite.core import atomic_io, output_files
from tasksuite.core.errors import DivergedError, UsageError
from tasksuite.core.terminal import escape_controls
from tasksuite.core.text_tables import format_csv, format_table
from tasksuite.predictions import Categorical, Mixture, Normal, Prediction
from tasksuite.protocol import Answer
from tasksuite.spaces import Scaled

_MAX_INPUT_WIDTH = 70  # characters of an input in the printed table
_INPUT_PREFIX_WIDTH = 30  # A longer input keeps this many characters of its start, and fills the rest with its end.
_RECORD_FIELDS = ("input", "prediction", "probabilities", "spread", "program")


def _validate_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise DivergedError(
            "A prediction is not a number. If the learner adapts by gradient descent, lower learner.inner_lr or its "
            "number of steps."
        )


def compute_class_probabilities(prediction: Prediction, class_count: int) -> Tensor:
    """Return the probabilities, of shape `query class`, of a prediction of shape `1 query ...`."""
    if isinstance(prediction, Categorical):
        return prediction.logits[0].softmax(-1)
    labels = prediction.point()
    log_probs = [prediction.log_prob(torch.full_like(labels, label)) for label in range(class_count)]
    return torch.cat(log_probs).T.exp()


def compute_values(prediction: Prediction, target_space: Space[Any]) -> tuple[Tensor, Tensor | None]:
    """Return the point estimates of one task and any standard deviations, of shape `query ...`, in the user's units."""
    points = prediction.point()[0]
    stds = prediction.spread()[0] if isinstance(prediction, Normal | Mixture) else None
    if isinstance(target_space, Scaled):
        points = target_space.denormalize(points)
        if stds is not None:
            stds = stds * target_space.scale
    return points, stds


def _create_class_answers(prediction: Prediction, class_names: list[str]) -> list[Answer]:
    labels = prediction.point()
    probabilities = compute_class_probabilities(prediction, len(class_names))
    _validate_finite(probabilities)
    sorted_probabilities, sorted_labels = probabilities.sort(dim=1, descending=True, stable=True)
    answers = []
    for label, ranking, row in zip(
        labels[0].tolist(), sorted_labels.tolist(), sorted_probabilities.tolist(), strict=True
    ):
        ranked_names = (class_names[ranked_label] for ranked_label in ranking)
        answers.append(Answer("", class_names[label], dict(zip(ranked_names, row, strict=True))))
    return answers


def _create_value_answers(prediction: Prediction, target_space: Space[Any]) -> list[Answer]:
    points, stds = compute_values(prediction, target_space)
    _validate_finite(points)
    is_scalar = isinstance(target_space, Box) and target_space.shape == (1,)

    def convert_to_list(values: Tensor) -> list[Any]:
        return (values[:, 0] if is_scalar else values).tolist()

    values = convert_to_list(points)
    spreads = [None] * len(values) if stds is None else convert_to_list(stds)
    return [Answer("", value, spread=spread) for value, spread in zip(values, spreads, strict=True)]


def create_answers(prediction: Prediction, target_space: Space[Any], class_names: list[str]) -> list[Answer]:
    """Convert the prediction of one task to an answer for each query. The answers' `input` is left empty.

    Args:
        prediction: A prediction of shape `1 query ...`.
        target_space: The space of the targets, which may define their units.
        class_names: The name of each label, or an empty list if the targets are not classes.

    Raises:
        DivergedError: If a predicted value or probability is not finite.
    """
    if class_names:
        return _create_class_answers(prediction, class_names)
    return _create_value_answers(prediction, target_space)


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_format_value, value))
    return f"{value:.5g}" if isinstance(value, float) else " ".join(str(value).split())


def _shorten_input(text: str) -> str:
    if len(text) <= _MAX_INPUT_WIDTH:
        return text
    prefix = text[:_INPUT_PREFIX_WIDTH] + "..."
    return prefix + text[len(prefix) - _MAX_INPUT_WIDTH :]


def _list_column_values(answer: Answer) -> list[Any]:
    values = [answer.input, answer.prediction]
    if answer.probabilities:
        values.append(answer.probabilities[answer.prediction])
    return values + [value for value in (answer.spread, answer.program) if value is not None]


def _list_column_names(answer: Answer) -> list[str]:
    if answer.probabilities:
        last_column = "probability"
    elif answer.program is None:
        last_column = "spread"
    else:
        last_column = "program"
    return ["input", "prediction", last_column][: len(_list_column_values(answer))]


def validate_answers_path(path: Path) -> None:
    """Raise a UsageError unless `path` is a new `.csv` file, or a new or empty directory for masks."""
    is_csv = path.suffix.lower() == ".csv"
    if path.is_file() or (path.suffix and not is_csv):
        raise UsageError(f"Answers are saved to a new .csv file, or masks to a new directory. {path} is neither.")
    if is_csv:
        output_files.validate_new_path(path)
    else:
        output_files.validate_empty_directory(path)


@dataclass(frozen=True)
class Answers(Sequence[Answer]):
    """A sequence with one `Answer` for each query, in order. Printing it gives a table."""

    rows: tuple[Answer, ...]
    """The answers."""
    notes: tuple[str, ...] = ()
    """Warnings about the queries and how they were read."""

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    def __iter__(self) -> Iterator[Answer]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def records(self) -> list[dict[str, Any]]:
        """Return each answer as a dict of its fields that are not None, for JSON or a data frame."""
        return [
            {key: getattr(row, key) for key in _RECORD_FIELDS if getattr(row, key) is not None} for row in self.rows
        ]

    def save(self, path: str | PathLike[str]) -> None:
        """Write the answers to a new `.csv` file, or write segmentation masks to a new directory.

        Args:
            path: The file or directory. Each mask becomes a PNG file that is named after its query image.

        Raises:
            UsageError: If `path` is an existing file or a directory that is not empty, or if it does not end in `.csv`
                although the answers are not segmentation masks.
        """
        path = Path(path)
        validate_answers_path(path)
        if path.suffix.lower() == ".csv":
            # Excel needs the byte order mark to decode non-ASCII characters.
            atomic_io.write_file(path, self.to_csv().encode("utf-8-sig"))
        else:
            self._save_masks(path)

    def _save_masks(self, directory: Path) -> None:
        stem_counts = Counter[str]()  # Case-insensitive, as some file systems are.
        for row in self.rows:
            if row.image is None:
                raise UsageError(f"These answers are not masks, so the path must be a new .csv file; got {directory}.")
            stem = PurePath(row.input).stem
            while stem_counts[stem.casefold()]:
                stem_counts[stem.casefold()] += 1
                stem += f"-{stem_counts[stem.casefold()]}"
            stem_counts[stem.casefold()] = 1
            buffer = BytesIO()
            row.image.save(buffer, "png")
            atomic_io.write_file(directory / f"{stem}.png", buffer.getvalue())

    def to_csv(self) -> str:
        """Return the printed table's columns as CSV, followed by a column `p(NAME)` for each class's probability."""
        class_names = sorted({name for row in self.rows for name in row.probabilities or ()})
        lines: list[list[Any]] = [[*_list_column_names(self.rows[0]), *(f"p({name})" for name in class_names)]]
        for row in self.rows:
            probabilities = row.probabilities or {}
            lines.append([*_list_column_values(row), *map(probabilities.get, class_names)])
        return format_csv(lines)

    def __repr__(self) -> str:
        lines = [_list_column_names(self.rows[0])]
        for row in self.rows:
            input_text, prediction_text, *other_texts = map(_format_value, _list_column_values(row))
            lines.append([_shorten_input(input_text), row.summary or prediction_text, *other_texts])
        return escape_controls("\n".join([format_table(lines), *self.notes]))
