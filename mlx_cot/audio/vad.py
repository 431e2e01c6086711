"""Voice activity detection (VAD) from the aligner's CTC posteriors.

A CTC model emits a confident non-blank token several times a second on speech, also in languages that it was not
trained on, and almost never on music or noise. `scripts/check_vad.py` measures the error rates of these thresholds.
"""

import math
from typing import NamedTuple

import numpy as np

from mlx_cot.audio.forced_alignment import STEP_RATE
from mlx_cot.audio.waveform import find_runs

MAX_BLANK_PROBABILITY = 0.03  # of a frame that counts as an emission
MIN_BURST_EMISSIONS = 5  # within BURST_FRAMES; music has isolated emissions only
BURST_FRAMES = 50
MIN_EMISSION_RATE = 1.5  # per audible second; accepts words that are too short for a burst
MARGIN_FRAMES = 20  # kept on each side of speech
MIN_NON_SPEECH_FRAMES = 100


class VoiceActivity(NamedTuple):
    """`non_speech_seconds` is the audible duration of the longest non-speech segment."""

    has_speech: bool = True
    non_speech_seconds: float = 0.0


def find_emissions(log_probs: np.ndarray, blank: int) -> np.ndarray:
    """Return a mask of the frames of `log_probs` (frames, tokens) that emit a token other than `blank`."""
    return log_probs[:, blank] < math.log(MAX_BLANK_PROBABILITY)


def find_non_speech(emissions: np.ndarray, audible: np.ndarray) -> list[tuple[int, int]]:
    """Return the start and stop frames of each audible segment that is not speech. Both masks have 20 ms frames."""
    is_speech = np.zeros(len(audible), bool)
    indices = np.flatnonzero(emissions[: len(audible)])
    for cluster in np.split(indices, np.flatnonzero(np.diff(indices) > BURST_FRAMES) + 1):
        if (cluster[MIN_BURST_EMISSIONS - 1 :] - cluster[: 1 - MIN_BURST_EMISSIONS] < BURST_FRAMES).any():
            is_speech[max(0, cluster[0] - MARGIN_FRAMES) : cluster[-1] + 1 + MARGIN_FRAMES] = True
    return [
        _extend_to_pauses(start, stop, audible)
        for start, stop in find_runs(~is_speech)
        if stop - start >= min(MIN_NON_SPEECH_FRAMES, len(audible))
        and emissions[start:stop].sum() < MIN_EMISSION_RATE * audible[start:stop].sum() / STEP_RATE
    ]


def _extend_to_pauses(start: int, stop: int, audible: np.ndarray) -> tuple[int, int]:
    """Add the part of each margin that a pause separates from the speech."""
    quiet_before = np.flatnonzero(~audible[max(0, start - MARGIN_FRAMES) : start][::-1])
    quiet_after = np.flatnonzero(~audible[stop : stop + MARGIN_FRAMES])
    return start - int(next(iter(quiet_before), 0)), stop + int(next(iter(quiet_after), 0))


def detect_voice_activity(emissions: np.ndarray, audible: np.ndarray) -> VoiceActivity:
    """Summarize `find_non_speech` for one clip."""
    segments = find_non_speech(emissions, audible)
    frame_count = max((int(audible[start:stop].sum()) for start, stop in segments), default=0)
    return VoiceActivity(has_speech=segments != [(0, len(audible))], non_speech_seconds=frame_count / STEP_RATE)
