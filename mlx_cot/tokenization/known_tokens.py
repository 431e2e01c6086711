"""What a model can read if it has embeddings only for the tokens of its training texts."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from mlx_cot.tokenization.tokenizer import TextEncoder


class KnownTokens:
    """The token `ids` of `encoder` that have an embedding."""

    def __init__(self, encoder: TextEncoder, ids: Sequence[int]) -> None:
        self._encoder, self._ids = encoder, frozenset(ids)
        self._characters = set("".join(encoder.backend.decode_batch([[token] for token in ids]))) - {"\ufffd"}

    def is_known_character(self, character: str) -> bool:
        """Whether `character` occurs in a known token, or consists of known tokens."""
        return character in self._characters or self._has_known_tokens(character)

    def find_unknown_words(self, words: Iterable[str]) -> list[str]:
        """Return the `words` that have an unknown token, both alone and after a space."""
        return [word for word in dict.fromkeys(words) if not any(map(self._has_known_tokens, (f" {word}", word)))]

    def _has_known_tokens(self, text: str) -> bool:
        return self._ids.issuperset(self._encoder.encode([text]).values.tolist())


get_known_tokens = lru_cache(maxsize=2)(KnownTokens)
