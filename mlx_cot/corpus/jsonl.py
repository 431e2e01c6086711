"""The JSONL reader, plain or gzipped, with diagnostics for lines that are not JSON objects."""

import codecs
import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from mlx_cot.corpus.schema import MAX_LINE_BYTES, UNREADABLE, SourceChunk, SourceItem
from mlx_cot.errors import DataError, format_value

_CHUNK_BYTES, _CHUNK_LINES = 4 << 20, 4096
_JSONL_HINT = "JSONL has one object on each line"
_ERRORS_BY_PREFIX = {
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\0", b"{\0"): "is UTF-16 or UTF-32 text: save it as UTF-8",
    (b"[",): f"is a JSON array, but {_JSONL_HINT}: convert it with jq -c '.[]'",
    (b"{\n", b"{\r\n"): f"is indented JSON, but {_JSONL_HINT}: convert it with jq -c .",
    (b"\x1f\x8b",): "is gzipped: rename it so that it ends in .gz",
    (b"PAR1",): "is Parquet: rename it so that it ends in .parquet",
    (b"version https://git-lfs",): "is a Git LFS pointer: fetch the data with git lfs pull",
}


def read_jsonl(path: Path) -> Iterator[SourceChunk]:
    """Yield the non-blank lines of `path` in chunks. If the file is corrupt, the preceding lines are yielded first."""
    items: list[SourceItem] = []
    byte_count = 0
    try:
        with path.open("rb", buffering=1 << 20) as raw_file:
            for item in _iter_lines(gzip.GzipFile(fileobj=raw_file) if path.suffix.lower() == ".gz" else raw_file):
                items.append(item)
                byte_count += len(item.content) if isinstance(item.content, bytes) else MAX_LINE_BYTES
                if byte_count >= _CHUNK_BYTES or len(items) >= _CHUNK_LINES:
                    yield SourceChunk(items, raw_file.tell())
                    items, byte_count = [], 0
            yield SourceChunk(items, raw_file.tell())
    except DataError:
        yield SourceChunk(items, 0)
        raise
    except OSError as error:
        raise DataError(f"cannot be read: {error.strerror}", kind=UNREADABLE) from error


def _iter_lines(file: IO[bytes] | gzip.GzipFile) -> Iterator[SourceItem]:
    line_number, is_first_row = 0, True
    try:
        while line := file.readline(MAX_LINE_BYTES + 1):
            line_number += 1
            is_too_long = len(line) > MAX_LINE_BYTES
            text = line.removeprefix(codecs.BOM_UTF8)
            if not is_too_long and (not text or text.isspace()):
                continue
            if is_first_row:
                _validate_file_format(text.lstrip(), line_number)
                is_first_row = False
            if is_too_long:
                reason = f"is longer than the limit of {MAX_LINE_BYTES >> 20} MiB; {_JSONL_HINT}"
                yield SourceItem(line_number, DataError(reason, kind="limit"))
                while line and not line.endswith(b"\n"):
                    line = file.readline(MAX_LINE_BYTES)
            else:
                yield SourceItem(line_number, text)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        reason = f"is a truncated or corrupt gzip file ({error}): copy or download it again"
        raise DataError(reason, line=line_number + 1, kind=UNREADABLE) from error


def _validate_file_format(line: bytes, line_number: int) -> None:
    for prefixes, reason in _ERRORS_BY_PREFIX.items():
        if line.startswith(prefixes):
            raise DataError(f"the file {reason}", line=line_number, kind=UNREADABLE)


def strip_line(line: bytes) -> bytes:
    """Return `line` without its byte order mark and line ending."""
    return line.removeprefix(codecs.BOM_UTF8).strip()


def parse_line(line: bytes) -> Any:
    """Parse `line` with the standard library, which unlike msgspec accepts NaN. Raise `DataError` with the cause."""
    try:
        return json.loads(line.decode())
    except UnicodeDecodeError as error:
        if error.reason == "unexpected end of data":
            raise DataError(
                "is truncated inside a UTF-8 sequence: write or copy the file again", kind="not JSON"
            ) from None
        reason = f"byte {line[error.start]:#x} at column {error.start + 1} is not UTF-8: save the file as UTF-8"
        raise DataError(reason, kind="encoding") from None
    except RecursionError:
        raise DataError("exceeds the nesting depth limit of several hundred levels", kind="limit") from None
    except json.JSONDecodeError as error:
        text = error.doc.strip()
        if not text.startswith("{"):
            reason = f"is not JSON, got {format_value(text)}; {_JSONL_HINT}"
        elif error.msg == "Extra data":
            reason = f"has extra data after its object ends at column {error.pos}; {_JSONL_HINT}, ended by a newline"
        elif not text.endswith("}") or error.pos >= len(text):
            reason = "is truncated before its object ends: write or copy the file again, or remove the line"
        else:
            reason = f"is not valid JSON at column {error.pos + 1}: {error.msg}"
        raise DataError(reason, kind="not JSON") from None
    except ValueError:
        raise DataError("contains a number with thousands of digits", kind="limit") from None
