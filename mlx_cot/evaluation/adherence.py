"""Plan adherence: the correlation of planned bins with those measured by `prepare`'s forced alignment and binning."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mlx_cot.audio import features
from mlx_cot.audio.bins import BinEdges
from mlx_cot.audio.features import Prosody, measure_prosody
from mlx_cot.audio.forced_alignment import SAMPLE_RATE, CTCAligner, align_transcript
from mlx_cot.audio.options import PrepareOptions
from mlx_cot.codecs import sound_codec
from mlx_cot.evaluation.asr import AudioCache, get_audio_key
from mlx_cot.evaluation.options import EvaluateOptions
from mlx_cot.generation.speech import Speech
from mlx_cot.plan import UNVOICED, PlanWord
from mlx_cot.runtime.hashing import compute_digest, hash_splitmix64
from mlx_cot.storage.results import ModelResultCache
from mlx_cot.tokenization.words import list_plan_words

FEATURES = ("pitch", "duration", "energy")  # in the order of PlanWord's fields
ROW_PROSODY = "prosody"  # the condition that compares a model's speech with the row's plan, which it was not given

type MeasuredPlan = list[PlanWord | None]  # None for a word that the audio does not match


class WordMeasurer:
    """Per-word prosody of generated speech, by forced alignment. Results are cached on disk.

    A word is not measured if its mismatch exceeds `max_mismatch`, at which `prepare` would reject the sentence.
    """

    def __init__(
        self, options: EvaluateOptions, audio_cache: AudioCache, max_mismatch: float = PrepareOptions.max_mismatch
    ) -> None:
        self._audio_cache, self._max_mismatch = audio_cache, max_mismatch
        self._aligner = CTCAligner(options.aligner)
        fingerprint = compute_digest(self._aligner.fingerprint, features.FEATURE_VERSION)
        self._result_cache = ModelResultCache(self._aligner.weights_file, fingerprint, options.cache_dir)

    def measure_prosodies(self, speeches: Sequence[Speech], languages: Sequence[str]) -> list[Prosody | None]:
        """Return each utterance's word times (s), pitch (Hz) and energy (dB), or None if its alignment is rejected."""
        return self._result_cache.get_or_compute(
            list(zip(speeches, languages, strict=True)),
            key=lambda item: compute_digest(get_audio_key(item[0]), _list_words(item[0]), item[1]),
            compute=lambda batch: [self._measure_prosody(*item) for item in batch],
            result_type=Prosody | None,
            batch_size=1,
            label="measuring",
        )

    def measure_plans(self, speeches: Sequence[Speech], languages: Sequence[str]) -> list[MeasuredPlan]:
        """Return the plan that `prepare` would write for each utterance; empty if it has no alignment."""
        prosodies = self.measure_prosodies(speeches, languages)
        by_speaker = defaultdict(list)
        for speech, prosody in zip(speeches, prosodies, strict=True):
            if prosody:
                by_speaker[speech.speaker].append(prosody)
        edges = {
            speaker: BinEdges.fit(speaker_prosodies, is_single_speaker=speaker is not None)
            for speaker, speaker_prosodies in by_speaker.items()
        }
        return [
            _bin_prosody(prosody, edges[speech.speaker], speech, self._max_mismatch) if prosody else []
            for speech, prosody in zip(speeches, prosodies, strict=True)
        ]

    def _measure_prosody(self, speech: Speech, language: str) -> Prosody | None:
        words = _list_words(speech)
        if len(words) < 2 or not len(speech.codes):
            return None
        waveform, text = self._audio_cache.decode_speech(speech), " ".join(words)
        if len(waveform.samples) < waveform.rate / 10:  # the pitch tracker needs a few periods
            return None
        samples = waveform.resample(SAMPLE_RATE)
        alignment = align_transcript(self._aligner.log_probs(samples), text, self._aligner, language)
        if alignment.get_rejection_reason(math.inf):
            return None
        return measure_prosody(waveform, samples, text, alignment)


def _list_words(speech: Speech) -> list[str]:
    """Return the prompt's plan words, or an empty list if the speech has a plan of a different length."""
    words = list_plan_words(speech.prompt, speech.splits_compounds)
    return words if len(speech.plan) in (0, len(words)) else []


def _bin_prosody(prosody: Prosody, edges: BinEdges, speech: Speech, max_mismatch: float) -> MeasuredPlan:
    assert prosody.alignment
    words = edges.build_plan(prosody, sound_codec(speech.codec).frame_rate)
    return [
        PlanWord(None if word["pitch_bin"] == UNVOICED else word["pitch_bin"], word["dur_bin"], word["energy_bin"])
        if mismatch <= max_mismatch
        else None
        for word, mismatch in zip(words, prosody.alignment.mismatches, strict=True)
    ]


def compute_permutation(count: int, *salt: object) -> list[int]:
    """Return a uniform random permutation of `range(count)`, seeded by `salt`.

    Fixed points are allowed: a derangement would correlate negatively with the original plan.
    """
    return np.argsort(hash_splitmix64(np.arange(count), "shuffled plan", *salt)).tolist()


def compute_covariance_sums(planned: Sequence[PlanWord], measured: Sequence[PlanWord | None]) -> np.ndarray:
    """Return the sums of xy, xx and yy over one sentence's words, as (features, 3), for planned x and measured y.

    Both are centered on the sentence's mean, so a speaker's register does not contribute. Pitch skips words that are
    unvoiced on either side. The sums are zero if the lengths differ.
    """
    sums = np.zeros((len(FEATURES), 3))
    if not measured or len(planned) != len(measured):
        return sums
    measured_bins = [word or (None,) * len(FEATURES) for word in measured]
    bins = np.array([planned, measured_bins], float)  # 2 x words x features, with NaN for None
    for feature in range(len(FEATURES)):
        pairs = bins[..., feature]
        pairs = pairs[:, ~np.isnan(pairs).any(axis=0)]
        if pairs.size:
            x, y = pairs - pairs.mean(axis=1, keepdims=True)
            sums[feature] = x @ y, x @ x, y @ y
    return sums
