"""The version that labels stored results: the package version and a hash of the library's source files."""

from functools import cache
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

from tasksuite.core.hashing import hash_content

_SOURCE_SUFFIXES = (".py", ".toml")  # Recipes and class splits are TOML files.


def hash_source_file(path: Path) -> str | None:
    """Return a hash of a text file that ignores the style of line endings, or `None` if it cannot be read."""
    try:
        return hash_content(path.read_bytes().replace(b"\r\n", b"\n"))
    except OSError:
        return None


def get_library_directories() -> dict[str, Path]:
    """Return the directories of the library's source files, by their path prefix in the installed package."""
    package_directory = Path(__file__).resolve().parents[1]
    directories = {"": package_directory}
    for name in ("agents", "environments"):
        if not (package_directory / name).is_dir():  # In a checkout they are siblings of the package.
            directories[f"{name}/"] = package_directory.parent / name
    return directories


@cache
def get_library_version() -> str:
    """Return a PEP 440 version such as `0.1.0+3fa9c1d2e4b5`, which is equal for a checkout and its wheel."""
    source_files = {
        prefix + path.relative_to(directory).as_posix(): path
        for prefix, directory in get_library_directories().items()
        for path in directory.rglob("*")
        if path.suffix in _SOURCE_SUFFIXES and not path.name.startswith(".")
    }
    digest = sha256()
    for name, path in sorted(source_files.items()):
        digest.update(f"{name} {hash_source_file(path)}".encode())
    return f"{version('tasksuite')}+{digest.hexdigest()[:12]}"


def get_code_hash(library_version: str) -> str:
    """Return the source hash after the `+` of a library version. Runs of storage format 1 recorded none."""
    return library_version.partition("+")[2]
