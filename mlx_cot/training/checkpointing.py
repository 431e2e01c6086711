"""The run directory: its checkpoints, its copy of the base weights and its metrics file.

Checkpoints are written atomically. Nothing is written or deleted through a link, because a forked run may share linked
files with its parent.
"""

import dataclasses
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map_with_path

from mlx_cot.errors import format_value
from mlx_cot.models.checkpoints import (
    BASE_COPY,
    OPTIMIZER,
    WEIGHTS,
    Checkpoint,
    format_checkpoint_name,
    list_checkpoints,
    needs_base,
    write_arrays,
    write_model,
)
from mlx_cot.models.weights import SMALL_FILES, BaseWeights, list_weight_files
from mlx_cot.runtime.files import create_directory_atomic, delete_directory, delete_directory_atomic, write_atomic

METRICS_FILE, CONFIG_FILE = "metrics.jsonl", "config.toml"
_TEMPORARY_DIRECTORY = ".partial-checkpoint"
# What may exist in a new run's directory: hidden files, redirected output, and wandb's files, which precede step 1.
_ALLOWED_IN_NEW_RUN = (".*", "*.log", "*.out", "*.err", "wandb", "wandb-id")


def find_resume_checkpoint(run_directory: Path, resume: bool) -> Checkpoint | None:
    """Return the checkpoint to resume from, or None to start at step 0.

    Raises:
        FileExistsError: A new run would overwrite files in `run_directory`.
        FileNotFoundError: `resume` is set, but there is no checkpoint.
    """
    if list_checkpoints(run_directory):
        if not resume:
            raise FileExistsError(f"{run_directory} already contains a run: pass --resume, or choose another --out")
        return Checkpoint(run_directory)
    # Step 1 is always saved, so a run with one step and no checkpoint failed during that save and can be restarted.
    step_count = _count_recorded_steps(run_directory)
    if step_count > 1:
        raise FileExistsError(
            f"{run_directory} contains the metrics of {step_count:,} steps, but no checkpoint: "
            "restore a checkpoint, or choose another --out"
        )
    if resume:
        raise FileNotFoundError(f"there is no checkpoint to resume in {run_directory}: restart without --resume")
    _validate_output_directory(run_directory)
    return None


def open_run_directory(run_directory: Path, model: nn.Module, step: int, resume: bool) -> MetricsFile:
    """Lock `run_directory` for training from `step`, store the model's base weights, and truncate the metrics.

    Returns:
        The open metrics file. Closing it releases the lock.
    """
    metrics = MetricsFile(run_directory)
    with ExitStack() as on_error:
        on_error.callback(metrics.close)
        latest = find_resume_checkpoint(run_directory, resume or step > 0)
        latest_step = latest.state["step"] if latest else 0
        if latest_step != step:
            raise FileExistsError(
                f"the run in {run_directory} is at step {latest_step}, but this Trainer is at step {step}: "
                "create the Trainer again with resume=True"
            )
        if needs_base(model):
            model.base = _store_base_weights(run_directory, model.base)
        metrics.truncate_after(step)
        on_error.pop_all()
    return metrics


def save_checkpoint(run_directory: Path, model: nn.Module, optimizer_state: Any, state: dict[str, Any]) -> Path:
    """Write the checkpoint of `state["step"]` atomically, and return its directory. `state` goes into state.json."""
    directory = run_directory / format_checkpoint_name(state["step"])
    with create_directory_atomic(directory, _TEMPORARY_DIRECTORY) as temporary_directory:
        write_model(temporary_directory, model, state)
        write_arrays(temporary_directory / OPTIMIZER, optimizer_state)
    return directory


def delete_old_checkpoints(run_directory: Path, keep: int, protected_steps: Collection[int]) -> None:
    """Delete every checkpoint except the latest `keep` and those of `protected_steps`."""
    for step, directory in list(list_checkpoints(run_directory).items())[:-keep]:
        if step not in protected_steps:
            delete_directory_atomic(directory, _TEMPORARY_DIRECTORY)


def read_metrics(run_directory: Path) -> list[dict[str, Any]]:
    """Return the records of metrics.jsonl, ignoring an unterminated last line."""
    path = run_directory / METRICS_FILE
    *lines, _ = path.read_bytes().split(b"\n") if path.exists() else [b""]
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise ValueError(f"cannot read {path} ({error})") from error


class MetricsFile:
    """Appends one JSON line per step to metrics.jsonl. While open, it holds the run directory's exclusive lock."""

    def __init__(self, run_directory: Path) -> None:
        run_directory.mkdir(parents=True, exist_ok=True)
        _replace_link_with_copy(run_directory / METRICS_FILE)
        self._file = (run_directory / METRICS_FILE).open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel releases it if the process is killed
        except BlockingIOError:
            self.close()
            raise BlockingIOError(f"another process is training in {run_directory}") from None

    def truncate_after(self, step: int) -> None:
        """Remove the records after `step`, which a killed run wrote after its last checkpoint."""
        self._file.seek(0)
        end_offset = 0
        for line in self._file:
            try:
                if not line.endswith(b"\n") or (line.strip() and json.loads(line)["step"] > step):
                    break
            except ValueError, KeyError, TypeError:
                break
            end_offset += len(line)
        self._file.truncate(end_offset)

    def write(self, record: dict[str, Any]) -> None:
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


