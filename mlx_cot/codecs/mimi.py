"""Kyutai's Mimi, run in chunks. It depends on internals of mlx-audio's port, which tests/codecs/test_mimi.py checks."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_cot.codecs.base import StreamDecoder
from mlx_cot.codecs.cpu_kernels import apply_elu, optimize_for_cpu
from mlx_cot.codecs.streaming import OverlapStage, StreamingStage, run_in_chunks
from mlx_cot.errors import import_extra

STEP_SAMPLES = 960
# The early layers have large activations and small weights, so their chunks are short.
EARLY_CHUNK_STEPS = 10
LATE_CHUNK_STEPS = 250

FILES = [["model.safetensors"]]
FRAME_STEPS = 2
CHUNK_FRAMES = 16  # of the decoder, whose last layers have 0.5 MB of activations per frame

# From the names in the transformers checkpoint to mlx-audio's, applied in order.
_RENAMES: list[tuple[str, Any]] = [
    (r"^(encoder|decoder)\.layers\.0\.", r"\1.init_conv1d."),
    (r"^(encoder|decoder)\.layers\.14\.", r"\1.final_conv1d."),
    (r"^encoder\.layers\.(\d+)\.conv", lambda m: f"encoder.layers.{int(m[1]) // 3 - 1}.downsample.conv"),
    (r"^decoder\.layers\.(\d+)\.conv", lambda m: f"decoder.layers.{int(m[1]) // 3}.upsample.convtr.convtr"),
    (r"\.(\d+)\.block\.(\d)", lambda m: f".{(int(m[1]) - 1) // 3}.residuals.0.block.{int(m[2]) // 2}"),
    (r"^upsample\.conv", "upsample.convtr.convtr.convtr"),
    (r"^downsample\.", "downsample.conv."),
    (r"\.conv\.(weight|bias)", r".conv.conv.\1"),
    (r"_transformer\.layers", "_transformer.transformer.layers"),
    ("input_layernorm", "norm1"),
    ("post_attention_layernorm", "norm2"),
    ("self_attn_layer_scale", "layer_scale_1"),
    ("mlp_layer_scale", "layer_scale_2"),
    (r"mlp\.fc", "gating.linear"),
    (r"\.o_proj", ".out_proj"),
    ("semantic_residual_vector_quantizer", "rvq_first"),
    ("acoustic_residual_vector_quantizer", "rvq_rest"),
    (r"(rvq_\w+)\.layers", r"\1.vq.layers"),
    ("embed_sum", "embedding_sum"),
]


class MimiNetwork:
    """Chunked encoding and decoding with the weights in `files`."""

    def __init__(self, files: list[Path]) -> None:
        self.model = load_stock_model(files[0])
        for layer in self.model.decoder.layers:
            layer.upsample = _CausalUpsample(layer.upsample.convtr.convtr)
        mx.eval(self.model.parameters())
        optimize_for_cpu(self.model.decoder)
        optimize_for_cpu(self.model.decoder_transformer)
        self._encoder = MimiEncoder(self.model)

    def encode_all(self, clips: Sequence[np.ndarray], levels: int) -> list[np.ndarray]:
        return self._encoder.encode(clips, levels)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return self.create_stream_decoder()(codes)

    def create_stream_decoder(self) -> StreamDecoder:
        """mlx-audio's `decode_step` keeps its state in the model, so it could not serve two streams."""
        model, seanet = self.model, self.model.decoder
        # An overlap of two input steps covers a layer's transposed convolution and its residual block.
        stages: list[StreamingStage] = [
            lambda codes: (model.quantizer if codes.shape[1] > 1 else model.quantizer.rvq_first).decode(codes),
            OverlapStage([model.upsample], inputs=1, outputs=FRAME_STEPS),
            _create_transformer_stage(model.decoder_transformer),
            OverlapStage([seanet.init_conv1d], inputs=6, outputs=6),
            *(OverlapStage([layer], inputs=2, outputs=2 * layer.upsample.stride) for layer in seanet.layers),
            OverlapStage([apply_elu, seanet.final_conv1d], inputs=2, outputs=2),
        ]
        return lambda codes: run_in_chunks(stages, codes.T, CHUNK_FRAMES)[0]


class MimiEncoder:
    """The streaming encoder of an mlx-audio Mimi `model`."""

    def __init__(self, model: Any) -> None:
        self._model = model
        optimize_for_cpu(model.encoder)
        optimize_for_cpu(model.encoder_transformer)

    def encode(self, clips: Sequence[np.ndarray], levels: int) -> list[np.ndarray]:
        """Return the codes (frames, `levels`) of each clip of mono samples."""
        chunk_samples = LATE_CHUNK_STEPS * STEP_SAMPLES
        return [run_in_chunks(self._create_stages(levels), clip[None], chunk_samples).T for clip in clips]

    def _create_stages(self, levels: int) -> list[StreamingStage]:
        model, seanet = self._model, self._model.encoder
        # The overlaps cover receptive fields of 40 samples, 164 steps at 1,200 Hz and 2 steps at 25 Hz.
        early_layers = OverlapStage([seanet.init_conv1d, *seanet.layers[:2]], inputs=40, outputs=2)
        return [
            lambda samples: _run_in_short_chunks(early_layers, samples),
            OverlapStage([*seanet.layers[2:], nn.elu, seanet.final_conv1d], inputs=192, outputs=4),
            _create_transformer_stage(model.encoder_transformer),
            OverlapStage([model.downsample], inputs=2, outputs=1),
            lambda frames: _quantize_frames(model.quantizer, frames, levels),
        ]


