"""Output heads that predict one code per RVQ codebook level from a hidden state."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_cot.nn.caches import make_layer_caches

type CodeSampler = Callable[[int, mx.array], mx.array]  # a sampler: (level, logits (b v)) -> codes (b)

_CHUNK_FLOATS = 2**21  # total size of all layers' inputs per chunk; activations are about 30 times larger


class CodeHeads(nn.Module):
    """One output matrix per codebook level. Subclasses define each matrix's input in `states`."""

    def __init__(self, dims: int, codebook_sizes: Sequence[int]) -> None:
        super().__init__()
        self.outputs = [nn.Linear(dims, size, bias=False) for size in codebook_sizes]
        self.chunk_frame_count: int | None = None  # loss chunk size; chunks are recomputed in the backward pass

    def states(self, hidden: mx.array, codes: mx.array) -> list[mx.array]:
        """Return each level's head input, from `hidden` (... d) and the teacher-forced target `codes` (... k)."""
        raise NotImplementedError

    def sample(self, hidden: mx.array, choose: CodeSampler) -> mx.array:
        """Sample one frame (b k) from `hidden` (b d), calling `choose(level, logits)` for each level."""
        raise NotImplementedError

    def __call__(self, hidden: mx.array, codes: mx.array) -> list[mx.array]:
        """Each level's logits (... v). Level i depends on no code from level i up, so those may be -1."""
        return [output(states) for output, states in zip(self.outputs, self.states(hidden, codes), strict=True)]


class LevelHeads(CodeHeads):
    """Parallel heads on the same hidden state, for the delay pattern and the flat layout's residual codes."""

    def states(self, hidden: mx.array, codes: mx.array) -> list[mx.array]:
        return [hidden] * len(self.outputs)

    def sample(self, hidden: mx.array, choose: CodeSampler) -> mx.array:
        return mx.stack([choose(level, logits) for level, logits in enumerate(self(hidden))], axis=-1)

    def __call__(self, hidden: mx.array, codes: mx.array | None = None) -> list[mx.array]:
        return [output(hidden) for output in self.outputs]


class DepthHeads(CodeHeads):
    """Heads on a small causal `stack` over a frame's codebook levels. Subclasses define the stack's inputs."""

    stack: nn.Module

    def get_chunk_frame_count(self) -> int:
        """Return the frames per loss chunk that limit the stack's activations to a few hundred megabytes."""
        width = self.outputs[0].weight.shape[1]
        return max(1, _CHUNK_FLOATS // (len(self.outputs) * len(self.stack.layers) * width))

    def project_context(self, hidden: mx.array) -> mx.array:
        """Project the backbone's `hidden` states (f d) to the depth stack's context (f 1 width)."""
        raise NotImplementedError

    def make_first_input(self, context: mx.array) -> mx.array:
        """The input (f 1 width) of step 0."""
        raise NotImplementedError

    def make_later_inputs(self, context: mx.array, codes: mx.array, first_level: int) -> mx.array:
        """The inputs (f i width) of the steps that follow codes (f i), which begin at `first_level`."""
        raise NotImplementedError

    def states(self, hidden: mx.array, codes: mx.array) -> list[mx.array]:
        levels = len(self.outputs)
        context = self.project_context(hidden.reshape(-1, hidden.shape[-1]))
        x = self.make_first_input(context)
        if levels > 1:
            later = self.make_later_inputs(context, codes.reshape(-1, levels)[:, :-1], 0)
            x = mx.concatenate([x, later], axis=1)
        states = self.stack(None, None, x).astype(hidden.dtype)
        return [step.reshape(*hidden.shape[:-1], -1) for step in mx.split(states, levels, axis=1)]

    def sample(self, hidden: mx.array, choose: CodeSampler) -> mx.array:
        context = self.project_context(hidden)
        cache = make_layer_caches(self.stack, None)
        codes: list[mx.array] = []
        for level, output in enumerate(self.outputs):
            x = (
                self.make_later_inputs(context, codes[-1][:, None], level - 1)
                if codes
                else self.make_first_input(context)
            )
            codes.append(choose(level, output(self.stack(None, cache, x)[:, 0])))
        return mx.stack(codes, axis=-1)


class DepthModule(DepthHeads):
    """A depth transformer over a frame's levels: step i takes the hidden state and the code of level i - 1.

    The hidden state is that of the position before the frame. `width` must be below 64 or a multiple of 64.
    """

    def __init__(self, dims: int, codebook_sizes: Sequence[int], width: int = 256, layers: int = 2) -> None:
        super().__init__(width, codebook_sizes)
        self._starts = tuple(accumulate(codebook_sizes[:-1], initial=0))
        self.projection = nn.Linear(dims, width, bias=False)
        self.embedding = nn.Embedding(max(self._starts[-1], 1), width)
        self.steps = nn.Embedding(len(codebook_sizes), width)
        self.stack = _DepthStack(width, layers)

    def project_context(self, hidden: mx.array) -> mx.array:
        return self.projection(hidden)[:, None].astype(mx.float32)

    def make_first_input(self, context: mx.array) -> mx.array:
        return context + self.steps.weight[0]

    def make_later_inputs(self, context: mx.array, codes: mx.array, first_level: int) -> mx.array:
        levels = slice(first_level, first_level + codes.shape[1])
        code_embeddings = self.embedding(mx.maximum(codes, 0) + mx.array(self._starts[levels]))
        return context + self.steps.weight[1:][levels] + code_embeddings


class _DepthStack(nn.Module):
    """A causal, KV-cached equivalent of `nn.TransformerEncoder`, with the same parameter names."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.layers = [_DepthLayer(width) for _ in range(layers)]
        self.ln = nn.LayerNorm(width)

    def __call__(self, _: None, cache: list[Any] | None, x: mx.array) -> mx.array:
        for index, layer in enumerate(self.layers):
            x = layer(x, cache[index] if cache else None)
        return self.ln(x)


class _DepthLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = nn.MultiHeadAttention(width, max(width // 64, 1))
        self.ln1 = nn.LayerNorm(width)
        self.ln2 = nn.LayerNorm(width)
        self.linear1 = nn.Linear(width, 2 * width)
        self.linear2 = nn.Linear(2 * width, width)

    def __call__(self, x: mx.array, cache: Any) -> mx.array:
        x = x + self._apply_attention(self.ln1(x), cache)
        return x + self.linear2(nn.relu(self.linear1(self.ln2(x))))

    def _apply_attention(self, x: mx.array, cache: Any) -> mx.array:
        attention = self.attention
        queries, keys, values = (
            mx.unflatten(projection(x), -1, (attention.num_heads, -1)).swapaxes(1, 2)
            for projection in (attention.query_proj, attention.key_proj, attention.value_proj)
        )
        if cache:
            keys, values = cache.update_and_fetch(keys, values)
        scale = queries.shape[-1] ** -0.5
        y = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=None if cache else "causal")
        return attention.out_proj(y.swapaxes(1, 2).flatten(2))
