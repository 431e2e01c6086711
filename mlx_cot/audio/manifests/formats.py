"""Manifest formats: a parser for each file type, and an adapter for each corpus convention."""

import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from mlx_cot.audio.manifests.delimited import read_delimited
from mlx_cot.audio.manifests.schema import AUDIO_KEYS, ColumnMapping, EmbeddedAudio, NumberedRecord, Record
from mlx_cot.corpus.jsonl import parse_line, read_jsonl
from mlx_cot.errors import DataError, format_value, import_extra
from mlx_cot.runtime.files import read_text

JSON_SUFFIXES = (".jsonl", ".jsonl.gz", ".ndjson", ".json", ".json.gz")
DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt", ".list")
LIBRISPEECH_SUFFIX = ".trans.txt"
_PARQUET_BATCH_ROWS = 16

RecordAdapter = Callable[[Record], list[Record]]  # from a format's record to records with canonical keys


class Manifest(NamedTuple):
    """A parsed manifest. `is_ljspeech_style` means that it is pipe-delimited or has no header."""

    path: Path
    records: list[NumberedRecord]
    is_ljspeech_style: bool = False


def parse_manifest(path: Path, columns: ColumnMapping) -> Manifest:
    """Parse `path` according to its suffix. A malformed line yields a DataError in place of its record."""
    name = path.name.lower()
    if name.endswith(LIBRISPEECH_SUFFIX):
        return Manifest(path, list(_read_librispeech_records(path)))
    if name.endswith(DELIMITED_SUFFIXES):
        return Manifest(path, *read_delimited(path, columns))
    if columns.positional:
        raise DataError("has named columns: write --columns as text=COLUMN,speaker=COLUMN", file=str(path))
    if name.endswith(JSON_SUFFIXES):
        return Manifest(path, _read_json_records(path))
    if name.endswith(".parquet"):
        return Manifest(path, list(_read_parquet_records(path)))
    raise DataError("is not a directory, an audio file, or a CSV, TSV, JSONL or Parquet manifest", file=str(path))


def _read_librispeech_records(path: Path) -> Iterator[NumberedRecord]:
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            id, *text = line.split(maxsplit=1)
            yield line_number, {"id": id, "audio": id, "speaker": id.partition("-")[0], "text": "".join(text)}


# JSON


def _read_json_records(path: Path) -> list[NumberedRecord]:
    """Read JSON Lines, or one JSON array of objects."""
    try:
        if path.suffix.lower() == ".json" and (text := read_text(path)).lstrip().startswith("["):
            return [(position, _validate_object(value)) for position, value in enumerate(_parse_json_array(text), 1)]
        chunks = read_jsonl(path)
        return [(line_number, _parse_json_line(line)) for chunk in chunks for line_number, line in chunk.items]
    except DataError as error:
        error.file = str(path)
        raise


def _parse_json_array(text: str) -> list[Any]:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"is not valid JSON: {error}") from error


def _parse_json_line(line: Any) -> Record | DataError:
    try:
        return line if isinstance(line, DataError) else _validate_object(parse_line(line))
    except DataError as error:
        return error


def _validate_object(value: Any) -> Record | DataError:
    return value if isinstance(value, dict) else DataError(f"must be a JSON object, got {format_value(value)}")


# Parquet, as Hugging Face's datasets writes it


def iterate_embedded_audio(path: Path, column: str) -> Iterator[bytes]:
    """Yield the encoded audio file in `column` of each Parquet row, in order."""
    for record in _iterate_parquet_rows(path, [column]):
        value = record[column]
        yield (value.get("bytes") if isinstance(value, dict) else value) or b""


def _read_parquet_records(path: Path) -> Iterator[NumberedRecord]:
    for row, record in enumerate(_iterate_parquet_rows(path)):
        yield row + 1, {column: _replace_audio_bytes(value, column, row) for column, value in record.items()}


def _replace_audio_bytes(value: Any, column: str, row: int) -> Any:
    """Replace audio bytes with a reference, so that they are loaded lazily."""
    if isinstance(value, bytes):
        return EmbeddedAudio(column, row, None)
    if isinstance(value, dict) and "bytes" in value:
        return value.get("path") if value["bytes"] is None else EmbeddedAudio(column, row, value.get("path"))
    return value


def _iterate_parquet_rows(path: Path, columns: list[str] | None = None) -> Iterator[Record]:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    try:
        with path.open("rb") as stream, parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(_PARQUET_BATCH_ROWS, columns=columns, use_threads=False):
                yield from batch.to_pylist()
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = f"cannot be read as Parquet ({error}): copy or download it again"
        raise DataError(reason, file=str(path), kind="unreadable") from error


# Lhotse: one record per supervision


class _LhotseSource(msgspec.Struct):
    type: str
    channels: list[int]
    source: str


class _LhotseRecording(msgspec.Struct):
    id: str
    sources: list[_LhotseSource]
    transforms: list[Any] | None = None


class _LhotseSupervision(msgspec.Struct):
    id: str
    recording_id: str
    start: float
    duration: float
    channel: int | list[int] = 0
    text: str | None = None
    speaker: str | int | None = None
    language: str | None = None
    gender: str | None = None
    custom: dict[str, Any] | None = None


class _LhotseCut(msgspec.Struct):
    start: float
    duration: float
    recording: _LhotseRecording
    supervisions: list[_LhotseSupervision]


