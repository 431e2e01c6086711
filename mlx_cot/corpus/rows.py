"""Build rows in the format that the datasets read."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mlx_cot.codecs import Codec
from mlx_cot.corpus.plan_schema import read_plan_words
from mlx_cot.plan import UNVOICED, PlanWord

__all__ = ["dialogue_row", "join_tags", "read_plan_words", "speech_row", "split_tags"]

type PlanWordInput = tuple[PlanWord, int] | Mapping[str, Any]

_TAGS_PATTERN = re.compile(
    r"(?P<prose>.*) ?EMO=(?P<emotion_label>.+?) PACE=(?P<pace>.+?) PITCH=(?P<pitch>.+)", re.DOTALL
)


def join_tags(emotion_label: str | None = None, pace: str | None = None, pitch: str | None = None) -> str:
    """Format the style tags as they appear in a think block. Missing tags get their defaults."""
    return f"EMO={emotion_label or 'neutral'} PACE={pace or 'normal'} PITCH={pitch or 'normal'}"


def split_tags(think: str) -> tuple[str, dict[str, str]]:
    """Split the think block `think` into its prose and a dict of its style tags.

    >>> split_tags("Calm. " + join_tags(pace="slow"))
    ('Calm.', {'emotion_label': 'neutral', 'pace': 'slow', 'pitch': 'normal'})
    """
    match = _TAGS_PATTERN.fullmatch(think)
    if not match:
        return think.strip(), {}
    tags = match.groupdict()
    return tags.pop("prose").strip(), tags


def speech_row(
    prompt: str,
    codes: ArrayLike,
    *,
    id: str | None = None,
    speaker: str | None = None,
    speaker_id: int | None = None,
    reasoning: str | None = None,
    tags: Mapping[str, str] | None = None,
    prosody: Iterable[float] | None = None,
    plan: Iterable[PlanWordInput] | None = None,
    plan_confidence: float | None = None,
    plan_rejection: str | None = None,
    codec: Codec | str | None = None,
    fields: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Build a JSON-serializable row for the flat and frame layouts. None and empty values are omitted.

    Args:
        prompt: The transcript.
        codes: RVQ codes, integers of shape (frames, levels).
        id: Row identifier, for messages and views.
        speaker: Speaker name.
        speaker_id: Speaker index.
        reasoning: Prose of the think block.
        tags: Any of `emotion_label`, `pace` and `pitch`.
        prosody: The six values of `prosody_vec`.
        plan: For each word, a `(PlanWord, frame_count)` pair or a dict in the file format.
        plan_confidence: Alignment confidence, stored with the plan.
        plan_rejection: If set, the plan is written as rejected, with this reason.
        codec: The codec that produced `codes`, or its name.
        fields: Additional keys. They override `tags` and `reasoning`.

    >>> speech_row("Hi", [[7, 1], [8, 2]], codec="mimi")
    {'prompt': 'Hi', 'codec': 'mimi', 'speech_tokens': [7, 8], 'residual_codes': [[1, 2]]}
    """
    first_level, *residuals = _to_code_matrix(codes).T.tolist()
    row = {
        "id": id,
        "prompt": prompt,
        "speaker": speaker,
        "speaker_id": None if speaker_id is None else int(speaker_id),
        "reasoning": reasoning or None,
        **(tags or {}),
        **(fields or {}),
    }
    audio_fields = {
        "prosody_vec": None if prosody is None else [float(value) for value in prosody],
        "plan": _serialize_plan(plan or (), plan_confidence, plan_rejection),
        "codec": _get_codec_name(codec),
        "speech_tokens": first_level,
        "residual_codes": residuals or None,
    }
    return _drop_none(row) | _drop_none(audio_fields)


def dialogue_row(
    turns: Iterable[Sequence[Any] | Mapping[str, Any]],
    voice: ArrayLike | None = None,
    codec: Codec | str | None = None,
    *,
    id: str | None = None,
    speaker: str | None = None,
    fields: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Build a JSON-serializable row for the dialogue layout. All codes have shape (frames, levels).

    Args:
        turns: `(role, text, codes)` tuples, or dicts with `role`, `text` and `audio_codes`.
        voice: Codes of the reference audio for voice cloning.
        codec: The codec that produced the codes, or its name.
        id: Row identifier, for messages and views.
        speaker: Speaker name.
        fields: Additional keys.

    >>> dialogue_row([("assistant", "Hi", [[7, 1]])])
    {'conversations': [{'role': 'assistant', 'text': 'Hi', 'audio_codes': [[7, 1]]}]}
    """
    conversations = []
    for turn in turns:
        if not isinstance(turn, Mapping):
            turn = dict(zip(("role", "text", "audio_codes"), turn, strict=True))
        conversations.append({**turn, "audio_codes": _to_code_matrix(turn["audio_codes"]).tolist()})
    audio_fields = {
        "codec": _get_codec_name(codec),
        "conversations": conversations,
        "ref_audio_codes": None if voice is None else _to_code_matrix(voice).tolist(),
    }
    return _drop_none({"id": id, "speaker": speaker, **(fields or {})}) | _drop_none(audio_fields)


def _to_code_matrix(codes: ArrayLike) -> np.ndarray:
    grid = np.asarray(codes)
    if grid.ndim != 2 or not grid.shape[1] or (grid.size and grid.dtype.kind not in "iu"):
        raise ValueError(f"codes must be integers of shape (frames, levels), got {grid.dtype} of shape {grid.shape}")
    return grid


def _serialize_plan(
    words: Iterable[PlanWordInput], confidence: float | None, rejection: str | None
) -> dict[str, Any] | None:
    if rejection:
        return {"ok": False, "reason": rejection, "words": []}
    serialized = [_serialize_word(word) for word in words]
    if not serialized:
        return None
    return _drop_none({"ok": True, "confidence": confidence, "words": serialized})


def _serialize_word(word: PlanWordInput) -> dict[str, Any]:
    if isinstance(word, Mapping):
        return dict(word)
    bins, frames = word
    return {
        "pitch_bin": UNVOICED if bins.pitch_bin is None else int(bins.pitch_bin),
        "dur_bin": int(bins.dur_bin),
        "energy_bin": int(bins.energy_bin),
        "dur_frames": int(frames),
    }


def _get_codec_name(codec: Codec | str | None) -> str | None:
    return codec.name if isinstance(codec, Codec) else codec


def _drop_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
