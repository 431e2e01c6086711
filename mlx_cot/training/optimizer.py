"""The default optimizer, its learning rate schedule, and restoring an optimizer's state."""

import math
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx.optimizers as optimizers
from mlx.utils import tree_map, tree_map_with_path

from mlx_cot.training.options import TrainOptions


class AdamW(optimizers.Adam):
    """AdamW with betas (0.9, 0.95) and bias correction.

    Args:
        weight_decay: Decoupled weight decay, applied only to parameters with two or more dimensions.
        epsilon: Added to the denominator of the update.
        backbone_scale: Learning rate multiplier for the model's `backbone` module.
        other_scale: Learning rate multiplier for all other parameters.
    """

    def __init__(
        self, weight_decay: float = 0.01, epsilon: float = 1e-8, backbone_scale: float = 1, other_scale: float = 1
    ) -> None:
        super().__init__(0.0, betas=[0.9, 0.95], eps=epsilon, bias_correction=True)
        self.weight_decay = weight_decay
        self.backbone_scale = backbone_scale
        self.other_scale = other_scale

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: dict) -> mx.array:
        if parameter.ndim > 1 and self.weight_decay:
            parameter = parameter * (1 - self.learning_rate * self.weight_decay)
        return super().apply_single(gradient, parameter, state)

    def apply_gradients(self, gradients: dict, parameters: dict) -> dict:
        updated = super().apply_gradients(gradients, parameters)
        scales = {name: self.backbone_scale if name == "backbone" else self.other_scale for name in updated}
        return {name: _scale_update(parameters[name], updated[name], scale) for name, scale in scales.items()}


def make_default_optimizer(options: TrainOptions) -> AdamW:
    """Return the optimizer for resolved `options`. The trainer sets its learning rate before each step."""
    backbone_scale = other_scale = 1.0
    if options.backbone_learning_rate is not None and (peak_rate := _get_peak_rate(options)):
        backbone_scale = options.backbone_learning_rate / peak_rate
        other_scale = (options.learning_rate or 0) / peak_rate
    return AdamW(options.weight_decay or 0, options.adam_epsilon or 0, backbone_scale, other_scale)


def initialize_optimizer(optimizer: optimizers.Optimizer, weights: dict, saved_state: Mapping[str, mx.array]) -> None:
    """Initialize `optimizer` for `weights`, then restore `saved_state`, which is empty for a new run.

    Parameters and embedding rows that were added after the state was saved keep their initial state.
    """
    optimizer.init(weights)

    def restore_array(name: str, initial: Any) -> Any:
        saved = saved_state.get(name, initial)
        return mx.concatenate([saved, initial[len(saved) :]]) if saved.shape != initial.shape else saved

    if saved_state:
        optimizer.state = tree_map_with_path(restore_array, optimizer.state)
        optimizer.init(weights)  # assigning `state` marks the optimizer as uninitialized


def compute_learning_rate(step: int, total_steps: int, options: TrainOptions, cooldown_offset: int = 0) -> float:
    """Return the learning rate of a warmup-stable-decay schedule with linear warmup and cooldown.

    Args:
        step: The optimizer step, counted from 1.
        total_steps: The length of the run.
        options: Resolved options. With `learning_rate=0`, the result is the backbone's rate.
        cooldown_offset: If non-zero, selects release 0.2's schedule, whose cooldown is an unrounded fraction of
            `total_steps - cooldown_offset`.
    """
    warmup_factor = step / (options.warmup or 1)
    cooldown_steps = (options.cooldown or 0) * max(0, total_steps - cooldown_offset)
    if not cooldown_offset:
        cooldown_steps = math.floor(cooldown_steps)
    cooldown_factor = (total_steps - step + 1) / (cooldown_steps + 1)
    return _get_peak_rate(options) * min(1, warmup_factor, cooldown_factor)


def _get_peak_rate(options: TrainOptions) -> float:
    return options.learning_rate or options.backbone_learning_rate or 0


def _scale_update(before: Any, after: Any, scale: float) -> Any:
    return after if scale == 1 else tree_map(lambda new, old: old + scale * (new - old), after, before)
