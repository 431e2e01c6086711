"""The `iterate` command, and flag parsing."""

import json
import os
import subprocess
import sys

import pytest
from rows import make_conversations, make_corpus, make_row, open_frames, write_jsonl
from support import require_shared, run_module

import mlx_cot as cot
from mlx_cot.__main__ import COMMANDS, main


def test_default_sample_runs_offline(tmp_path):
    process = run_module("iterate", cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)})
    assert (process.returncode, process.stderr) == (0, "")
    assert all(name in process.stdout for name in ("rows", "batches", "shapes", "padding", "rows/s"))


def test_json_agrees_with_the_library(tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", make_corpus(90))
    flags = (
        "--tokenizer bytes --max-tokens 900 --max-shapes 3 --no-aligned --tag-weight none --stage 2 --epochs 2 --json"
    )
    assert main(["iterate", str(path), *flags.split()]) == 0
    result = json.loads(capsys.readouterr().out)
    data = open_frames(path, aligned=False, stage=2)
    masks = [batch["attention_mask"] for batch in cot.iterate_batches(data, max_tokens=900, max_shapes=3, epochs=2)]
    assert (result["rows"], result["batches"], result["shapes"]) == (180, len(masks), 3)
    assert result["padding"] == pytest.approx(1 - 2 * data.lengths.sum() / sum(mask.size for mask in masks))
    assert result["report"] == data.report


@pytest.mark.parametrize("layout", ["flat", "delay", "dialogue"])
def test_each_layout_iterates(tmp_path, capsys, layout):
    path = write_jsonl(tmp_path / "a.jsonl", make_conversations(5) if layout == "dialogue" else make_corpus(5))
    assert (
        main(["iterate", str(path), "--tokenizer", "bytes", "--layout", layout, "--max-shapes", "none", "--json"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["rows"] == 5


def test_real_corpus_iterates(pythia):
    process = run_module(
        "iterate", require_shared("data/allison.jsonl"), "--codec", "mimi", "--cot-mode", "full", "--json"
    )
    assert json.loads(process.stdout)["rows"] == 551


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--codec fish", "line 2, speech_tokens[0]: is 5000"),
        ("--codec dac", "unknown codec"),
        ("--lambda-r 1", "--lambda-r is not supported with --layout frames"),
        ("--max-tokens 5", "longer than max_tokens"),
        ("--batch-size 0", "batch_size must be"),
        ("--layout dialogue", "not a dialogue corpus"),
    ],
)
def test_error_prints_one_line(tmp_path, capsys, flags, message):
    path = write_jsonl(tmp_path / "a.jsonl", [make_row(), make_row(1) | {"speech_tokens": [5000]}])
    assert main(["iterate", str(path), "--tokenizer", "bytes", *flags.split()]) == 1
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n"), message in output.err) == ("", 1, True)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_matches_between_entry_points(command):
    process = subprocess.run([sys.executable, "-m", "mlx_cot", command, "--help"], capture_output=True, text=True)
    assert process.stdout == run_module(command, "--help").stdout
    assert process.stdout.startswith(f"usage: mlx-cot {command}")


def test_invalid_flag_prints_one_line():
    process = run_module("iterate", "--cot-mode", "ful")
    assert (process.returncode, process.stderr.count("\n"), "'ful' is not one of" in process.stderr) == (2, 1, True)


@pytest.mark.parametrize(
    "flags", ["--seed 1 --seed 2", "--shuffle --no-shuffle", "--layout flat --layout frames", "--show 0 --show 1"]
)
def test_repeated_flag_with_different_values_is_rejected(flags, capsys):
    with pytest.raises(SystemExit):
        main(["iterate", *flags.split()])
    assert "is given twice" in capsys.readouterr().err


def test_repeated_flag_with_same_value_is_accepted():
    assert main(["iterate", "--seed", "1", "--seed", "1"]) == 0
