import dataclasses
import gzip
import io
import json
import re
import runpy
import wave

import mlx.core as mx
import numpy as np
import pytest
from support import ROOT, require_module, require_shared

import mlx_cot as cot
from mlx_cot.cli import generate as command
from mlx_cot.codecs import PRESETS, SoundCodec
from mlx_cot.generation import decode
from mlx_cot.generation.stopping import StoppingCriteria
from mlx_cot.models.utterance import FrameSequenceState
from mlx_cot.plan import BIN_FRAMES, PlanWord, get_duration_bin

WORD = {"pitch_bin": 3, "dur_bin": 4, "energy_bin": 1}


@pytest.fixture(scope="module")
def get_trained_run(dataset, tmp_path_factory):
    """Return a function that trains a run once per set of options, and returns its dataset and directory."""
    runs = {}

    def train_run(layout, steps=120, plan_dropout=0.3, backbone="transformer", **options):
        key = layout, steps, plan_dropout, backbone, *options.items()
        if key not in runs:
            data, directory = runs[key] = dataset(layout, **options), tmp_path_factory.mktemp("run")
            keywords = {"model": "tiny", "backbone": backbone, "compile": False, "plan_dropout": plan_dropout}
            cot.Trainer(data, directory, steps=steps, batches={"batch_size": 7}, **keywords).run()
        return runs[key]

    return train_run


def load_generator(run, **keywords):
    return cot.Generator.load(run, **{"compile": False} | keywords)


def run_generate(run, *flags):
    return command.main([str(run), "--no-compile", *map(str, flags)])


def test_overfitted_model_reproduces_real_rows(tmp_path):
    require_module("mlx_lm")
    script = runpy.run_path(str(ROOT / "scripts/overfit.py"))
    rows = script["select_short_rows"](require_shared("data/allison.jsonl"))
    result = script["run_overfit"](
        rows, tmp_path, "delay", "mamba2", "bytes", steps=110, cot_mode="plan", compile=False
    )
    assert result["passed"], result


@pytest.mark.parametrize("layout", ["aligned", "delay", "flat"])
def test_memorized_rows_are_generated_as_loadable_rows(get_trained_run, dataset, tiny_rows, layout):
    data, run = get_trained_run(layout)
    indices = [index for index, row in enumerate(tiny_rows) if row["plan"]]  # a model with plans always generates one
    texts = [{"text": tiny_rows[index]["prompt"], "speaker": tiny_rows[index]["speaker_id"] or -1} for index in indices]
    generated_rows = [speech.row() for speech in load_generator(run)(texts, temperature=0, repetition_penalty=1)]
    reopened = dataset(layout, json.loads(json.dumps(generated_rows)))
    for position, index in enumerate(indices):
        for key in data[index].keys() & {"input_ids", "codes", "residual_codes", "speaker_ids"}:
            np.testing.assert_array_equal(reopened[position][key], data[index][key])


@pytest.mark.filterwarnings("ignore:the model")
@pytest.mark.parametrize(("layout", "backbone"), [("aligned", "mamba2"), ("delay", "transformer"), ("flat", "mamba2")])
@pytest.mark.parametrize("temperature", [0, 1])
def test_output_is_independent_of_batching_and_streaming(get_trained_run, layout, backbone, temperature):
    generator = load_generator(get_trained_run(layout, steps=30, backbone=backbone)[1])
    texts, keywords = ["a", "bb bb", "ccc", "d d d", "g g"], {"temperature": temperature, "attempts": 1}
    alone = [generator(text, **keywords).row() for text in texts]
    assert [speech.row() for speech in generator(texts, **keywords)] == alone
    assert [speech.row() for speech in generator(texts[::-1], batch_size=2, **keywords)] == alone[::-1]
    chunks = list(generator.stream(texts[3], **keywords))
    assert np.concatenate([chunk.codes for chunk in chunks])[:, 0].tolist() == alone[3]["speech_tokens"]
    assert all(len(chunk.codes) for chunk in chunks)


