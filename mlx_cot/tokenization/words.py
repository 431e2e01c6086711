"""The definition of a word, and of a non-speech tag such as [laughs], which is not one."""

import re
import unicodedata
from typing import NamedTuple

ENGLISH_SIGNS = {"&": ["and"], "%": ["percent"], "+": ["plus"], "=": ["equals"], "@": ["at"]}
ENGLISH_SIGNS |= {"#": ["pound", "hash", "number"], "*": ["star", "asterisk"]}
ENGLISH_SIGNS |= {"$": ["dollars"], "£": ["pounds"], "€": ["euros"]}

UNSPACED = "\u3041-\u30ff\u3400-\u9fff"  # kana and Han: each character is a word
_WORD = re.compile(rf"[{UNSPACED}][\u3099\u309a]?|[^\s{UNSPACED}]+")
_INSIDE_COMPOUND = re.compile(r"(?<=[\w\u0300-\u036f])[-./\u2010\u2011](?=\w)")
_BREAK = re.compile(r"[\u2014\u2026]|--|\.\.\.")

_VOCALIZATION_STEMS = (
    "laugh|chuckl|giggl|sigh|cough|gasp|groan|sniff|snif|sneez|breath|inhal|exhal|yawn|sob|scream|whistl|burp"
)
_VOCALIZATION_STEMS += "|mumbl|hum|humm|clap|clapp|sing|paus|whisper|beep|cry|cri|snor|grunt"
_NON_SPEECH_EVENT = rf"(?:{_VOCALIZATION_STEMS})(?:e|s|es|ing|ter)?"
_NON_SPEECH_EVENT += r"|clear(?:s|ing)? (?:\w+ )?throat|applause|music|noise|silence|inaudible"
_EVENT_PHRASE = rf"(?:\w+ )?(?:{_NON_SPEECH_EVENT})(?: \w+ly)?"
_IN_BRACKETS = r"\[[^\[\]]{1,60}\]|<[^\s\d<>][^<>]{0,60}>|\{\{?[^{}]{1,60}\}\}?|【[^【】]{1,60}】|［[^［］]{1,60}］"
_IN_PARENTHESES = r"\([^()]{1,60}\)|（[^（）]{1,60}）"
_IN_ASTERISKS = r"(?<![\w*])\*{1,2}[^\s*](?:[^*]{0,58}[^\s*])?\*{1,2}(?![\w*])"
# Prose uses parentheses too, and asterisks for emphasis, so those are a tag only when they name a non-speech event.
NON_SPEECH_TAG = re.compile(
    rf"{_IN_BRACKETS}|[(（] ?{_EVENT_PHRASE} ?[)）]|\*{{1,2}}(?:{_EVENT_PHRASE}| {_EVENT_PHRASE} )\*{{1,2}}",
    re.IGNORECASE,
)
ANY_BRACKETED_TEXT = re.compile(rf"{NON_SPEECH_TAG.pattern}|{_IN_PARENTHESES}|{_IN_ASTERISKS}", re.IGNORECASE)
NO_TAG = re.compile(r"(?!)")
# Splitting a text inside one of these spans changes its words.
INDIVISIBLE_SPAN = re.compile(rf"{NON_SPEECH_TAG.pattern}|{_IN_ASTERISKS}", re.IGNORECASE)
SPAN_OPENING_MARK = re.compile(r"[\[<{(*【［（]")


class WordSpan(NamedTuple):
    """A word without surrounding punctuation, and its character offsets in the text."""

    text: str
    start: int
    stop: int


def normalize_unicode(text: str) -> str:
    """Return `text` in NFC form."""
    return unicodedata.normalize("NFC", text)


def blank_matches(text: str, pattern: re.Pattern[str]) -> str:
    """Replace each match of `pattern` with spaces, which preserves character offsets."""
    return pattern.sub(lambda match: " " * len(match[0]), text)


def find_words(text: str, notes: re.Pattern[str] = NON_SPEECH_TAG) -> list[WordSpan]:
    """Return the spoken words of `text`, skipping the tags that `notes` matches. Language-independent."""
    words = []
    # The asterisks of *emphasis* are not spoken, unlike the one in "press *".
    spoken_text = re.sub(_IN_ASTERISKS, lambda match: match[0].replace("*", " "), blank_matches(text, notes))
    for token in _WORD.finditer(blank_matches(spoken_text, _BREAK)):
        indices = [index for index, c in enumerate(token[0], token.start()) if is_spoken(c) or c in ENGLISH_SIGNS]
        if indices:
            words.append(WordSpan(text[indices[0] : indices[-1] + 1], indices[0], indices[-1] + 1))
    return words


def find_plan_words(text: str, splits_compounds: bool = False) -> list[WordSpan]:
    """Return the words that have a plan entry. `prepare` keeps "re-enter" and "A.M." whole; other tools split them."""
    return find_words(_INSIDE_COMPOUND.sub(" ", text) if splits_compounds else text)


def list_plan_words(text: str, splits_compounds: bool = False) -> list[str]:
    """Return the words of `find_plan_words`, in NFC form.

    >>> list_plan_words("[S1] Well-known (coughs) metadata (and more).")
    ['Well-known', 'metadata', 'and', 'more']
    """
    return [word.text for word in find_plan_words(normalize_unicode(text), splits_compounds)]


def is_spoken(character: str) -> bool:
    """Return whether `character` is a letter, a combining mark or a number."""
    return unicodedata.category(character)[0] in "LMN" and not "\ufe00" <= character <= "\ufe0f"  # variation selectors
