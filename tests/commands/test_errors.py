"""`--version`, and how commands report user errors and bugs."""

import json
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import mlx_cot as cot
from mlx_cot.__main__ import COMMANDS, main
from mlx_cot.batching.options import BatchOptions
from mlx_cot.cli.runner import create_parser, run_command
from mlx_cot.runtime.version import __version__


def run_function(function, *flags):
    return run_command(create_parser("test", None), lambda arguments: function(), flags)


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_version_needs_no_other_argument(command, capsys):
    with pytest.raises(SystemExit) as caught:
        main([*command, "--version"])
    assert caught.value.code == 0
    assert capsys.readouterr().out == f"mlx-cot {__version__}\n"


@pytest.mark.parametrize(
    "function",
    [
        lambda: BatchOptions(batch_size=1, max_tokens=1),
        lambda: cot.FrameDataset([{"prompt": "Hi"}], tokenizer="bytes"),
        lambda: cot.Vocab.load("./absent"),
    ],
)
def test_user_error_is_one_line_unless_a_traceback_is_requested(function, capsys):
    assert run_function(function) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("error: ")
    assert run_function(function, "--traceback") == 1
    lines = capsys.readouterr().err.splitlines()
    assert "Traceback (most recent call last):" in lines
    assert lines[-1] == message


@pytest.mark.parametrize(
    "function", [lambda: mx.zeros(2) + mx.zeros(3), lambda: np.zeros(2) + np.zeros(3), lambda: json.loads("{")]
)
def test_library_value_error_propagates(function):
    with pytest.raises(ValueError):  # noqa: PT011
        run_function(function)


def test_mlx_shape_error_inside_the_package_propagates(monkeypatch):
    # A partial of a C++ function has no frame, so the traceback ends inside the package.
    monkeypatch.setattr("mlx_cot.runtime.memory.bounded_cache", partial(mx.add, mx.zeros(2), mx.zeros(3)))
    with pytest.raises(ValueError, match="broadcast"):
        main(["check", cot.SAMPLE])


def test_traceback_flag_is_not_passed_to_the_command():
    received = []
    assert run_command(create_parser("test", None), received.append, ["--traceback"]) == 0
    assert vars(received[0]) == {}


def test_damaged_json_file_is_a_user_error(tmp_path, capsys):
    (tmp_path / "mlx_cot_vocab.json").write_text("{")
    assert run_function(lambda: cot.Vocab.load(tmp_path)) == 1
    assert str(tmp_path / "mlx_cot_vocab.json") in capsys.readouterr().err
