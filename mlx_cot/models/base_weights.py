"""Keeping an in-memory model's frozen weights equal to its stored base, which its checkpoints refer to."""

import dataclasses
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_cot.models.base import SpeechModel
from mlx_cot.models.checkpoints import write_model
from mlx_cot.models.fine_tuning import apply_fine_tuning
from mlx_cot.models.loading import load_base_model
from mlx_cot.models.weights import BaseWeights


class BaseMismatchError(ValueError):
    """A checkpoint of this model could not be loaded back as it was trained, because `weight` differs from `base`."""

    def __init__(self, base: BaseWeights, weight: str) -> None:
        super().__init__(
            f"base weights mismatch: {weight} in this model differs from its base {base.name} in value, shape or "
            "frozen state. Load the model again with load_model, or export it first and fine-tune the export"
        )
        self.base, self.weight = base, weight


def synchronize_base(model: SpeechModel, snapshot_name: str) -> None:
    """Before any of `model` is frozen, make `model.base` refer to stored weights that equal its own.

    If the weights changed since loading, or the base's files did, the model is written to a temporary directory that
    becomes its base under `snapshot_name`. Changes by a Trainer that never took a step are undone instead.
    """
    base = model.base
    if base is None or (model.tuning and model.tuning.has_frozen_weights):
        return
    base = dataclasses.replace(base)  # drops the cached fingerprint
    if model.tuning:
        # Added rows and layers are untrained. Freezing them as part of a snapshot would leave them so.
        if weight := _find_difference(_get_weights(model), _load_weights(model, base), allow_growth=True):
            raise BaseMismatchError(base, weight)
        original = load_base_model(base, type(model), model.config, model.spec)
        dict.clear(model)
        dict.update(model, original)
        vars(model).clear()
        vars(model).update(vars(original))
        return
    try:
        is_stored = not _find_difference(_get_weights(model), _load_weights(model, base))
    except OSError, ValueError:  # the base was deleted or is unreadable
        is_stored = False
    model.base = base if is_stored else BaseWeights(snapshot_name, _write_snapshot(model))


def verify_frozen_weights(model: SpeechModel) -> None:
    """Raise unless loading a checkpoint of `model` would freeze the same weights, with the same values."""
    assert model.base
    assert model.tuning
    rebuilt = load_base_model(model.base, type(model), model.config, model.spec)
    apply_fine_tuning(rebuilt, model.tuning, model.config)
    expected = _get_frozen_weights(rebuilt)
    del rebuilt
    if weight := _find_difference(_get_frozen_weights(model), expected):
        raise BaseMismatchError(model.base, weight)


def _write_snapshot(model: SpeechModel) -> Path:
    directory = Path(tempfile.mkdtemp(prefix="mlx-cot-base-"))
    weakref.finalize(model, shutil.rmtree, directory, ignore_errors=True)
    if model.has_upstream_format:
        model.write_upstream(directory)
    else:
        write_model(directory, model, {"step": None})
    return directory


def _load_weights(model: SpeechModel, base: BaseWeights) -> dict[str, mx.array]:
    return _get_weights(load_base_model(base, type(model), model.config, model.spec))


def _get_weights(model: nn.Module) -> dict[str, mx.array]:
    return dict(tree_flatten(model.parameters()))


def _get_frozen_weights(model: nn.Module) -> dict[str, mx.array]:
    trainable = dict(tree_flatten(model.trainable_parameters()))
    return {name: weight for name, weight in _get_weights(model).items() if name not in trainable}


def _find_difference(
    actual: Mapping[str, mx.array], expected: dict[str, mx.array], allow_growth: bool = False
) -> str | None:
    """The name of a weight that differs. Empties `expected`, so that only one lazy weight is in memory at a time.

    With `allow_growth`, `actual` may have further weights, and further rows in each.
    """
    if names := expected.keys() - actual.keys() if allow_growth else expected.keys() ^ actual.keys():
        return min(names)
    while expected:
        name, weight = expected.popitem()
        if not mx.array_equal(actual[name][: len(weight)] if allow_growth else actual[name], weight, equal_nan=True):
            return name
    return None
