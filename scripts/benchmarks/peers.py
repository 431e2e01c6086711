"""Comparison with other data loaders, which get prebuilt rows in memory at no cost, and a NumPy collate."""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_cot as cot
from benchmarks.harness import (
    BenchmarkConfig,
    evaluate_batches,
    format_ratio,
    is_installed,
    measure_alternating,
    print_table,
)

type Rows = list[dict[str, np.ndarray]]
type Collate = Callable[[Rows], dict[str, np.ndarray]]
_DTYPES = {"f": mx.float32, "b": mx.bool_}
_INT16_KEYS = ("codes", "plan_schedule")  # mlx_cot transfers these as int16, so every loader does
_STEP_SECONDS = 0.01
_MLX_COT_LABEL = "mlx_cot, one thread"


def run_section(config: BenchmarkConfig) -> None:
    data = cot.FrameDataset(config.get_corpus(), cot_mode="full")
    by_length = data.select(np.argsort(data.lengths, kind="stable"))
    orders = {
        "grouped by length": _measure_loaders(data),
        "plain shuffle": _measure_loaders(data, max_shapes=None),
        "sorted by length": _measure_loaders(by_length, max_shapes=None, shuffle=False),
    }

    def format_cell(durations: dict[str, float], name: str) -> str:
        speedup = format_ratio(durations[name], durations[_MLX_COT_LABEL])
        return f"{round(len(data) / durations[name], -3):,.0f} ({speedup})"

    print_table(
        f"Other loaders: {len(data):,} rows, batches of 32, all keys; rows/s (speedup)",
        ["", *orders],
        [(name, *(format_cell(durations, name) for durations in orders.values())) for name in orders["plain shuffle"]],
    )
    if absent := [name for name in ("grain", "lhotse", "torch", "datasets") if not is_installed(name)]:
        print(f"\nSkipped, not installed: {', '.join(absent)}")
    print_table(
        "Share of the time spent waiting for data, with a step of 10 ms",
        ["the step", "prefetch=0", "prefetch=2"],
        [
            (name, *(f"{_measure_wait_fraction(data, step, prefetch):.2%}" for prefetch in (0, 2)))
            for name, step in (("waits, as for a GPU", time.sleep), ("computes in Python, holding the GIL", _busy_wait))
        ],
    )


def _measure_loaders(data: Any, **order: Any) -> dict[str, float]:
    """Return each loader's seconds per epoch. The other loaders store the rows in the dataset's order."""
    rows = [{key: np.array(value) for key, value in row.items()} for row in data]
    rows = [row | {key: row[key].astype(np.int16) for key in _INT16_KEYS} for row in rows]
    plan = cot.iterate_batches(data, 32, **order).schedule.plan(0)
    groups = [plan.order[start:][:count].tolist() for start, count in zip(plan.starts, plan.counts, strict=True)]
    groups.sort(key=len, reverse=True)  # Grain's one short batch is its last
    pad_values = {name: data.spec.keys[name].padding for name in rows[0]}
    collated = [_collate([rows[index] for index in group], pad_values) for group in groups]

    loaders: dict[str, Callable[[], object]] = {
        _MLX_COT_LABEL: lambda: evaluate_batches(cot.iterate_batches(data, 32, **order))
    }
    with tempfile.TemporaryDirectory() as directory:
        collate = partial(_collate, pad_values=pad_values)
        for count in (0, 2):
            if is_installed("torch"):
                loaders[f"torch DataLoader, {count} workers"] = _make_torch_loader(rows, groups, collate, count)
            if is_installed("grain"):
                loaders[f"Grain, {count} threads"] = _make_grain_loader(rows, groups, collate, count)
        if is_installed("lhotse"):
            loaders["Lhotse's sampler"] = _make_lhotse_loader(rows, collate, order)
        if is_installed("datasets"):
            loaders["Hugging Face datasets, NumPy collate"] = _make_hugging_face_loader(
                rows, groups, pad_values, directory
            )
        loaders["only copying finished batches into MLX"] = lambda: _convert_to_mlx(collated)
        return measure_alternating(loaders, rounds=7)


def _convert_to_mlx(batches: Iterable[dict[str, Any]]) -> None:
    evaluate_batches(
        {key: mx.array(value, _DTYPES.get(value.dtype.kind, mx.int32)) for key, value in batch.items()}
        for batch in batches
    )


