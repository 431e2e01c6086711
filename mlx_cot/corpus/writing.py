"""Write rows to a JSONL or Parquet file in bounded memory."""

import gzip
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from mlx_cot.corpus.records import Record, decode_record
from mlx_cot.errors import DataError, import_extra

_BLOCK_BYTES, _BLOCK_ROWS = 4 << 20, 256  # decoded rows take about 8 times the bytes of their JSON
_ROW_GROUP_BYTES = 16 << 20
_GZIP_LEVEL = 1  # within 15% of the default level's size on codes, at 10 times its speed
_CODE_FIELD_DEPTHS = {"speech_tokens": 1, "residual_codes": 2, "ref_audio_codes": 2}
_SUFFIXES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz", ".parquet")


def validate_corpus_suffix(path: Path) -> None:
    """Raise ValueError unless the suffix of `path` names a format that `write_records` writes."""
    if not path.name.lower().endswith(_SUFFIXES):
        raise ValueError(f"cannot write {path}: the name must end in .jsonl, .jsonl.gz or .parquet")


def write_records(
    file: BinaryIO, suffix: str, iterate_records: Callable[[], Iterable[Record]], typed_fields: Collection[str]
) -> None:
    """Write the rows to `file`, in the format of the file name `suffix`.

    Args:
        iterate_records: Returns the rows. For Parquet it is called twice: first to find the columns' types.
        typed_fields: The fields that must keep their type. In Parquet, any other field whose type varies between rows
            is written as text.
    """
    if suffix.lower() == ".parquet":
        _write_parquet(file, iterate_records, typed_fields)
        return
    is_gzipped = suffix.lower() == ".gz"
    with gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0) if is_gzipped else nullcontext(file) as output:
        for record in iterate_records():
            output.write((record if isinstance(record, bytes) else _encode_json(record)) + b"\n")


def _encode_json(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=_convert_object)
    except UnicodeEncodeError:  # an unpaired surrogate, which only an escape sequence can represent
        return json.dumps(value, default=_convert_object).encode()


def _convert_object(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _write_parquet(
    file: BinaryIO, iterate_records: Callable[[], Iterable[Record]], typed_fields: Collection[str]
) -> None:
    pyarrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    types = _infer_types(pyarrow, iterate_records())
    if conflicts := [name for name in typed_fields if name in types and types[name] is None]:
        reason = "has values of several types, which a Parquet column cannot hold: correct them, or save as .jsonl"
        raise DataError(reason, field=conflicts[0], kind="wrong type")
    schema = pyarrow.schema({name: pyarrow.string() if type is None else type for name, type in types.items()})

    def convert_column(name: str, rows: list[dict[str, Any]]) -> Any:
        values = [row.get(name) for row in rows]
        try:
            return pyarrow.array(
                map(_convert_to_text, values) if types[name] is None else values, schema.field(name).type
            )
        except (pyarrow.ArrowException, UnicodeEncodeError) as error:
            raise DataError(f"cannot be written as Parquet ({error}): save as .jsonl", field=name) from error

    with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        batches, byte_count = [], 0
        for rows in _iterate_blocks(iterate_records()):
            batches.append(pyarrow.record_batch([convert_column(name, rows) for name in types], schema=schema))
            if (byte_count := byte_count + batches[-1].nbytes) >= _ROW_GROUP_BYTES:
                writer.write_table(pyarrow.Table.from_batches(batches))
                batches, byte_count = [], 0
        if batches:
            writer.write_table(pyarrow.Table.from_batches(batches))


def _infer_types(pyarrow: Any, records: Iterable[Record]) -> dict[str, Any]:
    """Return each field's Arrow type, or None if no type holds all of its values."""
    types: dict[str, Any] = {}
    for rows in _iterate_blocks(records, lambda name: name not in _CODE_FIELD_DEPTHS):
        for name in dict.fromkeys(name for row in rows for name in row):
            if name in _CODE_FIELD_DEPTHS:
                level_type = pyarrow.list_(pyarrow.int32())
                types[name] = level_type if _CODE_FIELD_DEPTHS[name] == 1 else pyarrow.list_(level_type)
            elif (known_type := types.get(name, pyarrow.null())) is not None:
                types[name] = _widen_type(pyarrow, known_type, [row.get(name) for row in rows])
    return {name: None if "struct<>" in str(type) else type for name, type in types.items()}  # Parquet has no {}


def _widen_type(pyarrow: Any, known_type: Any, values: list[Any]) -> Any:
    """Return the type that holds `known_type` and `values`, or None."""
    try:
        new_type = pyarrow.array(values).type
        if {known_type, new_type} == {pyarrow.string(), pyarrow.binary()}:
            return None
        schemas = [pyarrow.schema({"field": type}) for type in (known_type, new_type)]
        return pyarrow.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pyarrow.ArrowException, OverflowError, TypeError, UnicodeEncodeError:
        return None


def _convert_to_text(value: Any) -> str | None:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return None if value is None else _encode_json(value).decode()


def _iterate_blocks(
    records: Iterable[Record], is_needed: Callable[[str], bool] | None = None
) -> Iterator[list[dict[str, Any]]]:
    """Yield the decoded `records` in lists of bounded size, with arrays converted to lists."""
    rows, byte_count = [], 0
    for record in records:
        if isinstance(record, bytes):
            rows.append(decode_record(record, is_needed))
            byte_count += len(record)
        else:
            rows.append({str(name): _convert_arrays(value) for name, value in record.items()})
        if byte_count >= _BLOCK_BYTES or len(rows) >= _BLOCK_ROWS:
            yield rows
            rows, byte_count = [], 0
    if rows:
        yield rows


def _convert_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _convert_arrays(item) for name, item in value.items()}
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float | str):
        return list(map(_convert_arrays, value))
    return value.tolist() if hasattr(value, "tolist") else value
