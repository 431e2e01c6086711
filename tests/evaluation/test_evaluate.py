"""The `evaluate` command and function, from a run to its metrics."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from rows import write_jsonl
from runs import run_train
from support import require_download, require_module

import mlx_cot as cot
from mlx_cot.audio import asr
from mlx_cot.audio.forced_alignment import Alignment
from mlx_cot.audio.listening import decode_codes
from mlx_cot.audio.waveform import Waveform
from mlx_cot.cli import cache as cache_command
from mlx_cot.cli import evaluate as command
from mlx_cot.corpus.rows import dialogue_row
from mlx_cot.evaluation import evaluate
from mlx_cot.models.base import ReasoningBlock
from mlx_cot.models.config import ModelConfig
from mlx_cot.training import validate


def get_prompt_words(request, model):
    return request["text"].split()


def run_json_report(capsys, *arguments):
    assert command.main([*map(str, arguments), "--json", "--no-adherence"]) == 0
    return json.loads(capsys.readouterr().out)


def run_expecting_error(capsys, *arguments):
    assert command.main([*map(str, arguments), "--no-adherence"]) == 1
    return capsys.readouterr().err


def test_known_errors_give_expected_metrics_on_held_out_rows(
    tone_run, tone_corpus, fake_asr, fake_generator, capsys, monkeypatch
):
    model = cot.load_model(tone_run)
    _, held_out = model.dataset(tone_corpus).split(0.25)
    texts = [held_out.decode(row).prompt for row in held_out]
    requests = fake_generator(
        lambda request, _: request["text"].split()[:-1], lambda request: request["text"] != texts[0]
    )
    monkeypatch.chdir(tone_run)
    report = run_json_report(capsys, ".")
    assert [row["text"] for row in report["models"][0]["rows"]] == texts
    assert [request["speaker"] for request in requests] == held_out.columns["speaker_id"].tolist()
    assert (report["wer"], report["reference_wer"], report["length_ratio"]) == (0.2, 0, 0.8)
    assert report["ended"] == pytest.approx(1 - 1 / len(texts))
    assert report["loss"] == pytest.approx(validate(model, held_out)["loss"])


def test_models_are_compared_on_the_same_rows(tone_run, tone_rows, fake_asr, fake_generator):
    good, silent = (cot.load_model(tone_run, checkpoint=step) for step in (1, 2))
    fake_generator(lambda request, model: get_prompt_words(request, model) if model is good else [])
    result = evaluate({"good": good, "mute": silent}, iter(tone_rows), adherence=False, limit=10)
    report = result.to_json()
    assert [model["wer"] for model in report["models"]] == [0, 1]
    assert (report["sentences"], report["available"]) == (10, 24)
    wer, *_ = report["differences"]
    expected = {"model": "mute", "minus": "good", "score": "wer", "difference": 1, "interval": [1, 1]}
    assert wer == expected | {"covers_seeds": False}
    assert "another seed may change this" in str(result)
    assert re.search(r"mute +WER +\+100.0% +yes", str(result))


def test_runs_of_other_levels_and_tokens_share_their_held_out_rows(
    tone_run, tone_corpus, train_flags, fake_asr, fake_generator, tmp_path, capsys
):
    fake_generator(get_prompt_words)
    assert (
        run_train(tone_corpus, tmp_path / "run", *train_flags, "--samples", 0, "--cot-mode", "none", "--levels", 1) == 0
    )
    first, second = run_json_report(capsys, tone_run / "best", tmp_path / "run")["models"]
    assert len(first["rows"]) > 2
    assert first["rows"] == second["rows"]


def test_text_file_has_no_reference_wer_or_loss(tone_run, fake_asr, fake_generator, tmp_path, capsys):
    fake_generator(get_prompt_words)
    (tmp_path / "texts").write_bytes(b"\xef\xbb\xbfant bee\r\n\r\n...\r\n")
    (tmp_path / "more.txt").write_text("cat dog owl")
    report = run_json_report(capsys, tone_run, tmp_path / "texts", tmp_path / "more.txt")
    assert (report["wer"], report["words"], report["reference_wer"], report["loss"]) == (0, 5, None, None)
    assert report["wordless"] == ["'...'"]
    (tmp_path / "metadata.csv").write_text("1|ant bee")
    assert "is a table" in run_expecting_error(capsys, tone_run, tmp_path / "metadata.csv")


def test_text_without_spaces_is_scored_per_character(tone_run, fake_asr, fake_generator):
    fake_generator(lambda request, model: ["ant"])
    result = evaluate(tone_run, texts=["ant 很好"], language="zh", adherence=False)
    assert result.to_json()["wer"] == 2 / 3
    assert "each character is a word" in " ".join(str(result).split())


def test_cached_results_survive_interrupt_and_are_invalidated_by_changes(
    tone_run, tone_rows, fake_asr, fake_generator, tmp_path
):
    def interrupt_second_batch(request, model):
        if len(requests) == 3:
            raise KeyboardInterrupt
        return get_prompt_words(request, model)

    def run(model=tone_run, **sampling):
        requests.clear()
        result = evaluate(model, tone_rows[:5], adherence=False, sampling={"batch_size": 2} | sampling)
        assert result.to_json()["wer"] == 0
        return len(requests)

    requests = fake_generator(interrupt_second_batch)
    with pytest.raises(KeyboardInterrupt):
        run()
    requests = fake_generator(get_prompt_words)
    assert (run(), run(), fake_asr.call_count) == (3, 0, 5)
    for path in (tmp_path / "cache").rglob("*.result"):
        path.write_bytes(path.read_bytes()[:-1])
    assert (run(), run(seed=1)) == (5, 5)
    changed = cot.load_model(tone_run)
    assert run(changed) == 0
    changed.apply(lambda weight: weight * 2)
    assert run(changed) == 5
    assert cache_command.main(["clear", str(tone_run)]) == 0
    assert run() == 5


@pytest.mark.parametrize("obeys", [True, False])
def test_steered_adherence_requires_plan_conditioning(
    tone_run, tone_rows, fake_asr, fake_generator, monkeypatch, obeys
):
    require_module("parselmouth")

    class Aligner:
        weights_file, fingerprint = fake_asr.weights_file, "even"

        def __init__(self, name):
            self.log_probs = len

    def align(sample_count, text, aligner, language):
        spans = [(0.2 * index + 0.02, 0.2 * index + 0.18) for index in range(5)]
        return Alignment(tuple(text.split()), tuple(spans), (0,) * 5, confidence=float(text != tone_rows[0]["prompt"]))

    def get_words(request, model):
        if obeys and "plan" in request:
            return [fake_generator.words[word.pitch_bin] for word in request["plan"]]
        return get_prompt_words(request, model)

    monkeypatch.setattr("mlx_cot.evaluation.adherence.CTCAligner", Aligner)
    monkeypatch.setattr("mlx_cot.evaluation.adherence.align_transcript", align)
    fake_generator(get_words)
    whole_report = evaluate(tone_run, tone_rows).to_json()
    assert whole_report["prosody_correlation"]["pitch"] > 0.9
    report = whole_report["adherence"]
    assert [condition["sentences"] for condition in report.values()] == [23] * 4
    for feature in ("pitch", "energy"):
        assert min(report["own"][feature], report["reference"][feature]) > 0.9
        assert abs(report["control"][feature]) < 0.3
        assert report["steered"][feature] > 0.9 if obeys else report["steered"] == report["control"]
    with pytest.warns(UserWarning, match="forced alignment failed"):
        assert evaluate(tone_run, tone_rows[:1]).to_json()["adherence"]["own"]["pitch"] is None


def test_rows_without_words_are_named_and_unreadable_texts_count_as_errors(tone_run, tone_rows, fake_asr, tmp_path):
    write_jsonl(
        tmp_path / "a.jsonl", [tone_rows[0] | {"prompt": prompt, "plan": None} for prompt in ("…", "ant ☃ bee")]
    )
    with pytest.warns(cot.DataWarning) as warnings:
        result = evaluate(tone_run, tmp_path / "a.jsonl", adherence=False, language="en")
    assert any("cannot read 1 texts" in str(warning.message) for warning in warnings)
    report = result.to_json()
    assert (report["wordless"], report["wer"], report["words"]) == ([f"{tmp_path / 'a.jsonl'}, line 1: '...'"], 1, 2)
    assert "1 more without a word" in " ".join(str(result).split())


def test_reference_is_the_text_as_written(tone_run, tone_rows, fake_asr):
    rows = [tone_rows[0] | {"prompt": "ant 9", "plan": None}]
    data = cot.load_model(tone_run).dataset(rows, text_language="en")
    (row,) = evaluate(tone_run, data, adherence=False, sampling={"max_frames": 2}).to_json()["models"][0]["rows"]
    assert (row["text"], row["words"], row["spoken"]) == ("ant 9", 2, "ant nine")


@pytest.mark.parametrize("limit", [0, 1])
def test_similarity_compares_with_other_recordings_of_the_speaker(
    tone_run, tone_rows, fake_asr, fake_generator, monkeypatch, limit
):
    """A waveform's embedding is one-hot in its first word, and each speaker always starts with the same word."""

    def embed_waveform(waveform):
        return np.eye(801)[np.abs(np.fft.rfft(waveform.samples[:1600])).argmax()]

    model = SimpleNamespace(
        name="fake", weights_file=fake_asr.weights_file, fingerprint="", embed_waveform=embed_waveform
    )
    monkeypatch.setattr("mlx_cot.evaluation.evaluator.load_speaker_model", lambda name: model)
    rows = [
        row | {"speech_tokens": [code] * 2 + row["speech_tokens"][2:]}
        for row, code in zip(tone_rows[:4], [0, 1, 0, 1], strict=True)
    ]
    requests = fake_generator(lambda request, model: ["ant"])
    report = evaluate(tone_run, rows, adherence=False, limit=limit).to_json()
    expected = np.mean([request["speaker"] == 0 for request in requests])
    assert (report["speaker_similarity"], report["reference_speaker_similarity"]) == (expected, 1)
    assert evaluate(tone_run, rows[:1], adherence=False).to_json()["reference_speaker_similarity"] is None


