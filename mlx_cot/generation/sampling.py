"""Logits processors and samplers, as plain callables that run on the device.

Randomness comes from the host, as one uniform number per row and sample, so a row's result is independent of its
batch. All values that change between steps are arrays, so that a compiled step is traced once:

    inputs = build_sampling_inputs(config, histories, rngs, level_count)  # on the host, at each step
    sampler = make_frame_sampler(inputs, config.top_k, config.resample_window)  # may be inside `mx.compile`
    codes = heads.sample(hidden, sampler)
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_cot.models.base import GenerationConfig

type LogitsProcessor = Callable[[int, mx.array], mx.array]  # (level, logits (b v)) -> logits (b v)
type Sampler = Callable[[int, mx.array], mx.array]  # (level, logits (b v)) -> codes (b)

# The minimum penalty and temperature of level 0 while it is looping.
_LOOP_PENALTY, _LOOP_TEMPERATURE = 2.0, 0.6


def build_sampling_inputs(
    config: GenerationConfig,
    histories: Sequence[Sequence[Sequence[int]]],
    rngs: Sequence[np.random.Generator],
    level_count: int,
    looping_rows: Sequence[int] = (),
) -> dict[str, mx.array]:
    """Return one step's arrays for `make_frame_sampler`.

    Args:
        config: The sampling parameters.
        histories: Each row's codes so far (steps, levels).
        rngs: Each row's random generator. Unless `config` is greedy, each is advanced.
        level_count: The number of RVQ levels.
        looping_rows: The indices of rows whose level 0 gets a higher penalty and temperature.
    """
    row_count, window = len(histories), config.repetition_window
    temperature = np.tile(_expand_per_level(config.temperature, level_count), (row_count, 1))
    penalty = np.tile(_expand_per_level(config.repetition_penalty, level_count), (row_count, 1))
    for row in looping_rows:
        penalty[row, 0] = max(penalty[row, 0], _LOOP_PENALTY)
        temperature[row, 0] = max(temperature[row, 0], _LOOP_TEMPERATURE)
    recent_codes = np.full((row_count, window, level_count), -1, np.int32)
    for row, history in enumerate(histories):
        if len(recent_steps := history[-window:]):
            recent_codes[row, -len(recent_steps) :] = recent_steps

    inputs: dict[str, Any] = {"penalty": penalty, "recent_codes": recent_codes}
    if not config.is_greedy:
        uniforms = np.stack([rng.random((2, level_count), np.float32) for rng in rngs])
        inputs |= {"temperature": temperature, "top_p": np.float32(config.top_p), "uniforms": uniforms}
    return {name: mx.array(array) for name, array in inputs.items()}


def make_frame_sampler(inputs: Mapping[str, mx.array], top_k: int, resample_window: int = 0) -> Sampler:
    """Return a sampler that applies the repetition penalty, then temperature, `top_k` and top-p.

    A code that is among the last `resample_window` of its level is resampled from the unpenalized full distribution.
    `inputs` comes from `build_sampling_inputs`.
    """
    recent_codes = inputs["recent_codes"]

    def penalize_repeats(level: int, logits: mx.array) -> mx.array:
        return apply_repetition_penalty(logits, recent_codes[..., level], inputs["penalty"][:, level])

    if "uniforms" not in inputs:
        return chain_processors([penalize_repeats], lambda level, logits: sample_greedy(logits))

    def sample_code(level: int, logits: mx.array) -> mx.array:
        temperature, uniforms = inputs["temperature"][:, level], inputs["uniforms"][..., level]
        codes = sample_top_k_top_p(penalize_repeats(level, logits), temperature, top_k, inputs["top_p"], uniforms[:, 0])
        if not resample_window:
            return codes
        is_repeat = (recent_codes[:, -resample_window:, level] == codes[:, None]).any(axis=1)
        return mx.where(is_repeat, sample_categorical(logits, temperature, uniforms[:, 1]), codes)

    return sample_code


def chain_processors(processors: Sequence[LogitsProcessor], sampler: Sampler) -> Sampler:
    """Return a sampler that casts logits to float32, applies `processors` in order, and calls `sampler`."""

    def sample_code(level: int, logits: mx.array) -> mx.array:
        logits = logits.astype(mx.float32)
        for processor in processors:
            logits = processor(level, logits)
        return sampler(level, logits)

    return sample_code


def make_guidance_processor(scale: mx.array) -> LogitsProcessor:
    """Return classifier-free guidance, which maps conditional then unconditional rows (2b v) to logits (b v)."""

    def apply_guidance(level: int, logits: mx.array) -> mx.array:
        conditional, unconditional = mx.split(logits, 2)
        return unconditional + scale * (conditional - unconditional)

    return apply_guidance


def make_plausibility_processor(min_ratio: float) -> LogitsProcessor:
    """Return a processor of conditional then unconditional rows (2b v), to precede guidance with a scale above 1.

    It removes the classes whose conditional probability is below `min_ratio` times the highest. Guidance would
    otherwise promote a class only because it is very improbable without the condition.
    """

    def remove_implausible(level: int, logits: mx.array) -> mx.array:
        conditional, unconditional = mx.split(logits, 2)
        threshold = conditional.max(axis=1, keepdims=True) + math.log(min_ratio)
        return mx.concatenate([mx.where(conditional < threshold, -mx.inf, conditional), unconditional])

    return remove_implausible


def make_bias_processor(bias: mx.array) -> LogitsProcessor:
    """Return a processor that adds `bias` (b v) to the logits of level 0."""
    return lambda level, logits: logits if level else logits + bias


def apply_repetition_penalty(logits: mx.array, recent_codes: mx.array, penalty: mx.array) -> mx.array:
    """Lower the `logits` (b v) of `recent_codes` (b i; -1 for none), once each, by the factor `penalty` (b)."""
    class_count = logits.shape[1]
    indices = mx.where(recent_codes < 0, class_count, recent_codes)
    logits = mx.pad(logits, [(0, 0), (0, 1)])  # a dummy column for -1
    selected = mx.take_along_axis(logits, indices, axis=1)
    penalized = mx.where(selected > 0, selected / penalty[:, None], selected * penalty[:, None])
    return mx.put_along_axis(logits, indices, penalized, axis=1)[:, :class_count]


def sample_greedy(logits: mx.array) -> mx.array:
    """Return the most probable class (b) of `logits` (b v)."""
    return logits.argmax(axis=1).astype(mx.int32)


def sample_categorical(logits: mx.array, temperature: mx.array, uniforms: mx.array) -> mx.array:
    """Sample a class (b) from all of `logits` (b v), at `temperature` (b), using `uniforms` (b) in [0, 1)."""
    return _invert_cdf(_compute_probabilities(logits, temperature), uniforms).astype(mx.int32)


def sample_top_k_top_p(
    logits: mx.array, temperature: mx.array, top_k: int, top_p: mx.array, uniforms: mx.array
) -> mx.array:
    """Like `sample_categorical`, but restricted by `top_k` (0 for all classes) and then by the scalar `top_p`."""
    if 0 < top_k < logits.shape[1]:
        candidates = mx.argpartition(-logits, top_k - 1, axis=1)[:, :top_k]
        order = mx.argsort(-mx.take_along_axis(logits, candidates, axis=1), axis=1)
        candidates = mx.take_along_axis(candidates, order, axis=1)
    else:
        candidates = mx.argsort(-logits, axis=1)
    probabilities = _compute_probabilities(mx.take_along_axis(logits, candidates, axis=1), temperature)
    nucleus = probabilities * (probabilities.cumsum(axis=1, inclusive=False) <= top_p)
    return mx.take_along_axis(candidates, _invert_cdf(nucleus, uniforms)[:, None], axis=1)[:, 0].astype(mx.int32)


def _compute_probabilities(logits: mx.array, temperature: mx.array) -> mx.array:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return mx.softmax(shifted / mx.maximum(temperature[:, None], 1e-20), axis=1)


def _invert_cdf(weights: mx.array, uniforms: mx.array) -> mx.array:
    """Return the first class whose cumulative weight exceeds `uniforms` times the total. Its weight is never 0."""
    cumulative = weights.cumsum(axis=1)
    return (cumulative > uniforms[:, None] * cumulative[:, -1:]).argmax(axis=1)


def _expand_per_level(values: tuple[float, ...], level_count: int) -> np.ndarray:
    return np.take(np.array(values, np.float32), np.arange(level_count), mode="clip")
