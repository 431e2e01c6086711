"""Text normalization of a row: its prompt passes through the front end, and its plan follows the words."""

from collections.abc import Sequence

import msgspec

from mlx_cot.corpus.plan_schema import ParsedPlan, PlanWordFields, read_plan
from mlx_cot.corpus.schema import MAX_FRAMES, MAX_TEXT_CHARACTERS
from mlx_cot.errors import DataError
from mlx_cot.plan import BIN_FRAMES, divide_frames, get_duration_bin
from mlx_cot.tokenization.front_end import SpokenText, TextFrontEnd, is_plain_text
from mlx_cot.tokenization.words import list_plan_words


def normalize_row(prompt: str, plan: ParsedPlan, language: str, plan_field: str) -> tuple[str, ParsedPlan]:
    """Return the spoken form of `prompt`, and `plan` with one entry for each of its words.

    The entry of a written word is divided among its spoken words. An entry's `spoken` replaces the default reading.
    """
    entries = () if plan.mismatch else plan.entries
    spoken_forms = {
        index: entry.spoken for index, entry in enumerate(entries) if isinstance(entry.spoken, str) and entry.spoken
    }
    if not spoken_forms and is_plain_text(prompt):
        return prompt, plan
    for splits_compounds in (False, True):
        if len(list_plan_words(prompt, splits_compounds)) == len(entries):
            front_end = TextFrontEnd(language=language, splits_compounds=splits_compounds)
            spoken = front_end.convert_text(prompt, spoken_forms=spoken_forms)
            if entries and spoken.origins != list(range(len(entries))):
                plan = read_plan(_divide_entries(entries, spoken), plan_field, spoken.text)._replace(error=plan.error)
            break
    else:  # the plan has other words, such as the spoken ones
        spoken = TextFrontEnd(language=language).convert_text(prompt)
    if len(spoken.text) > MAX_TEXT_CHARACTERS:
        reason = f"has {len(spoken.text):,} characters when spelled out, over the limit of {MAX_TEXT_CHARACTERS:,}"
        raise DataError(reason, field="prompt", kind="limit")
    return spoken.text, plan


def _divide_entries(entries: Sequence[PlanWordFields], spoken: SpokenText) -> list[PlanWordFields]:
    divided = []
    for written_indices, words in spoken.group_words():
        group = [entries[index] for index in written_indices]
        first, weights = group[0], [len(word) for word in words]
        if len(group) == len(words) == 1:
            divided.append(msgspec.structs.replace(first, word=None))
            continue
        total_frames = min(sum(entry.dur_frames or BIN_FRAMES[entry.dur_bin] for entry in group), MAX_FRAMES)
        total_seconds, start = sum(entry.dur_s or 0 for entry in group), first.start_frame
        for weight, frames in zip(weights, divide_frames(total_frames, weights), strict=True):
            entry = msgspec.structs.replace(first, word=None, dur_bin=get_duration_bin(frames), start_frame=start)
            if first.dur_frames is None:
                entry.dur_s = total_seconds * weight / sum(weights)
            else:
                entry.dur_frames = frames
            divided.append(entry)
            start = start + frames if type(start) in (int, float) else None
    return divided
