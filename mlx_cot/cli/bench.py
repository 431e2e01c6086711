"""Benchmark this machine in a few minutes: verify GPU results against the CPU, and time data loading, training and
generation. Downloads nothing and leaves no files.
"""

import argparse
import json
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mlx_cot.cli.runner import create_parser, run_command
from mlx_cot.errors import MissingExtraError, escape_control_characters, import_extra

type Printer = Callable[[str], None]

# A model size is timed only if a training step of the previous size took fewer seconds than this.
_MAX_PREVIOUS_STEP_SECONDS = {"tiny": float("inf"), "small": 1.0, "base": 0.3}
_ROW_COUNT, _TIME_BUDGET = 10_000, 4.0
_QUICK_ROW_COUNT, _QUICK_TIME_BUDGET = 500, 0.1


def main(argv: Sequence[str] | None = None) -> int:
    parser = create_parser("bench", __doc__)
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object, and the text report on standard error"
    )
    parser.add_argument("--quick", action="store_true", help="run all checks, but time only `tiny`, and briefly")
    return run_command(parser, _run_benchmark, argv)


def _run_benchmark(arguments: argparse.Namespace) -> int:
    from mlx_cot.benchmark.machine import describe_machine, format_machine

    warnings.simplefilter("ignore")  # synthetic rows are shortened, and untrained models emit no EOS
    print_line = partial(print, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    machine = describe_machine()
    print_line(format_machine(machine))
    loading = _benchmark_loading(print_line, arguments.quick)
    checks, models = [], []
    try:
        import_extra("mlx_lm", "train")
    except MissingExtraError as error:
        print_line(f"\nThe GPU was not checked, and no model was timed: {error}")
    else:
        checks, models = _check_gpu(print_line, machine["gpu"]), _benchmark_models(print_line, arguments.quick)
    if arguments.json:
        print(json.dumps({"machine": machine, "loading": loading, "checks": checks, "models": models}))
    has_failed = any("error" in result or result.get("agrees") is False for result in [*checks, *models])
    return 1 if has_failed else 0


def _benchmark_loading(print_line: Printer, quick: bool) -> dict[str, Any]:
    from mlx_cot.benchmark.speed import time_loading

    row_count, seconds = (_QUICK_ROW_COUNT, _QUICK_TIME_BUDGET) if quick else (_ROW_COUNT, _TIME_BUDGET / 2)
    with tempfile.TemporaryDirectory() as directory:
        result = time_loading(Path(directory), row_count, seconds)
    print_line(f"\nLoading {row_count:,} rows of 10 levels, {result['megabytes']:.0f} MB, in batches of 32")
    print_line(f"  first open {result['first_open_seconds']:.2f} s, second {result['second_open_seconds']:.3f} s")
    bucketed, shuffled = result["grouped_rows_per_second"], result["shuffled_rows_per_second"]
    print_line(f"  {bucketed:,.0f} rows/s with length bucketing, {shuffled:,.0f} without")
    return result


def _check_gpu(print_line: Printer, gpu: str | None) -> list[dict[str, Any]]:
    from mlx_cot.benchmark.agreement import CASES, check_case

    if not gpu:
        print_line("\nGPU check skipped: MLX has no GPU on this machine")
        return []
    print_line("\nThe GPU against the CPU: relative errors, and equal greedy frames")
    results = []
    for name in CASES:
        result = _run_measurement(partial(check_case, name))
        results.append({"case": name, **result})
        print_line(f"  {name:<25}{result.get('error') or _format_check(result)}")
    return results


def _format_check(result: dict[str, Any]) -> str:
    status = "agrees" if result["agrees"] else f"DIFFERS (largest gradient error in {result['worst_weight']})"
    errors = f"loss {result['loss_error']:.0e}  gradient {result['gradient_error']:.0e}"
    return f"{errors}  frames {result['equal_frames']} of {result['frames']}  {status}"


def _benchmark_models(print_line: Printer, quick: bool) -> list[dict[str, Any]]:
    from mlx_cot.benchmark.speed import time_model

    print_line(f"\n{'Models of 10 levels':<21}{'tokens/s':>10}{'peak GB':>9}{'frames/s, 1 text':>18}{'16 texts':>10}")
    results = []
    for backbone in ("transformer", "mamba2"):
        previous_step_seconds = 0.0
        for size in ["tiny"] if quick else _MAX_PREVIOUS_STEP_SECONDS:
            name = f"  {size} {backbone}".ljust(21)
            if previous_step_seconds >= _MAX_PREVIOUS_STEP_SECONDS[size]:
                print_line(f"{name}skipped: too slow on this machine")
                break
            result = _run_measurement(
                partial(time_model, size, backbone, time_budget=_QUICK_TIME_BUDGET if quick else _TIME_BUDGET)
            )
            results.append({"size": size, "backbone": backbone, **result})
            print_line(name + (result.get("error") or _format_model_timing(result)))
            if "error" in result:
                break
            previous_step_seconds = result["step_seconds"]
    return results


def _format_model_timing(result: dict[str, Any]) -> str:
    training = f"{result['tokens_per_second']:>10,.0f}{result['peak_gb']:>9.2f}"
    return f"{training}{result['frames_per_second']:>18,.0f}{result['frames_per_second_of_16']:>10,.0f}"


def _run_measurement(measure: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """Run `measure` in a temporary directory. An exception becomes a result, so the remaining cases still run."""
    with tempfile.TemporaryDirectory() as directory:
        try:
            return measure(Path(directory))
        except Exception as error:
            return {"error": escape_control_characters(f"FAILED with {type(error).__name__}: {error}")}
