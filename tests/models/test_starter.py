"""The bundled model, with the real codec and ASR model: a change that breaks speech fails here."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from support import require_download, require_module

import mlx_cot as cot
from mlx_cot.__main__ import main
from mlx_cot.models import loading
from mlx_cot.nn.ops import list_arrays

ROWS = [json.loads(line) for line in Path(cot.SAMPLE).read_bytes().splitlines()]
MAX_WER = 0.2


@pytest.fixture(scope="module")
def generator():
    require_module("phonemizer")
    return cot.Generator.load("starter")


@pytest.fixture(scope="module")
def codec_weights():
    require_module("mlx_audio")
    require_download("kyutai/mimi", "model.safetensors")


def test_starter_is_small_and_computes_in_float32(generator):
    assert sum(path.stat().st_size for path in loading.STARTER_DIRECTORY.rglob("*") if path.is_file()) <= 15e6
    assert {array.dtype for array in list_arrays(generator.model.parameters())} == {mx.float32}


def test_ten_unseen_sentences_are_intelligible(generator, codec_weights):
    require_download("openai/whisper-base", "*.json", "model.safetensors")
    from mlx_cot.audio.asr import SAMPLE_RATE, WhisperASR
    from mlx_cot.audio.waveform import Waveform
    from mlx_cot.evaluation.wer import count_errors

    texts = [row["prompt"] for row in ROWS if len(row["prompt"]) < 50][:10]
    speeches = generator(texts)
    # Whisper costs the same for any clip of up to 30 s, so five sentences share one.
    clips = [
        np.concatenate([np.pad(speech.samples, 6000) for speech in speeches[start : start + 5]]) for start in (0, 5)
    ]
    waveforms = [Waveform(clip, speeches[0].sample_rate).resample(SAMPLE_RATE) for clip in clips]
    hypotheses = [result.text for result in WhisperASR("openai/whisper-base").transcribe_batch(waveforms, ["en"] * 2)]
    errors = count_errors(" ".join(texts), " ".join(hypotheses))
    assert errors.wrong <= MAX_WER * errors.words, hypotheses


def test_a_change_moves_the_pitch_of_its_word(generator, codec_weights):
    require_module("parselmouth")
    from mlx_cot.audio.prosody import track_pitch

    lower, higher = (
        track_pitch(speech.samples, speech.sample_rate).median()
        for speech in generator([{"text": "Never.", "change": {"never": how}} for how in ("much lower", "much higher")])
    )
    assert higher > 1.1 * lower


def test_lora_run_outlives_the_installed_starter(generator, tmp_path, monkeypatch):
    require_module("mlx_lm")
    installed = shutil.copytree(loading.STARTER_DIRECTORY, tmp_path / "installed")
    monkeypatch.setattr(loading, "STARTER_DIRECTORY", installed)
    run = tmp_path / "run"
    flags = ["train", cot.SAMPLE, "--model", "starter", "--lora-rank", "2", "--batch-size", "2", "--out", str(run)]
    assert main([*map(str, flags), "--steps", "1"]) == 0
    assert main([*map(str, flags), "--steps", "2", "--resume"]) == 0
    shutil.rmtree(installed)
    assert cot.Generator.load(run)("Good morning.").speaker_name == ROWS[0]["speaker"]


def test_tags_stay_well_formed_after_fine_tuning_on_rows_without_prose(generator, tmp_path):
    rows = [row | {"reasoning": None, "emotion_label": None} for row in ROWS if len(row["prompt"]) < 30]
    options = {"model": "starter", "steps": 40, "learning_rate": 1e-3, "batches": {"batch_size": 2}}
    model = cot.Trainer(generator.model.dataset(rows), tmp_path, **options).run()
    for speech in cot.Generator(model)(["Good morning.", "Is it raining?"]):
        assert (speech.reasoning, speech.tags.keys()) == ("", {"emotion_label", "pace", "pitch"})


def test_fine_tuning_length_follows_from_the_rows(generator, tmp_path):
    data = generator.model.dataset(cot.SAMPLE)
    assert cot.Trainer(data, tmp_path, model="starter", batches={"batch_size": 1}).steps == 5 * len(ROWS)


def test_model_directory_named_starter_is_ambiguous(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "starter").mkdir()
    assert cot.load_model("starter", lazy=True).base.directory == loading.STARTER_DIRECTORY
    shutil.copytree(loading.STARTER_DIRECTORY, tmp_path / "starter", dirs_exist_ok=True)
    with pytest.raises(loading.AmbiguousModelError):
        cot.load_model("starter")
    for name in ("./starter", Path("starter")):
        assert cot.load_model(name, lazy=True).base.directory == tmp_path / "starter"
