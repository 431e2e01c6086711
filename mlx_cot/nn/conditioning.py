"""Conditioning on the prosody plan, the speaker, utterance-level prosody and the words of the text.

Each layer produces vectors to add to the token embeddings. Its output is zero-initialized, so adding it leaves a
pretrained backbone unchanged. `PlanJitter` is the training-time augmentation of the plan.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_cot.nn.embeddings import CodeEmbedding, ResizableEmbedding
from mlx_cot.plan import DURATION_BINS, ENERGY_BINS, PITCH_BINS
from mlx_cot.tokenization.vocab import Vocab

# Batch keys that generation adds, because it feeds the text and the plan only once.
WORD_VECTORS = "word_vectors"  # (b w d), the word embeddings from `WordEmbeddingConditioner`
ENTRIES_BEGUN = "entries_begun"  # (b n), the number of plan entries started up to and including each position

_MAX_WORD_TOKENS = 16  # position embeddings within a word; later tokens share the last one
_JITTER_STDS = (1.0, 0.6, 1.0)  # in bins of pitch, duration and energy
_JITTER_WORD_COUNT = 64  # later words reuse the samples, so that no sample depends on the batch shape


class PlanInjection(nn.Module):
    """Map `plan_bins` (b w 3) and `plan_schedule` (b n) to the scheduled word's vector (b n d), or zero for -1.

    In training mode a row's whole injection is dropped with probability `dropout`. With a PRNG `key` and the batch's
    `row_ids`, the dropout mask depends only on those, not on the row's index in the batch.
    """

    def __init__(self, dims: int, dropout: float = 0.3, width: int = 64, bias: bool = False) -> None:
        super().__init__()
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be from 0 to 1, got {dropout}")
        self.dropout = dropout
        self.bins = CodeEmbedding(width, (PITCH_BINS, DURATION_BINS, ENERGY_BINS))
        self.bins.weight = mx.random.normal(self.bins.weight.shape) * width**-0.5
        self.projection = make_zero_linear(width, dims, bias)

    def __call__(
        self, bins: mx.array, schedule: mx.array, key: mx.array | None = None, row_ids: mx.array | None = None
    ) -> mx.array:
        words = self.projection(self.bins(bins))
        if self.training and self.dropout:
            samples = sample_per_row(lambda key: mx.random.uniform(key=key), len(bins), key, row_ids)
            words = words * (samples >= self.dropout)[:, None, None]
        return gather_word_vectors(words, schedule)


class SpeakerConditioning(nn.Module):
    """A learned embedding for each of `speakers`, whose ids may be sparse. Id -1 or an unknown id has no effect."""

    def __init__(self, dims: int, speakers: Iterable[int], width: int = 64, bias: bool = False) -> None:
        super().__init__()
        ids = {int(speaker) for speaker in speakers if speaker >= 0}
        if not ids:
            raise ValueError("speakers must contain at least one non-negative id")
        self._ids = mx.array(sorted(ids), mx.int32)
        self.embedding = ResizableEmbedding(len(ids), width, scale=width**-0.5)
        self.projection = make_zero_linear(width, dims, bias)
        self.modulation = make_zero_linear(width, 2 * dims, bias)

    @property
    def ids(self) -> list[int]:
        """The speaker id of each row of the embedding table."""
        return np.asarray(self._ids).tolist()

    def set_speaker_ids(self, ids: Sequence[int]) -> None:
        """Assign speaker `ids` to the rows of the embedding table, in order."""
        self._ids = mx.array(list(ids), mx.int32)

    def add_speakers(self, speakers: Iterable[int]) -> None:
        """Append an embedding for each unknown id in `speakers`, initialized near the mean of the existing ones."""
        known_ids = set(self.ids)
        new_ids = [speaker for speaker in speakers if speaker not in known_ids]
        self.embedding.add_rows(len(new_ids))
        self.set_speaker_ids(self.ids + new_ids)

    def __call__(self, speaker_ids: mx.array) -> mx.array:
        """Map `speaker_ids` (b) to vectors (b 1 d) to add to the input embeddings."""
        return self.projection(self._embed_speakers(speaker_ids))

    def modulate(self, hidden: mx.array, speaker_ids: mx.array) -> mx.array:
        """Apply a per-speaker scale and shift (FiLM) to the backbone's `hidden` states (b n d)."""
        scale, shift = mx.split(self.modulation(self._embed_speakers(speaker_ids)), 2, axis=-1)
        return hidden * (1 + scale) + shift

    def _embed_speakers(self, speaker_ids: mx.array) -> mx.array:
        matches = speaker_ids[:, None] == self._ids
        vectors = self.embedding(matches.argmax(axis=1))
        return (vectors * matches.any(axis=1, keepdims=True))[:, None]


