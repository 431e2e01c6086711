"""Transcript verification: classify a transcript as confirmed, unconfirmed or mismatched.

CTC forced alignment fails on a wrong transcript, but also on accents, noise and other languages. Where it fails,
ASR provides an independent hypothesis. `scripts/check_verdicts.py` measures the effect of the thresholds.
"""

import math
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlx_cot.audio.asr import (
    WINDOW_SAMPLES,
    EncodedWindow,
    LanguageResolver,
    Transcription,
    WhisperASR,
    get_language_code,
)
from mlx_cot.audio.forced_alignment import (
    MIN_CONFIDENCE,
    SAMPLE_RATE,
    TOO_SHORT,
    Alignment,
    CTCAligner,
    align_transcript,
    decode_ctc_greedy,
)
from mlx_cot.audio.manifests import Recording
from mlx_cot.audio.options import PrepareOptions
from mlx_cot.audio.similarity import TextComparison, WordDifference, compare_texts, select_tag_pattern
from mlx_cot.audio.vad import VoiceActivity, detect_voice_activity, find_emissions
from mlx_cot.audio.waveform import Waveform, is_audible
from mlx_cot.audio.whisper_alignment import align_by_whisper
from mlx_cot.errors import format_value
from mlx_cot.tokenization.words import list_plan_words

# Thresholds for a confirmed transcript. Similarity is from 0 to 1, and mismatches are on Whisper's scale.
MIN_SIMILARITY = 0.75
MAX_ASR_ERROR_LETTERS = 9  # in one differing region: about one word
PLAUSIBLE_MISMATCH = 6.0  # up to this, a word is a plausible ASR output
IMPLAUSIBLE_MISMATCH = 10.0
MIN_IMPLAUSIBLE_LETTERS = 4
MAX_SHORT_WORDS = 2  # without context, ASR often substitutes similar-sounding words
MIN_SUBSTITUTION_LETTERS = 2  # one is a misspelling
MIN_SUBSTITUTION_AGREEMENT = 0.6
MIN_TRANSCRIPTION_CONFIDENCE = 0.35  # of an ASR transcript

MAX_NON_SPEECH_SECONDS = 3.0  # of music or noise in one segment of a clip; a laugh or a cough is shorter
NO_SPEECH = "contains no speech"

# Thresholds for a mismatched transcript.
MAX_MISMATCH_SIMILARITY = 0.5
MIN_MARGIN = 0.2  # by which the ASR and CTC hypotheses are closer to each other than to the transcript
MIN_JOINT_MISMATCH = 18.0  # of both models, over all the words
MIN_SHORT_CLIP_MISMATCHES = (30.0, 12.0)  # (CTC, ASR), for a short clip on which the hypotheses disagree
MIN_LANGUAGE_PROBABILITY = 0.9
MIN_WHISPER_CONFIDENCE = 0.6
MIN_LETTERS = 8
MAX_LENGTH_RATIO = 3  # between the letter counts of the transcript and a hypothesis
MIN_LENGTH_RATIO_LETTERS = 20

ASR_BATCH_SIZE = 8


class ASRHypothesis(NamedTuple):
    """The ASR result: `language` and its `probability`, `text` and its `confidence`, and the transcript's alignment."""

    language: str
    probability: float
    text: str
    confidence: float
    alignment: Alignment
    is_speech: bool = True


class AlignmentResults(NamedTuple):
    """A transcript, its CTC `alignment`, the greedy CTC decoding (`ctc_text`), and the ASR result if ASR was run."""

    text: str
    alignment: Alignment | None = None
    ctc_text: str = ""
    aligner_language: str = "en"
    hypothesis: ASRHypothesis | None = None
    activity: VoiceActivity = VoiceActivity()

    @property
    def is_ctc_reliable(self) -> bool:
        """Whether the speech is in the CTC model's language and its alignment reaches `MIN_CONFIDENCE`."""
        is_aligner_language = self.hypothesis is None or self.hypothesis.language == self.aligner_language
        return is_aligner_language and self.alignment is not None and self.alignment.confidence >= MIN_CONFIDENCE

    def get_best_alignment(self) -> Alignment | None:
        """Return the CTC alignment, or Whisper's if it exists and the CTC alignment is unreliable."""
        return self.hypothesis.alignment if self.hypothesis and not self.is_ctc_reliable else self.alignment


