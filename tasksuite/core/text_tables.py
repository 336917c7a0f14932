"""Formats rows of values as an aligned text table or as CSV."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tasksuite.core.terminal import escape_controls

_SIGNED_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]", re.ASCII)
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def _format_csv_field(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else ""
    if isinstance(value, dict):
        return json.dumps(value, separators=(",", ":"))
    if isinstance(value, str) and _SIGNED_NUMBER.fullmatch(value):
        return value  # A signed number or a sign alone is not a formula.
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_PREFIXES):
        return f"'{value}"  # A spreadsheet would otherwise evaluate it as a formula.
    return value


def format_csv(rows: Iterable[Iterable[Any]]) -> str:
    """Format `rows` as CSV. A non-finite float is left empty, a dict becomes JSON, and formulas are escaped."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_format_csv_field, row) for row in rows)
    return buffer.getvalue()


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format rows of equal length as left-aligned columns, with control characters escaped."""
    escaped_rows = [[escape_controls(cell, keep_newlines=False) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*escaped_rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in escaped_rows)
