"""The short-time power spectrum that the speaker encoders read: windows of 25 ms, every 10 ms."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from mlx_cot.errors import import_extra

SAMPLE_RATE, FFT_SIZE, HOP_SIZE = 16_000, 400, 160


def compute_power_spectrogram(samples: np.ndarray, make_window: Callable[[int], np.ndarray]) -> mx.array:
    """Return (frames, frequencies), with centered, zero-padded frames and the periodic form of `make_window`."""
    window = mx.array(make_window(FFT_SIZE + 1)[:-1], mx.float32)
    stft = import_extra("mlx_audio.dsp", "audio").stft
    return stft(mx.array(samples), FFT_SIZE, HOP_SIZE, window=window, pad_mode="constant").abs().square()
