"""The loss functions of each layout.

Each takes the backbone's `hidden` states (b n d) and the collated `batch`, unshifted: the next-token shift is
applied here, once. If the batch has `row_weights` (b), they scale each row's part of both the sum and the count.

Heads run only at labeled positions. A compiled step needs static shapes, so those positions are computed on the host
and stored in the batch under `TEXT_POSITIONS` and `CODE_POSITIONS`. Without the key, a loss runs over every
position and gives the same result.
"""

import math
from collections.abc import Mapping

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_cot.datasets.batch import ROW_WEIGHTS
from mlx_cot.nn.cross_entropy import Loss, apply_row_weights, linear_cross_entropy, mask_label_weights, sum_in_chunks
from mlx_cot.nn.embeddings import get_output_rows
from mlx_cot.nn.heads import CodeHeads

TEXT_POSITIONS = "text_positions"
CODE_POSITIONS = "code_positions"

_SIZES_PER_SHAPE = 8  # distinct lengths of a positions array per batch shape, which bounds recompilation


Batch = Mapping[str, mx.array]


def level_weights(levels: int, first: float = 1.5, decay: float = 0.85) -> mx.array:
    """Return per-level loss weights: `first`, then 1, `decay`, `decay`^2 and so on, rescaled to sum to `levels`."""
    weights = [first, *(decay**level for level in range(levels - 1))]
    return mx.array([weight * levels / sum(weights) for weight in weights])


def weight_rows(weights: mx.array, batch: Batch) -> mx.array:
    """Multiply `weights` (b ...) by the `row_weights` of `batch`, if it has them."""
    return apply_row_weights(weights, batch.get(ROW_WEIGHTS))


def text_loss(hidden: mx.array, matrix: mx.array, batch: Batch, *, training: bool = True) -> Loss:
    """Flat and frame layouts: the weighted loss of `labels` under an output matrix (v d), in chunks."""
    states, labels, weights = shift_targets(hidden, batch["labels"], weight_rows(batch["loss_weights"], batch))
    return linear_cross_entropy(states, matrix, labels, weights, training=training)


def code_loss(hidden: mx.array, heads: CodeHeads, batch: Batch) -> Loss:
    """Aligned and delay layouts: each level's mean loss over its non-empty codes, times its level weight."""
    targets = batch["codes"], weight_rows(mask_label_weights(batch["codes"]), batch)
    states, codes, weights = shift_targets(hidden, *targets, positions=batch.get(CODE_POSITIONS))
    sums, counts = level_losses(states, heads, codes, weights)
    return Loss(sums * level_weights(len(sums)), counts)


def residual_loss(hidden: mx.array, heads: CodeHeads, batch: Batch) -> Loss:
    """Flat layout: like `code_loss` for levels 1 and up, predicted from the speech token's hidden state."""
    arrays = hidden, batch["residual_codes"].swapaxes(1, 2), weight_rows(batch["speech_mask"], batch)
    states, codes, weights = gather_targets(*arrays, positions=batch.get(CODE_POSITIONS))
    sums, counts = level_losses(states, heads, codes, mask_label_weights(codes, weights[..., None]))
    return Loss(sums * level_weights(len(sums) + 1)[1:], counts)


def dialogue_loss(hidden: mx.array, heads: CodeHeads, batch: Batch) -> Loss:
    """Dialogue layout: the mean loss over labeled codes. Size `heads` by `data.codebook_sizes`."""
    targets = batch["labels"][..., 1:], weight_rows(batch["loss_weights"][..., 1:], batch)
    states, codes, weights = shift_targets(hidden, *targets, positions=batch.get(CODE_POSITIONS))
    sums, counts = level_losses(states, heads, codes, mask_label_weights(codes, weights))
    return Loss(sums.sum(), counts.sum())


def end_loss(hidden: mx.array, matrix: mx.array, batch: Batch, *, training: bool = True) -> Loss:
    """Aligned and delay layouts: the EOS loss. `matrix` (2 d) predicts whether level 0 continues (0) or ends (1).

    It avoids a softmax over the text vocabulary at every frame. Also, in the delay pattern the stop token comes k - 1
    positions after level 0 ends, which is too late for a sampler. A continuation has the loss weight of its frame, and
    an end has weight 1. A truncated row has no end.
    """
    filled = batch["codes"] >= 0
    frames, first_level = filled.any(axis=-1), filled[..., 0]
    has_stop_token = (frames[:, :-1] & ~frames[:, 1:] & (batch["labels"][:, 1:] >= 0)).any(axis=1, keepdims=True)
    ends = first_level[:, :-1] & ~first_level[:, 1:] & has_stop_token
    weights = weight_rows(mx.where(first_level[:, 1:], batch["loss_weights"][:, 1:], ends), batch)
    return linear_cross_entropy(hidden[:, :-1], matrix, ends.astype(mx.int32), weights, training=training)


