"""Row builders, manually written plans, near-miss keys and transposed codes."""

import json

import numpy as np
import pytest
from rows import make_row, make_turn, make_word, open_dialogue, open_frames, write_jsonl
from support import require_module

import mlx_cot as cot
from mlx_cot.corpus.rows import dialogue_row, read_plan_words, speech_row, split_tags
from mlx_cot.plan import PlanWord

CODES = np.arange(12).reshape(4, 3)
PLAN = [(PlanWord(3, 2, 1), 3), (PlanWord(None, 0, 7), 1)]


def test_speech_row_round_trips():
    tags = {"emotion_label": "sad", "pace": "very slow", "pitch": "low"}
    row = speech_row(
        "Hi", CODES, speaker="ada", reasoning="So.", tags=tags, plan=PLAN, prosody=np.ones(6), codec="mimi"
    )
    data = open_frames([json.loads(json.dumps(row))])
    decoded = data.decode(data[0])
    assert (split_tags(decoded.think), decoded.codes.tolist()) == (("So.", tags), CODES.tolist())
    assert list(zip(decoded.plan, decoded.durations, strict=True)) == read_plan_words(row) == PLAN
    assert (data.codec.name, data.speaker_names) == ("mimi", {0: "ada"})
    assert open_frames([speech_row("Hi", CODES, plan_rejection="no")]).report["plans"]["rejected"] == 1


def test_dialogue_row_round_trips():
    data = open_dialogue(
        [dialogue_row([("user", "A", CODES), ("assistant", "B", CODES + 1)], CODES + 2, "moss")], levels=3
    )
    decoded = data.decode(data[0])
    assert [decoded.voice.tolist(), decoded.turns[1].codes.tolist()] == [(CODES + 2).tolist(), (CODES + 1).tolist()]
    assert data.codec.name == "moss"


def test_manual_plan_needs_no_durations():
    words = [{"pitch_bin": 3, "dur_bin": 2, "energy_bin": 1}, {"dur_bin": 0, "energy_bin": 7, "dur_s": 0.4}]
    expected = [(PLAN[0][0], None), (PLAN[1][0], 5)]
    for representation in (words, {"words": words}, {"ok": True, "plan": words}, json.dumps(words), expected):
        assert read_plan_words(representation, 12.5) == expected
    assert read_plan_words([PlanWord(16, 1, 1)]) == [(PlanWord(None, 1, 1), None)]


@pytest.mark.parametrize(
    ("plan", "kind", "detail"),
    [
        ([{"pitch": 3, "dur_bin": 2, "energy_bin": 1}], "near miss", "'pitch_bin'"),
        ([{"pitch_bin": 3, "dur_bin": 2, "energy_bin": 1, "frames": 4}], "near miss", "'dur_frames'"),
        ([make_word(frames=None, dur_s=1)], "frame rate", "dur_s"),
        ([PlanWord(3, 99, 1)], "out of range", r"plan\[0\].dur_bin"),
        ({"ok": False, "reason": "unsure"}, "rejected plan", "unsure"),
        ([], "plan", "^plan:"),
        ("[" * 100_000, "not JSON", "^plan:"),
    ],
    ids=range(7),
)
def test_invalid_manual_plan_is_rejected(plan, kind, detail):
    with pytest.raises(cot.DataError, match=detail, check=lambda error: error.kind == kind):
        read_plan_words(plan)


@pytest.mark.parametrize(
    ("actual_key", "value", "expected_key"),
    [
        ("residual_tokens", [[1] * 4], "residual_codes"),
        ("ResidualCodes", [[1] * 4], "residual_codes"),
        ("resoning", "So", "reasoning"),
        ("emotion", "sad", "emotion_label"),
        ("speakerId", 3, "speaker_id"),
        ("Plan", [make_word()], "plan"),
    ],
)
def test_near_miss_key_is_fatal(tmp_path, actual_key, value, expected_key):
    rows = [make_row(levels=1, note="x")] * 600 + [make_row(levels=1, **{actual_key: value})]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    with_valid_file = [write_jsonl(tmp_path / "b.jsonl", [make_row(levels=1, **{expected_key: value})]), path]
    for source in (rows, path, path, with_valid_file):
        with pytest.raises(
            cot.DataError,
            match=f"'{expected_key}'",
            check=lambda error: (error.kind, error.line, error.field) == ("near miss", 601, actual_key),
        ):
            open_frames(source, on_error="skip")
    assert len(open_frames([make_row(levels=1, **{actual_key: value, expected_key: None})])) == 1
    assert len(open_frames([rows[-1], make_row(levels=1, **{expected_key: value})], on_error="skip"))


