"""The results of conformance checks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tasksuite.core.errors import UsageError
from tasksuite.core.terminal import escape_controls


class InvariantError(AssertionError):
    """An invariant does not hold. The message gives the observation and the fix."""


class NotApplicable(Exception):
    """A check does not apply to its subject and is skipped. The message gives the reason."""


@contextmanager
def convert_usage_errors() -> Iterator[None]:
    """Turn a `UsageError` from a validator that training also runs into an `InvariantError` with its message."""
    try:
        yield
    except UsageError as error:
        raise InvariantError(str(error)) from None


class Finding(NamedTuple):
    """The result of one check.

    Attributes:
        invariant: The number of the protocol's invariant that the check tests.
        claim: The property that it tests.
        subject: The family, or the learner and family, that it ran on.
        status: Whether it passed, failed or was skipped.
        detail: The reason for a failure or a skip.
    """

    invariant: int
    claim: str
    subject: str
    status: Literal["pass", "FAIL", "skip"]
    detail: str = ""


def run_check(invariant: int, claim: str, subject: str, check: Callable[[], None]) -> Finding:
    """Call `check` and return its result. The other arguments are copied into the `Finding`."""
    try:
        check()
    except NotApplicable as reason:
        return Finding(invariant, claim, subject, "skip", str(reason))
    except InvariantError as error:
        return Finding(invariant, claim, subject, "FAIL", str(error))
    except Exception as error:  # The code under test may raise any type, and the remaining checks must still run.
        return Finding(invariant, claim, subject, "FAIL", f"The check raised {type(error).__name__}: {error}")
    return Finding(invariant, claim, subject, "pass")


@dataclass(frozen=True)
class Report:
    """The results of all checks of a family or a learner. It is truthy if none failed, and prints as a list.

    Attributes:
        findings: One result per check.
        notes: Warnings about how the family's data were read.
    """

    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()

    @property
    def failures(self) -> list[Finding]:
        """The results of the checks that failed."""
        return [finding for finding in self.findings if finding.status == "FAIL"]

    @property
    def passed(self) -> bool:
        """Whether no check failed."""
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines = []
        for finding in self.findings:
            lines.append(f"{finding.status}  {finding.subject}: {finding.claim} (invariant {finding.invariant})")
            if finding.detail:
                lines.append(f"      {finding.detail}")
        summary = "No check failed." if self.passed else f"{len(self.failures)} failed."
        return escape_controls("\n".join([*lines, *self.notes, summary]))
