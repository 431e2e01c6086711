"""Shared benchmark code: corpora, timing, subprocesses and Markdown tables."""

import importlib.util
import json
import logging
import os
import shutil
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_cot.benchmark.speed import measure_seconds

SHAPES = ("recipe", "short", "long", "single")
LEVELS = {"recipe": 10, "short": 8, "long": 10, "single": 1}
HELD_OUT_SEED = 7  # the library was tuned on seed 0


@dataclass(frozen=True)
class BenchmarkConfig:
    """The directories and corpus sizes from `scripts/bench.py`'s flags."""

    work_directory: Path
    shared_directory: Path
    row_count: int
    large_row_count: int

    def set_up_environment(self) -> None:
        self.work_directory.mkdir(parents=True, exist_ok=True)
        os.environ["MLX_COT_CACHE"] = str(self.cache_directory)
        silence_warnings()
        import mlx_cot as cot

        cot.Vocab()
        os.environ["HF_HUB_OFFLINE"] = "1"  # keeps network time out of the measurements
        origin = "make_corpus.py" if self._generator_script else "mlx_cot"
        print(f"Corpora from {origin}" + ("" if self.reference_directory else "; the original is absent"))

    @property
    def cache_directory(self) -> Path:
        return self.work_directory / "mlx_cot-bench-cache"

    def clear_cache(self) -> None:
        shutil.rmtree(self.cache_directory, ignore_errors=True)

    @property
    def reference_directory(self) -> Path | None:
        directory = self.shared_directory / "reference"
        return directory if directory.is_dir() and is_installed("torch") else None

    @property
    def _generator_script(self) -> Path | None:
        script = self.shared_directory / "make_corpus.py"
        return script if script.exists() else None

    def get_corpus(self, shape: str = "recipe", rows: int | None = None, seed: int = 0) -> Path:
        """Return the path of a synthetic corpus of `shape` with `rows` rows, generating it if it does not exist."""
        path = self.work_directory / f"{shape}-{rows or self.row_count}-{seed}.jsonl"
        if not path.exists():
            from mlx_cot.benchmark.synthetic import write_corpus  # lazy, so that timed processes do not import it

            row_count = rows or self.row_count
            if self._generator_script and shape != "dialogue":
                flags = f"--rows {row_count} --shape {shape} --seed {seed}".split()
                subprocess.run(
                    [sys.executable, self._generator_script, path.with_suffix(".partial"), *flags], check=True
                )
            else:
                write_corpus(path.with_suffix(".partial"), shape, row_count, seed)
            path.with_suffix(".partial").rename(path)
        return path


def silence_warnings() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def measure_alternating(functions: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """Return the median seconds of each of `functions`, after a warm-up. Calls alternate, to spread noise evenly."""
    timings = [[measure_seconds(function) for function in functions.values()] for _ in range(rounds + 1)][1:]
    return {
        name: statistics.median(durations)
        for name, durations in zip(functions, zip(*timings, strict=True), strict=True)
    }


def evaluate_batches(batches: Iterable[Any]) -> None:
    import mlx.core as mx

    for batch in batches:
        mx.eval(batch)


def run_in_subprocess(job: str, *arguments: object) -> dict[str, float]:
    """Call the function `job` of `benchmarks.jobs` with `arguments` in a new process, and return its metrics."""
    command = [sys.executable, "-m", "benchmarks.jobs", job, json.dumps([*arguments], default=str), str(time.time())]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def compute_medians(run_count: int, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
    runs = [measure() for _ in range(run_count)]
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def format_number(value: object) -> str:
    if isinstance(value, float):
        return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def format_ratio(numerator: float | None, denominator: float | None) -> str | None:
    return f"{format_number(numerator / denominator)}x" if numerator and denominator else None


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(headings)} |\n|{' --- |' * len(headings)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(format_number, row))} |", flush=True)
