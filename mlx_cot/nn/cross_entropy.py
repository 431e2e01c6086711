"""Masked cross-entropy, from logits or fused with the output projection, and chunked summation to bound memory."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from mlx_cot.nn.ops import exp
from mlx_cot.nn.precision import cast_for_matmul

CHUNK_LOGITS = 2**22  # target number of logits per chunk in `linear_cross_entropy`


class Loss(NamedTuple):
    """Weighted cross-entropy `sums` and their denominators `counts`: scalars, or one entry per codebook level.

    Micro-batches and ranks combine exactly when both fields are summed before dividing; see `combine`. Arithmetic acts
    on the means: `(a + 0.5 * b).mean()` is `a.mean() + 0.5 * b.mean()`.
    """

    sums: mx.array
    counts: mx.array

    def mean(self) -> mx.array:
        """Return the loss as a scalar. An entry without targets contributes 0."""
        return (self.sums / mx.where(self.counts > 0, self.counts, 1)).sum()

    def __add__(self, other: Loss | mx.array | float) -> Loss:  # type: ignore[override]
        if not isinstance(other, Loss):
            if isinstance(other, int) and not other:  # the start value of `sum`
                return self
            other = Loss(mx.array(other, mx.float32).reshape(()), mx.array(1.0))
        fields = zip(mx.broadcast_arrays(*self), mx.broadcast_arrays(*other), strict=True)
        return Loss(*(mx.concatenate([left.reshape(-1), right.reshape(-1)]) for left, right in fields))

    def __mul__(self, factor: mx.array | float) -> Loss:  # type: ignore[override]
        return Loss(self.sums * factor, self.counts)

    def __radd__(self, other: float) -> Loss:
        return self + other

    def __rmul__(self, factor: float) -> Loss:  # type: ignore[override]
        return self * factor


def combine(losses: Iterable[Loss]) -> Loss:
    """Combine one loss term of several batches into the loss of their concatenation.

    Losses that all differ in shape are different terms, such as text and codes, and are added as by `+`.
    """
    losses = list(losses)
    shape_count = len({loss.sums.shape for loss in losses})
    if shape_count == 1:
        return Loss(*(mx.stack(list(field)).sum(axis=0) for field in zip(*losses, strict=True)))
    if not losses or shape_count < len(losses):
        shapes = [loss.sums.shape for loss in losses]
        raise ValueError(f"combine takes one term of several batches, got the shapes {shapes}: add other terms with +")
    return sum(losses[1:], losses[0])


def apply_row_weights(weights: mx.array, row_weights: mx.array | None) -> mx.array:
    """Multiply `weights` (b ...) by `row_weights` (b), if there are any."""
    if row_weights is None:
        return weights
    if row_weights.shape != weights.shape[:1]:
        raise ValueError(f"row_weights must have shape {weights.shape[:1]}, one for each row, got {row_weights.shape}")
    return weights * row_weights.astype(mx.float32).reshape(-1, *[1] * (weights.ndim - 1))


def mask_label_weights(
    labels: mx.array, weights: mx.array | None = None, row_weights: mx.array | None = None
) -> mx.array:
    """Return `weights` (default 1) times `row_weights` (b) as float32, with 0 wherever `labels` is negative."""
    masked = mx.where(labels >= 0, 1 if weights is None else weights, 0).astype(mx.float32)
    return apply_row_weights(masked, row_weights)


def cross_entropy(logits: mx.array, labels: mx.array, weights: mx.array | None = None) -> Loss:
    """Score logits (... v) against labels (...) at the same positions. Negative labels are ignored."""
    labels, weights = _validate_targets(labels, weights, logits.shape[-1])
    scores = nn.losses.cross_entropy(logits.astype(mx.float32), labels)
    return Loss(mx.where(weights != 0, weights * scores, 0).sum(), weights.sum())


def linear_cross_entropy(
    states: mx.array,
    matrix: mx.array | None,
    labels: mx.array,
    weights: mx.array | None = None,
    *,
    training: bool = True,
    chunk: int | None = None,
    frozen: mx.array | None = None,
) -> Loss:
    """Compute `cross_entropy(states @ matrix.T, labels, weights)` without materializing all the logits.

    Each chunk's gradients are computed in the forward pass, so logits are neither stored nor recomputed. Matrix
    products use the dtype of `states`, and sums use float32.

    Args:
        states: Hidden states (... d).
        matrix: The trainable rows (v d) of the output matrix, or None if all rows are frozen.
        labels: Class indices (...). Negative labels are ignored.
        weights: Per-position weights (...), 1 by default.
        training: If false, skip the gradient computation.
        chunk: The number of positions per chunk.
        frozen: Output rows that precede those of `matrix` and need no gradient.
    """
    row_blocks = [block for block in (frozen, matrix) if block is not None]
    width = row_blocks[0].shape[1]
    frozen_row_count = 0 if frozen is None else len(frozen)
    class_count = sum(map(len, row_blocks))
    # Every chunk passes over the whole matrix, so chunks smaller than it would cost time and save little.
    chunk = chunk or max(CHUNK_LOGITS // class_count, min(width, 256))
    labels, weights = _validate_targets(
        labels.reshape(-1, 1), None if weights is None else weights.reshape(-1, 1), class_count
    )
    states = mx.where(weights != 0, cast_for_matmul(states).reshape(-1, width), 0)

    inputs = mx.stop_gradient(states) if training else states
    row_blocks = [(mx.stop_gradient(block) if training else block).astype(states.dtype) for block in row_blocks]
    outputs = mx.concatenate(row_blocks)

    total = mx.array(0.0)
    # A scalar placeholder without trainable rows: MLX's compiled Metal kernels do not guard against zero-size arrays.
    matrix_gradient = mx.zeros(() if matrix is None else matrix.shape)
    state_gradients: list[mx.array] = []
    for start in range(0, len(labels), chunk):
        x, y, w = (array[start : start + chunk] for array in (inputs, labels, weights))
        # Without this order MLX is free to compute every chunk's logits first.
        (x,) = mx.depends([x], [total, matrix_gradient, *state_gradients[-1:]] if training else [total])
        logits = (x @ outputs.T).astype(mx.float32)
        max_logit = mx.stop_gradient(logits.max(axis=-1, keepdims=True))
        margin = max_logit - mx.take_along_axis(logits, y, axis=-1)
        exponentials = exp(logits - max_logit)
        normalizer = exponentials.sum(axis=-1, keepdims=True)
        total = total + (w * (mx.log(normalizer) + margin)).sum()
        if training:
            # d(loss)/d(logits) = w * (softmax - one_hot). The factor w / normalizer scales the smaller operand.
            logit_gradients = mx.put_along_axis(exponentials, y, exp(-margin) - normalizer, axis=-1).astype(x.dtype)
            state_gradients.append(w / normalizer * (logit_gradients @ outputs))
            if matrix is not None:
                matrix_gradient = matrix_gradient + logit_gradients[:, frozen_row_count:].T @ (
                    w / normalizer * x
                ).astype(x.dtype)
    if state_gradients:
        trainable = matrix_gradient if matrix is None else matrix
        total = _attach_gradients(total, states, trainable, mx.concatenate(state_gradients), matrix_gradient)
    return Loss(total, weights.sum())


def sum_in_chunks(
    module: nn.Module, function: Callable[[mx.array, slice], mx.array], states: mx.array, size: int
) -> mx.array:
    """Sum `function(states[rows], rows)` over slices of `size` rows. `function` uses the parameters of `module`.

    The backward pass recomputes each chunk, so only one chunk's activations are in memory at a time.
    """
    trainable = dict(tree_flatten(module.trainable_parameters()))
    chunks = [slice(start, start + size) for start in range(0, len(states), size)]

    def compute_chunk(rows: slice, x: mx.array, weights: Sequence[mx.array]) -> mx.array:
        module.update(tree_unflatten(list(zip(trainable, weights, strict=True))))
        value = function(x, rows)
        module.update(tree_unflatten(list(trainable.items())))
        return value

    def forward(states: mx.array, *weights: mx.array) -> mx.array:
        total = mx.array(0.0)
        for rows in chunks:
            total = total + compute_chunk(rows, _schedule_after(states[rows], [total]), weights)
        return total

    def backward(primals: Sequence[mx.array] | mx.array, cotangent: mx.array, total: mx.array) -> list[mx.array]:
        states, *weights = [primals] if isinstance(primals, mx.array) else primals
        state_gradients, weight_gradients = [total], [mx.zeros_like(weight) for weight in weights]
        for rows in chunks:
            inputs = [_schedule_after(states[rows], [state_gradients[-1], *weight_gradients]), *weights]
            _, (chunk_gradient, *increments) = mx.vjp(
                lambda x, *parameters, rows=rows: compute_chunk(rows, x, parameters), inputs, [cotangent]
            )
            state_gradients.append(chunk_gradient)
            weight_gradients = [old + new for old, new in zip(weight_gradients, increments, strict=True)]
        return [mx.concatenate(state_gradients[1:]), *weight_gradients]

    summed = mx.custom_function(forward)
    summed.vjp(backward)
    return cast(mx.array, summed(states, *trainable.values()))


def _schedule_after(x: mx.array, dependencies: list[mx.array]) -> mx.array:
    """Return `x`, scheduled after `dependencies`. MLX could otherwise start all chunks at once."""
    return mx.depends([x], dependencies)[0]


def _validate_targets(labels: mx.array, weights: mx.array | None, class_count: int) -> tuple[mx.array, mx.array]:
    """Return in-range labels and their weights. MLX does not check gather indices against `class_count`."""
    weights = mask_label_weights(labels, weights)
    labels = mx.where(weights > 0, labels, 0)
    try:
        max_label = int(labels.max())
    except ValueError:
        # Under mx.compile no value can be read, so such a label makes the loss NaN instead.
        return mx.minimum(labels, class_count - 1), mx.where(labels < class_count, weights, math.nan)
    if max_label >= class_count:
        hint = "size the head with len(data.vocab) or data.codebook_sizes"
        raise ValueError(f"label {max_label} is out of range for a head with {class_count} classes: {hint}")
    return labels, weights


def _attach_gradients(*arrays: mx.array) -> mx.array:
    """Take (value, states, matrix, state gradient, matrix gradient); return the value with that custom VJP."""

    def backward(primals: tuple[mx.array, ...], scale: mx.array, _: mx.array) -> tuple[mx.array, ...]:
        value, states, matrix, state_gradients, matrix_gradient = primals
        gradients = (scale * state_gradients).astype(states.dtype), (scale * matrix_gradient).astype(matrix.dtype)
        return mx.zeros_like(value), *gradients, mx.zeros_like(state_gradients), mx.zeros_like(matrix_gradient)

    function = mx.custom_function(lambda value, *_: value)
    function.vjp(backward)
    return cast(mx.array, function(*arrays))
