"""The spoken form of a written word: numbers, amounts, dates, times, units, signs and abbreviations.

num2words spells numbers in about 50 languages. English has further rules here, for the cases that depend on the
neighboring words or that WeTextProcessing's grammar misreads ("$5.50", "1990s", "1914-1918"). That grammar reads the
rest, and Chinese numbers.
"""

import calendar
import contextlib
import re
from collections.abc import Iterable
from functools import cache, partial
from typing import Any, Literal, NamedTuple

from mlx_cot.errors import import_extra
from mlx_cot.tokenization.words import ENGLISH_SIGNS, list_plan_words

type NumberStyle = Literal["cardinal", "year", "digits"]

UNKNOWN_LANGUAGE = "und"
LANGUAGE_SAMPLE_SIZE = 1000  # the texts of a corpus that decide its language
NUMBER_STYLES: tuple[NumberStyle, ...] = ("cardinal", "year", "digits")
MAX_GRAMMAR_CHARACTERS = 60  # the grammar is slow on a longer word
AMOUNT = re.compile(r"([$£€])(\d[\d,]*)(?:\.(\d+))?")
CURRENCIES = {"$": ("dollar", "cents"), "£": ("pound", "pence"), "€": ("euro", "cents")}
SCALES = ("hundred", "thousand", "million", "billion", "trillion")
OPERATORS = {"×": "times", "÷": "divided by", "±": "plus or minus", "§": "section", "©": "copyright", "°": "degrees"}

_NUMBER = re.compile(r"(\d{1,3}(?:,\d{3})+(?!\d)|\d+)(\.\d+)?(st|nd|rd|th)?", re.IGNORECASE)
_MAX_NUMBER_DIGITS = 15  # a longer number is read digit by digit
_YEAR = re.compile(r"1[1-9]\d\d|20\d\d")
_SCALE_SUFFIXES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
_DECIMAL_POINT_LANGUAGES = ("am", "bn", "he", "hi", "ja", "kn", "ko", "te", "th")  # the others write 3,5
_MONTHS = {month.name.capitalize() for month in calendar.Month}
_MONTHS_BY_ABBREVIATION = {month[:3]: month for month in _MONTHS} | {"Sept": "September"}


def _parse_table(entries: str) -> dict[str, str]:
    return dict(entry.split("=") for entry in entries.split(", "))


