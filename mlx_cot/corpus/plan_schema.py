"""Parse a row's word-level prosody plan from any accepted representation."""

import math
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import UNSET, Meta, UnsetType

from mlx_cot.corpus.plan_matching import find_plan_mismatch
from mlx_cot.corpus.schema import (
    MAX_FRAMES,
    MAX_WORDS,
    collect_keys,
    convert_value,
    find_near_misses,
    make_near_miss_error,
    parse_embedded_json,
    to_json_value,
)
from mlx_cot.errors import DataError, format_value
from mlx_cot.plan import DURATION_BINS, ENERGY_BINS, UNVOICED, PlanWord

_MAX_SECONDS = 600
_MAX_REASON_LENGTH = 300
_PITCH_SYNONYMS = {"pitch_bin": ("pitch", "p", "f0", "f0_bin", "pitch_id", "pitch_idx", "pitch_index", "pitch_level")}
_LENGTH_SYNONYMS = {
    "dur_frames": ("frames", "n_frames", "num_frames", "duration_frames", "dur", "duration", "length"),
    "dur_s": ("seconds", "dur_sec", "dur_secs", "dur_seconds", "duration_s", "duration_seconds", "dur_ms"),
}
_WORDS_DESCRIPTION = f"a list of at most {MAX_WORDS:,} words"
_FIELD_DESCRIPTIONS = {
    "ok": "true or false",
    "dur_bin": f"an integer from 0 to {DURATION_BINS - 1}",
    "energy_bin": f"an integer from 0 to {ENERGY_BINS - 1}",
    "pitch_bin": f"an integer from 0 to {UNVOICED} ({UNVOICED} is unvoiced)",
    "dur_frames": f"an integer from 1 to {MAX_FRAMES:,}",
    "dur_s": f"a number of seconds from 0 to {_MAX_SECONDS}",
}


class PlanStatus(IntEnum):
    """Values of the `plan_status` column."""

    MISSING = 0
    USABLE = 1
    REJECTED = 2  # marked `"ok": false` by the aligner
    FAULTY = 3  # failed validation


class PlanWordFields(msgspec.Struct, gc=False):
    """One word of a plan, as stored in a row."""

    dur_bin: Annotated[int, Meta(ge=0, lt=DURATION_BINS)]
    energy_bin: Annotated[int, Meta(ge=0, lt=ENERGY_BINS)]
    pitch_bin: Annotated[int, Meta(ge=0, le=UNVOICED)] | UnsetType | None = UNSET
    dur_frames: Annotated[int, Meta(ge=1, le=MAX_FRAMES)] | None = None
    dur_s: Annotated[float, Meta(ge=0, le=_MAX_SECONDS)] | None = None
    start_frame: Any = None  # not used in batches, so not validated
    word: Any = None  # not validated; only compared with the prompt
    spoken: Any = None  # how the word was said, if that is not the default reading; used only with `text_language`


PlanWordList = Annotated[list[PlanWordFields], Meta(max_length=MAX_WORDS)]


class PlanFields(msgspec.Struct, gc=False):
    """The object form of a plan, which the fast decoder reads directly."""

    words: PlanWordList
    ok: bool | None = None
    reason: Any = None


class ParsedPlan(NamedTuple):
    """A packed plan. Errors are recorded instead of raised, because they matter only in the modes that use plans."""

    status: PlanStatus
    words: bytes = b""  # int32: pitch (-1 if unvoiced), duration and energy bin, then frames (0 if in seconds)
    seconds: bytes = b""  # float64, for each word that has no frames
    error: DataError | None = None  # why it is invalid or rejected; if it is usable, a near miss of pitch_bin
    has_pitch: bool = False  # whether any word has the key pitch_bin
    starts: bytes = b""  # int32: each word's start_frame, if all words have one
    mismatch: DataError | None = None  # set if the `word` labels of a usable plan differ from the prompt
    entries: Sequence[PlanWordFields] = ()  # of a usable plan


class _ExtractedWords(NamedTuple):
    """A plan's word list, with the path of the field that contained it."""

    words: list[PlanWordFields]
    field: str
    raw_words: Any = ()
    rejection: DataError | None = None


def read_plan(value: Any, field: str, prompt: str) -> ParsedPlan:
    """Parse the plan `value` from the row key `field`, and compare its word labels with `prompt`."""
    try:
        return _pack_plan(_extract_words(value, field), prompt)
    except DataError as error:
        return ParsedPlan(PlanStatus.FAULTY, error=error)


def read_plan_words(value: Any, frame_rate: float | None = None) -> list[tuple[PlanWord, int | None]]:
    """Parse a manually written plan, in which word durations are optional.

    Args:
        value: A plan in any form that a row accepts, a whole row, or a list of `PlanWord`s or `(PlanWord,
            frame_count)` pairs.
        frame_rate: Frames per second. Required if a word has only `dur_s`.

    Returns:
        Each word with its frame count, or with None if it has no duration.

    >>> read_plan_words('[{"pitch_bin": 3, "dur_bin": 2, "energy_bin": 1, "dur_s": 0.4}]', frame_rate=12.5)
    [(PlanWord(pitch_bin=3, dur_bin=2, energy_bin=1), 5)]
    """
    if isinstance(value, str) and value.strip():
        value = parse_embedded_json(value, "plan")
    if isinstance(value, Mapping) and "prompt" in value:
        value = value.get("plan")
    if isinstance(value, list | tuple):
        value = [_to_word_dict(word) for word in value]
    extracted = _extract_words(value, "plan")
    if extracted.rejection:
        raise extracted.rejection
    if not extracted.words:
        raise DataError("contains no usable plan", field="plan", kind="plan")
    has_lengths = not _LENGTH_SYNONYMS.keys().isdisjoint(collect_keys(extracted.raw_words))
    if error := _find_near_miss_error(
        extracted, _PITCH_SYNONYMS if has_lengths else _PITCH_SYNONYMS | _LENGTH_SYNONYMS
    ):
        raise error
    return [(_to_plan_word(word), _get_frame_count(word, frame_rate, extracted.field)) for word in extracted.words]


