"""`read_document`: a whole document as one audio file, in bounded memory, and resumable after a kill."""

import dataclasses
import json
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np

from mlx_cot.audio.listening import load_decoder
from mlx_cot.audio.output import SampleWriter, get_audio_format, open_encoder, open_player
from mlx_cot.audio.waveform import Waveform
from mlx_cot.codecs import sound_codec
from mlx_cot.generation.generator import Generator
from mlx_cot.generation.options import SamplingOptions
from mlx_cot.generation.passages import split_passages
from mlx_cot.generation.speech import Speech
from mlx_cot.generation.subtitles import Cue, SubtitleWriter, split_cue, validate_subtitle_path
from mlx_cot.generation.voices import needs_self_reference, set_self_reference
from mlx_cot.models.base import GenerationRequest, SpeechModel
from mlx_cot.models.fingerprint import compute_model_fingerprint
from mlx_cot.runtime.files import STANDARD_STREAM, open_staged, validate_output_paths
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.runtime.progress import track_progress
from mlx_cot.runtime.version import __version__
from mlx_cot.storage.results import ResultCache, open_result_cache
from mlx_cot.tokenization.documents import (
    MARKDOWN_SUFFIXES,
    get_display_name,
    read_text_file,
    split_paragraphs,
)

type PathName = str | os.PathLike[str]

SPEECH_LEVEL_DB = -23  # the RMS level of each sentence's active speech, relative to full scale
_NEUTRAL_TAGS = {"emotion": ("emotion_label", "neutral"), "pace": ("pace", "normal"), "pitch": ("pitch", "mid")}


class Narration(NamedTuple):
    """The result of `read_document`. `failed_lines` has the line of each sentence that stayed truncated."""

    seconds: float
    sentence_count: int
    failed_lines: list[int]


class _RenderedPassage(msgspec.Struct):
    """A passage's final audio, as stored for resuming. `word_times` are seconds from its start."""

    samples: bytes  # float32
    codes: list[list[int]]
    word_numbers: list[int]
    word_times: list[float]
    row: dict[str, Any]
    problem: str | None
    has_failed: bool


def read_document(
    generator: Generator,
    document: PathName,
    audio: PathName | None = None,
    *,
    subtitles: PathName | None = None,
    rows: PathName | None = None,
    play: bool = False,
    overwrite: bool = False,
    **keywords: Any,
) -> Narration:
    """Read a plain text or Markdown file aloud.

    Finished sentences are kept in AUDIO.work until the end, so repeating an interrupted call resumes it.

    Args:
        generator: The voice.
        document: A UTF-8 file, or "-" for standard input. The suffixes .md and .markdown select Markdown.
        audio: The audio file, in the format of its suffix, or "-" for WAV on standard output.
        subtitles: A .srt or .vtt file, with the text as written.
        rows: A JSONL file, with one row for each sentence.
        play: Whether to play the audio as it is generated.
        overwrite: Whether to replace existing files.
        keywords: Conditioning and sampling keywords, as for calling `generator`.
    """
    model, source = generator.model, Path(document)
    audio_path, subtitle_path, rows_path = (
        Path(path).expanduser() if path else None for path in (audio, subtitles, rows)
    )
    _validate_arguments(source, audio_path, subtitle_path, rows_path, overwrite, keywords)
    if not (audio_path or play):
        raise ValueError("a document needs an audio file (--wav), or play=True (--play)")

    file = get_display_name(source)
    paragraphs = split_paragraphs(read_text_file(source), source.suffix.lower() in MARKDOWN_SUFFIXES)
    language = keywords.get("language") or model.front_end.language
    passages, final_pause = split_passages(paragraphs, file, language, keywords.get("speed") or 1.0)
    texts = ({"text": passage.text, "source": (file, passage.line)} for passage in passages)
    requests, options = generator.parse_requests(texts, keywords | _get_steady_tags(model, keywords))
    load_decoder(model.spec.codec)
    sample_rate = sound_codec(model.spec.codec).sample_rate

    has_work_file = audio_path and audio_path != STANDARD_STREAM and (audio_path.is_file() or not audio_path.exists())
    work_path = Path(f"{audio_path}.work") if has_work_file else None
    sample_count, failed_lines = 0, []
    with ExitStack() as stack:
        cache = stack.enter_context(open_result_cache(work_path)) if work_path else None

        def open_output(path: Path) -> BinaryIO:
            return sys.stdout.buffer if path == STANDARD_STREAM else stack.enter_context(open_staged(path, overwrite))

        sinks: list[SampleWriter] = [stack.enter_context(open_player(sample_rate))] if play else []
        cues = SubtitleWriter(open_output(subtitle_path), subtitle_path) if subtitle_path else None
        rows_file = open_output(rows_path) if rows_path else None
        if audio_path:
            sinks.append(
                stack.enter_context(open_encoder(open_output(audio_path), get_audio_format(audio_path), sample_rate))
            )

        def append_samples(samples: np.ndarray) -> float:
            nonlocal sample_count
            for write_samples in sinks:
                write_samples(samples)
            sample_count += len(samples)
            return sample_count / sample_rate

        advance = stack.enter_context(track_progress("reading aloud", len(passages), " sentences", logs=True))
        for passage, rendered in zip(passages, _render_passages(generator, requests, options, cache), strict=True):
            start = append_samples(np.zeros(round(passage.pause_seconds * sample_rate), np.float32))
            end = append_samples(np.frombuffer(rendered.samples, np.float32))
            word_times = [start + time for time in rendered.word_times]
            if cues:
                whole_cue = Cue(passage.text, start, end)
                for cue in split_cue(whole_cue, rendered.word_numbers, word_times, model.statistics.splits_compounds):
                    cues.write_cue(cue)
            if rows_file:
                rows_file.write(json.dumps(rendered.row).encode() + b"\n")
            if rendered.problem:
                warnings.warn(f"{file}, line {passage.line}: {rendered.problem}", stacklevel=2)
            if rendered.has_failed:
                failed_lines.append(passage.line)
            advance(1)
        append_samples(np.zeros(round(final_pause * sample_rate), np.float32))
    if work_path:
        work_path.unlink(missing_ok=True)
    return Narration(sample_count / sample_rate, len(passages), failed_lines)


