"""The manifest schema: the `Recording` type, the recognized column names, and the parsers of their values."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from mlx_cot.errors import DataError, format_value

AUDIO_KEYS: tuple[str, ...] = ("audio", "audio_filepath", "audio_path", "audio_file", "file_name", "path")
AUDIO_KEYS += ("filename", "filepath", "file_path", "file", "wav_filename", "wav_path", "wav")
TEXT_KEYS = ("text", "transcript", "transcription", "sentence")
ALTERNATE_TEXT_KEYS = ("normalized_text", "text_normalized", "normalised_text", "raw_text", "text_original")
SPEAKER_KEYS = ("speaker", "speaker_name", "spk", "spk_id")
LANGUAGE_KEYS = ("language", "lang", "locale")
START_KEYS = ("offset", "start", "start_time", "begin_time")
END_KEYS = ("end", "end_time")
KNOWN_KEYS: tuple[str, ...] = (*AUDIO_KEYS, *TEXT_KEYS, *ALTERNATE_TEXT_KEYS, *SPEAKER_KEYS, *LANGUAGE_KEYS)
KNOWN_KEYS += (*START_KEYS, *END_KEYS, "duration", "channel")
KNOWN_KEYS += ("id", "prompt", "speaker_id", "reasoning", "emotion", "emotion_label", "client_id")

IGNORED_COLUMN = "-"
NO_COLUMN = "none"
TIME_TOLERANCE_SECONDS = 0.05

_CHANNEL_INDICES = {"left": 0, "right": 1, "l": 0, "r": 1, "a": 0, "b": 1}
_ChannelIndices = Annotated[tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(min_length=1)]
_UNIT = r"(time|timestamp|s|secs?|seconds?|ms|msec|millis|milliseconds|samples?|frames?|idx|index|at)"
_TIMESTAMP_KEY = re.compile(
    rf"(audio|seg|segment|clip|utt|utterance|t|time|frame|sample)?(start|begin|offset|end|stop){_UNIT}*"
    rf"|(from|to){_UNIT}+"
)
_LENGTH_KEY = re.compile(rf"(duration|dur|length|len){_UNIT}*|num(samples|frames)")

Record = dict[str, Any]
NumberedRecord = tuple[int, Record | DataError]  # a line number from 1, and that line's record or parse error


class Segment(NamedTuple):
    """A time range of an audio file, in seconds. `end=None` is the end of the file."""

    start: float
    end: float | None


class EmbeddedAudio(NamedTuple):
    """The Parquet cell that contains an encoded audio file. `row` counts from 0; `name` is the original file name."""

    column: str
    row: int
    name: str | None


class Recording(NamedTuple):
    """The audio and metadata of one manifest record or one audio file.

    Attributes:
        audio: The audio file, or the Parquet file if `cell` is set.
        text: The transcript. If None, the ASR model produces it.
        fields: Extra fields that are copied to the output row.
        duration: The duration of the whole file according to the manifest, in seconds.
        channels: The channel indices to downmix. None selects all channels.
        turns: If `text` has several speakers, the (start, stop) character offsets of this speaker's turns.
    """

    id: Any
    audio: Path
    text: str | None
    speaker: str | None
    speaker_id: int | None
    fields: dict[str, Any]
    segment: Segment | None = None
    duration: float | None = None
    channels: tuple[int, ...] | None = None
    language: str | None = None
    cell: EmbeddedAudio | None = None
    turns: tuple[tuple[int, int], ...] = ()

    def create_error(self, reason: str, kind: str) -> DataError:
        """Return a DataError that names this recording's file, Parquet row and segment start."""
        position = f"from {self.segment.start:g} s" if self.segment else None
        return DataError(reason, file=str(self.audio), line=self.cell and self.cell.row + 1, field=position, kind=kind)


class ColumnMapping(NamedTuple):
    """The parsed `--columns` option: either `positional` names, or `renames` from canonical to manifest names."""

    positional: tuple[str, ...] = ()
    renames: Mapping[str, str] = {}

    @classmethod
    def from_option(cls, option: str | None) -> ColumnMapping:
        entries = [entry.strip() for entry in option.split(",")] if option else []
        pairs = [entry.split("=") for entry in entries]
        if all(len(pair) == 2 and all(pair) for pair in pairs):
            return cls(renames={canonical.strip(): column.strip() for canonical, column in pairs})
        names = [entry for entry in entries if entry != IGNORED_COLUMN]
        if "=" in (option or "") or "audio" not in names or len(set(names)) < len(names) or "" in names:
            forms = "audio,speaker,text for a manifest without a header, or text=COLUMN,speaker=COLUMN for any other"
            raise ValueError(f"columns must be like {forms}, got {option!r}")
        return cls(positional=tuple(entries))

    def rename_keys(self, record: Mapping[str, Any]) -> Record:
        """Return `record` with `renames` applied and every recognized key in its canonical spelling."""
        unmapped = {key: value for key, value in record.items() if key not in self.renames.values()}
        result = {canonicalize_key(key): value for key, value in unmapped.items()}
        result |= {key: unmapped[key] for key in result if key in unmapped}  # `text` takes precedence over `Text`
        result = {key: value for key, value in result.items() if key not in self.renames}
        return result | {key: record.get(column) for key, column in self.renames.items() if column != NO_COLUMN}


