"""Invalid input raises an error that names the cause, and never reaches a batch."""

import gzip
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows import (
    collate_all,
    make_conversations,
    make_corpus,
    make_row,
    open_dialogue,
    open_flat,
    open_frames,
    write_jsonl,
)
from support import require_module

import mlx_cot as cot

LINE = json.dumps(make_row(prompt="é"), ensure_ascii=False) + "\n"
LOW_MEMORY_ENV = {"LD_PRELOAD": "", "OPENBLAS_NUM_THREADS": "1"}  # BLAS reserves address space for each core


@pytest.mark.parametrize(
    ("name", "content", "line", "kind", "cause"),
    [
        ("a.jsonl", b"", None, "empty corpus", None),
        ("a.jsonl", b"\xef\xbb\xbf\n \n", None, "empty corpus", None),
        ("a.jsonl", json.dumps([make_row()]).encode(), 1, "unreadable file", "JSON array.*jq"),
        ("a.jsonl", json.dumps(make_row(), indent=1).encode(), 1, "unreadable file", "indented JSON"),
        ("a.jsonl", b"id,prompt\n1,hello\n", 1, "not JSON", "id,prompt"),
        ("a.jsonl", LINE.encode("utf-16"), 1, "unreadable file", "UTF-16.*UTF-8"),
        ("a.jsonl", LINE.encode("utf-16-le"), 1, "unreadable file", "UTF-16"),
        ("a.jsonl", LINE.encode() + LINE.encode("latin-1"), 2, "encoding", "0xe9"),
        ("a.jsonl", (LINE + LINE[:40]).encode(), 2, "not JSON", "truncated"),
        ("a.jsonl", LINE.encode()[:13], 1, "not JSON", "truncated"),
        ("a.jsonl", (LINE * 2).replace("\n", "\r").encode(), 1, "not JSON", "extra data"),
        ("a.jsonl", (LINE + "7\n").encode(), 2, "wrong type", "object, not 7"),
        ("a.jsonl", LINE.replace("é", r"\ud800").encode(), 1, "encoding", "surrogate"),
        ("a.jsonl", gzip.compress(LINE.encode(), mtime=0), 1, "unreadable file", r"ends in \.gz"),
        ("a.jsonl.gz", gzip.compress(LINE.encode(), mtime=0)[:-12], 1, "unreadable file", "corrupt gzip"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", 1, "unreadable file", "git lfs pull"),
        ("a.parquet", b"PAR1 and no more", None, "unreadable file", "Parquet"),
    ],
)
def test_invalid_file_reports_location_and_cause(tmp_path, name, content, line, kind, cause):
    if name.endswith("parquet"):
        require_module("pyarrow")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(cot.DataError, match=cause) as exc_info:
        open_frames(tmp_path / name)
    assert (exc_info.value.kind, exc_info.value.file, exc_info.value.line) == (kind, str(tmp_path / name), line)


@pytest.mark.parametrize(
    ("invalid_row", "field", "kind", "cause"),
    [
        ({"speech_tokens": [1]}, "prompt", "missing field", None),
        ({"promt": "a", "speech_tokens": [1]}, "prompt", "missing field", "rename 'promt'"),
        ({"text": "a", "speech_tokens": [1]}, "prompt", "missing field", "rename 'text'"),
        ({"prompt": "a", "Speech_Tokens": [1]}, "speech_tokens", "missing field", "rename 'Speech_Tokens'"),
        (make_row(prompt=5), "prompt", "wrong type", "must be text"),
        (make_row(prompt="a" * 100_001), "prompt", "out of range", "100,000"),
        (make_row(pace=0), "pace", "wrong type", "must be text"),
        (make_row(0), "speech_tokens", "no frames", None),
        (make_row(100_001, 1), "speech_tokens", "limit", None),
        (make_row(1, 129), "residual_codes", "limit", None),
        (make_row(levels=2), "residual_codes", "level count", "2 levels"),
        (make_row() | {"residual_codes": [[1] * 4, [1] * 3]}, "residual_codes[1]", "ragged levels", None),
        (make_row() | {"residual_codes": [[1, 2]] * 4}, "residual_codes", "transposed levels", None),
        (make_row() | {"speech_tokens": [[1, 2]] * 4}, "speech_tokens[0]", "wrong type", "residual_codes"),
        (make_row(1) | {"speech_tokens": [-1]}, "speech_tokens[0]", "out of range", "not -1"),
        (make_row(1) | {"speech_tokens": [65536]}, "speech_tokens[0]", "out of range", "not 65536"),
        (make_row(1) | {"speech_tokens": [1.5]}, "speech_tokens[0]", "wrong type", "not 1.5"),
        (make_row(1) | {"speech_tokens": [True]}, "speech_tokens[0]", "wrong type", "not True"),
        (make_row(speaker_id=2**31), "speaker_id", "out of range", "2147483648"),
        (make_row(speaker_id="anna"), "speaker_id", "wrong type", "not 'anna'"),
        (make_row(prosody_vec=[1] * 5), "prosody_vec", "wrong size", "6 numbers, not 5"),
        (make_row(prosody_vec=[1] * 5 + [float("nan")]), "prosody_vec[5]", "wrong type", "finite"),
        (make_row(prosody_vec=[1e39] * 6), "prosody_vec[0]", "out of range", "finite"),
        (make_conversations(1)[0], "conversations", "other layout", "DialogueDataset"),
    ],
)
@pytest.mark.parametrize("from_file", [True, False])
def test_invalid_row_is_raised_or_skipped(tmp_path, invalid_row, field, kind, cause, from_file):
    rows = [make_row(), invalid_row, make_row()]
    source = write_jsonl(tmp_path / "a.jsonl", rows) if from_file else rows
    skipping = open_frames(source, on_error="skip")
    assert collate_all(skipping) == collate_all(open_frames([make_row(), make_row()]))
    assert [(problem["line"], problem["field"]) for problem in skipping.report["skipped"]] == [(2, field)]
    assert skipping.report["dropped"] == {"invalid": 1}
    for cache in (None, tmp_path / "cold"):
        with pytest.raises(cot.DataError, match=cause) as exc_info:
            open_frames(source, cache_dir=cache)
        assert (exc_info.value.kind, exc_info.value.line, exc_info.value.field) == (kind, 2, field)
        assert str(pickle.loads(pickle.dumps(exc_info.value))) == str(exc_info.value)


def test_errors_report_shard_and_line(tmp_path):
    write_jsonl(tmp_path / "1.jsonl", [make_row(), make_row(0)])
    write_jsonl(tmp_path / "2.jsonl", [])
    (tmp_path / "3.jsonl").write_text("\n" + json.dumps(make_row(levels=2)) + '\n{"cut\n' + LINE, encoding="utf-8")
    locations = [(problem.file[-7:], problem.line) for problem in open_frames(tmp_path, on_error="skip").problems]
    assert locations == [("1.jsonl", 2), ("3.jsonl", 2), ("3.jsonl", 3)]


def test_unreadable_file_is_never_skipped(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [make_row()])
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(LINE.encode() * 99)[:-9])
    with pytest.raises(
        cot.DataError,
    ) as exc_info:
        open_frames(tmp_path, on_error="skip")
    assert (exc_info.value.kind, exc_info.value.file) == ("unreadable file", str(tmp_path / "b.jsonl.gz"))


