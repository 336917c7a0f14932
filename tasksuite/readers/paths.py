"""Checks on the paths that users give, made before any file is parsed."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tasksuite.core.errors import UsageError


def validate_path_exists(path: Path) -> None:
    """Raise a UsageError if there is nothing at `path`. The message has a hint if `path` looks like a sentence."""
    if os.path.exists(path):  # noqa: PTH110 - `path` may be a text that is too long for a file name.
        return
    message = f"There is no file or directory {str(path)[:300]}."
    if " " in path.name and not path.suffix[1:].isalnum():
        message += " To use the text itself, put it in a list."
    raise UsageError(message)


def contains_karel_records(source: Any) -> bool:
    """Return whether `source` is a file or a list of records in the format of the published Karel data set."""
    if isinstance(source, list):
        return bool(source) and isinstance(source[0], Mapping) and "inpgrid_" in repr(source[0])
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source).expanduser()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.search(rb'"inpgrid_(json|tensor)"\s*:', file.read(2**20)) is not None
