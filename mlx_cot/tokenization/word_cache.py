"""A per-word token cache. For tokenizers whose tokens never span words, it gives the same IDs in less time."""

from array import array
from typing import Any

_MAX_CACHED_WORDS = 100_000
_MAX_CACHED_CHARACTERS = 1_000_000  # in scripts without spaces, each text is one word


def has_word_boundaries(backend: Any) -> bool:
    """Return whether no token of `backend` spans a word start. GPT-2's pattern, used by the default, ensures that."""
    from tokenizers import models, normalizers, pre_tokenizers

    pre_tokenizer = backend.pre_tokenizer
    if (
        not isinstance(pre_tokenizer, pre_tokenizers.ByteLevel)
        or not pre_tokenizer.use_regex
        or pre_tokenizer.add_prefix_space
    ):
        return False
    if backend.normalizer is not None and not isinstance(backend.normalizer, normalizers.NFC):
        return False
    if not isinstance(backend.model, models.BPE) or backend.model.dropout:
        return False
    return all(map(_is_within_word, backend.get_added_tokens_decoder().values()))


def _is_within_word(token: Any) -> bool:
    if token.lstrip or token.rstrip or token.single_word:
        return False
    return " " not in token.content or "  " in token.content  # a text with consecutive spaces is never split


def split_before_spaces(text: str) -> list[str]:
    """Split `text` before each space. Text with other whitespace stays whole, because the pattern merges such runs."""
    if "  " in text or not text.isprintable():
        return [text]
    return text.replace(" ", "\0 ").split("\0")


def encode_texts(backend: Any, texts: list[str]) -> list[bytes]:
    """Return the token IDs of each of `texts` as int32 bytes."""
    encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
    return [array("i", encoding.ids).tobytes() for encoding in encodings]


class WordEncoder:
    """A cached equivalent of `encode_texts`, for a `backend` that satisfies `has_word_boundaries`."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._ids_by_word: dict[str, bytes] = {}
        self._character_count = 0

    def __call__(self, texts: list[str]) -> list[bytes]:
        if len(self._ids_by_word) > _MAX_CACHED_WORDS or self._character_count > _MAX_CACHED_CHARACTERS:
            self._ids_by_word, self._character_count = {}, 0
        ids_by_word = self._ids_by_word  # another thread may replace it
        words_by_text = list(map(split_before_spaces, texts))
        if new_words := list(set().union(*words_by_text).difference(ids_by_word)):
            ids_by_word.update(zip(new_words, encode_texts(self._backend, new_words), strict=True))
            self._character_count += sum(map(len, new_words))
        return [b"".join(map(ids_by_word.__getitem__, words)) for words in words_by_text]
