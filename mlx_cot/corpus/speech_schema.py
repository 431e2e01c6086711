"""The row schema of the flat and frame layouts."""

import json
import struct
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta
from xxhash import xxh3_64_intdigest

from mlx_cot.corpus.plan_schema import ParsedPlan, PlanFields, PlanStatus, PlanWordList, read_plan
from mlx_cot.corpus.rows import join_tags
from mlx_cot.corpus.schema import (
    CODE_DESCRIPTION,
    MAX_FRAMES,
    MAX_LEVELS,
    MAX_SPEAKER,
    MAX_TEXT_CHARACTERS,
    TEXT,
    Code,
    Schema,
    SpeakerId,
    Text,
    convert_value,
    encode_utf8,
    hash_codec_weights,
    hash_recording,
    is_published_meta,
    make_missing_field_error,
    read_codec_name,
    to_code_array,
    to_code_grid,
    to_json_value,
)
from mlx_cot.corpus.spoken_plans import normalize_row
from mlx_cot.errors import DataError, format_value
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.storage.columns import Chunk, Columns
from mlx_cot.storage.ragged import Ragged

PROSODY_SIZE = 6
NO_SPEAKER = -1
# A row's texts, in order. Tags are tokenized twice: with and without the space that follows prose.
PROMPT_TEXT, PROSE_TEXT, TAGS_TEXT, SPACED_TAGS_TEXT = range(4)
TEXTS_PER_ROW = 4

_FLOAT32_MAX = float(np.finfo(np.float32).max)


# Each key has a boolean column has_<key>. Reasoning is tested before think tags are stripped.
_PRESENCE_KEYS = ("reasoning", "emotion_label", "pace", "pitch", "prosody_vec", "pitch_bin")

_SYNONYMS: dict[str, tuple[str, ...]] = {
    "residual_codes": (
        "residual_tokens",
        "residuals",
        "residual",
        "residual_levels",
        "acoustic_codes",
        "acoustic_tokens",
    ),
    "reasoning": ("cot", "think", "thinking", "thought", "chain_of_thought", "rationale"),
    "emotion_label": ("emotion", "emo", "emotion_tag"),
    "pace": ("pace_label", "pace_tag"),
    "pitch": ("pitch_label", "pitch_tag"),
    "speaker": ("speaker_name",),
    "speaker_id": ("spk_id", "spk", "speaker_index"),
    "prosody_vec": ("prosody_vector",),
    "codec": ("codec_name",),
}
_PLAN_SYNONYMS = ("plan", "prosody_plan", "word_plan")
_FIELD_DESCRIPTIONS = {
    **dict.fromkeys(("prompt", "reasoning", "emotion_label", "pace", "pitch"), TEXT),
    "speech_tokens": "a list of codes, one for each frame",
    "speech_tokens[]": f"{CODE_DESCRIPTION} (further levels belong in residual_codes)",
    "residual_codes": "a list of levels",
    "residual_codes[]": "a level: a list of codes, one for each frame",
    "residual_codes[][]": CODE_DESCRIPTION,
    "speaker_id": f"an integer from 0 to {MAX_SPEAKER}, or null",
    "prosody_vec": f"a list of {PROSODY_SIZE} numbers",
    "prosody_vec[]": "a finite number",
}


class _SpeechFields(msgspec.Struct, gc=False):
    prompt: Text
    speech_tokens: list[Code]
    residual_codes: list[list[Code]] | None = None
    reasoning: Text | None = None
    emotion_label: Text | None = None
    pace: Text | None = None
    pitch: Text | None = None
    speaker: Any = None
    speaker_id: SpeakerId | None = None
    prosody_vec: list[Annotated[float, Meta(ge=-_FLOAT32_MAX, le=_FLOAT32_MAX)]] | None = None
    id: Any = None
    codec: Any = None
    codec_weights: Any = None
    meta: Any = None


class SpeechRow(NamedTuple):
    """A parsed utterance."""

    codes: bytes  # uint16 (frames, levels)
    texts: tuple[bytes, ...]
    key: int  # hash of the prompt and codes
    digest: int  # hash of everything that can reach a batch
    id: Any
    levels: np.ndarray  # uint16 (levels, frames)
    recordings: bytes
    presence: tuple[bool, ...]  # for each of _PRESENCE_KEYS
    speaker: int
    speaker_name: bytes
    prosody: bytes
    codec: bytes
    codec_weights: int
    plan: ParsedPlan
    written_prompt: bytes  # empty unless normalization changed the prompt


