"""Token timestamps from Whisper's cross-attention, by dynamic time warping (DTW).

mlx-audio's `dtw` solves a different problem, in which consecutive tokens may share a step, so its times differ.
"""

import numpy as np

_MEDIAN_STEPS = 7


def compute_token_boundaries(scores: np.ndarray) -> np.ndarray:
    """Return each token's start step, given attention `scores` of shape (heads, tokens, steps)."""
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    weights /= weights.sum(axis=2, keepdims=True)
    weights = (weights - weights.mean(axis=1, keepdims=True)) / (weights.std(axis=1, keepdims=True) + 1e-12)
    padded = np.pad(weights, [(0, 0), (0, 0), (_MEDIAN_STEPS // 2,) * 2], mode="edge")
    smoothed = np.median(np.lib.stride_tricks.sliding_window_view(padded, _MEDIAN_STEPS, axis=2), axis=3)
    return find_best_starts(smoothed.mean(axis=0))


def find_best_starts(gains: np.ndarray) -> np.ndarray:
    """Return the start steps of the monotonic alignment that maximizes the sum of `gains` (tokens, steps).

    >>> find_best_starts(np.array([[1, 1, 0, 0], [0, 0, 1, 1]])).tolist()
    [0, 2]
    """
    tokens, steps = gains.shape
    cumulative_gains = np.pad(gains.cumsum(axis=1), [(0, 0), (1, 0)])  # (tokens, steps + 1)
    best = cumulative_gains[0]  # the best total for each end step of the current token
    start_scores = []
    for token in range(1, tokens):
        start_scores.append(best - cumulative_gains[token])
        best = np.maximum.accumulate(start_scores[-1]) + cumulative_gains[token]
    starts = [steps]
    for score in reversed(start_scores):
        starts.append(int(score[: starts[-1] + 1].argmax()))
    return np.array([0, *reversed(starts[1:])])
