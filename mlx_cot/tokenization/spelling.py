"""Candidate spellings of a transcript's words for forced alignment.

A written word may have several verbalizations. The audio selects among them, so an incorrect candidate is harmless.
"""

import contextlib
import re
import string
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import product

from mlx_cot.tokenization.front_end import TextFrontEnd
from mlx_cot.tokenization.verbalization import (
    AMOUNT,
    CURRENCIES,
    MAX_GRAMMAR_CHARACTERS,
    NUMBER_STYLES,
    SCALES,
    WordContext,
    load_grammar,
    verbalize_decade,
    verbalize_numbers,
    verbalize_word,
)
from mlx_cot.tokenization.words import ENGLISH_SIGNS, is_spoken, list_plan_words

_ABBREVIATIONS = {"dr": ["doctor", "drive"], "st": ["saint", "street"], "ok": ["okay"]}
_NAMES = "ay bee see dee ee eff gee aitch eye jay kay el em en oh pee cue are ess tea you vee double-you ex why zee"
_LETTER_NAMES = dict(zip(string.ascii_lowercase, _NAMES.split(), strict=True))
_APOSTROPHES = str.maketrans("\u2018\u2019\u02bc`", "''''")


def split_words(text: str, language: str) -> list[str]:
    """Return `list_plan_words(text)` without the symbols that have no verbalization in `language`."""
    return [word for word in list_plan_words(text) if language.startswith("en") or any(map(is_spoken, word))]


def spell_words(words: Sequence[str], alphabet: Collection[str], language: str, hypothesis: str) -> list[str]:
    """Apply `spell_word` to each of `words`, with "" for a word that `alphabet` cannot represent."""
    spellings = []
    previous_spelling = ""
    for previous, word in zip(["", *words], words, strict=False):
        previous_spelling = spell_word(word, alphabet, language, hypothesis, previous_spelling, previous) or ""
        spellings.append(previous_spelling)
    return spellings


def spell_word(
    word: str,
    alphabet: Collection[str],
    language: str,
    hypothesis: str,
    previous_spelling: str = "",
    previous: str = "",
) -> str | None:
    """Return the verbalization of `word` that best matches `hypothesis`, or None if `alphabet` can represent none.

    Args:
        word: The written word. It may have several verbalizations, such as 1984 as a year or a cardinal.
        alphabet: The characters of the CTC vocabulary.
        language: The language code.
        hypothesis: The recognized characters of the audio.
        previous_spelling: The spelling of the preceding word. A long recording may contain several verbalizations,
            so a tie goes to the one that follows it in `hypothesis`.
        previous: The preceding word, as written.
    """
    spellings = _spell_verbalizations(list_verbalizations(word, language, previous), alphabet)
    if len(spellings) < 2:
        return next(iter(spellings), None)

    def score_spelling(spelling: str) -> tuple[float, bool, int]:
        match_length = SequenceMatcher(None, spelling, hypothesis, autojunk=False).find_longest_match().size
        return match_length / len(spelling), f"{previous_spelling} {spelling}" in f" {hypothesis}", match_length

    return max(spellings, key=score_spelling)


def find_other_readings(
    text: str, words: Sequence[str], spellings: Sequence[str], language: str
) -> tuple[str | None, ...]:
    """For each of the `words` of `text`, return its spelling if the front end verbalizes it otherwise, else None."""
    spoken = TextFrontEnd(language=language).convert_text(text)
    if spoken.written_words != list(words):
        return ()
    defaults = {indices[0]: "".join(group) for indices, group in spoken.group_words()}

    def get_letters(text: str) -> str:
        return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))

    def is_other_reading(index: int, word: str) -> bool:
        default = defaults.get(index, word)
        is_verbalized = get_letters(default) != get_letters(word)
        return is_verbalized and get_letters(default) != get_letters(spellings[index])

    return tuple(
        spellings[index].lower() if is_other_reading(index, word) else None for index, word in enumerate(words)
    )


def list_spellings(word: str, alphabet: Collection[str], language: str, previous: str = "") -> list[str]:
    """Return every candidate spelling of `word`, including letter-by-letter ones, for acoustic scoring."""
    return _spell_verbalizations(
        list_verbalizations(word, language, previous) + list_letter_verbalizations(word, language), alphabet
    )


