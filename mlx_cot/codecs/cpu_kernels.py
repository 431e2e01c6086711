"""CPU speed-ups for mlx-audio's Whisper, wav2vec2 and Mimi. On a GPU, all of them are off.

On a CPU, MLX's exp, erf and layer norm cost these networks more than all their matrix products. Each has a faster form
here, which agrees with MLX's to about 1e-6. `optimize_for_cpu` installs them in a loaded model.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_cot.runtime.device import is_cpu_device

_EXP_TERMS = [0.25**power / math.factorial(power) for power in range(10)]  # of exp(x / 4)
# Abramowitz and Stegun, formula 7.1.28.
_ERF_TERMS = [1.0, 0.0705230784, 0.0422820123, 0.0092705272, 0.0001520143, 0.0002765672, 0.0000430638]


def optimize_for_cpu(model: nn.Module) -> None:
    """Give the submodules of `model` their CPU forward passes, for inference with weights that no longer change."""
    if not is_cpu_device():
        return
    for module in model.modules():
        if forward := _CPU_FORWARDS.get(type(module).__name__):
            override_forward(module, forward)


def override_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Make `module(...)` call `forward(module, ...)`. Other instances of its class are unaffected."""
    module.__class__ = _create_subclass(type(module), forward)


@cache
def _create_subclass(base: type, forward: Callable[..., Any]) -> type:
    return type(f"Overridden{base.__name__}", (base,), {"__call__": forward})


