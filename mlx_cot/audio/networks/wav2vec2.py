"""mlx-audio's wav2vec2 CTC model, with its feature encoder run in chunks to bound memory."""

import math
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_cot.audio.networks import load_float32_weights
from mlx_cot.codecs.cpu_kernels import frame_samples, optimize_for_cpu
from mlx_cot.errors import import_extra

CHUNK_STEPS = 40  # equal chunks reuse each other's buffers


class Wav2Vec2:
    def __init__(self, config: dict[str, Any], weights_file: Path) -> None:
        if config.get("adapter_attn_dim") or config.get("add_adapter"):
            raise ValueError("wav2vec2 models with adapters are not supported")
        if {config.get("hidden_act", "gelu"), config.get("feat_extract_activation", "gelu")} != {"gelu"}:
            raise ValueError("hidden_act and feat_extract_activation must be 'gelu'")
        config = config | {"num_feat_extract_layers": len(config["conv_stride"])}
        self._model = import_extra("mlx_audio.stt.models.mms", "audio").Model(config)
        load_float32_weights(self._model, self._model.sanitize(mx.load(str(weights_file))))
        optimize_for_cpu(self._model)

    def compute_logits(self, samples: mx.array) -> mx.array:
        """CTC logits (steps, ids) for one clip of normalized `samples`."""
        backbone = self._model.wav2vec2
        hidden_states, _ = backbone.feature_projection(self._extract_features(samples))
        return self._model.lm_head(backbone.encoder(hidden_states).last_hidden_state)[0]

    def _extract_features(self, samples: mx.array) -> mx.array:
        """The feature encoder's output (1, steps, channels)."""
        config = self._model.config
        strides = config.conv_stride
        hop = math.prod(strides)
        receptive_field = 1 + sum((size - 1) * math.prod(strides[:i]) for i, size in enumerate(config.conv_kernel))
        layers = list(self._model.wav2vec2.feature_extractor.conv_layers)
        if config.feat_extract_norm == "group":
            layers[0] = _fold_group_norm(layers[0], samples)
        chunks = []
        for start in range(0, len(samples) - receptive_field + 1, CHUNK_STEPS * hop):
            x = samples[None, None, start : start + (CHUNK_STEPS - 1) * hop + receptive_field]
            for layer in layers:
                x = layer(x)
            chunks.append(x.swapaxes(1, 2))
            mx.eval(chunks[-1])
        return mx.concatenate(chunks, axis=1)


def _fold_group_norm(layer: Any, samples: mx.array) -> Any:
    """Return the first `layer` as a function of a chunk, with its group norm's statistics taken over all `samples`.

    The statistics follow from the mean and covariance of the input windows, so the whole output is never held.
    """
    weight, norm, stride = layer.conv.weight[..., 0], layer.layer_norm, layer.conv.stride
    kernel_size = weight.shape[1]
    inputs = frame_samples(samples, kernel_size, stride)
    mean = inputs.mean(axis=0)
    covariance = (inputs - mean).T @ (inputs - mean) / len(inputs)
    variance = mx.maximum((weight @ covariance * weight).sum(axis=1), 0)
    weight = weight * (norm.weight * mx.rsqrt(variance + norm.eps))[:, None]
    bias = norm.bias - weight @ mean
    return lambda x: layer.activation(mx.addmm(bias, frame_samples(x[0, 0], kernel_size, stride), weight.T)).T[None]
