"""The on-disk cache: one directory per source, holding entries derived from the source's current content.

A fingerprint detects a modified source without reading all of it. The user may delete the cache at any moment.
"""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from mlx_cot.runtime.files import open_atomic, run_in_directory
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.storage.columns import Columns, ColumnWriter

_SAMPLE_COUNT, _SAMPLE_SIZE = 16, 4096
_NANOSECONDS_PER_SECOND = 10**9

FORMAT_VERSION = 10  # increment it whenever an entry's columns or their meaning change

CacheDirectory = str | os.PathLike[str] | None
TOKENIZER_PREFIX = "tokenizer "  # marks a tokenizer's name or directory, as opposed to a list of files
TABLE_PREFIX = "table "  # marks an in-memory source, identified by its content

_MAX_OVERLAPPING_SOURCES = 2
_MAX_CACHED_TABLES, _TABLE_SECONDS = 16, 14 * 24 * 3600
_SUFFIX = ".mlx-cot"  # `clear` deletes only directories with this suffix, since the root may hold other files


def fingerprint_stat(status: os.stat_result) -> str:
    """Return the size, times and inode. `cp -p` and `rsync -t` can restore the mtime, but never the ctime."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def fingerprint_file(path: Path) -> str:
    """Return a digest of the file's status and, for file systems without a ctime, of samples of its bytes."""
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        _wait_for_clock_tick(status.st_ctime_ns)
        last_offset = max(0, status.st_size - _SAMPLE_SIZE)
        offsets = [*range(0, last_offset, max(_SAMPLE_SIZE, last_offset // _SAMPLE_COUNT)), last_offset]
        samples = b"".join(os.pread(file.fileno(), _SAMPLE_SIZE, offset) for offset in offsets)
    return compute_digest(fingerprint_stat(status), samples)


def _wait_for_clock_tick(ctime_ns: int) -> None:
    """A second write within one tick of the file system's clock would leave the same timestamps."""
    tick = 2 * _NANOSECONDS_PER_SECOND if ctime_ns % _NANOSECONDS_PER_SECOND == 0 else _NANOSECONDS_PER_SECOND // 80
    age = time.time_ns() - ctime_ns
    if 0 <= age < tick:
        time.sleep((tick - age) / _NANOSECONDS_PER_SECOND)


def get_cache_root(cache_dir: CacheDirectory) -> Path:
    """Return `cache_dir`, else $MLX_COT_CACHE, else the platform's user cache directory, as an absolute path."""
    root = cache_dir or os.environ.get("MLX_COT_CACHE")
    if not root:
        import platformdirs

        root = platformdirs.user_cache_dir("mlx_cot")
    return Path(root).expanduser().absolute()


class CacheEntries:
    """Named entries in temporary files, for a source that a later process cannot identify."""

    def __init__(self) -> None:
        self.written: dict[str, Columns] = {}

    def find(self, name: str) -> Columns | None:
        """Return the entry `name`, or None if it is absent or invalid."""
        return self.written.get(name)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock that serializes writers across processes."""
        yield

    @contextmanager
    def open_writer(self, name: str) -> Iterator[ColumnWriter]:
        """Write the entry `name` atomically, and add it to `written`. The caller holds the lock."""
        with tempfile.TemporaryFile() as file, closing(ColumnWriter(file, None)) as writer:
            yield writer
            writer.finish()
            self.written[name] = Columns(file)

    def get_or_build(self, name: str, build: Callable[[ColumnWriter], None]) -> Columns:
        """Return the entry `name`, calling `build` on a miss. One process builds while the others wait."""
        if columns := self.find(name):
            return columns
        with self.locked():
            if columns := self.find(name):
                return columns
            with self.open_writer(name) as writer:
                build(writer)
        return self.written[name]


class DiskCacheEntries(CacheEntries):
    """The persistent entries of `source`. Entries whose content `fingerprint` differs are deleted on a write."""

    def __init__(self, root: Path, source: str, fingerprint: str) -> None:
        super().__init__()
        self._directory = root / (compute_digest(source) + _SUFFIX)
        self._source, self._fingerprint = source, compute_digest(FORMAT_VERSION, fingerprint)

    def get_path(self, filename: str) -> Path:
        """Return the path of a file that is evicted together with these entries."""
        return self._directory / f"{self._fingerprint}-{filename}"

    def find(self, name: str) -> Columns | None:
        path = self.get_path(f"{name}.columns")
        with suppress(OSError), path.open("rb") as file:
            # The seal is the file's status when it was complete: any later write or copy invalidates it.
            if path.with_suffix(".seal").read_bytes() == fingerprint_stat(os.fstat(file.fileno())).encode():
                with suppress(ValueError):
                    return Columns(file)
        return None

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._annotate_write_errors(), run_in_directory(self._directory, lambda: _acquire_lock(self._directory)):
            run_in_directory(self._directory, self._initialize_directory)
            yield

    def mark_used(self) -> None:
        """Update the timestamp that least-recently-used eviction reads."""
        with suppress(OSError):  # it was deleted, or belongs to another user
            os.utime(self._directory)

    def _initialize_directory(self) -> None:
        for path in self._directory.iterdir():
            if path.name not in ("lock", "source") and not path.name.startswith(self._fingerprint):
                path.unlink(missing_ok=True)
        (self._directory / "source").write_bytes(os.fsencode(self._source))

    @contextmanager
    def open_writer(self, name: str) -> Iterator[ColumnWriter]:
        path = self.get_path(f"{name}.columns")
        with ExitStack() as stack:
            file = run_in_directory(
                self._directory, lambda: stack.enter_context(open_atomic(path, follow_symlinks=False))
            )
            with closing(ColumnWriter(file, self._directory)) as writer:
                yield writer
                writer.finish()
            backdated_time = time.time() - 4  # so that even a write within this clock tick invalidates the seal
            os.utime(file.fileno(), (backdated_time, backdated_time))
            self.written[name] = Columns(file)
            with suppress(FileNotFoundError):  # the cache was deleted concurrently; the memory map stays valid
                stack.close()
                path.with_suffix(".seal").write_bytes(fingerprint_stat(path.stat()).encode())

    @contextmanager
    def _annotate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno is None:
                raise
            hint = "free disk space, or choose another directory with cache_dir or MLX_COT_CACHE"
            reason = f"cannot write to the cache in {self._directory.parent} ({error.strerror}): {hint}"
            raise OSError(error.errno, reason) from error


def _acquire_lock(directory: Path, wait: bool = True) -> IO[bytes]:
    """Closing the file releases the lock, and so does the kernel if the process is killed."""
    file = open(directory / "lock", "ab")  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BaseException:
        file.close()
        raise
    return file


def _remove_directory(directory: Path, wait: bool) -> None:
    with suppress(FileNotFoundError), _acquire_lock(directory, wait):
        shutil.rmtree(directory)


def _list_directories(root: Path) -> Iterator[Path]:
    return root.glob("?" * len(compute_digest()) + _SUFFIX)


def _read_source(directory: Path) -> str:
    return os.fsdecode((directory / "source").read_bytes())


def _is_source_deleted(source: str) -> bool:
    if source.startswith(TOKENIZER_PREFIX):
        name = source.removeprefix(TOKENIZER_PREFIX)
        return os.path.isabs(name) and not os.path.isdir(name)  # else it is a hub name
    return not all(map(os.path.isfile, source.split("\n")))


def remove_stale(root: Path, in_use: Sequence[str]) -> None:
    """Evict the entries of deleted files, and the multi-file entries that the file list `in_use` supersedes.

    `in_use` supersedes each list that it contains, and all but the newest few that it overlaps. An in-memory table
    has no file to test, so tables are evicted by recency and age.
    """
    current, stale, overlapping, tables = set(in_use), [], [], []
    for directory in _list_directories(root):
        with suppress(OSError):  # another process is creating or removing it
            source = _read_source(directory)
            files = source.split("\n")
            if source == "\n".join(in_use):
                continue
            both_are_multi_file = len(files) > 1 and len(current) > 1
            if source.startswith(TABLE_PREFIX):
                tables.append((time.time() - directory.stat().st_mtime, directory))
            elif _is_source_deleted(source) or (both_are_multi_file and current > set(files)):
                stale.append(directory)
            elif both_are_multi_file and not current.isdisjoint(files):
                overlapping.append((directory.stat().st_mtime_ns, directory))
    stale += [directory for _, directory in sorted(overlapping, reverse=True)[_MAX_OVERLAPPING_SOURCES:]]
    for rank, (idle_seconds, directory) in enumerate(sorted(tables)):
        if rank >= _MAX_CACHED_TABLES or idle_seconds > _TABLE_SECONDS:
            stale.append(directory)
    for directory in stale:
        with suppress(OSError):  # it is being written, or belongs to another user
            _remove_directory(directory, wait=False)


class CachedSource(NamedTuple):
    """One source's cache directory, entry names and size in bytes."""

    source: str
    directory: Path
    entries: list[str]
    size: int

    def remove(self) -> None:
        """Delete the directory, after waiting for any writer."""
        _remove_directory(self.directory, wait=True)


def list_cached_sources(cache_dir: CacheDirectory = None) -> list[CachedSource]:
    """Return every source in the cache, sorted by name."""
    sources = []
    for directory in _list_directories(get_cache_root(cache_dir)):
        with suppress(FileNotFoundError):  # another process removed it
            files = list(directory.iterdir())
            kinds = sorted(path.name.split("-")[1] for path in files if path.suffix == ".columns")
            source = _read_source(directory) if directory / "source" in files else "unknown"
            sources.append(CachedSource(source, directory, kinds, sum(path.stat().st_size for path in files)))
    return sorted(sources)
