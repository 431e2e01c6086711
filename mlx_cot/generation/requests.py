"""Building a `GenerationRequest` from the user's keywords, and splitting it into chunks that a model can read."""

import dataclasses
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlx_cot.corpus.rows import read_plan_words
from mlx_cot.corpus.schema import MAX_TEXT_CHARACTERS
from mlx_cot.corpus.speech_schema import PROSODY_SIZE
from mlx_cot.errors import format_value
from mlx_cot.generation.edits import parse_prosody_edits
from mlx_cot.models.base import TAG_MODES, GenerationRequest, SpeechModel
from mlx_cot.plan import BIN_FRAMES, PlanWord, divide_frames, get_duration_bin
from mlx_cot.tokenization.front_end import SpokenText, UnreadableTextError
from mlx_cot.tokenization.lexicon import Lexicon
from mlx_cot.tokenization.sentences import split_at_pause_marks, split_text
from mlx_cot.tokenization.words import list_plan_words

SPEED_RANGE = (0.5, 2.0)

_KEYWORDS_BY_TAG = {"emotion_label": "emotion", "pace": "pace", "pitch": "pitch"}
_DEFAULT_CHUNK_BYTES = 250  # for a model whose statistics have no `longest_text`


def make_request(
    model: SpeechModel,
    text: str,
    *,
    speaker: int | str | None = None,
    prosody: Sequence[float] | None = None,
    reasoning: str | None = None,
    emotion: str | None = None,
    pace: str | None = None,
    pitch: str | None = None,
    plan: Any = None,
    durations: Sequence[int | None] | None = None,
    change: Mapping[str | int, str] | None = None,
    speed: float | None = None,
    lexicon: Lexicon | None = None,
    language: str | None = None,
    voice: np.ndarray | None = None,
    history: Sequence[Mapping[str, Any]] = (),
) -> GenerationRequest:
    """Validate `text` and the conditioning keywords that `Generator` documents. Unsupported ones raise ValueError."""
    capabilities = model.capabilities
    _validate_text(text, "text")
    if voice is not None and not capabilities.reference_voice:
        raise ValueError("this model takes no reference voice: pass speaker instead of voice")
    if history and not capabilities.dialogue:
        raise ValueError("this model takes no history: it is not a dialogue model")
    has_plan = plan is not None and not (isinstance(plan, list | tuple) and not plan)
    if (has_plan or change) and not capabilities.plan:
        raise ValueError(f"this model takes no plan or change: {_format_cot_mode(model)}")
    speed = 1.0 if speed is None else speed
    if not SPEED_RANGE[0] <= speed <= SPEED_RANGE[1]:
        raise ValueError(f"speed must be from {SPEED_RANGE[0]} to {SPEED_RANGE[1]}, got {speed}")
    spoken = _convert_text(model, text, lexicon, language)
    return GenerationRequest(
        text=spoken.text,
        word_numbers=[origin + 1 for origin in spoken.origins],
        speed=speed if capabilities.word_durations else 1.0,
        tempo=1.0 if capabilities.word_durations else speed,
        speaker=_resolve_speaker(model, speaker),
        prosody=_parse_prosody(model, prosody),
        reasoning=_parse_reasoning(model, reasoning),
        tags=_resolve_tags(model, {"emotion_label": emotion, "pace": pace, "pitch": pitch}),
        plan=_parse_plan(model, spoken, plan if has_plan else None, durations),
        edits=parse_prosody_edits(change or {}, spoken),
        voice=voice,
        history=history,
        splits_compounds=model.statistics.splits_compounds,
    )


def split_request(request: GenerationRequest, model: SpeechModel) -> list[GenerationRequest]:
    """Split `request` at pause marks, and into chunks no longer than the texts that `model` was trained on."""
    max_tokens = model.statistics.longest_text
    encode = model.spec.vocab.encode if max_tokens else str.encode
    parts = list(split_at_pause_marks(request.text))
    chunks: list[GenerationRequest] = []
    start, pause_seconds = 0, 0.0
    for part, seconds in parts:
        part = part if len(parts) == 1 else part.lstrip(" .,;:!?").strip()
        limit, language = max_tokens or _DEFAULT_CHUNK_BYTES, model.front_end.language
        for text in split_text(part, lambda text: len(encode(text)), limit, language) if list_plan_words(part) else ():
            stop = start + len(list_plan_words(text, request.splits_compounds))
            chunk = dataclasses.replace(
                request,
                text=text,
                word_numbers=request.word_numbers[start:stop],
                plan=request.plan[start:stop],
                edits={index - start: edit for index, edit in request.edits.items() if start <= index < stop},
                pause_before=pause_seconds,
            )
            chunks.append(chunk)
            start, pause_seconds = stop, 0.0
        pause_seconds += seconds
    return [*chunks[:-1], dataclasses.replace(chunks[-1], pause_after=pause_seconds)]


def get_plan_durations(request: GenerationRequest) -> list[int]:
    """Return the frame count of each word of `request.plan`: the explicit one, or else that of its duration bin."""
    return [frame_count or BIN_FRAMES[word.dur_bin] for word, frame_count in request.plan]


