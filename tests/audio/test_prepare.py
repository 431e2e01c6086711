"""The `prepare` command and its outputs, with a fake codec. test_models.py runs the real models."""

import json
import shutil
import signal
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
from support import ROOT

import mlx_cot as cot
from mlx_cot.audio import audio_file
from mlx_cot.audio.listening import encode_wav
from mlx_cot.audio.pipeline import prepare
from mlx_cot.audio.waveform import Waveform
from mlx_cot.audio.workspace import Workspace
from mlx_cot.prepare import main
from mlx_cot.runtime.memory import CACHE_BYTES

OUTPUTS = ["rows.bins.json", "rows.jsonl", "rows.prepare-work"]
pytestmark = pytest.mark.usefixtures("fake_codec")


@pytest.fixture
def source(tmp_path, write_tone):
    for name, hertz in zip("abcd", (150, 200, 205, 260), strict=True):
        write_tone(tmp_path / "ann" / f"{name}.wav", f"Text {name}.", hertz=hertz)
    return tmp_path / "ann"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "corpus" / "rows.jsonl"


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def run_cli(source, out, *flags):
    return main([str(source), "--out", str(out), "--no-plan", *map(str, flags)])


@pytest.mark.parametrize("levels", [1, 3])
def test_rows_open_as_a_dataset(source, out, levels, capsys):
    assert run_cli(source, out, "--levels", levels) == 0
    assert "4 of 4 recordings done" in capsys.readouterr().err
    assert list_file_names(out.parent) == OUTPUTS
    rows = read_rows(out)
    assert rows[0] == {
        **{"id": "a", "prompt": "Text a.", "speaker": "ann", "speaker_id": 0, "pace": "normal", "pitch": "low"},
        **{"codec": "mimi", "codec_weights": "stand-in", "format": 1, "speech_tokens": [0] * 7},
        **({"residual_codes": [[1] * 7, [2] * 7]} if levels == 3 else {}),
    }
    assert [row["pitch"] for row in rows] == ["low", "mid", "mid", "high"]
    data = cot.FrameDataset(out.parent, tokenizer="bytes")
    assert (len(data), data.codec.name, data.levels) == (4, "mimi", levels)


@pytest.mark.parametrize(
    ("name", "rate", "gains"),
    [
        ("a.wav", 8000, (1,)),
        ("a.FLAC", 96_000, (2, 0)),
        ("a.mp3", 44_100, (1, 1)),
        ("a.ogg", 22_050, (0, 2)),
        ("opposed.aiff", 48_000, (1, -1)),
        ("a.caf", 48_000, (0.7, -1)),
    ],
)
def test_all_formats_decode_to_same_waveform(tmp_path, out, write_tone, fake_codec, name, rate, gains):
    write_tone(tmp_path / "in" / name, "Hum.", seconds=1, rate=rate, gains=gains)
    prepare(tmp_path / "in", out, plan=False)
    [samples] = fake_codec
    assert samples.dtype == np.float32
    assert 24_000 <= len(samples) < 24_600  # a lossy format may fill its last block
    assert np.abs(np.fft.rfft(samples[:24_000])).argmax() == 200
    assert samples.std() == pytest.approx(0.146, abs=0.01)


def test_invalid_files_are_reported_and_skipped(source, out, write_tone, capsys):
    write_tone(source / "silent.wav", "x", gains=(0,))
    write_tone(source / "nan.wav", "x", gains=(np.nan,), subtype="FLOAT")
    write_tone(source / "scaled.wav", "x", gains=(32768,), subtype="FLOAT")
    write_tone(source / "empty.wav", "x", seconds=0)
    write_tone(source / "long.wav", "x", seconds=3)
    write_tone(source / "broken\x1b.wav", "x").write_text("not audio")
    write_tone(source / "gone.wav", "x").unlink()
    (source / "gone.wav").symlink_to("nowhere")
    write_tone(source / "alone.wav")
    assert run_cli(source, out, "--max-seconds", 2, "--asr", "none") == 0
    assert [row["id"] for row in read_rows(out)] == list("abcd")
    captured = capsys.readouterr()
    assert "skipped:    8" in captured.out
    for message in [
        "silent.wav: is silent",
        "nan.wav: contains NaN",
        "scaled.wav: has peak amplitude",
        "empty.wav: is shorter",
        "long.wav: duration is 3.0 s",
        "broken\\x1b.wav: cannot be decoded",
        "gone.wav: cannot be read: No such file",
        "alone.wav: has no transcript",
    ]:
        assert message in captured.err


