"""A study's output directory: its lock, and the manifest of the files that the study may replace or delete."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from markupsafe import escape
from pydantic import BaseModel, ValidationError

from tasksuite.core import atomic_io, output_files
from tasksuite.core.errors import UsageError
from tasksuite.core.hashing import hash_content
from tasksuite.runs import migrations

logger = logging.getLogger(__name__)

FORMAT = migrations.FORMAT
MARKER = "study.json"
DEFINITION = "study.toml"
FAILURES = "failures.txt"
FORMAT_1_ARCHIVE = "format-1"
_REPORT = "report.html"
_TOP_LEVEL_FILES = (_REPORT, FAILURES, "results.csv", "summary.csv", "differences.csv", "episodes.csv.gz")
_SUBDIRECTORIES = ("tables", "publication", "figures", "frozen")


class Marker(BaseModel):
    """The content of `study.json`."""

    format: int = FORMAT
    # The hashes of each file that the study wrote. While a file is replaced, it has the old and the new one.
    files: dict[str, list[str]] = {}
    published: list[str] = []  # Format 1 listed the files without hashes.


def _is_published_name(name: str) -> bool:
    """Return whether `name` is a relative path that a study writes, and may therefore replace or delete.

    `study.json` is untrusted, and must not make the study delete or move any other file.
    """
    path = PurePosixPath(name)
    is_plain_name = path.name != ".." and "\\" not in name
    return name in _TOP_LEVEL_FILES or (str(path.parent) in _SUBDIRECTORIES and is_plain_name)


def _read_marker(directory: Path) -> Marker:
    """Read `study.json`, which marks `directory` as a study's and lists the files that the study wrote."""
    path = directory / MARKER
    if not path.is_file():
        output_files.validate_empty_directory(directory, MARKER)
        return Marker()
    try:
        marker = Marker.model_validate_json(path.read_bytes())
    except ValidationError:
        marker = None
    if marker is None or "format" not in marker.model_fields_set:
        raise UsageError(f"The manifest {path} is damaged, or not a study's. Choose another directory for the output.")
    migrations.validate_format(marker.format, directory)
    marker.published = list(filter(_is_published_name, marker.published))
    marker.files = {
        name: hashes for name, hashes in marker.files.items() if _is_published_name(name) or name == DEFINITION
    }
    if marker.format == 1 and _is_definition_in_report(directory):
        marker.files = {DEFINITION: [output_files.hash_file(directory / DEFINITION)]}
    return marker


def _is_definition_in_report(directory: Path) -> bool:
    """Return whether `report.html` quotes `study.toml` exactly, which shows that the user has not edited it.

    Storage format 1 recorded no file hashes, so this is the only evidence.
    """
    try:
        definition = (directory / DEFINITION).read_text(encoding="utf-8")
        return f"<pre>{escape(definition)}</pre>" in (directory / _REPORT).read_text(encoding="utf-8")
    except OSError, UnicodeDecodeError:
        return False


def _write_marker(directory: Path, files: dict[str, list[str]]) -> None:
    """Write `study.json`, which marks `directory` as a study's, with the hashes of the `files` that it wrote."""
    content = Marker(files=files).model_dump_json(indent=1, exclude={"published"})
    atomic_io.write_file(directory / MARKER, content.encode())


def _hash_content(content: bytes) -> str:
    """Return the full SHA-256, as `output_files.hash_file` does for a file."""
    return hash_content(content, length=64)


def validate_directory(directory: Path, definition: str | None = None) -> None:
    """Check, before work starts, that a study may write to `directory`.

    Args:
        directory: The output directory.
        definition: The text that the study will write to `study.toml`, if any.

    Raises:
        UsageError: If the directory is not a study's, or if a file that would be replaced is the user's.
    """
    marker = _read_marker(directory)
    names = {*_TOP_LEVEL_FILES, *marker.files} - {DEFINITION, *marker.published}
    output_files.validate_manifest_files(directory, sorted(names), marker.files)
    path = directory / DEFINITION
    if definition is None or not path.exists():
        return
    replaceable_hashes = [*marker.files.get(DEFINITION, ()), _hash_content(definition.encode())]
    if not path.is_file() or output_files.hash_file(path) not in replaceable_hashes:
        raise UsageError(
            f"{path} may have been edited, and this study would overwrite it. Run that file with `tasksuite run`, or "
            "move or delete it."
        )


def _archive_format_1_files(directory: Path, marker: Marker) -> None:
    """Move the report files of a study in storage format 1 to the subdirectory `FORMAT_1_ARCHIVE`.

    That format recorded no hashes, so any of the files may have been edited by the user, and none is overwritten.
    """
    names = [name for name in marker.published if (directory / name).is_file()]
    archive = directory / FORMAT_1_ARCHIVE
    output_files.validate_manifest_files(archive, names, {})
    for name in names:
        (archive / name).parent.mkdir(parents=True, exist_ok=True)
        atomic_io.replace_file(directory / name, archive / name)
    if names:
        logger.info("The report and tables that an earlier version published are now in %s.", archive)


@contextmanager
def lock_directory(directory: Path, definition: str | None) -> Iterator[None]:
    """Validate and lock `directory`, upgrade it to the current format, and write `definition` unless it is `None`."""
    validate_directory(directory, definition)
    with atomic_io.lock_directory(directory, "running a study"):
        validate_directory(directory, definition)
        marker = _read_marker(directory)
        if marker.format == 1:
            _archive_format_1_files(directory, marker)
        _write_marker(directory, marker.files)
        for name in ("scores", *_SUBDIRECTORIES):
            atomic_io.remove_partial_files(directory / name)
        if definition is not None:
            write_files(directory, {DEFINITION: definition.encode()})
        yield


def write_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Write files, given by relative path, and record their hashes. An interrupted call can be repeated.

    Raises:
        UsageError: If any of the paths holds a file of the user's. Nothing is written then.
    """
    files = _read_marker(directory).files
    new_hashes = {name: [_hash_content(content)] for name, content in contents.items()}
    transitional_files = files | {name: [*files.get(name, ()), *hashes] for name, hashes in new_hashes.items()}
    output_files.validate_manifest_files(directory, contents, transitional_files)
    _write_marker(directory, transitional_files)
    for name, content in contents.items():
        atomic_io.write_file(directory / name, content)
    _write_marker(directory, files | new_hashes)


def remove_stale_files(directory: Path, current_names: set[str]) -> None:
    """Delete the files that an earlier study published, other than `current_names` and any that the user modified."""
    files = _read_marker(directory).files
    for name in files.keys() - current_names - {DEFINITION}:
        hashes = files.pop(name)
        if (directory / name).is_file() and output_files.hash_file(directory / name) in hashes:
            (directory / name).unlink()
    _write_marker(directory, files)
