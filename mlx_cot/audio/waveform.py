"""Mono waveforms: resampling, block levels, silence trimming and level normalization."""

from typing import NamedTuple

import numpy as np

from mlx_cot.errors import import_extra

BLOCK_SECONDS = 0.02
MARGIN_SECONDS = 0.06  # kept around the speech when silence is trimmed
_DYNAMIC_RANGE_DB = 45  # below the loudest speech
_ACTIVE_RANGE_DB, _MIN_SPEECH_DB, _MAX_PEAK = 30, -60, 0.95
_FADE_SECONDS = 0.005
_MIN_NOISE_BLOCKS = 13
_CLICK_BLOCKS = 3  # a click is at most this long,
_CLICK_DISTANCE_BLOCKS = 15  # and at least this far from other audio


class Waveform(NamedTuple):
    samples: np.ndarray
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def resample(self, rate: int) -> np.ndarray:
        """Return the samples resampled to `rate` Hz."""
        if rate == self.rate:
            return self.samples
        return import_extra("soxr", "audio").resample(self.samples, self.rate, rate)

    def compute_block_levels(self) -> np.ndarray:
        """Return the RMS level in dB of each 20 ms block, excluding DC offset."""
        size = max(2, round(self.rate * BLOCK_SECONDS))
        count = len(self.samples) // size
        blocks = self.samples[: count * size].reshape(count, size)
        return to_decibels(blocks.std(axis=1))

    def compute_speech_seconds(self) -> float:
        """Return the duration from the first to the last block within 30 dB of the peak."""
        levels = self.compute_block_levels()
        loud = np.flatnonzero(levels > levels.max() - _ACTIVE_RANGE_DB)
        return int(loud[-1] + 1 - loud[0]) * BLOCK_SECONDS

    def trim_silence(self) -> Waveform:
        """Return the waveform without leading and trailing silence, or clicks within it."""
        return Waveform(self.samples[slice(*self.find_speech_bounds())], self.rate)

    def normalize_level(self, decibels: float) -> Waveform:
        """Scale the waveform so that its active speech has an RMS level of `decibels`, or less if it would clip."""
        levels = self.compute_block_levels()
        if not len(levels) or levels.max() < _MIN_SPEECH_DB:
            return self
        active_levels = levels[levels > levels.max() - _ACTIVE_RANGE_DB]
        gain = 10 ** (decibels / 20) / np.sqrt(np.mean(10 ** (active_levels / 10)))
        return Waveform(self.samples * float(min(gain, _MAX_PEAK / np.abs(self.samples).max())), self.rate)

    def fade_edges(self) -> Waveform:
        """Fade in and out within a few milliseconds, so that a cut does not click."""
        ramp = np.arange(len(self.samples), dtype=np.float32) / (self.rate * _FADE_SECONDS)
        return Waveform(self.samples * np.minimum(ramp, ramp[::-1]).clip(max=1), self.rate)

    def find_speech_bounds(self) -> tuple[int, int]:
        """Return the start and stop of the samples that `trim_silence` keeps."""
        levels = self.compute_block_levels()
        if not len(levels):
            return 0, len(self.samples)
        first, last = _find_bounds_without_clicks(levels > _compute_peak_level(levels) - _DYNAMIC_RANGE_DB)
        # A short low-level edge may be a fricative, so only a long one is trimmed as background noise.
        audible_first, audible_last = _find_bounds_without_clicks(is_audible(levels))
        if audible_first - first >= _MIN_NOISE_BLOCKS:
            first = audible_first
        if last - audible_last >= _MIN_NOISE_BLOCKS:
            last = audible_last
        size = max(2, round(self.rate * BLOCK_SECONDS))
        margin = round(self.rate * MARGIN_SECONDS)
        return max(0, first * size - margin), last * size + margin


def to_decibels(amplitude: np.ndarray) -> np.ndarray:
    return 20 * np.log10(np.maximum(amplitude, 1e-8))


def is_audible(levels: np.ndarray) -> np.ndarray:
    """Return a mask of the `levels` 8 dB above the noise floor, with the threshold 22 to 45 dB below the peak."""
    loudest = _compute_peak_level(levels)
    nonzero_levels = levels[levels > -120]  # skip digital silence
    noise = np.quantile(nonzero_levels, 0.05) if len(nonzero_levels) else -120
    return levels > np.clip(noise + 8, loudest - _DYNAMIC_RANGE_DB, loudest - 22)


def find_runs(mask: np.ndarray) -> list[tuple[int, int]]:
    """Return the start and stop indices of each run of true values in `mask`."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _compute_peak_level(levels: np.ndarray) -> float:
    return float(np.quantile(levels, 0.99))


def _find_bounds_without_clicks(mask: np.ndarray) -> tuple[int, int]:
    """Return the start and stop indices of the true blocks, ignoring isolated clicks at either end."""
    runs = find_runs(mask)
    while len(runs) > 1 and _is_click(runs[0], runs[1][0] - runs[0][1]):
        runs = runs[1:]
    while len(runs) > 1 and _is_click(runs[-1], runs[-1][0] - runs[-2][1]):
        runs = runs[:-1]
    return (runs[0][0], runs[-1][1]) if runs else (0, len(mask))


def _is_click(run: tuple[int, int], distance: int) -> bool:
    return run[1] - run[0] <= _CLICK_BLOCKS and distance >= _CLICK_DISTANCE_BLOCKS