@pytest.mark.filterwarnings("ignore:the model")
def test_compiled_steps_match_uncompiled_and_trace_once(get_trained_run, monkeypatch):
    run, calls, run_model = get_trained_run("aligned")[1], [], decode._run_model
    plain, compiled = load_generator(run), load_generator(run, compile=True)
    expected = [plain(text).row() for text in ("bb bb", "g g")]
    assert compiled("bb bb").row() == expected[0]
    monkeypatch.setattr(decode, "_run_model", lambda *arguments: calls.append(1) or run_model(*arguments))
    assert compiled("g g").row() == expected[1]
    assert len(calls) == 1  # the prompt


@pytest.mark.filterwarnings("ignore:the model had not stopped")
@pytest.mark.parametrize("layout", ["aligned", "delay"])
@pytest.mark.parametrize("options", [{}, {"plan_lookahead": 0}, {"plan_schedule_mode": "pack"}], ids=str)
def test_decode_inputs_match_training_batches(get_trained_run, dataset, monkeypatch, layout, options):
    generator = load_generator(
        get_trained_run(layout, steps=1, cot_mode="plan", audio_continue_weight=0, max_seq_len=60, **options)[1]
    )
    inputs, run_model = [], decode._run_model
    monkeypatch.setattr(decode, "_run_model", lambda *arguments: inputs.append(arguments[2]) or run_model(*arguments))
    speech = generator("a b", plan=[PlanWord(None, 2, 1), PlanWord(4, 3, 0)])
    assert speech.stopped
    assert len(speech.codes) == round(7 / generator.model.statistics.word_share)

    expected = dataset(layout, [speech.row()], cot_mode="plan", **options)[0]
    actual = {
        key: np.concatenate([batch[key][0] for batch in inputs]) for key in ("input_ids", "codes", "plan_schedule")
    }
    if generator.model.spec.plan.lookahead:  # the last frame is fed before the stop is predicted
        actual["plan_schedule"][inputs[0]["input_ids"].shape[1] + len(speech.codes)] = -1
    for key, array in actual.items():
        np.testing.assert_array_equal(array, expected[key][: len(array)])
        assert len(array) >= len(expected[key]) - 3
    np.testing.assert_array_equal(inputs[0]["plan_bins"][0, :2], expected["plan_bins"])


@pytest.mark.parametrize("layout", ["aligned", "delay"])
def test_predicted_alignment_gives_training_hidden_states(get_trained_run, monkeypatch, layout):
    data, run = get_trained_run(layout)
    generator, inputs, run_model = load_generator(run), [], decode._run_model

    def record_states(model, cache, batch, mask):
        hidden, cache = run_model(model, cache, batch, mask)
        inputs.append((batch.get("plan_schedule", mx.full(mask.shape, -1))[0], hidden[0]))
        return hidden, cache

    monkeypatch.setattr(decode, "_run_model", record_states)
    speech = generator("d d d", temperature=0)
    schedule, states = (np.concatenate(arrays) for arrays in zip(*inputs, strict=True))
    assert np.unique(schedule).tolist() == [-1, 0, 1, 2]
    batch = data.spec.open([speech.row()]).collate([0])
    batch["plan_schedule"][0, : len(schedule)] = mx.array(schedule)
    np.testing.assert_allclose(generator.model(batch)[0, : len(states)], states, atol=1e-4)


@pytest.mark.filterwarnings("ignore:the model")
@pytest.mark.parametrize("layout", ["aligned", "delay", "flat"])
def test_untrained_model_generates_loadable_rows(get_trained_run, dataset, layout):
    generator = load_generator(get_trained_run(layout, steps=1, max_seq_len=50, codec="fish", tokenizer="bytes")[1])
    speeches = [generator("<EOS> a", seed=seed, max_frames=4, top_k=0, top_p=1) for seed in (0, 0, 1, 2)]
    assert speeches[0].row() == speeches[1].row() != speeches[2].row()
    assert all(1 <= len(speech.codes) <= 4 for speech in speeches)
    reopened = dataset(layout, [speech.row() for speech in speeches], tokenizer="bytes")
    assert reopened.codec.name == "fish"
    assert reopened.decode(reopened[0]).prompt == "a"


