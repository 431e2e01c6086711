"""Corpus statistics for the `check` command: codebook usage, plan timing, and warnings about valid rows."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from mlx_cot.codecs import MAX_CODEBOOK_SIZE
from mlx_cot.datasets.corpus_dataset import CorpusDataset
from mlx_cot.errors import DataError, format_value
from mlx_cot.layouts.frames import FrameDataset
from mlx_cot.layouts.plan_columns import compute_word_timing

WORDS_PER_SECOND = (0.3, 8.0)
_BLOCK_CODES = 1 << 21
# Scripts that are written without spaces: two of their characters count as a word.
_UNSPACED_SCRIPTS = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{1,2}")


def compute_codebook_usage(data: CorpusDataset) -> list[dict[str, Any]]:
    """Return, per level, its `size`, the distinct codes `used`, and the top code's fraction."""
    codes, levels = data.corpus.rows.get_ragged("codes"), data.levels
    widths = np.zeros(len(data.corpus), int)  # 0 for a row that the dataset does not hold
    widths[data.stored_rows] = data.get_stored_levels()
    counts = np.zeros((levels, MAX_CODEBOOK_SIZE), np.int64)
    for start, stop in codes.split_into_blocks(_BLOCK_CODES):
        block = codes.slice_items(start, stop)
        for width in set(widths[start:stop].tolist()) - {0}:
            has_width = widths[start:stop] == width
            grid = (block.values if has_width.all() else block.values[has_width.repeat(block.sizes)]).reshape(-1, width)
            for level in range(min(width, levels)):
                block_counts = np.bincount(grid[:, level])
                counts[level, : len(block_counts)] += block_counts
    return [
        {
            "size": size,
            "used": int(np.count_nonzero(level_counts)),
            "commonest": float(level_counts.max() / max(1, int(level_counts.sum()))),
        }
        for size, level_counts in zip(data.spec.layout.get_code_ranges(data.spec), counts, strict=True)
    ]


def summarize_word_timing(data: CorpusDataset) -> dict[str, Any] | None:
    """Return how many spoken frames the schedule assigns to the correct word; None without alignments."""
    if not isinstance(data, FrameDataset) or not data.plans:
        return None
    timing = compute_word_timing(data.corpus, data.plans, data.stored_rows)
    return timing._asdict() | {"share": timing.own_frames / timing.spoken_frames} if timing.spoken_frames else None


def find_warnings(data: CorpusDataset) -> Iterator[DataError]:
    """Yield warnings about suspicious rows. They are DataErrors for formatting only, and are not raised."""
    yield from _find_duplicates(data)
    yield from _find_codec_weight_mismatches(data)
    yield from data.find_warnings()
    yield from _find_implausible_speaking_rates(data)


def _find_duplicates(data: CorpusDataset) -> Iterator[DataError]:
    corpus, rows = data.corpus, data.stored_rows.tolist()
    ids, keys = corpus.rows.get_ragged("id").texts(), corpus.rows["key"].tolist()
    first_of_id: dict[str, int] = {}
    first_of_key: dict[int, int] = {}
    for row in rows:
        if ids[row] and (first := first_of_id.setdefault(ids[row], row)) != row:
            reason = "{} is also the id of {}, line {}".format(format_value(ids[row]), *corpus.get_location(first))
            yield corpus.make_error(row, reason, field="id", value=ids[row], kind="duplicate id")
        if (first := first_of_key.setdefault(keys[row], row)) != row:
            reason = "has the same text and codes as {}, line {}".format(*corpus.get_location(first))
            yield corpus.make_error(row, reason, kind="duplicate row")


def _find_codec_weight_mismatches(data: CorpusDataset) -> Iterator[DataError]:
    """Yield the first row of each minority `codec_weights` fingerprint.

    The same weights in another file format also have a different fingerprint.
    """
    corpus = data.corpus
    rows = data.stored_rows[corpus.rows["codec_weights"][data.stored_rows] != 0]
    _, first_rows, counts = np.unique(corpus.rows["codec_weights"][rows], return_index=True, return_counts=True)
    majority, *minorities = np.lexsort((first_rows, -counts)).tolist() or [0]
    for index in minorities:
        reason = "differs from that of {}, line {}".format(*corpus.get_location(int(rows[first_rows[majority]])))
        reason += f", in {counts[index]:,} row(s): codes from different codec weights may decode to different audio"
        yield corpus.make_error(int(rows[first_rows[index]]), reason, field="codec_weights", kind="other codec weights")


def _find_implausible_speaking_rates(data: CorpusDataset) -> Iterator[DataError]:
    frame_rate = data.spec.frame_rate
    min_rate, max_rate = WORDS_PER_SECOND
    for row, field, text, frames in data.iterate_transcripts():
        spaced = text if text.isascii() else _UNSPACED_SCRIPTS.sub(" _ ", text)
        word_count = len(spaced.split())
        if not word_count:
            yield data.corpus.make_error(row, "is empty", field=field, value=text, kind="empty prompt")
        elif frame_rate and not min_rate <= (words_per_second := word_count * frame_rate / frames) <= max_rate:
            reason = f"has {word_count:,} word(s) in {frames / frame_rate:.1f} s, {words_per_second:.2g} per second"
            reason += ": check that the transcript matches the audio"
            yield data.corpus.make_error(row, reason, field=field, value=text, kind="implausible words per second")