def test_near_miss_is_detected_in_parquet_and_dialogue(tmp_path):
    table = require_module("pyarrow").Table.from_pylist([make_row(levels=1, residual_tokens=[[1] * 4])])
    require_module("pyarrow.parquet").write_table(table, tmp_path / "a.parquet")
    with pytest.raises(cot.DataError) as exc_info:
        open_frames(tmp_path / "a.parquet")
    assert (exc_info.value.kind, exc_info.value.field) == ("near miss", "residual_tokens")
    assert open_frames(tmp_path / "a.parquet", levels=1).levels == 1
    with pytest.raises(
        cot.DataError,
        match="'ref_audio_codes'",
        check=lambda error: (error.kind, error.field) == ("near miss", "ref_codes"),
    ):
        open_dialogue([{"conversations": [make_turn()], "ref_codes": [[1] * 16]}])


def test_unrelated_keys_are_ignored(tmp_path):
    others = dict.fromkeys(("place", "codes", "speaker_age", "pitch_hz", 'a"b', "", "é\n", "unread_0"), 1)
    rows = [make_row(**others, **{f"key {index}": index}) for index in range(250)]
    assert len(open_frames(write_jsonl(tmp_path / "a.jsonl", rows))) == 250


def test_near_miss_of_pitch_bin_is_detected(tmp_path):
    misnamed = make_row(plan=[{"pitch": 3, "dur_bin": 2, "energy_bin": 1, "dur_frames": 2}])
    for source in ([misnamed], write_jsonl(tmp_path / "a.jsonl", [misnamed])):
        with pytest.raises(
            cot.DataError,
            match="'pitch_bin'",
            check=lambda error: (error.kind, error.line, error.field) == ("near miss", 1, "plan[].pitch"),
        ):
            open_frames(source)
        assert len(open_frames(source, cot_mode="none")) == 1
    assert len(open_frames([misnamed, make_row(plan=[make_word()])])) == 2


def make_dialogue(length, width, **fields):
    return {"conversations": [make_turn(frames=length, width=width)], **fields}


@pytest.mark.parametrize(("length", "width"), [(16, 60), (16, 20), (32, 25), (24, 60)])
def test_transposed_codes_are_rejected(length, width):
    with pytest.raises(
        cot.DataError,
        match=f"{length} x {width}",
        check=lambda error: (
            (error.kind, error.line, error.field) == ("transposed levels", 2, "conversations[0].audio_codes")
        ),
    ):
        open_dialogue([make_dialogue(9, 16), make_dialogue(length, width)])
    with pytest.raises(cot.DataError) as exc_info:
        open_dialogue([make_dialogue(9, 16, ref_audio_codes=make_turn(frames=length, width=width)["audio_codes"])])
    assert (exc_info.value.kind, exc_info.value.field) == ("transposed levels", "ref_audio_codes")


def test_ambiguous_shapes_follow_majority():
    assert len(open_dialogue([make_dialogue(16, 32), make_dialogue(32, 16), make_dialogue(16, 16)])) == 3
    assert len(open_dialogue([make_dialogue(16, 24), make_dialogue(50, 24)])) == 2
    with pytest.raises(cot.DataError) as exc_info:
        open_dialogue([make_dialogue(16, 32), make_dialogue(16, 60)], on_error="skip")
    assert exc_info.value.kind == "transposed levels"


def test_rows_without_codec_name_are_range_checked():
    with pytest.raises(cot.DataError) as exc_info:
        open_frames([make_row(1, 1, codec="mimi"), make_row(1, 1, speech_tokens=[3000])])
    assert (exc_info.value.line, exc_info.value.field, exc_info.value.value) == (2, "speech_tokens[0]", 3000)
