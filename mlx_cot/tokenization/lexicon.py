"""A pronunciation lexicon: the user's respellings of names and other words."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from mlx_cot.errors import DataError, format_value
from mlx_cot.runtime.files import read_text
from mlx_cot.tokenization.words import UNSPACED, normalize_unicode

type LexiconSource = Lexicon | Mapping[str, str] | str | os.PathLike[str]

_WORD_CHARACTER = rf"[^\W_{UNSPACED}]"
_ENTRY = re.compile(r"(.+?)\s*[=\t]\s*(.+)")


class Lexicon:
    """Maps written forms to spoken ones. It matches whole words, longest first, and a lowercase entry in any case."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        for written, spoken in entries.items():
            if not (isinstance(written, str) and isinstance(spoken, str) and written.strip()):
                raise ValueError(f"lexicon must map words to their respellings, got {format_value({written: spoken})}")
        self._entries = {_get_entry_key(written): normalize_unicode(spoken) for written, spoken in entries.items()}
        keys = sorted(self._entries, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(_build_pattern, keys)))

    def __len__(self) -> int:
        return len(self._entries)

    def find_matches(self, text: str) -> Iterator[tuple[int, int, str]]:
        """Yield the start, stop and spoken form of each entry that occurs in `text`."""
        for match in self._pattern.finditer(text) if self._entries else ():
            key = _get_entry_key(match[0])
            yield *match.span(), self._entries.get(key, self._entries.get(key.lower(), match[0]))


def load_lexicon(source: LexiconSource) -> Lexicon:
    """Return the lexicon of a dict, or of a UTF-8 file with one `written = spoken` entry on each line."""
    if isinstance(source, Lexicon | Mapping):
        return source if isinstance(source, Lexicon) else Lexicon(source)
    entries: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, read_text(Path(source).expanduser()).split("\n")), 1):
        if not line or line.startswith("# "):
            continue
        if not (entry := _ENTRY.fullmatch(line)):
            reason = f"{format_value(line)} is not an entry such as 'Siobhan = shiv awn'"
        elif entries.setdefault(_get_entry_key(entry[1]), entry[2]) != entry[2]:
            reason = f"{format_value(entry[1])} already has another spoken form"
        else:
            continue
        raise DataError(reason, file=os.fspath(source), line=number, kind="lexicon")
    return Lexicon(entries)


def _get_entry_key(written: str) -> str:
    return " ".join(normalize_unicode(written).replace("’", "'").split())


def _build_pattern(key: str) -> str:
    pattern = r"\s+".join(map(re.escape, key.split())).replace("'", "['’]")
    before = f"(?<!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, key[0]) else ""
    after = f"(?!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, key[-1]) else ""
    return f"{before}(?{'i' * key.islower()}:{pattern}){after}"