def test_zero_continue_weight_requires_plan_or_max_frames(get_trained_run):
    generator = load_generator(get_trained_run("aligned", steps=1, audio_continue_weight=0, max_seq_len=50)[1])
    speech = generator("a", plan=[PlanWord(1, 1, 1)], durations=[9], max_frames=99)
    assert len(speech.codes) == round(9 / generator.model.statistics.word_share)
    generator = load_generator(
        get_trained_run("aligned", steps=1, audio_continue_weight=0, cot_mode="none", max_seq_len=50)[1]
    )
    with pytest.raises(ValueError, match="max_frames"):
        generator("a")


def test_explicit_plan_is_used_and_output_is_not_overwritten(get_trained_run, tmp_path, capsys):
    run, out = get_trained_run("aligned")[1], tmp_path / "row.jsonl"
    flags = ("--text", "bb bb", "--max-frames", 9, "--temperature", 0, "--out", out)
    assert run_generate(run, *flags, "--plan", json.dumps([WORD, WORD | {"pitch_bin": None, "dur_frames": 2}])) == 0
    row = json.loads(written := out.read_text())
    assert row["plan"]["words"] == [WORD | {"dur_frames": 5}, WORD | {"pitch_bin": 16, "dur_frames": 2}]
    assert (row["reasoning"], row["speaker_id"]) == ("hm", 2_000_000_000)
    assert run_generate(run, *flags) == 1
    assert "add --overwrite" in capsys.readouterr().err
    assert out.read_text() == written
    assert run_generate(run, *flags, "--plan", out, "--overwrite") == 0
    assert out.read_text() == written


