"""The Fish codec through mlx-audio's own classes, with the real strides and codebooks but narrow, random layers.

These fail when mlx-audio changes the parts that codecs/fish.py reaches into.
"""

import io
import re
import wave

import mlx.core as mx
import numpy as np
import pytest
from support import require_module

import mlx_cot as cot
from mlx_cot.audio.listening import wav_bytes
from mlx_cot.audio.pipeline import prepare
from mlx_cot.codecs import PRESETS, fish

FISH = PRESETS["fish"]
AUDIO = np.random.default_rng(0).uniform(-0.5, 0.5, 27 * 2048 + 700).astype(np.float32)


@pytest.fixture(scope="module")
def port():
    return require_module("mlx_audio.codec.models.fish_s1_dac.fish_s1_dac")


def build_small_model(port):
    def build_transformer():
        config = port.ModelArgs(n_layer=2, n_head=2, dim=16, head_dim=8, intermediate_size=16)
        return port.WindowLimitedTransformer(config, input_dim=16, window_size=6)

    model = port.DAC(
        encoder_dim=4,
        latent_dim=16,
        decoder_dim=32,
        quantizer=port.DownsampleResidualVectorQuantize(
            16, pre_module=build_transformer(), post_module=build_transformer()
        ),
        encoder_transformer_layers=[0, 0, 0, 1],
        transformer_general_config=port.ModelArgs,
    )
    model.encoder.block[4].block[5].window_size = 20
    return model


@pytest.fixture(autouse=True)
def small_architecture(port, monkeypatch):
    monkeypatch.setattr("mlx_audio.codec.models.fish_s1_dac.build_ae", lambda: build_small_model(port))
    monkeypatch.setattr(fish, "CHUNK_FRAMES", fish.LATE_OVERLAP_FRAMES)


@pytest.fixture(scope="module")
def weights(port, random_weights):
    """Random weights under their PyTorch names."""
    parameters = random_weights(lambda: build_small_model(port), scales=("gamma",))
    causal = {name.removesuffix(".conv.conv.weight") for name in parameters if name.endswith(".conv.conv.weight")}
    renames = {"weight_g": "parametrizations.weight.original0", "weight_v": "parametrizations.weight.original1"}
    stored = {"quantizer.pre_module.causal_mask": mx.ones((4, 4), mx.bool_)}
    for name, value in parameters.items():
        layer, _, member = name.rpartition(".")
        if layer in causal:
            stored[f"{layer}.conv.{renames.get(member, member)}"] = value
        elif not layer.endswith(".conv.conv"):
            stored[name] = value
    return stored


def save_codec(weights, directory):
    mx.save_safetensors(str(directory / "codec.safetensors"), weights)
    return FISH.with_weights(directory)


def test_real_model_has_the_expected_structure(port):
    model = port.build_ae()  # lazy: nothing is allocated
    quantizers = model.quantizer.semantic_quantizer.quantizers + model.quantizer.quantizer.quantizers
    assert tuple(quantizer.codebook_size for quantizer in quantizers) == FISH.codebook_sizes
    assert (model.sample_rate, model.frame_length) == (FISH.sample_rate, fish.FRAME_SAMPLES)
    assert model.sample_rate / model.frame_length == pytest.approx(FISH.frame_rate, abs=0.005)
    assert model.encoder_rates == build_small_model(port).encoder_rates
    assert [hasattr(block.block[-1], "step") for block in model.encoder.block[1:5]] == [False, False, False, True]


def test_chunked_inference_matches_mlx_audio(port, weights, tmp_path, monkeypatch):
    codec = save_codec(weights, tmp_path)
    monkeypatch.setattr(port, "build_ae", lambda: build_small_model(port))
    stock = port.DAC.from_pretrained(str(tmp_path))
    expected, lengths = stock.encode(mx.array(AUDIO)[None, None])
    assert len(np.unique(np.array(expected[0, 0]))) > 10
    for _ in range(2):  # no state is left behind
        codes = codec.encode(AUDIO, 10)
        np.testing.assert_array_equal(codes.T, expected[0])
        np.testing.assert_allclose(codec.decode(codes), stock.decode(expected, lengths)[0][0, 0], atol=2e-3)
    decode_chunk, chunks = codec.create_stream_decoder(), []
    for chunk in np.split(codes, [1, 5]):
        chunks.append(decode_chunk(chunk))
        codec.decode(codes[:1])  # does not disturb the stream
    np.testing.assert_allclose(np.concatenate(chunks), codec.decode(codes), atol=2e-3)
    np.testing.assert_array_equal(codec.encode(AUDIO, 3), codes[:, :3])
    assert codec.decode(codes[:2, :1]).shape == (2 * 2048,)


def test_memory_does_not_grow_with_audio_duration(weights, tmp_path, measure_round_trip_peak):
    codec = save_codec(weights, tmp_path)
    assert measure_round_trip_peak(codec, np.tile(AUDIO, 4)) < 1.5 * measure_round_trip_peak(codec, AUDIO)


@pytest.mark.parametrize(
    "name",
    [
        "decoder.model.0.conv.parametrizations.weight.original1",
        "encoder.block.0.conv.bias",
        "quantizer.downsample.0.0.conv.weight",
        "quantizer.post_module.norm.weight",
    ],
)
def test_missing_weight_is_rejected(weights, tmp_path, name):
    assert name in weights
    codec = save_codec({key: value for key, value in weights.items() if key != name}, tmp_path)
    with pytest.raises(ValueError, match=f"codec 'fish'.*{re.escape(name[:14])}"):
        codec.encode(AUDIO, 10)


@pytest.mark.parametrize("name", ["spare.weight", "quantizer.post_module.norm.weight"])
def test_extra_or_wrong_shape_weight_is_rejected(weights, tmp_path, name):
    with pytest.raises(ValueError, match=name):
        save_codec(weights | {name: mx.ones(3)}, tmp_path).decode(np.zeros((1, 10), int))


def test_publishers_pth_file_gives_the_same_codes(weights, tmp_path):
    torch = require_module("torch")
    tensors = {f"generator.{name}": torch.from_numpy(np.array(value)) for name, value in weights.items()}
    (tmp_path / "pth").mkdir()
    torch.save({"state_dict": tensors | {"discriminator.weight": torch.ones(2)}}, tmp_path / "pth/codec.pth")
    (tmp_path / "pth/model.safetensors").write_text("the speech model, which is not read")
    codes = FISH.with_weights(tmp_path / "pth").encode(AUDIO[:9000], 10)
    np.testing.assert_array_equal(codes, save_codec(weights, tmp_path).encode(AUDIO[:9000], 10))


def test_prepare_and_play(weights, tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    require_module("soundfile").write(tmp_path / "in/a.wav", AUDIO[:16_000], 16_000)
    (tmp_path / "in/a.txt").write_text("Noise.")
    save_codec(weights, tmp_path)
    prepare(tmp_path / "in", tmp_path / "rows.jsonl", codec="fish", codec_weights=str(tmp_path), plan=False)
    data = cot.FrameDataset(tmp_path / "rows.jsonl", tokenizer="bytes")
    codes = data.decode(data[0]).codes
    assert codes.shape == (22, 10)
    monkeypatch.setenv("MLX_COT_FISH_WEIGHTS", str(tmp_path))
    with wave.open(io.BytesIO(wav_bytes(codes, data.codec))) as wav:
        assert wav.getparams()[:4] == (1, 2, 44_100, 22 * 2048)
