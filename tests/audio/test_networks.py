"""mlx-audio's networks, as adapted here, against transformers', on tiny random models."""

import json

import mlx.core as mx
import numpy as np
import pytest
from support import require_module

from mlx_cot.audio.networks import wav2vec2
from mlx_cot.audio.networks.whisper import Whisper, select_rows

NOISE = np.random.default_rng(0).normal(0, 0.3, 16_000).astype(np.float32)


@pytest.fixture(autouse=True, params=["the CPU's layers", "MLX's own layers"])
def layers(request, monkeypatch):
    monkeypatch.setattr("mlx_cot.codecs.cpu_kernels.is_cpu_device", lambda: "CPU" in request.param)


def save_model(model, directory):
    """Save the model with perturbed weights: values of 0 or 1 would hide a missing bias or norm."""
    torch = require_module("torch")
    torch.manual_seed(0)
    model.eval().requires_grad_(False)
    for weight in model.parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(directory)
    return json.loads((directory / "config.json").read_bytes()), directory / "model.safetensors"


@pytest.mark.parametrize("form", [{}, {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}])
def test_wav2vec2(tmp_path, form, monkeypatch):
    torch, transformers = require_module("torch"), require_module("transformers")
    require_module("mlx_audio")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
    sizes |= {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 6, "num_conv_pos_embedding_groups": 4}
    torch_model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes, **form))
    monkeypatch.setattr(wav2vec2, "CHUNK_STEPS", 7)
    mlx_model = wav2vec2.Wav2Vec2(*save_model(torch_model, tmp_path))
    for clip in (NOISE[:5000], NOISE[:400], NOISE[:4879]):
        logits = mlx_model.compute_logits(mx.array(clip))
        np.testing.assert_allclose(logits, torch_model(torch.tensor(clip)[None]).logits[0], atol=2e-4)


def test_whisper(tmp_path):
    torch, transformers = require_module("torch"), require_module("transformers")
    require_module("mlx_audio")
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    config = transformers.WhisperConfig(d_model=16, vocab_size=20, max_source_positions=50, **sizes, **ids)
    torch_model = transformers.WhisperForConditionalGeneration(config)
    torch_model.set_attn_implementation("eager")
    mlx_model = Whisper(*save_model(torch_model, tmp_path), alignment_heads=[(1, 0)])
    features = transformers.WhisperFeatureExtractor(chunk_length=1)(NOISE, sampling_rate=16_000, return_tensors="pt")
    tokens = [3, 1, 4, 1, 5]
    expected = torch_model(features.input_features, decoder_input_ids=torch.tensor([tokens]), output_attentions=True)

    audio, shorter_audio = mlx_model.encode_audio(NOISE), mlx_model.encode_audio(NOISE[:8000])
    logits, scores = mlx_model.score_alignment(tokens, audio)
    np.testing.assert_allclose(logits, expected.logits[0], atol=2e-4)
    np.testing.assert_allclose(mx.softmax(mx.array(scores[0]), axis=1), expected.cross_attentions[1][0, 0], atol=1e-5)

    # Incremental decoding, in a batch with a shorter window that finishes first.
    cache = mlx_model.create_cache([shorter_audio, audio])
    batch_logits = mlx_model.decode_tokens([[2, 7], tokens[:2]], cache)
    np.testing.assert_allclose(batch_logits[0], mlx_model.score_alignment([2, 7], shorter_audio)[0], atol=2e-4)
    cache = select_rows(cache, [1])
    later_logits = [mlx_model.decode_tokens([chunk], cache)[0] for chunk in (tokens[2:3], tokens[3:])]
    np.testing.assert_allclose(np.concatenate([batch_logits[1], *later_logits]), expected.logits[0], atol=2e-4)
