"""Cold-start recommendation: new items for new users, from the items' features and each user's history."""

import zlib
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

import tasksuite as ts
from tasksuite import data, reading, samplers, spaces
from tasksuite.applied.ratings import (
    FEATURE_COUNT,
    ITEM_COLUMNS,
    USER_COLUMNS,
    ItemCatalog,
    Ratings,
    compute_item_features,
    find_sibling_item_table,
    load_ratings,
    read_tables,
)
from tasksuite.applied.verdict_plot import plot_verdicts
from tasksuite.options import Count, Natural

if TYPE_CHECKING:
    from matplotlib.figure import FigureBase

DATASET_NAME = "ml-latest-small"
URL = f"https://files.grouplens.org/datasets/movielens/{DATASET_NAME}.zip"
CHECKSUM = "sha256:696d65a3dfceac7c45750ad32df2c259311949efec81f0f144fdfb91ebc9e436"
MIN_RATINGS_PER_LABEL = 3  # in the support and in the queries. With fewer, a user's AUROC is mostly noise.
TARGET_SPACE = spaces.Verdict("disliked", "liked")


def _find_or_download_movielens() -> Path:
    directory = data.find_dataset_directory("movielens")
    if directory and (directory / DATASET_NAME).is_dir():
        return directory / DATASET_NAME
    return data.fetch_file("movielens", f"{DATASET_NAME}.zip", URL, CHECKSUM)


def _gather_features(features: Tensor, item_indices: Tensor, rating_indices: Tensor) -> Tensor:
    """Return the feature vector of the item that each of `rating_indices` rates."""
    return features[item_indices[rating_indices.cpu()]].to(rating_indices.device)


@lru_cache(maxsize=6)
def _build_pool(
    path: str, signature: str, split: str, user_ids: tuple[str, ...], like_threshold: float, fold: int
) -> ts.Pool:
    """Return a pool whose classes are users and whose items are indices of ratings.

    A support has only old ratings of training items, and the queries only recent ratings of the items of `split`.
    """
    ratings = load_ratings(path, signature)
    item_splits = np.array([reading.assign_split(f"item {item_id}", fold) for item_id in ratings.catalog.index_by_id])
    has_eligible_item = item_splits[ratings.item_indices] == np.where(ratings.is_recent, split, "train")
    has_eligible_user = np.isin(ratings.user_ids, user_ids)[ratings.user_indices]
    rows = np.flatnonzero(has_eligible_user & has_eligible_item)
    rating_counts = np.bincount(ratings.user_indices[rows], minlength=len(ratings.user_ids))
    user_indices = np.flatnonzero(rating_counts)
    return ts.Pool(
        torch.from_numpy(rows),
        torch.from_numpy(rating_counts[user_indices]),
        [f"user {ratings.user_ids[index]}" for index in user_indices],
        transform=partial(_gather_features, ratings.catalog.features, torch.from_numpy(ratings.item_indices)),
        tags={
            "yes": torch.from_numpy(ratings.values[rows] >= like_threshold),
            "asked": torch.from_numpy(ratings.is_recent[rows]),
        },
    )


