"""The MOSS codec through mlx-audio's own classes, with the real rates and codebooks but narrow, random layers.

These fail when mlx-audio changes the parts that codecs/moss.py reaches into.
"""

import gc
import json

import mlx.core as mx
import numpy as np
import pytest
from support import require_module

import mlx_cot as cot
from mlx_cot.audio.pipeline import prepare
from mlx_cot.codecs import PRESETS, moss

AUDIO = np.random.default_rng(0).uniform(-0.5, 0.5, 17 * 1920 + 700).astype(np.float32)


def create_patch_config(size):
    return {"module_type": "PatchedPretransform", "patch_size": size}


def create_transformer_config(inputs, outputs):
    sizes = {"input_dimension": inputs, "output_dimension": outputs, "d_model": 16, "dim_feedforward": 16}
    kind = {"module_type": "Transformer", "causal": True, "positional_embedding": "rope", "conv_layout": True}
    return sizes | kind | {"num_heads": 2, "num_layers": 2, "max_period": 10_000, "layer_scale": 0.01}


HALVES = ("encoder_kwargs", "decoder_kwargs")
CONFIG = {
    "sampling_rate": 24_000,
    "downsample_rate": 1920,
    "causal_transformer_context_duration": 0.5,
    "encoder_kwargs": [
        create_patch_config(240),
        create_transformer_config(240, 4),
        create_patch_config(8),
        create_transformer_config(32, 12),
    ],
    "decoder_kwargs": [
        create_transformer_config(12, 32),
        create_patch_config(8),
        create_transformer_config(4, 240),
        create_patch_config(240),
    ],
    "quantizer_kwargs": {"input_dim": 12, "rvq_dim": 16, "num_quantizers": 32, "codebook_size": 1024},
}


@pytest.fixture
def port():
    return require_module("mlx_audio.codec.models.moss_audio_tokenizer.moss_audio_tokenizer")


@pytest.fixture
def save_codec(port, random_weights, tmp_path, monkeypatch):
    monkeypatch.setattr(moss, "CHUNK_FRAMES", 5)
    monkeypatch.setattr(moss, "CHUNKS_PER_PASS", 3)

    def save(without=None, **changes):
        config = port.AudioTokenizerConfig.from_dict(CONFIG | changes)
        weights = random_weights(lambda: port.MossAudioTokenizer(config), scales=(".scale",))
        weights.pop(without, None)
        shards = [list(weights.items())[start::2] for start in (0, 1)]
        for number, shard in enumerate(shards):
            mx.save_safetensors(str(tmp_path / f"model-{number}.safetensors"), dict(shard))
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
        return PRESETS["moss"].with_weights(tmp_path)

    return save


def test_chunked_inference_matches_mlx_audio(port, save_codec, tmp_path):
    codec = save_codec()
    stock = port.MossAudioTokenizer.from_pretrained(tmp_path)
    codes = codec.encode(AUDIO, 16)
    assert codes.shape == (17, 16)
    assert len(np.unique(codes[:, 0])) > 5
    np.testing.assert_array_equal(codes, stock.encode_audio(AUDIO, num_quantizers=16))
    np.testing.assert_allclose(codec.decode(codes), stock.decode_audio_codes(codes)[:, 0], atol=1e-4)
    streamed = np.concatenate(list(map(codec.create_stream_decoder(), np.split(codes, [1, 5]))))
    np.testing.assert_allclose(streamed, codec.decode(codes), atol=1e-4)
    assert codec.encode(AUDIO[:1000], 16).shape == (0, 16)


def test_memory_does_not_grow_with_audio_duration(save_codec, measure_round_trip_peak):
    codec = save_codec()
    assert measure_round_trip_peak(codec, np.tile(AUDIO, 10)) < 1.5 * measure_round_trip_peak(codec, AUDIO)


