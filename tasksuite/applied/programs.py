"""Reads graded programs from a table or from Refactory's directory layout. Programs are text, and are never run."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tasksuite as ts
from tasksuite import reading

CORRECTNESS_RUBRIC = "The program is correct."  # Refactory's only rubric item.
_SUBMISSION_PATH = re.compile(r"(?:(.*?)/)??(?:code/)?(correct|wrong)/[^/]+\.py", re.IGNORECASE)
_NON_RUBRIC_COLUMNS = "id", "student", "name", "email", "submission", "notes", "remarks", "comments"
_MAX_PROMPT_LENGTH = 200  # characters


class Submission(NamedTuple):
    """One program, with its grade on one rubric item."""

    location: str  # The file or table row, for messages.
    question: str
    prompt: str  # The text of the question.
    rubric: str
    program: str
    is_met: bool | None  # Whether the program meets the rubric item. None for a query.

    @property
    def task(self) -> str:
        """The name of the task, which is one rubric item of one question."""
        return f"{self.question}: {self.rubric}" if self.question else self.rubric

    @property
    def text(self) -> str:
        """The learner's input: the rubric item and the prompt as two comment lines, and then the program."""
        rubric_line = " ".join(self.rubric.split())
        prompt_line = " ".join(self.prompt.split())[:_MAX_PROMPT_LENGTH]
        return f"# {rubric_line}\n# {prompt_line}\n{self.program}"


def read_submissions(source: Any, has_grades: bool) -> tuple[list[Submission], list[str]]:
    """Read a user's programs.

    Args:
        source: A directory, zip or `.py` file in Refactory's layout, the path of a table, or a data frame.
        has_grades: Whether to read the grades and skip ungraded programs. It is False for queries.

    Returns:
        A submission for each program and rubric item, and warnings about skipped columns.

    Raises:
        UsageError: If there is no program, or a file or a cell is invalid.
    """
    path = Path(source).expanduser() if isinstance(source, str | Path) else None
    warnings: list[str] = []
    if path and (path.is_dir() or path.suffix.lower() in (".zip", ".py")):
        submissions = _read_refactory_layout(reading.collect_files(path), has_grades)
    else:
        submissions, warnings = _read_table(reading.Table(source), path.parent if path else Path(), has_grades)
    if submissions:
        return submissions, warnings
    location = path or "the data frame"
    if has_grades:
        raise ts.UsageError(
            f"There are no graded programs in {location}. Give correct/NAME.py and wrong/NAME.py, or a table."
        )
    raise ts.UsageError(f"There are no programs in {location}.")


def _read_text(file: reading.File) -> str:
    try:
        return reading.read_file_bytes(file).decode("utf-8-sig").replace("\r\n", "\n").strip()
    except UnicodeDecodeError:
        raise ts.UsageError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def _read_refactory_layout(files: list[reading.File], has_grades: bool) -> list[Submission]:
    """Read `QUESTION/code/{correct,wrong}/*.py` and `QUESTION/description.txt`. A query can be in any directory."""
    prompts = {
        file.name.rpartition("/")[0]: _read_text(file) for file in files if file.name.endswith("description.txt")
    }
    entries = []  # The file, the directory of its question, and its grade.
    for file in files:
        if not file.name.lower().endswith(".py"):
            continue
        match = _SUBMISSION_PATH.fullmatch(file.name)
        if match:
            entries.append((file, match[1] or "", match[2].lower() == "correct" if has_grades else None))
        elif not has_grades:
            enclosing_directories = (directory for directory in prompts if file.name.startswith(f"{directory}/"))
            entries.append((file, next(enclosing_directories, ""), None))
    questions = reading.derive_task_names(directory for _, directory, _ in entries)
    return [
        Submission(str(file), question, prompts.get(directory, ""), CORRECTNESS_RUBRIC, _read_text(file), is_met)
        for (file, directory, is_met), question in zip(entries, questions, strict=True)
    ]


def _read_program_files(table: reading.Table, column: str, base_directory: Path) -> Iterator[str]:
    for row, name in enumerate(table.names(column)):
        path = base_directory / name.replace("\\", "/")
        if not path.is_file():
            raise ts.UsageError(f"{table.place(row)}: there is no file {path}. Paths start at {base_directory}.")
        yield _read_text(reading.File(path.parent, path.name, ""))


def _find_grade_columns(
    table: reading.Table, other_columns: set[str | None], has_grades: bool
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return each column of grades with the rubric item of each row, and warnings about skipped columns.

    A long table has the columns `rubric` and `mark`. A wide table has one column for each rubric item.
    """
    rubric_column = table.find_column("rubric")
    if rubric_column:
        return {table.resolve_column("mark") if has_grades else "": table.names(rubric_column)}, []
    excluded_columns = {*other_columns, *map(table.find_column, _NON_RUBRIC_COLUMNS)}
    rubrics_by_column = {}
    warnings = []
    for column in table.columns:
        if column in excluded_columns:
            continue
        if table.is_free_text(column):
            warnings.append(f"Skipped the column {column!r}, which contains no yes or no.")
        else:
            rubrics_by_column[column] = np.full(len(table), column, object)
    if not rubrics_by_column:
        raise ts.UsageError(f"{table.source} names no rubric item. Give each a column, which is empty in queries.")
    return rubrics_by_column, warnings


def _read_table(table: reading.Table, base_directory: Path, has_grades: bool) -> tuple[list[Submission], list[str]]:
    """Return one submission per program and grade column of `table`, and warnings about skipped columns."""
    program_column = table.resolve_column("program", "code", "file")
    question_column = table.find_column("question")
    prompt_column = table.find_column("prompt")
    questions = table.names(question_column) if question_column else [""] * len(table)
    if program_column == table.find_column("file"):
        programs = list(_read_program_files(table, program_column, base_directory))
    else:
        programs = table.parse_texts(program_column)
    prompts = {question: question for question in questions}
    if prompt_column:
        prompts |= {name: text for name, text in zip(questions, table.parse_texts(prompt_column), strict=True) if text}
    other_columns = {program_column, question_column, prompt_column}
    rubrics_by_column, warnings = _find_grade_columns(table, other_columns, has_grades)

    submissions = []
    for column, rubrics in rubrics_by_column.items():
        grades: dict[int, bool | None] = dict.fromkeys(range(len(table)))
        if has_grades:
            yes_mask, no_mask = table.verdicts(column)
            grades = {row: bool(yes_mask[row]) for row in np.flatnonzero(yes_mask | no_mask).tolist()}
        for row, is_met in grades.items():
            question = questions[row]
            submissions.append(
                Submission(table.place(row), question, prompts[question], rubrics[row], programs[row], is_met)
            )
    return submissions, warnings