def test_no_usable_recording_fails_without_output(tmp_path, out, write_tone, capsys):
    write_tone(tmp_path / "in" / "a.wav", "x", gains=(0,))
    assert run_cli(tmp_path / "in", out) == 1
    assert "no usable recording" in capsys.readouterr().err
    assert list_file_names(out.parent) == []


KILLED_AT_THE_THIRD_FILE = """
import os, signal, sys, numpy as np
from mlx_cot import prepare
from mlx_cot.audio import clips
from mlx_cot.codecs import PretrainedCodec
lives = [1]
def encode_all(codec, batch, levels):
    lives.pop() if lives else os.kill(os.getpid(), signal.SIGKILL)
    return [np.tile(np.arange(levels), (7, 1))] * len(batch)
PretrainedCodec.encode_all, PretrainedCodec.fingerprint, clips.BATCH_CLIPS = encode_all, "stand-in", 2
prepare.main(sys.argv[1:])
"""


def test_interrupted_run_resumes(source, out, tmp_path, fake_codec):
    line = [sys.executable, "-c", KILLED_AT_THE_THIRD_FILE, source, "--out", out, "--no-plan"]
    assert subprocess.run(line, capture_output=True, check=False).returncode == -signal.SIGKILL
    assert all(name.startswith("rows.prepare-work") for name in list_file_names(out.parent))
    assert prepare(source, out, plan=False).reused == 2
    assert len(fake_codec) == 2
    assert list_file_names(out.parent) == OUTPUTS
    prepare(source, tmp_path / "unbroken.jsonl", plan=False)
    assert out.read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()


def test_cache_is_keyed_by_input_and_options(source, out, write_tone):
    prepare(source, out, plan=False)
    write_tone(source / "a.wav", hertz=300)
    (source / "b.txt").write_text("A much longer text.")
    assert prepare(source, out, plan=False, overwrite=True).reused == 2
    assert (read_rows(out)[0]["pitch"], read_rows(out)[1]["pace"]) == ("high", "fast")
    assert prepare(source, out, plan=False, overwrite=True, levels=2).reused == 0
    assert {len(row["residual_codes"]) for row in read_rows(out)} == {1}


def test_rerun_processes_only_new_recordings(source, out, tmp_path, write_tone, fake_codec, monkeypatch):
    prepare(source, out, plan=False)
    write_tone(source / "ab.wav", "A new one.", hertz=300)
    with pytest.raises(FileExistsError, match="--overwrite, which processes only new"):
        prepare(source, out, plan=False)
    opened, real_open = [], audio_file._open_container
    monkeypatch.setattr(audio_file, "_open_container", lambda path: opened.append(path.name) or real_open(path))
    assert prepare(source, out, plan=False, overwrite=True).reused == 4
    assert (opened, len(fake_codec)) == (["ab.wav"], 5)
    assert prepare(shutil.copytree(source, tmp_path / "moved/ann"), out, plan=False, overwrite=True).reused == 5
    prepare(source, tmp_path / "fresh.jsonl", plan=False)
    assert out.read_bytes() == (tmp_path / "fresh.jsonl").read_bytes()


def test_speakers_are_logged_before_feature_extraction(source, out, write_tone, fake_codec):
    write_tone(source / "bo" / "e.wav", "Text e.")
    captured = []
    prepare(source, out, plan=False, tell=lambda line: captured.append((line, len(fake_codec))))
    assert captured[0] == ("found 5 recordings; speakers: ann (4), bo (1)", 0)


