"""Descriptions, the registry, and a codec that is written outside the package: the one in docs/codecs.md."""

import base64
import io
import json
import os
import pickle
import re
import subprocess
import sys
import wave

import numpy as np
import pytest
from support import ROOT, require_module, run_module

import mlx_cot as cot
from mlx_cot.audio.listening import decode_codes, load_decoder, wav_bytes
from mlx_cot.audio.pipeline import prepare
from mlx_cot.codecs import PRESETS, Codec, base, register_codec, sound_codec

[EXAMPLE] = re.findall(r"## Your own codec.*?```python\n(.*?)```", (ROOT / "docs/codecs.md").read_text(), re.DOTALL)
DEFINITION = EXAMPLE.partition("register_codec(Whistle())")[0]


@pytest.fixture(autouse=True)
def private_registry(monkeypatch, tmp_path):
    monkeypatch.setattr(base, "_REGISTRY", dict(PRESETS))
    monkeypatch.chdir(tmp_path)


def execute_example(code):
    for module in ("av", "jinja2", "matplotlib", "parselmouth", "soxr"):
        require_module(module)
    names = {}
    exec(code, names)
    return names


def extract_wav_bytes(view):
    audio = view.html().partition('<audio controls src="data:audio/wav;base64,')[2].partition('"')[0]
    return base64.b64decode(audio)


def test_import_loads_no_heavy_dependency():
    code = "import sys, mlx_cot.codecs; print({'mlx', 'mlx_audio', 'huggingface_hub'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("name", PRESETS)
def test_preset_equals_its_description(name):
    preset, described = PRESETS[name], Codec(name)
    assert (preset, hash(preset)) == (described, hash(described))
    assert list(preset.to_json()) == ["name", "codebook_sizes", "frame_rate"]
    assert Codec.from_json(json.loads(json.dumps(described.to_json()))) is sound_codec(described) is preset
    assert sound_codec(Codec(name, preset.codebook_sizes[:2], preset.frame_rate)) is preset
    assert pickle.loads(pickle.dumps(preset.with_weights("mine"))).source == "mine"


def test_name_cannot_be_registered_with_another_description():
    with pytest.raises(ValueError, match="'mimi'"):
        register_codec(Codec("Mimi", [16], 50))
    register_codec(PRESETS["fish"].with_weights("mine"))
    assert sound_codec(Codec("fish")).source == "mine"


@pytest.mark.parametrize("codec", [None, Codec("other", [2048], 12.5), Codec("mimi", [1024] * 8, 75)])
def test_codes_without_a_decoder_are_rejected(codec):
    with pytest.raises(ValueError, match=r"codec=.*decoder"):
        load_decoder(codec)


@pytest.mark.parametrize("codes", [[[0, -1]], [[4096]], [[4095, 1024]], [1, 2], [[0.5]], np.zeros((8, 11), int)])
def test_invalid_codes_are_rejected(codes):
    with pytest.raises(ValueError, match="codes"):
        decode_codes(codes, "fish")


def test_documented_codec_prepares_iterates_resumes_and_plays():
    assert len(EXAMPLE.splitlines()) < 60
    assert not re.search(r"\b_(?!_init__)", EXAMPLE)
    names = execute_example(EXAMPLE)
    data = names["data"]
    assert isinstance(data.codec, names["Whistle"])
    assert data.decode(data[0]).codes.tolist() == [[10, 32]] * 20
    rest, resumed = ([batch["row_ids"].item() for batch in names[name]] for name in ("batches", "resumed"))
    assert (len(rest), rest) == (2, resumed)
    with open("tunes/10.wav", "rb") as original:
        assert extract_wav_bytes(names["view"]) == original.read()


def test_object_needs_no_registering(tmp_path):
    codec = execute_example(DEFINITION)["Whistle"]()
    audio = wav_bytes([[10, 32]] * 20, codec)
    with wave.open(io.BytesIO(audio)) as wav:
        assert wav.getparams()[:4] == (1, 2, 8000, 8000)
    (tmp_path / "a.wav").write_bytes(audio)
    (tmp_path / "a.txt").write_text("A note.")
    prepare(tmp_path, "rows.jsonl", codec=codec, plan=False)
    assert (
        extract_wav_bytes(cot.FrameDataset("rows.jsonl", tokenizer="bytes", codec=codec).show(0, audio=True)) == audio
    )


def test_commands_find_an_installed_codec(tmp_path):
    execute_example(EXAMPLE)
    (tmp_path / "my_package.py").write_text(DEFINITION)
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[mlx_cot.codecs]\nwhistle = my_package:Whistle\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path)])}
    done = run_module("prepare", "tunes", "--out", "again.jsonl", "--codec", "whistle", "--no-plan", env=environment)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "again.jsonl").read_bytes() == (tmp_path / "tunes.jsonl").read_bytes()


@pytest.mark.parametrize("samples", [np.zeros((1, 400)), np.zeros(400, np.int16), np.full(400, np.nan)])
def test_invalid_decoder_output_error_names_the_codec(samples):
    codec = execute_example(DEFINITION)["Whistle"]()
    codec.decode = lambda codes: samples
    with pytest.raises(ValueError, match="'whistle'"):
        wav_bytes([[1, 1]], codec)
