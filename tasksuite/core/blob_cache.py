"""An on-disk cache that grows one entry at a time, for decoded images and pretrained features."""

import shutil
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from tasksuite.core.cache import get_versioned_cache_path, remove_other_versions

MIN_FREE_BYTES = 2**31  # The cache stops growing when the disk has less free space.
_MAX_QUERY_KEYS = 500  # SQLite limits the number of parameters in a statement.
_LOCK_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class BlobCache:
    """A SQLite table of bytes by key, which processes can share.

    If it is full, corrupt or read-only, values are computed again. Each version of the library has its own entries,
    because the code that computes them may differ.
    """

    name: str

    def fetch(self, keys: Sequence[bytes], compute: Callable[[list[int]], Iterable[bytes]]) -> list[bytes]:
        """Return the value of each key, computing and storing those that are missing.

        Args:
            keys: The keys, which may repeat.
            compute: Receives one index into `keys` for each distinct missing key, and yields their values.
        """
        path = get_versioned_cache_path(self.name, ".sqlite")
        if not path.exists():
            remove_other_versions(self.name, ".sqlite")
        key_indices = {key: index for index, key in enumerate(keys)}
        values = _read_entries(path, key_indices)
        missing_keys = [key for key in key_indices if key not in values]
        if missing_keys:
            computed_values = compute([key_indices[key] for key in missing_keys])
            new_entries = dict(zip(missing_keys, computed_values, strict=True))
            _write_entries(path, new_entries)
            values |= new_entries
        return [values[key] for key in keys]


def _read_entries(path: Path, keys: Iterable[bytes]) -> dict[bytes, bytes]:
    entries: dict[bytes, bytes] = {}
    with suppress(sqlite3.Error), closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)) as database:
        for key_batch in batched(keys, _MAX_QUERY_KEYS, strict=False):
            placeholders = ",".join("?" for _ in key_batch)
            entries.update(database.execute(f"SELECT * FROM entries WHERE key IN ({placeholders})", key_batch))
    return entries


def _write_entries(path: Path, entries: dict[bytes, bytes]) -> None:
    if shutil.disk_usage(path.parent).free < MIN_FREE_BYTES:
        return
    try:
        with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB)")
            database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", entries.items())
    except sqlite3.OperationalError:  # It is locked, full or read-only.
        pass
    except sqlite3.DatabaseError:  # It is corrupt, so the next call creates a new one.
        with suppress(OSError):
            path.unlink()
