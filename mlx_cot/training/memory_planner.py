"""Choosing the micro-batch size and gradient checkpointing so that a step fits in memory.

Candidate plans are estimated from the model's shapes, then confirmed by a dry run. No plan changes a step's rows.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import psutil

from mlx_cot.batching.iterator import BatchIterator
from mlx_cot.datasets.batch import Batch
from mlx_cot.models.base import SpeechModel
from mlx_cot.nn.ops import list_arrays
from mlx_cot.nn.precision import evaluate_weights
from mlx_cot.runtime.memory import CACHE_BYTES, get_working_set_bytes, lower_cache_limit
from mlx_cot.training.options import TrainOptions
from mlx_cot.training.step import DEFAULT_MAX_GRAPHS, TrainStep

GB = 1e9
_BUDGET_FRACTION = 0.9  # of the available memory; the rest is for Python and for other programs
_MAX_SHARED_ACTIVATION_BYTES = 1.5 * GB  # the default cap where other programs share the memory
_GRAPH_FRACTION = 0.05  # of the budget, for compiled graphs
_MIN_GRAPHS = 8  # with fewer, most micro-batches would run uncompiled anyway
_MAX_HEAVIEST_BATCHES = 17  # `heaviest_first` moves at most this many batches to the front

# Host memory of a compiled graph for one forward or backward pass through one layer, fitted to the growth of RSS.
_GRAPH_BYTES_PER_PASS = 450_000


class MicroBatchPlan(NamedTuple):
    """`max_tokens` is the limit on padded positions per micro-batch. A row is never split."""

    max_tokens: int
    gradient_checkpointing: bool

    def split_batch(self, batch: Batch) -> list[Batch]:
        """Split `batch` by rows into the fewest micro-batches that fit, of near-equal size."""
        row_count, length = batch["attention_mask"].shape
        micro_batch_count = math.ceil(row_count / max(1, self.max_tokens // length))
        size = math.ceil(row_count / micro_batch_count)
        if size == row_count:
            return [batch]
        starts = range(0, row_count, size)
        return [{name: array[start : start + size] for name, array in batch.items()} for start in starts]


def plan_micro_batches(
    model: nn.Module,
    optimizer: optimizers.Optimizer,
    batches: BatchIterator,
    options: TrainOptions,
    log: Callable[[str], object],
) -> tuple[MicroBatchPlan, TrainStep]:
    """Return the fastest plan that fits in `options.memory`, and the training step for it.

    Enables gradient checkpointing on `model` if the plan needs it. A custom model always gets whole batches.
    `batches` is not advanced. `log` receives progress messages and the chosen plan.

    Raises:
        ValueError: A micro-batch of one row does not fit.
    """

    def create_train_step() -> TrainStep:
        return TrainStep(model, optimizer, clip=options.clip, compile=bool(options.compile))

    heaviest_batches = _list_heaviest_batches(batches)
    shapes = [batch["attention_mask"].shape for batch in heaviest_batches]
    max_tokens, max_length = max(map(math.prod, shapes)), max(length for _, length in shapes)
    if not isinstance(model, SpeechModel):
        return MicroBatchPlan(max_tokens, gradient_checkpointing=False), create_train_step()

    budget_bytes = get_memory_budget(options.memory)
    cache_bytes = min(CACHE_BYTES, budget_bytes // 10)
    lower_cache_limit(cache_bytes)
    caps_activations = options.memory is None and options.gradient_checkpointing is None and _is_memory_shared()
    for plan in _generate_plans(max_tokens, max_length, options.gradient_checkpointing):
        recompute = plan.gradient_checkpointing
        splits = [plan.split_batch(batch) for batch in heaviest_batches]
        micro_batches, max_split_count = [split[0] for split in splits], max(map(len, splits))
        estimates = [model.estimate_activation_bytes(batch, recompute) for batch in micro_batches]
        graph_bytes = max(estimate_graph_bytes(model, batch, recompute) for batch in micro_batches)
        max_graphs = _compute_max_graphs(graph_bytes, budget_bytes) if options.compile else 0
        accumulates = options.accumulate > 1 or max_split_count > 1
        accumulator_bytes = _count_bytes(model.trainable_parameters()) if accumulates else 0
        overhead_bytes = accumulator_bytes + cache_bytes + max_graphs * graph_bytes

        required_bytes = _estimate_resident_bytes(model) + max(estimates) + overhead_bytes
        is_smallest = plan == MicroBatchPlan(max_length, gradient_checkpointing=True)
        exceeds_cap = caps_activations and max(estimates) > _MAX_SHARED_ACTIVATION_BYTES and not is_smallest
        if required_bytes > budget_bytes or exceeds_cap:
            continue

        if options.compile and not max_graphs:
            log(f"not compiling: the graph of each batch shape needs about {graph_bytes / GB:.2f} GB (--memory)")
        log(f"measuring memory on the largest batch{', and compiling' if max_graphs else ''}")
        model.set_gradient_checkpointing(recompute)
        train_step = create_train_step()
        train_step.max_graphs = max_graphs
        largest_micro_batch = micro_batches[estimates.index(max(estimates))]
        required_bytes = _measure_peak_bytes(train_step, largest_micro_batch) + overhead_bytes
        if required_bytes <= budget_bytes:
            log(f"{_format_plan(plan, max_split_count)}: {required_bytes / GB:.2f} of {budget_bytes / GB:.2f} GB")
            return plan, train_step
    raise ValueError(_format_memory_error(model, options, required_bytes, budget_bytes, max_length))


def get_memory_budget(gigabytes: float | None) -> int:
    """Return the bytes that training may use, including MLX's cache and compiled graphs.

    The default on a Mac follows Metal's recommended working set, because psutil's `available` omits memory that macOS
    would free. Elsewhere it follows the free memory.
    """
    if gigabytes:
        return int(gigabytes * GB)
    if working_set_bytes := get_working_set_bytes():
        return int(_BUDGET_FRACTION * working_set_bytes)
    allocated_bytes = mx.get_active_memory() + mx.get_cache_memory()
    free_bytes = psutil.virtual_memory().available if _is_memory_shared() else int(mx.device_info()["free_memory"])
    return int(_BUDGET_FRACTION * (free_bytes + allocated_bytes))


def estimate_graph_bytes(model: SpeechModel, batch: Batch, recompute: bool) -> int:
    """Estimate the host memory of the step's compiled graph for `batch`, which MLX's counters omit."""
    return model.count_layer_calls(batch, recompute) * (3 if recompute else 2) * _GRAPH_BYTES_PER_PASS


def _estimate_resident_bytes(model: nn.Module) -> int:
    """Count the weights, plus a gradient and two Adam moments for each trainable one."""
    return _count_bytes(model.parameters()) + 3 * _count_bytes(model.trainable_parameters())


def _count_bytes(tree: dict) -> int:
    return sum(array.nbytes for array in list_arrays(tree))


def _list_heaviest_batches(batches: BatchIterator) -> list[Batch]:
    options = dataclasses.replace(batches.options, heaviest_first=True, epochs=1, prefetch=0)
    return list(islice(BatchIterator(batches.data, options), _MAX_HEAVIEST_BATCHES))


def _generate_plans(max_tokens: int, max_length: int, gradient_checkpointing: bool | None) -> Iterator[MicroBatchPlan]:
    """Yield plans from fastest to smallest. Splitting a batch costs less time than recomputing its activations."""
    for recompute in (False, True) if gradient_checkpointing is None else (gradient_checkpointing,):
        token_count = max_tokens
        while token_count > max_length:
            yield MicroBatchPlan(token_count, recompute)
            token_count = math.ceil(token_count / 2)
        yield MicroBatchPlan(max_length, recompute)


def _compute_max_graphs(graph_bytes: int, budget_bytes: int) -> int:
    """Return how many compiled graphs of `graph_bytes` a run may keep; 0 if too few fit to be useful."""
    graph_count = int(_GRAPH_FRACTION * budget_bytes // graph_bytes)
    return min(graph_count, DEFAULT_MAX_GRAPHS) if graph_count >= _MIN_GRAPHS else 0


def _measure_peak_bytes(train_step: TrainStep, micro_batch: Batch) -> int:
    """Return the peak memory of a forward and backward pass, excluding MLX's cache."""
    evaluate_weights(train_step.model)
    mx.eval(train_step.optimizer.state)
    mx.reset_peak_memory()
    train_step.run_dry_step(micro_batch)
    return mx.get_peak_memory()


