"""A trainable Mamba-2 stack, with the parameter names of the reference implementation.

For each head, the recurrence is state <- exp(log_decay) * state + outer(x, B), and y = state @ C. Over a whole
sequence it is computed as matrix products over chunks (the SSD algorithm).

Further axis letters: m chunks, c positions per chunk, g groups, r heads per group, p head size, s state size.
"""

import math
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_cot.nn.caches import SSMCache
from mlx_cot.nn.ops import exp, silu

CHUNK = 64  # maximum positions per chunk


@dataclass(frozen=True, kw_only=True)
class Mamba2Config:
    """The hyperparameters of a `Mamba2Stack`."""

    hidden_size: int
    num_hidden_layers: int
    num_heads: int
    head_dim: int = 64
    state_size: int = 128
    n_groups: int = 1
    conv_kernel: int = 4
    use_bias: bool = False
    use_conv_bias: bool = True
    time_step_limit: tuple[float, float] | None = None
    layer_norm_epsilon: float = 1e-5  # of the last norm
    block_norm_epsilon: float = 1e-5
    gated_norm_epsilon: float = 1e-5
    gated_norm_groups: int = 1
    attention_layers: tuple[int, ...] = ()  # indices of the layers that use attention instead of the SSM


class Mamba2Stack(nn.Module):
    """Mamba-2 blocks followed by a final norm."""

    def __init__(self, config: Mamba2Config) -> None:
        super().__init__()
        self.layers = [Mamba2Block(config, index) for index in range(config.num_hidden_layers)]
        self.norm = nn.RMSNorm(config.hidden_size, config.layer_norm_epsilon)

    def __call__(self, _: None, cache: list[Any] | None, input_embeddings: mx.array) -> mx.array:
        """Map `input_embeddings` (b n d) to hidden states. The signature is that of mlx-lm's stacks."""
        x = input_embeddings
        for index, layer in enumerate(self.layers):
            x = layer(x, cache[index] if cache else None)
        return self.norm(x)


class Mamba2Block(nn.Module):
    """A pre-norm residual block. It uses attention if `index` is in `config.attention_layers`."""

    def __init__(self, config: Mamba2Config, index: int) -> None:
        super().__init__()
        self.recurrent = index not in config.attention_layers
        self.norm = nn.RMSNorm(config.hidden_size, config.block_norm_epsilon)
        self.mixer = Mamba2Mixer(config) if self.recurrent else HybridAttention(config.hidden_size, config.head_dim)

    def __call__(self, x: mx.array, cache: Any = None) -> mx.array:
        return x + self.mixer(self.norm(x), cache)


