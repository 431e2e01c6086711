"""Codec decoding and ASR transcription of the speech under evaluation, both cached."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from mlx_cot.audio.asr import SAMPLE_RATE, ASRResult, WhisperASR
from mlx_cot.audio.listening import decode_code_batch
from mlx_cot.audio.verification import MIN_LANGUAGE_PROBABILITY
from mlx_cot.audio.waveform import Waveform
from mlx_cot.codecs import sound_codec
from mlx_cot.evaluation.options import EvaluateOptions
from mlx_cot.generation.speech import Speech
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.runtime.hub import fingerprint_files
from mlx_cot.storage.results import ModelResultCache

_MAX_CACHED_BYTES = 256e6
_BATCH_SIZE = 8


class AudioCache:
    """Decoded waveforms, shared by the ASR model and the aligner. Unlike `Speech.samples`, its size is bounded."""

    def __init__(self) -> None:
        self._waveforms: dict[str, Waveform] = {}

    def decode_speech(self, speech: Speech) -> Waveform:
        return self.decode_batch([speech])[0]

    def decode_batch(self, speeches: Sequence[Speech]) -> list[Waveform]:
        """Return the audio of `speeches`, which share one codec. Those that are not cached are decoded together."""
        keys = [get_audio_key(speech) for speech in speeches]
        missing = {key: speech.codes for key, speech in zip(keys, speeches, strict=True) if key not in self._waveforms}
        decoded = zip(missing, decode_code_batch(list(missing.values()), speeches[0].codec), strict=True)
        waveforms = self._waveforms | {key: Waveform(samples, speeches[0].sample_rate) for key, samples in decoded}
        if sum(waveform.samples.nbytes for waveform in self._waveforms.values()) < _MAX_CACHED_BYTES:
            self._waveforms = waveforms
        return [waveforms[key] for key in keys]

    def clear(self) -> None:
        self._waveforms.clear()


def get_audio_key(speech: Speech) -> str:
    """Return a cache key for the audio of `speech`: a digest of its codes and codec."""
    codec = sound_codec(speech.codec)
    return compute_digest(speech.codes.tolist(), codec.to_json(), getattr(codec, "source", None))


class CachedASR:
    """Whisper, with its results cached on disk."""

    def __init__(self, options: EvaluateOptions, audio_cache: AudioCache) -> None:
        self._audio_cache = audio_cache
        self._asr_name = options.asr
        self._asr_model.check_language(options.language)
        self._language = options.language
        weights = self._asr_model.weights_file
        self._result_cache = ModelResultCache(weights, fingerprint_files([weights]), options.cache_dir)
        self._detection_transcripts: dict[
            tuple[str, str], str
        ] = {}  # transcripts from language detection, by audio key and language

    @cached_property
    def _asr_model(self) -> WhisperASR:
        return WhisperASR(self._asr_name)

    def unload_model(self) -> None:
        """Free the ASR model's weights. They are loaded again on the next use."""
        vars(self).pop("_asr_model", None)

    def detect_languages(self, speeches: Sequence[Speech]) -> list[str]:
        """Return each utterance's language: the `language` option, or else the detected one.

        Detection is unreliable on a few words, so a low-confidence result is replaced by the majority language.
        """
        if self._language:
            return [self._language] * len(speeches)
        results = self._get_results([(speech, None) for speech in speeches])
        votes: Counter[str] = Counter()
        for speech, result in zip(speeches, results, strict=True):
            votes[result.language] += round(100 * result.probability)
            self._detection_transcripts[get_audio_key(speech), result.language] = result.text
        majority_language = votes.most_common(1)[0][0]
        return [
            result.language if result.probability >= MIN_LANGUAGE_PROBABILITY else majority_language
            for result in results
        ]

    def transcribe_speech(self, speeches: Sequence[Speech], languages: Sequence[str]) -> list[str]:
        """Return the transcript of each utterance in its language."""
        keys = [(get_audio_key(speech), language) for speech, language in zip(speeches, languages, strict=True)]
        pending = {
            key: (speech, key[1])
            for key, speech in zip(keys, speeches, strict=True)
            if key not in self._detection_transcripts
        }
        texts = {
            key: result.text for key, result in zip(pending, self._get_results(list(pending.values())), strict=True)
        }
        texts |= self._detection_transcripts
        # Whisper hallucinates text for empty audio.
        return [texts[key] if len(speech.codes) else "" for key, speech in zip(keys, speeches, strict=True)]

    def _get_results(self, items: Sequence[tuple[Speech, str | None]]) -> list[ASRResult]:
        return self._result_cache.get_or_compute(
            items,
            key=lambda item: compute_digest(get_audio_key(item[0]), item[1]),
            compute=self._transcribe_batch,
            result_type=ASRResult,
            batch_size=_BATCH_SIZE,
            label="transcribing",
        )

    def _transcribe_batch(self, batch: list[tuple[Speech, str | None]]) -> list[ASRResult]:
        waveforms = [
            waveform.resample(SAMPLE_RATE)
            for waveform in self._audio_cache.decode_batch([speech for speech, _ in batch])
        ]
        return self._asr_model.transcribe_batch(waveforms, [language for _, language in batch])
