"""Row construction: speaker ids, per-speaker bin edges, and the rows of each layout."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from mlx_cot.audio.bins import BinEdges, BinsFile, SpeakerBins
from mlx_cot.audio.clips import Clip
from mlx_cot.audio.features import ClipFeatures, Prosody
from mlx_cot.audio.manifests import Recording, Segment
from mlx_cot.audio.manifests.paths import normalize_name
from mlx_cot.audio.reasoning import describe_delivery
from mlx_cot.codecs import Codec
from mlx_cot.corpus.rows import dialogue_row, speech_row
from mlx_cot.errors import DataError, format_value
from mlx_cot.storage.results import ResultCache

ROW_FORMAT = 1
REFERENCE_SECONDS = (3, 15)  # enough to identify a speaker, while leaving context for the turn
MIN_REFERENCE_COUNT = 4  # for a speaker with few recordings of that length


def fit_new_speakers(bins: BinsFile, clips: Sequence[Clip], cache: ResultCache) -> None:
    """Fit bin edges on `clips` for each speaker that is not yet in `bins`, in place."""
    for name, speaker_clips in group_by_speaker(clips).items():
        prosodies = [_get_verified_prosody(cache.get(clip.key, ClipFeatures).prosody, clip) for clip in speaker_clips]
        edges = BinEdges.fit(prosodies, is_single_speaker=name is not None)
        id = speaker_clips[0].recording.speaker_id
        if name is None or id is None:
            bins.unnamed = bins.unnamed or edges
        else:
            bins.speakers.setdefault(name, SpeakerBins(id, edges))


class RowWriter(NamedTuple):
    """Builds rows from cached features. `codec_weights` is the fingerprint of the codec's weights."""

    cache: ResultCache
    codec: Codec
    codec_weights: str

    def build_speech_rows(
        self, clips: Sequence[Clip], bins: BinsFile, with_reasoning: bool
    ) -> Iterator[dict[str, Any]]:
        """Yield rows for the frames and flat layouts."""
        for clip in clips:
            recording = clip.recording
            features = self.cache.get(clip.key, ClipFeatures)
            prosody = _get_verified_prosody(features.prosody, clip)
            edges = bins.get_edges(recording.speaker)
            tags = edges.compute_tags(prosody)
            plan = edges.build_plan(prosody, self.codec.frame_rate) if prosody.alignment else []
            reasoning = None
            if with_reasoning and "reasoning" not in recording.fields:
                reasoning = describe_delivery(tags | recording.fields, plan, self.codec.frame_rate)
            yield speech_row(
                features.analysis.text,
                features.codes,
                id=recording.id,
                speaker=recording.speaker,
                speaker_id=recording.speaker_id,
                reasoning=reasoning,
                tags=tags,
                plan=plan,
                plan_confidence=round(prosody.alignment.confidence, 3) if prosody.alignment else None,
                plan_rejection=clip.rejection_reason,
                codec=self.codec,
                fields=self._build_extra_fields(
                    recording, {"prompt": recording.text is None, "reasoning": bool(reasoning)}
                ),
            )

    def build_dialogue_rows(self, clips: Sequence[Clip]) -> Iterator[dict[str, Any]]:
        """Yield one assistant turn per clip, with another clip of its speaker as the reference audio."""
        voices = {
            name: _ReferenceVoiceSelector(speaker_clips)
            for name, speaker_clips in group_by_speaker(clips).items()
            if name is not None
        }
        for clip in clips:
            recording = clip.recording
            features = self.cache.get(clip.key, ClipFeatures)
            voice = None if recording.speaker is None else voices[recording.speaker].select_reference(clip)
            yield dialogue_row(
                [("assistant", features.analysis.text, features.codes)],
                voice=self.cache.get(voice.key, ClipFeatures).codes if voice else None,
                codec=self.codec,
                id=recording.id,
                speaker=recording.speaker,
                fields=self._build_extra_fields(recording, {"text": recording.text is None}),
            )

    def _build_extra_fields(self, recording: Recording, is_model_labeled: dict[str, bool]) -> dict[str, Any]:
        """`is_model_labeled` maps each text field to whether a model generated it."""
        fields = recording.fields | {"format": ROW_FORMAT, "codec_weights": self.codec_weights}
        if labeled_fields := [name for name, flag in is_model_labeled.items() if flag]:
            earlier = fields.get("model_labelled")
            fields["model_labelled"] = [*(earlier if isinstance(earlier, list) else ()), *labeled_fields]
        return fields


