"""Padding overhead, and the time that the sampler takes to plan an epoch."""

import numpy as np

import mlx_cot as cot
from benchmarks.harness import SHAPES, BenchmarkConfig, format_ratio, measure_alternating, print_table
from mlx_cot.batching.options import BatchOptions
from mlx_cot.batching.sampler import BucketingSampler

_PLANNED_ROWS = 5_000_000


def run_section(config: BenchmarkConfig) -> None:
    corpora = {shape: config.get_corpus(shape) for shape in SHAPES}
    if (real := config.shared_directory / "data" / "allison.jsonl").exists():
        corpora["allison (551 rows)"] = real
    batch_options = {
        "max_tokens=8192": {"max_tokens": 8192},
        "with 32 shapes": {"max_tokens": 8192, "max_shapes": 32},
        "batch_size=32": {"batch_size": 32},
        "plain shuffle of 32": {"batch_size": 32, "max_shapes": None},
    }
    rows = []
    for name, path in corpora.items():
        data = cot.FlatDataset(path) if name == "single" else cot.FrameDataset(path)
        plans = [cot.iterate_batches(data, **options).schedule.plan(0).shapes for options in batch_options.values()]
        rows.append((name, *(f"{1 - data.lengths.sum() / (shapes[:, 0] @ shapes[:, 1]):.1%}" for shapes in plans)))
    print_table("Padding, filler included", ["corpus", *batch_options], rows)

    data = cot.FrameDataset(corpora["recipe"])
    large_dataset = data.select(np.random.default_rng(0).integers(len(data), size=_PLANNED_ROWS))
    lengths, words = large_dataset.lengths, large_dataset.get_metadata("words")
    iterator = cot.iterate_batches(large_dataset, max_tokens=8192)
    state = iterator.state_dict() | {"batch": len(iterator) // 2}

    def resume_iterator() -> None:
        batches = cot.iterate_batches(large_dataset.select(np.arange(len(large_dataset))), max_tokens=8192)
        batches.load_state_dict(state)
        next(batches)

    def make_planning_call(**options: object) -> object:
        return lambda: BucketingSampler(lengths, words, BatchOptions.from_keywords(options)).plan(1)

    results = measure_alternating(
        {
            "np.argsort": lambda: np.argsort(lengths),
            "choose shapes and plan, max_tokens": make_planning_call(max_tokens=8192),
            "choose shapes and plan, batch_size": make_planning_call(batch_size=32),
            "plan with max_tokens and max_shapes=None": make_planning_call(max_tokens=8192, max_shapes=None),
            "new dataset view and iterator, resumed in mid-epoch, to its first batch": resume_iterator,
        },
        rounds=3,
    )
    rows = [(name, elapsed, format_ratio(elapsed, results["np.argsort"])) for name, elapsed in results.items()]
    print_table(f"Planning {_PLANNED_ROWS:,} rows", ["", "s", "argsorts"], rows)
