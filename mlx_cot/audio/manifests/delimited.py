"""Parse CSV, TSV and pipe-delimited manifests, inferring the delimiter and, without a header, the columns."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path

from mlx_cot.audio.manifests.paths import AudioPathResolver, normalize_name
from mlx_cot.audio.manifests.schema import (
    AUDIO_KEYS,
    IGNORED_COLUMN,
    ColumnMapping,
    NumberedRecord,
    Record,
    canonicalize_key,
)
from mlx_cot.errors import DataError, format_value
from mlx_cot.runtime.files import read_text

MAX_CHANGED_WORD_FRACTION = 0.2  # between a text and its normalized form
MIN_COMMON_WORDS = 3  # between the two, in a manifest whose other lines have no third cell

_DELIMITERS = "|\t,;"
_MAX_HEADER_LINE = 10  # title lines may precede the header
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
_TOKEN = re.compile(r"\w+\.?|[$£€%&+=@#*°]")
_ABBREVIATION = r"(?i:[^\W\daeiouy]+|co|gen|rev|hon|maj|capt|col|esq|messrs|prof|no|vol|etc|ave|oz|i|e)\.|Mrs?|Dr|St"
_EXPANDABLE_TOKEN = re.compile(rf".*\d.*|\W|[A-Z]{{2,5}}\.?|{_ABBREVIATION}")  # number, symbol, acronym, abbreviation
_SPEAKER_NAME = re.compile(r"[\w.'-]*\w(?: [\w.'-]*\w){0,2}")

CellsByLine = dict[int, list[str]]


def read_delimited(path: Path, columns: ColumnMapping) -> tuple[list[NumberedRecord], bool]:
    """Return the manifest's records, and whether it is LJSpeech-style: pipe-delimited or without a header."""
    lines = _undo_spreadsheet_export(read_text(path).split("\n"))
    text = "\n".join(lines)
    audio_columns = {*AUDIO_KEYS, "id", columns.renames.get("audio")}
    for line_number, line in enumerate(lines[:_MAX_HEADER_LINE], 1):
        for delimiter in _DELIMITERS:
            names = [name.strip().strip('"') for name in line.split(delimiter)]
            is_delimiter = len(names) > 1 or not any(other in text for other in _DELIMITERS)
            has_audio_column = any(canonicalize_key(name) in audio_columns for name in names)
            if is_delimiter and has_audio_column and not AudioPathResolver(path.parent, names[:1]).find_files(names[0]):
                rows = _split_rows(path, lines, delimiter, first_line=line_number)
                return list(_parse_with_header(path, rows, columns)), delimiter == "|"
    return _parse_without_header(path, lines, columns), True


def _parse_with_header(path: Path, rows: CellsByLine, columns: ColumnMapping) -> Iterator[NumberedRecord]:
    header = rows.pop(min(rows))
    names = list(columns.positional) or [name or IGNORED_COLUMN for name in header]
    if duplicates := [name for name in names if name != IGNORED_COLUMN and names.count(name) > 1]:
        hint = "rename one, or name all columns in order with --columns"
        raise DataError(f"has two columns named {format_value(duplicates[0])}: {hint}", file=str(path))
    for line_number, cells in rows.items():
        if cells != header:  # concatenated manifests repeat it
            yield line_number, _build_record(names, cells)


def _parse_without_header(path: Path, lines: list[str], columns: ColumnMapping) -> list[NumberedRecord]:
    delimiter = _infer_delimiter(lines)
    rows = _split_rows(path, lines, delimiter, first_line=1)
    names = list(columns.positional)
    if not names:
        return list(_infer_records(path, rows, lines, delimiter))
    if names[-1] == "text" and delimiter == "|":  # the last cell then extends to the end of its line
        for line_number, cells in rows.items():
            if len(cells) > len(names):
                rows[line_number] = _split_cells(lines[line_number - 1], delimiter, max_splits=len(names) - 1)
    return [(line_number, _build_record(names, cells)) for line_number, cells in rows.items()]


def _infer_delimiter(lines: list[str]) -> str:
    non_empty_lines = [line for line in lines if line.strip(_DELIMITERS + " ")]
    for delimiter in "|\t":
        if sum(delimiter in line for line in non_empty_lines) >= len(non_empty_lines) / 2:
            return delimiter
    first_separators = [match[0] for line in non_empty_lines if (match := re.search("[,;]", line))]
    return max(",;", key=first_separators.count)


def _build_record(names: list[str], cells: list[str]) -> Record | DataError:
    if len(cells) > len(names):
        reason = f"has {len(cells)} cells for {len(names)} columns: quote any text that contains the delimiter"
        return _create_row_error(reason, cells)
    padded = cells + [""] * (len(names) - len(cells))
    return {name: cell or None for name, cell in zip(names, padded, strict=True) if name != IGNORED_COLUMN}


def _create_row_error(reason: str, cells: list[str]) -> DataError:
    """The error's `value` is `cells`, so that the row's audio file is not also reported as unlisted."""
    return DataError(reason, value=cells, kind="unmatched")


