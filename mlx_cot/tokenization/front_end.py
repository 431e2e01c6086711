"""The text front end: from written text to the text that a model reads, in training and in generation alike.

    lexicon -> typography -> verbalization -> the model's alphabet

Each stage tracks which written word every character came from, so that plans and edits can follow their words.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

from mlx_cot.errors import format_value
from mlx_cot.tokenization.lexicon import Lexicon
from mlx_cot.tokenization.sentences import PAUSE_MARK, find_sentence_starts
from mlx_cot.tokenization.verbalization import (
    MAY_NEED_VERBALIZATION,
    OPERATORS,
    UNKNOWN_LANGUAGE,
    WordContext,
    is_english,
    verbalize_word,
)
from mlx_cot.tokenization.words import NON_SPEECH_TAG, WordSpan, find_plan_words, find_words, normalize_unicode

_NO_ORIGIN = -1
_CONNECTIVES = ("e.g", "i.e", "vs")  # they never end a sentence
_NOT_PLAIN = re.compile(r"""[^A-Za-z ,.;:?!'"()-]|  |--|^ | $""")
_TYPOGRAPHY = {
    **dict.fromkeys("\u2018\u2019\u201a\u201b\u02bc\u2032\u00b4`", "'"),
    **dict.fromkeys("“”„‟«»″", '"'),
    **dict.fromkeys("\u2010\u2011\u2012", "-"),
    **dict.fromkeys("\u00ad\u200b\u200e\u200f\u2060\ufe0e\ufe0f\ufeff", ""),
    "…": "...",
    "―": "—",
}
_COMPATIBILITY_FORMS = "\ufb00-\ufb06\uff10-\uff19\uff21-\uff3a\uff41-\uff5a"  # ligatures; full-width letters, digits
_TYPOGRAPHIC_CHARACTER = re.compile(f"[{''.join(_TYPOGRAPHY)}{_COMPATIBILITY_FORMS}]")
_DASH = re.compile(r"-{2,}|(?<= )[-–](?= )|(?<!\d)–(?!\d)")
_SIGN_BEFORE_NUMBER = re.compile(r"(?<![^\s(])(?:[-−]\.?|\.)\Z")
# What a model reads in place of a mark that it was not trained on, in order of preference. Other marks are omitted.
_MARK_SUBSTITUTES = {"!": ".", "?": ".", ";": ",", ":": ",", "—": ",", "！": "。", "？": "。", "；": "，", "、": "，"}


class Replacement(NamedTuple):
    start: int
    stop: int
    text: str


class SpokenText(NamedTuple):
    """The `text` that a model reads, and its `words`. `origins` has the index in `written_words` of each of those."""

    text: str
    words: list[str]
    written_words: list[str]
    origins: list[int]

    def group_words(self) -> list[tuple[range, list[str]]]:
        """Pair indices in `written_words` with their spoken words. One that has none joins the one before it."""
        groups = [
            (origin, [word for _, word in pairs])
            for origin, pairs in groupby(zip(self.origins, self.words, strict=True), key=itemgetter(0))
        ]
        starts = [0, *(origin for origin, _ in groups[1:]), len(self.written_words)]
        return [(range(*bounds), words) for bounds, (_, words) in zip(pairwise(starts), groups, strict=False)]


class UnreadableTextError(ValueError):
    """A text has characters or phonemes that the model cannot read."""


@dataclass(frozen=True, kw_only=True)
class TextFrontEnd:
    """Converts written text for one model.

    Attributes:
        language: The language whose numbers and abbreviations are spelled out.
        normalizes: False for a pretrained model, which reads text as written. A lexicon still applies.
        splits_compounds: Whether "re-enter" is two words.
        is_known: Whether the model can read a character; None if it reads all.

    >>> spoken = TextFrontEnd(language="en").convert_text("Dr. Lee's 23 cats")
    >>> spoken.text, spoken.origins
    ("Doctor Lee's twenty three cats", [0, 1, 2, 2, 3])
    """

    language: str = UNKNOWN_LANGUAGE
    normalizes: bool = True
    splits_compounds: bool = False
    is_known: Callable[[str], bool] | None = field(default=None, compare=False)

    def convert_text(
        self, text: str, lexicon: Lexicon | None = None, spoken_forms: Mapping[int, str] | None = None
    ) -> SpokenText:
        """Return what the model reads for `text`. `spoken_forms` replaces written words, by index.

        Raises:
            UnreadableTextError: A letter, digit or symbol remains that the model cannot read.
        """
        text = normalize_unicode(text) if self.normalizes or lexicon else text
        written = find_plan_words(text, self.splits_compounds)
        tracked = _TrackedText(text, written)
        if spoken_forms:
            tracked.replace_spans(_apply_spoken_forms(text, written, spoken_forms))
        if lexicon:
            tracked.replace_spans(Replacement(*match) for match in lexicon.find_matches(tracked.text))
        if self.normalizes and not is_plain_text(tracked.text):
            _normalize_typography(tracked)
            if self.language != UNKNOWN_LANGUAGE:
                tracked.replace_spans(_verbalize_words(tracked.text, self.language))
            if is_english(self.language):
                tracked.substitute(f"[{''.join(OPERATORS)}]", lambda match: f" {OPERATORS[match[0]]} ")
            tracked.substitute(r"^ +| +$|(?<= ) +", "")
        if self.is_known:
            _restrict_to_alphabet(tracked, self.is_known)

        words = written if tracked.text == text else find_plan_words(tracked.text, self.splits_compounds)
        origins, origin = [], 0
        for word in words:  # a sign that became a word belongs to the written word before it
            origin = max(origin, tracked.origins[word.start])
            origins.append(origin)
        return SpokenText(tracked.text, [word.text for word in words], [word.text for word in written], origins)


def is_plain_text(text: str) -> bool:
    """Return True only if normalization leaves `text` unchanged. It is much faster than normalizing."""
    return not (_NOT_PLAIN.search(text) or " - " in text or MAY_NEED_VERBALIZATION.search(text))


class _TrackedText:
    """A `text` that is being rewritten, with the index of the written word that each character came from."""

    def __init__(self, text: str, words: list[WordSpan]) -> None:
        self.text, self.origins = text, [_NO_ORIGIN] * len(text)
        for index, word in enumerate(words):
            self.origins[word.start : word.stop] = [index] * (word.stop - word.start)

    def replace_spans(self, replacements: Iterable[Replacement]) -> None:
        """Apply `replacements`, which are in order and do not overlap."""
        pieces, origins, offset = [], [], 0
        for start, stop, text in replacements:
            origin = next((index for index in self.origins[start:stop] if index != _NO_ORIGIN), _NO_ORIGIN)
            pieces += [self.text[offset:start], text]
            origins += self.origins[offset:start] + [origin] * len(text)
            offset = stop
        self.text, self.origins = "".join(pieces) + self.text[offset:], origins + self.origins[offset:]

    def substitute(self, pattern: str | re.Pattern[str], replacement: str | Callable[[re.Match[str]], str]) -> None:
        self.replace_spans(
            Replacement(*match.span(), replacement if isinstance(replacement, str) else replacement(match))
            for match in re.finditer(pattern, self.text)
        )


def _apply_spoken_forms(text: str, words: list[WordSpan], spoken_forms: Mapping[int, str]) -> Iterator[Replacement]:
    sentence_starts = find_sentence_starts(text)
    for index, spoken in sorted(spoken_forms.items()):
        start, stop = words[index].start, words[index].stop
        yield Replacement(start, stop + _has_abbreviation_period(text, stop, sentence_starts), spoken)


def _normalize_typography(tracked: _TrackedText) -> None:
    tracked.substitute(
        _TYPOGRAPHIC_CHARACTER, lambda match: _TYPOGRAPHY.get(match[0], unicodedata.normalize("NFKC", match[0]))
    )
    tracked.substitute(r"\s{2,}|[^\S ]", " ")
    tracked.substitute(_DASH, "—")


def _verbalize_words(text: str, language: str) -> Iterator[Replacement]:
    words, sentence_starts = find_words(text), find_sentence_starts(text, language)

    def get_neighbor(index: int, other_index: int) -> str:
        if not 0 <= other_index < len(words):
            return ""
        first, second = words[min(index, other_index)], words[max(index, other_index)]
        gap = text[first.stop : second.start]
        return words[other_index].text if gap == " " or (gap == ". " and second.start not in sentence_starts) else ""

    offset = 0
    for index, (_, start, stop) in enumerate(words):
        if is_english(language) and re.match(r"[$£€]?\d", text[start:stop]):
            sign = _SIGN_BEFORE_NUMBER.search(text, offset, start)
            start = sign.start() if sign else start
        word, has_period = text[start:stop], text.startswith(".", stop)
        following = get_neighbor(index, index + 1)
        if not following and index + 1 < len(words) and text[stop : words[index + 1].start] == ". ":
            is_label = words[index + 1].text[0].isdigit() and word.isalpha() and word.lower() != "no"
            following = words[index + 1].text if is_label else ""
        spoken = verbalize_word(word, language, WordContext(get_neighbor(index, index - 1), following, has_period))
        is_initial = len(word) == 1 and word.isupper() and following[:1].isupper() and word != "I"
        if spoken != word or is_initial:
            is_number = word[-1].isdigit() and is_english(language)
            is_connective = has_period and word.lower() in _CONNECTIVES
            stop += is_connective or (not is_number and _has_abbreviation_period(text, stop, sentence_starts))
            yield Replacement(start, stop, spoken)
        offset = stop


def _has_abbreviation_period(text: str, offset: int, sentence_starts: set[int]) -> bool:
    """Return whether `text` has a period at `offset` that ends neither a sentence nor the text."""
    return bool(re.compile(r"\.(?:[,;:?!]| [^\W_])").match(text, offset)) and offset + 2 not in sentence_starts


def _restrict_to_alphabet(tracked: _TrackedText, is_known: Callable[[str], bool]) -> None:
    """Replace each unknown character by one that is spoken alike, and omit unknown marks and non-speech tags."""
    if not (unknown := {character for character in set(tracked.text) if not (character == " " or is_known(character))}):
        return
    tracked.substitute(
        NON_SPEECH_TAG, lambda tag: tag[0] if PAUSE_MARK.fullmatch(tag[0]) or unknown.isdisjoint(tag[0]) else " "
    )
    unknown &= set(PAUSE_MARK.sub("", tracked.text))
    substitutes = {character: _find_substitute(character, is_known) for character in unknown}
    if unreadable := sorted(character for character, substitute in substitutes.items() if substitute is None):
        names = ", ".join(f"{character!r} (U+{ord(character):04X})" for character in unreadable[:10])
        raise UnreadableTextError(
            f"the model was not trained on {names}{' and others' * (len(unreadable) > 10)}, "
            f"in {format_value(tracked.text)}: rewrite the text, or respell it with --lexicon"
        )
    words = find_words(tracked.text)
    inner_offsets = {offset for word in words for offset in range(word.start, word.stop)}

    def substitute_character(match: re.Match[str]) -> str:
        if len(match[0]) > 1:
            return match[0]  # a pause mark
        substitute = substitutes[match[0]] or ""
        if match.start() in inner_offsets:
            return " " if match[0] in "-/" and not substitute else substitute
        if match[0] == "—" or not substitute:  # the words on both sides must stay apart
            return substitute + " " * match.string[match.end() : match.end() + 1].isalnum()
        return substitute

    if unknown:
        tracked.substitute(f"{PAUSE_MARK.pattern}|[{re.escape(''.join(unknown))}]", substitute_character)
    tracked.substitute(r"^[ ,]+| +$| +(?=[ ,])", "")


def _find_substitute(character: str, is_known: Callable[[str], bool]) -> str | None:
    if unicodedata.category(character)[0] == "P" and character not in "&%#@":
        substitute = _MARK_SUBSTITUTES.get(character, "")
        return substitute if substitute and is_known(substitute) else ""
    base = "".join(part for part in unicodedata.normalize("NFD", character) if not "\u0300" <= part <= "\u036f")
    forms = (character.swapcase(), base, base.swapcase())
    return next((form for form in forms if all(map(is_known, form))), None)
