"""Hashes a function or class as it is in memory: its bytecode and the globals, closures and defaults that it uses.

This covers what a hash of source files cannot: definitions in a notebook, closures, and values computed at import. The
hash is equal across processes, and does not depend on comments, line numbers or the name of the defining module.
"""

import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cached_property
from hashlib import sha256
from logging import Logger
from pathlib import PurePath
from pickle import PicklingError
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tasksuite.core.bytecode import (
    find_mutated_attributes,
    find_mutated_variables,
    list_instructions,
    may_write_files,
    walk_code,
)
from tasksuite.core.local_modules import get_module_file, is_installed_file

_MAX_DEPTH = 100
_HEAP_TYPE_FLAG = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_SCALAR_TYPES = (type(None), type(Ellipsis), int, float, complex, range, slice, np.generic, torch.dtype, torch.device)
# Their state changes with use, and is not part of a definition.
_STATEFUL_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator, Logger, Iterator)


def _is_user_module(name: str) -> bool:
    """Return whether the module `name` is a script, a notebook or a local file."""
    package_name = name.partition(".")[0]
    if package_name == "__main__":
        return True
    if package_name in sys.stdlib_module_names or package_name == "tasksuite":
        return False
    file = get_module_file(sys.modules.get(package_name)) or get_module_file(sys.modules.get(name))
    return file is None or not is_installed_file(file)


def is_user_class(cls: type) -> bool:
    """Return whether `cls` is defined in a script, a notebook or a local file, and not in an installed package."""
    if cls.__module__ == "builtins":  # `exec` in an empty namespace gives a class this module.
        return bool(cls.__flags__ & _HEAP_TYPE_FLAG)
    return _is_user_module(cls.__module__)


def _get_closure(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            variables[name] = cell.cell_contents
    return variables


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _get_tensor_bytes(tensor: Tensor) -> np.ndarray:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return np.empty(0, np.uint8)
    values = tensor.detach().cpu()
    values = values.dequantize() if values.is_quantized else values.to_dense()
    return values.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8).numpy()


