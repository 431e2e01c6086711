"""The guide's commands run as written, with small random models in place of downloads."""

import json
import re
import shlex
import shutil

import mlx.core as mx
import numpy as np
import pytest
from support import ROOT, require_module

import mlx_cot as cot
from mlx_cot.__main__ import main
from mlx_cot.audio.asr import ASRResult
from mlx_cot.audio.listening import encode_wav
from mlx_cot.codecs import PretrainedCodec

PRETRAINED_MODEL = "OpenMOSS-Team/MOSS-TTS-Realtime"


def list_commands(page, section=slice(None)):
    """`section` selects among the text before and after the guide's heading "A larger model"."""
    text = "".join((ROOT / page).read_text(encoding="utf-8").split("## A larger model")[section])
    return re.findall(r"^mlx-cot (?!bench)(.*)", text, re.MULTILINE)


@pytest.fixture
def fake_models(tmp_path, monkeypatch):
    """Replace the codec and Whisper, which have their own tests."""

    class FakeASR:
        weights_file = tmp_path / "asr"

        def __init__(self, name):
            self.weights_file.write_text(name)

        def check_language(self, language):
            pass

        def transcribe_batch(self, waveforms, languages):
            return [ASRResult("en", 1.0, "Number")] * len(waveforms)

    def encode_all(codec, clips, levels):
        return [np.random.default_rng(len(clip)).integers(1024, size=(len(clip) // 1920, levels)) for clip in clips]

    def decode_all(codec, all_codes):
        return [np.zeros(1920 * len(codes), np.float32) for codes in all_codes]

    monkeypatch.setattr(PretrainedCodec, "encode_all", encode_all)
    monkeypatch.setattr(PretrainedCodec, "decode_all", decode_all)
    monkeypatch.setattr(PretrainedCodec, "fingerprint", "fake")
    monkeypatch.setattr("mlx_cot.evaluation.asr.WhisperASR", FakeASR)
    mx.disable_compile()
    yield
    mx.enable_compile()


def test_from_prepared_rows_to_a_fine_tuned_starter(fake_models, tmp_path, monkeypatch):
    """The bundled sample replaces the output of `prepare`, whose forced alignment needs real speech."""
    for module in ("jiwer", "jinja2", "matplotlib", "phonemizer", "soxr"):
        require_module(module)
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(cot.SAMPLE, "mine.jsonl")
    quick_flags = {"check": ["--tokenizer", "bytes"], "train": ["--steps", "2"], "evaluate": ["--no-adherence"]}
    prepare_line, *lines = list_commands("docs/your-voice.md", slice(1))
    assert prepare_line.endswith("--out mine.jsonl")
    for arguments in map(shlex.split, lines):
        assert main([*arguments, *quick_flags.get(arguments[0], [])]) == 0, arguments
    assert cot.Generator.load("my-voice")("Hello.").speaker_name == "piper-ljspeech"
    assert "<audio" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert (tmp_path / "morning.wav").stat().st_size > 1920


def test_from_recordings_to_an_exported_voice(release, fake_models, tmp_path, monkeypatch):
    for module in ("av", "jiwer", "jinja2", "matplotlib", "parselmouth", "soxr"):
        require_module(module)
    _, model = release("moss-realtime")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recordings").mkdir()
    for number, name in enumerate(["first", *range(29)]):
        tone = 0.2 * np.sin(np.arange(12_000 + 100 * number) / 20)
        (tmp_path / f"recordings/{name}.wav").write_bytes(encode_wav(tone, 24_000))
        (tmp_path / f"recordings/{name}.txt").write_text(f"Number {number}.")

    offline_flags = {"prepare": ["--no-plan"], "check": ["--tokenizer", str(model)]}
    for line in list_commands("docs/your-voice.md", slice(1, 2)):
        arguments = [str(model) if word == PRETRAINED_MODEL else word for word in shlex.split(line)]
        assert main([*arguments, *offline_flags.get(arguments[0], [])]) == 0, line
    assert type(cot.load_model("moss-voice")) is type(cot.load_model(model))
    assert "<audio" in (tmp_path / "moss.html").read_text(encoding="utf-8")
    assert (tmp_path / "moss.wav").stat().st_size > 1920
    assert "validation_loss" in json.loads((tmp_path / "runs/moss/metrics.jsonl").read_text().splitlines()[-1])


def test_readme_commands_match_the_guide():
    fine_tuning_commands = [line for line in list_commands("README.md") if "mine" in line]
    assert len(fine_tuning_commands) == 4
    assert set(fine_tuning_commands) <= set(list_commands("docs/your-voice.md"))
