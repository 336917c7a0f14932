"""Parses one table cell. A number such as `1,234` gets a value under each decimal mark, and its column selects one."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from babel.numbers import NumberFormatError, parse_decimal

from tasksuite.readers.table import CELL_SEPARATOR
from tasksuite.readers.units import CURRENCY_PATTERN, UNIT_PATTERN, is_currency

MISSING_MARKERS = frozenset(
    ["", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "(null)", "none", "missing", "\\n"]
) | {"?", ".", "-", "--", "---", "\N{EN DASH}", "\N{EM DASH}"}
BOOLEAN_VALUES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
SPREADSHEET_ERROR = re.compile(r"[-+]?(inf|infinity|∞)|#[a-z/0]+[!?]|#{3,}|err:\d+", re.IGNORECASE)
MAX_CELL_LENGTH = 100  # No number or date is longer, which bounds the backtracking of patterns.

_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\N{MINUS SIGN}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}", "-   '"
)
_NUMBER = re.compile(
    rf"([-+]?)(?:({CURRENCY_PATTERN}) ?([-+]?))?([.,]?\d(?:[\d.,' ]*[\d.,])?)(?:[eE]([-+]?\d+))?( ?{UNIT_PATTERN})?"
)
_TRAILING_MINUS = re.compile(r"[\d.,' ]*[.,]\d+-")  # As ledgers export it. With no mark, `2-` may be a grade.
_TO_DIGIT_LAYOUT = bytes.maketrans(b"23456789", b"11111111")
_LOCALES = {".": ("en", "en_IN"), ",": ("de",)}  # Their digit grouping is accepted with each decimal mark.
_MARKER_TO_NAN = {text: "nan" for marker in MISSING_MARKERS for text in (marker, marker.upper(), marker.title())}


class ParsedNumber(NamedTuple):
    """The value of a cell under each decimal mark, and its unit."""

    with_point: float | None  # The value if the decimal mark is a point, or None if it cannot be.
    with_comma: float | None
    unit: str  # As written, with any space before it. A percentage is already divided by 100.

    def get_value(self, decimal_mark: str) -> float | None:
        return self.with_point if decimal_mark == "." else self.with_comma


def normalize_cell(cell: str) -> str:
    """Strip `cell`, and replace full-width characters, typographic signs and special spaces with ASCII."""
    return (cell if cell.isascii() else cell.translate(_TO_ASCII)).strip()


def is_missing_marker(cell: str) -> bool:
    """Return whether `cell` is empty or a conventional spelling of a missing value."""
    return normalize_cell(cell).lower() in MISSING_MARKERS


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with no unit, a percentage or an amount of money."""
    number = parse_number(normalize_cell(cell))
    return number is not None and not any(map(str.isalpha, number.unit))


def parse_number(text: str) -> ParsedNumber | None:
    """Return the value of the normalized cell `text` under each decimal mark, or None if it is not a number."""
    if len(text) > MAX_CELL_LENGTH:
        return None
    if text[:1] == "(" and text.endswith(")") and not text[1:-1].isdigit():  # `(1)` may be a name.
        text = "-" + text[1:-1]  # Accounting notation.
    elif text.endswith("-") and _TRAILING_MINUS.fullmatch(text):
        text = "-" + text[:-1]
    match = _NUMBER.fullmatch(text)
    if not match:
        return None
    sign, currency, inner_sign, digits, exponent, suffix = match.groups("")
    if (sign and inner_sign) or (currency and (suffix or not is_currency(currency))):
        return None
    point_separator, comma_separator = _match_digit_layout(digits.encode().translate(_TO_DIGIT_LAYOUT))
    if exponent and (point_separator or comma_separator):  # Grouped digits take no exponent.
        point_separator = "" if point_separator == "" else None
        comma_separator = "" if comma_separator == "" else None
    if point_separator is None and comma_separator is None:
        return None
    text = sign + inner_sign + digits
    if exponent or suffix.endswith("%"):
        text += f"e{int(exponent or 0) - (2 if suffix.endswith('%') else 0)}"
    with_point = None if point_separator is None else float(text.replace(point_separator, ""))
    with_comma = None if comma_separator is None else float(text.replace(comma_separator, "").replace(",", "."))
    return ParsedNumber(with_point, with_comma, currency or suffix)


@lru_cache(maxsize=4096)
def _match_digit_layout(layout: bytes) -> tuple[str | None, str | None]:
    """Return the thousands separator under a decimal point and under a decimal comma.

    It is empty if there is none, and None if that decimal mark is invalid. Babel takes many times as long as `float`,
    so it sees each layout of digits once, and not each cell.
    """
    return _find_thousands_separator(layout.decode(), "."), _find_thousands_separator(layout.decode(), ",")


def _find_thousands_separator(layout: str, decimal_mark: str) -> str | None:
    """Return the thousands separator in `layout`, "" if it has none, or None if `decimal_mark` makes it invalid."""
    integer, _, fraction = layout.partition(decimal_mark)
    separators = {character for character in integer if not character.isdigit()}
    if len(separators) > 1 or (fraction and not fraction.isdigit()):
        return None
    if not separators:
        return ""
    separator = separators.pop()
    localized = integer.replace(separator, "," if decimal_mark == "." else ".")
    for locale in _LOCALES[decimal_mark]:
        with suppress(NumberFormatError, ArithmeticError):
            parse_decimal(localized, locale, strict=True)
            return separator
    return None


def parse_plain_block(block: str, decimal_mark: str, ambiguous_marks: str) -> np.ndarray | None:
    """Parse a `block` of joined cells if `float` reads each one or it is missing. Otherwise return None.

    This is the fast path of `parse_number`, and gives the same values.
    """
    excluded = "_" + ambiguous_marks + ("." if decimal_mark == "," else ",")
    if not block.isascii() or any(character in block for character in excluded):
        return None
    cells = block.replace(",", ".").split(CELL_SEPARATOR)
    for texts in (cells, map(_MARKER_TO_NAN.get, cells, cells, strict=True)):
        with suppress(ValueError):
            values = np.fromiter(map(float, texts), float, len(cells))
            return None if np.isinf(values).any() else values
    return None
