"""Resuming from a checkpoint: restoring its model, inheriting its options, and rejecting incompatible changes."""

import os
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any

import mlx.nn as nn

from mlx_cot.batching.iterator import BatchIterator
from mlx_cot.batching.options import BatchOptions
from mlx_cot.errors import format_value
from mlx_cot.models.base import SpeechModel
from mlx_cot.models.base_weights import verify_frozen_weights
from mlx_cot.models.checkpoints import Checkpoint
from mlx_cot.models.loading import find_base, load_checkpoint_model, restore_model
from mlx_cot.models.weights import BaseWeights
from mlx_cot.nn.backbone import SIZES
from mlx_cot.training.options import TrainOptions

_IMMUTABLE_OPTIONS = ("backbone", "phonemes", "plan_dropout", "prosody", "lora_rank", "freeze", "quantize")
# These may differ from the checkpoint's only with `allow_changes`.
_MUTABLE_OPTIONS = (
    "learning_rate",
    "backbone_learning_rate",
    "warmup",
    "cooldown",
    "weight_decay",
    "adam_epsilon",
    "clip",
    "dtype",
)
# The defaults of these depend on the run's length or on the machine, so a resumed run computes them again.
_RECOMPUTED_OPTIONS = ("save_every", "validate_every", "compile", "gradient_checkpointing")
_RELEASE_0_2_COOLDOWN_OFFSET = 100


def load_resumed_model(checkpoint: Checkpoint, model: nn.Module | str | None) -> nn.Module:
    """Return the model with the checkpoint's weights.

    Args:
        checkpoint: The run's latest checkpoint.
        model: A module to load the weights into, the name that the run started from, a new location of the run's
            base weights, or None.
    """
    saved_model, saved_name = checkpoint.state["model"], _read_saved_options(checkpoint).model
    saved_base = saved_model and saved_model["base"]
    if isinstance(model, SpeechModel) and saved_model:
        if saved_base:
            model.base = _find_run_base(saved_base, checkpoint, model)
        restore_model(model, checkpoint)
        if saved_base:
            verify_frozen_weights(model)
        return model
    if isinstance(model, nn.Module):
        checkpoint.load_weights(model)
        return model
    if model is None or _matches_initial_model(model, saved_name):
        return load_checkpoint_model(checkpoint)
    if saved_base and model not in SIZES:
        return load_checkpoint_model(checkpoint, base=model)
    raise ValueError(f"cannot resume {checkpoint.directory.parent}: model was {saved_name!r} and is {model!r}")


def inherit_options(
    options: TrainOptions, keywords: Mapping[str, Any], checkpoint: Checkpoint, has_validation_set: bool
) -> TrainOptions:
    """Return `options` with the run's saved value for each option that `keywords` omits or leaves None or empty."""
    saved, state = _read_saved_options(checkpoint), checkpoint.state
    with checkpoint.wrap_state_errors():
        # Before release 0.3, only the command recorded which options were explicit: its notes held all flags.
        has_flags = isinstance(state["notes"], dict)
        omitted_flags = [name for name in _RECOMPUTED_OPTIONS if name not in state["notes"]] if has_flags else []
        excluded = {"memory", *state.get("defaulted_options", omitted_flags)}
        had_validation_set = state["validation"] is not None and not saved.validation_fraction
    if has_validation_set:
        excluded.add("validation_fraction")
    elif had_validation_set and options.validation_fraction is None:
        raise ValueError(
            f"cannot resume {checkpoint.directory.parent} without its validation set: "
            "pass validation= again, or validation_fraction=0 to continue without validation"
        )
    if options.steps or options.epochs:
        excluded |= {"steps", "epochs"}
    excluded |= {name for name in keywords if getattr(options, name) not in (None, ())}
    return replace(options, **{name: getattr(saved, name) for name in asdict(saved).keys() - excluded})


