"""MOSS-Audio-Tokenizer. It depends on internals of mlx-audio's port, which tests/codecs/test_moss.py checks.

The encoder and the decoder have 3.5 GB of float32 weights each, which do not fit in 16 GB beside a speech model. So
inference is layer-major: a layer is read from disk, applied to a batch of audio chunks, and freed. The arithmetic is
unchanged.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

from mlx_cot.codecs.base import StreamDecoder
from mlx_cot.codecs.pretrained import PRESETS
from mlx_cot.errors import import_extra
from mlx_cot.runtime.memory import get_working_set_bytes

FILES = [["config.json", "*.safetensors"]]
CODEC = PRESETS["moss"]
FRAME_SAMPLES = round(CODEC.sample_rate / CODEC.frame_rate)
CHUNK_FRAMES = 100
CHUNKS_PER_PASS = 24  # audio chunks of up to CHUNK_FRAMES that share one read of the weights
MAX_RESIDENT_FRACTION = 0.4  # a codec that needs at most this fraction of Metal's working set keeps its layers loaded

type _KVCaches = dict[tuple[int, int], Any]  # by clip index and layer id


class _SignalChunk(NamedTuple):
    clip_index: int
    values: np.ndarray  # (channels, time)
    is_last: bool


class MossNetwork:
    """Layer-major encoding and decoding. `files` is config.json followed by the weight files."""

    def __init__(self, files: list[Path]) -> None:
        self._port = import_extra("mlx_audio.codec.models.moss_audio_tokenizer.moss_audio_tokenizer", "audio")
        config_path, *paths = files
        self._weight_paths = [path for path in paths if path.name == "model.safetensors"] or paths
        weights = self._open_weights()
        config = self._port.AudioTokenizerConfig.from_file(config_path)
        self.model = self._port.MossAudioTokenizer(config, projection_keys=set(weights))
        self.model.load_weights(list(weights.items()), strict=True)
        self.model.eval()
        _validate_architecture(self.model)

        modules = self.model.named_modules()
        self._offloaded = {id(layer): name for name, layer in modules if isinstance(layer, self._port.TransformerLayer)}
        mx.eval([array for name, array in weights.items() if ".transformer.layers." not in name])
        total_bytes = sum(array.nbytes for array in weights.values())
        self._keeps_layers = total_bytes <= MAX_RESIDENT_FRACTION * (get_working_set_bytes() or 0)
        self._lock = threading.Lock()

    def encode_all(self, clips: Sequence[np.ndarray], levels: int) -> list[np.ndarray]:
        """As in MOSS's own code, samples that do not fill a last frame are dropped."""

        def quantize(hidden: mx.array) -> mx.array:
            _, codes, _ = self.model.quantizer(hidden, _get_lengths(hidden), levels)
            return codes.swapaxes(0, 1)

        signals = [samples[None, : len(samples) - len(samples) % FRAME_SAMPLES] for samples in clips]
        outputs = self._run_modules(self.model.encoder, signals, CHUNK_FRAMES * FRAME_SAMPLES, postprocess=quantize)
        return [np.concatenate([np.zeros((levels, 0), np.int32), *chunks], axis=-1).T for chunks in outputs]

    def create_stream_decoder(self) -> StreamDecoder:
        kv_caches: _KVCaches = defaultdict(self._port.AttentionStepCache)
        return lambda codes: self.decode_all([codes], kv_caches)[0]

    def decode_all(self, all_codes: Sequence[np.ndarray], stream_caches: _KVCaches | None = None) -> list[np.ndarray]:
        """With `stream_caches`, the clips continue those of the previous call."""

        def dequantize(codes: mx.array) -> mx.array:
            return self.model.quantizer.decode_codes(codes.swapaxes(0, 1))

        signals = [codes.T for codes in all_codes]
        outputs = self._run_modules(self.model.decoder, signals, CHUNK_FRAMES, dequantize, stream_caches=stream_caches)
        return [np.concatenate([np.zeros((1, 0)), *chunks], axis=-1, dtype=np.float32)[0] for chunks in outputs]

    def _run_modules(
        self,
        modules: list[Any],
        signals: list[np.ndarray],
        chunk_length: int,
        preprocess: Callable[[mx.array], mx.array] = lambda x: x,
        postprocess: Callable[[mx.array], mx.array] = lambda x: x,
        stream_caches: _KVCaches | None = None,
    ) -> list[list[np.ndarray]]:
        """Return the output chunks of the encoder's or the decoder's `modules` for each signal (channels, time)."""
        all_chunks = [
            _SignalChunk(
                index,
                signal[:, start : start + chunk_length],
                is_last=stream_caches is None and start + chunk_length >= signal.shape[1],
            )
            for index, signal in enumerate(signals)
            for start in range(0, signal.shape[1], chunk_length)
        ]
        outputs: list[list[np.ndarray]] = [[] for _ in signals]
        kv_caches = defaultdict(self._port.AttentionStepCache) if stream_caches is None else stream_caches
        for start in range(0, len(all_chunks), CHUNKS_PER_PASS):
            chunks = all_chunks[start : start + CHUNKS_PER_PASS]
            weights = self._open_weights()
            states = [preprocess(mx.array(chunk.values[None])) for chunk in chunks]
            for module in modules:
                if isinstance(module, self._port.ProjectedTransformer):
                    states = self._run_transformer(module, chunks, states, kv_caches, weights)
                else:
                    states = [module(state, _get_lengths(state))[0] for state in states]
            for chunk, state in zip(chunks, states, strict=True):
                outputs[chunk.clip_index].append(np.array(postprocess(state)[0]))
        return outputs

    def _run_transformer(
        self,
        module: Any,
        chunks: list[_SignalChunk],
        states: list[mx.array],
        kv_caches: _KVCaches,
        weights: dict[str, mx.array],
    ) -> list[mx.array]:
        states = [module.input_proj(state.swapaxes(1, 2)) for state in states]
        for layer in module.transformer.layers:
            with self._load_layer(layer, weights):
                for index, chunk in enumerate(chunks):
                    key = chunk.clip_index, id(layer)
                    states[index] = layer.step(states[index], kv_caches[key])
                    mx.async_eval(states[index])
                    if chunk.is_last:
                        del kv_caches[key]
                mx.eval(states)
        return [module.output_proj(state).swapaxes(1, 2) for state in states]

    @contextmanager
    def _load_layer(self, layer: Any, weights: dict[str, mx.array]) -> Iterator[None]:
        """Move the layer's arrays from `weights` into `layer` for the duration of the block."""
        with self._lock:
            unevaluated = layer.parameters()
            if prefix := self._offloaded.get(id(layer)):
                names = dict(tree_flatten(unevaluated))
                layer.update(tree_unflatten([(name, weights.pop(f"{prefix}.{name}")) for name in names]))
                mx.eval(layer.parameters())
                if self._keeps_layers:
                    del self._offloaded[id(layer)]
            try:
                yield
            finally:
                if not self._keeps_layers:
                    layer.update(unevaluated)

    def _open_weights(self) -> dict[str, mx.array]:
        """Return lazy arrays: each is read from disk when it is evaluated."""
        weights: dict[str, mx.array] = {}
        for path in self._weight_paths:  # the port's own loader would also read AppleDouble files
            weights |= cast(dict[str, mx.array], mx.load(str(path)))
        return self._port._sanitize_audio_tokenizer_weights(weights)


def _get_lengths(chunk: mx.array) -> mx.array:
    return mx.array([chunk.shape[-1]])


def _validate_architecture(model: Any) -> None:
    """Reject related models such as the Nano tokenizer, whose weights load but whose codes are incompatible."""
    transformers = [module.transformer for module in model.encoder + model.decoder if "transformer" in module]
    properties = {
        "sample rate": (model.sample_rate, CODEC.sample_rate),
        "number of channels": (model.channels, 1),
        "frame length": (model.downsample_rate, FRAME_SAMPLES),
        "number of codebooks": (model.num_quantizers, CODEC.levels),
        "codebook size": (model.quantizer.codebook_size, CODEC.codebook_sizes[0]),
        "positional embedding": ({transformer.positional_embedding for transformer in transformers}, {"rope"}),
    }
    for name, (actual, expected) in properties.items():
        if actual != expected:
            raise ValueError(f"its {name} is {actual}, not {expected}")
