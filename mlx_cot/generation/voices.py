"""Reference voices for voice cloning."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from mlx_cot.audio.audio_file import read_waveforms
from mlx_cot.audio.manifests import Recording
from mlx_cot.codecs import sound_codec
from mlx_cot.corpus.dialogue_schema import ASSISTANT, read_role
from mlx_cot.errors import DataError
from mlx_cot.models.base import GenerationRequest, SpeechModel
from mlx_cot.runtime.memory import bounded_cache

_MAX_REFERENCE_SECONDS = 60


@bounded_cache()
def read_voice(voice: Any, model: SpeechModel) -> np.ndarray:
    """Return the codes (frames, levels) of `voice`, which is an audio file's path or already codes."""
    if not isinstance(voice, str | os.PathLike):
        return np.asarray(voice)
    codec = sound_codec(model.spec.codec)
    (waveform,) = read_waveforms(
        [Recording("voice", Path(voice).expanduser(), "", None, None, {})], _MAX_REFERENCE_SECONDS
    )
    if isinstance(waveform, DataError):
        raise waveform
    return codec.encode(waveform.resample(codec.sample_rate), model.spec.levels)


def resolve_voice(request: GenerationRequest, model: SpeechModel) -> GenerationRequest:
    """Replace `voice=None` with the model's default reference, and empty codes with no reference."""
    if request.voice is None:
        return dataclasses.replace(request, voice=model.training_metadata.default_reference)
    return request if request.voice.size else dataclasses.replace(request, voice=None)


def needs_self_reference(request: GenerationRequest, model: SpeechModel) -> bool:
    """Whether a text's first chunk must be the reference voice of the others, since nothing else fixes the voice."""
    if not model.capabilities.reference_voice or request.voice is not None:
        return False
    has_assistant_turn = any(read_role(turn.get("role"), "role") == ASSISTANT for turn in request.history)
    has_default_reference = model.training_metadata.default_reference is not None
    return (model.capabilities.voice_cloning or has_default_reference) and not has_assistant_turn


def set_self_reference(chunk: GenerationRequest, first_chunk_codes: np.ndarray) -> GenerationRequest:
    return dataclasses.replace(chunk, voice=first_chunk_codes) if len(first_chunk_codes) else chunk
