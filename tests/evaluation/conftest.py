"""Fake codec, ASR model and generator, so that the expected metrics are known and the tests are fast."""

import re

import numpy as np
import pytest
from rows import write_jsonl
from runs import run_train
from support import require_download, require_module

from mlx_cot.audio.asr import ASRResult
from mlx_cot.codecs import SoundCodec, register_codec
from mlx_cot.evaluation.options import EvaluateOptions

SAMPLES_PER_FRAME, FREQUENCIES = 1600, 100 + 20 * np.arange(16)
WORDS = "ant bee cat dog eel fox gnu hen imp jay kid lark mole newt owl pig".split()  # noqa: SIM905


class FakeCodec(SoundCodec):
    """Decodes each frame to 0.1 s of a sine tone. Level 0 sets its frequency, and the last level its amplitude."""

    sample_rate = 16_000

    def decode(self, codes):
        phase = 2 * np.pi * np.cumsum(FREQUENCIES[codes[:, 0] % 16].repeat(SAMPLES_PER_FRAME)) / self.sample_rate
        return (0.05 * 1.2 ** (codes[:, -1] % 16).repeat(SAMPLES_PER_FRAME) * np.sin(phase)).astype(np.float32)


register_codec(FakeCodec("hum", (1024, 1024), 10))


def make_tone_row(words, **extra_fields):
    """Return a row in which each word is two frames at that word's frequency."""
    codes = [WORDS.index(word) for word in words]
    plan = [{"pitch_bin": code, "dur_bin": 1, "energy_bin": code // 2, "dur_frames": 2} for code in codes]
    frames = np.repeat(codes, 2).tolist()
    row = {"prompt": " ".join(words), "plan": plan, "speech_tokens": frames, "residual_codes": [frames]}
    return row | {"codec": "hum"} | extra_fields


@pytest.fixture(scope="session")
def tone_rows():
    for module in ("mlx_lm", "jiwer", "num2words"):
        require_module(module)
    rng = np.random.default_rng(0)
    return [make_tone_row(rng.choice(WORDS, 5, replace=False).tolist(), speaker="ab"[index % 2]) for index in range(24)]


@pytest.fixture(scope="session")
def tone_corpus(tone_rows, tmp_path_factory):
    path = tmp_path_factory.mktemp("hum") / "rows.jsonl"
    write_jsonl(path, tone_rows)
    return path


@pytest.fixture(scope="session")
def train_flags():
    shape = ("--model", "tiny", "--backbone", "transformer", "--tokenizer", "bytes", "--batch-size", 2, "--no-compile")
    return (*shape, "--validation-fraction", 0.25, "--steps", 2)


@pytest.fixture(scope="session")
def tone_run(tone_corpus, train_flags, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "run"
    assert run_train(tone_corpus, run, *train_flags, "--samples", 0) == 0
    return run


@pytest.fixture
def fake_asr(monkeypatch, tmp_path):
    """Replace Whisper and use an empty cache. The returned class counts the waveforms that it transcribes."""
    require_download(EvaluateOptions.asr, "normalizer.json")
    weights = tmp_path / "asr"
    weights.write_text("asr")

    class FakeASR:
        weights_file, call_count = weights, 0

        def __init__(self, name):
            pass

        def check_language(self, language):
            pass

        def transcribe_batch(self, waveforms, languages):
            FakeASR.call_count += len(waveforms)
            peaks = [
                np.abs(np.fft.rfft(waveform.reshape(-1, SAMPLES_PER_FRAME)[::2])).argmax(axis=1)
                for waveform in waveforms
            ]
            return [
                ASRResult("en", 1.0, ", ".join(WORDS[peak // 2 - 5] for peak in frame_peaks).title())
                for frame_peaks in peaks
            ]

    monkeypatch.setattr("mlx_cot.evaluation.asr.WhisperASR", FakeASR)
    monkeypatch.setenv("MLX_COT_CACHE", str(tmp_path / "cache"))
    return FakeASR


@pytest.fixture
def fake_generator(monkeypatch):
    """Return a function that installs `get_words(request, model)` as the generator, and returns the request log."""
    from mlx_cot.corpus.rows import read_plan_words
    from mlx_cot.generation.generator import Generator
    from mlx_cot.generation.speech import Speech

    def install(get_words, stopped=lambda request: True):
        requests = []

        def each(self, texts, **sampling):
            levels = len(self.model.code_counts)
            for request in texts:
                requests.append(request)
                row = make_tone_row(get_words(request, self.model))
                generated_plan = [
                    word for word, _ in read_plan_words(make_tone_row(re.findall("[a-z]+", request["text"])))
                ]
                yield Speech(
                    prompt=request["text"],
                    codes=np.array([row["speech_tokens"], *row["residual_codes"]], int).T[:, :levels],
                    plan=request.get("plan", generated_plan),
                    durations=[2] * len(generated_plan),
                    speaker=request.get("speaker"),
                    stopped=stopped(request),
                )

        monkeypatch.setattr(Generator, "each", each)
        return requests

    install.words = WORDS
    return install


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    """Return the wandb module, configured to use no network and to write only under `tmp_path`."""
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}
    settings |= dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path))
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb = require_module("wandb")
    yield wandb
    wandb.teardown()
