"""Each writer of a user's file keeps the previous content when a write fails, and names the file."""

import errno
import json
import resource
from contextlib import contextmanager

import numpy as np
import pytest
from rows import make_corpus, open_frames
from runs import read_all_files
from support import require_module

import mlx_cot as cot
from mlx_cot.audio.workspace import Workspace
from mlx_cot.cli import generate
from mlx_cot.generation.speech import Speech

pytestmark = pytest.mark.filterwarnings("ignore:the model")


@contextmanager
def limit_file_size(byte_count):
    """Make writes past `byte_count` fail with EFBIG. Python ignores the accompanying signal."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def assert_failed_write_changes_nothing(write_output, path):
    previous_contents = read_all_files(path.parent)
    with pytest.raises(OSError, check=lambda error: error.errno == errno.EFBIG) as raised, limit_file_size(100):
        write_output()
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(path))
    assert read_all_files(path.parent) == previous_contents


def test_wav_file_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(Speech, "wav", lambda self: bytes(1000))
    speech, path = Speech(prompt="Hi", codes=np.zeros((1, 1), np.int32), codec=None), tmp_path / "speech.wav"
    path.write_text("old")
    assert_failed_write_changes_nothing(lambda: speech.save(path, overwrite=True), path)


def test_html_report_is_kept(tmp_path):
    require_module("matplotlib")
    from mlx_cot.display.views import write_report

    data, path = open_frames(make_corpus(2)), tmp_path / "report.html"

    def write_output():
        write_report(path, cot.iterate_batches(data, batch_size=2), rows=1)

    write_output()
    assert_failed_write_changes_nothing(write_output, path)


def test_vocabulary_is_kept(tmp_path):
    cot.Vocab("bytes", 16).save(tmp_path)
    vocab = cot.Vocab("bytes", 32)
    assert_failed_write_changes_nothing(lambda: vocab.save(tmp_path), tmp_path / "tokenizer.json")


@pytest.mark.parametrize(("rows_size", "bins_size", "name"), [(999, 9, "rows.jsonl"), (9, 999, "rows.bins.json")])
def test_prepared_corpus_and_its_bins_are_both_kept(tmp_path, rows_size, bins_size, name):
    workspace = Workspace(tmp_path / "rows.jsonl", overwrite=True)
    workspace.publish([b"old rows"], b"old bins")
    assert_failed_write_changes_nothing(
        lambda: workspace.publish([bytes(rows_size)], bytes(bins_size)), tmp_path / name
    )


@pytest.fixture(scope="module")
def generate_arguments(dataset, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    cot.Trainer(dataset("aligned", stage=1), run, model="tiny", steps=1, compile=False).run()
    return [str(run), "--text", "a", "--text", "b", "--max-frames", "2", "--no-compile", "--quiet", "--overwrite"]


def test_generated_rows_are_kept(generate_arguments, tmp_path, capsys):
    path = tmp_path / "rows.jsonl"
    path.write_text("old\n")
    with limit_file_size(40):
        assert generate.main([*generate_arguments, "--out", str(path)]) == 1
    assert str(path) in capsys.readouterr().err
    assert read_all_files(tmp_path) == {path: b"old\n"}
    assert generate.main([*generate_arguments, "--out", str(path)]) == 0
    assert [json.loads(line)["prompt"] for line in path.read_text().splitlines()] == ["a", "b"]


@pytest.mark.parametrize(("file_exists", "expected_prompts"), [(True, ["old"]), (False, ["a"])])
def test_interrupt_keeps_the_existing_file_or_else_the_finished_rows(
    generate_arguments, tmp_path, monkeypatch, file_exists, expected_prompts
):
    generate_each = cot.Generator.each

    def interrupt_after_first(*arguments, **keywords):
        yield next(generate_each(*arguments, **keywords))
        raise KeyboardInterrupt

    monkeypatch.setattr(cot.Generator, "each", interrupt_after_first)
    path = tmp_path / "rows.jsonl"
    if file_exists:
        path.write_text('{"prompt": "old"}\n')
    assert generate.main([*generate_arguments, "--out", str(path)]) == 130
    assert [json.loads(line)["prompt"] for line in path.read_text().splitlines()] == expected_prompts
