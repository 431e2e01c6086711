"""Reading of rows' texts without opening a corpus, so the rows need no codes."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from mlx_cot.corpus.jsonl import parse_line
from mlx_cot.corpus.reader import read_file
from mlx_cot.corpus.schema import SourceItem, make_missing_field_error, merge_published_meta, to_json_value
from mlx_cot.errors import DataError, format_value

ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".gz", ".parquet")

_FIELDS = ("prompt", "speaker", "speaker_id", "prosody_vec", "meta", "conversations", "ref_audio_codes")


class PromptRow(NamedTuple):
    """A row's `fields`, its `line`, and its `text`: the prompt, or the last assistant turn's text."""

    text: str
    line: int
    fields: dict[str, Any]
    earlier_turns: list[Any]


def has_rows(path: Path, head: str) -> bool:
    """Return whether `path`, whose content starts with `head`, has rows and not one text on each line."""
    if path.suffix.lower() in (".csv", ".tsv"):  # its ids and headers would be synthesized
        raise DataError("is a table: pass a corpus, or a file with one text per line", file=str(path))
    return path.suffix.lower() in ROW_SUFFIXES or bool(re.match(r'\ufeff?\s*\{\s*"', head))


def read_prompt_rows(path: Path) -> Iterator[PromptRow]:
    """Yield the rows of a JSONL or Parquet file."""
    return parse_prompt_rows((item for chunk in read_file(path, _FIELDS) for item in chunk.items), str(path))


def is_dialogue_file(path: Path) -> bool:
    """Return whether the first valid row of the file at `path` is a conversation."""
    with suppress(DataError):  # opening the corpus reports it
        for _, content in islice((item for chunk in read_file(path, ["conversations"]) for item in chunk.items), 100):
            with suppress(DataError):
                record = parse_line(content) if isinstance(content, bytes) else content
                if isinstance(record, Mapping):
                    return record.get("conversations") is not None and "speech_tokens" not in record
    return False


def parse_prompt_rows(items: Iterator[SourceItem], file: str) -> Iterator[PromptRow]:
    line = None
    try:
        for line, content in items:
            yield _parse_row(content, line)
    except DataError as error:
        error.file, error.line = file, error.line or line
        raise


def _parse_row(content: Any, line: int) -> PromptRow:
    if isinstance(content, DataError):
        raise content
    record = parse_line(content) if isinstance(content, bytes) else content
    if not isinstance(record, Mapping):
        raise DataError(f"a row must be an object, not {format_value(record)}", kind="wrong type")
    record = merge_published_meta(record)
    fields = {name: to_json_value(record[name]) for name in _FIELDS if record.get(name) is not None}
    text, earlier_turns = fields.get("prompt"), []
    if isinstance(turns := fields.get("conversations"), list):
        for index, turn in enumerate(turns):
            if isinstance(turn, Mapping) and str(turn.get("role")).lower() == "assistant":
                text, earlier_turns = turn.get("text"), turns[:index]
    if text is None:
        raise make_missing_field_error("prompt", record)
    if not isinstance(text, str):
        raise DataError(f"must be text, not {format_value(text)}", field="prompt", kind="wrong type")
    return PromptRow(text, line, fields, earlier_turns)
