"""Locating, downloading and reading model weights, by directory or by hub name with an optional subdirectory."""

import os
import posixpath
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import mlx.core as mx

from mlx_cot.errors import SourceNotFoundError, UnverifiedCacheError
from mlx_cot.runtime.files import read_json as read_json
from mlx_cot.runtime.hub import find_model_files, fingerprint_files, split_hub_name
from mlx_cot.runtime.torch_file import read_torch_file
from mlx_cot.utils import fetch_from_hub

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.py")
_SAFETENSORS, _TORCH_FILE = "model*.safetensors", "pytorch_model.bin"


def fetch_model(name: str, *patterns: str, revision: str | None = None) -> Path:
    """Return the local directory of `name`, downloading the files that match `patterns` if it is a hub name.

    `owner/model/sub/directory` selects a subdirectory of a repository.
    """
    if (directory := Path(name).expanduser()).is_dir():
        return directory
    repository, subdirectory = split_hub_name(name)
    try:
        directory = fetch_from_hub(
            repository, [posixpath.join(subdirectory, pattern) for pattern in patterns], revision=revision
        )
    except FileNotFoundError as error:
        expected = "starter, a size such as small, a run, or a model directory or hub name (owner/model[/subdirectory])"
        raise ValueError(f"cannot load the model {name!r} ({error}). Pass {expected}") from error
    return directory / subdirectory


def fetch_weights(name: str, revision: str | None = None) -> Path:
    """Return the local directory of `name` with its weights, preferring safetensors to `pytorch_model.bin`."""
    try:
        return fetch_model(name, _SAFETENSORS, revision=revision)
    except (ValueError, UnverifiedCacheError) as error:
        if isinstance(error.__cause__, SourceNotFoundError):
            raise
        return fetch_model(name, _TORCH_FILE, revision=revision)


def list_weight_files(directory: Path) -> list[Path]:
    """Return the safetensors files in `directory`, or else its `pytorch_model.bin`."""
    files = find_model_files(directory, _SAFETENSORS) or find_model_files(directory, _TORCH_FILE)
    if not files:
        raise FileNotFoundError(f"{directory} has no weights: expected model.safetensors")
    return files


def read_tensors(directory: Path) -> dict[str, mx.array]:
    """Return all tensors in `directory` by name. Tensors in safetensors files load lazily."""
    tensors: dict[str, mx.array] = {}
    for file in list_weight_files(directory):
        tensors |= read_torch_file(file) if file.name == _TORCH_FILE else read_safetensors(file)
    return tensors


def read_safetensors(file: Path) -> dict[str, mx.array]:
    """Load `file` lazily. Raises `ValueError` if its header is invalid."""
    try:
        return cast(dict[str, mx.array], mx.load(str(file)))
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"cannot read {file} ({error})") from error


def cast_loaded_tensor(tensor: mx.array) -> mx.array:
    """Cast `tensor` to float32, unless it is a bfloat16 or quantized matrix."""
    if tensor.ndim == 2 and tensor.dtype in (mx.bfloat16, mx.uint32, mx.uint8):
        return tensor
    return tensor.astype(mx.float32)


@dataclass(frozen=True)
class BaseWeights:
    """A reference to the stored weights that a model was initialized from."""

    name: str  # a hub name, or an absolute path
    directory: Path
    is_language_model: bool = False  # if true, the weights cover only the backbone

    @classmethod
    def from_directory(cls, name: str, directory: Path, is_language_model: bool = False) -> BaseWeights:
        """Refer to the weights of `name` in `directory`. A local `name` is replaced by the absolute path."""
        directory = Path(os.path.abspath(directory))
        is_local = Path(name).expanduser().exists()
        return cls(str(directory) if is_local else name, directory, is_language_model)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the complete weight files."""
        return fingerprint_files(list_weight_files(self.directory))

    def to_json(self) -> dict[str, Any]:
        location = {"name": self.name, "folder": str(self.directory)}
        return location | {"is_language_model": self.is_language_model, "fingerprint": self.fingerprint}
