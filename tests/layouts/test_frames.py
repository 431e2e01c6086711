import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rows import (
    collate_all,
    decode_tokens,
    make_corpus,
    make_row,
    make_word,
    open_frames,
    speech_row_strategy,
    to_lists,
)

import mlx_cot as cot
from mlx_cot.plan import PlanWord

PLAN = [make_word(3, 2, 1, frames=1), make_word(16, 4, 7, frames=2)]
FULL = make_row(3, 2, "Hi", reasoning="Ok", pace="x", plan=PLAN, speaker_id=5)


def test_row_matches_hand_computed_values():
    data = open_frames([FULL], max_reasoning_tokens=4, tag_weight=2, plan_weight=3)
    assert decode_tokens(data) == (
        "<BOS>[USER_PROMPT]Hi<THINK>Ok EMO<PLAN>[PW][P:3][D:2][E:1][PW][D:4][E:7]</PLAN></THINK>"
        "<AUDIO><AUDIO><AUDIO><AUDIO></AUDIO><EOS>"
    )
    item = {key: value.tolist() for key, value in data[0].items()}
    assert item["labels"] == [-100] * 4 + item["input_ids"][4:]
    assert item["loss_weights"] == pytest.approx(
        [0] * 4 + [0.3] * 3 + [2] * 4 + [3] * 9 + [0.3, 1, 0.1, 0.1, 0.1, 1, 1]
    )
    assert item["codes"] == [[-1, -1]] * 22 + [[0, 100], [1, 101], [2, 102]] + [[-1, -1]] * 2
    assert item["plan_schedule"] == [-1] * 21 + [0, 1, 1] + [-1] * 3
    assert item["plan_slots"] == [[13, 14, 15], [-1, 17, 18]]
    assert item["plan_bins"] == [[3, 2, 1], [-1, 4, 7]]
    assert (item["plan_durations"], item["plan_lengths"], item["speaker_ids"], item["row_ids"]) == ([1, 2], 2, 5, 0)


def test_delay_pattern():
    codes = open_frames([make_row(2, 3, "")], aligned=False)[0]["codes"].tolist()
    assert codes[3:-2] == [[0, -1, -1], [1, 100, -1], [-1, 101, 200], [-1, -1, 201]]


@pytest.mark.parametrize(
    ("durations", "count", "mode", "expected"),
    [
        ([1, 1], 5, "stretch", [0, 0, 1, 1, 1]),  # 2.5 rounds down
        ([1, 1], 7, "stretch", [0, 0, 0, 0, 1, 1, 1]),  # 3.5 rounds up
        ([50, 1, 1], 4, "stretch", [0, 0, 1, 2]),
        ([1, 1, 9, 1], 2, "stretch", [2, 3]),
        ([2, 1], 5, "pack", [0, 0, 1, -1, -1]),
        ([], 2, "pack", [-1, -1]),
    ],
)
def test_schedules(durations, count, mode, expected):
    assert cot.build_plan_schedule(durations, count, mode) == expected


def test_keys_dtypes_and_padding_do_not_depend_on_the_rows():
    data = open_frames([FULL | {"prosody_vec": [1] * 6}, make_row(1, 2, "")])
    both, minimal = data.collate([0, 1]), data.collate([1])
    assert {key: value.dtype for key, value in both.items()} == {key: value.dtype for key, value in minimal.items()}
    special = {"loss_weights": mx.float32, "prosody_vecs": mx.float32, "attention_mask": mx.bool_}
    assert all(value.dtype == special.get(key, mx.int32) for key, value in both.items())
    padding = {"input_ids": data.vocab.pad_id, "labels": -100, "loss_weights": 0, "attention_mask": 0, "codes": -1}
    for key, value in padding.items():
        assert (np.asarray(both[key])[1, 6:] == value).all()
    assert (minimal["speaker_ids"].tolist(), minimal["plan_lengths"].tolist()) == ([-1], [0])
    assert data.select([1]).collate([0]).keys() == both.keys()
    assert open_frames([make_row()])[0].keys() == {
        "input_ids",
        "labels",
        "loss_weights",
        "attention_mask",
        "row_ids",
        "codes",
    }


def test_frames_without_a_continue_weight_have_no_label():
    item = open_frames([make_row(2, prompt="")], audio_continue_weight=0)[0]
    assert item["loss_weights"].tolist() == [0, 0, 1, 0, 0, 1, 1]
    assert item["labels"].tolist()[3:5] == [-100, -100]


