"""Reports data leakage: as an error, or as a warning for results that were stored before the check existed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tasksuite.core.errors import UsageError

_WARNINGS = ContextVar[list[str] | None]("leak_warnings", default=None)


@contextmanager
def collect_leak_warnings(is_enabled: bool = True) -> Iterator[list[str]]:
    """Yield a list that receives the messages of `report_leak`. If `is_enabled` is False, it stays empty."""
    warnings: list[str] = []
    token = _WARNINGS.set(warnings if is_enabled else _WARNINGS.get())
    try:
        yield warnings
    finally:
        _WARNINGS.reset(token)


def report_leak(finding: str, fix: str) -> None:
    """Raise an error for a data leak, or record `finding` as a warning inside `collect_leak_warnings`.

    Raises:
        UsageError: With `finding` and `fix`, unless warnings are being collected.
    """
    warnings = _WARNINGS.get()
    if warnings is None:
        raise UsageError(f"{finding} {fix}")
    if finding not in warnings:
        warnings.append(finding)
