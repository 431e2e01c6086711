import math

import numpy as np
import pytest
from fake_speech import FakeAligner, FakeASR
from support import require_module

from mlx_cot.audio import verification as verification
from mlx_cot.codecs import PretrainedCodec


@pytest.fixture
def write_tone():
    """Return a function that writes a tone with one harmonic, and an optional transcript file."""
    soundfile = require_module("soundfile")

    def write(path, text=None, *, hertz=200, seconds=0.5, rate=16_000, gains=(1,), **write_options):
        phase = 2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, np.outer(0.2 * np.sin(phase) + 0.05 * np.sin(2 * phase), gains), rate, **write_options)
        if text is not None:
            path.with_suffix(".txt").write_text(text, encoding="utf-8")
        return path

    return write


@pytest.fixture
def fake_codec(monkeypatch):
    """Replace the pretrained codecs with a fake. Returns the list of encoded clips."""
    for module in ("av", "num2words", "parselmouth", "soxr"):
        require_module(module)
    calls = []

    def encode_all(codec, clips, levels):
        calls.extend(clips)
        lengths = [math.ceil(len(samples) / codec.sample_rate * codec.frame_rate) for samples in clips]
        return [np.tile(np.arange(levels), (length, 1)) for length in lengths]

    monkeypatch.setattr(PretrainedCodec, "encode_all", encode_all)
    monkeypatch.setattr(PretrainedCodec, "fingerprint", "stand-in")
    return calls


@pytest.fixture
def fake_models(monkeypatch, fake_codec):
    require_module("anyascii")
    whisper = FakeASR()
    monkeypatch.setattr(verification, "WhisperASR", lambda name: whisper)
    monkeypatch.setattr(verification, "CTCAligner", lambda name: FakeAligner())
    return whisper
