"""Find a source's recordings through its manifests, or by pairing audio files with sidecar transcripts."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from mlx_cot.audio.manifests.formats import FORMATS, parse_manifest
from mlx_cot.audio.manifests.paths import (
    AudioPathResolver,
    DirectoryIndex,
    infer_speaker,
    is_audio_file,
    normalize_name,
    scan_directory,
)
from mlx_cot.audio.manifests.reader import ManifestReader
from mlx_cot.audio.manifests.schema import AUDIO_KEYS, ColumnMapping, Recording, normalize_transcript
from mlx_cot.audio.manifests.transcripts import SUBTITLE_SUFFIXES, SpeakerTurn, is_role, read_speaker_turns
from mlx_cot.errors import DataError
from mlx_cot.tokenization.words import find_words, normalize_unicode

TRANSCRIPT_SUFFIXES = (".txt", ".lab", *SUBTITLE_SUFFIXES)  # in order of precedence

_MANIFEST_SUFFIXES = (".csv", ".tsv", ".list", ".jsonl", ".jsonl.gz", ".ndjson", ".parquet")
_PROBE_CHARACTERS = 1 << 16
_AUDIO_DIRECTORY = re.compile(r"(wav|audio|clip|flac|mp3)\w*", re.IGNORECASE)
_TRANSCRIPT_DIRECTORIES = ("txt", "txts", "text", "texts", "transcripts")
_LIBRITTS_STEM = re.compile(r"(?P<speaker>\d+)_\d+_\d{6}_\d{6}")

DiscoveryResults = Iterator[Recording | DataError]


def find_recordings(
    source: Path, speaker: str | None = None, columns: str | None = None
) -> list[Recording | DataError]:
    """Return each recording of `source`, and a DataError for each file or manifest line that yields none.

    Args:
        source: A directory, a manifest or an audio file.
        speaker: The speaker name for recordings whose manifest or transcript has none.
        columns: The `--columns` option, such as "audio,speaker,text" or "text=caption".
    """
    mapping = ColumnMapping.from_option(columns)
    if not source.exists():
        raise DataError("no such file or directory", file=str(source))
    if source.is_dir():
        return list(_read_directory(source, speaker, mapping))
    if is_audio_file(source):
        reader = SidecarReader(source.parent, speaker)
        return list(reader.read_audio_file(normalize_name(source.stem), source, infer_speaker(source.parent, source)))
    # Only a metadata.csv is expected to list every audio file in its directory.
    files_by_stem, errors = scan_directory(source.parent) if source.name.lower() == "metadata.csv" else ({}, [])
    audio_files = [path for paths in files_by_stem.values() for path in paths if is_audio_file(path)]
    return [*errors, *_read_manifests(source.parent, [source], audio_files, speaker, mapping)]


def _read_directory(directory: Path, speaker: str | None, columns: ColumnMapping) -> DiscoveryResults:
    """Use sidecar transcripts if at least half of the audio files have one, otherwise any manifests."""
    files_by_stem, errors = scan_directory(directory)
    yield from errors
    paths = [path for group in files_by_stem.values() for path in group]
    audio_files = list(filter(is_audio_file, paths))
    sidecar_reader = SidecarReader(directory, speaker)
    sidecar_count = sum(bool(sidecar_reader.find_transcripts(path)) for path in audio_files)
    has_sidecars = bool(audio_files) and sidecar_count >= len(audio_files) / 2
    if not has_sidecars and (manifests := _select_manifests(paths)):
        yield from _read_manifests(directory, manifests, audio_files, speaker, columns)
    elif columns.positional or columns.renames:
        raise DataError("has no manifest for --columns to apply to: pass the manifest's path", file=str(directory))
    else:
        yield from sidecar_reader.read_files(files_by_stem)


def _create_unmatched_error(reason: str, path: Path) -> DataError:
    return DataError(reason, file=str(path), kind="unmatched")


# Manifests


def _read_manifests(
    directory: Path, manifests: list[Path], audio_files: list[Path], speaker: str | None, columns: ColumnMapping
) -> DiscoveryResults:
    referenced_files: set[str] = set()
    previous_keys: set[tuple[object, ...]] = set()
    lists_all_audio = True
    for path in manifests:
        reader = ManifestReader(parse_manifest(path, columns), speaker, columns)
        subdirectory = path.parent.relative_to(directory)
        keys = set()
        for result in reader.read_recordings():
            if isinstance(result, DataError):
                yield result
                continue
            key = (os.path.abspath(result.audio), result.cell, result.segment, result.channels, result.text)
            keys.add(key)
            if key not in previous_keys:  # train.csv may repeat lines of all.csv
                # The prefix keeps the ids of train/1.wav and test/1.wav distinct.
                yield result._replace(id=f"{subdirectory.as_posix()}/{result.id}") if subdirectory.parts else result
        previous_keys |= keys
        referenced_files.update(map(os.path.abspath, reader.referenced_files))
        lists_all_audio &= reader.format.lists_all_audio
    if lists_all_audio:
        reason = f"is not in {manifests[0].name if len(manifests) == 1 else 'any manifest'}"
        for path in audio_files:
            if os.path.abspath(path) not in referenced_files:
                yield _create_unmatched_error(reason, path)


def _select_manifests(paths: list[Path]) -> list[Path]:
    """Return the files that match the first conventional name, else every file that is a manifest."""
    for pattern in (pattern for format in FORMATS for pattern in format.file_patterns):
        if manifests := [
            path for path in paths if fnmatch(path.name.lower(), pattern) and not _is_prepare_output(path)
        ]:
            return manifests
    return list(filter(_is_manifest, paths))


def _is_prepare_output(path: Path) -> bool:
    return path.name.endswith((".bins.json", ".review.csv")) or path.with_suffix(".bins.json").exists()


def _is_manifest(path: Path) -> bool:
    """A .txt or .json file is a manifest only if its first lines reference audio."""
    name = path.name.lower()
    if not name.endswith((*_MANIFEST_SUFFIXES, ".txt", ".json")) or _is_prepare_output(path) or not path.is_file():
        return False
    if name.endswith(_MANIFEST_SUFFIXES):
        return True
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        prefix = file.read(_PROBE_CHARACTERS).lstrip()
    if name.endswith(".json"):
        return any(f'"{key}"' in prefix for key in AUDIO_KEYS[:5])
    partitions = [line.replace("\t", "|").partition("|") for line in prefix.split("\n")[:2]]
    audio_names = [first_cell.strip(' "') for first_cell, delimiter, _ in partitions if delimiter]
    return any(map(AudioPathResolver(path.parent, audio_names).find_files, audio_names))


# Sidecar transcripts


class SidecarReader:
    """Pairs the audio files under `directory` with transcript files: siblings, or in LibriTTS's or VCTK's layout."""

    def __init__(self, directory: Path, default_speaker: str | None) -> None:
        self._directory = directory
        self._default_speaker = default_speaker
        self._index = DirectoryIndex()

    def find_transcripts(self, audio: Path) -> list[Path]:
        """Return the transcripts of `audio` with the highest precedence. More than one is ambiguous."""
        for directory, stem in self._iterate_locations(audio):
            if paths := _select_by_suffix(self._index.find_by_stem(directory, stem), TRANSCRIPT_SUFFIXES):
                return paths
        return _select_by_suffix(self._index.find_with_language_tag(audio.parent, audio.stem), SUBTITLE_SUFFIXES)

    def read_files(self, files_by_stem: dict[str, list[Path]]) -> DiscoveryResults:
        """Yield the recordings of each audio file, then an error for each transcript without audio."""
        paired_transcripts: set[str] = set()
        for stem, paths in files_by_stem.items():
            audio_files = [path for path in paths if is_audio_file(path) and not self._is_second_microphone(path)]
            if not audio_files:
                continue
            audio = audio_files[0]
            paired_transcripts.update(map(os.path.abspath, self.find_transcripts(audio)))
            if len(audio_files) > 1:
                yield from _report_stem_collision(audio_files)
            elif match := _LIBRITTS_STEM.fullmatch(audio.stem):
                yield from self.read_audio_file(stem, audio, match["speaker"])
            else:
                yield from self.read_audio_file(stem, audio, infer_speaker(self._directory, audio))
        for stem, paths in files_by_stem.items():
            if any(map(is_audio_file, paths)) or stem.endswith(".original"):
                continue
            for path in paths:
                if path.suffix.lower() in TRANSCRIPT_SUFFIXES and os.path.abspath(path) not in paired_transcripts:
                    yield _create_unmatched_error("has no audio file with the same stem", path)

    def read_audio_file(self, id: str, audio: Path, inferred_speaker: str) -> DiscoveryResults:
        """Yield one recording per speaker of the transcript. Without a transcript, the recording's `text` is None."""
        transcripts = self.find_transcripts(audio)
        if len(transcripts) > 1:
            yield from _report_stem_collision(transcripts)
            return
        try:
            turns = read_speaker_turns(transcripts[0]) if transcripts else []
            if len(turns) > 1:  # the segmenter's character offsets refer to NFC text
                turns = [turn._replace(text=normalize_unicode(turn.text)) for turn in turns]
            text = normalize_transcript(" ".join(turn.text for turn in turns), transcripts[0]) if transcripts else None
        except DataError as error:
            yield error
            return
        recording = Recording(id, audio, text, self._default_speaker or inferred_speaker, None, {})
        ranges_by_label = _compute_turn_ranges(turns)
        if len(ranges_by_label) > 1:
            for label, ranges in ranges_by_label.items():
                speaker = self._qualify_label(label, id) if label else None
                yield recording._replace(id=f"{id}/{label}" if label else id, speaker=speaker, turns=tuple(ranges))
        elif len(ranges := ranges_by_label.get(None, [])) > 1:  # speaker changes without names
            yield recording._replace(speaker=self._default_speaker, turns=tuple(ranges))
        elif (label := next(iter(ranges_by_label), None)) and not (self._default_speaker and is_role(label)):
            yield recording._replace(speaker=self._qualify_label(label, id))
        else:
            yield recording

    def _qualify_label(self, label: str, recording_id: str) -> str:
        """Prefix a role with its file, because the "Guest" of one file is not the "Guest" of another."""
        directory_name = normalize_name(os.path.basename(os.path.abspath(self._directory)))
        return f"{directory_name}/{recording_id}/{label}" if is_role(label) else label

    def _is_second_microphone(self, audio: Path) -> bool:
        """VCTK contains each utterance as NAME_mic1 and NAME_mic2."""
        first_stem = audio.stem.removesuffix("_mic2") + "_mic1"
        return audio.stem.endswith("_mic2") and bool(self._index.find_by_stem(audio.parent, first_stem))

    def _iterate_locations(self, audio: Path) -> Iterator[tuple[Path, str]]:
        """Yield each (directory, stem) that may hold the transcript of `audio`, in order of precedence."""
        for stem in (audio.stem, f"{audio.stem}.normalized", audio.name):
            yield audio.parent, stem
        components = Path(os.path.abspath(audio.parent)).parts
        for depth in range(max(0, len(components) - 2), len(components)):  # wav48/p225/ corresponds to txt/p225/
            if _AUDIO_DIRECTORY.fullmatch(components[depth]):
                for name in _TRANSCRIPT_DIRECTORIES:
                    yield Path(*components[:depth], name, *components[depth + 1 :]), re.sub(r"_mic\d$", "", audio.stem)


def _select_by_suffix(paths: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    """Return the paths with the first of `suffixes` that any path has."""
    groups = ([path for path in paths if path.suffix.lower() == suffix] for suffix in suffixes)
    return next(filter(None, groups), [])


def _report_stem_collision(paths: list[Path]) -> Iterator[DataError]:
    for path in paths:
        other_names = " and ".join(other.name for other in paths if other != path)
        yield _create_unmatched_error(f"has the same stem as {other_names}: keep one of them", path)


def _compute_turn_ranges(turns: list[SpeakerTurn]) -> dict[str | None, list[tuple[int, int]]]:
    """Return each speaker's (start, stop) character offsets in the space-joined text of `turns`."""
    ranges = defaultdict(list)
    offset = 0
    for speaker, text in turns:
        if speaker or find_words(text):  # "[music]" before the first label is not a speaker
            ranges[speaker].append((offset, offset + len(text)))
        offset += len(text) + 1
    return ranges