@pytest.mark.parametrize("noise", [0, 0.004])
def test_silence_and_a_click_are_trimmed(tmp_path, out, fake_codec, noise):
    tone = 0.2 * np.sin(np.arange(24_000) * 0.05)
    samples = np.pad(tone, 24_000) + np.random.default_rng(0).normal(0, noise, 72_000)
    samples[2000:2100] = 0.5
    (tmp_path / "a.wav").write_bytes(encode_wav(samples, 24_000))
    (tmp_path / "a.txt").write_text("Hum.")
    assert prepare(tmp_path / "a.wav", out, plan=False).seconds == pytest.approx(1.12)
    np.testing.assert_allclose(fake_codec[0][1440:-1440], tone, atol=0.02)
    assert prepare(tmp_path / "a.wav", out, plan=False, trim=False, overwrite=True).seconds == 3


@pytest.mark.parametrize("padding", [0, 16_000])
def test_low_energy_final_consonant_is_not_trimmed(padding):
    word = np.r_[0.2 * np.sin(np.arange(8000) * 0.05), np.random.default_rng(0).normal(0, 0.004, 3200)]
    assert Waveform(np.pad(word, (0, padding)), 16_000).trim_silence().seconds == pytest.approx(
        0.7 + 0.06 * bool(padding)
    )


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.bins.json"])
def test_replacing_output_requires_overwrite(source, out, fake_codec, name):
    foreign_file = out.with_name(name)
    with pytest.raises(FileExistsError, match="appeared during the run"):
        prepare(
            source, out, plan=False, tell=lambda line: "recordings done" in line and foreign_file.write_text("theirs")
        )
    with pytest.raises(FileExistsError, match="exists"):
        prepare(source, out, plan=False)
    assert foreign_file.read_text() == "theirs"
    assert list_file_names(out.parent) == [name, "rows.prepare-work"]
    assert prepare(source, out, plan=False, overwrite=True).rows == len(fake_codec) == 4


def test_two_runs_cannot_share_an_output(source, out):
    with Workspace(out, overwrite=False).open_cache(), pytest.raises(OSError, match="another run"):
        prepare(source, out, plan=False)


def test_corrupt_cache_is_reported(source, out):
    out.parent.mkdir()
    out.with_suffix(".prepare-work").write_text("not a database " * 20)
    with pytest.raises(OSError, match="delete it"):
        prepare(source, out, plan=False)


def test_saved_bins_keep_ids_and_edges(source, out, tmp_path, write_tone):
    prepare(source, out, plan=False)
    for speaker in ("abe", "ann"):
        write_tone(tmp_path / "more" / speaker / "x.wav", "Text x.", hertz=300)
    assert run_cli(tmp_path / "more", tmp_path / "more.jsonl", "--bins", out.with_suffix(".bins.json")) == 0
    recordings = [(row["speaker"], row["speaker_id"], row["pitch"]) for row in read_rows(tmp_path / "more.jsonl")]
    assert recordings == [("abe", 1, "mid"), ("ann", 0, "high")]
    before, after = (json.loads(p.with_suffix(".bins.json").read_bytes()) for p in (out, tmp_path / "more.jsonl"))
    assert after["speakers"]["ann"] == before["speakers"]["ann"]


@pytest.mark.parametrize("codec", ["mimi", "fish"])
def test_released_bins_file_is_codec_independent(tmp_path, out, write_tone, codec):
    released = ROOT / "tests/data/release_0_1/prepared/rows.bins.json"
    for speaker in ("abe", "ann", "bo"):
        write_tone(tmp_path / "in" / speaker / "x.wav", "Text x.", hertz=200)
    assert run_cli(tmp_path / "in", out, "--bins", released, "--codec", codec) == 0
    recordings = [(row["speaker"], row["speaker_id"], row["pitch"], row["pace"]) for row in read_rows(out)]
    assert recordings == [("abe", 2, "mid", "normal"), ("ann", 0, "mid", "slow"), ("bo", 1, "high", "slow")]
    before, after = (json.loads(path.read_bytes()) for path in (released, out.with_suffix(".bins.json")))
    del after["speakers"]["abe"]
    assert after == before | {"codec": codec}
    assert cot.FrameDataset(out, tokenizer="bytes").levels == {"mimi": 8, "fish": 10}[codec]