def _run_in_short_chunks(stage: StreamingStage, samples: mx.array) -> mx.array:
    chunk_samples = EARLY_CHUNK_STEPS * STEP_SAMPLES
    outputs = []
    for start in range(0, samples.shape[2], chunk_samples):
        outputs.append(stage(samples[..., start : start + chunk_samples]).swapaxes(1, 2))
        mx.eval(outputs[-1])
    return mx.concatenate(outputs, axis=1).swapaxes(1, 2)  # joined with the channels last, as they lie in memory


def _quantize_frames(quantizer: Any, frames: mx.array, levels: int) -> mx.array:
    """Return the codes (1, `levels`, frames) of the first RVQ levels. mlx-audio's `encode` would compute all 32."""
    codes = []
    for rvq, level_count in ((quantizer.rvq_first, 1), (quantizer.rvq_rest, levels - 1)):
        residual = rvq.input_proj(frames)
        for layer in rvq.vq.layers[:level_count]:
            codes.append(layer.encode(residual))
            residual = residual - layer.decode(codes[-1])
    return mx.stack(codes, axis=1).astype(mx.int32)


def _create_transformer_stage(transformer: Any) -> StreamingStage:
    """Wrap `transformer` with a new rotating KV cache of the size of its attention window."""
    caches = import_extra("mlx_audio.lm.models.cache", "audio")
    context = transformer.transformer.cfg.context
    window = [caches.RotatingKVCache(context) for _ in transformer.transformer.layers]
    return lambda steps: transformer(steps, cache=window)[0]


class _CausalUpsample(nn.Module):
    """A causal transposed convolution whose kernel is two strides long, as one matrix product.

    MLX's own is several times slower on the CPU than all the rest of the decoder.
    """

    def __init__(self, convolution: nn.Module) -> None:
        super().__init__()
        channels, _, inputs = convolution.weight.shape
        halves = convolution.weight.reshape(channels, 2, -1, inputs)
        self.weight = halves.transpose(1, 3, 2, 0).reshape(2 * inputs, -1)
        self.bias = convolution.bias
        self.stride = halves.shape[2]

    def __call__(self, x: mx.array) -> mx.array:
        current = x.swapaxes(1, 2)
        previous = mx.pad(current[:, :-1], [(0, 0), (1, 0), (0, 0)])
        y = mx.concatenate([current, previous], axis=-1) @ self.weight
        return (y.reshape(len(x), -1, len(self.bias)) + self.bias).swapaxes(1, 2)


def read_codebook_vectors(files: list[Path], levels: int) -> list[np.ndarray]:
    """Return the vectors (2048, 256) of the first `levels` codebooks, without loading the rest of the codec."""
    checkpoint: Any = mx.load(str(files[0]))
    vectors = []
    for level in range(levels):
        kind, index = ("acoustic", level - 1) if level else ("semantic", 0)
        prefix = f"quantizer.{kind}_residual_vector_quantizer.layers.{index}.codebook"
        usage = mx.maximum(checkpoint[f"{prefix}.cluster_usage"], 1e-5)
        vectors.append(np.asarray((checkpoint[f"{prefix}.embed_sum"] / usage[:, None]).astype(mx.float32)))
    return vectors


def load_stock_model(file: Path) -> Any:
    """Return mlx-audio's unmodified Mimi with the weights of a transformers checkpoint."""
    mimi = import_extra("mlx_audio.codec.models.mimi.mimi", "audio")
    config = mimi.mimi_202407(32)
    config.transformer = dataclasses.replace(config.transformer, rope_traditional=False, gelu="erf")
    model = mimi.Mimi(config)
    checkpoint: Any = mx.load(str(file))
    model.load_weights(list(_convert_weights(checkpoint).items()), strict=True)
    for module in model.modules():
        if hasattr(module, "update_in_place"):  # codebooks and transposed convolutions hold derived arrays
            module.update_in_place()
    return model


def _convert_weights(checkpoint: dict[str, mx.array]) -> dict[str, mx.array]:
    weights = {}
    for name, value in checkpoint.items():
        if ".k_proj" in name or ".v_proj" in name:
            continue
        if ".q_proj" in name:
            value = mx.concatenate([checkpoint[name.replace(".q_proj", f".{part}_proj")] for part in "qkv"])
            name = name.replace(".q_proj", ".in_proj")
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if value.ndim == 3:
            value = value.transpose(1, 2, 0) if ".upsample." in name else value.swapaxes(1, 2)
        weights[name] = mx.contiguous(value)
    return weights
