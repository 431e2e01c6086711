"""The built-in pretrained codecs. Each network is in the module of the codec's name, imported on first use."""

import copy
import importlib
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from mlx_cot.codecs.base import SoundCodec, StreamDecoder, register_codec
from mlx_cot.errors import DownloadError
from mlx_cot.runtime.hub import fetch_weight_files, fingerprint_files


class PretrainedCodec(SoundCodec):
    """A codec that mlx-audio implements.

    Its weights are `weights`, else those that the variable MLX_COT_<NAME>_WEIGHTS names, else those of `repository`.
    """

    def __init__(
        self,
        name: str,
        *,
        codebook_sizes: tuple[int, ...],
        frame_rate: float,
        sample_rate: int,
        default_levels: int,
        repository: str,
        weights_license: str,
    ) -> None:
        super().__init__(name, codebook_sizes, frame_rate)
        self.sample_rate = sample_rate
        self.default_levels = default_levels
        self.repository = repository
        self.weights_license = weights_license
        self.weights: str | None = None

    def with_weights(self, weights: str | os.PathLike[str]) -> Self:
        """Return a copy that loads `weights`, a directory or a hub name."""
        other = copy.copy(self)
        other.weights = os.fspath(weights)
        return other

    @property
    def weights_variable(self) -> str:
        return f"MLX_COT_{self.name.upper()}_WEIGHTS"

    @property
    def source(self) -> str:
        """The directory or hub name of the weights in use."""
        return self.weights or os.environ.get(self.weights_variable) or self.repository

    def get_local_files(self) -> list[Path]:
        """Return the weight files without downloading. Raises OSError if they are not on disk."""
        return fetch_weight_files(
            self.source, _import_codec_module(self.name).FILES, f"the codec {self.name!r}", download=False
        )

    @property
    def fingerprint(self) -> str:
        return fingerprint_files(_fetch_files(self, self.source))

    def load_codebook_vectors(self, levels: int) -> list[np.ndarray] | None:
        read_vectors = getattr(_import_codec_module(self.name), "read_codebook_vectors", None)
        return read_vectors(_fetch_files(self, self.source), levels) if read_vectors else None

    def encode(self, samples: np.ndarray, levels: int) -> np.ndarray:
        return self.encode_all([samples], levels)[0]

    def encode_all(self, clips: Sequence[np.ndarray], levels: int) -> list[np.ndarray]:
        if not 1 <= levels <= self.levels:
            raise ValueError(f"levels must be from 1 to {self.levels} for the codec {self.name!r}, got {levels}")
        network = _load_network(self, self.source)
        clips = [np.asarray(samples, np.float32) for samples in clips]
        if hasattr(network, "encode_all"):
            return network.encode_all(clips, levels)
        return [network.encode(samples, levels) for samples in clips]

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return self.decode_all([codes])[0]

    def decode_all(self, all_codes: Sequence[np.ndarray]) -> list[np.ndarray]:
        network = _load_network(self, self.source)
        all_codes = [self.validate_codes(codes).astype(np.int32) for codes in all_codes]
        if hasattr(network, "decode_all"):
            return network.decode_all(all_codes)
        return [network.decode(codes) for codes in all_codes]

    def create_stream_decoder(self) -> StreamDecoder:
        decode_chunk = _load_network(self, self.source).create_stream_decoder()
        return lambda codes: decode_chunk(self.validate_codes(codes).astype(np.int32))


def _import_codec_module(name: str) -> Any:
    """The module defines `FILES` for `fetch_weight_files`, and `<Name>Network(files)`, which encodes and decodes."""
    return importlib.import_module(f"mlx_cot.codecs.{name}")


@cache
def _fetch_files(codec: PretrainedCodec, source: str) -> list[Path]:
    try:
        return fetch_weight_files(
            source, _import_codec_module(codec.name).FILES, f"the codec {codec.name!r} ({codec.weights_license})"
        )
    except OSError as error:
        message = f"{error}; to use other weights, set {codec.weights_variable} to a directory or hub name"
        if isinstance(error, DownloadError):
            raise type(error)(message, error.source, error.kind) from error
        raise OSError(message) from error


@cache
def _load_network(codec: PretrainedCodec, source: str) -> Any:
    files = _fetch_files(codec, source)
    try:
        return getattr(_import_codec_module(codec.name), f"{codec.name.capitalize()}Network")(files)
    except (ValueError, RuntimeError, LookupError) as error:
        reason = " ".join(str(error).split())[:300]
        problem = f"the weights of {source!r} are corrupt or incompatible with the codec {codec.name!r}"
        raise ValueError(f"{problem}: {reason}") from error


PRESETS = {
    "mimi": PretrainedCodec(
        "mimi",
        codebook_sizes=(2048,) * 32,
        frame_rate=12.5,
        sample_rate=24_000,
        default_levels=8,
        repository="kyutai/mimi",
        weights_license="CC BY 4.0",
    ),
    "fish": PretrainedCodec(
        "fish",
        codebook_sizes=(4096,) + (1024,) * 9,
        frame_rate=21.53,
        sample_rate=44_100,
        default_levels=10,
        repository="fishaudio/openaudio-s1-mini",
        weights_license="CC BY-NC-SA 4.0, non-commercial",
    ),
    "moss": PretrainedCodec(
        "moss",
        codebook_sizes=(1024,) * 32,
        frame_rate=12.5,
        sample_rate=24_000,
        default_levels=16,
        repository="OpenMOSS-Team/MOSS-Audio-Tokenizer",
        weights_license="Apache-2.0",
    ),
}
for _preset in PRESETS.values():
    register_codec(_preset)
