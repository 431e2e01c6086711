"""KV caches and SSM state caches for generation.

Rows of a batch need not advance together: a padding position (`real` is false) leaves that row's state unchanged.
The backbone's caches have static shapes, so that a compiled decode step can take and return them.
"""

from typing import Any

import mlx.core as mx


class CachePositions:
    """The occupied KV cache slots, RoPE offsets and attention mask, shared by all layers of a stack.

    Args:
        rows: The batch size.
        capacity: The number of KV cache slots per row; 0 if the stack has no attention layer.
    """

    def __init__(self, rows: int, capacity: int) -> None:
        self.filled = mx.zeros((rows, capacity), mx.bool_)
        self.first_slot = self.next_slot = mx.array([0])
        self.real = mx.zeros((rows, 0), mx.bool_)
        self.offsets = mx.zeros(rows, mx.int32)
        self.visible = self.filled

    def advance(self, real: mx.array) -> None:
        """Register the next input positions. `real` (b n) is false for padding, which must be on the left."""
        if not self.filled.size:  # no attention layer
            self.real = real
            return
        count = real.shape[1]
        start = self.next_slot
        self.offsets = self.filled.sum(axis=1) + real.sum(axis=1) - count
        self.filled = mx.slice_update(self.filled, real, start, axes=[1])
        self.first_slot, self.next_slot, self.real = start, start + count, real

        slots = mx.arange(self.filled.shape[1])
        query_slots = (start + mx.arange(count))[:, None]
        # Every position attends to itself, so that no softmax is empty.
        self.visible = (self.filled[:, None, None] & (slots < query_slots)) | (slots == query_slots)


class StaticKVCache:
    """A preallocated KV cache with the interface that mlx-lm's attention layers call."""

    def __init__(self, positions: CachePositions) -> None:
        self.positions = positions
        self.arrays: list[mx.array] = []

    @property
    def offset(self) -> mx.array:
        return self.positions.offsets

    def make_mask(self, *_: Any, **__: Any) -> mx.array:
        return self.positions.visible

    def update_and_fetch(self, *updates: mx.array) -> list[mx.array]:
        capacity = self.positions.filled.shape[1]
        buffers = self.arrays or [
            mx.zeros((*update.shape[:2], capacity, update.shape[3]), update.dtype) for update in updates
        ]
        start = self.positions.first_slot
        self.arrays = [
            mx.slice_update(buffer, update, start, axes=[2]) for buffer, update in zip(buffers, updates, strict=True)
        ]
        return self.arrays


class SSMCache:
    """A Mamba-2 layer's convolution window and SSM state."""

    def __init__(self, positions: CachePositions | None = None) -> None:
        self.positions = positions
        self.arrays: list[mx.array] = []


class DepthKVCache:
    """A KV cache over the codebook levels of one frame. All rows advance together, one step per call."""

    def __init__(self) -> None:
        self.arrays: list[mx.array] = []

    @property
    def offset(self) -> int:
        return self.arrays[0].shape[2] if self.arrays else 0

    def update_and_fetch(self, *updates: mx.array) -> list[mx.array]:
        pairs = zip(self.arrays, updates, strict=False)
        self.arrays = [mx.concatenate([buffer, update], axis=2) for buffer, update in pairs] or list(updates)
        return self.arrays


def make_layer_caches(stack: Any, positions: CachePositions | None) -> list[Any]:
    """Create one cache per layer of `stack`. With `positions=None`, they cover the levels of one frame."""

    def make_cache(layer: Any) -> Any:
        if getattr(layer, "recurrent", False):
            return SSMCache(positions)
        return DepthKVCache() if positions is None else StaticKVCache(positions)

    return [make_cache(layer) for layer in stack.layers]
