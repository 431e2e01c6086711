"""Reporting a run's progress to the terminal and to Weights & Biases."""

import dataclasses
import math
import secrets
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import mlx.nn as nn

from mlx_cot.datasets.dataset import Dataset
from mlx_cot.errors import import_extra
from mlx_cot.nn.ops import list_arrays

if TYPE_CHECKING:
    from mlx_cot.training.trainer import Trainer

_LOG_INTERVAL_SECONDS = 10


def describe_run(model: nn.Module, data: Dataset, validation: Dataset | None) -> str:
    """Return a one-line summary: the trainable parameter count, the layout and the row counts."""
    trainable_count = _count_parameters(model.trainable_parameters())
    fields = [f"training {trainable_count:,} parameters"]
    if trainable_count < _count_parameters(model.parameters()):
        fields.append("the rest frozen")
    fields += [f"{data.spec.layout.name} layout", f"{len(data):,} rows"]
    if validation is not None:
        fields.append(f"validating on {len(validation):,}")
    return ", ".join(fields)


class StatusLine:
    """A `report` callback for `Trainer.run` that prints the step, loss, throughput and peak memory to stderr.

    On a terminal it overwrites one line. Otherwise, as under `mlx.launch`, it prints a line every 10 seconds.
    Validation steps and the last step always get their own line.
    """

    def __init__(self, total_steps: int) -> None:
        self._total_steps = total_steps
        self._last_print_time = -math.inf
        self._needs_newline = False

    def __call__(self, record: dict[str, Any]) -> None:
        step, has_validation = record["step"], "validation_loss" in record
        line = f"step {step:,}/{self._total_steps:,}  loss {record['loss']:.3f}"
        if has_validation:
            line += f"  validation {record['validation_loss']:.3f}"
        line += f"  {record['tokens_per_second']:,.0f} tokens/s  {record['peak_memory_bytes'] / 1e9:.2f} GB"
        is_permanent = has_validation or step == self._total_steps
        if sys.stderr.isatty():
            print(f"\r{line}\x1b[K", end="\n" if is_permanent else "", file=sys.stderr, flush=True)
            self._needs_newline = not is_permanent
        elif is_permanent or time.monotonic() - self._last_print_time >= _LOG_INTERVAL_SECONDS:
            print(line, file=sys.stderr, flush=True)
            self._last_print_time = time.monotonic()

    def close(self) -> None:
        if self._needs_newline:
            print(file=sys.stderr)


class WandbReporter:
    """A context manager and `report` callback for `Trainer.run` that logs metrics and audio to Weights & Biases.

    A resumed run keeps its wandb id. Environment variables such as WANDB_PROJECT and WANDB_MODE apply.

    Args:
        trainer: Provides the run's name, directory and config.
        project: The wandb project, or None for wandb's default.
    """

    def __init__(self, trainer: Trainer, project: str | None = None) -> None:
        self._wandb = import_extra("wandb", "wandb")
        self._trainer, self._project = trainer, project

    def __enter__(self) -> Self:
        trainer = self._trainer
        id_file = trainer.out / "wandb-id"
        trainer.out.mkdir(parents=True, exist_ok=True)
        if not (trainer.step and id_file.exists()):
            id_file.unlink(missing_ok=True)
            id_file.write_text(secrets.token_hex(8))
        config = dataclasses.asdict(trainer.options) | {"seed": trainer.seed, "data": trainer.data.describe()}
        try:
            self._run = self._wandb.init(
                project=self._project,
                name=trainer.out.absolute().name,
                id=id_file.read_text().strip(),
                resume="allow",
                dir=trainer.out,
                config=config,
            )
        except self._wandb.Error as error:
            raise ValueError(f"cannot report to wandb: {error}") from error
        # wandb's built-in step must increase, but a resumed run repeats the steps after its last checkpoint.
        self._run.define_metric("*", step_metric="step")
        return self

    def __call__(self, record: dict[str, Any], audio_paths: Sequence[Path] = ()) -> None:
        """Log one step's metrics, and the WAV files that `SampleWriter` returned for it."""
        samples = {f"sample_{number}": self._wandb.Audio(str(path)) for number, path in enumerate(audio_paths, 1)}
        self._run.log(record | samples)

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._run.finish(exit_code=int(error is not None))


def _count_parameters(tree: Any) -> int:
    return sum(array.size for array in list_arrays(tree))
