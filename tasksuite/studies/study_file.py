"""Reads and writes studies as TOML files."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from tasksuite.core import registry
from tasksuite.core.errors import UsageError
from tasksuite.options import as_dict
from tasksuite.runs import factory
from tasksuite.runs.mixture import build_mixture
from tasksuite.runs.records import serialize_options
from tasksuite.studies.definition import Study, Variant, parse_study

MAX_FILE_BYTES = 2**20
_NAME_LIST_KEYS = ("families", "test_on", "learners")
# The last components of the keys whose values may be paths of data or runs.
_DATA_PATH_KEYS = (
    "families",
    "test_on",
    "base",
    "query_from",
    "partition",
    "data",
    "programs",
    "descriptions",
    "objects",
    "judge",
    "start",
)
_MULTILINE_ARRAY = re.compile(r"\[\n((?:    .*,\n)+)\]")


def read_study(path: Path) -> Study:
    """Read a study file. Relative paths in it are resolved against its directory.

    Raises:
        UsageError: If the file is unreadable, larger than `MAX_FILE_BYTES`, not TOML, or not a valid study.
    """
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"the file is over {MAX_FILE_BYTES >> 20} MiB, the maximum size of a study file.")
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return parse_study(_resolve_table_paths(table, path.resolve().parent))
    except OSError as error:
        raise UsageError(f"Cannot read {path} ({error.strerror}).") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not in UTF-8, which TOML requires. Save it with that encoding.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    except UsageError as error:
        raise UsageError(f"In {path}: {error}") from None


def to_toml(study: Study) -> str:
    """Return the text of a study file for `study`. Its paths are absolute, so it can be saved in any directory."""
    table = _replace_nulls(serialize_options(_to_table(study)))
    text = tomli_w.dumps(_resolve_table_paths(table, Path.cwd()))
    return _MULTILINE_ARRAY.sub(_join_array_lines, text)


def _join_array_lines(match: re.Match[str]) -> str:
    """Rewrite a matched multi-line TOML array on one line."""
    items = match[1].removeprefix("    ").removesuffix(",\n").split(",\n    ")
    return f"[{', '.join(items)}]"


def _to_table(definition: Study | Variant) -> dict[str, Any]:
    """Return the non-default fields under the keys of a study file, with Python objects replaced by their names."""
    defaults = as_dict(type(definition)())
    table = {key: value for key, value in as_dict(definition).items() if value != defaults[key]}
    table |= table.pop("options", {})
    if "variants" in table:
        table["variants"] = {name: _to_table(variant) for name, variant in table["variants"].items()}
    base = table.get("base", "")
    if isinstance(base, type):
        table["base"] = factory.get_learner_name(base)
    elif not isinstance(base, str):
        table["base"] = build_mixture(base).name
    return table


def _replace_nulls(value: Any) -> Any:
    """Recursively replace None, which TOML cannot represent, with `"none"`."""
    if isinstance(value, dict):
        return {key: _replace_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_nulls(item) for item in value]
    return "none" if value is None else value


def _resolve_table_paths(table: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Resolve the paths of a study's table. A variant whose name is a path keeps the name, with the path as `base`."""
    table = dict(table)
    for key in _NAME_LIST_KEYS:
        if isinstance(table.get(key), str):
            table[key] = [name.strip() for name in table[key].split(",")]
    resolved_table: dict[str, Any] = _resolve_paths(table, directory, key="")
    if "labels" in table:  # A label that resembles a path is still text.
        resolved_table["labels"] = table["labels"]
    variants = resolved_table.get("variants")
    if not isinstance(variants, dict):
        return resolved_table
    for key in _NAME_LIST_KEYS:
        if not isinstance(table.get(key), list):
            continue
        for index, (name, path) in enumerate(zip(table[key], resolved_table[key], strict=True)):
            variant = variants.get(str(name))
            if name != path and isinstance(variant, dict):
                resolved_table[key][index] = name
                variant.setdefault("base", path)
    return resolved_table


def _resolve_paths(value: Any, directory: Path, key: str) -> Any:
    """Return the `value` of `key` with its relative paths, at any depth, resolved against `directory`."""
    if isinstance(value, dict):
        return {name: _resolve_paths(item, directory, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_resolve_paths(item, directory, key) for item in value]
    if not isinstance(value, str) or key == "title":
        return value
    if key.rpartition(".")[2] not in _DATA_PATH_KEYS:
        return _resolve_name(value, directory, may_be_data=False)
    # A `+` separates the members of a mixture, unless it is part of an existing path.
    names = value.split("+")
    if _is_existing_path(value, directory) and len(registry.split_mixture_name(str(directory / value))) == 1:
        names = [value]
    return "+".join(_resolve_name(name, directory, may_be_data=True) for name in names)


def _resolve_name(name: str, directory: Path, may_be_data: bool) -> str:
    """Resolve a `file.py:name` reference and, if `may_be_data`, an existing path that is not a registered name."""
    is_registered = name in registry.TARGETS["family"] or name in registry.TARGETS["learner"]
    is_data_path = may_be_data and name != "" and not is_registered and _is_existing_path(name, directory)
    if is_data_path or registry.get_reference_file(name):
        return str(directory / Path(name).expanduser())
    return name


def _is_existing_path(name: str, directory: Path) -> bool:
    # `os.path.exists` does not raise for text that is too long to be a path.
    return os.path.exists(directory / (registry.get_reference_file(name) or name))  # noqa: PTH110
