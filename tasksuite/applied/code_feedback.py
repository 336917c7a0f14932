"""Few-shot grading of students' programs against rubric items."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import torch
from pydantic import Field

import tasksuite as ts
from tasksuite import data, reading, samplers, spaces
from tasksuite.applied.programs import CORRECTNESS_RUBRIC, Submission, read_submissions
from tasksuite.applied.synthetic_tasks import generate_cloze_tasks, generate_error_tasks
from tasksuite.applied.verdict_plot import LINES_PER_PANEL, plot_verdicts
from tasksuite.options import Count, Natural

if TYPE_CHECKING:
    from matplotlib.figure import FigureBase

URL = "https://raw.githubusercontent.com/githubhuyang/refactory/master/data.zip"
CHECKSUM = "sha256:83ad73f288a372583e7a19d090ae133bf126d967534bae68bdf403f9a2cc80d7"
MAX_INPUT_BYTES = 4096
TARGET_SPACE = spaces.Verdict("unmet", "met")
_MIN_SYNTHETIC_LABEL_COUNT = 2  # examples of each label in a synthetic task


def _normalize_program(program: str) -> str:
    """Return `program` without comments, empty lines, and spaces other than indentation and those in strings."""
    lines = (re.sub(r"""#[^'"]*$""", "", line).expandtabs(4).rstrip() for line in program.splitlines())
    return "\n".join(re.sub(r"""("[^"]*"|'[^']*')|(?<=\S) +""", r"\1", line) for line in lines if line)


@lru_cache(maxsize=2)
def _load_submissions(path: str, signature: str) -> tuple[list[Submission], tuple[str, ...]]:
    """Return the submissions at `path` without duplicates, and warnings about those that were dropped.

    Copies of a program in one task count once, and are all dropped if their grades conflict.

    `signature` only invalidates the cache.
    """
    submissions, warnings = read_submissions(path, has_grades=True)
    programs = {submission.program for submission in submissions}
    normalized_programs = {program: _normalize_program(program) for program in programs}
    copy_groups = defaultdict[tuple[str, str], list[Submission]](list)
    for submission in submissions:
        copy_groups[submission.task, normalized_programs[submission.program]].append(submission)
    consistent: list[Submission] = []
    conflicting: list[Submission] = []
    for copies in copy_groups.values():
        is_consistent = len({copy.is_met for copy in copies}) == 1
        (consistent if is_consistent else conflicting).append(copies[0])
    if len(copy_groups) < len(submissions):
        warnings.append(f"Copies of a program count once, which drops {len(submissions) - len(copy_groups):,}.")
    if conflicting:
        warnings.append(
            f"Left out {len(conflicting):,} programs whose copies have both grades, such as {conflicting[0].location}."
        )
    return consistent, tuple(warnings)


def _encode_submissions(submissions: list[Submission]) -> torch.Tensor:
    texts = [submission.text for submission in submissions]
    max_byte_count = max(len(text.encode(errors="replace")) for text in texts)
    return spaces.encode_texts(texts, min(MAX_INPUT_BYTES, max_byte_count))


def _has_both_labels(submissions: list[Submission]) -> bool:
    """Return whether both grades, met and unmet, have at least `_MIN_SYNTHETIC_LABEL_COUNT` submissions."""
    met_count = sum(bool(submission.is_met) for submission in submissions)
    return min(met_count, len(submissions) - met_count) >= _MIN_SYNTHETIC_LABEL_COUNT


@lru_cache(maxsize=6)
def _build_pool(path: str, signature: str, questions: tuple[str, ...], synthetic_fraction: float) -> ts.Pool:
    """Return a pool with one class for each task of `questions`, and for each synthetic task.

    The sampling weights of the synthetic tasks sum to `synthetic_fraction`.
    """
    all_submissions, _ = _load_submissions(path, signature)
    graded = [submission for submission in all_submissions if submission.question in questions]
    weighted_sources = [(graded, 1 - synthetic_fraction)]
    if synthetic_fraction:
        distinct_programs = list({submission.program: submission for submission in graded}.values())
        rng = np.random.default_rng(0)
        for generate_tasks in (generate_cloze_tasks, generate_error_tasks):
            weighted_sources.append((list(generate_tasks(distinct_programs, rng)), synthetic_fraction / 2))

    submissions_by_task = defaultdict[str, list[Submission]](list)
    task_weights: dict[str, float] = {}
    for submissions, total_weight in weighted_sources:
        for submission in submissions:
            submissions_by_task[submission.task].append(submission)
        task_names = {submission.task for submission in submissions}
        task_weights |= dict.fromkeys(task_names, total_weight / max(1, len(task_names)))
    # The user cannot fix a synthetic task that is too small, so it is dropped here, where it causes no warning.
    graded_tasks = {submission.task for submission in graded}
    tasks = {
        name: members
        for name, members in submissions_by_task.items()
        if name in graded_tasks or _has_both_labels(members)
    }
    items = [submission for members in tasks.values() for submission in members]
    tags = {
        "yes": torch.tensor([submission.is_met for submission in items]),
        "weight": torch.tensor([task_weights[submission.task] for submission in items]),
    }
    sizes = torch.tensor([len(members) for members in tasks.values()])
    task_questions = [members[0].question for members in tasks.values()]
    return ts.Pool(_encode_submissions(items), sizes, list(tasks), tags=tags, unit_names=task_questions)


