"""Measurements that need a new process. `harness.run_in_subprocess` runs them."""

import gc
import json
import sys
import time
from collections.abc import Callable
from typing import Any

from benchmarks.harness import evaluate_batches, measure_seconds, silence_warnings

PLAIN_SHUFFLE = {"batch_size": 32, "max_shapes": None}


def get_private_megabytes() -> float:
    """Return the resident memory that is not backed by a file, in MB."""
    import psutil

    gc.collect()
    if sys.platform == "linux":
        memory = psutil.Process().memory_info()
        return (memory.rss - memory.shared) / 1e6
    return psutil.Process().memory_full_info().uss / 1e6


def _import_tokenizer_code() -> None:
    from transformers import AutoTokenizer, GPTNeoXConfig, GPTNeoXTokenizer  # noqa: F401


def _make_original_factory(reference: str, path: str, workers: int) -> Callable[[], Any]:
    from torch.utils.data import DataLoader

    from benchmarks.torch_original import open_original

    def make_loader() -> Any:
        rows, collate = open_original(reference, path, "frames", 10)
        worker_options = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
        return DataLoader(rows, 32, shuffle=True, collate_fn=collate, num_workers=workers, **worker_options)

    return make_loader


def measure_original_epochs(reference: str, path: str, workers: int) -> dict[str, float]:
    _import_tokenizer_code()
    make_loader = _make_original_factory(reference, path, workers)
    before, started = get_private_megabytes(), time.perf_counter()
    loader = make_loader()
    sum(1 for _ in loader)
    first = time.perf_counter() - started
    later = measure_seconds(lambda: sum(1 for _ in loader))
    return {"first": first, "rate": len(loader.dataset) / later, "memory": get_private_megabytes() - before}


def measure_original_start(reference: str, path: str) -> dict[str, float]:
    next(iter(_make_original_factory(reference, path, 0)()))
    return {"start": time.time() - float(sys.argv[-1])}


def measure_first_open(path: str) -> dict[str, float]:
    """Time an open with an empty cache, which includes loading the tokenizer."""
    _import_tokenizer_code()
    from mlx_cot import FrameDataset, iterate_batches

    before, started = get_private_megabytes(), time.perf_counter()
    data = FrameDataset(path, cot_mode="full")
    opened = time.perf_counter() - started
    evaluate_batches(iterate_batches(data, **PLAIN_SHUFFLE))
    return {"open": opened, "first": time.perf_counter() - started, "memory": get_private_megabytes() - before}


def measure_warm_start(path: str) -> dict[str, float]:
    from mlx_cot import FrameDataset, iterate_batches

    evaluate_batches([next(iterate_batches(FrameDataset(path, cot_mode="full"), **PLAIN_SHUFFLE))])
    return {"start": time.time() - float(sys.argv[-1])}


def measure_epochs(path: str) -> dict[str, float]:
    from mlx_cot import FrameDataset, iterate_batches

    before = get_private_megabytes()
    data = FrameDataset(path, cot_mode="full")
    opened = get_private_megabytes() - before
    evaluate_batches(iterate_batches(data, **PLAIN_SHUFFLE))
    memory = get_private_megabytes() - before
    plain = measure_seconds(lambda: evaluate_batches(iterate_batches(data, epochs=3, **PLAIN_SHUFFLE)))
    grouped = measure_seconds(lambda: evaluate_batches(iterate_batches(data, 32, epochs=3)))
    return {"plain": 3 * len(data) / plain, "grouped": 3 * len(data) / grouped, "opened": opened, "memory": memory}


if __name__ == "__main__":
    silence_warnings()
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
