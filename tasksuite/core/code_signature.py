"""The signature of a user's family, learner or backbone: hashes of its definition and of the files that it uses."""

import sys
from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import ModuleType

from pydantic import BaseModel

from tasksuite.core.data_files import find_data_files, hash_data_file
from tasksuite.core.definition_hash import DefinitionHasher
from tasksuite.core.hashing import hash_content
from tasksuite.core.local_modules import get_module_file, list_imported_files, resolve_import
from tasksuite.core.versions import hash_source_file

_EMPTY_DIGEST = sha256().hexdigest()


class CodeSignature(BaseModel, frozen=True):
    """The hashes of a user-defined component's code, files and weights, which a run stores to detect later edits."""

    definition: str  # See `DefinitionHasher`.
    python: str  # Bytecode, and so `definition`, is comparable only within one Python version.
    files: dict[str, str] = {}  # The hashes of source and data files, by a name that survives moving the project.
    weights: str = ""  # of networks that the component is or refers to

    def list_changed_files(self, other: CodeSignature) -> list[str]:
        """Return the files that both signatures list with different hashes."""
        return sorted(name for name, file_hash in self.files.items() if other.files.get(name, file_hash) != file_hash)

    def has_same_definition(self, other: CodeSignature) -> bool:
        """Return whether the hashes of the code are equal. Those of different Python versions count as equal."""
        return self.python != other.python or self.definition == other.definition


@cache
def hash_installed_package(package: ModuleType) -> str:
    """Return a hash of the Python files of a plug-in's top-level package or module."""
    files = [path for directory in getattr(package, "__path__", ()) for path in Path(directory).rglob("*.py")]
    file_hashes = [hash_source_file(path) for path in sorted(files or [Path(str(package.__file__))])]
    return hash_content(repr(file_hashes))


def compute_signature(component: object, strings: Iterable[str] = ()) -> CodeSignature:
    """Return the signature of a function, class or other object.

    The running script is covered by the definitions that `component` uses and not as a file, so that editing its
    other lines changes nothing.

    Args:
        component: The object.
        strings: Further strings that may name data files, such as the values of the component's options.
    """
    hasher = DefinitionHasher()
    hasher.update(component)
    module_files = {name: get_module_file(sys.modules.get(name)) for name in sorted(hasher.module_names)}
    directories = list(dict.fromkeys([*(file.parent for file in module_files.values() if file), Path.cwd()]))
    root_files = {file for name, file in module_files.items() if file and name != "__main__"}
    root_files |= {file for name in hasher.imported_names for file in resolve_import(name, directories)}
    source_files = {file for root_file in root_files for file in list_imported_files(root_file)}
    file_hashes = {file: hash_source_file(file) or "" for file in source_files}
    # An option could be the path to which the code writes.
    input_names = hasher.strings.union(() if hasher.output_strings else strings) - hasher.output_strings
    file_hashes |= {file: hash_data_file(file) for file in find_data_files(input_names, directories)}
    # Files of the same name share an entry.
    hashes_by_name: dict[str, list[str]] = {}
    for file, file_hash in file_hashes.items():
        name = f"{file.parent.name}/{file.name}" if file.name == "__init__.py" else file.name
        hashes_by_name.setdefault(name, []).append(file_hash)
    weights_digest = hasher.weights_digest.hexdigest()
    return CodeSignature(
        definition=hasher.digest.hexdigest()[:16],
        python=sys.implementation.cache_tag,
        files={name: " ".join(sorted(hashes)) for name, hashes in sorted(hashes_by_name.items())},
        weights="" if weights_digest == _EMPTY_DIGEST else weights_digest[:16],
    )