class SpeechSchema(Schema):
    """Parses single-utterance rows, reading the prosody plan from the key `plan_field`.

    With a `text_language`, prompts are normalized. A row's `key` and `digest` remain those of the row as written.
    """

    def __init__(self, plan_field: str = "plan", text_language: str | None = None) -> None:
        if plan_field in _SpeechFields.__struct_fields__:
            raise ValueError(f"plan_field cannot be {plan_field!r}, which is a reserved field")
        self.plan_field, self._text_language = plan_field, text_language
        self.fingerprint = compute_digest("speech", plan_field, text_language)
        self.fields = (*_SpeechFields.__struct_fields__, plan_field)
        self.optional_keys: Mapping[str, tuple[str, ...]] = _SYNONYMS | {plan_field: _PLAN_SYNONYMS}

    def make_struct(self) -> type[msgspec.Struct]:
        plan = ("plan", PlanFields | PlanWordList | None, msgspec.field(default=None, name=self.plan_field))
        return msgspec.defstruct("Row", [plan], bases=(_SpeechFields,))

    def parse_struct(self, fields: Any) -> SpeechRow | None:
        if is_published_meta(fields.meta):
            return None
        row = self._make_row(fields, fields.plan)
        if row.plan.words and not row.plan.has_pitch:
            return None  # only the slow path can detect a near miss of pitch_bin
        return row

    def parse_record(self, record: Mapping[str, Any]) -> SpeechRow:
        present = {key: value for key, value in record.items() if value is not None}
        if "conversations" in record and "speech_tokens" not in present:
            reason = "this is a dialogue corpus: open it with DialogueDataset, or --layout dialogue"
            raise DataError(reason, field="conversations", kind="other layout")
        for name in ("prompt", "speech_tokens"):
            if name not in present:
                raise make_missing_field_error(name, record)
        known_fields = {name: present[name] for name in _SpeechFields.__struct_fields__ if name in present}
        ndims = {"speech_tokens": 1, "residual_codes": 2}
        code_arrays = {
            name: codes
            for name, ndim in ndims.items()
            if (codes := to_code_array(known_fields.get(name), ndim)) is not None
        }
        fields = convert_value(known_fields | {name: [] for name in code_arrays}, _SpeechFields, _FIELD_DESCRIPTIONS)
        for name, codes in code_arrays.items():
            setattr(fields, name, codes)
        return self._make_row(fields, present.get(self.plan_field))

    def _make_row(self, fields: _SpeechFields, plan_value: Any) -> SpeechRow:
        levels = _stack_levels(fields.speech_tokens, () if fields.residual_codes is None else fields.residual_codes)
        vector = fields.prosody_vec or [0.0] * PROSODY_SIZE
        if len(vector) != PROSODY_SIZE:
            reason = f"must have {PROSODY_SIZE} numbers, not {len(vector)}"
            raise DataError(reason, field="prosody_vec", value=vector, kind="wrong size")
        prosody = struct.pack("6f", *vector)
        reasoning = (fields.reasoning or "").strip()
        tag_text = join_tags(fields.emotion_label, fields.pace, fields.pitch)
        tags = encode_utf8(_strip_think_tags(tag_text), "emotion_label, pace or pitch")
        prompt, prose = encode_utf8(fields.prompt, "prompt"), encode_utf8(_strip_think_tags(reasoning), "reasoning")
        speaker = NO_SPEAKER if fields.speaker_id is None else fields.speaker_id
        plan = read_plan(plan_value, self.plan_field, fields.prompt)
        has_tags = (bool(fields.emotion_label), bool(fields.pace), bool(fields.pitch))
        presence = (bool(reasoning), *has_tags, bool(fields.prosody_vec), plan.has_pitch)

        # Saved states and splits depend on exactly these bytes.
        codes = levels.T.tobytes()
        key = xxh3_64_intdigest(codes, xxh3_64_intdigest(prompt))
        presence_bits = (1 if reasoning else 0) + (2 if any(has_tags) else 0) + (4 if fields.prosody_vec else 0)
        metadata = b"\0".join((prose, tags, b"%d %d" % (presence_bits, speaker), prosody, plan.words, plan.seconds))
        spoken_prompt = prompt
        if self._text_language:
            spoken_text, plan = normalize_row(fields.prompt, plan, self._text_language, self.plan_field)
            spoken_prompt = spoken_text.encode()
        return SpeechRow(
            codes,
            (spoken_prompt, prose, tags, b" " + tags),
            key,
            xxh3_64_intdigest(metadata, key),
            fields.id,
            levels,
            hash_recording(levels),
            presence,
            speaker,
            b"" if fields.speaker is None else _read_speaker_name(fields.speaker),
            prosody,
            read_codec_name(fields.codec),
            hash_codec_weights(fields.codec_weights),
            plan,
            b"" if spoken_prompt == prompt else prompt,
        )

    def find_rows_with(self, columns: Columns, key: str) -> np.ndarray:
        if key == self.plan_field:
            return columns["plan_status"] != PlanStatus.MISSING
        if key == "residual_codes":
            return columns.get_ragged("peaks").sizes > 1
        if key in ("speaker", "speaker_id"):
            return (columns["speaker"] != NO_SPEAKER) | (columns.get_ragged("speaker_name").sizes > 0)
        if key == "codec":
            return columns.get_ragged("codec").sizes > 0
        return columns[f"has_{key}"]

    def make_columns(self, rows: Sequence[SpeechRow]) -> Chunk:
        plans = [row.plan for row in rows]
        words = Ragged.from_bytes([plan.words for plan in plans], np.int32)
        table = words.values.reshape(-1, 4)
        presence = np.array([row.presence for row in rows], bool).reshape(-1, len(_PRESENCE_KEYS))
        return {
            "frames": np.array([row.levels.shape[1] for row in rows], np.int32),
            "peaks": _compute_max_codes([row.levels for row in rows]),
            **{f"has_{key}": presence[:, index] for index, key in enumerate(_PRESENCE_KEYS)},
            "speaker": np.array([row.speaker for row in rows], np.int32),
            "speaker_name": Ragged.from_bytes([row.speaker_name for row in rows]),
            "speaker_name_key": np.array([xxh3_64_intdigest(row.speaker_name) for row in rows], np.uint64),
            "prosody": np.frombuffer(b"".join([row.prosody for row in rows]), np.float32),
            "plan_status": np.array([plan.status for plan in plans], np.uint8),
            "plan_bins": table[:, :3].astype(np.int8),
            "plan_frames": Ragged(table[:, 3], words.starts // 4),
            "plan_seconds": Ragged.from_bytes([plan.seconds for plan in plans], np.float64),
            "plan_starts": Ragged.from_bytes([plan.starts for plan in plans], np.int32),
            "codec_weights": np.array([row.codec_weights for row in rows], np.uint64),
            "written_prompt": Ragged.from_bytes([row.written_prompt for row in rows]),
            "plan_faults": _pack_errors([plan.error for plan in plans]),
            "plan_mismatches": _pack_errors([plan.mismatch for plan in plans]),
        }


def _pack_errors(errors: list[DataError | None]) -> Ragged:
    return Ragged.from_bytes([json.dumps(error.to_dict()).encode() if error else b"" for error in errors])


def _compute_max_codes(grids: list[np.ndarray]) -> Ragged:
    """Return the highest code of each level of each row. Each of `grids` has shape (levels, frames)."""
    levels, frames = np.array([grid.shape for grid in grids], np.int64).reshape(-1, 2).T
    codes = np.frombuffer(b"".join([grid.tobytes() for grid in grids]), np.uint16)
    by_level = Ragged.from_sizes(codes, frames.repeat(levels))
    return Ragged.from_sizes(np.maximum.reduceat(codes, by_level.starts[:-1]), levels)


def normalize_speaker_name(name: str) -> str:
    """Return `name` stripped and in Unicode NFC, the form in which speaker names are compared."""
    return unicodedata.normalize("NFC", name.strip())


def _read_speaker_name(value: Any) -> bytes:
    name: Any = value if isinstance(value, str) else to_json_value(value, 0)
    if name is None:
        return b""
    if type(name) in (int, float) and abs(name) < 2**63 and name == int(name):
        name = str(int(name))
    if not isinstance(name, str) or len(name) > MAX_TEXT_CHARACTERS:
        reason = f"must be a name, or null, not {format_value(value)}"
        raise DataError(reason, field="speaker", value=value, kind="wrong type")
    return encode_utf8(normalize_speaker_name(name), "speaker")


def _strip_think_tags(text: str) -> str:
    return text.replace("<THINK>", "").replace("</THINK>", "").strip()


def _stack_levels(first_level: Sequence[int], residuals: Sequence[Sequence[int]]) -> np.ndarray:
    """Validate the lengths of the RVQ levels and stack them to uint16 of shape (levels, frames)."""
    frames = len(first_level)
    if not frames:
        raise DataError("has no frames: remove the row", field="speech_tokens", value=[], kind="no frames")
    if frames > MAX_FRAMES:
        reason = f"has {frames:,} frames, over the limit of {MAX_FRAMES:,}: split the recording"
        raise DataError(reason, field="speech_tokens", value=frames, kind="limit")
    if isinstance(residuals, np.ndarray) and residuals.shape[1] == frames and len(residuals) < MAX_LEVELS:
        return np.concatenate([np.asarray([first_level], np.uint16), residuals])
    levels = [first_level, *residuals]
    for index, level in enumerate(levels[1:]):
        if len(level) != frames:
            if len(residuals) == frames and len(set(map(len, residuals))) == 1:
                reason = f"is transposed, {frames} frames of {len(level)} levels: write one list for each level"
                raise DataError(reason, field="residual_codes", kind="transposed levels")
            reason = (
                f"has {len(level)} frames, but speech_tokens has {frames}: levels must have equal lengths, not ragged"
            )
            raise DataError(reason, field=f"residual_codes[{index}]", value=len(level), kind="ragged levels")
    if len(levels) > MAX_LEVELS:
        reason = f"results in {len(levels):,} levels, over the limit of {MAX_LEVELS}"
        raise DataError(reason, field="residual_codes", value=len(levels), kind="limit")
    return to_code_grid(levels)