class Mamba2Mixer(nn.Module):
    """Input projection, causal convolution, selective scan, gated norm and output projection."""

    def __init__(self, config: Mamba2Config) -> None:
        super().__init__()
        self.config = config
        inner_size = config.num_heads * config.head_dim
        channels = inner_size + 2 * config.n_groups * config.state_size
        self.in_proj = nn.Linear(config.hidden_size, inner_size + channels + config.num_heads, bias=config.use_bias)
        self.conv1d = nn.Conv1d(channels, channels, config.conv_kernel, groups=channels, bias=config.use_conv_bias)
        self.norm = nn.RMSNorm(inner_size, config.gated_norm_epsilon)
        self.out_proj = nn.Linear(inner_size, config.hidden_size, bias=config.use_bias)

        # The reference initialization: decay time constants range from a few positions to hundreds.
        dt = mx.exp(mx.linspace(math.log(0.001), math.log(0.1), config.num_heads))
        self.dt_bias = mx.log(mx.expm1(dt))  # softplus undoes this
        self.A_log = mx.log(mx.random.uniform(1, 16, (config.num_heads,)))
        self.D = mx.ones(config.num_heads)
        self.out_proj.weight /= math.sqrt(config.num_hidden_layers)

    def __call__(self, x: mx.array, cache: SSMCache | None = None) -> mx.array:
        return self.out_proj(self.mix(self.in_proj(x), cache))

    def mix(self, projected: mx.array, cache: SSMCache | None) -> mx.array:
        """Compute all between the two projections, in float32. If `cache` has a state, n must be 1."""
        config = self.config
        inner_size, groups = config.num_heads * config.head_dim, config.n_groups
        gate, conv_inputs, dt = mx.split(projected.astype(mx.float32), [inner_size, -config.num_heads], axis=-1)
        dt = nn.softplus(dt + self.dt_bias)
        if config.time_step_limit:
            dt = mx.clip(dt, *config.time_step_limit)

        real = cache.positions.real[..., None] if cache and cache.positions else None
        if real is not None:
            dt, conv_inputs = dt * real, conv_inputs * real  # dt = 0 leaves the state unchanged
        history, state = cache.arrays if cache and cache.arrays else (None, None)
        window = _prepend_history(history, conv_inputs, config.conv_kernel - 1)
        x, B, C = mx.split(
            silu(self._apply_convolution(window)), [inner_size, inner_size + groups * config.state_size], axis=-1
        )

        x = mx.unflatten(x, -1, (groups, -1, config.head_dim))
        log_decay = -dt * mx.exp(self.A_log)
        dt, log_decay, B, C = (mx.unflatten(array, -1, (groups, -1)) for array in (dt, log_decay, B, C))
        inputs = x * dt[..., None], log_decay, B, C
        y, new_state = scan_sequence(*inputs) if state is None else scan_step(*inputs, state)
        y = (y + x * self.D.reshape(groups, -1, 1)).flatten(2)

        if cache:
            new_history = window[:, conv_inputs.shape[1] :]
            if real is not None and history is not None:
                new_history = mx.where(real, new_history, history)
            cache.arrays = [new_history, new_state]
        return self._apply_norm(y * silu(gate))

    def _apply_convolution(self, window: mx.array) -> mx.array:
        """Convolve as a sum of shifted products, because MLX's grouped convolution has a much slower gradient."""
        taps = self.conv1d.weight[..., 0].T
        length = window.shape[1] - len(taps) + 1
        total = self.conv1d.get("bias", 0)
        for shift in range(len(taps)):
            total = total + window[:, shift : shift + length] * taps[shift]
        return total

    def _apply_norm(self, y: mx.array) -> mx.array:
        if self.config.gated_norm_groups == 1:
            return self.norm(y)
        by_group = mx.unflatten(y, -1, (self.config.gated_norm_groups, -1))
        return mx.fast.rms_norm(by_group, None, self.norm.eps).flatten(-2) * self.norm.weight


def _prepend_history(history: mx.array | None, conv_inputs: mx.array, count: int) -> mx.array:
    """Prepend the `count` previous positions to `conv_inputs`: `history`, or zeros at the start of a sequence."""
    if history is None:
        return mx.pad(conv_inputs, [(0, 0), (count, 0), (0, 0)])
    return mx.concatenate([history, conv_inputs], axis=1)


class HybridAttention(nn.Module):
    """The attention mixer of a hybrid stack: no bias, and RoPE on adjacent pairs."""

    def __init__(self, width: int, head_width: int) -> None:
        super().__init__()
        self.head_width = head_width
        self.in_proj = nn.Linear(width, 3 * width, bias=False)
        self.out_proj = nn.Linear(width, width, bias=False)
        self.rope = nn.RoPE(head_width, traditional=True)

    def __call__(self, x: mx.array, cache: Any = None) -> mx.array:
        qkv = mx.split(self.in_proj(x), 3, axis=-1)
        queries, keys, values = (mx.unflatten(part, -1, (-1, self.head_width)).swapaxes(1, 2) for part in qkv)
        offset = cache.offset if cache else 0
        queries, keys = self.rope(queries, offset), self.rope(keys, offset)
        if cache:
            keys, values = cache.update_and_fetch(keys, values)
        mask = cache.make_mask() if cache else "causal"
        y = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=self.head_width**-0.5, mask=mask)
        return self.out_proj(y.swapaxes(1, 2).flatten(2))


