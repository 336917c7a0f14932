"""Errors that a user can act on."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec

from tasksuite.core.terminal import escape_controls

MAX_UNPACKED_BYTES = 2**30
_MAX_LISTED_NAMES = 60


class UsageError(ValueError):
    """An invalid argument, option or input file. The message gives the cause and the fix."""

    def __str__(self) -> str:
        return escape_controls(super().__str__())  # Messages quote users' names, and tracebacks reach terminals.


class UnknownNameError(UsageError):
    """`name` is not a known name of this `kind`, such as "family" or "option"."""

    def __init__(self, message: str, kind: str = "", name: str = "") -> None:
        super().__init__(message)
        self.kind = kind
        self.name = name


class DivergedError(ArithmeticError):
    """Training or evaluation produced a NaN or an infinity. The run's last finite checkpoint is unchanged."""


def create_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> UsageError:
    """Create the error for a name that does not exist, which suggests the most similar one.

    Args:
        kind: What the name should identify, such as "family".
        name: The name that the user wrote.
        known_names: The valid names.

    Returns:
        The error, for the caller to raise.
    """
    if name.endswith(".py"):
        return UsageError(f"{name} is a file. Add the name of a class or function in it, as in {name}:Name.")
    sorted_names = sorted(known_names)
    names_by_lowercase = {known_name.lower(): known_name for known_name in sorted_names}
    matches = get_close_matches(name.lower(), names_by_lowercase, n=1, cutoff=0.5)
    suggestion = f" Did you mean {names_by_lowercase[matches[0]]!r}?" if matches else ""
    choices = ", ".join(sorted_names[:_MAX_LISTED_NAMES]) or "none"
    if len(sorted_names) > _MAX_LISTED_NAMES:
        choices += f" and {len(sorted_names) - _MAX_LISTED_NAMES:,} more"
    return UnknownNameError(f"Unknown {kind} {name!r}.{suggestion} Choose from: {choices}.", kind, name)


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Check that an optional dependency is installed.

    Args:
        module: The import name of the dependency.
        extra: The package extra that installs it.
        purpose: The feature that needs it, as the start of a sentence.

    Raises:
        UsageError: If `module` cannot be imported.
    """
    if find_spec(module) is None:
        raise UsageError(f'{purpose} needs {module}. In the clone of tasksuite, run: pip install ".[{extra}]"')


def validate_unpacked_size(byte_count: int) -> None:
    """Raise `OSError` if an archive member's uncompressed size, `byte_count`, exceeds `MAX_UNPACKED_BYTES`.

    The message is a clause about the file, which the caller includes in an error that names the file.
    """
    if byte_count > MAX_UNPACKED_BYTES:
        raise OSError(f"it unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB")
