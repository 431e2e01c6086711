"""A columnar file of named arrays, written in chunks and read through a single memory map.

The arrays come first, then a JSON table of contents, then that table's size in 8 bytes.
"""

import io
import json
import mmap
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from mlx_cot.runtime.files import run_in_directory
from mlx_cot.storage.ragged import Ragged

type Chunk = Mapping[str, np.ndarray | Ragged]

_ALIGNMENT = 64
_SPOOL_BYTES = 1 << 18  # a larger column is buffered in a temporary file
_STARTS_SUFFIX = ".starts"


class Columns:
    """The arrays of a finished file. They stay valid after the file is closed, replaced or deleted."""

    def __init__(self, file: IO[bytes]) -> None:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)  # macOS allows 256 open files
        size = int.from_bytes(memory[-8:], "little")
        contents = json.loads(memory[-8 - size : -8])
        self.meta: dict[str, Any] = contents["meta"]
        self._arrays = {
            name: np.frombuffer(memory, dtype, count, offset)
            for name, (dtype, count, offset) in contents["arrays"].items()
        }

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def get_ragged(self, name: str) -> Ragged:
        """Return the variable-length column `name`."""
        return Ragged(self._arrays[name], self._arrays[name + _STARTS_SUFFIX])

    def to_chunk(self) -> Chunk:
        """Return all columns in the form that `ColumnWriter.append` takes."""
        names = [name for name in self._arrays if not name.endswith(_STARTS_SUFFIX)]
        return {name: self.get_ragged(name) if name + _STARTS_SUFFIX in self._arrays else self[name] for name in names}


class ColumnWriter:
    """Appends chunks of flat arrays. Put the largest column first: it alone is written once, not twice."""

    def __init__(self, file: IO[bytes], temporary_directory: Path | None) -> None:
        self.meta: dict[str, Any] = {}
        self._file, self._temporary_directory = file, temporary_directory
        self._spools: dict[str, IO[bytes]] = {}
        self._dtypes: dict[str, str] = {}
        self._counts: dict[str, int] = {}

    def append(self, chunk: Chunk) -> None:
        """Append each array to its column. A column keeps the dtype of its first chunk."""
        for name, column in chunk.items():
            if isinstance(column, Ragged):
                starts = column.starts[1:] + self._counts[name] if name in self._counts else column.starts
                self._write_values(name, column.values)
                self._write_values(name + _STARTS_SUFFIX, starts)
            else:
                self._write_values(name, column)

    def _write_values(self, name: str, values: np.ndarray) -> None:
        if name not in self._spools:
            self._spools[name] = io.BytesIO() if self._spools else self._file
            self._dtypes[name], self._counts[name] = values.dtype.str, 0
        spool = self._spools[name]
        spool.write(np.ascontiguousarray(values, self._dtypes[name]).ravel().data)
        self._counts[name] += values.size
        if isinstance(spool, io.BytesIO) and spool.tell() > _SPOOL_BYTES:
            self._spools[name] = self._open_temporary_file()
            self._spools[name].write(spool.getvalue())

    def _open_temporary_file(self) -> IO[bytes]:
        if self._temporary_directory is None:
            return tempfile.TemporaryFile()
        return run_in_directory(
            self._temporary_directory, lambda: tempfile.TemporaryFile(dir=self._temporary_directory)
        )

    def finish(self) -> None:
        """Write the buffered columns and the table of contents."""
        arrays = {}
        for name, spool in self._spools.items():
            offset = 0
            if spool is not self._file:
                self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
                offset = self._file.tell()
                spool.seek(0)
                shutil.copyfileobj(spool, self._file)
            arrays[name] = (self._dtypes[name], self._counts[name], offset)
        contents = json.dumps({"meta": self.meta, "arrays": arrays}).encode()
        self._file.write(contents + len(contents).to_bytes(8, "little"))
        self._file.flush()

    def close(self) -> None:
        """Release the buffers. The output file stays open."""
        for spool in self._spools.values():
            if spool is not self._file:
                spool.close()
