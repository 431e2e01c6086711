"""Transcript review: the CSV file that the user edits, and the application of its decisions to a run."""

import csv
import functools
import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Self

from mlx_cot.audio.manifests import Recording
from mlx_cot.audio.segmentation import TimedSentence
from mlx_cot.errors import DataError, escape_control_characters, format_value
from mlx_cot.runtime.files import read_text, write_atomic
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.runtime.hub import fingerprint_files
from mlx_cot.storage.results import ResultCache
from mlx_cot.tokenization.words import normalize_unicode

EXCLUDED_REASON = "is marked drop or recheck in the review file"
_AUTO_LINES_KEY = "review file: auto lines"
_STALE_REASON = "the audio or its source transcript changed after this line was edited: set action to keep or drop"

Span = tuple[int, int] | None

COLUMNS = ("action", "text", "reason", "audio", "start", "end", "key")
_REQUIRED_COLUMNS = ("action", "text", "key")
_DELIMITERS = ",;\t"
_KEY_PATTERN = re.compile(r"k(\w{12})-(\w{12})-(\w{8})-(\w{8})(?:-(\d{1,12})-(\d{1,12}))?-(\w{4})")
# A spreadsheet would evaluate such a cell, or convert it to a number, a date or a boolean.
_CONVERTIBLE_PATTERN = re.compile(r"[=+\-@'].*|(?=.*\d).{1,24}|true|false", re.IGNORECASE)


class Action(StrEnum):
    AUTO = "auto"  # an ASR transcript that is in the corpus
    REVIEW = "review"  # out of the corpus until the user decides
    EDITED = "edited"  # a corrected transcript that is in the corpus
    KEEP = "keep"
    DROP = "drop"
    RECHECK = "recheck"  # the source changed after the user's decision


_PENDING_ACTIONS = (Action.REVIEW, Action.RECHECK)


class ReviewKey(NamedTuple):
    """What a line refers to, as one opaque cell that a spreadsheet does not convert. Stored: keep its format.

    `span` is the start and end, in milliseconds of the file, of a sentence that was cut from a long recording.
    """

    name_hash: str
    audio_hash: str
    source_text_hash: str
    proposed_text_hash: str
    span: tuple[int, int] | None = None

    def format_cell(self) -> str:
        body = "-".join(map(str, [*self[:4], *(self.span or ())]))
        return f"k{body}-{compute_digest(body)[:4]}"

    @classmethod
    def parse_cell(cls, cell: str) -> Self | None:
        """Return None if the syntax or the checksum is wrong."""
        if not (match := _KEY_PATTERN.fullmatch(cell)):
            return None
        key = cls(match[1], match[2], match[3], match[4], (int(match[5]), int(match[6])) if match[5] else None)
        return key if key.format_cell() == cell else None


class ReviewEntry(NamedTuple):
    """One line. `details` holds the informational columns and any that the user added."""

    key: ReviewKey
    action: Action
    text: str
    details: dict[str, str]

    @property
    def is_edited(self) -> bool:
        return hash_text(self.text) != self.key.proposed_text_hash

    @property
    def is_decided(self) -> bool:
        return self.is_edited or self.action not in (Action.AUTO, Action.REVIEW)

    @property
    def is_excluded(self) -> bool:
        return self.action in (Action.DROP, Action.RECHECK)


