"""The manual's `py` examples, which assume trained runs or pretrained weights. tests/test_docs.py runs the others."""

import re
import shutil
import wave

import numpy as np
import pytest
from rows import write_jsonl
from support import ROOT, require_module

import mlx_cot as cot
from mlx_cot.codecs import PretrainedCodec

EXAMPLES = [
    code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for code in re.findall(r"^```py\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
]
# One substring of each example, which selects it for a test below.
DECODING, EVALUATION, REPORTING = MARKERS = ("row.wav", "import evaluate", "WandbReporter")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_example(marker, **namespace):
    (code,) = [code for code in EXAMPLES if marker in code]
    exec(compile(code, marker, "exec"), namespace)
    return namespace


def test_every_py_example_has_a_test():
    assert [code for code in EXAMPLES if not any(marker in code for marker in MARKERS)] == []


def test_decoding_example_writes_the_rows_audio(monkeypatch):
    def decode_all(codec, all_codes):
        return [np.zeros(1920 * len(codes), np.float32) for codes in all_codes]

    require_module("mlx_audio")
    monkeypatch.setattr(PretrainedCodec, "decode_all", decode_all)
    monkeypatch.setattr(PretrainedCodec, "decode", lambda codec, codes: decode_all(codec, [codes])[0])
    namespace = run_example(DECODING)
    with wave.open("row.wav") as wav:
        assert (wav.getframerate(), wav.getnframes()) == (24_000, 1920 * len(namespace["codes"]))


@pytest.mark.filterwarnings("ignore::UserWarning")  # the model is untrained, so no sentence is aligned
def test_evaluation_example_compares_two_runs(tone_run, tone_rows, fake_asr, tmp_path, monkeypatch):
    require_module("jinja2"), require_module("matplotlib")
    for name in ("plain", "planned"):
        shutil.copytree(tone_run, tmp_path / "runs" / name)
    write_jsonl(tmp_path / "test.jsonl", tone_rows[:2])

    class FakeAligner:
        weights_file, fingerprint = fake_asr.weights_file, "fake"

        def __init__(self, name):
            pass

    generate_each = cot.Generator.each
    monkeypatch.setattr(
        cot.Generator, "each", lambda self, texts, **options: generate_each(self, texts, **options | {"max_frames": 4})
    )
    monkeypatch.setattr("mlx.core.compile", lambda function, **_: function)
    monkeypatch.setattr("mlx_cot.evaluation.adherence.CTCAligner", FakeAligner)
    monkeypatch.setattr("mlx_cot.evaluation.adherence.WordMeasurer._measure_prosody", lambda *_: None)
    report = run_example(EVALUATION, model=cot.load_model(tone_run))["result"].to_json()
    assert [(model["model"], model["reference_wer"]) for model in report["models"]] == [("plain", 0), ("planned", 0)]
    assert {difference["difference"] for difference in report["differences"]} == {0}
    assert (tmp_path / "first.wav").read_bytes().startswith(b"RIFF")
    assert "codec resynthesis WER" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_reporting_example_logs_metrics_and_samples(tone_corpus, offline_wandb, tmp_path):
    data = cot.FrameDataset(tone_corpus, tokenizer="bytes")
    options = {"steps": 1, "validation_fraction": 0.25, "batches": {"batch_size": 2}, "compile": False}
    run_example(REPORTING, trainer=cot.Trainer(data, "run", model="tiny", backbone="transformer", **options))
    offline_wandb.teardown()
    (log,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert all(name in log.read_bytes() for name in (b"voices", b"validation_loss", b"sample_1"))
