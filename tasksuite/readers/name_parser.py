"""Parsing a column of names or categories."""

import re
from collections.abc import Collection
from unicodedata import normalize

import numpy as np
import pandas as pd

from tasksuite.readers.cell_parser import BOOLEAN_VALUES, is_missing_marker
from tasksuite.readers.decimal_marks import uses_decimal_comma
from tasksuite.readers.table import Table, cache_on_table

_INTEGER = re.compile(r"(-?[1-9]\d*)\.0+|-?(0)(?:\.0+)?")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(?:(\.\d*[1-9])0*|\.0+)?([-+]\d\d:\d\d)?")
_ORDINARY_WORDS = frozenset(["none", "None", "NONE", "missing", "Missing", "MISSING", "Na", "Nan", "Nat"])


def normalize_text(cell: str) -> str:
    """Return `cell` stripped, in NFC, with line feeds as its line ends, and with no no-break spaces."""
    text = cell.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")
    return normalize("NFC", text.strip())


@cache_on_table
def factorize_names(table: Table, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's index into an array of normalized names, and that array, in which a name may repeat."""
    codes, cells = pd.factorize(np.array(table.get_raw_column(column).format_cells(), object))
    names = np.array([_normalize_name(table, cell) for cell in cells], object)
    return codes.astype(np.min_scalar_type(len(names))), names


def _normalize_name(table: Table, cell: str) -> str:
    """Give numbers and timestamps the one spelling that every file format agrees on."""
    text = normalize_text(cell)
    if _DECIMAL_COMMA.fullmatch(text) and uses_decimal_comma(table):
        text = text.replace(",", ".")
    integer = _INTEGER.fullmatch(text)
    if integer:
        return integer[1] or integer[2]
    timestamp = _TIMESTAMP.fullmatch(text)
    if timestamp:
        return "{} {}{}{}".format(*timestamp.groups("")).removesuffix(" 00:00:00")
    return text


def find_missing_names(names: Collection[str]) -> set[str]:
    """Return those of a column's distinct `names` that denote a missing value.

    A spelling of a missing value counts as a real name if it is an ordinary word such as `none`, if it is `NA` among
    two-letter codes, or if it is a sign such as `-` among other signs.
    """
    markers = {name for name in names if is_missing_marker(name)}
    others = [name for name in names if name not in markers]
    codes = [name for name in others if len(name) == 2 and name.isalpha() and name.lower() not in BOOLEAN_VALUES]
    missing_names = markers - _ORDINARY_WORDS
    if any(map(str.isupper, codes)) and all(map(str.isupper, others)):
        missing_names.discard("NA")
    if len(codes) == len(others) and any(map(str.islower, codes)):
        missing_names.discard("na")
    if any(not any(map(str.isalnum, name)) for name in others):
        missing_names = {name for name in missing_names if not name or any(map(str.isalnum, name))}
    return missing_names
