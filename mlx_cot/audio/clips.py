"""Clip extraction: decode each file, segment long recordings, and cache the clips' features in batches."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import msgspec

from mlx_cot.audio.audio_file import AudioSegment, DecodedFile, decode_files
from mlx_cot.audio.features import ClipFeatures, FeatureExtractor
from mlx_cot.audio.manifests import Recording, Segment
from mlx_cot.audio.manifests.schema import ALTERNATE_TEXT_KEYS, END_KEYS, START_KEYS, TEXT_KEYS
from mlx_cot.audio.options import PrepareOptions
from mlx_cot.audio.review import EXCLUDED_REASON
from mlx_cot.audio.segmentation import LongFormSegmenter, TimedSentence
from mlx_cot.audio.verification import NO_SPEECH
from mlx_cot.audio.waveform import Waveform
from mlx_cot.batching.iterator import prefetch_items
from mlx_cot.corpus.schema import MAX_TEXT_CHARACTERS
from mlx_cot.errors import DataError, format_value
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.storage.cache import fingerprint_file
from mlx_cot.storage.results import ResultCache

BATCH_SECONDS = 40  # also the maximum work lost on interruption
BATCH_CLIPS = 16
_PREFETCH_FILE_COUNT = 4
_MAX_OVERLAP_SECONDS = 0.15  # the silent margin of a sentence
RECORDING_LEVEL_KEYS = (*START_KEYS, *END_KEYS, "duration", *TEXT_KEYS, *ALTERNATE_TEXT_KEYS, "reasoning")


class _SegmentRecord(msgspec.Struct):
    """The cached result for a recording or one `sentence`: its features' `key`, or an error's `reason` and `kind`."""

    sentence: TimedSentence | None
    key: str | None = None
    reason: str = ""
    kind: str = ""


class Clip(NamedTuple):
    """A recording, or one sentence of it, whose `ClipFeatures` are in the result cache under `key`.

    `recording.text` is None for an ASR transcript, which the features hold. The last three fields are set on
    verification; a clip with a `rejection_reason` gets a row but no plan.
    """

    recording: Recording
    key: str
    is_cached: bool  # by an earlier run
    is_sentence: bool
    audio_digest: str = ""
    seconds: float = 0.0
    rejection_reason: str | None = None


type Outcome = tuple[int, list[Clip | DataError]]  # a recording's index, and the result for each of its segments


class ClipExtractor:
    """Converts recordings to clips, extracting only the features that are not cached."""

    def __init__(
        self,
        options: PrepareOptions,
        extractor: FeatureExtractor,
        cache: ResultCache,
        tell: Callable[[str], object],
        get_pinned_sentences: Callable[[int], Sequence[TimedSentence]],
    ) -> None:
        """`get_pinned_sentences` maps a recording's index to its reviewed sentences, which take precedence."""
        self._get_pinned_sentences = get_pinned_sentences
        self._options = options
        self._extractor = extractor
        self._cache = cache
        self._log = tell
        self._segmenter = LongFormSegmenter(options, extractor.verifier, cache)
        self._fingerprint_source = functools.cache(_fingerprint_source)
        self._batch: dict[str, tuple[Recording, Waveform]] = {}
        self._new_keys: set[str] = set()

    def extract_clips(self, recordings: Mapping[int, Recording]) -> Iterator[Outcome]:
        """Yield each recording's outcome, in no fixed order. An unchanged, cached file is not decoded."""
        by_file = defaultdict(list)
        for index, recording in recordings.items():
            records = self._load_cached_records(recording, self._get_pinned_sentences(index))
            if records is None:
                by_file[recording.audio, recording.cell].append(index)
            else:
                yield index, self._build_clips(recording, records)

        pending: dict[int, list[_SegmentRecord]] = {}  # awaiting the current batch
        decoded = decode_files([recordings[indices[0]] for indices in by_file.values()])
        with closing(prefetch_items(([file] for file in decoded), _PREFETCH_FILE_COUNT)) as files:
            for indices, file in zip(by_file.values(), files, strict=True):
                with file:
                    for index in indices:
                        try:
                            records = self._segment_recording(
                                recordings[index], file, self._get_pinned_sentences(index)
                            )
                        except DataError as error:
                            yield index, [recordings[index].create_error(error.reason, error.kind)]
                            continue
                        pending[index] = records
                        if not self._batch:
                            yield from self._flush_pending(pending, recordings)
        self._extract_batch()
        yield from self._flush_pending(pending, recordings)

    def _flush_pending(
        self, pending: dict[int, list[_SegmentRecord]], recordings: Mapping[int, Recording]
    ) -> Iterator[Outcome]:
        for index, records in pending.items():
            self._cache.put(self._compute_records_key(recordings[index], self._get_pinned_sentences(index)), records)
            yield index, self._build_clips(recordings[index], records)
        pending.clear()

    def _compute_records_key(self, recording: Recording, pinned: Sequence[TimedSentence]) -> str:
        location = [self._fingerprint_source(recording.audio), recording.cell, recording.segment, recording.channels]
        metadata = [recording.text, recording.turns, recording.language, recording.duration]
        options = [self._options.max_seconds, self._options.trim]
        return compute_digest("pieces", self._extractor.fingerprint, location, metadata, options, pinned)

    def _load_cached_records(
        self, recording: Recording, pinned: Sequence[TimedSentence]
    ) -> list[_SegmentRecord] | None:
        key = self._compute_records_key(recording, pinned)
        if key not in self._cache:
            return None
        records = self._cache.get(key, list[_SegmentRecord])
        return records if all(self._is_cached(record.key) for record in records if record.key) else None

    def _is_cached(self, key: str) -> bool:
        if key not in self._cache:
            return False
        return not self._extractor.verifier.needs_asr(self._cache.get(key, ClipFeatures).analysis)

    def _segment_recording(
        self, recording: Recording, file: DecodedFile, pinned: Sequence[TimedSentence]
    ) -> list[_SegmentRecord]:
        audio_segment = file.get_segment(recording)
        if recording.text is None and not self._options.asr and not pinned:
            raise DataError("has no transcript: pass an --asr model to transcribe it", kind="unmatched")
        if not pinned and not self._segmenter.is_too_long(recording, audio_segment):
            return [_SegmentRecord(None, self._queue_clip(recording, audio_segment.read_audible_waveform()))]

        def log_progress(line: str) -> None:
            self._log(str(recording.create_error(line, "progress")))

        failures = []
        try:
            sentences = self._segmenter.segment_recording(recording, audio_segment, log_progress)
        except DataError as error:
            if not pinned:
                raise
            sentences, failures = [], [_SegmentRecord(None, reason=error.reason, kind=error.kind)]
        merged = _merge_sentences(sentences, pinned)
        return [self._queue_sentence(recording, audio_segment, sentence, pinned) for sentence in merged] + failures

    def _queue_sentence(
        self,
        recording: Recording,
        audio_segment: AudioSegment,
        sentence: TimedSentence,
        pinned: Sequence[TimedSentence],
    ) -> _SegmentRecord:
        is_pinned = sentence in pinned
        try:
            if is_pinned and not sentence.text:
                raise DataError(EXCLUDED_REASON, kind="dropped")
            if not sentence.text:
                raise DataError(f"{NO_SPEECH} until {sentence.end:.1f} s", kind="no speech")
            if not is_pinned and any(_compute_overlap(sentence, other) > _MAX_OVERLAP_SECONDS for other in pinned):
                raise DataError(f"{format_value(sentence.text)} overlaps a sentence of the review file", kind="overlap")
            if not sentence.is_spoken:
                raise DataError(f"no audio matches {format_value(sentence.text)}", kind="other text")
            if sentence.end - sentence.start > self._options.max_seconds and not is_pinned:
                raise DataError("exceeds --max-seconds and has no word boundary to split at", kind="too long")
            waveform = audio_segment.read_audible_waveform(max(0, sentence.start), sentence.end)
            return _SegmentRecord(sentence, self._queue_clip(recording._replace(text=sentence.text), waveform))
        except DataError as error:
            return _SegmentRecord(sentence, reason=error.reason, kind=error.kind)

    def _queue_clip(self, recording: Recording, waveform: Waveform) -> str:
        """Add a clip to the batch unless its features are cached, and return their cache key."""
        if len(recording.text or "") > MAX_TEXT_CHARACTERS:
            raise DataError(f"has a transcript of over {MAX_TEXT_CHARACTERS:,} characters", kind="unmatched")
        if self._options.trim:
            waveform = waveform.trim_silence()
        key = compute_digest(
            self._extractor.fingerprint, recording.text, recording.language, waveform.samples, waveform.rate
        )
        if not self._is_cached(key):
            self._batch[key] = recording, waveform
        seconds = sum(waveform.seconds for _, waveform in self._batch.values())
        if len(self._batch) >= BATCH_CLIPS or seconds >= BATCH_SECONDS:
            self._extract_batch()
        return key

    def _extract_batch(self) -> None:
        batch, self._batch = self._batch, {}
        if batch:
            for key, features in zip(batch, self._extractor.extract_features(list(batch.values())), strict=True):
                self._cache.put(key, features)
            self._new_keys.update(batch)

    def _build_clips(self, parent: Recording, records: list[_SegmentRecord]) -> list[Clip | DataError]:
        results: list[Clip | DataError] = []
        for number, record in enumerate(records, 1):
            recording = _build_sentence_recording(parent, record.sentence, number) if record.sentence else parent
            if record.key is None:
                results.append(recording.create_error(record.reason, record.kind))
            else:
                results.append(
                    Clip(recording, record.key, record.key not in self._new_keys, record.sentence is not None)
                )
        return results