def _convert_text(model: SpeechModel, text: str, lexicon: Lexicon | None, language: str | None) -> SpokenText:
    front_end = dataclasses.replace(model.front_end, language=language) if language else model.front_end
    if language and not front_end.normalizes:
        raise ValueError(f"language={language!r} does not apply: a pretrained model reads the text as written")
    try:
        spoken = front_end.convert_text(text, lexicon)
    except UnreadableTextError:
        # A model whose training texts were not normalized may know "7" and not "seven".
        is_known = front_end.is_known
        if model.spec.options.get("text_language") or not (is_known and all(map(is_known, "".join(text.split())))):
            raise
        spoken = dataclasses.replace(front_end, normalizes=False).convert_text(text, lexicon)
    list(split_at_pause_marks(spoken.text))  # raises for an invalid mark
    if not spoken.words:
        raise ValueError(f"text has no word to speak: {format_value(text)}")
    model.validate_words(spoken.words)
    return spoken


def _format_cot_mode(model: SpeechModel) -> str:
    return f"it was trained with cot_mode={model.cot_mode!r}"


def _validate_text(text: Any, name: str) -> None:
    if not isinstance(text, str) or not text.strip() or text != text.encode(errors="replace").decode():
        raise ValueError(f"{name} must be Unicode and not empty, got {format_value(text)}")
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"{name} has {len(text):,} characters, but the limit is {MAX_TEXT_CHARACTERS:,}")


def _resolve_speaker(model: SpeechModel, speaker: int | str | None) -> int | None:
    if speaker is None:
        return model.statistics.default_speaker
    names_by_id = model.spec.speakers
    if isinstance(speaker, str):
        normalized = unicodedata.normalize("NFC", speaker).strip()
        if matching_ids := [speaker_id for speaker_id, name in names_by_id.items() if name == normalized]:
            return matching_ids[0]
        speaker = int(normalized) if normalized.removeprefix("-").isdecimal() else normalized
    if speaker == -1:
        return None
    if speaker not in names_by_id:
        unnamed_ids = [speaker_id for speaker_id, name in names_by_id.items() if not name]
        choices = [*filter(None, names_by_id.values()), *unnamed_ids]
        raise ValueError(f"this model has no speaker {speaker!r}: choose one of {format_value(choices)}")
    return int(speaker)


def _parse_prosody(model: SpeechModel, prosody: Sequence[float] | None) -> list[float] | None:
    is_required = model.capabilities.prosody_vector
    if is_required != (prosody is not None):
        raise ValueError(f"this model {'needs a' if is_required else 'takes no'} prosody vector (--prosody)")
    if prosody is None:
        return None
    if len(prosody) != PROSODY_SIZE or not np.isfinite(prosody).all():
        raise ValueError(f"prosody must be {PROSODY_SIZE} finite numbers, got {format_value(prosody)}")
    return [float(value) for value in prosody]


def _parse_reasoning(model: SpeechModel, reasoning: str | None) -> str | None:
    if not reasoning:
        return reasoning
    if not model.capabilities.reasoning:
        raise ValueError(f"this model takes no reasoning: {_format_cot_mode(model)}")
    _validate_text(reasoning, "reasoning")
    return reasoning.strip()


def _resolve_tags(model: SpeechModel, tags: dict[str, str | None]) -> dict[str, str]:
    """If any tag is set, the others take their most frequent value in the training data."""
    explicit_tags = {name: value for name, value in tags.items() if value is not None}
    if not explicit_tags:
        return {}
    if not model.capabilities.tags:
        cause = "its training rows had no tags" if model.cot_mode in TAG_MODES else _format_cot_mode(model)
        raise ValueError(f"this model takes no emotion, pace or pitch: {cause}")
    trained_values = model.statistics.tags or {}
    for name, value in explicit_tags.items():
        keyword = _KEYWORDS_BY_TAG[name]
        _validate_text(value, keyword)
        if name in trained_values and value not in trained_values[name]:
            choices = format_value(trained_values[name])
            warnings.warn(f"this model was not trained on {keyword}={value!r}, only on {choices}", stacklevel=2)
    return {name: values[0] for name, values in trained_values.items()} | explicit_tags


def _parse_plan(
    model: SpeechModel, spoken: SpokenText, plan: Any, durations: Sequence[int | None] | None
) -> list[tuple[PlanWord, int | None]]:
    entries = [] if plan is None else read_plan_words(plan, model.spec.frame_rate)
    if durations is not None:
        if len(durations) != len(entries):
            raise ValueError(f"durations has {len(durations)} entries, but plan has {len(entries)}")
        entries = read_plan_words([(word, frames) for (word, _), frames in zip(entries, durations, strict=True)])
    words = spoken.written_words
    if entries and len(entries) == len(words) and spoken.origins != list(range(len(words))):
        return _divide_entries(entries, spoken)
    if entries and len(entries) != len(spoken.words):
        raise ValueError(f"plan has {len(entries)} entries, but the text has {len(words)} words: {format_value(words)}")
    return entries


def _divide_entries(
    entries: list[tuple[PlanWord, int | None]], spoken: SpokenText
) -> list[tuple[PlanWord, int | None]]:
    """Convert one entry per written word to one per spoken word."""
    divided: list[tuple[PlanWord, int | None]] = []
    for written_indices, words in spoken.group_words():
        group = [entries[index] for index in written_indices]
        if len(group) == len(words) == 1:
            divided += group
            continue
        total_frames = sum(frame_count or BIN_FRAMES[word.dur_bin] for word, frame_count in group)
        for frame_count in divide_frames(total_frames, list(map(len, words))):
            divided.append((group[0][0]._replace(dur_bin=get_duration_bin(frame_count)), frame_count))
    return divided