class VerificationResult(NamedTuple):
    """A transcript with a `rejection_reason` gets no plan. `is_other_text` marks a definite mismatch."""

    rejection_reason: str | None = None
    is_other_text: bool = False


class AudioClip(NamedTuple):
    """A row-length recording in memory. `samples` is its audio at `SAMPLE_RATE`."""

    recording: Recording
    waveform: Waveform
    samples: np.ndarray


class WindowTranscript(NamedTuple):
    window: EncodedWindow
    language: str
    probability: float
    transcription: Transcription


class TranscriptVerifier:
    """Runs the CTC aligner, the VAD and, where needed, ASR on clips."""

    def __init__(self, options: PrepareOptions, recordings: Sequence[Recording]) -> None:
        self._options = options
        self.aligner = CTCAligner(options.aligner) if options.plan else None
        is_default = options.aligner == PrepareOptions.aligner
        self._spelling_language = "en" if is_default else options.language or "en"
        self.languages = LanguageResolver(recordings, lambda: self.recognizer, self.detect_speech)

    @cached_property
    def vad_model(self) -> CTCAligner:
        """The aligner. With `plan=False` it is loaded only when audio must be transcribed or cut."""
        return self.aligner or CTCAligner(self._options.aligner)

    def compute_emissions(self, samples: np.ndarray) -> np.ndarray:
        """Return the VAD's mask of CTC emissions for `samples` at `SAMPLE_RATE`."""
        return find_emissions(self.vad_model.compute_batch_log_probs([samples])[0], self.vad_model.blank)

    def detect_speech(self, samples: np.ndarray, log_probs: np.ndarray | None = None) -> VoiceActivity:
        """Run the VAD on a clip. `log_probs` are the aligner's, if they are already computed."""
        if not self._options.vad:
            return VoiceActivity()
        if log_probs is None:
            [log_probs] = self.vad_model.compute_batch_log_probs([samples])
        audible = is_audible(Waveform(samples, SAMPLE_RATE).compute_block_levels())
        return detect_voice_activity(find_emissions(log_probs, self.vad_model.blank), audible)

    @cached_property
    def recognizer(self) -> WhisperASR:
        """The ASR model, loaded lazily: a clean corpus in the aligner's language does not need it."""
        assert self._options.asr
        return WhisperASR(self._options.asr)

    def analyze_clips(self, clips: Sequence[AudioClip]) -> list[AlignmentResults]:
        """Return the alignment, voice activity and optional ASR result of each of `clips`."""
        aligner = self.aligner
        waveforms = [clip.samples for clip in clips]
        log_probs = aligner.compute_batch_log_probs(waveforms) if aligner else [None] * len(clips)
        analysis = [
            self._align_text(clip.recording, clip.recording.text, item)
            for clip, item in zip(clips, log_probs, strict=True)
        ]
        for index, clip in enumerate(clips):
            if aligner or clip.recording.text is None:
                analysis[index] = analysis[index]._replace(activity=self.detect_speech(clip.samples, log_probs[index]))
        uncertain_indices = [index for index, item in enumerate(analysis) if self.needs_asr(item)]
        for start in range(0, len(uncertain_indices), ASR_BATCH_SIZE):
            indices = uncertain_indices[start : start + ASR_BATCH_SIZE]
            for index, hypothesis in zip(indices, self._run_asr([clips[index] for index in indices]), strict=True):
                recording, activity = clips[index].recording, analysis[index].activity
                if recording.text is None:
                    analysis[index] = self._align_text(recording, hypothesis.text, log_probs[index])
                analysis[index] = analysis[index]._replace(hypothesis=hypothesis, activity=activity)
        return analysis

    def needs_asr(self, analysis: AlignmentResults) -> bool:
        """Return whether `analysis` lacks an ASR result that the current options require."""
        if analysis.hypothesis or not self._options.asr or not analysis.activity.has_speech:
            return False
        if not analysis.text:
            return True
        return (
            analysis.alignment is not None
            and analysis.alignment.get_rejection_reason(self._options.max_mismatch) is not None
        )

    def _align_text(self, recording: Recording, text: str | None, log_probs: np.ndarray | None) -> AlignmentResults:
        if self.aligner is None or log_probs is None or text is None:
            return AlignmentResults(text or "")
        aligner_language = _normalize_language(self._spelling_language)
        if (
            recording.language
            and _normalize_language(recording.language) != aligner_language
            and get_language_code(recording.language)
        ):
            alignment = Alignment(failure=f"the aligner does not support {recording.language!r}: pass --asr")
        else:
            alignment = align_transcript(log_probs, text, self.aligner, self._spelling_language)
        return AlignmentResults(text, alignment, decode_ctc_greedy(log_probs, self.aligner), aligner_language)

    def transcribe(self, recordings: Sequence[Recording], waveforms: Sequence[np.ndarray]) -> list[WindowTranscript]:
        """Identify the language of each of `waveforms` (at most 30 s, at `SAMPLE_RATE`) and transcribe it."""
        recognizer = self.recognizer
        windows = [recognizer.encode_short_window(samples) for samples in waveforms]
        language_probs = recognizer.detect_languages(windows)
        languages = [
            self.languages.resolve_language(recording, item, window.seconds)
            for recording, item, window in zip(recordings, language_probs, windows, strict=True)
        ]
        results = []
        for index, transcription in enumerate(recognizer.transcribe(windows, languages)):
            window, language = windows[index], languages[index]
            if not transcription.confidence:  # a repetition loop: retry with the 30 s padding used in training
                window = recognizer.encode_window(waveforms[index])
                [transcription] = recognizer.transcribe([window], [language])
            results.append(WindowTranscript(window, language, language_probs[index][language], transcription))
        return results

    def _run_asr(self, clips: Sequence[AudioClip]) -> list[ASRHypothesis]:
        waveforms = [clip.samples[:WINDOW_SAMPLES] for clip in clips]
        transcripts = self.transcribe([clip.recording for clip in clips], waveforms)
        return [self._build_hypothesis(clip, item) for clip, item in zip(clips, transcripts, strict=True)]

    def _build_hypothesis(self, clip: AudioClip, transcript: WindowTranscript) -> ASRHypothesis:
        spoken_text, confidence, _ = transcript.transcription
        if len(clip.samples) > WINDOW_SAMPLES:
            spoken_text = self.recognizer.transcribe_batch([clip.samples], [transcript.language])[0].text
            alignment = Alignment(failure="Whisper alignment is limited to 30 s: lower --max-seconds")
        else:
            text = clip.recording.text or spoken_text
            levels = Waveform(clip.samples, SAMPLE_RATE).compute_block_levels()
            tag_pattern = select_tag_pattern(text, spoken_text, transcript.language)
            alignment = align_by_whisper(
                self.recognizer, transcript.window, levels, text, transcript.language, tag_pattern
            )
        return ASRHypothesis(
            transcript.language,
            transcript.probability,
            spoken_text,
            confidence,
            alignment,
            transcript.transcription.is_speech,
        )


