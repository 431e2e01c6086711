"""Open a corpus. Each file is parsed once and tokenized once per tokenizer, then memory-mapped from the cache."""

import json
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from mlx_cot.corpus.arrow import ArrowTable, get_table_rows, is_arrow_table
from mlx_cot.corpus.parser import TEXT_BLOCK_BYTES, Parser, write_tokens
from mlx_cot.corpus.reader import ParallelReader, ReadableSource
from mlx_cot.corpus.records import FileRecords, PickledRecords, Record, RecordSource, TableRecords, capture_records
from mlx_cot.corpus.schema import Schema, SourceItem
from mlx_cot.corpus.sources import Source, find_files, fingerprint_source, get_source_paths
from mlx_cot.errors import DataError
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.runtime.progress import track_progress
from mlx_cot.storage.cache import (
    TABLE_PREFIX,
    CacheDirectory,
    CacheEntries,
    DiskCacheEntries,
    get_cache_root,
    remove_stale,
)
from mlx_cot.storage.columns import Chunk, Columns, ColumnWriter
from mlx_cot.storage.ragged import Ragged
from mlx_cot.tokenization.tokenizer import TextEncoder

IN_MEMORY = "<rows>"


@dataclass(frozen=True)
class Corpus:
    """The successfully parsed rows of all files, in order. `derived` caches columns computed from them."""

    files: list[str]
    rows: Columns
    tokens: Ragged
    derived_entries: CacheEntries
    fingerprint: str  # of the schema, for naming derived entries
    record_sources: Sequence[RecordSource]  # for each of `files`

    def __len__(self) -> int:
        return len(self.rows["line"])

    @property
    def name(self) -> str:
        return self.files[0] + (f" and {len(self.files) - 1} more" if len(self.files) > 1 else "")

    def get_location(self, row: int) -> tuple[str, int]:
        """Return the file and the 1-based line of the row with index `row`."""
        return self._find_file("row_ends", row), int(self.rows["line"][row])

    def make_error(self, row: int, reason: str, **details: Any) -> DataError:
        """Return a `DataError` located at `row`. `details` are its `field`, `value` and `kind`."""
        error = DataError(reason, **details)
        error.file, error.line = self.get_location(row)
        return error

    def get_file_rows(self, row: int) -> slice:
        """Return the row range of the file that contains `row`."""
        ends = self.rows.meta.get("row_ends", [len(self)])
        file = bisect_right(ends, row)
        return slice(ends[file - 1] if file else 0, ends[file])

    def read_records(self, rows: np.ndarray) -> list[Record]:
        """Return the rows with the indices `rows` as they were read."""
        files = np.searchsorted(self.rows.meta.get("row_ends", []), rows, side="right")
        records: dict[int, Record] = {}
        for file in np.unique(files).tolist():
            (indices,) = (files == file).nonzero()
            file_records = self.record_sources[file].read_records(self.rows["line"][rows[indices]])
            records.update(zip(indices.tolist(), file_records, strict=True))
        return [records[index] for index in range(len(rows))]

    def iter_parse_errors(self) -> Iterator[DataError]:
        """Yield the error of each row that failed to parse."""
        problems = self.rows.get_ragged("problems")
        for index in range(len(problems.starts) - 1):
            yield DataError(**json.loads(problems.text(index)) | {"file": self._find_file("problem_ends", index)})

    def _find_file(self, ends_key: str, index: int) -> str:
        return self.files[bisect_right(self.rows.meta.get(ends_key, []), index)]


def open_corpus(
    source: Source | Corpus,
    schema: Schema,
    encoder: TextEncoder,
    *,
    extra_columns: Sequence[str],
    cache_dir: CacheDirectory,
    strict: bool,
) -> Corpus:
    """Load `source` from the cache, or parse and tokenize it.

    Args:
        source: Paths, a table or an iterable of row dicts. A `Corpus` is returned unchanged.
        schema: The row format.
        encoder: Tokenizes the texts.
        extra_columns: User-defined fields to store.
        cache_dir: Cache directory, or None for the default.
        strict: Raise at the first invalid row. Errors of rows that are already cached are left to the caller.
    """
    if isinstance(source, Corpus):
        return source
    loader = _CorpusLoader(schema, encoder, extra_columns, strict)
    if is_arrow_table(source):
        return loader.open_table(source, get_cache_root(cache_dir))
    source = get_table_rows(source)
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable | os.PathLike):
        raise TypeError(f"source must be a path, a list of paths or an iterable of dicts, got {type(source).__name__}")
    if not isinstance(source, str | os.PathLike):
        remaining: Iterator[Any] = iter(source)
        first = list(islice(remaining, 1))
        if not get_source_paths(first):
            return loader.open_records(chain(first, remaining))
        source = [*first, *remaining]
    names = get_source_paths(source)
    if not names:
        raise TypeError("source must contain either paths or rows, not both")
    return loader.open_files(find_files(names), get_cache_root(cache_dir))