@dataclass(frozen=True)
class ColdStart(ts.Pooled, reading.Splits):
    """Predicts which new items a new user will like, from the user's ratings. By default, on MovieLens.

    Users and items are both split. The support is from the earlier half of a user's ratings, and the queries from
    the later half (after Vartak et al. 2017).
    """

    shots: Natural = 50
    """The maximum number of liked items, and of disliked items, in the support. A user with fewer than three of either
    in the support or in the queries is excluded."""
    queries: Count = 20
    """The maximum number of liked items, and of disliked items, among the queries."""
    liked: Annotated[float, Field(allow_inf_nan=False)] = 4.0
    """The threshold: the lowest rating that counts as liked."""
    data: reading.Location | None = None
    """Your ratings: a directory or zip with `ratings.csv` and `movies.csv` or `items.csv`, in MovieLens's layout."""

    @property
    def spec(self) -> ts.Spec:
        return ts.Spec(spaces.values(FEATURE_COUNT), TARGET_SPACE)

    @property
    def dataset_id(self) -> object:
        """A value that identifies the data set: the path of the ratings, or None for MovieLens."""
        return self.data

    @cached_property
    def _path_and_signature(self) -> tuple[str, str]:
        """The path of the ratings (MovieLens by default), and a cache key that changes with its files."""
        path = _find_or_download_movielens() if self.data is None else self.data
        return str(path), reading.compute_path_signature(path)

    @property
    def _ratings(self) -> Ratings:
        return load_ratings(*self._path_and_signature)

    @property
    def checksum(self) -> str:
        """A checksum of the rated items and their features. The pool's checksum covers only rating indices."""
        feature_checksum = zlib.crc32(self._ratings.catalog.features.numpy().data)
        return str(zlib.crc32(self._ratings.item_indices.tobytes(), feature_checksum))

    @lru_cache(maxsize=32)  # noqa: B019 - Equal families share the result, so resizing one hashes no name again.
    def _select_users(self, split: str, path_and_signature: tuple[str, str]) -> tuple[str, ...]:
        return self.select_names(split, load_ratings(*path_and_signature).user_ids)

    def pool(self, split: str) -> ts.Pool:
        user_ids = self._select_users(split, self._path_and_signature)
        return _build_pool(*self._path_and_signature, split, user_ids, self.liked, self.fold)

    def dealing(self) -> samplers.Sampler:
        """Return the episode sampler, which draws one user's liked and disliked items."""
        return samplers.Verdicts(self.shots, self.queries, MIN_RATINGS_PER_LABEL)

    def validate_split(self, split: str) -> dict[str, int]:
        ts.Family.validate_split(self, split)
        pool = self.pool(split)
        if not self.dealing().get_eligible_mask(pool).any():
            example = f" ({pool.names[0]} has not)" if pool.names else ""
            raise ts.UsageError(
                f"No user of the {split} split has {MIN_RATINGS_PER_LABEL} liked and {MIN_RATINGS_PER_LABEL} disliked "
                f"items in both halves of their history{example}. Check family.liked, which counts {self.liked:g} or "
                "more as liked, or add ratings."
            )
        return super().validate_split(split)

    def notes(self, split: str) -> tuple[str, ...]:
        """Return a warning if some users liked all of their items, or none."""
        ratings = self._ratings
        liked_counts = np.bincount(ratings.user_indices, ratings.values >= self.liked)
        liked_fractions = liked_counts / np.bincount(ratings.user_indices)
        user_indices = np.flatnonzero((liked_fractions == 0) | (liked_fractions == 1))
        if len(user_indices) == 0:
            return ()
        example = ratings.user_ids[user_indices[0]]
        return (f"Left out {len(user_indices):,} users with one kind of rating, such as user {example}.",)

    def read(self, source: Any, answered: bool) -> ts.Given:
        """Read a support or queries: a table, or a directory or zip with both tables. Each user is a task.

        A row has an item's tags, or else its ID in the sibling table of items or in the family's own data.
        """
        path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
        catalog = None
        if path and (path.is_dir() or path.suffix.lower() == ".zip"):
            table, catalog = read_tables(path)
        else:
            table = reading.Table(source, ["rating"] if answered else [])
        x, names = self._read_items(table, catalog, find_sibling_item_table(path) if path else None)
        y = torch.from_numpy(table.numbers("rating") >= self.liked).long() if answered else None
        user_column = table.find_column(*USER_COLUMNS)
        users = [f"user {user_id}" for user_id in table.names(user_column)] if user_column else None
        if users and not answered:
            names = [f"{user}: {name}" for user, name in zip(users, names, strict=True)]
        return ts.Given(x, y, names, users)

    def _read_items(
        self, table: reading.Table, catalog: ItemCatalog | None, catalog_path: Path | None
    ) -> tuple[Tensor, list[str]]:
        """Return the features and the name of the item in each row."""
        can_look_up_ids = table.find_column(*ITEM_COLUMNS) and (catalog or catalog_path)
        # MovieLens's users write `tags` of their own, which do not describe the item as its genres do.
        if table.find_column("genres") or (table.find_column("tags") and not can_look_up_ids):
            name_column = table.find_column("title", *ITEM_COLUMNS)
            names = table.parse_texts(name_column) if name_column else list(map(table.place, range(len(table))))
            return compute_item_features(table), names
        table.resolve_column(*ITEM_COLUMNS)  # A missing column is reported before MovieLens is downloaded.
        if catalog is None:
            catalog = ItemCatalog.from_table(reading.Table(catalog_path)) if catalog_path else self._ratings.catalog
        item_indices = catalog.find_indices(table)
        return catalog.features[item_indices], [catalog.titles[index] for index in item_indices]

    def paint(self, figure: FigureBase, view: ts.Shown) -> bool:
        """List the titles that one user liked and disliked."""
        ratings = self._ratings
        pool = self.pool(view.split)
        support, query, _ = self.sample_indexed_episodes(view.split, [view.number])

        def get_titles(pool_indices: Tensor) -> list[str]:
            rating_indices = pool.items.index_select(0, pool_indices).numpy()
            return [ratings.catalog.titles[index] for index in ratings.item_indices[rating_indices]]

        user_name = pool.names[int(pool.get_class_indices(query.x)[0, 0])]
        plot_verdicts(figure, view, TARGET_SPACE, user_name, get_titles(support.x[0]), get_titles(query.x[0]))
        return True
