"""Word timing, and each frame's position among the symbols of its word.

A *timing* is an integer array (1 + words, 2) of each word's duration and the pause after it, in frames. Entry 0 has
only a pause, which is the leading silence.

    frame      0  1  2  3  4  5  6  7
    word       .  Hi Hi .  .  yo yo yo      timing = [[0, 1], [2, 2], [3, 0]]
"""

from typing import NamedTuple

import numpy as np

FRAME_FEATURE_COUNT = 7


class FrameAlignment(NamedTuple):
    """Per frame: its word's index in the timing, its fractional symbol index, and timing features (frames, 7)."""

    words: np.ndarray
    positions: np.ndarray
    features: np.ndarray


def compute_timing(durations: np.ndarray, starts: np.ndarray | None, frame_count: int) -> np.ndarray:
    """Return a timing that adds up to `frame_count`.

    Args:
        durations: Each word's frames. A word that overlaps the next one is shortened.
        starts: Each word's first frame. If None, the words are stretched over all frames, without pauses.
        frame_count: The length of the audio.

    >>> compute_timing(np.array([2, 3]), np.array([1, 5]), 8).tolist()
    [[0, 1], [2, 2], [3, 0]]
    """
    if starts is None:
        ends = np.rint(np.cumsum(durations) * frame_count / max(1, durations.sum())).astype(int)
        durations = np.diff(ends, prepend=0)
        starts = ends - durations
    boundaries: np.ndarray = np.clip([0, *starts, frame_count], 0, frame_count)
    totals = np.diff(np.maximum.accumulate(boundaries))
    spoken = np.minimum([0, *durations], totals)
    return np.stack([spoken, totals - spoken], axis=1).astype(np.int32)


def align_frames(spans: np.ndarray, timing: np.ndarray) -> FrameAlignment:
    """Spread each word's frames evenly over its symbols, and put its pause on the separator after them.

    `spans` (1 + words, 2) is each word's start and stop among the symbols.

    >>> align_frames(np.array([[0, 0], [1, 3]]), np.array([[0, 1], [2, 1]])).positions.tolist()
    [0.0, 1.0, 2.0, 3.0]
    """
    lengths = timing.ravel()
    segments = np.arange(len(lengths)).repeat(lengths)
    words, is_pause = np.divmod(segments, 2)
    length = lengths[segments]
    elapsed = np.arange(len(segments)) - (lengths.cumsum() - lengths)[segments]
    progress = (elapsed + 0.5) / length
    start, stop = spans[words].T
    duration, pause = timing[words].T
    features = [
        np.ones(len(segments)),
        is_pause,
        2 * progress - 1,
        np.log((stop - start).clip(1) / duration.clip(1)),
        np.log1p(elapsed) - 1,
        np.log(length - elapsed) - 1,
        np.log1p(pause),
    ]
    positions = np.where(is_pause, stop, start + progress * (stop - start) - 0.5)
    return FrameAlignment(words, positions.astype(np.float32), np.stack(features, axis=1, dtype=np.float32))
