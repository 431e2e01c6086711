"""The SVG geometry of a row's timeline, wrapped into horizontal strips of positions."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from mlx_cot.display.plots import render_code_image
from mlx_cot.display.row import RowDetails, find_constant_spans
from mlx_cot.layouts.base import AUDIO_BOS_MARK, AUDIO_EOS_MARK, Region
from mlx_cot.plan import ENERGY_BINS, PITCH_BINS

WIDTH = 800
_CHARACTER_WIDTH = 6.1  # character width of the label font, in SVG units


class TimelineLabel(NamedTuple):
    x: float
    text: str


class Strip(NamedTuple):
    start: int
    width: float
    image_url: str
    ticks: list[TimelineLabel]
    marks: list[TimelineLabel]  # BOS and EOS
    texts: list[TimelineLabel]  # a dialogue's text column
    bands: list[tuple[Region, float, float]]
    paths: dict[str, str]  # by track, in units of its height, upwards
    labels: dict[str, list[TimelineLabel]]


def _get_max_strip_length(row: RowDetails) -> int:
    if row.has_text_track:
        return 72  # each position needs room for a token
    return 100 if len(row.window) <= 400 else 160


class Timeline:
    """The strips that cover `row.window`. `cell_width` and `level_height` are in SVG units."""

    def __init__(self, row: RowDetails) -> None:
        self._row, self._normalized_codes, window = row, row.normalized_codes, row.window
        count = math.ceil(len(window) / _get_max_strip_length(row))
        self._strip_length = math.ceil(len(window) / count)
        self.cell_width = min(20, WIDTH * 2 // self._strip_length / 2)
        self.levels = row.codes.shape[1]
        self.level_height = max(3, min(14, 110 // self.levels))
        self.max_weight = float(row.weights[window.start : window.stop].max()) or 1.0
        self.strips = [
            self._build_strip(start, min(start + self._strip_length, window.stop))
            for start in window[:: self._strip_length]
        ]

    def _build_strip(self, start: int, stop: int) -> Strip:
        row, cell_width = self._row, self.cell_width
        step = 10 if cell_width > 6 else 20
        codes, weights = row.codes[start:stop, 0], row.weights[start:stop] / self.max_weight
        paths = {
            "weight": "".join(
                self._draw_bar(first, last - first, weights[first])
                for first, last in find_constant_spans(weights)
                if weights[first]
            )
        }
        labels = {
            "weight": [
                self._fit_label(first, last, f"{row.weights[start + first]:g}")
                for first, last in find_constant_spans(weights)
            ]
        }
        for track, path, label in chain(self._draw_plan(start, stop), self._draw_spoken_words(start, stop)):
            paths[track] = paths.get(track, "") + path
            labels.setdefault(track, []).append(label)
        spoken = np.flatnonzero(row.is_spoken_text[start:stop]).tolist()
        regions = row.regions[start:stop]
        return Strip(
            start=start,
            width=(stop - start) * cell_width,
            image_url=render_code_image(self._normalized_codes[start:stop]),
            ticks=[
                TimelineLabel((position - start) * cell_width, str(position))
                for position in range(math.ceil(start / step) * step, stop, step)
            ],
            marks=[
                TimelineLabel(position * cell_width, name)
                for name, mark in (("B", AUDIO_BOS_MARK), ("E", AUDIO_EOS_MARK))
                for position in np.flatnonzero(codes == mark)
            ],
            texts=[
                TimelineLabel((position + 0.5) * cell_width, row.token_texts[start + position].strip()[:9] or "·")
                for position in spoken
            ],
            bands=[
                (Region(regions[first]), first * cell_width, (last - first) * cell_width)
                for first, last in find_constant_spans(regions)
            ],
            paths=paths,
            labels={track: [label for label in track_labels if label.text] for track, track_labels in labels.items()},
        )

    def _draw_plan(self, start: int, stop: int) -> Iterator[tuple[str, str, TimelineLabel]]:
        for word in self._row.words:
            first, last = max(word.start, start) - start, min(word.stop, stop) - start
            if first >= last:
                continue
            size = last - first
            edge = f"M{first * self.cell_width:g} 0v1" if word.start >= start else ""
            yield "word", edge, self._fit_label(first, last, word.text, str(word.number))
            if word.pitch >= 0:
                height = (word.pitch + 0.5) / PITCH_BINS
                line = f"M{first * self.cell_width + 1:g} {height:.2f}h{size * self.cell_width - 2:g}"
                yield "pitch", line, TimelineLabel(0, "")
            else:
                yield "pitch", "", self._fit_label(first, last, "unvoiced")
            planned = min(word.start + word.duration, word.stop, stop) - start - first
            bar = self._draw_bar(first, planned, 1) if planned > 0 else ""
            yield "duration", bar, self._fit_label(first, last, f"{word.duration}/{word.stop - word.start}")
            yield "energy", self._draw_bar(first, size, (word.energy + 1) / ENERGY_BINS), TimelineLabel(0, "")

    def _draw_spoken_words(self, start: int, stop: int) -> Iterator[tuple[str, str, TimelineLabel]]:
        """Yield each word's spoken span, and the parts of it that the schedule assigns to another word."""
        for word in self._row.words:
            if not word.spoken:
                continue
            first, last = max(word.spoken.start, start), min(word.spoken.stop, stop)
            if first >= last:
                continue
            label = self._fit_label(first - start, last - start, word.text, str(word.number))
            yield "spoken", self._draw_bar(first - start, last - first, 1), label
            for misaligned in (range(first, min(last, word.start)), range(max(first, word.stop), last)):
                if misaligned:
                    yield (
                        "misaligned",
                        self._draw_bar(misaligned.start - start, len(misaligned), 1),
                        TimelineLabel(0, ""),
                    )

    def _draw_bar(self, start: int, size: int, height: float) -> str:
        return f"M{start * self.cell_width + 0.5:g} 0v{height:.2f}h{size * self.cell_width - 1:g}V0"

    def _fit_label(self, start: int, stop: int, text: str, fallback: str = "") -> TimelineLabel:
        """Return a label at the left of a span, with empty text if it does not fit."""
        max_characters = int(((stop - start) * self.cell_width - 3) / _CHARACTER_WIDTH)
        if fallback and len(text) > max_characters >= 2:
            text = text[: max_characters - 1] + "…"
        text = text or fallback
        return TimelineLabel(start * self.cell_width + 2, text if len(text) <= max_characters else "")