def _adapt_cut(record: Record) -> list[Record]:
    cut = _convert_lhotse_record(record, _LhotseCut, "single-recording cut")
    if not cut.supervisions:
        segment = {"id": record.get("id"), "offset": cut.start, "duration": cut.duration}
        return [segment | _resolve_audio_source(cut.recording, None)]
    return [_flatten_supervision(supervision, cut.recording, cut.start) for supervision in cut.supervisions]


def _create_supervision_adapter(path: Path) -> RecordAdapter:
    """Load the sibling manifest whose name has "recordings" in place of "supervisions"."""
    recordings_path = path.with_name(path.name.replace("supervisions", "recordings"))
    if recordings_path == path or not recordings_path.exists():
        reason = (
            "contains Lhotse supervisions: name it *supervisions*, with its *recordings* file in the same directory"
        )
        raise DataError(reason, file=str(path))
    records = (record for _, record in _read_json_records(recordings_path) if isinstance(record, dict))
    recordings = {str(record.get("id")): record for record in records}

    def adapt_supervision(record: Record) -> list[Record]:
        supervision = _convert_lhotse_record(record, _LhotseSupervision, "supervision")
        if supervision.recording_id not in recordings:
            raise DataError(
                f"{format_value(supervision.recording_id)} is not in {recordings_path.name}", field="recording_id"
            )
        recording = _convert_lhotse_record(recordings[supervision.recording_id], _LhotseRecording, "recording")
        return [_flatten_supervision(supervision, recording, 0.0)]

    return adapt_supervision


def _flatten_supervision(supervision: _LhotseSupervision, recording: _LhotseRecording, cut_start: float) -> Record:
    channels = supervision.channel if isinstance(supervision.channel, list) else [supervision.channel]
    fields = {name: getattr(supervision, name) for name in ("id", "text", "speaker", "language", "gender", "custom")}
    segment = {"offset": cut_start + supervision.start, "duration": supervision.duration}
    return fields | segment | _resolve_audio_source(recording, channels)


def _resolve_audio_source(recording: _LhotseRecording, channels: list[int] | None) -> Record:
    """Return the file that contains `channels[0]`, and the indices of `channels` within that file."""
    if recording.transforms:
        raise DataError("has transforms, which are not supported: use the untransformed cuts", field="recording")
    for source in recording.sources:
        if channels and channels[0] not in source.channels:
            continue
        if source.type != "file":
            raise DataError(f"has a source of type {format_value(source.type)}: save it as a file", field="recording")
        indices = [source.channels.index(channel) for channel in channels or () if channel in source.channels]
        return {"audio": source.source, "channel": indices if indices and len(source.channels) > 1 else None}
    raise DataError(f"has no source for channel {format_value(channels)}", field="recording")


def _convert_lhotse_record(record: Record, struct_type: type, description: str) -> Any:
    try:
        return msgspec.convert(record, struct_type)
    except msgspec.ValidationError as error:
        raise DataError(f"is not a valid Lhotse {description}: {error}") from error


# The format registry


def _adapt_common_voice(record: Record) -> list[Record]:
    return [{"speaker" if key == "client_id" else key: value for key, value in record.items()}]


class ManifestFormat(NamedTuple):
    """A corpus convention.

    Attributes:
        file_patterns: Glob patterns that find its manifests in a directory.
        required_columns: The columns that identify it. None disables detection by columns.
        create_adapter: Returns the adapter for a manifest path.
        has_audio_column: If False, a manifest with an audio column is never of this format.
        lists_all_audio: Whether audio files that are absent from the manifest are reported.
    """

    name: str
    file_patterns: tuple[str, ...] = ()
    required_columns: tuple[str, ...] | None = None
    create_adapter: Callable[[Path], RecordAdapter] = lambda path: lambda record: [record]
    has_audio_column: bool = True
    lists_all_audio: bool = True


# In order of precedence: a directory is read through the first pattern that matches a file.
FORMATS = (
    ManifestFormat(
        "Lhotse cuts", ("*cuts*.jsonl*",), ("supervisions",), lambda path: _adapt_cut, has_audio_column=False
    ),
    ManifestFormat(
        "Lhotse supervisions",
        ("*supervisions*.jsonl*",),
        ("recording_id", "start", "duration"),
        _create_supervision_adapter,
        has_audio_column=False,
    ),
    ManifestFormat(
        "Common Voice",
        ("validated.tsv",),
        ("client_id", "path"),
        lambda path: _adapt_common_voice,
        lists_all_audio=False,
    ),
    ManifestFormat("LJSpeech, Piper, Coqui, F5, audiofolder", ("metadata.csv", "metadata.jsonl", "metadata.parquet")),
    ManifestFormat("LibriSpeech", ("*.trans.txt",)),
    ManifestFormat("NeMo, Parquet or any other manifest", required_columns=()),
)


def detect_format(columns: Collection[str]) -> ManifestFormat:
    """Return the first format that matches the canonical column names. The last format matches all."""
    has_audio_column = not set(AUDIO_KEYS).isdisjoint(columns)
    return next(
        format
        for format in FORMATS
        if format.required_columns is not None
        and set(format.required_columns) <= set(columns)
        and (format.has_audio_column or not has_audio_column)
    )
