"""Resolving a model name and loading the model: `starter`, a run, a checkpoint, an export or a pretrained model."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from mlx_cot.datasets.spec import Spec
from mlx_cot.models.base import SpeechModel
from mlx_cot.models.checkpoints import BASE_COPY, STATE, Checkpoint, has_checkpoint, list_checkpoints
from mlx_cot.models.config import FineTuningConfig, ModelConfig, SpeechStatistics
from mlx_cot.models.fine_tuning import apply_fine_tuning
from mlx_cot.models.metadata import read_metadata
from mlx_cot.models.registry import find_pretrained_family, get_family
from mlx_cot.models.weights import SMALL_FILES, BaseWeights, fetch_model, fetch_weights, read_json
from mlx_cot.nn.backbone import SIZES
from mlx_cot.nn.precision import evaluate_weights, match_layer_precision

SCRATCH_PREFIX = "scratch:"
STARTER_NAME = "starter"
STARTER_DIRECTORY = Path(__file__).absolute().parents[1] / "data" / "starter"
_HUB_NAME = re.compile(r"(?P<repository>\w+(?:[.-]\w+)*/\w+(?:[.-]\w+)*)(?:/(?P<subdirectory>.+))?", re.ASCII)
_HUB_SNAPSHOT = re.compile(r"/snapshots/(?P<revision>[0-9a-f]{40})(/|$)")

Name = str | os.PathLike[str]


class AmbiguousModelError(ValueError):
    """`name` refers to the model in `directory` and also to another model."""

    def __init__(self, name: str, directory: Path, alternative: str, hint: str) -> None:
        super().__init__(f"model name {name!r} is ambiguous: it matches {directory} and {alternative}. {hint}")
        self.name, self.directory = name, directory


def load_model(
    name: Name, *, checkpoint: str | int | None = None, base: Name | None = None, lazy: bool = False
) -> SpeechModel:
    """Load a speech model in evaluation mode.

    Args:
        name: "starter" (the bundled model), a run, a checkpoint, an export, or a pretrained model's directory or
            hub name.
        checkpoint: For a run, "latest" (the default), "best" or a step number.
        base: The current location of a fine-tuned model's base weights, if they have moved.
        lazy: Leave the weights on disk until first use, so that they can be cast or quantized without a full copy.
    """
    name = expand_model_name(name)
    directory = locate_model(name)
    if has_checkpoint(directory):
        model = load_checkpoint_model(Checkpoint(directory, checkpoint), base)
    elif checkpoint is not None or base is not None:
        raise ValueError(f"checkpoint and base apply only to a run or checkpoint directory, got {name!r}")
    elif family := find_pretrained_family(read_json(directory / "config.json")):
        directory = fetch_weights(name)
        model = family.read_upstream(directory)
        model.base = BaseWeights.from_directory(name, directory)
    else:
        raise ValueError(
            f"{name} is not a speech model. To use a language model as a backbone, pass it to train --model"
        )
    if not lazy:
        evaluate_weights(model)
    model.eval()
    return model


def locate_model(name: str) -> Path:
    """Return the local directory of `name`, downloading everything except a pretrained model's weights."""
    path = Path(name).expanduser()
    if has_checkpoint(path):
        return path
    directory = fetch_model(name, *SMALL_FILES)
    return fetch_weights(name) if (directory / STATE).is_file() else directory


def is_speech_model(name: str) -> bool:
    """Return whether `name` is a checkpoint or a pretrained speech model, as opposed to a language model."""
    directory = locate_model(name)
    return has_checkpoint(directory) or find_pretrained_family(read_json(directory / "config.json")) is not None


def load_checkpoint_model(checkpoint: Checkpoint, base: Name | None = None, exact_base: bool = False) -> SpeechModel:
    """Build the model of `checkpoint`. `base` overrides the location of its base weights.

    With `exact_base`, the base weights keep their stored precision, even if training cast or quantized them.
    """
    spec, model_state = checkpoint.read_spec(), checkpoint.state["model"]
    with checkpoint.wrap_state_errors():
        family = get_family(model_state["family"])
        config = family.config_type(**model_state["config"])
        base_weights = model_state["base"] and find_base(model_state["base"], checkpoint.directory, base)

    if base_weights:
        model = load_base_model(base_weights, family, config, spec)
    else:
        model = family(config, spec)
        model.base = BaseWeights.from_directory(str(checkpoint.directory), checkpoint.directory)
    restore_model(model, checkpoint, exact_base)
    return model


def load_base_model(base: BaseWeights, family: type[SpeechModel], config: ModelConfig, spec: Spec) -> SpeechModel:
    """Load the model in `base.directory`, never a checkpoint below it. A language model needs `config` and `spec`."""
    if base.is_language_model:
        model = family(config, spec)
        model.load_language_model(base.directory)
    elif family.has_upstream_format:
        model = family.read_upstream(base.directory)
    else:
        model = load_checkpoint_model(Checkpoint(base.directory, exact=True))
    model.base = base
    return model


