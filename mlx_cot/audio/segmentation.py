"""Long-form segmentation: energy VAD, windowed ASR, transfer of word times to the transcript, and cuts at pauses.

The ASR model processes a few windows at a time, so memory does not grow with the recording.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import islice, pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from mlx_cot.audio.asr import SAMPLE_RATE, WINDOW_SECONDS
from mlx_cot.audio.audio_file import AudioSegment, check_audible
from mlx_cot.audio.manifests import Recording
from mlx_cot.audio.options import PrepareOptions
from mlx_cot.audio.similarity import romanize_text
from mlx_cot.audio.vad import find_non_speech
from mlx_cot.audio.verification import ASR_BATCH_SIZE, NO_SPEECH, TranscriptVerifier
from mlx_cot.audio.waveform import BLOCK_SECONDS, Waveform, find_runs, is_audible
from mlx_cot.audio.whisper_alignment import align_by_whisper
from mlx_cot.errors import DataError
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.storage.results import ResultCache
from mlx_cot.tokenization.sentences import classify_punctuation, find_split_offset
from mlx_cot.tokenization.words import WordSpan, find_words, normalize_unicode

Span = tuple[float, float]  # a start and an end, in seconds

MIN_PAUSE_SECONDS = 0.1
MAX_WINDOW_SECONDS = (10, 20)  # a window ends at its longest pause in this range,
LONG_PAUSE_SECONDS = 2.0  # or at one this long: Whisper hallucinates words for silence
_MARGIN_SECONDS = 0.2
_NOISE_WINDOW_BLOCKS = 3000  # the noise floor and speech level are estimated per minute
_SILENT_DB = 35  # a minute that is this much quieter than the loudest holds no speech

MIN_MATCHED_FRACTION = 0.3  # of the transcript's words; below this, the transcript is rejected
FORCED_CUT_PAUSE_SECONDS = 1.0  # ends a segment even within a sentence
_UNPUNCTUATED_PAUSE_SECONDS = 0.5  # before a capitalized word, it ends an unpunctuated sentence
_PAUSE_SEARCH_SECONDS = 0.3  # the search distance from a word boundary
_SENTENCE_MARGIN_SECONDS = 0.15
_MIN_UNSPOKEN_WORDS = 3
_MIN_LETTER_SECONDS = 0.02  # a lower bound for human speech

SEGMENTATION_VERSION = 2  # increment when a window's ASR result changes, to invalidate the cache
_VAD_CHUNK_FRAMES = 500
_VAD_CONTEXT_FRAMES = 50  # on each side of a chunk
_MIN_REPORTED_SECONDS = 1.0  # of audible non-speech; a breath or a click in a pause is not reported
_MASKED_LEVEL_DB = -160.0


class TimedSentence(NamedTuple):
    """A sentence with times in seconds. If not `is_spoken`, it is text without audio or audio without text."""

    text: str
    start: float
    end: float
    is_spoken: bool = True


class _Boundary(NamedTuple):
    """A candidate cut between two words: the previous segment's `end`, the next one's `start`, and its `score`."""

    end: float
    start: float
    is_cut: bool
    score: float


class _WindowWords(msgspec.Struct):
    """One window's text, and its words with their times from the window's start."""

    text: str
    words: tuple[str, ...]
    spans: tuple[Span, ...]


class LongFormSegmenter:
    """Splits a long or multi-speaker recording into sentences, caching the VAD and ASR results."""

    def __init__(self, options: PrepareOptions, verifier: TranscriptVerifier, cache: ResultCache) -> None:
        self._options = options
        self._verifier = verifier
        self._cache = cache

    def is_too_long(self, recording: Recording, audio_segment: AudioSegment) -> bool:
        """Return whether `recording` needs segmentation: it has several speakers, or exceeds the duration limit.

        Without a transcript, the limit is at most one ASR window.
        """
        max_seconds = self._options.max_seconds if recording.text else self._max_segment_seconds
        return bool(recording.turns) or audio_segment.seconds > max_seconds

    @property
    def _max_segment_seconds(self) -> float:
        return min(self._options.max_seconds, WINDOW_SECONDS)

    def segment_recording(
        self, recording: Recording, audio_segment: AudioSegment, tell: Callable[[str], object]
    ) -> list[TimedSentence]:
        """Return the sentences of `recording`, timed from the start of `audio_segment`."""
        if recording.turns and not self._options.asr:
            raise DataError("has several speakers: pass an --asr model to split it by speaker", kind="unmatched")
        if not self._options.asr:
            reason = f"duration is {audio_segment.seconds:.1f} s: pass --asr to segment it, or raise --max-seconds"
            raise DataError(reason, kind="too long")
        levels = audio_segment.compute_block_levels()
        check_audible(levels)
        non_speech = self._mask_non_speech(audio_segment, levels) if self._options.vad else []
        if levels.max() == _MASKED_LEVEL_DB:
            raise DataError(NO_SPEECH, kind="no speech")
        energy_vad = EnergyVAD(levels)
        texts: list[str] = []
        words: list[str] = []
        spans: list[Span] = []
        for (start, end), hypothesis in self._transcribe_windows(recording, audio_segment, energy_vad, tell):
            if not hypothesis.words and recording.text is None:
                non_speech.append(TimedSentence("", start, end, is_spoken=False))
            texts.append(hypothesis.text)
            words += hypothesis.words
            spans += [(start + first, start + last) for first, last in hypothesis.spans]
        if not words:
            raise DataError("contains no speech that ASR recognizes", kind="silent")
        text = normalize_unicode(recording.text or " ".join(texts))
        word_spans = transfer_word_times(text, words, spans, energy_vad)
        if word_spans is None:
            reason = "segmentation failed: too few transcript words match the ASR hypothesis"
            raise DataError(reason, kind="other text")
        sentences = segment_sentences(text, word_spans, energy_vad, self._max_segment_seconds, recording.turns)
        return sorted([*sentences, *non_speech], key=lambda sentence: sentence.start)

    def _mask_non_speech(self, audio_segment: AudioSegment, levels: np.ndarray) -> list[TimedSentence]:
        """Set `levels` to silence where the VAD finds music or noise, and return the segments to report."""
        energy_vad = EnergyVAD(levels)
        chunks = [self._compute_emissions(audio_segment, start) for start in range(0, len(levels), _VAD_CHUNK_FRAMES)]
        skipped = []
        for start, stop in find_non_speech(np.concatenate(chunks), energy_vad.audible):
            levels[start:stop] = _MASKED_LEVEL_DB
            span = start * BLOCK_SECONDS, stop * BLOCK_SECONDS
            if energy_vad.count_audible_seconds(*span) >= _MIN_REPORTED_SECONDS:
                skipped.append(TimedSentence("", *span, is_spoken=False))
        return skipped

    def _compute_emissions(self, audio_segment: AudioSegment, start_frame: int) -> np.ndarray:
        """Return the emission mask of the `_VAD_CHUNK_FRAMES` frames from `start_frame`, padded with false."""
        first_frame = max(0, start_frame - _VAD_CONTEXT_FRAMES)
        stop_frame = start_frame + _VAD_CHUNK_FRAMES + _VAD_CONTEXT_FRAMES
        samples = audio_segment.read_waveform(first_frame * BLOCK_SECONDS, stop_frame * BLOCK_SECONDS).resample(
            SAMPLE_RATE
        )
        key = compute_digest("emissions", SEGMENTATION_VERSION, self._verifier.vad_model.fingerprint, samples)
        if key not in self._cache:
            self._cache.put(key, self._verifier.compute_emissions(samples).tobytes())
        emissions = np.frombuffer(self._cache.get(key, bytes), bool)[start_frame - first_frame :][:_VAD_CHUNK_FRAMES]
        return np.pad(emissions, (0, _VAD_CHUNK_FRAMES - len(emissions)))

    def _transcribe_windows(
        self, recording: Recording, audio_segment: AudioSegment, energy_vad: EnergyVAD, tell: Callable[[str], object]
    ) -> Iterator[tuple[Span, _WindowWords]]:
        windows = energy_vad.iterate_windows()
        while batch := list(islice(windows, ASR_BATCH_SIZE)):
            waveforms = [
                Waveform(audio_segment.read_waveform(*window).resample(SAMPLE_RATE), SAMPLE_RATE) for window in batch
            ]
            keys = [
                compute_digest("window", SEGMENTATION_VERSION, self._options.asr, recording.language, waveform.samples)
                for waveform in waveforms
            ]
            new = {key: waveform for key, waveform in zip(keys, waveforms, strict=True) if key not in self._cache}
            if new:
                for key, hypothesis in zip(new, self._transcribe_and_align(recording, list(new.values())), strict=True):
                    self._cache.put(key, hypothesis)
                tell(f"transcribed {batch[-1][1]:.0f} of {audio_segment.seconds:.0f} s")
            for window, key in zip(batch, keys, strict=True):
                yield window, self._cache.get(key, _WindowWords)

    def _transcribe_and_align(self, recording: Recording, waveforms: list[Waveform]) -> Iterator[_WindowWords]:
        results = self._verifier.transcribe([recording] * len(waveforms), [waveform.samples for waveform in waveforms])
        for waveform, result in zip(waveforms, results, strict=True):
            text = result.transcription.text if result.transcription.is_speech else ""
            alignment = align_by_whisper(
                self._verifier.recognizer, result.window, waveform.compute_block_levels(), text, result.language
            )
            yield _WindowWords(text if alignment.words else "", alignment.words, alignment.spans)


class EnergyVAD:
    """Finds pauses from block `levels` in dB. Leading and trailing silence of any length counts as a pause."""

    def __init__(self, levels: np.ndarray) -> None:
        self._levels = levels
        self.seconds = len(levels) * BLOCK_SECONDS
        minutes = np.array_split(levels, max(1, len(levels) // _NOISE_WINDOW_BLOCKS))
        floor = np.quantile(levels, 0.999) - _SILENT_DB
        audible = np.concatenate([is_audible(chunk) & (np.quantile(chunk, 0.999) > floor) for chunk in minutes])
        self.audible = audible
        shortest = round(MIN_PAUSE_SECONDS / BLOCK_SECONDS)
        silent_runs = find_runs(~np.pad(audible, shortest))
        blocks = np.array([run for run in silent_runs if run[1] - run[0] >= shortest]) - shortest
        self._starts, self._ends = np.clip(blocks * BLOCK_SECONDS, 0, self.seconds).T

    def find_longest_pause(self, start: float, end: float) -> Span | None:
        """Return the longest pause that overlaps `start` to `end` seconds, or None."""
        first, last = np.searchsorted(self._ends, start), np.searchsorted(self._starts, end, "right")
        if first >= last:
            return None
        index = first + np.argmax(self._ends[first:last] - self._starts[first:last])
        return float(self._starts[index]), float(self._ends[index])

    def count_audible_seconds(self, start: float, end: float) -> float:
        return int(self.audible[round(start / BLOCK_SECONDS) : round(end / BLOCK_SECONDS)].sum()) * BLOCK_SECONDS

    def iterate_windows(self) -> Iterator[Span]:
        """Yield non-overlapping ASR windows that cover all speech."""
        is_long = self._ends - self._starts >= LONG_PAUSE_SECONDS
        is_long[[0, -1]] = True
        for start, end in zip(self._ends[is_long][:-1].tolist(), self._starts[is_long][1:].tolist(), strict=True):
            start = max(0, start - _MARGIN_SECONDS)
            while end - start > MAX_WINDOW_SECONDS[1]:
                stop, next_start = self._find_window_boundary(
                    start + MAX_WINDOW_SECONDS[0], min(start + MAX_WINDOW_SECONDS[1], end - 1)
                )
                yield start, stop
                start = next_start
            yield start, min(end + _MARGIN_SECONDS, self.seconds)

    def _find_window_boundary(self, earliest: float, latest: float) -> Span:
        """Return one window's end and the next one's start: at the longest pause, else at the lowest level."""
        if pause := self.find_longest_pause(earliest, latest):
            margin = min(_MARGIN_SECONDS, (pause[1] - pause[0]) / 2)
            return pause[0] + margin, pause[1] - margin
        first, last = round(earliest / BLOCK_SECONDS), round(latest / BLOCK_SECONDS)
        quietest = (first + int(self._levels[first:last].argmin())) * BLOCK_SECONDS
        return quietest, quietest


def transfer_word_times(
    text: str, hypothesis: Sequence[str], hypothesis_spans: Sequence[Span], energy_vad: EnergyVAD
) -> list[Span] | None:
    """Return a span for each word of `text` from the ASR `hypothesis`, or None if too few words match."""
    keys = [romanize_text(word.text) for word in find_words(text)]
    matcher = SequenceMatcher(None, keys, [romanize_text(word) for word in hypothesis], autojunk=False)
    if not keys or sum(block.size for block in matcher.get_matching_blocks()) < MIN_MATCHED_FRACTION * len(keys):
        return None
    spans: list[Span] = []
    for kind, first, last, hypothesis_first, hypothesis_last in matcher.get_opcodes():
        if kind == "equal":
            spans += hypothesis_spans[hypothesis_first:hypothesis_last]
        elif kind == "replace":
            spans += _distribute_span(
                keys[first:last],
                hypothesis_spans[hypothesis_first][0],
                hypothesis_spans[hypothesis_last - 1][1],
                energy_vad,
            )
        elif kind == "delete":  # an ASR deletion, or unspoken text
            start = hypothesis_spans[hypothesis_first - 1][1] if hypothesis_first else 0.0
            end = hypothesis_spans[hypothesis_first][0] if hypothesis_first < len(hypothesis) else energy_vad.seconds
            spans += _distribute_span(keys[first:last], start, end, energy_vad)
    return spans


def segment_sentences(
    text: str, spans: Sequence[Span], energy_vad: EnergyVAD, max_seconds: float, turns: Sequence[tuple[int, int]] = ()
) -> Iterator[TimedSentence]:
    """Split `text`, whose words have `spans`, into sentences; those over `max_seconds` are split at pauses.

    With `turns`, the character ranges of one speaker, only sentences within those ranges are returned.
    """
    words = find_words(text)
    if not words:
        return
    unspoken = _mark_unspoken_words(spans)
    boundaries = [_Boundary(0, _find_start_time(spans[0], 0, energy_vad), True, 0)]
    for index in range(1, len(words)):
        boundary = _score_boundary(text, words[index - 1 : index + 1], spans[index - 1 : index + 1], energy_vad)
        if unspoken[index - 1] or unspoken[index]:
            boundary = boundary._replace(is_cut=unspoken[index - 1] != unspoken[index])
        boundaries.append(boundary)
    boundaries.append(_Boundary(_find_end_time(spans[-1], energy_vad.seconds, energy_vad), energy_vad.seconds, True, 0))

    offsets = [0, *(find_split_offset(text, *pair) for pair in pairwise(words)), len(text)]
    for turn in turns or [(0, len(text))]:
        first_word, stop_word = (bisect_left(words, offset, key=lambda word: word.start) for offset in turn)
        offsets[first_word], offsets[stop_word] = turn
        cuts = {first_word, stop_word, *(index for index in range(first_word, stop_word) if boundaries[index].is_cut)}
        for whole in pairwise(sorted(cuts)):
            for first, last in _split_to_max_duration(*whole, boundaries, max_seconds):
                sentence_text = text[offsets[first] : offsets[last]].strip()
                yield TimedSentence(sentence_text, boundaries[first].start, boundaries[last].end, not unspoken[first])


def _distribute_span(keys: list[str], start: float, end: float, energy_vad: EnergyVAD) -> list[Span]:
    """Divide a span among words by letter count. Several words with too little audio get empty spans."""
    letters = np.cumsum([0, *(max(1, len(key)) for key in keys)])
    if (
        len(keys) >= _MIN_UNSPOKEN_WORDS
        and energy_vad.count_audible_seconds(start, end) < _MIN_LETTER_SECONDS * letters[-1]
    ):
        return [((start + end) / 2,) * 2] * len(keys)
    return list(pairwise((start + (end - start) * letters / letters[-1]).tolist()))


def _mark_unspoken_words(spans: Sequence[Span]) -> list[bool]:
    """Return a mask of the words in runs of at least `_MIN_UNSPOKEN_WORDS` empty spans."""
    marks = "".join("x" if end <= start else " " for start, end in spans)
    runs = re.sub(f"x{{{_MIN_UNSPOKEN_WORDS},}}", lambda run: "u" * len(run[0]), marks)
    return [mark == "u" for mark in runs]


def _score_boundary(text: str, words: Sequence[WordSpan], spans: Sequence[Span], energy_vad: EnergyVAD) -> _Boundary:
    (before, after), (first, second) = words, spans
    punctuation = classify_punctuation(text, before, after)
    end = _find_end_time(first, sum(second) / 2, energy_vad)
    start = _find_start_time(second, sum(first) / 2, energy_vad)
    if end > start:
        end = start = (end + start) / 2
    pause = energy_vad.find_longest_pause(sum(first) / 2, sum(second) / 2)
    length = pause[1] - pause[0] if pause else 0
    is_abbreviation = punctuation.is_abbreviation and length < _PAUSE_SEARCH_SECONDS
    ends_sentence = punctuation.ends_sentence and not is_abbreviation
    ends_sentence |= (
        length >= _UNPUNCTUATED_PAUSE_SECONDS and after.text.istitle() and after.text.partition("'")[0] != "I"
    )
    is_cut = (ends_sentence and length > 0) or max(length, second[0] - first[1]) >= FORCED_CUT_PAUSE_SECONDS
    return _Boundary(end, start, is_cut, length + 0.3 * (ends_sentence or punctuation.ends_clause))


def _find_end_time(word: Span, latest: float, energy_vad: EnergyVAD) -> float:
    pause = energy_vad.find_longest_pause(sum(word) / 2, min(word[1] + _PAUSE_SEARCH_SECONDS, latest))
    return min(pause[0] + _SENTENCE_MARGIN_SECONDS, pause[1]) if pause else word[1]


def _find_start_time(word: Span, earliest: float, energy_vad: EnergyVAD) -> float:
    pause = energy_vad.find_longest_pause(max(word[0] - _PAUSE_SEARCH_SECONDS, earliest), sum(word) / 2)
    return max(pause[1] - _SENTENCE_MARGIN_SECONDS, pause[0]) if pause else word[0]


def _split_to_max_duration(
    first: int, last: int, boundaries: list[_Boundary], max_seconds: float
) -> Iterator[tuple[int, int]]:
    pending = [(first, last)]
    while pending:
        first, last = pending.pop()
        if last - first == 1 or boundaries[last].end - boundaries[first].start <= max_seconds:
            yield first, last
            continue
        inside = np.arange(first + 1, last)
        off_center = np.abs(inside - (first + last) / 2) / (last - first)
        cut = int(inside[np.argmax([boundaries[index].score for index in inside] - 0.2 * off_center)])
        pending += [(cut, last), (first, cut)]
