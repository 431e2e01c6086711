"""Word and character error counts. The reference and the ASR hypothesis are normalized independently."""

import calendar
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from mlx_cot.errors import import_extra
from mlx_cot.evaluation.options import EvaluateOptions
from mlx_cot.runtime.files import read_json
from mlx_cot.runtime.hub import fetch_weight_files
from mlx_cot.tokenization.front_end import TextFrontEnd
from mlx_cot.tokenization.verbalization import load_grammar
from mlx_cot.tokenization.words import NON_SPEECH_TAG, is_spoken

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han are written without spaces, so each character counts as a word.
_UNSPACED_SCRIPTS = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_SCORING_UNIT = re.compile(rf"[{_UNSPACED_SCRIPTS}]|[^\s{_UNSPACED_SCRIPTS}]+")
_SPACE_IN_UNSPACED_SCRIPT = re.compile(rf"(?<=[{_UNSPACED_SCRIPTS}]) | (?=[{_UNSPACED_SCRIPTS}])")
# In NFD form: Hebrew points, Arabic vowel marks, hamza and tatweel, and Cyrillic stress marks and the dots of ё.
_OPTIONAL_MARK = re.compile(
    "[\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7\u0610-\u061a\u0640\u064b-\u065f\u0670\u06d6-\u06ed]"
    "|(?<=[\u0400-\u04ff])[\u0300\u0301]|(?<=\u0435)\u0308|(?<=i)\u0307"
)
_MONTH = "|".join(month.name.lower() for month in calendar.Month)
_ORDINAL_DAY = re.compile(rf"\b((?:{_MONTH}) \d\d?|\d\d?(?=\w\w (?:{_MONTH})\b))(?:st|nd|rd|th)\b")


class Errors(NamedTuple):
    """The numerator and denominator of WER, or of CER."""

    wrong: int  # substitutions + deletions + insertions
    words: int  # in the reference; characters for CER


def count_errors(text: str, hypothesis: str, language: str = "en", asr: str = EvaluateOptions.asr) -> Errors:
    """Return the word-level edit distance from the reference `text` to the ASR `hypothesis`, and the reference length.

    English is normalized by Whisper's normalizer, with the spelling table of the Whisper model `asr`.

    >>> count_errors("Straße 3, bitte!", "strasse drei mitte", "de")
    Errors(wrong=1, words=3)
    """
    return _count_edits(*(normalize_words(side, language, asr) for side in (text, hypothesis)))


def count_character_errors(text: str, hypothesis: str, language: str = "en", asr: str = EvaluateOptions.asr) -> Errors:
    """`count_errors` for characters. The spaces between words count, except in scripts that have none."""
    sides = (" ".join(normalize_words(side, language, asr)) for side in (text, hypothesis))
    return _count_edits(*(_SPACE_IN_UNSPACED_SCRIPT.sub("", side).replace(" ", "_") for side in sides))


def uses_character_units(text: str) -> bool:
    """Return whether `text` contains a script whose characters each count as a word."""
    return bool(re.search(f"[{_UNSPACED_SCRIPTS}]", text))


def normalize_words(text: str, language: str, asr: str = EvaluateOptions.asr) -> list[str]:
    """Return the words of `text` that are scored."""
    text = TextFrontEnd().convert_text(NON_SPEECH_TAG.sub(" ", text)).text  # typography only
    if language == "en":
        # Whisper's normalizer deletes a minus sign, and parenthesized words although they were spoken.
        text = re.sub(r"(?<![^\s(])[-−](?=\d)", "minus ", re.sub("[()]", " ", text))
        text = _ORDINAL_DAY.sub(r"\1", _load_english_normalizer(asr)(text))
    else:
        text = _normalize_other_language(text, language)
    return [word for word in _SCORING_UNIT.findall(text) if word.strip(".")]  # it keeps the dots of an ellipsis


def _normalize_other_language(text: str, language: str) -> str:
    text = unicodedata.normalize("NFKC", text)
    if language == "zh":
        text = load_grammar(language, traditional_to_simple=True).normalize(text)
    text = TextFrontEnd(language=language).convert_text(text).text
    if language in ("tr", "az"):
        text = text.replace("I", "ı")
    text = unicodedata.normalize("NFC", _OPTIONAL_MARK.sub("", unicodedata.normalize("NFD", text.casefold())))
    return "".join(character if is_spoken(character) else " " for character in text)


@cache
def _load_english_normalizer(asr: str) -> Callable[[str], str]:
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    arguments = [["normalizer.json"]], "Whisper's table of English spellings"
    with suppress(FileNotFoundError):  # a converted model may lack the file, which all Whisper models share
        return EnglishTextNormalizer(read_json(fetch_weight_files(asr, *arguments)[0]))
    return EnglishTextNormalizer(read_json(fetch_weight_files(EvaluateOptions.asr, *arguments)[0]))


def _count_edits(reference: Sequence[str], hypothesis: Sequence[str]) -> Errors:
    if not reference:
        return Errors(len(hypothesis), 0)
    edits = import_extra("jiwer", "audio").process_words(" ".join(reference), " ".join(hypothesis))
    return Errors(edits.substitutions + edits.deletions + edits.insertions, len(reference))
