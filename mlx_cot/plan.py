"""Quantization of prosody plans: one pitch, duration and energy bin per word."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

PITCH_BINS, DURATION_BINS, ENERGY_BINS = 16, 16, 8
UNVOICED = PITCH_BINS  # the pitch bin in stored files; batches use -1

DURATION_EDGES = np.concatenate([[1.5, 2.5, 3.5, 4.5], np.geomspace(5.5, 40, 11)])

# Each duration bin's frame count: its center in log space. The last bin is as wide as the previous one.
_BOUNDS = np.r_[1, DURATION_EDGES, DURATION_EDGES[-1] ** 2 / DURATION_EDGES[-2]]
BIN_FRAMES = [round(math.sqrt(low * high)) for low, high in pairwise(_BOUNDS.tolist())]


class PlanWord(NamedTuple):
    """One word's bins, named as in stored rows. `pitch_bin` is None for an unvoiced word."""

    pitch_bin: int | None
    dur_bin: int
    energy_bin: int


def get_duration_bin(frames: float) -> int:
    """Return the duration bin of a word that lasts `frames` codec frames."""
    return int(np.searchsorted(DURATION_EDGES, frames, side="right"))


def divide_frames(frame_count: float, weights: Sequence[float], minimum: int = 1) -> list[int]:
    """Divide `frame_count` in proportion to `weights`, with at least `minimum` each. Rounding does not accumulate.

    >>> divide_frames(8, [1, 1, 1])
    [3, 2, 3]
    """
    counts, elapsed = [], 0
    for end in np.rint(np.cumsum(weights) * frame_count / (sum(weights) or 1)).tolist():
        counts.append(max(minimum, int(end) - elapsed))
        elapsed += counts[-1]
    return counts