def restore_model(model: SpeechModel, checkpoint: Checkpoint, exact_base: bool = False) -> None:
    """Update `model`, in its state at the start of a run, to the state in that run's `checkpoint`."""
    with checkpoint.wrap_state_errors():
        model_state = checkpoint.state["model"]
        config = model.config_type(**model_state["config"])
        model.spec = Spec.from_json(model_state["spec"], model.spec.vocab)
        model.statistics = SpeechStatistics.from_json(model_state["statistics"])
        tuning = model_state["tuning"] and FineTuningConfig.from_json(model_state["tuning"])
    if tuning:
        apply_fine_tuning(
            model, dataclasses.replace(tuning, dtype="float32", quantize=None) if exact_base else tuning, config
        )
    elif config != model.config:
        apply_fine_tuning(model, FineTuningConfig(), config)
        model.tuning = None
    checkpoint.load_weights(model)
    model.training_metadata = read_metadata(checkpoint.directory)
    match_layer_precision(model)
    model.set_plan_dropout(model.statistics.plan_dropout)


def find_base(base_state: Mapping[str, Any], checkpoint: Path, override: Name | None) -> BaseWeights:
    """Return the base weights whose fingerprint matches `base_state`, or raise `ValueError`.

    If `override` is set, only that location is searched.
    """
    problem = f"base weights not found: {base_state['name']}"
    for name, directory in _iterate_base_candidates(base_state, checkpoint, override):
        base = BaseWeights(name, Path(os.path.abspath(directory)), base_state["is_language_model"])
        try:
            if base.fingerprint == base_state["fingerprint"]:
                return base
        except FileNotFoundError:
            continue
        problem = (
            f"base weights mismatch: the checkpoint expects {base_state['name']} with fingerprint "
            f"{base_state['fingerprint']}, but {directory} has {base.fingerprint}"
        )
    raise ValueError(f"cannot load {checkpoint}: {problem}. Pass --base with the original weights")


def _iterate_base_candidates(
    base_state: Mapping[str, Any], checkpoint: Path, override: Name | None
) -> Iterator[tuple[str, Path]]:
    """Yield (name, directory) for each location that may contain the base weights, local ones first."""
    if override is not None:
        name = expand_model_name(override)
        yield from (
            (BaseWeights.from_directory(name, directory).name, directory)
            for directory in _list_weight_directories(name)
        )
        return
    name = base_state["name"]
    yield name, checkpoint.resolve().parent / BASE_COPY
    yield name, Path(base_state["folder"])
    if os.path.isabs(name):
        yield name, Path(name)
        return
    if snapshot := _HUB_SNAPSHOT.search(base_state["folder"]):
        with suppress(OSError, ValueError):  # the revision may be gone while the latest one has the same weights
            fetch_model(name, *SMALL_FILES, revision=snapshot["revision"])
            yield name, fetch_weights(name, snapshot["revision"])
    yield from ((name, directory) for directory in _list_weight_directories(name))


def _list_weight_directories(name: str) -> list[Path]:
    """List the directories that `name` may mean as a base: for a run, each checkpoint and the run's base."""
    directory = locate_model(name)
    if not has_checkpoint(directory):
        return [fetch_weights(name)]
    checkpoint = Checkpoint(directory)
    with checkpoint.wrap_state_errors():
        base = checkpoint.state["model"] and checkpoint.state["model"]["base"]
        if base:
            return [checkpoint.directory.resolve().parent / BASE_COPY, Path(base["folder"]), directory]
    return [checkpoint.directory, *list_checkpoints(directory).values(), directory]


def resolve_model_name(name: str | os.PathLike[str], *, is_resumed: bool = False) -> str:
    """Resolve the `model` of a run to a key of `SIZES`, a path or a hub name. A `PathLike` is always a path.

    A resumed run compares the name with its checkpoint, which removes any ambiguity.
    """
    if not isinstance(name, str):
        return os.path.abspath(os.path.expanduser(name))
    if (size := name.removeprefix(SCRATCH_PREFIX)) != name:
        if size not in SIZES:
            raise ValueError(f"model={name!r} has an unknown size: expected one of {', '.join(SIZES)}")
        return size
    if is_resumed:
        return str(STARTER_DIRECTORY) if name == STARTER_NAME and not _is_model_directory(Path(name)) else name
    if name in SIZES and _is_model_directory(Path(name)):
        hint = f"Pass ./{name} for the directory, or {SCRATCH_PREFIX}{name} to train from scratch"
        raise AmbiguousModelError(name, Path(name).absolute(), "a model size", hint)
    return expand_model_name(name)


def expand_model_name(name: Name) -> str:
    """Return `name`, or the bundled model's directory for "starter". Raises if a local directory has that name too."""
    _check_hub_name_conflict(name)
    if name != STARTER_NAME:
        return os.fspath(name)
    if _is_model_directory(Path(name)):
        hint = f"Pass ./{name} for the directory, or rename it to use the bundled model"
        raise AmbiguousModelError(STARTER_NAME, Path(name).absolute(), "the bundled model", hint)
    return str(STARTER_DIRECTORY)


def _check_hub_name_conflict(name: str | os.PathLike[str]) -> None:
    """Raise if `name` is both a relative model directory and a model in the local hub cache. Makes no request."""
    match = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    if not match or not _is_model_directory(Path(name)):
        return
    files = ["/".join(filter(None, [match["subdirectory"], file])) for file in ("config.json", "state.json")]
    try:
        is_cached = any(isinstance(try_to_load_from_cache(match["repository"], file), str) for file in files)
    except ValueError:  # not a valid repository id
        return
    if is_cached:
        hint = f"Pass ./{name} for the directory, or change the working directory to use the hub model"
        raise AmbiguousModelError(os.fspath(name), Path(name).absolute(), "a downloaded hub model", hint)


def _is_model_directory(path: Path) -> bool:
    return has_checkpoint(path) or (path / "config.json").is_file()