def verify_transcript(
    analysis: AlignmentResults, max_mismatch: float, is_transcribed: bool = False
) -> VerificationResult:
    """Classify the transcript of `analysis`.

    Args:
        analysis: The output of `TranscriptVerifier.analyze_clips` for one clip.
        max_mismatch: The largest accepted CTC mismatch of a word, as a log likelihood ratio.
        is_transcribed: Whether the transcript came from ASR.
    """
    if not analysis.activity.has_speech:
        return VerificationResult(NO_SPEECH, is_other_text=True)
    result = _verify_transcript(analysis, max_mismatch, is_transcribed)
    seconds = analysis.activity.non_speech_seconds
    if seconds > MAX_NON_SPEECH_SECONDS and not result.is_other_text:
        return VerificationResult(
            f"contains {seconds:.0f} s of music or noise: trim it, or lower --max-seconds to segment it"
        )
    return result


def _verify_transcript(analysis: AlignmentResults, max_mismatch: float, is_transcribed: bool) -> VerificationResult:
    alignment, hypothesis = analysis.alignment, analysis.hypothesis
    if is_transcribed and hypothesis and not _is_speech(analysis, hypothesis):
        return VerificationResult("contains no speech that ASR recognizes", is_other_text=True)
    if alignment is None:
        return VerificationResult()
    rejection_reason = alignment.get_rejection_reason(max_mismatch)
    if hypothesis is None or (rejection_reason is None and analysis.is_ctc_reliable):
        return VerificationResult(rejection_reason)
    comparison = _TranscriptComparison(analysis, hypothesis)
    if comparison.is_definite_mismatch():
        return VerificationResult(
            f"transcript mismatch: the ASR hypothesis is {format_value(hypothesis.text)}", is_other_text=True
        )
    if is_transcribed and hypothesis.confidence < MIN_TRANSCRIPTION_CONFIDENCE:
        return VerificationResult(f"low ASR confidence in {format_value(analysis.text)}")
    return VerificationResult(comparison.get_rejection_reason(max_mismatch))


