"""Masks, padding, a masked mean and hub downloads. The helpers of `mlx_cot.text` are importable from here too.

Axis letters: b is the batch, n the sequence, d the features.
"""

import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from typing import TypeGuard

import mlx.core as mx
import numpy as np

from mlx_cot.runtime.hub import check_cache_is_authoritative, download_files, find_files
from mlx_cot.text import convert_char_to_pinyin, list_str_to_idx, list_str_to_tensor

__all__ = [
    "convert_char_to_pinyin",
    "default",
    "divisible_by",
    "exists",
    "fetch_from_hub",
    "lens_to_mask",
    "list_str_to_idx",
    "list_str_to_tensor",
    "mask_from_frac_lengths",
    "mask_from_start_end_indices",
    "maybe_masked_mean",
    "pad_sequence",
    "pad_to_length",
]

type Array = mx.array | np.ndarray | list | tuple

_MIN_UINT16_MASK_SIZE = 2**17  # the mask size from which a 16-bit comparison outweighs the cost of the casts


def exists[T](v: T | None) -> TypeGuard[T]:
    """Return whether `v` is not None."""
    return v is not None


def default[T](v: T | None, d: T) -> T:
    """Return `v`, or `d` if `v` is None."""
    return d if v is None else v


def divisible_by(num: int, den: int) -> bool:
    """Return whether `den` divides `num`."""
    return num % den == 0


def lens_to_mask(t: Array, length: int | None = None) -> mx.array:
    """Convert lengths `b` to a bool mask `b n`, true on each row's first `t[b]` positions.

    The width is `length`, else the longest row. NumPy or list lengths give an evaluated array, an mx.array a lazy one.

    >>> lens_to_mask([1, 2]).tolist()
    [[True, False], [True, True]]
    """
    if isinstance(t, mx.array):
        width = _resolve_width(length, t)
        if _should_use_uint16(t, width):
            return mx.arange(width, dtype=mx.uint16) < _cast_to_uint16(t, width)
        return mx.arange(width) < t[..., None]

    lens = np.asarray(t)
    width = _resolve_width(length, lens)
    if lens.dtype != np.intp:
        lens = (np.ceil(lens) if lens.dtype.kind == "f" else lens).astype(np.intp)
    rows, lengths = _build_mask_table(width)
    return mx.array(rows[lengths.take(lens, mode="clip")])


