"""The row schema of the dialogue layout: MOSS-TTS-Realtime's fine-tuning JSONL."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from mlx_cot.corpus.schema import (
    CODE_DESCRIPTION,
    MAX_FRAMES,
    MAX_LEVELS,
    TEXT,
    Code,
    Schema,
    Text,
    convert_value,
    encode_utf8,
    hash_codec_weights,
    hash_recording,
    make_missing_field_error,
    read_codec_name,
    to_code_array,
    to_code_grid,
    to_json_value,
)
from mlx_cot.errors import DataError, format_value
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.storage.columns import Chunk, Columns
from mlx_cot.storage.ragged import Ragged
from mlx_cot.tokenization.front_end import TextFrontEnd

ROLES = ("user", "assistant")
USER, ASSISTANT = range(2)

Frames = list[list[Code]]
_FIELD_DESCRIPTIONS = {
    "conversations": "a list of turns",
    "role": "'user' or 'assistant'",
    "text": TEXT,
    **dict.fromkeys(("audio_codes", "ref_audio_codes"), "a list of frames"),
    **dict.fromkeys(("audio_codes[]", "ref_audio_codes[]"), "a frame: a list of codes, one for each codebook"),
    **dict.fromkeys(("audio_codes[][]", "ref_audio_codes[][]"), CODE_DESCRIPTION),
}
_SYNONYMS = {
    "ref_audio_codes": (
        "ref_codes",
        "ref_audio_tokens",
        "reference_codes",
        "reference_audio_codes",
        "prompt_audio_tokens",
        "prompt_audio_codes",
        "voice_codes",
    ),
    "codec": ("codec_name",),
}


class _TurnFields(msgspec.Struct, gc=False):
    role: str
    text: Text | None = None
    audio_codes: Frames | None = None


class _DialogueFields(msgspec.Struct, gc=False):
    conversations: list[_TurnFields]
    ref_audio_codes: Frames | None = None
    ref_wav: Any = None
    id: Any = None
    codec: Any = None
    codec_weights: Any = None


class DialogueRow(NamedTuple):
    """A parsed conversation."""

    codes: bytes  # uint16 (frames, channels): the reference audio, then each turn
    texts: tuple[bytes, ...]
    key: int  # hash of the texts and codes
    digest: int  # hash of everything that can reach a batch
    id: Any
    voice_frames: int
    roles: bytes
    turn_frames: list[int]
    peak: int  # highest code
    codec: bytes
    codec_weights: int
    recordings: bytes  # of each turn
    reference_hashes: bytes  # of ref_audio_codes; empty if the row has none
    shapes: list[tuple[int, int]]  # input shapes: the reference audio, if any, then each turn


class DialogueSchema(Schema):
    """Parses conversations, keeping the first `channels` codebooks. A final user turn is dropped."""

    def __init__(self, channels: int, text_language: str | None = None) -> None:
        self.channels = channels
        self._front_end = TextFrontEnd(language=text_language) if text_language else None
        self.fingerprint = compute_digest("dialogue", channels, text_language)
        self.fields: tuple[str, ...] = _DialogueFields.__struct_fields__
        self.optional_keys: Mapping[str, tuple[str, ...]] = _SYNONYMS

    def make_struct(self) -> type[msgspec.Struct]:
        return _DialogueFields

    def parse_record(self, record: Mapping[str, Any]) -> DialogueRow:
        if record.get("conversations") is None:
            if "speech_tokens" in record:
                reason = "this is not a dialogue corpus: open it with FrameDataset or FlatDataset (--layout frames)"
                raise DataError(reason, field="speech_tokens", kind="other layout")
            raise make_missing_field_error("conversations", record)
        known_fields = {name: record[name] for name in self.fields if name in record}
        turns = to_json_value(known_fields["conversations"], 0)
        if not isinstance(turns, list) or not all(isinstance(turn, Mapping) for turn in turns):
            return self.parse_struct(convert_value(known_fields, _DialogueFields, _FIELD_DESCRIPTIONS))
        # Valid code arrays bypass convert_value(), which would turn them into lists.
        voice = to_code_array(known_fields.get("ref_audio_codes"), 2)
        arrays = [to_code_array(turn.get("audio_codes"), 2) for turn in turns]
        pairs = zip(turns, arrays, strict=True)
        known_fields["conversations"] = [
            turn if codes is None else {**turn, "audio_codes": None} for turn, codes in pairs
        ]
        fields = convert_value(
            known_fields if voice is None else known_fields | {"ref_audio_codes": None},
            _DialogueFields,
            _FIELD_DESCRIPTIONS,
        )
        for turn, codes in zip(fields.conversations, arrays, strict=True):
            turn.audio_codes = turn.audio_codes if codes is None else codes
        fields.ref_audio_codes = fields.ref_audio_codes if voice is None else voice
        return self.parse_struct(fields)

    def parse_struct(self, fields: _DialogueFields) -> DialogueRow:
        turns = fields.conversations
        roles = [read_role(turn.role, f"conversations[{index}].role") for index, turn in enumerate(turns)]
        if ASSISTANT not in roles:
            reason = "has no assistant turn, so it has no training target: remove the row"
            raise DataError(reason, field="conversations", kind="nothing to learn")
        if roles[-1] == USER:
            turns, roles = turns[:-1], roles[:-1]
        texts = tuple(read_text(turn.text, f"conversations[{index}].text") for index, turn in enumerate(turns))
        audio = [
            read_frames(turn.audio_codes, self.channels, f"conversations[{index}].audio_codes")
            for index, turn in enumerate(turns)
        ]
        voice = np.empty((0, self.channels), np.uint16)
        if fields.ref_audio_codes is not None and len(fields.ref_audio_codes):
            voice = read_frames(fields.ref_audio_codes, self.channels, "ref_audio_codes")
        elif to_json_value(fields.ref_wav, 0) not in (None, ""):
            reason = "is missing although ref_wav is set: encode that file, or remove ref_wav"
            raise DataError(reason, field="ref_audio_codes", kind="missing field")
        grid = np.concatenate([voice, *audio])
        codes, frames = grid.tobytes(), [len(turn) for turn in audio]
        key = xxh3_64_intdigest(codes, xxh3_64_intdigest(b"\0".join(texts)))
        digest = xxh3_64_intdigest(repr((roles, frames)).encode(), key)
        if self._front_end:
            texts = tuple(self._front_end.convert_text(text.decode()).text.encode() for text in texts)
        raw_codes: list[Any] = [turn.audio_codes for turn in turns]
        if len(voice):
            raw_codes.insert(0, fields.ref_audio_codes)
        return DialogueRow(
            codes=codes,
            texts=texts,
            key=key,
            digest=digest,
            id=fields.id,
            voice_frames=len(voice),
            roles=bytes(roles),
            turn_frames=frames,
            peak=int(grid.max()),
            codec=read_codec_name(fields.codec),
            codec_weights=hash_codec_weights(fields.codec_weights),
            recordings=b"".join(hash_recording(turn.T) for turn in audio),
            reference_hashes=hash_recording(voice.T) if len(voice) else b"",
            shapes=[(len(block), len(block[0])) for block in raw_codes],
        )

    def find_rows_with(self, columns: Columns, key: str) -> np.ndarray:
        return columns.get_ragged("codec").sizes > 0 if key == "codec" else columns["voice_frames"] > 0

    def make_columns(self, rows: Sequence[DialogueRow]) -> Chunk:
        lengths, widths = np.array([shape for row in rows for shape in row.shapes], np.int32).reshape(-1, 2).T
        return {
            "block_lengths": Ragged.from_sizes(lengths, [len(row.shapes) for row in rows]),
            "block_widths": widths,
            "codec_weights": np.array([row.codec_weights for row in rows], np.uint64),
            "voice_frames": np.array([row.voice_frames for row in rows], np.int32),
            "reference_hashes": Ragged.from_bytes([row.reference_hashes for row in rows], np.uint64),
            "roles": Ragged.from_bytes([row.roles for row in rows]),
            "turn_frames": np.array([frames for row in rows for frames in row.turn_frames], np.int32),
            "peak": np.array([row.peak for row in rows], np.uint16),
        }


def read_role(role: Any, field: str) -> int:
    """Return the index of `role` in `ROLES`. `field` is its path, for errors."""
    name = role.strip().lower() if isinstance(role, str) else None
    if name not in ROLES:
        raise DataError(
            f"must be 'user' or 'assistant', not {format_value(role)}", field=field, value=role, kind="role"
        )
    return ROLES.index(name)


def read_text(text: Any, field: str) -> bytes:
    """Validate a turn's transcript `text` and return it as UTF-8. `field` is its path, for errors."""
    if text is None:
        raise DataError("is missing: put the transcript under this key", field=field, kind="missing field")
    if not isinstance(text, str) or not text.strip():
        raise DataError(
            f"must be a non-empty transcript, not {format_value(text)}", field=field, value=text, kind="no text"
        )
    return encode_utf8(text, field)