class ReviewSession:
    """Applies and rewrites the review file. Recordings are addressed by index; a decision is never removed."""

    def __init__(self, path: Path, recordings: Sequence[Recording], cache: ResultCache) -> None:
        self._path = path
        self._recordings = recordings
        self._cache = cache
        self._hash_file = functools.cache(_hash_file)
        self._name_hashes = _hash_names(recordings)
        self._initial_content = self._read_content()
        self._previous: dict[int, dict[Span, ReviewEntry]] = defaultdict(dict)
        self._current: dict[int, dict[Span, ReviewEntry]] = defaultdict(dict)
        self._unmatched: list[ReviewEntry] = []
        if self._initial_content:
            self._match_entries(self._restore_deleted_lines(read_entries(path)))

    def get_decision(self, index: int, sentence: Recording | None = None) -> ReviewEntry | None:
        """Return the user's decision on a whole recording, or on one `sentence` of it."""
        entry = self._previous[index].get(_get_span(sentence))
        return entry if entry and entry.is_decided else None

    def get_pinned_sentences(self, index: int) -> list[TimedSentence]:
        """Return the sentences with a decision, timed from the recording's start. An excluded one has no text."""
        segment = self._recordings[index].segment
        offset = segment.start if segment else 0
        return [
            TimedSentence("" if entry.is_excluded else entry.text, span[0] / 1000 - offset, span[1] / 1000 - offset)
            for span, entry in sorted((span, entry) for span, entry in self._previous[index].items() if span)
            if entry.is_decided
        ]

    def add_entry(self, index: int, sentence: Recording | None, action: Action, text: str, reason: str) -> None:
        """Add a line to the next file. An existing decision keeps its text."""
        span, clip = _get_span(sentence), sentence or self._recordings[index]
        previous = self._previous[index].get(span)
        details = (previous.details if previous else {}) | _describe_location(clip) | {"reason": reason}
        if not (entry := self.get_decision(index, sentence)):
            entry = ReviewEntry(self._make_key(index, text, span), action, text, {})
        elif entry.action != Action.KEEP:
            entry = entry._replace(action=Action.REVIEW if action == Action.REVIEW else Action.EDITED)
        self._current[index][span] = entry._replace(details=details)

    def write_file(self) -> int:
        """Replace the review file, unless the user saved it during the run. Return the number of pending lines."""
        if self._read_content() != self._initial_content:
            raise OSError(f"{self._path} was modified during the run: run again to apply it; features are cached")
        entries = []
        for index in range(len(self._recordings)):
            decided = {span: entry for span, entry in self._previous[index].items() if entry.is_decided}
            by_span = decided | self._current[index]
            entries += [by_span[span] for span in sorted(by_span, key=lambda span: span or ())]
        entries.sort(key=lambda entry: entry.action not in _PENDING_ACTIONS)
        pending_count = sum(entry.action in _PENDING_ACTIONS for entry in entries)
        entries += self._unmatched
        if entries or self._initial_content:
            write_atomic(self._path, format_entries(entries))
            self._cache.put(_AUTO_LINES_KEY, [entry for entry in entries if entry.action == Action.AUTO])
        return pending_count

    def _read_content(self) -> bytes:
        return self._path.read_bytes() if self._path.exists() else b""

    def _restore_deleted_lines(self, entries: list[ReviewEntry]) -> list[ReviewEntry]:
        """Deleting the line of an ASR transcript means `drop`; otherwise its row would silently stay."""
        if _AUTO_LINES_KEY not in self._cache:
            return entries
        present = {(entry.key.name_hash, entry.key.span) for entry in entries}
        return entries + [
            entry._replace(action=Action.DROP, details=entry.details | {"reason": "the line was deleted"})
            for entry in self._cache.get(_AUTO_LINES_KEY, list[ReviewEntry])
            if (entry.key.name_hash, entry.key.span) not in present
        ]

    def _match_entries(self, entries: list[ReviewEntry]) -> None:
        """Match by name and content; else by content, for a renamed file; else by name, for a modified file."""
        by_name = {name_hash: index for index, name_hash in enumerate(self._name_hashes)}
        inexact = []
        for entry in entries:
            index = by_name.get(entry.key.name_hash)
            if index is not None and self._hash_audio(index) == entry.key.audio_hash:
                self._attach_entry(index, entry)
            elif entry.is_decided:
                inexact.append(entry)
        by_content = defaultdict(list)
        for index in range(len(self._recordings) if inexact else 0):
            by_content[self._hash_audio(index)].append(index)
        for entry in inexact:
            candidates: Sequence[int | None] = by_content[entry.key.audio_hash] or [by_name.get(entry.key.name_hash)]
            free = [index for index in candidates if index is not None and not self._has_decision(index, entry)]
            if free:
                self._attach_entry(free[0], entry)
            else:
                self._unmatched.append(entry)

    def _has_decision(self, index: int, entry: ReviewEntry) -> bool:
        previous = self._previous[index].get(entry.key.span)
        return previous is not None and previous.is_decided

    def _attach_entry(self, index: int, entry: ReviewEntry) -> None:
        """A decision on other audio or on another source transcript is not applied until the user repeats it."""
        span = entry.key.span
        key = self._make_key(index, "", span)._replace(proposed_text_hash=entry.key.proposed_text_hash)
        source_text = normalize_text(self._recordings[index].text)
        is_in_source = entry.text in source_text if span else entry.text == source_text
        has_new_text = key.source_text_hash != entry.key.source_text_hash and not is_in_source
        if has_new_text and not entry.is_edited and entry.action != Action.DROP:
            return  # the source has the user's newer text
        is_stale = key.audio_hash != entry.key.audio_hash or (has_new_text and entry.action != Action.DROP)
        if is_stale and entry.is_decided:
            entry = entry._replace(action=Action.RECHECK, details=entry.details | {"reason": _STALE_REASON})
        self._previous[index][span] = entry._replace(key=key)

    def _make_key(self, index: int, text: str, span: Span) -> ReviewKey:
        source_text_hash = hash_text(self._recordings[index].text)
        return ReviewKey(self._name_hashes[index], self._hash_audio(index), source_text_hash, hash_text(text), span)

    def _hash_audio(self, index: int) -> str:
        recording = self._recordings[index]
        location: list[object] = [recording.cell, recording.segment, recording.channels]
        if recording.turns:  # several speakers share this file
            location.append((recording.speaker or "").rpartition("/")[2])
        return compute_digest(self._hash_file(recording.audio), *location)[:12]


