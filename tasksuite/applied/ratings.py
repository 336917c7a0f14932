"""Reads ratings and item features in MovieLens's layout."""

import re
import zlib
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import tasksuite as ts
from tasksuite import reading

USER_COLUMNS = "userId", "user"
ITEM_COLUMNS = "movieId", "itemId", "item", "movie"
_TAG_COLUMNS = "genres", "tags"
_ITEM_TABLE_STEMS = "movies", "items"
_TAG_BUCKET_COUNT = 128
_TAG_HASH_SEED = 0  # With this seed, no two of MovieLens's genres share a bucket.
_YEAR_CENTRES = torch.linspace(1935, 2030, 13)
_YEAR_WIDTH = 9
FEATURE_COUNT = _TAG_BUCKET_COUNT + len(_YEAR_CENTRES)


def compute_item_features(table: reading.Table) -> Tensor:
    """Encode each row of a table of items.

    Args:
        table: It has a column of tags separated by `|`, `,` or `;`, and optionally titles that end in `(YEAR)`.

    Returns:
        Features of shape `item FEATURE_COUNT`: the hashed tags, and then radial basis functions of the year, which
        are 0 for an item with no year.

    Raises:
        UsageError: If no item has a tag or a year.
    """
    title_column = table.find_column("title")
    titles = table.parse_texts(title_column) if title_column else [""] * len(table)
    tag_cells = table.parse_texts(table.resolve_column(*_TAG_COLUMNS))
    tag_positions = []  # (row, bucket)
    years = np.zeros(len(table), np.float32)
    for row, (tag_cell, title) in enumerate(zip(tag_cells, titles, strict=True)):
        tags = filter(None, (tag.strip().casefold() for tag in re.split("[|,;]", tag_cell)))
        tag_positions += [(row, zlib.crc32(tag.encode(), _TAG_HASH_SEED) // 7 % _TAG_BUCKET_COUNT) for tag in tags]
        year_match = re.search(r"\((\d{4})\)$", title)
        if year_match:
            years[row] = np.clip(int(year_match[1]), int(_YEAR_CENTRES[0]), int(_YEAR_CENTRES[-1]))
    if not (tag_positions or years.any()):
        raise ts.UsageError(f"No item of {table.source} has a tag, or a year after its title. Add some.")
    rows, buckets = torch.tensor(tag_positions, dtype=torch.int64).view(-1, 2).T
    tag_features = torch.zeros(len(table), _TAG_BUCKET_COUNT)
    tag_features[rows, buckets] = 1
    year_features = (-((torch.from_numpy(years)[:, None] - _YEAR_CENTRES) / _YEAR_WIDTH).square()).exp()
    return torch.cat([1.5 * functional.normalize(tag_features), year_features * (year_features > 0.01)], 1)


class ItemCatalog(NamedTuple):
    """The items that can be rated."""

    source: str  # The table's description, for messages.
    index_by_id: dict[str, int]  # The IDs are case-folded.
    features: Tensor  # item feature
    titles: list[str]

    @staticmethod
    def from_table(table: reading.Table) -> ItemCatalog:
        """Parse a table with one row for each item. A repeated ID is a UsageError."""
        id_column = table.resolve_column(*ITEM_COLUMNS)
        index_by_id: dict[str, int] = {}
        for row, item_id in enumerate(table.names(id_column)):
            if index_by_id.setdefault(item_id.casefold(), row) != row:
                raise ts.UsageError(f"{table.place(row)}: the item {item_id} is listed twice. Keep one.")
        titles = table.parse_texts(table.find_column("title") or id_column)
        return ItemCatalog(table.source, index_by_id, compute_item_features(table), titles)

    def find_indices(self, table: reading.Table) -> np.ndarray:
        """Return the index of the item that each row of `table` names. An unknown ID is a UsageError."""
        item_ids = table.names(table.resolve_column(*ITEM_COLUMNS))
        indices = np.array([self.index_by_id.get(item_id.casefold(), -1) for item_id in item_ids])
        if indices.min() < 0:
            row = int(indices.argmin())
            raise ts.UsageError(f"{table.place(row)}: the item {item_ids[row]} is not in {self.source}. Add it there.")
        return indices


def _find_table_file(files: list[reading.File], *stems: str) -> reading.File | None:
    matches = [
        file
        for file in files
        if PurePosixPath(file.name).stem.lower() in stems and file.name.lower().endswith(reading.TABLE_SUFFIXES)
    ]
    if len(matches) > 1:
        raise ts.UsageError(f"Both {matches[0]} and {matches[1]} could be the table of {stems[0]}. Keep one.")
    return matches[0] if matches else None


def find_sibling_item_table(path: Path) -> Path | None:
    """Return the table named `movies` or `items` in the same directory as `path`, if there is one."""
    for stem in _ITEM_TABLE_STEMS:
        for candidate in sorted(path.parent.glob(f"{stem}.*", case_sensitive=False)):
            if candidate.suffix.lower() in reading.TABLE_SUFFIXES:
                return candidate
    return None


def read_tables(path: Any) -> tuple[reading.Table, ItemCatalog]:
    """Return the ratings table and the items of a directory or zip. A missing table is a UsageError."""
    files = reading.collect_files(path)
    ratings_file = _find_table_file(files, "ratings")
    items_file = _find_table_file(files, *_ITEM_TABLE_STEMS)
    if ratings_file is None or items_file is None:
        raise ts.UsageError(f"{path} must be a directory or zip with ratings.csv, and movies.csv or items.csv.")
    return reading.Table(ratings_file, ["rating"]), ItemCatalog.from_table(reading.Table(items_file))


class Ratings(NamedTuple):
    """Each user's most recent rating of each item. The arrays have one entry per rating, sorted by user and item."""

    user_ids: list[str]
    user_indices: np.ndarray
    item_indices: np.ndarray
    values: np.ndarray
    is_recent: np.ndarray  # Whether the rating is later than the median of its user's ratings.
    catalog: ItemCatalog


@lru_cache(maxsize=2)
def load_ratings(path: str, signature: str) -> Ratings:
    """Parse the directory or zip at `path`. `signature` only invalidates the cache."""
    table, catalog = read_tables(path)
    user_cells = table.names(table.resolve_column(*USER_COLUMNS)).astype(str)
    user_ids, user_indices = np.unique(user_cells, return_inverse=True)
    item_indices = catalog.find_indices(table)
    values = table.numbers("rating")
    times = table.parse_timestamps(table.resolve_column("timestamp", "time", "date"))
    newest_first = np.argsort(-times, kind="stable")
    pair_ids = user_indices * len(catalog.features) + item_indices
    rows = newest_first[np.unique(pair_ids[newest_first], return_index=True)[1]]
    user_starts = np.flatnonzero(np.diff(user_indices[rows])) + 1
    is_recent = np.concatenate(
        [user_times > np.median(user_times) for user_times in np.split(times[rows], user_starts)]
    )
    return Ratings(user_ids.tolist(), user_indices[rows], item_indices[rows], values[rows], is_recent, catalog)
