"""Speaker embeddings from a speaker-verification model, and the detection of several people under one name."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mlx_cot.audio.networks.ecapa import EcapaEncoder
from mlx_cot.audio.networks.ge2e import GE2EEncoder
from mlx_cot.audio.networks.spectrogram import SAMPLE_RATE
from mlx_cot.audio.options import DEFAULT_SPEAKER_MODEL
from mlx_cot.audio.waveform import Waveform
from mlx_cot.errors import DownloadError, warn_at_caller
from mlx_cot.runtime.hub import fetch_weight_files, fingerprint_files

RESEMBLYZER = "resemblyzer"
MIN_CLUSTERING_SECONDS = 2.0  # the embedding of a shorter clip depends too much on its words

_ENCODERS_BY_FILE: dict[str, Callable[[Path], Any]] = {
    "embedding_model.ckpt": EcapaEncoder,
    "pretrained.pt": GE2EEncoder,
}
_INSTALL_HINT = "pip install --no-deps resemblyzer"
_LEVEL_DB, _MIN_SECONDS, _MAX_SECONDS = -26, 0.25, 30
_MAX_CLUSTERED_CLIPS, _MIN_CLUSTER_SIZE, _MIN_CLUSTER_FRACTION = 2000, 3, 0.02


class SpeakerModel:
    """SpeechBrain's ECAPA-TDNN or Resemblyzer's encoder, by hub name or directory, or "resemblyzer" for its package."""

    def __init__(self, name: str) -> None:
        self.name = name
        source = _find_resemblyzer() if name == RESEMBLYZER else name
        if source is None:
            raise FileNotFoundError(f"the speaker model {name!r} is in its package: run {_INSTALL_HINT}")
        (self.weights_file,) = fetch_weight_files(source, [[file] for file in _ENCODERS_BY_FILE], "the speaker model")
        self.fingerprint = fingerprint_files([self.weights_file])
        try:
            self._encoder = _ENCODERS_BY_FILE[self.weights_file.name](self.weights_file)
        except (ValueError, LookupError, AttributeError) as error:
            raise ValueError(f"speaker_model={name!r} is corrupt or has another architecture: {error}") from error

    def embed_waveform(self, waveform: Waveform, max_seconds: float = _MAX_SECONDS) -> np.ndarray:
        """Return a unit vector for the start of `waveform`, whatever its level. Almost no audio gives zeros."""
        speech = Waveform(waveform.resample(SAMPLE_RATE), SAMPLE_RATE).trim_silence().normalize_level(_LEVEL_DB)
        samples = speech.samples[: round(max_seconds * SAMPLE_RATE)].astype(np.float32)
        embedding = self._encoder(np.pad(samples, (0, max(0, round(_MIN_SECONDS * SAMPLE_RATE) - len(samples)))))
        return embedding / (np.linalg.norm(embedding) or 1) * (speech.seconds >= _MIN_SECONDS / 2)

    def cluster_voices(self, embeddings: np.ndarray) -> list[list[int]]:
        """Return the indices of each clearly distinct voice among `embeddings`, most frequent first.

        Clusters merge while their mean cosine is above the model's threshold. Tiny ones are outliers, and omitted.
        """
        from scipy.cluster.hierarchy import fcluster, linkage

        indices = np.arange(0, len(embeddings), len(embeddings) // _MAX_CLUSTERED_CLIPS + 1)
        if len(indices) < 2 * _MIN_CLUSTER_SIZE:
            return [indices.tolist()]
        tree = linkage(embeddings[indices], "average", "cosine")
        labels = fcluster(tree, 1 - self._encoder.same_speaker_threshold, "distance")
        clusters = sorted((indices[labels == label].tolist() for label in np.unique(labels)), key=len, reverse=True)
        min_size = max(_MIN_CLUSTER_SIZE, _MIN_CLUSTER_FRACTION * len(indices))
        return [cluster for cluster in clusters if len(cluster) >= min_size]


def load_speaker_model(name: str | None) -> SpeakerModel | None:
    """Load the option `speaker_model`. If the default cannot be downloaded, warn, and use Resemblyzer's or none."""
    try:
        return SpeakerModel(name) if name else None
    except DownloadError as error:
        if name != DEFAULT_SPEAKER_MODEL:
            raise
        if _find_resemblyzer():
            warn_at_caller(f"{error}. Using {RESEMBLYZER} instead, whose scores are on another scale", UserWarning)
            return SpeakerModel(RESEMBLYZER)
        warn_at_caller(f"{error}. Voices are not compared. For another model, run {_INSTALL_HINT}", UserWarning)
        return None


def _find_resemblyzer() -> str | None:
    """Return the package's directory. It is not imported, because it needs torch."""
    spec = importlib.util.find_spec(RESEMBLYZER)
    return str(Path(spec.origin).parent) if spec and spec.origin else None
