"""`--config`, the resolved config of a run, and suggestions for unknown flags."""

import json
import tomllib
from pathlib import Path

import pytest
from runs import QUICK, assert_same_losses, run_train
from support import require_module

import mlx_cot as cot
from mlx_cot.__main__ import main


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_expecting_usage_error(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(list(arguments))
    return capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_flags_take_precedence_over_keys(capsys, encoding):
    lines = [f"data = {json.dumps([cot.SAMPLE] * 2)}", "weights = [3, 1]", 'tokenizer = "bytes"', "batch_size = 8"]
    Path("a.toml").write_text("\n".join([*lines, "json = true", "shuffle = false"]), encoding, newline="\r\n")

    def run_iterate(*flags):
        assert main(["iterate", "--config", "a.toml", *flags]) == 0
        report = json.loads(capsys.readouterr().out)
        return report["rows"], report["batches"]

    assert run_iterate() == (64, 8)
    assert run_iterate("--batch-size=16") == (64, 4)
    assert run_iterate("--max-tokens", "100000", "--max-shapes", "1") == (64, 1)
    assert run_iterate(cot.SAMPLE) == (32, 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("step = 3", "a.toml, step: is not a key: did you mean steps?"),
        ("iters = 3", "did you mean steps?"),
        ("steps = 'many'", "a.toml, steps: is not valid for --steps N, got 'many'"),
        ("compile = 1", "must be true or false"),
        ("[model]\nname = 'x'", "must be a string"),
        ("steps = ", "is not valid TOML"),
    ],
)
def test_invalid_config_names_the_file_and_key(capsys, content, message):
    Path("a.toml").write_text(content)
    assert message in run_expecting_usage_error(capsys, "train", "--config", "a.toml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "x", "--learning_rat", "1"), "did you mean --learning-rate?"),
        (("train", "x", "--adapter-path=a"), "did you mean --out?"),
        (("train", "--data", "x"), "pass DATA without a flag"),
        (("generate", "starter", "--prompt", "Hi"), "did you mean --text?"),
    ],
)
def test_unknown_flag_gets_a_suggestion(capsys, arguments, message):
    assert message in run_expecting_usage_error(capsys, *arguments)


@pytest.mark.parametrize(
    "flags",
    [
        (*QUICK, "--max-reasoning-tokens", "none", "--cfg-dropout", 0.5, "--seed", 3),
        (*QUICK, "--layout", "flat"),
        (*QUICK, "--layout", "delay", "--stage", 1),
        (*QUICK, "--weights", "3,1", "--mix-speakers", "shared"),
        ("--model", "starter", "--lora-rank", 2, "--freeze", "think", "--batch-size", 2, "--samples", 0),
    ],
    ids=["frames", "flat", "delay", "mixture", "starter"],
)
def test_resolved_config_reproduces_the_run(tiny_corpus, tmp_path, monkeypatch, flags):
    require_module("tomli_w"), require_module("phonemizer")
    corpus = [cot.SAMPLE] if "starter" in flags else [tiny_corpus] * (1 + ("--weights" in flags))
    assert run_train(corpus, tmp_path / "first", *flags, "--steps", 2) == 0
    content = (tmp_path / "first/config.toml").read_text()
    assert tomllib.loads(content).keys() >= {"version", "learning-rate", "seed", "text-language"}
    monkeypatch.chdir(tmp_path / "first")
    assert main(["train", "--config", "config.toml", "--out", "../second"]) == 0
    assert_same_losses(tmp_path / "second", tmp_path / "first")
    assert (tmp_path / "second/config.toml").read_text() == content

    assert main(["train", "--config", "config.toml", "--out", ".", "--resume", "--steps", "3"]) == 0
    assert Path("config.toml").read_text() == content
    assert tomllib.loads(Path("config-after-000002.toml").read_text())["steps"] == 3
