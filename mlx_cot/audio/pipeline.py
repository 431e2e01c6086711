"""The `prepare` pipeline: discover recordings, extract and verify clips, fit per-speaker bins, write rows."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mlx_cot.audio.asr import get_language_code
from mlx_cot.audio.bins import BinsFile
from mlx_cot.audio.clips import Clip, ClipExtractor
from mlx_cot.audio.features import ClipFeatures, FeatureExtractor
from mlx_cot.audio.manifests import Recording, find_recordings
from mlx_cot.audio.options import PrepareOptions
from mlx_cot.audio.review import EXCLUDED_REASON, Action, ReviewSession
from mlx_cot.audio.speaker_model import SpeakerModel
from mlx_cot.audio.verification import NO_SPEECH, verify_transcript
from mlx_cot.audio.workspace import Workspace
from mlx_cot.audio.writing import RowWriter, fit_new_speakers, group_by_speaker, identify_speakers
from mlx_cot.errors import DataError, escape_control_characters, format_value, import_extra
from mlx_cot.options import document_options
from mlx_cot.runtime.memory import bounded_cache, get_peak_bytes
from mlx_cot.runtime.progress import track_progress
from mlx_cot.storage.results import ResultCache

LogFunction = Callable[[str], object]
MAX_LOGGED_SPEAKERS = 30


@dataclass
class Summary:
    """Statistics of a run. `reused` clips came from the cache; `rejected` ones have a row but no plan."""

    rows_path: Path
    bins_path: Path
    work_path: Path
    review_path: Path
    rows: int = 0
    seconds: float = 0.0
    speakers: int = 0
    speaker_names: list[str] = field(default_factory=list)
    mixed_speakers: dict[str, list[list[str]]] = field(default_factory=dict)  # by name, each voice's row ids
    reused: int = 0
    transcribed: int = 0  # rows with an ASR transcript
    reviewed: int = 0  # rows that the user kept or corrected in the review file
    pending_review: int = 0  # recordings in `left_out` that wait for a decision in the review file
    sentences: int = 0  # rows segmented from long recordings
    languages: Counter[str] = field(default_factory=Counter)  # of the rows that ASR processed
    peak_bytes: int = 0  # MLX's, with its buffer cache
    left_out: list[DataError] = field(default_factory=list)
    rejected: list[DataError] = field(default_factory=list)


@document_options(PrepareOptions)
def prepare(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    tell: LogFunction = lambda line: None,
    **keywords: Any,
) -> Summary:
    """Write a corpus to `out`, and its bin edges to the .bins.json file next to it.

    Args:
        source: A directory of recordings, one audio or video file, or a manifest.
        out: The output path, ending in .jsonl.
        tell: Receives log lines: the speakers, each skipped file, each rejected plan, and progress every 10%.
        **keywords: Fields of `PrepareOptions`.
    """
    options = PrepareOptions.from_keywords(keywords)
    source = Path(source).expanduser()
    out = Path(out).expanduser()
    if source.exists() and out.exists() and source.samefile(out):
        raise ValueError(f"{out} is the source: choose another --out")
    with bounded_cache():
        return _PreparePipeline(source, out, options, tell).run()


class _PreparePipeline:
    def __init__(self, source: Path, out: Path, options: PrepareOptions, tell: LogFunction) -> None:
        self.source = source
        self.options = options
        self.tell = tell
        self.codec, _ = options.resolve_codec()
        self.workspace = Workspace(out, options.overwrite)
        self.bins = BinsFile.create(self.codec.name, options.bins)
        self.summary = Summary(
            self.workspace.rows, self.workspace.bins, self.workspace.cache_path, self.workspace.review
        )

    def run(self) -> Summary:
        for module in ("av", "soxr", "parselmouth"):
            import_extra(module, "audio")
        self._check_language()
        recordings = self._find_recordings()
        extractor = FeatureExtractor(self.options, recordings)
        self.tell(escape_control_characters(_format_discovery_summary(recordings)))
        with self.workspace.open_cache() as cache:
            review = ReviewSession(self.workspace.review, recordings, cache)
            clips = self._extract_clips(recordings, extractor, cache, review)
            self.summary.pending_review = review.write_file()
            if not clips:
                hint = f": see {self.workspace.review}" if self.summary.pending_review else ""
                raise DataError(f"has no usable recording, so no corpus was written{hint}", file=str(self.source))
            self._write_outputs(clips, RowWriter(cache, self.codec, extractor.codec_weights))
            if extractor.speaker_model:
                self._find_mixed_speakers(clips, extractor.speaker_model, cache)
        return self._complete_summary(clips)

    def _check_language(self) -> None:
        language = self.options.language
        if language and self.options.aligner == PrepareOptions.aligner and not get_language_code(language):
            raise ValueError(
                f"unsupported language {language!r}: pass a Whisper code such as es, or a custom --aligner"
            )

    def _find_recordings(self) -> list[Recording]:
        recordings = []
        for result in find_recordings(self.source, self.options.speaker, self.options.columns):
            if isinstance(result, DataError):
                self._skip_recording(result)
            else:
                recordings.append(result._replace(language=result.language or self.options.language))
        if not recordings:
            raise DataError("has no recording", file=str(self.source))
        known_ids = {name: speaker.id for name, speaker in self.bins.speakers.items()}
        return identify_speakers(recordings, known_ids)

    def _extract_clips(
        self, recordings: Sequence[Recording], extractor: FeatureExtractor, cache: ResultCache, review: ReviewSession
    ) -> list[Clip]:
        """Return the verified clips in source order."""
        clips: list[list[Clip]] = [[] for _ in recordings]
        selected = self._apply_decisions(recordings, review)
        total = len(selected)
        clip_extractor = ClipExtractor(self.options, extractor, cache, self.tell, review.get_pinned_sentences)
        with track_progress("preparing", total, "file") as advance:
            for done_count, (index, results) in enumerate(clip_extractor.extract_clips(selected), 1):
                for extracted in results:
                    if isinstance(extracted, DataError):
                        self._skip_recording(extracted)
                    elif clip := self._verify_clip(extracted, cache, review, index):
                        clips[index].append(clip)
                        self.summary.sentences += extracted.is_sentence
                advance(1)
                is_progress_step = done_count * 10 // total > (done_count - 1) * 10 // total
                if is_progress_step:
                    self.tell(f"{done_count} of {total} recordings done")
        return [clip for recording_clips in clips for clip in recording_clips]

    def _apply_decisions(self, recordings: Sequence[Recording], review: ReviewSession) -> dict[int, Recording]:
        """Return the recordings that the review file does not exclude, by index, with their corrected transcripts."""
        selected = {}
        for index, recording in enumerate(recordings):
            decision = review.get_decision(index)
            if decision and decision.is_excluded:
                self._skip_recording(recording.create_error(EXCLUDED_REASON, "dropped"))
            else:
                selected[index] = recording._replace(text=decision.text) if decision else recording
        return selected

    def _verify_clip(self, extracted: Clip, cache: ResultCache, review: ReviewSession, index: int) -> Clip | None:
        """Return None for a clip that gets no row. `index` is that of the recording that it belongs to."""
        recording = extracted.recording
        features = cache.get(extracted.key, ClipFeatures)
        analysis = features.analysis
        self.summary.reused += extracted.is_cached
        if not features.codes:
            self._skip_recording(recording.create_error("is shorter than one frame of the codec", "silent"))
            return None
        sentence = recording if extracted.is_sentence else None
        if decision := review.get_decision(index, sentence):
            recording = recording._replace(text=decision.text)
        result = verify_transcript(analysis, self.options.max_mismatch, is_transcribed=recording.text is None)
        reason = result.rejection_reason
        # An edit alone does not override a clear mismatch, which a misplaced paste would cause.
        is_approved = decision is not None and (decision.action == Action.KEEP or not result.is_other_text)
        if reason and not is_approved and (result.is_other_text or not self.options.keep_unconfirmed):
            review.add_entry(index, sentence, Action.REVIEW, analysis.text, reason)
            kind = "no speech" if reason == NO_SPEECH else "other text" if result.is_other_text else "unconfirmed"
            self._skip_recording(recording.create_error(reason, kind))
            return None
        if decision or reason or recording.text is None:
            review.add_entry(index, sentence, Action.AUTO, analysis.text, reason or "")
        if reason:
            error = recording.create_error(reason, "rejected plan")
            self.summary.rejected.append(error)
            self.tell(f"kept without a plan: {error}" if self.options.writes_plans else f"kept, unconfirmed: {error}")
            if not decision:
                recording = recording._replace(fields=recording.fields | {"unconfirmed": reason})
        self.summary.reviewed += decision is not None
        if analysis.hypothesis:
            self.summary.languages[analysis.hypothesis.language] += 1
        return extracted._replace(
            recording=recording, audio_digest=features.audio_digest, seconds=features.seconds, rejection_reason=reason
        )

    def _skip_recording(self, error: DataError) -> None:
        self.summary.left_out.append(error.with_traceback(None))  # the traceback would keep the samples in memory
        self.tell(f"skipped: {error}")

    def _write_outputs(self, clips: Sequence[Clip], writer: RowWriter) -> None:
        fit_new_speakers(self.bins, clips, writer.cache)
        if self.options.writes_plans:
            rows = writer.build_speech_rows(clips, self.bins, self.options.reasoning)
        else:
            rows = writer.build_dialogue_rows(clips)
        lines = (msgspec.json.encode(row) + b"\n" for row in rows)
        self.workspace.publish(lines, self.bins.to_json())

    def _find_mixed_speakers(self, clips: Sequence[Clip], model: SpeakerModel, cache: ResultCache) -> None:
        """Report each named speaker whose clips have several clearly distinct voices."""
        for name, speaker_clips in group_by_speaker(clips).items():
            embeddings = {
                clip.recording.id: np.array(embedding, np.float32)
                for clip in (speaker_clips if name else ())
                if (embedding := cache.get(clip.key, ClipFeatures).speaker_embeddings.get(model.fingerprint))
            }
            ids, clusters = list(embeddings), model.cluster_voices(np.array(list(embeddings.values())))
            if name and len(clusters) > 1:
                voices = self.summary.mixed_speakers[name] = [[ids[index] for index in cluster] for cluster in clusters]
                examples = "; ".join(f"{len(voice):,} clips such as {format_value(voice[:3])}" for voice in voices[:5])
                self.tell(f"speaker {format_value(name)} sounds like {len(voices)} people: {examples}")

    def _complete_summary(self, clips: Sequence[Clip]) -> Summary:
        summary = self.summary
        summary.rows = len(clips)
        summary.seconds = sum(clip.seconds for clip in clips)
        summary.speaker_names = sorted({clip.recording.speaker for clip in clips if clip.recording.speaker})
        summary.speakers = len(summary.speaker_names)
        summary.peak_bytes = get_peak_bytes()
        summary.transcribed = sum(clip.recording.text is None for clip in clips)
        return summary


def _format_discovery_summary(recordings: Sequence[Recording]) -> str:
    counts = Counter(recording.speaker or "unnamed" for recording in recordings)
    names = [f"{name} ({count:,})" for name, count in counts.most_common(MAX_LOGGED_SPEAKERS)]
    if len(counts) > MAX_LOGGED_SPEAKERS:
        names.append(f"and {len(counts) - MAX_LOGGED_SPEAKERS:,} more")
    untranscribed = sum(recording.text is None for recording in recordings)
    tag = f", {untranscribed:,} with no transcript" if untranscribed else ""
    return f"found {len(recordings):,} recordings{tag}; speakers: {', '.join(names)}"
