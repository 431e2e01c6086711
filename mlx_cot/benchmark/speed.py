"""Throughput of data loading, and of training and generation with the commands' default options."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import mlx.core as mx

from mlx_cot.batching.iterator import iterate_batches
from mlx_cot.benchmark.synthetic import SHAPES, SyntheticRowGenerator, write_corpus
from mlx_cot.generation.generator import Generator
from mlx_cot.layouts.frames import FrameDataset
from mlx_cot.models.base import SpeechModel
from mlx_cot.plan import PlanWord
from mlx_cot.runtime.device import is_cpu_device
from mlx_cot.training.trainer import Trainer

_LOADING_BATCH_SIZE = 32
_ROW_COUNT, _TRAINING_BATCH_SIZE = 64, 6  # about 2,000 positions per batch
_WARMUP_STEPS = 2
_TEXT = "Come in and sit by the fire."
_FRAME_COUNT = 33
# With a provided plan and EOS disabled, an untrained model generates only audio frames.
_STEERING = {"plan": [PlanWord(8, 10, 4)] * len(_TEXT.split()), "stop_threshold": 1, "guards": False}


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of one call of `function`."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_best_seconds(function: Callable[[], object], time_budget: float) -> float:
    """Call `function` repeatedly for `time_budget` seconds, at least once, and return the minimum wall time."""
    durations = [measure_seconds(function)]
    while sum(durations) < time_budget:
        durations.append(measure_seconds(function))
    return min(durations)


def time_loading(directory: Path, row_count: int, time_budget: float) -> dict[str, Any]:
    """Write `row_count` synthetic rows to `directory`, and time cold and cached opening, and iteration."""
    corpus = directory / "corpus.jsonl"
    write_corpus(corpus, "recipe", row_count)
    open_corpus = partial(FrameDataset, corpus, tokenizer="bytes", cache_dir=directory / "cache")
    cold_seconds, cached_seconds = measure_seconds(open_corpus), measure_seconds(open_corpus)
    data = open_corpus()

    def run_epoch(**batch_options: Any) -> None:
        for batch in iterate_batches(data, _LOADING_BATCH_SIZE, **batch_options):
            mx.eval(batch)

    return {
        "rows": row_count,
        "megabytes": corpus.stat().st_size / 1e6,
        "first_open_seconds": cold_seconds,
        "second_open_seconds": cached_seconds,
        "grouped_rows_per_second": len(data) / measure_best_seconds(run_epoch, time_budget),
        "shuffled_rows_per_second": len(data) / measure_best_seconds(partial(run_epoch, max_shapes=None), time_budget),
    }


class _TimeBudgetExceededError(Exception):
    pass


def time_model(size: str, backbone: str, directory: Path, time_budget: float) -> dict[str, Any]:
    """Return the training throughput, peak memory and decoding speed of a randomly initialized model."""
    # Rows of similar length yield one batch shape.
    row_generator = SyntheticRowGenerator(SHAPES["recipe"]._replace(spread=0, speakers=8))
    data = FrameDataset(
        [row_generator.make_speech_row() for _ in range(_ROW_COUNT)], tokenizer="bytes", cot_mode="plan"
    )
    batches = {"batch_size": _TRAINING_BATCH_SIZE, "max_shapes": 1, "drop_last": True}
    trainer = Trainer(data, directory, model=size, backbone=backbone, batches=batches)
    steps = _time_training_steps(trainer, time_budget)
    seconds = sum(map(_get_step_seconds, steps))
    generator = Generator(
        cast(SpeechModel, trainer.model), compile=not is_cpu_device()
    )  # compiling takes about 30 s on a CPU
    return {
        "step_seconds": seconds / len(steps),
        "tokens_per_second": sum(step["tokens"] for step in steps) / seconds,
        "peak_gb": max(step["peak_memory_bytes"] for step in steps) / 1e9,
        "frames_per_second": _measure_frame_rate(generator, 1, time_budget),
        "frames_per_second_of_16": _measure_frame_rate(generator, 16, time_budget),
    }


def _time_training_steps(trainer: Trainer, time_budget: float) -> list[dict[str, Any]]:
    steps = []

    def record_step(step: dict[str, Any]) -> None:
        if step["step"] > _WARMUP_STEPS:
            steps.append(step)
            if sum(map(_get_step_seconds, steps)) >= time_budget:
                raise _TimeBudgetExceededError

    with suppress(_TimeBudgetExceededError):
        trainer.run(record_step)
    return steps


def _get_step_seconds(step: dict[str, Any]) -> float:
    return step["tokens"] / step["tokens_per_second"]


def _measure_frame_rate(generator: Generator, text_count: int, time_budget: float) -> float:
    """Return the frames generated per second for a batch of `text_count` texts, including the prefill."""
    generate: Any = partial(generator, [_TEXT] * text_count, max_frames=_FRAME_COUNT, **_STEERING)
    frames = sum(len(speech.codes) for speech in generate())  # this first call also compiles
    return frames / measure_best_seconds(generate, time_budget / 2)