def scan_sequence(x: mx.array, log_decay: mx.array, B: mx.array, C: mx.array) -> tuple[mx.array, mx.array]:
    """Run the recurrence over a sequence, from a zero state.

    Args:
        x: Inputs (b n g r p).
        log_decay: The log of each step's decay (b n g r).
        B: Input projections (b n g s).
        C: Output projections (b n g s).

    Returns:
        The outputs (b n g r p) and the final state (b g r p s).
    """
    batch_size, length, groups, heads, width = x.shape
    chunks = math.ceil(length / CHUNK)
    size = math.ceil(length / chunks)
    x, log_decay, B, C = (_split_into_chunks(array, chunks, size) for array in (x, log_decay, B, C))
    cumulative_log_decay = log_decay.cumsum(axis=3)  # b m g c r

    y = _scan_within_chunks(x, cumulative_log_decay, B, C)

    # Each chunk's contribution to the state. All heads of a group share one product.
    chunk_log_decay = cumulative_log_decay[:, :, :, -1:]
    decayed_inputs = x * exp(chunk_log_decay - cumulative_log_decay)[..., None]
    chunk_states = decayed_inputs.flatten(-2).swapaxes(-1, -2) @ B
    states = _scan_across_chunks(
        chunk_states.reshape(batch_size, chunks, groups, heads, -1), chunk_log_decay[:, :, :, 0]
    )
    states = states.reshape(batch_size, chunks, groups, heads * width, -1)

    if chunks > 1:
        state_outputs = C[:, 1:] @ states[:, :-1].swapaxes(-1, -2)
        state_outputs = mx.unflatten(state_outputs, -1, (heads, width)) * exp(cumulative_log_decay[:, 1:])[..., None]
        y = y + mx.pad(state_outputs, [(0, 0), (1, 0), (0, 0), (0, 0), (0, 0), (0, 0)])
    y = y.swapaxes(2, 3).flatten(1, 2)[:, :length]
    return y, mx.unflatten(states[:, -1], 2, (heads, width))


def scan_step(x: mx.array, log_decay: mx.array, B: mx.array, C: mx.array, state: mx.array) -> tuple[mx.array, mx.array]:
    """Like `scan_sequence`, for one position (n = 1) that continues from `state` (b g r p s)."""
    decay = mx.exp(log_decay[:, 0])  # before it is broadcast, or a fused kernel computes it for every element
    state = decay[..., None, None] * state + x[:, 0, ..., None] * B[:, 0, :, None, None]
    y = state.flatten(2, 3) @ C[:, 0, ..., None]
    return y.reshape(x.shape), state


def _split_into_chunks(array: mx.array, chunks: int, size: int) -> mx.array:
    """Reshape (b n g ...) to (b m g c ...). The zero padding of the last chunk leaves the state unchanged."""
    if padding := chunks * size - array.shape[1]:
        array = mx.pad(array, [(0, 0), (0, padding)] + [(0, 0)] * (array.ndim - 2))
    return mx.unflatten(array, 1, (chunks, size)).swapaxes(2, 3)


def _scan_within_chunks(x: mx.array, cumulative_log_decay: mx.array, B: mx.array, C: mx.array) -> mx.array:
    """Compute the intra-chunk outputs: attention without a softmax, with scores that decay with distance."""
    causal = mx.tri(x.shape[3])
    scores = (C @ B.swapaxes(-1, -2)) * causal
    cumulative_log_decay = cumulative_log_decay.swapaxes(-1, -2)
    decay = exp((cumulative_log_decay[..., :, None] - cumulative_log_decay[..., None, :]) * causal)
    return ((scores[:, :, :, None] * decay) @ x.swapaxes(3, 4)).swapaxes(3, 4)


def _scan_across_chunks(chunk_states: mx.array, log_decay: mx.array) -> mx.array:
    """Return the state (b m g r ps) after each chunk, from per-chunk `chunk_states` and `log_decay` (b m g r)."""
    chunks = chunk_states.shape[1]
    if chunks == 1:
        return chunk_states
    # One cumulative sum per start chunk, because the difference of two long sums would lose precision.
    segment_sums = (mx.moveaxis(log_decay, 1, -1)[..., None] * mx.tri(chunks, k=-1)).cumsum(axis=-2)
    decay = exp(segment_sums) * mx.tri(chunks)
    return mx.moveaxis(decay @ mx.moveaxis(chunk_states, 1, -2), -2, 1)