def test_the_cache_is_bounded_and_memory_reported(source, out, capsys):
    limits = []

    def record_limit(line):
        limits.append(mx.set_cache_limit(CACHE_BYTES))

    before = mx.set_cache_limit(2**36)
    prepare(source, out, plan=False, tell=record_limit)
    assert (set(limits), mx.set_cache_limit(before)) == ({CACHE_BYTES}, 2**36)
    assert run_cli(source, out, "--overwrite") == 0
    assert "GB peak" in capsys.readouterr().out


def test_dialogue_reference_audio_is_another_recording(tmp_path, out, write_tone):
    for name, seconds in {"a": 0.8, "copy": 0.8, "long": 4, "solo": 1.6}.items():
        write_tone(tmp_path / f"{name}.wav", seconds=seconds)
    lines = [
        {"audio": "a.wav", "speaker": "ann"},
        {"audio": "long.wav", "speaker": "bo", "start": 0, "end": 2},
        {"audio": "copy.wav", "speaker": "ann"},
        {"audio": "long.wav", "speaker": "bo", "start": 1, "end": 3.4},
        {"audio": "long.wav", "speaker": "bo", "start": 2.8, "end": 4},
        {"audio": "solo.wav"},
        {"audio": "a.wav"},
    ]
    (tmp_path / "m.jsonl").write_text("\n".join(json.dumps(line | {"text": "Hi."}) for line in lines))
    assert run_cli(tmp_path / "m.jsonl", out, "--layout", "dialogue") == 0
    rows = read_rows(out)
    assert rows[0]["conversations"] == [{"role": "assistant", "text": "Hi.", "audio_codes": [list(range(16))] * 10}]
    frames = [(len(row["conversations"][0]["audio_codes"]), len(row.get("ref_audio_codes", []))) for row in rows]
    assert frames == [(10, 0), (25, 15), (10, 0), (30, 0), (15, 25), (20, 0), (10, 0)]
    data = cot.DialogueDataset(out, tokenizer="bytes")
    assert (len(data), rows[0]["codec"]) == (7, "moss")


def test_manifest_tags_take_precedence_and_manifest_is_not_overwritten(source, out):
    manifest = source / "manifest.jsonl"
    manifest.write_text(json.dumps({"audio": "a.wav", "text": "Hi.", "pace": "fast", "reasoning": "Rushed."}))
    prepare(manifest, out, plan=False)
    [row] = read_rows(out)
    assert (row["pace"], row["pitch"], row["reasoning"], row.get("speaker_id")) == ("fast", "mid", "Rushed.", None)
    with pytest.raises(ValueError, match="is the source"):
        prepare(manifest, manifest, plan=False, overwrite=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--levels", "33"], "levels must be"),
        (["--codec", "fish", "--levels", "11"], "from 1 to 10"),
        (["--codec", "dac"], "unknown codec"),
        (["--language", "xx"], "language 'xx'"),
        (["--columns", "text,speaker"], "columns must be like"),
        (["--reasoning", "--layout", "dialogue"], "--reasoning"),
        (["--bins", "absent.json"], "absent.json"),
        (["--out", "rows.csv"], "must end in .jsonl"),
        (["--aligner", "./absent"], "cannot get the aligner"),
    ],
)
def test_invalid_options_print_one_error(source, out, capsys, flags, message):
    out_flags = [] if "--out" in flags else ["--out", str(out)]
    assert main([str(source), *out_flags, *flags]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not out.parent.exists()
