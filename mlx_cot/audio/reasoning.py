"""A short prose description of a recording's delivery, derived only from its tags and plan."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mlx_cot.plan import UNVOICED

MIN_PITCH_CHANGE = 3  # bins
MIN_PAUSE_SECONDS = 0.35
_PACES = {"slow": "slowly", "normal": "at an even pace", "fast": "quickly"}
_PITCHES = {"low": "low in the voice", "mid": "in the middle of the voice", "high": "high in the voice"}

Words = Sequence[Mapping[str, Any]]


def describe_delivery(tags: Mapping[str, Any], words: Words, frame_rate: float) -> str:
    """Describe `tags` and the plan entries `words` (possibly empty), whose frames are at `frame_rate` Hz.

    >>> describe_delivery({"pace": "slow", "pitch": "high"}, [], 12.5)
    'Say it slowly, high in the voice.'
    """
    manner = []
    if pace := tags.get("pace"):
        manner.append(_PACES.get(pace, f"at a {pace} pace"))
    if pitch := tags.get("pitch"):
        manner.append(_PITCHES.get(pitch, f"at a {pitch} pitch"))
    opening = f"Say it {', '.join(manner)}." if manner else ""
    return " ".join(
        filter(None, [opening, _describe_stress(words), _describe_pause(words, frame_rate), describe_ending(words)])
    )


def _describe_stress(words: Words) -> str:
    """Name the word that most exceeds the median in both pitch and energy, if any."""
    voiced = [word for word in words if word["pitch_bin"] != UNVOICED]
    if len(voiced) < 3:
        return ""
    bins = np.array([(word["pitch_bin"], 2 * word["energy_bin"]) for word in voiced])
    above = (bins - np.median(bins, axis=0)).min(axis=1)
    return f'Lean on "{voiced[above.argmax()]["word"]}".' if above.max() >= 2 else ""


def _describe_pause(words: Words, frame_rate: float) -> str:
    gaps = [after["start_frame"] - word["start_frame"] - word["dur_frames"] for word, after in pairwise(words)]
    if max(gaps, default=0) < MIN_PAUSE_SECONDS * frame_rate:
        return ""
    return f'Pause after "{words[int(np.argmax(gaps))]["word"]}".'


def describe_ending(words: Words) -> str:
    *earlier, last = [word["pitch_bin"] for word in words] or [UNVOICED]
    earlier = [pitch for pitch in earlier if pitch != UNVOICED]
    if last == UNVOICED or not earlier:
        return ""
    change = last - np.median(earlier)
    if abs(change) < MIN_PITCH_CHANGE:
        return "End on a level pitch."
    return "End on a higher pitch." if change > 0 else "End on a lower pitch."
