"""Units of measurement and currencies. Pint defines the conversions, and Babel the currency codes."""

from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

import numpy as np
from babel.numbers import list_currencies

if TYPE_CHECKING:
    from pint import UnitRegistry

_CURRENCY_SIGN = "[$¢£¤¥฿\u20a0-\u20c0]"
_WORD = r"[^\W\d_¹²³]{1,16}[²³23]?"
CURRENCY_PATTERN = rf"[A-Z]{{0,2}}{_CURRENCY_SIGN}|[A-Z]{{3}}(?= )"
# The lookahead excludes ordinals and times of day, which Pint would read as stones, rods or picometres.
UNIT_PATTERN = rf"(?!(?i:st|nd|rd|th|am|pm)$)(?:[%‰℃℉]|{_CURRENCY_SIGN}|°[CF]?|{_WORD}(?:/{_WORD}){{0,2}})"
# The size of these depends on the country or the trade, so they are never converted.
_AMBIGUOUS_UNITS = frozenset(["gr", "ton", "gal", "gallon", "pt", "pint", "qt", "quart", "cup", "mil", "cwt"])


@cache
def _load_currency_codes() -> set[str]:
    return list_currencies()


@cache
def _load_registry() -> UnitRegistry:
    from pint import UnitRegistry  # Takes 0.3 s, so it is loaded only to compare two different units.

    return UnitRegistry()


def is_currency(unit: str) -> bool:
    """Return whether `unit` is a currency sign or an ISO 4217 code."""
    if unit.isalpha():
        return unit.isupper() and unit in _load_currency_codes()
    return unit != "" and unit[-1] not in "%‰℃℉°²³23" and not unit[-1].isalpha()


@lru_cache(maxsize=256)
def _parse_unit(unit: str) -> Any:
    """Return the Pint unit, or None if `unit` is not one."""
    from pint import PintError

    if unit in ("", "%") or is_currency(unit):
        return None
    expression = unit.replace("2", "²").replace("3", "³").replace("º", "°")
    if unit in "℃℉":
        expression = normalize("NFKC", unit)
    try:
        return _load_registry().parse_units(expression)
    except PintError, ValueError:
        return None


def is_known_unit(unit: str) -> bool:
    """Return whether `unit` is empty, a percent sign, a currency, or a unit that Pint defines."""
    return unit in ("", "%") or is_currency(unit) or _parse_unit(unit) is not None


def convert_unit(values: np.ndarray, source_unit: str, target_unit: str) -> np.ndarray | None:
    """Return `values` in `target_unit`, or None if there is no single conversion from `source_unit`."""
    if source_unit == target_unit:
        return values
    if not source_unit or not target_unit:
        return None
    source = _parse_unit(source_unit)
    target = _parse_unit(target_unit)
    stems = {unit.casefold().removesuffix("s") for unit in (source_unit, target_unit)}
    if source is None or target is None:
        return values if len(stems) == 1 else None  # Two spellings, such as `KG` and `kg`, or `room` and `rooms`.
    if source == target:
        return values
    if source_unit.casefold() == target_unit.casefold() or stems & _AMBIGUOUS_UNITS:
        return None  # Beside `ml`, `ML` may be millilitres or megalitres.
    registry = _load_registry()
    if registry.get_root_units(source)[1] != registry.get_root_units(target)[1]:
        return None
    return registry.Quantity(values, source).m_as(target)
