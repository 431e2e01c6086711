"""Residual stacks of dilated 1-D convolutions, computed as matrix products. Axes: b rows, n positions, d width."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

DROPOUT_MASK_COUNT = 1024


class Dropout(NamedTuple):
    """The `probability` of zeroing an element, and random integers (b n) that select each position's masks."""

    probability: float
    indices: mx.array

    def advance(self, count: int) -> Dropout:
        """Return the dropout that has other masks, for the layer `count` layers later."""
        return Dropout(self.probability, self.indices + count)

    def apply(self, x: mx.array) -> mx.array:
        masks = mx.array(_sample_dropout_masks(x.shape[-1], self.probability))
        return x * masks[self.indices % DROPOUT_MASK_COUNT]


def normalize(x: mx.array) -> mx.array:
    """RMS-normalize the last axis, without a learned scale."""
    return mx.fast.rms_norm(x, None, 1e-5)


def shift_positions(x: mx.array, offset: int) -> mx.array:
    """Return `y` (b n d) with `y[:, i] = x[:, i - offset]`, and zeros where that index is out of range."""
    if offset > 0:
        return mx.pad(x, [(0, 0), (offset, 0), (0, 0)])[:, : x.shape[1]]
    return mx.pad(x, [(0, 0), (0, -offset), (0, 0)])[:, -offset:] if offset else x


class ConvolutionBlock(nn.Module):
    """A pre-norm MLP that reads the positions at `offsets` before each position. A negative offset looks ahead."""

    def __init__(self, width: int, offsets: Sequence[int], hidden_width: int) -> None:
        super().__init__()
        self._offsets = np.array(offsets)  # nn.Module would register a tuple as a container of parameters
        self.up = nn.Linear(width * len(offsets), hidden_width, bias=False)
        self.down = nn.Linear(hidden_width, width, bias=False)

    def __call__(self, x: mx.array, mask: mx.array | None = None) -> mx.array:
        """Return the residual update (b n d). `mask` (b n 1) is 0 on padding, which a non-causal block must hide."""
        x = normalize(x) if mask is None else normalize(x) * mask
        return self._project([shift_positions(x, offset) for offset in self._offsets.tolist()])

    def step(self, x: mx.array, history: list[mx.array]) -> mx.array:
        """Return the update for one position (b d) of a causal block. `history` holds its earlier inputs."""
        if not history:
            history += [mx.zeros_like(x)] * (int(self._offsets.max()) + 1)
        history[:] = [normalize(x), *history[:-1]]
        return self._project([history[offset] for offset in self._offsets.tolist()])

    def _project(self, taps: list[mx.array]) -> mx.array:
        return self.down(mx.maximum(self.up(mx.concatenate(taps, axis=-1)), 0))


class ConvolutionStack(nn.Module):
    """Residual `ConvolutionBlock`s, one for each entry of `offsets`, followed by RMS normalization."""

    def __init__(self, width: int, offsets: Sequence[Sequence[int]], hidden_width: int) -> None:
        super().__init__()
        self.layers = [ConvolutionBlock(width, block_offsets, hidden_width) for block_offsets in offsets]

    def __call__(self, x: mx.array, mask: mx.array | None = None, dropout: Dropout | None = None) -> mx.array:
        """Return the states (b n d).

        Args:
            x: Inputs, shape (b n d).
            mask: 0 on padding, shape (b n 1). A causal stack needs none.
            dropout: Applied to each block's update.
        """
        for index, layer in enumerate(self.layers):
            update = layer(x, mask)
            x = x + (dropout.advance(index).apply(update) if dropout else update)
        return normalize(x)

    def create_cache(self) -> list[list[mx.array]]:
        """Return an empty cache for `step`. Its size does not grow with the sequence."""
        return [[] for _ in self.layers]

    def step(self, x: mx.array, cache: list[list[mx.array]]) -> mx.array:
        """Return the state (b d) of the next position of a causal stack, and update `cache` in place."""
        for layer, history in zip(self.layers, cache, strict=True):
            x = x + layer.step(x, history)
        return normalize(x)


@cache
def _sample_dropout_masks(width: int, dropout: float) -> np.ndarray:
    """A fixed table of masks makes a row's dropout independent of its batch, and is cheaper than fresh random bits."""
    is_kept = np.random.RandomState(0).random_sample((DROPOUT_MASK_COUNT, width)) >= dropout
    return (is_kept / (1 - dropout)).astype(np.float32)