# Cells and quoting


def _split_rows(path: Path, lines: list[str], delimiter: str, first_line: int) -> CellsByLine:
    """Return the cells of each non-empty row from `first_line` on, without trailing empty cells."""
    lines = lines[first_line - 1 :]
    if delimiter in "|\t" and not _has_spreadsheet_quoting(lines, delimiter):
        rows = {line_number: _split_cells(line, delimiter) for line_number, line in enumerate(lines, first_line)}
    else:
        rows = dict(_parse_csv_rows(path, lines, delimiter, first_line))
    return {line_number: _strip_padding(cells) for line_number, cells in rows.items() if any(cells)}


def _strip_padding(cells: list[str]) -> list[str]:
    return cells[: max(index for index, cell in enumerate(cells) if cell) + 1]


def _parse_csv_rows(path: Path, lines: list[str], delimiter: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = first_line
    try:
        for cells in reader:
            yield line_number, [cell.strip() for cell in cells]
            line_number = first_line + reader.line_num
    except csv.Error as error:
        hint = "quote the whole cell, and double the quotes inside it"
        raise DataError(f"is not valid CSV ({error}): {hint}", file=str(path), line=line_number) from error


def _split_cells(line: str, delimiter: str, max_splits: int = -1) -> list[str]:
    """Quotes are literal, as in LJSpeech and Common Voice, unless the id is quoted too or inner quotes are doubled."""
    cells = [cell.strip() for cell in line.split(delimiter, max_splits)]
    is_id_quoted = _QUOTED_CELL.fullmatch(cells[0])
    for index, cell in enumerate(cells):
        match = _QUOTED_CELL.fullmatch(cell)
        if match and (is_id_quoted or '""' in match[1]):
            cells[index] = match[1].replace('""', '"')
    return cells


def _has_spreadsheet_quoting(lines: list[str], delimiter: str) -> bool:
    """Return whether exactly the cells with a quote, a line break or (in Excel's TSV) a comma are quoted."""
    text = "\n".join(lines)
    quoted_cell = re.compile(rf"(?<![^{delimiter}\n]){_QUOTED_CELL.pattern}(?![^{delimiter}\n])")
    contents = quoted_cell.findall(text)
    remainder = quoted_cell.sub("", text)
    if not contents or '"' in remainder:
        return False
    needs_quotes = re.compile(r'["\n,;]' if delimiter == "\t" and "," not in remainder else r'["\n]')
    return all(needs_quotes.search(content) and delimiter not in content for content in contents)


def _undo_spreadsheet_export(lines: list[str]) -> list[str]:
    """Restore `id|text` lines that a spreadsheet split at commas or semicolons and then saved as CSV.

    It pads every row to the same cell count and quotes some cells: `a|Hi.,` and `"b|A ""big"" one", Al.`
    """
    for separator in ",;":
        rows = {index: _parse_csv_line(line, separator) for index, line in enumerate(lines) if line.strip()}
        records = {index: cells for index, cells in rows.items() if cells and re.search(r".[|\t]", cells[0])}
        if len(records) < sum(bool(line.strip(_DELIMITERS + " ")) for line in lines) / 2 or not records:
            continue
        [(width, count)] = Counter(map(len, records.values())).most_common(1)
        evidence = re.compile(rf'^"|{separator}"[^"]*""|[.!?"{separator}]{separator}$')
        is_export = count > len(records) / 2 and any(evidence.search(lines[index]) for index in records)
        # A quoted phrase may end in a comma, so uneven rows need evidence that prose cannot produce.
        if count < len(records) or width == 1:
            is_export &= any(lines[index].endswith(separator * 2) for index in records)
        elif count > 1:
            is_export |= 0 < sum(not cells[-1] for cells in records.values()) < count
        restored = {
            index: separator.join(_strip_padding(cells))
            for index, cells in records.items()
            if lines[index].startswith('"') or (is_export and len(cells) == width)
        }
        if restored:
            return [
                restored.get(index, line) if line.strip(separator + '"') else "" for index, line in enumerate(lines)
            ]
    return lines


def _parse_csv_line(line: str, separator: str) -> list[str] | None:
    try:
        return next(csv.reader([line], delimiter=separator, strict=True))
    except csv.Error:
        return None


# Column inference without a header


def _infer_records(path: Path, rows: CellsByLine, lines: list[str], delimiter: str) -> Iterator[NumberedRecord]:
    """Recognize `id|text`, `id|text|normalized text`, `id|speaker|text` and `id|text|speaker number`."""
    if not rows:
        return
    _validate_first_row(path, rows)
    [(column_count, _)] = Counter(min(len(cells), 4) for cells in rows.values()).most_common(1)
    three_cell_rows = [cells for cells in rows.values() if len(cells) == 3]
    has_third_column = len(three_cell_rows) > len(rows) / 2 and column_count == 3
    ambiguous_lines = {
        line_number
        for line_number, cells in rows.items()
        if _is_ambiguous_row(cells, lines[line_number - 1], has_third_column)
    }
    is_mostly_ambiguous = len(ambiguous_lines) > len(rows) / 2
    names = _infer_speaker_columns(three_cell_rows, is_mostly_ambiguous) if has_third_column else None
    if column_count == 1 or (is_mostly_ambiguous and not names):
        line_number = min(ambiguous_lines or rows)
        preview = ", ".join(
            f"{position}: {format_value(cell)}" for position, cell in enumerate(rows[line_number][:10], 1)
        )
        hint = "name them in order, as in --columns audio,speaker,text or audio,text,- (- ignores a column)"
        reason = f"has no header, and its columns are ambiguous ({preview}): {hint}"
        raise DataError(reason, file=str(path), line=line_number)
    expected_form = delimiter.join(names or ["id", "text"]).replace("\t", "<tab>")
    for line_number, cells in rows.items():
        if names and len(cells) == len(names):
            yield line_number, dict(zip(names, cells, strict=True))
        elif not names and len(cells) > 1 and line_number not in ambiguous_lines:
            yield line_number, {"audio": cells[0], "text": cells[-1]}
        else:
            hint = f": if {delimiter!r} is part of the text, remove it or pass --columns" if len(cells) > 2 else ""
            yield line_number, _create_row_error(f"does not match {expected_form}{hint}", cells)


def _validate_first_row(path: Path, rows: CellsByLine) -> None:
    """Raise DataError if the first row is a header of unrecognized column names."""
    line_number, first_row = next(iter(rows.items()))
    resolver = AudioPathResolver(path.parent, [cells[0] for cells in rows.values()])
    resembles_header = len(first_row) > 1 and all(re.fullmatch(r"[^\W\d]+( \w+)?", cell) for cell in first_row)
    if resembles_header and not resolver.find_files(first_row[0]):
        reason = f"has no recognized audio column. Its columns are {', '.join(map(format_value, first_row))}"
        raise DataError(f"{reason}: pass --columns audio=NAME,text=NAME", file=str(path), line=line_number)


def _infer_speaker_columns(rows: list[list[str]], is_mostly_ambiguous: bool) -> list[str] | None:
    """Return the names of three columns if one holds speakers. A word in the last may be an emotion or a language."""
    _, second_cells, third_cells = zip(*rows, strict=True)

    def has_repeated_speakers(speakers: tuple[str, ...], texts: tuple[str, ...]) -> bool:
        return len(set(zip(speakers, map(str.casefold, texts), strict=True))) >= 1.5 * len(set(speakers))

    is_third_numeric = all(map(str.isdecimal, third_cells))
    if all(_SPEAKER_NAME.fullmatch(normalize_name(cell)) for cell in second_cells) and not is_third_numeric:
        is_word_then_sentence = all(" " not in cell for cell in second_cells) and all(
            " " in cell for cell in third_cells
        )
        if has_repeated_speakers(second_cells, third_cells) or (is_mostly_ambiguous and is_word_then_sentence):
            return ["audio", "speaker", "text"]
    if is_mostly_ambiguous and is_third_numeric and has_repeated_speakers(third_cells, second_cells):
        return ["audio", "text", "speaker"]
    return None


def _is_ambiguous_row(cells: list[str], line: str, has_third_column: bool) -> bool:
    """Return whether the last cell may be only a part of the transcript."""
    texts = cells[1:]
    if len(texts) != 2 or not all(texts):
        return len(texts) > 2
    text, normalized_text = texts
    if text == normalized_text:
        return False
    id_cell, text_cell, *_ = line.split("|") if line.count("|") > 1 else ("", "")
    has_prose_spacing = text_cell.endswith(" ") and not id_cell.endswith(" ")
    if has_prose_spacing or not _is_normalized_form(text, normalized_text):
        return True
    common_words = set(text.casefold().split()) & set(normalized_text.casefold().split())
    return not has_third_column and len(common_words) < MIN_COMMON_WORDS


def _is_normalized_form(text: str, normalized_text: str) -> bool:
    """Return whether the texts differ only by text normalization, up to MAX_CHANGED_WORD_FRACTION of the words."""
    tokens = _TOKEN.findall(text)
    source = [token.rstrip(".").casefold() for token in tokens]
    target = [token.rstrip(".").casefold() for token in _TOKEN.findall(normalized_text)]
    matcher = SequenceMatcher(None, source, target, autojunk=False)
    changed_count = 0
    for _, start, stop, target_start, target_stop in matcher.get_opcodes():
        replacement = "".join(target[target_start:target_stop])
        if "".join(source[start:stop]) == replacement:
            continue
        plain_word_count = sum(not _EXPANDABLE_TOKEN.fullmatch(token) for token in tokens[start:stop])
        has_expandable_token = plain_word_count < stop - start
        if has_expandable_token and replacement and not re.search(r"\d", replacement):
            changed_count += plain_word_count
        else:
            changed_count += max(stop - start, target_stop - target_start)
    return changed_count <= MAX_CHANGED_WORD_FRACTION * len(tokens)