@dataclass
class BestCheckpoint:
    """Tracks the checkpoint with the lowest validation loss, also across a change of validation set.

    Attributes:
        record: `{"step", "loss"}`, or None before the first validation.
        previous_steps: The best steps on earlier validation sets. Their checkpoints are never deleted.
        is_stale: Whether the loss in `record` was measured on another validation set.
    """

    record: dict[str, Any] | None = None
    previous_steps: list[int] = field(default_factory=list)
    is_stale: bool = False

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, validation_fingerprint: str | None) -> Self:
        with checkpoint.wrap_state_errors():
            state = checkpoint.state
            best = cls(state["best"], list(state.get("previous_best_steps", [])))
            if state["validation"] != validation_fingerprint and best.record and validation_fingerprint is not None:
                best.is_stale = True
                best.previous_steps = sorted({*best.previous_steps, best.record["step"]})
        return best

    @property
    def protected_steps(self) -> list[int]:
        return [*self.previous_steps, *([self.record["step"]] if self.record else [])]

    def record_loss(self, step: int, loss: float) -> None:
        if self.record is None or loss < self.record["loss"]:
            self.record = {"step": step, "loss": loss}

    def refresh_loss(self, run_directory: Path, model: nn.Module, compute_loss: Callable[[], float]) -> None:
        """Replace a stale loss with `compute_loss()`, called while `model` has the best checkpoint's weights."""
        if not (self.is_stale and self.record):
            return
        step = self.record["step"]
        directory = list_checkpoints(run_directory).get(step)
        if directory is None:
            self.record, self.is_stale = None, False
            return
        saved_weights = Checkpoint(directory).read_arrays(WEIGHTS)

        def select_weight(name: str, weight: mx.array) -> mx.array:
            """Layers and embedding rows that were added after `step` keep their current values."""
            saved = saved_weights.get(name, weight)
            return saved if saved.shape == weight.shape else mx.concatenate([saved, weight[len(saved) :]])

        current_weights = model.parameters()
        try:
            model.update(tree_map_with_path(select_weight, current_weights))
            self.record, self.is_stale = {"step": step, "loss": compute_loss()}, False
        finally:
            model.update(current_weights)


def _count_recorded_steps(run_directory: Path) -> int:
    path = run_directory / METRICS_FILE
    return len(path.read_bytes().splitlines()) if path.exists() else 0


def _validate_output_directory(directory: Path) -> None:
    """Raise unless a new run in `directory` would neither overwrite nor shadow anything."""
    is_reserved = directory.name in ("best", BASE_COPY) or directory.match("checkpoint-*")
    if is_reserved and list_checkpoints(directory.parent):
        raise FileExistsError(
            f"output directory {directory} is a reserved name in the run {directory.parent}: choose another"
        )
    # An attempt that failed before its first checkpoint may have left these.
    leftovers = (METRICS_FILE, CONFIG_FILE, "samples", BASE_COPY) if (directory / METRICS_FILE).exists() else ()
    entries = directory.iterdir() if directory.exists() else ()
    unexpected = sorted(path.name for path in entries if not any(map(path.match, _ALLOWED_IN_NEW_RUN + leftovers)))
    if unexpected:
        raise FileExistsError(
            f"output directory {directory} contains {format_value(unexpected)}: choose a new or empty directory"
        )


def _store_base_weights(run_directory: Path, base: BaseWeights) -> BaseWeights:
    """Link or copy local base weights into the run, so that the original may be deleted. Return the base to record.

    A Hub model stays in the Hub cache.
    """
    stored = dataclasses.replace(base, directory=Path(os.path.abspath(run_directory / BASE_COPY)))
    if not os.path.isabs(base.name) or stored == base:
        return base
    if os.path.lexists(stored.directory):
        with suppress(FileNotFoundError):
            if stored.fingerprint == base.fingerprint:
                return stored
        if list_checkpoints(run_directory):
            return base  # this run did not write that directory, so it must not replace it
        delete_directory(stored.directory)  # left by an attempt that saved no checkpoint
    with create_directory_atomic(stored.directory, _TEMPORARY_DIRECTORY) as temporary_directory:
        for path in list_weight_files(base.directory):
            _link_or_copy(path.resolve(), temporary_directory / path.name)
        for path in {path for pattern in SMALL_FILES for path in base.directory.glob(pattern) if path.is_file()}:
            shutil.copyfile(path, temporary_directory / path.name)
        if (base.directory / "vocab").is_dir():
            shutil.copytree(base.directory / "vocab", temporary_directory / "vocab")
        if dataclasses.replace(base, directory=temporary_directory).fingerprint != base.fingerprint:
            raise ValueError(f"the base weights in {base.directory} changed after they were loaded: restart the run")
    return dataclasses.replace(stored)  # drops the cached fingerprint of a replaced copy


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, target)


def _replace_link_with_copy(path: Path) -> None:
    if path.exists() and (path.is_symlink() or path.stat().st_nlink > 1):
        write_atomic(path, path.read_bytes(), follow_symlinks=False)
