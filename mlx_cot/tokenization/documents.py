"""Reading of text files: one text on each line, or a document of paragraphs in plain text or Markdown."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mlx_cot.errors import DataError
from mlx_cot.runtime.files import STANDARD_STREAM, decode_text, read_text

MARKDOWN_SUFFIXES = (".md", ".markdown")

_PARAGRAPH = re.compile(r"\S.*(?:\n[^\S\n]*\S.*)*")
_FRONT_MATTER = re.compile(r"\A---\n(?:[\w-]+:.*\n)(?:.*\n)*?(?:---|\.\.\.)\n")


class TextBlock(NamedTuple):
    """A paragraph or a line of a file, and the number of its first line, counted from 1."""

    text: str
    line: int


def read_text_file(path: Path) -> str:
    """Return the content of the UTF-8 file `path`, or of standard input for "-". It must not be blank."""
    if path == STANDARD_STREAM:
        content = decode_text(sys.stdin.buffer.read(), get_display_name(path), kind="encoding")
    else:
        content = read_text(path.expanduser(), kind="encoding")
    if "\0" in content:  # UTF-16 without a byte order mark is also valid UTF-8
        raise DataError("contains NUL: save it as UTF-8 text", file=get_display_name(path), kind="encoding")
    if not content.strip():
        raise DataError("holds no text", file=get_display_name(path), kind="empty corpus")
    return content


def read_lines(path: Path) -> list[str]:
    """Return the non-blank lines of `read_text_file`, stripped."""
    return [block.text for block in split_lines(read_text_file(path))]


def get_display_name(path: Path) -> str:
    return "standard input" if path == STANDARD_STREAM else str(path)


def split_lines(content: str) -> list[TextBlock]:
    """Return the non-blank lines of `content`, stripped."""
    return [TextBlock(line.strip(), number) for number, line in enumerate(content.split("\n"), 1) if line.strip()]


def split_paragraphs(content: str, is_markdown: bool = False) -> list[TextBlock]:
    """Return the paragraphs of a document, with its line breaks.

    In plain text, blank lines separate them. In Markdown, each heading, list item and table row is one too, and code
    blocks, HTML, images, link targets and front matter are omitted.
    """
    if is_markdown:
        return list(_parse_markdown(content))
    blocks, line, offset = [], 1, 0
    for paragraph in _PARAGRAPH.finditer(content):
        line, offset = line + content.count("\n", offset, paragraph.start()), paragraph.start()
        blocks.append(TextBlock(paragraph[0], line))
    return blocks


def _parse_markdown(content: str) -> Iterator[TextBlock]:
    from markdown_it import MarkdownIt

    content = _FRONT_MATTER.sub(lambda match: "\n" * match[0].count("\n"), content)
    cells: list[str] | None = None  # of the current table row
    line = 1
    for token in MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(content):
        line = token.map[0] + 1 if token.map else line
        if token.type == "tr_open":
            cells = []
        elif token.type == "tr_close":
            yield TextBlock(", ".join(filter(None, cells or ())), line)
            cells = None
        elif token.type == "inline" and cells is not None:
            cells.append(_join_inline_text(token))
        elif token.type == "inline":
            yield TextBlock(_join_inline_text(token), line)
        elif token.type == "hr":
            yield TextBlock("***", line)


def _join_inline_text(token: Any) -> str:
    pieces = []
    for child in token.children:
        if child.type in ("text", "code_inline"):
            pieces.append(child.content)
        elif child.type in ("softbreak", "hardbreak"):
            pieces.append("\n")
        elif child.type == "html_inline" and child.content.lower().startswith("<br"):
            pieces.append(" ")
    return "".join(pieces)