_ABBREVIATIONS = _parse_table(
    "mr=mister, mrs=missus, jr=junior, vs=versus, etc=et cetera, i.e=that is, e.g=for example, approx=approximately, "
    "dept=department, blvd=boulevard, ltd=limited, ph.d=P H D"
)
# These are also words, so they need a period, or a name after them.
_TITLES = _parse_table(
    "Ms=Miz, Dr=Doctor, St=Saint, Mt=Mount, Prof=Professor, Capt=Captain, Lt=Lieutenant, Sgt=Sergeant, Rev=Reverend, "
    "Gen=General, Col=Colonel, Gov=Governor, Sen=Senator"
)
_NAME_SUFFIXES = _parse_table("Dr=Drive, St=Street, Ave=Avenue, Rd=Road, Sr=Senior, Inc=Incorporated, Co=Company")
_NUMBER_LABELS = _parse_table("no=number, p=page, pp=pages, vol=volume, ch=chapter, fig=figure")
_UNITS = {"km", "cm", "mm", "ft", "kg", "mg", "lb", "lbs", "oz", "ml", "mph", "km/h", "Hz", "kHz", "MB", "GB", "kW"}
_NUMBERED_NOUNS = {"Chapter", "Part", "Book", "Act", "Scene", "Volume", "Section", "War"}
_ROMAN_NUMERALS = {
    "X" * tens + units: 10 * tens + index
    for tens in range(4)
    for index, units in enumerate(("", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX"))
    if tens or units
}
# These are about a fifth of English text, and under 3% in other languages.
_ENGLISH_WORDS = {"the", "and", "of", "to", "you", "your", "that", "this", "with", "for", "it", "have", "not", "please"}
_ENGLISH_WORDS |= {"one", "two", "three", "four", "five", "seven", "eight", "nine", "twenty", "hundred"}
_MIN_ENGLISH_FRACTION = 0.07

_NAMED_WORDS = [*_ABBREVIATIONS, *_TITLES, *_NAME_SUFFIXES, *_NUMBERED_NOUNS]
# A text of ASCII letters and punctuation without a match has nothing to verbalize.
MAY_NEED_VERBALIZATION = re.compile(
    rf"\b(?:(?i:{'|'.join(map(re.escape, _NAMED_WORDS))})|[IVX]{{2,}})\b|\b[A-Z]\. |\w\.\w"
)


class WordContext(NamedTuple):
    """The written words around a word, or "" across a sentence boundary, and whether a period follows the word."""

    previous: str = ""
    following: str = ""
    has_period: bool = False


def is_english(language: str) -> bool:
    return _get_primary_subtag(language) == "en"


def detect_language(texts: Iterable[str]) -> str:
    """Return "en" if `texts` are English, and else `UNKNOWN_LANGUAGE`."""
    words = [word.lower() for text in texts for word in list_plan_words(text)]
    english_count = sum(word in _ENGLISH_WORDS for word in words)
    return "en" if english_count > _MIN_ENGLISH_FRACTION * len(words) else UNKNOWN_LANGUAGE


def verbalize_word(word: str, language: str, context: WordContext) -> str:
    """Return the most probable spoken form of `word`, which is `word` itself if it needs none or has no rule.

    >>> verbalize_word("$5.50", "en", WordContext()), verbalize_word("4", "en", WordContext(previous="June"))
    ('five dollars and fifty cents', 'fourth')
    """
    language = _get_primary_subtag(language)
    if language == "en":
        spoken = _expand_abbreviation(word, context) or _verbalize_english_symbols(word, context)
    elif language == UNKNOWN_LANGUAGE or not _NUMBER.search(word):
        return word
    elif language == "zh":
        spoken = _apply_grammar(word, language)
    else:
        separators = {} if language in _DECIMAL_POINT_LANGUAGES else str.maketrans(".,", ",.")
        number = re.sub(r"(?<=\d)[.,](?=\d)", lambda mark: mark[0].translate(separators), word)
        spoken = verbalize_numbers(number, language, "cardinal") or word
    return " ".join(spoken.split()).replace(" '", "'")


def verbalize_numbers(text: str, language: str, style: NumberStyle) -> str | None:
    """Spell out each number in `text`. Return None if num2words lacks `language`, or in it the style or the size."""
    if not _NUMBER.search(text):
        return text
    verbalize = partial(import_extra("num2words", "train").num2words, lang=language)

    def verbalize_number(number: re.Match[str]) -> str:
        integer_part, fraction = number[1].replace(",", ""), number[2] or ""
        if style == "digits" or len(integer_part + fraction) > _MAX_NUMBER_DIGITS:
            words = " ".join(verbalize(int(digit)) for digit in integer_part + fraction[1:])
        elif fraction:
            words = verbalize(float(integer_part + fraction))
        else:
            words = verbalize(int(integer_part), to="ordinal" if number[3] else style)
        return f" {re.sub('[-,]', ' ', words)} "

    with contextlib.suppress(Exception):  # the exception type varies by language
        return _NUMBER.sub(verbalize_number, text)
    return None


def verbalize_decade(year: str) -> str:
    """Return "nineteen nineties" for the `year` "1990"."""
    return re.sub("y$", "ie", _spell_english(year, "year").strip()) + "s"


@cache
def load_grammar(language: str, **options: bool) -> Any:
    """Return WeTextProcessing's normalizer for "en" or "zh": units, times, dates, fractions and addresses."""
    return import_extra("wetext", "audio").Normalizer(lang=language, operator="tn", **options)


def _get_primary_subtag(language: str) -> str:
    return re.split("[-_]", language)[0].lower()


def _expand_abbreviation(word: str, context: WordContext) -> str | None:
    previous, following, has_period = context
    lower, name = word.lower(), word.capitalize() if word.isupper() and has_period else word
    if lower in _ABBREVIATIONS:
        return _ABBREVIATIONS[lower].capitalize() if word.istitle() else _ABBREVIATIONS[lower]
    follows_name = previous[:1].isupper() or previous[:1].isdigit()
    is_before_name = following[:1].isupper()
    if name in _TITLES and is_before_name and (has_period or name in ("Ms", "Dr", "St", "Mt", "Prof")):
        return _TITLES[name]
    if name in _NAME_SUFFIXES and follows_name:
        return _NAME_SUFFIXES[name]
    if lower in _NUMBER_LABELS and word != "no" and has_period and following[:1].isdigit():
        return _NUMBER_LABELS[lower]
    if word in _MONTHS_BY_ABBREVIATION and (following[:1].isdigit() or (has_period and previous[:1].isdigit())):
        return _MONTHS_BY_ABBREVIATION[word]
    if word in _ROMAN_NUMERALS and previous[:1].isupper():
        if previous.capitalize() in _NUMBERED_NOUNS:
            return _spell_english(str(_ROMAN_NUMERALS[word]))
        if len(word) > 1 and previous.istitle():
            return "the" + _spell_english(f"{_ROMAN_NUMERALS[word]}th")
    if re.fullmatch(r"[A-Za-z](\.[A-Za-z])+", word):
        return word.upper().replace(".", " ")
    return None


def _verbalize_english_symbols(word: str, context: WordContext) -> str:
    previous, following, _ = context
    if word.lower() in SCALES and (amount := AMOUNT.fullmatch(previous)):
        return f"{word} {CURRENCIES[amount[1]][0]}s"
    if word in _UNITS and _NUMBER.fullmatch(previous):
        return _apply_grammar(f"{1 if previous == '1' else 2} {word}").partition(" ")[2]
    if word.isalpha():
        return word
    if word[0] in "-−":
        return "minus " + _verbalize_english_symbols(word[1:], context)
    if word[0] == "#" and (word[1:] or following)[:1].isdigit():
        return "number " + _spell_english(word[1:])
    if spoken := _verbalize_english_number(word, context):
        return spoken
    if re.search(r"\d[/:°]|\d-\d|\d(?:k?[mg]|[cm]m|x|mph|lbs?|[KMGT]B)$|[¼-¾⅐-⅞]|\w[.@][a-z]{2}", word):
        word = _apply_grammar(word)
    signs = {sign: names[0] for sign, names in ENGLISH_SIGNS.items()} | OPERATORS
    word = re.sub(r"^([$£€])(\d.*)", r"\2\1", word)
    word = re.sub(r"(?<=\d)-|-(?=\d)", " ", word)
    return _spell_english("".join(f" {signs[character]} " if character in signs else character for character in word))


def _verbalize_english_number(word: str, context: WordContext) -> str | None:
    """Return the spoken form of a `word` that is a year, day, time, amount, range or code; else None."""
    previous, following, _ = context
    if day := re.fullmatch(r"([12]?\d|3[01])(?:st|nd|rd|th)?", word):
        if previous in _MONTHS or previous in _MONTHS_BY_ABBREVIATION:
            return _spell_english(f"{day[1]}th")
        if following in _MONTHS and word.isdigit():
            return f"{'' if previous.lower() == 'the' else 'the'} {_spell_english(f'{word}th')} of"
    if _YEAR.fullmatch(word) and following not in _UNITS:
        return _spell_english(word, "year")
    if decade := re.fullmatch(r"(\d{1,3}0)'?s", word):
        return verbalize_decade(decade[1])
    if re.fullmatch(r"0\d+|(\d{1,3}-)*\d{3}-\d{4}", word):
        return _spell_english(word.replace("-", " "), "digits")
    if decimal := re.fullmatch(r"([\d,]*)\.(\d+)", word):
        return f"{_spell_english(decimal[1])} point {_spell_english(decimal[2], 'digits')}"
    if clock := re.fullmatch(r"(\d\d?)(?::([0-5]\d))?(?:([ap])\.?m)?", word, re.IGNORECASE):
        return _verbalize_time(clock[1], clock[2], clock[3], following)
    if re.fullmatch(r"v?\d+(\.\d+){2,}", word):
        return _spell_english(word.replace(".", " point "))
    if (fraction := re.fullmatch(r"(\d\d?)/(\d\d?)", word)) and int(fraction[1]) >= int(fraction[2]):
        return _spell_english(word.replace("/", " "))
    if bounds := re.fullmatch(r"([$£€]?[\d,.]*\d)[-–]([$£€]?\d[\d,.]*%?)", word):
        return " to ".join(_verbalize_english_symbols(bound, WordContext()) for bound in bounds.groups())
    if amount := re.fullmatch(rf"{AMOUNT.pattern}(k|m|bn?)?", word, re.IGNORECASE):
        return _verbalize_amount(amount[1], amount[2], amount[3], amount[4], following)
    return None


def _verbalize_time(hour: str, minute: str | None, meridiem: str | None, following: str) -> str:
    if minute == "00":
        has_meridiem = meridiem or re.fullmatch(r"[ap]\.?m", following, re.IGNORECASE)
        minute = "" if has_meridiem else "o'clock"
    return _spell_english(f"{hour} {re.sub('^0', 'oh ', minute or '')} {f'{meridiem.upper()} M' if meridiem else ''}")


def _verbalize_amount(sign: str, integer_part: str, fraction: str | None, suffix: str | None, following: str) -> str:
    unit, small_unit = CURRENCIES[sign]
    number = f"{integer_part}.{fraction}" if fraction else integer_part
    if following.lower() in SCALES:
        return _spell_english(number)  # the unit follows the scale
    if suffix or (fraction and len(fraction) != 2):
        return _spell_english(f"{number} {_SCALE_SUFFIXES[suffix.lower()] if suffix else ''} {unit}s")
    parts = [f"{integer_part} {unit}{'' if integer_part == '1' else 's'}"]
    if fraction and int(fraction):
        small_unit = {"cents": "cent", "pence": "penny"}[small_unit] if fraction == "01" else small_unit
        parts = [*(parts if integer_part != "0" else ()), f"{fraction} {small_unit}"]
    return _spell_english(" and ".join(parts))


def _spell_english(text: str, style: NumberStyle = "cardinal") -> str:
    return verbalize_numbers(text, "en", style) or text


def _apply_grammar(text: str, language: str = "en") -> str:
    grammar = load_grammar(language)
    with contextlib.suppress(Exception):  # it raises several exception types for text that it cannot parse
        return grammar.normalize(text) if len(text) <= MAX_GRAMMAR_CHARACTERS else text
    return text