def test_seeds_are_grouped_and_only_comparable_losses_are_shown(
    tone_corpus, train_flags, fake_asr, fake_generator, tmp_path, monkeypatch, capsys
):
    require_module("jinja2"), require_module("matplotlib")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    runs = [f"a-long-directory-of-runs/{mode}-{seed}" for mode in ("none", "plan") for seed in (0, 1)]
    for run in runs:
        flags = ("--cot-mode", run[-6:-2], "--seed", run[-1], "--samples", 0)
        assert run_train(tone_corpus, run, *train_flags, *flags) == 0
    fake_generator(lambda request, model: request["text"].split()[: 5 if model.spec.plan else 3])
    arguments = [str(tone_corpus), "--no-adherence", "--html", "report.html"]

    assert command.main([*runs[:2], *arguments]) == 0
    text = capsys.readouterr().out
    assert re.search(r"\n ?loss +[\d.]+ ± ", text)
    assert "Differences" not in text
    assert "<svg" in Path("report.html").read_text()

    report = run_json_report(capsys, *runs, tone_corpus, "--audio-directory", "audio")
    names = ["a-long-directory-of-runs/none-*", "a-long-directory-of-runs/plan-*"]
    assert [(group["name"], group["seeds"]) for group in report["groups"]] == [(name, [0, 1]) for name in names]
    assert [group["audio_hours"] for group in report["groups"]] == pytest.approx([2 * 2 * 1 / 3600] * 2)
    wer = report["differences"][0]
    assert (wer["model"], wer["covers_seeds"], wer["interval"]) == (names[1], True, pytest.approx([-0.4, -0.4]))
    manifest = [json.loads(line) for line in Path("audio/manifest.jsonl").read_text().splitlines()]
    assert sorted(entry["audio"] for entry in manifest) == sorted(
        str(p.relative_to("audio")) for p in Path("audio").glob("*/*")
    )
    assert len(manifest) == 5 * 24
    assert "is not empty" in run_expecting_error(capsys, runs[0], "--audio-directory", "audio")

    assert command.main([*runs, runs[0], runs[0], runs[0], *arguments]) == 0
    text = capsys.readouterr().out
    assert "WER is lower, -40.0%" in " ".join(text.split("\n\n")[0].split())
    assert max(map(len, text.splitlines())) <= 80
    assert text.count("40.0% ± 0.0%") == 1
    assert re.search(r"cot_mode +none +plan", text)
    assert " loss " not in text
    assert "<svg" not in Path("report.html").read_text()


