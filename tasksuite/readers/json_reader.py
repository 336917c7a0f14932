"""JSON Lines, and JSON arrays of objects. Each object is a row, and each key a column."""

import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from tasksuite.core.errors import UsageError
from tasksuite.readers.table import RawColumn, Table, build_table, normalize_header

_WHITESPACE = re.compile(r"[\s\ufeff]*")
_LAYOUT = 'A JSON table has one object for each row, such as {"mass": 1.5, "kind": "a"}, one to a line or in an array.'
_MAX_CELLS_PER_CHARACTER = 20  # Bounds the memory of a file in which every row has different keys.


def read_json(source: str, text: str) -> Table:
    """Read the objects of `text`. An absent key and `null` are missing values.

    Raises:
        UsageError: The text is not valid JSON, a row is not an object, or a row repeats a key.
    """
    is_array = text.lstrip().startswith("[")
    row_noun = "item" if is_array else "line"
    documents = _iter_documents(source, text)
    if is_array:
        items = (item for _, document in documents for item in (document if type(document) is list else [document]))
        documents = enumerate(items, 1)
    normalize_key = cache(normalize_header)
    columns: dict[str, list[Any]] = {}
    row_labels: list[int] = []
    for row_label, pairs in documents:
        if type(pairs) is not tuple:
            raise UsageError(f"{source}, {row_noun} {row_label}: the value is not a JSON object. {_LAYOUT}")
        for key, value in pairs:
            cells = columns.setdefault(normalize_key(key), [])
            if len(cells) > len(row_labels):
                raise UsageError(f"{source}, {row_noun} {row_label}: the JSON key {key!r} occurs twice. Remove one.")
            cells.extend([None] * (len(row_labels) - len(cells)))
            cells.append(value)
        row_labels.append(row_label)
        if len(row_labels) * len(columns) > _MAX_CELLS_PER_CHARACTER * len(text):
            raise UsageError(f"The JSON objects of {source} have {len(columns):,} different keys. {_LAYOUT}")
    if len(row_labels) == 1 and columns and all(isinstance(cells[0], list | tuple) for cells in columns.values()):
        raise UsageError(f"{source} is one JSON object of arrays or objects. {_LAYOUT}")
    raw_columns = [RawColumn.from_cells(cells + [None] * (len(row_labels) - len(cells))) for cells in columns.values()]
    return build_table(source, columns, raw_columns, row_labels, row_noun)


def _iter_documents(source: str, text: str) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value with its line number. An object is a tuple of pairs, so repeated keys remain."""
    decoder = json.JSONDecoder(object_pairs_hook=tuple)
    line = 1
    previous_start = 0
    start = _skip_whitespace(text, 0)
    while start < len(text):
        line += text.count("\n", previous_start, start)
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UsageError(f"{source}, line {error.lineno}: invalid JSON ({error.msg}). {_LAYOUT}") from None
        except (RecursionError, ValueError) as error:
            raise UsageError(f"{source}, line {line}: this JSON cannot be read ({error}). {_LAYOUT}") from None
        yield line, document
        previous_start = start
        start = _skip_whitespace(text, end)


def _skip_whitespace(text: str, start: int) -> int:
    match = _WHITESPACE.match(text, start)
    assert match is not None
    return match.end()
