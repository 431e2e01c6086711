"""Every layout through every interface, on small and large corpora of each shape, beside the original."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

import mlx_cot as cot
from benchmarks.harness import (
    HELD_OUT_SEED,
    LEVELS,
    SHAPES,
    BenchmarkConfig,
    evaluate_batches,
    format_number,
    format_ratio,
    measure_alternating,
    measure_seconds,
    print_table,
)
from benchmarks.torch_original import open_original

_SMALL_ROW_COUNT, _SAMPLE_COUNT, _ITERATED_ROW_COUNT = 50, 256, 8192
_BATCH_SIZES = (1, 8, 256)


def run_section(config: BenchmarkConfig) -> None:
    headings = ["corpus", "layout", "first open, ms", "second, ms", "data[i]", "collate 8"]
    headings += [*(f"batches of {size}" for size in _BATCH_SIZES), "8, dropout", "8, mix"]
    print_table("Rows/s through each interface, and the speedup over the original", headings, _iter_table_rows(config))


def _iter_table_rows(config: BenchmarkConfig) -> Iterator[list[object]]:
    for shape in SHAPES:
        for size in (_SMALL_ROW_COUNT, config.large_row_count):
            path = config.get_corpus(shape, size, HELD_OUT_SEED)
            config.clear_cache()
            vocab = cot.Vocab(num_speech_tokens=4096)
            vocab.encode("warm")
            for layout in ("flat",) if shape == "single" else ("frames", "delay", "flat"):
                # The original's cost per row does not depend on the corpus's size, so it gets a small one.
                sample = config.get_corpus(shape, min(size, _SAMPLE_COUNT), HELD_OUT_SEED)
                reference = config.reference_directory and open_original(
                    config.reference_directory, sample, layout, LEVELS[shape]
                )
                yield [f"{shape}, {size:,}", layout, *_iter_table_cells(path, layout, vocab, reference)]


def _iter_table_cells(path: object, layout: str, vocab: cot.Vocab, reference: Any) -> Iterator[object]:
    def open_dataset(**options: Any) -> Any:
        if layout == "flat":
            return cot.FlatDataset(str(path), tokenizer=vocab, **options)
        return cot.FrameDataset(str(path), tokenizer=vocab, aligned=layout == "frames", **options)

    opens = [1000 * measure_seconds(open_dataset) for _ in range(2)]
    yield (
        None if layout == "delay" or (layout == "flat" and "single" not in str(path)) else opens[0]
    )  # the layouts share one cache entry
    yield opens[1]
    data = open_dataset()
    indices = np.random.default_rng(0).integers(len(data), size=_SAMPLE_COUNT)
    mixed = cot.mix([data.select(range(part, len(data), 2)) for part in (0, 1)], [3, 1], speakers="shared")

    def make_epoch_call(source: Any, size: int) -> tuple[int, Callable[[], None]]:
        batches, size = cot.iterate_batches(source, size, epochs=None), min(size, len(source))
        batch_count = max(1, _ITERATED_ROW_COUNT // size)
        real_row_fraction = len(source) / batches.schedule.plan(0).shapes[:, 0].sum()  # filler does not count
        return round(batch_count * size * real_row_fraction), lambda: evaluate_batches(
            next(batches) for _ in range(batch_count)
        )

    cases = [
        (None, _SAMPLE_COUNT, lambda: evaluate_batches(data[index] for index in indices.tolist())),
        (8, _SAMPLE_COUNT, lambda: evaluate_batches(map(data.collate, indices.reshape(-1, 8).tolist()))),
        *((size, *make_epoch_call(data, size)) for size in _BATCH_SIZES),
        (8, *make_epoch_call(open_dataset(cfg_dropout=0.1), 8)),
        (8, *make_epoch_call(mixed, 8)),
    ]
    reference_rates = {
        size: _measure_original_rate(*reference, size) if reference else None for size in (None, *_BATCH_SIZES)
    }
    for size, count, run_once in cases:
        rate = count / measure_alternating({"mlx_cot": run_once}, rounds=3)["mlx_cot"]
        yield format_number(rate) + (f" ({format_ratio(rate, reference_rates[size])})" if reference else "")


def _measure_original_rate(rows: Any, collate: Any, size: int | None) -> float:
    def run_once() -> None:
        items = (rows[index] for index in range(len(rows)))
        while group := list(islice(items, size or 1)):
            if size:
                collate(group)

    return len(rows) / measure_alternating({"reference": run_once}, rounds=1)["reference"]
