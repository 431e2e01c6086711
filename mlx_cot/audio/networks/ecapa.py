"""SpeechBrain's ECAPA-TDNN speaker encoder: its filter bank, and its weights in mlx-audio's network."""

import re
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_cot.audio.networks.spectrogram import FFT_SIZE, SAMPLE_RATE, compute_power_spectrogram
from mlx_cot.errors import import_extra
from mlx_cot.runtime.torch_file import read_torch_file

_DYNAMIC_RANGE_DB = 80
# From SpeechBrain's names to mlx-audio's, applied in order.
_RENAMES = [(r"^blocks\.(\d)", r"block\1"), (r"\.(conv|norm)\.(weight|bias|running_\w+)$", r".\2")]


class EcapaEncoder:
    """Maps 16 kHz samples to a speaker embedding, with the weights of an embedding_model.ckpt."""

    same_speaker_threshold = 0.25  # SpeechBrain's, for the cosine of two recordings

    def __init__(self, weights_file: Path) -> None:
        port = import_extra("mlx_audio.codec.models.ecapa_tdnn", "audio")
        weights = {}
        for name, value in read_torch_file(weights_file).items():
            for pattern, replacement in _RENAMES:
                name = re.sub(pattern, replacement, name)
            if not name.endswith("num_batches_tracked"):
                weights[name] = value.swapaxes(1, 2) if value.ndim == 3 else value
        channels, _, band_count = weights["block0.conv.weight"].shape
        config = port.EcapaTdnnConfig(
            input_size=band_count,
            channels=channels,
            embed_dim=len(weights["fc.weight"]),
            global_context=True,
            padding_mode="reflect",
            centered_statistics=True,
        )
        self._network = port.EcapaTdnnBackbone(config).eval()
        del self._network["blocks"]  # a second reference to block1 to block3
        self._network.load_weights(list(weights.items()), strict=True)
        self._filters = _build_mel_filters(band_count)

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        decibels = 10 * mx.log10(mx.maximum(compute_power_spectrogram(samples, np.hamming) @ self._filters, 1e-10))
        decibels = mx.maximum(decibels, decibels.max() - _DYNAMIC_RANGE_DB)
        return np.array(self._network((decibels - decibels.mean(axis=0))[None])[0])


def _build_mel_filters(band_count: int) -> mx.array:
    """Return (frequencies, bands). Unlike the usual triangles, SpeechBrain's are symmetric in Hz."""
    edges = 700 * (np.geomspace(1, 1 + SAMPLE_RATE / 2 / 700, band_count + 2) - 1)
    distances = np.abs(np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE)[:, None] - edges[1:-1])
    return mx.array(np.maximum(1 - distances / np.diff(edges)[:-1], 0), mx.float32)