def list_verbalizations(word: str, language: str, previous: str = "") -> list[str]:
    """Return the spoken forms of `word`, most probable first. `previous` is the preceding word."""
    if not language.startswith("en"):
        return _list_number_readings(word, language)
    verbalizations = []
    for form in _expand_english_word(word, previous):
        verbalizations += _list_number_readings(form, language)
    if re.search(r"\d", word):
        for text in list(verbalizations):
            verbalizations += [
                text.replace(" and ", " "),
                text.replace("zero", "oh"),
                re.sub(r"^\s*one(?= \w)", "a", text),
            ]
    return list(dict.fromkeys(verbalizations))


def list_letter_verbalizations(word: str, language: str) -> list[str]:
    """Return the letter-by-letter form of `word` if it may be an English letter or acronym."""
    if not language.startswith("en") or not re.fullmatch(r"[a-z]|[A-Z]{1,5}|[A-Za-z](\.[A-Za-z])+", word):
        return []
    return [" ".join(_LETTER_NAMES[letter] for letter in word.lower().replace(".", ""))]


def _expand_english_word(word: str, previous: str) -> Iterator[str]:
    """Yield expansions of `word`, which may still contain digits."""
    lower = word.lower()
    if word in ENGLISH_SIGNS:
        yield from ENGLISH_SIGNS[word]
        return
    yield from _ABBREVIATIONS.get(lower, ())
    if lower in SCALES and (amount := AMOUNT.fullmatch(previous)):  # $5 million
        yield f"{word} {CURRENCIES[amount[1]][0]}s"
    if amount := AMOUNT.fullmatch(word):
        yield from _verbalize_amount(*amount.groups())
    if decade := re.fullmatch(r"(\d{1,3}0)['’]?s", word):
        yield verbalize_decade(decade[1])
    if clock := re.fullmatch(r"(\d\d?):00([ap]\.?m)?", lower):
        yield f"{clock[1]} {clock[2] or ''}"
    if re.search(r"\d|\w[./@]\w", word) and len(word) <= MAX_GRAMMAR_CHARACTERS:
        # The normalizer raises several exception types for text that it cannot parse.
        normalizer = load_grammar("en")
        with contextlib.suppress(Exception):
            yield normalizer.normalize(word)
    currency_last = re.sub(r"^([$£€])(\d.*)", r"\2\1", word)
    yield re.sub("[&%+=@$£€]", lambda sign: f" {ENGLISH_SIGNS[sign[0]][0]} ", currency_last)
    yield verbalize_word(word, "en", WordContext(previous, has_period=True))


def _verbalize_amount(sign: str, integer_part: str, fraction: str | None) -> Iterator[str]:
    unit, small_unit = CURRENCIES[sign]
    unit += "" if integer_part == "1" else "s"
    if fraction is None or len(fraction) != 2:
        number = f"{integer_part}.{fraction}" if fraction else integer_part
        yield from (f"{number} {unit}", number)
    elif fraction == "00":
        yield f"{integer_part} {unit}"
    else:
        for first, last in product((f"{unit} and", unit, ""), (small_unit, "")):
            yield f"{integer_part} {first} {fraction} {last}"
        yield from (f"{fraction} {small_unit}", f"{integer_part}.{fraction}")


def _list_number_readings(word: str, language: str) -> list[str]:
    readings = (verbalize_numbers(word, language, style) for style in NUMBER_STYLES)
    return list(dict.fromkeys(reading for reading in readings if reading is not None))


def _spell_verbalizations(verbalizations: list[str], alphabet: Collection[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, (_spell_text(verbalization, alphabet) for verbalization in verbalizations))))


def _spell_text(text: str, alphabet: Collection[str]) -> str | None:
    letters = []
    for character in text.translate(_APOSTROPHES):
        form = _map_character(character, alphabet)
        if form is not None:
            letters.append(form)
        elif is_spoken(character):
            return None
        elif character != "'":
            letters.append(" ")  # other punctuation separates words
    return " ".join("".join(letters).split())


def _map_character(character: str, alphabet: Collection[str]) -> str | None:
    """Map `character` into `alphabet`, changing its case or, failing that, removing its accents."""
    decomposed = unicodedata.normalize("NFKD", character)
    unaccented = "".join(part for part in decomposed if not unicodedata.combining(part))
    for base in (character, unaccented):
        for form in (base, base.upper(), base.casefold()):
            if all(letter in alphabet for letter in form):
                return form
    return None
