"""Reads and writes grids in the Karel dataset's JSON records, where a grid is a world object or a sparse tensor.

The parsing functions raise `UsageError` with a clause, for the caller to prefix with the location of the value.
"""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from tasksuite.core.errors import UsageError
from tasksuite.grids import HEADINGS, MAX_MARKERS, MAX_SIDE, OUTSIDE, WALL, decode_planes

MAX_RECORD_LENGTH = 2**24  # The characters of one line, or the bytes of a file whose JSON spans several lines.
GRID_ROLES = ("inpgrid", "outgrid")  # The prefixes of an example's keys for its input and its output.
_SPARSE_TENSOR_SHAPE = (16, MAX_SIDE + 2, MAX_SIDE + 2)
_ENTRY_FORMATS = {"blocked": "row:col", "markers": "row:col:count", "hero": "row:col:heading"}
_WORLD_KEYS = ("rows", "cols", "crashed", *_ENTRY_FORMATS)
_INTEGER_PATTERN = re.compile(r"[0-9]{1,9}")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number, from 1, and the stripped text of each non-blank line.

    Raises:
        UsageError: If the file cannot be read, is not UTF-8, or has a line longer than `MAX_RECORD_LENGTH`.
    """
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line_number in count(1):
                line = file.readline(MAX_RECORD_LENGTH + 1)
                if not line:
                    return
                if len(line) > MAX_RECORD_LENGTH:
                    raise UsageError(f"Line {line_number} of {path} is over {MAX_RECORD_LENGTH:,} characters long.")
                if line.strip():
                    yield line_number, line.strip()
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Convert it to UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path} ({error.strerror}).") from None


def _read_json_documents(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the first line number and the text of each JSON document: one per line, or one for the entire file."""
    lines = read_lines(path)
    first_line = next(lines, None)
    if first_line is None:
        return
    first_line_number, first_text = first_line
    if first_text.endswith(("{", "[", ",")) and path.stat().st_size <= MAX_RECORD_LENGTH:
        texts_by_number = dict([first_line, *lines])
        line_numbers = range(first_line_number, max(texts_by_number) + 1)
        # Blank lines are restored, so that a syntax error reports the correct line.
        yield first_line_number, "\n".join(texts_by_number.get(number, "") for number in line_numbers)
    else:
        yield first_line
        yield from lines


