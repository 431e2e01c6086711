"""Ragged arrays (concatenated values plus offsets), and copies of index ranges between flat arrays."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

_MAX_LOOPED_RUNS = 8  # up to this count, a Python loop costs less than NumPy's call overhead


class Ragged(NamedTuple):
    """Item i is `values[starts[i]:starts[i + 1]]`."""

    values: np.ndarray
    starts: np.ndarray

    @classmethod
    def from_sizes(cls, values: np.ndarray, sizes: ArrayLike) -> Ragged:
        """Build from concatenated `values` and each item's size."""
        return cls(values, _compute_offsets(sizes))

    @classmethod
    def from_bytes(cls, items: Sequence[bytes], dtype: DTypeLike = np.uint8) -> Ragged:
        """Build from each item's raw bytes, read as `dtype`."""
        values = np.frombuffer(b"".join(items), dtype)
        return cls.from_sizes(values, np.fromiter(map(len, items), np.int64, len(items)) // values.itemsize)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    def item(self, index: int) -> np.ndarray:
        """Return a view of item `index`."""
        return self.values[self.starts[index] : self.starts[index + 1]]

    def text(self, index: int) -> str:
        """Return item `index` decoded as UTF-8."""
        return self.item(index).tobytes().decode()

    def texts(self) -> list[str]:
        """Return all items decoded as UTF-8."""
        raw, starts = self.values.tobytes(), self.starts.tolist()
        return [raw[start:stop].decode() for start, stop in pairwise(starts)]

    def get_texts(self, items: np.ndarray) -> list[str]:
        """Return the items at the indices `items` decoded as UTF-8."""
        values, starts, stops = self.values.data, self.starts[items].tolist(), self.starts[items + 1].tolist()
        return [str(values[start:stop], "utf-8") for start, stop in zip(starts, stops, strict=True)]

    def slice_items(self, start: int, stop: int) -> Ragged:
        """Return the items from `start` to `stop` exclusive, without copying values."""
        starts = self.starts[start : stop + 1]
        return Ragged(self.values[starts[0] : starts[-1]], starts - starts[0])

    def take(self, items: np.ndarray) -> Ragged:
        """Return a copy of the items at the indices `items`."""
        starts = self.starts[items]
        sizes = self.starts[items + 1] - starts
        return Ragged.from_sizes(self.values[concatenate_ranges(starts, sizes)], sizes)

    def split_into_blocks(self, size: int) -> list[tuple[int, int]]:
        """Return at least one (start, stop) item range of about `size` values each, to bound memory use."""
        boundaries = np.searchsorted(self.starts, np.arange(size, self.starts[-1], size)).tolist()
        count = len(self.starts) - 1
        edges = sorted({0, *boundaries, count})
        return list(pairwise(edges)) or [(0, 0)]

    def compute_sums(self) -> np.ndarray:
        """Return each item's sum, which is 0 for an empty item."""
        return np.diff(_compute_offsets(self.values)[self.starts])

    def compute_cumulative_sums(self) -> np.ndarray:
        """Return the inclusive cumulative sum of the values within each item."""
        offsets = _compute_offsets(self.values)
        return offsets[1:] - offsets[self.starts[:-1]].repeat(self.sizes)


def _compute_offsets(numbers: ArrayLike) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(numbers, dtype=np.int64)])


def concatenate_ranges(starts: np.ndarray | int, sizes: np.ndarray) -> np.ndarray:
    """Concatenate `arange(start, start + size)` for each pair of `starts` and `sizes`."""
    numbers = (starts + sizes - sizes.cumsum()).repeat(sizes)
    numbers += np.arange(len(numbers))
    return numbers


def copy_runs(
    target: np.ndarray, target_starts: np.ndarray, source: np.ndarray, source_starts: np.ndarray, sizes: np.ndarray
) -> None:
    """Copy `sizes[i]` values from `source_starts[i]` to `target_starts[i]`, between flat arrays of one dtype."""
    if len(source_starts) > _MAX_LOOPED_RUNS and len(source):
        source.take(source_starts, mode="clip")  # a prefetch: it overlaps the runs' cache misses
    _copy_in_loop(
        target.data, target_starts, source.data, source_starts, sizes
    )  # a memoryview's slices cost half of NumPy's


def copy_short_runs(
    target: np.ndarray, target_starts: np.ndarray, source: np.ndarray, source_starts: np.ndarray, sizes: np.ndarray
) -> None:
    """`copy_runs` for runs of up to some dozens of values, for which indexing beats a loop."""
    if len(source_starts) <= _MAX_LOOPED_RUNS:
        _copy_in_loop(target, target_starts, source, source_starts, sizes)
    else:
        indices = concatenate_ranges(target_starts, sizes)
        target[indices] = source.take(indices + (source_starts - target_starts).repeat(sizes))


def _copy_in_loop(
    target: Any, target_starts: np.ndarray, source: Any, source_starts: np.ndarray, sizes: np.ndarray
) -> None:
    for start, origin, size in zip(target_starts.tolist(), source_starts.tolist(), sizes.tolist(), strict=True):
        target[start : start + size] = source[origin : origin + size]