def test_html_report_is_self_contained_and_escaped(tone_run, fake_asr, tmp_path, capsys):
    require_module("jinja2"), require_module("matplotlib")
    run, page = shutil.copytree(tone_run, tmp_path / "<i>[bold]"), tmp_path / "page.html"
    (tmp_path / "texts.txt").write_text("<script>a</script>\n")
    arguments = [str(run), str(tmp_path / "texts.txt"), "--html", str(page), "--max-frames", "4", "--no-adherence"]
    assert command.main(arguments) == 0
    assert "WER" in capsys.readouterr().out
    html = page.read_text()
    assert all(part in html for part in ("&lt;script&gt;a", "&lt;i&gt;[bold]", "<svg", "data:audio/wav;base64,UklG"))
    assert not re.search("<script|<i>|https?:", html)

    page.write_text("mine")
    assert "not an mlx_cot report" in run_expecting_error(capsys, *arguments[:4])
    assert page.read_text() == "mine"


def test_held_out_rows_are_found_in_a_changed_corpus_or_explained(
    tone_rows, train_flags, fake_asr, fake_generator, tmp_path, capsys
):
    fake_generator(get_prompt_words)
    corpus, run = tmp_path / "rows.jsonl", tmp_path / "run"
    write_jsonl(corpus, tone_rows)
    run_train(corpus, run, *train_flags, "--samples", 0)
    held_out = {row["text"] for row in run_json_report(capsys, run)["models"][0]["rows"]}
    with pytest.warns(cot.DataWarning, match="trained on"):
        evaluate(run, corpus, adherence=False)

    write_jsonl(corpus, [row for row in tone_rows[::-1] if row["prompt"] != min(held_out)])
    with pytest.warns(cot.DataWarning, match=f"1 of the {len(held_out)} held-out rows"):
        rows = evaluate(run, adherence=False).to_json()["models"][0]["rows"]
    assert {row["text"] for row in rows} == held_out - {min(held_out)}
    write_jsonl(corpus, [row for row in tone_rows if row["prompt"] not in held_out])
    assert "no longer in" in run_expecting_error(capsys, run)
    corpus.unlink()
    assert "no longer exists" in run_expecting_error(capsys, run)
    assert "no such file" in run_expecting_error(capsys, run, corpus)
    assert "is not a model" in run_expecting_error(capsys, corpus)

    state_file = run / "checkpoint-000002" / "state.json"
    state = json.loads(state_file.read_bytes())
    del state["held_out"]
    state_file.write_text(json.dumps(state))
    assert "has no record of held-out rows" in run_expecting_error(capsys, run)


