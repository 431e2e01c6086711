"""Mimi with its real weights. These fail when mlx-audio changes the parts that codecs/mimi.py depends on."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from support import require_download, require_module

import mlx_cot as cot
from mlx_cot.codecs import PRESETS, mimi


@pytest.fixture(scope="module")
def weights():
    require_module("mlx_audio")
    return require_download(PRESETS["mimi"].repository, "model.safetensors") / "model.safetensors"


@pytest.mark.parametrize("last_chunk_samples", [500, 960 + 500], ids=["part of a step", "part of a frame"])
def test_chunked_inference_matches_mlx_audio(weights, monkeypatch, last_chunk_samples):
    network, stock = mimi.MimiNetwork([weights]), mimi.load_stock_model(weights)
    # A short window and short chunks put in one second all that happens in a long recording.
    for model in (stock, network.model):
        monkeypatch.setattr(model.cfg.transformer, "context", 6)
    monkeypatch.setattr(mimi, "CHUNK_FRAMES", 6)
    monkeypatch.setattr(mimi, "EARLY_CHUNK_STEPS", 4)
    monkeypatch.setattr(mimi, "LATE_CHUNK_STEPS", 12)
    row = json.loads(Path(cot.SAMPLE).read_bytes().splitlines()[0])
    spoken = np.array([row["speech_tokens"], *row["residual_codes"]]).T[:13]
    samples = network.decode(spoken)
    if last_chunk_samples == 500:  # mlx-audio's decoder is slow
        np.testing.assert_allclose(samples, stock.decode(mx.array(spoken.T)[None])[0, 0], atol=1e-4)
    clip = samples[: 12 * 1920 + last_chunk_samples]
    short, whole = network.encode_all([clip[:5000], clip], 8)
    np.testing.assert_array_equal(whole.T, stock.encode(mx.array(clip)[None, None])[0, :8])
    np.testing.assert_array_equal(short[:, :1], network.encode_all([clip[:5000]], 1)[0])  # a batch changes nothing


def test_interleaved_streams_equal_the_whole_decode(weights, monkeypatch):
    network = mimi.MimiNetwork([weights])
    monkeypatch.setattr(network.model.cfg.transformer, "context", 20)  # so that the KV cache rotates
    row = json.loads(Path(cot.SAMPLE).read_bytes().splitlines()[0])
    codes = np.array([row["speech_tokens"], *row["residual_codes"]]).T[:30]
    decode_chunk, decode_other_chunk = network.create_stream_decoder(), network.create_stream_decoder()
    chunks = []
    for chunk in np.split(codes, [1, 2, 6, 22, 23]):
        chunks.append(decode_chunk(chunk))
        decode_other_chunk(chunk[:1, :1])
    np.testing.assert_allclose(np.concatenate(chunks), network.decode(codes), atol=1e-5)
