"""The audio codec interface, and the registry of codecs by name."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

MAX_CODEBOOK_SIZE = 65536
ENTRY_POINTS = "mlx_cot.codecs"
_MAX_CONTEXT_FRAMES = 500

type StreamDecoder = Callable[[np.ndarray], np.ndarray]  # from the next codes (frames, levels) to their samples


@dataclass(frozen=True, eq=False)
class Codec:
    """A codec's name, the size of each RVQ level's codebook, and its frame rate in Hz.

    A registered codec, such as "mimi", "fish" or "moss", needs only its name. A corpus may hold fewer levels than the
    codec has. Two codecs are equal when these three fields are, whatever their classes.

    >>> Codec("encodec", codebook_sizes=[1024] * 8, frame_rate=75).levels
    8
    """

    name: str
    codebook_sizes: tuple[int, ...] = ()
    frame_rate: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"codec must be a name or a Codec, got {self.name!r}")
        sizes, rate = tuple(self.codebook_sizes), self.frame_rate
        if not sizes and not rate:
            registered = resolve_codec(self.name)
            object.__setattr__(self, "name", registered.name)
            sizes, rate = registered.codebook_sizes, registered.frame_rate
        if not sizes or any(size != int(size) or not 1 <= size <= MAX_CODEBOOK_SIZE for size in sizes):
            raise ValueError(f"codebook_sizes must be integers from 1 to {MAX_CODEBOOK_SIZE}, got {sizes}")
        if not 0 < rate < math.inf:
            raise ValueError(f"frame_rate must be above 0, got {rate}")
        object.__setattr__(self, "codebook_sizes", tuple(map(int, sizes)))
        object.__setattr__(self, "frame_rate", float(rate))

    @property
    def levels(self) -> int:
        return len(self.codebook_sizes)

    def validate_codes(self, codes: Any) -> np.ndarray:
        """Return `codes` as an array (frames, levels). Raises ValueError for an out-of-range code."""
        codes = np.asarray(codes)
        if codes.ndim != 2 or codes.dtype.kind not in "iu" or not 1 <= codes.shape[1] <= self.levels:
            expected = f"integers of shape (frames, 1 to {self.levels} levels)"
            raise ValueError(f"codes of {self.name!r} must be {expected}, got {codes.dtype} {codes.shape}")
        sizes = np.array(self.codebook_sizes[: codes.shape[1]])
        invalid_indices = np.argwhere((codes < 0) | (codes >= sizes))
        if len(invalid_indices):
            frame, level = invalid_indices[0]
            actual = f"{codes[frame, level]} at frame {frame}"
            raise ValueError(f"level {level} of {self.name!r} has codes 0 to {sizes[level] - 1}, got {actual}")
        return codes

    def to_json(self) -> dict[str, Any]:
        """Return the description, as stored in checkpoints and iterator states."""
        return {"name": self.name, "codebook_sizes": list(self.codebook_sizes), "frame_rate": self.frame_rate}

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> Codec:
        """Return the registered codec with the description `fields`, or else a plain `Codec`."""
        description = Codec(fields["name"], fields["codebook_sizes"], fields["frame_rate"])
        registered = find_codec(description.name)
        return registered if registered is not None and registered == description else description

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Codec) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash((self.name, self.codebook_sizes, self.frame_rate))


class SoundCodec(Codec, ABC):
    """Base class of codecs with a decoder. Implement `encode` and `fingerprint` to add an encoder."""

    sample_rate: int

    @abstractmethod
    def decode(self, codes: np.ndarray) -> np.ndarray:
        """Decode valid, non-empty `codes` (frames, levels) to mono float32 samples at `sample_rate`."""

    def decode_all(self, all_codes: Sequence[np.ndarray]) -> list[np.ndarray]:
        """`decode` for each clip's codes. Override it if batching is faster."""
        return [self.decode(codes) for codes in all_codes]

    def create_stream_decoder(self) -> StreamDecoder:
        """Return a function that decodes consecutive chunks of codes to the samples that `decode` gives for all.

        The default decodes each chunk after up to 500 earlier frames. Override it with a stateful decoder.
        """
        chunks: list[np.ndarray] = []

        def decode_chunk(codes: np.ndarray) -> np.ndarray:
            all_codes = np.concatenate([*chunks, codes])
            samples = self.decode(all_codes)
            chunks[:] = [all_codes[-_MAX_CONTEXT_FRAMES:]]
            return samples[len(samples) * (len(all_codes) - len(codes)) // len(all_codes) :]

        return decode_chunk

    def encode(self, samples: np.ndarray, levels: int) -> np.ndarray:
        """Encode mono float32 `samples` at `sample_rate` to integer codes (frames, `levels`)."""
        raise ValueError(f"the codec {self.name!r} cannot encode audio: {type(self).__name__} has no encode method")

    def encode_all(self, clips: Sequence[np.ndarray], levels: int) -> list[np.ndarray]:
        """`encode` for each clip. Override it if batching is faster."""
        return [self.encode(samples, levels) for samples in clips]

    @cached_property  # unlike a property, it lets a subclass assign to it
    def fingerprint(self) -> str:
        """A string that changes whenever the output of `encode` would. It invalidates cached codes."""
        raise ValueError(f"the codec {self.name!r} cannot encode audio: {type(self).__name__} has no fingerprint")

    @cached_property
    def default_levels(self) -> int:
        """The number of RVQ levels that `prepare` writes by default."""
        return self.levels

    def load_codebook_vectors(self, levels: int) -> list[np.ndarray] | None:
        """Return the vectors (size, width) of the first `levels` codebooks, or None if the codec does not expose them.

        The vectors of all levels after the first must add up in one latent space, as in residual vector quantization.
        """
        return None


_REGISTRY: dict[str, Codec] = {}


def register_codec(codec: Codec) -> None:
    """Register `codec` under its case-insensitive name, for `codec=`, rows' `codec` field and checkpoints.

    It replaces a registered codec with the same description, for example to use different weights.
    """
    if not isinstance(codec, Codec):
        raise TypeError(f"register_codec takes a Codec object, got {codec!r}")
    existing = _REGISTRY.get(codec.name.lower())
    if existing is not None and existing != codec:
        raise ValueError(f"another codec is already named {existing.name!r}: choose another name")
    _REGISTRY[codec.name.lower()] = codec


def find_codec(name: str) -> Codec | None:
    """Return the codec registered as `name`, directly or through an entry point, or None."""
    key = name.lower()
    if key not in _REGISTRY:
        from importlib.metadata import entry_points

        for entry in entry_points(group=ENTRY_POINTS, name=key):
            register_codec(entry.load()())
    return _REGISTRY.get(key)


def resolve_codec(codec: str | Codec) -> Codec:
    """Return `codec` if it is a `Codec`, or else the codec registered under that name."""
    if isinstance(codec, Codec):
        return codec
    registered = find_codec(codec) if isinstance(codec, str) else None
    if registered is None:
        hint = f"choose {' or '.join(_REGISTRY)}, or pass a Codec with codebook_sizes and frame_rate"
        raise ValueError(f"unknown codec {codec!r}: {hint}")
    return registered


def sound_codec(codec: str | Codec | None) -> SoundCodec:
    """Return the `SoundCodec` for a codec's name or description, without loading weights."""
    if codec is None:
        choices = " or ".join(name for name, registered in _REGISTRY.items() if isinstance(registered, SoundCodec))
        raise ValueError(f"codec=None has no decoder. Set codec= (--codec) to {choices}")
    requested = resolve_codec(codec)
    if isinstance(requested, SoundCodec):
        return requested
    registered = find_codec(requested.name)
    if not isinstance(registered, SoundCodec):
        raise ValueError(f"codec={requested.name!r} has no decoder. Register one with register_codec()")
    same_codebooks = requested.codebook_sizes == registered.codebook_sizes[: requested.levels]
    if not same_codebooks or requested.frame_rate != registered.frame_rate:
        raise ValueError(
            f"codec={requested.name!r} ({requested.levels} levels at {requested.frame_rate:g} Hz) has no decoder: "
            f"the registered codec {registered.name!r} has different codebook sizes or a different frame rate"
        )
    return registered