def test_mask_comes_from_lengths_not_the_pad_id():
    batch = open_frames([make_row(prompt="aa"), make_row(prompt="a")], pad_token_id=ord("a")).collate([0, 1])
    assert batch["attention_mask"].sum(axis=1).tolist() == [11, 10]
    assert batch["input_ids"][1, -1].item() == ord("a")


@pytest.mark.parametrize(
    "plan",
    [
        {"words": PLAN},
        {"ok": True, "plan": PLAN},
        {"ok": None, "words": None, "plan": PLAN},
        [make_word("3", 2.0, "1", 1.0, f0=float("nan")), {"dur_bin": 4, "energy_bin": 7, "dur_s": 0.16}],
        [PLAN[0], make_word(float("nan"), 4, 7, None, dur_s=0.2)],  # 2.5 frames round to 2
        '[{"pitch_bin":3,"dur_bin":2,"energy_bin":1,"dur_s":0},{"dur_bin":4,"energy_bin":7,"dur_frames":2,"f":NaN}]',
    ],
)
def test_equivalent_plan_formats(plan):
    assert collate_all(open_frames([make_row(plan=plan)], codec="mimi")) == collate_all(
        open_frames([make_row(plan=PLAN)])
    )


@pytest.mark.parametrize("plan", [{}, [], None, "", {"words": []}, float("nan")])
def test_empty_plan_is_a_missing_plan(plan):
    assert open_frames([make_row(plan=PLAN), make_row(plan=plan)]).report["plans"]["missing"] == 1


@pytest.mark.parametrize(
    ("plan", "field"),
    [
        ([make_word(dur_bin=3.9)], "plan[0].dur_bin"),
        ({"words": [make_word(), make_word(energy=True)]}, "plan.words[1].energy_bin"),
        ([make_word(pitch=17)], "plan[0].pitch_bin"),
        ([make_word(pitch=-1)], "plan[0].pitch_bin"),
        ([make_word(frames=0)], "plan[0].dur_frames"),
        ([make_word(frames=None)], "plan[0].dur_frames"),
        ([{"dur_bin": 1}], "plan[0].energy_bin"),
        ({"wrds": PLAN}, "plan"),
        (7, "plan"),
    ],
)
def test_invalid_plan_raises_only_in_plan_modes(plan, field):
    rows = [make_row(plan=PLAN), make_row(plan=plan)]
    with pytest.raises(cot.DataError) as caught:
        open_frames(rows)
    assert (caught.value.line, caught.value.field) == (2, field)
    assert len(open_frames(rows, cot_mode="none")) == 2
    assert len(open_frames([rows[0], make_row(plan={"ok": False, "words": plan})])) == 2


def test_durations_in_seconds_require_frame_rate():
    rows = [make_row(30, plan=[make_word(frames=None, dur_s=1)])]
    with pytest.raises(cot.DataError, check=lambda error: error.kind == "frame rate"):
        open_frames(rows, on_error="skip")
    durations = [
        open_frames(rows, **options)[0]["plan_durations"].item()
        for options in ({"codec": "fish"}, {"plan_frame_rate": 5})
    ]
    assert durations == [22, 5]


def test_plan_mode_validation():
    rows = [make_row(plan=PLAN), make_row(), make_row(plan={"ok": False})]
    assert open_frames(rows).report["plans"] == {
        "usable": 1, "missing": 1, "rejected": 1, "faulty": 0, "coverage": 1 / 3, "words": 2
    }  # fmt: skip
    with pytest.raises(cot.DataError, match="min_plan_coverage", check=lambda error: error.kind == "plan coverage"):
        open_frames(rows, min_plan_coverage=0.5)
    with pytest.raises(
        cot.DataError, match=r"0 of 2.*cot_mode='plan'", check=lambda error: error.kind == "plan coverage"
    ):
        open_frames(rows[1:], cot_mode="plan")
    with pytest.raises(ValueError, match="stage=1"):
        open_frames(rows, cot_mode="full", stage=1)
    with pytest.raises(ValueError, match="plan_tokens=True"):
        open_frames(rows, tokenizer=cot.Vocab("bytes", plan_tokens=False))
    modes = [
        open_frames(source, **options).options.cot_mode
        for source, options in ((rows, {}), (rows[1:], {}), (rows, {"stage": 1}))
    ]
    assert modes == ["full", "prose", "prose"]
    assert collate_all(open_frames([make_row(other=PLAN)], plan_field="other")) == collate_all(open_frames(rows[:1]))