def read_entries(path: Path) -> list[ReviewEntry]:
    """Raise DataError for the first invalid line: skipping it would discard a correction."""
    entries: dict[tuple[str, tuple[int, int] | None], ReviewEntry] = {}
    for line_number, cells in _read_records(path):
        try:
            entry = _parse_entry(cells)
            if entries.setdefault((entry.key.name_hash, entry.key.span), entry)[:3] != entry[:3]:
                raise DataError("an earlier line has the same clip with another action or text", field="key")
        except DataError as error:
            error.file, error.line, error.kind = str(path), line_number, "review"
            raise
    return list(entries.values())


def format_entries(entries: Sequence[ReviewEntry]) -> bytes:
    """Return the file's content. Excel needs the byte order mark to read UTF-8."""
    names = list(dict.fromkeys([*COLUMNS, *(name for entry in entries for name in entry.details)]))
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, names, quoting=csv.QUOTE_ALL)
    writer.writeheader()
    for entry in entries:
        cells = entry.details | {"action": entry.action, "text": entry.text, "key": entry.key.format_cell()}
        cells["reason"] = escape_control_characters(cells.get("reason", ""))
        writer.writerow(cells | {name: _escape_cell(cells.get(name, "")) for name in ("text", "reason", "audio")})
    return buffer.getvalue().encode("utf-8-sig", errors="replace")


def _hash_file(path: Path) -> str | None:
    with suppress(OSError):  # decoding reports an unreadable file
        return fingerprint_files([path])
    return None


def _hash_names(recordings: Sequence[Recording]) -> list[str]:
    """Return a unique hash for each recording. A manifest may repeat an id."""
    counts: Counter[str] = Counter()
    hashes = []
    for recording in recordings:
        name = str(recording.id)
        counts[name] += 1
        hashes.append(compute_digest(name, counts[name])[:12])
    return hashes


def _get_span(sentence: Recording | None) -> Span:
    if sentence is None:
        return None
    assert sentence.segment is not None
    assert sentence.segment.end is not None
    return round(sentence.segment.start * 1000), round(sentence.segment.end * 1000)


def _describe_location(clip: Recording) -> dict[str, str]:
    start, end = ("" if time is None else f"{time:.2f}" for time in clip.segment or (None, None))
    return {
        "audio": f"{clip.audio}, row {clip.cell.row + 1}" if clip.cell else str(clip.audio),
        "start": start,
        "end": end,
    }


def normalize_text(text: str | None) -> str:
    return normalize_unicode(" ".join((text or "").split()))


def hash_text(text: str | None) -> str:
    return compute_digest(normalize_text(text))[:8]


def _escape_cell(cell: str) -> str:
    """A leading tab makes a spreadsheet keep the cell as text, and is stripped on reading."""
    return f"\t{cell}" if _CONVERTIBLE_PATTERN.fullmatch(cell) else cell


def _parse_entry(cells: dict[str, str]) -> ReviewEntry:
    key_cell, action, text = cells.pop("key"), cells.pop("action").lower(), normalize_text(cells.pop("text"))
    if not (key := ReviewKey.parse_cell(key_cell)):
        reason = f"invalid key {format_value(key_cell)}: restore the cell, and quote a text that contains the delimiter"
        raise DataError(reason, field="key", value=key_cell)
    if action not in list(Action):
        raise DataError(
            f"expected one of {', '.join(Action)}, got {format_value(action)}", field="action", value=action
        )
    entry = ReviewEntry(key, Action(action), text, cells)
    if not text and entry.is_decided and not entry.is_excluded:
        raise DataError("is empty: write the transcript, or set action to drop", field="text")
    return entry


def _read_records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each non-empty record with its first line's number. Lines above the header are skipped."""
    lines = list(io.StringIO(read_text(path)))
    if not "".join(lines).strip():
        return
    header_index, delimiter = _find_header(path, lines)
    reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = header_index + 1
    try:
        header = [name.strip() for name in next(reader)]
        names = [name.lower() if name.lower() in COLUMNS else name for name in header]
        names = [name or f"column {number}" for number, name in enumerate(names, 1)]
        if len(set(names)) < len(names):
            raise csv.Error("two columns have the same name")
        line_number += 1
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(names) :]):
                raise csv.Error(f"{len(cells)} cells for {len(names)} columns")
            if any(cells) and cells != header:
                record = {name: cell for name, cell in zip(names, cells, strict=False) if cell}
                yield line_number, dict.fromkeys(_REQUIRED_COLUMNS, "") | record
            line_number = header_index + reader.line_num + 1
    except csv.Error as error:
        reason = f'invalid CSV ({error}): enclose a text in quotes, and write a quote inside it as ""'
        raise DataError(reason, file=str(path), line=line_number, kind="review") from error


def _find_header(path: Path, lines: Iterable[str]) -> tuple[int, str]:
    """Return the header's line index and its delimiter, which depends on the spreadsheet's locale."""
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            if {name.replace('"', "").strip().lower() for name in line.split(delimiter)}.issuperset(_REQUIRED_COLUMNS):
                return index, delimiter
    raise DataError(f"has no header with the columns {', '.join(_REQUIRED_COLUMNS)}", file=str(path), kind="review")
