"""Pitch and energy, measured before any binning."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlx_cot.audio.waveform import to_decibels
from mlx_cot.errors import import_extra

MIN_HZ, MAX_HZ = 60, 500
MIN_VOICED_FRACTION = 0.25
MIN_VOICED_STEPS = 2
OCTAVE_GATE = (0.5, 2.0)  # relative to the recording's median F0; values outside are octave errors


class PitchTrack(NamedTuple):
    """F0 every 10 ms, and 0 where the audio is unvoiced."""

    times: np.ndarray
    hertz: np.ndarray

    def median(self) -> float | None:
        voiced = self.hertz[self.hertz > 0]
        return float(np.median(voiced)) if len(voiced) else None

    def mean(self, start: float, end: float) -> float | None:
        """Return the geometric mean F0 from `start` to `end` seconds, or None if too few frames are voiced."""
        first, last = np.searchsorted(self.times, [start, end])
        inside = self.hertz[first:last]
        voiced = inside[inside > 0]
        if len(voiced) < MIN_VOICED_FRACTION * len(inside):
            return None
        low, high = np.multiply(OCTAVE_GATE, self.median() or 0)
        gated = voiced[(voiced >= low) & (voiced <= high)]
        return float(np.exp(np.log(gated).mean())) if len(gated) >= MIN_VOICED_STEPS else None


def track_pitch(samples: np.ndarray, rate: int) -> PitchTrack:
    """Estimate the F0 of mono `samples` at `rate` Hz with Praat."""
    sound = import_extra("parselmouth", "audio").Sound(samples.astype(np.float64), rate)
    pitch = sound.to_pitch(time_step=0.01, pitch_floor=MIN_HZ, pitch_ceiling=MAX_HZ)
    return PitchTrack(pitch.xs(), pitch.selected_array["frequency"])


def compute_energies(samples: np.ndarray, rate: int, spans: Sequence[tuple[float, float]]) -> list[float]:
    """Return the RMS level in dB of each (start, end) of `spans`, in seconds."""
    amplitudes = [samples[round(start * rate) : round(end * rate)].std() for start, end in spans]
    return to_decibels(np.array(amplitudes)).tolist()
