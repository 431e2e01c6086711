"""Parse a transcript file (plain text, SRT or WebVTT) into speaker turns.

FFmpeg's demuxers split subtitles into cues. Cue timestamps are not used: they are set for reading, not for the speech.
"""

import html
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from mlx_cot.errors import DataError, format_value, import_extra
from mlx_cot.runtime.files import read_text
from mlx_cot.tokenization.words import NON_SPEECH_TAG

SUBTITLE_SUFFIXES = (".srt", ".vtt")

_TIMED_LABELS = re.compile(r"\s*[\d.]+\s+[\d.]+\s+\S+.*\n\s*[\d.]+\s+[\d.]+\s+\S+")
_TIMING_LINE = r"[ \t]*\d+:[\d:., ]+-->.*"
# What precedes a timing line: a cue identifier, or a blank line that may be missing or contain spaces.
_CUE_SEPARATOR = re.compile(rf"(?:\n[ \t]*\n.+|\n\d+[ \t]*|\s*)\n(?={_TIMING_LINE})")
_EMPTY_FIRST_LINE = re.compile(rf"^({_TIMING_LINE}\n)[ \t]+\n(?!\d+[ \t]*\n{_TIMING_LINE})", re.MULTILINE)  # YouTube's
_CUE_START = re.compile(rf"^({_TIMING_LINE})\n[^\S\n]*(.*\S)", re.MULTILINE)  # the timing line and the first text line
_RUBY_ANNOTATION = re.compile(r"<(r[tp])\b[^<>]*>.*?(?:</\1>|(?=</ruby>|<r[tp]\b)|\Z)", re.IGNORECASE | re.DOTALL)
_STYLE_TAG = re.compile(
    r"</?(?:[ibucs]|font|span|lang|ruby|rb)(?:[.\s][^<>]*)?>|<[\d:.]+>|\{\\[^{}]*\}|\{/?[ibu]\}", re.IGNORECASE
)
_LINE_BREAK = re.compile(r"<br ?/?>|\\N", re.IGNORECASE)
_VOICE_TAG = re.compile(r"<v(?:\.[^\s<>]*)?(?:\s+([^<>]*))?>|</v>", re.IGNORECASE)

_DIALOGUE_DASH = re.compile(r"[-–—](?![-\d])\s*")
_SPEAKER_CHANGE = re.compile(r">>+\s*")
# "Host: ", "[SPEAKER_00]: " or "ANN (V.O.): ", after any non-speech tags.
_LABEL = re.compile(
    rf"(?P<tags>(?:(?:{NON_SPEECH_TAG.pattern})\s*)*?)\[?(?P<name>[^\W\d][\w.'’-]*(?: [\w.'’#-]+){{0,3}})\]?"
    r"(?: ?\([^()]{1,30}\))? ?(?::(?:\s+|$)|：\s*)",
    re.IGNORECASE,
)
_ROLE = re.compile(
    r"((co-?)?host|guest|speaker|spk|interview(er|ee)|narrator|moderator|announcer|presenter|reporter|caller|agent"
    r"|customer|operator|participant|teacher|student|doctor|patient|audience( member)?|man|woman|boy|girl|child"
    r"|(fe)?male( speaker| voice)?|voice|person|unknown( speaker)?|all|both)([ _#-]*\d+|[ _-][a-z])?|[a-z]\d*",
    re.IGNORECASE,
)
_PROSE_PREFIX = re.compile(
    r"(note|warning|caution|attention|important|remember|tip|example|for example|question|answer|first|second|third"
    r"|finally|next|update|error|(step|chapter|part|rule|lesson|number|section)( \w+)?)",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"[.!?…。！？؟।\])][\"'”’»」]*$")


class SpeakerTurn(NamedTuple):
    """Consecutive text of one speaker. `speaker` is None if the transcript does not name one."""

    speaker: str | None
    text: str


class _CueLine(NamedTuple):
    """A line of a cue without markup. `voice` is the name in the enclosing `<v>` tag."""

    text: str
    voice: str | None = None
    starts_cue: bool = True
    starts_turn: bool = False


def read_speaker_turns(path: Path) -> list[SpeakerTurn]:
    """Return the transcript's turns in order, without markup, ruby annotations and speaker labels."""
    text = read_text(path)
    if path.suffix.lower() in SUBTITLE_SUFFIXES:
        lines = _remove_rolling_duplicates([line for cue in _demux_cues(text, path) for line in _split_cue(cue)])
        return _group_into_turns(lines, min_label_count=1)
    if _TIMED_LABELS.match(text):
        reason = "contains time-aligned labels, not a transcript: write only the words"
        raise DataError(reason, file=str(path), kind="unmatched")
    return _group_into_turns([_CueLine(line.strip()) for line in text.split("\n") if line.strip()], min_label_count=2)


def is_role(name: str) -> bool:
    """Return whether `name`, such as "Guest" or "SPEAKER_01", identifies a speaker only within one file."""
    return bool(_ROLE.fullmatch(name))


