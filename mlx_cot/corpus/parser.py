"""Parse source items to chunks of columns, and tokenize their texts.

A JSON line first takes the fast path, on which msgspec decodes it directly into the fields of the schema. Anything
that msgspec rejects, and any row that is not a JSON line, takes the slow path through `Schema.parse_record`.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest, xxh32_intdigest

from mlx_cot.corpus.extra_columns import ExtraValue, make_extra_columns, read_extra
from mlx_cot.corpus.jsonl import parse_line
from mlx_cot.corpus.schema import (
    Schema,
    SourceItem,
    find_near_misses,
    merge_published_meta,
    to_json_value,
    validate_container_count,
)
from mlx_cot.errors import DataError, format_value
from mlx_cot.storage.columns import Chunk, ColumnWriter
from mlx_cot.storage.ragged import Ragged
from mlx_cot.tokenization.tokenizer import TextEncoder

_MAX_KNOWN_KEYS = 200  # bounds the number of fields of the fast decoder
_CHUNK_ROWS, _CHUNK_BYTES = 512, 2 << 20
TEXT_BLOCK_BYTES = 1 << 18


class Parser(NamedTuple):
    """Picklable parsing options. An invalid row raises if `strict`, else it is recorded in the `problems` column."""

    schema: Schema
    extra_columns: Sequence[str]
    strict: bool

    def parse_items(self, items: Iterable[SourceItem], file: str) -> Iterator[Chunk]:
        """Yield at least one chunk of columns for `items`. `file` names their source in errors."""
        row_parser = RowParser(self.schema, self.extra_columns)
        rows: list[ParsedRow] = []
        lines: list[int] = []
        problems: list[bytes] = []
        byte_count = 0

        def record_error(error: DataError) -> None:
            if self.strict or is_transient_error(error):
                error.file = file
                raise error
            problems.append(json.dumps(error.to_dict()).encode())

        try:
            for line, content in items:
                try:
                    parsed = row_parser.parse_row(content)
                    rows.append(parsed)
                    lines.append(line)
                    byte_count += len(parsed.row.codes) + sum(map(len, parsed.row.texts))
                except DataError as error:
                    error.line = line or None
                    record_error(error)
                if len(rows) + len(problems) >= _CHUNK_ROWS or byte_count >= _CHUNK_BYTES:
                    yield _make_chunk(self.schema, self.extra_columns, rows, lines, problems)
                    rows, lines, problems, byte_count = [], [], [], 0
        except DataError as error:
            record_error(error)
        yield _make_chunk(self.schema, self.extra_columns, rows, lines, problems)


def write_tokens(writer: ColumnWriter, encoder: TextEncoder, blocks: Iterable[Ragged]) -> None:
    """Tokenize `blocks` of texts into `writer`, on a thread: the tokenizer releases the GIL, so parsing overlaps."""
    pending: list[Future[Ragged]] = []
    with ThreadPoolExecutor(1, "mlx_cot tokens") as pool:
        for texts in blocks:
            pending.append(pool.submit(encoder.encode, texts.texts()))
            if len(pending) > 2:
                writer.append({"tokens": pending.pop(0).result()})
        for tokens in pending:
            writer.append({"tokens": tokens.result()})


def is_transient_error(error: DataError) -> bool:
    """Return whether an OS error caused `error`. A retry may succeed, so such errors are never cached."""
    return bool(getattr(error.__cause__, "errno", None))


class ParsedRow(NamedTuple):
    """A row of the schema, with the values of its extra columns and its near-miss keys."""

    row: Any  # the schema's row type
    extras: Sequence[ExtraValue] = ()
    near_misses: bytes = b""  # JSON list of [expected key, actual key, whether the row has both]


class RowParser:
    """Parses the rows of one chunk.

    The fast decoder rejects unknown keys, so the first row with a new key takes the slow path, which checks the key
    for a near miss and adds it to the decoder.
    """

    def __init__(self, schema: Schema, extra_columns: Sequence[str]) -> None:
        self._schema, self._extra_columns = schema, extra_columns
        self._known_keys = {*schema.fields, *extra_columns}

    def parse_row(self, content: Any) -> ParsedRow:
        """Parse the `content` of a `SourceItem`. Raise `DataError` if it is invalid."""
        if isinstance(content, DataError):
            raise content
        if isinstance(content, bytes):
            validate_container_count(content)
            if result := self._parse_fast(content):
                return result
            content = parse_line(content)
        if not isinstance(content, Mapping):
            raise DataError(f"a row must be an object, not {format_value(content)}", value=content, kind="wrong type")
        record = merge_published_meta(content) if "meta" in self._schema.fields else content
        row = self._schema.parse_record(record)
        result = self._add_extras(row, record)
        if not self._known_keys.issuperset(record):
            return result._replace(near_misses=self._register_keys(record))
        return result

    def _parse_fast(self, line: bytes) -> ParsedRow | None:
        try:
            row = self._schema.parse_struct(self._decoder.decode(line))
            if row is None:
                return None
            if not self._extra_columns:
                return ParsedRow(row)
            raw = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
            extras = {name: msgspec.json.decode(raw[name]) for name in self._extra_columns if name in raw}
        except DataError:
            raise
        except ValueError, RecursionError:
            return None  # the slow path accepts more input and gives a precise error
        return self._add_extras(row, extras)

    def _add_extras(self, row: Any, record: Mapping[str, Any]) -> ParsedRow:
        if not self._extra_columns:
            return ParsedRow(row)
        extras = [read_extra(record.get(name), name) for name in self._extra_columns]
        digest = xxh3_64_intdigest(b"".join(extra.numbers for extra in extras), row.digest)
        return ParsedRow(row._replace(digest=digest), extras)

    def _register_keys(self, record: Mapping[Any, Any]) -> bytes:
        """Add the new keys of `record` to the fast decoder, and return the near misses among them as JSON."""
        keys = [key for key in record if isinstance(key, str) and key not in self._known_keys]
        result = find_near_misses(keys, self._schema.optional_keys)
        near_misses = [(expected_key, key, expected_key in record) for expected_key, key in result.items()]
        if len(self._known_keys) < _MAX_KNOWN_KEYS:
            self._known_keys.update(record)
            self._reset_decoder()
        return json.dumps(near_misses).encode() if near_misses else b""

    def _reset_decoder(self) -> None:
        vars(self).pop("_decoder", None)

    @cached_property
    def _decoder(self) -> msgspec.json.Decoder:
        ignored_keys = frozenset(filter(_is_valid_field_name, self._known_keys)).difference(self._schema.fields)
        return _make_fast_decoder(self._schema, ignored_keys)


@lru_cache(maxsize=16)  # chunks share a few decoders, and building one takes milliseconds
def _make_fast_decoder(schema: Schema, ignored_keys: frozenset[str]) -> msgspec.json.Decoder:
    """Build a decoder that reads the fields of `schema`, skips `ignored_keys` and rejects any other key."""
    skipped = [
        (f"unread_{index}", msgspec.Raw, msgspec.field(default=None, name=key))
        for index, key in enumerate(ignored_keys)
    ]
    struct = msgspec.defstruct("Row", skipped, bases=(schema.make_struct(),), forbid_unknown_fields=True)
    return msgspec.json.Decoder(struct, strict=False)


def _is_valid_field_name(key: Any) -> bool:
    """msgspec rejects field names that JSON would escape, so rows with such a key take the slow path."""
    return isinstance(key, str) and key.isprintable() and '"' not in key and "\\" not in key


def _make_chunk(
    schema: Schema, extra_columns: Sequence[str], parsed_rows: list[ParsedRow], lines: list[int], problems: list[bytes]
) -> Chunk:
    rows = [item.row for item in parsed_rows]
    return {
        "codes": Ragged.from_bytes([row.codes for row in rows], np.uint16),
        "texts": Ragged.from_bytes([text for row in rows for text in row.texts]),
        "line": np.array(lines, np.int64),
        "id": Ragged.from_bytes([_encode_row_id(row.id) for row in rows]),
        "key": np.array([row.key for row in rows], np.uint64),
        "digest": np.array([row.digest for row in rows], np.uint64),
        "recordings": Ragged.from_bytes([row.recordings for row in rows], np.uint64),
        "codec": Ragged.from_bytes([row.codec for row in rows]),
        "codec_key": np.array([xxh32_intdigest(row.codec) for row in rows], np.uint32),
        "near_misses": Ragged.from_bytes([item.near_misses for item in parsed_rows]),
        "problems": Ragged.from_bytes(problems),
        **schema.make_columns(rows),
        **make_extra_columns(extra_columns, [item.extras for item in parsed_rows]),
    }


def _encode_row_id(value: Any) -> bytes:
    value = value if isinstance(value, str) else to_json_value(value, 0)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None:
        return b""
    text = value if isinstance(value, str) else format_value(value)
    return text.encode(errors="backslashreplace")