def _compile_shapeless(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
    return mx.compile(function, shapeless=True)


def _evaluate_polynomial(x: mx.array, terms: Sequence[float]) -> mx.array:
    """Summed in pairs, since MLX fuses only a short chain of operations into one loop."""
    sums: list[Any] = list(terms)
    while len(sums) > 1:
        unpaired = sums[-1:] if len(sums) % 2 else []
        sums = [low + high * x for low, high in zip(sums[::2], sums[1::2], strict=False)] + unpaired
        x = x.square()
    return sums[0]


def _compute_negative_exp(x: mx.array) -> mx.array:
    """Return exp(-x) for finite x >= 0."""
    return _evaluate_polynomial(x, _EXP_TERMS).square().square().reciprocal()


@_compile_shapeless
def elu(x: mx.array) -> mx.array:
    below_zero = (x.abs() - x) * 0.5  # `maximum` would branch
    return x + below_zero - 1 + _compute_negative_exp(below_zero)


def apply_elu(x: mx.array) -> mx.array:
    """ELU of `x` (1, channels, time), whose channels are last in memory. On a GPU, MLX's own."""
    return elu(x.squeeze(0).T).T[None] if is_cpu_device() else nn.elu(x)


@_compile_shapeless
def gelu(x: mx.array) -> mx.array:
    terms = [term * 0.5 ** (power / 2) for power, term in enumerate(_ERF_TERMS)]
    erfc = _evaluate_polynomial(x.abs(), terms).square().square().square().square().reciprocal()
    return (x + x.abs() - x.abs() * erfc) * 0.5


def compute_attention(queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
    """Unmasked attention on arrays (heads, time, head size), returning (time, width). On a GPU, MLX's fused kernel."""
    scale = queries.shape[-1] ** -0.5
    if is_cpu_device():
        heads = []
        # NumPy's softmax is several times faster than MLX's, and one head at a time stays in the processor's cache.
        for query, key, value in zip(*map(np.asarray, (queries * scale, keys, values)), strict=True):
            weights = query @ key.T
            weights -= weights.max(axis=1, keepdims=True)
            np.exp(weights, out=weights)
            heads.append(weights @ value / weights.sum(axis=1, keepdims=True))
        output = mx.array(np.stack(heads))
    else:
        output = mx.fast.scaled_dot_product_attention(queries[None], keys[None], values[None], scale=scale)[0]
    return _join_heads(output)


def split_heads(x: mx.array, head_count: int) -> mx.array:
    """Reshape (time, width) to (heads, time, head size)."""
    return mx.contiguous(x.reshape(len(x), head_count, -1).swapaxes(0, 1))


def _join_heads(x: mx.array) -> mx.array:
    return x.swapaxes(0, 1).reshape(x.shape[1], -1)


def frame_samples(samples: mx.array, size: int, stride: int) -> mx.array:
    """Return a strided view (frames, `size`) of `samples`, with a hop of `stride`."""
    return mx.as_strided(samples, ((len(samples) - size) // stride + 1, size), (stride, 1))


class Convolution:
    """An unpadded convolution, with a weight (outputs, taps, inputs), as matrix products that copy no windows.

    Each `stride` steps of the input are read as one row, so a kernel of two strides takes two products.
    """

    def __init__(self, weight: mx.array, bias: mx.array | None, stride: int = 1) -> None:
        outputs, self.taps, inputs = weight.shape
        self.stride = stride
        self._weight = weight
        self._bias = mx.zeros(outputs) if bias is None else bias
        flat = weight.reshape(outputs, -1).T
        row = stride * inputs
        self._weight_blocks = [mx.contiguous(flat[start : start + row]) for start in range(0, len(flat), row)]
        mx.eval(self._bias, self._weight_blocks)

    def __call__(self, x: mx.array) -> mx.array:
        if x.shape[1] == 1:  # the windows of a waveform are small enough to copy
            return mx.addmm(self._bias, frame_samples(x[:, 0], self.taps, self.stride), self._weight[..., 0].T)
        steps = (len(x) - self.taps) // self.stride + 1
        padding = math.ceil(len(x) / self.stride) * self.stride - len(x)
        rows = (mx.pad(x, [(0, padding), (0, 0)]) if padding else x).reshape(-1, self.stride * x.shape[1])
        y = self._bias
        for shift, weight_block in enumerate(self._weight_blocks):
            y = mx.addmm(y, rows[shift : shift + steps, : len(weight_block)], weight_block)
        return y


def _apply_layer_norm(module: Any, x: mx.array) -> mx.array:
    averaging = mx.full((x.shape[-1], 1), 1 / x.shape[-1])  # a matrix product is several times faster than `mean`
    centered = x - x @ averaging
    return centered * mx.rsqrt((centered * centered) @ averaging + module.eps) * module.weight + module.bias


def _convolve(module: Any, x: mx.array, stride: int) -> mx.array:
    """Unpadded convolution of `x` (time, channels) with the weight and bias of `module`."""
    if not hasattr(module, "convolution"):
        module.convolution = Convolution(module.weight, module.get("bias"), stride)
    return module.convolution(x)


def _apply_conv1d(module: Any, x: mx.array) -> mx.array:
    if module.padding:
        x = mx.pad(x, [(0, 0), (module.padding, module.padding), (0, 0)])
    return _convolve(module, x.squeeze(0), module.stride)[None]


def _apply_whisper_block(block: Any, x: mx.array) -> tuple[mx.array, None, None]:
    """An encoder block. mlx-audio calls GELU as a function here, so there is no submodule to override."""
    x = x + block.attn(block.attn_ln(x))[0]
    return x + block.mlp2(gelu(block.mlp1(block.mlp_ln(x)))), None, None


def _apply_wav2vec2_conv_layer(layer: Any, x: mx.array) -> mx.array:
    """Applies GELU before transposing back to (1, channels, time): on a transposed array it is several times slower."""
    x = layer.conv(x.swapaxes(1, 2))
    return gelu(layer.layer_norm(x) if "layer_norm" in layer else x).swapaxes(1, 2)


def _apply_wav2vec2_attention(module: Any, x: mx.array, attention_mask: None) -> tuple[mx.array, None]:
    projections = (module.q_proj, module.k_proj, module.v_proj)
    output = compute_attention(*(split_heads(project(x.squeeze(0)), module.num_heads) for project in projections))
    return module.out_proj(output)[None], None


def _apply_wav2vec2_grouped_conv(module: Any, x: mx.array) -> mx.array:
    """The weight-normalized positional convolution, as one matrix product over each group's windows."""
    _, kernel_size, group_size = module.weight_v.shape
    if "_weight" not in module:
        norms = module.weight_v.square().sum(axis=(0, 2), keepdims=True).sqrt()
        module._weight = (module.weight_g / norms * module.weight_v).reshape(module.groups, group_size, -1)
    padded = mx.pad(split_heads(x.squeeze(0), module.groups), [(0, 0), (module.padding, module.padding), (0, 0)])
    shape = (module.groups, padded.shape[1] - kernel_size + 1, kernel_size * group_size)
    inputs = mx.as_strided(padded, shape, (padded.shape[1] * group_size, group_size, 1))
    return (_join_heads(inputs @ module._weight.swapaxes(1, 2)) + module.bias)[None]


def _convolve_causally(module: Any, x: mx.array) -> mx.array:
    """Mimi's convolution on `x` (time, channels): padded on the left, and on the right up to a whole stride."""
    conv = module.conv.conv
    padding = (module._ksize - conv._stride, -len(x) % conv._stride)
    if any(padding):
        x = mx.pad(x, [padding, (0, 0)], module._pad_mode)
    return _convolve(conv, x, conv._stride)


def _apply_mimi_encoder_layer(layer: Any, x: mx.array) -> mx.array:
    """Works with the channels last, where mlx-audio transposes `x` (1, channels, time) around every convolution."""
    return _convolve_causally(layer.downsample, elu(_apply_mimi_residuals(layer, x.squeeze(0).T))).T[None]


def _apply_mimi_decoder_layer(layer: Any, x: mx.array) -> mx.array:
    upsampled = layer.upsample(apply_elu(x))
    return _apply_mimi_residuals(layer, upsampled.squeeze(0).T).T[None]


def _apply_mimi_residuals(layer: Any, x: mx.array) -> mx.array:
    for residual in layer.residuals:
        first, second = residual.block
        x = x + _convolve_causally(second, elu(_convolve_causally(first, elu(x))))
    return x


# By class name, so that no model's module is imported for another's sake. Convolutions take a batch of one.
_CPU_FORWARDS: dict[str, Callable[..., Any]] = {
    "LayerNorm": _apply_layer_norm,
    "GELU": lambda _, x: gelu(x),
    "Conv1d": _apply_conv1d,
    "ResidualAttentionBlock": _apply_whisper_block,
    "Wav2Vec2LayerNormConvLayer": _apply_wav2vec2_conv_layer,
    "Wav2Vec2NoLayerNormConvLayer": _apply_wav2vec2_conv_layer,
    "Wav2Vec2Attention": _apply_wav2vec2_attention,
    "WNConv1d": _apply_wav2vec2_grouped_conv,
    "StreamableConv1d": lambda module, x: _convolve_causally(module, x.squeeze(0).T).T[None],
    "EncoderLayer": _apply_mimi_encoder_layer,
    "DecoderLayer": _apply_mimi_decoder_layer,
    "MlpNoGating": lambda module, x: module.linear2(gelu(module.linear1(x))),
}
