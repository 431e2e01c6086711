"""Parsing in worker processes gives the same rows and errors as parsing in the parent process."""

import gzip
import json
import os
import subprocess
import sys
import time

import psutil
import pytest
from rows import collate_all, make_conversations, make_corpus, make_row, open_dialogue, open_frames, write_jsonl
from support import require_module

import mlx_cot as cot
from mlx_cot.corpus import arrow, jsonl, parser, reader
from mlx_cot.runtime import workers

ROWS = make_corpus(60)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(jsonl, "_CHUNK_LINES", 7)
    monkeypatch.setattr(arrow, "_MAX_BATCH_VALUES", 900)
    monkeypatch.setattr(arrow, "_BATCH_ROWS", 7)
    monkeypatch.setattr(reader, "_BYTES_PER_WORKER", 1)


@pytest.fixture
def compare_worker_counts(tmp_path, monkeypatch):
    """Open a dataset with 0 and 2 workers, each with an empty cache. Assert equal outcomes, and return one."""

    def get_outcome(open_dataset, worker_count):
        monkeypatch.setenv("MLX_COT_WORKERS", str(worker_count))
        monkeypatch.setenv("MLX_COT_CACHE", str(tmp_path / f"cache-{worker_count}"))
        try:
            data = open_dataset()
        except cot.DataError as error:
            return [(problem.to_dict(), problem.value) for problem in (error, *error.others)]
        locations = [data.source_of(index) for index in range(len(data))]
        return collate_all(data), locations, [problem.to_dict() for problem in data.problems]

    def compare_outcomes(open_dataset):
        serial_outcome = get_outcome(open_dataset, 0)
        assert get_outcome(open_dataset, 2) == serial_outcome
        assert not [child for child in psutil.Process().children() if workers._WORKER_PROGRAM in child.cmdline()]
        return serial_outcome

    return compare_outcomes


def write_gzip(directory, rows):
    (directory / "a.jsonl.gz").write_bytes(gzip.compress(write_jsonl(directory / "a.txt", rows).read_bytes()))
    return directory / "a.jsonl.gz"


def write_shards(directory, rows):
    return [
        write_jsonl(directory / f"{start}.jsonl", rows[start:stop]) for start, stop in ((0, 3), (3, 3 + 37), (40, None))
    ]


def make_table(_, rows):
    return require_module("pyarrow").Table.from_pylist(rows)


def write_parquet(directory, rows):
    require_module("pyarrow.parquet").write_table(make_table(directory, rows), directory / "a.parquet")
    return directory / "a.parquet"


SOURCE_FACTORIES = [
    lambda directory, rows: write_jsonl(directory / "a.jsonl", rows),
    write_gzip,
    write_shards,
    write_parquet,
    make_table,
]


@pytest.mark.parametrize("make_source", SOURCE_FACTORIES)
def test_parent_process_parses_nothing(tmp_path, monkeypatch, make_source):
    expected, source = collate_all(open_frames(ROWS)), make_source(tmp_path, ROWS)
    monkeypatch.setenv("MLX_COT_WORKERS", "2")
    monkeypatch.setenv("MLX_COT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(parser, "RowParser", None)
    assert collate_all(open_frames(source)) == expected


@pytest.mark.parametrize("make_source", SOURCE_FACTORIES)
def test_first_invalid_row_raises_and_skip_lists_all(tmp_path, compare_worker_counts, make_source):
    rows = [row | {"speech_tokens": [70_000]} if index in (29, 30, 55) else row for index, row in enumerate(ROWS)]
    source = make_source(tmp_path, rows)
    lines = [27, 28, 16] if make_source is write_shards else [30, 31, 56]
    assert [(error["line"], value) for error, value in compare_worker_counts(lambda: open_frames(source))] == [
        (lines[0], 70_000)
    ]
    assert [
        problem["line"] for problem in compare_worker_counts(lambda: open_frames(source, on_error="skip"))[2]
    ] == lines


def test_corruption_is_reported_after_preceding_rows(tmp_path, compare_worker_counts):
    path = write_gzip(tmp_path, [*ROWS[:9], {}, *make_corpus(400)])
    path.write_bytes(path.read_bytes()[:-5000])
    assert compare_worker_counts(lambda: open_frames(path))[0][0]["line"] == 10
    kinds = [error["kind"] for error, _ in compare_worker_counts(lambda: open_frames(path, on_error="skip"))]
    assert kinds == ["unreadable file", "missing field"]


def test_near_miss_detection_is_independent_of_chunking(tmp_path, compare_worker_counts):
    misnamed = make_row(emotion="sad")
    path = write_jsonl(tmp_path / "a.jsonl", [make_row()] * 20 + [misnamed] * 20)
    assert compare_worker_counts(lambda: open_frames(path))[0][0]["line"] == 21
    path = write_jsonl(tmp_path / "b.jsonl", [misnamed | {"emotion_label": None}] + [misnamed] * 20)
    assert len(compare_worker_counts(lambda: open_frames(path))[1]) == 21


def test_dialogue_and_extra_columns(tmp_path, compare_worker_counts):
    path = write_jsonl(tmp_path / "a.jsonl", [row | {"mos": index} for index, row in enumerate(make_conversations(20))])
    assert compare_worker_counts(lambda: open_dialogue(path, extra_columns=["mos"]))[0]["mos"][1] == list(range(20))


def test_cached_and_empty_shards_mix_with_uncached_shards(tmp_path, compare_worker_counts):
    shards = [*write_shards(tmp_path, ROWS), write_jsonl(tmp_path / "empty.jsonl", [])]

    def open_with_one_cached_shard():
        open_frames(shards[1])
        return open_frames(shards)

    assert compare_worker_counts(open_with_one_cached_shard)[0] == collate_all(open_frames(ROWS))


def test_worker_crash_loses_no_rows(tmp_path, compare_worker_counts, monkeypatch):
    monkeypatch.setattr(workers, "_WORKER_PROGRAM", "import sys; sys.stdin.buffer.read(9)")
    path = write_jsonl(tmp_path / "a.jsonl", ROWS)
    assert compare_worker_counts(lambda: open_frames(path))[0] == collate_all(open_frames(ROWS))


def test_workers_need_no_main_guard_and_exit_with_killed_parent(tmp_path):
    script = """
import os, psutil
from mlx_cot.runtime.workers import map_in_processes
print("started")
results = map_in_processes(abs, range(-9, 0), 2)
print(next(results)[1]())
print([child.pid for child in psutil.Process().children()], flush=True)
os.kill(os.getpid(), 9)
"""
    (tmp_path / "script.py").write_text(script)
    output = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=False)
    started, first, children = output.stdout.splitlines()
    assert (started, first, len(json.loads(children))) == ("started", "9", 2)
    for pid in json.loads(children):
        assert any(has_exited(pid) or time.sleep(0.1) for _ in range(300))


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_max_workers_default_and_validation(monkeypatch):
    monkeypatch.delenv("MLX_COT_WORKERS", raising=False)
    assert 1 <= workers.get_max_workers() <= os.cpu_count()
    monkeypatch.setenv("MLX_COT_WORKERS", "many")
    with pytest.raises(ValueError, match="MLX_COT_WORKERS"):
        workers.get_max_workers()