@lru_cache(64)
def _build_mask_table(width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of each length up to `width`, as strided views of one buffer, and those lengths."""
    ones_then_zeros = b"\1" * width + bytes(width)
    masks = np.ndarray((width + 1, width), np.bool_, ones_then_zeros, offset=width, strides=(-1, 1))
    return masks, np.arange(width + 1)


def mask_from_start_end_indices(seq_len: Array, start: Array, end: Array, max_length: int | None = None) -> mx.array:
    """Return a bool mask `b n`, true from `start[b]` to `end[b]` exclusive, and never past `seq_len[b]`.

    The width is `max_length`, else the longest row.
    """
    width = _resolve_width(max_length, seq_len)
    return _build_span_mask(_convert_to_mx(start), mx.minimum(_convert_to_mx(end), _convert_to_mx(seq_len)), width)


def mask_from_frac_lengths(
    seq_len: Array, frac_lengths: Array, max_length: int | None = None, *, key: mx.array | None = None
) -> mx.array:
    """Return a bool mask `b n` with one span of `floor(frac_lengths[b] * seq_len[b])` positions in each row.

    The span's start is uniform over valid offsets. Under `mx.compile`, pass a new `key` on each call: a compiled
    function that draws from the global generator repeats its first draw.
    """
    width = _resolve_width(max_length, seq_len)
    lens = _convert_to_mx(seq_len).astype(mx.int32)
    span = mx.minimum((_convert_to_mx(frac_lengths).astype(mx.float32) * lens).astype(mx.int32), lens)
    start = (mx.random.uniform(shape=span.shape, key=key) * (lens - span + 1)).astype(mx.int32)
    return _build_span_mask(start, start + span, width)


def maybe_masked_mean(t: Array, mask: Array | None = None) -> mx.array:
    """Return the mean `b d` of `t` (`b n d`) over the positions where `mask` (`b n`) is true, or over all.

    Masked values are ignored, including NaN. A fully masked row gives 0.
    """
    t = _convert_to_mx(t)
    if t.dtype in (mx.float16, mx.bfloat16):  # the sum can overflow where the mean does not
        return maybe_masked_mean(t.astype(mx.float32), mask).astype(t.dtype)
    if mask is None:
        return t.sum(axis=1) / max(t.shape[1], 1)

    import einops
    import einx

    mask = _convert_to_mx(mask).astype(mx.bool_)
    if t.ndim != 3 or mask.shape != t.shape[:2]:
        raise ValueError(f"expected t of shape (b, n, d) and mask of shape (b, n), got {t.shape} and {mask.shape}")
    if not t.size:  # einx takes no empty axis
        return maybe_masked_mean(t)
    total = einx.where("b n, b n d, -> b n d", mask, t, 0.0).sum(axis=1)
    return total / mx.maximum(einops.reduce(mask, "b n -> b 1", "sum"), 1)


def pad_to_length(t: Array, length: int, value: float = 0, *, axis: int = -1) -> mx.array:
    """Pad `t` with `value` at the end of `axis`, or truncate it, so that the axis has `length` positions."""
    t = _convert_to_mx(t)
    if length < 0:
        raise ValueError(f"length must be 0 or more, got {length}")
    shape = t.shape
    axis = _normalize_axis(axis, shape)
    if length <= shape[axis]:
        return t[(slice(None),) * axis + (slice(int(length)),)]
    widths = [(0, 0)] * len(shape)
    widths[axis] = (0, length - shape[axis])
    _validate_padding(value, t.dtype)
    return mx.pad(t, widths, constant_values=value)


def pad_sequence(t: Iterable[Array], padding_value: float = 0, *, axis: int = -1) -> mx.array:
    """Pad arrays to the longest along their `axis`, and stack them on a new first axis.

    >>> pad_sequence([mx.zeros((2, 8)), mx.zeros((5, 8))], axis=0).shape
    (2, 5, 8)
    """
    if isinstance(padding_value, bool):
        hint = "the batch axis is always first, so omit torch's batch_first; to pad a mask, pass 0 or 1"
        raise TypeError(f"pad_sequence's second argument is padding_value, got {padding_value}: {hint}")
    rows = [_convert_to_mx(row) for row in t]
    if not rows:
        raise ValueError("pad_sequence needs at least one array")
    shapes = [row.shape for row in rows]
    axis = _normalize_axis(axis, shapes[0])
    before, after = shapes[0][:axis], shapes[0][axis + 1 :]
    for shape in set(shapes):
        if len(shape) != len(shapes[0]) or shape[:axis] != before or shape[axis + 1 :] != after:
            raise ValueError(f"shapes {shapes[0]} and {shape} may differ only along axis {axis}")
    lens = [shape[axis] for shape in shapes]
    width = max(lens)

    # An empty row does not affect the dtype: mx.array([]) is float32 whatever the other rows hold.
    dtypes = {row.dtype for row, n in zip(rows, lens, strict=True) if n} or {rows[0].dtype}
    dtype = mx.result_type(*dtypes)
    _validate_padding(padding_value, dtype)
    fill = mx.full((), padding_value, dtype).astype(dtype)  # MLX 0.32.1 ignores a dtype of bool
    padding_by_length = {n: mx.broadcast_to(fill, (*before, width - n, *after)) for n in set(lens)}
    segments = []
    for row, n in zip(rows, lens, strict=True):
        if n:
            segments.append(row)
        if n < width or not n:
            segments.append(padding_by_length[n])
    batch = mx.concatenate(segments, axis).reshape(*before, len(rows), width, *after)
    return mx.moveaxis(batch, axis, 0) if axis else batch


def fetch_from_hub(
    hf_repo: str | os.PathLike[str], patterns: str | Sequence[str] | None = None, *, revision: str | None = None
) -> Path:
    """Download the files of `hf_repo` that match any of `patterns` (default: all), and return their directory.

    An existing directory is returned unchanged. Raises FileNotFoundError when no file matches.
    """
    if not isinstance(patterns, str | Sequence | None):
        raise TypeError(f"patterns must be file patterns such as ['*.json'], got {patterns!r}")
    patterns = default(patterns, "*")
    pattern_list = [patterns] if isinstance(patterns, str) else list(patterns)
    directory = download_files(hf_repo, pattern_list, revision=revision)
    globs = [f"{pattern}*" if pattern.endswith("/") else pattern for pattern in pattern_list]  # the hub's semantics
    names = (path.relative_to(directory).as_posix() for path in find_files(directory, "**/*"))
    if not any(fnmatch(name, glob) for name in names for glob in globs):
        check_cache_is_authoritative(os.fspath(hf_repo), revision)
        raise FileNotFoundError(f"no file in {os.fspath(hf_repo)!r} matches {pattern_list}")
    return directory


def _build_span_mask(start: mx.array, stop: mx.array, width: int) -> mx.array:
    if _should_use_uint16(start, width) and _should_use_uint16(stop, width):
        start, stop = _cast_to_uint16(start, width), _cast_to_uint16(stop, width)
        # Positions before the start wrap around to large numbers, so one comparison tests both ends.
        return mx.arange(width, dtype=mx.uint16) - start < mx.maximum(stop, start) - start
    positions = mx.arange(width)
    return mx.logical_and(start[..., None] <= positions, positions < stop[..., None])


def _should_use_uint16(bounds: mx.array, width: int) -> bool:
    return (
        bounds.size * width >= _MIN_UINT16_MASK_SIZE
        and width < 2**16
        and bounds.dtype in (mx.int32, mx.int64, mx.uint32)
    )


def _cast_to_uint16(bounds: mx.array, width: int) -> mx.array:
    """Cast `b` to uint16 `b 1`, clipped first because a cast wraps."""
    return mx.clip(bounds, 0, width).astype(mx.uint16)[..., None]


def _convert_to_mx(values: Array) -> mx.array:
    return values if isinstance(values, mx.array) else mx.array(values)


def _resolve_width(length: int | None, lens: Array) -> int:
    """Return `length`, or if it is None the maximum of `lens`, which evaluates them."""
    if length is None:
        return int(np.ceil(np.asarray(lens).max(initial=0)))
    if length < 0:
        raise ValueError(f"a mask's width must be 0 or more, got {length}")
    return int(length)


def _validate_padding(value: float, dtype: mx.Dtype) -> None:
    """MLX rejects an integer that does not fit `dtype`, but would cast 0.5 or -inf."""
    if isinstance(value, float) and not value.is_integer() and not mx.issubdtype(dtype, mx.inexact):
        raise ValueError(f"cannot pad an array of {dtype} with {value}")


def _normalize_axis(axis: int, shape: tuple[int, ...]) -> int:
    """Return `axis` as a non-negative index."""
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"an array of shape {shape} has no axis {axis}")
    return axis % len(shape)