class _ReferenceVoiceSelector:
    """Selects reference audio round-robin from one speaker's clips."""

    def __init__(self, speaker_clips: list[Clip]) -> None:
        self._ranked_clips = sorted(speaker_clips, key=_compute_duration_penalty)
        good_count = sum(_compute_duration_penalty(clip) == 0 for clip in speaker_clips)
        self._defaults = self._ranked_clips[: max(good_count, MIN_REFERENCE_COUNT)]
        self._index = 0

    def select_reference(self, clip: Clip) -> Clip | None:
        for _ in self._defaults:
            self._index = (self._index + 1) % len(self._defaults)
            if not _has_shared_audio(self._defaults[self._index], clip):
                return self._defaults[self._index]
        return next((other for other in self._ranked_clips if not _has_shared_audio(other, clip)), None)


def _compute_duration_penalty(clip: Clip) -> float:
    shortest, longest = REFERENCE_SECONDS
    return max(shortest - clip.seconds, clip.seconds - longest, 0)


def _has_shared_audio(first: Clip, second: Clip) -> bool:
    """Return whether the clips overlap. A reference that contains the target teaches the model to copy."""
    if first.audio_digest == second.audio_digest:
        return True
    if len({(clip.recording.audio.resolve(), clip.recording.cell) for clip in (first, second)}) > 1:
        return False
    parts = [clip.recording.segment or Segment(0, None) for clip in (first, second)]
    overlap = min(part.end or math.inf for part in parts) - max(part.start for part in parts)
    return overlap > 0.001


def group_by_speaker(clips: Sequence[Clip]) -> dict[str | None, list[Clip]]:
    groups = defaultdict(list)
    for clip in clips:
        groups[clip.recording.speaker].append(clip)
    return groups


def _get_verified_prosody(prosody: Prosody, clip: Clip) -> Prosody:
    """Return `prosody`, without its transcript-derived values if the alignment was rejected."""
    if clip.rejection_reason is None:
        return prosody
    return Prosody(pace=None, pitch=prosody.pitch, alignment=None, word_pitches=[], word_energies=[])


def identify_speakers(recordings: Sequence[Recording], known: Mapping[str, int]) -> list[Recording]:
    """Return `recordings` with both `speaker` (NFC-normalized) and `speaker_id` set wherever either one is.

    `known` and explicit ids are kept. New names get the lowest free ids alphabetically; an unnamed id is its own name.
    """
    recordings = [_normalize_speaker(recording) for recording in recordings]
    ids = dict(known)
    names = {id: name for name, id in ids.items()}

    named_first = sorted(recordings, key=lambda recording: recording.speaker is None)
    for recording in named_first:
        id = recording.speaker_id
        if id is None:
            continue
        name = recording.speaker or names.get(id, str(id))
        if ids.setdefault(name, id) != id:
            raise DataError(
                f"speaker {format_value(name)} has two ids, {ids[name]} and {id}", file=str(recording.audio)
            )
        if names.setdefault(id, name) != name:
            reason = f"speaker_id {id} has two names, {format_value(names[id])} and {format_value(name)}"
            raise DataError(reason, file=str(recording.audio))

    all_names = {recording.speaker for recording in recordings if recording.speaker}
    free_ids = (id for id in count() if id not in names)
    for name in sorted(all_names - ids.keys()):
        ids[name] = next(free_ids)

    def complete_speaker(recording: Recording) -> Recording:
        name = recording.speaker if recording.speaker_id is None else names[recording.speaker_id]
        return recording._replace(speaker=name, speaker_id=ids[name]) if name else recording

    return [complete_speaker(recording) for recording in recordings]


def _normalize_speaker(recording: Recording) -> Recording:
    return recording._replace(speaker=normalize_name(recording.speaker or "").strip() or None)