def read_plan_confidence(value: Any) -> float:
    """Return the `confidence` of the plan `value`, or NaN if it has none."""
    with suppress(DataError):  # `read_plan` reports it
        value = parse_embedded_json(value, "plan") if isinstance(value, str) else value
    confidence = to_json_value(value.get("confidence"), 0) if isinstance(value, Mapping) else None
    return confidence if isinstance(confidence, int | float) else math.nan


def _to_word_dict(word: Any) -> Any:
    if isinstance(word, PlanWord):
        return word._asdict()
    if isinstance(word, tuple | list) and len(word) == 2 and isinstance(word[0], PlanWord):
        return word[0]._asdict() | {"dur_frames": word[1]}
    return word


def _to_plan_word(word: PlanWordFields) -> PlanWord:
    pitch = word.pitch_bin
    return PlanWord(None if pitch is UNSET or pitch == UNVOICED else pitch, word.dur_bin, word.energy_bin)


def _get_frame_count(word: PlanWordFields, frame_rate: float | None, field: str) -> int | None:
    if word.dur_frames is not None or word.dur_s is None:
        return word.dur_frames
    if not frame_rate:
        reason = "has a word with only dur_s, which requires a frame rate: set dur_frames, or omit dur_s"
        raise DataError(reason, field=field, kind="frame rate")
    return max(1, round(word.dur_s * frame_rate))


def _extract_words(value: Any, field: str) -> _ExtractedWords:
    if isinstance(value, PlanFields):
        return (
            _make_rejection(value.reason, field)
            if value.ok is False
            else _ExtractedWords(value.words, f"{field}.words")
        )
    if isinstance(value, str):
        value = parse_embedded_json(value, field) if value.strip() else None
    if isinstance(value, Mapping):
        if convert_value(value.get("ok"), bool | None, _FIELD_DESCRIPTIONS, f"{field}.ok") is False:
            return _make_rejection(value.get("reason"), field)
        key = next((key for key in ("words", "plan") if to_json_value(value.get(key), 0) is not None), None)
        if key is None:
            if any(to_json_value(item, 0) is not None for item in value.values()):
                reason = f"has no 'words' or 'plan' list; its keys are {format_value(list(value))}"
                raise DataError(reason, field=field, kind="missing field")
            return _ExtractedWords([], field)
        value, field = value[key], f"{field}.{key}"
    if isinstance(value, list) and value and isinstance(value[0], PlanWordFields):
        return _ExtractedWords(value, field)
    words = convert_value(
        value, PlanWordList | None, {field.rpartition(".")[2]: _WORDS_DESCRIPTION, **_FIELD_DESCRIPTIONS}, field
    )
    return _ExtractedWords(words or [], field, raw_words=value if words else ())


def _make_rejection(reason: Any, field: str) -> _ExtractedWords:
    cause = reason[:_MAX_REASON_LENGTH] if isinstance(reason, str) and reason else "no reason is given"
    return _ExtractedWords([], field, rejection=DataError(f"was rejected: {cause}", field=field, kind="rejected plan"))


def _pack_plan(extracted: _ExtractedWords, prompt: str) -> ParsedPlan:
    if extracted.rejection:
        return ParsedPlan(PlanStatus.REJECTED, error=extracted.rejection)
    if not extracted.words:
        return ParsedPlan(PlanStatus.MISSING)
    values: list[int] = []
    seconds = []
    has_pitch = False
    for word in extracted.words:
        pitch, frames = word.pitch_bin, word.dur_frames
        if frames is None:
            if word.dur_s is None:
                field = f"{extracted.field}[{len(values) // 4}].dur_frames"
                raise DataError("is missing: set dur_frames or dur_s", field=field, kind="missing field")
            seconds.append(word.dur_s)
        if pitch is UNSET:
            pitch = None
        else:
            has_pitch = True
        values += (-1 if pitch is None or pitch == UNVOICED else pitch, word.dur_bin, word.energy_bin, frames or 0)
    near_miss = None if has_pitch else _find_near_miss_error(extracted, _PITCH_SYNONYMS)
    packed = struct.pack(f"{len(values)}i", *values)
    packed_seconds = struct.pack(f"{len(seconds)}d", *seconds)
    mismatch = find_plan_mismatch(prompt, [word.word for word in extracted.words], extracted.field)
    starts = _pack_start_frames(extracted.words)
    return ParsedPlan(
        PlanStatus.USABLE, packed, packed_seconds, near_miss, has_pitch, starts, mismatch, extracted.words
    )


def _pack_start_frames(words: list[PlanWordFields]) -> bytes:
    if words[0].start_frame is None:
        return b""
    starts = [word.start_frame for word in words]
    if all(type(start) in (int, float) and 0 <= start <= MAX_FRAMES for start in starts):
        return struct.pack(f"{len(starts)}i", *map(round, starts))
    return b""


def _find_near_miss_error(extracted: _ExtractedWords, optional_keys: Mapping[str, tuple[str, ...]]) -> DataError | None:
    for expected_key, actual_key in find_near_misses(collect_keys(extracted.raw_words), optional_keys).items():
        return make_near_miss_error(expected_key, actual_key, f"{extracted.field}[].{actual_key}")
    return None