def canonicalize_key(key: str) -> str:
    """Map a recognized key such as "File Name" to "file_name". Other keys are returned unchanged."""
    snake_case = re.sub(r"[\s-]+", "_", key.strip().lower())
    return snake_case if snake_case in KNOWN_KEYS else key


def normalize_transcript(text: str, path: Path) -> str:
    """Collapse whitespace. Raises DataError, naming `path`, if `text` cannot be a prompt."""
    text = " ".join(text.split())
    if not text:
        raise DataError("the transcript is empty", file=str(path), kind="unmatched")
    if "\0" in text:
        raise DataError("the transcript contains NUL: save it as UTF-8 text", file=str(path), kind="unreadable")
    return text


def parse_segment(record: Record) -> Segment | None:
    """Return the record's time range, or None for the whole file. Raises DataError if the range is ambiguous."""
    null_start_keys = [key for key in START_KEYS if key in record and record[key] is None]
    record = {key: value for key, value in record.items() if value is not None}
    if key := _find_unsupported_key(record, _TIMESTAMP_KEY):
        raise DataError("is not a supported timestamp column: use start and end, in seconds", field=key)
    starts = {key: _parse_seconds(record, key) for key in START_KEYS if key in record}
    ends = {key: _parse_seconds(record, key) for key in END_KEYS if key in record}
    if not starts and not ends:
        return None
    if not starts and null_start_keys:
        raise DataError("is null or NaN, but the segment has an end: set its start", field=null_start_keys[0])
    if not starts and "duration" in record:
        starts["duration"] = max(0.0, next(iter(ends.values())) - _parse_seconds(record, "duration"))
    start = _reconcile_timestamps(starts) or 0.0
    if "duration" in record:
        ends["duration"] = start + _parse_seconds(record, "duration")
    elif not ends and (key := _find_unsupported_key(record, _LENGTH_KEY)):
        raise DataError("is not a supported segment length column: use duration, in seconds", field=key)
    end = _reconcile_timestamps(ends)
    if end is not None and end <= start:
        raise DataError(f"ends the segment at {end:g} s, not after its start at {start:g} s", field=next(iter(ends)))
    return Segment(start, end)


def parse_file_duration(record: Record) -> float | None:
    """Return the `duration` of a record without a segment. A non-numeric value, such as "long", is an extra field."""
    try:
        return _parse_seconds(record, "duration") if "duration" in record else None
    except DataError:
        return None


def parse_channels(record: Record) -> tuple[int, ...] | None:
    """Return channel indices from 0. Unrecognized text, such as a broadcaster's name, is an extra field."""
    key = "channel" if "channel" in record else "channel_selector"  # the latter is NeMo's
    value = record.get(key)
    if isinstance(value, str):
        value = _CHANNEL_INDICES.get(value.strip().lower(), value.strip())
        if isinstance(value, str) and not re.fullmatch(r"-?\d+(\.0)?", value):
            return None
    if value is None:
        return None
    try:
        return msgspec.convert(value if isinstance(value, list) else [value], _ChannelIndices, strict=False)
    except msgspec.ValidationError:
        raise DataError(
            f"must be a non-negative integer or a list of them, got {format_value(value)}", field=key
        ) from None


def _find_unsupported_key(record: Record, pattern: re.Pattern[str]) -> str | None:
    keys = (key for key in record if key not in START_KEYS + END_KEYS)
    return next((key for key in keys if pattern.fullmatch(re.sub("[^a-z]", "", key.lower()))), None)


def _parse_seconds(record: Record, key: str) -> float:
    value = record[key]
    if isinstance(value, str) and re.fullmatch(r"\d+,\d\d?", value):  # before three digits, a comma may group thousands
        value = value.replace(",", ".")
    try:
        seconds = msgspec.convert(value, float, strict=False)
    except msgspec.ValidationError:
        seconds = math.nan
    if not 0 <= seconds < 1e9:
        raise DataError(f"must be a non-negative number of seconds, got {format_value(value)}", field=key, value=value)
    return seconds


def _reconcile_timestamps(timestamps: dict[str, float]) -> float | None:
    """Return the first timestamp. Raises DataError if they differ by more than TIME_TOLERANCE_SECONDS."""
    if not timestamps:
        return None
    if max(timestamps.values()) - min(timestamps.values()) > TIME_TOLERANCE_SECONDS:
        raise DataError("specify conflicting segment boundaries: keep one", field=" and ".join(timestamps))
    return next(iter(timestamps.values()))
