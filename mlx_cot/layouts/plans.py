"""Prosody plans as tokens, and as schedules that align frames to words. Shared by training and generation."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from mlx_cot.datasets.batch import NO_WORD
from mlx_cot.plan import DURATION_BINS, ENERGY_BINS, PITCH_BINS, UNVOICED, PlanWord
from mlx_cot.storage.ragged import Ragged, concatenate_ranges
from mlx_cot.tokenization.vocab import Vocab

ScheduleMode = Literal["stretch", "pack"]


def build_plan_schedule(durations: ArrayLike, n_frames: int, mode: ScheduleMode = "stretch") -> list[int]:
    """Return the word index of each frame, or -1 for a frame without a word.

    Args:
        durations: Each word's duration, in frames.
        n_frames: The length of the result.
        mode: "stretch" scales the durations to cover all frames and, if there are enough, gives every word at least
            one. "pack" concatenates them from the first frame.

    >>> build_plan_schedule([1, 2], 6), build_plan_schedule([1, 2], 4, "pack")
    ([0, 0, 1, 1, 1, 1], [0, 1, 1, -1])
    """
    if mode not in ("stretch", "pack"):
        raise ValueError(f"mode must be 'stretch' or 'pack', got {mode!r}")
    values = np.asarray(durations, np.int64)
    if n_frames <= 0 or not len(values):
        return [NO_WORD] * int(n_frames)
    if values.min() < 0 or not values.any():
        raise ValueError(f"durations must not be negative or all 0, got {values.tolist()}")
    words = build_schedules(Ragged(values, np.array([0, len(values)])), np.array([int(n_frames)]), mode).values.tolist()
    return words + [NO_WORD] * (int(n_frames) - len(words))


def build_schedules(durations: Ragged, frames: np.ndarray, mode: ScheduleMode) -> Ragged:
    """Vectorized `build_plan_schedule` for rows with `frames` frames, without the trailing -1 entries."""
    counts = durations.sizes
    word = concatenate_ranges(0, counts)
    elapsed = durations.compute_cumulative_sums()
    available = frames.astype(np.int64).repeat(counts)
    if mode == "pack":
        ends = np.minimum(elapsed, available)
    else:
        ideal = np.rint(available * elapsed / durations.compute_sums().repeat(counts)).astype(
            np.int64
        )  # round half to even
        ends = word + 1 + _compute_extra_frames(ideal - word - 1, available - counts.repeat(counts), counts)
    spans = np.where(word == 0, ends, np.diff(ends, prepend=0))
    return Ragged.from_sizes(word.repeat(spans), Ragged(spans, durations.starts).compute_sums())


def _compute_extra_frames(ideal: np.ndarray, surplus: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return, at each word's end, the cumulative frames in excess of one per word.

    `ideal` is that number under proportional scaling, and `surplus` is the row's frame count minus its word count.
    If `surplus >= 0`, the result is non-decreasing and at most `surplus`. Otherwise words take their ideal frames,
    possibly none, until exactly one frame is left for each remaining word.
    """
    row_offsets = (
        np.arange(len(counts)).repeat(counts) * 2**32
    )  # an offset that restart_reasons the running extremum at each row
    clamped = np.maximum.accumulate(np.clip(ideal, 0, surplus) + row_offsets) - row_offsets
    is_exhausted = np.minimum.accumulate(ideal - row_offsets) + row_offsets <= surplus
    return np.where(surplus >= 0, clamped, np.where(is_exhausted, surplus, ideal))


def encode_word_bins(vocab: Vocab, bins: np.ndarray) -> Ragged:
    """Encode (words, 3) `bins` as each word's ids: [PW], pitch (omitted if -1), duration and energy."""
    grid = np.empty((len(bins), 4), np.int32)
    grid[:, 0] = vocab.plan_word_sep_id
    for column, ids in enumerate((np.append(vocab.pitch_ids, [-1]), vocab.duration_ids, vocab.energy_ids)):
        column_bins = bins[:, column]
        grid[:, column + 1] = ids[column_bins]
    sizes = np.where(bins[:, 0] >= 0, 4, 3)
    return Ragged.from_sizes(grid[grid >= 0], sizes)


def stack_plan_bins(words: Sequence[PlanWord]) -> np.ndarray:
    """Return the (words, 3) pitch, duration and energy bins, with -1 for an unvoiced word."""
    return np.array([(-1 if pitch in (None, UNVOICED) else pitch, *rest) for pitch, *rest in words])


def encode_plan(vocab: Vocab, words: Sequence[PlanWord]) -> list[int]:
    """Return the ids of <PLAN>, `words` and </PLAN>; empty if there are no words."""
    if not words:
        return []
    bins = stack_plan_bins(words)
    if ((bins < (-1, 0, 0)) | (bins >= (PITCH_BINS, DURATION_BINS, ENERGY_BINS))).any():
        raise ValueError(f"a bin is out of range in {list(words)}")
    return [vocab.plan_start_id, *encode_word_bins(vocab, bins).values.tolist(), vocab.plan_end_id]


def parse_plan(vocab: Vocab, ids: ArrayLike) -> list[PlanWord] | None:
    """Parse the first <PLAN> block in `ids`. Returns None if it is missing, empty or malformed."""
    tokens = np.asarray(ids).tolist()
    pitches, durations, energies = (table.tolist() for table in (vocab.pitch_ids, vocab.duration_ids, vocab.energy_ids))
    words = []
    try:
        start = tokens.index(vocab.plan_start_id) + 1
        body = iter(tokens[start : tokens.index(vocab.plan_end_id, start)])
        for separator in body:
            if separator != vocab.plan_word_sep_id:
                return None
            token, pitch = next(body), None
            if token in pitches:
                token, pitch = next(body), pitches.index(token)
            words.append(PlanWord(pitch, durations.index(token), energies.index(next(body))))
    except ValueError, StopIteration:
        return None
    return words or None
