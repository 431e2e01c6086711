"""The real Mimi and the real aligner, on speech decoded from the bundled sample."""

import base64
import io
import json
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from support import require_download, require_module

import mlx_cot as cot
from mlx_cot.audio import asr as recognizer
from mlx_cot.audio import forced_alignment as aligner
from mlx_cot.audio.forced_alignment import align_transcript
from mlx_cot.audio.listening import decode_codes, encode_wav, wav_bytes
from mlx_cot.audio.options import PrepareOptions
from mlx_cot.audio.waveform import Waveform
from mlx_cot.audio.whisper_alignment import align_by_whisper
from mlx_cot.codecs import PRESETS
from mlx_cot.tokenization.words import list_plan_words

TINY = "openai/whisper-tiny"
MIMI = PRESETS["mimi"]
ROWS = [json.loads(line) for line in Path(cot.SAMPLE).read_bytes().splitlines()]
ROW = next(row for row in ROWS if row["prompt"] == "Thank you for waiting.")
CODES = np.array([ROW["speech_tokens"], *ROW["residual_codes"]]).T
PREPARE_WITHOUT_TORCH = """
import runpy
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "torch" else find(name, *rest)
runpy.run_module("mlx_cot.prepare", run_name="__main__")
"""


@pytest.fixture(scope="module")
def samples():
    for module in ("mlx_audio", "num2words", "parselmouth", "av", "soxr"):
        require_module(module)
    require_download(MIMI.repository, "model.safetensors")
    require_download(PrepareOptions().aligner, *aligner.FILES)
    require_download(TINY, *recognizer.FILES)
    return decode_codes(CODES, MIMI)


def make_jingle():
    times = np.arange(6000) / 24_000
    return np.concatenate(
        [0.3 * np.sin(2 * np.pi * hertz * times) * np.exp(-8 * times) for hertz in (523, 659, 784) * 3]
    )


def test_sample_corpus_is_small_and_labeled():
    assert Path(cot.SAMPLE).stat().st_size < 300_000
    assert all("synthetic speech" in row["note"] and row["codec"] == "mimi" and row["plan"]["ok"] for row in ROWS)


@pytest.mark.parametrize(("frames", "levels"), [(0, 8), (1, 1), (3, 2)])
def test_wav_files(samples, frames, levels):
    with wave.open(io.BytesIO(wav_bytes(CODES[:frames, :levels], MIMI))) as wav:
        assert wav.getparams()[:4] == (1, 2, 24_000, frames * 1920)