class DefinitionHasher:
    """Hashes values, and the user's functions and classes that they refer to. Installed code counts by its name.

    Attributes:
        digest: Of the code and values.
        weights_digest: Of the parameters and buffers of the networks among the values.
        module_names: The user's modules that were reached.
        imported_names: The modules that the traversed functions import in their bodies.
        strings: The strings and paths that were reached, some of which may name files.
        output_strings: Those that a function which writes files uses.
    """

    def __init__(self) -> None:
        self.digest = sha256()
        self.weights_digest = sha256()
        self.module_names: set[str] = set()
        self.imported_names: set[str] = set()
        self.strings: set[str] = set()
        self.output_strings: set[str] = set()
        self._is_in_writing_function = False
        self._visited: dict[int, tuple[int, Any]] = {}  # It holds the objects, so that their ids are not reused.
        self._source_directories: list[str] = []
        self._depth = 0

    def update(self, value: Any) -> None:
        """Add `value` to the hash."""
        if isinstance(value, Enum):
            self._write("enum", value.name)
            self.update(value.value)
        elif isinstance(value, _SCALAR_TYPES):
            self._write("scalar", repr(value))
        elif isinstance(value, str | PurePath):
            self.strings.add(str(value))
            if self._is_in_writing_function:
                self.output_strings.add(str(value))
            self._write("str", self._remove_source_directory(str(value)))
        elif isinstance(value, bytes | bytearray):
            self._write("bytes", sha256(value).hexdigest())
        elif isinstance(value, _STATEFUL_TYPES):
            self.update(None)
        elif id(value) in self._visited:
            self._write("reference", str(self._visited[id(value)][0]))
        elif self._depth < _MAX_DEPTH:
            self._update_once(value)

    def _remove_source_directory(self, text: str) -> str:
        """Remove a leading directory of the user's code from `text`, so that moving the project keeps the hash."""
        for directory in self._source_directories:
            if text.startswith(directory):
                return text.removeprefix(directory)
        return text

    def _add_module(self, name: str) -> None:
        """Record the user's module `name`, and its two enclosing directories, which are removed from hashed paths."""
        if name not in self.module_names:
            self.module_names.add(name)
            file = get_module_file(sys.modules.get(name))
            if file:
                self._source_directories += [str(directory) for directory in file.parents[:2]]

    def _update_once(self, value: Any) -> None:
        """Hash a compound `value`, and mark it as visited so that a cyclic reference to it is not followed."""
        self._visited[id(value)] = len(self._visited), value
        self._depth += 1
        self._update_compound(value)
        self._depth -= 1
        if not isinstance(value, type | FunctionType | nn.Module):
            del self._visited[id(value)]  # Only cycles are cut, so equal values hash equally whatever they share.

    def _write(self, tag: str, text: str) -> None:
        self.digest.update(f"{tag} {len(text)} {text}".encode(errors="backslashreplace"))

    def _update_sequence(self, tag: str, values: Iterable[Any]) -> None:
        self._write("begin", tag)
        for value in values:
            self.update(value)
        self._write("end", tag)

    def _update_compound(self, value: Any) -> None:
        if isinstance(value, type):
            self._update_class(value)
        elif isinstance(value, FunctionType):
            self._update_function(value)
        elif isinstance(value, CodeType):
            self._update_sequence("code", [value.co_code, value.co_consts])
            self._write("names", repr((value.co_names, value.co_varnames, value.co_freevars)))
        elif isinstance(value, ModuleType | BuiltinFunctionType):
            self._write("name", value.__name__)
        elif isinstance(value, list | tuple):
            self._update_sequence("sequence", [type(value), *value])
        elif isinstance(value, set | frozenset):
            self._update_sequence("set", sorted(value, key=repr))
        elif isinstance(value, dict):
            self._update_sequence("dict", value.items())
        elif isinstance(value, np.ndarray | Tensor):
            self._update_array(value)
        elif isinstance(value, nn.Module):
            self._update_network(value)
        else:
            self._update_sequence("object", [type(value), self._get_object_state(value)])

    def _update_array(self, array: np.ndarray | Tensor) -> None:
        if isinstance(array, Tensor):
            self._write("tensor", f"{array.dtype} {array.shape}")
            self.digest.update(_get_tensor_bytes(array))
        elif array.dtype.hasobject:
            self.update(array.tolist())
        else:
            self._write("array", f"{array.dtype} {array.shape}")
            self.digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8))

    def _update_network(self, network: nn.Module) -> None:
        internal_names = vars(nn.Module()).keys()
        attributes = {name: value for name, value in vars(network).items() if name not in internal_names}
        tensors = [*network.parameters(recurse=False), *network.buffers(recurse=False)]
        for value in attributes.values():
            if isinstance(value, Tensor):
                tensors.append(value)
        for tensor in tensors:
            self.weights_digest.update(_get_tensor_bytes(tensor))
        # Private attributes of installed layers are caches, such as an LSTM's flattened weights.
        settings = {
            name: value
            for name, value in attributes.items()
            if not isinstance(value, Tensor) and (is_user_class(type(network)) or not name.startswith("_"))
        }
        trainable_flags = [parameter.requires_grad for parameter in network.parameters(recurse=False)]
        self._update_sequence("network", [type(network), settings, trainable_flags, *network.named_children()])

    @staticmethod
    def _get_object_state(value: Any) -> Any:
        """Return the values that define `value` for hashing: by default its pickle state, or None if it has none."""
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, cached_property):
            return value.func
        if callable(value) or isinstance(value, classmethod):
            wrapped_function = getattr(value, "__wrapped__", None)  # of a decorator such as `cache` or `njit`
            if wrapped_function is not None:
                return wrapped_function
        if is_dataclass(value):  # Its other attributes are cached properties.
            return [getattr(value, field.name, None) for field in fields(value)]
        if type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):  # Its blocks change with use.
            return list(getattr(value, "columns", ())), value.to_numpy()
        try:
            reduced_value = value.__reduce_ex__(4)
        except PicklingError, TypeError, RuntimeError, ValueError:  # such as a lock or a connection
            return None
        if isinstance(reduced_value, str):
            return reduced_value
        return [list(part) if isinstance(part, Iterator) else part for part in reduced_value]

    def _update_class(self, cls: type) -> None:
        if not is_user_class(cls):
            self._write("class", f"{cls.__module__}.{cls.__qualname__}")
            return
        self._add_module(cls.__module__)
        mutated_names: set[str] = set()
        for member in vars(cls).values():
            if isinstance(member, FunctionType):
                mutated_names |= find_mutated_attributes(list_instructions(member.__code__))
        members = {
            name: member
            for name, member in vars(cls).items()
            if not _is_dunder(name) or (isinstance(member, FunctionType) and not name.startswith("__annotate"))
        }
        self._update_sequence("class", cls.__bases__)
        self._update_variables(members, mutated_names)

    def _update_function(self, function: FunctionType) -> None:
        """Hash a user's function by its code, defaults, globals and closure, and an installed function by its name."""
        code = function.__code__
        module_name = str(function.__globals__.get("__name__", "__main__"))
        if not _is_user_module(module_name):
            self._write("function", f"{module_name}.{code.co_qualname}")
            # A decorator's wrapper holds the user's function in its closure.
            self.update([value for value in _get_closure(function).values() if isinstance(value, FunctionType)])
            return
        self._add_module(module_name)
        instructions = list_instructions(code)
        variables = {}
        for instruction in instructions:
            name = instruction.argval
            if instruction.opname == "IMPORT_NAME":
                self.imported_names.add(name)
            elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
                variables[name] = function.__globals__[name]
        variables = {name: value for name, value in variables.items() if not _is_dunder(name)}
        variables |= _get_closure(function)
        attribute_names = {name for nested_code in walk_code(code) for name in nested_code.co_names}
        for value in list(variables.values()):
            self._collect_module_attributes(value, attribute_names, variables)
        mutated_names = find_mutated_variables(instructions, code.co_freevars)
        mutated_attributes = find_mutated_attributes(instructions)
        mutated_names.update(name for name in variables if "." in name and name.split(".")[-1] in mutated_attributes)
        was_in_writing_function = self._is_in_writing_function
        self._is_in_writing_function = may_write_files(instructions)
        self._update_sequence("function", [code, function.__defaults__, function.__kwdefaults__, vars(function)])
        self._update_variables(variables, mutated_names)
        self._is_in_writing_function = was_in_writing_function

    def _collect_module_attributes(self, module: Any, names: set[str], variables: dict[str, Any]) -> None:
        """Add to `variables` the attributes `names` of `module`, if it is a user's module, and of its submodules."""
        if not isinstance(module, ModuleType) or not _is_user_module(module.__name__):
            return
        self._add_module(module.__name__)
        for name in sorted(names & vars(module).keys()):
            qualified_name = f"{module.__name__}.{name}"
            if qualified_name not in variables and not _is_dunder(name):
                variables[qualified_name] = vars(module)[name]
                self._collect_module_attributes(vars(module)[name], names, variables)

    def _update_variables(self, variables: Mapping[str, Any], mutated_names: set[str]) -> None:
        """Hash the names and values of `variables`, omitting mutable state such as a cache in `mutated_names`."""
        for name in sorted(variables):
            value = variables[name]
            self._write("variable", name)
            # A tensor's `add` is not in place, unlike a set's.
            if name not in mutated_names or callable(value) or isinstance(value, Tensor):
                self.update(value)
