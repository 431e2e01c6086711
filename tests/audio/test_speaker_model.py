"""The speaker encoders against their makers' code, and the detection of several people under one name."""

import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import require_download, require_module, skip_or_fail

import mlx_cot as cot
from mlx_cot.audio import speaker_model
from mlx_cot.audio.networks.ecapa import EcapaEncoder
from mlx_cot.audio.networks.ge2e import GE2EEncoder
from mlx_cot.audio.options import DEFAULT_SPEAKER_MODEL
from mlx_cot.audio.pipeline import prepare
from mlx_cot.audio.speaker_model import SpeakerModel, load_speaker_model
from mlx_cot.audio.waveform import Waveform
from mlx_cot.errors import DownloadError
from mlx_cot.runtime.torch_file import read_torch_file

SAMPLES = (np.random.default_rng(0).normal(0, 0.05, 30_000).cumsum() % 0.2 - 0.1).astype(np.float32)


@pytest.fixture
def resemblyzer_weights():
    require_module("mlx_audio")
    if not (spec := importlib.util.find_spec("resemblyzer")):
        skip_or_fail("needs pip install --no-deps resemblyzer")
    return Path(spec.origin).with_name("pretrained.pt")


def test_ecapa_matches_speechbrain_on_random_weights(tmp_path):
    torch, _ = require_module("torch"), require_module("mlx_audio")
    filter_bank = require_module("speechbrain.lobes.features").Fbank(n_mels=80)
    torch.manual_seed(0)
    network = require_module("speechbrain.lobes.models.ECAPA_TDNN").ECAPA_TDNN(80, channels=[32] * 4 + [96]).eval()
    for name, buffer in network.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 1.5)
    torch.save(network.state_dict(), tmp_path / "embedding_model.ckpt")
    features = filter_bank(torch.from_numpy(SAMPLES)[None])
    expected = network(features - features.mean(dim=1, keepdim=True))[0, 0].detach().numpy()
    np.testing.assert_allclose(EcapaEncoder(tmp_path / "embedding_model.ckpt")(SAMPLES), expected, atol=1e-4)

    model = SpeakerModel(str(tmp_path))
    quiet, loud = (model.embed_waveform(Waveform(gain * SAMPLES, 16_000)) for gain in (0.1, 1))
    assert quiet @ loud == pytest.approx(1, abs=1e-4)
    assert not model.embed_waveform(Waveform(SAMPLES[:0], 24_000)).any()


def test_ge2e_matches_torch_on_the_published_weights(resemblyzer_weights, tmp_path):
    torch, audio_utils = require_module("torch"), require_module("transformers.audio_utils")
    weights = {
        name: torch.tensor(np.array(value))
        for name, value in read_torch_file(resemblyzer_weights)["model_state"].items()
    }
    network = torch.nn.ModuleDict({"lstm": torch.nn.LSTM(40, 256, 3), "linear": torch.nn.Linear(256, 256)})
    network.load_state_dict({name: weights[name] for name in network.state_dict()})
    filters = audio_utils.mel_filter_bank(201, 40, 0, 8000, 16_000, "slaney", "slaney")
    window = audio_utils.window_function(400)
    mel = audio_utils.spectrogram(SAMPLES, window, 400, 160, power=2, pad_mode="constant", mel_filters=filters).T
    expected = network["linear"](network["lstm"](torch.tensor(mel[:160]).float())[0][-1]).relu().detach().numpy()
    np.testing.assert_allclose(
        GE2EEncoder(resemblyzer_weights)(SAMPLES), expected / np.linalg.norm(expected), atol=1e-3
    )

    (tmp_path / "pretrained.pt").write_bytes(resemblyzer_weights.read_bytes()[:-9])
    with pytest.raises(ValueError, match="is corrupt"):
        SpeakerModel(str(tmp_path))


def test_legacy_torch_format_is_read(tmp_path):
    torch = require_module("torch")
    matrix = torch.arange(12.0).reshape(3, 4)
    tensors = {"matrix": matrix, "view": matrix[1:].T, "counts": torch.tensor([7, 8])}
    torch.save(tensors, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    actual = read_torch_file(tmp_path / "old.pt")
    assert {name: value.tolist() for name, value in actual.items()} == {
        name: value.tolist() for name, value in tensors.items()
    }


def test_unavailable_default_model_is_replaced_with_a_warning(resemblyzer_weights, monkeypatch):
    def create_model(name):
        if name != "resemblyzer":
            raise DownloadError("no network")
        return name

    monkeypatch.setattr(speaker_model, "SpeakerModel", create_model)
    with pytest.warns(UserWarning, match="Using resemblyzer instead"):
        assert load_speaker_model(DEFAULT_SPEAKER_MODEL) == "resemblyzer"
    with pytest.raises(DownloadError):
        load_speaker_model("chosen/by-name")
    monkeypatch.setattr(speaker_model, "_find_resemblyzer", lambda: None)
    with pytest.warns(UserWarning, match="Voices are not compared"):
        assert load_speaker_model(DEFAULT_SPEAKER_MODEL) is None


def test_prepare_reports_a_speaker_who_is_two_people(resemblyzer_weights, fake_codec, tmp_path):
    require_module("phonemizer")
    require_download("kyutai/mimi", "model.safetensors")
    generator = cot.Generator.load("starter")
    prompts = [json.loads(line)["prompt"] for line in Path(cot.SAMPLE).read_bytes().splitlines()]
    texts = [prompt for prompt in prompts if 42 < len(prompt) < 60][:3]
    for name in ("both", "one"):
        (tmp_path / "in" / name).mkdir(parents=True)
    for voice in ("ljspeech", "john"):
        for index, speech in enumerate(generator(texts, speaker=voice)):
            path = tmp_path / "in/both" / f"{voice}{index}.wav"
            speech.save(path)
            path.with_suffix(".txt").write_text(speech.prompt)
    for copy in "ab":
        for path in (tmp_path / "in/both").glob("john*"):
            shutil.copy(path, tmp_path / "in/one" / f"{copy}{path.name}")
    lines = []
    options = {"plan": False, "asr": None, "vad": False, "speaker_model": "resemblyzer"}
    summary = prepare(tmp_path / "in", tmp_path / "rows.jsonl", tell=lines.append, **options)
    expected = [[f"both/{voice}{index}" for index in range(3)] for voice in ("john", "ljspeech")]
    assert (list(summary.mixed_speakers), sorted(summary.mixed_speakers["both"])) == (["both"], expected)
    assert any("'both' sounds like 2 people" in line for line in lines)
