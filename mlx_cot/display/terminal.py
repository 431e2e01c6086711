"""Terminal renderers. User text is always wrapped in `Text`, so rich never parses it as markup."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from mlx_cot.datasets.dataset import Dataset
from mlx_cot.display.evaluation import EvaluationDetails, MetricTable
from mlx_cot.display.row import RowCheck, RowDetails, TokenDetails
from mlx_cot.display.runs import RunDetails
from mlx_cot.display.summaries import BatchDetails, IteratorDetails
from mlx_cot.errors import escape_control_characters
from mlx_cot.layouts.base import Region

_LABEL_WIDTH = 10
_MAX_STRIPS = 4
_COLUMN_GAP, _MAX_LABEL_WIDTH = 3, 22  # in an evaluation's tables; no number is wider
_CELLS = np.array(list("0123456789EB."))  # indexed by a code's decile, or by EOS, BOS and EMPTY


def render_row(details: RowDetails, width: int) -> Iterator[RenderableType]:
    yield from _render_heading(details.title, details.summary_items, details.checks)
    table = _create_table(">positions", "region", ">weight", "label", "tokens")
    for group in details.groups:
        tokens = "".join(map(_format_token, group.tokens))
        name = Text(group.region.title, group.region.color)
        tokens = tokens.replace("[PW]", " [PW]") if group.region == Region.PLAN else tokens  # so that lines wrap well
        table.add_row(_format_span(group.start, group.stop), name, group.weight, group.label, Text(tokens))
    yield table
    yield from _render_codes(details, max(8, width - _LABEL_WIDTH))
    if details.words:
        table = _create_table(">word", "", ">pitch", ">duration", ">energy", ">planned", ">scheduled", ">positions")
        for word in details.words:
            bins = ("unvoiced" if word.pitch < 0 else word.pitch, word.duration_bin, word.energy)
            span = _format_span(word.start, word.stop) if word.stop else "none"
            cells = (word.number, word.text, *bins, word.duration, word.stop - word.start, span)
            table.add_row(*(Text(str(cell)) for cell in cells))
        yield table


def _format_token(token: TokenDetails) -> str:
    repeats = f" x{token.repeats} " if token.repeats > 1 else ""
    label = f"(label {token.label})" if token.label else ""
    return token.text + repeats + label


def _render_codes(details: RowDetails, width: int) -> Iterator[RenderableType]:
    normalized_codes = details.normalized_codes
    cells = _CELLS[np.where(normalized_codes >= 0, normalized_codes * 10, normalized_codes).astype(int)]
    tracks = {f"level {level}": column for level, column in enumerate(cells.T)}
    if details.has_text_track:
        tracks = {"text": np.where(details.is_spoken_text, "T", ".")} | tracks
    tracks["labeled"] = np.where(details.has_label, "^", " ")
    if details.word_alignment_accuracy is not None:
        tracks["spoken"] = _build_word_track(len(cells), [word.spoken or range(0) for word in details.words])
    if details.words:
        tracks["word"] = _build_word_track(len(cells), [range(word.start, word.stop) for word in details.words])
    legend = "codes: 0-9 is the decile of the codebook, . is empty"
    if details.has_text_track:
        legend += ", B and E are BOS and EOS"
    yield Text(legend, "dim")
    starts = details.window[::width]
    for index, start in enumerate(starts):
        if _MAX_STRIPS - 1 <= index < len(starts) - 1:
            if index == _MAX_STRIPS - 1:
                yield Text(f"(positions {start} to {starts[-1] - 1} are not drawn)", "dim")
            continue
        stop = min(start + width, details.window.stop)
        lines = [f"{'position':<{_LABEL_WIDTH}}{start}"]
        lines += [f"{name:<{_LABEL_WIDTH}}{''.join(track[start:stop])}".rstrip() for name, track in tracks.items()]
        yield Text("\n".join(lines))


def _build_word_track(length: int, spans: list[range]) -> np.ndarray:
    track = np.full(length, " ")
    for number, span in enumerate(spans, 1):
        size = len(track[span.start : span.stop])
        name = f"|{number}" if len(str(number)) < size else "|"
        track[span.start : span.stop] = list(name.ljust(size, "-")[:size])
    return track


def render_batch(details: BatchDetails, width: int) -> Iterator[RenderableType]:
    yield from _render_heading(details.title, details.summary_items, details.checks)
    size = details.regions.shape[1]
    sampled = np.linspace(0, size - 1, min(size, max(8, width - _LABEL_WIDTH))).round().astype(int)
    for row_id, regions in zip(details.row_ids, details.regions[:, sampled], strict=True):
        cells = ((region.letter, region.color) for region in map(Region, regions))
        yield Text.assemble(f"{row_id if row_id >= 0 else 'filler':>{_LABEL_WIDTH - 1}} ", *cells)
    yield Text(
        ", ".join(f"{region.letter} {region.title} {fraction:.1%}" for region, fraction in details.region_fractions)
    )
    table = _create_table("key", "shape", "dtype")
    for cells_of_key in details.keys:
        table.add_row(*map(Text, cells_of_key))
    yield table


def render_dataset(data: Dataset, width: int) -> Iterator[RenderableType]:
    yield from _render_heading(type(data).__name__, [data.spec.layout.title], [])
    yield Text(str(data.report))


def render_iterator(details: IteratorDetails, width: int) -> Iterator[RenderableType]:
    yield from _render_heading(details.title, details.summary_items, [])
    table = _create_table(f">{details.shape_heading}", ">batches", ">rows", ">filler rows", ">padding")
    for shape, *counts, padding in details.buckets:
        table.add_row(shape, *(f"{count:,}" for count in counts), f"{padding:.1%}")
    yield table
    if details.omitted_shape_count:
        yield Text(f"and {details.omitted_shape_count:,} wider shapes")


def render_run(details: RunDetails, width: int) -> Iterator[RenderableType]:
    yield from _render_heading(escape_control_characters(details.title), details.summary_items, [])


def render_evaluation(details: EvaluationDetails, width: int) -> Iterator[RenderableType]:
    yield Text("\n".join(map(escape_control_characters, details.conclusions)), "bold")
    yield Text(escape_control_characters(", ".join(details.summary_items)))
    for metric_table in details.tables:
        yield Text("\n" + escape_control_characters(metric_table.title), "bold")
        yield from _render_metric_table(metric_table, width)


def _render_metric_table(metric_table: MetricTable, width: int) -> Iterator[Table]:
    """Yield as many tables as are needed to show each value column without a line break inside a number."""
    label_count = metric_table.label_column_count
    columns = [
        list(map(escape_control_characters, column))
        for column in zip(metric_table.headers, *metric_table.rows, strict=True)
    ]
    if sum(max(map(len, column)) + _COLUMN_GAP for column in columns) > width:
        columns = [[cell.replace(" (", "\n(") for cell in column] for column in columns]
    widths = [
        min(
            max(len(line) for cell in (header[:_MAX_LABEL_WIDTH], *cells) for line in cell.split("\n")),
            _MAX_LABEL_WIDTH,
        )
        for header, *cells in columns
    ]
    sections: list[list[int]] = [[]]
    for index in range(label_count, len(columns)):
        required_width = sum(widths[other] + _COLUMN_GAP for other in (*range(label_count), *sections[-1], index))
        if sections[-1] and required_width - _COLUMN_GAP + 2 > width:
            sections.append([])
        sections[-1].append(index)
    for section in sections:
        table, indices = _create_table(), [*range(label_count), *section]
        for index in indices:
            is_label = index < label_count
            keywords: dict[str, Any] = {} if is_label else {"justify": "right", "min_width": widths[index]}
            table.add_column(
                Text(columns[index][0]), overflow="fold", max_width=None if is_label else widths[index], **keywords
            )
        for cells in zip(*(columns[index][1:] for index in indices), strict=True):
            table.add_row(*map(Text, cells))
        yield table


def _render_heading(title: str, summary_items: list[str], checks: Iterable[RowCheck]) -> Iterator[RenderableType]:
    yield Text(title, "bold")
    yield Text(", ".join(summary_items))
    for check in checks:
        yield Text(f"ok: {check.text}", "dim") if check.passed else Text(f"FAILED: {check.text}", "bold red")


def _format_span(start: int, stop: int) -> str:
    return f"{start}-{stop - 1}" if stop > start + 1 else str(start)


def _create_table(*headings: str) -> Table:
    """Return an empty table. A heading that starts with > is right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(heading.lstrip(">"), justify="right" if heading.startswith(">") else "left", overflow="fold")
    return table
