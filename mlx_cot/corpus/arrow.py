"""Readers for Parquet files, Arrow tables, Hugging Face Datasets and DataFrames.

Arrow data is converted column by column, and codes stay NumPy views of the Arrow buffers. In-memory Arrow tables are
fingerprinted by content, so they are cached like files.
"""

import io
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from mlx_cot.corpus.schema import MAX_FRAMES, MAX_LEVELS, UNREADABLE, SourceChunk, SourceItem
from mlx_cot.errors import DataError, import_extra
from mlx_cot.runtime.hashing import compute_digest

_MAX_BATCH_VALUES = 1 << 19  # per Parquet batch
_BATCH_ROWS = 256  # per batch of an in-memory table
_ALL_COLUMNS_BATCH_ROWS = 64  # a column may hold audio files
_GATHER_COST = 10  # cost of reading a row by index, relative to a sequential read


def read_parquet(path: Path, fields: Collection[str]) -> Iterator[SourceChunk]:
    """Yield the rows of the Parquet file at `path` in chunks, decoding only the columns in `fields`."""
    pyarrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    row_number = 0
    try:
        with path.open("rb") as raw, parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as file:
            names, total_rows, size = file.schema_arrow.names, file.metadata.num_rows, path.stat().st_size
            ignored_columns = [name for name in names if name not in fields]
            selected_columns = [name for name in names if name in fields]
            for batch in file.iter_batches(
                _compute_batch_size(file.metadata, selected_columns), columns=selected_columns, use_threads=False
            ):
                rows = ArrowRows(batch, row_number + 1, ignored_columns)
                row_number += batch.num_rows
                yield SourceChunk(rows, size * row_number // total_rows)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = f"cannot be read as Parquet ({error}): copy or download it again"
        raise DataError(reason, line=row_number + 1 if row_number else None, kind=UNREADABLE) from error


def iter_parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows of the Parquet file at `path` with all their columns, as Python values."""
    parquet = import_extra("pyarrow.parquet", "parquet")
    with path.open("rb") as raw, parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as file:
        for batch in file.iter_batches(_ALL_COLUMNS_BATCH_ROWS, use_threads=False):
            yield from batch.to_pylist()


def take_table_rows(source: Any, indices: np.ndarray) -> list[dict[str, Any]]:
    """Return the rows at `indices` of a source that `is_arrow_table` accepts, as Python values."""
    if _has_exact_type(source, "pyarrow", "Table"):  # `take` would concatenate the table's chunks
        return [source.slice(index, 1).to_pylist()[0] for index in indices.tolist()]
    return source.select(indices).to_list()  # which decodes no audio or image


def _compute_batch_size(metadata: Any, selected_columns: list[str]) -> int:
    """Return a row count that bounds batch memory. Reject oversized rows from the footer, before decompression."""
    max_row_values = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        columns = map(group.column, range(group.num_columns))
        values = sum(column.num_values for column in columns if column.path_in_schema.split(".")[0] in selected_columns)
        max_row_values = max(max_row_values, values // max(1, group.num_rows))
    if max_row_values > MAX_FRAMES * MAX_LEVELS:
        reason = (
            f"has rows of {max_row_values:,} values, over the limit of {MAX_FRAMES:,} frames of {MAX_LEVELS} levels"
        )
        raise DataError(reason, kind=UNREADABLE)
    return min(1024, max(1, _MAX_BATCH_VALUES // max_row_values))


def get_table_rows(source: Any) -> Any:
    """Return an iterable of row dicts for a pandas or Polars DataFrame or an Arrow table, else `source` itself."""
    if hasattr(source, "itertuples"):
        cells = source.astype(object).where(source.notna(), None)
        return (dict(zip(source.columns, row, strict=True)) for row in cells.itertuples(index=False, name=None))
    if hasattr(source, "iter_rows"):
        return source.iter_rows(named=True)
    if hasattr(source, "to_batches"):
        return (row for batch in source.to_batches(max_chunksize=_BATCH_ROWS) for row in batch.to_pylist())
    return source


def is_arrow_table(source: Any) -> bool:
    """Return whether `source` is an Arrow table, or a Hugging Face Dataset without a custom transform."""
    if _has_exact_type(source, "datasets", "Dataset"):
        return source.format["type"] != "custom"
    return _has_exact_type(source, "pyarrow", "Table")


def _has_exact_type(source: Any, module: str, name: str) -> bool:
    """Test the type without importing `module`. Subclasses are excluded, because they may override row access."""
    return type(source) is getattr(sys.modules.get(module), name, None)


class ArrowTable:
    """A view of the `fields` columns of a source that `is_arrow_table` accepts. Other columns are never decoded."""

    def __init__(self, source: Any, fields: Collection[str]) -> None:
        self._source = source
        self._format: dict[str, Any] | None = getattr(source, "format", None)
        names = source.column_names
        if self._format and not self._format["output_all_columns"]:
            names = [name for name in names if name in self._format["columns"]]
        self._selected_columns = [name for name in names if name in fields]
        self._ignored_columns = [name for name in names if name not in fields]
        self.row_count: int = source.num_rows
        # Dataset._fingerprint hashes the transforms, not their output, so it can be equal for different rows.
        hasher = _HashingSink()
        for batch in self._iter_fingerprint_batches():
            serialize_batch(batch, hasher)
        self.size = hasher.size
        self.fingerprint = compute_digest(hasher.state.digest(), self._ignored_columns, repr(self._format))

    @property
    def converts_values(self) -> bool:
        """Whether the Dataset converts values on access, through a format ("numpy") or a feature (Json)."""
        if self._format is None or self._format["type"] == "arrow":
            return False
        schema = self._source.features.arrow_schema
        return bool(self._format["type"]) or any(
            "extension<" in str(schema.field(name).type) for name in self._selected_columns
        )

    def iter_converted_rows(self) -> Iterator[dict[str, Any]]:
        """Yield rows through the Dataset's own conversion. Required if `converts_values` is true."""
        ignored_columns = dict.fromkeys(self._ignored_columns)
        for row in self._source.select_columns(self._selected_columns):
            yield row | ignored_columns

    def iter_chunks(self) -> Iterator[SourceChunk]:
        """Yield the stored rows in chunks, without conversion."""
        row_count = 0
        for batch in self._iter_batches():
            rows = ArrowRows(batch, row_count + 1, self._ignored_columns)
            row_count += batch.num_rows
            yield SourceChunk(rows, self.size * row_count // self.row_count)

    def _iter_fingerprint_batches(self) -> Iterator[Any]:
        """Yield batches that determine the rows. A shuffled or filtered Dataset is a full table plus an index."""
        index = getattr(self._source, "_indices", None)
        if index is None or self.row_count * _GATHER_COST < self._source.data.num_rows:
            yield from self._iter_batches()
        else:
            yield from self._split_table(self._source.data.table)
            yield from index.table.to_batches()

    def _split_table(self, table: Any) -> list[Any]:
        return table.select(self._selected_columns).to_batches(max_chunksize=_BATCH_ROWS)

    def _iter_batches(self) -> Iterator[Any]:
        if self._format is None:
            yield from self._split_table(self._source)
            return
        for table in self._source.with_format("arrow").iter(_BATCH_ROWS):
            yield from table.select(self._selected_columns).combine_chunks().to_batches()


class _HashingSink(io.RawIOBase):
    """A writable file that keeps only the hash and the size of its input."""

    def __init__(self) -> None:
        self.state, self.size = xxhash.xxh3_128(), 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.state.update(data)
        self.size += len(data)
        return len(data)


@dataclass(frozen=True)
class ArrowRows:
    """A record batch that is converted to records lazily, so that a worker process can do the conversion."""

    batch: Any
    first_row_number: int
    ignored_columns: Sequence[str]  # listed in error messages, but never decoded

    def __iter__(self) -> Iterator[SourceItem]:
        pyarrow, batch = import_extra("pyarrow", "parquet"), self.batch
        try:
            records = _convert_to_records(pyarrow, batch.schema.names, batch.columns) or [{}] * batch.num_rows
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            reason = f"is corrupt ({error}): copy or download it again"
            raise DataError(reason, line=self.first_row_number, kind=UNREADABLE) from error
        ignored_columns = dict.fromkeys(self.ignored_columns)
        for row_number, record in enumerate(records, self.first_row_number):
            yield SourceItem(row_number, record | ignored_columns)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle would copy the whole table that the batch is a slice of.
        pyarrow = import_extra("pyarrow", "parquet")
        sink = pyarrow.BufferOutputStream()
        serialize_batch(self.batch, sink)
        return _deserialize_rows, (sink.getvalue(), self.first_row_number, self.ignored_columns)


def serialize_batch(batch: Any, sink: Any) -> None:
    """Write `batch` to the file-like `sink` in the Arrow IPC stream format."""
    with import_extra("pyarrow", "parquet").ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)


def _deserialize_rows(buffer: Any, first_row_number: int, ignored_columns: Sequence[str]) -> ArrowRows:
    batch = import_extra("pyarrow", "parquet").ipc.open_stream(buffer).read_next_batch()
    return ArrowRows(batch, first_row_number, ignored_columns)


def _convert_to_records(pyarrow: Any, names: list[str], arrays: list[Any]) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = [{} for _ in range(len(arrays[0]) if arrays else 0)]
    for name, array in zip(names, arrays, strict=True):
        values = _convert_column(pyarrow, array)
        for record, value in zip(records, values.tolist() if isinstance(values, np.ndarray) else values, strict=True):
            record[name] = value
    return records


def _convert_column(pyarrow: Any, array: Any) -> Any:
    """Return the values of `array`, indexable by row. Integer lists, nested or not, become NumPy arrays."""
    data_type = array.type
    if pyarrow.types.is_struct(data_type) and data_type.num_fields:
        values: list[Any] = _convert_to_records(pyarrow, [field.name for field in data_type], array.flatten())
    elif pyarrow.types.is_list(data_type) or pyarrow.types.is_large_list(data_type):
        offsets = np.from_dlpack(array.offsets)  # to_numpy would import pandas
        items = _convert_column(pyarrow, array.values.slice(offsets[0], offsets[-1] - offsets[0]))
        bounds = (offsets - offsets[0]).tolist()
        values = [items[start:stop] for start, stop in pairwise(bounds)]
    elif pyarrow.types.is_integer(data_type) and not array.null_count:
        return np.from_dlpack(array)
    else:
        return array.to_pylist()
    if array.null_count:
        return [value if valid else None for value, valid in zip(values, array.is_valid().to_pylist(), strict=True)]
    return values
