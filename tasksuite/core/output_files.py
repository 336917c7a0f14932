"""Overwrite protection: a command replaces only a file that it wrote and that has not been modified since.

A single output file proves this with a signature in its last bytes, which holds the command and a hash of the preceding
content. Formats that have no room for a signature, such as CSV, must be written to a new path. A directory of outputs
proves it with a manifest of hashes.
"""

import os
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from hashlib import file_digest, sha256
from pathlib import Path
from typing import NamedTuple

from tasksuite.core import atomic_io
from tasksuite.core.errors import UsageError

Manifest = Mapping[str, Collection[str]]  # relative POSIX path -> hashes of the contents that were written to it

# Created by operating systems, file managers and version control in directories that the user considers empty.
_SYSTEM_FILE_NAMES = frozenset(
    {
        "$recycle.bin",
        ".directory",
        ".ds_store",
        ".fseventsd",
        ".gitignore",
        ".gitkeep",
        ".ipynb_checkpoints",
        ".localized",
        ".spotlight-v100",
        ".trashes",
        "desktop.ini",
        "ehthumbs.db",
        "icon\r",
        "lost+found",
        "system volume information",
        "thumbs.db",
    }
)


class _SignatureFormat(NamedTuple):
    """How a file format carries a comment at its end."""

    terminator_length: int  # The number of trailing bytes of an unsigned file that `create_trailer` replaces.
    create_trailer: Callable[[bytes], bytes]


def _create_png_chunk(chunk_type: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)


def _create_png_trailer(comment: bytes) -> bytes:
    return _create_png_chunk(b"tEXt", b"Comment\0" + comment) + _create_png_chunk(b"IEND", b"")


_ZIP_SIGNATURE_FORMAT = _SignatureFormat(2, lambda comment: len(comment).to_bytes(2, "little") + comment)
_SIGNATURE_FORMATS = {
    ".gif": _SignatureFormat(1, lambda comment: b"\x21\xfe" + bytes([len(comment)]) + comment + b"\x00\x3b"),
    ".npz": _ZIP_SIGNATURE_FORMAT,
    ".pdf": _SignatureFormat(len(b"%%EOF\n"), lambda comment: b"%%EOF\n% " + comment + b"\n"),
    ".png": _SignatureFormat(12, _create_png_trailer),
    ".pt2": _ZIP_SIGNATURE_FORMAT,
    ".svg": _SignatureFormat(0, lambda comment: b"<!-- " + comment + b" -->\n"),
}


def _create_signature_trailer(body: bytes | memoryview, suffix: str, command: str) -> bytes:
    signature = f"tasksuite {command} sha256={sha256(body).hexdigest()}"
    return _SIGNATURE_FORMATS[suffix].create_trailer(signature.encode())


def sign_content(content: bytes, suffix: str, command: str) -> bytes:
    """Return `content`, a file of the format `suffix`, with the signature of `command` as a trailing comment."""
    body = content[: len(content) - _SIGNATURE_FORMATS[suffix].terminator_length]
    return body + _create_signature_trailer(body, suffix, command)


def _has_valid_signature(path: Path, command: str) -> bool:
    """Return whether `path` ends in the comment that `command` appends, with a checksum that matches its content."""
    suffix = path.suffix.lower()
    if suffix not in _SIGNATURE_FORMATS:
        return False
    trailer_length = len(_create_signature_trailer(b"", suffix, command))
    with path.open("rb") as file:
        # The trailer is inspected first, so that a large file of the user's is not read.
        file.seek(max(0, path.stat().st_size - trailer_length))
        trailer = file.read()
        if f"tasksuite {command} ".encode() not in trailer:
            return False
        file.seek(0)
        body = memoryview(file.read())[:-trailer_length]
    return trailer == _create_signature_trailer(body, suffix, command)


def _validate_parent_directory(path: Path) -> None:
    ancestor = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not ancestor.is_dir():
        raise UsageError(f"Cannot write {path}: {ancestor} is not a directory. Choose another path.")
    if not os.access(ancestor, os.W_OK):
        raise UsageError(f"Cannot write {path}: the directory {ancestor} is read-only. Choose another path.")


def validate_new_path(path: Path) -> None:
    """Check that an output file or directory can be created at `path`.

    Raises:
        UsageError: If `path` exists or its parent directory is not writable.
    """
    if os.path.lexists(path):
        raise UsageError(f"{path} exists. Delete it or choose a new path.")
    _validate_parent_directory(path)


def validate_output_file(path: Path, command: str, is_unmodified_output: Callable[[Path], bool] | None = None) -> None:
    """Check, before work starts, that `command` may write the file `path`.

    Args:
        path: The output file.
        command: The name of the command, such as `show`.
        is_unmodified_output: For a format with its own checksum, returns whether an existing file is an unmodified
            output of `command`. By default, the signature that `write_output_file` adds is verified.

    Raises:
        UsageError: If `path` exists and is not an unmodified output of `command`, or cannot be written.
    """
    _validate_parent_directory(path)
    if not os.path.lexists(path):
        return
    if path.is_file() and os.access(path, os.R_OK):
        is_replaceable = is_unmodified_output(path) if is_unmodified_output else _has_valid_signature(path, command)
        if is_replaceable:
            return
    raise UsageError(
        f"{path} exists and is not an unmodified output of `tasksuite {command}`. Delete it or choose another path."
    )


def write_output_file(path: Path, content: bytes, command: str) -> None:
    """Write `content` atomically, with a signature if the format allows one, so that `command` can replace it later.

    Raises:
        UsageError: As for `validate_output_file`. The check is repeated, as `path` may have appeared during the work.
    """
    validate_output_file(path, command)
    suffix = path.suffix.lower()
    atomic_io.write_file(path, sign_content(content, suffix, command) if suffix in _SIGNATURE_FORMATS else content)


def is_system_file(name: str) -> bool:
    """Return whether `name` is metadata such as `.DS_Store`, `Thumbs.db` or an AppleDouble file, and not user data."""
    return name.casefold() in _SYSTEM_FILE_NAMES or name.startswith("._")


def validate_empty_directory(directory: Path, marker_name: str | None = None) -> None:
    """Check that `directory` is missing, or holds only system files, a lock and interrupted writes.

    Args:
        directory: The output directory.
        marker_name: The file whose presence would identify the directory as an output, for the error message.

    Raises:
        UsageError: If `directory` is a file or holds other files.
    """
    if not directory.exists():
        return
    if not directory.is_dir():
        raise UsageError(f"{directory} is a file. Name a directory.")
    for entry in sorted(directory.iterdir()):
        if not is_system_file(entry.name) and not atomic_io.is_temporary_file(entry.name):
            missing_marker = f", and no {marker_name}" if marker_name else ""
            raise UsageError(
                f"{directory} holds other files, such as {entry.name}{missing_marker}. Choose a new or empty directory."
            )


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of the file's content."""
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def validate_manifest_files(directory: Path, names: Iterable[str], manifest: Manifest) -> None:
    """Check that each of the files `names` in `directory` may be replaced or deleted.

    Raises:
        UsageError: If a file exists and `manifest` does not list its content.
    """
    for name in names:
        path = directory / name
        if not os.path.lexists(path):
            continue
        if name not in manifest or not path.is_file() or hash_file(path) not in manifest[name]:
            raise UsageError(
                f"{path} was not written by tasksuite, or was modified since, and would be overwritten. "
                "Move or delete it."
            )
