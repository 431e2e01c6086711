"""Embedding tables for text tokens, speakers and codec codes."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import mlx.core as mx
import mlx.nn as nn


class ResizableEmbedding(nn.Module):
    """An embedding table of shape (`rows`, `width`) that can be extended and can serve as an output matrix.

    New rows are a separate parameter, `added`, so that they can be trained while `weight` is frozen.
    """

    def __init__(self, rows: int, width: int, scale: float = 0.02) -> None:
        super().__init__()
        self.weight = scale * mx.random.normal((rows, width))

    @property
    def rows(self) -> int:
        return len(self.weight) + len(self.get("added", ()))

    def __call__(self, rows: mx.array) -> mx.array:
        if "added" not in self:
            return self.weight[rows].astype(mx.float32)
        base_row_count = len(self.weight)
        rows = rows.astype(mx.int32)  # `argmax` returns uint32, for which `rows - old` would wrap
        base_rows = self.weight[mx.minimum(rows, base_row_count - 1)]
        return mx.where(
            rows[..., None] < base_row_count, base_rows, self["added"][mx.maximum(rows - base_row_count, 0)]
        )

    def as_linear(self, x: mx.array) -> mx.array:
        """Project hidden states (... d) to logits (... v), one per row."""
        logit_blocks = [x @ self[name].T for name in ("weight", "added") if name in self]
        return mx.concatenate(logit_blocks, axis=-1)

    def add_rows(self, count: int) -> None:
        """Append `count` rows, initialized near the mean of `weight`."""
        if count <= 0:
            return
        base_rows = self.weight.astype(mx.float32)
        new_rows = base_rows.mean(axis=0) + 0.1 * base_rows.std(axis=0) * mx.random.normal((count, base_rows.shape[1]))
        self.added: mx.array = mx.concatenate([self["added"], new_rows]) if "added" in self else new_rows

    def merge_added_rows(self) -> None:
        """Concatenate the added rows onto `weight`."""
        if "added" in self:
            self.weight = mx.concatenate([self.weight, self.pop("added")])


class CodeEmbedding(nn.Module):
    """Embed codes (... k) as the sum (... d) of one vector per codebook level.

    A negative code marks an empty level, which has a dedicated embedding in each codebook.
    """

    def __init__(self, dims: int, codebook_sizes: Sequence[int]) -> None:
        super().__init__()
        *starts, rows = accumulate((size + 1 for size in codebook_sizes), initial=0)
        self._starts, self._sizes = tuple(starts), tuple(codebook_sizes)
        self.weight = mx.zeros((rows, dims))

    def __call__(self, codes: mx.array) -> mx.array:
        if codes.shape[-1] != len(self._starts):
            raise ValueError(f"expected codes of {len(self._starts)} levels, got shape {codes.shape}")
        codes, offsets = _validate_codes(codes, self._sizes, self.training)
        rows = mx.maximum(codes + 1, 0) + mx.array(self._starts)
        return self.weight[rows].astype(mx.float32).sum(axis=-2) + offsets.sum(axis=-1, keepdims=True)


class ChannelEmbedding(nn.Module):
    """One table per channel of a dialogue's codes. Like torch's `padding_idx`, the `filler` code gets no gradient."""

    def __init__(self, dims: int, channels: int, size: int, filler: int) -> None:
        super().__init__()
        self.size = size
        self.filler = filler
        self.weight = mx.zeros((channels * size, dims))

    def __call__(self, codes: mx.array, first_channel: int = 0) -> mx.array:
        """Embed codes (... k), starting at `first_channel`, as (... k d). A negative code is treated as `filler`."""
        codes, offsets = _validate_codes(mx.where(codes < 0, self.filler, codes), (self.size,), self.training)
        channels = first_channel + mx.arange(codes.shape[-1])
        vectors = self.weight[channels * self.size + codes].astype(mx.float32)
        return stop_gradient_where(codes == self.filler, vectors) + offsets[..., None]


def _validate_codes(codes: mx.array, sizes: tuple[int, ...], raises: bool) -> tuple[mx.array, mx.array]:
    """Return `codes` (... k) clipped to their codebooks' `sizes`, and offsets to add: NaN if clipped, else 0.

    With `raises`, a code out of range raises ValueError instead. That evaluates `codes`, which would stall decoding,
    and which `mx.compile` does not allow.
    """
    limits = mx.array(sizes)
    is_out_of_range, has_error = codes >= limits, False
    with suppress(ValueError):
        has_error = raises and bool(is_out_of_range.any())
    if has_error:
        max_code = int(mx.where(is_out_of_range, codes, 0).max())
        raise ValueError(f"code {max_code} is outside the codebook sizes {sizes}: use data.codebook_sizes")
    return mx.minimum(codes, limits - 1), mx.where(is_out_of_range, math.nan, 0.0)


def stop_gradient_where(mask: mx.array, vectors: mx.array) -> mx.array:
    """Return `vectors` (... d) with the gradient blocked wherever `mask` (...) is true."""
    return mx.where(mask[..., None], mx.stop_gradient(vectors), vectors)


def merge_added_rows(model: nn.Module) -> None:
    """Merge the added rows of every `ResizableEmbedding` in `model` into its `weight`."""
    for module in model.modules():
        if isinstance(module, ResizableEmbedding):
            module.merge_added_rows()


def get_output_rows(layer: nn.Module) -> tuple[mx.array | None, mx.array | None]:
    """Return the `matrix` (trainable rows) and `frozen` arguments of `linear_cross_entropy` for an output `layer`."""
    added = layer.get("added")
    if "weight" not in layer.trainable_parameters():
        return added, layer.weight
    return (layer.weight if added is None else mx.concatenate([layer.weight, added])), None