def inherit_batch_options(keywords: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """Return `keywords` for `iterate_batches`, completed with the run's saved values."""
    with checkpoint.wrap_state_errors():
        saved = checkpoint.state["iterator"]["options"] | {"prefetch": checkpoint.state.get("prefetch", 0)}
    names = {field.name for field in fields(BatchOptions)}
    if keywords.get("batch_size") or keywords.get("max_tokens"):
        names -= {"batch_size", "max_tokens"}
    return {name: value for name, value in saved.items() if name in names} | dict(keywords)


def restore_position(
    checkpoint: Checkpoint,
    batches: BatchIterator,
    options: TrainOptions,
    *,
    optimizer_name: str,
    batches_per_step: int,
    allow_changes: bool,
) -> int:
    """Load the checkpoint's iterator state into `batches`, and return the checkpoint's step.

    Raises:
        ValueError: The settings differ from the checkpoint's. The message lists every difference. `allow_changes`
            permits other optimizer settings, another `batches_per_step` and added rows.
    """
    with checkpoint.wrap_state_errors():
        state = checkpoint.state
        step, iterator_state = int(state["step"]), state["iterator"]
        saved_optimizer_name, saved_batches_per_step = state["optimizer"], state["batches_per_step"]
    saved_options = _read_saved_options(checkpoint)

    conflicts = _format_changes(saved_options, options, _IMMUTABLE_OPTIONS)
    if saved_optimizer_name != optimizer_name:
        conflicts.append(f"optimizer was {saved_optimizer_name!r} and is {optimizer_name!r}")
    conflicts += batches.differences(iterator_state, allow_new_rows=True)

    changes = _format_changes(saved_options, options, _MUTABLE_OPTIONS)
    changes += [difference for difference in batches.differences(iterator_state) if difference not in conflicts]
    if saved_batches_per_step != batches_per_step:
        changes.append(f"accumulate x ranks was {saved_batches_per_step} and is {batches_per_step}")

    if conflicts or (changes and not allow_changes):
        hint = "" if conflicts else ". Pass --allow-changes to resume anyway"
        differences = "; ".join(conflicts + changes)
        raise ValueError(f"cannot resume {checkpoint.directory.parent} with other settings: {differences}{hint}")
    batches.load_state_dict(iterator_state, allow_new_rows=allow_changes)
    return step


def get_cooldown_offset(checkpoint: Checkpoint) -> int:
    """Return `compute_learning_rate`'s `cooldown_offset`. A run keeps the schedule of the release that started it."""
    return int(checkpoint.state.get("cooldown_offset", _RELEASE_0_2_COOLDOWN_OFFSET))


def list_defaulted_options(options: TrainOptions) -> list[str]:
    """Return the options that a resumed run must recompute instead of inherit. Call before applying defaults."""
    return [name for name in _RECOMPUTED_OPTIONS if getattr(options, name) is None]


def _read_saved_options(checkpoint: Checkpoint) -> TrainOptions:
    with checkpoint.wrap_state_errors():
        options = TrainOptions(**checkpoint.state["options"])
    if options.learning_rate == 0 and get_cooldown_offset(checkpoint):
        return replace(options, backbone_learning_rate=None)  # release 0.2 did not apply it in this case
    return options


def _format_changes(saved: TrainOptions, current: TrainOptions, names: tuple[str, ...]) -> list[str]:
    values = ((name, getattr(saved, name), getattr(current, name)) for name in names)
    return [f"{name} was {format_value(old)} and is {format_value(new)}" for name, old, new in values if old != new]


def _find_run_base(saved_base: Mapping[str, Any], checkpoint: Checkpoint, model: SpeechModel) -> BaseWeights:
    """Look for the base weights where the checkpoint expects them, then where `model` was loaded from."""
    try:
        return find_base(saved_base, checkpoint.directory, None)
    except ValueError:
        if model.base is None:
            raise
        return find_base(saved_base, checkpoint.directory, model.base.directory)


def _matches_initial_model(name: str, saved_name: str | None) -> bool:
    """For a run that started from another run, `saved_name` is a checkpoint directory and `name` may be its parent."""
    if name == saved_name or name in SIZES or saved_name is None:
        return name == saved_name
    path = os.path.abspath(os.path.expanduser(name)).removesuffix("/best")
    return path in (saved_name, os.path.dirname(saved_name))
