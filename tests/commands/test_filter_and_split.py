"""The `filter` and `split` commands, and the sampling flags."""

import json

import pytest
from rows import make_conversations, make_row, write_jsonl
from runs import assert_same_losses
from support import require_module

import mlx_cot as cot
from mlx_cot.__main__ import main

ROWS = [
    make_row(
        10 + index, id=f"r{index}", speaker="ab"[index > 8], book=f"b {index // 4}", quality=index % 3, good=index < 2
    )
    for index in range(12)
]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return str(write_jsonl(tmp_path / "all.jsonl", ROWS))


def read_rows(name):
    with open(name) as file:
        return list(map(json.loads, file))


@pytest.mark.parametrize(
    ("conditions", "indices"),
    [
        ([], range(12)),
        (["id = r3"], [3]),
        (["book=='b 1'", "quality>0"], [4, 5, 7]),
        (["speaker != a"], [9, 10, 11]),
        (["duration <= 0.88"], [0, 1]),
        (["good = true"], [0, 1]),
        (["id ~ ^r1", "id !~ 0$"], [1, 11]),
    ],
)
def test_filter(corpus, conditions, indices, capsys):
    flags = [f"--where={condition}" for condition in conditions]
    assert main(["filter", corpus, "--codec", "mimi", "--out", "kept.jsonl", *flags]) == 0
    assert read_rows("kept.jsonl") == [ROWS[index] | {"speaker_id": int(index > 8)} for index in indices]
    assert capsys.readouterr().out == f"kept.jsonl: {len(indices)} of 12 rows\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--where", "boook = a"], "no row has a field 'boook'"),
        (["--where", "quality > high"], "needs a number"),
        (["--where", "book > 3"], "which is text"),
        (["--where", "quality > 9"], "no row is left"),
        (["--where", "speech_tokens > 9"], "cannot order"),
    ],
)
def test_filter_errors(corpus, flags, message, capsys, tmp_path):
    assert main(["filter", corpus, "--out", "kept.jsonl", *flags]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "kept.jsonl").exists()


def test_no_input_or_existing_file_is_replaced(corpus, capsys):
    assert main(["filter", corpus, "--out", corpus, "--overwrite"]) == 1
    assert main(["split", corpus, "--fraction", "0.5", "--out", "a.jsonl", "--validation", "a.jsonl"]) == 1
    assert [main(["filter", corpus, "--out", "b.jsonl"]) for _ in range(2)] == [0, 1]
    assert read_rows(corpus) == ROWS


def test_split_equals_the_method_and_keeps_long_rows(corpus, tmp_path):
    rows = [*ROWS, make_row(3000, id="long", speaker="a")]
    write_jsonl(tmp_path / "all.jsonl", rows)
    assert (
        main(["split", corpus, "--fraction", "0.4", "--seed", "3", "--out", "a.jsonl", "--validation", "b.jsonl"]) == 0
    )
    sides = cot.FrameDataset(rows, tokenizer="bytes", max_seq_len=4000).split(0.4, seed=3)
    assert sum(map(len, sides)) == 13
    for name, side in zip(("a.jsonl", "b.jsonl"), sides, strict=True):
        assert [row["id"] for row in read_rows(name)] == side.columns["id"].tolist()


def test_dialogue_rows_need_no_layout_flag(tmp_path, capsys):
    rows = make_conversations(4)
    path = str(write_jsonl(tmp_path / "dialogue.jsonl", rows))
    assert main(["check", path, "--tokenizer", "bytes"]) == 0
    assert main(["filter", path, "--out", str(tmp_path / "copy.jsonl")]) == 0
    assert read_rows(tmp_path / "copy.jsonl") == rows
    assert main(["check", path, "--tokenizer", "bytes", "--layout", "frames"]) == 1
    assert capsys.readouterr().out.count("--layout dialogue") == 1


def test_sampling_flags_resume_and_reach_the_config_file(corpus, tmp_path):
    require_module("tomli_w")
    other = str(write_jsonl(tmp_path / "other.jsonl", [row | {"prompt": "Other"} for row in ROWS]))
    flags = ["--model", "tiny", "--tokenizer", "bytes", "--batch-size", "2", "--no-compile", "--cooldown", "0"]
    flags += ["--warmup", "1", "--weights", "1,0", "--weights-from", "1:1,3", "--epoch-size", "4"]
    flags += ["--sampling-weights", "quality", "--balance-speakers", "inf", "--row-weights", "frames"]
    assert main(["train", corpus, other, "--out", "whole", "--steps", "4", *flags]) == 0
    assert main(["train", "--config", "whole/config.toml", "--out", "resumed", "--steps", "1"]) == 0
    assert main(["train", corpus, other, "--out", "resumed", "--steps", "4", "--resume"]) == 0
    assert_same_losses(tmp_path / "whole", tmp_path / "resumed")
    assert main(["train", corpus, other, "--out", "resumed", "--steps", "5", "--resume", "--epoch-size", "6"]) == 1
