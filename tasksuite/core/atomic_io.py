"""Atomic writes, directory locks, and tensor files with checksums."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.core.versions import get_library_version

PARTIAL_SUFFIX = ".partial"
LOCK_NAME = ".lock"
_RETRY_DELAYS = (0.01, 0.03, 0.1, 0.3, 1.0)  # seconds
_PARTIAL_NAME = re.compile(r"\..+\.\d+\.partial")


class CorruptFileError(OSError):
    """A stored file is missing, truncated or altered."""


def replace_file(source: Path, destination: Path) -> None:
    """Rename `source` to `destination`, retrying while that is denied.

    Windows denies it while a reader, such as a study's monitor or a virus scanner, has either file open.
    """
    for delay in _RETRY_DELAYS:
        try:
            source.replace(destination)
        except PermissionError:
            time.sleep(delay)
        else:
            return
    source.replace(destination)


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block ends without an exception."""
    partial_path = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        replace_file(partial_path, path)
    finally:
        with suppress(OSError):
            partial_path.unlink()


def write_file(path: Path, content: bytes) -> None:
    """Write atomically: if the process dies or the disk fills, `path` has either its old content or the new one."""
    try:
        with open_atomic(path) as file:
            file.write(content)
    except OSError as error:
        raise UsageError(f"Cannot write {path} ({error.strerror}). Free disk space, or choose another path.") from None


def is_temporary_file(name: str) -> bool:
    """Return whether `name` is the lock file of `lock_directory`, or left by an interrupted `write_file`."""
    return name == LOCK_NAME or _PARTIAL_NAME.fullmatch(name) is not None


def remove_partial_files(directory: Path) -> None:
    """Delete the files that interrupted calls of `write_file` left in `directory`."""
    for path in directory.glob(f".*{PARTIAL_SUFFIX}"):
        if _PARTIAL_NAME.fullmatch(path.name):
            path.unlink()


@contextmanager
def lock_directory(directory: Path, activity: str) -> Iterator[None]:
    """Create `directory`, lock it against other processes, and delete the partial files of any killed one.

    Args:
        directory: The directory of a run or study.
        activity: What a process that holds the lock is doing, such as "training", for the error message.

    Raises:
        UsageError: If another process holds the lock, or the directory is not writable.
    """
    lock = FileLock(directory / LOCK_NAME, timeout=1)  # The workers of a killed study take a moment to exit.
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UsageError(
            f"Another process is {activity} in {directory}. Wait for it to finish, or choose another directory."
        ) from None
    except OSError as error:
        raise UsageError(f"Cannot write to {directory} ({error.strerror}). Choose another directory.") from None
    try:
        remove_partial_files(directory)
        yield
    finally:
        lock.release()


def _compute_checksum(tensors: Mapping[str, Tensor], note: str) -> str:
    digest = sha256(note.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def serialize_tensors(tensors: Mapping[str, Tensor], note: str) -> bytes:
    """Return a safetensors file of `tensors`, whose header has the string `note`, a checksum and the version."""
    # safetensors refuses tensors that share memory, as tied weights do.
    copies = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    return save(copies, {"note": note, "sha256": _compute_checksum(copies, note), "version": get_library_version()})


def save_tensors(path: Path, tensors: Mapping[str, Tensor], note: str = "") -> None:
    """Write the result of `serialize_tensors` to `path` atomically."""
    write_file(path, serialize_tensors(tensors, note))


def read_metadata(path: Path) -> dict[str, str]:
    """Return the `note`, `sha256` and `version` in a tensor file's header, unverified. Empty if it is unreadable."""
    try:
        with safe_open(path, "pt", backend="pread") as file:
            return file.metadata() or {}
    except OSError, SafetensorError:
        return {}


def load_tensors(path: Path, version: str | None = None) -> tuple[dict[str, Tensor], str]:
    """Return the tensors and the note that `save_tensors` wrote.

    The tensors are copies and not memory maps, because Windows cannot replace or delete a mapped file.

    Raises:
        CorruptFileError: If the file is missing or corrupt, or if `version` is given and another version wrote it.
    """
    try:
        with safe_open(path, "pt", backend="pread") as file:
            metadata = file.metadata() or {}
            if version is not None and metadata.get("version") != version:
                raise SafetensorError(f"it was not written by version {version}")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise CorruptFileError(f"{path.name} cannot be read ({error})") from None
    note = metadata.get("note", "")
    if metadata.get("sha256") != _compute_checksum(tensors, note):
        raise CorruptFileError(f"{path.name} is corrupt: its tensors do not match the SHA-256 checksum in its header")
    return tensors, note