class ProsodyConditioning(nn.Module):
    """Map `prosody_vecs` (b 6) to vectors (b 1 d) to add to the input embeddings. An all-zero row gives zeros."""

    def __init__(self, dims: int, features: int = 6, width: int = 64) -> None:
        super().__init__()
        self.expansion = nn.Linear(features, width, bias=False)
        self.projection = make_zero_linear(width, dims)

    def __call__(self, vectors: mx.array) -> mx.array:
        return self.projection(nn.silu(self.expansion(vectors.astype(self.expansion.weight.dtype))))[:, None]


class WordEmbeddingConditioner(nn.Module):
    """Condition each plan entry and each audio frame on an embedding of its word in the text.

    A model can learn that lookup itself, but it takes thousands of steps, and a recurrent model may never learn it.
    The batch's `word_indices` gives each token's word.
    """

    def __init__(self, dims: int, vocab: Vocab) -> None:
        super().__init__()
        self.places = mx.random.normal((_MAX_WORD_TOKENS, dims))  # position embeddings within a word
        self.own = make_zero_linear(dims, dims)
        self.following = make_zero_linear(dims, dims)  # the schedule can be a few frames late
        self.parity = mx.zeros((2, dims))  # so that a word boundary is visible between identical words

        self._separator_id = vocab.plan_word_sep_id
        entry_ids = [vocab.plan_word_sep_id, *vocab.pitch_ids, *vocab.duration_ids, *vocab.energy_ids]
        self._is_in_entry = _make_token_mask(vocab, entry_ids)

    def embed_words(self, word_indices: mx.array, tokens: mx.array, slots: int) -> mx.array:
        """Return word embeddings (b `slots` d), from the embeddings `tokens` (b n d) and their `word_indices` (b n)."""
        positions = mx.arange(word_indices.shape[1])
        is_word_start = word_indices > mx.maximum(mx.cummax(word_indices, axis=1, inclusive=False), -1)
        token_offsets = positions - mx.cummax(is_word_start * positions, axis=1)
        is_member = word_indices[:, None] == mx.arange(slots)[:, None]  # b w n
        sums = is_member.astype(tokens.dtype) @ (tokens * self.places[mx.clip(token_offsets, 0, _MAX_WORD_TOKENS - 1)])

        vectors = mx.fast.rms_norm(sums, None, 1e-5)
        following = mx.pad(vectors, [(0, 0), (0, 1), (0, 0)])[:, 1:]  # padded first: one slot would slice to size zero
        return self.own(vectors) + self.following(following) + self.parity[mx.arange(slots) % 2]

    def __call__(self, vectors: mx.array, ids: mx.array, schedule: mx.array | None, begun: mx.array | None) -> mx.array:
        """Return the word embedding (b n d) to add at each plan entry and each scheduled frame."""
        if begun is None:
            begun = (ids == self._separator_id).cumsum(axis=1).astype(mx.int32)
        return gather_word_vectors(
            vectors, mx.where(self._is_in_entry[ids], begun - 1, -1 if schedule is None else schedule)
        )


