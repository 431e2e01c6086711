"""Iterate over one epoch of batches, and report shapes, padding and throughput."""

import argparse
import json
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlx_cot import SAMPLE
from mlx_cot.cli.flags import (
    add_dataset_flags,
    add_iterator_flags,
    get_dataset_keywords,
    get_iterator_keywords,
    open_dataset,
)
from mlx_cot.cli.runner import create_parser, run_command
from mlx_cot.cli.sampling_flags import add_sampling_flags, open_mixture
from mlx_cot.layouts.options import RowOptions
from mlx_cot.layouts.registry import DEFAULT_LAYOUT, get_layout_options
from mlx_cot.runtime.progress import track_progress

if TYPE_CHECKING:
    from mlx_cot.batching.iterator import BatchIterator

_MAX_SHAPES_SHOWN = 16


def main(argv: Sequence[str] | None = None) -> int:
    parser = create_parser("iterate", __doc__)
    add_dataset_flags(parser, optional=True)
    add_sampling_flags(parser)
    add_iterator_flags(parser)
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print one JSON object")
    output.add_argument(
        "--show", type=int, default=0, metavar="N", help="print the first N rows as the model gets them"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a self-contained report")
    return run_command(parser, _run_iteration, argv)


def _run_iteration(arguments: argparse.Namespace) -> None:
    from mlx_cot.batching.iterator import iterate_batches

    if arguments.show < 0:
        raise ValueError(f"--show must be a non-negative row count, got {arguments.show}")
    keywords, batching = get_dataset_keywords(arguments), get_iterator_keywords(arguments)
    if not arguments.data:
        if not issubclass(get_layout_options()[arguments.layout or DEFAULT_LAYOUT], RowOptions):
            raise ValueError(f"the bundled sample does not support --layout {arguments.layout}: pass a corpus")
        keywords.setdefault("tokenizer", "bytes")
        if "max_tokens" not in batching:
            batching.setdefault("batch_size", 4)  # the sample is small
    start_time = time.perf_counter()
    data = open_mixture(
        arguments.data or [SAMPLE], vars(arguments), lambda source: open_dataset(source, arguments.layout, **keywords)
    )
    open_seconds = time.perf_counter() - start_time
    batches = iterate_batches(data, **batching)
    if arguments.html:
        from mlx_cot.display import write_report

        write_report(arguments.html, batches, rows=arguments.show or 3)
    for index in range(min(arguments.show, len(data))):
        data.show(index).print()
    result = _measure_batches(batches) | {"open_seconds": open_seconds, "report": data.report}
    print(json.dumps(result) if arguments.json else _format_report(result))


def _measure_batches(batches: BatchIterator) -> dict[str, Any]:
    """Consume `batches` and return their counts, shapes, padding fraction and throughput."""
    import numpy as np

    shapes: Counter[tuple[int, ...]] = Counter()
    row_count = token_count = 0
    start_time = time.perf_counter()
    with track_progress("batches", None if batches.options.epochs is None else len(batches), " batches") as advance:
        for batch in batches:
            mask = np.asarray(batch["attention_mask"])
            plan_words = batch["plan_durations"].shape[1:] if "plan_durations" in batch else ()
            shapes[mask.shape + plan_words] += 1
            row_count += int(np.count_nonzero(mask[:, 0]))
            token_count += int(np.count_nonzero(mask))
            advance(1)
    seconds = time.perf_counter() - start_time
    positions = sum(shape[0] * shape[1] * count for shape, count in shapes.items())
    return {
        "rows": row_count,
        "batches": shapes.total(),
        "padding": 1 - token_count / positions if positions else 0.0,
        "shapes": len(shapes),
        "batch_shapes": [list(shape) for shape in sorted(shapes, key=lambda shape: (shape[1], shape[0]))],
        "seconds": seconds,
        "rows_per_second": row_count / seconds,
    }


def _format_report(result: dict[str, Any]) -> str:
    shapes = ["x".join(map(str, shape)) for shape in result["batch_shapes"]]
    shape_list = " ".join(shapes[:_MAX_SHAPES_SHOWN])
    if len(shapes) > _MAX_SHAPES_SHOWN:
        shape_list += " ..."
    return (
        f"{result['report']}\n"
        f"batches    {result['batches']:,}, holding {result['rows']:,} rows\n"
        f"shapes     {result['shapes']:,}: {shape_list}\n"
        f"padding    {result['padding']:.1%}, filler included\n"
        f"rate       {result['rows_per_second']:,.0f} rows/s, after {result['open_seconds']:.2f} s to open"
    )
