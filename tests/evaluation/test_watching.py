"""Monitoring a run: samples, the notebook view, and Weights & Biases."""

import json
import shutil
import wave

import pytest
from runs import assert_same_losses, run_train
from support import require_download, require_module

import mlx_cot as cot
from mlx_cot.codecs import PRESETS
from mlx_cot.training.samples import SampleWriter, _is_small_local_codec


def test_samples_are_written_at_each_validation_and_change_nothing(tone_corpus, train_flags, tmp_path):
    flags = (*train_flags[:-1], 4, "--validate-every", 2, "--save-every", 2, "--plan-dropout", 0.5)
    assert run_train(tone_corpus, tmp_path / "with", *flags) == 0
    assert run_train(tone_corpus, tmp_path / "without", *flags, "--samples", 0) == 0
    assert_same_losses(tmp_path / "with", tmp_path / "without")
    shutil.rmtree(tmp_path / "with" / "checkpoint-000004")  # as if it was killed before that save
    assert run_train(tone_corpus, tmp_path / "with", "--resume") == 0
    assert_same_losses(tmp_path / "with", tmp_path / "without")
    assert not (tmp_path / "without" / "samples").exists()

    directory = tmp_path / "with" / "samples"
    suffixes = (".jsonl", "-1.wav", "-2.wav", "-3.wav")
    assert {path.name for path in directory.iterdir()} == {f"step-00000{n}{end}" for n in (2, 4) for end in suffixes}
    row = json.loads((directory / "step-000004.jsonl").read_text().splitlines()[0])
    with wave.open(str(directory / "step-000004-1.wav")) as wav:
        assert wav.getnframes() == 1600 * len(row["speech_tokens"]) <= 1600 * 20

    require_module("jinja2"), require_module("matplotlib")
    (directory / "step-000004-1.wav").unlink()  # it is decoded again from its row
    with (tmp_path / "with" / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 5, "lo')
    view = cot.show_run(tmp_path / "with")
    assert (view.html().count("<audio"), view.html().count("<svg")) == (6, 1)
    assert "step 4, loss" in str(view)


def test_sample_failure_does_not_stop_training(tone_corpus, tmp_path):
    data = cot.FrameDataset(tone_corpus, tokenizer="bytes").select([0])
    trainer = cot.Trainer(data, tmp_path, model="tiny", steps=2, validate_every=1, compile=False)
    (tmp_path / "samples").write_text("in the way")
    with pytest.warns(UserWarning, match="without samples") as caught:
        trainer.run(SampleWriter(trainer, 1))
    assert (trainer.step, len(caught)) == (2, 1)
    assert "Run " in trainer._repr_html_()


def test_samples_do_not_download_a_codec_by_default(tmp_path):
    require_module("mlx_audio")
    assert not _is_small_local_codec(PRESETS["mimi"].with_weights("nobody/never-downloaded"))
    assert not _is_small_local_codec(cot.Codec("described", [16], 10))
    with (tmp_path / "model.safetensors").open("wb") as weights:
        weights.truncate(10**6)
        assert _is_small_local_codec(PRESETS["mimi"].with_weights(tmp_path))
        weights.truncate(2 * 10**9)
        assert not _is_small_local_codec(PRESETS["mimi"].with_weights(tmp_path))


def test_wandb_gets_metrics_and_samples_under_one_id(tone_corpus, train_flags, offline_wandb, tmp_path):
    out, flags = tmp_path / "run", ("--report-to", "wandb", "--project-name", "hums", "--samples", 1)
    assert run_train(tone_corpus, out, *train_flags, *flags) == 0
    assert run_train(tone_corpus, out, "--resume", "--steps", 3) == 0
    offline_wandb.teardown()
    first, second = sorted(out.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name == f"run-{(out / 'wandb-id').read_text()}.wandb"
    for log in first, second:
        assert all(word in log.read_bytes() for word in (b"hums", b"validation_loss", b"sample_1", b"audio-file"))


def test_codec_is_available_once_its_weights_are_downloaded(tmp_path, monkeypatch):
    require_module("mlx_audio")
    require_download("kyutai/mimi", "model.safetensors")
    assert _is_small_local_codec(cot.Codec("mimi"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert not _is_small_local_codec(cot.Codec("mimi"))
    assert not list(tmp_path.iterdir())