class PlanJitter:
    """Add noise to the plan's bins, equally in `input_ids` and `plan_bins`. The labels are unchanged.

    This teaches a model that neighboring bins are similar. Otherwise it memorizes a word's three bins as one symbol,
    and cannot follow a plan in which only one of them was edited.
    """

    def __init__(self, vocab: Vocab) -> None:
        features = vocab.pitch_ids, vocab.duration_ids, vocab.energy_ids
        feature_by_id, bin_by_id = np.full((2, len(vocab)), -1, np.int32)
        id_by_bin = np.zeros((len(features), max(map(len, features))), np.int32)
        for feature, ids in enumerate(features):
            feature_by_id[ids], bin_by_id[ids] = feature, np.arange(len(ids))
            id_by_bin[feature, : len(ids)] = ids
        self._feature_by_id, self._bin_by_id, self._id_by_bin = map(mx.array, (feature_by_id, bin_by_id, id_by_bin))
        self._last_bins = mx.array([len(ids) - 1 for ids in features])
        self._separator_id = vocab.plan_word_sep_id

    def __call__(self, batch: Mapping[str, mx.array], key: mx.array | None) -> dict[str, mx.array]:
        ids, bins = batch["input_ids"], batch["plan_bins"]
        jitter_key = None if key is None else mx.random.split(key)[0]  # plan dropout samples with `key` itself
        samples = sample_per_row(
            lambda key: mx.random.normal((_JITTER_WORD_COUNT, 3), key=key), len(ids), jitter_key, batch.get("row_ids")
        )
        offsets = mx.round(samples * mx.array(_JITTER_STDS)).astype(mx.int32)

        jittered_bins = mx.clip(bins + offsets[:, mx.arange(bins.shape[1]) % _JITTER_WORD_COUNT], 0, self._last_bins)

        words = (ids == self._separator_id).cumsum(axis=1).astype(mx.int32) - 1
        features = mx.maximum(self._feature_by_id[ids], 0)
        token_bin_offsets = mx.take_along_axis(
            gather_word_vectors(offsets, words % _JITTER_WORD_COUNT), features[..., None], axis=-1
        )[..., 0]
        jittered_ids = self._id_by_bin[
            features, mx.clip(self._bin_by_id[ids] + token_bin_offsets, 0, self._last_bins[features])
        ]
        return {
            **batch,
            "input_ids": mx.where(self._feature_by_id[ids] < 0, ids, jittered_ids),
            "plan_bins": mx.where(bins < 0, bins, jittered_bins),
        }


def make_zero_linear(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    """Create a linear layer from `inputs` to `outputs` features whose parameters are all zero."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    layer.apply(mx.zeros_like)
    return layer


def gather_word_vectors(vectors: mx.array, words: mx.array) -> mx.array:
    """Gather `vectors` (b w d) by the word indices `words` (b n), giving (b n d). Index -1 gives zeros."""
    vectors = mx.pad(vectors, [(0, 0), (1, 0), (0, 0)])
    return vectors[mx.arange(len(vectors))[:, None], mx.maximum(words + 1, 0)]


def sample_per_row(
    sample: Callable[[mx.array], mx.array], row_count: int, key: mx.array | None, row_ids: mx.array | None
) -> mx.array:
    """Call `sample` with one PRNG key for each of `row_count` rows, and stack the results.

    With both `key` and `row_ids` (b), a row's result depends only on `key` and its id.
    """
    if key is None or row_ids is None:
        return mx.vmap(sample)(mx.random.randint(0, 2**31 - 1, (row_count, 2), mx.uint32, key=key))
    return mx.vmap(sample)(key ^ (mx.maximum(row_ids, 0)[:, None] * mx.array([0, 1])).astype(mx.uint32))


def _make_token_mask(vocab: Vocab, ids: list[int]) -> mx.array:
    """Return a mask over `vocab` that is true at `ids`."""
    mask: np.ndarray = np.isin(np.arange(len(vocab)), ids)
    return mx.array(mask)
