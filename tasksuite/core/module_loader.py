"""Executes a user's Python file as a module, and again after the file or a local module that it imports is edited."""

import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.util import cache_from_source, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from tasksuite.core.data_files import find_import_time_files, hash_data_file
from tasksuite.core.hashing import hash_content
from tasksuite.core.local_modules import get_module_file, is_installed_file, list_imported_files, resolve_import

MODULE_PREFIX = "_tasksuite_"  # of the names of modules that are loaded from users' files
SourceHashes = Mapping[Path, str]

_loaded_sources: dict[Path, SourceHashes] = {}  # for each loaded file, itself and its dependencies when it was executed
_imported_modules: dict[str, Path] = {}  # the local modules that executing those files has imported, by name
_search_directories: set[str] = set()  # that were added to `sys.path`
_is_reloading_disabled = ContextVar("is_reloading_disabled", default=False)


@contextmanager
def disable_reloading() -> Iterator[None]:
    """Keep loaded files as they are, so that an edit during a long job does not mix two versions of the code."""
    token = _is_reloading_disabled.set(True)
    try:
        yield
    finally:
        _is_reloading_disabled.reset(token)


def get_loaded_sources() -> dict[Path, SourceHashes]:
    """Return each loaded file with the hashes that it and its imports had when it was executed."""
    return dict(_loaded_sources)


def list_changed_files(source_hashes: SourceHashes) -> set[Path]:
    """Return the files whose content no longer has the hash in `source_hashes`."""
    return {file for file, source_hash in source_hashes.items() if hash_data_file(file) != source_hash}


def _list_local_modules() -> dict[str, Path]:
    """Return the file of each imported module that is the user's own code, by the module's name.

    Installed modules, the running script and the files that `load_module` executes are omitted.
    """
    modules = {}
    for name, module in list(sys.modules.items()):
        filename = getattr(module, "__dict__", {}).get("__file__")
        is_imported = name != "__main__" and not name.startswith(MODULE_PREFIX)
        if is_imported and isinstance(filename, str) and not is_installed_file(filename):
            modules[name] = Path(filename).resolve()
    return modules


def _list_dependencies(file: Path) -> set[Path]:
    """Return `file`, its local imports, and the data files that they may read when they are executed."""
    source_files = list_imported_files(file)
    return source_files.union(*map(find_import_time_files, source_files))


def _unload_module(name: str) -> None:
    """Remove the module and its submodules, so that the next import executes them."""
    for loaded_name in list(sys.modules):
        if loaded_name == name or loaded_name.startswith(f"{name}."):
            del sys.modules[loaded_name]
    package_name, _, attribute = name.rpartition(".")
    if package_name in sys.modules:  # `from package import module` would otherwise find the old module.
        vars(sys.modules[package_name]).pop(attribute, None)


def _unload_changed_modules(source_hashes: SourceHashes, changed_files: set[Path]) -> None:
    for file in (file for file in changed_files if file.suffix == ".py"):
        # Bytecode is validated by size and by time in whole seconds, which misses a quick edit.
        with suppress(OSError):
            Path(cache_from_source(str(file))).unlink()
    for name, file in _list_local_modules().items():
        if file in source_hashes and not changed_files.isdisjoint(_list_dependencies(file)):
            _unload_module(name)


def _prepare_imports(directory: Path) -> None:
    """Let a file import the modules in its `directory`, even if another user file has siblings of the same names."""
    if str(directory) not in sys.path or str(directory) in _search_directories:
        _search_directories.add(str(directory))
        sys.path[:] = [entry for entry in sys.path if entry != str(directory)]
        # After installed packages, so that a sibling such as `random.py` shadows none.
        index = next((index for index, entry in enumerate(sys.path) if entry in _search_directories), len(sys.path))
        sys.path.insert(index, str(directory))
    for name, file in list(_imported_modules.items()):
        sibling_files = set(resolve_import(name, [directory], is_relative=True))
        if sibling_files and file not in sibling_files:
            _unload_module(name.partition(".")[0])
            del _imported_modules[name]
    importlib.invalidate_caches()


def _execute_file(file: Path, module_name: str) -> None:
    _prepare_imports(file.parent)
    spec = spec_from_file_location(module_name, file)
    assert spec is not None
    module = module_from_spec(spec)
    previous_names = set(sys.modules)
    sys.modules[module_name] = module
    try:
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))  # It bypasses cached bytecode.
    except BaseException:
        del sys.modules[module_name]
        raise
    finally:
        new_modules = {name: path for name, path in _list_local_modules().items() if name not in previous_names}
        _imported_modules.update(new_modules)
        # The new modules include those whose names are computed at run time.
        files = {*_list_dependencies(file), *new_modules.values()}
        _loaded_sources[file] = {path: hash_data_file(path) for path in files}


def load_module(file: Path) -> ModuleType:
    """Return the module of the Python file `file`, executing it unless it is loaded and unchanged."""
    file = file.resolve()
    if get_module_file(sys.modules["__main__"]) == file:
        return sys.modules["__main__"]  # The running script must not be started again.
    module_name = f"{MODULE_PREFIX}{hash_content(bytes(file), 12)}"
    if module_name in sys.modules and _is_reloading_disabled.get():
        return sys.modules[module_name]
    source_hashes = _loaded_sources.get(file, {})
    changed_files = list_changed_files(source_hashes)
    if changed_files:
        _unload_changed_modules(source_hashes, changed_files)
    if changed_files or module_name not in sys.modules:
        _execute_file(file, module_name)
    return sys.modules[module_name]
