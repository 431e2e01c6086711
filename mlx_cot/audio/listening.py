"""Decoding of RVQ codes to waveforms and WAV files."""

import io
import wave
from collections.abc import Sequence

import numpy as np

from mlx_cot.codecs import Codec, sound_codec
from mlx_cot.codecs.base import StreamDecoder
from mlx_cot.runtime.memory import bounded_cache


def load_decoder(codec: Codec | str | None) -> None:
    """Decode one frame, so that a missing extra or gated weights fail before a long run."""
    decode_codes(np.zeros((1, 1), np.int32), codec)


def decode_codes(codes: np.ndarray, codec: Codec | str | None) -> np.ndarray:
    """Decode `codes` (frames, levels) to mono float32 samples at `codec`'s sample rate, loading it on first use."""
    decoder = sound_codec(codec)
    codes = decoder.validate_codes(codes)
    with bounded_cache():
        return _validate_samples(decoder.decode(codes) if len(codes) else np.zeros(0), decoder)


def decode_code_batch(all_codes: Sequence[np.ndarray], codec: Codec | str | None) -> list[np.ndarray]:
    """Apply `decode_codes` to each of `all_codes`, in one call of the codec."""
    decoder = sound_codec(codec)
    all_codes = [decoder.validate_codes(codes) for codes in all_codes]
    nonempty_codes = [codes for codes in all_codes if len(codes)]
    with bounded_cache():
        decoded = iter(decoder.decode_all(nonempty_codes) if nonempty_codes else [])
    return [_validate_samples(next(decoded) if len(codes) else np.zeros(0), decoder) for codes in all_codes]


def create_stream_decoder(codec: Codec | str | None) -> StreamDecoder:
    """Return a `decode_codes` for the consecutive chunks of one stream."""
    decoder = sound_codec(codec)
    decode_chunk = bounded_cache()(decoder.create_stream_decoder())
    return lambda codes: _validate_samples(decode_chunk(codes) if len(codes) else np.zeros(0), decoder)


def _validate_samples(samples: np.ndarray, decoder: Codec) -> np.ndarray:
    samples = np.asarray(samples)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        actual = f"{samples.dtype} {samples.shape}"
        raise ValueError(f"the codec {decoder.name!r} must decode to floats of shape (samples,), got {actual}")
    if not np.isfinite(samples).all():
        raise ValueError(f"the codec {decoder.name!r} decoded to samples that are NaN or infinite")
    return samples.astype(np.float32, copy=False)


def wav_bytes(codes: np.ndarray, codec: Codec | str | None) -> bytes:
    """Decode `codes` (frames, levels) with `codec` and return a 16-bit mono WAV file."""
    return encode_wav(decode_codes(codes, codec), sound_codec(codec).sample_rate)


def convert_to_pcm(samples: np.ndarray) -> np.ndarray:
    """Return float `samples` as int16, clipped to [-1, 1]."""
    return np.rint(np.clip(samples, -1, 1) * 32767).astype(np.int16)


def encode_wav(samples: np.ndarray, sample_rate: int) -> bytes:
    """Return a 16-bit mono WAV file of float `samples` in [-1, 1] at `sample_rate` Hz."""
    file = io.BytesIO()
    with wave.open(file, "wb") as wav:
        wav.setnchannels(1)
        wav.setsampwidth(2)
        wav.setframerate(sample_rate)
        wav.writeframes(convert_to_pcm(samples).tobytes())
    return file.getvalue()