def test_overlong_row_drops_prose_then_tags_then_row():
    rows = [FULL, make_row(1, 2, "", plan=[make_word()])]
    full_length = int(open_frames(rows).lengths[0])
    tags = len(" EMO=neutral PACE=x PITCH=normal")
    assert open_frames(rows, max_seq_len=full_length).report["shortened"] == {}
    assert open_frames(rows, max_seq_len=full_length - 2).report["shortened"] == {"prose_shed": 1}
    assert open_frames(rows, max_seq_len=full_length - 2 - tags).report["shortened"] == {
        "prose_shed": 1,
        "tags_shed": 1,
    }
    assert open_frames(rows, max_seq_len=full_length - 3 - tags).report["dropped"] == {"overlong": 1}
    assert open_frames(rows, inherited={"cot_mode": "prose"}, max_seq_len=13).report["dropped"] == {"overlong": 1}
    with pytest.raises(
        cot.DataError, check=lambda error: (error.kind, error.line, error.value) == ("overlong", 1, full_length)
    ):
        open_frames(rows, max_seq_len=full_length - 1, overlong="error")
    with pytest.raises(cot.DataError, check=lambda error: error.kind == "empty corpus"):
        open_frames(rows, max_seq_len=5)


def test_dropped_data_is_reported_in_one_warning():
    rows = [
        make_row(50),
        make_row(9),
        make_row(reasoning="abcdef"),
        make_row(1, plan=[make_word(frames=9)] * 2),
        make_row(speaker_id=-3),
    ]
    options = {"max_seq_len": 26, "max_frames": 20, "max_reasoning_tokens": 2, "plan_schedule_mode": "pack"}
    with pytest.warns(cot.DataWarning) as caught:
        data = cot.FrameDataset(rows, tokenizer="bytes", on_error="skip", **options)
    assert [warning.filename for warning in caught] == [__file__]
    assert (data.report["rows_read"], data.report["rows_kept"], data.report["no_think_block"]) == (5, 3, 1)
    assert data.report["dropped"] == {"invalid": 1, "max_frames": 1}
    assert data.report["shortened"] == {"prose_cut": 1, "plan_words_without_frames": 1}


@given(speech_row_strategy(), st.integers(4, 60), st.booleans(), st.sampled_from(["stretch", "pack"]))
def test_truncation_ends_codes_and_plan_at_same_frame(source, limit, aligned, schedule):
    options = {"cot_mode": "plan", "aligned": aligned, "plan_schedule_mode": schedule, "codec": "mimi"}
    rows = [source, make_row(1, 3, "", plan=[make_word()])]
    full_length = open_frames(rows, **options)
    full = full_length.decode(full_length[0])
    word_positions = [w for w in full_length[0]["plan_schedule"].tolist() if w >= 0]

    def words(count):
        return max(word_positions[:count], default=-1) + 1

    def size(count):
        plan = sum(3 + (entry.pitch_bin is not None) for entry in full.plan[: words(count)])
        return 3 + len(source["prompt"].encode()) + (plan and plan + 4) + count + 2 * (not aligned)

    fitting_rows = [count for count in range(1, len(full.codes) + 1) if size(count) <= limit]
    try:
        data = open_frames(rows, max_seq_len=limit, overlong="truncate", **options)
    except cot.DataError:
        assert not (fitting_rows and full.plan)  # no row, or no plan, is left
        return
    assert (data.source_of(0)["line"] == 1) == bool(fitting_rows)
    if fitting_rows and full_length.lengths[0] > limit:
        item, count = data[0], max(fitting_rows)
        truncated = data.decode(item)
        assert len(item["input_ids"]) == data.lengths[0] == size(count)
        assert not {data.vocab.audio_end_id, data.vocab.eos_id} & set(item["labels"].tolist())
        assert truncated.codes.tolist() == full.codes[:count].tolist()
        assert truncated.plan == full.plan[: words(count)]
        assert [w for w in item["plan_schedule"].tolist() if w >= 0] == word_positions[:count]


