"""Detects a plan whose `word` labels are not the words of its prompt, as after a manual edit of the prompt.

Aligners tokenize and normalize text differently, so both sides are reduced to runs of letters and digits, without case
or accents. Non-speech tags and parentheses are optional, and a number or a symbol may be spelled out in the plan.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import filterfalse, groupby
from typing import Any, NamedTuple

from mlx_cot.errors import DataError, format_value

MISMATCH_KIND = "plan words differ from prompt"

_EDGE_PUNCTUATION = ".,;:!?\"'"
_SYMBOLS = "&%+=@#*$£€"
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff"  # one token for each character
_TOKEN = re.compile(rf"[{_SYMBOLS}{_UNSPACED}]|\d+|[^\s\d\-{_SYMBOLS}{_UNSPACED}]+")
_DELIMITERS = ("[]", "<>", "()", "{}", "**", "（）", "【】", "［］")
# A lookahead finds overlapping spans too, so unbalanced delimiters cannot hide a tag.
_DELIMITED_SPAN = re.compile(
    "(?=({}))".format(
        "|".join(f"{re.escape(pair[0])}[^{re.escape(pair)}]+{re.escape(pair[1])}" for pair in _DELIMITERS)
    )
)
_UNKNOWN_WORD_LABELS = ("<unk>", "[unk]")
_MAX_SPELLED_TOKENS = 4  # for each digit or symbol, as in "seven hundred thousand and"


class _CharacterMap(dict[int, str]):
    """A `str.translate` table that folds case, deletes accents and apostrophes, and maps punctuation to a hyphen."""

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        if unicodedata.combining(character) or character in "'`\u2018\u2019\u02bc" or 0xFE00 <= code_point <= 0xFE0F:
            replacement = ""
        elif unicodedata.category(character)[0] in "LMN":
            folded = unicodedata.normalize("NFKD", character).casefold()
            replacement = "".join(part for part in folded if unicodedata.category(part)[0] in "LMN")
            replacement = "".join(filterfalse(unicodedata.combining, replacement))
        else:
            replacement = character if character.isspace() or character in _SYMBOLS else "-"
        self[code_point] = replacement
        return replacement


_CHARACTER_MAP = _CharacterMap()


class _Token(NamedTuple):
    text: str
    starts_word: bool  # false for "known" in "well-known"
    is_optional: bool


def find_plan_mismatch(prompt: str, labels: Sequence[Any], field: str) -> DataError | None:
    """Return an error if `labels` are not the words of `prompt`. Labels that are not all strings are not compared.

    >>> find_plan_mismatch("Re-enter 21 [beep].", ["re", "enter", "twenty", "one"], "plan")
    >>> find_plan_mismatch("Good night.", ["Good", "knight"], "plan").value
    'knight'
    """
    words = prompt.split()
    if labels in (words, [word.strip(_EDGE_PUNCTUATION) for word in words]):
        return None
    if not any(labels) or not all(isinstance(label, str) for label in labels):
        return None
    indexed_tokens = [(index, token) for index, label in enumerate(labels) for token in _tokenize_label(label)]
    matched_count, is_match = _match_tokens(list(_tokenize_prompt(prompt)), [token for _, token in indexed_tokens])
    if is_match:
        return None
    if matched_count < len(indexed_tokens):
        index = indexed_tokens[matched_count][0]
        label, location = labels[index], f"has {format_value(labels[index])} at index {index}"
    else:
        label, location = labels[-1], f"ends at {format_value(labels[-1])}"
    reason = f"{location}, which does not match the prompt {format_value(prompt)}: realign the row, or remove its plan"
    return DataError(reason, field=field, value=label, kind=MISMATCH_KIND)


def _tokenize_text(text: str, is_optional: bool, starts_word: bool = True) -> Iterator[_Token]:
    for word in text.translate(_CHARACTER_MAP).split():
        for index, token in enumerate(_TOKEN.findall(word)):
            yield _Token(token, starts_word and index == 0, is_optional)
        starts_word = True


def _tokenize_prompt(prompt: str) -> Iterator[_Token]:
    optional_indices = {index for match in _DELIMITED_SPAN.finditer(prompt) for index in range(*match.span(1))}
    for is_optional, group in groupby(range(len(prompt)), optional_indices.__contains__):
        indices = list(group)
        yield from _tokenize_text(prompt[indices[0] : indices[-1] + 1], is_optional, starts_word=indices[0] == 0)


def _tokenize_label(label: str) -> Iterator[_Token]:
    if label.casefold() in _UNKNOWN_WORD_LABELS:
        return iter([_Token("", starts_word=True, is_optional=True)])
    return _tokenize_text(label, is_optional=label[:1] + label[-1:] in _DELIMITERS)


def _match_tokens(prompt_tokens: list[_Token], plan_tokens: list[_Token]) -> tuple[int, bool]:
    """Return the longest prefix of `plan_tokens` that matches, and whether both sequences match to their ends."""
    pending, visited = [(0, 0)], {(0, 0)}
    while pending:
        prompt_index, plan_index = pending.pop()
        if (prompt_index, plan_index) == (len(prompt_tokens), len(plan_tokens)):
            return plan_index, True
        for prompt_step, plan_step in _list_steps(prompt_tokens, prompt_index, plan_tokens, plan_index):
            if (state := (prompt_index + prompt_step, plan_index + plan_step)) not in visited:
                visited.add(state)
                pending.append(state)
    return max(plan_index for _, plan_index in visited), False


def _list_steps(
    prompt_tokens: list[_Token], prompt_index: int, plan_tokens: list[_Token], plan_index: int
) -> Iterator[tuple[int, int]]:
    """Yield each way to continue a match, as the numbers of prompt tokens and plan tokens that it consumes."""
    actual = plan_tokens[plan_index] if plan_index < len(plan_tokens) else None
    if actual and actual.is_optional:
        yield 0, 1
    if prompt_index == len(prompt_tokens):
        return
    expected = prompt_tokens[prompt_index]
    is_symbol = expected.text in _SYMBOLS
    if expected.is_optional or is_symbol:
        yield 1, 0
    if actual is None:
        return
    if actual.text in (expected.text, ""):
        if actual.starts_word or not expected.starts_word:  # one label cannot span two words of the prompt
            yield 1, 1
    elif expected.text.isdecimal() or (is_symbol and not expected.is_optional):
        has_suffix = prompt_index + 1 < len(prompt_tokens) and not prompt_tokens[prompt_index + 1].starts_word
        spelled_tokens = plan_tokens[plan_index : plan_index + _MAX_SPELLED_TOKENS * len(expected.text)]
        for count, token in enumerate(spelled_tokens, 1):
            if token.text.isdecimal():
                break
            yield 1, count
            if has_suffix:
                yield 2, count  # "21st" is "twenty first"