def test_wav_is_written_for_mimi_codes(get_trained_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(PRESETS["mimi"], "decode", lambda codes: np.zeros(1920 * len(codes), np.float32))
    run = get_trained_run("delay", steps=1, codec="mimi", max_seq_len=50)[1]
    assert run_generate(run, "--text", "a", "--max-frames", 3, "--wav", tmp_path / "a.wav") == 0
    row = json.loads(capsys.readouterr().out)
    with wave.open(str(tmp_path / "a.wav")) as wav_file:
        assert (row["codec"], wav_file.getnframes()) == ("mimi", 1920 * len(row["speech_tokens"]))


@pytest.mark.parametrize(
    ("layout", "flags", "message"),
    [
        ("aligned", ("--text", " "), "not empty"),
        ("aligned", ("--text", "a\udc80"), "must be Unicode"),
        ("aligned", ("--text", "a" * 3000), "max_seq_len="),
        ("aligned", ("--text", "a b", "--plan", json.dumps([WORD])), "1 entries, but the text has 2 words"),
        ("aligned", ("--text", "a", "--plan", "[" * 500_000 + "]" * 500_000), "nesting depth"),
        ("aligned", ("--text", "a", "--plan", '[{"pitch": 3, "dur_bin": 1, "energy_bin": 1}]'), "pitch_bin"),
        ("aligned", ("--text", "a", "--guidance", 2), "guidance=2"),
        ("aligned", ("--text", "a", "--voice", "a.wav"), "takes no reference voice"),
        ("aligned", ("--text", "a a", "--change", "a: higher"), "'#1' (a) or '#2' (a)"),
        ("aligned", ("--text", "a €7 a"), "'7' (U+0037), '€' (U+20AC)"),
        ("aligned", ("--text", "... [laugh]"), "no word to speak"),
        ("aligned", ("--text", "a [pause 61s]"), "limit of 60 s"),
        ("aligned", ("--text", "a", "--speed", 3), "speed must be from"),
        ("aligned", ("--text", "a", "--wav", "a.xyz"), "suffix must be one of"),
        ("aligned", ("--text", "a", "--subtitles", "a.srt"), "requires --document"),
        ("aligned", ("--text", "a", "--change", "b: higher"), "has no word 'b'"),
        ("aligned", ("--text", "a", "--change", "a: up"), "invalid change"),
        ("flat", ("--text", "a", "--pace", "slow"), "takes no emotion, pace or pitch"),
        ("aligned", ("--text", "a", "--speaker", 6), "no speaker 6: choose one of [5, 2000000000]"),
        ("aligned", ("--text", "a", "--prosody", *"123456"), "takes no prosody"),
        ("aligned", ("--text", "a", "--wav", "unwritten.wav"), "codec=None"),
        ("aligned", ("--text", "a", "--plan", "[]"), "no usable plan"),
        ("aligned", ("--text", "a", "--plan", "[1,]"), "not one JSON value"),
        ("aligned", ("--text", "a", "--plan", json.dumps([WORD | {"dur_bin": 16}])), "dur_bin"),
        ("flat", ("--text", "a", "--plan", json.dumps([WORD])), "takes no plan"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_input_exits_with_error(get_trained_run, capsys, layout, flags, message):
    assert run_generate(get_trained_run(layout)[1], *flags) == 1
    assert message in capsys.readouterr().err


def test_run_without_checkpoint_raises(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    with pytest.raises(FileNotFoundError, match="no checkpoint in"):
        cot.Generator.load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plan_file_accepts_frames_seconds_or_bins(get_trained_run, tmp_path, encoding, capsys):
    path, words = tmp_path / "[plän].JSON", [WORD | {"dur_frames": 7}, WORD | {"dur_s": 0.8}, WORD]
    path.write_text(json.dumps({"words": words}, indent=1) + "\n\n", encoding, newline="\r\n")
    run = get_trained_run("delay", steps=1, codec="mimi", max_seq_len=50)[1]
    assert run_generate(run, "--text", "d d d", "--plan", path, "--max-frames", 1) == 0
    assert [word["dur_frames"] for word in json.loads(capsys.readouterr().out)["plan"]["words"]] == [7, 10, 5]


def test_bin_frames_map_back_to_their_bins():
    assert list(map(get_duration_bin, BIN_FRAMES)) == list(range(16))


def test_prosody_model_requires_prosody_vector(dataset, tmp_path):
    trainer = cot.Trainer(dataset("aligned", max_seq_len=50), tmp_path, model="tiny", prosody=True)
    generator = cot.Generator(trainer.model, compile=False)
    with pytest.raises(ValueError, match="--prosody"):
        generator("a")
    with pytest.warns(UserWarning, match="the model"):
        row = generator("a", prosody=range(6), max_frames=1, stop_threshold=1).row()
    assert cot.FrameDataset([row], tokenizer="bytes")[0]["prosody_vecs"].tolist() == list(range(6))


@pytest.mark.filterwarnings("ignore:the model")
def test_untrained_model_plans_each_word_within_frame_limit(get_trained_run):
    generator = load_generator(get_trained_run("aligned", steps=1)[1])
    for speech in generator(["a", "a, bb", "e - f", "[x] d d"], top_k=0, top_p=1, temperature=5, stop_threshold=1):
        assert [word for word, _, _ in speech.words] == re.findall(r"\w+", speech.prompt)
        assert len(speech.plan) == len(speech.words)
        assert len(speech.codes) <= 1.5 * 6 * len(speech.prompt) + 5


@pytest.mark.filterwarnings("ignore:the model")
@pytest.mark.parametrize("words", [["re-do", "it"], ["re", "do", "it"]])
def test_compound_splitting_follows_training_plans(dataset, tiny_rows, tmp_path, words):
    data = dataset("aligned", [tiny_rows[3] | {"prompt": "re-do it", "plan": [WORD | {"dur_frames": 3}] * len(words)}])
    generator = cot.Generator(cot.Trainer(data, tmp_path, model="tiny").model, compile=False)
    assert [word for word, _, _ in generator("re-do it", max_frames=1).words] == words


@pytest.mark.filterwarnings("ignore:the model")
def test_plan_accepts_all_documented_forms(get_trained_run):
    generator = load_generator(get_trained_run("aligned")[1])
    for plan in ([WORD], {"words": [WORD]}, json.dumps([WORD]), [PlanWord(3, 4, 1)]):
        assert generator("a", plan=plan).plan == [PlanWord(3, 4, 1)]


@pytest.mark.filterwarnings("ignore:the model")
def test_edit_changes_only_one_word(get_trained_run, capsys):
    run = get_trained_run("aligned")[1]
    generator = load_generator(run)
    before, after = (generator("d e f", change=change, attempts=1) for change in (None, {"E": "lower and much longer"}))
    pitch, duration, energy = before.plan[1]
    assert after.plan == [before.plan[0], PlanWord(pitch - 5, duration + 6, energy), before.plan[2]]
    assert (after.reasoning, after.durations[1]) == (before.reasoning, BIN_FRAMES[duration + 6])
    assert (
        run_generate(run, "--text", "d e f", "--change", "2: lower", "--change", "2:much longer", "--attempts", 1) == 0
    )
    assert re.search(rf"2  e +{pitch - 5} +{duration + 6} +{energy}", capsys.readouterr().err)


@pytest.mark.filterwarnings("ignore:the model")
def test_explicit_reasoning_and_tags_match_training_tokens(dataset, tiny_rows, tmp_path, monkeypatch):
    rows = [row | {"pace": ("slow", "slow", "fast")[index % 3], "pitch": "mid"} for index, row in enumerate(tiny_rows)]
    data = dataset("aligned", rows, max_seq_len=120)
    generator = cot.Generator(cot.Trainer(data, tmp_path, model="tiny").model, compile=False)
    inputs, run_model = [], decode._run_model
    monkeypatch.setattr(
        decode, "_run_model", lambda *arguments: inputs.append(arguments[2]["input_ids"][0]) or run_model(*arguments)
    )
    speech = generator("a", reasoning="Softly <EOS>.", pace="fast", max_frames=1)
    assert speech.reasoning == "Softly <EOS>."
    assert speech.tags == {"emotion_label": "neutral", "pace": "fast", "pitch": "mid"}
    assert np.concatenate(inputs).tolist() == data.spec.open([speech.row()])[0]["input_ids"][:-2].tolist()
    with pytest.warns(UserWarning, match=r"pace='quick'.*\['slow', 'fast'\]"):
        generator("a", pace="quick", max_frames=1)


@pytest.mark.filterwarnings("ignore:the model")
def test_guidance_extrapolates_from_unconditional_row(get_trained_run):
    data, run = get_trained_run("aligned", steps=30, cfg_dropout=0.3)
    generator = load_generator(run)
    speech = generator("bb bb", guidance=4, temperature=0, repetition_penalty=1, max_frames=2, reasoning="hm")
    assert len(speech.codes) == 2

    def compute_first_frame_logits(prompt):
        batch = data.spec.open([speech.row() | {"prompt": prompt}]).collate([0])
        position = np.flatnonzero(np.array(batch["codes"][0, :, 0]) >= 0)[0]
        batch["plan_schedule"][0, position - 1] = 0
        return generator.model.heads(
            generator.model.normalize_hidden(generator.model(batch))[0, position - 1], batch["codes"][0, position]
        )

    pairs = zip(compute_first_frame_logits("bb bb"), compute_first_frame_logits(""), strict=True)
    assert [
        (unconditional + 4 * (conditional - unconditional)).argmax().item() for conditional, unconditional in pairs
    ] == speech.codes[0].tolist()


def test_long_text_is_generated_in_chunks(get_trained_run, tiny_rows):
    generator, keywords = load_generator(get_trained_run("aligned")[1]), {"temperature": 0, "repetition_penalty": 1}
    whole, chunks = generator("bb bb\nd d d\nbb bb", **keywords), generator(["bb bb", "d d d", "bb bb"], **keywords)
    assert (whole.prompt, len(whole.plan), whole.problem) == ("bb bb d d d bb bb", 7, None)
    np.testing.assert_array_equal(whole.codes, np.concatenate([part.codes for part in chunks]))


def test_short_speech_is_retried_then_reported(get_trained_run, monkeypatch):
    generator, attempts = load_generator(get_trained_run("aligned")[1]), []

    def should_stop(criteria, probability, frame_count, is_at_last_word):
        attempts.extend({criteria} - set(attempts))
        return frame_count == (1 if len(attempts) <= failure_count else 9)

    monkeypatch.setattr(StoppingCriteria, "_should_stop", should_stop)
    monkeypatch.setattr(
        generator.model, "statistics", dataclasses.replace(generator.model.statistics, frames_per_token=(2, 3))
    )
    failure_count = 2
    assert (len(generator("bb bb").codes), len(attempts)) == (9, 3)
    failure_count = 99
    with pytest.warns(UserWarning, match="stopped after 1 frames, which is too few"):
        assert "too few" in generator("bb bb").problem


@pytest.mark.filterwarnings("ignore:the model")
def test_retry_keeps_the_plan_and_applies_an_edit_once(get_trained_run, monkeypatch):
    generator, attempts = load_generator(get_trained_run("aligned", steps=1)[1]), []
    keywords = {"temperature": 2, "top_k": 0, "top_p": 1, "reasoning": "hm"}
    expected = generator("d e f", attempts=1, change={"e": "louder"}, **keywords).plan
    monkeypatch.setattr(
        StoppingCriteria, "describe_problem", lambda self, _: attempts.append(self) or "the model failed"
    )
    assert generator("d e f", change={"e": "louder"}, **keywords).plan == expected
    assert len(set(attempts)) == 3


@pytest.mark.parametrize(("flags", "expected_status"), [((), 1), (("--max-frames", 2), 0)])
def test_truncated_speech_fails_unless_the_user_cut_it(get_trained_run, capsys, flags, expected_status):
    run = get_trained_run("aligned")[1]
    assert run_generate(run, "--text", "a", "--stop-threshold", 1, *flags) == expected_status
    assert json.loads(capsys.readouterr().out)["prompt"] == "a"


@pytest.mark.filterwarnings("ignore:the model")
def test_speed_scales_the_plan_or_else_the_audio(get_trained_run, monkeypatch):
    require_module("av")
    speech = load_generator(get_trained_run("aligned")[1])("bb bb", plan=[WORD] * 2, durations=[4, 8], speed=2)
    assert (speech.durations, [word.dur_bin for word in speech.plan], speech.tempo) == ([2, 4], [1, 3], 1)

    monkeypatch.setattr(PRESETS["mimi"], "decode", lambda codes: np.sin(np.arange(1920 * len(codes), dtype="f4") / 20))
    monkeypatch.setattr(type(PRESETS["mimi"]), "create_stream_decoder", SoundCodec.create_stream_decoder)
    generator = load_generator(get_trained_run("aligned", steps=1, codec="mimi", cot_mode="none")[1])
    keywords = {"speed": 1.5, "max_frames": 15, "stop_threshold": 1, "guards": False}
    samples = generator("a", **keywords).samples
    assert len(samples) == pytest.approx(1920 * 15 / 1.5, rel=0.05)
    assert np.abs(np.fft.rfft(samples, 24_000)).argmax() == pytest.approx(24_000 / 20 / (2 * np.pi), abs=2)
    np.testing.assert_allclose(np.concatenate([chunk.samples for chunk in generator.stream("a", **keywords)]), samples)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.txt", "rows.jsonl.gz", "-"])
def test_texts_file_of_rows_gives_their_prompts_and_speakers(get_trained_run, tmp_path, monkeypatch, capsys, name):
    content = b'{"prompt": "a", "speaker_id": 5}\r\n\r\n{"prompt": "bb", "speaker_id": 6}\r\n'
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert run_generate(get_trained_run("aligned")[1], "--texts", name, "--max-frames", 1) == 0
    rows = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(row["prompt"], row["speaker_id"]) for row in rows] == [("a", 5), ("bb", 2_000_000_000)]


def test_invalid_text_in_a_file_is_reported_with_its_line(get_trained_run, tmp_path, capsys):
    (tmp_path / "t.txt").write_text("a\n\nb ☃\n")
    assert run_generate(get_trained_run("aligned")[1], "--texts", tmp_path / "t.txt") == 1
    captured = capsys.readouterr()
    assert (captured.out, "t.txt, line 3: the model was not trained on '☃'" in captured.err) == ("", True)


def test_pretrained_model_reads_the_text_as_written(release):
    generator = cot.Generator.load(release("mamba-cot-hybrid")[1], compile=False)
    text = "Dr. Lee’s 23  cats…"
    assert [request.text for request in generator.parse_requests([text], {})[0]] == [text]


def test_each_text_gets_row_and_wav(get_trained_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(PRESETS["mimi"], "decode", lambda codes: np.zeros(1920 * len(codes), np.float32))
    run, flags = get_trained_run("delay", steps=1, codec="mimi", max_seq_len=50)[1], ("--max-frames", 2)
    assert run_generate(run, "--text", "a", "--text", "b", "--wav", tmp_path / "x.wav", *flags) == 0
    assert [json.loads(line)["prompt"] for line in capsys.readouterr().out.splitlines()] == ["a", "b"]
    (tmp_path / "t.txt").write_text("\ufeffa\r\n\r\né\r\n", encoding="utf-8", newline="")
    assert (
        run_generate(run, "--texts", tmp_path / "t.txt", "--wav", tmp_path / "w", "--out", tmp_path / "r", *flags) == 0
    )
    assert [json.loads(line)["prompt"] for line in (tmp_path / "r").read_text().splitlines()] == ["a", "e"]
    assert sorted(path.name for path in tmp_path.rglob("*.wav")) == ["1.wav", "2.wav", "x-1.wav", "x-2.wav"]


@pytest.mark.filterwarnings("ignore:the model")
def test_stream_yields_audio_early_and_speech_renders_html(get_trained_run, monkeypatch):
    require_module("jinja2")
    monkeypatch.setattr(PRESETS["mimi"], "decode", lambda codes: codes[:, 0].cumsum().astype(np.float32) / 1e5)
    monkeypatch.setattr(type(PRESETS["mimi"]), "create_stream_decoder", SoundCodec.create_stream_decoder)
    generator, keywords = (
        load_generator(get_trained_run("aligned", steps=1, codec="mimi")[1]),
        {"max_frames": 15, "stop_threshold": 1},
    )
    keywords |= {"reasoning": "<script>", "plan": [WORD | {"dur_frames": 20}]}
    steps, accept = [], FrameSequenceState.accept_step
    monkeypatch.setattr(FrameSequenceState, "accept_step", lambda *arguments: steps.append(1) or accept(*arguments))
    stream = generator.stream("a", **keywords)
    chunks = [next(stream)]
    assert len(steps) == 5
    speech = generator("a", **keywords)
    np.testing.assert_array_equal(np.concatenate([chunk.samples for chunk in [*chunks, *stream]]), speech.samples)
    page = speech._repr_html_()
    assert "<audio controls" in page
    assert "&lt;script&gt;" in page
    assert "<td>a" in page


@pytest.mark.parametrize("keywords", [{"dtype": "bfloat16"}, {"quantize": 8}], ids=str)
def test_bfloat16_and_quantized_weights_give_same_output(get_trained_run, keywords):
    run = get_trained_run("aligned")[1]
    compressed = load_generator(run, **keywords)
    assert compressed.model.backbone.stack.layers[0].mlp.up_proj.weight.dtype in (mx.bfloat16, mx.uint32)
    assert compressed("bb bb", temperature=0).row() == load_generator(run)("bb bb", temperature=0).row()
