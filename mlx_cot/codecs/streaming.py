"""Chunked inference of causal networks, with peak memory independent of the audio's duration."""

from collections.abc import Callable, Iterable

import mlx.core as mx
import numpy as np

type StreamingStage = Callable[[mx.array], mx.array]


def run_in_chunks(stages: Iterable[StreamingStage], signal: np.ndarray, chunk_length: int) -> np.ndarray:
    """Pass `signal` (channels, time) through the stateful `stages`, `chunk_length` steps at a time."""
    results = []
    for start in range(0, signal.shape[-1], chunk_length):
        chunk = mx.array(signal[None, :, start : start + chunk_length])
        for stage in stages:
            chunk = stage(chunk)
        results.append(np.array(chunk[0]))
    return np.concatenate(results, axis=-1)


class OverlapStage:
    """Streams stateless causal layers by prepending the end of the previous chunk (overlap-save).

    Args:
        layers: Applied in order to arrays (1, channels, time).
        inputs: The overlap in input steps. It must cover the receptive field.
        outputs: The number of output steps that the overlap produces, which are discarded.
    """

    def __init__(self, layers: Iterable[StreamingStage], *, inputs: int, outputs: int) -> None:
        self._layers = list(layers)
        self._inputs = inputs
        self._outputs = outputs
        self._overlap: mx.array | None = None

    def __call__(self, chunk: mx.array) -> mx.array:
        overlap_steps = 0
        if self._overlap is not None:
            chunk = mx.concatenate([self._overlap, chunk], axis=-1)
            overlap_steps = self._outputs * self._overlap.shape[-1] // self._inputs
        self._overlap = chunk[..., -self._inputs :]
        for layer in self._layers:
            chunk = layer(chunk)
        return chunk[..., overlap_steps:]
