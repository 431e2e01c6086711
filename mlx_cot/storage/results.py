"""A persistent key-value cache of computed results, which lets `prepare` and `evaluate` resume after a kill."""

import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

import msgspec

from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.runtime.progress import track_progress
from mlx_cot.runtime.version import __version__
from mlx_cot.storage.cache import CacheDirectory, DiskCacheEntries, get_cache_root

MODEL_RESULT_VERSION = 4  # increment it when a cached model result changes within a release
_MIN_PAGE_BYTES = 512


class ResultCache:
    """MessagePack values in an SQLite table. A key must cover every input that its value depends on."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def __contains__(self, key: str) -> bool:
        return self._database.execute("SELECT 1 FROM work WHERE key = ?", [key]).fetchone() is not None

    def get[Result](self, key: str, result_type: type[Result]) -> Result:
        """Return the value of `key`, which must be present, decoded as `result_type`."""
        (value,) = self._database.execute("SELECT value FROM work WHERE key = ?", [key]).fetchone()
        return msgspec.msgpack.decode(value, type=result_type)

    def put(self, key: str, value: object) -> None:
        """Store `value` under `key`, and commit."""
        self._database.execute("INSERT OR REPLACE INTO work VALUES (?, ?)", [key, msgspec.msgpack.encode(value)])


class CorruptCacheError(OSError):
    """A result cache's file is not a valid SQLite database."""


@contextmanager
def open_result_cache(path: Path) -> Iterator[ResultCache]:
    """Open or create the cache at `path` under an exclusive lock. An empty cache is deleted on exit.

    Raises:
        OSError: Another process holds the lock, or the file is unusable.
    """
    try:
        with closing(sqlite3.connect(path.absolute(), timeout=0, isolation_level=None)) as database:
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE;"
                "CREATE TABLE IF NOT EXISTS work (key TEXT PRIMARY KEY, value BLOB); COMMIT"
            )
            try:
                yield ResultCache(database)
            finally:
                if not database.execute("SELECT 1 FROM work").fetchone():
                    path.unlink(missing_ok=True)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise OSError(f"another run is writing the same output: {path} is locked") from error
        if isinstance(error, sqlite3.OperationalError):
            raise OSError(f"cannot use {path}: {error}") from error
        raise CorruptCacheError(f"cannot use {path}: {error}; delete it to start again") from error


class ModelResultCache:
    """One model's `ResultCache` in the shared cache directory. It is evicted once `weights_file` is deleted.

    The database is locked only while it is read or written, so concurrent runs share it.

    Args:
        weights_file: The model's weights.
        fingerprint: A digest of the model, which is part of every key.
        cache_dir: The cache root, or None for the default.
    """

    def __init__(self, weights_file: Path, fingerprint: str, cache_dir: CacheDirectory) -> None:
        version = compute_digest(__version__, MODEL_RESULT_VERSION)
        self._entries = DiskCacheEntries(get_cache_root(cache_dir), os.path.abspath(weights_file), version)
        self._fingerprint = fingerprint

    def get_or_compute[Item, Result](
        self,
        items: Sequence[Item],
        *,
        key: Callable[[Item], str],
        compute: Callable[[list[Item]], Sequence[Result]],
        result_type: Any,
        batch_size: int,
        label: str,
    ) -> list[Result]:
        """Return one result per item, computing and storing those that are not cached.

        Args:
            items: The inputs. Items with equal keys are computed once.
            key: Maps an item to its cache key.
            compute: Maps a batch of up to `batch_size` items to their results.
            result_type: The type that msgspec decodes a cached result as.
            batch_size: The maximum number of items per `compute` call.
            label: The progress bar's label.
        """
        keys = [compute_digest(self._fingerprint, key(item)) for item in items]
        with self._open_cache() as cache:
            results = {item_key: cache.get(item_key, result_type) for item_key in keys if item_key in cache}
        missing = {item_key: item for item_key, item in zip(keys, items, strict=True) if item_key not in results}
        with track_progress(label, len(missing), " sentences", logs=True) as advance:
            for batch_keys in batched(missing, batch_size, strict=False):
                results.update(zip(batch_keys, compute([missing[item_key] for item_key in batch_keys]), strict=True))
                with self._open_cache() as cache:
                    for item_key in batch_keys:
                        cache.put(item_key, results[item_key])
                advance(len(batch_keys))
        return [results[item_key] for item_key in keys]

    @contextmanager
    def _open_cache(self) -> Iterator[ResultCache]:
        path = self._entries.get_path("model.result")
        with self._entries.locked(), ExitStack() as stack:
            if path.exists() and path.stat().st_size % _MIN_PAGE_BYTES:  # SQLite would read the missing bytes as zeros
                path.unlink()
            try:
                cache = stack.enter_context(open_result_cache(path))
            except CorruptCacheError:
                path.unlink()
                cache = stack.enter_context(open_result_cache(path))
            yield cache
