"""Subtitles in the SubRip and WebVTT formats."""

import html
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mlx_cot.tokenization.sentences import split_text
from mlx_cot.tokenization.words import list_plan_words

_SUFFIXES = (".srt", ".vtt")
_MAX_CUE_CHARACTERS = 84  # two lines of 42


class Cue(NamedTuple):
    text: str
    start: float
    end: float


def split_cue(
    cue: Cue, word_numbers: Sequence[int], word_times: Sequence[float], splits_compounds: bool
) -> Iterator[Cue]:
    """Split a long `cue`, given each spoken word's written word number and start time, if there are times."""
    *texts, last_text = split_text(cue.text, len, _MAX_CUE_CHARACTERS) if word_times else [cue.text]
    start, word_count = cue.start, 0
    for text in texts:
        word_count += len(list_plan_words(text, splits_compounds))
        index = bisect_right(word_numbers, word_count)
        end = min(max(word_times[index], start), cue.end) if index < len(word_times) else cue.end
        yield Cue(text, start, end)
        start = end
    yield Cue(last_text, start, cue.end)


def validate_subtitle_path(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"cannot write subtitles to {path}: its suffix must be {' or '.join(_SUFFIXES)}")


class SubtitleWriter:
    """Appends cues to `file`, in the format of the suffix of `path`."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._is_vtt, self._cue_count = file, path.suffix.lower() == ".vtt", 0
        file.write(b"WEBVTT\n\n" * self._is_vtt)

    def write_cue(self, cue: Cue) -> None:
        self._cue_count += 1
        # SubRip has no escapes, so a word joiner keeps players from reading markup.
        text = html.escape(cue.text, quote=False) if self._is_vtt else cue.text.replace("<", "<\u2060")
        times = f"{self._format_time(cue.start)} --> {self._format_time(cue.end)}"
        self._file.write(f"{self._cue_count}\n{times}\n{text}\n\n".encode())

    def _format_time(self, time: float) -> str:
        seconds, milliseconds = divmod(round(time * 1000), 1000)
        separator = "." if self._is_vtt else ","
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{separator}{milliseconds:03}"
