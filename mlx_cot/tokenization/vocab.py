"""The vocabulary: a text tokenizer's tokens, followed by control, tag, plan and speech tokens."""

import os
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import count, groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mlx_cot.codecs import MAX_CODEBOOK_SIZE
from mlx_cot.plan import DURATION_BINS, ENERGY_BINS, PITCH_BINS
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.storage.cache import CacheDirectory
from mlx_cot.tokenization.tokenizer import TextEncoder, Tokenizer, load_tokenizer, read_tokenizer, save_tokenizer

DEFAULT_TOKENIZER = "EleutherAI/pythia-70m"
DEFAULT_SPEECH_TOKENS = 2048

# Checkpoints depend on this order.
_CONTROL_TOKENS = "<BOS> <EOS> <PAD> [USER_PROMPT] <THINK> </THINK> <AUDIO> </AUDIO> [SPEAKER]".split()  # noqa: SIM905
_TAG_TOKENS = [
    *(f"[EMO:{name}]" for name in ("neutral", "sarcastic", "angry", "sad", "joyful", "fearful", "ironic", "deadpan")),
    *("[PACE:slow]", "[PACE:normal]", "[PACE:fast]"),
    *("[PITCH:low]", "[PITCH:mid]", "[PITCH:high]"),
    *("[BREAK:short]", "[BREAK:long]"),
]
_PLAN_DELIMITERS = ["<PLAN>", "</PLAN>", "[PW]"]
_PITCH_TOKENS = [f"[P:{index}]" for index in range(PITCH_BINS)]
_DURATION_TOKENS = [f"[D:{index}]" for index in range(DURATION_BINS)]
_ENERGY_TOKENS = [f"[E:{index}]" for index in range(ENERGY_BINS)]
_PLAN_TOKENS = _PLAN_DELIMITERS + _PITCH_TOKENS + _DURATION_TOKENS + _ENERGY_TOKENS
_SPEECH_PATTERN = re.compile(r"\[SPEECH_\d+\]")


class Vocab:
    """The token IDs of the flat and frame layouts. Tokens that the tokenizer already has keep their IDs.

    Args:
        tokenizer: A hub name, a directory, a `transformers` tokenizer (copied, never modified) or "bytes".
        num_speech_tokens: Number of speech tokens, one for each level-0 code.
        plan_tokens: Whether to add plan tokens. If not, the plan IDs are -1 and their arrays are empty.
        cache_dir: Cache directory, or None for the default.

    >>> vocab = Vocab("bytes")
    >>> vocab.bos_id, vocab.encode("Hi"), len(vocab)
    (256, [72, 105], 2372)
    """

    def __init__(
        self,
        tokenizer: Any = DEFAULT_TOKENIZER,
        num_speech_tokens: int = DEFAULT_SPEECH_TOKENS,
        plan_tokens: bool = True,
        *,
        cache_dir: CacheDirectory = None,
    ) -> None:
        if not 1 <= num_speech_tokens <= MAX_CODEBOOK_SIZE:
            raise ValueError(f"num_speech_tokens must be from 1 to {MAX_CODEBOOK_SIZE}, got {num_speech_tokens}")
        source = tokenizer.tokenizer if isinstance(tokenizer, Vocab) else tokenizer
        self.tokenizer: Tokenizer = load_tokenizer(source, cache_dir)
        self.num_speech_tokens, self.plan_tokens = int(num_speech_tokens), bool(plan_tokens)

        existing_ids, new_ids = self.tokenizer.markup_ids, count(self.tokenizer.size)
        speech_tokens = [f"[SPEECH_{code}]" for code in range(num_speech_tokens)]
        tokens = _CONTROL_TOKENS + _TAG_TOKENS + (_PLAN_TOKENS if plan_tokens else []) + speech_tokens
        self.token_ids = {token: existing_ids[token] if token in existing_ids else next(new_ids) for token in tokens}
        self._size = next(new_ids)

        def get_ids(names: list[str]) -> np.ndarray:
            return np.array([self.token_ids[name] for name in names if name in self.token_ids], np.int32)

        self.bos_id, self.eos_id, self.pad_id, self.user_prompt_id = get_ids(_CONTROL_TOKENS[:4]).tolist()
        self.think_start_id, self.think_end_id, self.audio_start_id, self.audio_end_id = get_ids(
            _CONTROL_TOKENS[4:8]
        ).tolist()
        self.speaker_id = self.token_ids["[SPEAKER]"]
        self.plan_start_id, self.plan_end_id, self.plan_word_sep_id = get_ids(_PLAN_DELIMITERS).tolist() or [-1] * 3
        self.pitch_ids, self.duration_ids, self.energy_ids = (
            get_ids(_PITCH_TOKENS),
            get_ids(_DURATION_TOKENS),
            get_ids(_ENERGY_TOKENS),
        )
        self.speech_ids = get_ids(speech_tokens)
        existing_speech_tokens = list(filter(_SPEECH_PATTERN.fullmatch, existing_ids))
        self.existing_speech_token_count = len(existing_speech_tokens)
        self.encoder = TextEncoder(
            self.tokenizer, _CONTROL_TOKENS + _TAG_TOKENS + _PLAN_TOKENS + existing_speech_tokens
        )

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"Vocab({self.tokenizer.name!r}, {self.num_speech_tokens}, plan_tokens={self.plan_tokens})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocab) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the token-to-ID mapping, independent of where the tokenizer was loaded from."""
        return compute_digest(self.tokenizer.metadata["words"], self.tokenizer.markup_ids | self.token_ids)

    def encode(self, text: str) -> list[int]:
        """Return the token IDs of `text`. Control tokens in it are encoded as plain text."""
        return self.encoder.encode([text]).values.tolist()

    def decode(self, ids: ArrayLike) -> str:
        """Return the text of `ids`, including control tokens."""
        return "".join(
            self._decode_runs(ids, lambda run: [self.encoder.backend.decode(run, skip_special_tokens=False)])
        )

    def pieces(self, ids: ArrayLike) -> list[str]:
        """Return the text of each of `ids`: empty for a token that ends inside a UTF-8 sequence."""
        return list(self._decode_runs(ids, self.encoder.decode_tokens))

    def _decode_runs(self, ids: ArrayLike, decode_text: Callable[[list[int]], list[str]]) -> Iterator[str]:
        for is_reserved, group in groupby(np.asarray(ids, np.int64).tolist(), self._token_by_id.__contains__):
            run = list(group)
            yield from map(self._token_by_id.__getitem__, run) if is_reserved else decode_text(run)

    @cached_property
    def _token_by_id(self) -> dict[int, str]:
        return {index: token for token, index in self.token_ids.items()}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the vocabulary to `folder`, so that `Vocab.load` needs no hub access."""
        metadata = {"num_speech_tokens": self.num_speech_tokens, "plan_tokens": self.plan_tokens}
        save_tokenizer(self.tokenizer, Path(folder), metadata)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Vocab:
        """Load the vocabulary that `save` wrote to `folder`."""
        tokenizer, metadata = read_tokenizer(Path(folder))
        if "num_speech_tokens" not in metadata:
            raise ValueError(f"the vocabulary in {folder} is for the dialogue layout: load it with DialogueFormat.load")
        return cls(tokenizer, metadata["num_speech_tokens"], metadata["plan_tokens"])
