"""Finds and hashes the data files that the user's code names."""

import ast
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from tasksuite.core.output_files import hash_file

# A string in the user's code that names an existing file with one of these suffixes is taken to be an input.
_DATA_SUFFIXES = (
    *(".bin", ".ckpt", ".csv", ".h5", ".ini", ".json", ".mat", ".npy", ".npz", ".parquet", ".pickle", ".pkl", ".pt"),
    *(".pth", ".safetensors", ".toml", ".tsv", ".txt", ".xlsx", ".xml", ".yaml", ".yml"),
    *(".arrow", ".cfg", ".dat", ".feather", ".gz", ".hdf5", ".joblib", ".jsonl", ".nc", ".onnx", ".urdf", ".zip"),
)
_MAX_PATH_PARTS = 3  # The number of separate strings that may form the directory of a data file.
_MAX_HASHED_BYTES = 2**28  # A larger file counts by its size and modification time.
_MAX_REHASHED_BYTES = 2**16  # A smaller file is read each time, as timestamps are too coarse for quick edits.


@lru_cache(maxsize=256)
def _hash_unchanged_file(path: Path, file_signature: tuple[int, int, int]) -> str:
    """Hash the file `path`. `file_signature`, its size and timestamps, serves only as part of the cache key."""
    return hash_file(path)[:16]


def hash_data_file(path: Path) -> str:
    """Return a hash that changes when the file `path` does. It is empty if the file cannot be read."""
    try:
        status = path.stat()
        if status.st_size <= _MAX_REHASHED_BYTES:
            return hash_file(path)[:16]
        if status.st_size > _MAX_HASHED_BYTES:
            return f"{status.st_size} {status.st_mtime_ns}"
        return _hash_unchanged_file(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except OSError:
        return ""


def _is_file_name(string: str) -> bool:
    # A relative name of a Python file may go to `runpy` or `importlib`. An absolute one is usually `__file__`.
    return string.lower().endswith(_DATA_SUFFIXES) or (string.endswith(".py") and not Path(string).is_absolute())


def _join_paths(directories: Iterable[Path], strings: Iterable[str], exists: Callable[[Path], bool]) -> set[Path]:
    """Return the resolved paths that join one of `directories` with one of `strings`, and satisfy `exists`.

    A string is also tried without its leading separator, which may follow a directory, as in `f"{ROOT}/task.json"`.
    """
    names = {name for string in strings for name in (os.path.expanduser(string), string.lstrip("/"))}  # noqa: PTH111
    return {path.resolve() for directory in directories for name in names if exists(path := directory / name)}


def find_data_files(strings: Collection[str], directories: list[Path]) -> list[Path]:
    """Return the existing data files that `strings` name, alone or joined, absolutely or relative to `directories`."""
    file_names = list(filter(_is_file_name, strings))
    if not file_names:
        return []
    # `os.path` tolerates strings that are too long or otherwise invalid as paths.
    directory_names = [string for string in strings if string.strip("/")]
    search_directories = set(directories)
    frontier = search_directories | {directory.parent for directory in directories}
    for _ in range(_MAX_PATH_PARTS):
        frontier = _join_paths(frontier, directory_names, os.path.isdir) - search_directories
        search_directories |= frontier
    return sorted(_join_paths(search_directories, file_names, os.path.isfile))


def _list_import_time_strings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _list_import_time_strings(child)


def find_import_time_files(source_file: Path) -> set[Path]:
    """Return the data files that the Python file `source_file` names outside functions, such as its configuration."""
    try:
        strings = set(_list_import_time_strings(ast.parse(source_file.read_bytes())))
    except OSError, SyntaxError, ValueError, RecursionError:
        return set()
    return set(find_data_files(strings, [source_file.parent, Path.cwd()]))
