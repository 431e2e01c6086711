"""The texts of `generate --texts`: one on each line of a text file, or one in each row."""

from pathlib import Path
from typing import Any

from mlx_cot.corpus.prompts import ROW_SUFFIXES, PromptRow, has_rows, parse_prompt_rows, read_prompt_rows
from mlx_cot.corpus.schema import SourceItem
from mlx_cot.errors import DataError
from mlx_cot.models.base import SpeechModel
from mlx_cot.tokenization.documents import get_display_name, read_text_file, split_lines


def read_text_inputs(path: Path) -> list[PromptRow]:
    """Return the lines or rows of `path`, which may be "-" for standard input. A plain line has no fields."""
    if path.suffix.lower() in ROW_SUFFIXES:
        rows = list(read_prompt_rows(path.expanduser()))
        if not rows:
            raise DataError("holds no rows", file=str(path), kind="empty corpus")
        return rows
    lines = split_lines(read_text_file(path))
    if has_rows(path, lines[0].text):
        items = (SourceItem(line, text.encode()) for text, line in lines)
        return list(parse_prompt_rows(items, get_display_name(path)))
    return [PromptRow(text, line, {}, []) for text, line in lines]


def get_row_conditioning(row: PromptRow, model: SpeechModel) -> dict[str, Any]:
    """Return the `Generator` keywords for the voice of `row`. As in `evaluate`, an unknown speaker is omitted."""
    fields, speakers = row.fields, model.spec.speakers
    if model.capabilities.dialogue:
        return {"voice": fields.get("ref_audio_codes"), "history": row.earlier_turns}
    conditioning: dict[str, Any] = {}
    name, speaker_id = fields.get("speaker"), fields.get("speaker_id")
    if name is not None and str(name) in speakers.values():
        conditioning["speaker"] = str(name)
    elif type(speaker_id) is int and speaker_id in speakers and (name is None or not speakers[speaker_id]):
        conditioning["speaker"] = speaker_id
    if model.capabilities.prosody_vector and "prosody_vec" in fields:
        conditioning["prosody"] = fields["prosody_vec"]
    return conditioning
