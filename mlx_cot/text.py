"""Text to byte ids, character ids and pinyin tokens. Axis letters: b is the batch, n the sequence."""

import logging
import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import chain, repeat
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_cot.errors import format_value, import_extra

_NOT_UTF8 = b"\xff"  # occurs in no encoded text, so it can mark padding
_PLAIN_PUNCTUATION = tuple(zip("“”‘’;", "\"\"'',", strict=True))
_UNSPACED_PUNCTUATION = "。，、；：？！《》【】—…"
# CJK punctuation, whatever pypinyin takes for a Han character, and full-width forms.
_CHINESE = re.compile(
    r"[\u3000-\u303f\u3400-\u4dbf\u4e00-\u9fff\ue815-\ue864\uf900-\ufaff\uff01-\uff60\U00020000-\U0003ffff]"
)


def list_str_to_tensor(text: Iterable[str], padding_value: int = -1) -> mx.array:
    """Return the UTF-8 bytes of each string as int32 `b n`, padded with `padding_value`.

    >>> list_str_to_tensor(["hi", "!"]).tolist()
    [[104, 105], [33, -1]]
    """
    rows = list(map(str.encode, _validate_batch(text)))
    width = max(map(len, rows), default=0)
    octets = np.frombuffer(b"".join([row.ljust(width, _NOT_UTF8) for row in rows]), np.uint8)
    ids = octets.astype(np.int32)
    ids[octets == _NOT_UTF8[0]] = operator.index(padding_value)
    return mx.array(ids.reshape(len(rows), width))


def list_str_to_idx(
    text: Iterable[Sequence[str]], vocab_char_map: Mapping[str, int], padding_value: int = -1
) -> mx.array:
    """Look up each character, or each token of a list, in `vocab_char_map`. Return int32 `b n`, with 0 if unknown.

    >>> list_str_to_idx(["ab", "?"], {"a": 1, "b": 2}).tolist()
    [[1, 2], [0, -1]]
    """
    rows = _validate_batch(text)
    lens = list(map(len, rows))
    width = max(lens, default=0)
    ids = np.full((len(rows), width), operator.index(padding_value), np.int32)
    flat_ids = map(vocab_char_map.get, chain.from_iterable(rows), repeat(0))
    ids[np.arange(width) < np.array(lens)[:, None]] = np.fromiter(flat_ids, np.int32, sum(lens))
    return mx.array(ids)


def convert_char_to_pinyin(text_list: Iterable[str], polyphone: bool = True) -> list[list[str]]:
    """Split each string into the tokens of F5-TTS: a pinyin syllable per Han character, else single characters.

    Curly quotes become straight and `;` becomes `,`. A string with Chinese in it needs the `pinyin` extra, and gets
    the spaces that F5-TTS checkpoints were trained on; any other gets none added. With `polyphone`, a character is read
    in the context of its word.

    >>> convert_char_to_pinyin(["你好!"])
    [[' ', 'ni2', ' ', 'hao3', '!']]
    """
    token_cache: dict[
        str, list[str]
    ] = {}  # cached per call, because users may extend pypinyin's dictionaries between calls
    rows = []
    for text in _validate_batch(text_list):
        for mark, plain in _PLAIN_PUNCTUATION:
            text = text.replace(mark, plain)
        rows.append(_tokenize_chinese(text, polyphone, token_cache) if _CHINESE.search(text) else list(text))
    return rows


def _validate_batch[T](texts: Iterable[T]) -> list[T]:
    if isinstance(texts, str | bytes):
        raise TypeError(f"expected a list of strings, got one: write [{format_value(texts)}]")
    return list(texts)


def _tokenize_chinese(text: str, polyphone: bool, token_cache: dict[str, list[str]]) -> list[str]:
    segment_words, to_syllables = _load_chinese_tools()
    tokens: list[str] = []
    for word in segment_words(text):
        if word.isascii():
            if len(word) > 1 and tokens and tokens[-1] not in " :'\"":
                tokens.append(" ")
            tokens += word
            continue
        in_context = polyphone and len(word.encode()) == 3 * len(word)
        for unit in (word,) if in_context else word:
            if unit not in token_cache:
                token_cache[unit] = _convert_to_tokens(unit, to_syllables)
            tokens += token_cache[unit]
    return tokens


def _convert_to_tokens(unit: str, to_syllables: Callable[[str], list[str]]) -> list[str]:
    """Return the syllables of a word or character, each preceded by a space."""
    if len(unit) == 1 and (unit <= "\xff" or unit in _UNSPACED_PUNCTUATION):
        return [unit]
    tokens: list[str] = []
    for syllable in to_syllables(unit):
        tokens += (syllable,) if syllable in _UNSPACED_PUNCTUATION else (" ", syllable)
    return tokens


@cache
def _load_chinese_tools() -> tuple[Callable[[str], Iterable[str]], Callable[[str], list[str]]]:
    """Return a word segmenter, and a function from a word to its syllables with tone numbers."""
    jieba, pypinyin = import_extra("jieba", "pinyin"), import_extra("pypinyin", "pinyin")
    from pypinyin.converter import UltimateConverter
    from pypinyin.core import Pinyin

    jieba.setLogLevel(logging.INFO)  # else it reports loading its dictionary on stderr
    converter: Any = UltimateConverter(tone_sandhi=True)
    apply_sandhi = converter.post_pinyin

    def apply_sandhi_if_applicable(word: str, heteronym: bool, readings: list[list[str]]) -> list[list[str]]:
        # The rules are slow, and touch only 不, 一 and runs of third tones, whose mark is a caron.
        carons = unicodedata.normalize("NFD", "".join([reading[0] for reading in readings])).count("\u030c")
        return apply_sandhi(word, heteronym, readings) if carons > 1 or "不" in word or "一" in word else readings

    converter.post_pinyin = apply_sandhi_if_applicable
    # Turning a tone mark into a number takes several regular expressions, and does not depend on the dictionaries.
    converter.convert_style = lru_cache(maxsize=2**14)(converter.convert_style)
    reader = Pinyin(converter)
    return jieba.cut, lambda word: reader.lazy_pinyin(word, style=pypinyin.Style.TONE3)