def test_batch_equals_its_clips_one_at_a_time(save_codec):
    codec = save_codec()
    clips = [AUDIO[: 7 * 1920], AUDIO[:100], AUDIO, AUDIO[-5 * 1920 :]]
    all_codes = codec.encode_all(clips, 16)
    for clip, codes, samples in zip(clips, all_codes, codec.decode_all(all_codes), strict=True):
        np.testing.assert_array_equal(codes, codec.encode(clip, 16))
        np.testing.assert_array_equal(samples, codec.decode(codes))
        assert len(samples) == len(clip) // 1920 * 1920


@pytest.mark.parametrize("working_set_bytes", [None, 10**6, 10**9])
def test_layers_stay_loaded_only_in_a_large_working_set_and_only_for_the_half_in_use(
    save_codec, monkeypatch, working_set_bytes
):
    monkeypatch.setattr(moss, "get_working_set_bytes", lambda: working_set_bytes)
    layers = {"num_layers": 4, "dim_feedforward": 8192}
    half_bytes = 2 * 4 * (2 * 16 * 8192 * 4)
    codec = save_codec(
        **{half: [stage | layers if "d_model" in stage else stage for stage in CONFIG[half]] for half in HALVES}
    )
    gc.collect()
    baseline_bytes = mx.get_active_memory()
    mx.reset_peak_memory()
    first, second = (codec.encode(AUDIO[:1920], 16) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    if working_set_bytes == 10**9:
        assert half_bytes < mx.get_active_memory() - baseline_bytes < 1.5 * half_bytes
    else:
        codec.decode(first)
        assert mx.get_peak_memory() - baseline_bytes < 0.7 * half_bytes


def test_truncated_weight_file_is_rejected(save_codec, tmp_path):
    codec = save_codec()
    file = tmp_path / "model-1.safetensors"
    file.write_bytes(file.read_bytes()[:-2000])
    with pytest.raises(ValueError, match=r"weights.*codec 'moss'"):
        codec.decode(np.zeros((1, 1), np.int32))


def test_missing_weight_is_rejected(save_codec):
    with pytest.raises(ValueError, match=r"codec 'moss'.*quantizer\.output_proj\.bias"):
        save_codec(without="quantizer.output_proj.bias").encode(AUDIO, 16)


def test_incompatible_architecture_is_rejected(save_codec):
    with pytest.raises(ValueError, match=r"sample rate.*48000.*24000"):
        save_codec(sampling_rate=48_000).encode(AUDIO, 16)


def test_prepared_dialogue_rows_hold_its_codes(save_codec, tmp_path):
    codec = save_codec()
    (tmp_path / "ann").mkdir()
    clips = {"a": AUDIO[: 16 * 1920], "b": AUDIO[-9 * 1920 :]}  # as many frames as levels, and fewer
    for name, samples in clips.items():
        require_module("soundfile").write(tmp_path / f"ann/{name}.wav", samples, 24_000, subtype="FLOAT")
        (tmp_path / f"ann/{name}.txt").write_text("Hum.")
    prepare(tmp_path / "ann", tmp_path / "rows.jsonl", layout="dialogue", codec_weights=str(tmp_path), plan=False)
    first, second = (codec.encode(samples, 16).tolist() for samples in clips.values())
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_bytes().splitlines()]
    actual = [(row["conversations"][0]["audio_codes"], row["ref_audio_codes"]) for row in rows]
    assert actual == [(first, second), (second, first)]
    labels = np.array(cot.DialogueDataset(tmp_path / "rows.jsonl", tokenizer="bytes")[0]["labels"])
    assert labels[labels[:, 16] >= 0, 1:].tolist() == first


def test_appledouble_files_are_not_weights(save_codec, tmp_path):
    codec = save_codec()
    (tmp_path / "._model-0.safetensors").write_bytes(b"\x00\x05\x16\x07")
    assert [path.name for path in codec.get_local_files()] == [
        "config.json",
        "model-0.safetensors",
        "model-1.safetensors",
    ]
    assert len(codec.decode(np.zeros((2, 1), np.int32))) == 2 * moss.FRAME_SAMPLES
