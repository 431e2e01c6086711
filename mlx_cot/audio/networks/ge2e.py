"""Resemblyzer's speaker encoder: three LSTM layers on a mel spectrogram, trained with the GE2E loss."""

from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_cot.audio.networks.spectrogram import FFT_SIZE, SAMPLE_RATE, compute_power_spectrogram
from mlx_cot.errors import import_extra
from mlx_cot.runtime.torch_file import read_torch_file

_BAND_COUNT, _WIDTH, _LAYER_COUNT = 40, 256, 3
_WINDOW_FRAMES, _STRIDE_FRAMES, _MIN_COVERAGE = 160, 77, 0.75  # of the windows whose embeddings are averaged


class GE2EEncoder:
    """Maps 16 kHz samples to a speaker embedding, with the weights of Resemblyzer's pretrained.pt."""

    same_speaker_threshold = 0.65

    def __init__(self, weights_file: Path) -> None:
        weights = read_torch_file(weights_file)["model_state"]
        self._layers = [nn.LSTM(_WIDTH if index else _BAND_COUNT, _WIDTH) for index in range(_LAYER_COUNT)]
        for index, layer in enumerate(self._layers):
            bias = weights[f"lstm.bias_ih_l{index}"] + weights[f"lstm.bias_hh_l{index}"]
            matrices = {"Wx": weights[f"lstm.weight_ih_l{index}"], "Wh": weights[f"lstm.weight_hh_l{index}"]}
            layer.load_weights([*matrices.items(), ("bias", bias)])
        self._weight, self._bias = weights["linear.weight"], weights["linear.bias"]
        mel_filters = import_extra("mlx_audio.dsp", "audio").mel_filters
        self._filters = mel_filters(SAMPLE_RATE, FFT_SIZE, _BAND_COUNT, norm="slaney", mel_scale="slaney").T

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        mel = compute_power_spectrogram(samples, np.hanning) @ self._filters
        starts = range(0, max(1, len(mel) - round(_MIN_COVERAGE * _WINDOW_FRAMES)), _STRIDE_FRAMES)
        mel = mx.pad(mel, [(0, _WINDOW_FRAMES), (0, 0)])
        states = mx.stack([mel[start : start + _WINDOW_FRAMES] for start in starts])
        for layer in self._layers:
            states, _ = layer(states)
        embeddings = np.array(nn.relu(states[:, -1] @ self._weight.T + self._bias))
        return (embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True).clip(1e-9)).mean(axis=0)
