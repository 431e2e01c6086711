"""The files of one `prepare` run: its outputs, the review file and the result cache."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mlx_cot.runtime.files import write_files_atomic
from mlx_cot.storage.results import ResultCache, open_result_cache


class Workspace:
    """The paths derived from `out`. For rows.jsonl: rows.bins.json, rows.review.csv and rows.prepare-work."""

    def __init__(self, out: Path, overwrite: bool) -> None:
        if out.suffix.lower() != ".jsonl":
            raise ValueError(f"the output's name must end in .jsonl, got {str(out)!r}")
        self.rows = out
        self.bins = out.with_suffix(".bins.json")
        self.review = out.with_suffix(".review.csv")
        self.cache_path = out.with_suffix(".prepare-work")
        self._overwrite = overwrite
        for path in (self.rows, self.bins):
            if path.is_dir():
                raise IsADirectoryError(f"{path} is a directory: choose another --out")
            if os.path.lexists(path) and not overwrite:
                hint = ", which processes only new or modified recordings" if self.cache_path.exists() else ""
                raise FileExistsError(f"{path} exists: choose another --out, or pass --overwrite{hint}")

    @contextmanager
    def open_cache(self) -> Iterator[ResultCache]:
        """Open the result cache, locking out other runs with the same output."""
        self.cache_path.parent.mkdir(parents=True, exist_ok=True)
        with open_result_cache(self.cache_path) as cache:
            yield cache

    def publish(self, rows: Iterable[bytes], bins: bytes) -> None:
        """Write both outputs atomically."""
        try:
            write_files_atomic({self.rows: rows, self.bins: [bins]}, overwrite=self._overwrite)
        except FileExistsError as error:
            hint = "move it or pass --overwrite, and run again; the extracted features are cached"
            raise FileExistsError(f"{error.filename} appeared during the run: {hint}") from None
