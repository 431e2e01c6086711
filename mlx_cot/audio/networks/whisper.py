"""mlx-audio's Whisper, extended to windows shorter than 30 s and to batches of windows of unequal length."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_cot.audio.networks import load_float32_weights
from mlx_cot.codecs.cpu_kernels import compute_attention, optimize_for_cpu, override_forward, split_heads
from mlx_cot.errors import import_extra

SAMPLE_RATE = 16_000
STEP_RATE = 50  # of the encoder's output
_CACHE_GROWTH_TOKENS = 32

KeysAndValues = tuple[mx.array, mx.array]
EncodedAudio = list[KeysAndValues]  # one window's cross-attention keys and values, by decoder layer
KVCache = list[tuple[Any, list[KeysAndValues]]]  # by decoder layer: the self-attention cache, and each row's audio


class Whisper:
    def __init__(self, config: dict[str, Any], weights_file: Path, alignment_heads: Sequence[Sequence[int]]) -> None:
        self._upstream = import_extra("mlx_audio.stt.models.whisper.whisper", "audio")
        self._model = model = self._upstream.Model(self._upstream.ModelDimensions.from_dict(config), mx.float32)
        weights: Any = mx.load(str(weights_file))
        # mlx-audio recomputes this table, which differs from the checkpoint's by the checkpoint's rounding.
        self._audio_positions = weights["model.encoder.embed_positions.weight"].astype(mx.float32)
        mx.eval(self._audio_positions)
        weights = model.sanitize(weights)
        load_float32_weights(model, weights)
        for block in model.encoder.blocks:
            override_forward(block.attn, _apply_encoder_attention)
        for block in model.decoder.blocks:
            override_forward(block.cross_attn, _apply_cross_attention)
        optimize_for_cpu(model.encoder)
        self._alignment_heads = alignment_heads
        self.max_tokens: int = model.dims.n_text_ctx

    def encode_audio(self, samples: np.ndarray) -> EncodedAudio:
        """Encode at most 30 s of `samples`, already padded with silence."""
        encoder = self._model.encoder
        mel = self._upstream.log_mel_spectrogram(samples.astype(np.float32), self._model.dims.n_mels)
        mx.eval(mel)
        encoder._positional_embedding = self._audio_positions[: (len(mel) + 1) // 2]  # it requires the input's length
        features = encoder(mel[None])[0]
        mx.eval(features)
        encoded = [_project_keys_and_values(block.cross_attn, features) for block in self._model.decoder.blocks]
        mx.eval(encoded)
        return encoded

    def create_cache(self, batch: Sequence[EncodedAudio]) -> KVCache:
        """An empty KV cache with one row for each window in `batch`."""
        cache = [(self._upstream.SelfAttentionCache(), list(layer)) for layer in zip(*batch, strict=True)]
        for token_cache, _ in cache:
            token_cache.step = _CACHE_GROWTH_TOKENS
        return cache

    def decode_tokens(self, tokens: Sequence[Sequence[int]], cache: KVCache) -> np.ndarray:
        """Append `tokens` (rows, length) to `cache`, and return their logits (rows, length, ids)."""
        return np.array(self._model.decoder(mx.array(list(tokens)), None, cache)[0])

    def score_alignment(self, tokens: Sequence[int], audio: EncodedAudio) -> tuple[np.ndarray, np.ndarray]:
        """Teacher-force `tokens`. Return logits (tokens, ids) and alignment heads' scores (heads, tokens, steps)."""
        logits, _, queries = self._model.decoder(mx.array([tokens]), None, self.create_cache([audio]))
        scores = mx.stack([queries[layer][0][head] @ audio[layer][0][head].T for layer, head in self._alignment_heads])
        return np.array(logits[0]), np.array(scores * queries[0][0].shape[-1] ** -0.5)


def select_rows(cache: KVCache, rows: list[int]) -> KVCache:
    """Keep only `rows` of `cache`, which must not be used afterwards."""
    return [(token_cache.select(rows), [audio[row] for row in rows]) for token_cache, audio in cache]


def _project_keys_and_values(module: Any, x: mx.array) -> KeysAndValues:
    return split_heads(module.key(x), module.n_head), split_heads(module.value(x), module.n_head)


def _apply_encoder_attention(module: Any, x: mx.array, **_: None) -> tuple[mx.array, None, None]:
    """Self-attention for one window. mlx-audio's would hold a (heads, 1500, 1500) array of scores."""
    x = x.squeeze(0)
    mx.eval(x)  # frees the previous block's activations
    output = compute_attention(split_heads(module.query(x), module.n_head), *_project_keys_and_values(module, x))
    return module.out(output)[None], None, None


def _apply_cross_attention(module: Any, x: mx.array, _: None, kv_cache: list[KeysAndValues]) -> tuple[Any, ...]:
    """Each row of `x` attends to its window, of any length. Returns queries where mlx-audio's returns all scores."""
    queries = [split_heads(row, module.n_head) for row in module.query(x)]
    outputs = [compute_attention(row, *audio) for row, audio in zip(queries, kv_cache, strict=True)]
    return module.out(mx.stack(outputs)), kv_cache, queries
