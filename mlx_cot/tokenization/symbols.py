"""Split a text into the symbols that a duration-based model reads: letters or phonemes, grouped by word."""

import importlib.util
import logging
import re
import unicodedata
from collections.abc import Collection
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from mlx_cot.errors import import_extra, warn_at_caller
from mlx_cot.tokenization.verbalization import is_english
from mlx_cot.tokenization.words import ENGLISH_SIGNS, find_plan_words, normalize_unicode

_STRESS_MARKS = {"ˈ": 1, "ˌ": 2}
_PUNCTUATION = re.compile(r"[.,;:?!…—。，？！]")
_UNREAD_MARKS = '"()[]{}*'  # they stand between words, and are not separators
_SEPARATOR_OFFSET = 0xF0000  # a private-use plane, so that a separator never equals a character of a word
_START = _SEPARATOR_OFFSET + ord("^")
QUESTION_MARKS = (_SEPARATOR_OFFSET + ord("?"), _SEPARATOR_OFFSET + ord("？"))


class SymbolSequence(NamedTuple):
    """A start symbol, then each word's symbols and one separator, which is its punctuation or a space.

    Attributes:
        symbols: Code points, shape (symbols,).
        stresses: 0 for none, 1 for primary and 2 for secondary stress, shape (symbols,).
        spans: Each word's start and stop in `symbols`, shape (1 + words, 2). The separator is at the stop. Entry 0
            is an empty word before the start symbol, whose pause is the leading silence.
    """

    symbols: np.ndarray
    stresses: np.ndarray
    spans: np.ndarray


def resolve_phoneme_language(phonemes: str | None, language: str) -> str | None:
    """Return the espeak-ng language for the option `phonemes`, or None for letters. It defaults by `language`."""
    if phonemes:
        return None if phonemes == "none" else phonemes
    if not is_english(language):
        return None
    if not importlib.util.find_spec("phonemizer"):
        warn_at_caller(
            "reading letters, which is less intelligible: install the phonemes extra, or pass --phonemes none"
        )
        return None
    return "en-us"


@lru_cache(maxsize=32_768)
def split_symbols(text: str, splits_compounds: bool = False, phonemes: str | None = None) -> SymbolSequence:
    """Split `text` into lowercase letters, or into phonemes if `phonemes` is an espeak-ng language such as "en-us".

    >>> split_symbols("Hi, you").spans.tolist()
    [[0, 0], [1, 3], [4, 7]]
    """
    text = normalize_unicode(text)
    words = find_plan_words(text, splits_compounds)
    symbols, stresses, spans = [_START], [0], [(0, 0)]
    for word, next_start in zip(words, [*(word.start for word in words[1:]), len(text)], strict=False):
        start, stress = len(symbols), 0
        for character in phonemize_word(word.text, phonemes) if phonemes else word.text.lower():
            if phonemes and character in _STRESS_MARKS:
                stress = _STRESS_MARKS[character]
            else:
                symbols.append(ord(character))
                stresses.append(stress)
                stress = 0
        spans.append((start, len(symbols)))
        punctuation = _PUNCTUATION.search(text, word.stop, next_start)
        symbols.append(_SEPARATOR_OFFSET + ord(punctuation[0] if punctuation else " "))
        stresses.append(0)
    return SymbolSequence(np.array(symbols, np.int32), np.array(stresses, np.int8), np.array(spans, np.int32))


def get_script(character: str) -> str:
    """Return the first word of the Unicode name of `character`, which for a letter is its script, such as LATIN."""
    return unicodedata.name(character, "").partition(" ")[0]


def is_known_character(character: str, symbols: Collection[int], scripts: Collection[str] | None) -> bool:
    """Whether a model with `symbols` can read `character`. A phoneme model reads `scripts`; else that is None."""
    if _PUNCTUATION.match(character):
        return _SEPARATOR_OFFSET + ord(character) in symbols
    if character in _UNREAD_MARKS:
        return True
    if scripts is None:
        return all(ord(letter) in symbols for letter in character.lower())
    if character.isalpha():
        return get_script(character) in scripts
    return unicodedata.category(character)[0] in "MP" or character.isdecimal() or character in ENGLISH_SIGNS


@lru_cache(maxsize=131_072)
def phonemize_word(word: str, language: str) -> str:
    """Return the IPA of one word. Words are phonemized singly because espeak-ng joins some, such as "of the"."""
    return "".join(load_espeak(language).phonemize([word], strip=True)).replace(" ", "")


@cache
def load_espeak(language: str) -> Any:
    loader = import_extra("espeakng_loader", "phonemes")
    wrapper = import_extra("phonemizer.backend.espeak.wrapper", "phonemes").EspeakWrapper
    wrapper.set_library(loader.get_library_path())
    wrapper.set_data_path(loader.get_data_path())
    backend = import_extra("phonemizer.backend", "phonemes").EspeakBackend
    if not backend.is_supported_language(language):
        raise ValueError(f"phonemes={language!r} is not an espeak-ng language. Use a code such as en-us, es or de.")
    logger = logging.Logger(__name__, logging.ERROR)  # it warns about each word that it reads as two, such as "21"
    return backend(language, with_stress=True, preserve_punctuation=True, language_switch="remove-flags", logger=logger)
