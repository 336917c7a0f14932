"""Finds the user's local modules that a Python file imports, transitively and without executing them."""

import ast
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from tasksuite.core.versions import get_library_directories

_IMPORT_FUNCTIONS = ("import_module", "__import__")
_MODULE_NAME = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*")
_ENTRY_POINT = re.compile(rf"({_MODULE_NAME.pattern}):[\w./-]+")  # as in gymnasium.make("module:Env-v0")


class _Import(NamedTuple):
    name: str  # dotted
    level: int  # The number of leading dots of a relative import.


@cache
def _get_installed_directories() -> tuple[Path, ...]:
    directories = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib")]
    directories += [*site.getsitepackages(), site.getusersitepackages()]
    return (*(Path(directory).resolve() for directory in directories), *get_library_directories().values())


@lru_cache(maxsize=4096)
def is_installed_file(filename: str | Path) -> bool:
    """Return whether `filename` belongs to the standard library, an installed package or this library."""
    path = Path(filename).resolve()
    return "site-packages" in path.parts or any(map(path.is_relative_to, _get_installed_directories()))


def get_module_file(module: ModuleType | None) -> Path | None:
    """Return the resolved file of `module`, or `None` if it has none. Lazy modules are not triggered."""
    filename = getattr(module, "__dict__", {}).get("__file__")
    return Path(filename).resolve() if isinstance(filename, str) else None


def _get_dynamic_import(node: ast.Call) -> Iterator[_Import]:
    function_name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
    if function_name in _IMPORT_FUNCTIONS and node.args and isinstance(node.args[0], ast.Constant):
        relative_name = str(node.args[0].value)
        name = relative_name.lstrip(".")
        if _MODULE_NAME.fullmatch(name):
            yield _Import(name, len(relative_name) - len(name))


@lru_cache(maxsize=1024)
def _parse_imports(source: bytes) -> frozenset[_Import]:
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError:  # Importing the file reports the error, if it is ever imported.
        return frozenset()
    imports: set[_Import] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports.update(_Import(alias.name, 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            imports.update(_Import(prefix + alias.name, node.level) for alias in node.names)
        elif isinstance(node, ast.Call):
            imports.update(_get_dynamic_import(node))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            entry_point = _ENTRY_POINT.fullmatch(node.value)
            if entry_point:
                imports.add(_Import(entry_point[1], 0))
    return frozenset(imports)


def _find_in_directories(name: str, directories: Iterable[Path]) -> tuple[Path | None, list[Path]]:
    """Return the file of the module `name` and, for a package, the directories of its submodules."""
    namespace_directories = []
    for directory in directories:
        if (directory / name / "__init__.py").is_file():
            return directory / name / "__init__.py", [directory / name]
        if (directory / f"{name}.py").is_file():
            return directory / f"{name}.py", []
        if (directory / name).is_dir():
            namespace_directories.append(directory / name)
    return None, namespace_directories


def _find_top_level_module(name: str, directories: list[Path]) -> tuple[Path | None, list[Path]]:
    """Search `directories`, which hold the importing files, and then wherever Python would."""
    file, package_directories = _find_in_directories(name, directories)
    if file:
        return file, package_directories
    # `find_spec` raises for a loaded module that has no spec.
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else find_spec(name)
    if spec is None:
        return None, package_directories
    file = Path(spec.origin) if spec.origin and spec.has_location else None
    return file, [*package_directories, *map(Path, spec.submodule_search_locations or ())]


def resolve_import(name: str, directories: list[Path], is_relative: bool = False) -> Iterator[Path]:
    """Yield the local files that importing `name` executes: those of its packages, then its own.

    Args:
        name: A dotted name. Trailing parts that are attributes and not modules are ignored.
        directories: Where to look first.
        is_relative: Whether to look in `directories` only.
    """
    first_part, *other_parts = name.split(".")
    if not is_relative and (first_part in sys.stdlib_module_names or first_part in ("tasksuite", "__main__")):
        return
    find_module = _find_in_directories if is_relative else _find_top_level_module
    file, package_directories = find_module(first_part, directories)
    for part in (*other_parts, None):
        if file and is_installed_file(file):
            return
        if file and file.is_file():
            yield file.resolve()
        if part is not None:
            file, package_directories = _find_in_directories(part, package_directories)


def list_imported_files(root_file: Path) -> set[Path]:
    """Return `root_file` and the local files that it imports, transitively, also inside functions."""
    files = {root_file}
    pending_files = [root_file]
    while pending_files:
        file = pending_files.pop()
        if file.suffix != ".py" or not file.is_file():
            continue
        for name, level in _parse_imports(file.read_bytes()):
            directories = list(file.parents[level - 1 : level]) if level else [root_file.parent, file.parent]
            new_files = set(resolve_import(name, directories, is_relative=level > 0)) - files
            files |= new_files
            pending_files += new_files
    return files
