"""Benchmark mlx_cot against the PyTorch original and other data loaders, and print Markdown tables.

Comparisons with packages that are not installed are skipped with a note. The original needs torch and `--shared`.
"""

import argparse
import importlib
import tempfile
from pathlib import Path

from benchmarks.harness import BenchmarkConfig

from mlx_cot.benchmark.machine import describe_machine, format_machine

SECTIONS = ("original", "peers", "planning", "dialogue", "sources", "rows", "wide", "commands", "features")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--rows", type=int, default=20_000, help="row count of the main corpus (default: 20000)")
    parser.add_argument(
        "--large", type=int, help="row count of the large corpora (default: --rows); 200000 needs 20 GB of disk"
    )
    parser.add_argument("--work", type=Path, help="keep the corpora here between runs (default: a temporary directory)")
    shared_directory = Path(__file__).resolve().parents[2] / "shared"
    parser.add_argument(
        "--shared", type=Path, default=shared_directory, help="a directory with reference/ and make_corpus.py"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")

    print(format_machine(describe_machine()))
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = (arguments.work or Path(temporary_directory)).resolve()
        config = BenchmarkConfig(
            work_directory, arguments.shared.resolve(), arguments.rows, arguments.large or arguments.rows
        )
        config.set_up_environment()
        for section in arguments.sections or SECTIONS:
            importlib.import_module(f"benchmarks.{section}").run_section(config)


if __name__ == "__main__":
    main()
