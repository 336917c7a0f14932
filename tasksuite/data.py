"""Location and download of data sets, and the cache of what is computed from them."""

import logging
import os
from hashlib import file_digest, sha256
from pathlib import Path

from tasksuite.core.cache import CacheEntry, get_cache_directory, load_cached_bytes, load_cached_tensors
from tasksuite.core.errors import UsageError
from tasksuite.core.hashing import hash_content

__all__ = [
    "describe_dataset_directory",
    "fetch_file",
    "find_dataset_directory",
    "get_cache_directory",
    "get_data_root",
    "get_used_directories",
    "hash_model_directory",
    "load_cached_bytes",
    "load_cached_tensors",
]

_MODEL_FILE_SUFFIXES = (".bin", ".json", ".model", ".safetensors", ".txt")
_logger = logging.getLogger(__name__)
# It lasts as long as the process, because decoded pools do, and users' families call these functions too.
_used_directories: set[Path] = set()


def get_data_root() -> Path | None:
    """Return `$TASKSUITE_DATA` as an absolute path, or None if it is not set."""
    setting = os.environ.get("TASKSUITE_DATA")
    return Path(setting).expanduser().resolve() if setting else None


def find_dataset_directory(dataset: str) -> Path | None:
    """Find a data set that the user has placed under `$TASKSUITE_DATA`.

    Args:
        dataset: The name of the data set's directory.

    Returns:
        `$TASKSUITE_DATA/dataset`, which may be read-only, or None if it does not exist.
    """
    root = get_data_root()
    if root is None or not (root / dataset).is_dir():
        return None
    _used_directories.add(root / dataset)
    return root / dataset


def get_used_directories() -> frozenset[Path]:
    """Return the directories of `$TASKSUITE_DATA` that this process has read, which a cluster's workers need too."""
    return frozenset(_used_directories)


def describe_dataset_directory(dataset: str) -> str:
    """Return the location `$TASKSUITE_DATA/dataset`, with the variable's value, for an error message."""
    return f"$TASKSUITE_DATA/{dataset}/ (TASKSUITE_DATA is {os.environ.get('TASKSUITE_DATA') or 'not set'})"


def fetch_file(dataset: str, file_name: str, url: str, checksum: str) -> Path:
    """Return a data set's file from `$TASKSUITE_DATA`, or else download it into the cache.

    Args:
        dataset: The name of the data set's directory.
        file_name: The file's name in that directory.
        url: Where to download it.
        checksum: The download's hash, as in `sha256:HEX`. A file under `$TASKSUITE_DATA` is not verified, because it
            may have been repacked; its reader must validate the content.

    Returns:
        The local path.

    Raises:
        UsageError: If the download fails, or does not match `checksum`.
    """
    local_directory = find_dataset_directory(dataset)
    if local_directory and (local_directory / file_name).is_file():
        return local_directory / file_name
    import pooch

    download_directory = get_cache_directory() / dataset
    if not (download_directory / file_name).exists():
        _logger.info("Downloading %s", url)
    pooch.get_logger().setLevel("WARNING")
    try:
        return Path(pooch.retrieve(url, checksum, fname=file_name, path=download_directory))
    except (OSError, ValueError) as error:
        cause = "the response does not match its checksum" if isinstance(error, ValueError) else type(error).__name__
        raise UsageError(
            f"Could not download {file_name}: {cause}. Try again, or download {url} yourself and put it in "
            f"{describe_dataset_directory(dataset)}."
        ) from None


def hash_model_directory(directory: Path) -> str:
    """Return a hash of the content of a pretrained model's files. It is cached until their sizes or times change."""
    candidates = [*directory.iterdir(), *directory.glob("1_Pooling/*")]
    paths = sorted(path for path in candidates if path.suffix in _MODEL_FILE_SUFFIXES)

    def hash_files() -> CacheEntry:
        digest = sha256()
        for path in paths:
            with path.open("rb") as file:
                digest.update(file_digest(file, "sha256").digest())
        return {}, digest.hexdigest()[:16]

    file_signatures = ascii([(path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths])
    _, content_hash = load_cached_tensors(f"model-{hash_content(file_signatures)}", hash_files)
    return content_hash
