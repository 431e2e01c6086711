"""Reading and writing a checkpoint directory: `state.json`, the weights and the vocabulary."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_cot.datasets.spec import Spec
from mlx_cot.migrations import checkpoint as format_1
from mlx_cot.models.base import SpeechModel
from mlx_cot.models.metadata import write_metadata
from mlx_cot.models.weights import read_json, read_safetensors

FORMAT_VERSION = 2
STATE, WEIGHTS, OPTIMIZER = "state.json", "model.safetensors", "optimizer.safetensors"
BASE_COPY = "base"  # a subdirectory of a run
_CHECKPOINT_NAME = re.compile(r"checkpoint-([0-9]+)")
_MODEL_KEYS = ("family", "config", "spec", "statistics", "base", "tuning")


def format_checkpoint_name(step: int) -> str:
    return f"checkpoint-{step:06d}"


def list_checkpoints(run: Path) -> dict[int, Path]:
    """Return the checkpoint directories in `run` by step, oldest first."""
    matches = {path: _CHECKPOINT_NAME.fullmatch(path.name) for path in run.glob("checkpoint-*")}
    return dict(sorted((int(match[1]), path) for path, match in matches.items() if match))


def has_checkpoint(path: Path) -> bool:
    """Return whether `path` is a run, a checkpoint, `RUN/best` or an export in checkpoint format."""
    run = path.parent if path.name == "best" else path
    return (path / STATE).is_file() or bool(list_checkpoints(run)) or (run / "metrics.jsonl").exists()


def needs_base(model: nn.Module) -> bool:
    """Return whether checkpoints of `model` store only its trainable parameters, and so need its base weights."""
    if not isinstance(model, SpeechModel):
        return False
    return model.has_upstream_format or bool(model.tuning and model.tuning.has_frozen_weights)


def write_model(directory: Path, model: nn.Module, state: dict[str, Any]) -> None:
    """Write the weights, vocabulary and config of `model` to the empty `directory`. `state` goes in `state.json`."""
    write_arrays(directory / WEIGHTS, model.trainable_parameters() if needs_base(model) else model.parameters())
    if metadata := getattr(model, "training_metadata", None):
        write_metadata(directory, metadata)
    model_state = None
    if isinstance(model, SpeechModel):
        model.spec.save_vocab(directory / "vocab")
        model_state = {
            "family": model.family,
            "config": vars(model.config),
            "spec": model.spec.to_json(),
            "statistics": model.statistics.to_json(),
            "base": model.base.to_json() if model.base and needs_base(model) else None,
            "tuning": asdict(model.tuning) if model.tuning and needs_base(model) else None,
        }
    record = {"format": FORMAT_VERSION, **state, "model": model_state}
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in record.items()]
    (directory / STATE).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_arrays(path: Path, tree: Any) -> None:
    """Write a `tree` of arrays to the safetensors file `path`."""
    with open(path, "wb") as file:  # with a Python file object, a full disk raises OSError
        mx.save_safetensors(file, dict(tree_flatten(tree)))


class Checkpoint:
    """One checkpoint, migrated to the current format. `state` is the content of its `state.json`.

    Args:
        path: A checkpoint directory, a run directory or `RUN/best`.
        which: For a run, "latest" (the default), "best" or a step number.
        exact: Treat `path` as the checkpoint directory, even if it contains other checkpoints.
    """

    def __init__(self, path: str | os.PathLike[str], which: str | int | None = None, *, exact: bool = False) -> None:
        self.directory = Path(path) if exact else _resolve_checkpoint_path(Path(path).expanduser(), which)
        state = read_json(self.directory / STATE)
        self.written_format = state.get("format")
        if self.written_format not in (None, 1, FORMAT_VERSION):
            problem = f"has format {self.written_format!r}, but this release supports formats up to {FORMAT_VERSION}"
            raise ValueError(f"{self.directory} {problem}: upgrade mlx-cot")
        with self.wrap_state_errors():
            self.state = format_1.migrate_format_1_state(state, self.directory) if state["format"] == 1 else state
            if model_state := self.state["model"]:
                self.state["model"] = {key: model_state[key] for key in _MODEL_KEYS}
                self.state["model"]["config"] = format_1.migrate_model_config(model_state)

    def read_spec(self) -> Spec:
        """Return the `Spec` of the batches that the model was trained on."""
        with self.wrap_state_errors():
            if self.state["model"] is None:
                hint = f"instantiate it and pass {self.directory / WEIGHTS} to its load_weights()"
                raise ValueError(f"{self.directory} stores a model of your own class: {hint}")
            fields = self.state["model"]["spec"]
            return Spec.from_json(fields, Spec.load_vocab(fields, self.directory / "vocab"))

    def read_arrays(self, file: str) -> dict[str, mx.array]:
        """Read and evaluate the arrays in `file`, under their current names."""
        try:
            arrays = read_safetensors(self.directory / file)
            mx.eval(arrays)
        except (RuntimeError, ValueError) as error:
            raise self._make_read_error(file, error.__cause__ or error) from error
        return format_1.rename_format_1_weights(arrays) if self.written_format == 1 else arrays

    def load_weights(self, model: nn.Module) -> None:
        """Load the weights into `model`. Names and shapes must match what `write_model` would write for it."""
        arrays = self.read_arrays(WEIGHTS)
        expected = dict(tree_flatten(model.trainable_parameters() if needs_base(model) else model.parameters()))
        shapes = [{name: array.shape for name, array in side.items()} for side in (arrays, expected)]
        if mismatched := sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()}):
            raise ValueError(f"the weights in {self.directory} do not match the model at parameter {mismatched[0]}")
        # float16 is only a storage format, which halves the size of the bundled model.
        weights = [(name, x.astype(mx.float32) if x.dtype == mx.float16 else x) for name, x in arrays.items()]
        model.load_weights(weights, strict=False)

    @contextmanager
    def wrap_state_errors(self) -> Iterator[None]:
        """Convert errors from a missing or invalid key of `state` to a `ValueError` that names the file."""
        try:
            yield
        except KeyError as error:
            raise self._make_read_error(STATE, f"{error} is missing or unknown") from error
        except (TypeError, AttributeError, IndexError) as error:
            raise self._make_read_error(STATE, error) from error

    def _make_read_error(self, file: str, cause: object) -> ValueError:
        return ValueError(
            f"cannot read {self.directory / file} ({cause}). Move its directory to use an earlier checkpoint"
        )


def _resolve_checkpoint_path(path: Path, which: str | int | None) -> Path:
    if path.name == "best" and not path.exists():
        if which not in (None, "best"):
            raise ValueError(f"{path} conflicts with checkpoint={which!r}: pass only one of them")
        path, which = path.parent, "best"
    elif path.name == "best" and (path / STATE).is_file() and list_checkpoints(path.parent):
        best = Checkpoint(path.parent).state.get("best")
        if best and best["step"] != (step := read_json(path / STATE).get("step")):
            raise ValueError(
                f"{path} is ambiguous: the directory holds step {step}, but the run's best step is {best['step']}. "
                f"Rename the directory, or pass {path.parent} with --checkpoint best"
            )
    checkpoints = list_checkpoints(path)
    if not checkpoints:
        if not (path / STATE).is_file():
            raise FileNotFoundError(f"there is no checkpoint in {path}")
        if which is not None:
            raise ValueError(f"checkpoint={which!r} requires a run directory, but {path} is a single checkpoint")
        return path
    if which in (None, "latest"):
        return checkpoints[max(checkpoints)]
    if which == "best":
        best = Checkpoint(path).state.get("best")
        if not best:
            raise ValueError(f"{path} has no best checkpoint: the run has no validation loss")
        which = best["step"]
    if not str(which).isdecimal() or int(str(which)) not in checkpoints:
        raise ValueError(
            f"{path} has no checkpoint {which!r}: expected best, latest or one of the steps {list(checkpoints)}"
        )
    return checkpoints[int(str(which))]
