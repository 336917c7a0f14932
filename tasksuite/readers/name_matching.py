"""Matching the names of classes, tasks and categories, which users spell in more than one way."""

from collections import Counter
from collections.abc import Iterable, Sequence
from unicodedata import normalize

import numpy as np


def fold_spelling(name: str) -> str:
    """Return a key that ignores letter case, full-width forms, repeated spaces and a period after the last word."""
    key = " ".join(normalize("NFKC", name).casefold().split())
    return key.removesuffix(".") if key[-2:-1].isalpha() else key


def fold_name(name: str) -> str:
    """Return the comparison key of a class or task name, which ignores letter case and spacing.

    A single character is its own key, as in a data set of characters.
    """
    return fold_spelling(name) if len(name) > 1 else name


def unify_spellings(names: Sequence[str] | np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return each name in its most frequent spelling, and a warning if that changed any."""
    counts = Counter(names)
    spelling_by_key: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        spelling_by_key.setdefault(fold_name(name), name)
    spellings = {name: spelling_by_key[fold_name(name)] for name in counts}
    changes = [f"{name!r} as {spelling!r}" for name, spelling in spellings.items() if name != spelling]
    warning = (
        f"Names that differ only in letter case, spacing or a final period are one: read {', '.join(changes[:3])}."
    )
    return np.array([spellings[name] for name in names], dtype=object), [warning] if changes else []


def match_spellings(known: Iterable[str], names: Iterable[str]) -> list[str]:
    """Replace each of `names` with the `known` name that differs only in letter case or spacing, if any."""
    known_names = set(known)
    spellings = {fold_name(name): name for name in sorted(known_names)}
    return [name if name in known_names else spellings.get(fold_name(name), name) for name in names]