def _parse_json(text: str, path: Path, line_number: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        reason = error.msg.lower().removesuffix(" at")
        raise UsageError(
            f"Line {line_number + error.lineno - 1} of {path} is not JSON: {reason}, at character {error.colno}."
        ) from None
    except RecursionError, ValueError:
        raise UsageError(f"Line {line_number} of {path} nests too deeply, or has a number that is too long.") from None


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each JSON object of a file, after its location, such as "line 3" or "record 3".

    Args:
        path: A file of JSON Lines, or one that holds a single object or a single list of objects.

    Raises:
        UsageError: If the file cannot be read, or contains anything but JSON objects.
    """
    for line_number, text in _read_json_documents(path):
        document = _parse_json(text, path, line_number)
        is_list = isinstance(document, list)
        for record_number, record in enumerate(document if is_list else [document], 1):
            location = f"record {record_number}" if is_list else f"line {line_number}"
            if not isinstance(record, dict):
                raise UsageError(f"In {path}, {location} is not a JSON object.")
            yield location, record


def parse_examples(record: Mapping[str, Any], roles: tuple[str, ...] = GRID_ROLES) -> np.ndarray:
    """Parse the grids of a record.

    Args:
        record: An object with a list of `examples`, or a single example.
        roles: The grids to read from each example: a prefix of `GRID_ROLES`.

    Returns:
        int8 grids of shape `example role 2 16 16`.

    Raises:
        UsageError: If a grid is missing or invalid, or an output has other walls than its input.
    """
    examples = record.get("examples", [record])
    if not isinstance(examples, list) or not all(isinstance(example, Mapping) for example in examples):
        raise UsageError("examples must be a list of objects.")
    grids = np.zeros((len(examples), len(roles), 2, MAX_SIDE, MAX_SIDE), np.int8)
    for index, example in enumerate(examples):
        location_suffix = f" of example {index + 1}" if "examples" in record else ""
        for role_index, role in enumerate(roles):
            grids[index, role_index] = _parse_grid(example, role, location_suffix)
        obstacles = grids[index, :, 0].clip(max=0)
        if (obstacles != obstacles[0]).any():
            raise UsageError(f"the two grids of example {index + 1} differ in size or walls, which no program changes.")
    return grids


def _parse_grid(example: Mapping[str, Any], role: str, location_suffix: str) -> np.ndarray:
    """Parse the grid under the key `{role}_json` or `{role}_tensor`. Errors append `location_suffix` to the key."""
    for key, parse_value in ((f"{role}_json", parse_world), (f"{role}_tensor", _parse_sparse_tensor)):
        if key in example:
            try:
                return parse_value(example[key])
            except UsageError as error:
                raise UsageError(f"{key}{location_suffix} {error}") from None
    raise UsageError(f"{role}_json{location_suffix} is missing.")


def parse_world(world: Any) -> np.ndarray:
    """Parse a world object, which is the Karel dataset's JSON description of a grid.

    An error message is a predicate, which the caller prefixes with the location of `world`.

    Args:
        world: A mapping with `rows`, `cols`, `hero`, and optionally `blocked`, `markers` and `crashed`.

    Returns:
        An int8 grid of shape `2 16 16`, padded with `OUTSIDE`.

    Raises:
        UsageError: If `world` is malformed or has crashed.
    """
    if not isinstance(world, Mapping):
        raise UsageError("must be an object with rows, cols, hero, blocked and markers.")
    for key in world:
        if key not in _WORLD_KEYS:
            raise UsageError(f"has {str(key)[:40]!r}, but a world has only rows, cols, hero, blocked and markers.")
    rows, columns = (str(world.get(key)).removesuffix(".0") for key in ("rows", "cols"))
    if not all(_INTEGER_PATTERN.fullmatch(size) and 1 <= int(size) <= MAX_SIDE for size in (rows, columns)):
        raise UsageError(f"must have 1 to {MAX_SIDE} rows and cols; got rows={rows[:20]} and cols={columns[:20]}.")
    if str(world.get("crashed")).lower() == "true":
        raise UsageError("has crashed=true, but only successful runs can be examples.")
    grid = np.zeros((2, MAX_SIDE, MAX_SIDE), np.int8)
    grid[0, int(rows) :] = OUTSIDE
    grid[0, :, int(columns) :] = OUTSIDE
    for key, entry_format in _ENTRY_FORMATS.items():
        entries = world.get(key) or ""
        if not isinstance(entries, str):
            raise UsageError(f"must have {key} as a string of entries in the format {entry_format}.")
        for entry in entries.replace(",", " ").replace(";", " ").split():
            try:
                _write_entry(grid, key, entry.lower().split(":"))
            except UsageError as error:
                raise UsageError(f"has {entry[:40]!r} in {key}, which {error}") from None
    _validate_hero(grid)
    return grid


def _write_entry(grid: np.ndarray, key: str, fields: list[str]) -> None:
    """Write one entry of a Karel world's `blocked`, `markers` or `hero` to `grid`.

    `fields` holds the entry's row, its column and, unless `key` is `blocked`, a marker count or a heading. An error
    message is a predicate, such as "is on a wall.", which `parse_world` prefixes with the entry and `key`.
    """
    field_count = 2 if key == "blocked" else 3
    if len(fields) != field_count or not all(map(_INTEGER_PATTERN.fullmatch, fields[:2])):
        raise UsageError(f"is not {_ENTRY_FORMATS[key]}.")
    row, column = map(int, fields[:2])
    if max(row, column) >= MAX_SIDE or grid[0, row, column] == OUTSIDE:
        raise UsageError("is outside the grid; rows and cols count from 0.")
    if key == "blocked":
        grid[0, row, column] = WALL
        return
    if grid[0, row, column] == WALL:
        raise UsageError("is on a wall.")
    value = fields[2]
    if key == "hero":
        if value not in HEADINGS:
            raise UsageError(f"must face {', '.join(HEADINGS[:-1])} or {HEADINGS[-1]}.")
        grid[1, row, column] = HEADINGS.index(value) + 1
        return
    if grid[0, row, column]:
        raise UsageError("repeats a cell.")
    if not _INTEGER_PATTERN.fullmatch(value) or int(value) > MAX_MARKERS:
        raise UsageError(f"must have a count from 0 to {MAX_MARKERS}.")
    grid[0, row, column] = int(value)


def _parse_sparse_tensor(entries: Any) -> np.ndarray:
    """Parse space-separated `index:1` entries of the Karel dataset's one-hot encoding of a grid.

    An error message is a predicate, which the caller prefixes with the key that holds `entries`.
    """
    planes = np.zeros(_SPARSE_TENSOR_SHAPE, np.int8)
    for entry in str(entries).split():
        index, _, value = entry.partition(":")
        if not _INTEGER_PATTERN.fullmatch(index) or int(index) >= planes.size or value not in ("1", "1.0"):
            raise UsageError(f"has {entry[:40]!r}, which is not index:1 with an index below {planes.size}.")
        planes.flat[int(index)] = 1
    grid = decode_planes(planes)
    # Planes 0 to 3 are the hero's headings, 4 is walls, 5 is the boundary, and the rest are marker counts.
    if planes[:4].sum() > 1 or planes[4:].sum(0).max() > 1 or planes[4].sum() != (grid[0] == WALL).sum():
        raise UsageError("has several heroes, several values in one cell, or a wall outside its boundary.")
    _validate_hero(grid)
    return grid


def _validate_hero(grid: np.ndarray) -> None:
    """Check that `grid` has one hero (Karel's robot), on a free cell. The caller prefixes the error's subject."""
    cells, hero_plane = grid
    if np.count_nonzero(hero_plane) != 1 or cells[hero_plane > 0][0] < 0:
        raise UsageError("must have one hero, on a free cell.")


def serialize_grid(grid: np.ndarray) -> dict[str, Any]:
    """Convert `grid`, of shape `2 side side`, to the Karel dataset's JSON format. It inverts `parse_world`."""
    cells, hero_plane = grid
    heroes = [f"{row}:{col}:{HEADINGS[hero_plane[row, col] - 1]}" for row, col in np.argwhere(hero_plane)]
    return {
        "rows": int((cells[:, 0] != OUTSIDE).sum()),
        "cols": int((cells[0] != OUTSIDE).sum()),
        "hero": " ".join(heroes),
        "blocked": " ".join(f"{row}:{col}" for row, col in np.argwhere(cells == WALL)),
        "markers": " ".join(f"{row}:{col}:{cells[row, col]}" for row, col in np.argwhere(cells > 0)),
        "crashed": not heroes,
    }