def test_codes_round_trip_through_prepare(samples, tmp_path):
    texts = {"right": ROW["prompt"], "slip": "Thank you for calling.", "other": "Purple elephants dance at midnight."}
    for name, text in texts.items():
        (tmp_path / f"{name}.wav").write_bytes(wav_bytes(CODES, MIMI))
        (tmp_path / f"{name}.txt").write_text(text)
    (tmp_path / "jingle.wav").write_bytes(encode_wav(make_jingle(), 24_000))
    (tmp_path / "unwritten.wav").write_bytes(encode_wav(np.pad(samples, 24_000), 24_000))
    line = [
        sys.executable,
        "-c",
        PREPARE_WITHOUT_TORCH,
        tmp_path,
        "--out",
        tmp_path / "rows.jsonl",
        "--asr",
        TINY,
        "--reasoning",
        "--keep-unconfirmed",
    ]
    process = subprocess.run(line, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert "slip.wav: the audio differs from the transcript near 'calling'" in process.stderr
    assert "jingle.wav: contains no speech" in process.stderr
    assert "other.wav: transcript mismatch: the ASR hypothesis is 'Thank you for waiting" in process.stderr

    correct, substituted, untranscribed = map(json.loads, (tmp_path / "rows.jsonl").read_bytes().splitlines())
    assert (substituted["id"], substituted.get("pace")) == ("slip", None)
    assert (substituted["plan"]["ok"], substituted["plan"]["words"]) == (False, [])
    assert correct["speech_tokens"] == substituted["speech_tokens"]  # no state passes from one file to the next
    assert np.mean(np.equal(correct["speech_tokens"], ROW["speech_tokens"])) > 0.5
    for repeated, first in zip(correct["plan"]["words"], ROW["plan"]["words"], strict=True):
        assert repeated["word"] == first["word"]
        assert abs(repeated["dur_frames"] - first["dur_frames"]) <= 1

    assert list_plan_words(untranscribed["prompt"]) == list_plan_words(ROW["prompt"])
    assert (untranscribed["model_labelled"], correct["model_labelled"]) == (["prompt", "reasoning"], ["reasoning"])
    for trimmed, tight in zip(untranscribed["plan"]["words"], correct["plan"]["words"], strict=True):
        assert abs(trimmed["start_frame"] - tight["start_frame"]) <= 1
    for mode in ("none", "prose", "tags", "plan", "tags+plan", "full"):
        assert (
            len(cot.FrameDataset(tmp_path / "rows.jsonl", tokenizer="bytes", cot_mode=mode, min_plan_coverage=0)) == 3
        )


def test_whisper_alignment_is_close_to_ctc_alignment(samples):
    waveform = Waveform(Waveform(samples, 24_000).resample(16_000), 16_000)
    model, whisper = aligner.CTCAligner(PrepareOptions().aligner), recognizer.WhisperASR(TINY)
    window = whisper.encode_short_window(waveform.samples)
    actual = align_by_whisper(whisper, window, waveform.compute_block_levels(), "[S1] THANK YOU FOR WAITING", "en")
    assert actual.words == ("THANK", "YOU", "FOR", "WAITING")
    assert max(actual.mismatches) < 3
    by_ctc = align_transcript(model.log_probs(waveform.samples), ROW["prompt"], model, "en")
    assert np.abs(np.subtract(actual.spans, by_ctc.spans)).mean() < 0.2
    han = align_by_whisper(whisper, window, waveform.compute_block_levels(), "谢谢你的龘", "zh")
    assert len(han.words) == 5
    assert (np.diff(np.ravel(han.spans)) >= 0).all()
    too_long = align_by_whisper(whisper, window, waveform.compute_block_levels(), "word " * 500, "en")
    assert "token limit" in too_long.failure


def test_windowed_ctc_log_probs_are_contiguous(samples, monkeypatch):
    model = aligner.CTCAligner(PrepareOptions().aligner)
    speech = Waveform(samples, 24_000).resample(aligner.SAMPLE_RATE)
    whole = model.log_probs(speech)
    monkeypatch.setattr(aligner, "WINDOW_STEPS", 30)
    monkeypatch.setattr(aligner, "CONTEXT_STEPS", 25)
    joined = model.log_probs(speech)
    assert joined.shape == whole.shape
    first, second = (align_transcript(log_probs, ROW["prompt"], model, "en") for log_probs in (whole, joined))
    assert second.get_rejection_reason(12) is None
    np.testing.assert_allclose(first.spans, second.spans, atol=0.061)


def test_invalid_aligner_directory_is_rejected(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "whisper"}')
    with pytest.raises(OSError, match=r"needs config\.json with vocab\.json"):
        aligner.CTCAligner(str(tmp_path))
    (tmp_path / "vocab.json").write_text("{}")
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ValueError, match="Wav2Vec2ForCTC"):
        aligner.CTCAligner(str(tmp_path))


@pytest.mark.usefixtures("samples")
def test_notebook_player_reverts_delay_pattern():
    require_module("mlx_cot.display.views")
    view = cot.FrameDataset([ROW], tokenizer="bytes", aligned=False).show(0, audio=True)
    encoded_wav = view.html().partition('<audio controls src="data:audio/wav;base64,')[2].partition('"')[0]
    assert base64.b64decode(encoded_wav) == wav_bytes(CODES, MIMI)