@pytest.mark.parametrize("layout", ["flat", "delay", "dialogue"])
def test_flat_delay_and_dialogue_layouts_are_evaluated(tone_rows, fake_asr, tmp_path, layout):
    rows, flags = tone_rows[:2], ()
    if layout == "dialogue":
        codes = [np.transpose([row["speech_tokens"]] * 2) for row in rows]
        turns = [
            [("user", "Hm", item[:2]), ("assistant", row["prompt"], item)]
            for row, item in zip(rows, codes, strict=True)
        ]
        rows = [dialogue_row(item, voice=codes[0], codec="hum") for item in turns]
        flags = ("--channels", 2, "--tts-system-prompt", "")
    write_jsonl(tmp_path / "rows.jsonl", rows)
    shape = ("--model", "tiny", "--tokenizer", "bytes", "--no-compile", "--steps", 1, "--layout", layout)
    assert run_train(tmp_path / "rows.jsonl", tmp_path / "run", *shape, *flags) == 0
    report = evaluate(tmp_path / "run", rows, sampling={"max_frames": 4}, adherence=False).to_json()
    assert (report["reference_wer"], report["sentences"]) == (0, 2)
    assert report["wer"] > 0.5


def test_whisper_transcribes_a_batch():
    require_module("mlx_audio"), require_module("soxr")
    require_download("kyutai/mimi", "model.safetensors")
    whisper = asr.WhisperASR(str(require_download("openai/whisper-tiny", *asr.FILES)))
    rows = {row["prompt"]: row for row in map(json.loads, Path(cot.SAMPLE).read_bytes().splitlines())}
    texts = ["Good morning.", "Thank you for waiting."]
    codes = [np.transpose([rows[text]["speech_tokens"], *rows[text]["residual_codes"]]) for text in texts]
    waveforms = [Waveform(decode_codes(item, "mimi"), 24_000).resample(asr.SAMPLE_RATE) for item in codes]
    results = whisper.transcribe_batch(waveforms, ["en", None])
    assert [(item.language, item.text.strip(".!")) for item in results] == [("en", text[:-1]) for text in texts]
    with pytest.raises(ValueError, match=r"language.*'english'"):
        whisper.check_language("english")


def test_a_model_of_ones_own_is_generated_from_and_evaluated(tone_rows, fake_asr):
    class Oracle(cot.SpeechModel):
        """Says each word of the prompt at its own frequency. It is neither registered nor saved."""

        def create_decoding_strategy(self, compile):
            return self

        def start_decoding(self, requests, config, seeds):
            rows = {row["prompt"]: row for row in tone_rows}
            codes = [np.repeat([rows[request.text]["speech_tokens"]], 2, axis=0).T for request in requests]
            fields = {"is_finished": True, "stopped": True, "problem": None, "reasoning_block": ReasoningBlock()}
            return SimpleNamespace(sequences=[SimpleNamespace(final_frames=frames, **fields) for frames in codes])

    data = cot.FrameDataset(tone_rows[:4], tokenizer="bytes", cot_mode="none")
    model = Oracle(ModelConfig(codebook_sizes=list(data.codebook_sizes)), data.spec)
    assert cot.Generator(model)(tone_rows[0]["prompt"]).codes[:, 0].tolist() == tone_rows[0]["speech_tokens"]
    (result,) = cot.evaluation.evaluate(model, data).to_json()["models"]
    assert (result["wer"], result["loss"]) == (0, None)