def read_frames(frames: Any, channels: int, field: str) -> np.ndarray:
    """Validate the shape of `frames`, (frames, codebooks), and return its first `channels` codebooks as uint16."""
    if frames is None or not len(frames):
        raise DataError("has no frames: encode the turn's audio first", field=field, kind="no frames")
    if len(frames) > MAX_FRAMES or len(frames[0]) > MAX_LEVELS:
        reason = f"has {len(frames):,} frames of {len(frames[0]):,} codes, over the limit of {MAX_FRAMES:,} frames of"
        raise DataError(
            f"{reason} {MAX_LEVELS}; if it is transposed, write a list per frame", field=field, kind="limit"
        )
    is_array = isinstance(frames, np.ndarray)
    if not is_array and len(widths := set(map(len, frames))) > 1:
        reason = f"is ragged, with frames of {min(widths)} to {max(widths)} codes: every frame requires every codebook"
        raise DataError(reason, field=field, kind="ragged levels")
    if len(frames[0]) < channels:
        reason = (
            f"has {len(frames[0])} codes in a frame, but {channels} are required; if it is transposed, write a list"
        )
        raise DataError(f"{reason} per frame", field=field, value=len(frames[0]), kind="level count")
    return (frames if is_array else to_code_grid(frames))[:, :channels]
