"""Text similarity between a transcript and a hypothesis, after text normalization and romanization."""

import re
from difflib import SequenceMatcher
from itertools import accumulate
from typing import Any, NamedTuple

from mlx_cot.errors import import_extra
from mlx_cot.tokenization.spelling import list_spellings, spell_words
from mlx_cot.tokenization.words import (
    ANY_BRACKETED_TEXT,
    NO_TAG,
    NON_SPEECH_TAG,
    find_words,
    is_spoken,
    normalize_unicode,
)

_MAX_COINCIDENTAL_LETTERS = 2  # shorter matches occur by chance


class _UniversalAlphabet:
    def __contains__(self, character: str) -> bool:
        return is_spoken(character) and character == character.lower()


_LETTERS: Any = _UniversalAlphabet()


class WordDifference(NamedTuple):
    """A differing region: the transcript's word indices, the hypothesis there, and the count of differing letters."""

    words: range
    hypothesis: str
    letters: int


class TextComparison(NamedTuple):
    """`similarity` is the fraction of letters that two texts share in order, from 0 to 1."""

    similarity: float
    differences: list[WordDifference]
    text_letters: int
    hypothesis_letters: int


def romanize_text(text: str) -> str:
    """Transliterate `text` to lowercase ASCII, so that accents and script variants (as in Chinese) compare equal."""
    return re.sub("[^a-z0-9]", "", import_extra("anyascii", "audio").anyascii(text).lower())


def compare_texts(
    text: str, hypothesis: str, language: str, tag_pattern: re.Pattern[str] = NON_SPEECH_TAG
) -> TextComparison:
    """Compare `text` with `hypothesis`, ignoring matches of `tag_pattern` in `text`."""
    reference_words = [word.text for word in find_words(normalize_unicode(text), tag_pattern)]
    hypothesis_words = [word.text for word in find_words(normalize_unicode(hypothesis), NO_TAG)]
    hypothesis_spellings = _spell_out_words(
        hypothesis_words, language, " ".join(_spell_out_words(reference_words, language, hypothesis.lower()))
    )
    reference_spellings = _spell_out_words(reference_words, language, " ".join(hypothesis_spellings))
    comparisons = [_compare_spellings(reference_spellings, hypothesis_spellings)]
    if len(reference_words) == 1:  # "q" may be transcribed as "cue"
        comparisons += [
            _compare_spellings([spelling], hypothesis_spellings)
            for spelling in list_spellings(reference_words[0], _LETTERS, language)
        ]
    if len(hypothesis_words) == 1:
        comparisons += [
            _compare_spellings(reference_spellings, [spelling])
            for spelling in list_spellings(hypothesis_words[0], _LETTERS, language)
        ]
    return max(comparisons, key=lambda comparison: comparison.similarity)


def select_tag_pattern(text: str, hypothesis: str, language: str) -> re.Pattern[str]:
    """Return the non-speech tag pattern that fits `hypothesis` best, since bracketed text may or may not be spoken."""
    if not ANY_BRACKETED_TEXT.search(text):
        return NON_SPEECH_TAG
    return max(
        (NON_SPEECH_TAG, ANY_BRACKETED_TEXT, NO_TAG),
        key=lambda tag_pattern: compare_texts(text, hypothesis, language, tag_pattern).similarity,
    )


def _spell_out_words(words: list[str], language: str, context: str) -> list[str]:
    spellings = spell_words(words, _LETTERS, language, context)
    return [spelling or word for spelling, word in zip(spellings, words, strict=True)]


def _compare_spellings(words: list[str], hypothesis_words: list[str]) -> TextComparison:
    spellings = [romanize_text(word) for word in words]
    letters, hypothesis = "".join(spellings), romanize_text("".join(hypothesis_words))
    matcher = SequenceMatcher(None, letters, hypothesis, autojunk=False)
    ends = list(accumulate(map(len, spellings)))
    differences = []
    reference_index = hypothesis_index = coincidental_count = 0
    for reference_start, hypothesis_start, size in matcher.get_matching_blocks():
        has_gap = reference_start > reference_index or hypothesis_start > hypothesis_index
        if has_gap and 0 < size <= _MAX_COINCIDENTAL_LETTERS:
            coincidental_count += size
            continue
        if has_gap:
            first = sum(end < reference_index for end in ends)
            last = sum(end <= reference_start for end in ends)
            count = max(reference_start - reference_index, hypothesis_start - hypothesis_index) - coincidental_count
            differences.append(
                WordDifference(
                    range(first, min(last + 1, len(words))), hypothesis[hypothesis_index:hypothesis_start], count
                )
            )
        reference_index, hypothesis_index, coincidental_count = reference_start + size, hypothesis_start + size, 0
    return TextComparison(
        matcher.ratio() if letters and hypothesis else 0.0, differences, len(letters), len(hypothesis)
    )
