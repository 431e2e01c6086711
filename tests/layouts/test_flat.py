import pytest
from hypothesis import given
from hypothesis import strategies as st
from rows import decode_tokens, make_row, open_flat, speech_row_strategy

import mlx_cot as cot


def test_row_matches_hand_computed_values():
    data = open_flat(
        [make_row(3, 2, "Hi", reasoning="<THINK>O</THINK>k")],
        lambda_s=2,
        semantic_weight=3,
        level_cycle=2,
        eos_weight=5,
    )
    assert (
        decode_tokens(data) == "<BOS>[USER_PROMPT]Hi<THINK>Ok</THINK><AUDIO>[SPEECH_0][SPEECH_1][SPEECH_2]</AUDIO><EOS>"
    )
    item = {key: value.tolist() for key, value in data[0].items()}
    assert item["labels"] == [-100] * 4 + item["input_ids"][4:]
    assert item["loss_weights"] == pytest.approx([0] * 4 + [0.3] * 4 + [2, 6, 2, 6, 10, 10])
    assert item["speech_mask"] == [False] * 9 + [True] * 3 + [False] * 2
    assert item["residual_codes"] == [[-100] * 9 + [100, 101, 102] + [-100] * 2]


@pytest.mark.parametrize(
    ("stage", "mode", "think"),
    [
        (1, "prose", ""),
        (2, "prose", "<THINK></THINK>"),
        (2, "none", "<THINK></THINK>"),
        ("auto", "prose", ""),
        ("auto", "none", ""),
        ("auto", "tags", "<THINK>EMO=neutral PACE=normal PITCH=normal</THINK>"),
    ],
)
def test_think_block_of_a_row_without_reasoning(stage, mode, think):
    text = decode_tokens(open_flat([make_row(1, 1, ""), make_row(reasoning="So")], stage=stage, cot_mode=mode))
    assert text == f"<BOS>[USER_PROMPT]{think}<AUDIO>[SPEECH_0]</AUDIO><EOS>"


def test_rows_without_residuals_or_speaker_mix_with_others():
    rows = [make_row(levels=1), make_row(speaker_id=0)]
    batch = open_flat(rows).collate([0])
    assert set(batch["residual_codes"].flatten().tolist()) == {-100}
    assert batch["speaker_ids"].tolist() == [-1]
    assert open_flat(rows, default_speaker_id=4).collate([0, 1])["speaker_ids"].tolist() == [4, 0]
    assert "residual_codes" not in open_flat(rows[:1])[0]
    with pytest.raises(cot.DataError, check=lambda error: error.line == 3):
        open_flat([*rows, make_row(levels=2)])


def test_codec_sizes_the_speech_vocabulary():
    rows = [make_row(1, 1) | {"speech_tokens": [4095]}]
    assert "[SPEECH_4095]" in decode_tokens(open_flat(rows, codec="fish"))
    assert "[SPEECH_4095]" in decode_tokens(open_flat([rows[0] | {"codec": "fish"}]))
    with pytest.raises(
        cot.DataError, match="2047", check=lambda error: (error.field, error.value) == ("speech_tokens[0]", 4095)
    ):
        open_flat(rows)
    with pytest.raises(ValueError, match="num_speech_tokens=4096"):
        open_flat(rows, codec="fish", tokenizer=cot.Vocab("bytes"))


def test_truncation_shortens_residuals_and_omits_stop_label():
    data = open_flat([make_row(9, 2, ""), make_row(1, 2, "too long")], max_seq_len=6, overlong="truncate", eos_weight=9)
    assert decode_tokens(data) == "<BOS>[USER_PROMPT]<AUDIO>[SPEECH_0][SPEECH_1][SPEECH_2]"
    assert data[0]["residual_codes"].tolist() == [[-100] * 3 + [100, 101, 102]]
    assert data[0]["loss_weights"].tolist() == [0, 0, 1, 1, 1, 1]
    assert (data.report["dropped"], data.report["shortened"]) == ({"overlong": 1}, {"truncated": 1})


def test_plan_modes_raise():
    with pytest.raises(ValueError, match="FrameDataset"):
        open_flat([make_row()], cot_mode="full")


@given(st.lists(speech_row_strategy(), min_size=1, max_size=4))
def test_decode_round_trips_row(rows):
    data = open_flat(rows)
    batch = data.collate(range(len(rows)))
    for index, source in enumerate(rows):
        decoded = data.decode({key: value[index] for key, value in batch.items()})
        assert decoded.prompt == source["prompt"]
        assert decoded.think == (source.get("reasoning") or "").replace("<THINK>", "").replace("</THINK>", "").strip()
        assert decoded.codes.T.tolist() == [source["speech_tokens"], *source["residual_codes"]]
