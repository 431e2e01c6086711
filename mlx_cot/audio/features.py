"""Feature extraction: codes, alignment and prosody. A clip's features do not depend on the rest of its batch."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np

from mlx_cot.audio.forced_alignment import SAMPLE_RATE, Alignment
from mlx_cot.audio.manifests import Recording
from mlx_cot.audio.options import PrepareOptions
from mlx_cot.audio.prosody import PitchTrack, compute_energies, track_pitch
from mlx_cot.audio.speaker_model import MIN_CLUSTERING_SECONDS, load_speaker_model
from mlx_cot.audio.verification import AlignmentResults, AudioClip, TranscriptVerifier
from mlx_cot.audio.waveform import Waveform
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.tokenization.words import list_plan_words

FEATURE_VERSION = 6  # increment when a feature changes, to invalidate the cache
_MAX_EMBEDDED_SECONDS = 5


class Prosody(msgspec.Struct):
    """`pace` is in letters per second and `pitch` is the median F0 in Hz. The lists have one value per aligned word."""

    pace: float | None
    pitch: float | None
    alignment: Alignment | None
    word_pitches: list[float | None]
    word_energies: list[float]


class ClipFeatures(msgspec.Struct):
    codes: list[list[int]]  # frames x levels
    prosody: Prosody
    analysis: AlignmentResults
    seconds: float
    audio_digest: str
    speaker_embeddings: dict[str, list[float]]  # by the speaker model's fingerprint; empty for a short clip


def measure_prosody(
    waveform: Waveform, samples: np.ndarray, text: str, alignment: Alignment | None, track: PitchTrack | None = None
) -> Prosody:
    """Measure pace, F0 and energy. `samples` is `waveform` at `SAMPLE_RATE`; `track` is its F0, if already computed."""
    spans = alignment.spans if alignment else ()
    track = track or track_pitch(samples, SAMPLE_RATE)
    letters = sum(character.isalnum() for character in "".join(list_plan_words(text)))
    return Prosody(
        pace=letters / waveform.compute_speech_seconds() if letters else None,
        pitch=track.median(),
        alignment=alignment,
        word_pitches=[track.mean(*span) for span in spans],
        word_energies=compute_energies(samples, SAMPLE_RATE, spans),
    )


class FeatureExtractor:
    """Owns the codec and the verifier. `fingerprint` covers every input of the features except audio and text."""

    def __init__(self, options: PrepareOptions, recordings: Sequence[Recording]) -> None:
        self.codec, self.levels = options.resolve_codec()
        self.verifier = TranscriptVerifier(options, recordings)
        self.speaker_model = load_speaker_model(options.speaker_model)
        self._aligns_words = options.plan
        self.codec_weights = self.codec.fingerprint
        aligner = self.verifier.aligner
        codec = [self.codec.to_json(), self.codec_weights, self.codec.sample_rate, self.levels]
        vad = options.vad and options.aligner
        self.fingerprint = compute_digest(
            FEATURE_VERSION,
            codec,
            aligner and aligner.fingerprint,
            options.asr,
            options.language,
            vad,
            options.speaker_model,
        )

    def extract_features(self, batch: Sequence[tuple[Recording, Waveform]]) -> list[ClipFeatures]:
        """Return the features of each (recording, waveform) pair of `batch`."""
        clips = [AudioClip(recording, waveform, waveform.resample(SAMPLE_RATE)) for recording, waveform in batch]
        with ThreadPoolExecutor(1, "mlx_cot pitch") as pool:  # Praat runs concurrently with the models
            tracks = [pool.submit(track_pitch, clip.samples, SAMPLE_RATE) for clip in clips]
            all_codes = self._encode([clip.waveform for clip in clips])
            all_results = self.verifier.analyze_clips(clips)
        all_features = []
        for clip, track, codes, analysis in zip(clips, tracks, all_codes, all_results, strict=True):
            alignment = analysis.get_best_alignment() if self._aligns_words else None
            prosody = measure_prosody(clip.waveform, clip.samples, analysis.text, alignment, track.result())
            audio_digest = compute_digest(clip.waveform.samples, clip.waveform.rate)
            seconds, embeddings = clip.waveform.seconds, self._embed_speaker(Waveform(clip.samples, SAMPLE_RATE))
            all_features.append(ClipFeatures(codes.tolist(), prosody, analysis, seconds, audio_digest, embeddings))
        return all_features

    def _embed_speaker(self, waveform: Waveform) -> dict[str, list[float]]:
        model = self.speaker_model
        if model is None or waveform.seconds < MIN_CLUSTERING_SECONDS:
            return {}
        embedding = model.embed_waveform(waveform, _MAX_EMBEDDED_SECONDS)
        return {model.fingerprint: embedding.tolist()} if embedding.any() else {}

    def _encode(self, waveforms: list[Waveform]) -> list[np.ndarray]:
        codec = self.codec
        encoded = codec.encode_all([waveform.resample(codec.sample_rate) for waveform in waveforms], self.levels)
        all_codes = [codec.validate_codes(codes) for codes in encoded]
        for waveform, codes in zip(waveforms, all_codes, strict=True):
            # Plan durations are derived from frame_rate, so it must match the codec's output.
            frames = waveform.seconds * codec.frame_rate
            if codes.shape[1] != self.levels or abs(len(codes) - frames) > 4 + 0.01 * frames:
                expected = f"about {frames:.0f} frames of {self.levels} levels"
                raise ValueError(f"the codec {codec.name!r} returned codes of shape {codes.shape}, expected {expected}")
        return all_codes
