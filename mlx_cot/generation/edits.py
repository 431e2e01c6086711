"""The user's changes to a plan: prosody edits such as {"never": "higher"}, and speed."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from mlx_cot.errors import format_value
from mlx_cot.models.base import GenerationRequest, ProsodyEdit, ReasoningBlock
from mlx_cot.plan import BIN_FRAMES, DURATION_BINS, ENERGY_BINS, PITCH_BINS, PlanWord, divide_frames, get_duration_bin
from mlx_cot.tokenization.front_end import SpokenText

_EDITS_BY_TERM = {
    "higher": ProsodyEdit(pitch=5),
    "lower": ProsodyEdit(pitch=-5),
    "longer": ProsodyEdit(duration=3),
    "shorter": ProsodyEdit(duration=-3),
    "louder": ProsodyEdit(energy=3),
    "softer": ProsodyEdit(energy=-3),
}
_SCALES_BY_MODIFIER = {"much": 2.0, "slightly": 0.4}


def parse_prosody_edits(changes: Mapping[str | int, str], spoken: SpokenText) -> dict[int, ProsodyEdit]:
    """Return `changes` by index into `spoken.words`. An edit of a written word applies to all its spoken words.

    A key is a word that occurs once, or a written word's number, counted from 1: 3, "#3", or "3" if unambiguous.
    """
    edits = {}
    for key, description in changes.items():
        for index in _find_word_indices(key, spoken):
            if index in edits:
                raise ValueError(
                    f"two keys of change, {format_value(list(changes))}, refer to the same word: merge them"
                )
            edits[index] = _parse_edit(description)
    return edits


def apply_plan_changes(block: ReasoningBlock, request: GenerationRequest) -> None:
    """Apply the speed of `request`, then its edits, to `block.plan` and `block.durations`. Bins are clipped."""
    if request.speed != 1:
        block.durations = scale_durations(block.durations, request.speed)
        pairs = zip(block.plan, block.durations, strict=True)
        block.plan = [word._replace(dur_bin=get_duration_bin(frame_count)) for word, frame_count in pairs]
    for index, edit in request.edits.items():
        pitch_bin, duration_bin, energy_bin = block.plan[index]
        if edit.pitch:
            pitch_bin = _shift_bin(PITCH_BINS // 2 if pitch_bin is None else pitch_bin, edit.pitch, PITCH_BINS)
        duration_bin = _shift_bin(duration_bin, edit.duration, DURATION_BINS)
        block.plan[index] = PlanWord(pitch_bin, duration_bin, _shift_bin(energy_bin, edit.energy, ENERGY_BINS))
        if edit.duration:
            block.durations[index] = BIN_FRAMES[duration_bin]


def scale_durations(durations: Sequence[int], speed: float, minimum: int = 1) -> list[int]:
    """Return `durations`, in frames, for speech that is `speed` times as fast."""
    return divide_frames(sum(durations) / speed, durations, minimum)


def _shift_bin(index: int, offset: int, bin_count: int) -> int:
    return min(max(index + offset, 0), bin_count - 1)


def _find_word_indices(key: str | int, spoken: SpokenText) -> list[int]:
    written_words = spoken.written_words
    name = _fold_word(key) if isinstance(key, str) else ""
    numbers = {number for number, word in enumerate(written_words, 1) if _fold_word(word) == name}
    if re.fullmatch(r"#\d{1,9}", name):
        numbers, key = set(), int(name[1:])
    elif re.fullmatch(r"\d{1,9}", name):
        key = int(name)
    if type(key) is int and 1 <= key <= len(written_words):
        numbers.add(key)

    if numbers:
        indices = [index for index, origin in enumerate(spoken.origins) if origin + 1 in numbers]
    else:  # a word that only the spoken text has
        indices = [index for index, word in enumerate(spoken.words) if _fold_word(word) == name]
        numbers = {spoken.origins[index] + 1 for index in indices}
    if len(numbers) > 1:
        choices = " or ".join(f"'#{number}' ({written_words[number - 1]})" for number in sorted(numbers)[:10])
        raise ValueError(f"change: {name!r} can mean {len(numbers)} words of the text: write {choices}")
    if not indices:
        raise ValueError(
            f"change: the text has no word {format_value(key)}. "
            f"Its {len(written_words)} words are {format_value(written_words)}"
        )
    return indices


def _fold_word(word: str) -> str:
    return unicodedata.normalize("NFKC", word).strip().replace("’", "'").casefold()


def _parse_edit(description: str) -> ProsodyEdit:
    terms = [term for term in re.split(r"[\s,]+", str(description).lower()) if term not in ("", "and")]
    if not terms or terms[-1] not in _EDITS_BY_TERM or not set(terms) <= {*_EDITS_BY_TERM, *_SCALES_BY_MODIFIER}:
        raise ValueError(
            f"invalid change {format_value(description)}: use {', '.join(_EDITS_BY_TERM)}, with much or slightly"
        )
    edit, scale = ProsodyEdit(), 1.0
    for term in terms:
        if term in _SCALES_BY_MODIFIER:
            scale = _SCALES_BY_MODIFIER[term]
        else:
            pairs = zip(edit, _EDITS_BY_TERM[term], strict=True)
            edit, scale = ProsodyEdit(*(total + round(scale * offset) for total, offset in pairs)), 1.0
    return edit
