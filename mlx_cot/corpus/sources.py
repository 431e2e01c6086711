"""Resolve a `source` argument to an ordered list of files, unless it contains in-memory rows."""

import glob
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mlx_cot.corpus.schema import UNREADABLE
from mlx_cot.errors import DataError
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.storage.cache import fingerprint_file

type PathLike = str | os.PathLike[str]
type Source = PathLike | Iterable[PathLike] | Iterable[Mapping[str, Any]]

_SHARD_SUFFIX = re.compile(r"\.(jsonl|ndjson|jsonl\.gz|ndjson\.gz|parquet)$", re.IGNORECASE)


def get_source_paths(source: Any) -> list[str] | None:
    """Return the paths and glob patterns in `source`, or None if it contains rows."""
    items = source if isinstance(source, list) else [source]
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        return list(map(os.fspath, items))
    return None


def find_files(names: list[str]) -> list[Path]:
    """Expand `names` to files, in the order listed. A directory or a glob is sorted naturally (2 before 10)."""
    files = [file for name in names for file in _expand_path(os.path.expanduser(name))]
    seen: set[str] = set()
    for file in files:
        if (real_path := os.path.realpath(file)) in seen:
            raise DataError("is listed twice: list it once, or use mix() to increase its weight", file=str(file))
        seen.add(real_path)
    return files


def fingerprint_source(file: Path) -> str:
    """Return a digest that changes whenever the rows of `file` may have."""
    try:
        return compute_digest(file.suffix.lower(), fingerprint_file(file))
    except OSError as error:
        raise DataError(f"cannot be read: {error.strerror}", file=str(file), kind=UNREADABLE) from error


def _expand_path(name: str) -> list[Path]:
    path = Path(name)
    if os.path.isfile(name):
        return [path]
    if os.path.isdir(name):
        # Hidden files include the "._name.jsonl" that macOS leaves on other file systems.
        files = [file for file in path.iterdir() if _SHARD_SUFFIX.search(file.name) and not file.name.startswith(".")]
        if not files:
            hint = "for other names or subdirectories, pass a glob such as 'corpus/**/*.jsonl'"
            raise DataError(f"contains no .jsonl, .jsonl.gz or .parquet file: {hint}", file=name)
        return _sort_and_validate([file for file in files if not file.is_dir()])
    if os.path.exists(name):
        raise DataError("is a pipe or a device: save the rows to a file first", file=name)
    # The longest existing prefix is a literal path, even if it contains glob characters.
    base = next((parent for parent in path.parents if os.path.isdir(parent)), Path())
    matches = [base / match for match in glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)]
    if not (files := [match for match in matches if match.is_file()]):
        raise DataError("no such file or directory, and no file matches it as a glob", file=name)
    return _sort_and_validate(files)


def _sort_and_validate(files: list[Path]) -> list[Path]:
    """Sort `files` naturally, and reject files whose names differ only in the format suffix."""

    def get_natural_key(file: Path) -> tuple[list[Any], str]:
        parts = re.split(r"([0-9]+)", str(file))
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(file)

    files = sorted(files, key=get_natural_key)
    files_by_stem: dict[str, Path] = {}
    for file in files:
        if (duplicate := files_by_stem.setdefault(_SHARD_SUFFIX.sub("", str(file)), file)) != file:
            hint = "remove one, or list the files explicitly"
            raise DataError(
                f"appears to duplicate {duplicate.name}, so rows would be read twice: {hint}", file=str(file)
            )
    return files
