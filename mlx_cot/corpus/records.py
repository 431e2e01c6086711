"""Random access to a corpus's rows as they were read, with the fields that parsing discards.

Plain JSONL is read in place through an index of line offsets. Gzip and Parquet files allow no random access, so their
rows are copied to the cache on first use. Rows from an iterable are kept in a temporary file.
"""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import batched
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np

from mlx_cot.corpus.arrow import iter_parquet_rows, take_table_rows
from mlx_cot.corpus.jsonl import parse_line, read_jsonl, strip_line
from mlx_cot.corpus.sources import fingerprint_source
from mlx_cot.errors import DataError
from mlx_cot.storage.cache import DiskCacheEntries
from mlx_cot.storage.columns import Columns, ColumnWriter
from mlx_cot.storage.ragged import Ragged

type Record = bytes | dict[str, Any]  # a JSON line, or the fields

_SCAN_BYTES = 1 << 22
_COPY_ROWS = 64
_RAW_FIELDS_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])


class RecordSource(Protocol):
    """The rows of one file, table or iterable."""

    def read_records(self, lines: np.ndarray) -> Iterator[Record]:
        """Yield the row at each of the 1-based line or row numbers `lines`."""


class FileRecords:
    """The rows of the file at `path`, whose content had `fingerprint` when it was parsed."""

    def __init__(self, path: Path, fingerprint: str, cache_root: Path) -> None:
        self._path, self._suffix, self._fingerprint = path.absolute(), path.suffix.lower(), fingerprint
        self._entries = DiskCacheEntries(cache_root, os.path.realpath(path), fingerprint)
        self._entry: Columns | None = None

    def read_records(self, lines: np.ndarray) -> Iterator[Record]:
        if self._suffix not in (".gz", ".parquet"):
            return self._read_in_place(lines)
        entry = self._load_entry("records", self._write_copy)
        records, indices = entry.get_ragged("records"), np.searchsorted(entry["line"], lines).tolist()
        decode = msgspec.msgpack.decode if self._suffix == ".parquet" else bytes
        return (decode(records.item(index).data) for index in indices)

    def _read_in_place(self, lines: np.ndarray) -> Iterator[bytes]:
        offsets = self._load_entry("lines", self._write_offsets)["offsets"]
        self._validate_unchanged()
        with self._path.open("rb", buffering=0) as file:
            for start, stop in zip(offsets[lines - 1].tolist(), offsets[lines].tolist(), strict=True):
                yield strip_line(os.pread(file.fileno(), stop - start, start))

    def _load_entry(self, name: str, write: Callable[[ColumnWriter], None]) -> Columns:
        def write_and_validate(writer: ColumnWriter) -> None:
            write(writer)
            self._validate_unchanged()

        if self._entry is None:
            self._validate_unchanged()
            self._entry = self._entries.get_or_build(name, write_and_validate)
        return self._entry

    def _validate_unchanged(self) -> None:
        if fingerprint_source(self._path) != self._fingerprint:
            raise DataError("changed after the dataset was opened: open it again", file=str(self._path), kind="changed")

    def _write_offsets(self, writer: ColumnWriter) -> None:
        """Write the offset of each line's start, and then the file's size."""
        writer.append({"offsets": np.zeros(1, np.int64)})
        size = 0
        with self._path.open("rb", buffering=0) as file:
            while block := file.read(_SCAN_BYTES):
                writer.append({"offsets": np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + size + 1})
                size += len(block)
        writer.append({"offsets": np.array([size])})

    def _write_copy(self, writer: ColumnWriter) -> None:
        items: Iterator[tuple[int, bytes]]
        if self._suffix == ".parquet":
            items = enumerate((msgspec.msgpack.encode(row, enc_hook=str) for row in iter_parquet_rows(self._path)), 1)
        else:
            source_items = (item for chunk in read_jsonl(self._path) for item in chunk.items)
            items = ((line, strip_line(content)) for line, content in source_items if isinstance(content, bytes))
        for block in batched(items, _COPY_ROWS, strict=False):
            lines, records = zip(*block, strict=True)
            writer.append({"records": Ragged.from_bytes(records), "line": np.array(lines, np.int64)})


class TableRecords:
    """The rows of an Arrow table or a Hugging Face Dataset, which are immutable."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def read_records(self, lines: np.ndarray) -> Iterator[Record]:
        for start in range(0, len(lines), _COPY_ROWS):
            yield from take_table_rows(self._table, lines[start : start + _COPY_ROWS] - 1)


class PickledRecords:
    """The rows of an iterable, from `capture_records`. They are in a private temporary file, never in the cache."""

    def __init__(self, records: Ragged) -> None:
        self._records = records

    def read_records(self, lines: np.ndarray) -> Iterator[Record]:
        return (pickle.loads(self._records.item(line - 1).data) for line in lines.tolist())


def capture_records(records: Iterable[Any], writer: ColumnWriter) -> Iterator[Any]:
    """Yield `records`, and write each to the column "records" of `writer`, for `PickledRecords`."""
    pending = []
    for record in records:
        pending.append(_pickle_record(record))
        if len(pending) == _COPY_ROWS:
            writer.append({"records": Ragged.from_bytes(pending)})
            pending = []
        yield record
    writer.append({"records": Ragged.from_bytes(pending)})


def _pickle_record(record: Any) -> bytes:
    """Serialize `record`. A field that cannot be pickled is stored as its repr."""
    if not isinstance(record, Mapping):
        return pickle.dumps(strip_line(record) if isinstance(record, bytes) else None)
    try:
        return pickle.dumps(dict(record))
    except Exception:  # `__reduce__` may raise anything
        return pickle.dumps({name: value if _can_pickle(value) else repr(value) for name, value in record.items()})


def _can_pickle(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


def decode_record(record: Record, is_needed: Callable[[str], bool] | None = None) -> dict[str, Any]:
    """Return the fields of `record`. A field for which `is_needed` is false may be None, which saves decoding it."""
    if not isinstance(record, bytes):
        return record
    try:
        if is_needed is None:
            return msgspec.json.decode(record)
        fields = _RAW_FIELDS_DECODER.decode(record)
        return {name: msgspec.json.decode(raw) if is_needed(name) else None for name, raw in fields.items()}
    except ValueError:  # msgspec rejects NaN and unpaired surrogates
        return parse_line(record)
