"""The rows that evaluation returns, and their text table."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from tasksuite.core.terminal import escape_controls
from tasksuite.core.text_tables import format_table
from tasksuite.scoring.episode_scores import EpisodeScores
from tasksuite.scoring.statistics import Estimate

if TYPE_CHECKING:
    import pandas as pd

NO_MATH_CLASSES = "tex2jax_ignore mathjax_ignore"  # With these, a notebook leaves `$` in a name as text.
_FLAG_LABELS = {"privileged": "ceiling", "transductive": "transductive", "bound": "bound", "taught": "taught"}
_MAIN_COLUMNS = ("family", "learner", "split", "ways", "shots", "metric", "mean", "ci95", "episodes")
_UNIT_COLUMNS = ("ci95_episodes", "sampling_units")


@dataclass(frozen=True)
class Row:
    """The result of one learner on one metric, for a family at one size."""

    family: str
    """The name of the family that was evaluated."""
    learner: str
    """The name of the learner or run."""
    split: str
    """The split from which the episodes were sampled."""
    ways: int | None
    """The number of classes or arms, or None if there are none or it varies between episodes."""
    shots: int | None
    """The number of shots, or None if it varies between episodes."""
    metric: str
    """The name of the metric. `NAME@POINT` is its value at one rollout, instance or stratum."""
    higher_is_better: bool
    """Whether a higher `mean` is better."""
    mean: float
    """The mean of the metric over episodes."""
    ci95: float | None
    """The half-width of the 95% confidence interval over episodes and sampling units, for this one trained model.
    None if there are too few of either."""
    episodes: int
    """The number of episodes that were scored."""
    transductive: bool
    """Whether a prediction may depend on the episode's other queries."""
    partial: bool
    """Whether the data, in training or in evaluation, were an incomplete copy of the data set."""
    trained_on: str | None
    """The family on which the run was trained, or None for an untrained learner."""
    seed: int | None
    """The seed of the training run, or None for an untrained learner."""
    family_version: int
    """The family's version, which increases whenever its tasks or their scoring change."""
    family_options: dict[str, Any]
    """All options of the family."""
    learner_options: dict[str, Any]
    """All options of the learner."""
    left_out: dict[str, int]
    """The classes that were excluded for having too few items, with their item counts."""
    fingerprint: str
    """A hash that is equal for two rows if they were scored on the same episodes."""
    condition: str = ""
    """In a study, the options that were changed for this evaluation only."""
    privileged: bool = False
    """Whether the learner received privileged information about the task, which makes the score a ceiling."""
    bound: bool = False
    """Whether the learner's `nll` is only an upper bound."""
    taught: bool = False
    """Whether the learner was trained on the tasks' programs. It never receives them in evaluation."""
    ci95_episodes: float | None = None
    """The half-width of the 95% confidence interval over episodes only, as most papers report it."""
    sampling_units: int | None = None
    """The number of distinct test tasks or classes, or None if the tasks are unbounded."""
    stored_by: str = ""
    """The library version that trained or scored the learner, if it is not the current version."""


def get_estimate_fields(estimate: Estimate) -> dict[str, Any]:
    """Return the fields of `Row` that come from the estimate of its mean."""
    return {name: getattr(estimate, name) for name in ("mean", "ci95", "ci95_episodes", "episodes", "sampling_units")}


def get_learner_labels(rows: Sequence[Row]) -> list[str]:
    """Return the qualifiers that follow a learner's name in a table, such as `transductive` or `version 0.1.0`."""
    labels = [label for flag, label in _FLAG_LABELS.items() if any(getattr(row, flag) for row in rows)]
    return labels + [f"version {version}" for version in sorted({row.stored_by for row in rows}) if version]


def format_significant(value: float, digits: int) -> str:
    """Format `value` with `digits` significant digits, or as an integer if that shows more and it is below 1e7."""
    if 10 ** (digits - 1) - 0.05 <= abs(value) < 1e7:
        return f"{value:.0f}"
    return f"{value:#.{digits}g}"


def format_class_sizes(item_counts: Mapping[str, int]) -> str:
    """Format the number of classes in `item_counts`, followed by the first five with their item counts."""
    first_classes = ", ".join(f"{name} ({count} items)" for name, count in list(item_counts.items())[:5])
    return f"{len(item_counts)} in all: {first_classes}"


def format_option_value(value: Any) -> str:
    """Format an option's value as it is written on the command line."""
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _format_interval(half_width: float | None) -> str:
    return "-" if half_width is None else format_significant(half_width, 2)


def _format_key_columns(row: Row) -> list[str]:
    learner = row.learner + "".join(f" ({label})" for label in get_learner_labels([row]))
    shots = "-" if row.shots is None else str(row.shots)
    return [row.family, learner, row.split, str(row.ways or "-"), shots]


