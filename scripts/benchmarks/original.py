"""Comparison with the PyTorch original at its best worker count, and scaling with corpus size."""

import os

from benchmarks.harness import (
    HELD_OUT_SEED,
    BenchmarkConfig,
    compute_medians,
    format_ratio,
    print_table,
    run_in_subprocess,
)


def run_section(config: BenchmarkConfig) -> None:
    path = config.get_corpus()

    def measure_cold_open(corpus: object) -> dict[str, float]:
        config.clear_cache()
        return run_in_subprocess("measure_first_open", corpus)

    first = compute_medians(3, lambda: measure_cold_open(path))
    speedups = []
    warm, start = (
        compute_medians(5, lambda: run_in_subprocess("measure_epochs", path)),
        compute_medians(5, lambda: run_in_subprocess("measure_warm_start", path)),
    )
    reference: dict[str, float] = {}
    if config.reference_directory:
        worker_counts = sorted({0, 1, 2, min(8, os.cpu_count() or 1)})
        runs = [
            run_in_subprocess("measure_original_epochs", config.reference_directory, path, workers)
            for workers in worker_counts
        ]
        reference = {"first": min(run["first"] for run in runs), "rate": max(run["rate"] for run in runs)}
        best_workers = worker_counts[[run["first"] for run in runs].index(reference["first"])]
        for _ in range(3):  # in alternation, so that both sides meet the same load
            original = run_in_subprocess("measure_original_epochs", config.reference_directory, path, best_workers)
            speedups.append(format_ratio(original["first"], measure_cold_open(path)["first"]))
        reference |= {
            "memory": runs[0]["memory"],
            **run_in_subprocess("measure_original_start", config.reference_directory, path),
        }
    costs = [
        ("first open and one epoch, s", reference.get("first"), first["first"]),
        ("second start, launch to first batch, s", reference.get("start"), start["start"]),
        ("private memory on a second start, MB", reference.get("memory"), warm["memory"]),
    ]
    rates = [
        ("later epochs, plain shuffle, rows/s", reference.get("rate"), warm["plain"]),
        ("later epochs, grouped by length, rows/s", reference.get("rate"), warm["grouped"]),
    ]
    rows = [
        (name, reference_value, value, format_ratio(reference_value, value)) for name, reference_value, value in costs
    ]
    rows += [
        (name, reference_value, value, format_ratio(value, reference_value)) for name, reference_value, value in rates
    ]
    print_table(f"The original: {config.row_count:,} rows, batches of 32", ["", "original", "mlx_cot", "speedup"], rows)
    if speedups:
        print(f"\nFirst open and one epoch in three further pairs, with {best_workers} workers: {speedups}")

    if config.large_row_count != config.row_count:
        large = config.get_corpus(rows=config.large_row_count, seed=HELD_OUT_SEED)
        sizes = [
            (config.row_count, first, warm, start),
            (
                config.large_row_count,
                measure_cold_open(large),
                run_in_subprocess("measure_epochs", large),
                run_in_subprocess("measure_warm_start", large),
            ),
        ]
        print_table(
            "Scaling",
            [
                "rows",
                "first open, s",
                "its private MB",
                "second start, s",
                "MB once open",
                "MB after an epoch",
                "rows/s",
            ],
            [(n, a["open"], a["memory"], c["start"], b["opened"], b["memory"], b["grouped"]) for n, a, b, c in sizes],
        )