def _validate_arguments(
    source: Path,
    audio_path: Path | None,
    subtitle_path: Path | None,
    rows_path: Path | None,
    overwrite: bool,
    keywords: Mapping[str, Any],
) -> None:
    for name in ("plan", "durations", "change"):
        if keywords.get(name):
            raise ValueError(f"{name} applies to one text, and cannot be used with a document")
    if audio_path:
        get_audio_format(audio_path)
    if subtitle_path:
        validate_subtitle_path(subtitle_path)
    validate_output_paths([path for path in (audio_path, subtitle_path, rows_path) if path], [source], overwrite)


def _get_steady_tags(model: SpeechModel, keywords: Mapping[str, Any]) -> dict[str, str]:
    """Return the same tags for every sentence, which would otherwise each get their own pace and pitch."""
    if not model.capabilities.tags or keywords.get("reasoning"):
        return {}
    tags, trained_values = {}, model.statistics.tags
    for keyword, (name, neutral) in _NEUTRAL_TAGS.items():
        values = [neutral] if trained_values is None else trained_values.get(name)
        if values and keywords.get(keyword) is None:
            tags[keyword] = neutral if neutral in values else values[0]
    return tags


def _render_passages(
    generator: Generator, requests: Sequence[GenerationRequest], options: SamplingOptions, cache: ResultCache | None
) -> Iterator[_RenderedPassage]:
    """Yield each request's audio, from `cache` where it is there."""
    model, sampling = generator.model, dataclasses.asdict(options) | {"batch_size": None}
    codec_source = getattr(sound_codec(model.spec.codec), "source", None)
    salt = compute_digest(__version__, sampling, codec_source, cache is not None and compute_model_fingerprint(model))
    needs_reference, reference_codes, start = needs_self_reference(requests[0], model), None, 0
    while start < len(requests):
        batch = list(requests[start : start + (1 if needs_reference and not start else options.batch_size)])
        if reference_codes is not None:
            batch = [set_self_reference(request, reference_codes) for request in batch]
        keys = [compute_digest(salt, json.dumps(vars(request), default=np.ndarray.tolist)) for request in batch]
        is_cached = [cache is not None and key in cache for key in keys]
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # the caller reports each with its line
            missing = [request for request, is_present in zip(batch, is_cached, strict=True) if not is_present]
            speeches = list(generator.generate_requests(missing, options))
        for key, is_present in zip(keys, is_cached, strict=True):
            if cache is not None and is_present:
                rendered = cache.get(key, _RenderedPassage)
            else:
                rendered = _render_speech(speeches.pop(0))
                if cache is not None:
                    cache.put(key, rendered)
            if needs_reference and reference_codes is None:
                reference_codes = np.array(rendered.codes, np.int32)
            yield rendered
        start += len(batch)


def _render_speech(speech: Speech) -> _RenderedPassage:
    waveform = Waveform(speech.samples, speech.sample_rate)
    start, stop = waveform.find_speech_bounds()
    samples = (
        Waveform(waveform.samples[start:stop], waveform.rate).normalize_level(SPEECH_LEVEL_DB).fade_edges().samples
    )
    frame_samples = len(waveform.samples) / max(1, len(speech.codes))
    return _RenderedPassage(
        samples=samples.astype(np.float32).tobytes(),
        codes=speech.codes.tolist(),
        word_numbers=speech.word_numbers,
        word_times=[(frame * frame_samples - start) / waveform.rate for frame in speech.word_starts],
        row=speech.row(),
        problem=speech.problem,
        has_failed=speech.has_failed,
    )