def _format_estimate_columns(row: Row) -> list[str]:
    return [
        format_significant(row.mean, 4),
        _format_interval(row.ci95),
        str(row.episodes),
        _format_interval(row.ci95_episodes),
        str(row.sampling_units or "-"),
    ]


def _format_html_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def format_row(texts: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    body = "\n".join(format_row(row, "td") for row in rows)
    return f"<table><thead>{format_row(header, 'th')}</thead><tbody>{body}</tbody></table>"


@dataclass(frozen=True)
class Results:
    """A sequence of result rows, each with its score in every episode.

    Printing it, or displaying it in a notebook, gives a table, and `+` concatenates two of them.
    """

    rows: tuple[Row, ...] = ()
    """One row for each learner, size and metric."""
    scores: tuple[np.ndarray, ...] = ()
    """For each row, its scores, of shape `episode`."""
    notes: tuple[str, ...] = ()
    """Warnings and remarks, which are printed below the table."""
    samples: tuple[EpisodeScores, ...] = field(default=(), compare=False)
    """For each row, `scores` together with their sampling units."""

    def __post_init__(self) -> None:
        if not self.samples:
            object.__setattr__(self, "samples", tuple(map(EpisodeScores.create, self.scores)))

    @staticmethod
    def create(rows: Sequence[Row], samples: Sequence[EpisodeScores], notes: Iterable[str] = ()) -> Results:
        """Create results from rows and, for each row, the scores of one seed."""
        return Results(tuple(rows), tuple(sample.values[0] for sample in samples), tuple(notes), tuple(samples))

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return self.rows[index]

    def __add__(self, other: Results) -> Results:
        notes = tuple(dict.fromkeys(self.notes + other.notes))
        return Results(self.rows + other.rows, self.scores + other.scores, notes, self.samples + other.samples)

    def only(self, *metrics: str) -> Results:
        """Select rows by metric.

        Args:
            *metrics: The names of the metrics to keep.

        Returns:
            The matching rows in their present order, with their scores and all notes.
        """
        metric_set = set(metrics)
        indices = [index for index, row in enumerate(self.rows) if row.metric in metric_set]
        rows = [self.rows[index] for index in indices]
        return Results.create(rows, [self.samples[index] for index in indices], self.notes)

    def label_version(self, version: str) -> Results:
        """Return a copy whose rows state that library `version` computed them."""
        return replace(self, rows=tuple(replace(row, stored_by=version) for row in self.rows))

    def records(self) -> list[dict[str, Any]]:
        """Return each row as a dict of its fields, for JSON or a data frame."""
        return [asdict(row) for row in self.rows]

    def to_frame(self) -> pd.DataFrame:
        """Return a pandas data frame with a row for each `Row` and a column for each of its fields."""
        import pandas as pd  # Evaluation does not need it.

        frame = pd.DataFrame(self.records(), columns=[row_field.name for row_field in fields(Row)])
        dtypes = dict.fromkeys(("ways", "shots", "seed", "sampling_units"), "Int64")
        return frame.astype(dtypes | dict.fromkeys(("mean", "ci95", "ci95_episodes"), "float64"))

    def _format_tables(self) -> tuple[list[list[str]], list[list[str]]]:
        """Return the header and rows of the main table, and a row for each curve `METRIC@POINT`."""
        lines = [[*_MAIN_COLUMNS, *_UNIT_COLUMNS]]
        curves: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for row in self.rows:
            key_columns = _format_key_columns(row)
            metric, _, point = row.metric.partition("@")
            if point:
                curves[*key_columns, f"{metric}@"].append(f"{point}: {format_significant(row.mean, 3)}")
            else:
                lines.append([*key_columns, metric, *_format_estimate_columns(row)])
        has_units = any(row.sampling_units or row.ci95 != row.ci95_episodes for row in self.rows)
        if not has_units:
            lines = [line[: len(_MAIN_COLUMNS)] for line in lines]
        return lines, [[*columns, "  ".join(points)] for columns, points in curves.items()]

    def __repr__(self) -> str:
        lines, curve_lines = self._format_tables()
        sections = [format_table(lines)]
        if curve_lines:
            sections += ["", format_table(curve_lines)]
        return escape_controls("\n".join([*sections, *self.notes]))

    def _repr_html_(self) -> str:
        (header, *lines), curve_lines = self._format_tables()
        elements = [_format_html_table(header, lines)]
        if curve_lines:
            elements.append(_format_html_table([*header[: header.index("mean")], "mean at each point"], curve_lines))
        elements += [f"<p>{escape(note)}</p>" for note in self.notes]
        return f'<div class="{NO_MATH_CLASSES}">{"".join(elements)}</div>'
