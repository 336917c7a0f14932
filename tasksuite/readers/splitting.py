"""Assigns classes or tasks to splits by a hash of their names, so that adding data changes no assignment."""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any
from unicodedata import normalize

from pydantic import BeforeValidator

from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.options import parse_list
from tasksuite.readers.image_directory import SPLIT_NAMES
from tasksuite.readers.name_matching import match_spellings

SPLITS = ("train", "val", "test")
UNUSED = "unused"  # The split of a name that explicit lists omit.
MIN_SPLIT_SIZE = 5  # names, if the data set has at least three times as many
_SPLIT_BY_BUCKET = ("train", "train", "train", "val", "test")


def _parse_names(value: Any) -> list[str]:
    return [] if value in (None, "") else [str(name) for name in parse_list(value)]


Names = Annotated[tuple[str, ...], BeforeValidator(_parse_names)]  # An option that is a comma-separated list of names.


def _hash_name(name: str) -> int:
    return int.from_bytes(sha256(name.casefold().encode(errors="surrogateescape")).digest()[:8], "big")


def _sort_by_hash(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (_hash_name(name), name))


def assign_split(name: str, fold: int = 0) -> str:
    """Return the split of a class or task, from a case-insensitive hash of its name.

    Args:
        name: The name of the class or task.
        fold: From 0 to 4. Each name is in the test split in exactly one fold.

    Returns:
        "train", "val" or "test", for 60%, 20% and 20% of names.
    """
    return _SPLIT_BY_BUCKET[(_hash_name(name) + fold) % len(_SPLIT_BY_BUCKET)]


def _split_by_hash(names: Iterable[str], held_out_splits: Sequence[str], should_balance: bool) -> dict[str, str]:
    """Assign each name to one of `held_out_splits` or to train.

    Balancing counts names and not examples, because adding examples must not move a name.
    """
    names_by_split: dict[str, list[str]] = {split: [] for split in ("train", *held_out_splits)}
    sorted_names = _sort_by_hash(names)
    for name in sorted_names:
        split = assign_split(name)
        names_by_split[split if split in held_out_splits else "train"].append(name)
    min_size = min(MIN_SPLIT_SIZE, len(sorted_names) // 3) if should_balance else 0
    for split_names in names_by_split.values():
        while len(split_names) < min_size:
            split_names.append(max(names_by_split.values(), key=len).pop())
    return {name: split for split, split_names in names_by_split.items() for name in split_names}


def split_by_fold(names: Iterable[str], fold: int, fold_count: int) -> dict[str, str]:
    """Return the split of each name under cross-validation: `fold` is the test split, and the next is validation."""
    split_by_fold_index = {fold: "test", (fold + 1) % fold_count: "val"}
    sorted_names = _sort_by_hash(names)
    return {name: split_by_fold_index.get(index % fold_count, "train") for index, name in enumerate(sorted_names)}


def complete_splits(names: Sequence[str], explicit_splits: Mapping[str, str], should_balance: bool) -> dict[str, str]:
    """Assign the names that the user did not assign, by hash.

    If the training split is explicit, every unlisted name is `UNUSED`, and a missing validation split is taken from
    the training names.

    Args:
        names: All names.
        explicit_splits: The split of each name that the user assigned.
        should_balance: Whether a split with fewer than `MIN_SPLIT_SIZE` names takes some from the largest.

    Returns:
        The split of each name.
    """
    listed_splits = set(explicit_splits.values())
    has_explicit_train = "train" in listed_splits
    default_split = UNUSED if has_explicit_train else "train"
    assignable_names = [name for name in names if explicit_splits.get(name, default_split) == "train"]
    held_out_splits = ["val"] if has_explicit_train else ["val", "test"]
    missing_splits = [split for split in held_out_splits if split not in listed_splits]
    splits = {name: explicit_splits.get(name, UNUSED) for name in names}
    return splits | _split_by_hash(assignable_names, missing_splits, should_balance)


def read_split_lists(directory: Path) -> dict[str, list[str]]:
    """Return the names in each of `train.txt`, `val.txt` and `test.txt` in `directory`, which have one per line.

    Raises:
        UsageError: If there is no such file, or one is empty or is not UTF-8.
    """
    names_by_split: dict[str, list[str]] = {}
    for path in sorted(directory.iterdir()):
        split = SPLIT_NAMES.get(path.stem.lower())
        if path.suffix.lower() != ".txt" or split is None:
            continue
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError) as error:
            raise UsageError(f"Cannot read {path} ({error}). Save it as UTF-8 text.") from None
        names = [line.strip() for line in lines if line.strip()]
        if not names:
            raise UsageError(f"{path} is empty. List its names, one per line, or remove it.")
        names_by_split.setdefault(split, []).extend(names)
    if not names_by_split:
        raise UsageError(
            f"family.partition: {directory} has no train.txt, val.txt or test.txt, with one name per line."
        )
    return names_by_split


def match_split_lists(names_by_split: Mapping[str, Iterable[str]], names: Sequence[str], noun: str) -> dict[str, str]:
    """Match the names that a user listed to those of the data.

    Args:
        names_by_split: The listed names of each split.
        names: The names in the data.
        noun: "class" or "task", for messages.

    Returns:
        The split of each listed name, keyed by its spelling in the data.

    Raises:
        UsageError: If a name is not in the data, or is listed for two splits.
    """
    known_names = set(names)
    splits: dict[str, str] = {}
    for split, listed_names in names_by_split.items():
        for name in match_spellings(known_names, (normalize("NFC", listed_name) for listed_name in listed_names)):
            if name not in known_names:
                raise create_unknown_name_error(f"{noun}, in the list for {split}:", name, names)
            if splits.setdefault(name, split) != split:
                raise UsageError(f"The {noun} {name!r} is in both {splits[name]} and {split}. Keep it in one.")
    return splits