def _is_memory_shared() -> bool:
    return "free_memory" not in mx.device_info()  # only a GPU with dedicated memory reports it


def _format_plan(plan: MicroBatchPlan, max_split_count: int) -> str:
    batches = "whole batches" if max_split_count == 1 else f"up to {max_split_count} micro-batches"
    checkpointing = "with" if plan.gradient_checkpointing else "without"
    return f"{batches} of up to {plan.max_tokens:,} positions, {checkpointing} gradient checkpointing"


def _format_memory_error(
    model: SpeechModel, options: TrainOptions, required_bytes: int, budget_bytes: int, max_length: int
) -> str:
    hints = [f"a --max-seq-len under {max_length:,}"]
    if options.gradient_checkpointing is False:
        hints.append("--gradient-checkpointing")
    if model.base is None:
        hints.append("a smaller --model")
    elif not options.lora_rank:
        hints.append("--lora-rank 16")
    elif options.quantize != 4:
        hints.append("--quantize 4")
    hints.append("a larger --memory" if options.memory or get_working_set_bytes() else "closing other programs")
    return (
        f"insufficient memory: a micro-batch of 1 row needs about {required_bytes / GB:.2f} GB "
        f"({_estimate_resident_bytes(model) / GB:.2f} GB for weights and optimizer state), "
        f"but the limit is {budget_bytes / GB:.2f} GB. Try {', or '.join(hints)}"
    )
