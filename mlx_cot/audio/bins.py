"""Quantization of prosody into bins and tags, and the file that stores each speaker's id and bin edges."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mlx_cot.audio.features import Prosody
from mlx_cot.audio.manifests.paths import normalize_name
from mlx_cot.corpus.schema import SpeakerId
from mlx_cot.errors import DataError
from mlx_cot.plan import ENERGY_BINS, PITCH_BINS, UNVOICED, get_duration_bin
from mlx_cot.runtime.files import read_text

FORMAT = 1
MIN_VOICED_WORDS = 48
MIN_RECORDING_COUNT = 12
RELATIVE_OCTAVES = np.linspace(-0.7, 0.7, PITCH_BINS - 1)
RELATIVE_DECIBELS = np.linspace(-15, 9, ENERGY_BINS - 1)
PACES = ("slow", "normal", "fast")
PITCHES = ("low", "mid", "high")


class BinEdges(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One speaker's bin edges. Without word edges, words are quantized relative to their recording's median."""

    word_pitch_hz: list[float] | None
    word_energy_db: list[float] | None
    pace_letters_per_s: list[float] | None
    pitch_hz: list[float] | None

    def __post_init__(self) -> None:
        for name, bins in zip(self.__struct_fields__, (PITCH_BINS, ENERGY_BINS, len(PACES), len(PITCHES)), strict=True):
            edges = getattr(self, name)
            if edges is not None and (len(edges) != bins - 1 or edges != sorted(edges)):
                raise ValueError(f"{name} must be {bins - 1} ascending numbers, got {edges}")

    @staticmethod
    def fit(recordings: Sequence[Prosody], is_single_speaker: bool) -> BinEdges:
        """Fit quantile edges on `recordings`. Word edges require `is_single_speaker` and `MIN_VOICED_WORDS`."""
        pitches = [hertz for prosody in recordings for hertz in prosody.word_pitches if hertz]
        levels = [level for prosody in recordings for level in prosody.word_energies]
        has_word_quantiles = is_single_speaker and len(pitches) >= MIN_VOICED_WORDS
        return BinEdges(
            word_pitch_hz=_compute_quantiles(pitches, PITCH_BINS) if has_word_quantiles else None,
            word_energy_db=_compute_quantiles(levels, ENERGY_BINS) if has_word_quantiles else None,
            pace_letters_per_s=_compute_tag_edges([prosody.pace for prosody in recordings if prosody.pace]),
            pitch_hz=_compute_tag_edges([prosody.pitch for prosody in recordings if prosody.pitch]),
        )

    def compute_tags(self, prosody: Prosody) -> dict[str, str]:
        """Return the `pace` and `pitch` tags of `prosody`, omitting any that was not measured."""
        tags = {}
        if prosody.pace and self.pace_letters_per_s:
            tags["pace"] = PACES[_get_bin_index(prosody.pace, self.pace_letters_per_s)]
        if prosody.pitch and self.pitch_hz:
            tags["pitch"] = PITCHES[_get_bin_index(prosody.pitch, self.pitch_hz)]
        return tags

    def build_plan(self, prosody: Prosody, frame_rate: float) -> list[dict[str, Any]]:
        """Return a row's plan entries. Only frame counts depend on the codec, through `frame_rate` in Hz."""
        assert prosody.alignment is not None
        pitch_edges = self.word_pitch_hz or _compute_relative_pitch_edges(prosody.word_pitches)
        energy_edges = self.word_energy_db or np.median(prosody.word_energies) + RELATIVE_DECIBELS
        words = []
        for word, (start, end), hertz, level in zip(
            prosody.alignment.words, prosody.alignment.spans, prosody.word_pitches, prosody.word_energies, strict=True
        ):
            exact_frames = round((end - start) * frame_rate, 6)  # floating-point error must not decide a tie
            frames = max(1, round(exact_frames))
            words.append(
                {
                    "word": word,
                    "pitch_bin": _get_bin_index(hertz, pitch_edges) if hertz else UNVOICED,
                    "dur_bin": get_duration_bin(frames),
                    "energy_bin": _get_bin_index(level, energy_edges),
                    "dur_frames": frames,
                    "start_frame": round(round(start * frame_rate, 6)),
                }
            )
        for entry, reading in zip(words, prosody.alignment.readings, strict=False):
            if reading:
                entry["spoken"] = reading
        return words


class SpeakerBins(msgspec.Struct, frozen=True):
    id: SpeakerId
    edges: BinEdges


class BinsFile(msgspec.Struct, kw_only=True):
    """The .bins.json file. `unnamed` is for the recordings that have no speaker.

    Its edges are in Hz, dB and letters a second, so they hold for any codec. `codec` only records the rows' own.
    """

    format: int
    codec: str
    speakers: dict[str, SpeakerBins]
    unnamed: BinEdges | None = None

    @staticmethod
    def create(codec: str, previous_path: str | None) -> BinsFile:
        """Create a bins file for `codec`, with the speakers of the file at `previous_path` if given."""
        if not previous_path:
            return BinsFile(format=FORMAT, codec=codec, speakers={})
        return msgspec.structs.replace(BinsFile.load(Path(previous_path).expanduser()), codec=codec)

    @staticmethod
    def load(path: Path) -> BinsFile:
        text = read_text(path)
        try:
            content = msgspec.json.decode(text, type=dict)
            version = content.get("format", FORMAT)
            if version != FORMAT:
                raise ValueError(f"expected format {FORMAT}, got format {version!r}")
            bins = msgspec.convert(content, BinsFile)
        except ValueError as error:
            raise DataError(f"is not a valid .bins.json file: {error}", file=str(path)) from error
        # Names may differ only in Unicode normalization; the first entry takes precedence.
        speakers: dict[str, SpeakerBins] = {}
        for name, speaker in bins.speakers.items():
            speakers.setdefault(normalize_name(name), speaker)
        return msgspec.structs.replace(bins, speakers=speakers)

    def get_edges(self, speaker: str | None) -> BinEdges:
        edges = self.unnamed if speaker is None else self.speakers[speaker].edges
        assert edges is not None
        return edges

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def _get_bin_index(value: float, edges: Any) -> int:
    """Return the count of `edges` at or below `value`. The epsilon is for the median, which lies on an edge."""
    return int(np.searchsorted(edges, value + 1e-9, side="right"))


def _compute_relative_pitch_edges(pitches: list[float | None]) -> np.ndarray:
    voiced = [hertz for hertz in pitches if hertz]
    median_octave = np.median(np.log2(voiced)) if voiced else 0.0
    return 2 ** (median_octave + RELATIVE_OCTAVES)


def _compute_quantiles(values: list[float], bins: int) -> list[float]:
    return np.quantile(values, np.arange(1, bins) / bins).round(3).tolist()


def _compute_tag_edges(values: list[float]) -> list[float] | None:
    """Return tertiles at least 2% from the median, or median ± 10% below `MIN_RECORDING_COUNT` values."""
    if not values:
        return None
    low, median, high = np.quantile(values, [1 / 3, 1 / 2, 2 / 3])
    if len(values) < MIN_RECORDING_COUNT:
        low, high = 0.9 * median, 1.1 * median
    return np.round([min(low, 0.98 * median), max(high, 1.02 * median)], 3).tolist()
