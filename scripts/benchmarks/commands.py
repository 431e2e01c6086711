"""Import time, command wall time, HTML views, and the functions of `mlx_cot.utils`."""

import subprocess
import sys
from functools import partial

import mlx_cot as cot
from benchmarks import helpers
from benchmarks.harness import (
    HELD_OUT_SEED,
    BenchmarkConfig,
    format_ratio,
    is_installed,
    measure_alternating,
    print_table,
)
from mlx_cot.__main__ import COMMANDS


def run_section(config: BenchmarkConfig) -> None:
    commands = {"python alone": ["-c", "pass"], "import mlx_cot": ["-c", "import mlx_cot"]}
    commands["from mlx_cot import FrameDataset"] = ["-c", "from mlx_cot import FrameDataset"]
    commands |= {f"{name} --help": ["-m", f"mlx_cot.{name}", "--help"] for name in COMMANDS}
    for size in (50, config.large_row_count):
        path = str(config.get_corpus(rows=size, seed=HELD_OUT_SEED))
        commands |= {
            f"{name}, {size:,} rows": ["-m", f"mlx_cot.{name}", path, "--codec", "fish"]
            for name in ("iterate", "check")
        }
    commands["cache list"] = ["-m", "mlx_cot.cache"]
    run_command = partial(subprocess.run, check=True, capture_output=True)
    results = measure_alternating(
        {name: partial(run_command, [sys.executable, *arguments]) for name, arguments in commands.items()}, rounds=3
    )
    print_table("Commands with a warm cache, launch to exit", ["", "s"], results.items())

    if is_installed("matplotlib"):
        data = cot.FrameDataset(config.get_corpus("long", 256, HELD_OUT_SEED), aligned=False)
        index, batches = int(data.lengths.argmax()), cot.iterate_batches(data, 32)
        batch = next(batches)
        views = {
            f"a row of {data.lengths[index]:,} positions": lambda: data.show(index).html(),
            "a batch of 32": lambda: cot.show(batch, data).html(),
            "a dataset": data._repr_html_,
            "an iterator": batches._repr_html_,
        }
        rows = [
            (name, elapsed, len(views[name]().encode()) / 1000) for name, elapsed in measure_alternating(views).items()
        ]
        print_table("Views as HTML", ["", "s", "kB"], rows)

    directory = config.shared_directory / "reference"
    cases = helpers.measure_helpers(directory if directory.is_dir() else None)
    rows = [
        (
            name,
            reference_seconds and reference_seconds * 1e6,
            mlx_cot_seconds * 1e6,
            format_ratio(reference_seconds, mlx_cot_seconds),
        )
        for name, mlx_cot_seconds, reference_seconds in cases
    ]
    print_table("Helpers, microseconds per call", ["", "original", "mlx_cot", "speedup"], rows)
