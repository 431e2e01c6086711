"""Scaling of `filter`, `save`, `get_row` and weighted sampling with the row count."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import mlx_cot as cot
from benchmarks.harness import HELD_OUT_SEED, BenchmarkConfig, format_ratio, measure_seconds, print_table


def run_section(config: BenchmarkConfig) -> None:
    corpora = [config.get_corpus(), config.get_corpus(rows=config.large_row_count, seed=HELD_OUT_SEED)]
    small, large = (_measure_operations(corpus, config.work_directory) for corpus in corpora)
    print_table(
        "Rows in and out: seconds",
        ["", f"{config.row_count:,} rows", f"{config.large_row_count:,} rows", "ratio"],
        [(name, small[name], large[name], format_ratio(large[name], small[name])) for name in small],
    )


def _measure_operations(corpus: Path, work_directory: Path) -> dict[str, float]:
    data = cot.FrameDataset(corpus, cot_mode="full")
    shuffled = data.select(np.random.default_rng(0).permutation(len(data)))
    with tempfile.TemporaryDirectory(dir=work_directory) as directory:
        operations: dict[str, Callable[[], object]] = {
            "the first get_row": lambda: data.get_row(0),
            "filter by id": lambda: data.filter(lambda columns: np.strings.endswith(columns["id"], "7")),
            "filter by a field of the source": lambda: data.filter(lambda columns: columns["pace"] == "slow"),
            "balance speakers, to the first batch": lambda: next(cot.iterate_batches(data.balance_speakers(), 32)),
            "save as JSONL, shuffled": lambda: shuffled.save(Path(directory, "rows.jsonl")),
            "save as Parquet, shuffled": lambda: shuffled.save(Path(directory, "rows.parquet")),
        }
        return {name: measure_seconds(operation) for name, operation in operations.items()}
