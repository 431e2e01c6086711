"""Validate a manifest's records and convert them to recordings."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from mlx_cot.audio.manifests.formats import Manifest, detect_format
from mlx_cot.audio.manifests.paths import AudioPathResolver, infer_speaker, normalize_name, strip_audio_suffix
from mlx_cot.audio.manifests.schema import (
    ALTERNATE_TEXT_KEYS,
    AUDIO_KEYS,
    KNOWN_KEYS,
    LANGUAGE_KEYS,
    NO_COLUMN,
    SPEAKER_KEYS,
    TEXT_KEYS,
    ColumnMapping,
    EmbeddedAudio,
    NumberedRecord,
    Record,
    Recording,
    Segment,
    normalize_transcript,
    parse_channels,
    parse_file_duration,
    parse_segment,
)
from mlx_cot.corpus.schema import (
    MAX_SPEAKER,
    TEXT,
    SpeakerId,
    Text,
    convert_value,
    encode_utf8,
    make_missing_field_error,
    to_json_value,
)
from mlx_cot.errors import DataError, format_value

# `prepare` generates these keys, so a manifest's values are not copied to the output rows.
RESERVED_KEYS = (
    *("id", "prompt", *SPEAKER_KEYS, "speaker_id", "codec", "codec_weights", "format", "plan"),
    *("speech_tokens", "residual_codes", "conversations", "ref_audio_codes", "ref_wav"),
)


class _ManifestMetadata(msgspec.Struct):
    """The fields whose types the datasets constrain."""

    speaker: str | int | None = None
    speaker_id: SpeakerId | None = None
    reasoning: Text | None = None
    emotion_label: Text | None = None
    pace: Text | None = None
    pitch: Text | None = None


_EXPECTED_TYPES = dict.fromkeys(_ManifestMetadata.__struct_fields__, TEXT) | {
    "speaker": "a name",
    "speaker_id": f"a name, or an integer from 0 to {MAX_SPEAKER}",
    "pitch": f"{TEXT} (rename a numeric column with --columns mean_pitch=pitch)",
}


class ManifestReader:
    """Reads one manifest. The constructor raises DataError if the audio or text column is ambiguous.

    Attributes:
        format: The detected ManifestFormat.
        referenced_files: The audio files that any line has referenced so far, including invalid lines.
    """

    def __init__(self, manifest: Manifest, default_speaker: str | None, columns: ColumnMapping) -> None:
        self._path = manifest.path
        self._default_speaker = default_speaker
        self._is_ljspeech_style = manifest.is_ljspeech_style
        self._column_names = _collect_keys(manifest.records)
        for column in set(columns.renames.values()) - {NO_COLUMN, *self._column_names}:
            raise self._create_column_error(f"has no column {format_value(column)}", "audio=NAME,text=NAME")
        renamed = [
            (line_number, columns.rename_keys(record) if isinstance(record, dict) else record)
            for line_number, record in manifest.records
        ]
        self.format = detect_format(_collect_keys(renamed))
        self._records = list(self._adapt_records(renamed))
        valid_records = [record for _, record in self._records if isinstance(record, dict)]
        self._audio_keys = self._select_audio_keys(valid_records)
        self._text_keys = self._select_text_keys(valid_records, columns)
        paths = [record.get(key) for record in valid_records for key in self._audio_keys]
        self._resolver = AudioPathResolver(self._path.parent, [path for path in paths if isinstance(path, str)])
        self._first_line_by_file: dict[Path, int] = {}
        self.referenced_files: set[Path] = set()

    def read_recordings(self) -> Iterator[Recording | DataError]:
        """Yield a Recording for each valid record, and a DataError with `file` and `line` for each invalid one."""
        for line_number, record in self._records:
            try:
                if isinstance(record, DataError):
                    for cell in record.value if isinstance(record.value, list) else ():
                        self.referenced_files.update(self._resolver.find_files(cell))
                    raise record
                yield self._build_recording(record, line_number)
            except DataError as error:
                error.file, error.line = str(self._path), line_number
                yield error

    def _adapt_records(self, records: list[NumberedRecord]) -> Iterator[NumberedRecord]:
        adapt_record = self.format.create_adapter(self._path)
        for line_number, record in records:
            try:
                if isinstance(record, DataError):
                    raise record
                yield from [(line_number, adapted) for adapted in adapt_record(record)]
            except DataError as error:
                yield line_number, error

    def _select_audio_keys(self, records: list[Record]) -> tuple[str, ...]:
        all_keys = {key for record in records for key in record}
        embedded_keys = {key for record in records for key, value in record.items() if isinstance(value, EmbeddedAudio)}
        if len(embedded_keys) > 1 and "audio" not in embedded_keys:
            raise self._create_column_error("has several audio columns", "audio=NAME")
        if embedded_keys:
            return ("audio",) if "audio" in all_keys else tuple(embedded_keys)
        audio_keys = tuple(key for key in AUDIO_KEYS if key in all_keys)
        if not audio_keys and "id" in all_keys:
            return ("id",)
        if records and not audio_keys:
            raise self._create_column_error("has no recognized audio column", "audio=NAME,text=NAME")
        return audio_keys

    def _select_text_keys(self, records: list[Record], columns: ColumnMapping) -> tuple[str, ...]:
        """Return the transcript keys in order of precedence. If there are none, ASR produces the transcripts."""
        if "text" in columns.renames or columns.positional:
            return ("text",) if any("text" in record for record in records) else ()
        for record in records:
            texts = {key: record[key] for key in TEXT_KEYS if isinstance(record.get(key), str)}
            if len(set(texts.values())) > 1:
                raise self._create_column_error(f"has conflicting transcripts in {' and '.join(texts)}", "text=NAME")
        # If the manifest has a transcript column, `prompt` is a style description, even where the transcript is absent.
        for candidates in (TEXT_KEYS, ALTERNATE_TEXT_KEYS, ("prompt",)):
            if keys := tuple(key for key in candidates if any(key in record for record in records)):
                return keys + (ALTERNATE_TEXT_KEYS if candidates is TEXT_KEYS else ())
        for record in records:
            if any(isinstance(value, str) and key not in KNOWN_KEYS for key, value in record.items()):
                raise self._create_column_error(
                    "has no recognized text column", "text=NAME, or text=none to transcribe"
                )
        return ()

    def _create_column_error(self, reason: str, suggested_option: str) -> DataError:
        names = ", ".join(map(format_value, self._column_names[:30]))
        return DataError(f"{reason}. Its columns are {names}: pass --columns {suggested_option}", file=str(self._path))

    def _build_recording(self, raw_record: Record, line_number: int) -> Recording:
        nullable_record = to_json_value(raw_record)
        record = {key: value for key, value in nullable_record.items() if value is not None}
        audio_key = _find_first_key(record, self._audio_keys)
        cell = raw_record[audio_key] if isinstance(raw_record[audio_key], EmbeddedAudio) else None
        name = (cell.name or f"{self._path.stem}-{line_number}") if cell else _get_string(record, audio_key)
        audio = self._path if cell else self._resolve_audio(name, audio_key)
        text_key = _find_first_key(record, self._text_keys) if self._text_keys else None
        segment = parse_segment(nullable_record)
        if self._is_ljspeech_style and not segment:
            first_line = self._first_line_by_file.setdefault(audio, line_number)
            if first_line != line_number:
                raise DataError(f"{format_value(name)} duplicates line {first_line}", kind="unmatched")
        record = {key: value for key, value in record.items() if not isinstance(raw_record[key], EmbeddedAudio)}
        record = _canonicalize_metadata(record)
        encode_utf8(json.dumps(record, ensure_ascii=False, default=str), "the line")  # rejects lone surrogates
        speaker, speaker_id = self._resolve_speaker(convert_value(record, _ManifestMetadata, _EXPECTED_TYPES), audio)
        explicit_id = record.get("id") if audio_key != "id" else None
        return Recording(
            id=self._derive_id(name, segment) if explicit_id is None else explicit_id,
            audio=audio,
            text=normalize_transcript(_get_string(record, text_key), self._path) if text_key else None,
            speaker=speaker,
            speaker_id=speaker_id,
            fields={key: value for key, value in record.items() if key not in (audio_key, text_key, *RESERVED_KEYS)},
            segment=segment,
            duration=None if segment else parse_file_duration(record),
            channels=parse_channels(record),
            language=next((record[key] for key in LANGUAGE_KEYS if isinstance(record.get(key), str)), None),
            cell=cell,
        )

    def _resolve_audio(self, name: str, key: str) -> Path:
        if "\0" in name:
            raise DataError("is not a valid path: it contains NUL", field=key)
        files = self._resolver.find_files(name)
        self.referenced_files.update(files)
        if not files:
            raise DataError(f"no audio file is named {name!r:.300}", field=key, kind="unmatched")
        if len(files) > 1:
            raise DataError(f"matches {' and '.join(file.name for file in files)}: keep one of them", kind="unmatched")
        return files[0]

    def _derive_id(self, audio_name: str, segment: Segment | None) -> str:
        id = strip_audio_suffix(normalize_name(audio_name)) if self._is_ljspeech_style else audio_name
        return f"{id}@{segment.start:.10g}" if segment and segment.start else id

    def _resolve_speaker(self, metadata: _ManifestMetadata, audio: Path) -> tuple[str | None, int | None]:
        name = "" if metadata.speaker is None else str(metadata.speaker).strip()
        if name or metadata.speaker_id is not None:
            return name or None, metadata.speaker_id
        if self._default_speaker or not self._is_ljspeech_style:
            return self._default_speaker, None
        return infer_speaker(self._resolver.root, audio), None  # LJSpeech-style corpora are single-speaker


def _collect_keys(records: list[NumberedRecord]) -> list[str]:
    return list(dict.fromkeys(key for _, record in records if isinstance(record, dict) for key in record))


def _canonicalize_metadata(record: Record) -> Record:
    """Return a copy with the speaker name under `speaker` and the emotion under `emotion_label`."""
    record = dict(record)
    names = [record[key] for key in SPEAKER_KEYS if key in record]
    speaker_id = record.get("speaker_id")
    if isinstance(speaker_id, str) and not re.fullmatch(r"0|[1-9]\d{0,8}", speaker_id):  # a name, such as p225 or 007
        names.append(record.pop("speaker_id"))
    if names:
        record["speaker"] = names[0]
    if isinstance(record.get("emotion"), str) and "emotion_label" not in record:
        record["emotion_label"] = record.pop("emotion")
    return record


def _find_first_key(record: Record, keys: tuple[str, ...]) -> str:
    key = next((key for key in keys if key in record), None)
    if key is None:
        raise make_missing_field_error(keys[0], record)
    return key


def _get_string(record: Record, key: str) -> str:
    value: Any = record[key]
    if isinstance(value, dict) and key in AUDIO_KEYS and isinstance(value.get("path"), str):
        return value["path"]  # Hugging Face's datasets writes {"path": ...} to JSON
    if not isinstance(value, str):
        raise DataError(f"must be a string, got {format_value(value)}", field=key, value=value)
    return value
