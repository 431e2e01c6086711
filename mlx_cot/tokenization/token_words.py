"""The word index of each token of a prompt, which conditions plan entries and frames on the text of their word."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from mlx_cot.storage.ragged import Ragged
from mlx_cot.tokenization.tokenizer import TextEncoder
from mlx_cot.tokenization.word_cache import split_before_spaces
from mlx_cot.tokenization.words import ENGLISH_SIGNS, SPAN_OPENING_MARK, find_plan_words, is_spoken

_MAX_CACHED_PIECES = 200_000
_BEGINS_WORD, _CONTINUES_WORD = np.int16(4 + 1).tobytes(), np.int16(2 + 1).tobytes()  # see `_compute_steps`


class TokenWordIndexer:
    """Maps tokens to the words of `find_plan_words`. A token that spans several words belongs to the first.

    Where the tokenizer allows it, a text is processed in whitespace-separated pieces, whose results are cached.
    """

    def __init__(self, encoder: TextEncoder, splits_compounds: bool = False) -> None:
        self._encoder, self._splits_compounds = encoder, splits_compounds
        self._steps_by_piece: dict[str, bytes] = {}
        self._space_ids = encoder.encode([" "]).values.tolist() if encoder.splits_at_spaces else []

    def index_tokens(self, texts: Sequence[str]) -> tuple[Ragged, np.ndarray]:
        """Return each text's word index per token, with -1 for a token outside all words, and its word count."""
        pieces_by_text = [
            split_before_spaces(text)
            if self._encoder.splits_at_spaces and not SPAN_OPENING_MARK.search(text)
            else [text]
            for text in texts
        ]
        steps_by_piece = self._steps_by_piece
        if len(steps_by_piece) > _MAX_CACHED_PIECES:
            steps_by_piece.clear()
        new_pieces = list(set().union(*pieces_by_text).difference(steps_by_piece))
        ids = self._encoder.encode(new_pieces)
        steps_by_piece.update(
            (piece, self._compute_steps(piece, ids.item(index))) for index, piece in enumerate(new_pieces)
        )

        steps = Ragged.from_bytes(
            [b"".join(map(steps_by_piece.__getitem__, pieces)) for pieces in pieces_by_text], "i2"
        )
        begun_counts = Ragged(steps.values >> 2, steps.starts)
        # A token's word is the first that it begins, or else the one that it continues.
        indices = begun_counts.compute_cumulative_sums() - begun_counts.values - ((steps.values & 2) >> 1)
        indices[steps.values & 1 == 0] = -1
        return Ragged(indices.astype(np.int32), steps.starts), begun_counts.compute_sums()

    def _compute_steps(self, piece: str, ids: np.ndarray) -> bytes:
        """Per token, as int16: 4 x the words that begin in it, + 2 if it continues a word, + 1 if it is in a word."""
        if self._space_ids and piece.isascii() and piece.removeprefix(" ").isalpha() and ids[0] != self._space_ids[0]:
            return _BEGINS_WORD + _CONTINUES_WORD * (len(ids) - 1)  # most pieces
        token_texts = self._encoder.decode_tokens(ids.tolist())
        text = "".join(token_texts)
        words = find_plan_words(text, self._splits_compounds)
        starts = [word.start for word in words]
        steps, begun_count = [], 0
        for start, token_text in zip(accumulate(map(len, token_texts), initial=0), token_texts, strict=False):
            # A token that ends inside a UTF-8 sequence is empty, and belongs to the character that it begins.
            offsets = [offset for offset in range(start, start + (len(token_text) or 1)) if offset < len(text)]
            indices = [
                index
                for offset in offsets
                if (index := bisect_right(starts, offset) - 1) >= 0 and offset < words[index].stop
                if is_spoken(text[offset]) or text[offset] in ENGLISH_SIGNS
            ]
            new_count = indices[-1] + 1 - begun_count if indices else 0
            steps.append(4 * new_count + 2 * (indices[0] < begun_count) + 1 if indices else 0)
            begun_count += new_count
        return np.array(steps, np.int16).tobytes()
