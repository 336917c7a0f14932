"""Self-supervised training tasks that are generated from programs without their grades (after Wu et al. 2021)."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from tasksuite.applied.programs import Submission

CLOZE_TASK_COUNT = 60
PROGRAMS_PER_LABEL = 40  # in one cloze task
MASK_TOKEN = "__blank__"
_CLOZE_VOCABULARY_SIZE = 40  # The most frequent tokens are the candidates.
_MAX_SAMPLE_SIZE = 10 * PROGRAMS_PER_LABEL
_TOKEN = re.compile(r"[A-Za-z_]\w*|\d+|[=!<>+-]=|[-+*<>%]")
# The description of each injected error, which is part of the learner's input, with its pattern and replacement.
ERROR_INJECTIONS = {
    "a colon is missing": (r":(?= *$)", ""),
    "a bracket is not closed": (r"[)\]]", ""),
    "a line is indented too little": (r"^ {4}(?= +\S)", ""),
    "a line is indented too much": (r"^ +(?=\S)", r"\g<0>    "),
    "a comparison is an assignment": (r"==", "="),
    "a name is misspelt": (r"(?<=[(\[ ])[a-z_]\w*(?=[)\].:,]|$)", r"\g<0>q"),
    "a line is missing": (r"\n +[^\n]*[^:\n]$", ""),
}


def _replace_random_match(program: str, pattern: str, replacement: str, rng: np.random.Generator) -> str | None:
    """Return `program` with one random match of `pattern` replaced, or None if there is no match."""
    matches = list(re.finditer(pattern, program, re.MULTILINE))
    if not matches:
        return None
    match = matches[rng.integers(len(matches))]
    return program[: match.start()] + match.expand(replacement) + program[match.end() :]


def _sample_submissions(submissions: Sequence[Submission], rng: np.random.Generator) -> list[Submission]:
    return [submissions[index] for index in rng.permutation(len(submissions))[:_MAX_SAMPLE_SIZE]]


def generate_cloze_tasks(submissions: Sequence[Submission], rng: np.random.Generator) -> Iterator[Submission]:
    """Yield the examples of tasks whose label says which of two frequent tokens was masked in a program."""
    program_counts = Counter(
        token for submission in submissions for token in dict.fromkeys(_TOKEN.findall(submission.program))
    )
    vocabulary = [token for token, _ in program_counts.most_common(_CLOZE_VOCABULARY_SIZE)]
    if len(vocabulary) < 2:
        return
    for _ in range(CLOZE_TASK_COUNT):
        tokens = rng.choice(vocabulary, 2, replace=False).tolist()
        rubric = f"The blank is {tokens[1]}, not {tokens[0]}."
        label_counts = [0, 0]
        for submission in _sample_submissions(submissions, rng):
            label = int(label_counts[1] < label_counts[0])
            if label_counts[label] >= PROGRAMS_PER_LABEL:
                break
            pattern = rf"(?<![\w=!<>]){re.escape(tokens[label])}(?![\w=])"
            masked_program = _replace_random_match(submission.program, pattern, MASK_TOKEN, rng)
            if masked_program:
                label_counts[label] += 1
                yield submission._replace(question="cloze", rubric=rubric, program=masked_program, is_met=bool(label))


def generate_error_tasks(submissions: Sequence[Submission], rng: np.random.Generator) -> Iterator[Submission]:
    """Yield the examples of tasks whose label says whether a program is free of one kind of injected error."""
    for question in dict.fromkeys(submission.question for submission in submissions):
        question_submissions = [submission for submission in submissions if submission.question == question]
        for description, (pattern, replacement) in ERROR_INJECTIONS.items():
            for index, submission in enumerate(_sample_submissions(question_submissions, rng)):
                corrupted_program = _replace_random_match(submission.program, pattern, replacement, rng)
                if not corrupted_program:
                    continue
                intact = submission._replace(
                    question=f"error in {question}", rubric=f"Not so: {description}.", is_met=True
                )
                yield intact if index % 2 else intact._replace(program=corrupted_program, is_met=False)
