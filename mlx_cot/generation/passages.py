"""A document as a list of passages to speak: its sentences, each with the pause before it."""

from collections.abc import Iterable
from typing import NamedTuple

from mlx_cot.errors import DataError
from mlx_cot.tokenization.documents import TextBlock
from mlx_cot.tokenization.sentences import PAUSE_MARK, split_at_pause_marks, split_sentences
from mlx_cot.tokenization.words import NON_SPEECH_TAG, is_spoken, list_plan_words

SENTENCE_PAUSE_SECONDS, PARAGRAPH_PAUSE_SECONDS, SECTION_PAUSE_SECONDS = 0.35, 0.9, 1.8


class Passage(NamedTuple):
    """A sentence, or its part between pause marks. `line` is where it starts in the document."""

    text: str
    line: int
    pause_seconds: float  # before it


def split_passages(
    paragraphs: Iterable[TextBlock], file: str, language: str, speed: float
) -> tuple[list[Passage], float]:
    """Return the passages of `paragraphs`, and the seconds of the pause marks after the last one.

    A paragraph of only symbols, such as "* * *", is a section break. Pause marks replace the default pause.
    """
    passages: list[Passage] = []
    default_seconds = marked_seconds = 0.0
    has_mark = False
    for paragraph, line in paragraphs:
        untagged_text = NON_SPEECH_TAG.sub("", paragraph)
        if untagged_text.strip() and not any(map(is_spoken, untagged_text)):
            default_seconds, paragraph = SECTION_PAUSE_SECONDS, " ".join(m[0] for m in PAUSE_MARK.finditer(paragraph))
        default_seconds = max(default_seconds, PARAGRAPH_PAUSE_SECONDS)
        try:
            parts = list(split_at_pause_marks(paragraph))
        except ValueError as error:
            raise DataError(str(error), file=file, line=line, kind="text") from error
        for number, (part, seconds) in enumerate(parts, 1):
            for sentence in split_sentences(part, language):
                if list_plan_words(sentence):
                    pause_seconds = marked_seconds if has_mark else default_seconds / speed * bool(passages)
                    first_line = line + sentence[: len(sentence) - len(sentence.lstrip())].count("\n")
                    passages.append(Passage(" ".join(sentence.split()), first_line, pause_seconds))
                    default_seconds, marked_seconds, has_mark = SENTENCE_PAUSE_SECONDS, 0.0, False
                line += sentence.count("\n")
            marked_seconds, has_mark = marked_seconds + seconds, has_mark or number < len(parts)
    if not passages:
        raise DataError("has no word to speak", file=file, kind="empty corpus")
    return passages, marked_seconds