def _get_natural_sort_key(name: str) -> tuple[str, str]:
    """Return a sort key that orders the numbers in names by value, so that `q2` precedes `q10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name


@dataclass(frozen=True)
class CodeFeedback(ts.Pooled):
    """Grades programs for an unseen question, from a few graded ones (Wu et al. 2021). By default, on Refactory.

    A task is one rubric item of one question. The texts of both precede each program, as two comment lines.
    """

    shots: Natural = 10
    """The maximum number of support programs with each grade."""
    queries: Count = 10
    """The maximum number of queries with each grade. At most half of a task's programs with a grade are queries."""
    fold: Natural = 0
    """The index of the test question, in natural order of their names. The next question is the validation split.
    `--sweep family.fold=0,1,2,3,4` tests on each in turn."""
    drills: Annotated[float, Field(ge=0, lt=1)] = 0.3
    """The fraction of training tasks that are synthetic, and generated from the training programs: which of two tokens
    was masked, and whether a syntax error or another bug was injected."""
    data: reading.Location | None = None
    """Your graded programs: a table, or a directory or zip in Refactory's layout. Training needs three questions."""

    @property
    def spec(self) -> ts.Spec:
        return ts.Spec(spaces.Text(), TARGET_SPACE)

    @property
    def dataset_id(self) -> object:
        """A value that identifies the data set: the path of the submissions, or None for Refactory."""
        return self.data

    @cached_property
    def _path_and_signature(self) -> tuple[str, str]:
        """The path of the submissions (Refactory by default), and a cache key that changes with its files."""
        path = self.data or data.fetch_file("refactory", "data.zip", URL, CHECKSUM)
        return str(path), reading.compute_path_signature(path)

    @cached_property
    def _questions(self) -> list[str]:
        """The questions, rotated so that the test question is first and the validation question second."""
        path, signature = self._path_and_signature
        submissions, _ = _load_submissions(path, signature)
        questions = sorted({submission.question for submission in submissions}, key=_get_natural_sort_key)
        if len(questions) < 3:
            raise ts.UsageError(
                f"{path} has {len(questions)} questions, and the three splits need one each. Give graded programs for "
                "at least 3 questions."
            )
        if self.fold >= len(questions):
            raise ts.UsageError(
                f"family.fold must be from 0 to {len(questions) - 1}, as there are {len(questions)} questions; "
                f"got {self.fold}."
            )
        return questions[self.fold :] + questions[: self.fold]

    def pool(self, split: str) -> ts.Pool:
        test_question, val_question, *train_questions = self._questions
        questions = {"train": tuple(train_questions), "val": (val_question,), "test": (test_question,)}[split]
        return _build_pool(*self._path_and_signature, questions, self.drills if split == "train" else 0.0)

    def dealing(self) -> samplers.Sampler:
        """Return the episode sampler, which draws up to `shots` and `queries` programs with each grade."""
        return samplers.Verdicts(self.shots, self.queries)

    def find_unused_options(self, usage: ts.Usage) -> Iterator[ts.Unused]:
        if not usage.is_training:
            yield ts.Unused("drills", reason="it applies only to the train split")

    def notes(self, split: str) -> tuple[str, ...]:
        """Return the warnings about dropped programs and columns, and the name of the test question."""
        _, warnings = _load_submissions(*self._path_and_signature)
        return *warnings, f"The test question is {self._questions[0][:60]!r}."

    def read(self, source: Any, answered: bool) -> ts.Given:
        """Read a support, with grades, if `answered`, and otherwise queries. `source` has any layout of `data`."""
        submissions, warnings = read_submissions(source, has_grades=answered)
        y = torch.tensor([int(bool(submission.is_met)) for submission in submissions]) if answered else None
        names = [
            item.location if item.rubric == CORRECTNESS_RUBRIC else f"{item.location}: {item.rubric}"
            for item in submissions
        ]
        tasks = [submission.task for submission in submissions]
        has_tasks = answered or set(tasks) != {CORRECTNESS_RUBRIC}  # Bare query files belong to the support's task.
        return ts.Given(_encode_submissions(submissions), y, names, tasks if has_tasks else None, notes=tuple(warnings))

    def paint(self, figure: FigureBase, view: ts.Shown) -> bool:
        """Draw one support program and one query with each grade."""
        support, query, _ = view.episode
        support_parts = [text.split("\n", 2) for text in spaces.decode_texts(support.x[0])]
        query_parts = [text.split("\n", 2) for text in spaces.decode_texts(query.x[0])]
        title = " ".join(comment[2:] for comment in query_parts[0][:2])
        support_programs = [parts[-1] for parts in support_parts]
        query_programs = [parts[-1] for parts in query_parts]
        plot_verdicts(figure, view, TARGET_SPACE, title, support_programs, query_programs, LINES_PER_PANEL)
        return True