def _merge_sentences(sentences: Sequence[TimedSentence], pinned: Sequence[TimedSentence]) -> list[TimedSentence]:
    """Replace the sentences that lie within a `pinned` one, and sort by time."""
    remaining = [
        sentence
        for sentence in sentences
        if not any(
            other.start - _MAX_OVERLAP_SECONDS <= sentence.start and sentence.end <= other.end + _MAX_OVERLAP_SECONDS
            for other in pinned
            if sentence.is_spoken
        )
    ]
    return sorted([*remaining, *pinned], key=lambda sentence: sentence.start)


def _compute_overlap(first: TimedSentence, second: TimedSentence) -> float:
    return min(first.end, second.end) - max(first.start, second.start)


def _build_sentence_recording(parent: Recording, sentence: TimedSentence, number: int) -> Recording:
    """Return `sentence` as a recording with its own times. Its `text` stays None if `parent` has no transcript."""
    offset = parent.segment.start if parent.segment else 0
    segment = Segment(round(offset + sentence.start, 3), round(offset + sentence.end, 3))
    fields = {key: value for key, value in parent.fields.items() if key not in RECORDING_LEVEL_KEYS}
    return parent._replace(
        id=f"{parent.id}#{number}",
        text=parent.text and sentence.text,
        fields=fields | segment._asdict(),
        segment=segment,
        duration=None,
    )


def _fingerprint_source(path: Path) -> str | None:
    try:
        return fingerprint_file(path)
    except OSError:  # decoding reports the error, which is not cached
        return None