def test_empty_sources_are_rejected(tmp_path):
    for source, cause in ((tmp_path, r"\.jsonl\.gz"), (tmp_path / "*.x", "no such file")):
        with pytest.raises(cot.DataError, match=cause) as exc_info:
            open_frames(source)
        assert exc_info.value.file == str(source)
    with pytest.raises(cot.DataError, check=lambda error: error.kind == "empty corpus"):
        open_frames([])
    with pytest.raises(TypeError, match=r"source.*got dict"):
        open_frames(make_row())


def test_import_error_names_missing_extra(tmp_path, monkeypatch):
    (tmp_path / "a.parquet").touch()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"\[parquet\]"):
        open_frames(tmp_path / "a.parquet")


def test_messages_escape_control_characters(tmp_path):
    with pytest.raises(cot.DataError) as exc_info:
        open_frames(write_jsonl(tmp_path / "\x1b[2J.jsonl", [make_row(speaker_id="\x1b[2J")]))
    assert str(exc_info.value).isprintable()


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce memory limits")
@pytest.mark.parametrize(
    "chunks",
    [
        pytest.param([b'{"prompt": "', *[b"a" * 2**24] * 80], id="a line of 1.3 GB"),
        pytest.param([b'{"a": ', b"[" * 5_000_000], id="nesting"),
        pytest.param([b'{"a": ', b"[" * 100_000], id="less nesting"),
        pytest.param([b'{"prompt": "a", "speech_tokens": [', b"999," * 4_000_000, b"1]}"], id="frames"),
        pytest.param(
            [b'{"prompt": "a", "speech_tokens": [1], "residual_codes": [', b"[1]," * 4_000_000, b"[1]]}"], id="levels"
        ),
    ],
)
def test_limits_hold_under_a_memory_cap(tmp_path, chunks):
    compressed = {chunk: gzip.compress(chunk, 1) for chunk in set(chunks)}
    (tmp_path / "a.jsonl.gz").write_bytes(b"".join(map(compressed.get, chunks)))
    command = f'ulimit -v 1000000; "{sys.executable}" -m mlx_cot.iterate a.jsonl.gz --tokenizer bytes'
    result = subprocess.run(
        ["bash", "-c", command], cwd=tmp_path, capture_output=True, text=True, env=os.environ | LOW_MEMORY_ENV
    )
    assert (result.returncode, "limit" in result.stderr, "Traceback" in result.stderr) == (1, True, False), (
        result.stderr
    )


