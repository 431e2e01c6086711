"""Per-row weights, and the epochs that are sampled with them as a pure function of seed and epoch."""

import math

import numpy as np
from numpy.typing import ArrayLike

from mlx_cot.runtime.hashing import hash_splitmix64, hash_to_uniform

_WEIGHT_STEPS = 2**30
_MAX_WEIGHT = 1e15  # the product with a loss weight stays finite in float32


def validate_weights(weights: ArrayLike, row_count: int, name: str) -> np.ndarray:
    """Return a float64 copy of `weights`. Raises ValueError unless it has one non-negative number for each row."""
    array = np.asarray(weights)
    if array.dtype.kind not in "biuf" or array.shape != (row_count,):
        raise ValueError(f"{name} must be one number for each of {row_count:,} rows, got {array.dtype} {array.shape}")
    if (is_invalid := ~((array >= 0) & (array <= _MAX_WEIGHT))).any():
        index = int(is_invalid.argmax())
        actual = "has none" if np.isnan(array[index]) else f"has {array[index]}"
        raise ValueError(f"{name} must be from 0 to {_MAX_WEIGHT:g}, but row {index} {actual}")
    if not array.any():
        raise ValueError(f"{name} are all 0")
    return array.astype(np.float64)


def quantize_weights(weights: np.ndarray) -> np.ndarray:
    """Return `weights` as integers, so that sums are exact and rounding differences between machines vanish."""
    if not weights.any():
        return np.zeros(len(weights), np.int64)
    steps = np.rint(weights / weights.max() * _WEIGHT_STEPS).astype(np.int64)
    return np.maximum(steps, weights > 0)


def compute_balanced_weights(speaker_ids: np.ndarray, weights: np.ndarray | None, temperature: float) -> np.ndarray:
    """Scale `weights` (default 1), so that a speaker's share is proportional to its share ** (1 / `temperature`)."""
    if not 1 <= temperature <= math.inf:
        raise ValueError(f"temperature must be from 1 (no change) to inf (equal shares), got {temperature!r}")
    if missing_count := np.count_nonzero(speaker_ids < 0):
        raise ValueError(f"cannot balance speakers: {missing_count:,} rows have no speaker; set default_speaker_id")
    weights = np.ones(len(speaker_ids)) if weights is None else weights
    _, speaker_indices = np.unique(speaker_ids, return_inverse=True)
    totals = np.bincount(speaker_indices, weights)
    return weights * (np.where(totals > 0, totals, 1) ** (1 / temperature - 1))[speaker_indices]


def _draw_rows(weights: np.ndarray, shuffle: bool, *salt: object) -> np.ndarray:
    """Draw `len(weights)` indices by systematic resampling, in random order if `shuffle` and else ascending.

    Each index is drawn its expected number of times, rounded up or down. `weights` come from `quantize_weights`.
    """
    count = len(weights)
    order = _create_permutation(count, "candidates", *salt)
    bounds = weights[order].cumsum()
    points = (np.arange(count) + hash_to_uniform(np.zeros(1), "offset", *salt)) * (int(bounds[-1]) / count)
    rows = order[np.searchsorted(bounds, np.minimum(points.astype(np.int64), bounds[-1] - 1), side="right")]
    return rows[_create_permutation(count, "draws", *salt)] if shuffle else np.sort(rows)


def sample_passes(
    size: int, start: int, stop: int, weights: np.ndarray | None, shuffle: bool, *salt: object
) -> np.ndarray:
    """Return items `start:stop` of repeated passes over `size` rows. With `weights`, each pass is a weighted draw."""
    if weights is not None and not weights.any():
        raise ValueError("every remaining row has a sampling weight of 0")
    first, last = start // size, math.ceil(stop / size)
    if weights is not None and weights.min() < weights.max():
        passes = np.array([_draw_rows(weights, shuffle, *salt, index) for index in range(first, last)])
    elif shuffle:
        passes = hash_splitmix64(np.arange(first * size, last * size), *salt).reshape(-1, size).argsort(axis=1)
    else:
        return np.arange(start, stop) % size
    return passes.ravel()[start - first * size : stop - first * size]


def _create_permutation(count: int, *salt: object) -> np.ndarray:
    # The keys are distinct, so the order does not depend on the sort algorithm.
    return hash_splitmix64(np.arange(count), *salt).argsort().astype(np.int32)
