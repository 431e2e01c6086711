"""Parse sources in order, in worker processes if they are large. Results do not depend on the worker count."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Self

from mlx_cot.corpus.arrow import read_parquet
from mlx_cot.corpus.jsonl import read_jsonl
from mlx_cot.corpus.parser import Parser, is_transient_error
from mlx_cot.corpus.schema import SourceChunk, SourceItem
from mlx_cot.errors import DataError
from mlx_cot.runtime.progress import track_progress
from mlx_cot.runtime.workers import get_max_workers, map_in_processes
from mlx_cot.storage.columns import Chunk

_BYTES_PER_WORKER = 20 << 20  # parsing this much JSONL takes about as long as starting a worker
_MIN_COMPRESSION_RATIO = 3  # of gzip and Parquet, relative to JSONL


class ReadableSource(NamedTuple):
    """A file or table that can be read in chunks."""

    name: str
    iter_chunks: Callable[[], Iterator[SourceChunk]]
    size: int  # in bytes, as counted by SourceChunk.bytes_read
    compression_ratio: int = 1

    @classmethod
    def from_file(cls, path: Path, fields: Collection[str]) -> ReadableSource:
        compression_ratio = _MIN_COMPRESSION_RATIO if path.suffix.lower() in (".gz", ".parquet") else 1
        return cls(str(path), partial(read_file, path, fields), path.stat().st_size, compression_ratio)


def read_file(path: Path, fields: Collection[str]) -> Iterator[SourceChunk]:
    """Yield the chunks of a JSONL or Parquet file, selected by its suffix. Parquet decodes only `fields`."""
    return read_parquet(path, fields) if path.suffix.lower() == ".parquet" else read_jsonl(path)


class _ParseTask(NamedTuple):
    name: str
    chunk: SourceChunk


class ParallelReader:
    """Prefetches and parses `sources`, starting at the first `parse_source` call.

    Sources must be requested in order, but any of them may be skipped.
    """

    def __init__(self, parser: Parser, sources: Sequence[ReadableSource]) -> None:
        self._parser, self._source_names = parser, {source.name for source in sources}
        total_bytes = sum(source.size * source.compression_ratio for source in sources)
        tasks = (_ParseTask(source.name, chunk) for source in sources for chunk in _iter_chunks_with_errors(source))
        self._results = map_in_processes(
            partial(_run_parse_task, parser), tasks, min(get_max_workers(), total_bytes // _BYTES_PER_WORKER)
        )
        self._results_by_source = groupby(self._results, lambda result: result[0].name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._results.close()

    def parse_source(self, source: ReadableSource) -> Iterator[Chunk]:
        """Yield the parsed columns of `source`, chunk by chunk."""
        if source.name not in self._source_names:  # its cache entry was deleted after the lookup
            with ParallelReader(self._parser, [source]) as reader:
                yield from reader.parse_source(source)
            return
        bytes_read = 0
        with track_progress("reading", source.size, "B") as advance:
            for task, get_result in next(results for name, results in self._results_by_source if name == source.name):
                yield from get_result()
                advance(task.chunk.bytes_read - bytes_read)
                bytes_read = task.chunk.bytes_read


def _run_parse_task(parser: Parser, task: _ParseTask) -> list[Chunk]:
    return list(parser.parse_items(task.chunk.items, task.name))


def _iter_chunks_with_errors(source: ReadableSource) -> Iterator[SourceChunk]:
    """Yield at least one chunk. A read error becomes the last item, so it is reported after earlier invalid rows."""
    is_empty = True
    try:
        for chunk in source.iter_chunks():
            is_empty = False
            yield chunk
    except DataError as error:
        if is_transient_error(error):
            error.file = source.name
            raise
        yield SourceChunk([SourceItem(error.line or 0, error)], source.size)
    else:
        if is_empty:
            yield SourceChunk([], source.size)