class _ParsedColumns(NamedTuple):
    rows: Columns
    tokens: Columns


type _WriteColumns = Callable[[ColumnWriter, ColumnWriter], None]  # (row writer, token writer)


class _CorpusLoader:
    """Loads or builds the row and token cache entries of a source."""

    def __init__(self, schema: Schema, encoder: TextEncoder, extra_columns: Sequence[str], strict: bool) -> None:
        self._parser, self._encoder = Parser(schema, sorted(extra_columns), strict), encoder
        self._fields = [*schema.fields, *extra_columns]
        self._fingerprint = compute_digest(schema.fingerprint, sorted(extra_columns))
        self._rows_name = f"rows-{self._fingerprint}"
        self._tokens_name = f"tokens-{compute_digest(self._fingerprint, encoder.fingerprint)}"

    def open_records(self, records: Iterable[Any]) -> Corpus:
        entries = CacheEntries()
        with entries.open_writer("records") as writer:
            parsed = self._load_or_build(entries, partial(self._write_records, capture_records(records, writer)))
        record_source = PickledRecords(entries.written["records"].get_ragged("records"))
        return self._make_corpus([IN_MEMORY], parsed, entries, [record_source])

    def open_table(self, source: Any, cache_root: Path) -> Corpus:
        table = ArrowTable(source, self._fields)
        name = f"{TABLE_PREFIX}of {table.row_count:,} rows, {table.fingerprint}"
        entries = DiskCacheEntries(cache_root, name, table.fingerprint)
        readable = ReadableSource(IN_MEMORY, table.iter_chunks, table.size)
        with ParallelReader(self._parser, [readable]) as reader:
            if table.converts_values:
                parsed = self._load_or_build(entries, partial(self._write_records, table.iter_converted_rows()))
            else:
                parsed = self._load_or_build(entries, partial(self._write_chunks, reader.parse_source(readable)))
        entries.mark_used()
        if entries.written:
            remove_stale(cache_root, in_use=[name])
        return self._make_corpus([IN_MEMORY], parsed, entries, [TableRecords(source)])

    def open_files(self, files: list[Path], cache_root: Path) -> Corpus:
        fingerprints = [fingerprint_source(file) for file in files]
        paths = [os.path.realpath(file) for file in files]
        if len(files) == 1:
            entries = DiskCacheEntries(cache_root, paths[0], fingerprints[0])
            with ParallelReader(self._parser, [ReadableSource.from_file(files[0], self._fields)]) as reader:
                parsed = self._load_or_build(entries, partial(self._write_file, reader, files[0], fingerprints[0]))
        else:
            entries = DiskCacheEntries(cache_root, "\n".join(paths), compute_digest(fingerprints))
            join_shards = partial(self._join_shards, files, fingerprints, cache_root)
            parsed = self._load_or_build(entries, join_shards, write_tokens_only=partial(join_shards, None))
        if entries.written:
            remove_stale(cache_root, in_use=paths)
        record_sources = [FileRecords(*pair, cache_root) for pair in zip(files, fingerprints, strict=True)]
        return self._make_corpus([str(file) for file in files], parsed, entries, record_sources)

    def _make_corpus(
        self, names: list[str], parsed: _ParsedColumns, entries: CacheEntries, record_sources: Sequence[RecordSource]
    ) -> Corpus:
        tokens = parsed.tokens.get_ragged("tokens")
        return Corpus(names, parsed.rows, tokens, entries, self._fingerprint, record_sources)

    def _load_or_build(
        self,
        entries: CacheEntries,
        write_both: _WriteColumns,
        write_tokens_only: Callable[[ColumnWriter], None] | None = None,
    ) -> _ParsedColumns:
        """Return the cached columns, building what is missing. By default, tokens are rebuilt from cached texts."""
        rows, tokens = entries.find(self._rows_name), entries.find(self._tokens_name)
        if rows and tokens:
            return _ParsedColumns(rows, tokens)
        with entries.locked():
            # Another process may have built the entries before the lock was acquired.
            rows, tokens = entries.find(self._rows_name), entries.find(self._tokens_name)
            if rows and tokens:
                return _ParsedColumns(rows, tokens)
            if rows:
                with entries.open_writer(self._tokens_name) as token_writer:
                    write = write_tokens_only or partial(self._tokenize_texts, rows.get_ragged("texts"))
                    write(token_writer)
            else:
                with (
                    entries.open_writer(self._rows_name) as row_writer,
                    entries.open_writer(self._tokens_name) as token_writer,
                ):
                    write_both(row_writer, token_writer)
                rows = entries.written[self._rows_name]
        return _ParsedColumns(rows, entries.written[self._tokens_name])

    def _write_records(self, records: Iterable[Any], rows: ColumnWriter, tokens: ColumnWriter) -> None:
        def iter_chunks() -> Iterator[Chunk]:
            items = (SourceItem(row_number, record) for row_number, record in enumerate(records, 1))
            with track_progress("reading", None, " rows") as advance:
                for chunk in self._parser.parse_items(items, IN_MEMORY):
                    advance(len(chunk["line"]))
                    yield chunk

        self._write_chunks(iter_chunks(), rows, tokens)

    def _write_file(
        self, reader: ParallelReader, file: Path, fingerprint: str, rows: ColumnWriter, tokens: ColumnWriter
    ) -> None:
        self._write_chunks(reader.parse_source(ReadableSource.from_file(file, self._fields)), rows, tokens)
        if fingerprint_source(file) != fingerprint:
            raise DataError("changed while it was being read: retry after the write completes", file=str(file))

    def _write_chunks(self, chunks: Iterable[Chunk], rows: ColumnWriter, tokens: ColumnWriter) -> None:
        def write_rows_and_yield_texts() -> Iterator[Ragged]:
            for chunk in chunks:
                rows.append(chunk)
                yield cast(Ragged, chunk["texts"])

        write_tokens(tokens, self._encoder, write_rows_and_yield_texts())

    def _tokenize_texts(self, texts: Ragged, tokens: ColumnWriter) -> None:
        def iter_blocks() -> Iterator[Ragged]:
            with track_progress("tokenizing", len(texts.values), "B") as advance:
                for start, stop in texts.split_into_blocks(TEXT_BLOCK_BYTES):
                    yield texts.slice_items(start, stop)
                    advance(int(texts.starts[stop] - texts.starts[start]))

        write_tokens(tokens, self._encoder, iter_blocks())

    def _join_shards(
        self,
        files: list[Path],
        fingerprints: list[str],
        cache_root: Path,
        rows: ColumnWriter | None,
        tokens: ColumnWriter,
    ) -> None:
        """Concatenate the shards' entries into one pair, so that a batch is gathered from single arrays."""

        def get_entries(file: Path, fingerprint: str) -> DiskCacheEntries:
            return DiskCacheEntries(cache_root, os.path.realpath(file), fingerprint)

        shards = list(zip(files, fingerprints, strict=True))
        uncached_files = [
            file for file, fingerprint in shards if not get_entries(file, fingerprint).find(self._rows_name)
        ]
        reader = ParallelReader(self._parser, [ReadableSource.from_file(file, self._fields) for file in uncached_files])
        row_counts, problem_counts = [], []
        with reader, track_progress("shards", len(files), " files") as advance:
            for file, fingerprint in shards:
                shard = self._load_or_build(
                    get_entries(file, fingerprint), partial(self._write_file, reader, file, fingerprint)
                )
                tokens.append(shard.tokens.to_chunk())
                if rows:
                    rows.append(shard.rows.to_chunk())
                row_counts.append(len(shard.rows["line"]))
                problem_counts.append(len(shard.rows.get_ragged("problems").sizes))
                advance(1)
        if rows:
            rows.meta = {"row_ends": list(accumulate(row_counts)), "problem_ends": list(accumulate(problem_counts))}