def _is_speech(analysis: AlignmentResults, hypothesis: ASRHypothesis) -> bool:
    """Whisper hallucinates words on noise and music, where the CTC model emits almost no letters."""
    letters = sum(character.isalnum() for character in hypothesis.text)
    has_ctc_letters = analysis.alignment is None or len(analysis.ctc_text.strip()) * MAX_LENGTH_RATIO >= letters
    return hypothesis.is_speech and has_ctc_letters


class _TranscriptComparison:
    """Compares a transcript with the ASR and CTC hypotheses."""

    def __init__(self, analysis: AlignmentResults, hypothesis: ASRHypothesis) -> None:
        self._analysis = analysis
        self._hypothesis = hypothesis
        tag_pattern = select_tag_pattern(analysis.text, hypothesis.text, hypothesis.language)
        self._asr_comparison: TextComparison = compare_texts(
            analysis.text, hypothesis.text, hypothesis.language, tag_pattern
        )
        ctc_text = analysis.ctc_text.lower()  # in capitals, its words would look like acronyms
        self._ctc_comparison: TextComparison = compare_texts(analysis.text, ctc_text, hypothesis.language, tag_pattern)
        self._agreement = compare_texts(hypothesis.text, ctc_text, hypothesis.language).similarity

    def get_rejection_reason(self, max_mismatch: float) -> str | None:
        hypothesis, whisper = self._hypothesis, self._asr_comparison
        asr_summary = f"the ASR hypothesis is {format_value(hypothesis.text)} ({hypothesis.language})"
        if not self._analysis.is_ctc_reliable and hypothesis.alignment.failure:
            return hypothesis.alignment.failure
        if word := self._find_substitution(max_mismatch) or self._find_implausible_word():
            return f"the audio differs from the transcript near {format_value(word)}: {asr_summary}"
        longest = max((difference.letters for difference in whisper.differences), default=0)
        if whisper.similarity >= MIN_SIMILARITY and longest <= MAX_ASR_ERROR_LETTERS:
            return None
        is_short = 0 < len(hypothesis.alignment.words) <= MAX_SHORT_WORDS and longest <= MAX_ASR_ERROR_LETTERS
        limit = PLAUSIBLE_MISMATCH if whisper.similarity else PLAUSIBLE_MISMATCH / 2  # with no letter in common
        if is_short and self._sum_asr_mismatch() <= limit:
            return None
        return f"the transcript cannot be confirmed: {asr_summary}"

    def _sum_asr_mismatch(self) -> float:
        """Return Whisper's mismatch summed over all words, or infinity without an alignment."""
        mismatches = self._hypothesis.alignment.mismatches
        return sum(mismatches) if mismatches else math.inf

    def _find_substitution(self, max_mismatch: float) -> str | None:
        """Return a poorly aligned word for which both models decode the same other text, or None."""
        alignment = self._analysis.alignment
        if alignment is None or not self._analysis.is_ctc_reliable:
            return None
        for difference in self._asr_comparison.differences:
            indices = [index for index in difference.words if index < len(alignment.words)]
            mismatched_indices = [index for index in indices if alignment.mismatches[index] > max_mismatch]
            is_confirmed_by_ctc = any(
                _is_same_difference(difference, other) for other in self._ctc_comparison.differences
            )
            if mismatched_indices and is_confirmed_by_ctc and difference.letters >= MIN_SUBSTITUTION_LETTERS:
                return alignment.words[mismatched_indices[0]]
        return None

    def _find_implausible_word(self) -> str | None:
        """Return a word that Whisper neither decodes nor finds plausible. An ASR error differs by fewer letters."""
        alignment = self._hypothesis.alignment
        for difference in self._asr_comparison.differences:
            indices = [index for index in difference.words if index < len(alignment.words)]
            worst = max(indices, key=lambda index: alignment.mismatches[index], default=None)
            if worst is None or difference.letters < MIN_IMPLAUSIBLE_LETTERS:
                continue
            if alignment.mismatches[worst] > IMPLAUSIBLE_MISMATCH:
                return alignment.words[worst]
        return None

    def is_definite_mismatch(self) -> bool:
        hypothesis, whisper, aligner = self._hypothesis, self._asr_comparison, self._ctc_comparison
        has_both_hypotheses = hypothesis.text and aligner.hypothesis_letters
        if not has_both_hypotheses or not whisper.text_letters:
            return False
        if self._has_length_mismatch():
            return True
        similarity = max(whisper.similarity, aligner.similarity)
        if similarity >= MIN_SIMILARITY or self._sum_asr_mismatch() <= PLAUSIBLE_MISMATCH:
            return False
        models_agree = self._agreement >= similarity + MIN_MARGIN
        ctc_mismatch = self._sum_ctc_mismatch()
        if ctc_mismatch is None:  # CTC cannot align this text, so it only rules out a hallucination
            is_confident = (
                hypothesis.probability >= MIN_LANGUAGE_PROBABILITY and hypothesis.confidence >= MIN_WHISPER_CONFIDENCE
            )
            is_confident |= self._agreement >= MIN_SIMILARITY
            return (
                models_agree
                and is_confident
                and similarity < MAX_MISMATCH_SIMILARITY
                and whisper.hypothesis_letters >= MIN_LETTERS
            )
        if models_agree:
            return ctc_mismatch + self._sum_asr_mismatch() >= MIN_JOINT_MISMATCH
        is_short = len(hypothesis.text.split()) <= MAX_SHORT_WORDS and similarity < MAX_MISMATCH_SIMILARITY
        return (
            is_short
            and ctc_mismatch >= MIN_SHORT_CLIP_MISMATCHES[0]
            and self._sum_asr_mismatch() >= MIN_SHORT_CLIP_MISMATCHES[1]
        )

    def _has_length_mismatch(self) -> bool:
        """Return whether the transcript and both hypotheses differ greatly in length, which no language explains."""
        min_letters, max_letters = sorted(
            [self._asr_comparison.hypothesis_letters, self._ctc_comparison.hypothesis_letters]
        )
        text_letters = self._asr_comparison.text_letters
        if text_letters >= max(MAX_LENGTH_RATIO * max_letters, MIN_LENGTH_RATIO_LETTERS):
            return True
        may_expand = not all(word.isalpha() for word in list_plan_words(self._analysis.text))
        return min_letters >= max(MAX_LENGTH_RATIO * text_letters, MIN_LENGTH_RATIO_LETTERS) and not may_expand

    def _sum_ctc_mismatch(self) -> float | None:
        alignment = self._analysis.alignment
        if alignment is None or self._hypothesis.language != self._analysis.aligner_language:
            return None
        if alignment.failure:
            return math.inf if alignment.failure == TOO_SHORT else None
        return sum(alignment.mismatches)


def _is_same_difference(first: WordDifference, second: WordDifference) -> bool:
    overlap = max(first.words.start, second.words.start) < min(first.words.stop, second.words.stop)
    return overlap and SequenceMatcher(None, first.hypothesis, second.hypothesis).ratio() >= MIN_SUBSTITUTION_AGREEMENT


def _normalize_language(language: str) -> str:
    """Return Whisper's code for `language`, or `language` if it has none. "en" skips a slow import."""
    return language if language == "en" else get_language_code(language) or language