@given(st.lists(speech_row_strategy(), min_size=1, max_size=4), st.booleans())
def test_decode_round_trips_row(rows, aligned):
    data = open_frames(rows, aligned=aligned, codec="mimi", stage=2)
    batch = data.collate(range(len(rows)))
    for index, source in enumerate(rows):
        decoded = data.decode({key: value[index] for key, value in batch.items()})
        assert decoded.prompt == source["prompt"]
        assert decoded.codes.T.tolist() == [source["speech_tokens"], *source["residual_codes"]]
        prose = (source.get("reasoning") or "").replace("<THINK>", "").replace("</THINK>", "").strip()
        assert decoded.think.startswith(prose)
        assert decoded.think == prose or decoded.think[len(prose) :].lstrip().startswith("EMO=")
        plan = source["plan"] or []
        if isinstance(plan, dict):
            plan = plan.get("words", plan.get("plan")) if plan.get("ok", True) else []
        pitches = [None if entry.get("pitch_bin") == 16 else entry.get("pitch_bin") for entry in plan]
        words = [PlanWord(p, int(w["dur_bin"]), int(w["energy_bin"])) for p, w in zip(pitches, plan, strict=True)]
        assert decoded.plan == (words if len(words) <= len(decoded.codes) else words[: len(decoded.plan)])
        assert decoded.stops


def test_levels():
    assert collate_all(open_frames([make_row(levels=5), make_row(levels=3)], levels=2)) == collate_all(
        open_frames([make_row(levels=2)] * 2)
    )
    with pytest.raises(
        cot.DataError,
        match=r"\b3\b",
        check=lambda error: (error.kind, error.line, error.value) == ("level count", 1, 2),
    ):
        open_frames([make_row(levels=2), make_row(), make_row()])
    with pytest.raises(
        cot.DataError, match="levels=4", check=lambda error: (error.kind, error.value) == ("level count", 3)
    ):
        open_frames([make_row()], levels=4)
    with pytest.raises(
        cot.DataError, match=r"'fish'.* 10", check=lambda error: (error.kind, error.value) == ("level count", 11)
    ):
        open_frames([make_row(levels=11)], codec="fish")


def test_codes_are_checked_against_the_codec_and_never_wrap():
    large = make_row(2, 2) | {"speech_tokens": [65535, 40000]}
    assert open_frames([large])[0]["codes"][-4:-2, 0].tolist() == [65535, 40000]
    assert len(open_frames([make_row(1, 2) | {"speech_tokens": [4095]}], codec="fish")) == 1
    with pytest.raises(cot.DataError) as caught:
        open_frames([make_row(2, 2) | {"residual_codes": [[1, 1024]]}], codec="fish")
    assert (caught.value.field, caught.value.value) == ("residual_codes[0][1]", 1024)


def test_rows_may_name_their_codec():
    assert open_frames([make_row(codec="mimi")]).codec == cot.Codec("mimi")
    assert open_frames([make_row(codec="mimi"), make_row()]).codec == cot.Codec("mimi")
    for rows, codec in (([make_row(codec="mimi")], "fish"), ([make_row(codec="mimi"), make_row(codec="dac")], None)):
        with pytest.raises(cot.DataError, check=lambda error: (error.kind, error.field) == ("other codec", "codec")):
            open_frames(rows, codec=codec)


def test_indexing_and_selecting():
    data = open_frames(make_corpus(12))
    assert (
        to_lists(data[-1])
        == to_lists(data[11])
        == to_lists({key: value[0] for key, value in data.collate([11]).items()})
    )
    assert [len(item["input_ids"]) for item in data] == data.lengths.tolist()
    subset = data.select([7, 2, 7])
    assert subset.lengths.tolist() == data.lengths[[7, 2, 7]].tolist()
    assert collate_all(subset) == to_lists(data.collate([7, 2, 7]) | {"row_ids": mx.arange(3)})
    assert (subset.report["rows_kept"], data.report["rows_kept"]) == (3, 12)
    assert len(data.select(data.lengths > 90)) == (data.lengths > 90).sum()
    for indices, error in (([12], IndexError), ([-13], IndexError), ([1.5], TypeError), ([], ValueError)):
        with pytest.raises(error):
            data.collate(indices)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cot_mode": "ful"}, "'full'"),
        ({"cfg_dropout": 2}, "cfg_dropout.*0 to 1"),
        ({"plan_weight": float("nan")}, "plan_weight"),
        ({"max_seq_len": 0}, "max_seq_len"),
        ({"aligned": "no"}, "aligned.*True or False"),
        ({"codec": "dac"}, "mimi or fish"),
        ({"max_seq_length": 9}, "did you mean 'max_seq_len'"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        open_frames([make_row()], **options)
