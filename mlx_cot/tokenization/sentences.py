"""Sentence segmentation, and splitting of long text into chunks that fit a model's training length."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import sentencex

from mlx_cot.errors import format_value
from mlx_cot.tokenization.words import INDIVISIBLE_SPAN, NON_SPEECH_TAG, UNSPACED, WordSpan, blank_matches, find_words

PAUSE_MARK = re.compile(r"\[(?i:pause(?:[\s:=]+(\d*\.?\d+)\s*(ms|s)?)?)\]")

_DEFAULT_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.5, 60
_ENCLOSING_MARK = re.compile(r"[\"“”„«»()「」『』]|(?<!\w)['‘’]|['‘’](?!\w)")
_CLAUSE_START = re.compile(r"(?<=[,;:،؛]\s)|(?<=[—，；：、])")
_WORD_START = re.compile(rf"(?<=\s)|(?<=[{UNSPACED}])")
_SENTENCE_END_PATTERN = re.compile(r"[.!?…。！？؟۔।։።]")
_CLAUSE_END_PATTERN = re.compile(r"[,;:—，；：、،]")
_OPENING_MARK_PATTERN = re.compile(r"\s+(?=[\[<(\"“«„¿¡–—-])|(?=[「『“])|\s+(?=\S*$)")


class Punctuation(NamedTuple):
    """The punctuation between two words. `is_abbreviation` means that its period may belong to the first word."""

    ends_sentence: bool
    ends_clause: bool
    is_abbreviation: bool


def classify_punctuation(text: str, before: WordSpan, after: WordSpan) -> Punctuation:
    """Classify the characters of `text` between two adjacent words, ignoring non-speech tags."""
    between = blank_matches(text[before.stop : after.start], NON_SPEECH_TAG)
    return Punctuation(
        ends_sentence=bool(_SENTENCE_END_PATTERN.search(between)),
        ends_clause=bool(_CLAUSE_END_PATTERN.search(between)),
        is_abbreviation=between.startswith(".") and _may_be_abbreviation(before.text),
    )


def _may_be_abbreviation(word: str) -> bool:
    is_initial = len(word) == 1 and word.isupper()
    return is_initial or not all(find_sentence_starts(f"{word}. Xu", language) for language in ("en", "es"))


def find_split_offset(text: str, before: WordSpan, after: WordSpan) -> int:
    """Return the offset that keeps closing marks with `before`, and opening marks and tags with `after`."""
    match = _OPENING_MARK_PATTERN.search(text[before.stop : after.start])
    return before.stop + match.start() if match else after.start


def find_sentence_starts(text: str, language: str = "en") -> set[int]:
    """Return the offset of each sentence of `text` but the first. A line break ends none."""
    unwrapped = re.sub(r"\s", " ", text)
    starts = {boundary["start_index"] for boundary in sentencex.get_sentence_boundaries(language, unwrapped)}
    return starts - {0}


def split_sentences(text: str, language: str = "en") -> list[str]:
    """Split `text` into sentences that each have a word. They concatenate to `text`."""
    return _split_at_offsets(text, find_sentence_starts(text, language))


def split_at_pause_marks(text: str) -> Iterator[tuple[str, float]]:
    """Yield each part of `text` between pause marks, such as [pause 1.5s], with the seconds of the mark after it."""
    offset = 0
    for mark in PAUSE_MARK.finditer(text):
        seconds = float(mark[1] or _DEFAULT_PAUSE_SECONDS) / (1000 if (mark[2] or "").lower() == "ms" else 1)
        if seconds > _MAX_PAUSE_SECONDS:
            raise ValueError(f"{format_value(mark[0])} is longer than the limit of {_MAX_PAUSE_SECONDS} s")
        yield text[offset : mark.start()], seconds
        offset = mark.end()
    yield text[offset:], 0.0


def split_text(text: str, get_size: Callable[[str], int], limit: int, language: str = "en") -> list[str]:
    """Split `text` at sentence, else clause, else word boundaries into chunks with `get_size(chunk) <= limit`.

    The chunks have the same words as `text`. One exceeds `limit` only if it has a single word or tag.
    """
    if get_size(text) <= limit:
        return [text]
    boundary_finders: list[Callable[[str], set[int]]] = [
        lambda text: find_sentence_starts(text, language),
        lambda text: find_sentence_starts(blank_matches(text, _ENCLOSING_MARK), language),  # within a quotation
        lambda text: {match.start() for match in _CLAUSE_START.finditer(text)},
        lambda text: {match.start() for match in _WORD_START.finditer(text)},
    ]

    def split_recursively(text: str, level: int) -> list[str]:
        if get_size(text.strip()) <= limit:
            return [text]
        segments = _split_at_offsets(text, boundary_finders[level](text))
        if level + 1 == len(boundary_finders):
            return _pack_evenly(segments, get_size, limit)
        groups = _pack_greedily(segments, get_size, limit)
        return [chunk for group in groups for chunk in split_recursively(group, level + 1)]

    return [chunk.strip() for chunk in split_recursively(text, 0)]


def _split_at_offsets(text: str, offsets: set[int]) -> list[str]:
    """Split `text` once in each gap between two words that contains any of `offsets`, but not inside a tag."""
    inner_offsets = {index for span in INDIVISIBLE_SPAN.finditer(text) for index in range(span.start() + 1, span.end())}
    cuts = [0]
    for before, after in pairwise(find_words(text)):
        if candidates := offsets.intersection(range(before.stop, after.start + 1)) - inner_offsets:
            cut = find_split_offset(text, before, after)
            cuts.append(min(candidates) if cut in inner_offsets else cut)
    return [text[start:stop] for start, stop in pairwise([*cuts, len(text)])]


def _pack_greedily(segments: list[str], get_size: Callable[[str], int], limit: int) -> list[str]:
    groups = segments[:1]
    for segment in segments[1:]:
        if get_size((groups[-1] + segment).strip()) <= limit:
            groups[-1] += segment
        else:
            groups.append(segment)
    return groups


def _pack_evenly(words: list[str], get_size: Callable[[str], int], limit: int) -> list[str]:
    """Pack `words` into the fewest chunks, of similar sizes, so that the last chunk is not a single word."""
    count = len(_pack_greedily(words, get_size, limit))
    lower_bound, upper_bound = 0, limit
    while upper_bound - lower_bound > 1:
        middle = (lower_bound + upper_bound) // 2
        if len(_pack_greedily(words, get_size, middle)) > count:
            lower_bound = middle
        else:
            upper_bound = middle
    return _pack_greedily(words, get_size, upper_bound)