def _demux_cues(text: str, path: Path) -> list[str]:
    """Return each cue's payload. FFmpeg skips malformed cues silently, so every timing line is accounted for."""
    av = import_extra("av", "audio")
    content = _CUE_SEPARATOR.sub("\n\n", _EMPTY_FIRST_LINE.sub(r"\1", text)).strip() + "\n"
    with av.open(io.BytesIO(content.encode()), format="webvtt" if content.startswith("WEBVTT") else "srt") as container:
        payloads = [bytes(packet).decode() for packet in container.demux() if packet.size]
    first_lines = Counter(payload.strip().partition("\n")[0].strip() for payload in payloads)
    for timing, first_line in dict.fromkeys(_CUE_START.findall(content)):  # FFmpeg drops exact duplicates too
        first_lines[first_line] -= 1
        if first_lines[first_line] < 0:
            reason = f"cannot parse the cue {format_value(timing)}: check its timestamps and the lines before it"
            line_number = text.count("\n", 0, text.index(timing.strip())) + 1
            raise DataError(reason, file=str(path), line=line_number, kind="unreadable")
    return payloads


def _split_cue(payload: str) -> Iterator[_CueLine]:
    payload = _STYLE_TAG.sub("", _RUBY_ANNOTATION.sub("", _LINE_BREAK.sub("\n", payload)))
    parts = [None, *_VOICE_TAG.split(payload)]  # voice, text, voice, text, ...
    lines = [
        (stripped, " ".join(html.unescape(voice or "").split()) or None)
        for voice, span in zip(parts[::2], parts[1::2], strict=True)
        for line in (span or "").split("\n")
        if (stripped := html.unescape(line).strip())
    ]
    has_dialogue_dashes = any(_DIALOGUE_DASH.match(text) for text, _ in lines[1:])
    for index, (text, voice) in enumerate(lines):
        marker = _SPEAKER_CHANGE.match(text) or (has_dialogue_dashes and _DIALOGUE_DASH.match(text))
        yield _CueLine(text[marker.end() :] if marker else text, voice, index == 0, bool(marker))


def _remove_rolling_duplicates(lines: list[_CueLine]) -> list[_CueLine]:
    """Automatic captions repeat each line above the next one."""
    duplicate_count = sum(first[:2] == second[:2] for first, second in pairwise(lines))
    if duplicate_count <= len(lines) / 4:
        return lines
    return [next(duplicates) for _, duplicates in groupby(lines, key=lambda line: line[:2])]


def _find_labels(lines: list[_CueLine], min_label_count: int) -> dict[int, re.Match[str]]:
    """Return the speaker labels by line index, or none if the colons are more likely to be prose."""
    labels = {}
    for index, line in enumerate(lines):
        match = None if line.voice else _LABEL.match(line.text)
        if match and not _PROSE_PREFIX.fullmatch(match["name"]):
            labels[index] = match
    counts = Counter(match["name"].casefold() for match in labels.values())
    cue_starts = [index for index, line in enumerate(lines) if line.starts_cue]
    labels_every_cue = len(cue_starts) > 2 and all(index in labels for index in cue_starts)

    def is_plausible(index: int, name: str) -> bool:
        if labels_every_cue and lines[index].starts_cue:
            return True
        first_word, *other_words = name.split()
        is_capitalized = not any(word[0].islower() for word in (first_word, *other_words[-1:]))
        starts_sentence = index == 0 or lines[index].starts_turn or bool(_SENTENCE_END.search(lines[index - 1].text))
        is_known = is_role(name) or name.isupper() or counts[name.casefold()] > 1
        return is_capitalized and (starts_sentence or is_known)

    labels = {index: match for index, match in labels.items() if is_plausible(index, match["name"])}
    has_certain_label = any(
        is_role(match["name"])
        or counts[match["name"].casefold()] > 1
        or (match["name"].isupper() and not lines[index].text.isupper())
        for index, match in labels.items()
    )
    is_labelled = has_certain_label or (0 in labels and len(labels) > 1)
    return labels if is_labelled and len(labels) >= min_label_count else {}


def _group_into_turns(lines: list[_CueLine], min_label_count: int) -> list[SpeakerTurn]:
    """A label applies until the next speaker change. A `<v>` tag applies until its sentence ends, unless
    it opens the file and is its only voice.
    """
    voices = {line.voice for line in lines} - {None}
    is_monologue = len(voices) == 1 and lines[0].voice is not None
    labels = _find_labels(lines, min_label_count)
    spellings: dict[str, str] = {}  # "HOST" and "Host" are one speaker
    turns: list[tuple[str | None, list[str]]] = []
    speaker, ends_with_sentence = None, False
    for index, line in enumerate(lines):
        label = labels.get(index)
        text = label["tags"] + line.text[label.end() :] if label else line.text
        if name := line.voice or (label and label["name"]):
            speaker = spellings.setdefault(name.casefold(), name)
            ends_with_sentence = bool(line.voice) and not is_monologue
        elif line.starts_turn or (ends_with_sentence and _SENTENCE_END.search(lines[index - 1].text)):
            speaker, ends_with_sentence = None, False
        if not turns or turns[-1][0] != speaker or (line.starts_turn and speaker is None):
            turns.append((speaker, []))
        turns[-1][1].extend(text.split())
    return [SpeakerTurn(speaker, " ".join(words)) for speaker, words in turns if words]
