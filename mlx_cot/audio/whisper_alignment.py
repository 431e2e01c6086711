"""Word alignment from Whisper's cross-attention, for speech that the CTC model cannot align."""

import re

import numpy as np

from mlx_cot.audio.asr import EncodedWindow, WhisperASR
from mlx_cot.audio.forced_alignment import Alignment
from mlx_cot.audio.waveform import BLOCK_SECONDS, find_runs, is_audible
from mlx_cot.tokenization.words import NO_TAG, NON_SPEECH_TAG, blank_matches, find_words, normalize_unicode

_PAUSE_BLOCKS = 8  # a longer silence is excluded from a word's span
LEAD_SECONDS = 0.06  # the offset of Whisper's attention ahead of CTC emissions


def align_by_whisper(
    asr_model: WhisperASR,
    window: EncodedWindow,
    levels: np.ndarray,
    text: str,
    language: str,
    tag_pattern: re.Pattern[str] = NON_SPEECH_TAG,
) -> Alignment:
    """Align `text` to `window`, whose block `levels` are in dB. Mismatches are on Whisper's scale, not CTC's."""
    spoken_text = " ".join(blank_matches(normalize_unicode(text), tag_pattern).split())
    words = find_words(spoken_text, NO_TAG)
    if not words:
        return Alignment(failure="the transcript has no words")
    character_alignment = asr_model.align_text(window, language, _format_for_whisper(spoken_text))
    if character_alignment is None:
        return Alignment(failure="the transcript exceeds Whisper's token limit: lower --max-seconds")
    audible = is_audible(levels)
    starts = np.array([character_alignment.starts[word.start] for word in words]) + LEAD_SECONDS
    ends = np.array([character_alignment.ends[word.stop - 1] for word in words]) + LEAD_SECONDS
    starts[0] -= LEAD_SECONDS
    blocks = _resolve_overlaps(np.rint(np.column_stack([starts, ends]) / BLOCK_SECONDS).astype(int), len(levels))
    if blocks is None:
        return Alignment(failure="the audio is too short for the transcript's word count")
    spans = np.array([_trim_pauses(audible, start, stop) for start, stop in blocks]) * BLOCK_SECONDS
    mismatches = np.array([character_alignment.mismatches[word.start : word.stop].sum() for word in words])
    return Alignment(
        words=tuple(word.text for word in words),
        spans=tuple(map(tuple, spans.round(2).tolist())),
        mismatches=tuple(mismatches.tolist()),
        confidence=float(np.exp(-mismatches).mean()),
    )


def _format_for_whisper(text: str) -> str:
    """Lowercase all-caps `text` and append a period, which absorbs trailing silence. Offsets are preserved."""
    if text.isupper():
        text = text[0] + "".join(character.lower()[0] for character in text[1:])
    return text + "." if text[-1].isalnum() else text


def _resolve_overlaps(spans: np.ndarray, blocks: int) -> list[tuple[int, int]] | None:
    """Return ordered, disjoint `spans` of at least one block each, or None if they do not fit in `blocks`."""
    if len(spans) > blocks:
        return None
    result = []
    earliest = 0
    for index, (start, stop) in enumerate(spans.tolist()):
        latest = blocks - (len(spans) - 1 - index)
        start = min(max(start, earliest), latest - 1)
        earliest = min(max(stop, start + 1), latest)
        result.append((start, earliest))
    return result


def _trim_pauses(audible: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """Return the span without the adjacent pauses, which Whisper assigns to a word."""
    runs: list[tuple[int, int]] = []
    for first, last in find_runs(audible[start:stop]):
        if runs and first - runs[-1][1] < _PAUSE_BLOCKS:
            first = runs.pop()[0]
        runs.append((first, last))
    if not runs:
        return start, stop
    # A word, such as a long number, may contain a pause. Only a short run at either end belongs to a neighbor.
    longest = max(last - first for first, last in runs)
    main_runs = [(first, last) for first, last in runs if last - first > longest / 2]
    return start + main_runs[0][0], start + main_runs[-1][1]
