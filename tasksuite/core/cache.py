"""The cache directory, and tensors that are computed once and stored in it."""

import glob
import os
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import torch
from filelock import FileLock
from platformdirs import user_cache_path
from torch import Tensor

from tasksuite.core.atomic_io import PARTIAL_SUFFIX, CorruptFileError, load_tensors, open_atomic, save_tensors
from tasksuite.core.errors import UsageError
from tasksuite.core.versions import get_code_hash, get_library_version

CacheEntry = tuple[dict[str, Tensor], str]  # Named tensors, and a string of metadata.


def get_cache_directory() -> Path:
    """Return `$TASKSUITE_CACHE`, or else the platform's user cache directory, after creating it if necessary.

    Raises:
        UsageError: If it cannot be created.
    """
    directory = Path(os.environ.get("TASKSUITE_CACHE") or user_cache_path("tasksuite")).expanduser()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot create the cache directory ({error}). Set TASKSUITE_CACHE to a writable directory."
        ) from None
    return directory


def get_versioned_cache_path(name: str, suffix: str) -> Path:
    """Return the path in the cache of a file that only this version of the library uses."""
    return get_cache_directory() / f"{name}-{get_code_hash(get_library_version())}{suffix}"


def remove_other_versions(name: str, suffix: str) -> None:
    """Delete other library versions' counterparts of `get_versioned_cache_path(name, suffix)`."""
    current_path = get_versioned_cache_path(name, suffix)
    pattern = re.compile(rf"{re.escape(name)}(-[0-9a-f]{{1,12}})?{re.escape(suffix)}")
    for path in current_path.parent.glob(f"*{suffix}"):
        if path != current_path and pattern.fullmatch(path.name):
            with suppress(OSError):  # Windows refuses while another process uses it.
                path.unlink()


def load_cached_tensors(name: str, compute: Callable[[], CacheEntry]) -> CacheEntry:
    """Load tensors from the cache, or compute and store them. Each version of the library has its own entries.

    If the cache is full or read-only, they are computed in every call.

    Args:
        name: The cache key, which must be a valid file name and change whenever the content would.
        compute: Returns the tensors by name, and a string of metadata.

    Returns:
        The result of `compute`.
    """
    path = get_cache_directory() / f"{name}.safetensors"
    with suppress(CorruptFileError):
        return load_tensors(path, get_library_version())
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        with suppress(CorruptFileError):  # Another process may have stored it while this one waited for the lock.
            return load_tensors(path, get_library_version())
        tensors, metadata = compute()
        with suppress(UsageError):
            save_tensors(path, tensors, metadata)
    return tensors, metadata


def load_cached_bytes(name: str, write_content: Callable[[BinaryIO], str]) -> tuple[Tensor, str]:
    """Memory-map cached bytes that may not fit in memory, after writing them if necessary.

    Only the file's length is verified, so that opening it reads nothing.

    Args:
        name: As for `load_cached_tensors`.
        write_content: Writes the bytes to a file, and returns a string of metadata.

    Returns:
        The bytes as a flat uint8 tensor, and the metadata.

    Raises:
        UsageError: If the file cannot be written.
    """
    path = get_versioned_cache_path(name, ".bytes")

    def write_file() -> CacheEntry:
        remove_other_versions(name, ".bytes")
        for partial_path in path.parent.glob(f".{glob.escape(name)}-*{PARTIAL_SUFFIX}"):  # The caller holds the lock.
            partial_path.unlink(missing_ok=True)
        try:
            with open_atomic(path) as file:
                metadata = write_content(file)
        except OSError as error:
            raise UsageError(f"Cannot write {path} ({error}). Free disk space, or change TASKSUITE_CACHE.") from None
        return {"length": torch.tensor([path.stat().st_size])}, metadata

    index, metadata = load_cached_tensors(name, write_file)
    if not path.is_file() or path.stat().st_size != int(index["length"]):
        path.with_name(f"{name}.safetensors").unlink(missing_ok=True)
        index, metadata = load_cached_tensors(name, write_file)
    return torch.from_file(str(path), shared=False, size=int(index["length"]), dtype=torch.uint8), metadata