def word_advance_loss(hidden: mx.array, matrix: mx.array, batch: Batch, *, training: bool = True) -> Loss:
    """Plan modes: `matrix` (2 d) predicts whether `plan_schedule` stays on its word (0) or advances (1)."""
    current_words, next_words = batch["plan_schedule"][:, :-1], batch["plan_schedule"][:, 1:]
    weights = weight_rows(((current_words >= 0) & (next_words >= 0)).astype(mx.float32), batch)
    return linear_cross_entropy(
        hidden[:, :-1], matrix, (next_words > current_words).astype(mx.int32), weights, training=training
    )


def level_losses(hidden: mx.array, heads: CodeHeads, codes: mx.array, weights: mx.array) -> Loss:
    """Return the loss per level, for `hidden` (... d) and already shifted `codes` and `weights` (... k)."""
    if codes.shape[-1] != len(heads.outputs):
        raise ValueError(f"level count mismatch: codes has {codes.shape[-1]} levels, heads has {len(heads.outputs)}")
    hidden, codes, weights = (array.reshape(-1, array.shape[-1]) for array in (hidden, codes, weights))
    weights = mask_label_weights(codes, weights)

    def compute_level_sums(hidden: mx.array, frames: slice) -> mx.array:
        levels = enumerate(zip(heads.states(hidden, codes[frames]), heads.outputs, strict=True))
        losses = [output_loss(states, output, codes[frames, i], weights[frames, i]) for i, (states, output) in levels]
        return mx.stack([loss.sums for loss in losses])

    if heads.chunk_frame_count and heads.chunk_frame_count < len(hidden):
        return Loss(sum_in_chunks(heads, compute_level_sums, hidden, heads.chunk_frame_count), weights.sum(axis=0))
    return Loss(compute_level_sums(hidden, slice(None)), weights.sum(axis=0))


def output_loss(states: mx.array, output: nn.Module, labels: mx.array, weights: mx.array) -> Loss:
    """Return the cross-entropy of `states` (... d) under the layer `output`, with no gradient for its frozen rows."""
    matrix, frozen = get_output_rows(output)
    return linear_cross_entropy(states, matrix, labels, weights, training=output.training, frozen=frozen)


def find_positions(mask: np.ndarray) -> mx.array:
    """Return the flat indices where `mask` (b n) is true, padded with -1 to a multiple of an eighth of its size."""
    indices = np.flatnonzero(mask)
    bucket_size = math.ceil(mask.size / _SIZES_PER_SHAPE)
    positions = np.full(max(1, math.ceil(len(indices) / bucket_size)) * bucket_size, -1, np.int32)
    positions[: len(indices)] = indices
    return mx.array(positions)


def gather_targets(hidden: mx.array, *targets: mx.array, positions: mx.array | None = None) -> list[mx.array]:
    """Gather `hidden` and `targets` (b n ...) at the flat indices `positions`. Index -1 gives id -1 and weight 0."""
    if positions is None:
        return [hidden, *targets]
    arrays = [hidden.flatten(0, 1)[mx.maximum(positions, 0)]]
    for target in targets:
        values = target.flatten(0, 1)[mx.maximum(positions, 0)]
        is_valid = (positions >= 0).reshape(-1, *[1] * (values.ndim - 1))
        fill_value = -1 if mx.issubdtype(values.dtype, mx.signedinteger) else 0
        arrays.append(mx.where(is_valid, values, mx.array(fill_value, values.dtype)))
    return arrays


def shift_targets(hidden: mx.array, *targets: mx.array, positions: mx.array | None = None) -> list[mx.array]:
    """Pair each hidden state with the next position's `targets`. `positions` index the shifted shape (b n-1)."""
    return gather_targets(hidden[:, :-1], *(target[:, 1:] for target in targets), positions=positions)