scalars = st.sampled_from(
    [None, True, -1, 0, 3, 16, 1024, 2**16, 2**70, 1.0, 2.5, float("nan"), float("inf"), "", "3", "{", "\ud800"]
)
arbitrary_values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["ok", "words", "role"]), inner),
)


def mutate_value(value, draw):
    if not (isinstance(value, dict | list) and value) or draw(st.integers(0, 5)) == 5:
        return draw(arbitrary_values)
    value = value.copy()
    key = draw(st.sampled_from([*value] if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 5)) == 5:
        del value[key]
    else:
        value[key] = mutate_value(value[key], draw)
    return value


@settings(max_examples=250)
@given(st.sampled_from([open_frames, open_flat, open_dialogue]), st.integers(0, 9), st.data())
def test_mutated_row_gives_valid_batch_or_data_error(tmp_path_factory, dataset, seed, data):
    rows = (
        make_conversations(2, seed)
        if dataset is open_dialogue
        else make_corpus(2, seed, longest=3, codec=None, meta=None)
    )
    rows[0] = mutate_value(rows[0], data.draw)
    outcomes = []
    for source in (rows, write_jsonl(tmp_path_factory.mktemp("rows") / "a.jsonl", rows)):
        try:
            opened = dataset(source)
        except cot.DataError as error:
            outcomes.append((error.line, error.field))
            continue
        batch = {key: np.asarray(value) for key, value in opened.collate(range(len(opened))).items()}
        has_label = batch["labels"] != -100
        assert 0 <= batch["input_ids"].min() <= batch["input_ids"].max() < max(len(opened.vocab), 1027)
        assert (batch["labels"][has_label] == batch["input_ids"][has_label]).all()
        assert ((batch["loss_weights"] > 0) == has_label).all()
        assert (batch["attention_mask"].sum(axis=1) == opened.lengths).all()
        assert all(np.isfinite(array).all() for array in batch.values())
        outcomes.append(collate_all(opened))
    assert outcomes[0] == outcomes[1]