def _collate(rows: Rows, pad_values: dict[str, int]) -> dict[str, np.ndarray]:
    return {key: _pad_arrays([row[key] for row in rows], pad) for key, pad in pad_values.items()}


def _pad_arrays(arrays: list[np.ndarray], pad: int) -> np.ndarray:
    if not arrays[0].ndim:
        return np.array(arrays)
    batch = np.full((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), pad, arrays[0].dtype)
    for target, array in zip(batch, arrays, strict=True):
        target[: len(array)] = array
    return batch


def _make_hugging_face_loader(
    rows: Rows, groups: list[list[int]], pad_values: dict[str, int], directory: str
) -> Callable[[], None]:
    import datasets
    import pyarrow

    # Flat lists, read as Arrow, are this library's fastest form: nested ones become Python objects.
    datasets.disable_progress_bars()
    columns = {key: pyarrow.array([row[key].ravel() for row in rows]) for key in pad_values}
    datasets.Dataset(pyarrow.table(columns)).save_to_disk(directory)
    stored = datasets.load_from_disk(directory).with_format("arrow")

    def iter_batches() -> Iterator[dict[str, np.ndarray]]:
        for group in groups:
            table_slice, batch = stored[group], {}
            for key, pad in pad_values.items():
                column, example = table_slice[key].combine_chunks(), rows[0][key]
                values, ends = column.flatten().to_numpy(zero_copy_only=False), column.offsets.to_numpy().tolist()
                parts = [values[a:b].reshape(-1, *example.shape[1:]) for a, b in zip(ends, ends[1:], strict=False)]  # noqa: RUF007
                batch[key] = _pad_arrays(parts, pad) if example.ndim else values
            yield batch

    return lambda: _convert_to_mlx(iter_batches())


def _make_torch_loader(rows: Rows, groups: list[list[int]], collate: Collate, worker_count: int) -> Callable[[], None]:
    from torch.utils.data import DataLoader

    # Forked workers share the rows, and persistent ones start during the warm-up epoch.
    options = {"persistent_workers": True, "multiprocessing_context": "fork"} if worker_count else {}
    loader = DataLoader(rows, batch_sampler=groups, collate_fn=collate, num_workers=worker_count, **options)
    return lambda: _convert_to_mlx(loader)


def _make_grain_loader(rows: Rows, groups: list[list[int]], collate: Collate, thread_count: int) -> Callable[[], None]:
    import grain

    ordered_rows = [rows[index] for group in groups for index in group]
    batches = grain.MapDataset.source(ordered_rows).batch(32, batch_fn=collate)
    options = grain.ReadOptions(num_threads=thread_count, prefetch_buffer_size=4 * thread_count)
    return lambda: _convert_to_mlx(batches.to_iter_dataset(options))


def _make_lhotse_loader(rows: Rows, collate: Collate, order: dict[str, Any]) -> Callable[[], None]:
    """Lhotse's sampler chooses the batches itself, from cuts whose durations are the rows' lengths."""
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler, SimpleCutSampler

    cuts = CutSet([MonoCut(str(index), 0, len(row["input_ids"]), 0) for index, row in enumerate(rows)])
    if "max_shapes" in order:
        sampler = SimpleCutSampler(cuts, max_cuts=32, shuffle=order.get("shuffle", True))
    else:
        sampler = DynamicBucketingSampler(cuts, max_cuts=32, num_buckets=16, shuffle=True)
    return lambda: _convert_to_mlx(collate([rows[int(cut.id)] for cut in batch]) for batch in sampler)


def _busy_wait(duration: float) -> None:
    end = time.perf_counter() + duration
    while time.perf_counter() < end:
        pass


def _measure_wait_fraction(data: Any, step: Callable[[float], None], prefetch: int) -> float:
    batches, waited = cot.iterate_batches(data, 32, prefetch=prefetch, epochs=None), 0.0
    next(batches)
    started = time.perf_counter()
    for _ in range(700):
        step(_STEP_SECONDS)
        requested_at = time.perf_counter()
        batch = next(batches)
        mx.eval(batch)
        waited += time.perf_counter() - requested_at
    batches.close()
    return waited / (time.perf_counter() - started)
