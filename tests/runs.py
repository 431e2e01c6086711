"""Running the `train` command, and reading what it wrote."""

import json

import pytest

from mlx_cot.cli import train as command

# Three batches an epoch, so that two ranks meet an epoch's end in the middle of a step.
SMALL = ("--model", "tiny", "--backbone", "transformer", "--tokenizer", "bytes", "--batch-size", 3, "--warmup", 4)
QUICK = (*SMALL, "--no-compile")


def run_train(corpus, out, *flags):
    return command.main(
        [*map(str, corpus if isinstance(corpus, list) else [corpus]), "--out", str(out), *map(str, flags)]
    )


def load_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def load_losses(run):
    return [
        {name: value for name, value in line.items() if "loss" in name or name == "step"} for line in load_metrics(run)
    ]


def read_all_files(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def assert_same_losses(actual_run, expected_run):
    """Up to rounding, since a GPU adds up an embedding's gradient in no fixed order."""
    for actual, expected in zip(load_losses(actual_run), load_losses(expected_run), strict=True):
        assert actual == pytest.approx(expected, rel=1e-4)
